"""R-CNN (Girshick et al. 2014): each proposed region is warped and passed through a network."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.errors import validate_choice, validate_int, validate_range
from detectors.layers.backbone import RESNET18
from detectors.layers.vgg import VGG16, build_two_layer_mlp, copy_weights
from detectors.models.base import SHARED_ROW, DetectionNetwork
from detectors.ops.boxes import BoxCoder
from detectors.ops.padding import pad_boxes
from detectors.ops.roi import warp_regions
from detectors.ops.selective_search import compute_proposals_parallel
from detectors.ops.tracing import is_exporting
from detectors.preprocessing import PADDING_VALUE, to_unit_range
from detectors.structures import Size, Targets
from detectors.system import get_cpu_count

VARIANTS = {"resnet18": (64, 1000), "vgg16": (224, 2000)}  # warp size, proposal count
WARP_PIXELS_PER_PASS = 1 << 20  # the chunk size in evaluation mode


class RCNNOutput(NamedTuple):
    """The raw output for R proposals per image."""

    proposals: Targets  # R regions, with unused labels
    logits: Tensor  # [B, R, C], for a sigmoid each
    deltas: Tensor  # [B, R, C, 4]
    size: Size


def generate_selective_search_proposals(images: Tensor, count: int) -> Targets:
    """Return up to `count` proposals for each of the uint8 or 0..1 `images`; runs on the CPU."""
    pixels = (to_unit_range(images) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    worker_count = get_cpu_count() if len(pixels) > 1 else 1
    boxes_per_image = compute_proposals_parallel(pixels, PADDING_VALUE, worker_count)
    return pad_boxes([torch.from_numpy(boxes[:count]) for boxes in boxes_per_image]).to(
        images.device
    )


class RCNN(DetectionNetwork):
    """R-CNN, with the SVMs and box regressors as linear layers on the region features.

    Until they are fitted, the softmax `classifier` of the fine-tuning stage gives the scores.

    Args:
        warp_size: the side length to which regions are resized.
        context: the fraction of a warp, on each side, that is padding around the region.
        proposals: the number of selective search proposals that are classified.
        nms_iou: the default IoU threshold of NMS.
    """

    name = "rcnn"
    default_image_size = 500
    size_multiple = 1
    has_data_dependent_ops = True
    proposal_count: int
    has_svms: Tensor

    def __init__(
        self,
        num_classes: int,
        variant: str = "resnet18",
        *,
        warp_size: int | None = None,
        context: float = 0.07,
        proposals: int | None = None,
        nms_iou: float = 0.2,
        backbone: str | None = None,
        pretrained: bool = True,
    ) -> None:
        validate_choice("variant", variant, VARIANTS)
        self.warp_size = warp_size or VARIANTS[variant][0]
        self.proposal_count = proposals or VARIANTS[variant][1]
        validate_int("warp_size", self.warp_size, minimum=32)
        validate_int("proposals", self.proposal_count)
        validate_range("context", context, 0, 0.4)
        validate_range("nms_iou", nms_iou, 0, 1)
        super().__init__(
            num_classes,
            variant=variant,
            warp_size=self.warp_size,
            context=context,
            proposals=self.proposal_count,
            nms_iou=nms_iou,
        )
        self.context, self.nms_iou, self.coder = context, nms_iou, BoxCoder()
        if variant == "vgg16" and not backbone:
            self.backbone = vgg = VGG16(levels=1)
            self.record_backbone(None, pretrained)
            self.pool: nn.Module = nn.AdaptiveMaxPool2d(7)
            self.fully_connected, width = build_two_layer_mlp(512 * 7 * 7, 4096), 4096
            if pretrained:
                copy_weights(list(self.fully_connected.parameters()), vgg.load_imagenet())
        else:
            (channels,) = self.set_timm_backbone(backbone, RESNET18, [16], pretrained)
            # Quarters rather than one mean, so that the regressors can tell where the object is.
            self.pool = nn.AdaptiveAvgPool2d(2)
            self.fully_connected, width = nn.Sequential(), 4 * channels
        self.classifier = nn.Linear(width, num_classes + 1)
        self.svms = nn.Linear(width, num_classes).requires_grad_(False)
        self.regressors = nn.Linear(width, 4 * num_classes).requires_grad_(False)
        self.register_buffer("has_svms", torch.tensor(False))

    def generate_proposals(self, images: Tensor) -> Targets:
        """Return up to `proposal_count` selective search proposals per image."""
        return generate_selective_search_proposals(images, self.proposal_count)

    def extract_region_features(self, images: Tensor, regions: Iterable[Tensor]) -> Tensor:
        """Return features [N, D] for the `regions` [R, 4] of each image, concatenated."""
        chunk_size = max(WARP_PIXELS_PER_PASS // self.warp_size**2, 1)
        warps = (
            warp_regions(
                image[None], boxes[None, start : start + chunk_size], self.warp_size, self.context
            )
            for image, boxes in zip(images, regions, strict=True)
            for start in range(0, len(boxes), chunk_size)
        )
        if self.training:
            return self._extract_warp_features(torch.cat(list(warps)))
        return torch.cat(
            [images.new_empty(0, self.svms.in_features), *map(self._extract_warp_features, warps)]
        )

    def _extract_warp_features(self, warps: Tensor) -> Tensor:
        pooled = self.pool(self.backbone(warps)[0])
        return self.fully_connected(pooled.permute(0, 2, 3, 1).flatten(1))

    def forward(self, images: Tensor, proposals: Targets | None = None) -> RCNNOutput:
        boxes, _, valid = proposals = proposals or self.generate_proposals(images)
        if is_exporting():  # sizes are symbolic, so no chunking
            features = self._extract_warp_features(
                warp_regions(images, boxes, self.warp_size, self.context)
            )
            features = features.unflatten(0, valid.shape)
        else:
            valid_features = self.extract_region_features(
                images, boxes[valid].split(valid.sum(1).tolist())
            )
            features = valid_features.new_zeros(*valid.shape, valid_features.shape[1])
            features[valid] = valid_features
        softmax = self.classifier(features).float().softmax(-1)[..., :-1]
        logits = torch.where(self.has_svms, self.svms(features), softmax.logit(1e-7))
        deltas = (self.regressors(features) * self.has_svms).unflatten(-1, (-1, 4))
        return RCNNOutput(proposals, logits, deltas, (images.shape[2], images.shape[3]))

    def compute_raw_output(self, images: Tensor) -> RCNNOutput:
        # Selective search runs on the pixels before they are rounded to half precision.
        return self(self.prepare_input(images), self.generate_proposals(images))

    def decode(self, output: RCNNOutput) -> tuple[Tensor, Tensor]:
        scores = output.logits.sigmoid() * output.proposals.valid[..., None]
        boxes = self.coder.decode(output.deltas, output.proposals.boxes[:, :, None], output.size)
        return boxes, scores

    def class_rows(self) -> dict[str, Tensor]:
        classes = torch.arange(self.num_classes)
        return {
            "classifier": F.pad(classes, (0, 1), value=SHARED_ROW),
            "svms": classes,
            "regressors": classes.repeat_interleave(4),
        }

    def get_non_transferable_keys(self, has_new_classes: bool) -> list[str]:
        return ["has_svms"] if has_new_classes else []  # a new class has no SVM

    def get_imagenet_layers(self) -> list[nn.Module]:
        return [self.backbone, self.fully_connected]
