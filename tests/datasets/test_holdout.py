import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.datasets.dataset import OBJECT_DTYPE, Dataset, Split
from detectors.datasets.holdout import ensure_validation_split
from detectors.datasets.reader import read_dataset
from detectors.errors import ConfigError


def split_single_box_images(labels, directory="here", val_fraction=None):
    objects, count = np.zeros(len(labels), OBJECT_DTYPE), len(labels)
    objects["label"] = labels
    paths = [f"{directory}/{index}.jpg" for index in range(count)]
    split = Split(paths, np.ones((count, 2), int), objects, np.arange(count + 1), range(count))
    dataset = read_dataset(Dataset("", list("abcd"), {"train": split}), val_fraction=val_fraction)
    return ensure_validation_split(dataset).splits


@pytest.mark.parametrize("val_fraction", [0.05, 0.5])
def test_val_fraction_sets_the_size_of_the_generated_split(val_fraction):
    splits = split_single_box_images([0] * 1000, val_fraction=val_fraction)
    assert len(splits["val"]) == pytest.approx(1000 * val_fraction, rel=0.25)


@pytest.mark.parametrize("val_fraction", [0, 20, "0.2"])
def test_an_invalid_val_fraction_is_rejected(val_fraction):
    with pytest.raises(ConfigError, match="val_fraction must be a number from"):
        split_single_box_images([0] * 5, val_fraction=val_fraction)


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60))
def test_a_class_with_two_images_is_in_both_splits(labels):
    splits = split_single_box_images(labels)
    assert sorted([*splits["train"].image_ids, *splits["val"].image_ids]) == list(
        range(len(labels))
    )
    assert set(splits["train"].objects["label"]) == set(labels)
    assert set(splits["val"].objects["label"]) == {
        label for label in labels if labels.count(label) > 1
    }


def test_the_split_is_stable_when_the_dataset_moves_and_grows():
    before, after = split_single_box_images([0] * 200), split_single_box_images([0] * 300, "there")
    assert 25 < len(before["val"]) < 55
    assert before["val"].image_ids == [index for index in after["val"].image_ids if index < 200]
