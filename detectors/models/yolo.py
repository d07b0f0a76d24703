"""The base class of the YOLO networks: anchors, the grid and decoding."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from detectors.errors import ConfigError
from detectors.layers.heads import GridHead, ImplicitHead
from detectors.models.base import SHARED_ROW, DetectionNetwork
from detectors.ops.anchors import Grid, GridOutput
from detectors.ops.boxes import box_from_center_wh
from detectors.ops.padding import batched_gather
from detectors.ops.tracing import is_exporting

# For each level, finest first, the (width, height) of its anchors in pixels.
Anchors = Sequence[Sequence[Sequence[float]]]

# Clustered from COCO for YOLOv3, and kept by YOLOv5 and YOLOv7-tiny.
COCO_ANCHORS: Anchors = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
# For YOLOv4 at 512 pixels, and kept by YOLOv7.
LARGE_COCO_ANCHORS: Anchors = (
    ((12, 16), (19, 36), (40, 28)),
    ((36, 75), (76, 55), (72, 146)),
    ((142, 110), (192, 243), (459, 401)),
)
NMS_TYPES = "iou", "diou", "greedynms"
MAX_LOG_SCALE = 8  # keeps `exp` finite, yet lets the smallest anchor span any image


class YOLO(DetectionNetwork):
    """A backbone, a neck, and a head that predicts one box per anchor and grid cell.

    Args:
        strides: of each level, finest first.
        anchors: for each level, the (width, height) of its anchors in pixels.
    """

    neck: nn.Module
    head: nn.Module
    anchors: Tensor  # [L, A, 2]
    reset_class_logit: ClassVar[float] = 8.0  # decodes to a probability of about 1

    def __init__(
        self, num_classes: int, strides: Sequence[int], anchors: Anchors, **arguments: Any
    ) -> None:
        super().__init__(num_classes, **arguments)
        self.strides = tuple(strides)
        self.register_buffer("anchors", None)
        self.set_anchors(anchors)

    @property
    def padding_multiple(self) -> int:
        return math.lcm(super().padding_multiple, *map(int, self.strides))

    @property
    def supports_sparse_head(self) -> bool:
        return type(self).forward is YOLO.forward and type(self.head) in (GridHead, ImplicitHead)

    @property
    def has_constant_class_output(self) -> bool:
        return self.num_classes == 1

    def set_anchors(self, anchors: Anchors) -> None:
        """Validate and set `anchors`, given as [level][anchor][width, height] in pixels."""
        expected = f"anchors must be {len(self.strides)} equally long lists of [width,height] > 0"
        try:
            anchor_wh = torch.tensor(anchors, dtype=torch.float32, device="cpu")
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{expected}; got {anchors}") from error
        if (
            anchor_wh.ndim != 3
            or anchor_wh.shape[::2] != (len(self.strides), 2)
            or not (anchor_wh > 0).all()
        ):
            raise ConfigError(f"{expected}; got {anchors}")
        self.anchors = anchor_wh if self.anchors is None else anchor_wh.to(self.anchors.device)
        self.arguments["anchors"] = anchor_wh.tolist()
        self._grids: dict[Any, Grid] = {}  # cached: a CUDA graph cannot copy from the host

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._grids = {}  # the anchors may have changed

    def make_head(self, channels: Sequence[int]) -> GridHead:
        """Return a head for feature maps with `channels`, one per level."""
        return GridHead(channels, self.strides, self.anchors.shape[1], self.num_classes)

    def make_grid(self, features: Sequence[Tensor]) -> Grid:
        """Return the grid of priors for the shapes of `features`, cached outside compilation."""
        shapes = tuple((x.shape[2], x.shape[3]) for x in features)
        if torch.compiler.is_compiling() or is_exporting():
            return Grid.build(self.anchors, self.strides, shapes)
        key = shapes, self.anchors.device, self.anchors.dtype, torch.is_inference_mode_enabled()
        if key not in self._grids:
            self._grids[key] = Grid.build(self.anchors, self.strides, shapes)
        return self._grids[key]

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the head's input for each level, finest first."""
        return self.neck(self.backbone(images))

    def forward(self, images: Tensor) -> GridOutput:
        self.check_image_size((images.shape[2], images.shape[3]))
        features = self.extract_features(images)
        return GridOutput(self.head(features), self.make_grid(features))

    def decode_offsets_and_scales(self, logits: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the center offset in cells and the size relative to the anchor, each [..., 2]."""
        return logits[..., :2].sigmoid(), logits[..., 2:].clamp(max=MAX_LOG_SCALE).exp()

    def decode_boxes(self, logits: Tensor, priors: Tensor) -> Tensor:
        """Return boxes [..., 4] in pixels from `logits` [..., >= 4] and their rows of `priors`."""
        offset, scale = self.decode_offsets_and_scales(logits[..., :4].float(), priors)
        return box_from_center_wh(
            (offset + priors[..., :2]) * priors[..., 4:5], scale * priors[..., 2:4]
        )

    def compute_objectness(self, logits: Tensor) -> Tensor:
        """Return the objectness probability [...] from `logits` [..., 5 + C]."""
        return logits[..., 4].float().sigmoid()

    def compute_class_probabilities(self, logits: Tensor) -> Tensor:
        """Return the class probabilities [..., C] from `logits` [..., 5 + C]."""
        return logits[..., 5:].float().sigmoid()

    def decode(self, output: GridOutput) -> tuple[Tensor, Tensor]:
        return self._decode_rows(output.logits, output.grid.priors)

    def decode_candidates(self, output: GridOutput, confidence: float) -> tuple[Tensor, Tensor]:
        # No score exceeds its objectness, so most rows need no decoding.
        objectness = self.compute_objectness(output.logits)
        max_count = int((objectness > confidence).sum(1).max())
        rows = objectness.topk(max_count, sorted=False).indices.sort().values
        return self._decode_rows(batched_gather(output.logits, rows), output.grid.priors[rows])

    def _decode_rows(self, logits: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.compute_objectness(logits)[..., None] * self.compute_class_probabilities(
            logits
        )
        return self.decode_boxes(logits, priors), scores

    def class_rows(self) -> dict[str, Tensor]:
        anchor_rows = torch.tensor([*[SHARED_ROW] * 5, *range(self.num_classes)])
        layers = (name for name, layer in self.named_modules() if isinstance(layer, GridHead))
        return {
            f"{name}.{level}": anchor_rows.repeat(self.anchors.shape[1])
            for name in layers
            for level in range(len(self.strides))
        }

    def get_non_transferable_keys(self, has_new_classes: bool) -> list[str]:
        return ["anchors"]  # they are set by the constructor's arguments

    @torch.no_grad()
    def reset_class_output(self) -> None:
        """Set a one-class network's class output to the constant `reset_class_logit`."""
        parameters = dict(self.named_parameters())
        for layer, rows in self.class_rows().items():
            # A name without a suffix is a vector of factors on the outputs.
            for suffix, value in ((".weight", 0), (".bias", self.reset_class_logit), ("", 1)):
                if layer + suffix in parameters:
                    parameters[layer + suffix][rows != SHARED_ROW] = value


def decode_bounded_offsets_and_scales(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Decode as YOLOv5 does: offsets in (-0.5, 1.5) cells, and scales in (0, 4)."""
    doubled = 2 * logits.sigmoid()
    return doubled[..., :2] - 0.5, doubled[..., 2:].square()
