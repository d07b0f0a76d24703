"""YOLOv7 (Wang et al. 2022): ELAN blocks, SPPCSPC, and reparameterized heads."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from detectors.errors import validate_choice
from detectors.layers.backbone import Stages
from detectors.layers.blocks import Conv, ConvFactory, TopDownMerge, concat, pyramid_pool
from detectors.layers.darknet import leaky_relu
from detectors.layers.heads import GridHead, ImplicitHead, RepConv
from detectors.models.yolo import (
    COCO_ANCHORS,
    LARGE_COCO_ANCHORS,
    YOLO,
    Anchors,
    decode_bounded_offsets_and_scales,
)
from detectors.ops.anchors import GridOutput

tiny_conv = partial(Conv, activation=leaky_relu)


class ELAN(nn.Module):
    """Efficient layer aggregation: two 1 x 1 branches, one followed by a chain of 3 x 3 layers.

    Both branches and every `concat_stride`-th output of the chain are concatenated and merged.
    """

    def __init__(
        self,
        conv: ConvFactory,
        in_channels: int,
        hidden: int,
        out_channels: int,
        chain_widths: Sequence[int],
        concat_stride: int = 1,
    ) -> None:
        super().__init__()
        self.concat_stride = concat_stride
        self.bypass, self.enter = conv(in_channels, hidden), conv(in_channels, hidden)
        widths = zip((hidden, *chain_widths), chain_widths, strict=False)
        self.chain = nn.ModuleList(conv(*pair, 3) for pair in widths)
        self.merge = conv(
            2 * hidden + sum(chain_widths[concat_stride - 1 :: concat_stride]), out_channels
        )

    def forward(self, x: Tensor) -> Tensor:
        chain_outputs = [self.enter(x)]
        for conv in self.chain:
            chain_outputs.append(conv(chain_outputs[-1]))
        return self.merge(concat([*chain_outputs[:: -self.concat_stride], self.bypass(x)]))


def build_tiny_elan(in_channels: int, out_channels: int) -> ELAN:
    """Return the ELAN block of the tiny variant."""
    return ELAN(tiny_conv, in_channels, out_channels // 2, out_channels, [out_channels // 2] * 2)


def build_neck_elan(in_channels: int, out_channels: int) -> ELAN:
    """Return the ELAN block in the neck of the full variant."""
    return ELAN(Conv, in_channels, out_channels, out_channels, [out_channels // 2] * 4)


def build_x_neck_elan(in_channels: int, out_channels: int) -> ELAN:
    """Return the ELAN block in the neck of the x variant."""
    hidden = out_channels * 4 // 5
    return ELAN(Conv, in_channels, hidden, out_channels, [hidden] * 6, concat_stride=2)


class DownsampleBlock(nn.Module):
    """Downsample by 2 with max pooling and with a strided convolution, and concatenate both."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.pooled = Conv(in_channels, half)
        self.strided = nn.Sequential(Conv(in_channels, half), Conv(half, half, 3, 2))

    def forward(self, x: Tensor) -> Tensor:
        return concat([self.strided(x), self.pooled(F.max_pool2d(x, 2))])


class SPPCSPC(nn.Module):
    """Spatial pyramid pooling inside a cross-stage partial block."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.enter, self.bypass = Conv(in_channels, width), Conv(in_channels, width)
        self.before_pool = nn.Sequential(Conv(width, width, 3), Conv(width, width))
        self.after_pool = nn.Sequential(Conv(4 * width, width), Conv(width, width, 3))
        self.merge = Conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.after_pool(concat(pyramid_pool(self.before_pool(self.enter(x)))))
        return self.merge(concat([pooled, self.bypass(x)]))


class TinySPP(nn.Module):
    """The tiny variant's version of `SPPCSPC`, with 1 x 1 convolutions only."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.bypass, self.enter = tiny_conv(in_channels, width), tiny_conv(in_channels, width)
        self.after_pool, self.merge = tiny_conv(4 * width, width), tiny_conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.after_pool(concat(pyramid_pool(self.enter(x))[::-1]))
        return self.merge(concat([pooled, self.bypass(x)]))


def build_full_backbone(stem_width: int, chain_length: int) -> Stages:
    """Return the backbone of the full and x variants. Digits in names are log2 of the stride."""

    def build_elan(in_channels: int, hidden: int, out_channels: int) -> ELAN:
        return ELAN(
            Conv, in_channels, hidden, out_channels, [hidden] * chain_length, concat_stride=2
        )

    width1, width2, out_width2, width3, width4 = (stem_width * 2**power for power in range(1, 6))
    stem = [Conv(3, stem_width, 3), Conv(stem_width, width1, 3, 2)]
    stem += [Conv(width1, width1, 3), Conv(width1, width2, 3, 2)]
    stages = [
        [
            *stem,
            build_elan(width2, 64, out_width2),
            DownsampleBlock(out_width2, out_width2),
            build_elan(out_width2, 128, width3),
        ],
        [DownsampleBlock(width3, width3), build_elan(width3, 256, width4)],
        [DownsampleBlock(width4, width4), build_elan(width4, 256, width4)],
    ]
    return Stages(stages, [width3, width4, width4])


def build_tiny_backbone() -> Stages:
    """Return the backbone of the tiny variant."""
    stem = [tiny_conv(3, 32, 3, 2), tiny_conv(32, 64, 3, 2), build_tiny_elan(64, 64)]
    first, *rest = (
        [nn.MaxPool2d(2), build_tiny_elan(width, 2 * width)] for width in (64, 128, 256)
    )
    return Stages([[*stem, *first], *rest], [128, 256, 512])


BACKBONES: dict[str, Callable[[], Stages]] = {
    "tiny": build_tiny_backbone,
    "full": partial(build_full_backbone, 32, 4),
    "x": partial(build_full_backbone, 40, 6),
}
# The finest level's width, and the block.
NECKS = {
    "tiny": (64, build_tiny_elan),
    "full": (128, build_neck_elan),
    "x": (160, build_x_neck_elan),
}


class Neck(nn.Module):
    """Path aggregation. Returns the inputs of the auxiliary head and those of the lead head."""

    def __init__(self, in_channels: Sequence[int], variant: str) -> None:
        super().__init__()
        in3, in4, in5 = in_channels
        (finest_width, build_elan), is_tiny = NECKS[variant], variant == "tiny"
        self.widths = width3, width4, width5 = finest_width, 2 * finest_width, 4 * finest_width
        conv: ConvFactory = tiny_conv if is_tiny else Conv

        def build_downsample(width: int) -> nn.Module:
            return conv(width, 2 * width, 3, 2) if is_tiny else DownsampleBlock(width, 2 * width)

        self.pool = (TinySPP if is_tiny else SPPCSPC)(in5, width5)
        self.merge4, self.top_down4 = (
            TopDownMerge(conv, width5, in4, width4),
            build_elan(2 * width4, width4),
        )
        self.merge3, self.top_down3 = (
            TopDownMerge(conv, width4, in3, width3),
            build_elan(2 * width3, width3),
        )
        self.down3, self.bottom_up4 = build_downsample(width3), build_elan(2 * width4, width4)
        self.down4, self.bottom_up5 = build_downsample(width4), build_elan(2 * width5, width5)
        self.outputs = nn.ModuleList(
            RepConv(width, 2 * width) if variant == "full" else conv(width, 2 * width, 3)
            for width in self.widths
        )

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        x5 = self.pool(features[2])
        x4 = self.top_down4(self.merge4(x5, features[1]))
        x3 = self.top_down3(self.merge3(x4, features[0]))
        y4 = self.bottom_up4(concat([self.down3(x3), x4]))
        y5 = self.bottom_up5(concat([self.down4(y4), x5]))
        return [x3, x4, x5], [conv(x) for conv, x in zip(self.outputs, (x3, y4, y5), strict=True)]


class YOLOv7(YOLO):
    """YOLOv7 tiny, full or x. `auxiliary` adds a second head, for training only."""

    name = "yolov7"
    default_image_size = 640

    def __init__(
        self,
        num_classes: int,
        variant: str = "tiny",
        *,
        anchors: Anchors | None = None,
        auxiliary: bool = False,
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, BACKBONES)
        strides = 8, 16, 32
        default_anchors = COCO_ANCHORS if variant == "tiny" else LARGE_COCO_ANCHORS
        super().__init__(
            num_classes, strides, anchors or default_anchors, variant=variant, auxiliary=auxiliary
        )
        in_channels = self.set_backbone(BACKBONES[variant], strides, backbone, pretrained)
        self.neck = neck = Neck(in_channels, variant)
        self.head = ImplicitHead(self.make_head([2 * width for width in neck.widths]))
        self.auxiliary_head = self.make_head(neck.widths) if auxiliary else None

    @property
    def supports_sparse_head(self) -> bool:
        return type(self).forward is YOLOv7.forward and type(self.head) in (GridHead, ImplicitHead)

    def forward(self, images: Tensor) -> GridOutput:
        self.check_image_size((images.shape[2], images.shape[3]))
        top_down, features = self.neck(self.backbone(images))
        auxiliary = self.auxiliary_head(top_down) if self.auxiliary_head else None
        return GridOutput(self.head(features), self.make_grid(features), auxiliary)

    def decode_offsets_and_scales(self, logits: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        return decode_bounded_offsets_and_scales(logits)

    def class_rows(self) -> dict[str, Tensor]:
        rows = super().class_rows()
        scales = (name for name, _ in self.named_parameters() if name.startswith("head.scales."))
        return rows | dict.fromkeys(scales, rows["head.convs.0"])

    def get_output_layers(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if isinstance(layer, GridHead)]

    def fuse_inplace(self) -> None:
        """Remove the auxiliary head."""
        self.auxiliary_head = None
