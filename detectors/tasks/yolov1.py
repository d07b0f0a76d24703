"""YOLOv1's assignment and loss."""

from collections.abc import Sequence

import torch

from detectors.errors import validate_gains
from detectors.models import YOLOv1
from detectors.ops.anchors import GridOutput
from detectors.ops.boxes import box_centers, box_iou
from detectors.ops.matching import deduplicate_prior_matches, flatten_box_matches
from detectors.ops.padding import batched_gather
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import AssignmentSpec
from detectors.tasks.base import LossDict
from detectors.tasks.recipe import Recipe
from detectors.tasks.yolo import (
    MatchedPairs,
    YOLOTask,
    compute_positive_negative_masks,
    reduce_per_image,
)


class YOLOv1Task(YOLOTask):
    """Squared error on centers, square roots of width and height, confidence and classes.

    The paper keeps one box per cell; here two are kept if they match different predictors.
    """

    def __init__(
        self,
        network: YOLOv1,
        recipe: Recipe | None = None,
        *,
        box_gain: float = 5.0,
        background_gain: float = 0.5,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            network, recipe, fit_anchors=False, class_names=class_names, image_size=image_size
        )
        self.gains = validate_gains(
            box=box_gain, objectness=1, background=background_gain, classes=1
        )

    def assign(self, output: GridOutput, targets: Targets) -> Matches:
        """Assign each box to the predictor with the highest IoU in the cell of its center."""
        grid = output.grid
        centers = grid.to_cell_coordinates(box_centers(targets.boxes))
        cell_priors = grid.get_prior_indices(centers)[:, :, 0]  # [B, G, A]
        boxes = self.network.decode_boxes(
            batched_gather(output.logits, cell_priors), grid.priors[cell_priors]
        )
        ious = box_iou(boxes, targets.boxes[:, :, None])
        best = cell_priors.gather(2, ious.argmax(2, keepdim=True))
        matches = flatten_box_matches(best, torch.ones_like(best, dtype=torch.bool), targets)
        return deduplicate_prior_matches(matches, len(grid.priors))

    def loss(self, output: GridOutput, targets: Targets, matches: Matches) -> LossDict:
        pairs = MatchedPairs.from_matches(output, targets, matches)
        offset, relative_wh = pairs.target_offsets_and_scales
        # The network predicts the square roots, so a negative output cannot cause NaN.
        box = pairs.logits[..., :4] - torch.cat([offset, relative_wh.sqrt()], -1)
        iou = box_iou(self.network.decode_boxes(pairs.logits.detach(), pairs.priors), pairs.boxes)
        _, negative = compute_positive_negative_masks(output, matches)
        background = output.logits[..., 4].float().square()
        classes = (pairs.logits[..., 5:] - pairs.one_hot).square().sum(-1)
        return self.apply_loss_weights(
            box=reduce_per_image(box.square().sum(-1), matches.valid),
            objectness=reduce_per_image((pairs.logits[..., 4] - iou).square(), matches.valid),
            background=reduce_per_image(background, negative),
            classes=reduce_per_image(classes, matches.valid),
        )

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "A ground-truth box is assigned to the grid cell that contains its center.",
            "In that cell, only the predictor whose box has the highest IoU is positive, so "
            "boxes with their centers in one cell can compete for a predictor.",
            "Every other predictor is a negative.",
        )
        return AssignmentSpec(rule, max_anchor_ratio=None)
