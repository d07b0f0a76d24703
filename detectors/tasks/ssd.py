"""SSD's assignment and loss."""

import logging
from collections.abc import Sequence

import numpy as np

from detectors.data.datamodule import DetectionData
from detectors.errors import validate_bool_or_auto, validate_gains, validate_int, validate_range
from detectors.models.ssd import SSD, SSDOutput
from detectors.ops.matching import SampledMatches, match_by_iou, mine_hard_negatives
from detectors.structures import Targets
from detectors.tasks.assignment import AssignmentSpec, StageAssignment, convert_sampled_matches
from detectors.tasks.base import DetectionTask, LossDict
from detectors.tasks.losses import (
    compute_box_loss,
    compute_class_loss,
    compute_log_probabilities,
    compute_softmax_metrics,
)
from detectors.tasks.model_labels import drop_uncertain_negatives
from detectors.tasks.recipe import Recipe

logger = logging.getLogger(__name__)


class SSDTask(DetectionTask[SSD]):
    """Cross-entropy on the positives and the hardest negatives, and smooth L1 on the positives.

    Args:
        fit_anchors: whether to scale the default boxes of the first two feature maps to the small
            objects. "auto" does if over 5% of the objects are too small to match the smallest box.
        negatives_when_empty: the number of negatives mined from an image without boxes.
    """

    def __init__(
        self,
        network: SSD,
        recipe: Recipe | None = None,
        *,
        fit_anchors: bool | str = "auto",
        positive_iou: float = 0.5,
        negatives_per_positive: float = 3,
        negatives_when_empty: int = 32,
        box_gain: float = 1.0,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(network, recipe, class_names=class_names, image_size=image_size)
        validate_bool_or_auto("fit_anchors", fit_anchors)
        validate_range("positive_iou", positive_iou, 0.01, 1)
        validate_range("negatives_per_positive", negatives_per_positive, 0)
        validate_int("negatives_when_empty", negatives_when_empty, minimum=0)
        self.fit_anchors, self.positive_iou = fit_anchors, positive_iou
        self.negatives_per_positive = negatives_per_positive
        self.negatives_when_empty = negatives_when_empty
        self.gains = validate_gains(box=box_gain, classes=1)

    def adapt_to_data(self, data: DetectionData) -> None:
        if self.fit_anchors is False:
            return
        sizes = np.array(self.network.arguments["sizes"], dtype=float)
        small_size = float(np.quantile(data.compute_box_wh().prod(1).sqrt(), 0.05))
        if self.fit_anchors is True or small_size < sizes[0] * self.positive_iou**0.5:
            # Shrinking the later maps' boxes would leave large objects to the coarsest maps.
            sizes[:2] *= (small_size / sizes[0]) ** np.array([1, 0.5])
            fitted = sizes.round(1).tolist()
            self.network.set_anchor_sizes(fitted)
            logger.info("Fitted the default boxes to the training boxes: sizes %s.", fitted)

    def assign(self, output: SSDOutput, targets: Targets) -> SampledMatches:
        iou = self.positive_iou
        return mine_hard_negatives(
            match_by_iou(output.priors[None], targets, low=iou, high=iou, best="owns"),
            -compute_log_probabilities(output.logits)[:, -1],
            ratio=self.negatives_per_positive,
            count_when_empty=self.negatives_when_empty,
        )

    def ignore_uncertain(
        self, output: SSDOutput, matches: SampledMatches, uncertain: Targets
    ) -> tuple[SSDOutput, SampledMatches]:
        priors = output.priors.expand(len(output.logits), -1, -1)
        return output, drop_uncertain_negatives(matches, priors, uncertain)

    def loss(self, output: SSDOutput, targets: Targets, matches: SampledMatches) -> LossDict:
        positive_count, coder = matches.positive.sum().clamp(min=1), self.network.coder
        box = compute_box_loss(output.deltas, output.priors, targets, matches, coder, beta=1)
        return self.apply_loss_weights(
            box=box / positive_count,
            classes=compute_class_loss(output.logits, targets.labels, matches) / positive_count,
        )

    def statistics(self, output: SSDOutput, matches: SampledMatches) -> LossDict:
        return compute_softmax_metrics(output.logits, matches)

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "Default boxes of fixed sizes and aspect ratios tile the image at several scales.",
            "A ground-truth box is assigned to the default box with the highest IoU, and to "
            f"every other with an IoU of at least {self.positive_iou:g}.",
            f"Hard negative mining keeps the {self.negatives_per_positive:g} negatives of "
            "highest loss per positive; the others are ignored.",
        )
        return AssignmentSpec(rule)

    def extract_stage_assignments(
        self, output: SSDOutput, matches: SampledMatches, image_index: int
    ) -> list[StageAssignment]:
        return [convert_sampled_matches(output.priors, matches, image_index, "default boxes")]
