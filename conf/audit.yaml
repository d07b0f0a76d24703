defaults:
  - command
  - detector
  - dataset: auto
  - model: null  # for weights=coco
  - _self_

split: ${default:detectors.audit}  # all, train, val or test
samples: ${default:detectors.audit}  # number of suspected errors in the report
tile: null  # tile size for large images, such as 640; default: as in training
