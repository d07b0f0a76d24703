"""The classes that are annotated in each image of a merged dataset."""

import pytest
import torch

from detectors.datasets import read_dataset
from detectors.datasets.convert import convert
from detectors.evaluation.error_analysis import analyze_detections
from detectors.structures import Detections
from tests.helpers import make_voc_xml, write_voc

BOX, OTHER_BOX = (4, 5, 30, 40), (35, 5, 60, 40)


@pytest.fixture
def roots(tmp_path):
    for name in ("cat", "dog"):
        write_voc(tmp_path / name, name, make_voc_xml([(name, *BOX)]))
    return [tmp_path / "cat", tmp_path / "dog"]


def list_masks(dataset):
    split = dataset.splits["train"]
    return [split.get_annotated_mask(x, dataset.class_names).tolist() for x in range(len(split))]


def test_only_the_listed_classes_of_each_dataset_are_annotated(roots):
    merged, separate = read_dataset(roots), [[True, False], [False, True]]
    assert list_masks(merged) == separate and "dataset.exhaustive" in merged.format_summary()
    assert list_masks(read_dataset(merged, rename={"cat": "kitten"})) == separate
    assert list_masks(read_dataset(merged, rename={"cat": "dog"})) == [[True], [True]]
    assert list_masks(read_dataset(roots, keep=["dog"])) == [[False], [True]]


def test_exhaustive_applies_to_all_datasets_or_to_one_and_is_stored(roots):
    for dataset, expected in (
        (read_dataset(roots, exhaustive=True), [[True, True], [True, True]]),
        (
            read_dataset([{"root": roots[0], "exhaustive": True}, roots[1]]),
            [[True, True], [False, True]],
        ),
    ):
        assert list_masks(dataset) == list_masks(read_dataset(**dataset.source)) == expected


@pytest.mark.parametrize(("exhaustive", "expected"), [(False, 1), (True, 0.5)])
def test_a_detection_of_an_unannotated_class_is_no_false_positive(roots, exhaustive, expected):
    dataset = read_dataset(roots, exhaustive=exhaustive)
    split = dataset.splits["train"]
    boxes = torch.tensor([split.objects["box"][0].tolist(), OTHER_BOX])
    detections = {
        index: Detections(boxes, torch.tensor([0.6, 0.9]), torch.tensor([index, 1 - index]))
        for index in (0, 1)
    }
    analysis = analyze_detections(split, dataset.class_names, detections)
    assert analysis.metrics.ap == pytest.approx(expected)
    assert analysis.curves["cat"].area_ap == analysis.best_f1["cat"]["precision"] == expected


def test_conversion_reports_that_it_loses_the_annotated_classes(roots, tmp_path):
    assert "read as background" in "".join(convert(roots, "coco", tmp_path / "output").warnings)
