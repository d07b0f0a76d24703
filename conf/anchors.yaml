defaults:
  - command
  - _self_
  - dataset: auto
  - model: yolov5

count: null  # number of anchors; default: as many as the model has
max_count: 12  # largest anchor count in the plot of mean IoU
image_size: null  # default: as in training
stretch: false
seed: 0
