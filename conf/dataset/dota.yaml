defaults:
  - auto
  - _self_

layout: dota
