# @package _global_
# Each job of a sweep becomes a task on a running Ray cluster. Requires the extra `ray`.
defaults:
  - override /hydra/launcher: ray

hydra:
  launcher:
    ray:
      init:
        address: auto  # or local, which starts Ray for this sweep
        include_dashboard: false
      remote:
        num_cpus: 1
        num_gpus: 0
        max_calls: 1  # a new process for each job
        max_retries: 0
