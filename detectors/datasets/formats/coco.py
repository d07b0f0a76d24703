"""COCO JSON: one file per split, with lists of images, categories and annotations."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    ImageRecord,
    ObjectRecord,
    OutputImagesBySplit,
    ParsedAnnotations,
    WritableFormat,
    compute_rotated_box_bounds,
    parse_bool,
    parse_class_name,
    parse_declared_size,
    parse_float,
    parse_xywh_box,
    round_coordinate,
)
from detectors.datasets.parsing import FILE_PREFIX_BYTES
from detectors.datasets.paths import find_split_in_name, get_file_name, get_file_stem
from detectors.errors import DataError
from detectors.files import read_json, write_json
from detectors.problems import Problem, ProblemCode

SECTION_PATTERN = re.compile(rb'"(?:images|annotations|categories)"\s*:\s*\[')
ENTRY_PATTERN = re.compile(rb'"(?:file_name|image_id|coco_url)"\s*:')
OTHER_TASK_PREFIXES = (
    "captions_",
    "person_keypoints_",
    "panoptic_",
    "stuff_",
    "image_info_",
    "labels_",
)


class CocoFormat(WritableFormat):
    """The COCO object detection format, including Roboflow, CVAT and Label Studio exports."""

    title = "COCO JSON"
    supported_fields = frozenset({"difficult", "crowd", "class order"})
    image_directory = "{split}"

    def find_files(self, file_index: FileIndex) -> list[str]:
        paths = file_index.find_files_by_content(_is_coco_json, ".json")
        instance_files = [path for path in paths if get_file_name(path).startswith("instances_")]
        if not instance_files:
            return paths
        # The COCO download also has caption and keypoint files for the same splits.
        covered_splits = {None, *(find_split_in_name(get_file_stem(x)) for x in instance_files)}
        return instance_files + [
            path
            for path in paths
            if not get_file_name(path).startswith(OTHER_TASK_PREFIXES)
            and find_split_in_name(get_file_stem(path)) not in covered_splits
        ]

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> Iterator[ImageRecord]:
        content = read_json(path, _strip_segmentation)
        images = _index_by_id(content, "images", path)
        if content.get("annotations") is None:
            annotations.problems.append(Problem(ProblemCode.EMPTY_ANNOTATION_FILE, path))
            return
        categories = _index_by_id(content, "categories", path)
        class_names = {
            key: parse_class_name(categories[key].get("name"), f"{path}, category {key}")
            for key in sorted(categories, key=lambda key: (len(key), key))  # numeric order
        }
        # Reversed, so that each entry can be popped and freed once it is parsed.
        entries = _get_section(content, "annotations", path)[::-1]
        del content["annotations"]
        for key in _find_unused_supercategories(categories, entries):
            del class_names[key]
        annotations.class_names += class_names.values()
        annotations.category_ids[path] = {
            name: categories[key]["id"] for key, name in class_names.items()
        }

        objects_by_image: dict[str, list[ObjectRecord]] = {key: [] for key in images}
        for index in range(1, len(entries) + 1):
            entry, location = entries.pop(), f"annotation {index}"
            context = f"{path}, {location}"
            with annotations.error_collector:
                class_name = _lookup_reference(class_names, entry, "category_id", context)
                record = _parse_object(entry, class_name, location, context)
                _lookup_reference(objects_by_image, entry, "image_id", context).append(record)

        # Label Studio declares the stored size, but its boxes follow the EXIF orientation.
        info = content.get("info")
        is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
        for key, entry in images.items():
            context = f"{path}, image {key}"
            if not isinstance(name := entry.get("file_name") or entry.get("coco_url"), str):
                raise DataError(f"{context}: file_name is missing")
            yield ImageRecord(
                path,
                objects_by_image[key],
                name.strip(),
                f"image {key}",
                declared_size=parse_declared_size(entry.get("height"), entry.get("width"), context),
                image_id=entry["id"],
                is_exif_transposed=is_label_studio,
            )

    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        (directory / "annotations").mkdir()
        categories = [{"id": label, "name": name} for label, name in enumerate(class_names, 1)]
        for split, output_images in images_by_split.items():
            images: list[dict[str, Any]] = []
            annotations: list[dict[str, Any]] = []
            for image_id, (image_path, (height, width), objects, _) in enumerate(output_images, 1):
                images.append(
                    {"id": image_id, "file_name": image_path.name, "width": width, "height": height}
                )
                for (x1, y1, x2, y2), label, difficult, crowd, area in objects.tolist():
                    annotation = {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": label + 1,
                        "bbox": [round_coordinate(x) for x in (x1, y1, x2 - x1, y2 - y1)],
                        "area": round_coordinate(area),
                        "iscrowd": int(crowd),
                    }
                    if difficult:
                        annotation["difficult"] = 1
                    annotations.append(annotation)
            content = {
                "info": {},
                "categories": categories,
                "images": images,
                "annotations": annotations,
            }
            write_json(directory / "annotations" / f"instances_{split}.json", content, indent=None)


def _is_coco_json(prefix: bytes) -> bool:
    """Return whether a file `prefix` is COCO JSON. Categories alone (notes.json) do not count."""
    may_have_entries = ENTRY_PATTERN.search(prefix) or len(prefix) >= FILE_PREFIX_BYTES
    is_object = re.match(rb"[^\w\[]*\{", prefix)
    return bool(is_object and SECTION_PATTERN.search(prefix) and may_have_entries)


def _find_unused_supercategories(
    categories: dict[str, dict[str, Any]], annotations: list[dict[str, Any]]
) -> set[str]:
    """Return the ids of unused root categories, such as the project category that Roboflow adds."""
    parent_names = {str(category.get("supercategory")) for category in categories.values()}
    root_ids = {
        key
        for key, category in categories.items()
        if category.get("supercategory") == "none"
        and category["name"] != "none"
        and category["name"] in parent_names
    }
    if not root_ids:
        return set()
    return root_ids - {normalize_id(x.get("category_id")) for x in annotations}


def _parse_object(
    annotation: dict[str, Any], class_name: str, location: str, context: str
) -> ObjectRecord:
    """Parse one entry of the "annotations" section."""
    box, difficult = parse_xywh_box(annotation.get("bbox"), context), annotation.get("difficult")
    if isinstance(attributes := annotation.get("attributes"), dict):  # written by CVAT
        difficult = attributes.get("difficult", difficult)
        if not annotation.get("has_mask"):  # the bbox of a mask is already rotated
            box = compute_rotated_box_bounds(box, attributes.get("rotation"), context)
    return ObjectRecord(
        class_name,
        box,
        location,
        parse_bool(difficult, "difficult", context),
        parse_bool(annotation.get("iscrowd"), "iscrowd", context),
        parse_float(annotation.get("area") or 0, "area", context),
    )


def _strip_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    """Replace the segmentation in `entry`, which takes most of the memory, with a flag."""
    if entry.pop("segmentation", None):
        entry["has_mask"] = True
    return entry


def _get_section(content: Any, section: str, path: str) -> list[dict[str, Any]]:
    """Return the list of objects under the top-level key `section`."""
    entries = content.get(section) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DataError(f'{path}: COCO JSON needs a list of objects under "{section}"')
    return entries


def normalize_id(value: object) -> str:
    """Return one key for an id that is written as 3, 3.0 or "3"."""
    return str(value).removesuffix(".0")


def _index_by_id(content: Any, section: str, path: str) -> dict[str, dict[str, Any]]:
    """Return the entries of `section` by normalized id. Conflicting duplicates are an error."""
    entries: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(_get_section(content, section, path), 1):
        if not isinstance(entry.get("id"), int | float | str):
            raise DataError(f'{path}: entry {index} of "{section}" has no id')
        if entries.setdefault(normalize_id(entry["id"]), entry) != entry:
            raise DataError(f'{path}: two entries of "{section}" have the id {entry["id"]}')
    return entries


def _lookup_reference(
    entries: dict[str, Any], annotation: dict[str, Any], key: str, context: str
) -> Any:
    """Return the value in `entries` for the id `annotation[key]`."""
    if (value := normalize_id(annotation.get(key))) not in entries:
        raise DataError(f"{context}: {key} {value} is not defined in this file; add or correct it")
    return entries[value]
