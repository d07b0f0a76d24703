import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.datasets import read_dataset
from detectors.errors import DataError
from tests.helpers import (
    list_named_boxes,
    make_random_boxes,
    make_voc_xml,
    seed_strategy,
    write_image,
    write_voc,
)

CAT = [("cat", 4, 5, 30, 40)]


@given(seed_strategy, st.lists(st.sampled_from(["cat", "NA", "1", "口罩", "a b"]), max_size=5))
def test_voc_objects_round_trip(seed, names):
    boxes = make_random_boxes(len(names), (47, 63), seed).tolist()
    objects = [(name, *box) for name, box in zip(names, boxes, strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        write_voc(Path(directory), xml=make_voc_xml(objects))
        assert list_named_boxes(read_dataset(directory)) == objects


def test_tags_are_read_by_name_and_parts_are_not_objects(tmp_path):
    xml = """<annotation><object>
        <part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>
        </bndbox></part>
        <bndbox><ymax>40</ymax><xmax>45.7</xmax><ymin>5</ymin><xmin> 4 </xmin></bndbox>
        <name> person </name></object></annotation>"""
    write_voc(tmp_path, xml=xml)
    dataset = read_dataset(tmp_path)
    assert list_named_boxes(dataset) == [("person", 4, 5, 45.7, 40)]
    assert not dataset.splits["train"].objects["difficult"].any()


def test_zero_size_and_stale_filename_are_ignored(tmp_path):
    xml = make_voc_xml(width=0, height=0).replace("<size>", "<filename>other.jpg</filename><size>")
    write_voc(tmp_path, xml=xml)
    write_image(tmp_path / "other.jpg", 10, 10)
    split = read_dataset(tmp_path).splits["train"]
    assert [Path(path).name for path in split.paths] == ["a.jpg"]
    assert split.get_image_size(0) == (48, 64)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + make_voc_xml().replace("\n", "\r\n").encode(),
        ('\n\n<?xml version="1.0"?>' + make_voc_xml()).encode(),
        ('<?xml version="1.0" encoding="utf-16"?>' + make_voc_xml()).encode("utf-16"),
        ('<?xml version="1.0" encoding="GBK"?><!--猫-->' + make_voc_xml()).encode("gbk"),
        make_voc_xml([("cat", "4,0", "5,00", 30, 40)]).encode(),
    ],
)
def test_encodings_and_decimal_commas_give_the_same_boxes(tmp_path, content):
    write_voc(tmp_path, xml=content)
    assert list_named_boxes(read_dataset(tmp_path)) == CAT


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (
            make_voc_xml(width=640, height=480),
            r"a\.xml is for an image of 640 x 480, but .* is 64 x 48",
        ),
        (make_voc_xml()[:-20], r"a\.xml is not valid XML: .*line 3"),
        (make_voc_xml([("cat", "four", 5, 30, 40)]), r"a\.xml, object 1: xmin must be a number"),
        (make_voc_xml([("cat", "nan", 5, 30, 40)]), "xmin must be a number"),
        (make_voc_xml([("cat", "1,234", 5, 30, 40)]), "could be 1234 or 1.234"),
        (make_voc_xml([("", 4, 5, 30, 40)]), "class name is missing"),
        (make_voc_xml([("cat", 0.1, 0.1, 0.5, 0.5)]), "boxes in 0..1 where pixels are expected"),
        (make_voc_xml([("口罩", 4, 5, 30, 40)]).encode("gbk"), "save it as UTF-8"),
        ('<!DOCTYPE a [<!ENTITY e "x">]>' + make_voc_xml(), "declares XML entities"),
    ],
)
def test_invalid_annotation_error_names_file_and_cause(tmp_path, xml, message):
    write_voc(tmp_path, xml=xml)
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path)


def test_invalid_boxes_are_reported_and_valid_boxes_kept(tmp_path):
    invalid_boxes = [("cat", 60, 5, 65, 40), ("cat", 9, 9, 9, 20), ("cat", 30, 5, 4, 40)]
    write_voc(tmp_path, xml=make_voc_xml(CAT + invalid_boxes))
    (tmp_path / "orphan.xml").write_text(make_voc_xml())
    write_image(tmp_path / "unlabelled.png")
    dataset = read_dataset(tmp_path)
    assert list_named_boxes(dataset) == [*CAT, ("cat", 60, 5, 64, 40)]
    assert sorted(problem.kind for problem in dataset.problems) == [
        "boxes that overhang their image, clipped",
        "boxes with swapped corners, left out",
        "boxes without area, left out",
        "images without labels, left out",
        "labels without an image, left out",
    ]


def test_duplicate_stems_pair_within_their_split_directory(tmp_path):
    for split, name in (("train", "cat"), ("Valid", "dog")):
        write_image(tmp_path / "images" / split / "1.JPG")
        (tmp_path / "labels" / split).mkdir(parents=True)
        (tmp_path / "labels" / split / "1.xml").write_text(make_voc_xml([(name, 4, 5, 30, 40)]))
    dataset = read_dataset(tmp_path)
    assert Path(dataset.splits["val"].paths[0]).parent.name == "Valid"
    assert list_named_boxes(dataset, "val")[0][0] == "dog"


def test_ambiguous_image_error_names_both_candidates(tmp_path):
    write_voc(tmp_path)
    write_image(tmp_path / "a.png")
    with pytest.raises(DataError, match=r"could describe .*a\.jpg or .*a\.png"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "image_counts", "box_count"),
    [
        ("bccd", {"train": 205, "val": 87, "test": 72}, 4886),
        ("facemask", {"train": 682, "val": 171}, 4072),
        ("raccoon", {"train": 160, "test": 40}, 217),
        ("coco_val80", {"val": 80}, 815),
    ],
)
def test_real_datasets_match_published_counts(test_data_directory, name, image_counts, box_count):
    splits = read_dataset(test_data_directory / "data" / name).splits
    assert {name: len(split) for name, split in splits.items()} == image_counts
    assert sum(len(split.objects) for split in splits.values()) == box_count
