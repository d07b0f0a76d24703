defaults:
  - command
  - fitting
  - augmentation: basic
  - optimizer: muon
  - trainer: default
  - logger: tensorboard
  - model: yolov2
  - _self_

dataset:
  root: null  # one subdirectory per class, optionally inside train/ and val/
image_size: 224
stretch: true
sampling: uniform
batch_size: 32
trainer:
  max_epochs: 30
