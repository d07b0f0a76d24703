"""YOLOv3 (Redmon and Farhadi 2018): Darknet-53 and a feature pyramid."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from detectors.errors import validate_choice
from detectors.layers.backbone import Stages
from detectors.layers.blocks import Bottleneck, PyramidPool, concat
from detectors.layers.darknet import build_alternating_convs, leaky_conv
from detectors.models.yolo import COCO_ANCHORS, NMS_TYPES, YOLO, Anchors
from detectors.models.yolov2 import build_tiny_darknet
from detectors.ops.boxes import IoUType

TINY_ANCHORS: Anchors = (((10, 14), (23, 27), (37, 58)), ((81, 82), (135, 169), (344, 319)))


def build_darknet53() -> Stages:
    """Return Darknet-53, with outputs at strides 8, 16 and 32."""

    def build_stage(width: int, depth: int) -> list[nn.Module]:
        downsample = leaky_conv(width // 2, width, 3, 2)
        return [downsample, *(Bottleneck(leaky_conv, width, width // 2) for _ in range(depth))]

    first = [leaky_conv(3, 32, 3), *build_stage(64, 1), *build_stage(128, 2), *build_stage(256, 8)]
    return Stages([first, build_stage(512, 8), build_stage(1024, 4)], [256, 512, 1024])


class PyramidLevelSpec(NamedTuple):
    """The shape of one level of a `FeaturePyramid`."""

    lateral: int  # channels that come from the coarser level
    width: int  # of the trunk; the head gets twice as many
    depth: int  # convolutions in the trunk
    pooling: bool = False  # whether spatial pyramid pooling splits the trunk


TINY_LEVELS = PyramidLevelSpec(0, 256, 1), PyramidLevelSpec(128, 128, 0)
FINER_LEVELS = PyramidLevelSpec(256, 256, 5), PyramidLevelSpec(128, 128, 5)
LEVELS = {  # coarsest first
    "tiny": TINY_LEVELS,
    "tiny_3l": (*TINY_LEVELS, PyramidLevelSpec(128, 64, 0)),
    "full": (PyramidLevelSpec(0, 512, 5), *FINER_LEVELS),
    "spp": (PyramidLevelSpec(0, 512, 3, pooling=True), *FINER_LEVELS),
}


class PyramidLevel(nn.Module):
    """One level of the top-down path. Returns the input of the finer level and that of the head."""

    def __init__(
        self, coarser_channels: int, in_channels: int, spec: PyramidLevelSpec, upsample: str
    ) -> None:
        super().__init__()
        lateral, width, depth, pooling = spec
        self.from_coarser = None
        if lateral:
            up = nn.Upsample(scale_factor=2, mode=upsample)
            self.from_coarser = nn.Sequential(leaky_conv(coarser_channels, lateral), up)
        self.trunk = build_alternating_convs(in_channels + lateral, width, depth)
        if pooling:
            self.trunk.extend([PyramidPool(), *build_alternating_convs(4 * width, width, depth)])
        self.output = leaky_conv(width if depth else in_channels + lateral, 2 * width, 3)
        self.top_down_channels = width if depth else 2 * width  # without a trunk, the head's input

    def forward(self, x: Tensor, coarser: Tensor | None) -> tuple[Tensor, Tensor]:
        trunk = self.trunk(concat([self.from_coarser(coarser), x]) if self.from_coarser else x)
        output = self.output(trunk)
        return trunk if self.trunk else output, output


class FeaturePyramid(nn.ModuleList):
    """The neck of YOLOv3 and the tiny YOLOv4. `levels` are given coarsest first."""

    def __init__(
        self,
        in_channels: Sequence[int],
        levels: Sequence[PyramidLevelSpec],
        upsample: str = "nearest",
    ) -> None:
        super().__init__()
        coarser_channels = 0
        for channels, level in zip(in_channels[::-1], levels, strict=True):
            self.append(layers := PyramidLevel(coarser_channels, channels, level, upsample))
            coarser_channels = layers.top_down_channels
        self.channels = [2 * level.width for level in levels[::-1]]

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        coarser, outputs = None, []
        for level, x in zip(self, features[::-1], strict=True):
            coarser, output = level(x, coarser)
            outputs.append(output)
        return outputs[::-1]


class YOLOv3(YOLO):
    """Three levels, or two in "tiny". "spp" is "full" with spatial pyramid pooling.

    Args:
        upsample: "nearest" or "bilinear".
        nms: as in `YOLOv4`.
    """

    name = "yolov3"
    default_image_size = 416

    def __init__(
        self,
        num_classes: int,
        variant: str = "tiny",
        *,
        anchors: Anchors | None = None,
        upsample: str = "nearest",
        nms: IoUType = "iou",
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, LEVELS)
        validate_choice("upsample", upsample, ["nearest", "bilinear"])
        validate_choice("nms", nms, NMS_TYPES)
        has_two_levels = variant == "tiny"
        strides, default_anchors = (
            ((16, 32), TINY_ANCHORS) if has_two_levels else ((8, 16, 32), COCO_ANCHORS)
        )
        super().__init__(
            num_classes,
            strides,
            anchors or default_anchors,
            variant=variant,
            upsample=upsample,
            nms=nms,
        )
        self.nms = nms
        build_default_backbone = (
            partial(build_tiny_darknet, len(strides))
            if variant.startswith("tiny")
            else build_darknet53
        )
        in_channels = self.set_backbone(build_default_backbone, strides, backbone, pretrained)
        self.neck = neck = FeaturePyramid(in_channels, LEVELS[variant], upsample)
        self.head = self.make_head(neck.channels)
