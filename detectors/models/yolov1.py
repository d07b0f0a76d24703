"""YOLOv1 (Redmon et al. 2016): convolutions, then linear layers that predict the whole grid."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from detectors.errors import ConfigError, validate_choice, validate_int, validate_range
from detectors.layers.backbone import Stages
from detectors.layers.blocks import ConvFactory
from detectors.layers.darknet import build_alternating_convs, leaky_conv, leaky_relu, pooled_convs
from detectors.models.base import SHARED_ROW
from detectors.models.yolo import YOLO
from detectors.ops.anchors import GridOutput
from detectors.preprocessing import Preprocessing, parse_image_size
from detectors.structures import Size

STRIDE = 64
# No sigmoid damps the outputs, so on BatchNorm's unit features every update would overshoot.
LINEAR_INPUT_SCALE = 0.1


def build_full_backbone(conv: ConvFactory) -> Stages:
    """Return the first 20 convolutions of the paper's network, with stride 32."""
    layers = [conv(3, 64, 7, 2), nn.MaxPool2d(2), conv(64, 192, 3), nn.MaxPool2d(2)]
    layers += [
        *build_alternating_convs(192, 128, 2, conv=conv),
        *build_alternating_convs(256, 256, 2, conv=conv),
    ]
    layers += [nn.MaxPool2d(2), *build_alternating_convs(512, 256, 8, conv=conv)]
    layers += [*build_alternating_convs(512, 512, 2, conv=conv), nn.MaxPool2d(2)]
    return Stages([[*layers, *build_alternating_convs(1024, 512, 4, conv=conv)]], [1024])


class LinearHead(nn.Module):
    """One or two linear layers from a feature map to [B, cells, outputs per cell].

    With `shortcut`, a 1 x 1 convolution is added to the single layer. It is fused into that
    layer for inference, so it adds no capacity, but it shares weights between the cells.
    """

    def __init__(
        self,
        channels: int,
        cell_count: int,
        initial_bias: Tensor,
        hidden_width: int,
        dropout: float,
        shortcut: bool,
        scale: float,
    ) -> None:
        super().__init__()
        self.cell_count, self.scale = cell_count, scale
        self.hidden = nn.Sequential()
        if hidden_width:
            self.hidden.extend(
                [nn.Linear(cell_count * channels, hidden_width), leaky_relu(), nn.Dropout(dropout)]
            )
        self.output = nn.Linear(
            hidden_width or cell_count * channels, cell_count * len(initial_bias)
        )
        nn.init.normal_(self.output.weight, std=1e-3)
        self.output.bias.detach().copy_(initial_bias.repeat(cell_count))
        self.shortcut = nn.Linear(channels, len(initial_bias), bias=False) if shortcut else None

    def forward(self, features: Tensor) -> Tensor:
        cells = features.flatten(2).mT * self.scale  # [B, cells, channels]
        hidden = self.hidden(cells.flatten(1)) * self.scale if self.hidden else cells.flatten(1)
        outputs = self.output(hidden).unflatten(1, (self.cell_count, -1))
        return outputs + self.shortcut(cells) if self.shortcut else outputs

    def fuse_inplace(self) -> None:
        """Merge the shortcut into the output layer."""
        if self.shortcut:
            self.output.weight += torch.block_diag(*[self.shortcut.weight] * self.cell_count)
            self.shortcut = None


class YOLOv1(YOLO):
    """Each cell of 64 pixels predicts `boxes_per_cell` boxes and one set of classes.

    Its linear layers tie a network to one `image_size`. `shortcut` is for the tiny variant; see
    `LinearHead`. In the output, a cell's classes are repeated for each of its boxes.
    """

    name = "yolov1"
    default_image_size = 448
    size_multiple = STRIDE
    min_object_size = STRIDE
    reset_class_logit = 1.0

    def __init__(
        self,
        num_classes: int,
        variant: str = "tiny",
        *,
        image_size: int | Sequence[int] = 448,
        boxes_per_cell: int = 2,
        batch_norm: bool = True,
        dropout: float = 0.5,
        shortcut: bool = True,
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, ["tiny", "full"])
        validate_int("boxes_per_cell", boxes_per_cell)
        validate_range("dropout", dropout, 0, 1)
        self.image_size = height, width = parse_image_size(image_size)
        self.check_image_size(self.image_size)
        # Sides are predicted relative to the image, which thus is every box's anchor.
        super().__init__(num_classes, [STRIDE], [[(width, height)] * boxes_per_cell])
        self.arguments = {
            "num_classes": num_classes,
            "variant": variant,
            "image_size": [height, width],
            "boxes_per_cell": boxes_per_cell,
            "batch_norm": batch_norm,
            "dropout": dropout,
            "shortcut": shortcut,
        }
        conv, is_tiny = partial(leaky_conv, norm=batch_norm), variant == "tiny"

        def build_default_backbone() -> Stages:
            if is_tiny:
                return Stages([pooled_convs([16, 32, 64, 128, 256, 512], conv)], [512])
            return build_full_backbone(conv)

        (in_channels,) = self.set_backbone(build_default_backbone, [32], backbone, pretrained)
        if is_tiny:
            self.neck = nn.Sequential(
                nn.MaxPool2d(2), conv(in_channels, 1024, 3), conv(1024, 256, 3)
            )
        else:
            self.neck = nn.Sequential(conv(in_channels, 1024, 3), conv(1024, 1024, 3, 2))
            self.neck.extend([conv(1024, 1024, 3), conv(1024, 1024, 3)])
        # Centered boxes of different sizes, so that the predictors specialize early.
        sqrt_sizes = torch.linspace(0.3, 0.5, boxes_per_cell, device="cpu").tolist()
        boxes = [
            value for sqrt_size in sqrt_sizes for value in (0.5, 0.5, sqrt_size, sqrt_size, 0.0)
        ]
        initial_bias = torch.tensor([*boxes, *[1 / num_classes] * num_classes])
        cell_count = height * width // STRIDE**2
        channels, hidden_width = (256, 0) if is_tiny else (1024, 4096)
        scale = LINEAR_INPUT_SCALE if batch_norm else 1
        self.head = LinearHead(
            channels, cell_count, initial_bias, hidden_width, dropout, shortcut and is_tiny, scale
        )

    def forward(self, images: Tensor) -> GridOutput:
        self.check_image_size((images.shape[2], images.shape[3]))
        features = self.neck(self.backbone(images)[0])
        boxes_per_cell = self.anchors.shape[1]
        boxes, classes = self.head(features).split([5 * boxes_per_cell, self.num_classes], -1)
        classes = classes[:, :, None].expand(-1, -1, boxes_per_cell, -1)
        outputs = torch.cat([boxes.unflatten(-1, (boxes_per_cell, 5)), classes], -1)
        return GridOutput(outputs.flatten(1, 2), self.make_grid([features]))

    def decode_offsets_and_scales(self, logits: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        return logits[..., :2], logits[..., 2:].square()

    def compute_objectness(self, logits: Tensor) -> Tensor:
        return logits[..., 4].float().clamp(0, 1)

    def compute_class_probabilities(self, logits: Tensor) -> Tensor:
        return logits[..., 5:].float().clamp(0, 1)

    def class_rows(self) -> dict[str, Tensor]:
        assert isinstance(self.head, LinearHead)
        cell_rows = torch.tensor(
            [*[SHARED_ROW] * 5 * self.anchors.shape[1], *range(self.num_classes)]
        )
        rows = {"head.output": cell_rows.repeat(self.head.cell_count)}
        return rows | {"head.shortcut": cell_rows} if self.head.shortcut else rows

    def check_image_size(self, size: Size) -> None:
        super().check_image_size(size)
        if size != self.image_size:
            raise ConfigError(
                f"this yolov1 takes only image_size={list(self.image_size)}, which its linear "
                f"layers were built for; got {list(size)}"
            )

    @classmethod
    def select_base_image_size(cls, longest_side: int) -> int:
        return cls.default_image_size  # less would coarsen the 7 x 7 grid

    def build_preprocessing(self, size: Size, *, stretch: bool = False) -> Preprocessing:
        self.check_image_size(size)
        return Preprocessing(size, stretch)
