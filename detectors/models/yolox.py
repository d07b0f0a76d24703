"""YOLOX (Ge et al. 2021): YOLOv5's backbone and neck, with an anchor-free decoupled head.

The original's stem, space-to-depth and a 3 x 3 convolution, is the equivalent 6 x 6 convolution
with stride 2 here. Its box and objectness convolutions are one layer.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from detectors.errors import validate_choice
from detectors.layers.backbone import Stages
from detectors.layers.blocks import Conv, ConvFactory, build_separable_conv
from detectors.models.yolo import MAX_LOG_SCALE, YOLO
from detectors.models.yolov5 import C3, SPPF, Neck
from detectors.ops.anchors import flatten_head_output

# The bottleneck count of the shallowest stage, and the stem's width.
VARIANTS = {
    "nano": (1, 16),
    "tiny": (1, 24),
    "s": (1, 32),
    "m": (2, 48),
    "l": (3, 64),
    "x": (4, 80),
}
STRIDES = 8, 16, 32
INITIAL_PROBABILITY = 0.01  # of objectness and of each class


def build_backbone(widths: Sequence[int], depth: int, conv: ConvFactory) -> Stages:
    """Return CSPDarknet: a stem of `widths[0]` channels, then four stages, the last with SPP."""
    stem = Conv(3, widths[0], 6, 2)
    stages: list[list[nn.Module]] = [
        [conv(in_channels, width, 3, 2), C3(width, width, count, residual=True, conv=conv)]
        for (in_channels, width), count in zip(
            pairwise(widths[:4]), (depth, 3 * depth, 3 * depth), strict=True
        )
    ]
    last_stage = [
        conv(widths[3], widths[4], 3, 2),
        SPPF(widths[4], widths[4]),
        C3(widths[4], widths[4], depth, residual=False, conv=conv),
    ]
    return Stages([[stem, *stages[0], *stages[1]], stages[2], last_stage], widths[2:])


class DecoupledLevel(nn.Module):
    """The head of one level: a stem, a branch for the box and objectness, and one for classes."""

    def __init__(self, in_channels: int, width: int, num_classes: int, conv: ConvFactory) -> None:
        super().__init__()
        self.stem = Conv(in_channels, width)
        self.box_branch = nn.Sequential(conv(width, width, 3), conv(width, width, 3))
        self.class_branch = nn.Sequential(conv(width, width, 3), conv(width, width, 3))
        self.box_output = nn.Conv2d(width, 5, 1)
        self.class_output = nn.Conv2d(width, num_classes, 1)
        assert self.box_output.bias is not None and self.class_output.bias is not None
        for bias in (self.box_output.bias[4:], self.class_output.bias):
            nn.init.constant_(bias, math.log(INITIAL_PROBABILITY / (1 - INITIAL_PROBABILITY)))

    def forward(self, x: Tensor) -> Tensor:
        """Return logits [B, H * W, 5 + C]."""
        x = self.stem(x)
        outputs = self.box_output(self.box_branch(x)), self.class_output(self.class_branch(x))
        return torch.cat([flatten_head_output(output, output.shape[1]) for output in outputs], 2)


class DecoupledHead(nn.ModuleList):
    """One `DecoupledLevel` per feature map. Returns logits [B, P, 5 + C]."""

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return torch.cat([level(x) for level, x in zip(self, features, strict=True)], 1)


class YOLOX(YOLO):
    """YOLOX in sizes nano, tiny, s, m, l and x. "nano" has depthwise separable convolutions."""

    name = "yolox"
    default_image_size = 416
    reset_class_logit = 1.0  # the class target is the IoU, which is about 0.73
    head: DecoupledHead

    def __init__(
        self,
        num_classes: int,
        variant: str = "nano",
        *,
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, VARIANTS)
        # Sizes are predicted in units of the stride, so the only prior of a cell is the cell.
        super().__init__(num_classes, STRIDES, [[(x, x)] for x in STRIDES], variant=variant)
        del self.arguments["anchors"]
        depth, stem_width = VARIANTS[variant]
        widths = [stem_width * 2**level for level in range(5)]
        conv: ConvFactory = build_separable_conv if variant == "nano" else Conv
        build_default = partial(build_backbone, widths, depth, conv)
        in_channels = self.set_backbone(build_default, STRIDES, backbone, pretrained)
        # The default backbone contains the SPP block.
        self.neck = Neck(in_channels, widths[2:], depth, conv=conv, has_pooling=bool(backbone))
        self.head = DecoupledHead(
            DecoupledLevel(channels, widths[2], num_classes, conv) for channels in widths[2:]
        )

    def decode_offsets_and_scales(self, logits: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        return logits[..., :2], logits[..., 2:].clamp(max=MAX_LOG_SCALE).exp()

    def class_rows(self) -> dict[str, Tensor]:
        labels = torch.arange(self.num_classes)
        return {f"head.{level}.class_output": labels for level in range(len(STRIDES))}

    def get_output_layers(self) -> list[nn.Module]:
        box_outputs = [level.get_submodule("box_output") for level in self.head]
        return [*box_outputs, *super().get_output_layers()]
