defaults:
  - command
  - fitting
  - _self_
  - dataset: auto
  - augmentation: mosaic
  - optimizer: muon
  - trainer: default
  - logger: tensorboard
  - model: yolov5
  - experiment: null
  - launcher: null
  - search: null

weights: null  # initial weights: a path, a URL, coco or imagenet
cfg: null  # with `names`, for Darknet weights
names: null
keep_classes: auto  # true: keep all classes of weights=; auto: the dataset's classes that have no training box
unlabeled: null  # images or videos without annotations: a directory, a file, a pattern or a list
teacher: null  # a model that labels them; default: an average of the trained one
resume: null  # the last.ckpt of the run to resume
usual_epochs: {own: 50, demo: 20}  # default epochs for 1,000 images, and for the demo dataset
demo_image_size: null  # the default image_size on the demo dataset, without weights=; null: as for any other
tile: auto  # train on full-resolution crops of this size; auto: as in weights=; null: off
max_detections: auto  # per validation image; auto: 100, or more for crowded images
