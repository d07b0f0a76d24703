"""YOLOv5 (Jocher et al., releases 6.0 to 7.0): a CSP backbone, SPPF and a PAN neck."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from detectors.errors import validate_choice
from detectors.layers.backbone import Stages
from detectors.layers.blocks import (
    Bottleneck,
    Conv,
    ConvFactory,
    apply_conv_pair,
    concat,
    pyramid_pool,
)
from detectors.models.yolo import COCO_ANCHORS, YOLO, Anchors, decode_bounded_offsets_and_scales

# Factors on the depth and on the width of size l.
VARIANTS = {"n": (0.33, 0.25), "s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1, 1), "x": (1.33, 1.25)}


class C3(nn.Module):
    """A cross-stage partial block: half of the channels skip the bottlenecks."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int,
        *,
        residual: bool,
        conv: ConvFactory = Conv,
    ) -> None:
        super().__init__()
        half = out_channels // 2
        self.enter = Conv(in_channels, half)
        self.bypass = Conv(in_channels, half)
        self.merge = Conv(out_channels, out_channels)
        self.units = nn.Sequential(*(Bottleneck(conv, half, half, residual) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        entered, bypassed = apply_conv_pair(self.enter, self.bypass, x)
        return self.merge(concat([self.units(entered), bypassed]))


class SPPF(nn.Module):
    """Spatial pyramid pooling, computed by repeated 5 x 5 max pooling."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.reduce = Conv(in_channels, in_channels // 2)
        self.merge = Conv(in_channels // 2 * 4, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(concat(pyramid_pool(self.reduce(x))))


def build_csp_backbone(widths: Sequence[int], depths: Sequence[int]) -> Stages:
    """Return the backbone: a stem of `widths[0]` channels, then four C3 stages of `depths`."""
    stages = [
        [
            Conv(in_channels, out_channels, 3, 2),
            C3(out_channels, out_channels, depth, residual=True),
        ]
        for in_channels, out_channels, depth in zip(widths[:-1], widths[1:], depths, strict=True)
    ]
    stem = Conv(3, widths[0], 6, 2)
    return Stages([[stem, *stages[0], *stages[1]], stages[2], stages[3]], widths[2:])


class Neck(nn.Module):
    """SPPF and a path aggregation network. The digits in names are log2 of the stride."""

    def __init__(
        self,
        in_channels: Sequence[int],
        widths: Sequence[int],
        depth: int,
        upsample: str = "nearest",
        *,
        conv: ConvFactory = Conv,
        has_pooling: bool = True,
    ) -> None:
        super().__init__()
        in3, in4, in5 = in_channels
        width3, width4, width5 = widths

        def build_upsample(width: int) -> nn.Module:
            if upsample == "transposed":
                return nn.ConvTranspose2d(width, width, 2, 2)
            return nn.Upsample(scale_factor=2)

        self.pool = SPPF(in5, width5) if has_pooling else nn.Identity()
        self.lateral5, self.up5 = Conv(width5, width4), build_upsample(width4)
        self.top_down4 = C3(width4 + in4, width4, depth, residual=False, conv=conv)
        self.lateral4, self.up4 = Conv(width4, width3), build_upsample(width3)
        self.top_down3 = C3(width3 + in3, width3, depth, residual=False, conv=conv)
        self.down3 = conv(width3, width3, 3, 2)
        self.bottom_up4 = C3(2 * width3, width4, depth, residual=False, conv=conv)
        self.down4 = conv(width4, width4, 3, 2)
        self.bottom_up5 = C3(2 * width4, width5, depth, residual=False, conv=conv)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        x3, x4, x5 = features
        x5 = self.lateral5(self.pool(x5))
        x4 = self.lateral4(self.top_down4(concat([self.up5(x5), x4])))
        x3 = self.top_down3(concat([self.up4(x4), x3]))
        x4 = self.bottom_up4(concat([self.down3(x3), x4]))
        x5 = self.bottom_up5(concat([self.down4(x4), x5]))
        return [x3, x4, x5]


class YOLOv5(YOLO):
    """YOLOv5 in sizes n, s, m, l and x, upsampling by "nearest" or "transposed" convolution."""

    name = "yolov5"
    default_image_size = 640

    def __init__(
        self,
        num_classes: int,
        variant: str = "n",
        *,
        anchors: Anchors | None = None,
        upsample: str = "nearest",
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, VARIANTS)
        validate_choice("upsample", upsample, ["nearest", "transposed"])
        super().__init__(
            num_classes, (8, 16, 32), anchors or COCO_ANCHORS, variant=variant, upsample=upsample
        )
        depth_factor, width_factor = VARIANTS[variant]
        widths = [
            math.ceil(channels * width_factor / 8) * 8 for channels in (64, 128, 256, 512, 1024)
        ]
        depths = [max(round(count * depth_factor), 1) for count in (3, 6, 9, 3)]
        build_default_backbone = partial(build_csp_backbone, widths, depths)
        in_channels = self.set_backbone(build_default_backbone, self.strides, backbone, pretrained)
        self.neck = Neck(in_channels, widths[2:], depths[0], upsample)
        self.head = self.make_head(widths[2:])

    def decode_offsets_and_scales(self, logits: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        return decode_bounded_offsets_and_scales(logits)
