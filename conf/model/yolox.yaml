# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.YOLOX
  variant: null  # nano; or tiny, s, m, l, x
  backbone: null  # the built-in backbone; or a timm model name
  pretrained: true  # load ImageNet weights into a timm backbone

task:
  _target_: detectors.tasks.YOLOXTask
  top_ious: ${default:}
  iou_weight: ${default:}
  box_gain: ${default:}
  objectness_gain: ${default:}
  class_gain: ${default:}
  l1_gain: ${default:}
  l1_start: ${default:}  # as a fraction of the epochs
