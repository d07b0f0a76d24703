"""An ignore region is neither an object nor background, in evaluation and in training."""

import numpy as np
import pytest
import torch

from detectors import convert
from detectors.data.cache import ImageCache
from detectors.data.loader import BatchDataset
from detectors.data.samplers import BatchIndices
from detectors.datasets import read_dataset
from detectors.evaluation.coco import compute_coco_metrics
from detectors.evaluation.voc import IGNORED, UNMATCHED, assign_ground_truth
from detectors.models import YOLOv5
from detectors.preprocessing import PADDING_VALUE, Preprocessing
from detectors.structures import Detections
from detectors.tasks.inputs import TaskInputs
from tests.datasets.helpers import write_annotated_dataset

CAR_BOX, REGION = (10, 10, 30, 30), (20, 0, 60, 40)


@pytest.fixture
def dataset(tmp_path):
    rows = {"a": [("Car", *CAR_BOX), ("DontCare", *REGION)], "b": [("DontCare", *REGION)]}
    return read_dataset(write_annotated_dataset("kitti", tmp_path, {"train": rows}))


def test_regions_survive_merging_and_selection_and_are_not_objects(dataset, tmp_path):
    other = write_annotated_dataset("voc", tmp_path / "b", {"train": {"c": [("dog", *CAR_BOX)]}})
    merged = read_dataset([dataset, other])
    split = merged.splits["train"].select_images(np.array([False, True, True]))
    assert merged.class_names == ["Car", "dog"] and len(split.objects) == 1
    assert [split.get_ignore_regions(index).tolist() for index in (0, 1)] == [[list(REGION)], []]


def test_training_masks_regions_but_not_objects_or_the_cache(dataset):
    cache = ImageCache(dataset.splits["train"], Preprocessing((24, 32)), max_bytes=1 << 20)
    (masked,) = BatchDataset(cache, is_training=True).load_samples(BatchIndices([0]))
    (original,) = BatchDataset(cache).load_samples(BatchIndices([0]))
    assert (original.pixels != PADDING_VALUE).all()
    expected = original.pixels.copy()  # at half the image size
    expected[:20, 10:30] = PADDING_VALUE
    expected[4:16, 4:16] = original.pixels[4:16, 4:16]
    assert np.array_equal(masked.pixels, expected)


@pytest.mark.parametrize(
    ("box", "gt_index", "ap50"),
    [((40, 5, 55, 20), IGNORED, 1), ((0, 35, 15, 45), UNMATCHED, 1 / 3)],
)
def test_evaluation_ignores_only_detections_inside_a_region(dataset, box, gt_index, ap50):
    boxes = torch.tensor([box, CAR_BOX]).float()
    detections = Detections(boxes, torch.tensor([0.9, 0.8]), torch.tensor([0, 0]))
    split, by_image = dataset.splits["train"], {0: detections, 1: detections.select(slice(1))}
    assert compute_coco_metrics(split, ["Car"], by_image).ap50 == pytest.approx(ap50)
    assert assign_ground_truth(split, 0, by_image[0]).tolist() == [gt_index, 0]
    assert assign_ground_truth(split, 1, by_image[1]).tolist() == [gt_index]


def test_convert_counts_the_regions_that_it_drops(dataset, tmp_path_factory):
    (warning,) = convert(dataset, "coco", tmp_path_factory.mktemp("converted")).warnings
    assert warning == "COCO JSON has no ignore regions, so 2 such regions are now background."


def test_an_ordinary_training_batch_masks_crowd_regions():
    target = {"boxes": [REGION], "labels": [0], "iscrowd": [1]}
    batch = TaskInputs(YOLOv5(1), None, 64).convert_samples([torch.zeros(3, 64, 64)], [target])
    expected = torch.zeros(3, 64, 64, dtype=torch.uint8)
    expected[:, :40, 20:60] = PADDING_VALUE
    assert batch.images[0].equal(expected) and not batch.targets.valid.any()
