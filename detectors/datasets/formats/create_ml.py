"""Create ML JSON: a list of images whose boxes are a center, width and height in pixels."""

import re
from collections.abc import Iterator
from typing import Any

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    parse_class_name,
    parse_float_fields,
    translate_structure_errors,
)
from detectors.datasets.formats.columns import to_xyxy
from detectors.errors import DataError
from detectors.files import read_json

PREFIX_PATTERN = re.compile(
    rb'\W*\[\s*\{(?=.*"image(?:filename)?"\s*:).*"(?:coordinates"\s*:\s*\{|annotations?"\s*:\s*\[\s*\])',
    re.DOTALL,
)


class CreateMLFormat(Format):
    """Apple's Create ML object detection format."""

    title = "Create ML JSON"

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(
            lambda prefix: PREFIX_PATTERN.match(prefix) and b'"data"' not in prefix, ".json"
        )

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> Iterator[ImageRecord]:
        if not isinstance(entries := read_json(path), list):
            raise DataError(f"{path}: Create ML JSON must be a list; got {type(entries).__name__}")
        for index, entry in enumerate(entries, 1):
            with annotations.error_collector:
                yield _parse_image(entry, path, f"image {index}")


def _parse_image(entry: Any, path: str, location: str) -> ImageRecord:
    """Parse one `entry` of the top-level list."""
    # Apple documents imagefilename and annotation; most tools write image and annotations.
    expected = "an image, and annotations with a label and coordinates"
    with translate_structure_errors(f"{path}, {location}", expected):
        name = entry.get("imagefilename") or entry["image"]
        shapes = entry["annotation" if "annotation" in entry else "annotations"]
        objects = [_parse_object(x, path, f"{location}, box {i}") for i, x in enumerate(shapes, 1)]
        return ImageRecord(path, objects, name.strip(), location)


def _parse_object(shape: dict[str, Any], path: str, location: str) -> ObjectRecord:
    context = f"{path}, {location}"
    values = parse_float_fields(shape["coordinates"].get, ("x", "y", "width", "height"), context)
    return ObjectRecord(
        parse_class_name(shape.get("label"), context), to_xyxy("cxcywh", *values), location
    )
