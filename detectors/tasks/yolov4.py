"""YOLOv4's assignment and loss."""

import math
from collections.abc import Sequence

from torch.nn.functional import binary_cross_entropy_with_logits as bce

from detectors.errors import validate_choice, validate_gains, validate_range
from detectors.models.yolo import YOLO
from detectors.ops.anchors import GridOutput
from detectors.ops.boxes import IoUType, box_iou
from detectors.ops.matching import match_best_anchor
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import AssignmentSpec, describe_ignore_rule
from detectors.tasks.base import LossDict
from detectors.tasks.recipe import Recipe
from detectors.tasks.yolo import MatchedPairs, YOLOTask, compute_objectness_loss, reduce_per_image

MAX_SIDE_RATIO = 8


class YOLOv4Task(YOLOTask):
    """An IoU loss on boxes, and binary cross-entropy on objectness and on smoothed classes.

    Args:
        anchor_iou: a box is assigned to its best anchor and to each with a higher shape IoU.
        ignore_iou: an unmatched prior is ignored if its predicted box has a higher IoU with a
            ground-truth box.
        box_loss: "iou", "giou", "diou" or "ciou".
        label_smoothing: class targets move from 0 and 1 towards 0.5 by this fraction.
        oversize_gain: the weight of a penalty on a width or height above 8 times the target's, in
            log space. It is not in the paper: the IoU loss has almost no gradient for such a box.
    """

    def __init__(
        self,
        network: YOLO,
        recipe: Recipe | None = None,
        *,
        fit_anchors: bool | str = "auto",
        anchor_iou: float = 0.213,
        ignore_iou: float = 0.7,
        box_loss: IoUType = "ciou",
        label_smoothing: float = 0.0,
        oversize_gain: float = 0.1,
        box_gain: float = 5.0,
        objectness_gain: float = 1.0,
        class_gain: float = 1.0,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            network, recipe, fit_anchors, class_names=class_names, image_size=image_size
        )
        validate_range("anchor_iou", anchor_iou, 0, 1)
        validate_range("ignore_iou", ignore_iou, 0, 1)
        validate_range("label_smoothing", label_smoothing, 0, 1)
        validate_choice("box_loss", box_loss, ["iou", "giou", "diou", "ciou"])
        validate_range("oversize_gain", oversize_gain, 0)
        self.oversize_gain = oversize_gain
        self.anchor_iou, self.ignore_iou = anchor_iou, ignore_iou
        self.box_loss, self.label_smoothing = box_loss, label_smoothing
        self.gains = validate_gains(box=box_gain, objectness=objectness_gain, classes=class_gain)

    def assign(self, output: GridOutput, targets: Targets) -> Matches:
        matches = match_best_anchor(output.grid, targets, extra_iou_threshold=self.anchor_iou)
        return matches._replace(ignored=self.compute_ignore_mask(output, targets, self.ignore_iou))

    def loss(self, output: GridOutput, targets: Targets, matches: Matches) -> LossDict:
        pairs = MatchedPairs.from_matches(output, targets, matches)
        boxes = self.network.decode_boxes(pairs.logits, pairs.priors)
        box = 1 - box_iou(boxes, pairs.boxes, self.box_loss)
        _, scale = pairs.target_offsets_and_scales
        oversize = pairs.logits[..., 2:4] - scale.log() - math.log(MAX_SIDE_RATIO)
        box = box + self.oversize_gain * oversize.relu().sum(-1)
        smoothed = pairs.one_hot * (1 - self.label_smoothing) + self.label_smoothing / 2
        classes = bce(pairs.logits[..., 5:], smoothed, reduction="none").sum(-1)
        return self.apply_loss_weights(
            box=reduce_per_image(box, matches.valid),
            objectness=compute_objectness_loss(output, matches),
            classes=reduce_per_image(classes, matches.valid),
        )

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "Each pyramid level has its own anchors; finer levels have smaller ones.",
            "In the cells that contain its center, a ground-truth box is assigned to the anchor "
            "with the highest shape IoU, and to every other with a shape IoU above "
            f"{self.anchor_iou:g}.",
            describe_ignore_rule(self.ignore_iou),
        )
        return AssignmentSpec(rule)
