_target_: pytorch_lightning.Trainer
max_epochs: null  # default: scaled from usual_epochs
max_steps: -1
max_time: null
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: auto  # 32, bf16, 16, or auto: bfloat16 where the hardware supports it
accumulate_grad_batches: 1
gradient_clip_val: null
check_val_every_n_epoch: 1
limit_train_batches: null
limit_val_batches: null
num_sanity_val_steps: 0
log_every_n_steps: 50
deterministic: null
benchmark: null
sync_batchnorm: false
profiler: null
logger: false  # if set, replaces the loggers of the `logger` group
enable_progress_bar: true
enable_model_summary: false
