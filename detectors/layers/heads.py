"""The YOLO output heads, and the layers that are reparameterized for inference."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.layers.blocks import Conv
from detectors.ops.anchors import flatten_head_output


class GridHead(nn.ModuleList):
    """A 1 x 1 convolution per level, giving a box, an objectness and classes for each anchor."""

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], anchor_count: int, num_classes: int
    ) -> None:
        super().__init__()
        self.outputs_per_anchor = 5 + num_classes
        for width, stride in zip(channels, strides, strict=True):
            conv = nn.Conv2d(width, anchor_count * self.outputs_per_anchor, 1)
            assert conv.bias is not None
            # Prior: about 8 objects in 640 x 640 pixels, and equally frequent classes.
            bias = conv.bias.detach().view(anchor_count, self.outputs_per_anchor)
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)
            bias[:, 5:] += math.log(0.6 / (num_classes - 0.99))
            self.append(conv)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Return logits [B, P, 5 + C] in the order of `Grid`, which is channels-last order."""
        levels = zip(self, features, strict=True)
        return torch.cat(
            [flatten_head_output(conv(x), self.outputs_per_anchor) for conv, x in levels], 1
        )


class RepConv(nn.Module):
    """A 3 x 3 and a 1 x 1 branch, summed (Ding et al. 2021); YOLOv7's has no identity branch."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.pointwise: Conv | None = Conv(in_channels, out_channels, 1, activation=nn.Identity)
        self.dense = Conv(in_channels, out_channels, 3, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.dense(x) + self.pointwise(x) if self.pointwise else self.dense(x))

    def fuse_inplace(self) -> None:
        """Merge both branches and their BatchNorm layers into one 3 x 3 convolution."""
        if self.pointwise:
            self.pointwise.fuse_inplace()
            self.dense.fuse_inplace()
            self.dense.conv.weight[..., 1:2, 1:2] += self.pointwise.conv.weight
            self.dense.conv.bias += self.pointwise.conv.bias  # type: ignore[operator]
            self.pointwise = None


class ImplicitHead(nn.Module):
    """YOLOR's implicit knowledge (Wang et al. 2021): each level is `scale * conv(x + shift)`.

    The vectors are merged into the kernel at every step, which is cheaper than applying them.
    """

    def __init__(self, head: GridHead) -> None:
        super().__init__()
        self.convs = head
        shapes = [next(conv.parameters()).shape for conv in head]
        self.shifts = nn.ParameterList(0.02 * torch.randn(shape[1]) for shape in shapes)
        self.scales = nn.ParameterList(1 + 0.02 * torch.randn(shape[0]) for shape in shapes)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        if not self.shifts:  # fused
            return self.convs(features)
        return torch.func.functional_call(self.convs, self._compute_fused_weights(), (features,))

    def fuse_inplace(self) -> None:
        """Merge the shifts and scales into the convolutions."""
        self.convs.load_state_dict(self._compute_fused_weights(), strict=False)
        self.shifts, self.scales = nn.ParameterList(), nn.ParameterList()

    def _compute_fused_weights(self) -> dict[str, Tensor]:
        """Return the state dict of `convs` with the shifts and scales applied."""
        fused = {}
        for level, (shift, scale) in enumerate(zip(self.shifts, self.scales, strict=True)):
            weight, bias = self.convs[level].parameters()
            fused[f"{level}.weight"] = scale[:, None, None, None] * weight
            fused[f"{level}.bias"] = scale * (bias + (weight.flatten(1) * shift).sum(1))
        return fused
