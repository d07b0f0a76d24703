"""Unrelated and missing files do not change the boxes of a dataset, in any format."""

import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings

from detectors.datasets import read_dataset
from detectors.errors import DataError
from detectors.output import write_output_marker
from tests.datasets.helpers import (
    GENERIC_FORMATS,
    get_boxes_by_image,
    get_problem_locations,
    write_annotated_dataset,
    write_files,
)
from tests.helpers import seed_strategy

DIRECTORY_TEMPLATES = [("images/{}", "labels/{}"), ("{}/images", "{}/annotations"), ("{}", "{}")]


def make_random_splits(rng):
    """Return random boxes by split and stem. The same stems occur in several splits."""

    def make_box(row):
        x, y = rng.randrange(30), row * 12
        return rng.choice(["cat", "dog"]), x, y, x + rng.randint(3, 30), y + rng.randint(3, 20)

    return {
        split: {
            str(stem): [make_box(row) for row in range(rng.randint(index == 0, 3))]
            for index, stem in enumerate(rng.sample(range(8), rng.randint(3, 6)))
        }
        for split in ("train", "val", "test")[: rng.randint(2, 3)]
    }


def add_unrelated_files(rng, root, layout):
    """Write unrelated files under `root`, and return the paths that must be reported."""
    stem = rng.randrange(8)
    unrelated_files = {
        "notes.txt": "Ask about batch 2.\n",
        "settings.json": {"images": ["a"], "categories": []},
        "meta.xml": "<metadata/>",
        "prices.csv": "name,price\ncat,3\n",
        "model.yaml": "nc: 80\ndepth: 0.33\n",
        f"thumbnails/{stem}.jpg": None,
        f"masks/train/{stem}.png": None,
        f"{stem}.jpg": None,
    }
    selected_files = dict(
        rng.sample(sorted(unrelated_files.items()), rng.randint(1, len(unrelated_files)))
    )
    write_files(root, selected_files | {".DS_Store": b"\xff", "README.md": "1 2 3 4 5"})
    (run := root / "runs/predict-1").mkdir(parents=True)
    write_output_marker(run)
    write_annotated_dataset(layout, run, make_random_splits(rng))
    write_files(run, {"config.yaml": "names: [fox]\n"})
    return [run, *(root / name for name in selected_files)]


@pytest.mark.parametrize("layout", GENERIC_FORMATS)
@settings(max_examples=15)
@given(seed_strategy)
def test_unrelated_files_are_reported_and_change_no_box(layout, seed):
    rng = random.Random(seed)
    splits, (images, labels) = make_random_splits(rng), rng.choice(DIRECTORY_TEMPLATES)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = write_annotated_dataset(layout, Path(temporary_directory), splits, images, labels)
        unrelated_paths = add_unrelated_files(rng, root, layout)
        dataset = read_dataset(root)
    assert get_boxes_by_image(dataset, root) == {
        split: {f"{images.format(split)}/{stem}": rows for stem, rows in by_stem.items()}
        for split, by_stem in splits.items()
    }
    assert set(map(str, unrelated_paths)) <= {problem.where for problem in dataset.problems}


@pytest.mark.parametrize("layout", GENERIC_FORMATS)
@settings(max_examples=10)
@given(seed_strategy)
def test_boxes_of_missing_images_are_not_paired_with_others(layout, seed):
    rng = random.Random(seed)
    splits, (images, labels) = make_random_splits(rng), rng.choice(DIRECTORY_TEMPLATES)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = write_annotated_dataset(layout, Path(temporary_directory), splits, images, labels)
        missing = rng.sample(sorted(root.rglob("*.jpg")), rng.randint(1, 4))
        for image in missing:
            image.unlink()
        try:
            dataset = read_dataset(root)
        except DataError as error:
            assert len(missing) > 1 and "would be skipped" in str(error)
            return
    for split, by_path in get_boxes_by_image(dataset, root).items():
        for path, rows in by_path.items():
            directory, _, stem = path.rpartition("/")
            assert (directory, rows) == (images.format(split), splits[split][stem])
    assert len(
        get_problem_locations(dataset, "without an image")
        + get_problem_locations(dataset, "not read")
    ) == len(missing)
