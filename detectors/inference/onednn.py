"""Fused inference layers for x86 CPUs.

PyTorch reorders each weight for oneDNN at every call, and applies the activation in a second pass.
These layers cache the reordered weight, and let oneDNN apply the activation as a post-op.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from detectors.kernels.fallback import FastPath
from detectors.layers.backbone import Normalize
from detectors.layers.blocks import Conv

NO_ACTIVATION: tuple[str, list[float]] = "none", []


class FusedOp:
    """A faster implementation of the sequence `layers`."""

    def __init__(self, *layers: nn.Module) -> None:
        self.layers = layers
        self.configuration = type(self), repr(layers)  # everything except the parameter values
        self._packed_weight: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed_weight": None}  # oneDNN's layouts cannot be copied

    def run_reference(self, x: Tensor) -> Tensor:
        """Apply the layers' original `forward` methods to `x`."""
        for layer in self.layers:
            x = type(layer).forward(layer, x)
        return x

    def run_fused(self, x: Tensor) -> Tensor:
        """Return the result of `run_reference`, up to rounding."""
        raise NotImplementedError


class PackedConv(FusedOp):
    """A convolution with a prepacked weight and an optional activation."""

    def __init__(self, conv: nn.Conv2d, *activation: nn.Module) -> None:
        super().__init__(conv, *activation)
        self.weight, self.bias = conv.weight, conv.bias
        self.conv_parameters = conv.padding, conv.stride, conv.dilation, conv.groups
        post_op = _get_onednn_activation(activation[0], conv.weight.dtype) if activation else None
        self.fused_activation = post_op or NO_ACTIVATION
        self.unfused_activations = () if post_op else activation

    def run_fused(self, x: Tensor) -> Tensor:
        onednn = torch.ops.mkldnn
        if self._packed_weight is None:
            self._packed_weight = onednn._reorder_convolution_weight(
                self.weight, *self.conv_parameters, x.shape
            )
        x = onednn._convolution_pointwise.default(
            x, self._packed_weight, self.bias, *self.conv_parameters, *self.fused_activation, ""
        )
        for activation in self.unfused_activations:
            x = activation.forward(x)
        return x


class PackedLinear(FusedOp):
    """A linear layer with a prepacked weight."""

    def run_fused(self, x: Tensor) -> Tensor:
        onednn, (linear,) = torch.ops.mkldnn, self.layers
        if self._packed_weight is None:
            self._packed_weight = onednn._reorder_linear_weight(linear.weight, x[..., 0].numel())
        return onednn._linear_pointwise(x, self._packed_weight, linear.bias, *NO_ACTIVATION, "")


class MaxPool2x2(FusedOp):
    """2 x 2 max pooling without the indices that PyTorch's kernel always computes."""

    def run_fused(self, x: Tensor) -> Tensor:
        x = x[:, :, :-1:2].maximum(x[:, :, 1::2])
        return x[..., :-1:2].maximum(x[..., 1::2])


class RowwiseNormalize(FusedOp):
    """`Normalize` with mean and std expanded to a row, since three channels do not vectorize."""

    def run_fused(self, x: Tensor) -> Tensor:
        (layer,) = self.layers
        mean, std = (
            statistic.expand(1, -1, 1, x.shape[3]).contiguous(memory_format=torch.channels_last)  # type: ignore[operator]
            for statistic in (layer.mean, layer.std)
        )
        return (x - mean).div_(std)


def has_onednn(dtype: torch.dtype = torch.float32) -> bool:
    """Return whether oneDNN runs `dtype`: float32 needs AVX2, and bfloat16 needs AVX-512."""
    capabilities = {torch.float32: ("AVX2", "AVX512"), torch.bfloat16: ("AVX512",)}
    has_avx = torch.backends.cpu.get_cpu_capability() in capabilities.get(dtype, ())
    return has_avx and torch.backends.mkldnn.is_available()


def fuse_layers(network: nn.Module) -> None:
    """Replace the layers' `forward` in place. Each configuration is verified once per process."""
    for module in list(network.modules()):
        if "forward" not in vars(module) and (fused_op := _build_fused_op(module)):
            module.forward = partial(LAYER_FUSION, fused_op)
        elif type(module) is nn.Sequential:
            for index, (conv, activation) in enumerate(pairwise(list(module))):
                if _is_packable(conv) and type(activation) is nn.ReLU:
                    conv.forward = partial(LAYER_FUSION, PackedConv(conv, activation))  # type: ignore[arg-type]
                    module[index + 1] = nn.Identity()


def _run_fused(fused_op: FusedOp, x: Tensor) -> Tensor:
    return fused_op.run_reference(x) if x.requires_grad else fused_op.run_fused(x)


def _run_reference(fused_op: FusedOp, x: Tensor) -> Tensor:
    return fused_op.run_reference(x)


def _get_cache_key(fused_op: FusedOp, x: Tensor) -> tuple[object, ...]:
    return *fused_op.configuration, x.dtype


LAYER_FUSION = FastPath("Layer fusion", _run_fused, _run_reference, cache_key_fn=_get_cache_key)


def _build_fused_op(module: nn.Module) -> FusedOp | None:
    if type(module) is Conv and _is_packable(module.conv) and type(module.norm) is nn.Identity:
        return PackedConv(module.conv, module.activation)
    if _is_packable(module):
        return PackedConv(module)  # type: ignore[arg-type]
    if type(module) is nn.Linear and module.weight.dtype == torch.bfloat16:
        return PackedLinear(module)  # in float32, MKL is as fast
    if type(module) is nn.MaxPool2d and repr(module) == repr(nn.MaxPool2d(2)):
        return MaxPool2x2(module)
    return RowwiseNormalize(module) if type(module) is Normalize else None


def _is_packable(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def _get_onednn_activation(layer: nn.Module, dtype: torch.dtype) -> tuple[str, list[float]] | None:
    """Return oneDNN's name and parameters for the activation `layer`; None to leave it unfused."""
    if type(layer) is nn.LeakyReLU:
        return "leaky_relu", [layer.negative_slope]
    if type(layer) is nn.SiLU and dtype == torch.bfloat16:  # in float32, PyTorch's is faster
        return "swish", []
    return ("relu", []) if type(layer) is nn.ReLU else None
