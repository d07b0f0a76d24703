# @package _global_
recipe: {pretrained_lr_factor: 0.08, output_lr_factor: 0.4, freeze_statistics: true, start_share: 0}
