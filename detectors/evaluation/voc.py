"""Pascal VOC matching at IoU 0.5: AP, precision-recall curves and per-class thresholds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from detectors.datasets.dataset import Split
from detectors.evaluation.coco import (
    DetectionsByImage,
    count_boxes_per_class,
    drop_unannotated_detections,
)
from detectors.ops.boxes import compute_iou_and_ioa
from detectors.ops.nms import PostprocessConfig
from detectors.structures import Detections

MATCH_IOU = 0.5
IGNORED, UNMATCHED = -2, -1


class MatchResults(NamedTuple):
    """One row per non-ignored detection, by descending score."""

    image_indices: NDArray[np.int64]
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    true_positives: NDArray[np.bool_]


class PRCurve(NamedTuple):
    """One class's precision and recall after each of its detections."""

    scores: NDArray[np.float64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]

    @property
    def envelope(self) -> NDArray[np.float64]:
        """The maximum precision at each recall or higher."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]

    def interpolate_precision(self, count: int) -> NDArray[np.float64]:
        """Return the envelope at `count` evenly spaced recalls from 0 to 1."""
        indices = self.recall.searchsorted(np.arange(count) / (count - 1) - 1e-12)
        return np.append(self.envelope, 0)[indices]

    @property
    def eleven_point_ap(self) -> float:
        """The AP of Pascal VOC 2007."""
        return float(self.interpolate_precision(11).mean())

    @property
    def area_ap(self) -> float:
        """The all-point AP of Pascal VOC 2010 and later."""
        return float(np.diff(self.recall, prepend=0) @ self.envelope)


def assign_ground_truth(split: Split, index: int, detections: Detections) -> NDArray[np.int64]:
    """Return the index in `split.objects` of each detection's highest-IoU box of its class.

    It is `UNMATCHED` below `MATCH_IOU`, and `IGNORED` for a difficult box or inside a crowd box
    or an ignore region. `index` is the image's index in `split`.
    """
    objects, gt_indices = split.get_objects(index), np.full(len(detections.boxes), UNMATCHED)
    if len(regions := split.get_ignore_regions(index)):
        _, region_ioa = compute_iou_and_ioa(detections.boxes.numpy(), regions)
        gt_indices[(region_ioa >= MATCH_IOU).any(1)] = IGNORED
    if not len(objects):
        return gt_indices
    same_class = detections.labels.numpy()[:, None] == objects["label"]
    iou, ioa = compute_iou_and_ioa(detections.boxes.numpy(), objects["box"])
    iou *= same_class & ~objects["crowd"]
    gt_indices[((ioa >= MATCH_IOU) & same_class & objects["crowd"]).any(1)] = IGNORED
    best = iou.argmax(1)
    best_gt_indices = np.where(objects["difficult"][best], IGNORED, split.offsets[index] + best)
    return np.where(iou.max(1) >= MATCH_IOU, best_gt_indices, gt_indices)


def match_detections(split: Split, detections: DetectionsByImage) -> MatchResults:
    """Mark the highest-scoring detection of each ground-truth box as a true positive."""
    tables = [np.empty((0, 4))]
    for index, image_detections in detections.items():
        index_column = np.full(len(image_detections.scores), index)
        tables.append(
            np.column_stack(
                [
                    index_column,
                    image_detections.labels,
                    image_detections.scores,
                    assign_ground_truth(split, index, image_detections),
                ]
            )
        )
    rows = np.concatenate(tables)
    rows = rows[rows[:, 3] != IGNORED]
    image_indices, labels, scores, gt_indices = rows[np.argsort(-rows[:, 2], kind="stable")].T
    is_first_match = np.zeros(len(gt_indices), bool)
    is_first_match[np.unique(gt_indices, return_index=True)[1]] = True
    return MatchResults(
        image_indices.astype(int),
        labels.astype(int),
        scores,
        is_first_match & (gt_indices != UNMATCHED),
    )


def compute_pr_curves(
    split: Split, class_names: Sequence[str], detections: DetectionsByImage
) -> dict[str, PRCurve]:
    """Return the precision-recall curve of each class that has ground truth, by class name."""
    detections = drop_unannotated_detections(split, class_names, detections)
    matches, curves = match_detections(split, detections), {}
    for label, (name, box_count) in enumerate(
        count_boxes_per_class(split, class_names, detections).items()
    ):
        if box_count:
            class_mask = matches.labels == label
            tp_counts = matches.true_positives[class_mask].cumsum()
            precision = tp_counts / np.arange(1, len(tp_counts) + 1)
            curves[name] = PRCurve(matches.scores[class_mask], precision, tp_counts / box_count)
    return curves


class ThresholdMetrics(TypedDict):
    """The metrics of one class at its threshold. A rate with a zero denominator is None."""

    threshold: float
    f1: float | None
    precision: float | None
    recall: float | None
    detections: int  # including those on crowd and difficult boxes, which the rates ignore


class OperatingPoint(NamedTuple):
    """Score thresholds by class name, and the detections that prediction gives at them."""

    thresholds: dict[str, float]
    detections: DetectionsByImage

    @classmethod
    def from_thresholds(
        cls,
        detections: DetectionsByImage,
        thresholds: Mapping[str, float],
        class_names: Sequence[str],
    ) -> Self:
        """Filter `detections` by `thresholds`. Classes without one use the default threshold."""
        by_label = [thresholds.get(name, PostprocessConfig.confidence) for name in class_names]
        # Compared in the scores' dtype, as in prediction.
        filtered = {
            i: x.select(x.scores > x.scores.new_tensor(by_label)[x.labels])
            for i, x in detections.items()
        }
        return cls(dict(thresholds), filtered)

    def compute_class_metrics(
        self, split: Split, class_names: Sequence[str]
    ) -> dict[str, ThresholdMetrics]:
        """Return the metrics on `split` of each class that has a threshold, by class name."""
        counted = drop_unannotated_detections(split, class_names, self.detections)
        matches = match_detections(split, counted)
        box_counts = count_boxes_per_class(split, class_names, self.detections)
        labels = torch.cat([detections.labels for detections in self.detections.values()])
        metrics = {}
        for label, (name, box_count) in enumerate(box_counts.items()):
            if name in self.thresholds:
                is_true_positive = matches.true_positives[matches.labels == label]
                tp_count, detection_count = int(is_true_positive.sum()), len(is_true_positive)
                metrics[name] = ThresholdMetrics(
                    threshold=self.thresholds[name],
                    f1=2 * tp_count / (detection_count + box_count) if box_count else None,
                    precision=tp_count / detection_count if detection_count else None,
                    recall=tp_count / box_count if box_count else None,
                    detections=int((labels == label).sum()),
                )
        return metrics
