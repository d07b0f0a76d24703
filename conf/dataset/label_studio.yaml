defaults:
  - auto
  - _self_

layout: label_studio
