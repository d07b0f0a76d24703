"""KITTI text: one file per image, whose rows are a class name and 14 numbers."""

import re

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    parse_class_name,
    parse_floats,
)
from detectors.datasets.parsing import read_lines
from detectors.errors import DataError

ROW_PATTERN = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*[^\s\d#\xef]\S*(?:[ \t]+[-+\d.e]+){14,15}\s*$", re.MULTILINE
)


class KittiFormat(Format):
    """The KITTI object format. Only the class and the 2D box are read."""

    title = "KITTI text"
    has_file_per_image = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        # Calibration files also have the image stems, so the content must be checked.
        return file_index.find_files_by_content(ROW_PATTERN.search, ".txt", per_image=True)

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        objects = []
        for line_number, line in read_lines(path):
            context = f"{path}, line {line_number}"
            if len(cells := line.split()) not in (15, 16):  # the 16th is a score
                raise DataError(f"{context} has {len(cells)} columns; KITTI rows have 15 or 16")
            box = parse_floats(cells[4:8], "a coordinate", context)
            objects.append(ObjectRecord(parse_class_name(cells[0], context), box, line_number))
        return [ImageRecord(path, objects)]
