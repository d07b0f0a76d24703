"""YOLOv3's assignment and loss."""

from collections.abc import Sequence

from torch.nn.functional import binary_cross_entropy_with_logits as bce

from detectors.errors import validate_gains, validate_range
from detectors.models.yolo import YOLO
from detectors.ops.anchors import GridOutput
from detectors.ops.matching import deduplicate_prior_matches, match_best_anchor
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import AssignmentSpec, describe_ignore_rule
from detectors.tasks.base import LossDict
from detectors.tasks.recipe import Recipe
from detectors.tasks.yolo import MatchedPairs, YOLOTask, compute_objectness_loss, reduce_per_image


class YOLOv3Task(YOLOTask):
    """Binary cross-entropy on centers, objectness and classes, and squared error on log sizes.

    Args:
        ignore_iou: an unmatched prior is ignored if its predicted box has a higher IoU with a
            ground-truth box.
    """

    def __init__(
        self,
        network: YOLO,
        recipe: Recipe | None = None,
        *,
        fit_anchors: bool | str = "auto",
        ignore_iou: float = 0.7,
        box_gain: float = 1.0,
        objectness_gain: float = 1.0,
        class_gain: float = 1.0,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            network, recipe, fit_anchors, class_names=class_names, image_size=image_size
        )
        validate_range("ignore_iou", ignore_iou, 0, 1)
        self.ignore_iou = ignore_iou
        self.gains = validate_gains(box=box_gain, objectness=objectness_gain, classes=class_gain)

    def assign(self, output: GridOutput, targets: Targets) -> Matches:
        matches = deduplicate_prior_matches(
            match_best_anchor(output.grid, targets), output.logits.shape[1]
        )
        return matches._replace(ignored=self.compute_ignore_mask(output, targets, self.ignore_iou))

    def loss(self, output: GridOutput, targets: Targets, matches: Matches) -> LossDict:
        pairs = MatchedPairs.from_matches(output, targets, matches)
        offset, scale = pairs.target_offsets_and_scales
        center = bce(pairs.logits[..., :2], offset.clamp(0, 1), reduction="none")
        size = (pairs.logits[..., 2:4] - scale.log()).square() / 2
        box = pairs.compute_small_box_weight(output.grid) * (center + size).sum(-1)
        classes = bce(pairs.logits[..., 5:], pairs.one_hot, reduction="none").sum(-1)
        return self.apply_loss_weights(
            box=reduce_per_image(box, matches.valid),
            objectness=compute_objectness_loss(output, matches),
            classes=reduce_per_image(classes, matches.valid),
        )

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "Each pyramid level has its own anchors; finer levels have smaller ones.",
            "A ground-truth box is assigned to the anchor with the highest shape IoU over all "
            "levels, in the cell that contains its center.",
            describe_ignore_rule(self.ignore_iou),
        )
        return AssignmentSpec(rule)
