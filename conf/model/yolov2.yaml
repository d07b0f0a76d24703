# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.YOLOv2
  variant: null  # tiny; or full
  anchors: null  # as in the original implementation
  passthrough: null  # true in the full variant
  head_width: null  # 1024; Darknet's tiny network for COCO has 512
  backbone: null  # the built-in backbone; or a timm model name
  pretrained: true  # load ImageNet weights into a timm backbone

task:
  _target_: detectors.tasks.YOLOv2Task
  fit_anchors: ${default:}
  ignore_iou: ${default:}
  confidence_target: ${default:}  # iou or one
  focal_gamma: ${default:}  # focal loss on objectness; null: squared error
  box_gain: ${default:}
  objectness_gain: ${default:}
  background_gain: ${default:}
  class_gain: ${default:}

usual_epochs: {demo: 18}
