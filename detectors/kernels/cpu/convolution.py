"""Dispatch each convolution to its fastest CPU implementation for training."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from detectors.kernels.cpu import winograd
from detectors.kernels.cpu.self_test import is_cpu_training_input


def apply_conv(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Return `conv(x)`, for a layer with zero padding."""
    arguments = conv.stride, conv.padding, conv.dilation, conv.groups
    output = _try_fast_conv(x, conv.weight, conv.bias, *arguments)
    return conv(x) if output is None else output


def apply_pointwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the 1 x 1 convolution of the channels-last CPU tensor `x`."""
    if torch.get_num_threads() > 1:
        return torch.conv2d(x, weight, bias)
    # On one thread PyTorch bypasses oneDNN, for a kernel that is slower than one matrix product.
    return F.linear(x.movedim(1, 3), weight.flatten(1), bias).movedim(3, 1)


def enable_fast_convolutions(module: nn.Module, x: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which the layers of a third-party `module` dispatch as `apply_conv`."""
    is_enabled = module.training and x.is_cpu and not torch.compiler.is_compiling()
    return _FastConvMode() if is_enabled else nullcontext()


class _FastConvMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_layer_call = function is torch.conv2d and len(args) == 7
        output = _try_fast_conv(*args) if is_layer_call else None
        return function(*args, **kwargs or {}) if output is None else output


def _try_fast_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> Tensor | None:
    """Return the output, or None if PyTorch's own implementation is the fastest."""
    if not is_cpu_training_input(x):
        return None
    if weight.shape[2] == 1:
        is_pointwise = (weight.shape[3], groups, stride, padding) == (1, 1, (1, 1), (0, 0))
        return apply_pointwise_conv(x, weight, bias) if is_pointwise else None
    is_same_3x3 = weight.shape[2:] == (3, 3) and stride == padding == dilation == (1, 1)
    if torch.is_autocast_enabled("cpu"):
        if is_same_3x3 or not groups == x.shape[1] > 1:
            return None
        # For other depthwise layers, oneDNN's bfloat16 gradients take up to 100 times as long.
        with torch.autocast("cpu", enabled=False):
            output = torch.conv2d(x.float(), weight, bias, stride, padding, dilation, groups)
        return output.to(torch.get_autocast_dtype("cpu"))
    if is_same_3x3 and groups == 1 and winograd.should_use_winograd(x, weight):
        output = winograd.WinogradConv.apply(x, weight)
        return output if bias is None else output.add_(bias[:, None, None])
    return None
