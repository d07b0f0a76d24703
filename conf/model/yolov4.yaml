# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.YOLOv4
  variant: null  # tiny; or tiny_3l, full
  anchors: null  # as in the original implementation
  scale_x_y: null  # as in the original implementation
  drop_block: null  # 0
  drop_block_size: null  # 3
  nms: null  # iou; or diou, greedynms
  backbone: null  # the built-in backbone; or a timm model name
  pretrained: true  # load ImageNet weights into a timm backbone

task:
  _target_: detectors.tasks.YOLOv4Task
  fit_anchors: ${default:}
  anchor_iou: ${default:}
  ignore_iou: ${default:}
  box_loss: ${default:}  # ciou, iou, giou or diou
  label_smoothing: ${default:}
  oversize_gain: ${default:}
  box_gain: ${default:}
  objectness_gain: ${default:}
  class_gain: ${default:}
