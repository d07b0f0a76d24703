defaults:
  - auto
  - _self_

layout: list
