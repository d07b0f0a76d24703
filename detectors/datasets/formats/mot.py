"""MOTChallenge: per sequence, gt/gt.txt has rows of `frame,id,x,y,w,h,flag,class,visibility`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    IGNORE_CLASS_NAME,
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    parse_class_name,
    parse_floats,
)
from detectors.datasets.formats.columns import to_xyxy
from detectors.datasets.parsing import (
    DELIMITER_PATTERN,
    read_delimited_rows,
    read_file_prefix,
    read_lines,
)
from detectors.datasets.paths import get_file_name
from detectors.errors import DataError
from detectors.io.image import IMAGE_SUFFIXES

ROW_PATTERN = re.compile(
    rb"^\W*\d[-+\d.e]*(?:%b-?[\d.][-+\d.e]*){5}" % DELIMITER_PATTERN, re.MULTILINE
)
CLASS_NAMES = (  # class ids start at 1
    *("pedestrian", "person_on_vehicle", "car", "bicycle", "motorbike", "non_mot_vehicle"),
    *("static_person", "distractor", "occluder", "occluder_on_ground", "occluder_full"),
    *("reflection", "crowd"),
)


class MotFormat(Format):
    """Multi-object tracking ground truth, for the frames in img1/. A flag of 0 means "ignore"."""

    title = "MOT text"

    def find_files(self, file_index: FileIndex) -> list[str]:
        # Detections and tracker results have the same columns, so the name is required too.
        paths = (path for path in file_index.list_files(".txt") if path.endswith("gt.txt"))
        return [
            path
            for path in paths
            if get_file_name(path) == "gt.txt" and ROW_PATTERN.search(read_file_prefix(path))
        ]

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        class_names: Sequence[str] = CLASS_NAMES
        if (labels_file := Path(path).with_name("labels.txt")).is_file():  # CVAT's export
            lines = read_lines(str(labels_file), skip_comments=False)
            class_names = [parse_class_name(line, str(labels_file)) for _, line in lines]
            annotations.class_names += class_names
        objects_by_frame = defaultdict(list)
        for line_number, cells in read_delimited_rows(path):
            with annotations.error_collector:
                frame, item = _parse_row(cells, class_names, path, f"line {line_number}")
                objects_by_frame[frame].append(item)

        image_directory = Path(path).parent.parent / "img1"
        images = {
            int(image.stem): image
            for image in image_directory.glob("*")
            if image.stem.isdecimal() and image.suffix.lower() in IMAGE_SUFFIXES
        }
        if 0 in images and 0 not in objects_by_frame:
            raise DataError(
                f"{path}: MOT frames are numbered from 1, but {images[0]} has the number 0; "
                "rename the images to match"
            )
        return [
            ImageRecord(
                path,
                objects_by_frame[frame],
                str(images.get(frame, image_directory / f"{frame:06}")),
                f"frame {frame}",
            )
            for frame in sorted({*images, *objects_by_frame})
        ]


def _parse_row(
    cells: Sequence[str], class_names: Sequence[str], path: str, location: str
) -> tuple[int, ObjectRecord]:
    """Return the frame number and the object in one row."""
    context = f"{path}, {location}"
    values = parse_floats(cells, "each column", context)
    if not 6 <= len(values) <= 10:
        raise DataError(f"{context} has {len(values)} columns; MOT rows have 6 to 10")
    if not (values[0].is_integer() and 0 <= values[0] < 1e9):
        raise DataError(f"{context}: frame must be a non-negative integer; got {values[0]:g}")
    # MOT15 has 10 columns, with world coordinates instead of a class. -1 means unspecified.
    class_id = values[7] if len(values) in (8, 9) and values[7] != -1 else 1
    if len(values) > 6 and values[6] == 0:
        name = IGNORE_CLASS_NAME
    elif class_id in range(1, len(class_names) + 1):
        name = class_names[int(class_id) - 1]
    else:
        raise DataError(
            f"{context}: class must be from 1 to {len(class_names)}; got {class_id:g}. "
            "List other class names in labels.txt, next to gt.txt"
        )
    return int(values[0]), ObjectRecord(name, to_xyxy("xywh", *values[2:6]), location)
