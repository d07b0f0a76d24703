# @package _global_
# Liu et al. 2016, for Pascal VOC.
defaults:
  - override /model: ssd
  - override /optimizer: sgd
  - override /augmentation: basic

model: {variant: vgg16}
task: {fit_anchors: false}
image_size: 300
stretch: true
sampling: uniform
batch_size: 32
augmentation:
  min_visible: 0.5
  per_batch:
    - {_target_: detectors.data.transforms.Affine, scale: 0.75, translate: 0.25}
    - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
    - {_target_: detectors.data.transforms.HSV, hue: 0.05, saturation: 0.5, value: 0.3}
optimizer: {lr: 1e-3, momentum: 0.9, weight_decay: 5e-4}
recipe:
  schedule: {warmup_steps: 0, decay_share: 0, drops: [0.667, 0.833]}
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
trainer: {max_epochs: 232}  # 120,000 steps on VOC 2007 and 2012
