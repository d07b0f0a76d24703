defaults:
  - auto
  - _self_

layout: kitti
