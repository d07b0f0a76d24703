defaults:
  - auto
  - _self_

layout: create_ml
