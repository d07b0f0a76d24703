# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.YOLOv3
  variant: null  # tiny; or tiny_3l, full, spp
  anchors: null  # as in the original implementation
  upsample: null  # nearest; or bilinear
  nms: null  # iou; or diou, greedynms
  backbone: null  # the built-in backbone; or a timm model name
  pretrained: true  # load ImageNet weights into a timm backbone

task:
  _target_: detectors.tasks.YOLOv3Task
  fit_anchors: ${default:}
  ignore_iou: ${default:}
  box_gain: ${default:}
  objectness_gain: ${default:}
  class_gain: ${default:}
