# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.FasterRCNN
  variant: null  # resnet18; or vgg16
  image_size: ${image_size}
  sizes: null  # [128, 256, 512] at 640 pixels
  ratios: null  # [0.5, 1, 2]
  pooling: null  # align; or pool
  width: null  # 1024, and 4096 for vgg16
  training_proposals: null  # [2000, 500], and [12000, 2000] for vgg16
  prediction_proposals: null  # [1000, 150], and [6000, 300] for vgg16
  proposal_iou: null  # 0.7
  backbone: null  # the variant's backbone; or a timm model name
  pretrained: true

task:
  _target_: detectors.tasks.FasterRCNNTask
  staged: ${default:}
  fit_anchors: ${default:}
  anchor_ious: ${default:}
  anchors_per_image: ${default:}
  anchor_positive_share: ${default:}
  region_iou: ${default:}
  regions_per_image: ${default:}
  region_positive_share: ${default:}
  smooth_l1_beta: ${default:}

usual_epochs: {own: 20, demo: 6}
