"""Classify detection errors as TIDE does (Bolya et al. 2020), per dataset and per image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detectors.datasets.dataset import Split
from detectors.evaluation.coco import (
    DetectionsByImage,
    Metrics,
    drop_unannotated_detections,
    is_crowd_or_difficult,
    run_coco_evaluation,
    summarize_coco_evaluation,
)
from detectors.evaluation.threshold_selection import select_thresholds
from detectors.evaluation.voc import (
    IGNORED,
    MATCH_IOU,
    UNMATCHED,
    OperatingPoint,
    PRCurve,
    ThresholdMetrics,
    assign_ground_truth,
    compute_pr_curves,
    match_detections,
)
from detectors.ops.boxes import compute_iou_and_ioa
from detectors.structures import Detections

# TIDE's error types, and their keys under `errors` in metrics.json.
TIDE_ERROR_NAMES = {
    "Miss": "misses",
    "Cls": "wrong classes",
    "Loc": "poor boxes",
    "Both": "wrong class and poor box",
    "Dupe": "duplicates",
    "Bkg": "background",
}
BACKGROUND_IOU = 0.1  # below this IoU with every ground-truth box, a detection is on background
DetectionErrorType = Literal[
    "true_positive", "classification", "localization", "duplicate", "false_positive"
]
# An "error_target" is the ground-truth box of a classification or localization error.
GroundTruthErrorType = Literal["false_negative", "error_target", "ignored"]


class ImageErrorCounts(NamedTuple):
    """The error counts of one image at the operating point."""

    image_index: int
    false_negative_count: int
    false_positive_count: int


@dataclass(frozen=True)
class ErrorAnalysis:
    """Metrics and errors. All but `metrics` use IoU 0.5; the last four use the operating point."""

    metrics: Metrics
    curves: dict[str, PRCurve]  # of the classes that have ground truth
    errors: dict[str, dict[str, float]]  # by error type: count, ap50_gain and its share
    best_f1: dict[str, ThresholdMetrics]
    thresholded_detections: DetectionsByImage
    confusion_matrix: NDArray[np.int64]  # [ground truth, predicted], with the background last
    worst_images: list[ImageErrorCounts]

    @property
    def voc_metrics(self) -> dict[str, float | None]:
        """The 11-point and all-point mAP of Pascal VOC."""
        curves = self.curves.values()
        return {
            "voc_11_point": float(np.mean([x.eleven_point_ap for x in curves])) if curves else None,
            "voc_area": float(np.mean([x.area_ap for x in curves])) if curves else None,
        }

    def to_json(self) -> dict[str, Any]:
        """Return the entry of one split in `metrics.json`."""
        report = self.metrics.to_json()
        classes = {name: dict(row) for name, row in report.pop("classes").items()}
        for name, row in classes.items():
            curve = self.curves.get(name)
            row["voc_11_point"] = curve and curve.eleven_point_ap
            row["voc_area"] = curve and curve.area_ap
            row["best_f1"] = self.best_f1.get(name)
        return report | self.voc_metrics | {"errors": self.errors, "classes": classes}


def analyze_detections(
    split: Split,
    class_names: Sequence[str],
    detections: DetectionsByImage,
    max_detections: int | None = None,
    operating_point: OperatingPoint | None = None,
) -> ErrorAnalysis:
    """Compute the metrics and error types of `detections` on `split`.

    `operating_point` defaults to the thresholds that maximize F1 on `detections`.
    """
    evaluation = run_coco_evaluation(split, class_names, detections, max_detections)
    metrics = summarize_coco_evaluation(evaluation, split, class_names, detections)
    tide = evaluation.tide_errors()
    gains = {name: max(tide["delta_ap"].get(key, 0), 0) for key, name in TIDE_ERROR_NAMES.items()}
    errors = {
        name: {
            "count": tide["counts"].get(key, 0),
            "ap50_gain": gains[name],
            "share": gains[name] / (sum(gains.values()) or 1),
        }
        for key, name in TIDE_ERROR_NAMES.items()
    }
    curves = compute_pr_curves(split, class_names, detections)
    operating_point = operating_point or OperatingPoint.from_thresholds(
        detections, select_thresholds(curves), class_names
    )
    counted = drop_unannotated_detections(split, class_names, operating_point.detections)
    return ErrorAnalysis(
        metrics,
        curves,
        errors,
        operating_point.compute_class_metrics(split, class_names),
        counted,
        _compute_confusion_matrix(split, class_names, counted),
        _rank_worst_images(split, counted),
    )


def _compute_confusion_matrix(
    split: Split, class_names: Sequence[str], detections: DetectionsByImage
) -> NDArray[np.int64]:
    """Return counts [C + 1, C + 1] by ground-truth and predicted label, with background last."""
    counted = {
        index: x.select(torch.from_numpy(assign_ground_truth(split, index, x) != IGNORED))
        for index, x in detections.items()
    }
    max_detections = max(1, *(len(x.scores) for x in counted.values()))
    evaluation = run_coco_evaluation(
        split, class_names, counted, max_detections, include_all_classes=True
    )
    # The last category is empty here: its row and column go, and the background takes its label.
    matrix = np.delete(np.delete(evaluation.confusion_matrix()["matrix"], -2, 0), -2, 1)
    labels = np.array(evaluation.params.cat_ids) - 1
    confusion = np.zeros((len(class_names) + 1,) * 2, np.int64)
    confusion[np.ix_(labels, labels)] = matrix
    return confusion


def _rank_worst_images(split: Split, detections: DetectionsByImage) -> list[ImageErrorCounts]:
    """Return the images that have errors, by descending false negatives plus false positives."""
    matches = match_detections(split, detections)
    count_per_image = partial(np.bincount, minlength=len(split))
    gt_counts = count_per_image(split.image_indices[~is_crowd_or_difficult(split.objects)])
    fn_counts = gt_counts - count_per_image(matches.image_indices[matches.true_positives])
    fp_counts = count_per_image(matches.image_indices[~matches.true_positives])
    images = [
        ImageErrorCounts(index, int(fn_counts[index]), int(fp_counts[index]))
        for index in detections
        if fn_counts[index] or fp_counts[index]
    ]
    return sorted(images, key=lambda x: -x.false_negative_count - x.false_positive_count)


class BoxError(NamedTuple):
    """A detection or an unmatched ground-truth box, with its error type."""

    error_type: DetectionErrorType | GroundTruthErrorType
    box: list[float]
    label: int
    score: float | None = None  # None for a ground-truth box
    true_label: int | None = None  # of a classification error


def classify_box_errors(split: Split, index: int, detections: Detections) -> list[BoxError]:
    """Classify the non-ignored `detections` and unmatched ground-truth boxes of image `index`."""
    detections = detections.select(detections.scores.argsort(descending=True, stable=True))
    objects, gt_indices = split.get_objects(index), assign_ground_truth(split, index, detections)
    is_ignored = is_crowd_or_difficult(objects)
    is_matched, is_error_target = np.zeros((2, len(objects)), bool)
    ious = compute_iou_and_ioa(detections.boxes.numpy(), objects["box"])[0] * ~is_ignored
    errors = []
    rows = zip(gt_indices, ious, *(tensor.tolist() for tensor in detections), strict=True)
    for gt_index, iou, box, score, label in rows:
        if gt_index == IGNORED:
            continue
        same_class_iou, true_label = iou * (objects["label"] == label), None
        error_type: DetectionErrorType = "false_positive"
        if gt_index != UNMATCHED:
            object_index = gt_index - split.offsets[index]
            error_type = "duplicate" if is_matched[object_index] else "true_positive"
            is_matched[object_index] = True
        elif iou.max(initial=0) >= MATCH_IOU:
            error_type, true_label = "classification", int(objects["label"][iou.argmax()])
            is_error_target[iou.argmax()] = True
        elif same_class_iou.max(initial=0) >= BACKGROUND_IOU:
            error_type = "localization"
            is_error_target[same_class_iou.argmax()] = True
        errors.append(BoxError(error_type, box, label, score, true_label))
    for object_index in np.flatnonzero(~is_matched):
        gt_type: GroundTruthErrorType = "false_negative"
        if is_ignored[object_index]:
            gt_type = "ignored"
        elif is_error_target[object_index]:
            gt_type = "error_target"
        gt_object = objects[object_index]
        errors.append(BoxError(gt_type, gt_object["box"].tolist(), int(gt_object["label"])))
    return errors
