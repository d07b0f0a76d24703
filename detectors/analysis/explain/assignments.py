"""Compute and draw the target assignment of a task on one image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detectors.analysis.explain.views import ImageView, build_view_targets, sample_evenly
from detectors.ops.boxes import box_wh
from detectors.preprocessing import Pixels, Preprocessing
from detectors.tasks import DetectionTask
from detectors.tasks.assignment import StageAssignment
from detectors.visualization.html import build_overlay, compute_crop_window

MAX_DETAIL_CROPS = 4
MAX_DRAWN_NEGATIVES = 40  # more would hide the image
MAX_LEVEL_COLOR_INDEX = 3


class AssignmentSample(NamedTuple):
    """The assignment and the loss terms of one training step on one image."""

    view: ImageView
    pixels: Pixels
    stages: list[StageAssignment]
    losses: dict[str, float]

    def __repr__(self) -> str:
        matched = " and ".join(f"{len(x.priors):,} {x.prior_name}" for x in self.stages)
        box_count = len(self.view.boxes)
        return f"<AssignmentSample {self.view.path}: {matched} matched to {box_count} boxes>"


@torch.no_grad()
def compute_assignment(
    task: DetectionTask[Any], view: ImageView, preprocessing: Preprocessing
) -> AssignmentSample:
    """Run the `forward`, `assign` and `loss` of `task` on `view`."""
    images, targets = view.load_padded_image(preprocessing), build_view_targets([view])
    output = task(images)
    matches = task.assign(output, targets)
    losses = task.loss(task.forward_roi_head(output, matches), targets, matches)
    return AssignmentSample(
        view,
        images[0].permute(1, 2, 0).numpy(),
        task.extract_stage_assignments(output, matches, 0),
        {name: float(term) for name, term in losses.items()},
    )


def draw_stage(
    sample: AssignmentSample,
    stage: StageAssignment,
    class_names: Sequence[str],
    *,
    draw_anchors: bool,
) -> dict[str, Any]:
    """Return the template values of `stage`: an overview, and crops of objects by increasing area.

    Args:
        draw_anchors: whether the crops show each grid prior's box in addition to its cell.
    """
    boxes, pixels = sample.view.boxes, sample.pixels
    height, width = sample.view.letterbox.padded_size
    negatives = stage.negatives[sample_evenly(len(stage.negatives), MAX_DRAWN_NEGATIVES)]
    all_matches = torch.ones_like(stage.gt_index, dtype=torch.bool)
    overview = build_overlay(
        pixels,
        # Default boxes and anchors extend into the padding.
        sample.view.letterbox.content_box if stage.strides else (0, 0, width, height),
        max(height, width),
        negative=negatives,
        **_build_match_layers(stage, all_matches, draw_anchors=False),
        ignored=stage.ignored.unique(dim=0) if len(stage.ignored) else [],
        label=boxes,
    )
    box_sizes, crops = box_wh(torch.from_numpy(boxes)), []
    ranks = np.linspace(0, len(boxes) - 1, min(len(boxes), MAX_DETAIL_CROPS)).round().astype(int)
    for box_index in box_sizes.prod(1).argsort()[ranks].tolist():
        match_mask = stage.gt_index == box_index
        layers = _build_match_layers(stage, match_mask, draw_anchors=draw_anchors)
        layers["label"] = boxes[[box_index]]
        drawn_boxes = np.concatenate([np.asarray(layer) for layer in layers.values()])
        window = compute_crop_window(drawn_boxes, (height, width), margin=0.12)
        crops.append(
            {
                "overlay": build_overlay(pixels, window, **layers),
                "class_name": class_names[sample.view.labels[box_index]],
                "size": box_sizes[box_index].round().int().tolist(),
                "match_count": int(match_mask.sum()),
            }
        )
    return {
        "assignment": stage,
        "overview": overview,
        "crops": crops,
        "drawn_negative_count": len(negatives),
        "unmatched_count": len(boxes) - len(stage.gt_index.unique()),
    }


def _build_match_layers(
    stage: StageAssignment, match_mask: Tensor, *, draw_anchors: bool
) -> dict[str, Any]:
    """Return the boxes of the matches in `match_mask` by CSS class, the coarsest level first."""
    if stage.cells is None or stage.levels is None:
        return {"positive": stage.priors[match_mask]}
    layers = {}
    for level in reversed(range(len(stage.strides))):
        if (level_mask := match_mask & (stage.levels == level)).any():
            color = f"level{min(level, MAX_LEVEL_COLOR_INDEX)}"
            if draw_anchors:
                layers[f"anchor {color}"] = stage.priors[level_mask]
            layers[f"cell {color}"] = stage.cells[level_mask].unique(dim=0)
    return layers
