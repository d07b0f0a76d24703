"""YOLOv2's assignment and loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detectors.errors import validate_choice, validate_gains, validate_range
from detectors.models.yolo import YOLO
from detectors.ops.anchors import GridOutput
from detectors.ops.boxes import box_iou
from detectors.ops.matching import deduplicate_prior_matches, match_best_anchor
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import AssignmentSpec, describe_ignore_rule
from detectors.tasks.base import LossDict
from detectors.tasks.recipe import Recipe
from detectors.tasks.yolo import (
    MatchedPairs,
    YOLOTask,
    compute_positive_negative_masks,
    reduce_per_image,
)


class YOLOv2Task(YOLOTask):
    """Squared error on boxes, a configurable loss on confidence, and cross-entropy on classes.

    Args:
        fit_anchors: "auto" always fits them, since a single level has few anchors, except that a
            pretrained head keeps its anchors unless their recall is low.
        ignore_iou: an unmatched prior is ignored if its predicted box has a higher IoU with a
            ground-truth box.
        confidence_target: "iou" or "one".
        focal_gamma: the exponent of the focal loss (Lin et al. 2017) on confidence. 0 gives binary
            cross-entropy, and None the paper's squared error.
    """

    def __init__(
        self,
        network: YOLO,
        recipe: Recipe | None = None,
        *,
        fit_anchors: bool | str = "auto",
        ignore_iou: float = 0.6,
        confidence_target: str = "iou",
        focal_gamma: float | None = 0.0,
        box_gain: float = 3.0,
        objectness_gain: float = 1.0,
        background_gain: float = 1.0,
        class_gain: float = 2.0,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        if fit_anchors == "auto" and network.weights_info.pretrained_scope != "whole":
            fit_anchors = True
        super().__init__(
            network, recipe, fit_anchors, class_names=class_names, image_size=image_size
        )
        validate_range("ignore_iou", ignore_iou, 0, 1)
        validate_choice("confidence_target", confidence_target, ["iou", "one"])
        validate_range("focal_gamma", focal_gamma or 0, 0)
        self.ignore_iou, self.confidence_target = ignore_iou, confidence_target
        self.focal_gamma = focal_gamma
        self.gains = validate_gains(
            box=box_gain, objectness=objectness_gain, background=background_gain, classes=class_gain
        )

    def assign(self, output: GridOutput, targets: Targets) -> Matches:
        matches = deduplicate_prior_matches(
            match_best_anchor(output.grid, targets), output.logits.shape[1]
        )
        return matches._replace(ignored=self.compute_ignore_mask(output, targets, self.ignore_iou))

    def loss(self, output: GridOutput, targets: Targets, matches: Matches) -> LossDict:
        pairs = MatchedPairs.from_matches(output, targets, matches)
        offset, scale = pairs.target_offsets_and_scales
        center = (pairs.logits[..., :2].sigmoid() - offset).square()
        size = (pairs.logits[..., 2:4] - scale.log()).square()
        box = pairs.compute_small_box_weight(output.grid) * (center + size).sum(-1)

        objectness_target = box_iou(
            self.network.decode_boxes(pairs.logits.detach(), pairs.priors), pairs.boxes
        )
        if self.confidence_target == "one":
            objectness_target = torch.ones_like(objectness_target)
        _, negative = compute_positive_negative_masks(output, matches)
        confidence = output.logits[..., 4].float()
        background = self._compute_confidence_loss(confidence, torch.zeros_like(confidence))
        classes = F.cross_entropy(pairs.logits[..., 5:].mT, pairs.labels, reduction="none")
        return self.apply_loss_weights(
            box=reduce_per_image(box, matches.valid),
            objectness=reduce_per_image(
                self._compute_confidence_loss(pairs.logits[..., 4], objectness_target),
                matches.valid,
            ),
            background=reduce_per_image(background, negative),
            classes=reduce_per_image(classes, matches.valid),
        )

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "Each cell of the single grid has several anchors.",
            "A ground-truth box is assigned to the anchor with the highest shape IoU, in the "
            "cell that contains its center.",
            describe_ignore_rule(self.ignore_iou),
        )
        return AssignmentSpec(rule)

    def _compute_confidence_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        error = logits.sigmoid() - target
        if self.focal_gamma is None:
            return error.square()
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return error.abs().clamp(min=1e-6) ** self.focal_gamma * entropy
