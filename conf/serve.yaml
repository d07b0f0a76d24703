defaults:
  - command
  - detector
  - model: null  # for weights=coco
  - _self_

host: 127.0.0.1  # 0.0.0.0 accepts other machines, without authentication
port: 8000  # 0: any free port
max_body_mb: ${default:detectors.serving.settings.ServerLimits}
max_megapixels: ${default:detectors.serving.settings.ServerLimits}
queue_size: ${default:detectors.serving.settings.ServerLimits}  # further requests get status 503
confidence: null  # for requests without one: a score threshold, or a thresholds.json
classes: null  # these keys are as in predict.yaml
iou: null
agnostic: null
max_detections: null
tile: null
overlap: null
