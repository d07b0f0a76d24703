"""Datasets exported by Label Studio, CVAT, Roboflow and other tools."""

import base64
import io
import json
import math
import zlib

import pytest
from PIL import Image

from detectors.datasets import read_dataset
from detectors.errors import DataError
from tests.datasets.helpers import (
    YOLO_ROW_BOX,
    format_csv,
    get_boxes_by_image,
    get_problem_locations,
    make_coco_json,
    make_label_studio_region,
    make_label_studio_task,
    make_supervisely_json,
    make_yolo_files,
    write_files,
)
from tests.helpers import list_named_boxes, make_voc_xml

CAT = "cat", *YOLO_ROW_BOX
TALL = "cat", 20, 8, 44, 40  # YOLO_ROW_BOX before a 90-degree rotation about its center
UPLOADED = "/data/upload/3/0a1b2c3d-a.jpg"
ROTATION = (
    "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
)


def make_rotated_coco_json():
    content = make_coco_json({"a": [TALL]})
    content["annotations"][0] |= {"segmentation": [], "attributes": {"rotation": 90.0}}
    return content


def make_task_with_separate_labels(shape):
    """Return a task whose shape and labels are two results, as separate Rectangle tags give."""
    content = make_label_studio_task(UPLOADED, [shape, shape | {"labels": ["cat"]}])
    for result in content["annotations"][0]["result"]:
        result["id"] = "x"
    return content


@pytest.mark.parametrize(
    "files",
    [
        {
            "p.json": [
                make_label_studio_task(UPLOADED, [make_label_studio_region(*CAT)])
                | {"predictions": [{"result": [make_label_studio_region(*TALL)]}]}
            ]
        },
        {
            "p.json": [
                make_label_studio_task(
                    "/data/local-files/?d=my%20photos/a.jpg", [make_label_studio_region(*CAT)]
                )
            ]
        },
        {
            "p.json": [
                make_label_studio_task(
                    UPLOADED, [make_label_studio_region("cat", 48, 12, 72, 44, rotation=90)]
                )
            ]
        },
        {
            "p.json": [
                make_task_with_separate_labels(make_label_studio_region(*CAT, rectanglelabels=None))
            ]
        },
        {
            "p.json": [
                make_label_studio_task(
                    UPLOADED, [{"points": [[25, 25], [75, 30], [50, 75]], "polygonlabels": ["cat"]}]
                )
            ]
        },
        {
            "p.json": [
                {
                    "image": UPLOADED,
                    "id": 1,
                    "label": [make_label_studio_region(*CAT)],
                    "annotation_id": 1,
                }
            ]
        },
        {
            "p.csv": format_csv(
                [
                    ["annotation_id", "image", "label"],
                    [1, UPLOADED, json.dumps([make_label_studio_region(*CAT)])],
                ]
            )
        },
        {
            "p.csv": "My export\n"
            + format_csv(
                [["image", "label"], [UPLOADED, json.dumps([make_label_studio_region(*CAT)])]]
            )
        },
        {
            "p.json": [
                make_label_studio_task(
                    "/storage-data/uploaded/?filepath=upload/3/0a1b2c3d-a.jpg",
                    [make_label_studio_region(*CAT)],
                )
            ]
        },
        {"instances_default.json": make_rotated_coco_json()},
        {"a.xml": make_voc_xml([TALL]).replace("</object>", f"{ROTATION}</object>")},
        {"annotations.csv": "a.jpg,16,12,48,36,cat\n", "classes.csv": "cat,0\n"},
        {"a.txt": "cat 0.00 0 -1.58 16.00 12.00 48.00 36.00 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59"}
        | {"calib/a.txt": "P0: 7.07e+02 0 6.04e+02 0 0 7.07e+02 1.8e+02 0 0 0 1 0"},
        {
            "all.json": [
                {
                    "imagefilename": "a.jpg",
                    "annotation": [
                        {
                            "label": "cat",
                            "coordinates": {"x": 32, "y": 24, "width": 32, "height": 24},
                        }
                    ],
                }
            ]
        },
        {
            "boxes.csv": "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\n"
            "a,xclick,/m/01yrx,1,0.25,0.75,0.25,0.75",
            "class-descriptions-boxable.csv": "/m/011k07,Tortoise\n/m/01yrx,cat\n",
        },
    ],
)
def test_tool_exports_give_the_same_box(tmp_path, files):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None} | files))
    assert get_boxes_by_image(dataset, tmp_path) == {"train": {"a": [CAT]}}
    assert not set(dataset.class_names) - {"cat", "dog"}


def test_label_studio_notes_file_is_not_parsed_as_coco(tmp_path):
    notes = {"categories": [{"id": 0, "name": "cat"}], "info": {"contributor": "Label Studio"}}
    dataset = read_dataset(
        write_files(
            tmp_path, make_yolo_files("images/a") | {"classes.txt": "cat", "notes.json": notes}
        )
    )
    assert list_named_boxes(dataset) == [CAT] and not dataset.problems


def test_label_studio_category_ids_come_from_its_notes_file(tmp_path):
    notes = {"categories": [{"id": "1", "name": "dog"}, {"id": "0", "name": "cat"}]}
    files = make_yolo_files("images/a") | {"classes.txt": "dog\ncat", "notes.json": notes}
    assert list_named_boxes(read_dataset(write_files(tmp_path, files))) == [CAT]
    write_files(tmp_path, {"classes.txt": "dog\nbird"})
    with pytest.raises(DataError, match="name the classes differently"):
        read_dataset(tmp_path)


def test_label_studio_uses_the_last_submitted_annotation(tmp_path):
    skipped = make_label_studio_task("c.jpg", [])
    skipped["annotations"][0]["was_cancelled"] = True
    tasks = [
        make_label_studio_task(
            "a.jpg", [make_label_studio_region(*TALL)], [make_label_studio_region(*CAT)]
        ),
        make_label_studio_task("b.jpg", []),
        skipped,
        make_label_studio_task("d.jpg"),
    ]
    dataset = read_dataset(
        write_files(tmp_path, {f"{x}.jpg": None for x in "abcd"} | {"p.json": tasks})
    )
    assert get_boxes_by_image(dataset, tmp_path) == {"train": {"a": [CAT], "b": []}}
    assert (
        len(get_problem_locations(dataset, "a later one")) == 1
        and len(get_problem_locations(dataset, "without labels")) == 2
    )


@pytest.mark.parametrize(
    ("contributor", "box"), [("Label Studio", (30, 200, 90, 280)), ("", (20, 30, 100, 90))]
)
def test_label_studio_boxes_follow_exif_orientation(tmp_path, contributor, box):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (400, 300)).save(tmp_path / "a.jpg", exif=exif)
    content = make_coco_json({"a": [("cat", 30, 200, 90, 280)]}, info={"contributor": contributor})
    content["images"][0] |= {"width": 400, "height": 300}
    assert list_named_boxes(read_dataset(write_files(tmp_path, {"result.json": content}))) == [
        ("cat", *box)
    ]


def test_cvat_subsets_map_to_splits_and_directories(tmp_path):
    images = "".join(
        f'<image id="{x}" name="a.jpg" subset="{subset}">'
        f'<box label="cat" xtl="{x}" ytl="1" xbr="9" ybr="9"/></image>'
        for x, subset in enumerate(["Train", "Validation", "default"])
    )
    files = {f"images/{subset}/a.jpg": None for subset in ("Train", "Validation", "default")}
    write_files(tmp_path, files | {"annotations.xml": f"<annotations>{images}</annotations>"})
    assert get_boxes_by_image(read_dataset(tmp_path), tmp_path / "images") == {
        "train": {"Train/a": [("cat", 0, 1, 9, 9)], "default/a": [("cat", 2, 1, 9, 9)]},
        "val": {"Validation/a": [("cat", 1, 1, 9, 9)]},
    }


def test_cvat_tracks_are_interpolated_between_keyframes(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="{}" ytl="1" xbr="30" ybr="9"/>'.format
    meta = "<meta><task><start_frame>0</start_frame><stop_frame>4</stop_frame></task></meta>"
    track = f'<track id="0" label="cat">{box(1, 0, 10)}{box(3, 0, 20)}{box(4, 1, 20)}</track>'
    xml = f"<annotations>{meta}{track}</annotations>"
    write_files(
        tmp_path, {f"images/frame_{n:06}.PNG": None for n in range(5)} | {"annotations.xml": xml}
    )
    rows_by_frame = get_boxes_by_image(read_dataset(tmp_path), tmp_path)["train"].values()
    assert [[x1 for _, x1, *_ in rows] for rows in rows_by_frame] == [[], [10], [15], [20], []]


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_roboflow_parent_category_is_dropped(tmp_path, parent):
    content = make_coco_json({"a": [("dog", *YOLO_ROW_BOX)]}, ("", "cat", "dog"))
    for category in content["categories"]:
        category["supercategory"] = parent
    content["categories"][0] |= {"name": parent, "supercategory": "none"}
    dataset = read_dataset(
        write_files(tmp_path, {"train/a.jpg": None, "train/_annotations.coco.json": content})
    )
    assert dataset.class_names == ["cat", "dog"]
    assert dataset.splits["train"].category_ids == {"cat": 1, "dog": 2}


@pytest.mark.parametrize("reserved_label", ["__ignore__", "_background_"])
def test_labelme_reserved_labels_are_not_classes(tmp_path, reserved_label):
    shapes = [
        {"label": name, "points": [YOLO_ROW_BOX[:2], YOLO_ROW_BOX[2:]]}
        for name in (reserved_label, "cat")
    ]
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None, "a.json": {"shapes": shapes}}))
    assert dataset.class_names == ["cat"] and list_named_boxes(dataset) == [CAT]
    assert get_problem_locations(dataset, reserved_label) == [f"{tmp_path}/a.json, shape 1"]


@pytest.mark.parametrize("has_key", [True, False])
def test_test_split_without_annotations_is_skipped(tmp_path, has_key):
    test = make_coco_json({"b": []})
    if not has_key:
        del test["annotations"]
    files = {
        "a.jpg": None,
        "b.jpg": None,
        "train.json": make_coco_json({"a": [CAT]}),
        "test.json": test,
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert list(dataset.splits) == ["train"] and get_problem_locations(dataset, "left out")[
        -1
    ].endswith("b.jpg")


def make_cvat_tracks(mode, frames):
    boxes = "".join(f'<box frame="{n}" xtl="1" ytl="1" xbr="9" ybr="9"/>' for n in frames)
    meta = f"<meta><task><mode>{mode}</mode><stop_frame>4</stop_frame></task></meta>"
    return f'<annotations>{meta}<track label="cat">{boxes}</track></annotations>'


@pytest.mark.parametrize("mode", ["annotation", "interpolation"])
def test_cvat_tracks_are_rejected_for_images_numbered_from_one(tmp_path, mode):
    images = {f"frame_{n:06}.jpg": None for n in range(1, 6)}
    write_files(tmp_path, images | {"all.xml": make_cvat_tracks(mode, range(5))})
    with pytest.raises(DataError, match="CVAT for images"):
        read_dataset(tmp_path)


def test_cvat_deleted_frames_are_not_missing_images(tmp_path):
    images = {f"frame_{n:06}.jpg": None for n in (0, 2, 3)}
    write_files(tmp_path, images | {"all.xml": make_cvat_tracks("interpolation", [0, 2])})
    dataset = read_dataset(tmp_path)
    assert dataset.splits["train"].offsets.tolist() == [0, 1, 2, 2] and not dataset.problems


def test_cvat_frame_with_only_unsupported_tracks_is_not_background(tmp_path):
    points = '<points frame="0"/><points frame="1"/><points frame="2" outside="1"/>'
    labels = "".join(
        f"<label><name>{name}</name><type>{label_type}</type></label>"
        for name, label_type in [("nose", "points"), ("night", "tag"), ("cat", "any")]
    )
    xml = make_cvat_tracks("interpolation", [0])
    xml = xml.replace("</track>", f'</track><track label="nose">{points}</track>')
    xml = xml.replace("</mode>", f"</mode><labels>{labels}</labels>")
    images = {f"frame_{n:06}.jpg": None for n in range(3)}
    dataset = read_dataset(write_files(tmp_path, images | {"all.xml": xml}))
    assert dataset.class_names == ["cat"]
    assert get_boxes_by_image(dataset, tmp_path) == {
        "train": {"frame_000000": [("cat", 1, 1, 9, 9)], "frame_000002": []}
    }


@pytest.mark.parametrize(
    "region",
    [
        {"vertices": [{"x": 1, "y": 1}], "closed": True, "vectorlabels": ["cat"]},
        {"imageDataURL": "data:image/png;base64,AA", "bitmasklabels": ["cat"]},
        {"rle": [0, 1], "brushlabels": ["cat"]},
        {"mesh": [1], "futurelabels": ["cat"]},
    ],
)
def test_label_studio_unsupported_regions_are_counted_and_are_not_background(tmp_path, region):
    tasks = [
        make_label_studio_task("a.jpg", [make_label_studio_region(*CAT)]),
        make_label_studio_task("b.jpg", [region]),
    ]
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "p.json": tasks}))
    assert get_boxes_by_image(dataset, tmp_path) == {"train": {"a": [CAT]}}
    assert f"{tmp_path}/p.json, task 2, region 1" in [x.where for x in dataset.problems]


@pytest.mark.parametrize(
    ("data", "target", "expected"),
    [
        ({"images": ["a.jpg", "b.jpg"]}, {"item_index": 1}, {"a": [], "b": [CAT]}),
        ({"image": "a.jpg", "right": "b.jpg"}, {"to_name": "right"}, {"b": [CAT]}),
        ({"left": "a.jpg", "right": "b.jpg"}, {"to_name": "other"}, None),
    ],
)
def test_label_studio_regions_go_to_their_own_image(tmp_path, data, target, expected):
    task = make_label_studio_task("", [make_label_studio_region(*CAT)]) | {"data": data}
    task["annotations"][0]["result"][0] |= target
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "p.json": [task]})
    if expected is None:
        with pytest.raises(DataError, match="has several images"):
            read_dataset(tmp_path)
    else:
        assert get_boxes_by_image(read_dataset(tmp_path), tmp_path) == {"train": expected}


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio_regions_of_a_second_image_never_go_to_the_first(tmp_path, is_minimal):
    tasks, region = [], make_label_studio_region(*CAT)
    for index, target in enumerate(["first", "second"]):
        data = {"image": f"a{index}.jpg", "other": f"b{index}.jpg"}
        task = make_label_studio_task("", [region]) | {"data": data}
        task["annotations"][0]["result"][0]["to_name"] = target
        tasks.append(data | {target: [region]} if is_minimal else task)
    images = dict.fromkeys(["a0.jpg", "a1.jpg", "b0.jpg", "b1.jpg"])
    with pytest.raises(DataError, match="has several images"):
        read_dataset(write_files(tmp_path, images | {"p.json": tasks}))


def make_via_json(shape, attributes):
    region = {"shape_attributes": shape, "region_attributes": attributes}
    return {"_via_img_metadata": {"a": {"filename": "a.jpg", "regions": {"0": region}}}}


def make_bitmap_object(compress):
    Image.new("1", (32, 24), 1).save(file := io.BytesIO(), "PNG")
    bitmap = {"origin": [16, 12], "data": base64.b64encode(compress(file.getvalue())).decode()}
    return {"classTitle": "cat", "geometryType": "bitmap", "bitmap": bitmap}


VIA_POLYGON = {"name": "polygon", "all_points_x": [16, 48, 30], "all_points_y": [12, 20, 36]}
VIA_ELLIPSE = {"name": "ellipse", "cx": 32, "cy": 24, "rx": 12, "ry": 16, "theta": math.pi / 2}


@pytest.mark.parametrize(
    "files",
    [
        {"via.json": make_via_json(VIA_POLYGON, {"label": "cat", "quality": "good"})},
        {"via.json": make_via_json(VIA_ELLIPSE, {"type": {"cat": True, "dog": False}})},
        {"ann/a.jpg.json": make_supervisely_json([], [make_bitmap_object(zlib.compress)])},
        {"ann/a.jpg.json": make_supervisely_json([], [make_bitmap_object(bytes)])},
        {"labelTxt/a.txt": "gsd:null\n32.0 12 48 24 32 36 16 24 cat"},
        {
            "metadata.jsonl": '{"file_name": "a.jpg", "objects": {"bbox": [[16, 12, 32, 24]], '
            '"categories": [0]}}',
            "classes.txt": "cat",
        },
        {
            "metadata.jsonl": '{"file_name":"a.jpg","objects":'
            '[{"bbox":[16,12,32,24],"label":"cat"}]}'
        },
    ],
)
def test_shapes_are_converted_to_their_bounding_box(tmp_path, files):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None} | files))
    assert get_boxes_by_image(dataset, tmp_path) == {"train": {"a": [CAT]}}


def test_via_ambiguous_class_attribute_raises(tmp_path):
    content = make_via_json(VIA_POLYGON, {"animal": "cat", "color": "red"})
    with pytest.raises(DataError, match=r"region attributes \['animal', 'color'\]"):
        read_dataset(write_files(tmp_path, {"a.jpg": None, "via.json": content}))


def test_supervisely_image_with_only_points_is_not_background(tmp_path):
    point = {"classTitle": "cat", "geometryType": "point", "points": {"exterior": [[1, 2]]}}
    files = {"day/img/a.jpg": None, "day/ann/a.jpg.json": make_supervisely_json([CAT])}
    files |= {"day/img/b.jpg": None, "day/ann/b.jpg.json": make_supervisely_json([], [point])}
    dataset = read_dataset(write_files(tmp_path, files))
    assert get_boxes_by_image(dataset, tmp_path) == {"train": {"day/img/a": [CAT]}}
    assert len(get_problem_locations(dataset, "have no box")) == 1


def test_supervisely_project_file_sets_the_class_order(tmp_path):
    shapes = {"zebra": "polygon", "nose": "point", "cat": "rectangle"}
    meta = {"classes": [{"title": name, "shape": shape} for name, shape in shapes.items()]}
    files = {"day/img/a.jpg": None, "day/ann/a.jpg.json": make_supervisely_json([CAT])}
    dataset = read_dataset(write_files(tmp_path, files | {"meta.json": meta}))
    assert dataset.class_names == ["zebra", "cat"] and not dataset.problems
