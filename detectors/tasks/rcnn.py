"""R-CNN's three stages: fine-tuning, then the SVMs and the box regressors."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detectors.data.collate import SampleBatch
from detectors.data.datamodule import DetectionData
from detectors.errors import ConfigError, validate_choice, validate_int, validate_range
from detectors.models.rcnn import RCNN, RCNNOutput
from detectors.ops.boxes import box_iou
from detectors.ops.matching import SampledMatches
from detectors.ops.selective_search import compute_proposals, compute_proposals_parallel
from detectors.preprocessing import PADDING_VALUE, Pixels
from detectors.structures import Batch, Targets
from detectors.system import get_cpu_count
from detectors.tasks.assignment import AssignmentSpec, StageAssignment, convert_region_matches
from detectors.tasks.base import DetectionTask, LossDict
from detectors.tasks.linear_heads import ClassExamples, HeadSettings
from detectors.tasks.losses import (
    compute_class_loss,
    compute_softmax_metrics,
    count_samples,
    sample_regions,
)
from detectors.tasks.model_labels import drop_uncertain_negatives
from detectors.tasks.recipe import Recipe
from detectors.visualization.console import track_progress

logger = logging.getLogger(__name__)
SVM_REFIT_FACTOR = 4  # the SVMs are refitted whenever the image count has grown by this factor


class RegionInputs(NamedTuple):
    """The network input and its selective search proposals."""

    images: Tensor
    proposals: Targets


class RegionSamples(NamedTuple):
    """The sampled regions and their matches."""

    boxes: Tensor  # [B, M, 4]
    samples: SampledMatches


class RCNNTask(DetectionTask[RCNN]):
    """Fine-tune the network as a region classifier, and fit the linear heads after the last step.

    Args:
        fine_tune: if False, skip fine-tuning and fit the heads on the initial weights.
        positive_iou, negative_iou: the thresholds for fine-tuning; `heads` has separate ones.
    """

    def __init__(
        self,
        network: RCNN,
        recipe: Recipe | None = None,
        *,
        fine_tune: bool = True,
        regions_per_image: int = 32,
        positive_share: float = 0.25,
        positive_iou: float = 0.5,
        negative_iou: float = 0.3,
        heads: HeadSettings | None = None,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(network, recipe, class_names=class_names, image_size=image_size)
        validate_choice("fine_tune", fine_tune, [True, False])
        validate_int("regions_per_image", regions_per_image, minimum=2)
        validate_range("positive_share", positive_share, 0, 1)
        validate_range("positive_iou", positive_iou, 0.01, 1)
        validate_range("negative_iou", negative_iou, 0, positive_iou)
        self.fine_tune, self.heads = fine_tune, heads or HeadSettings()
        self.regions_per_image, self.positive_share = regions_per_image, positive_share
        self.positive_iou, self.negative_iou = positive_iou, negative_iou

    def validate_run(self, data: DetectionData, process_count: int) -> None:
        _validate_process_count(process_count)
        super().validate_run(data, process_count)

    def adapt_to_data(self, data: DetectionData) -> None:
        data.set_proposal_fn(partial(_compute_top_proposals, count=self.network.proposal_count))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if not self.has_data_module:
            if stage == "fit":
                _validate_process_count(self.trainer.world_size)
            return
        # Fill the proposal cache on all cores before the first epoch.
        images, count = self.data.iter_unaugmented_images()
        proposals = compute_proposals_parallel(
            images, PADDING_VALUE, get_cpu_count(), write_cache=True
        )
        for _ in track_progress(proposals, count, "Selective search"):
            pass

    def on_train_start(self) -> None:
        for network in (self.network, self.ema_network):
            network.has_svms.fill_(False)  # fine-tuning invalidates them
        self.network.train(self.fine_tune)

    def forward(self, images: Tensor, proposals: Targets | None = None) -> RegionInputs:
        return RegionInputs(
            self.network.prepare_input(images), proposals or self.network.generate_proposals(images)
        )

    def convert_raw_output(self, raw_output: RCNNOutput, images: Tensor) -> RegionInputs:
        return self(images, raw_output.proposals)

    def assign(self, output: RegionInputs, targets: Targets) -> RegionSamples:
        return RegionSamples(
            *sample_regions(
                output.proposals.boxes,
                output.proposals.valid,
                targets,
                count=self.regions_per_image,
                positive_fraction=self.positive_share,
                low=self.negative_iou,
                high=self.positive_iou,
            )
        )

    def ignore_uncertain(
        self, output: RegionInputs, matches: RegionSamples, uncertain: Targets
    ) -> tuple[RegionInputs, RegionSamples]:
        samples = drop_uncertain_negatives(matches.samples, matches.boxes, uncertain)
        return output, matches._replace(samples=samples)

    def forward_roi_head(self, output: RegionInputs, matches: RegionSamples) -> Tensor:
        with torch.set_grad_enabled(self.fine_tune and torch.is_grad_enabled()):
            features = self.network.extract_region_features(output.images, matches.boxes)
        return self.network.classifier(features).unflatten(0, matches.boxes.shape[:2])

    def loss(self, output: Tensor, targets: Targets, matches: RegionSamples) -> LossDict:
        samples = matches.samples
        return {
            "classes": compute_class_loss(output, targets.labels, samples) / count_samples(samples)
        }

    def statistics(self, output: Tensor, matches: RegionSamples) -> LossDict:
        return compute_softmax_metrics(output, matches.samples)

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "Selective search proposes regions from color and texture. It is not trained, so an "
            "object that it does not propose cannot be detected.",
            f"The network is fine-tuned on {self.regions_per_image} regions sampled from the "
            "proposals and the ground-truth boxes: positive from an IoU of "
            f"{self.positive_iou:g}, negative below {self.negative_iou:g}.",
            "An SVM and a linear box regressor are then fitted for each class.",
        )
        return AssignmentSpec(
            rule,
            uses_image_proposals=True,
            exhaustive_sampling={"regions_per_image": sys.maxsize, "positive_share": 1},
            suggested_overrides=[{"model.proposals": 2 * self.network.proposal_count}],
        )

    def extract_stage_assignments(
        self, output: RegionInputs, matches: RegionSamples, image_index: int
    ) -> list[StageAssignment]:
        valid = output.proposals.valid
        return [convert_region_matches(matches.boxes, matches.samples, valid, image_index)]

    def on_train_batch_start(self, *_: Any) -> None:
        self.trainer.should_stop |= not self.fine_tune

    def on_train_batch_end(self, *_: Any) -> None:
        if self.trainer.should_stop or self.global_step >= self.schedule_state.end_step:
            logger.info("Fitting the SVMs and the box regressors.")
            batches: Any
            batch_count: Any
            if self.has_data_module:
                batches = self.data.build_unaugmented_train_loader()
                batch_count = len(batches)
            else:  # the limit ends the pass over an infinite IterableDataset
                batch_count = self.trainer.num_training_batches
                if batch_count == math.inf:
                    batch_count = self.global_step
                loader = islice(self.trainer.train_dataloader or (), batch_count)
                batches = (self.inputs.convert_samples(*batch) for batch in loader)
            batches = track_progress(batches, batch_count, "Mining hard negatives")
            self.fit_heads(batches, self.prediction_dtype)

    @torch.no_grad()
    def fit_heads(
        self, batches: Iterator[Batch | SampleBatch], dtype: torch.dtype = torch.float32
    ) -> None:
        """Fit the SVMs and box regressors in one pass over `batches`, mining hard negatives."""
        network, fused_network = self.ema_network, self.ema_network.fuse_for_inference(dtype)
        feature_count, num_classes = network.svms.in_features, network.num_classes
        examples = [
            ClassExamples(self.heads, feature_count, num_classes) for _ in range(num_classes)
        ]
        image_count, next_refit_count = 0, 32
        for batch in batches:
            by_image = list(self._extract_region_examples(fused_network, batch))
            features, ious, deltas = map(torch.cat, zip(*by_image, strict=True))
            for label, class_examples in enumerate(examples):
                class_examples.add(features, ious[:, label], deltas[:, label])
            image_count += len(by_image)
            if image_count >= next_refit_count:
                next_refit_count *= SVM_REFIT_FACTOR
                for class_examples in examples:
                    class_examples.fit_svm()
        for label, class_examples in enumerate(examples):
            if label not in self.teacher.kept_labels:  # those keep their initial heads
                class_examples.fit_linear_heads(label, network.svms, network.regressors)
        network.has_svms.fill_(True)

    def _extract_region_examples(
        self, network: RCNN, batch: Batch | SampleBatch
    ) -> Iterator[tuple[Tensor, ...]]:
        """Yield each image's features [N, D], best IoU per class [N, C] and deltas [N, C, 4]."""
        proposals = batch.extra_boxes or network.generate_proposals(batch.images)
        images = network.prepare_input(batch.images.to(self.device))
        for index, (boxes, labels, valid) in enumerate(zip(*batch.targets, strict=True)):
            regions = torch.cat([proposals.boxes[index, proposals.valid[index]], boxes[valid]])
            iou = box_iou(regions[:, None], boxes) * valid
            # Prefer positive regions, which are rare.
            priority = torch.rand(len(regions)) + (iou.amax(1) >= 0.5) / 2
            keep_indices = priority.argsort(descending=True)[: self.heads.regions_per_image]
            regions, iou = regions[keep_indices], iou[keep_indices]
            features = network.extract_region_features(
                images[index, None], [regions.to(self.device)]
            )
            best = [(iou * (labels == label)).max(1) for label in range(network.num_classes)]
            ious, gt_index = (torch.stack(part, 1) for part in zip(*best, strict=True))
            if self.teacher.is_active and isinstance(batch, Batch):
                mask = self.teacher.get_unannotated_mask(int(batch.indices[index]), self.data)
                ious[:, mask] = torch.nan  # neither a positive nor a negative
            yield (
                features.float().cpu(),
                ious,
                network.coder.encode(boxes[gt_index], regions[:, None]),
            )


def _validate_process_count(process_count: int) -> None:
    if process_count > 1:
        raise ConfigError(
            f"rcnn fits its SVMs in one process; got {process_count}. Set trainer.devices=1."
        )


def _compute_top_proposals(pixels: Pixels, count: int) -> Any:
    return compute_proposals(pixels, PADDING_VALUE, write_cache=True)[:count]
