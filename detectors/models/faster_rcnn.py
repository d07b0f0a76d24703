"""Faster R-CNN (Ren et al. 2015): one stage proposes regions, and a second classifies them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detectors.errors import (
    validate_choice,
    validate_int,
    validate_positive_numbers,
    validate_range,
)
from detectors.layers.backbone import RESNET18
from detectors.layers.vgg import VGG16, build_layer_with_relu, build_two_layer_mlp, copy_weights
from detectors.models.base import SHARED_ROW, DetectionNetwork
from detectors.ops.anchors import flatten_head_output, generate_priors
from detectors.ops.boxes import BoxCoder
from detectors.ops.roi import roi_align, roi_pool
from detectors.ops.tensor_nms import select_top_proposals
from detectors.preprocessing import parse_image_size
from detectors.structures import Size

STRIDE, ROI_OUTPUT_SIZE = 16, 7
ANCHOR_SIZES_AT_640 = 128, 256, 512
ROI_POOLERS = {"align": roi_align, "pool": roi_pool}
# The second stage's width, and the proposals before and after NMS in training and in prediction.
VARIANTS = {
    "resnet18": (1024, (2000, 500), (1000, 150)),
    "vgg16": (4096, (12000, 2000), (6000, 300)),
}


class RPNOutput(NamedTuple):
    """The output of the region proposal network."""

    features: Tensor  # [B, channels, H / 16, W / 16]
    logits: Tensor  # [B, P, 2]: object, background
    deltas: Tensor  # [B, P, 4]
    anchors: Tensor  # [P, 4]
    boxes: Tensor  # [B, R, 4] the proposals after NMS, without gradient
    valid: Tensor  # [B, R]
    size: Size


class FasterRCNNOutput(NamedTuple):
    """The output of the RoI head, with the proposals of the first stage."""

    proposals: RPNOutput
    regions: Tensor  # [B, R, 4] the RoIs
    logits: Tensor  # [B, R, C + 1], background last
    deltas: Tensor  # [B, R, C + 1, 4]


class FasterRCNN(DetectionNetwork):
    """Faster R-CNN with one feature map at stride 16, shared by both stages.

    Args:
        image_size: the training size, which scales the default `sizes`.
        sizes, ratios: the anchors' sides in pixels, and their heights over their widths.
        pooling: "align" or "pool".
        width: of the second stage's two fully connected layers.
        training_proposals, prediction_proposals: the proposal counts before and after NMS.
    """

    name = "faster_rcnn"
    default_image_size = 640
    size_multiple = 1
    min_object_size = 2 * STRIDE
    has_data_dependent_ops = True
    nms_iou = 0.4
    shapes: Tensor  # [A, 2]

    def __init__(
        self,
        num_classes: int,
        variant: str = "resnet18",
        *,
        image_size: int | Sequence[int] = 640,
        sizes: Sequence[float] | None = None,
        ratios: Sequence[float] = (0.5, 1, 2),
        pooling: str = "align",
        width: int | None = None,
        training_proposals: Sequence[int] | None = None,
        prediction_proposals: Sequence[int] | None = None,
        proposal_iou: float = 0.7,
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, VARIANTS)
        validate_choice("pooling", pooling, ROI_POOLERS)
        validate_range("proposal_iou", proposal_iou, 0, 1)
        default_width, default_training, default_prediction = VARIANTS[variant]
        validate_int("width", width := width or default_width)
        super().__init__(
            num_classes,
            variant=variant,
            ratios=validate_positive_numbers("ratios", ratios),
            pooling=pooling,
            width=width,
            training_proposals=validate_positive_numbers(
                "training_proposals", training_proposals or default_training, 2
            ),
            prediction_proposals=validate_positive_numbers(
                "prediction_proposals", prediction_proposals or default_prediction, 2
            ),
            proposal_iou=proposal_iou,
        )
        self.anchor_coder, self.coder = BoxCoder(1, 1), BoxCoder()
        self.register_buffer("shapes", torch.empty(0), persistent=False)
        mean_side = math.sqrt(math.prod(parse_image_size(image_size)))
        self.set_anchor_sizes(sizes or [size * mean_side / 640 for size in ANCHOR_SIZES_AT_640])

        if variant == "vgg16" and not backbone:
            self.backbone = VGG16(levels=1)
            self.record_backbone(None, pretrained)
        else:
            self.set_timm_backbone(backbone, RESNET18, [STRIDE], pretrained)
        (channels,) = self.backbone.channels
        self.proposal_conv = nn.Sequential(
            *build_layer_with_relu(nn.Conv2d(channels, channels, 3, padding=1))
        )
        self.proposal_logits = nn.Conv2d(channels, 2 * len(self.shapes), 1)
        self.proposal_deltas = nn.Conv2d(channels, 4 * len(self.shapes), 1)
        self.fully_connected = build_two_layer_mlp(channels * ROI_OUTPUT_SIZE**2, width)
        self.classifier = nn.Linear(width, num_classes + 1)
        self.regressor = nn.Linear(width, 4 * (num_classes + 1))
        for parameter in nn.ModuleList(self.get_output_layers()).parameters():
            nn.init.normal_(parameter, std=0.001)
        self._has_vgg_layers = isinstance(self.backbone, VGG16) and width == 4096
        if isinstance(self.backbone, VGG16) and pretrained:
            fully_connected = self.backbone.load_imagenet()
            if self._has_vgg_layers:
                copy_weights(list(self.fully_connected.parameters()), fully_connected)

    def set_anchor_sizes(self, sizes: Sequence[float]) -> None:
        """Set the anchors to every combination of `sizes` (in pixels) and the aspect ratios."""
        self.arguments["sizes"] = sizes = validate_positive_numbers("sizes", sizes)
        sqrt_ratios = [math.sqrt(ratio) for ratio in self.arguments["ratios"]]
        self.shapes = self.shapes.new_tensor(
            [(size / sqrt_ratio, size * sqrt_ratio) for sqrt_ratio in sqrt_ratios for size in sizes]
        )

    def generate_proposals(self, images: Tensor) -> RPNOutput:
        """Run the backbone and the region proposal network on `images`."""
        size = images.shape[2], images.shape[3]
        (features,) = self.backbone(images)
        hidden = self.proposal_conv(features)
        logits = flatten_head_output(self.proposal_logits(hidden), 2).float()
        deltas = flatten_head_output(self.proposal_deltas(hidden), 4).float()
        anchors = generate_priors(self.shapes, features.shape[2:], (STRIDE, STRIDE))
        with torch.no_grad():
            pre_nms_count, post_nms_count = self.arguments[
                "training_proposals" if self.training else "prediction_proposals"
            ]
            boxes, valid = select_top_proposals(
                self.anchor_coder.decode(deltas, anchors, size),
                logits[..., 0] - logits[..., 1],
                pre_nms_top_k=int(pre_nms_count),
                post_nms_top_k=int(post_nms_count),
                iou=self.arguments["proposal_iou"],
            )
        return RPNOutput(features, logits, deltas, anchors, boxes, valid, size)

    def classify_regions(self, proposals: RPNOutput, regions: Tensor) -> FasterRCNNOutput:
        """Run the RoI head on `regions` [B, R, 4], pooled from `proposals.features`."""
        pooled = ROI_POOLERS[self.arguments["pooling"]](
            proposals.features, regions, ROI_OUTPUT_SIZE, STRIDE
        )
        hidden = self.fully_connected(pooled.flatten(2))
        deltas = self.regressor(hidden).unflatten(-1, (-1, 4))
        return FasterRCNNOutput(proposals, regions, self.classifier(hidden), deltas)

    def forward(self, images: Tensor) -> FasterRCNNOutput:
        proposals = self.generate_proposals(images)
        return self.classify_regions(proposals, proposals.boxes)

    def decode(self, output: FasterRCNNOutput) -> tuple[Tensor, Tensor]:
        scores = output.logits.float().softmax(-1)[..., :-1] * output.proposals.valid[..., None]
        boxes = self.coder.decode(
            output.deltas[:, :, :-1], output.regions[:, :, None], output.proposals.size
        )
        return boxes, scores

    def class_rows(self) -> dict[str, Tensor]:
        classes = torch.tensor([*range(self.num_classes), SHARED_ROW])
        return {"classifier": classes, "regressor": classes.repeat_interleave(4)}

    def get_output_layers(self) -> list[nn.Module]:
        return [self.proposal_logits, self.proposal_deltas, self.classifier, self.regressor]

    def get_imagenet_layers(self) -> list[nn.Module]:
        return [self.backbone, self.fully_connected] if self._has_vgg_layers else [self.backbone]
