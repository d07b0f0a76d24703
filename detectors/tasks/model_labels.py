"""Model-labelled boxes in a batch's targets, and their effect on the loss.

They pass through augmentation with the annotated boxes. With C classes, the label encodes the
origin of a box: from 0 it is annotated, from C it is model-labelled and trained on, and from 2 C it
is an uncertain detection, which is neither an object nor background.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detectors.ops.anchors import GridOutput
from detectors.ops.boxes import box_iou, has_overlap_above
from detectors.ops.matching import SampledMatches
from detectors.ops.nms import apply_class_nms
from detectors.structures import Detections, Targets

ANNOTATED, MODEL_LABELLED, UNCERTAIN = range(3)
SAME_OBJECT_IOU = 0.5
MIN_UNCERTAIN_IOU = 0.4  # of a prediction or a prior that an uncertain detection excludes


def list_label_names(class_names: Sequence[str]) -> list[str]:
    """Return the display name of each encoded label."""
    suffixes = "", " (model-labelled)", "? (model-labelled)"
    return [name + suffix for suffix in suffixes for name in class_names]


def fuse_views(views: Sequence[Detections]) -> Detections:
    """Merge the detections in several views of one image, by descending score.

    An object gets the mean of its highest scores in the views, which is 0 in a view that misses
    it, and the mean of its boxes, weighted by their squared scores.
    """
    joined = Detections(*map(torch.cat, zip(*views, strict=True)))
    if len(views) == 1 or not len(joined.scores):
        return joined
    boxes, _, labels = joined.select(apply_class_nms(joined, SAME_OBJECT_IOU))
    is_same = box_iou(boxes[:, None], joined.boxes) > SAME_OBJECT_IOU
    scores = joined.scores * (is_same & (labels[:, None] == joined.labels))
    view_scores = scores.split([len(view.scores) for view in views], 1)
    mean_scores = torch.stack([F.pad(x, (0, 1)).amax(1) for x in view_scores]).mean(0)
    fused = Detections(
        F.normalize(scores.square(), 1, eps=1e-30) @ joined.boxes, mean_scores, labels
    )
    return fused.select(mean_scores.argsort(descending=True, stable=True))


def add_detections(
    existing: Detections, detections: Detections, threshold: float, class_count: int
) -> Detections:
    """Add a teacher's `detections` to the `existing` boxes of an image, with encoded labels.

    Of two boxes on one object, the existing one stays unless it is uncertain and the new one is
    confident. Scores are not compared: a class that is still being learned has seen few negatives,
    so it scores higher on similar objects than their own class does.

    Args:
        threshold: a detection with a lower score is uncertain.
    """
    is_confident = detections.scores >= threshold
    overlaps = box_iou(detections.boxes[:, None], existing.boxes) > SAME_OBJECT_IOU
    wins = is_confident[:, None] & (existing.labels >= UNCERTAIN * class_count)
    is_added = ~(overlaps & ~wins).any(1)
    origins = torch.where(is_confident, MODEL_LABELLED, UNCERTAIN)
    added = detections._replace(labels=detections.labels + origins * class_count).select(is_added)
    retained = existing.select(~overlaps[is_added].any(0))
    return Detections(*map(torch.cat, zip(retained, added, strict=True)))


def decode_targets(targets: Targets, class_count: int) -> tuple[Targets, Targets]:
    """Return the boxes to train on and the uncertain ones, both with plain labels."""
    is_uncertain = targets.labels >= UNCERTAIN * class_count
    decoded = targets._replace(labels=targets.labels % class_count)
    return (
        decoded._replace(valid=targets.valid & ~is_uncertain),
        decoded._replace(valid=targets.valid & is_uncertain),
    )


def drop_uncertain_negatives(
    samples: SampledMatches, boxes: Tensor, uncertain: Targets
) -> SampledMatches:
    """Return `samples` without the negatives whose `boxes` [B, M, 4] overlap an `uncertain` box."""
    is_uncertain = has_overlap_above(boxes, uncertain, MIN_UNCERTAIN_IOU)
    return samples._replace(negative=samples.negative & ~is_uncertain)


def detach_priors(output: GridOutput, mask: Tensor) -> GridOutput:
    """Return `output` without a gradient at the priors in `mask` [B, P]."""

    def detach_rows(logits: Tensor) -> Tensor:
        return torch.where(mask[..., None], logits.detach(), logits)

    auxiliary = None if output.auxiliary is None else detach_rows(output.auxiliary)
    return output._replace(logits=detach_rows(output.logits), auxiliary=auxiliary)
