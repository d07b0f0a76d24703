# @package _global_
# Bochkovskiy et al. 2020, for COCO; the values are those of Darknet's yolov4.cfg.
defaults:
  - override /model: yolov4
  - override /optimizer: sgd
  - override /augmentation: mosaic

model: {variant: full, nms: diou}
task: {fit_anchors: false, box_loss: ciou, anchor_iou: 0.213, ignore_iou: 0.7, oversize_gain: 0}
image_size: 608
multi_scale: [448, 832]
stretch: true
sampling: uniform
batch_size: 8
augmentation:
  per_batch:
    - {_target_: detectors.data.transforms.Mosaic, p: 0.5, until: 1}
    - {_target_: detectors.data.transforms.Affine, scale: 0.3, translate: 0.3}
    - {_target_: detectors.data.transforms.Flip, p: '${flip}'}
    - {_target_: detectors.data.transforms.HSV, hue: 0.1, saturation: 0.5, value: 0.5}
optimizer: {lr: 1.3e-3, momentum: 0.949, weight_decay: 5e-4}
recipe:
  schedule: {warmup_steps: 1000, decay_share: 0, drops: [0.8, 0.9]}
  pretrained_lr_factor: 1
  freeze_statistics: false
  start_share: 0
trainer: {max_epochs: 273, accumulate_grad_batches: 8}  # 500,500 steps of 64 on COCO
