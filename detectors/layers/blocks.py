"""Building blocks of the YOLO networks: convolution, bottleneck, concatenation and SPP."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.kernels.batch_norm import apply_norm_activation
from detectors.kernels.cpu.convolution import apply_conv, apply_pointwise_conv
from detectors.kernels.cpu.self_test import is_cpu_training_input

Activation = Callable[[], nn.Module]
BatchNorm = nn.BatchNorm2d | nn.SyncBatchNorm  # a trainer can swap the first for the second


class Conv(nn.Sequential):
    """Convolution, BatchNorm and activation. The output size is the input size over `stride`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        *,
        activation: Activation = nn.SiLU,
        epsilon: float = 1e-3,
        norm: bool = True,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            (kernel_size - 1) // 2,
            groups=groups,
            bias=not norm,
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels, eps=epsilon) if norm else nn.Identity()
        if not norm:  # preserve the activation variance without BatchNorm
            nn.init.kaiming_normal_(self.conv.weight, 0.1)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return apply_norm_activation(apply_conv(self.conv, x), self.norm, self.activation)
        return super().forward(x)

    def fuse_inplace(self) -> None:
        """Merge the BatchNorm into the convolution, for prediction only."""
        if isinstance(self.norm, BatchNorm):
            conv, norm = self.conv, self.norm
            norm_state: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                conv.weight, conv.bias, *norm_state
            )
            self.norm = nn.Identity()
        if hasattr(self.activation, "inplace"):
            self.activation.inplace = True  # type: ignore[assignment]


def apply_conv_pair(first: Conv, second: Conv, x: Tensor) -> tuple[Tensor, Tensor]:
    """Apply two 1 x 1 layers of equal width to `x`; in CPU training as one faster convolution."""
    if not (first.training and is_cpu_training_input(x)) or first.conv.bias is not None:
        return first(x), second(x)
    joint_output = apply_pointwise_conv(x, torch.cat([first.conv.weight, second.conv.weight]))
    first_output, second_output = (
        half.contiguous(memory_format=torch.channels_last) for half in joint_output.chunk(2, 1)
    )
    return (
        apply_norm_activation(first_output, first.norm, first.activation),
        apply_norm_activation(second_output, second.norm, second.activation),
    )


def build_separable_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1
) -> nn.Sequential:
    """Return a depthwise and a pointwise `Conv`, or only the latter if `kernel_size` is 1."""
    if kernel_size == 1:
        return Conv(in_channels, out_channels, 1, stride)
    depthwise = Conv(in_channels, in_channels, kernel_size, stride, groups=in_channels)
    return nn.Sequential(depthwise, Conv(in_channels, out_channels))


# Called with the first four arguments of `Conv`; it fixes one network's other options.
ConvFactory = Callable[..., nn.Sequential]


class Bottleneck(nn.Sequential):
    """A 1 x 1 and a 3 x 3 convolution, plus the input if `residual`."""

    def __init__(
        self, conv: ConvFactory, width: int, hidden_width: int, residual: bool = True
    ) -> None:
        super().__init__(conv(width, hidden_width), conv(hidden_width, width, 3))
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x if self.residual else super().forward(x)


def concat(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` along the channels.

    In channels-last memory each input's gradient is a strided slice. CPU kernels are so slow on
    those that a hook copies it to a contiguous tensor.
    """
    for tensor in tensors:
        if tensor.requires_grad and tensor.is_cpu and not torch.compiler.is_compiling():
            tensor.register_hook(_to_channels_last)
    return torch.cat(list(tensors), 1)


def _to_channels_last(gradient: Tensor) -> Tensor:
    return gradient.contiguous(memory_format=torch.channels_last)


class TopDownMerge(nn.Module):
    """Project a coarse and a fine map to `width` channels each, upsample, and concatenate."""

    def __init__(
        self, conv: ConvFactory, coarse_channels: int, fine_channels: int, width: int
    ) -> None:
        super().__init__()
        self.coarse, self.fine = conv(coarse_channels, width), conv(fine_channels, width)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        upsampled = F.interpolate(self.coarse(coarse), scale_factor=2)
        return concat([self.fine(fine), upsampled])


def pyramid_pool(x: Tensor) -> list[Tensor]:
    """Return `x` and its max pooling with kernels 5, 9 and 13, computed by repeating the first."""
    pooled = [x]
    for _ in range(3):
        pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
    return pooled


class PyramidPool(nn.Module):
    """Concatenate the outputs of `pyramid_pool` in Darknet's order: the largest kernel first."""

    def forward(self, x: Tensor) -> Tensor:
        return concat(pyramid_pool(x)[::-1])
