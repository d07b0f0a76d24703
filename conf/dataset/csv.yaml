defaults:
  - auto
  - _self_

layout: csv
