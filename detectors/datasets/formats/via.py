"""VGG Image Annotator (VIA) 1 and 2 JSON. Each shape is converted to its bounding box."""

import re
from collections.abc import Iterator
from typing import Any

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    DEFAULT_CLASS_NAME,
    Box,
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    compute_ellipse_bounds,
    parse_class_name,
    parse_float,
    parse_float_fields,
    parse_polygon_bounds,
    parse_xywh_box,
    translate_structure_errors,
)
from detectors.errors import DataError
from detectors.files import read_json
from detectors.problems import Problem, ProblemCode

KEY_PATTERN = re.compile(rb'"(?:shape_attributes|file_attributes|_via_img_metadata)"\s*:')
CLASS_ATTRIBUTE_PATTERN = re.compile(r"(?:class|label|category)(?:_?name)?s?", re.IGNORECASE)
EXPECTED_STRUCTURE = "images with a filename, and regions with shape_attributes"


class ViaFormat(Format):
    """VIA's annotation exports and project files."""

    title = "VIA JSON"

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(KEY_PATTERN.search, ".json")

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> Iterator[ImageRecord]:
        content = read_json(path)
        with translate_structure_errors(path, EXPECTED_STRUCTURE):
            images = [
                (entry["filename"].strip(), _list_values(entry["regions"]))
                for entry in _list_values(content.get("_via_img_metadata", content))
            ]
            class_attribute = _select_class_attribute(
                [region for _, regions in images for region in regions], path
            )
        for index, (name, regions) in enumerate(images, 1):
            objects = []
            for region_index, region in enumerate(regions, 1):
                location = f"image {name}, region {region_index}"
                context = f"{path}, {location}"
                with (
                    annotations.error_collector,
                    translate_structure_errors(context, EXPECTED_STRUCTURE),
                ):
                    if (box := _parse_box(region["shape_attributes"], context)) is None:
                        annotations.problems.append(Problem(ProblemCode.UNSUPPORTED_SHAPE, context))
                        continue
                    for class_name in _parse_class_names(region, class_attribute, context):
                        objects.append(ObjectRecord(class_name, box, location))
            if objects or not regions:
                yield ImageRecord(path, objects, name, f"image {index}")


def _list_values(container: Any) -> list[Any]:
    """Return the items of a list, or the values of a dict, which VIA 1 uses for regions."""
    return list(container.values() if isinstance(container, dict) else container)


def _select_class_attribute(regions: list[Any], path: str) -> str | None:
    """Return the region attribute that holds the class, or None if no attribute has a value."""
    keys = {
        key
        for region in regions
        for key, value in region.get("region_attributes", {}).items()
        if value not in ("", {}, None)
    }
    if len(keys) < 2:
        return next(iter(keys), None)
    if len(class_keys := [key for key in keys if CLASS_ATTRIBUTE_PATTERN.fullmatch(key)]) != 1:
        raise DataError(
            f"{path}: the class could be any of the region attributes {sorted(keys)!r:.200}; "
            'expected exactly one that is named "class" or "label". Rename it in VIA'
        )
    return str(class_keys[0])


def _parse_class_names(region: Any, class_attribute: str | None, context: str) -> list[str]:
    """Return the class of `region`, or each selected option if the attribute is a checkbox."""
    if class_attribute is None:
        return [DEFAULT_CLASS_NAME]
    value = region["region_attributes"].get(class_attribute)
    selected = [key for key in value if value[key]] if isinstance(value, dict) else []
    return [parse_class_name(name, context) for name in selected or [value]]


def _parse_box(shape: dict[str, Any], context: str) -> Box | None:
    """Return the bounding box of `shape`, or None for a point, polyline or unknown shape."""

    def parse_attributes(*keys: str) -> list[float]:
        return parse_float_fields(shape.get, keys, context)

    match shape["name"]:
        case "rect":
            return parse_xywh_box(parse_attributes("x", "y", "width", "height"), context)
        case "polygon":
            return parse_polygon_bounds(shape["all_points_x"], shape["all_points_y"], context)
        case "circle":
            return compute_ellipse_bounds(parse_attributes("cx", "cy", "r", "r"), 0)
        case "ellipse":
            angle = parse_float(shape.get("theta") or 0, "theta", context)
            return compute_ellipse_bounds(parse_attributes("cx", "cy", "rx", "ry"), angle)
    return None
