# @package _global_
# Each job of a sweep becomes a Slurm job. Requires the extra `slurm`.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    nodes: ${trainer.num_nodes}
    tasks_per_node: ${trainer.devices}
    gpus_per_node: ${trainer.devices}
    cpus_per_task: 8
    mem_gb: 32
    timeout_min: 720  # at this limit the job is requeued, and resumes from last.ckpt
    max_num_timeout: 30  # maximum number of requeues
