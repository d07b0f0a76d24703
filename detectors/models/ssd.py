"""SSD (Liu et al. 2016): default boxes on six feature maps of decreasing size."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.errors import ConfigError, validate_choice, validate_positive_numbers
from detectors.layers.backbone import RESNET18
from detectors.layers.vgg import VGG16, build_layer_with_relu, copy_weights
from detectors.models.base import SHARED_ROW, DetectionNetwork
from detectors.ops.anchors import flatten_head_output, generate_priors
from detectors.ops.boxes import BoxCoder
from detectors.preprocessing import Preprocessing, parse_image_size
from detectors.structures import Size

ANCHOR_SIZES_AT_300 = 30, 60, 111, 162, 213, 264, 315
ASPECT_RATIOS = (2,), (2, 3), (2, 3), (2, 3), (2,), (2,)
STRIDES = 8, 16, 32, 64  # the last two maps are unpadded, so their cells divide the image


class SSDOutput(NamedTuple):
    """The raw output for P default boxes."""

    logits: Tensor  # [B, P, C + 1], background last
    deltas: Tensor  # [B, P, 4]
    priors: Tensor  # [P, 4]
    size: Size


class L2Norm(nn.Module):
    """L2 normalization over channels with a learned scale, for the large values of conv4_3."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((channels,), 20.0))

    def forward(self, x: Tensor) -> Tensor:
        return (F.normalize(x.float()) * self.scale[:, None, None]).to(x.dtype)


class ExtraBlock(nn.Sequential):
    """Downsample by 2 if `halve`, or else shrink each side by two cells, to at least one."""

    def __init__(self, in_channels: int, out_channels: int, halve: bool) -> None:
        stride, padding = (2, 1) if halve else (1, 0)
        downsample = nn.Conv2d(out_channels // 2, out_channels, 3, stride, padding)
        super().__init__(
            *build_layer_with_relu(nn.Conv2d(in_channels, out_channels // 2, 1)),
            *build_layer_with_relu(downsample),
        )
        self.halve = halve

    def forward(self, x: Tensor) -> Tensor:
        if not self.halve and min(x.shape[2:]) < 3:
            x = F.pad(x, (0, max(3 - x.shape[3], 0), 0, max(3 - x.shape[2], 0)))
        return super().forward(x)


class SSD(DetectionNetwork):
    """The vgg16 variant is SSD300. Any other backbone gives the first three maps itself.

    Args:
        image_size: the training size, which scales the default `sizes`.
        sizes: in pixels, the side of each map's default boxes, and one more for the last mean.
        ratios: for each map, the aspect ratios besides 1; each is used both ways.
        variances: of `BoxCoder`.
    """

    name = "ssd"
    default_image_size = 300
    size_multiple = 1
    nms_iou = 0.45
    shapes: Tensor  # [A of all maps, 2]

    def __init__(
        self,
        num_classes: int,
        variant: str = "resnet18",
        *,
        image_size: int | Sequence[int] = 300,
        sizes: Sequence[float] | None = None,
        ratios: Sequence[Sequence[float]] = ASPECT_RATIOS,
        variances: Sequence[float] = (0.1, 0.2),
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, ["resnet18", "vgg16"])
        if not isinstance(ratios, list | tuple) or len(ratios) != len(ASPECT_RATIOS):
            raise ConfigError(f"ratios must hold a list for each of the six maps; got {ratios}")
        self.ratios = [validate_positive_numbers("ratios", level) for level in ratios]
        variances = validate_positive_numbers("variances", variances, 2)
        super().__init__(num_classes, variant=variant, ratios=self.ratios, variances=variances)
        self.coder = BoxCoder(*variances)
        self.anchors_per_cell = [2 + 2 * len(level) for level in self.ratios]
        self.register_buffer("shapes", torch.empty(sum(self.anchors_per_cell), 2), persistent=False)
        mean_side = math.sqrt(math.prod(parse_image_size(image_size)))
        self.set_anchor_sizes(sizes or [size * mean_side / 300 for size in ANCHOR_SIZES_AT_300])

        self.norm: nn.Module = nn.Identity()
        self.fully_connected = nn.Sequential()
        if variant == "vgg16" and not backbone:
            channels = self._build_vgg16(pretrained)
        else:
            channels = list(self.set_timm_backbone(backbone, RESNET18, [8, 16, 32], pretrained))
        self.extras = nn.ModuleList()
        for level in range(len(channels), len(ASPECT_RATIOS)):
            out_channels = 512 if level == 2 else 256
            self.extras.append(ExtraBlock(channels[-1], out_channels, halve=level < len(STRIDES)))
            channels.append(out_channels)
        self.class_heads, self.box_heads = (
            nn.ModuleList(
                _build_head_conv(in_channels, count * outputs_per_anchor)
                for in_channels, count in zip(channels, self.anchors_per_cell, strict=True)
            )
            for outputs_per_anchor in (num_classes + 1, 4)
        )

    def _build_vgg16(self, pretrained: bool) -> list[int]:
        """Build VGG16 with fc6 and fc7 as convolutions, and return the channels of its two maps."""
        self.backbone = vgg = VGG16(levels=2)
        self.record_backbone(None, pretrained)
        self.norm = L2Norm(512)
        self.fully_connected.append(nn.MaxPool2d(3, 1, 1))
        self.fully_connected.extend(
            build_layer_with_relu(nn.Conv2d(512, 1024, 3, padding=6, dilation=6))
        )
        self.fully_connected.extend(build_layer_with_relu(nn.Conv2d(1024, 1024, 1)))
        if pretrained:
            fc6, bias6, fc7, bias7 = vgg.load_imagenet()
            subsampled = [fc6[::4, :, ::3, ::3], bias6[::4], fc7[::4, ::4], bias7[::4]]
            copy_weights(list(self.fully_connected.parameters()), subsampled)
        return [512, 1024]

    def set_anchor_sizes(self, sizes: Sequence[float]) -> None:
        """Set the default boxes from `sizes`, as described for the constructor."""
        self.arguments["sizes"] = sizes = validate_positive_numbers(
            "sizes", sizes, len(ASPECT_RATIOS) + 1
        )
        shapes = []
        for size, next_size, ratios in zip(sizes, sizes[1:], self.ratios, strict=False):
            shapes += [(size, size), (math.sqrt(size * next_size),) * 2]
            for sqrt_ratio in map(math.sqrt, ratios):
                shapes += [
                    (size * sqrt_ratio, size / sqrt_ratio),
                    (size / sqrt_ratio, size * sqrt_ratio),
                ]
        self.shapes = self.shapes.new_tensor(shapes)

    def forward(self, images: Tensor) -> SSDOutput:
        size = height, width = images.shape[2], images.shape[3]
        first, *features, last = self.backbone(images)
        features = [self.norm(first), *features, self.fully_connected(last)]
        for extra in self.extras:
            features.append(extra(features[-1]))

        clipped_shapes = torch.stack(
            [self.shapes[:, 0].clamp(max=width), self.shapes[:, 1].clamp(max=height)], 1
        )
        # Slices, since OpenCV cannot load an exported split of constants.
        shapes_by_level = [
            clipped_shapes[start:end]
            for start, end in pairwise([0, *accumulate(self.anchors_per_cell)])
        ]
        logits, deltas, priors = [], [], []
        for level, (x, shapes) in enumerate(zip(features, shapes_by_level, strict=True)):
            logits.append(flatten_head_output(self.class_heads[level](x), self.num_classes + 1))
            deltas.append(flatten_head_output(self.box_heads[level](x), 4))
            rows, columns = x.shape[2:]
            steps = (
                (STRIDES[level],) * 2 if level < len(STRIDES) else (height / rows, width / columns)
            )
            priors.append(generate_priors(shapes, (rows, columns), steps))
        return SSDOutput(torch.cat(logits, 1), torch.cat(deltas, 1), torch.cat(priors), size)

    def decode(self, output: SSDOutput) -> tuple[Tensor, Tensor]:
        scores = output.logits.mT.contiguous().float().softmax(1).mT  # faster for few classes
        return self.coder.decode(output.deltas, output.priors, output.size), scores[..., :-1]

    def class_rows(self) -> dict[str, Tensor]:
        classes = torch.tensor([*range(self.num_classes), SHARED_ROW])
        return {
            f"class_heads.{level}": classes.repeat(count)
            for level, count in enumerate(self.anchors_per_cell)
        }

    def get_output_layers(self) -> list[nn.Module]:
        return [self.class_heads, self.box_heads]

    def get_imagenet_layers(self) -> list[nn.Module]:
        return [self.backbone, self.fully_connected]

    def build_preprocessing(self, size: Size, *, stretch: bool = False) -> Preprocessing:
        return Preprocessing(size, stretch)  # no trim_to: the last priors depend on the size


def _build_head_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    nn.init.normal_(conv.weight, std=0.003)
    return conv
