"""DOTA text: one file per image, with rows of `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`."""

import re

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    parse_bool,
    parse_class_name,
    parse_polygon_bounds,
)
from detectors.datasets.parsing import read_lines
from detectors.errors import DataError

ROW_PATTERN = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*(?:imagesource:|(?:-?[\d.]+[ \t]+){8}[^\s\d#.+-]\S*[ \t\d]*$)",
    re.MULTILINE,
)
HEADER_PATTERN = re.compile(r"[A-Za-z ]+:")  # imagesource:, gsd:, acquisition dates:
ROTATION_DECISION = "each rotated box is converted to its axis-aligned bounding box"


class DotaFormat(Format):
    """The oriented boxes of the DOTA aerial dataset. The difficult flag is optional."""

    title = "DOTA text"
    has_file_per_image = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_fixed_column_files(ROW_PATTERN)

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        if ROTATION_DECISION not in annotations.decisions:
            annotations.decisions.append(ROTATION_DECISION)
        objects = []
        for line_number, line in read_lines(path):
            if HEADER_PATTERN.match(line):
                continue
            context = f"{path}, line {line_number}"
            if len(cells := line.split()) not in (9, 10):
                raise DataError(f"{context} has {len(cells)} columns; DOTA rows have 9 or 10")
            box = parse_polygon_bounds(cells[0:8:2], cells[1:8:2], context)
            difficult = len(cells) == 10 and parse_bool(cells[9], "difficult", context)
            name = parse_class_name(cells[8], context)
            objects.append(ObjectRecord(name, box, line_number, difficult))
        return [ImageRecord(path, objects)]
