"""Backups, unconverted originals and other tools' predictions are reported, and never read."""

import pytest

from detectors.datasets import read_dataset
from detectors.errors import DataError
from detectors.problems import ProblemCode
from tests.datasets.helpers import (
    YOLO_ROW,
    YOLO_ROW_BOX,
    get_boxes_by_image,
    get_problem_locations,
    get_split_members,
    make_coco_json,
    make_label_studio_region,
    make_label_studio_task,
    make_yolo_files,
    write_files,
)
from tests.helpers import make_voc_xml

STEMS = ["train/a", "train/b", "train/c", "val/d"]
YOLO_FILES = make_yolo_files(*(f"images/{stem}" for stem in STEMS)) | {
    "data.yaml": "train: images/train\nval: images/val\nnames: [cat]"
}


@pytest.mark.parametrize(
    "leftover_files",
    [
        {f"labels_old/{stem}.txt": YOLO_ROW for stem in STEMS},
        {f"labels - v1/{stem}.txt": "0 .2 .2 .1 .1" for stem in STEMS},
        {f"backup/labels/{stem}.txt": "0 .2 .2 .1 .1" for stem in STEMS},
        {f"Annotations/{stem}.xml": make_voc_xml() for stem in STEMS},
        make_yolo_files(*(f"all/{name}" for name in "abcd")),
    ],
)
def test_leftover_files_are_reported_and_change_no_box(tmp_path, leftover_files):
    expected = get_boxes_by_image(read_dataset(write_files(tmp_path, YOLO_FILES)), tmp_path)
    dataset = read_dataset(write_files(tmp_path, leftover_files))
    assert get_boxes_by_image(dataset, tmp_path) == expected
    assert len(dataset.problems) == len(STEMS)


def test_new_unlisted_images_are_not_taken_for_a_copy(tmp_path):
    with pytest.raises(DataError, match="would be skipped"):
        read_dataset(write_files(tmp_path, YOLO_FILES | make_yolo_files("new/e", "new/f")))


def test_old_annotations_with_their_own_images_are_read(tmp_path):
    write_files(tmp_path, make_yolo_files("images/1", "images_old/1"))
    assert len(read_dataset(tmp_path).splits["train"]) == 2


def test_the_backup_of_an_annotation_file_is_not_read(tmp_path):
    files = {
        "a.jpg": None,
        "train.json": make_coco_json({"a": [("cat", *YOLO_ROW_BOX)]}),
        "train_old.json": make_coco_json({"a": [("dog", *YOLO_ROW_BOX)]}),
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert get_boxes_by_image(dataset, tmp_path) == {"train": {"a": [("cat", *YOLO_ROW_BOX)]}}
    assert dataset.problems == [(ProblemCode.UNREAD_FILE, str(tmp_path / "train_old.json"))]


@pytest.mark.parametrize("run", ["runs/detect/predict2", "yolov5/runs/val/exp"])
def test_predictions_of_other_tools_are_read_only_as_the_root(tmp_path, run):
    predictions = {f"{run}/b.jpg": None, f"{run}/labels/b.txt": YOLO_ROW}
    dataset = read_dataset(write_files(tmp_path, make_yolo_files("a") | predictions))
    assert get_split_members(dataset, tmp_path) == {"train": ["a"]}
    assert get_problem_locations(dataset, ProblemCode.FOREIGN_OUTPUT) == [str(tmp_path / run)]
    assert get_split_members(read_dataset(tmp_path / run), tmp_path / run) == {"train": ["b"]}


def test_directories_named_after_classes_are_not_splits(tmp_path):
    files = make_yolo_files("valid/a", "invalid/b") | {"classes.txt": "valid\ninvalid"}
    members = get_split_members(read_dataset(write_files(tmp_path, files)), tmp_path)
    assert members == {"train": ["invalid/b", "valid/a"]}


def test_an_upload_renamed_by_label_studio_is_paired(tmp_path):
    region = make_label_studio_region("cat", *YOLO_ROW_BOX)
    task = make_label_studio_task("/data/upload/1/0a1b2c31-image_1.jpg", [region])
    dataset = read_dataset(write_files(tmp_path, {"image (1).jpg": None, "export.json": [task]}))
    assert get_split_members(dataset, tmp_path) == {"train": ["image (1)"]}


def test_label_list_sets_the_class_order_of_voc(tmp_path):
    xml = make_voc_xml([("ant", 1, 1, 9, 9), ("bee", *YOLO_ROW_BOX)])
    write_files(tmp_path, {"a.jpg": None, "a.xml": xml, "label_list.txt": "bee\nant"})
    assert read_dataset(tmp_path).class_names == ["bee", "ant"]
