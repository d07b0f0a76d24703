# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.YOLOv1
  variant: null  # tiny; or full
  image_size: ${image_size}
  boxes_per_cell: null  # 2
  batch_norm: null  # true
  dropout: null  # 0.5, in the full variant
  shortcut: null  # true, in the tiny variant
  backbone: null  # the built-in backbone; or a timm model name
  pretrained: true  # load ImageNet weights into a timm backbone

task:
  _target_: detectors.tasks.YOLOv1Task
  box_gain: ${default:}
  background_gain: ${default:}
