"""The interface that every network offers to tasks, checkpoints, prediction and export."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from detectors.errors import ConfigError, validate_int
from detectors.layers.backbone import Backbone, TimmBackbone
from detectors.ops.boxes import IoUType
from detectors.ops.nms import PostprocessConfig, postprocess_detections
from detectors.ops.tracing import is_exporting
from detectors.preprocessing import (
    MIN_IMAGE_SIZE,
    Preprocessing,
    to_unit_range,
    validate_image_size,
)
from detectors.structures import Detections, Size

if TYPE_CHECKING:
    from detectors.datasets.training_images import TrainingImages

SHARED_ROW = -1  # in `class_rows`, an output that belongs to no class
PretrainedScope = Literal["scratch", "backbone", "whole"]


@dataclass(frozen=True)
class WeightsInfo:
    """The origin of a network's weights, as determined when they were loaded.

    Attributes:
        pretrained_scope: the part of the network that has pretrained weights.
        reinitialized_layers: in the scope "whole", the layers with outputs for new classes.
        matched_class_fraction: the fraction of the classes whose outputs are pretrained.
        lacks_running_stats: the file had BatchNorm fused, so the running stats are placeholders.
        training_images: the images that the weights were trained on; None if unknown or untrained.
    """

    pretrained_scope: PretrainedScope = "scratch"
    reinitialized_layers: tuple[str, ...] = ()
    matched_class_fraction: float = 1.0
    lacks_running_stats: bool = False
    training_images: "TrainingImages | None" = None


class ClassOutput(NamedTuple):
    """A weight or bias of a class-dependent `layer`, with the label of each of its rows."""

    layer: str
    key: str  # in the state dict
    tensor: Tensor
    row_labels: Tensor


class DetectionNetwork(nn.Module):
    """Base class of the networks. A subclass implements `forward`, `decode` and `class_rows`.

    `forward` takes RGB images [B, 3, H, W] in 0..1 and returns raw outputs in every mode. Other
    packages read the attributes below, and never test a network's type.

    Args:
        arguments: the constructor's other plain values, from which a checkpoint rebuilds it.

    Attributes:
        name: the value of `model=`.
        size_multiple: the input's height and width must be divisible by this.
        min_object_size: the smallest object side that the network resolves, in input pixels.
        has_data_dependent_ops: `forward` reads tensor values, which rules out a CUDA graph.
        proposal_count: the number of external region proposals that `forward` takes, if any.
        nms, nms_iou: the overlap measure of NMS, and its default threshold.
        weights_info: the origin of the weights. It stays with the network, so that a task
            that is given only the network can configure fine-tuning.
    """

    name: ClassVar[str]
    default_image_size: ClassVar[int]
    size_multiple: ClassVar[int] = 32
    min_object_size: ClassVar[int] = 0
    has_data_dependent_ops: ClassVar[bool] = False
    proposal_count: int | None = None
    nms: IoUType = "iou"
    nms_iou: float | None = None
    backbone: Backbone

    def __init__(self, num_classes: int, **arguments: Any) -> None:
        super().__init__()
        validate_int("num_classes", num_classes)
        self.num_classes = num_classes
        self.arguments = {"num_classes": num_classes, **arguments}
        self.weights_info = WeightsInfo()

    def update_weights_info(self, **changes: Any) -> None:
        """Replace `weights_info` by a copy with `changes` applied."""
        self.weights_info = replace(self.weights_info, **changes)

    def set_backbone(
        self,
        build_default: Callable[[], Backbone],
        strides: Sequence[int],
        name: str | None,
        pretrained: bool,
    ) -> tuple[int, ...]:
        """Set the timm model `name`, or else `build_default()`, and return its channel counts."""
        self.backbone = TimmBackbone(name, strides, pretrained) if name else build_default()
        self.record_backbone(name, bool(name) and pretrained)
        return self.backbone.channels

    def set_timm_backbone(
        self, name: str | None, default_name: str, strides: Sequence[int], pretrained: bool
    ) -> tuple[int, ...]:
        """Set the timm model `name`, or else `default_name`, and return its channel counts."""
        self.backbone = TimmBackbone(name or default_name, strides, pretrained)
        self.record_backbone(name, pretrained)
        return self.backbone.channels

    def record_backbone(self, name: str | None, pretrained: bool) -> None:
        """Store the backbone's timm `name` in `arguments`, and `pretrained` in `weights_info`."""
        # A checkpoint contains the weights, so rebuilding from one must download nothing.
        self.arguments |= {"backbone": name, "pretrained": False}
        self.update_weights_info(pretrained_scope="backbone" if pretrained else "scratch")

    @property
    def display_name(self) -> str:
        """The model, variant and backbone, such as "yolov5 n on resnet18"."""
        backbone = self.arguments.get("backbone")
        title = f"{self.name} {self.arguments.get('variant', '')}".strip()
        return f"{title} on {backbone}" if backbone else title

    @property
    def needs_proposals(self) -> bool:
        """Whether `forward` also takes region proposals, and runs the backbone on each region."""
        return self.proposal_count is not None

    @property
    def padding_multiple(self) -> int:
        """The multiple to which prediction pads an image that does not fill the input size."""
        return math.lcm(32, self.size_multiple)

    @property
    def supports_sparse_head(self) -> bool:
        """Whether `forward` returns the unmodified output of one 1 x 1 convolution per level."""
        return False

    @property
    def has_constant_class_output(self) -> bool:
        """Whether training gives the class output no negatives, so that it cannot transfer."""
        return False

    def decode(self, output: Any) -> tuple[Tensor, Tensor]:
        """Return float32 boxes, [B, P, 4] or per class [B, P, C, 4], and scores [B, P, C]."""
        raise NotImplementedError

    def decode_candidates(self, output: Any, confidence: float) -> tuple[Tensor, Tensor]:
        """Decode like `decode`, optionally without the rows that cannot exceed `confidence`."""
        return self.decode(output)

    def class_rows(self) -> dict[str, Tensor]:
        """Map each class-dependent layer's name to the label, or `SHARED_ROW`, of each output."""
        raise NotImplementedError

    def list_class_outputs(self) -> list[ClassOutput]:
        """Return the state dict tensors of the layers in `class_rows`."""
        state = self.state_dict()
        return [
            ClassOutput(layer, key, state[key], rows)
            for layer, rows in self.class_rows().items()
            for key in (layer, f"{layer}.weight", f"{layer}.bias")
            if key in state
        ]

    def get_output_layers(self) -> list[nn.Module]:
        """Return the layers that produce raw outputs."""
        return [self.get_submodule(name) for name in self.class_rows()]

    def get_imagenet_layers(self) -> list[nn.Module]:
        """Return the layers that have pretrained weights in the scope "backbone"."""
        return [self.backbone]

    def get_pretrained_layers(self) -> nn.ModuleList:
        """Return the layers that have pretrained weights, according to `weights_info`."""
        scope = self.weights_info.pretrained_scope
        if scope == "backbone":
            return nn.ModuleList(self.get_imagenet_layers())
        return nn.ModuleList([self] if scope == "whole" else [])

    def get_non_transferable_keys(self, has_new_classes: bool) -> list[str]:
        """Return the state dict keys whose values `transfer_weights` must not overwrite."""
        return []

    def check_image_size(self, size: Size) -> None:
        """Raise `ConfigError` unless the network accepts inputs of `size` (height, width)."""
        if not is_exporting():
            validate_image_size(size, self.size_multiple, self.name)

    def check_training_input(self, size: Size, batch_size: int) -> None:
        """Raise `ConfigError` unless the network can train on `batch_size` inputs of `size`."""
        self.check_image_size(size)
        if batch_size == 1 and max(size) <= max(self.size_multiple, MIN_IMAGE_SIZE):
            raise ConfigError(
                "BatchNorm cannot train on one value per channel, which is what batch_size=1 and "
                f"image_size={list(size)} give; raise batch_size or image_size"
            )

    @classmethod
    def select_base_image_size(cls, longest_side: int) -> int:
        """Return `default_image_size`, or less if it would upscale images of `longest_side`."""
        length = max(longest_side, 2 * MIN_IMAGE_SIZE)
        return min(length + -length % cls.size_multiple, cls.default_image_size)

    @classmethod
    def select_image_size(cls, longest_side: int, relative_object_size: float) -> int:
        """Return the base image size, increased until small objects reach `min_object_size`.

        Args:
            longest_side: of the dataset's images, in pixels. It limits the increase.
            relative_object_size: the side of the small objects divided by that of their image.
        """
        length = min(
            cls.min_object_size / relative_object_size, longest_side, 2 * cls.default_image_size
        )
        return max(
            cls.select_base_image_size(longest_side),
            math.ceil(length / cls.size_multiple) * cls.size_multiple,
        )

    def build_preprocessing(self, size: Size, *, stretch: bool = False) -> Preprocessing:
        """Return the preprocessing for prediction, after training at `size`."""
        self.check_image_size(size)
        return Preprocessing(size, stretch, trim_to=self.padding_multiple)

    def fuse_for_inference(self, dtype: torch.dtype = torch.float32) -> Self:
        """Return a frozen copy in `dtype`, after calling `fuse_inplace` wherever it is defined."""
        network = copy.deepcopy(self).eval().requires_grad_(False)
        for module in list(network.modules()):
            if callable(fuse := getattr(module, "fuse_inplace", None)):
                fuse()
        # The top-level buffers are geometry, such as anchors, and stay in float32.
        for child in network.children():
            child.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for parameter in network.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        return network

    def prepare_input(self, images: Tensor) -> Tensor:
        """Convert uint8 or 0..1 `images` to 0..1, in the parameters' dtype and channels-last."""
        images = to_unit_range(images, next(self.parameters()).dtype)
        return images.contiguous(memory_format=torch.channels_last)

    def compute_raw_output(self, images: Tensor) -> Any:
        """Run `forward` on uint8 or 0..1 `images`."""
        return self(self.prepare_input(images))

    @torch.no_grad()
    def detect(self, images: Tensor | np.ndarray, config: PostprocessConfig) -> list[Detections]:
        """Return CPU detections in input pixels, by descending score, for uint8 or 0..1 images."""
        images = torch.as_tensor(images)
        with torch.autocast(images.device.type, enabled=False):
            return self.postprocess(self.compute_raw_output(images), config)

    def postprocess(self, output: Any, config: PostprocessConfig) -> list[Detections]:
        """Decode the raw `output`, then apply the score threshold and NMS of `config`."""
        boxes, scores = self.decode_candidates(output, config.confidence)
        return postprocess_detections(boxes, scores, self.resolve_postprocess(config), self.nms)

    def resolve_postprocess(self, config: PostprocessConfig) -> PostprocessConfig:
        """Return `config` with `nms_iou` as its IoU threshold, unless it has an explicit one."""
        return replace(config, iou=config.resolve_iou_threshold(self.nms_iou))
