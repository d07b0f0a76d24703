# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.YOLOv7
  variant: null  # tiny; or full, x
  anchors: null  # as in the original implementation
  auxiliary: null  # false
  backbone: null  # the built-in backbone; or a timm model name
  pretrained: true  # load ImageNet weights into a timm backbone

task:
  _target_: detectors.tasks.YOLOv7Task
  fit_anchors: ${default:}
  anchor_ratio: ${default:}
  top_ious: ${default:}  # 10, or 20 with the auxiliary head
  iou_weight: ${default:}
  auxiliary_gain: ${default:}
  normalise: ${default:}  # positives or levels
  box_gain: ${default:}
  objectness_gain: ${default:}
  class_gain: ${default:}
  min_class_scale: ${default:}
  level_gains: ${default:}
