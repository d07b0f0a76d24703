"""Find the ground-truth boxes that a task's `assign` matches to no suitable prior."""

import copy
import sys
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detectors.analysis.explain.views import (
    ImageView,
    build_view_targets,
    build_views,
    sample_evenly,
)
from detectors.data import DetectionData
from detectors.errors import DataError
from detectors.ops.anchors import compute_max_wh_ratio
from detectors.ops.boxes import box_wh
from detectors.preprocessing import Preprocessing
from detectors.tasks import DetectionTask
from detectors.tasks.assignment import StageAssignment
from detectors.visualization.console import track_progress

BATCH_SIZE = 16
MAX_PROPOSAL_IMAGES = 24  # selective search takes about a second per image


class UnmatchedReason(Enum):
    """Why a ground-truth box is unmatched. The value is the text in the report."""

    SIZE_MISMATCH = "no prior fits its size and aspect ratio"
    COLLISION = "its prior is assigned to a neighboring box"
    NOT_PROPOSED = "no proposal reaches the IoU threshold"


class AnchorCoverage(NamedTuple):
    """The unmatched boxes among the `box_count` boxes of `image_count` training images."""

    image_count: int
    box_count: int
    unmatched_boxes: dict[int, UnmatchedReason]  # by index into `Split.objects`

    @property
    def lost_share(self) -> float:
        """The fraction of the boxes that is unmatched."""
        return len(self.unmatched_boxes) / max(self.box_count, 1)


@torch.no_grad()
def measure_anchor_coverage(
    task: DetectionTask[Any], data: DetectionData, max_images: int = sys.maxsize
) -> AnchorCoverage:
    """Find the unmatched boxes in up to `max_images` training images.

    A box is matched if any tile matches it, before the task samples its positives. Anchors do not
    depend on the pixels, so the output for one blank image is reused. Proposals do, so they are
    computed for at most `MAX_PROPOSAL_IMAGES` images.
    """
    spec, split = task.describe_assignment(), data.dataset.splits["train"]
    task = copy.copy(task)
    for name, value in spec.exhaustive_sampling.items():
        setattr(task, name, value)
    if spec.uses_image_proposals:
        max_images = min(max_images, MAX_PROPOSAL_IMAGES)
    image_indices = sample_evenly(len(split), max_images)
    views = build_views(split, data.preprocessing, image_indices)
    if spec.uses_image_proposals:
        checked, matched = _match_proposals(task, views, data.preprocessing)
        reasons = dict.fromkeys(sorted(checked - matched), UnmatchedReason.NOT_PROPOSED)
        return AnchorCoverage(len(image_indices), len(checked), reasons)

    blank_output = task(torch.zeros(1, 3, *data.preprocessing.size))
    checked = {index for view in views for index in view.object_indices.tolist()}
    matched = set(_iter_matched_objects(task, blank_output, views))
    single_box_views = [
        view.select_box(box_index)
        for view in views
        for box_index, object_index in enumerate(view.object_indices)
        if object_index not in matched
    ]
    collided = set(_iter_matched_objects(task, blank_output, single_box_views))
    reasons = {
        index: UnmatchedReason.COLLISION if index in collided else UnmatchedReason.SIZE_MISMATCH
        for index in sorted(checked - matched)
    }
    return AnchorCoverage(len(image_indices), len(checked), reasons)


def _iter_matched_objects(
    task: DetectionTask[Any], blank_output: Any, views: Sequence[ImageView]
) -> Iterator[int]:
    """Yield the index of each object in `views` that the first stage of `task` covers."""
    max_ratio = task.describe_assignment().max_anchor_ratio
    starts = range(0, len(views), BATCH_SIZE)
    for start in track_progress(starts, len(starts), "Assigning"):
        batch = views[start : start + BATCH_SIZE]
        output = _expand_batch(blank_output, len(batch))
        matches = task.assign(output, build_view_targets(batch))
        for image_index, view in enumerate(batch):
            stage = task.extract_stage_assignments(output, matches, image_index)[0]
            yield from view.object_indices[_find_covered_boxes(stage, view, max_ratio)].tolist()


def _find_covered_boxes(
    stage: StageAssignment, view: ImageView, max_ratio: float | None
) -> np.ndarray:
    """Return the indices of the boxes that have a match within a factor of `max_ratio`.

    Most matchers assign each box to its best anchor, however poorly that fits.
    """
    if max_ratio is None:
        return stage.gt_index.numpy()
    box_sizes = box_wh(torch.from_numpy(view.boxes)[stage.gt_index])
    return stage.gt_index[compute_max_wh_ratio(box_sizes, box_wh(stage.priors)) < max_ratio].numpy()


def _match_proposals(
    task: DetectionTask[Any], views: Sequence[ImageView], preprocessing: Preprocessing
) -> tuple[set[int], set[int]]:
    """Return the indices of the objects that were checked, and of those that a proposal matches."""
    checked, matched = set(), set()
    view_indices = sample_evenly(len(views), MAX_PROPOSAL_IMAGES)
    for index in track_progress(view_indices, len(view_indices), "Computing proposals"):
        view = views[index]
        try:
            output = task(view.load_padded_image(preprocessing))
        except DataError:
            continue  # `AnchorCoverage.box_count` then excludes the boxes of this image
        matches = task.assign(output, build_view_targets([view]))
        stage = task.extract_stage_assignments(output, matches, 0)[0]
        gt_index = stage.gt_index
        if stage.is_ground_truth is not None:
            gt_index = gt_index[~stage.is_ground_truth]
        matched.update(view.object_indices[gt_index.numpy()].tolist())
        checked.update(view.object_indices.tolist())
    return checked, matched


def _expand_batch(output: Any, batch_size: int) -> Any:
    """Expand a tensor, or the tensor fields of a named tuple, from 1 image to `batch_size`."""

    def expand_field(field: Any) -> Any:
        is_batched = isinstance(field, Tensor) and field.shape[:1] == (1,)
        return field.expand(batch_size, *field.shape[1:]) if is_batched else field

    if isinstance(output, Tensor):
        return expand_field(output)
    return type(output)(*map(expand_field, output))
