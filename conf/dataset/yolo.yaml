defaults:
  - auto
  - _self_

layout: yolo
