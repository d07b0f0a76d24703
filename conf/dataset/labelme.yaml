defaults:
  - auto
  - _self_

layout: labelme
