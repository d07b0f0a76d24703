"""COCO's metrics, computed by hotcoco."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hotcoco
import numpy as np
import torch
from numpy.typing import NDArray

from detectors.datasets.dataset import Objects, Split
from detectors.ops.nms import EVAL_POSTPROCESS, PostprocessConfig
from detectors.structures import Detections

# By image index in a split, with boxes in original pixels and the dataset's labels.
DetectionsByImage = Mapping[int, Detections]
AREA_RANGE_NAMES = ("small", "medium", "large")
COCO_MAX_DETECTIONS = EVAL_POSTPROCESS.max_detections
CROWDED_OBJECT_COUNT = 75  # per image; above it, COCO's limit leaves no room for false positives


@dataclass(frozen=True)
class Metrics:
    """COCO metrics in [0, 1]. A metric without ground-truth boxes is None."""

    summary: dict[str, float | None]
    classes: dict[str, dict[str, Any]]  # by name: boxes, ap, ap50, recall
    image_count: int
    max_detections: int
    at_100_detections: dict[str, float | None] | None = None  # ap and ap50, if the limit is higher

    @property
    def ap(self) -> float:
        """mAP@0.5:0.95, or 0 without ground truth."""
        return self.summary["ap"] or 0.0

    @property
    def ap50(self) -> float:
        """mAP@0.5, or 0 without ground truth."""
        return self.summary["ap50"] or 0.0

    def to_json(self) -> dict[str, Any]:
        """Return the entry of one split in `metrics.json`."""
        return {
            **self.summary,
            "protocol": "coco",
            "images": self.image_count,
            "max_detections": self.max_detections,
            **({"at_100_detections": self.at_100_detections} if self.at_100_detections else {}),
            "classes": self.classes,
        }


def get_eval_postprocess_config(split: Split) -> PostprocessConfig:
    """Return the post-processing for AP on `split`.

    `max_detections` is COCO's 100, or about twice the highest object count if images are crowded.
    """
    max_object_count = int(np.diff(split.offsets).max(initial=0))
    if max_object_count <= CROWDED_OBJECT_COUNT:
        return EVAL_POSTPROCESS
    return replace(EVAL_POSTPROCESS, max_detections=100 * math.ceil(2 * max_object_count / 100))


def describe_max_detections(split: Split, max_detections: int | None = None) -> str | None:
    """Return a note if the detection limit was raised for `split`, or if it limits recall."""
    counts = np.diff(split.offsets)
    if max_detections is not None:
        exceeding_count = (counts > max_detections).sum()
        message = (
            f"{exceeding_count:,} images have more objects than max_detections={max_detections}"
        )
        return f"{message}, which limits their recall." if exceeding_count else None
    if (limit := get_eval_postprocess_config(split).max_detections) == COCO_MAX_DETECTIONS:
        return None
    return (
        f"Images have up to {counts.max():,} objects, so up to {limit:,} detections per image "
        f"are evaluated instead of COCO's {COCO_MAX_DETECTIONS}."
    )


def drop_unannotated_detections(
    split: Split, class_names: Sequence[str], detections: DetectionsByImage
) -> DetectionsByImage:
    """Return `detections` without those of classes that are not annotated in their image."""
    if not split.annotated_classes:
        return detections
    return {
        index: x.select(torch.from_numpy(split.get_annotated_mask(index, class_names))[x.labels])
        for index, x in detections.items()
    }


def compute_coco_metrics(
    split: Split,
    class_names: Sequence[str],
    detections: DetectionsByImage,
    max_detections: int | None = None,
) -> Metrics:
    """Compute COCO metrics on the images in `detections`, ignoring crowd and difficult boxes.

    `max_detections` defaults to that of `get_eval_postprocess_config`.
    """
    evaluation = run_coco_evaluation(split, class_names, detections, max_detections)
    return summarize_coco_evaluation(evaluation, split, class_names, detections)


def run_coco_evaluation(
    split: Split,
    class_names: Sequence[str],
    detections: DetectionsByImage,
    max_detections: int | None,
    *,
    include_all_classes: bool = False,
) -> hotcoco.COCOeval:
    """Match `detections` to the ground truth of `split`. A category ID is a label plus one.

    To save memory, only annotated classes get a category, unless `include_all_classes` is set.
    """
    limit = max_detections or get_eval_postprocess_config(split).max_detections
    detections = drop_unannotated_detections(split, class_names, detections)
    split = split.convert_ignore_regions_to_crowd()
    is_evaluated = np.isin(split.image_indices, list(detections))
    objects, image_indices = split.objects[is_evaluated], split.image_indices[is_evaluated]
    # Score ties are broken by image ID, so the new IDs keep the order of `split.image_ids`.
    id_order = sorted(
        range(len(split)), key=lambda i: (isinstance(x := split.image_ids[i], str), x)
    )
    coco_ids = np.argsort(id_order) + 1
    labels = np.unique(objects["label"])
    if include_all_classes:
        labels = np.union1d(labels, np.concatenate([x.labels for x in detections.values()]))
    # Detections of the other classes share one category, which only the error analysis uses.
    categories = np.full(len(class_names), len(class_names) + 1)
    categories[labels] = labels + 1
    ground_truth = hotcoco.COCO.from_arrays(
        [{"id": int(coco_ids[i]), "height": 1, "width": 1, "file_name": ""} for i in detections],
        [{"id": x, "name": str(x)} for x in [*(labels + 1).tolist(), len(class_names) + 1]],
        coco_ids[image_indices],
        objects["label"] + 1,
        xyxy_to_xywh(objects["box"]),
        area=objects["area"].copy(),
        iscrowd=is_crowd_or_difficult(objects),
    )
    rows = [np.empty((0, 7))]  # image, x, y, width, height, score, category
    for index, (boxes, scores, predicted_labels) in detections.items():
        id_column = np.full(len(boxes), coco_ids[index])
        rows.append(
            np.column_stack(
                [
                    id_column,
                    xyxy_to_xywh(boxes.numpy()),
                    scores,
                    categories[predicted_labels.numpy()],
                ]
            )
        )
    evaluation = hotcoco.COCOeval(ground_truth, ground_truth.load_res(np.concatenate(rows)), "bbox")
    evaluation.params.max_dets = sorted(
        {min(x, limit) for x in (1, 10, COCO_MAX_DETECTIONS, limit)}
    )
    evaluation.evaluate()
    return evaluation


def summarize_coco_evaluation(
    evaluation: hotcoco.COCOeval,
    split: Split,
    class_names: Sequence[str],
    detections: DetectionsByImage,
) -> Metrics:
    """Accumulate the matches in `evaluation` into overall and per-class metrics."""
    evaluation.accumulate()
    assert evaluation.eval is not None
    precisions = np.asarray(evaluation.eval["precision"])  # [IoU, recall, class, area, limit]
    recalls = np.asarray(evaluation.eval["recall"])  # [IoU, class, area, limit]
    precision, recall = precisions[..., -1], recalls[..., -1]
    summary = {
        "ap": _average_valid_values(precision[..., 0]),
        "ap50": _average_valid_values(precision[0, ..., 0]),
        "ap75": _average_valid_values(precision[5, ..., 0]),
        **{
            f"ap_{name}": _average_valid_values(precision[..., area])
            for area, name in enumerate(AREA_RANGE_NAMES, 1)
        },
        "ar1": _average_valid_values(recalls[..., 0, 0]),
        "ar10": _average_valid_values(recalls[..., 0, min(1, recalls.shape[-1] - 1)]),
        "ar": _average_valid_values(recall[..., 0]),
        **{
            f"ar_{name}": _average_valid_values(recall[..., area])
            for area, name in enumerate(AREA_RANGE_NAMES, 1)
        },
    }
    counts = count_boxes_per_class(split, class_names, detections)
    classes: dict[str, dict[str, Any]] = {
        name: {"boxes": count, "ap": None, "ap50": None, "recall": None}
        for name, count in counts.items()
    }
    for column, category in enumerate(evaluation.params.cat_ids[:-1]):
        classes[class_names[category - 1]] |= {
            "ap": _average_valid_values(precision[:, :, column, 0]),
            "ap50": _average_valid_values(precision[0, :, column, 0]),
            "recall": _average_valid_values(recall[0, column, 0]),
        }
    limit, at_100_detections = evaluation.params.max_dets[-1], None
    if limit > COCO_MAX_DETECTIONS:
        at_100_detections = {
            "ap": _average_valid_values(precisions[..., 0, -2]),
            "ap50": _average_valid_values(precisions[0, ..., 0, -2]),
        }
    return Metrics(summary, classes, len(detections), limit, at_100_detections)


def count_boxes_per_class(
    split: Split, class_names: Sequence[str], detections: DetectionsByImage
) -> dict[str, int]:
    """Count the non-ignored ground-truth boxes of the images in `detections`, by class name."""
    is_counted = np.isin(split.image_indices, list(detections)) & ~is_crowd_or_difficult(
        split.objects
    )
    counts = np.bincount(split.objects["label"][is_counted], minlength=len(class_names))
    return dict(zip(class_names, counts.tolist(), strict=True))


def is_crowd_or_difficult(objects: Objects) -> NDArray[np.bool_]:
    """Return a mask of the `objects` that evaluation ignores."""
    return objects["crowd"] | objects["difficult"]


def xyxy_to_xywh(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    """Convert `boxes` [N, 4] to COCO's format, in float64."""
    xyxy = boxes.astype(np.float64)
    return np.concatenate([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]], 1)


def _average_valid_values(values: NDArray[np.floating]) -> float | None:
    valid_values = values[values >= 0]  # -1 marks a class or size without ground truth
    return float(valid_values.mean()) if valid_values.size else None
