# @package _global_
# Optuna searches for the values that maximize validation mAP. Requires the extra `optuna`.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(5e-4, 1e-2))
