# @package _global_
# Girshick et al. 2014, for Pascal VOC.
defaults:
  - override /model: rcnn
  - override /optimizer: sgd
  - override /augmentation: none

model: {variant: vgg16, nms_iou: 0.3}
task:
  regions_per_image: 64
  negative_iou: 0.5
  heads:
    svm_c: 0.001
    ridge: 1000
    feature_norm: 20
    positive_iou: 0.999  # only the ground-truth boxes
    regression_iou: 0.6
    regions_per_image: 3000
    max_examples: 20000
image_size: 500
sampling: uniform
batch_size: 2  # 32 positive and 96 background regions
augmentation:
  per_batch:
    - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
optimizer: {lr: 1e-3, momentum: 0.9, weight_decay: 5e-4}
recipe:
  schedule: {warmup_steps: 0, decay_share: 0, drops: [0.286, 0.571, 0.857]}
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
trainer: {max_epochs: 28}  # 70,000 steps on VOC 2007
