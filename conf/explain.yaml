defaults:
  - train
  - _self_

samples: 4  # number of images to draw
