defaults:
  - auto
  - _self_

layout: cvat
