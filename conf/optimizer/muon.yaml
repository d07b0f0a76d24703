_target_: detectors.optim.Muon
_partial_: true
lr: ${default:}
vector_lr_factor: ${default:}
weight_decay: ${default:}
momentum: ${default:}
steps: ${default:}
block_rows: ${default:}
