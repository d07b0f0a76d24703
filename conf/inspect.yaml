defaults:
  - command
  - _self_
  - dataset: auto
  - augmentation: mosaic

samples: 24  # number of images to draw with their annotations
image_size: null  # input size for box statistics, such as 640; default: as train selects it
tile: null  # tile size for box statistics, such as 640
flip: auto
