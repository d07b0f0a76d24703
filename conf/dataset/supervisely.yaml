defaults:
  - auto
  - _self_

layout: supervisely
