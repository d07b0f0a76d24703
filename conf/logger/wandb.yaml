# Needs the extra `wandb`. Other arguments of WandbLogger and wandb.init take a leading +.
log_checkpoint: false  # upload best.ckpt as an artifact
wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
  project: ${oc.env:WANDB_PROJECT,detectors}
  name: null  # default: the last two parts of the output directory
  mode: null  # online or offline; default: WANDB_MODE, or else online
  save_dir: null  # default: the output directory
