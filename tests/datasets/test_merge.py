import pytest

from detectors.datasets import read_dataset
from detectors.datasets.classes import align_dataset_classes
from detectors.datasets.holdout import ensure_validation_split
from detectors.errors import ConfigError, DataError
from tests.datasets.helpers import (
    YOLO_ROW_BOX,
    get_boxes_by_image,
    get_split_members,
    make_coco_json,
    make_yolo_files,
    write_annotated_dataset,
    write_files,
)
from tests.helpers import make_voc_xml, write_image, write_voc

SMALL_BOX = 1, 2, 9, 9


@pytest.fixture
def roots(tmp_path):
    old = {
        "train": {"a": [("dog", *YOLO_ROW_BOX), ("cat", *SMALL_BOX)]},
        "val": {"b": [("dog", *YOLO_ROW_BOX)]},
    }
    new = {
        "train": {"a": [("kitty", *YOLO_ROW_BOX)], "c": [("fox", *YOLO_ROW_BOX)]},
        "test": {"d": [("dog", *YOLO_ROW_BOX)]},
    }
    return [
        write_annotated_dataset("yolo", tmp_path / "old", old),
        write_annotated_dataset("voc", tmp_path / "new", new),
    ]


def test_datasets_are_merged_by_class_name_and_keep_their_splits(roots, tmp_path):
    dataset = read_dataset(roots, rename={"kitty": "cat"}, keep=["dog", "cat"])
    assert dataset.class_names == ["dog", "cat"]
    assert get_boxes_by_image(dataset, tmp_path) == {
        "train": {
            "old/images/train/a": [("dog", *YOLO_ROW_BOX), ("cat", *SMALL_BOX)],
            "new/images/train/a": [("cat", *YOLO_ROW_BOX)],
            "new/images/train/c": [],
        },
        "val": {"old/images/val/b": [("dog", *YOLO_ROW_BOX)]},
        "test": {"new/images/test/d": [("dog", *YOLO_ROW_BOX)]},
    }
    assert "kitty to cat" in repr(dataset) and "drops 1 boxes" in repr(dataset)


def test_a_dataset_can_be_read_again_from_its_source(roots, tmp_path):
    first = read_dataset(roots[0], layout="yolo", rename={"cat": "dog", "dog": "cat"})
    for dataset in (first, read_dataset([first, roots[1]], keep=["cat"]), read_dataset(roots)):
        assert get_boxes_by_image(read_dataset(**dataset.source), tmp_path) == get_boxes_by_image(
            dataset, tmp_path
        )
    assert read_dataset(first) is first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"rename": {"Kity": "cat"}},
            "rename: no dataset has a class 'Kity'; the nearest is 'kitty'",
        ),
        ({"keep": ["dogs"]}, "keep: no dataset has a class 'dogs'; the nearest is 'dog'"),
        ({"rename": {"kitty": "cat"}, "keep": ["kitty"]}, "has been renamed; write 'cat'"),
        ({"keep": []}, "keep is empty"),
        ({"rename": ["cat"]}, "rename must map"),
    ],
)
def test_an_unknown_class_name_is_rejected(roots, options, message):
    with pytest.raises(ConfigError, match=message):
        read_dataset(roots, **options)


def test_a_dataset_without_splits_contributes_to_val(roots, tmp_path):
    for index in range(10):
        write_voc(
            tmp_path / "more", str(index), make_voc_xml([("owl", *YOLO_ROW_BOX)], 50 + 7 * index)
        )
        write_image(tmp_path / f"more/{index}.jpg", 50 + 7 * index)
    members = get_split_members(
        ensure_validation_split(read_dataset([roots[0], tmp_path / "more"])), tmp_path
    )
    assert "old/images/val/b" in members["val"] and "old/images/train/a" in members["train"]
    assert 1 < len(members["val"]) < 6 and len(members["train"]) + len(members["val"]) == 12


def test_each_split_directory_may_have_a_class_list(tmp_path):
    write_files(
        tmp_path,
        make_yolo_files("train/a", "val/b")
        | {"train/classes.txt": "dog", "val/classes.txt": "cat"},
    )
    assert get_boxes_by_image(read_dataset([tmp_path / "train", tmp_path / "val"]), tmp_path) == {
        "train": {"train/a": [("dog", *YOLO_ROW_BOX)]},
        "val": {"val/b": [("cat", *YOLO_ROW_BOX)]},
    }


def test_an_image_annotated_by_another_dataset_is_not_reported(tmp_path):
    write_files(
        tmp_path,
        {"a.jpg": None, "b.jpg": None}
        | {f"{name}.json": make_coco_json({name: [("cat", *YOLO_ROW_BOX)]}) for name in "ab"},
    )
    dataset = read_dataset([tmp_path / "a.json", tmp_path / "b.json"])
    assert get_split_members(dataset, tmp_path) == {"train": ["a", "b"]} and not dataset.problems


def test_conflicting_annotations_across_datasets_are_an_error(tmp_path):
    write_files(
        tmp_path,
        {"a.jpg": None}
        | {
            f"{name}.json": make_coco_json({"a": [(name, *YOLO_ROW_BOX)]})
            for name in ("cat", "dog")
        },
    )
    assert len(read_dataset([tmp_path / "cat.json"] * 2).splits["train"]) == 1
    with pytest.raises(DataError, match="different annotations in two datasets"):
        read_dataset([tmp_path / "cat.json", tmp_path / "dog.json"])


def test_classes_are_aligned_unless_other_classes_have_boxes(roots, tmp_path):
    dataset = read_dataset(roots[0])
    ordered = align_dataset_classes(dataset, ["pets", "dog", "cat"])
    assert ordered.class_names == ["pets", "dog", "cat"]
    assert get_boxes_by_image(ordered, tmp_path) == get_boxes_by_image(dataset, tmp_path)
    assert align_dataset_classes(dataset, ["dog"]) is None
