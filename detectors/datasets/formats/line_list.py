"""List files: one line per image, `path x1,y1,x2,y2,class x1,y1,x2,y2,class ...`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    ImageRecord,
    ObjectRecord,
    OutputImagesBySplit,
    ParsedAnnotations,
    WritableFormat,
    parse_class_name_or_id,
    parse_floats,
    round_coordinate,
    write_lines,
)
from detectors.datasets.parsing import read_file_prefix, read_lines
from detectors.datasets.paths import get_file_stem, get_parent_directory, parse_split_name
from detectors.errors import DataError
from detectors.io.image import IMAGE_SUFFIXES

IMAGE_SUFFIX_PATTERN = "(?:" + "|".join(map(re.escape, sorted(IMAGE_SUFFIXES))) + ")"
# A path may contain spaces and commas, so it extends to the last image suffix.
LINE_PATTERN = re.compile(rf'"?(.*{IMAGE_SUFFIX_PATTERN})"?(?:\s+(.*))?', re.IGNORECASE)
LINE_WITH_BOX_PATTERN = re.compile(rf'{IMAGE_SUFFIX_PATTERN}"?[ \t]+(?:-?[\d.]+, ?){{4}}'.encode())


class LineListFormat(WritableFormat):
    """The list files of Keras YOLO implementations, in pixel coordinates."""

    title = "list files"
    uses_class_ids = True
    supported_fields = frozenset({"class order"})
    image_directory = "images/{split}"

    def find_files(self, file_index: FileIndex) -> list[str]:
        paths = file_index.find_files_by_content(LINE_WITH_BOX_PATTERN.search, ".txt")
        if not any(parse_split_name(get_file_stem(path)) for path in paths):
            return paths
        # The list file of another split in the same directory may have only background images.
        directories = set(map(get_parent_directory, paths))
        return paths + [
            path
            for path in file_index.list_files(".txt")
            if get_parent_directory(path) in directories
            and path not in paths
            and parse_split_name(get_file_stem(path))
            and re.search(IMAGE_SUFFIX_PATTERN.encode(), read_file_prefix(path))
        ]

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> Iterator[ImageRecord]:
        for line_number, line in read_lines(path):
            location = f"line {line_number}"
            context = f"{path}, {location}"
            with annotations.error_collector:
                if not (match := LINE_PATTERN.fullmatch(line)):
                    raise DataError(
                        f"{context} must be an image path followed by x1,y1,x2,y2,class boxes; "
                        f"got {line!r:.60}"
                    )
                boxes = (match[2] or "").replace(", ", ",").split()
                objects = [_parse_object(box, location, context) for box in boxes]
                yield ImageRecord(path, objects, match[1], location, is_partial=True)

    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        for split, output_images in images_by_split.items():
            lines = []
            for image_path, _, objects, _ in output_images:
                rows = zip(objects["box"].tolist(), objects["label"], strict=True)
                boxes = (
                    ",".join(map(str, [*map(round_coordinate, box), label])) for box, label in rows
                )
                lines.append(" ".join([str(image_path), *boxes]))
            write_lines(directory / f"{split}.txt", lines)
        write_lines(directory / "classes.txt", class_names)


def _parse_object(text: str, location: str, context: str) -> ObjectRecord:
    *corners, label = text.split(",")
    if len(corners) != 4:
        raise DataError(f"{context}: a box must be x1,y1,x2,y2,class; got {text!r:.60}")
    box = parse_floats(corners, "a coordinate", context)
    return ObjectRecord(parse_class_name_or_id(label, context), box, location)
