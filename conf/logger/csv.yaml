# Writes csv/version_N/ with hparams.yaml and metrics.csv. A null save_dir is the output directory.
csv:
  _target_: pytorch_lightning.loggers.CSVLogger
  save_dir: null
  name: csv
