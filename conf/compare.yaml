defaults:
  - command
  - _self_

runs: null  # a directory that contains training runs, such as runs/sweep, or a list: [runs/a,runs/b]
split: null  # val (default) or test
source: null  # the image for measuring latency; default: a generated one
device: null  # such as cpu or cuda:1
precision: null
