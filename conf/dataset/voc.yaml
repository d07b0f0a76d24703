defaults:
  - auto
  - _self_

layout: voc
