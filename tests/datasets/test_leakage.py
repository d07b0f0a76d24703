"""A generated split keeps duplicates together, and an explicit one has its leaks reported."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from detectors.datasets import read_dataset
from detectors.datasets.holdout import ensure_validation_split, save_split
from detectors.datasets.provenance import hash_split_file
from tests.datasets.helpers import (
    YOLO_ROW,
    get_problem_locations,
    get_split_members,
    make_yolo_files,
    write_files,
)


def make_scene(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return cv2.resize(noise, (200, 140), interpolation=cv2.INTER_CUBIC)


def save_annotated_image(path, pixels, size=None, **options):
    write_files(path.parent, {f"{path.stem}.txt": YOLO_ROW})
    image = Image.fromarray(pixels)
    image.resize(size or image.size).save(path, **options)


def get_sources_by_split(root, get_source, **options):
    dataset = ensure_validation_split(read_dataset(root), **options)
    assert not get_problem_locations(dataset, "leak")
    return [{get_source(Path(x).name) for x in dataset.splits[s].paths} for s in ("train", "val")]


def test_re_encoded_and_resized_copies_stay_together(tmp_path):
    for n in range(20):
        save_annotated_image(tmp_path / f"a-{n}.png", make_scene(n))
        save_annotated_image(tmp_path / f"b-{n}.jpg", make_scene(n), quality=40)
        save_annotated_image(tmp_path / f"web/c-{n}.webp", make_scene(n), (90, 63))
    train, val = get_sources_by_split(tmp_path, lambda name: name[2:].partition(".")[0])
    assert not train & val and 2 <= len(val) <= 7


def test_roboflow_variants_stay_together_regardless_of_content(tmp_path):
    for n in range(45):
        save_annotated_image(tmp_path / f"train/shot{n // 3}_jpg.rf.{n:032x}.jpg", make_scene(n))
    train, val = get_sources_by_split(tmp_path, lambda name: name.partition(".")[0])
    assert not train & val and 2 <= len(val) <= 5


def test_the_frames_of_a_clip_stay_together(tmp_path):
    for n in range(60):
        save_annotated_image(
            tmp_path / f"frame{n}.jpg", make_scene(n // 10)[:, 2 * (n % 10) :][:, :180]
        )
    train, val = get_sources_by_split(tmp_path, lambda name: int(name[5:-4]) // 10)
    assert not train & val and len(val) == 1


def test_a_single_clip_is_divided_into_segments_and_the_leak_is_reported(tmp_path):
    for n in range(50):
        save_annotated_image(tmp_path / f"frame{n}.jpg", make_scene(0)[:, 2 * n :][:, :100])
    dataset = ensure_validation_split(read_dataset(tmp_path))
    held_out = [int(Path(path).stem[5:]) for path in dataset.splits["val"].paths]
    assert len(held_out) == 5 * len({n // 5 for n in held_out}) <= 15 and get_problem_locations(
        dataset, "leak"
    )


def test_a_dataset_of_identical_images_is_still_split(tmp_path):
    dataset = ensure_validation_split(
        read_dataset(write_files(tmp_path, make_yolo_files(*"abcdef")))
    )
    assert len(get_problem_locations(dataset, "leak")) == len(dataset.splits["val"]) < 4


@pytest.mark.parametrize(("max_hashed_images", "leak_count"), [(100, 3), (2, 2)])
def test_an_explicit_split_is_kept_and_its_leaks_are_reported(
    tmp_path, monkeypatch, max_hashed_images, leak_count
):
    monkeypatch.setattr("detectors.datasets.leakage.MAX_HASHED_IMAGES", max_hashed_images)
    save_annotated_image(tmp_path / "train/a.jpg", make_scene(0))
    save_annotated_image(tmp_path / "train/b_png.rf.0123456789.jpg", make_scene(1))
    save_annotated_image(tmp_path / "val/smaller.jpg", make_scene(0), (100, 70))
    save_annotated_image(tmp_path / "val/other.jpg", make_scene(2))
    save_annotated_image(tmp_path / "val/b_png.rf.9876543210.jpg", make_scene(3))
    save_annotated_image(tmp_path / "test/same.jpg", make_scene(0))
    original = read_dataset(tmp_path)
    dataset = ensure_validation_split(ensure_validation_split(original))
    assert get_split_members(dataset, tmp_path) == get_split_members(original, tmp_path)
    assert len(get_problem_locations(dataset, "leak")) == leak_count
    assert f"train/a.jpg (train) and {tmp_path}/test/same.jpg (test)" in dataset.format_summary()
    assert ("identical files only" in dataset.format_summary()) == (leak_count == 2)


def test_a_saved_split_is_kept_when_the_dataset_moves_or_grows(tmp_path):
    for n in range(12):
        save_annotated_image(tmp_path / f"set/{n}.jpg", make_scene(n))
    saved_split = {"train": range(2, 12), "val": range(2)}  # as release 0.2.0 wrote it
    write_files(
        tmp_path, {"split.json": {k: [f"/old/{n}.jpg" for n in x] for k, x in saved_split.items()}}
    )
    dataset = read_dataset(tmp_path / "set")
    dataset = ensure_validation_split(dataset, hash_split_file(tmp_path, dataset))
    assert get_split_members(dataset, tmp_path / "set")["val"] == ["0", "1"]

    save_split(dataset, tmp_path)
    save_annotated_image(tmp_path / "set/copy.jpg", make_scene(1), quality=50)
    for n in range(12, 22):
        save_annotated_image(tmp_path / f"set/{n}.jpg", make_scene(n))
    grown = ensure_validation_split(read_dataset(tmp_path / "set"), hash_split_file(tmp_path, None))
    val_names = set(get_split_members(grown, tmp_path / "set")["val"])
    assert {"0", "1", "copy"} < val_names and val_names.isdisjoint(map(str, range(2, 12)))


def test_a_file_change_invalidates_the_duplicate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("detectors.datasets.duplicates.MIN_SECONDS_TO_CACHE", 0)
    save_annotated_image(tmp_path / "train/a.jpg", make_scene(0))
    for seed, leak_count in ((1, 0), (0, 1)):
        save_annotated_image(tmp_path / "val/b.jpg", make_scene(seed))
        for _ in range(2):
            assert (
                len(get_problem_locations(ensure_validation_split(read_dataset(tmp_path)), "leak"))
                == leak_count
            )
