# @package _global_
# YOLOv5 has no paper; this follows the recipe of its larger COCO models.
defaults:
  - override /model: yolov5
  - override /optimizer: sgd
  - override /augmentation: mosaic

model: {variant: l}
task: {normalise: levels, box_gain: 0.05, objectness_gain: 0.7, class_gain: 0.3, min_class_scale: 0}
image_size: 640
sampling: uniform
batch_size: 64
augmentation:
  per_batch:
    - {_target_: detectors.data.transforms.Mosaic, until: 1}
    - {_target_: detectors.data.transforms.Affine, scale: 0.9, translate: 0.1}
    - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
    - {_target_: detectors.data.transforms.HSV}
# The original multiplies its loss by the batch size, so its 0.01 and 5e-4 become these.
optimizer: {lr: 0.64, momentum: 0.937, nesterov: true, weight_decay: 7.8e-6}
recipe:
  schedule: {warmup_steps: 5500, decay_share: 1}  # three epochs of COCO
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
  ema_decay: 0.9999
trainer: {max_epochs: 300}
