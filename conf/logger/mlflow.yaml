# Needs the extra `mlflow`. Other arguments of MLFlowLogger take a leading +.
log_checkpoint: false  # upload best.ckpt as an artifact
mlflow:
  _target_: pytorch_lightning.loggers.MLFlowLogger
  experiment_name: ${oc.env:MLFLOW_EXPERIMENT_NAME,detectors}
  run_name: null  # default: the last two parts of the output directory
  tracking_uri: null  # default: MLFLOW_TRACKING_URI, or else sqlite:///mlflow.db
