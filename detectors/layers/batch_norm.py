"""Measure and adjust the running stats of BatchNorm layers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from detectors.layers.blocks import BatchNorm, Conv


@torch.no_grad()
def initialize_running_stats(network: nn.Module, images: Tensor) -> None:
    """Set the running stats to those of `images`, without changing any output in eval mode.

    A file with fused BatchNorm has no running stats, so batch statistics would change its outputs.
    """

    def set_running_stats(norm: Any, variance: Tensor, mean: Tensor) -> None:
        slope = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.add_(slope * (mean - norm.running_mean))
        norm.weight.copy_(slope * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    _visit_batch_norms(network, images, set_running_stats)


@torch.no_grad()
def measure_variance_shift(network: nn.Module, images: Tensor) -> float:
    """Return the typical ratio (at least 1) between running variances and those of `images`."""
    log_ratios = []

    def record_log_ratio(norm: Any, variance: Tensor, _: Tensor) -> None:
        ratios = (variance + norm.eps) / (norm.running_var + norm.eps)
        log_ratios.append(float(ratios.log().abs().median()))

    _visit_batch_norms(network, images, record_log_ratio)
    return math.exp(sum(log_ratios) / max(len(log_ratios), 1))


@torch.no_grad()
def normalize_kernels(network: nn.Module, rms: float) -> None:
    """Scale each filter of every `Conv` with BatchNorm to `rms`, preserving the eval outputs."""
    for layer in network.modules():
        if isinstance(layer, Conv) and isinstance(layer.norm, BatchNorm):
            norm: Any = layer.norm
            filter_rms = layer.conv.weight.double().square().mean((1, 2, 3)).sqrt()
            scale = torch.where(filter_rms > 1e-12, rms / filter_rms, 1)
            variance = norm.running_var * scale.square()
            # Epsilon does not scale with the variance, which the BatchNorm weight corrects.
            norm.weight.mul_(((variance + norm.eps) / (norm.running_var + norm.eps)).sqrt() / scale)
            norm.running_mean.mul_(scale)
            norm.running_var.copy_(variance)
            layer.conv.weight.mul_(scale[:, None, None, None])


def _visit_batch_norms(
    network: nn.Module, images: Tensor, visit: Callable[[Any, Tensor, Tensor], None]
) -> None:
    """Run `network` in eval mode, calling `visit(norm, variance, mean)` on each BatchNorm input."""

    def visit_input(norm: BatchNorm, inputs: tuple[Tensor]) -> None:
        visit(norm, *torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0))

    norms = [layer for layer in network.modules() if isinstance(layer, BatchNorm)]
    hooks = [norm.register_forward_pre_hook(visit_input) for norm in norms]
    network.eval()(images)
    network.train()
    for hook in hooks:
        hook.remove()
