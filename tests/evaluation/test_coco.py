import numpy as np
import pytest
import torch

from detectors.datasets.dataset import OBJECT_DTYPE, Split
from detectors.evaluation.coco import compute_coco_metrics
from detectors.structures import Detections

NAMES = ["cat", "dog"]
NEAR, FAR = [10, 10, 50, 50], [100, 100, 150, 150]


def compute_metrics(gt_boxes, predictions, flag=None, max_detections=100):
    """Evaluate per-image (box, score, label) rows on cat boxes. `flag` marks the last box."""
    boxes = np.reshape([box for image in gt_boxes for box in image], (-1, 4))
    objects = np.zeros(len(boxes), OBJECT_DTYPE)
    objects["box"], objects["area"] = boxes, (boxes[:, 2:] - boxes[:, :2]).prod(1)
    if flag:
        objects[flag][-1] = True
    offsets, image_count = np.cumsum([0, *map(len, gt_boxes)]), len(gt_boxes)
    split = Split(
        [""] * image_count, np.full((image_count, 2), 999), objects, offsets, range(image_count)
    )
    detections = {
        index: Detections(
            torch.tensor([row[0] for row in rows]).float().view(-1, 4),
            torch.tensor([row[1] for row in rows]),
            torch.tensor([row[2] for row in rows]).long(),
        )
        for index, rows in enumerate(predictions)
    }
    return compute_coco_metrics(split, NAMES, detections, max_detections)


def test_perfect_predictions_have_ap_one_with_ids_from_zero():
    assert compute_metrics(
        [[NEAR], [FAR]], [[(NEAR, 0.9, 0)], [(FAR, 0.8, 0)]]
    ).ap == pytest.approx(1)


def test_no_detections_have_ap_zero():
    assert compute_metrics([[NEAR]], [[]]).summary["ap"] == 0


def test_class_without_boxes_is_excluded_from_the_mean():
    metrics = compute_metrics([[NEAR]], [[(NEAR, 0.9, 0), (FAR, 0.95, 1)]])
    assert metrics.ap == pytest.approx(1) and metrics.classes["dog"]["ap"] is None


def test_split_without_boxes_has_no_ap():
    assert compute_metrics([[]], [[(NEAR, 0.9, 0)]]).summary["ap"] is None


def test_detection_on_background_image_is_a_false_positive():
    assert compute_metrics([[NEAR], []], [[(NEAR, 0.5, 0)], [(FAR, 0.9, 0)]]).ap == pytest.approx(
        0.5
    )


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
@pytest.mark.parametrize(
    "flagged_predictions", [[], [(FAR, 0.9, 0)], [(FAR, 0.9, 0), (FAR, 0.8, 0)]]
)
def test_crowd_and_difficult_boxes_are_ignored(flag, flagged_predictions):
    assert compute_metrics(
        [[NEAR, FAR]], [[*flagged_predictions, (NEAR, 0.5, 0)]], flag
    ).ap == pytest.approx(1)
    assert compute_metrics([[NEAR, FAR]], [flagged_predictions], flag).ap == 0


@pytest.mark.parametrize(
    ("max_detections", "recall"), [(300, 1), (100, 1 / 3), (5, 5 / 300), (1, 1 / 300)]
)
def test_max_detections_limits_recall(max_detections, recall):
    boxes = [[x * 20, y * 20, x * 20 + 15, y * 20 + 15] for x in range(20) for y in range(15)]
    metrics = compute_metrics(
        [boxes], [[(box, 0.9, 0) for box in boxes]], max_detections=max_detections
    )
    assert metrics.summary["ar"] == pytest.approx(recall)
    assert metrics.ap == pytest.approx(recall, abs=0.011)
