defaults:
  - auto
  - _self_

layout: coco
