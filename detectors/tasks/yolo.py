"""Loss helpers, anchor fitting and the base task shared by the YOLO models."""

import logging
import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from detectors.data.datamodule import DetectionData
from detectors.errors import ConfigError, validate_bool_or_auto
from detectors.models.yolo import YOLO
from detectors.ops.anchors import (
    Grid,
    GridOutput,
    cluster_anchors,
    compute_max_wh_ratio,
    compute_mean_best_iou,
)
from detectors.ops.boxes import box_centers, box_wh, has_overlap_above
from detectors.ops.padding import batched_gather, sanitize_padding, scatter_max
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import StageAssignment, convert_grid_matches
from detectors.tasks.base import DetectionTask, LossDict, compute_train_metrics
from detectors.tasks.model_labels import MIN_UNCERTAIN_IOU, detach_priors
from detectors.tasks.recipe import Recipe

logger = logging.getLogger(__name__)
# fit_anchors="auto" refits below these. Recall counts the boxes within a factor of 4 of an anchor.
MIN_ANCHOR_RECALL = 0.98
MIN_MEAN_IOU = 0.5
MIN_PRETRAINED_ANCHOR_RECALL = 0.9  # lower, as new anchors invalidate a trained box regression
CLASS_PROBE_IMAGE_COUNT = 32


class MatchedPairs(NamedTuple):
    """The prediction, prior and ground truth of each match [B, M]."""

    logits: Tensor  # [B, M, 5 + C] float32
    priors: Tensor  # [B, M, 6], as in `Grid`
    boxes: Tensor  # [B, M, 4]
    labels: Tensor  # [B, M]

    @classmethod
    def from_matches(cls, output: GridOutput, targets: Targets, matches: Matches) -> "MatchedPairs":
        """Gather the prediction, the prior and the ground truth of each of `matches`."""
        return cls(
            batched_gather(output.logits, matches.prior_index).float(),
            output.grid.priors[matches.prior_index],
            batched_gather(targets.boxes, matches.gt_index),
            batched_gather(targets.labels, matches.gt_index),
        )

    @property
    def target_offsets_and_scales(self) -> tuple[Tensor, Tensor]:
        """The ground-truth center relative to the cell, and its size divided by the anchor's."""
        offset = box_centers(self.boxes) / self.priors[..., 4:5] - self.priors[..., :2]
        return offset, box_wh(self.boxes) / self.priors[..., 2:4]

    def compute_small_box_weight(self, grid: Grid) -> Tensor:
        """Return Darknet's weight `2 - w * h`, with w and h normalized by the image size."""
        return 2 - (box_wh(self.boxes) / grid.image_wh).prod(-1)

    @property
    def one_hot(self) -> Tensor:
        """The labels as float one-hot vectors [B, M, C]."""
        classes = torch.arange(self.logits.shape[-1] - 5, device=self.labels.device)
        return (self.labels[..., None] == classes).float()


def compute_positive_negative_masks(output: GridOutput, matches: Matches) -> tuple[Tensor, Tensor]:
    """Return the masks [B, P] of positive and negative priors. A prior in neither is ignored."""
    positive = scatter_max(matches.valid.float(), matches.prior_index, output.logits.shape[1]) > 0
    return positive, ~positive if matches.ignored is None else ~(positive | matches.ignored)


def reduce_per_image(losses: Tensor, mask: Tensor) -> Tensor:
    """Sum `losses` where `mask` is set and divide by the batch size, as Darknet does."""
    return torch.where(mask, losses, 0).sum() / len(losses)


def compute_objectness_loss(output: GridOutput, matches: Matches) -> Tensor:
    """Return the binary cross-entropy of objectness over the priors that are not ignored."""
    positive, negative = compute_positive_negative_masks(output, matches)
    losses = bce(output.logits[..., 4].float(), positive.float(), reduction="none")
    return reduce_per_image(losses, positive | negative)


class YOLOTask(DetectionTask[YOLO]):
    """The base class of the YOLO tasks.

    Args:
        fit_anchors: whether to cluster anchors from the training boxes. "auto" does if the
            network's anchors have a low recall or mean IoU.
    """

    def __init__(
        self,
        network: YOLO,
        recipe: Recipe | None,
        fit_anchors: bool | str,
        *,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(network, recipe, class_names=class_names, image_size=image_size)
        validate_bool_or_auto("fit_anchors", fit_anchors)
        self.fit_anchors = fit_anchors

    def adapt_to_data(self, data: DetectionData) -> None:
        self._validate_score_gains()
        if self.network.num_classes == 1 and not self._should_keep_class_output(data):
            self.network.reset_class_output()
        if self.fit_anchors is not False:
            self._fit_anchors(data)

    def on_fit_start(self) -> None:
        self._validate_score_gains()  # an ordinary DataLoader skips `adapt_to_data`
        super().on_fit_start()

    def _validate_score_gains(self) -> None:
        """Reject a gain of 0 on objectness or classes, since the score is their product."""
        if not self.gains["objectness"]:
            raise ConfigError(
                "objectness_gain must be above 0, since objectness is a factor of the score; got 0"
            )
        if self.network.num_classes > 1 and not self.gains["classes"]:
            raise ConfigError(
                "class_gain must be above 0, since the class probability is a factor of the score; "
                "got 0. For class-agnostic training, merge the classes with dataset.rename."
            )

    @torch.no_grad()
    def _should_keep_class_output(self, data: DetectionData) -> bool:
        """Return whether the single class output is pretrained and fires on the ground truth.

        COCO's `person` output is useful from the first step. That of a class which has only its
        name in common with the annotated objects would keep their scores near zero.
        """
        if self.network.weights_info.pretrained_scope != "whole" or not self.gains["classes"]:
            return False
        network, margin = self.network.fuse_for_inference(), 0.0
        batch_count = math.ceil(CLASS_PROBE_IMAGE_COUNT / data.batch_size)
        for batch in islice(data.build_unaugmented_train_loader(), batch_count):
            output = network.compute_raw_output(batch.images.to(network.anchors.device))
            targets = sanitize_padding(batch.targets.to(network.anchors.device))
            matches = self.get_lead_matches(self.assign(output, targets))
            logits = batched_gather(output.logits, matches.prior_index)[matches.valid]
            votes = network.compute_class_probabilities(logits)[:, 0] - 0.5
            margin += float(network.compute_objectness(logits) @ votes)
        return margin > 0

    def get_lead_matches(self, matches: Any) -> Matches:
        """Return the matches of the inference head from the result of `assign`."""
        return matches

    def _fit_anchors(self, data: DetectionData) -> None:
        """Replace the anchors by clusters of the training box sizes, if `fit_anchors` asks to."""
        box_sizes = data.compute_box_wh()
        anchors = self.network.anchors.cpu()
        flat_anchors = anchors.flatten(0, 1)
        best_ratios = compute_max_wh_ratio(box_sizes[:, None], flat_anchors).amin(1)
        recall = float((best_ratios < 4).float().mean())
        mean_iou = compute_mean_best_iou(box_sizes, flat_anchors)
        if self.network.weights_info.pretrained_scope == "whole":
            needs_refit = recall < MIN_PRETRAINED_ANCHOR_RECALL
        else:
            needs_refit = recall < MIN_ANCHOR_RECALL or mean_iou < MIN_MEAN_IOU
        if self.fit_anchors is True or needs_refit:
            fitted = cluster_anchors(box_sizes, len(flat_anchors))
            self.network.set_anchors(fitted.view_as(anchors).tolist())
            fitted_iou = compute_mean_best_iou(box_sizes, fitted)
            logger.info("Fitted the anchors: mean IoU %.2f, was %.2f.", fitted_iou, mean_iou)

    def compute_ignore_mask(self, output: GridOutput, targets: Targets, threshold: float) -> Tensor:
        """Return the mask [B, P] of predicted boxes with a ground-truth IoU above `threshold`."""
        boxes = self.network.decode_boxes(output.logits, output.grid.priors)
        return has_overlap_above(boxes, targets, threshold)

    def ignore_uncertain(
        self, output: GridOutput, matches: Any, uncertain: Targets
    ) -> tuple[GridOutput, Any]:
        with torch.no_grad():
            positive, _ = compute_positive_negative_masks(output, self.get_lead_matches(matches))
            is_uncertain = self.compute_ignore_mask(output, uncertain, MIN_UNCERTAIN_IOU)
        return detach_priors(output, is_uncertain & ~positive), matches

    def statistics(self, output: GridOutput, matches: Matches) -> LossDict:
        confidence = self.network.compute_objectness(output.logits)
        return compute_train_metrics(
            confidence, *compute_positive_negative_masks(output, self.get_lead_matches(matches))
        )

    def extract_stage_assignments(
        self, output: GridOutput, matches: Any, image_index: int
    ) -> list[StageAssignment]:
        return [convert_grid_matches(output, self.get_lead_matches(matches), image_index)]
