# @package _global_
# Redmon et al. 2016, for Pascal VOC. The paper's backbone is pretrained on ImageNet.
defaults:
  - override /model: yolov1
  - override /optimizer: sgd
  - override /augmentation: basic

model: {variant: full, batch_norm: false, dropout: 0.5}
image_size: 448
stretch: true
sampling: uniform
batch_size: 64
augmentation:
  per_batch:
    - {_target_: detectors.data.transforms.Affine, scale: 0.2, translate: 0.2}
    - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
    - {_target_: detectors.data.transforms.HSV, hue: 0, saturation: 0.5, value: 0.5}
optimizer: {lr: 1e-2, momentum: 0.9, weight_decay: 5e-4}
recipe:
  schedule: {warmup_steps: 1000, decay_share: 0, drops: [0.556, 0.778]}  # epochs 75 and 105
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
trainer: {max_epochs: 135}
