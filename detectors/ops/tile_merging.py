"""Merge the detections of an image's tiles across the seams between them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from detectors.ops.boxes import box_iou, box_wh
from detectors.ops.nms import apply_class_nms
from detectors.ops.tiling import MIN_FRAGMENT_SCORE_RATIO, Window
from detectors.structures import Detections

SEAM_MARGIN = 0.01  # a box within this fraction of the tile size from a seam counts as truncated
SAME_OBJECT_IOU = 0.5  # measured within the overlap of the two boxes' windows
LARGE_BOX_FRACTION = 0.5  # of the tile size; smaller boxes from the full image are discarded


def merge_tiles(
    detections: Sequence[Detections],
    windows: Sequence[Window],
    iou: float,
    *,
    agnostic: bool = False,
) -> Detections:
    """Merge per-window detections into image coordinates, sorted by descending score.

    A box truncated at a seam is dropped if another window scores the same object higher. Otherwise
    it is replaced by a complete box of that object, or by the box that encloses its fragments.
    Boxes above any score therefore do not depend on boxes below half of that score.

    Args:
        detections: for each of `windows` (from `compute_tile_windows`), in window coordinates.
        iou: the threshold of the final NMS.
        agnostic: whether boxes of different classes can be merged.
    """
    if len(windows) == 1:
        return detections[0]
    detections = [Detections(*map(torch.as_tensor, part)) for part in detections]
    window_boxes = torch.tensor(windows).float()
    is_large = (
        box_wh(detections[0].boxes).amax(1) > LARGE_BOX_FRACTION * box_wh(window_boxes[1]).max()
    )
    detections = [detections[0].select(is_large), *detections[1:]]
    window_index = torch.arange(len(detections)).repeat_interleave(
        torch.tensor([len(part.scores) for part in detections])
    )
    boxes, scores, labels = (torch.cat(parts) for parts in zip(*detections, strict=True))
    boxes = boxes + window_boxes[window_index, :2].repeat(1, 2)
    nms_labels = 0 * labels if agnostic else labels
    is_truncated = _is_at_seam(boxes, window_boxes[window_index], window_boxes[0])

    matches = _match_boxes_across_tiles(boxes, nms_labels, is_truncated, window_index, window_boxes)
    keep_mask, merged_boxes = ~is_truncated, boxes.clone()
    score_list, truncated_list = scores.tolist(), is_truncated.tolist()
    for index in is_truncated.nonzero()[:, 0].tolist():
        if all(score_list[other] <= score_list[index] for other in matches[index]):
            parts = boxes[_collect_fragments(index, matches, score_list, truncated_list)]
            merged_boxes[index] = torch.cat([parts[:, :2].amin(0), parts[:, 2:].amax(0)])
            keep_mask[index] = True
    keep_indices = apply_class_nms(
        Detections(merged_boxes, scores, nms_labels).select(keep_mask), iou
    )
    return Detections(merged_boxes, scores, labels).select(keep_mask).select(keep_indices)


def _is_at_seam(boxes: Tensor, window_boxes: Tensor, image_box: Tensor) -> Tensor:
    """Return which `boxes` [N, 4] touch an edge of their window that is not an image edge."""
    margin = SEAM_MARGIN * box_wh(window_boxes).tile(2)
    return ((window_boxes != image_box) & ((boxes - window_boxes).abs() < margin)).any(-1)


def _match_boxes_across_tiles(
    boxes: Tensor,
    nms_labels: Tensor,
    is_truncated: Tensor,
    window_index: Tensor,
    window_boxes: Tensor,
) -> dict[int, list[int]]:
    """Map each truncated box to the boxes of other windows that match it where they overlap."""
    matches = defaultdict(list)
    for window, window_box in enumerate(window_boxes):
        overlap_regions = _compute_intersection_boxes(window_box, window_boxes)
        is_neighbor = (box_wh(overlap_regions) > 0).all(1)
        is_neighbor[window] = False
        (truncated,) = torch.where(is_truncated & (window_index == window))
        (candidates,) = torch.where(is_neighbor[window_index])
        rows, columns = torch.where(nms_labels[truncated, None] == nms_labels[candidates])
        truncated, candidates = truncated[rows], candidates[columns]
        region = overlap_regions[window_index[candidates]]
        clipped = _compute_intersection_boxes(boxes[truncated], region)
        clipped_candidates = _compute_intersection_boxes(boxes[candidates], region)
        is_match = box_iou(clipped, clipped_candidates) > SAME_OBJECT_IOU
        for index, other in zip(
            truncated[is_match].tolist(), candidates[is_match].tolist(), strict=True
        ):
            matches[index].append(other)
    return matches


def _collect_fragments(
    index: int, matches: dict[int, list[int]], scores: list[float], is_truncated: list[bool]
) -> list[int]:
    """Return the best complete box reachable from `index` via `matches`, or else all fragments."""
    fragments, min_score = [index], MIN_FRAGMENT_SCORE_RATIO * scores[index]
    for fragment in fragments:  # breadth-first search: the list grows during iteration
        neighbors = [
            other
            for other in matches[fragment]
            if scores[other] >= min_score and other not in fragments
        ]
        if complete := [other for other in neighbors if not is_truncated[other]]:
            return [max(complete, key=scores.__getitem__)]
        fragments += neighbors
    return fragments


def _compute_intersection_boxes(a: Tensor, b: Tensor) -> Tensor:
    top_left = a[..., :2].maximum(b[..., :2])
    return torch.cat([top_left, a[..., 2:].minimum(b[..., 2:]).maximum(top_left)], -1)
