# @package _global_
# Redmon and Farhadi 2017. The paper's backbone is pretrained on ImageNet.
defaults:
  - override /model: yolov2
  - override /optimizer: sgd
  - override /augmentation: basic

model: {variant: full, passthrough: true}
task: {fit_anchors: true, confidence_target: iou, focal_gamma: null, box_gain: 1, objectness_gain: 5, class_gain: 1}
image_size: 416
multi_scale: [320, 608]
stretch: true
sampling: uniform
batch_size: 64
optimizer: {lr: 1e-3, momentum: 0.9, weight_decay: 5e-4}
recipe:
  schedule: {warmup_steps: 1000, decay_share: 0, drops: [0.375, 0.5625]}  # epochs 60 and 90
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
trainer: {max_epochs: 160}
