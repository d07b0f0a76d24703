"""VisDrone, DOTA and MOT, in the directory structure of their downloads."""

import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings

from detectors.datasets import read_dataset
from detectors.errors import DataError
from tests.datasets.helpers import get_boxes_by_image, write_files
from tests.datasets.test_unrelated_files import add_unrelated_files, make_random_splits
from tests.fuzzing import assert_fails_cleanly, mutate_bytes
from tests.helpers import list_named_boxes, seed_strategy

CLASS_NAMES = {"cat": "pedestrian", "dog": "car"}


def make_visdrone_files(split, rows_by_stem):
    files = {}
    for stem, rows in rows_by_stem.items():
        files[f"VisDrone2019-DET-{split}/images/{stem}.jpg"] = None
        files[f"VisDrone2019-DET-{split}/annotations/{stem}.txt"] = "".join(
            f"{x},{y},{x2 - x},{y2 - y},1,{1 if name == 'cat' else 4},0,1\n"
            for name, x, y, x2, y2 in rows
        )
    return files


def make_mot_files(split, rows_by_stem):
    lines = (
        f"{frame},7,{x},{y},{x2 - x},{y2 - y},1,{1 if name == 'cat' else 3},0.5\n"
        for frame, rows in enumerate(rows_by_stem.values(), 1)
        for name, x, y, x2, y2 in rows
    )
    files = {f"{split}/yard/img1/{n + 1:06}.jpg": None for n in range(len(rows_by_stem))}
    files[f"{split}/yard/det/det.txt"] = "1,-1,2,3,20,20,0.9,-1,-1,-1\n"
    return files | {f"{split}/yard/gt/gt.txt": "".join(lines)}


@pytest.mark.parametrize("make_files", [make_visdrone_files, make_mot_files])
@settings(max_examples=10)
@given(seed_strategy)
def test_boxes_round_trip_among_unrelated_files(make_files, seed):
    rng, expected = random.Random(seed), {}
    with tempfile.TemporaryDirectory() as directory:
        for split, rows_by_stem in make_random_splits(rng).items():
            write_files(Path(directory), files := make_files(split, rows_by_stem))
            stems = [name.removesuffix(".jpg") for name in files if name.endswith(".jpg")]
            expected[split] = {
                stem: [(CLASS_NAMES[name], *box) for name, *box in rows]
                for stem, rows in zip(stems, rows_by_stem.values(), strict=True)
            }
        add_unrelated_files(rng, Path(directory), "yolo")
        assert get_boxes_by_image(read_dataset(directory), directory) == expected


@pytest.mark.parametrize("make_files", [make_visdrone_files, make_mot_files])
def test_corrupt_files_raise_only_data_errors(make_files, tmp_path):
    files = make_files("train", {"a": [("cat", 4, 5, 30, 40), ("dog", 10, 12, 60, 44)]})
    name = list(files)[-1]
    write_files(tmp_path, files)
    for seed in range(100):
        (tmp_path / name).write_bytes(mutate_bytes(files[name].encode(), seed))
        with assert_fails_cleanly(seconds=2):
            read_dataset(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"img1/1.txt": "4,5,26,35,1,1,0,0,\n40,5,9,9,0,0,0,0\n40,20,9,9,1,11,0,0"},
        {"gt/gt.txt": "1.0,1,4,5,26,35,1,1,1\n1.0,2,40,5,9,9,0,7,1"},
        {"gt/gt.txt": "1,1,4,5,26,35,1,4.5,3.2,0\n1,2,40,5,9,9,0,-1,-1,-1"},
    ],
)
def test_ignored_regions_are_not_objects(tmp_path, files):
    dataset = read_dataset(write_files(tmp_path, {"img1/1.jpg": None} | files))
    objects = dataset.splits["train"].objects
    assert objects["box"][~objects["crowd"]].tolist() == [[4, 5, 30, 40]]
    assert dataset.class_names[objects["label"][0]] == "pedestrian"
    assert "__ignore__" not in dataset.class_names


def test_mot_labels_file_names_the_classes(tmp_path):
    files = {"img1/1.jpg": None, "gt/gt.txt": "1,1,4,5,26,35,1,2,1", "gt/labels.txt": "cat\ndog"}
    assert list_named_boxes(read_dataset(write_files(tmp_path, files))) == [("dog", 4, 5, 30, 40)]


def test_mot_rows_may_be_in_scientific_notation(tmp_path):
    row = ",".join(f"{value:.18e}" for value in (1, 1, 4, 5, 26, 35, 1, 3, 0.5))  # as `np.savetxt`
    dataset = read_dataset(write_files(tmp_path, {"img1/1.jpg": None, "gt/gt.txt": row}))
    assert list_named_boxes(dataset) == [("car", 4, 5, 30, 40)]


@pytest.mark.parametrize("make_files", [make_visdrone_files, make_mot_files])
@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
@pytest.mark.parametrize("quote", ["", '"'])
def test_rows_saved_by_a_spreadsheet_give_the_same_boxes(make_files, delimiter, quote, tmp_path):
    files = make_files("train", {"a": [("cat", 4, 5, 30, 40), ("dog", 10, 12, 60, 44)]})
    name = list(files)[-1]
    rows = [[quote + cell + quote for cell in line.split(",")] for line in files[name].split()]
    rows.insert(1, [""] * len(rows[0]))
    files[name] = "\r\n".join(map(delimiter.join, rows))
    dataset = read_dataset(write_files(tmp_path, files))
    assert list_named_boxes(dataset) == [("pedestrian", 4, 5, 30, 40), ("car", 10, 12, 60, 44)]


def test_mot_rows_with_semicolons_may_have_decimal_commas(tmp_path):
    files = {"img1/1.jpg": None, "gt/gt.txt": "1;1;4,5;5;26;35;1;1;1"}
    dataset = read_dataset(write_files(tmp_path, files))
    assert dataset.splits["train"].objects["box"].tolist() == [[4.5, 5, 30.5, 40]]


def test_mot_images_numbered_from_zero_are_rejected(tmp_path):
    files = {"img1/0.jpg": None, "img1/1.jpg": None, "gt/gt.txt": "1,1,4,5,26,35,1,1,1"}
    with pytest.raises(DataError, match="numbered from 1"):
        read_dataset(write_files(tmp_path, files))


def test_dota_keeps_the_difficult_flag_and_reports_the_conversion(tmp_path):
    files = {"images/a.png": None, "labelTxt/a.txt": "30 3 60 4 50 25 20 15 small-vehicle 1"}
    dataset = read_dataset(write_files(tmp_path, files))
    assert list_named_boxes(dataset) == [("small-vehicle", 20, 3, 60, 25)]
    assert dataset.splits["train"].objects["difficult"].all()
    assert "rotated box is converted" in dataset.format_summary()
