defaults:
  - auto
  - _self_

layout: visdrone
