"""Faster R-CNN's assignment and loss."""

import logging
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detectors.data.datamodule import DetectionData
from detectors.errors import (
    ConfigError,
    validate_bool_or_auto,
    validate_choice,
    validate_int,
    validate_positive_numbers,
    validate_range,
)
from detectors.models.faster_rcnn import FasterRCNN, FasterRCNNOutput, RPNOutput
from detectors.ops.matching import SampledMatches, match_by_iou, sample_balanced
from detectors.ops.padding import batched_gather
from detectors.structures import Targets
from detectors.tasks.assignment import (
    AssignmentSpec,
    StageAssignment,
    convert_region_matches,
    convert_sampled_matches,
)
from detectors.tasks.base import DetectionTask, LossDict
from detectors.tasks.losses import (
    compute_box_loss,
    compute_class_loss,
    compute_softmax_metrics,
    count_samples,
    sample_regions,
)
from detectors.tasks.model_labels import drop_uncertain_negatives
from detectors.tasks.recipe import Recipe

logger = logging.getLogger(__name__)


class StageSamples(NamedTuple):
    """The sampled anchors of the RPN and the sampled regions of the RoI head."""

    anchors: SampledMatches
    regions: SampledMatches
    region_boxes: Tensor  # [B, M, 4]


class FasterRCNNTask(DetectionTask[FasterRCNN]):
    """In each stage, cross-entropy on a random sample and smooth L1 on its positives.

    Args:
        staged: train the backbone and the RPN for the first half of the epochs and then only the
            RoI head, instead of all jointly.
        fit_anchors: whether to spread the anchor sizes over the range of object sizes. "auto" does
            if over 5% of the objects are under half the smallest anchor size.
        anchor_ious: an anchor is negative below the first IoU and positive from the second.
    """

    def __init__(
        self,
        network: FasterRCNN,
        recipe: Recipe | None = None,
        *,
        staged: bool = False,
        fit_anchors: bool | str = "auto",
        anchor_ious: Sequence[float] = (0.3, 0.7),
        anchors_per_image: int = 256,
        anchor_positive_share: float = 0.5,
        region_iou: float = 0.5,
        regions_per_image: int = 128,
        region_positive_share: float = 0.25,
        smooth_l1_beta: float = 1 / 9,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(network, recipe, class_names=class_names, image_size=image_size)
        validate_choice("staged", staged, [False, True])
        validate_bool_or_auto("fit_anchors", fit_anchors)
        validate_int("anchors_per_image", anchors_per_image)
        validate_int("regions_per_image", regions_per_image)
        validate_range("anchor_positive_share", anchor_positive_share, 0, 1)
        validate_range("region_positive_share", region_positive_share, 0, 1)
        validate_range("region_iou", region_iou, 0.01, 1)
        validate_range("smooth_l1_beta", smooth_l1_beta, 0)
        self.staged, self.fit_anchors, self.beta = staged, fit_anchors, smooth_l1_beta
        self.anchor_ious = validate_positive_numbers("anchor_ious", anchor_ious, 2)
        self.anchors_per_image = anchors_per_image
        self.anchor_positive_share = anchor_positive_share
        self.region_iou, self.regions_per_image = region_iou, regions_per_image
        self.region_positive_share = region_positive_share
        self.trains_rpn = self.trains_roi_head = True
        self.has_unused_parameters = staged

    def adapt_to_data(self, data: DetectionData) -> None:
        if self.fit_anchors is False:
            return
        sizes = self.network.arguments["sizes"]
        min_size, max_size = np.quantile(data.compute_box_wh().prod(1).sqrt(), [0.05, 0.95])
        if self.fit_anchors is True or min_size < min(sizes) / 2:
            fitted = (
                np.geomspace(min_size, max(max_size, 2 * min_size), len(sizes)).round(1).tolist()
            )
            self.network.set_anchor_sizes(fitted)
            logger.info("Fitted the anchors to the training boxes: sizes %s.", fitted)

    def get_schedule_restart_step(self) -> float:
        if not self.staged:
            return 0
        epochs, schedule = self.trainer.max_epochs or 0, self.schedule_state
        if epochs < 2:
            raise ConfigError(
                f"task.staged=true needs trainer.max_epochs of at least 2; got {epochs}"
            )
        return max(schedule.end_step * (epochs // 2) / epochs - schedule.start_step, 0)

    def on_train_epoch_start(self) -> None:
        if self.staged:
            self.trains_rpn = self.current_epoch < (self.trainer.max_epochs or 0) // 2
            self.trains_roi_head = not self.trains_rpn
            self.network.backbone.train(self.trains_rpn)

    def on_train_end(self) -> None:
        if not self.trains_roi_head:
            logger.warning("The run ended before its second stage, so the RoI head is untrained.")

    def compute_metrics(self, validation_outputs: dict[int, Any]) -> dict[str, float]:
        """Return no metrics in the first stage, so that they cannot select a best checkpoint."""
        return super().compute_metrics(validation_outputs) if self.trains_roi_head else {}

    def forward(self, images: Tensor, proposals: Targets | None = None) -> RPNOutput:
        with torch.set_grad_enabled(self.trains_rpn and torch.is_grad_enabled()):
            return self.network.generate_proposals(self.network.prepare_input(images))

    def convert_raw_output(self, raw_output: FasterRCNNOutput, images: Tensor) -> RPNOutput:
        return raw_output.proposals

    def assign(self, output: RPNOutput, targets: Targets) -> StageSamples:
        low, high = self.anchor_ious
        matches = match_by_iou(output.anchors[None], targets, low=low, high=high, best="counts")
        anchors = sample_balanced(matches, self.anchors_per_image, self.anchor_positive_share)
        region_boxes, regions = sample_regions(
            output.boxes,
            output.valid,
            targets,
            count=self.regions_per_image,
            positive_fraction=self.region_positive_share,
            low=self.region_iou,
            high=self.region_iou,
        )
        return StageSamples(anchors, regions, region_boxes)

    def ignore_uncertain(
        self, output: RPNOutput, matches: StageSamples, uncertain: Targets
    ) -> tuple[RPNOutput, StageSamples]:
        anchors, regions, region_boxes = matches
        anchors = drop_uncertain_negatives(anchors, output.anchors[anchors.prior_index], uncertain)
        regions = drop_uncertain_negatives(regions, region_boxes, uncertain)
        return output, StageSamples(anchors, regions, region_boxes)

    def forward_roi_head(self, output: RPNOutput, matches: StageSamples) -> FasterRCNNOutput:
        with torch.set_grad_enabled(self.trains_roi_head and torch.is_grad_enabled()):
            return self.network.classify_regions(output, matches.region_boxes)

    def loss(self, output: FasterRCNNOutput, targets: Targets, matches: StageSamples) -> LossDict:
        network, rpn, (anchors, regions, _) = self.network, output.proposals, matches
        terms = {}
        if self.trains_rpn:
            logits = batched_gather(rpn.logits, anchors.prior_index)
            deltas = batched_gather(rpn.deltas, anchors.prior_index)
            priors, count = rpn.anchors[anchors.prior_index], count_samples(anchors)
            object_labels = torch.zeros_like(targets.labels)  # the RPN is class-agnostic
            terms["objectness"] = compute_class_loss(logits, object_labels, anchors) / count
            terms["proposal"] = (
                compute_box_loss(deltas, priors, targets, anchors, network.anchor_coder, self.beta)
                / count
            )
        if self.trains_roi_head:
            labels, count = batched_gather(targets.labels, regions.gt_index), count_samples(regions)
            deltas = output.deltas.take_along_dim(labels[..., None, None], 2)[:, :, 0]
            terms["classes"] = compute_class_loss(output.logits, targets.labels, regions) / count
            terms["box"] = (
                compute_box_loss(deltas, output.regions, targets, regions, network.coder, self.beta)
                / count
            )
        return terms

    def statistics(self, output: FasterRCNNOutput, matches: StageSamples) -> LossDict:
        if self.trains_roi_head:
            return compute_softmax_metrics(output.logits, matches.regions)
        return compute_softmax_metrics(
            batched_gather(output.proposals.logits, matches.anchors.prior_index), matches.anchors
        )

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            f"The region proposal network (RPN) is trained on {self.anchors_per_image} sampled "
            f"anchors: positives have an IoU of at least {self.anchor_ious[1]:g} or are the best "
            f"anchor of a box, and negatives have an IoU below {self.anchor_ious[0]:g}.",
            "Its top proposals and the ground-truth boxes are the regions of the RoI head.",
            f"The RoI head is trained on {self.regions_per_image} sampled regions, which are "
            f"positive from an IoU of {self.region_iou:g}.",
        )
        return AssignmentSpec(
            rule,
            exhaustive_sampling={"anchors_per_image": sys.maxsize, "anchor_positive_share": 1},
            loss_descriptions={"proposal": "Box regression loss of the RPN's positive anchors"},
        )

    def extract_stage_assignments(
        self, output: RPNOutput, matches: StageSamples, image_index: int
    ) -> list[StageAssignment]:
        anchors = output.anchors[matches.anchors.prior_index[image_index]]
        rpn = convert_sampled_matches(anchors, matches.anchors, image_index, "anchors")
        roi_head = convert_region_matches(
            matches.region_boxes, matches.regions, output.valid, image_index
        )
        return [
            rpn._replace(title="RPN", prior_count=len(output.anchors)),
            roi_head._replace(title="RoI head"),
        ]
