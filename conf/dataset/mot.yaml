defaults:
  - auto
  - _self_

layout: mot
