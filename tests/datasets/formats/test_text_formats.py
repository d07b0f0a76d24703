"""YOLO text, CSV, list files, LabelMe and CVAT, in their common variants."""

import json
import os
import re
from pathlib import Path

import pytest

from detectors.datasets import read_dataset
from detectors.datasets.holdout import ensure_validation_split
from detectors.errors import DataError
from tests.datasets.helpers import write_files
from tests.helpers import list_named_boxes

DOG = [("dog", 16, 12, 48, 36)]
ROW = "1 0.5 0.5 0.5 0.5\n"
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


@pytest.fixture
def read_files(tmp_path):
    """Return a function that writes files and reads them. None is an image; a.jpg by default."""

    def write_and_read(contents, **options):
        write_files(tmp_path, contents if None in contents.values() else {"a.jpg": None} | contents)
        return read_dataset(tmp_path, **options)

    return write_and_read


def make_yolo_contents(rows, names="cat\ndog\n"):
    return {"a.txt": rows, "classes.txt": names}


def make_labelme_contents(*shapes):
    return {"a.json": json.dumps({"shapes": [{"label": "dog"} | shape for shape in shapes]})}


def make_cvat_contents(shape):
    return {"all.xml": f'<annotations><image name="a.jpg">{shape}</image></annotations>'}


@pytest.mark.parametrize(
    "contents",
    [
        make_yolo_contents(
            "\ufeff\r\n1.0000\t0.5  .5 5e-1 0.5 \r\n\r\n", "\ufeffcat\r\ndog \r\n\r\n"
        )
        | {".DS_Store": b"\xff", "._a.txt": b"\xff"},
        make_yolo_contents("1 0,5 0,5 0,5 0,5"),
        make_yolo_contents("1,0.5,0.5,0.5,0.5"),
        make_yolo_contents("1 0.25 0.25 0.75 0.3 0.5 0.75"),
        {"a.txt": ROW, "data.yaml": "nc: 2\nnames: [no, dog]"},
        {"a.txt": ROW, "data.yml": "names:\n  1: dog\n  0: cat"},
        {"a.txt": "1 .5 .5 .5 .5 .1 .1 .9 .9", "data.yaml": "kpt_shape: [2, 2]\nnames: [cat, dog]"},
        {
            "images/x/images/a.b.JPG": None,
            "images/x/labels/a.b.txt": ROW,
            "cfg/obj.names": "cat\ndog",
        },
        {"l.csv": HEADER + "a.jpg,dog,16,12,48,36"},
        {"l.csv": "xmin,xmax,ymin,ymax,Label,Image Name\n16,48,12,36,dog,a.JPG"},
        {
            "l.CSV": "\ufeffsep=;\r\nMy labels\r\n;;\r\nFilename;Class;XMin;YMin;XMax;YMax;;\r\n"
            ";;\r\na.jpg;dog;16,0;12;48;36;;\r\n"
        },
        {"l.tsv": (HEADER * 2 + " a.jpg , dog ,16,12,48,36").replace(",", "\t")},
        {"l.csv": HEADER + 'a,dog,"0,25",0.25,0.75,0.75'},
        {"l.csv": "image,label,x_center,y_center,width,height\na.jpg,dog,0.5,0.5,0.5,0.5"},
        {
            "l.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\n"
            "dog,16,12,32,24,a.jpg"
        },
        {
            "a (1).jpg": None,
            "l.txt": "C:\\my set\\a (1).jpg 16,12,48,36,1\r\n",
            "_classes.txt": "cat\ndog",
        },
        {"l.txt": '\ufeff"a.jpg"\t16, 12, 48, 36, dog'},
        make_labelme_contents({"shape_type": "Rectangle", "points": [[48, 12], [16, 36]]}),
        make_labelme_contents(
            {"points": [[16, 12], [20, 20]], "group_id": 1},
            {"points": [[40, 30], [48, 36]], "group_id": 1},
        ),
        make_cvat_contents(
            '<box label="dog" xtl="20" ytl="8" xbr="44" ybr="40" rotation="90"/><tag label="x"/>'
        ),
        make_cvat_contents('<polygon label="dog" points="16,12;48,20;30,36"/>'),
        make_cvat_contents('<ellipse label="dog" cx="32" cy="24" rx="16" ry="12"/>'),
    ],
)
def test_format_variants_give_the_same_box(read_files, contents):
    assert list_named_boxes(read_files(contents)) == [pytest.approx(DOG[0])]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            make_yolo_contents(ROW + "1 32 24 32 24"),
            r"a\.txt, line 2: YOLO coordinates .* got 32.* pixels",
        ),
        (make_yolo_contents(ROW + "1 0.5 0.5 0.5 0.5 0.9"), r"a\.txt, line 2 has 6 columns"),
        (
            make_yolo_contents("2 0.5 0.5 0.5 0.5"),
            r"a\.txt, line 1: class id 2 has no name in .*classes\.txt",
        ),
        (make_yolo_contents("0.5 0.5 0.5 0.5 1"), "class id must be a non-negative integer"),
        (
            make_yolo_contents(ROW, "口罩\ndog".encode("gbk")),
            r"classes\.txt, line 1: the text is not UTF-8",
        ),
        (make_yolo_contents(ROW.encode("utf-16")), "not UTF-8"),
        (
            make_yolo_contents(ROW) | {"obj.names": "dog\ncat"},
            r"name the classes differently; choose with dataset\.names",
        ),
        ({"a.txt": ROW, "data.yaml": "nc: 3\nnames: [a, b]"}, "nc: 3 but 2 names"),
        (make_yolo_contents(ROW) | {"a.jpg": None, "a.png": None}, "could describe"),
        ({"l.csv": "filename,class,x,y,w,h\na.jpg,dog,1,2,3,4"}, "a corner or a center"),
        ({"l.csv": HEADER + "a.jpg,dog,16,12,,36"}, r"l\.csv, line 2: xmax must be a number"),
        ({"l.csv": HEADER + "a.jpg,dog,16,5,12,48,36"}, "line 2 has 7 cells; expected 6"),
        (
            {"l.csv": HEADER.replace("class", "species") + "a.jpg,dog,1,2,9,9"},
            "no column is named class",
        ),
        (
            {"l.csv": (HEADER + "a.jpg,dog,1.016,12,1.048,36").replace(",", ";")},
            "thousands separator",
        ),
        (
            {"l.csv": (HEADER + "a.jpg,Bär,16,12,48,36").encode("cp1252")},
            "line 2: the text is not UTF-8",
        ),
        ({"l.csv": "a.jpg,1,2,n/a,9,c\na.jpg,1,2,9,9,c"}, "line 1: xmax must be a number"),
        ({"l.csv": "photo,a,b,c,d,kind\na.jpg,1,2,9,9,c"}, "needs a header"),
        ({"l.txt": "a.jpg 1,2,30,40,0 1,2,30"}, "line 1: a box must be"),
        (
            make_labelme_contents({"shape_type": "box", "points": [[1, 2]]}),
            "shape_type 'box' is unknown",
        ),
        (make_labelme_contents({"points": [1, 2]}), "shape 1 must have points"),
        (
            {"all.xml": "<annotations><meta><task/><task/></meta><track/></annotations>"},
            "CVAT for images",
        ),
        ({"notes.txt": "hello"}, "holds no annotations"),
    ],
)
def test_ambiguous_or_invalid_input_raises(read_files, contents, message):
    with pytest.raises(DataError, match=message):
        read_files(contents)


@pytest.mark.parametrize(
    "contents",
    [
        {"l.csv": HEADER + "a.jpg,NA,16,12,48,36\nb.jpg,,,,,\n"},
        {"l.txt": "a.jpg 16,12,48,36,NA\nb.jpg\n"},
        make_yolo_contents(ROW, "cat\nNA") | {"b.txt": ""},
        make_yolo_contents(ROW, "cat\nNA"),
    ],
)
def test_background_images_are_kept_and_na_is_a_class_name(read_files, contents):
    dataset = read_files({"a.jpg": None, "b.jpg": None} | contents)
    assert dataset.splits["train"].offsets.tolist() == [0, 1, 1]
    assert list_named_boxes(dataset) == [("NA", 16, 12, 48, 36)]


def test_similar_class_names_and_unpaired_files_are_reported(read_files):
    dataset = read_files(
        {"a.jpg": None, "b.jpg": None, "c.txt": ROW} | make_yolo_contents(ROW, "Dog\ndog")
    )
    assert dataset.class_names == ["Dog", "dog"]
    assert sorted(
        (kind.split(",")[0], Path(location).name) for kind, location in dataset.problems
    ) == [
        ("class names that differ only in case or spacing", "'Dog' and 'dog'"),
        ("images without labels", "b.jpg"),
        ("labels without an image", "c.txt"),
    ]


def make_yolo_tree(*directories):
    images = {
        f"{directory}/images/{directory}{n}.jpg": None for directory in directories for n in (1, 2)
    }
    return images | {name.replace("images", "labels")[:-3] + "txt": ROW for name in images}


@pytest.mark.parametrize(
    ("directories", "extra", "expected"),
    [
        (
            ["train", "valid"],
            {"data.yaml": "train: ../train/images\nval: ../valid/images"},
            "valid1 valid2",
        ),
        (
            ["day", "night"],
            {"data.yaml": "path: /gone\ntrain: C:\\x\\day\\images\nval: [night]"},
            "night1 night2",
        ),
        (["train", "valid"], {"data.yaml": "train: /gone/a\nval: /gone/b"}, "valid1 valid2"),
        (
            ["day"],
            {"data.yaml": "train: a.txt\nval: b.txt", "a.txt": "./day1.jpg", "b.txt": "./day2.jpg"},
            "day2",
        ),
        (
            ["obj"],
            {
                "obj.names": "a\nb",
                "train.txt": "data/obj/obj2.jpg",
                "valid.txt": "data/obj/obj1.jpg",
            },
            "obj1",
        ),
    ],
)
def test_splits_resolve_despite_stale_paths(read_files, directories, extra, expected):
    extra = {name: text + "\nnames: [a, b]" * name.endswith("yaml") for name, text in extra.items()}
    splits = read_files(make_yolo_tree(*directories) | extra).splits
    assert [Path(path).stem for path in splits["val"].paths] == expected.split()
    assert len(splits["train"]) + len(splits["val"]) == 2 * len(directories)


@pytest.mark.parametrize("val", ["day", "b.txt"])
def test_train_and_val_splits_are_disjoint(read_files, val):
    dataset = read_files(
        make_yolo_tree("day")
        | {"data.yaml": f"train: day\nval: {val}\nnames: [a, b]", "b.txt": "day1.jpg"}
    )
    assert dataset.problems[-1].kind.startswith("images in two splits")
    splits = ensure_validation_split(dataset).splits
    assert (
        len(splits["train"]) == len(splits["val"]) == 1
        and splits["train"].paths != splits["val"].paths
    )


def test_reading_detects_edits_and_writes_nothing(read_files, tmp_path):
    read_files(make_yolo_contents(ROW))
    before, stat = sorted(tmp_path.rglob("*")), (tmp_path / "a.txt").stat()
    (tmp_path / "a.txt").write_text("0" + ROW[1:])
    os.utime(tmp_path / "a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert list_named_boxes(read_dataset(tmp_path))[0][0] == "cat"
    assert sorted(tmp_path.rglob("*")) == before and len(before) == 3


def test_oversized_annotation_file_is_rejected(read_files, monkeypatch):
    monkeypatch.setattr("detectors.datasets.parsing.MAX_STREAMED_BYTES", 50)
    with pytest.raises(DataError, match=r"l\.csv has 79 bytes, over the limit"):
        read_files({"l.csv": HEADER + "a.jpg,dog,16,12,48,36\n" * 2})


def test_memory_error_names_the_annotation_file(read_files, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr("detectors.datasets.formats.csv._parse_row", raise_memory_error)
    with pytest.raises(DataError, match=r"l\.csv is too large for the available memory"):
        read_files({"l.csv": HEADER + "a.jpg,dog,16,12,48,36"})


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1 .5 .5 .5 .5 .9", ["class,cx,cy,w,h", "class,xmin,ymin,w,h", "class,_,cx,cy,w,h"]),
        ("1 .8 .8 .3 .3 .9", ["class,cx,cy,w,h"]),
        ("1 4 5 30 40", ["class,xmin,ymin,xmax,ymax", "class,xmin,ymin,w,h"]),
        ("4 5 30 40 1\n9 6 20 30 0", ["xmin,ymin,xmax,ymax,class", "xmin,ymin,w,h,class"]),
        ("50 4 5 30 40", []),
    ],
)
def test_only_plausible_column_overrides_are_suggested(read_files, rows, expected):
    with pytest.raises(DataError, match=r"a\.txt, line 1") as error:
        read_files(make_yolo_contents(rows))
    assert re.findall(r"dataset\.columns=\[(.*?)\]", str(error.value)) == expected


def test_unknown_numeric_text_is_not_detected_as_yolo(read_files):
    with pytest.raises(DataError, match="holds no annotations"):
        read_files({"a.txt": "20 30 40 25 7 4 9 9 9"})
