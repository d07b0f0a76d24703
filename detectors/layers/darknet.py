"""Layers that behave as Darknet's do."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.layers.blocks import Conv, ConvFactory

leaky_relu = partial(nn.LeakyReLU, 0.1, inplace=True)
leaky_conv = partial(Conv, activation=leaky_relu, epsilon=1e-5)
mish_conv = partial(Conv, activation=nn.Mish, epsilon=1e-5)


def max_pool(x: Tensor, size: int, stride: int) -> Tensor:
    """Apply max pooling with Darknet's padding: `size - 1`, the odd pixel at the bottom right."""
    padding_value = torch.finfo(torch.float16).min  # some runtimes cannot read an infinity
    return F.max_pool2d(
        F.pad(x, ((size - 1) // 2, size // 2) * 2, value=padding_value), size, stride
    )


class SameSizePool(nn.Module):
    """2 x 2 max pooling with stride 1, which preserves the size."""

    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x, 2, 1)


def reorg(x: Tensor) -> Tensor:
    """Reshape [B, C, H, W] to [B, 4C, H/2, W/2] in Darknet's order, which is not space-to-depth."""
    batch, channels, height, width = x.shape
    shuffled = x.reshape(batch, channels // 4 * height, 2, width, 2).permute(0, 2, 4, 1, 3)
    return shuffled.reshape(batch, 4 * channels, height // 2, width // 2)


def pooled_convs(widths: Sequence[int], conv: ConvFactory = leaky_conv) -> list[nn.Module]:
    """Return 3 x 3 convolutions from RGB through `widths`, separated by 2 x 2 max pooling."""
    pairs = zip((3, *widths), widths, strict=False)
    layers: list[nn.Module] = [x for pair in pairs for x in (nn.MaxPool2d(2), conv(*pair, 3))]
    return layers[1:]


def build_alternating_convs(
    in_channels: int,
    bottleneck_channels: int,
    count: int,
    *,
    first_kernel: int = 1,
    conv: ConvFactory = leaky_conv,
) -> nn.Sequential:
    """Return `count` convolutions: 1 x 1 to `bottleneck_channels`, alternating with 3 x 3 to 2x."""
    layers, kernel = nn.Sequential(), first_kernel
    for _ in range(count):
        out_channels = bottleneck_channels if kernel == 1 else 2 * bottleneck_channels
        layers.append(conv(in_channels, out_channels, kernel))
        in_channels, kernel = out_channels, 3 if kernel == 1 else 1
    return layers
