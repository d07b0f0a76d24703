import json

import numpy as np
import pytest
import torch

from detectors.datasets.dataset import OBJECT_DTYPE, Split
from detectors.errors import DataError
from detectors.evaluation.error_analysis import analyze_detections
from detectors.evaluation.results_io import read_coco_results, to_coco_results
from detectors.structures import Detections

NAMES = ["cat", "dog"]


def make_box(index, shift=0):
    return [100 * index + shift, 0, 100 * index + 50 + shift, 50]


def make_single_image_case(labels, predictions, **flags):
    """Return a split with the box `make_box(i)` per label, and (box, score, label) rows."""
    objects = np.zeros(len(labels), OBJECT_DTYPE)
    objects["box"], objects["label"], objects["area"] = (
        list(map(make_box, range(len(labels)))),
        labels,
        2500,
    )
    for flag, index in flags.items():
        objects[flag][index] = True
    split = Split(["x/a.jpg"], np.array([[50, 999]]), objects, np.array([0, len(labels)]), [7])
    boxes, scores, predicted_labels = (
        zip(*predictions, strict=True) if predictions else ([], [], [])
    )
    return split, {
        0: Detections(
            torch.tensor(boxes).float().view(-1, 4),
            torch.tensor(scores),
            torch.tensor(predicted_labels).long(),
        )
    }


def analyze_single_image(labels, predictions, **flags):
    split, detections = make_single_image_case(labels, predictions, **flags)
    return analyze_detections(split, NAMES, detections)


def test_voc_protocols_match_a_manual_calculation():
    # TP, FP, duplicate, TP, TP on four boxes: precision is 1 up to recall 1/4, 3/5 up to 3/4.
    predictions = [
        (make_box(0), 0.9, 0),
        (make_box(8), 0.8, 0),
        (make_box(0, 2), 0.7, 0),
        (make_box(1), 0.6, 0),
        (make_box(2), 0.5, 0),
    ]
    result = analyze_single_image([0, 0, 0, 0], predictions)
    assert result.voc_metrics["voc_area"] == pytest.approx(1 / 4 + 2 / 4 * 3 / 5)
    assert result.voc_metrics["voc_11_point"] == pytest.approx((3 * 1 + 5 * 3 / 5) / 11)
    assert result.best_f1["cat"] == pytest.approx(
        {"threshold": 0.4975, "f1": 2 / 3, "precision": 0.6, "recall": 0.75, "detections": 5}
    )
    assert result.worst_images == [(0, 1, 2)]


def test_voc_does_not_rematch_a_duplicate_to_an_unmatched_box():
    split, detections = make_single_image_case(
        [0, 0], [(make_box(0), 0.9, 0), (make_box(0, 3), 0.8, 0)]
    )
    split.objects["box"][1] = make_box(0, 10)
    result = analyze_detections(split, NAMES, detections)
    assert result.voc_metrics["voc_area"] == 0.5 and result.metrics.ap50 == pytest.approx(1)


@pytest.mark.parametrize("flag", ["difficult", "crowd"])
def test_crowd_and_difficult_boxes_are_ignored(flag):
    result = analyze_single_image(
        [0, 0],
        [(make_box(1), 0.9, 0), (make_box(1, 2), 0.8, 0), (make_box(0), 0.7, 0)],
        **{flag: 1},
    )
    assert result.voc_metrics == {"voc_11_point": 1, "voc_area": 1} and not result.worst_images
    assert result.confusion_matrix.tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert not any(row["count"] for row in result.errors.values())


def test_no_detections_give_only_false_negatives():
    result = analyze_single_image([0], [])
    assert result.voc_metrics == {"voc_11_point": 0, "voc_area": 0} and result.worst_images == [
        (0, 1, 0)
    ]
    assert result.errors["misses"]["count"] == 1 and result.best_f1 == {}
    json.dumps(result.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("error_type", "predictions"),
    [
        ("misses", []),
        ("wrong classes", [(make_box(2), 0.9, 1)]),
        ("poor boxes", [(make_box(2, 25), 0.9, 0)]),
        ("duplicates", [(make_box(2), 0.9, 0), (make_box(2, 1), 0.8, 0)]),
        ("background", [(make_box(2), 0.9, 0), (make_box(7), 0.8, 0)]),
    ],
)
def test_ap_loss_is_attributed_to_its_error_type(error_type, predictions):
    result = analyze_single_image(
        [0, 1, 0], [(make_box(0), 0.5, 0), (make_box(1), 0.5, 1), *predictions]
    )
    assert result.errors[error_type]["count"] == 1 and result.errors[error_type][
        "share"
    ] == pytest.approx(1)
    assert result.errors[error_type]["ap50_gain"] == pytest.approx(
        1 - result.metrics.ap50, abs=1e-6
    )


def test_confusion_matrix_rows_are_ground_truth():
    predictions = [
        (make_box(0), 0.9, 1),
        (make_box(1), 0.8, 1),
        (make_box(7), 0.85, 1),
        (make_box(8), 0.1, 1),
    ]
    assert analyze_single_image([0, 1, 0], predictions).confusion_matrix.tolist() == [
        [0, 1, 1],
        [0, 1, 0],
        [0, 1, 0],
    ]


def test_results_files_round_trip_and_reject_unknown_ids(tmp_path):
    split, detections = make_single_image_case([0], [(make_box(0), 0.5, 1)])
    (entry,), path = to_coco_results(split, NAMES, detections), tmp_path / "results.json"
    for image_id in (7, "7", "a", "a.jpg"):
        path.write_text(json.dumps([entry | {"image_id": image_id}]))
        assert [x.tolist() for x in read_coco_results(path, split, NAMES)[0]] == [
            x.tolist() for x in detections[0]
        ]
    path.write_text(json.dumps([entry, entry | {"category_id": 0}]))
    with pytest.raises(DataError, match="detection 2: category_id 0 is not in this split"):
        read_coco_results(path, split, NAMES)
