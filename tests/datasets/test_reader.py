"""Explicit metadata overrides inference, ambiguity is an error, and unused files are reported."""

import os
from pathlib import Path

import pytest

from detectors.datasets import read_dataset
from detectors.datasets.classes import find_left_right_pairs
from detectors.datasets.convert import convert
from detectors.errors import DataError
from detectors.files import is_output_directory
from detectors.output import OutputDirectory, write_output_marker
from tests.datasets.helpers import (
    YOLO_ROW,
    YOLO_ROW_BOX,
    get_boxes_by_image,
    get_problem_locations,
    get_split_members,
    make_coco_json,
    make_yolo_files,
    write_files,
)
from tests.helpers import list_named_boxes, make_voc_xml

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
TEN_STEMS = [f"images/p{n}" for n in range(10)]


def format_lines(template, numbers):
    return "".join(template.format(n=n) + "\n" for n in numbers)


def make_voc_files():
    return {f"images/p{n}.jpg": None for n in range(10)} | {
        f"annotations/p{n}.xml": make_voc_xml() for n in range(10)
    }


@pytest.mark.parametrize("names", [{}, {"classes.txt": "cat"}, {"labels/classes.txt": "cat"}])
def test_a_data_yaml_defines_the_splits_beside_any_class_list(tmp_path, names):
    files = {
        "data.yaml": "train: autosplit_train.txt\nval: autosplit_val.txt\nnames: [cat]\n",
        "autosplit_train.txt": format_lines("./images/p{n}.jpg", range(6)),
        "autosplit_val.txt": format_lines("./images/p{n}.jpg", range(6, 10)),
    }
    dataset = read_dataset(write_files(tmp_path, make_yolo_files(*TEN_STEMS) | files | names))
    assert get_split_members(dataset, tmp_path) == {"train": TEN_STEMS[:6], "val": TEN_STEMS[6:]}
    assert not dataset.problems and "splits from" in dataset.format_summary()


@pytest.mark.parametrize(
    ("files", "train"),
    [
        (
            make_yolo_files("images/a", "images/b", "valid/images/c")
            | {"data.yaml": "train: images\nval: valid/images\nnames: [x]"},
            ["images/a", "images/b"],
        ),
        (
            make_yolo_files("images/a", "images/b")
            | {"train.txt": "images/a.jpg", "val.txt": "images/b.jpg"}
            | {"fold2/train.txt": "images/b.jpg", "fold2/val.txt": "images/a.jpg"}
            | {"data.yaml": "train: fold2/train.txt\nval: fold2/val.txt\nnames: [x]"},
            ["images/b"],
        ),
        (
            make_yolo_files("train/images/a", "old/train/images/z", "valid/images/b")
            | {"data.yaml": "train: train/images\nval: valid/images\nnames: [x]"},
            ["train/images/a"],
        ),
        (
            make_yolo_files("train/images/a", "old/train/images/z", "valid/images/b")
            | {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [x]"},
            ["train/images/a"],
        ),
        (
            make_yolo_files("obj/a", "obj/b")
            | {"cfg/obj.data": "train = data/one.txt\nvalid = data/two.txt\nnames = cfg/obj.names"}
            | {"one.txt": "data/obj/b.jpg", "two.txt": "data/obj/a.jpg"}
            | {"cfg/obj.names": "x", "cfg/coco.names": "person"},
            ["obj/b"],
        ),
        (
            make_yolo_files("train/a", "val/b") | {"train.txt": "b.jpg", "val.txt": "a.jpg"},
            ["val/b"],
        ),
    ],
)
def test_descriptor_paths_are_resolved_exactly(tmp_path, files, train):
    members = get_split_members(read_dataset(write_files(tmp_path, files)), tmp_path)
    assert members["train"] == train and len(members["val"]) == 1


@pytest.mark.parametrize(
    "lists",
    [
        {
            "train.txt": format_lines("./images/p{n}.jpg ./annotations/p{n}.xml", range(6)),
            "valid.txt": format_lines("./images/p{n}.jpg ./annotations/p{n}.xml", range(6, 10)),
            "label_list.txt": "cat",
        },
        {
            f"ImageSets/Main/{name}_{split}.txt": format_lines("p{n}.jpg " + sign, numbers)
            for name, sign in (("cat", "1"), ("train", "-1"))
            for split, numbers in (("train", range(6)), ("val", range(6, 10)))
        },
        {
            "splits/train.txt": "# daytime\n" + format_lines("p{n}  # checked", range(6)),
            "splits/val.txt": format_lines('"C:\\old\\p{n}.jpg"', range(6, 10)),
        },
        {
            "trainval.txt": format_lines("p{n}", range(10)),
            "val.txt": format_lines("p{n}", range(6, 10)),
        },
        {"val_list.txt": format_lines("p{n}", range(6, 10))},
    ],
)
def test_split_list_variants_are_parsed(tmp_path, lists):
    dataset = read_dataset(write_files(tmp_path, make_voc_files() | lists))
    assert get_split_members(dataset, tmp_path) == {"train": TEN_STEMS[:6], "val": TEN_STEMS[6:]}
    assert not dataset.problems


@pytest.mark.parametrize(
    ("stems", "val"),
    [
        ([f"{s}/{c}/a" for s in ("train", "val") for c in ("bus", "train", "test_tube")], 3),
        (["bus/a", "test_tube/a"], 0),
        (["test_project/train/a", "test_project/val/a"], 1),
        (["cats_train/a", "cats_valid/a"], 1),
    ],
)
def test_a_class_directory_does_not_determine_the_split(tmp_path, stems, val):
    members = get_split_members(
        read_dataset(write_files(tmp_path, make_yolo_files(*stems))), tmp_path
    )
    assert members == {
        name: sorted(stem for stem in stems if ("val" in stem) == (name == "val"))
        for name in ("train", "val")[: 1 + bool(val)]
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            make_yolo_files("train/a", "val/b")
            | {"train/classes.txt": "dog\ncat", "val/classes.txt": "cat\ndog"},
            r"train/classes\.txt and .*val/classes\.txt name the classes differently",
        ),
        (
            make_yolo_files("images/a")
            | {"data.yaml": "names: [cat]", "labels/classes.txt": "dog"},
            r"data\.yaml and .*classes\.txt",
        ),
        (
            make_yolo_files("a", "b")
            | {"f1/train.txt": "a", "f1/val.txt": "b", "f2/train.txt": "b", "f2/val.txt": "a"},
            r"f1/train\.txt and .*f2/train\.txt define different splits",
        ),
        (
            make_yolo_files("day/a", "night/b")
            | {"data.yaml": "train: day\nval: nihgt\nnames: [x]"},
            "its val path contains no image",
        ),
        (
            {
                "a.jpg": None,
                "one.csv": HEADER + "a.jpg,c,1,1,9,9",
                "two.csv": HEADER + "a,c,2,2,9,9",
            },
            r"different annotations in .*one\.csv.* and in .*two\.csv",
        ),
        (
            make_yolo_files(*"abcde") | {"train.txt": "a\nb\nc\nd", "val.txt": "renamed"},
            "its val path contains no image",
        ),
        (
            {"a.jpg": None, "l.csv": HEADER + "x/a.jpg,c,1,1,9,9\ny/a.jpg,c,2,2,9,9"},
            "has different annotations",
        ),
    ],
)
def test_a_conflict_error_names_both_sources(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read_dataset(write_files(tmp_path, files))


def test_a_split_column_disambiguates_equal_file_names(tmp_path):
    rows = f"split,{HEADER}train,a.jpg,c,1,1,9,9\nval,a.jpg,c,2,2,9,9"
    write_files(tmp_path, {"train/a.jpg": None, "val/a.jpg": None, "l.csv": rows})
    assert get_boxes_by_image(read_dataset(tmp_path), tmp_path)["val"] == {
        "val/a": [("c", 2, 2, 9, 9)]
    }


def test_an_explicit_class_list_overrides_the_detected_ones(tmp_path):
    write_files(
        tmp_path,
        make_yolo_files("a") | {"classes.txt": "dog", "obj.names": "cat", "mine.txt": "fox"},
    )
    assert list_named_boxes(read_dataset(tmp_path, names=tmp_path / "mine.txt")) == [
        ("fox", *YOLO_ROW_BOX)
    ]


def test_an_image_called_classes_has_labels_like_any_other(tmp_path):
    dataset = read_dataset(write_files(tmp_path, make_yolo_files("a", "yoga_classes", "train")))
    assert list_named_boxes(dataset) == [("0", *YOLO_ROW_BOX)] * 3


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"cam1/1.jpg": None, "cam2/2.jpg": None}
            | {
                "l.csv": HEADER + "cam1/1.jpg,a,1,1,9,9\ncam2/1.jpg,b,2,2,9,9\ncam2/2.jpg,c,3,3,9,9"
            },
            {"train": {"cam1/1": [("a", 1, 1, 9, 9)], "cam2/2": [("c", 3, 3, 9, 9)]}},
        ),
        (
            make_yolo_files("images/train/1", "images/val/2")
            | {"labels/val/1.txt": "0 .2 .2 .1 .1"},
            {
                "train": {"images/train/1": [("0", *YOLO_ROW_BOX)]},
                "val": {"images/val/2": [("0", *YOLO_ROW_BOX)]},
            },
        ),
        (
            make_yolo_files("images/day/2")
            | {"images/day/1.jpg": None, "labels/night/1.txt": YOLO_ROW},
            {"train": {"images/day/2": [("0", *YOLO_ROW_BOX)], "images/day/1": []}},
        ),
        (
            {"a.jpg": None, "l.csv": HEADER + "a.jpg,a,1,1,9,9\na.png,b,2,2,9,9"},
            {"train": {"a": [("a", 1, 1, 9, 9)]}},
        ),
    ],
)
def test_annotations_of_a_missing_image_are_not_paired_by_stem(tmp_path, files, expected):
    dataset = read_dataset(write_files(tmp_path, files))
    assert get_boxes_by_image(dataset, tmp_path) == expected
    assert len(get_problem_locations(dataset, "labels without an image")) == 1


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("filename,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,c,20,12,48,14,44,36,16,34", None),
        ("image_id,width,height,class,x_center,y_center,w,h\na,64,48,c,32,24,32,24", None),
        ("file,class,xmin,ymin,xmax,ymax,width,height\na.jpg,c,16,12,48,36,32,24", None),
        ("file,class,x,y,w,h\na.jpg,c,16,12,32,24\na.jpg,c,0,0,10,10", None),
        ("file,class,x,y,w,h\na.jpg,c,32,24,32,24\na.jpg,c,59,43,10,10", None),
        ('file,class,bbox\na.jpg,c,"[16.0, 12.0, 32.0, 24.0]"\na.jpg,c,"[0, 30, 9, 9]"', None),
        ("file,class,x,y,w,h\na.jpg,c,16,12,32,24", "file,class,xmin,ymin,w,h"),
        ("c;16;12;48;36;0.9;a.jpg", "class,xmin,ymin,xmax,ymax,_,file"),
    ],
)
def test_the_columns_of_a_table_have_the_one_meaning_that_fits(tmp_path, text, columns):
    write_files(tmp_path, {"a.jpg": None, "l.csv": text})
    assert list_named_boxes(read_dataset(tmp_path, columns=columns and columns.split(",")))[0] == (
        "c",
        *YOLO_ROW_BOX,
    )


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("l.csv", "file,class,x,y,w,h\na.jpg,0,16,12,32,24", "file,class,xmin,ymin,w,h"),
        ("l.csv", "a.jpg,0,16,12,48,36", "filename,class,xmin,ymin,xmax,ymax"),
        ("a.txt", "0 .5 .5 .5 .5 .9", "class,cx,cy,w,h"),
        ("a.txt", "0 .5 .5 .5 .5 .4 .4 .6 .3", "class,cx,cy,w,h"),
        ("a.txt", "0 .5 .5 .75 .75 .25 .25", "class,polygon"),
        ("a.txt", ".5 .5 .5 .5 0", "cx,cy,w,h,class"),
        ("a.txt", "0 16 12 48 36", "class,xmin,ymin,xmax,ymax"),
    ],
)
def test_the_error_for_ambiguous_columns_suggests_a_valid_override(tmp_path, name, text, columns):
    with pytest.raises(DataError) as error:
        read_dataset(write_files(tmp_path, {"a.jpg": None, name: text}))
    assert f"dataset.columns=[{columns}]" in str(error.value)
    assert list_named_boxes(read_dataset(tmp_path, columns=columns.split(","))) == [
        ("0", *YOLO_ROW_BOX)
    ]


@pytest.mark.parametrize(
    "row",
    ["0 .5 .5 .5 .5 .4 .4 2 .6 .3 2", "0 .5 .5 .5 .5 .4 .4 1", "0 .25 .25 .75 .25 .75 .75 .25 .75"],
)
def test_keypoints_and_oriented_boxes_are_distinguished(tmp_path, row):
    assert list_named_boxes(read_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": row}))) == [
        ("0", *YOLO_ROW_BOX)
    ]


def test_xyxy_written_as_xywh_is_an_error(tmp_path):
    rows = [("cat", name, 20, 2 * name + 20, 60) for name in range(20, 24)]
    write_files(tmp_path, {"a.jpg": None, "all.json": make_coco_json({"a": rows})})
    with pytest.raises(DataError, match="4 of 4 boxes are invalid or far outside"):
        read_dataset(tmp_path)
    assert len(get_problem_locations(read_dataset(tmp_path, max_left_out=1), "clipped")) == 4


@pytest.mark.parametrize(
    "invalid_files",
    [
        {f"annotations/gone{n}.xml": make_voc_xml() for n in range(4)},
        {f"images/p{n}.jpg": b"not an image" for n in range(3)},
        {"train.txt": format_lines("p{n}", range(4)), "val.txt": "p4"},
        {"data.yaml": "train: images/p0.jpg\nval: images/p1.jpg"},
    ],
)
def test_exceeding_max_left_out_is_an_error(tmp_path, invalid_files):
    with pytest.raises(DataError, match=r"would be skipped.*dataset\.max_left_out=1"):
        read_dataset(write_files(tmp_path, make_voc_files() | invalid_files))
    assert len(read_dataset(tmp_path, max_left_out=1).problems) >= 3


def test_an_unreadable_directory_is_reported(tmp_path, monkeypatch):
    def fail_to_scan(path, original=os.scandir):  # file modes do not hold for root
        if Path(path).name == "b":
            raise PermissionError(13, "Permission denied", path)
        return original(path)

    write_files(tmp_path, make_yolo_files("a/1", "b/2"))
    monkeypatch.setattr(os, "scandir", fail_to_scan)
    assert get_problem_locations(read_dataset(tmp_path), "cannot be read") == [
        f"{tmp_path}/b (Permission denied)"
    ]


@pytest.mark.parametrize("is_marked", [True, False])
def test_predictions_are_input_only_when_they_are_named(tmp_path, is_marked):
    run = tmp_path / "runs/predict-1"
    if is_marked:
        run.mkdir(parents=True)
        write_output_marker(run)
    write_files(tmp_path, make_yolo_files("a", "b"))
    write_files(run, make_yolo_files("labels/c") | {"detections.jsonl": "", "pictures/c.jpg": None})
    dataset = read_dataset(tmp_path)
    assert get_split_members(dataset, tmp_path) == {"train": ["a", "b"]}
    assert get_problem_locations(dataset, "written by detectors") == [str(run)]
    assert get_split_members(read_dataset(run), run) == {"train": ["labels/c"]}


def test_predictions_within_a_converted_dataset_are_skipped(tmp_path):
    directory = convert(
        write_files(tmp_path / "in", make_yolo_files("a")), "yolo", tmp_path / "out"
    ).folder
    write_output_marker(write_files(directory / "runs/predict-1", make_yolo_files("labels/c")))
    assert get_split_members(read_dataset(directory), directory) == {"train": ["images/train/a"]}


def test_a_run_written_into_the_dataset_does_not_change_it(tmp_path):
    directory = write_files(tmp_path / "set", make_yolo_files("a", "b"))
    with OutputDirectory(directory, "train").replace_outputs() as staging_directory:
        write_files(
            staging_directory,
            {"config.yaml": "names: [fox]", "last.ckpt": "", "train_batch.jpg": None},
        )
    assert not is_output_directory(directory)
    assert get_boxes_by_image(read_dataset(tmp_path), directory) == {
        "train": {name: [("0", *YOLO_ROW_BOX)] for name in "ab"}
    }


def test_a_stem_that_ends_like_an_image_survives_conversion(tmp_path):
    written = convert(
        write_files(tmp_path / "in", make_yolo_files("a.png", "b")), "voc", tmp_path / "out"
    )
    assert get_split_members(read_dataset(written), written.folder) == {
        "train": ["JPEGImages/a.png", "JPEGImages/b"]
    }


def test_the_summary_escapes_control_characters(tmp_path):
    files = make_yolo_files("a") | {"b\x1b[2J\n  ! c.csv": ""}
    dataset = read_dataset(write_files(tmp_path, files))
    assert r"b\x1b[2J\n  ! c.csv" in repr(dataset) and "\x1b" not in dataset.format_summary()


def test_a_repeated_box_is_dropped_and_counted(tmp_path):
    write_files(
        tmp_path,
        make_yolo_files("a", "b") | {"a.txt": YOLO_ROW + "1" + YOLO_ROW[1:] + YOLO_ROW * 2},
    )
    dataset = read_dataset(tmp_path)
    assert [name for name, *_ in list_named_boxes(dataset)] == ["0", "1", "0"]
    assert (
        get_problem_locations(dataset, "repeat") == [f"{tmp_path}/a.jpg (0 at 16, 12, 48, 36)"] * 2
    )


def test_a_class_that_occurs_only_in_validation_is_named(tmp_path):
    files = make_yolo_files("train/a", "val/b") | {
        "val/b.txt": "1" + YOLO_ROW[1:],
        "classes.txt": "cat\ndog",
    }
    assert "dog (only in val)" in read_dataset(write_files(tmp_path, files)).format_summary()


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("left,right", 1),
        ("left_hand,Right Hand,leftEye,rightEye,nose", 2),
        ("turnleft,turnright", 1),
        ("kidney_L,kidney_R", 1),
        ("左手,右手", 1),
        ("left_hand,right_foot,copyright,cleft", 0),
        ("A,L,R,Z", 0),
    ],
)
def test_left_and_right_pairs_are_detected(names, count):
    assert len(find_left_right_pairs(names.split(","))) == count


def test_the_root_may_be_a_descriptor_or_an_annotation_file(tmp_path):
    write_files(
        tmp_path, make_yolo_files("sets/pets/images/day/a", "sets/pets/images/night/b", "other/c")
    )
    text = "path: ../sets/pets\ntrain: images/day\nval: images/night\nnames: [cat]"
    write_files(tmp_path, {"cfg/pets.yaml": text, "cfg/other.yaml": "names: [dog]"})
    assert get_boxes_by_image(
        read_dataset(tmp_path / "cfg/pets.yaml"), tmp_path / "sets/pets/images"
    ) == {
        "train": {"day/a": [("cat", *YOLO_ROW_BOX)]},
        "val": {"night/b": [("cat", *YOLO_ROW_BOX)]},
    }
    files = {
        f"annotations/{name}.json": make_coco_json({"a": [(name, *YOLO_ROW_BOX)]})
        for name in ("cat", "dog")
    }
    write_files(tmp_path / "coco", files | {"images/a.jpg": None})
    assert list_named_boxes(read_dataset(tmp_path / "coco/annotations/dog.json")) == [
        ("dog", *YOLO_ROW_BOX)
    ]
