# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.SSD
  variant: null  # resnet18; or vgg16
  image_size: ${image_size}
  sizes: null  # [30, 60, 111, 162, 213, 264, 315] at 300 pixels
  ratios: null  # [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
  variances: null  # [0.1, 0.2]
  backbone: null  # the variant's backbone; or a timm model name
  pretrained: true

task:
  _target_: detectors.tasks.SSDTask
  fit_anchors: ${default:}
  positive_iou: ${default:}
  negatives_per_positive: ${default:}
  negatives_when_empty: ${default:}
  box_gain: ${default:}

usual_epochs: {own: 30, demo: 10}
