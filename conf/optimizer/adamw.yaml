_target_: torch.optim.AdamW
_partial_: true
lr: 2e-3
weight_decay: 0.05
fused: true
