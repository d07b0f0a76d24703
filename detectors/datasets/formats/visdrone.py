"""VisDrone-DET text: one file per image, with rows of `x,y,w,h,score,category,trunc,occlusion`."""

import re

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    IGNORE_CLASS_NAME,
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    parse_floats,
)
from detectors.datasets.formats.columns import to_xyxy
from detectors.datasets.parsing import DELIMITER_PATTERN, read_delimited_rows
from detectors.errors import DataError

ROW_PATTERN = re.compile(
    rb'^(?:\xef\xbb\xbf)?"?(?:-?\d+%b){4}[01]%b(?:1[01]|\d)(?:%b[0-2]){2}[",; \t]*$'
    % (3 * (DELIMITER_PATTERN,)),
    re.MULTILINE,
)
# Categories 1 to 10. The benchmark does not evaluate 0 (ignored region) and 11 (others).
CLASS_NAMES = (
    *("pedestrian", "people", "bicycle", "car", "van", "truck"),
    *("tricycle", "awning-tricycle", "bus", "motor"),
)
NAMES_BY_CATEGORY = dict(enumerate([IGNORE_CLASS_NAME, *CLASS_NAMES, IGNORE_CLASS_NAME]))


class VisDroneFormat(Format):
    """The ground truth of VisDrone's image detection benchmark. A score of 0 means "ignore"."""

    title = "VisDrone text"
    has_file_per_image = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_fixed_column_files(ROW_PATTERN)

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        annotations.class_names = list(CLASS_NAMES)
        objects = []
        for line_number, cells in read_delimited_rows(path):
            context = f"{path}, line {line_number}"
            if len(cells) != 8:
                raise DataError(f"{context} has {len(cells)} columns; VisDrone rows have 8")
            *xywh, score, category = parse_floats(cells[:6], "each column", context)
            if category not in NAMES_BY_CATEGORY or score not in (0, 1):
                raise DataError(
                    f"{context}: expected a score of 0 or 1 and a category from 0 to 11; "
                    f"got {score:g} and {category:g}"
                )
            name = NAMES_BY_CATEGORY[int(category)] if score else IGNORE_CLASS_NAME
            objects.append(ObjectRecord(name, to_xyxy("xywh", *xywh), line_number))
        return [ImageRecord(path, objects)]
