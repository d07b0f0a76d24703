"""Load another implementation's weights, one convolution and its BatchNorm at a time."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detectors.errors import WeightsError

BATCH_NORM_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")


class ConvWeights(NamedTuple):
    """A convolution as a file stores it."""

    name: str
    kernel: Tensor
    bias: Tensor | None = None
    norm: tuple[Tensor, ...] | None = None  # as in `BATCH_NORM_TENSOR_NAMES`


class ConvLayer(NamedTuple):
    """A convolution of the network, with the BatchNorm that follows it."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d | None = None


def list_conv_layers(modules: Iterable[nn.Module]) -> list[ConvLayer]:
    """Return the convolutions within `modules`, in definition order."""
    layers: list[ConvLayer] = []
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, nn.Conv2d):
            layers.append(ConvLayer(layer))
        elif isinstance(layer, nn.BatchNorm2d):
            layers[-1] = ConvLayer(layers[-1].conv, layer)
    return layers


@torch.no_grad()
def load_conv_weights(
    layers: Iterable[ConvLayer], weights: Iterable[ConvWeights], error_prefix: str
) -> None:
    """Copy `weights` into `layers` in order. For fused weights, BatchNorm only adds the bias."""
    for layer, stored in zip_longest(layers, weights):
        if layer is None or stored is None:
            difference = f"{stored.name} is extra" if stored else "it has too few layers"
            raise WeightsError(f"{error_prefix}: {difference}")
        kernel, filters = layer.conv.weight, layer.conv.out_channels
        if stored.kernel.shape != kernel.shape:
            raise WeightsError(
                f"{error_prefix}: {stored.name} has a kernel of {list(stored.kernel.shape)} where "
                f"{list(kernel.shape)} is expected"
            )
        if (stored.norm is None) == (stored.bias is None) or (stored.norm and not layer.norm):
            raise WeightsError(f"{error_prefix}: {stored.name} differs in its bias or BatchNorm")
        targets, values = [layer.conv.bias], [stored.bias]
        if norm := layer.norm:
            ones = torch.ones(filters)
            targets = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
            values = list(stored.norm or (ones, stored.bias, 0 * ones, ones - norm.eps))
        for target, value in zip([kernel, *targets], [stored.kernel, *values], strict=True):
            assert target is not None and value is not None
            if value.shape != target.shape or not value.isfinite().all():
                raise WeightsError(
                    f"{error_prefix}: {stored.name} has non-finite values or a wrong shape"
                )
            target.copy_(value)
