"""All annotation formats give the same boxes, and conversion preserves them."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from detectors.datasets import read_dataset
from detectors.datasets.convert import convert, write_dataset, write_dataset_files
from detectors.datasets.dataset import OBJECT_DTYPE, Dataset, Split
from detectors.datasets.formats import FORMATS, WRITERS
from detectors.errors import ConfigError, DataError
from tests.datasets.helpers import make_yolo_files, write_files
from tests.helpers import make_random_boxes, seed_strategy, write_image


def get_sorted_boxes(dataset):
    """Return the sorted (class name, x1, y1, x2, y2) rows of each (split, image stem)."""
    return {
        (name, Path(path).stem): sorted(
            ((dataset.class_names[x["label"]], *x["box"]) for x in split.get_objects(index)),
            key=lambda row: (row[0], *np.round(row[1:], 1)),
        )
        for name, split in dataset.splits.items()
        for index, path in enumerate(split.paths)
    }


def assert_boxes_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, rows in expected.items():
        assert [row[0] for row in actual[key]] == [row[0] for row in rows]
        np.testing.assert_allclose(
            [x[1:] for x in actual[key]], [x[1:] for x in rows], atol=tolerance, rtol=0
        )


def count_flagged_boxes(dataset, flag):
    return sum(split.objects[flag].sum() for split in dataset.splits.values())


@pytest.mark.parametrize("format_name", ["yolo", "coco", "cvat", "csv", "labelme"])
@pytest.mark.parametrize("separate_directories", [False, True])
def test_all_formats_give_the_same_boxes(test_data_directory, format_name, separate_directories):
    root = test_data_directory / "data/formats"
    expected = get_sorted_boxes(read_dataset(root, layout="voc"))
    assert expected["train", "2007_000027"] == [("person", 174, 101, 349, 351)]
    actual = get_sorted_boxes(
        read_dataset(images=root / "images", labels=root / format_name)
        if separate_directories
        else read_dataset(root, layout=format_name)
    )
    assert sum(map(len, actual.values())) == (31 if format_name == "labelme" else 273)
    assert_boxes_close(actual, {key: expected[key] for key in actual}, 0.5)


def test_several_formats_are_ambiguous_unless_a_descriptor_decides(test_data_directory, tmp_path):
    root = test_data_directory / "data/formats"
    assert read_dataset(root).description.startswith("YOLO")
    descriptors = shutil.ignore_patterns("*.yaml", "*.data")
    shutil.copytree(root, tmp_path / "formats", ignore=descriptors)
    with pytest.raises(
        DataError, match=r"Pascal VOC \(.*COCO JSON \(.*dataset=voc or dataset=coco"
    ):
        read_dataset(tmp_path / "formats")


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize(
    ("source", "flag", "flagged_count"), [("formats", "difficult", 38), ("coco_val80", "crowd", 11)]
)
def test_real_datasets_round_trip(
    test_data_directory, tmp_path, format_name, source, flag, flagged_count
):
    source_format = "voc" if source == "formats" else "coco"
    original = read_dataset(test_data_directory / "data" / source, layout=source_format)
    warnings = write_dataset(original, format_name, tmp_path / "there")
    converted = read_dataset(tmp_path / "there")
    assert FORMATS[format_name].title in converted.description and not converted.problems
    write_dataset(converted, source_format, tmp_path / "back")
    restored = read_dataset(tmp_path / "back")
    assert_boxes_close(get_sorted_boxes(restored), get_sorted_boxes(original), 1e-3)
    is_supported = flag in WRITERS[format_name].supported_fields
    assert (
        count_flagged_boxes(original, flag) == flagged_count
        and count_flagged_boxes(restored, flag) == flagged_count * is_supported
    )
    assert (
        any(f"no {flag} flag, so {flagged_count} such" in warning for warning in warnings)
        != is_supported
    )


NAMES = ["NA", "no", "007", "=1+1", "'=x", '<b>"口罩"</b> & co', "a, b; c", "-", "# x: y"]
STEMS = [
    "a (1)",
    "=cmd",
    "é, 数据",
    "a.b",
    "x.jpg y",
    "train",
    "classes",
    "R&D",
    "a.png",
    "a",
    "b 1",
]


@pytest.mark.parametrize("format_name", WRITERS)
@given(seed_strategy, st.lists(st.sampled_from(STEMS), min_size=2, max_size=4, unique=True))
def test_special_characters_and_background_images_round_trip(format_name, seed, stems):
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as directory:
        splits = {}
        for name, split_stems in (("train", stems[1:]), ("val", stems[:1])):
            counts = rng.integers(0, 4, len(split_stems)) + np.eye(len(split_stems), dtype=int)[
                0
            ] * (name == "train")
            objects = np.zeros(counts.sum(), OBJECT_DTYPE)
            objects["box"] = make_random_boxes(len(objects), (48, 64), seed)
            objects["label"] = rng.integers(len(NAMES), size=len(objects))
            paths = [str(write_image(Path(directory, f"{stem}.png"))) for stem in split_stems]
            sizes = np.tile([48, 64], (len(paths), 1))
            splits[name] = Split(paths, sizes, objects, np.cumsum([0, *counts]), range(len(paths)))
        original = Dataset("", NAMES, splits)
        write_dataset(original, format_name, Path(directory, "out"))
        assert_boxes_close(
            get_sorted_boxes(read_dataset(Path(directory, "out"))), get_sorted_boxes(original), 1e-3
        )
        if format_name == "csv":
            assert ",=" not in Path(directory, "out/train.csv").read_text(encoding="utf-8")


def test_duplicate_stems_are_renamed_and_nothing_is_overwritten(tmp_path):
    for name in ("a/1.jpg", "b/1.jpg", "b/1.png"):
        write_image(tmp_path / "in" / name)
    (tmp_path / "in/all.txt").write_text("a/1.jpg 1,1,9,9,a\nb/1.jpg 2,2,9,9,b\nb/1.png 3,3,9,9,c")
    dataset = read_dataset(tmp_path / "in")
    assert "2 images were renamed" in write_dataset(dataset, "yolo", tmp_path / "out")[0]
    actual = get_sorted_boxes(read_dataset(tmp_path / "out"))
    assert {stem: rows[0][0] for (_, stem), rows in actual.items()} == {
        "1": "a",
        "1-2": "b",
        "1-3": "c",
    }
    with pytest.raises(ConfigError, match="is not empty"):
        write_dataset(dataset, "voc", tmp_path / "in")


def test_conversion_to_yolo_holds_out_a_val_split(shapes_directory, tmp_path):
    dataset = read_dataset(shapes_directory / "annotations/instances_train.json")
    output = convert(dataset, "yolo", tmp_path / "out").folder
    content = yaml.safe_load((output / "data.yaml").read_text())
    train, val = ({x.name for x in (output / content[key]).iterdir()} for key in ("train", "val"))
    assert val and train.isdisjoint(val) and len(train | val) == 17


def test_scores_are_written_to_cvat_and_label_studio(tmp_path):
    dataset = read_dataset(write_files(tmp_path / "in", make_yolo_files("a")))
    scores = {dataset.splits["train"].paths[0]: [0.875]}
    for format_name in ("cvat", "label_studio"):
        write_dataset_files(dataset, format_name, tmp_path / format_name, scores=scores)
    assert '<attribute name="score">0.8750<' in (tmp_path / "cvat/train.xml").read_text()
    (task,) = json.loads((tmp_path / "label_studio/train.json").read_text())
    (result,) = task["predictions"][0]["result"]
    assert "annotations" not in task and result["score"] == 0.875
    assert [result["value"][key] for key in ("x", "y", "width", "height")] == [25, 25, 50, 50]
