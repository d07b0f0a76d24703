_target_: torch.optim.SGD
_partial_: true
lr: 1e-2
weight_decay: 5e-4
momentum: 0.9
nesterov: false
