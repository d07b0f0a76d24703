# Shared by all commands. Hydra's own output is disabled, so a rejected job creates no directory.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

output: null  # output directory; default: a new one under runs/
imports: []  # Python files or modules to import first, such as one that registers a model

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output}
    subdir: ${hydra.job.num}
