"""Hugging Face metadata.jsonl: one line per image, with `objects` whose boxes are xywh pixels."""

import json
import re
from collections.abc import Iterator
from typing import Any

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    parse_class_name_or_id,
    parse_xywh_box,
    translate_structure_errors,
)
from detectors.datasets.parsing import open_text

KEY_PATTERN = re.compile(rb'(?=.*"file_name"\s*:).*"objects"\s*:', re.DOTALL)
CLASS_KEYS = "category", "categories", "label", "labels", "category_id"
EXPECTED_STRUCTURE = "a JSON object with file_name, and objects with a category for each bbox"


class HuggingFaceFormat(Format):
    """The object detection metadata of the `imagefolder` loader in Hugging Face Datasets."""

    title = "Hugging Face JSONL"
    uses_class_ids = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(KEY_PATTERN.match, ".jsonl")

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> Iterator[ImageRecord]:
        with open_text(path) as file:
            for line_number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                location = f"line {line_number}"
                context = f"{path}, {location}"
                with (
                    annotations.error_collector,
                    translate_structure_errors(context, EXPECTED_STRUCTURE),
                ):
                    entry = json.loads(line)
                    objects = _parse_objects(entry["objects"], location, context)
                    yield ImageRecord(path, objects, entry["file_name"].strip(), location)


def _parse_objects(content: Any, location: str, context: str) -> list[ObjectRecord]:
    """Parse `content`, which is a dict of equally long lists or a list of dicts."""
    entries = content or []
    if content and isinstance(content, dict):
        key = next((key for key in CLASS_KEYS if key in content), "category")
        pairs = zip(content["bbox"], content[key], strict=True)
        entries = [{"bbox": box, "category": category} for box, category in pairs]
    objects = []
    for entry in entries:
        category = next((entry[key] for key in CLASS_KEYS if entry.get(key) is not None), "")
        name = parse_class_name_or_id(str(category), context)
        objects.append(ObjectRecord(name, parse_xywh_box(entry["bbox"], context), location))
    return objects
