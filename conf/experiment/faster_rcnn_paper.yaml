# @package _global_
# Ren et al. 2015, for Pascal VOC, with their approximate joint training.
defaults:
  - override /model: faster_rcnn
  - override /optimizer: sgd
  - override /augmentation: none

model: {variant: vgg16, sizes: [128, 256, 512], pooling: pool}
task: {fit_anchors: false, smooth_l1_beta: 1}
image_size: 800  # a 4:3 image then has the paper's shorter side of 600
sampling: uniform
batch_size: 1
augmentation:
  per_batch:
    - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
optimizer: {lr: 1e-3, momentum: 0.9, weight_decay: 5e-4}
recipe:
  schedule: {warmup_steps: 0, decay_share: 0, drops: [0.75]}
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
trainer: {max_epochs: 16}  # 80,000 steps on VOC 2007
