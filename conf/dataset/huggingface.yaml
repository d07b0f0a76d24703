defaults:
  - auto
  - _self_

layout: huggingface
