# @package _global_
recipe: {pretrained_lr_factor: 0.028, output_lr_factor: 0.2, freeze_statistics: true, start_share: 0.3}
