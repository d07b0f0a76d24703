defaults:
  - command
  - _self_
  - dataset: auto

to: null  # annotation format to write: voc, coco, yolo, csv, list, cvat or label_studio
