# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.YOLOv5
  variant: null  # n; or s, m, l, x
  anchors: null  # as in the original implementation
  upsample: null  # nearest; or transposed
  backbone: null  # the built-in backbone; or a timm model name
  pretrained: true  # load ImageNet weights into a timm backbone

task:
  _target_: detectors.tasks.YOLOv5Task
  fit_anchors: ${default:}
  anchor_ratio: ${default:}
  normalise: ${default:}  # positives or levels
  box_gain: ${default:}
  objectness_gain: ${default:}
  class_gain: ${default:}
  min_class_scale: ${default:}
  level_gains: ${default:}

usual_epochs: {demo: 24}
demo_image_size: 160
