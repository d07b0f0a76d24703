# @package _global_
recipe: {pretrained_lr_factor: 0.7, output_lr_factor: 0.7, freeze_statistics: false, start_share: 0}
