# Shared by `train` and `pretrain`. ${default:} is the default of the sibling `_target_`.
image_size: null  # a side length or [height,width]; default: from weights=, or from the dataset
multi_scale: null  # range of the longer side in multi-scale training, such as [320,608]
stretch: auto  # true: resize without letterboxing; auto: as in weights=
flip: auto  # horizontal flip probability; auto: 0.5, or 0 with left and right classes
sampling: ${default:detectors.data.DetectionData}  # rare (oversamples rare classes) or uniform
batch_size: auto  # per device; auto: 8, or on a GPU scaled to the dataset and the memory
patience: null  # stop early after this many validations without improvement
freeze: null  # layers to freeze, such as backbone or [backbone.stages.0,neck]
seed: ${default:detectors.data.DetectionData}
workers: ${default:detectors.data.DetectionData}  # data loader processes
cache_gb: ${default:detectors.data.DetectionData}  # memory for decoded images

recipe:
  _target_: detectors.tasks.Recipe
  optimizer: ${optimizer}
  schedule:
    _target_: detectors.optim.Schedule
    warmup_steps: ${default:}
    decay_share: ${default:}
    drops: ${default:}
  pretrained_lr_factor: ${default:}  # auto, here and in the next three: selected by evaluating the initial weights
  output_lr_factor: ${default:}
  freeze_statistics: ${default:}
  start_share: ${default:}
  ema_decay: ${default:}
  settling_steps: ${default:}  # final steps that only re-estimate BatchNorm running stats
  freeze: ${freeze}
  cuda_graph: ${default:}  # on one GPU, capture the step as a CUDA graph
  compile: ${default:}  # true, false, or auto for long runs on a GPU
