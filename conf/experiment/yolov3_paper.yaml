# @package _global_
# Redmon and Farhadi 2018, for COCO; the schedule is that of Darknet's yolov3.cfg.
defaults:
  - override /model: yolov3
  - override /optimizer: sgd
  - override /augmentation: basic

model: {variant: full}
task: {fit_anchors: false, ignore_iou: 0.5}
image_size: 416
multi_scale: [320, 608]
sampling: uniform
batch_size: 64
optimizer: {lr: 1e-3, momentum: 0.9, weight_decay: 5e-4}
recipe:
  schedule: {warmup_steps: 1000, decay_share: 0, drops: [0.8, 0.9]}
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
trainer: {max_epochs: 273}  # 500,200 steps on COCO
