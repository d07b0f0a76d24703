defaults:
  - command
  - detector
  - dataset: auto
  - model: null  # for weights=coco
  - _self_

split: null  # train, val, test or all; default: val, or the images held out from training
results: null  # instead of weights: a COCO results file, or predict's output directory
image_ids: null
confidence: null  # score threshold, such as 0.5, or a thresholds.json
min_precision: null  # select per-class thresholds for this precision, such as 0.9; default: best F1
min_recall: null  # or for this recall
iou: null  # IoU threshold of NMS, such as 0.6
agnostic: null  # true: class-agnostic NMS
max_detections: null  # per image; default: 100, or more for crowded images
tile: null  # tile size for large images, such as 640; default: as in training
overlap: null  # fraction of a tile that overlaps the next one
