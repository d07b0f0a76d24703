"""Write small datasets in each annotation format. Images are 64 x 48."""

import csv
import io
import json
import os
from functools import cache

from PIL import Image

from tests.helpers import make_voc_xml

YOLO_ROW = "0 .5 .5 .5 .5\n"
YOLO_ROW_BOX = 16, 12, 48, 36  # of YOLO_ROW


@cache
def encode_gray_image(suffix):
    Image.new("RGB", (64, 48), "grey").save(file := io.BytesIO(), suffix)
    return file.getvalue()


def write_files(root, files):
    """Write `files` (path to content) under `root`. None is an image; a list or dict is JSON."""
    for name, content in files.items():
        if content is None:
            content = encode_gray_image("PNG" if name.endswith("png") else "JPEG")
        elif isinstance(content, list | dict):
            content = json.dumps(content)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def make_yolo_files(*stems):
    images = {f"{stem}.jpg": None for stem in stems}
    return images | {f"{stem.replace('images', 'labels')}.txt": YOLO_ROW for stem in stems}


def get_boxes_by_image(dataset, root):
    """Return each image's (class, x1, y1, x2, y2) rows, by split and by path without suffix."""
    return {
        name: {
            os.path.relpath(path, root).rpartition(".")[0]: [
                (dataset.class_names[item["label"]], *item["box"].round(2).tolist())
                for item in split.get_objects(index)
            ]
            for index, path in enumerate(split.paths)
        }
        for name, split in dataset.splits.items()
    }


def get_split_members(dataset, root):
    return {name: sorted(images) for name, images in get_boxes_by_image(dataset, root).items()}


def get_problem_locations(dataset, kind):
    return [problem.where for problem in dataset.problems if kind in problem.kind]


def make_coco_json(images, classes=("cat", "dog"), **extra_fields):
    rows = [(index, row) for index, rows in enumerate(images.values()) for row in rows]
    return extra_fields | {
        "images": [
            {"id": index, "file_name": f"{stem}.jpg", "width": 64, "height": 48}
            for index, stem in enumerate(images)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
        "annotations": [
            {"image_id": i, "category_id": classes.index(name), "bbox": [x, y, x2 - x, y2 - y]}
            for i, (name, x, y, x2, y2) in rows
        ],
    }


def make_label_studio_region(name, x1, y1, x2, y2, **extra_fields):
    percentages = {
        "x": x1 / 0.64,
        "y": y1 / 0.48,
        "width": (x2 - x1) / 0.64,
        "height": (y2 - y1) / 0.48,
    }
    return (
        percentages
        | {"rectanglelabels": [name], "original_width": 64, "original_height": 48}
        | extra_fields
    )


def make_label_studio_task(image, *annotations):
    entries = [
        {"result": [{"value": x} for x in regions], "created_at": f"2024-01-0{day}", "lead_time": 1}
        for day, regions in enumerate(annotations, 1)
    ]
    return {"data": {"image": image}, "annotations": entries}


def format_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def _format_yolo(rows):
    return "".join(
        f"{int(name == 'dog')} {(x1 + x2) / 128} {(y1 + y2) / 96} {(x2 - x1) / 64} "
        f"{(y2 - y1) / 48}\n"
        for name, x1, y1, x2, y2 in rows
    )


def _format_labelme(rows):
    shapes = [
        {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
        for name, *box in rows
    ]
    return {"shapes": shapes, "imageHeight": 48, "imageWidth": 64}


def _format_kitti(rows):
    return "".join("{} 0 0 0 {} {} {} {} 0 0 0 0 0 0 0\n".format(*row) for row in rows)


def _format_cvat(images):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}" rotation="0"/>'.format
    entries = (
        f'<image name="{stem}.jpg" width="64" height="48">{"".join(box(*x) for x in rows)}</image>'
        for stem, rows in images.items()
    )
    return f"<annotations>{''.join(entries)}</annotations>"


def _format_create_ml(images):
    def make_annotation(name, x1, y1, x2, y2):
        center = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2}
        return {"label": name, "coordinates": center | {"width": x2 - x1, "height": y2 - y1}}

    return [
        {"image": f"{stem}.jpg", "annotations": [make_annotation(*row) for row in rows]}
        for stem, rows in images.items()
    ]


def _format_csv_annotations(images):
    rows = [(f"{stem}.jpg", *row) for stem, rows in images.items() for row in rows or [()]]
    return format_csv([("filename", "class", "xmin", "ymin", "xmax", "ymax"), *rows])


def _format_line_list(images):
    return "".join(
        " ".join([f"{stem}.jpg", *("{1},{2},{3},{4},{0}".format(*row) for row in rows)]) + "\n"
        for stem, rows in images.items()
    )


def _format_label_studio(images):
    return [
        make_label_studio_task(
            f"/data/upload/1/{x}.jpg", [make_label_studio_region(*row) for row in rows]
        )
        for x, rows in images.items()
    ]


def _format_dota(rows):
    lines = ("{1} {2} {3} {2} {3} {4} {1} {4} {0} 0\n".format(*row) for row in rows)
    return "imagesource:GoogleEarth\ngsd:0.1\n" + "".join(lines)


def make_supervisely_json(rows=(), other_objects=()):
    objects = [
        {
            "classTitle": name,
            "geometryType": "rectangle",
            "points": {"exterior": [box[:2], box[2:]]},
        }
        for name, *box in rows
    ]
    return {"size": {"height": 48, "width": 64}, "objects": [*objects, *other_objects]}


def _format_via(images):
    def make_region(name, x1, y1, x2, y2):
        shape = {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
        return {"shape_attributes": shape, "region_attributes": {"animal": name}}

    return {
        f"{stem}.jpg123": {
            "filename": f"{stem}.jpg",
            "regions": [make_region(*row) for row in rows],
        }
        for stem, rows in images.items()
    }


def _format_huggingface(images):
    lines = []
    for stem, rows in images.items():
        boxes = [[x1, y1, x2 - x1, y2 - y1] for _, x1, y1, x2, y2 in rows]
        objects = {"bbox": boxes, "category": [row[0] for row in rows]}
        lines.append(json.dumps({"file_name": f"{stem}.jpg", "objects": objects}))
    return "\n".join(lines)


PER_IMAGE_FORMATS = {
    "voc": ("xml", make_voc_xml),
    "yolo": ("txt", _format_yolo),
    "labelme": ("json", _format_labelme),
    "kitti": ("txt", _format_kitti),
    "dota": ("txt", _format_dota),
    "supervisely": ("jpg.json", make_supervisely_json),
}
PER_SPLIT_FORMATS = {
    "coco": ("json", make_coco_json),
    "csv": ("csv", _format_csv_annotations),
    "list": ("txt", _format_line_list),
    "cvat": ("xml", _format_cvat),
    "create_ml": ("json", _format_create_ml),
    "label_studio": ("json", _format_label_studio),
    "via": ("json", _format_via),
    "huggingface": ("jsonl", _format_huggingface),
}
# VisDrone and MOT have fixed class names and directories, and their own tests.
GENERIC_FORMATS = [*PER_IMAGE_FORMATS, *PER_SPLIT_FORMATS]


def write_annotated_dataset(layout, root, splits, images="images/{}", labels="labels/{}"):
    """Write `splits` (split to stem to boxes); `images` and `labels` are directory templates."""
    files = {"classes.txt": "cat\ndog\n"} if layout == "yolo" else {}
    for split, rows_by_stem in splits.items():
        files |= {f"{images.format(split)}/{stem}.jpg": None for stem in rows_by_stem}
        if layout in PER_IMAGE_FORMATS:
            suffix, write = PER_IMAGE_FORMATS[layout]
            directory = labels.format(split)
            files |= {
                f"{directory}/{stem}.{suffix}": write(rows) for stem, rows in rows_by_stem.items()
            }
        else:
            suffix, write = PER_SPLIT_FORMATS[layout]
            files[f"{labels.format(split)}.{suffix}"] = write(rows_by_stem)
    return write_files(root, files)
