"""YOLOX's assignment and loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from detectors.errors import validate_gains, validate_int, validate_range
from detectors.models.yolo import YOLO
from detectors.ops.anchors import GridOutput
from detectors.ops.boxes import box_iou
from detectors.ops.matching import (
    compute_center_regions,
    match_center_cells,
    match_simota,
    select_unique_priors,
)
from detectors.ops.padding import batched_gather
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import AssignmentSpec
from detectors.tasks.base import LossDict
from detectors.tasks.recipe import Recipe
from detectors.tasks.yolo import MatchedPairs, YOLOTask, compute_positive_negative_masks


class YOLOXTask(YOLOTask):
    """SimOTA with a center prior, an IoU loss, and class targets that are scaled by the IoU.

    Args:
        top_ious: a box's dynamic k is the sum of its `top_ious` highest IoUs.
        iou_weight: the weight of the log IoU in the matching cost, relative to the class loss.
        l1_gain: the weight of an L1 loss on the raw box outputs; 0 omits the term.
        l1_start: the fraction of the epochs after which the L1 loss is enabled.
    """

    is_l1_enabled: Tensor  # a tensor, so that a compiled or captured step sees it change

    def __init__(
        self,
        network: YOLO,
        recipe: Recipe | None = None,
        *,
        top_ious: int = 10,
        iou_weight: float = 3.0,
        box_gain: float = 5.0,
        objectness_gain: float = 1.0,
        class_gain: float = 1.0,
        l1_gain: float = 0.0,
        l1_start: float = 0.95,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            network, recipe, fit_anchors=False, class_names=class_names, image_size=image_size
        )
        validate_int("top_ious", top_ious)
        validate_range("iou_weight", iou_weight, 0)
        validate_range("l1_start", l1_start, 0, 1)
        self.top_ious, self.iou_weight, self.l1_start = top_ious, iou_weight, l1_start
        self.gains = validate_gains(
            box=box_gain, objectness=objectness_gain, classes=class_gain, l1=l1_gain
        )
        self.register_buffer("is_l1_enabled", torch.tensor(l1_start == 0), persistent=False)

    def on_train_epoch_start(self) -> None:
        epoch_count = max(self.trainer.max_epochs or 0, 0)
        self.is_l1_enabled.fill_(self.current_epoch >= round(self.l1_start * epoch_count))

    def assign(self, output: GridOutput, targets: Targets) -> Matches:
        grid = output.grid
        index, valid = select_unique_priors(match_center_cells(grid, targets), len(grid.priors))
        logits, priors = batched_gather(output.logits, index), grid.priors[index]
        return match_simota(
            index,
            valid,
            self.network.decode_boxes(logits, priors),
            logits,
            targets,
            top_ious=self.top_ious,
            iou_weight=self.iou_weight,
            center_regions=compute_center_regions(priors),
        )

    def loss(self, output: GridOutput, targets: Targets, matches: Matches) -> LossDict:
        pairs = MatchedPairs.from_matches(output, targets, matches)
        positive, _ = compute_positive_negative_masks(output, matches)
        positive_count = matches.valid.sum().clamp(min=1)

        def average_over_positives(losses: Tensor) -> Tensor:
            return torch.where(matches.valid, losses, 0).sum() / positive_count

        iou = box_iou(self.network.decode_boxes(pairs.logits, pairs.priors), pairs.boxes)
        class_targets = pairs.one_hot * iou.detach()[..., None]
        class_losses = bce(pairs.logits[..., 5:], class_targets, reduction="none").sum(-1)
        objectness = bce(output.logits[..., 4].float(), positive.float(), reduction="sum")
        terms = {
            "box": average_over_positives(1 - iou.square()),
            "objectness": objectness / positive_count,
            "classes": average_over_positives(class_losses),
        }
        if self.gains["l1"]:
            offsets, scales = pairs.target_offsets_and_scales
            errors = pairs.logits[..., :4] - torch.cat([offsets, (scales + 1e-8).log()], -1)
            terms["l1"] = average_over_positives(errors.abs().sum(-1)) * self.is_l1_enabled
        return self.apply_loss_weights(**terms)

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "There are no anchors. The candidates are the cells, on every level, whose center is "
            "less than 1.5 strides from the center of a ground-truth box on both axes.",
            "SimOTA assigns each box to its k candidates of lowest cost, where k is the sum of "
            f"its {self.top_ious} highest IoUs, so the assignment changes during training.",
            "Every other prior is a negative.",
        )
        descriptions = {"l1": "L1 loss on the raw box outputs of the positives"}
        return AssignmentSpec(rule, max_anchor_ratio=None, loss_descriptions=descriptions)
