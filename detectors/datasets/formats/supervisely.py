"""Supervisely JSON: ann/NAME.json for each img/NAME. Each shape gives its bounding box."""

import base64
import re
import struct
import zlib
from typing import Any

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Box,
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    parse_class_name,
    parse_declared_size,
    parse_polygon_bounds,
    parse_xywh_box,
    translate_structure_errors,
)
from detectors.datasets.paths import get_file_name, get_parent_directory, is_within
from detectors.errors import DataError
from detectors.files import read_json
from detectors.problems import Problem, ProblemCode

KEY_PATTERN = re.compile(
    rb'.*"classtitle"\s*:|(?=.*"size"\s*:\s*\{).*"objects"\s*:\s*\[\s*\]', re.DOTALL
)
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_HEADER = struct.Struct(">8s8xII")  # signature, width, height
BOX_SHAPES = "rectangle", "polygon", "bitmap", "alpha_mask", "any"
EXPECTED_STRUCTURE = "a size, and objects with a classTitle and points or a bitmap"


class SuperviselyFormat(Format):
    """Supervisely image projects, with rectangles, polygons and bitmaps."""

    title = "Supervisely JSON"
    has_file_per_image = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(KEY_PATTERN.match, ".json", per_image=True)

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        if path == annotations.files[0] and annotations.file_index:
            _read_project_classes(annotations, annotations.file_index)
        content = read_json(path)
        objects = []
        with translate_structure_errors(path, EXPECTED_STRUCTURE):
            size = parse_declared_size(content["size"]["height"], content["size"]["width"], path)
            for index, entry in enumerate(content["objects"], 1):
                location = f"object {index}"
                context = f"{path}, {location}"
                if (box := _parse_box(entry, context)) is None:
                    annotations.problems.append(Problem(ProblemCode.UNSUPPORTED_SHAPE, context))
                    continue
                name = parse_class_name(entry["classTitle"], context)
                objects.append(ObjectRecord(name, box, location))
        if content["objects"] and not objects:
            return []
        return [ImageRecord(path, objects, declared_size=size)]


def _read_project_classes(annotations: ParsedAnnotations, file_index: FileIndex) -> None:
    """Declare the classes of each meta.json above the annotation files, if they can have a box."""
    for path in file_index.list_files(".json"):
        if get_file_name(path) == "meta.json" and any(
            is_within(file, get_parent_directory(path)) for file in annotations.files
        ):
            file_index.used_files.add(path)
            expected = "classes, each with a title and a shape"
            with annotations.error_collector, translate_structure_errors(path, expected):
                annotations.class_names += [
                    parse_class_name(entry["title"], path)
                    for entry in read_json(path).get("classes", [])
                    if entry["shape"] in BOX_SHAPES
                ]


def _parse_box(entry: dict[str, Any], context: str) -> Box | None:
    """Return the bounding box of `entry`, or None for a point, line or unknown geometry."""
    match entry["geometryType"]:
        case "rectangle" | "polygon":
            xs, ys = zip(*entry["points"]["exterior"], strict=True)
            return parse_polygon_bounds(xs, ys, context)
        case "bitmap" | "alpha_mask":  # masks are stored cropped to their bounding box
            mask_size = _read_mask_size(entry["bitmap"]["data"], context)
            return parse_xywh_box([*entry["bitmap"]["origin"], *mask_size], context)
    return None


def _read_mask_size(data: str, context: str) -> tuple[int, int]:
    """Return the width and height of a base64 PNG, optionally zlib-compressed, from its header."""
    content = base64.b64decode(data)
    try:
        if not content.startswith(PNG_SIGNATURE):
            content = zlib.decompressobj().decompress(content, PNG_HEADER.size)
        signature, width, height = PNG_HEADER.unpack_from(content)
    except (zlib.error, struct.error):
        signature = None
    if signature != PNG_SIGNATURE:
        raise DataError(f"{context}: bitmap.data must be a base64 PNG; got {data!r:.40}")
    return width, height
