"""YOLOv5's assignment and loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import softplus

from detectors.errors import ConfigError, validate_choice, validate_gains, validate_range
from detectors.models.yolo import YOLO
from detectors.ops.anchors import GridOutput
from detectors.ops.boxes import box_iou
from detectors.ops.matching import match_neighbors
from detectors.ops.padding import scatter_max
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import AssignmentSpec
from detectors.tasks.base import LossDict
from detectors.tasks.recipe import Recipe
from detectors.tasks.yolo import MatchedPairs, YOLOTask

REFERENCE_POSITIVE_COUNT = 400  # matches per image at which the objectness scale is 1
MIN_POSITIVE_COUNT = 4  # per image; the lower bound of the normalizer


class YOLOv5Task(YOLOTask):
    """CIoU loss on boxes, and binary cross-entropy on classes and on objectness with a CIoU target.

    If boxes share a prior, its objectness target is their highest CIoU, not the last one written.
    With one class there is no class term, and the objectness loss is applied to the final score.
    The original gains are 0.05 on boxes, 1 on objectness and 0.5 on classes.

    Args:
        anchor_ratio: an anchor matches boxes whose width and height are within this factor of it.
        normalise: "positives" divides every term by the number of matches in the batch, so that
            their balance is independent of object density; "levels" takes the original's means.
        objectness_gain: at 640 x 640 pixels; it is scaled by the input area.
        class_gain: for 80 classes; it is scaled by `max(num_classes / 80, min_class_scale)`.
        level_gains: the weight of each level's objectness loss, finest first.
    """

    def __init__(
        self,
        network: YOLO,
        recipe: Recipe | None = None,
        *,
        fit_anchors: bool | str = "auto",
        anchor_ratio: float = 4.0,
        normalise: str = "positives",
        box_gain: float = 0.1,
        objectness_gain: float = 1.5,
        class_gain: float = 2.0,
        min_class_scale: float = 0.0,
        level_gains: Sequence[float] = (4.0, 1.0, 0.4),
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            network, recipe, fit_anchors, class_names=class_names, image_size=image_size
        )
        validate_range("anchor_ratio", anchor_ratio, 1)
        validate_range("min_class_scale", min_class_scale, 0)
        for gain in level_gains:
            validate_range("each of level_gains", gain, 0)
        if len(level_gains) != len(network.strides):
            raise ConfigError(
                f"level_gains needs {len(network.strides)} values, one per level; got {level_gains}"
            )
        validate_choice("normalise", normalise, ["positives", "levels"])
        self.anchor_ratio, self.normalise = anchor_ratio, normalise
        self.gains = validate_gains(box=box_gain, objectness=objectness_gain, classes=class_gain)
        self.gains["classes"] *= max(network.num_classes / 80, min_class_scale)
        self.level_gains: Tensor
        self.register_buffer("level_gains", torch.tensor(level_gains).float(), persistent=False)

    def _validate_score_gains(self) -> None:
        super()._validate_score_gains()
        if not self.level_gains.all():
            raise ConfigError(
                "level_gains must be above 0, since every level produces scores; "
                f"got {self.level_gains.tolist()}"
            )

    def assign(self, output: GridOutput, targets: Targets) -> Matches:
        return match_neighbors(output.grid, targets, max_ratio=self.anchor_ratio)

    def loss(self, output: GridOutput, targets: Targets, matches: Matches) -> LossDict:
        grid, pairs = output.grid, MatchedPairs.from_matches(output, targets, matches)
        weight, objectness_scale = self._compute_match_weights(
            matches.valid, pairs.priors[..., 5].long()
        )
        priors_per_level = grid.levels[:, :2].prod(1) * grid.anchors.shape[1]
        prior_weight = (self.level_gains / priors_per_level)[grid.priors[:, 5].long()]

        box_logits, _, class_logits = pairs.logits.split([4, 1, self.network.num_classes], -1)
        ciou = box_iou(self.network.decode_boxes(box_logits, pairs.priors), pairs.boxes, "ciou")
        objectness_target = scatter_max(
            ciou.detach().relu() * matches.valid, matches.prior_index, len(grid.priors)
        )
        objectness = bce(
            self._compute_confidence_logits(output.logits), objectness_target, reduction="none"
        ).mean(0)
        # The BCE against a one-hot label equals that against zeros minus the target class's logit.
        true_logit = class_logits.gather(2, pairs.labels[..., None])[..., 0]
        classes = (softplus(class_logits).sum(-1) - true_logit) / self.network.num_classes
        relative_area = grid.image_wh.prod() / 640**2
        return self.apply_loss_weights(
            box=(weight * (1 - ciou)).sum(),
            objectness=objectness_scale * relative_area * (prior_weight * objectness).sum(),
            classes=(weight * classes).sum() * (self.network.num_classes > 1),
        )

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "On each level, a ground-truth box is assigned to every anchor whose width and "
            f"height are within a factor of {self.anchor_ratio:g} of its own.",
            "These anchors are positive in three cells: the one that contains the box center, "
            "and the nearer horizontal and vertical neighbors.",
            "Every other prior is a negative. A box that matches no anchor adds no loss.",
        )
        return AssignmentSpec(rule, max_anchor_ratio=self.anchor_ratio)

    def _compute_confidence_logits(self, logits: Tensor) -> Tensor:
        """Return the objectness logit, or with one class the logit of the final score."""
        if self.network.num_classes > 1:
            return logits[..., 4].float()
        objectness, class_logit = logits[..., 4:].float().unbind(-1)
        return -torch.logaddexp(softplus(-class_logit) - objectness, -class_logit)

    def _compute_match_weights(self, valid: Tensor, level: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return each match's weight [B, M] in the box and class terms, and objectness's scale."""
        if self.normalise == "levels":
            counts = torch.zeros_like(self.level_gains).index_add(
                0, level.flatten(), valid.flatten().float()
            )
            return valid / counts.clamp(min=1)[level], 1.0
        match_count = valid.sum().clamp(min=MIN_POSITIVE_COUNT * len(valid))
        objectness_scale = REFERENCE_POSITIVE_COUNT * len(valid) / match_count
        return valid * len(self.level_gains) / match_count, objectness_scale
