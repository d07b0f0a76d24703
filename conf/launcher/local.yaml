# @package _global_
# Run all jobs of a sweep in parallel on this machine, through submitit. Requires the extra `slurm`.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 525600  # a year, since submitit requires a limit
