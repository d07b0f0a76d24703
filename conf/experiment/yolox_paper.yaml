# @package _global_
# Ge et al. 2021, for COCO. The last 15 epochs drop mosaic and MixUp, and add the L1 loss.
defaults:
  - override /model: yolox
  - override /optimizer: sgd
  - override /augmentation: mosaic

model: {variant: s}
task: {l1_gain: 1, l1_start: 0.95}
image_size: 640
multi_scale: [448, 832]
sampling: uniform
batch_size: 128
augmentation:
  per_batch:
    - {_target_: detectors.data.transforms.Mosaic, until: 0.95}
    - {_target_: detectors.data.transforms.Affine, scale: 0.9, degrees: 10, until: 0.95}
    - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
    - {_target_: detectors.data.transforms.MixUp, p: 1, until: 0.95}
    - {_target_: detectors.data.transforms.HSV}
optimizer: {lr: 0.02, momentum: 0.9, nesterov: true, weight_decay: 5e-4}  # 0.01 per 64 images
recipe:
  schedule: {warmup_steps: 4600, decay_share: 1}  # five epochs of COCO; linear instead of cosine
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
  ema_decay: 0.9998
trainer: {max_epochs: 300}
