"""YOLOv4 (Bochkovskiy et al. 2020): CSPDarknet-53, SPP and a PAN neck."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from detectors.errors import ConfigError, validate_choice, validate_int, validate_range
from detectors.layers.backbone import Backbone, Stages
from detectors.layers.blocks import Bottleneck, TopDownMerge, concat, pyramid_pool
from detectors.layers.darknet import build_alternating_convs, leaky_conv, mish_conv
from detectors.models.yolo import LARGE_COCO_ANCHORS, NMS_TYPES, YOLO, Anchors
from detectors.models.yolov3 import TINY_ANCHORS, TINY_LEVELS, FeaturePyramid, PyramidLevelSpec
from detectors.ops.boxes import IoUType

TINY_VARIANTS = {"tiny": TINY_LEVELS, "tiny_3l": (*TINY_LEVELS, PyramidLevelSpec(64, 64, 0))}


class CSPStage(nn.Module):
    """A cross-stage partial stage: downsampling, then `depth` residual blocks beside a bypass."""

    def __init__(self, width: int, branch_width: int, depth: int) -> None:
        super().__init__()
        self.down = mish_conv(width // 2, width, 3, 2)
        self.bypass = mish_conv(width, branch_width)
        self.units = nn.Sequential(
            mish_conv(width, branch_width),
            *(Bottleneck(mish_conv, branch_width, width // 2) for _ in range(depth)),
            mish_conv(branch_width, branch_width),
        )
        self.merge = mish_conv(2 * branch_width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        bypass = self.bypass(x)
        return self.merge(concat([self.units(x), bypass]))


def build_csp_darknet53() -> Stages:
    """Return CSPDarknet-53, with outputs at strides 8, 16 and 32."""
    first = [mish_conv(3, 32, 3), CSPStage(64, 64, 1), CSPStage(128, 64, 2), CSPStage(256, 128, 8)]
    return Stages([first, [CSPStage(512, 256, 8)], [CSPStage(1024, 512, 4)]], [256, 512, 1024])


class TinyStage(nn.Module):
    """A stage of `TinyBackbone`. Returns its pooled output and its inner branch before pooling."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.enter = leaky_conv(width, width, 3)
        self.first, self.second = leaky_conv(half, half, 3), leaky_conv(half, half, 3)
        self.merge = leaky_conv(width, width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.enter(x)
        first = self.first(x.chunk(2, 1)[1])
        inner = self.merge(concat([self.second(first), first]))
        return F.max_pool2d(concat([x, inner]), 2), inner


class TinyBackbone(Backbone):
    """The backbone of YOLOv4-tiny, with 2 or 3 output `levels`."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.channels = (128, 256, 512)[-levels:]
        self.stem = nn.Sequential(leaky_conv(3, 32, 3, 2), leaky_conv(32, 64, 3, 2))
        self.stages = nn.ModuleList(TinyStage(width) for width in (64, 128, 256))
        self.last = leaky_conv(512, 512, 3)

    def forward(self, images: Tensor) -> list[Tensor]:
        x, features = self.stem(images), []
        for stage in self.stages:
            x, inner = stage(x)
            features.append(inner)
        return [*features, self.last(x)][-len(self.channels) :]


class Neck(nn.Module):
    """SPP and a path aggregation network. The digits in names are log2 of the stride."""

    channels = (256, 512, 1024)

    def __init__(self, in_channels: Sequence[int]) -> None:
        super().__init__()
        in3, in4, in5 = in_channels
        self.before_pool, self.after_pool = (
            build_alternating_convs(in5, 512, 3),
            build_alternating_convs(2048, 512, 3),
        )
        self.merge4, self.top_down4 = (
            TopDownMerge(leaky_conv, 512, in4, 256),
            build_alternating_convs(512, 256, 5),
        )
        self.merge3, self.top_down3 = (
            TopDownMerge(leaky_conv, 256, in3, 128),
            build_alternating_convs(256, 128, 5),
        )
        self.output3 = leaky_conv(128, 256, 3)
        self.down3, self.bottom_up4 = (
            leaky_conv(128, 256, 3, 2),
            build_alternating_convs(512, 256, 5),
        )
        self.output4 = leaky_conv(256, 512, 3)
        self.down4, self.bottom_up5 = (
            leaky_conv(256, 512, 3, 2),
            build_alternating_convs(1024, 512, 5),
        )
        self.output5 = leaky_conv(512, 1024, 3)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        x3, x4, x5 = features
        x5 = self.after_pool(concat(pyramid_pool(self.before_pool(x5))[::-1]))
        x4 = self.top_down4(self.merge4(x5, x4))
        x3 = self.top_down3(self.merge3(x4, x3))
        x4 = self.bottom_up4(concat([self.down3(x3), x4]))
        x5 = self.bottom_up5(concat([self.down4(x4), x5]))
        return [self.output3(x3), self.output4(x4), self.output5(x5)]


class YOLOv4(YOLO):
    """Three levels, or two in "tiny".

    Args:
        scale_x_y: for each level, the factor on the sigmoid of the center offset, which lets a
            center reach the edge of its cell.
        drop_block: the fraction of the backbone's outputs that DropBlock zeroes in training, in
            squares of `drop_block_size`.
        nms: "iou"; "diou" to keep overlapping boxes whose centers are far apart; or Darknet's
            "greedynms", which keeps more of them.
    """

    name = "yolov4"
    default_image_size = 416
    scale_x_y: Tensor

    def __init__(
        self,
        num_classes: int,
        variant: str = "tiny",
        *,
        anchors: Anchors | None = None,
        scale_x_y: Sequence[float] | None = None,
        drop_block: float = 0.0,
        drop_block_size: int = 3,
        nms: IoUType = "iou",
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, [*TINY_VARIANTS, "full"])
        validate_choice("nms", nms, NMS_TYPES)
        validate_range("drop_block", drop_block, 0, 1)
        validate_int("drop_block_size", drop_block_size)
        is_tiny, has_two_levels = variant in TINY_VARIANTS, variant == "tiny"
        strides = (16, 32) if has_two_levels else (8, 16, 32)
        default_anchors = TINY_ANCHORS if has_two_levels else LARGE_COCO_ANCHORS
        scale_x_y = scale_x_y or ([1.05] * len(strides) if is_tiny else [1.2, 1.1, 1.05])
        if not isinstance(scale_x_y, list | tuple) or len(scale_x_y) != len(strides):
            raise ConfigError(f"scale_x_y must have {len(strides)} values; got {scale_x_y}")
        super().__init__(
            num_classes,
            strides,
            anchors or default_anchors,
            variant=variant,
            scale_x_y=list(scale_x_y),
            drop_block=drop_block,
            drop_block_size=drop_block_size,
            nms=nms,
        )
        self.nms, self.drop_block, self.drop_block_size = nms, drop_block, drop_block_size
        self.register_buffer("scale_x_y", self.anchors.new_tensor(scale_x_y), persistent=False)
        build_default_backbone = (
            partial(TinyBackbone, len(strides)) if is_tiny else build_csp_darknet53
        )
        in_channels = self.set_backbone(build_default_backbone, strides, backbone, pretrained)
        neck = FeaturePyramid(in_channels, TINY_VARIANTS[variant]) if is_tiny else Neck(in_channels)
        self.neck, self.head = neck, self.make_head(neck.channels)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        features = self.backbone(images)
        if self.training and self.drop_block:
            from torchvision.ops import drop_block2d  # slow to import

            # A block must be odd and fit the map.
            sizes = [(min(self.drop_block_size, *x.shape[2:]) - 1) | 1 for x in features]
            features = [
                drop_block2d(x, self.drop_block, size)
                for x, size in zip(features, sizes, strict=True)
            ]
        return self.neck(features)

    def decode_offsets_and_scales(self, logits: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        offset, scale = super().decode_offsets_and_scales(logits, priors)
        return self.scale_x_y[priors[..., 5:].long()] * (offset - 0.5) + 0.5, scale
