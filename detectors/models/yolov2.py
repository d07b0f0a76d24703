"""YOLOv2 (Redmon and Farhadi 2017): Darknet-19, anchors, and a passthrough of finer features."""

from collections.abc import Sequence

from torch import Tensor, nn

from detectors.errors import validate_choice, validate_int
from detectors.layers.backbone import Stages
from detectors.layers.blocks import concat
from detectors.layers.darknet import (
    SameSizePool,
    build_alternating_convs,
    leaky_conv,
    pooled_convs,
    reorg,
)
from detectors.models.yolo import YOLO, Anchors

# Darknet's, from cells to pixels: clustered from Pascal VOC for tiny, and from COCO for full.
ANCHORS: dict[str, Anchors] = {
    "tiny": [
        [(34.56, 38.08), (109.44, 141.12), (212.16, 364.16), (301.44, 163.52), (531.84, 336.64)]
    ],
    "full": [[(18.33, 21.68), (59.98, 66.0), (106.83, 175.18), (252.25, 112.89), (312.66, 293.38)]],
}


def build_tiny_darknet(levels: int = 2) -> Stages:
    """Return the backbone of the tiny YOLOv2 and YOLOv3, with 2 or 3 output `levels`."""
    last = [nn.MaxPool2d(2), leaky_conv(256, 512, 3), SameSizePool(), leaky_conv(512, 1024, 3)]
    first = pooled_convs([16, 32, 64, 128, 256])
    if levels == 3:
        return Stages([first[:-2], first[-2:], last], [128, 256, 1024])
    return Stages([first, last], [256, 1024])


def build_darknet19() -> Stages:
    """Return Darknet-19, with outputs at strides 16 and 32."""

    def build_stage(in_channels: int, count: int) -> list[nn.Module]:
        return [
            nn.MaxPool2d(2),
            *build_alternating_convs(in_channels, in_channels, count, first_kernel=3),
        ]

    first = [
        *pooled_convs([32, 64]),
        *build_stage(64, 3),
        *build_stage(128, 3),
        *build_stage(256, 5),
    ]
    return Stages([first, build_stage(512, 5)], [512, 1024])


class Neck(nn.Module):
    """`depth` convolutions at stride 32, merged with the stride 16 map if `passthrough`."""

    def __init__(
        self, in_channels: Sequence[int], depth: int, passthrough: bool, out_channels: int
    ) -> None:
        super().__init__()
        widths = [in_channels[1], *[1024] * depth]
        self.convs = nn.Sequential(*(leaky_conv(width, 1024, 3) for width in widths[:-1]))
        self.passthrough = leaky_conv(in_channels[0], 64) if passthrough else None
        passthrough_channels = 4 * 64 if passthrough else 0
        self.merge = leaky_conv(widths[-1] + passthrough_channels, out_channels, 3)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        fine, x = features[0], self.convs(features[1])
        if self.passthrough:
            x = concat([reorg(self.passthrough(fine)), x])
        return [self.merge(x)]


class YOLOv2(YOLO):
    """One level at stride 32, with a class softmax.

    Args:
        passthrough: whether finer features join the last map; by default, in the full variant.
        head_width: the channels that the head reads. Darknet's tiny network for COCO has 512.
    """

    name = "yolov2"
    default_image_size = 416
    min_object_size = 32

    def __init__(
        self,
        num_classes: int,
        variant: str = "tiny",
        *,
        anchors: Anchors | None = None,
        passthrough: bool | None = None,
        head_width: int = 1024,
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, ANCHORS)
        validate_int("head_width", head_width)
        is_full = variant == "full"
        passthrough = is_full if passthrough is None else passthrough
        super().__init__(
            num_classes,
            [32],
            anchors or ANCHORS[variant],
            variant=variant,
            passthrough=passthrough,
            head_width=head_width,
        )
        in_channels = self.set_backbone(
            build_darknet19 if is_full else build_tiny_darknet, [16, 32], backbone, pretrained
        )
        self.neck = Neck(in_channels, 2 if is_full else 0, passthrough, head_width)
        self.head = self.make_head([head_width])

    def compute_class_probabilities(self, logits: Tensor) -> Tensor:
        return logits[..., 5:].float().softmax(-1)

    @classmethod
    def select_base_image_size(cls, longest_side: int) -> int:
        return super().select_base_image_size(max(longest_side, 320))  # at least a 10 x 10 grid
