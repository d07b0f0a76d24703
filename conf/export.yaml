defaults:
  - command
  - dataset: auto  # int8 calibration images; if annotated, mAP is printed before and after
  - model: null  # for weights=coco
  - _self_

weights: null  # a checkpoint or published weights, such as runs/masks/best.ckpt
cfg: null  # with `names`, for Darknet weights
names: null
format: ${default:detectors.export.settings.ExportSettings}  # onnx, openvino, ncnn or torch
precision: ${default:detectors.export.settings.ExportSettings}  # 32, 16, or int8 with dataset.root=my_photos
nms: ${default:detectors.export.settings.ExportSettings}  # false: a static graph without NMS, for OpenCV and TensorRT
image_size: null  # such as 320 or [384,640]; default: as in training
batch_size: null  # static batch size; default: dynamic, or 1 with nms=false
opset: ${default:detectors.export.settings.ExportSettings}  # ONNX opset, from 11 to 21
dynamic_size: ${default:detectors.export.settings.ExportSettings}  # false: static height and width
confidence: ${default:detectors.export.settings.ExportSettings}  # score threshold of the exported NMS
iou: null  # IoU threshold of the exported NMS, such as 0.6
max_detections: ${default:detectors.export.settings.ExportSettings}  # per image, in the exported NMS
plain_nms: ${default:detectors.export.settings.ExportSettings}
calibration_images: ${default:detectors.export.settings.ExportSettings}
