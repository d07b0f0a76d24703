"""Verify the outputs of an exported file against the PyTorch network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detectors.datasets.demo import draw_scene
from detectors.errors import WeightsError
from detectors.export.runtime import ExportedModel
from detectors.models import DetectionNetwork
from detectors.ops.boxes import box_iou, box_wh
from detectors.ops.nms import PostprocessConfig, postprocess_detections
from detectors.preprocessing import LetterboxTransform, pad_and_stack_images
from detectors.structures import Detections


class Tolerance(NamedTuple):
    """The accepted differences between an export and PyTorch."""

    score: float
    pixels: float
    box_size_fraction: float  # of the longer box side, added to `pixels`
    # Rounding can flip a near tie among proposals or classes, which changes a few rows entirely.
    mismatch_fraction: float


FP32_TOLERANCE = Tolerance(2e-3, 0.25, 0, 0.05)
TOLERANCES = {
    "32": FP32_TOLERANCE,
    "16": Tolerance(0.02, 1, 0.05, 0.1),
    "int8": Tolerance(0.2, 4, 0.3, 0.2),
}
IOU_TOLERANCE = 0.01
MAX_COMPARED_ROWS = 200
SYNTHETIC_IMAGE_SIZE = 256, 256


class NMSCandidates(NamedTuple):
    """The NMS input of one image."""

    boxes: Tensor  # [P, 4], or per class [P, C, 4]
    scores: Tensor  # [P, C]

    def select_top(self, min_score: float = -1) -> "NMSCandidates":
        """Return at most `MAX_COMPARED_ROWS` rows with the highest scores above `min_score`."""
        top_scores = self.scores.amax(1)
        row_count = min(MAX_COMPARED_ROWS, int((top_scores > min_score).sum()))
        rows = top_scores.argsort(descending=True)[:row_count]
        return NMSCandidates(self.boxes[rows], self.scores[rows])

    def has_match_in(self, others: "NMSCandidates", tolerance: Tolerance) -> Tensor:
        """Return a mask of the rows that equal some row of `others` within `tolerance`."""
        longest_side = box_wh(self.boxes).flatten(1).amax(1, keepdim=True)
        box_distance = torch.cdist(self.boxes.flatten(1), others.boxes.flatten(1), p=torch.inf)
        score_distance = torch.cdist(self.scores, others.scores, p=torch.inf)
        max_box_distance = tolerance.pixels + tolerance.box_size_fraction * longest_side
        return ((box_distance <= max_box_distance) & (score_distance <= tolerance.score)).any(1)


@torch.no_grad()
def verify_export(
    exported: ExportedModel,
    network: DetectionNetwork,
    postprocess_config: PostprocessConfig,
    image_batches: Sequence[Tensor] = (),
) -> None:
    """Raise `WeightsError` if the outputs of `exported` differ from those of `network`.

    Args:
        network: The fused float32 network.
        postprocess_config: The thresholds of the NMS in the exported graph.
        image_batches: Batches of calibration images, since int8 is accurate only on similar images.
            By default, synthetic images are used.
    """
    exported_network, match_masks = exported.network, []
    tolerance = TOLERANCES[exported_network.precision]
    for images in image_batches or _generate_test_batches(exported, network.padding_multiple):
        references = zip(*network.decode(network.compute_raw_output(images)), strict=True)
        outputs = zip(*map(torch.from_numpy, exported_network.run_graph(images)), strict=True)
        for image, reference, output in zip(images, references, outputs, strict=True):
            expected, actual = NMSCandidates(*reference), NMSCandidates(*output[-2:])
            if image.any():  # on a blank image all cells tie, so proposals may differ
                top_expected = expected.select_top(min_score=2 * exported_network.score_threshold)
                match_masks.append(actual.select_top().has_match_in(expected, tolerance))
                match_masks.append(top_expected.has_match_in(actual, tolerance))
            if exported_network.has_nms:
                kept = Detections(*output[:3]).select(output[1] > 0)
                _verify_nms(
                    kept,
                    *actual,
                    postprocess_config,
                    postprocess_config.resolve_iou_threshold(network.nms_iou),
                )
    _check_mismatch_fraction(
        torch.cat(match_masks), "the network outputs", tolerance.mismatch_fraction
    )


def _generate_test_batches(exported: ExportedModel, size_multiple: int) -> Iterator[Tensor]:
    """Yield synthetic batches, in other batch and image sizes than traced where these can vary."""
    height, width = size = exported.preprocessing.size
    other_size = max(height // (2 * size_multiple), 1) * size_multiple, width + size_multiple
    if exported.network.fixed_size:
        other_size = size
    rng = np.random.default_rng(0)
    first, second = (draw_scene(rng, SYNTHETIC_IMAGE_SIZE[0])[0] for _ in range(2))
    for scenes, input_size in (([first], size), ([second, first, 0 * first], other_size)):
        images = pad_and_stack_images(
            scenes, [LetterboxTransform(SYNTHETIC_IMAGE_SIZE, input_size, input_size)] * len(scenes)
        )
        yield images[: exported.network.batch_size]


def _verify_nms(
    kept: Detections,
    boxes: Tensor,
    scores: Tensor,
    postprocess_config: PostprocessConfig,
    iou: float,
) -> None:
    """Check that `kept` satisfies the invariants of NMS; tied scores may come in any order."""
    keep_all = replace(postprocess_config, iou=1, max_detections=len(scores))
    (candidates,) = postprocess_detections(boxes[None], scores[None], keep_all)
    same_class = kept.labels[:, None] == candidates.labels
    is_kept = same_class & (
        torch.cdist(kept.boxes, candidates.boxes, p=torch.inf) <= FP32_TOLERANCE.pixels
    )
    score_margin = kept.scores[:, None] - candidates.scores
    _check_mismatch_fraction(
        (is_kept & (score_margin.abs() <= FP32_TOLERANCE.score)).any(1),
        "the NMS output",
        FP32_TOLERANCE.mismatch_fraction,
    )

    same_class_iou = (kept.labels[:, None] == kept.labels) * box_iou(
        kept.boxes[:, None], kept.boxes
    )
    _check_mismatch_fraction(
        (same_class_iou.triu(1) <= iou + IOU_TOLERANCE).all(0), "NMS, which kept duplicates"
    )
    is_suppressed = (
        same_class
        & (score_margin >= 0)
        & (box_iou(kept.boxes[:, None], candidates.boxes) > iou - IOU_TOLERANCE)
    )
    is_over_limit = (score_margin >= 0).all(0) & (
        len(kept.scores) == postprocess_config.max_detections
    )
    _check_mismatch_fraction(
        (is_kept | is_suppressed).any(0) | is_over_limit, "NMS, which dropped valid boxes"
    )


def _check_mismatch_fraction(passed: Tensor, stage: str, max_fraction: float = 0) -> None:
    """Raise `WeightsError` if over `max_fraction` of the mask `passed` is False."""
    if (mismatch_count := int((~passed).sum())) > max_fraction * len(passed):
        raise WeightsError(
            f"the export differs from PyTorch in {stage} ({mismatch_count} of {len(passed)} "
            "boxes), so nothing was written; try another format= or precision="
        )
