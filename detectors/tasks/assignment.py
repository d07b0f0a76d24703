"""The model-independent records in which a task reports its target assignment to `explain`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detectors.errors import ConfigError
from detectors.ops.anchors import GridOutput
from detectors.ops.boxes import box_from_center_wh
from detectors.ops.matching import SampledMatches
from detectors.structures import Matches

DEFAULT_ANCHOR_RATIO = 4.0
EMPTY_BOXES = torch.zeros(0, 4)


@dataclass(frozen=True)
class AssignmentSpec:
    """The properties of a task's `assign` that `explain` needs.

    Attributes:
        rule: sentences that describe the assignment, with the configured thresholds.
        max_anchor_ratio: a match covers its box only if width and height are within this factor
            of the prior's. None if the priors have no meaningful size, as in anchor-free models.
        uses_image_proposals: whether the priors are computed from the pixels, so that coverage
            cannot be measured on a blank image.
        exhaustive_sampling: values of task attributes with which `assign` keeps every positive.
        suggested_overrides: task-specific config overrides that may increase the coverage.
        loss_descriptions: by name, a description of each task-specific loss term.
    """

    rule: Sequence[str] = ()
    max_anchor_ratio: float | None = DEFAULT_ANCHOR_RATIO
    uses_image_proposals: bool = False
    exhaustive_sampling: Mapping[str, Any] = field(default_factory=dict)
    suggested_overrides: Sequence[Mapping[str, Any]] = ()
    loss_descriptions: Mapping[str, str] = field(default_factory=dict)


class StageAssignment(NamedTuple):
    """The M positive matches of one head or stage on one image. Boxes are xyxy input pixels."""

    title: str  # empty if the network has a single stage
    prior_name: str  # in the plural, such as "default boxes"
    prior_count: int
    priors: Tensor  # [M, 4] the anchor, default box or region of each match
    gt_index: Tensor  # [M]
    background_count: int  # the number of negatives
    negatives: Tensor = EMPTY_BOXES  # their boxes, if negatives are sampled
    ignored: Tensor = EMPTY_BOXES  # the cell of each prior that is neither positive nor negative
    cells: Tensor | None = None  # [M, 4], if the priors are on a grid
    levels: Tensor | None = None  # [M], 0 for the finest
    strides: tuple[int, ...] = ()
    is_ground_truth: Tensor | None = None  # [M] bool: the region is an appended ground-truth box


def describe_ignore_rule(ignore_iou: float) -> str:
    """Return the sentence of `AssignmentSpec.rule` about the negatives of a Darknet model."""
    return (
        "Every other prior is a negative, unless its predicted box has an IoU above "
        f"{ignore_iou:g} with a ground-truth box: then it is ignored."
    )


def convert_grid_matches(
    output: GridOutput, matches: Matches, image_index: int, title: str = ""
) -> StageAssignment:
    """Return the assignment of image `image_index` from `matches` on the grid of `output`."""
    priors, valid = output.grid.priors, matches.valid[image_index]
    strides, anchors = priors[:, 4:5], priors[:, 2:4]
    corners = priors[:, :2] * strides
    cells = torch.cat([corners, corners + strides], 1)
    matched = matches.prior_index[image_index, valid]
    positive = torch.zeros(len(priors), dtype=torch.bool).index_fill(0, matched, True)
    ignored = ~positive & (False if matches.ignored is None else matches.ignored[image_index])
    return StageAssignment(
        title,
        "priors",
        len(priors),
        box_from_center_wh(corners[matched] + strides[matched] / 2, anchors[matched]),
        matches.gt_index[image_index, valid],
        background_count=int((~positive & ~ignored).sum()),
        ignored=cells[ignored],
        cells=cells[matched],
        levels=priors[matched, 5].long(),
        strides=tuple(output.grid.levels[:, 2].tolist()),
    )


def convert_sampled_matches(
    boxes: Tensor, samples: SampledMatches, image_index: int, prior_name: str
) -> StageAssignment:
    """Return the assignment of image `image_index`, whose `samples` have the `boxes` [M, 4]."""
    positive, negative = samples.positive[image_index], samples.negative[image_index]
    gt_index = samples.gt_index[image_index, positive]
    return StageAssignment(
        "", prior_name, len(boxes), boxes[positive], gt_index, int(negative.sum()), boxes[negative]
    )


def convert_region_matches(
    boxes: Tensor, samples: SampledMatches, proposal_valid: Tensor, image_index: int
) -> StageAssignment:
    """Return the assignment of image `image_index` from the result of `sample_regions`.

    Args:
        boxes: [B, M, 4] the sampled regions.
        proposal_valid: [B, R] the mask of the proposals, to which the ground truth was appended.
    """
    positive_index = samples.prior_index[image_index, samples.positive[image_index]]
    return convert_sampled_matches(boxes[image_index], samples, image_index, "regions")._replace(
        prior_count=int(proposal_valid[image_index].sum()),
        is_ground_truth=positive_index >= proposal_valid.shape[1],
    )


def convert_matcher_result(output: Any, matches: Any, image_index: int) -> StageAssignment:
    """Convert either result type of `ops.matching`, for a task without a conversion of its own."""
    if isinstance(matches, Matches) and isinstance(output, GridOutput):
        return convert_grid_matches(output, matches, image_index)
    if isinstance(matches, SampledMatches) and hasattr(output, "priors"):
        boxes = output.priors[matches.prior_index[image_index]]
        return convert_sampled_matches(boxes, matches, image_index, "priors")
    raise ConfigError(
        f"explain expected assign to return Matches on a GridOutput, or SampledMatches on an "
        f"output with priors; got {type(matches).__name__} on {type(output).__name__}. Override "
        "the task's extract_stage_assignments to convert them."
    )
