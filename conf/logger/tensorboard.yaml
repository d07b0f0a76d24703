# In addition to metrics.csv, which every run writes. A null save_dir is the output directory.
tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: null
  name: tensorboard
  version: ''
  default_hp_metric: false
