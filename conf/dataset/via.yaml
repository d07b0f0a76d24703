defaults:
  - auto
  - _self_

layout: via
