# @package _global_
# A null under `model` inherits from `weights=`, or else takes the default in its comment.
# ${default:} is the constructor's default; `detectors train model=NAME --cfg job` prints the values.
model:
  _target_: detectors.models.RCNN
  variant: null  # resnet18; or vgg16
  warp_size: null  # 64, and 224 for vgg16
  context: null  # 0.07
  proposals: null  # 1000, and 2000 for vgg16
  nms_iou: null  # 0.2
  backbone: null  # the variant's backbone; or a timm model name
  pretrained: true

task:
  _target_: detectors.tasks.RCNNTask
  fine_tune: ${default:}
  regions_per_image: ${default:}
  positive_share: ${default:}
  positive_iou: ${default:}
  negative_iou: ${default:}
  heads:
    _target_: detectors.tasks.linear_heads.HeadSettings
    svm_c: ${default:}
    ridge: ${default:}
    feature_norm: ${default:}
    positive_iou: ${default:}
    negative_iou: ${default:}
    regression_iou: ${default:}
    regions_per_image: ${default:}
    max_examples: ${default:}

usual_epochs: {own: 10, demo: 3}
trainer:
  check_val_every_n_epoch: ${trainer.max_epochs}  # the SVMs are fitted in the last epoch
