"""Any annotation file content gives valid boxes or a `DetectorsError`."""

import os

import numpy as np
import pytest

from detectors.datasets import read_dataset
from tests.datasets.helpers import GENERIC_FORMATS, write_annotated_dataset
from tests.fuzzing import assert_fails_cleanly, mutate_bytes
from tests.helpers import list_named_boxes

ROUND_COUNT = int(os.environ.get("DETECTORS_FUZZ_ROUNDS", 200))
OBJECTS = [("cat", 4, 5, 30, 40), ("dog", 10, 12, 60, 44)]


@pytest.mark.parametrize("layout", GENERIC_FORMATS)
def test_mutated_annotations_give_valid_boxes_or_an_error(layout, tmp_path):
    write_annotated_dataset(layout, directory := tmp_path / "set", {"train": {"a": OBJECTS}})
    assert [name for name, *_ in list_named_boxes(read_dataset(directory))] == ["cat", "dog"]
    files = sorted(
        path for path in directory.rglob("*") if path.is_file() and path.suffix not in ("", ".jpg")
    )
    accepted_count = 0
    for seed in range(ROUND_COUNT):
        file = files[seed % len(files)]
        file.write_bytes(mutate_bytes(original := file.read_bytes(), seed))
        with assert_fails_cleanly(seconds=2):
            dataset = read_dataset(directory)
            accepted_count += 1
            for split in dataset.splits.values():
                boxes, labels = split.objects["box"], split.objects["label"]
                assert ((boxes >= 0) & (boxes <= [64, 48, 64, 48])).all()
                assert (boxes[:, 2:] > boxes[:, :2]).all() and np.isfinite(
                    split.objects["area"]
                ).all()
                assert all(dataset.class_names[label] for label in labels)
        file.write_bytes(original)
    assert 0 < accepted_count < ROUND_COUNT
