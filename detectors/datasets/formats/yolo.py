"""YOLO text: one file per image, with rows of `class cx cy w h` in normalized coordinates."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats import dota, kitti, visdrone
from detectors.datasets.formats.base import (
    MAX_NORMALIZED_COORDINATE,
    Box,
    ImageRecord,
    ObjectRecord,
    OutputImagesBySplit,
    ParsedAnnotations,
    WritableFormat,
    compute_bounding_box,
    parse_class_name_or_id,
    parse_float,
    parse_floats,
    write_lines,
)
from detectors.datasets.formats.columns import ColumnSchema, map_header_fields, to_xyxy
from detectors.datasets.parsing import read_lines
from detectors.errors import DataError

ROW_PATTERN = re.compile(
    rb"^[^\w\n#]*(?:[\d.]+|\w+)(?:[ \t,;]+[-+]?\.?\d[-+\d.e]*){4}", re.MULTILINE
)
# Evidence of this format: a class and four normalized values, or a row of exactly five cells.
DETECTION_PATTERN = re.compile(
    rb"^[^\w\n#]*(?:[\d.]+|\w+)(?:(?:[ \t,;]+[-+]?(?:[01]?[.,]\d+|[01]\.?|[\d.]+e-\d+)"
    rb"(?:e[-+]0+)?(?![\d.e])){4}|(?:[ \t,;]+[-+]?\.?\d[-+\d.e]*){4}[ \t]*$)",
    re.MULTILINE,
)
NUMERIC_ROW_PATTERN = re.compile(rb"\d(?:[ \t,;]+[-+]?\.?\d[-+\d.e]*){3}")
BOX_COLUMNS_OVERRIDE = "dataset.columns=[class,cx,cy,w,h]"
POLYGON_COLUMNS = ["class", "polygon"]
KEYPOINT_TOLERANCE = 0.05
MAX_OVERHANG = 0.05  # of a plausible normalized box
SAMPLED_FILE_COUNT = 50  # to check a suggested value of dataset.columns


class YoloFormat(WritableFormat):
    """The Darknet and Ultralytics format, including polygon, oriented-box and pose rows."""

    title = "YOLO text"
    has_file_per_image = True
    uses_class_ids = True
    implies_background = True
    supported_fields = frozenset({"class order"})
    image_directory = "images/{split}"
    accepts_columns = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        if file_index.columns and "file" in map_header_fields(file_index.columns):
            return []
        pattern = NUMERIC_ROW_PATTERN if file_index.columns else DETECTION_PATTERN
        other_patterns = [kitti.ROW_PATTERN]
        if not file_index.columns:
            other_patterns += [dota.ROW_PATTERN, visdrone.ROW_PATTERN]

        def has_yolo_row(prefix: bytes) -> bool:
            return bool(pattern.search(prefix)) and not any(
                x.search(prefix) for x in other_patterns
            )

        return file_index.find_files_by_content(has_yolo_row, ".txt", per_image=True)

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        if annotations.columns and list(annotations.columns) != POLYGON_COLUMNS:
            return [_parse_with_schema(path, _get_column_schema(tuple(annotations.columns)))]
        objects = []
        for location, (label, *texts) in _iter_rows(path):
            context = f"{path}, {location}"
            if len(texts) > 5 and annotations.has_keypoints is None:
                annotations.has_keypoints = not annotations.columns and _detect_keypoints(
                    annotations.files
                )
            try:
                name = parse_class_name_or_id(label, context)
                box = _parse_box(texts[:4] if annotations.has_keypoints else texts, context)
            except DataError as error:
                if annotations.column_overrides is None:
                    annotations.column_overrides = _list_plausible_overrides(annotations.files)
                if not annotations.column_overrides:
                    raise
                overrides = " or ".join(annotations.column_overrides)
                raise DataError(f"{error}. The rows would fit {overrides}") from error
            objects.append(ObjectRecord(name, box, location))
        return [ImageRecord(path, objects, is_normalized=True)]

    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        for split, output_images in images_by_split.items():
            for image_path, (height, width), objects, _ in output_images:
                normalized_boxes = (objects["box"] / (width, height, width, height)).tolist()
                rows = (
                    f"{label} {(x1 + x2) / 2:.8f} {(y1 + y2) / 2:.8f} {x2 - x1:.8f} {y2 - y1:.8f}"
                    for label, (x1, y1, x2, y2) in zip(
                        objects["label"], normalized_boxes, strict=True
                    )
                )
                write_lines(directory / "labels" / split / f"{image_path.stem}.txt", rows)
        names = (
            f"  {label}: {json.dumps(x, ensure_ascii=False)}" for label, x in enumerate(class_names)
        )
        # Ultralytics requires both the train and the val key.
        splits = (
            f"{split}: {self.image_directory.format(split=split)}"
            if split in images_by_split
            else f"{split}:"
            for split in dict.fromkeys(["train", "val", *images_by_split])
        )
        write_lines(directory / "data.yaml", [*splits, "names:", *names])


def _iter_rows(path: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and cells of each row, split at whitespace, semicolons or commas."""
    for line_number, line in read_lines(path):
        cells = line.partition("#")[0].replace(";", " ").replace(", ", " ").split() or [""]
        yield f"line {line_number}", cells[0].split(",") if len(cells) == 1 else cells


def _parse_box(texts: Sequence[str], context: str) -> Box:
    """Return the normalized xyxy box for the cxcywh or polygon coordinates in `texts`."""
    if len(texts) != 4 and (len(texts) < 6 or len(texts) % 2):
        raise DataError(
            f"{context} has {len(texts) + 1} columns; expected 5 (box) or 7, 9, ... (polygon)"
        )
    values = parse_floats(texts, "a coordinate", context)
    if max(values) > MAX_NORMALIZED_COORDINATE:
        raise DataError(
            f"{context}: YOLO coordinates must be in [0, 1]; got {max(values):g}. They are "
            "fractions of the image size, not pixels"
        )
    if len(values) > 4:
        return compute_bounding_box(values[0::2], values[1::2])
    return to_xyxy("cxcywh", *values)


def _list_plausible_overrides(files: Sequence[str]) -> list[str]:
    """Return each `dataset.columns` override under which a sample of `files` has valid objects."""
    rows = []
    for path in files[:SAMPLED_FILE_COUNT]:
        with suppress(DataError):
            rows += [cells for _, cells in islice(_iter_rows(path), 100)]
    layouts = []
    if {len(cells) for cells in rows} == {5}:
        layouts = ["class,{}", "{},class"]
    elif {len(cells) for cells in rows} == {6}:  # with a score or a track id
        layouts = ["class,{}", "class,_,{}"]
    box_headers = "cx,cy,w,h", "xmin,ymin,xmax,ymax", "xmin,ymin,w,h"
    candidates = [layout.format(headers) for layout in layouts for headers in box_headers]
    return [
        f"dataset.columns=[{columns}]"
        for columns in candidates
        if _is_plausible_schema(ColumnSchema(columns.split(","), ""), rows)
    ]


def _is_plausible_schema(schema: ColumnSchema, rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `schema` gives all `rows` a valid box, and class ids unlike coordinates."""
    try:
        names = [parse_class_name_or_id(row[schema.field_indices["class"]], "") for row in rows]
        boxes = [schema.parse_box(row, "") for row in rows]
    except DataError:
        return False
    max_id = max((name for name in names if isinstance(name, int)), default=0)
    column_maxima = [max(parse_float(row[i], "", "") for row in rows) for i in schema.box_columns]
    if max(column_maxima) <= MAX_NORMALIZED_COORDINATE:
        lower, upper = -MAX_OVERHANG, 1 + MAX_OVERHANG
    elif min(column_maxima) > max(max_id, MAX_NORMALIZED_COORDINATE):
        lower, upper = -1, math.inf
    else:
        return False
    return all(lower <= x1 < x2 <= upper and lower <= y1 < y2 <= upper for x1, y1, x2, y2 in boxes)


def _detect_keypoints(files: Sequence[str]) -> bool:
    """Return whether long rows are boxes with keypoints, not polygons. Raise if it is ambiguous."""
    first_context = ""
    for context, values in _iter_numeric_rows(files):
        is_polygon = len(values) % 2 == 0 and max(values) <= MAX_NORMALIZED_COORDINATE
        if len(values) == 4 or not _is_box_with_keypoints(values) or _is_parallelogram(values):
            return False
        if not is_polygon:
            return True
        first_context = first_context or context
    raise DataError(
        f"{first_context}: this and all other rows could be a polygon, or a box followed by "
        f"keypoints. Set dataset.columns=[{','.join(POLYGON_COLUMNS)}] or {BOX_COLUMNS_OVERRIDE}"
    )


def _iter_numeric_rows(files: Sequence[str]) -> Iterator[tuple[str, list[float]]]:
    """Yield the context and the values after the class of each row in `files`."""
    for path in files:
        with suppress(DataError):  # reported when the file is parsed
            for location, (_, *texts) in _iter_rows(path):
                if len(texts) >= 4:
                    yield f"{path}, {location}", parse_floats(texts, "", "")


def _is_box_with_keypoints(values: Sequence[float]) -> bool:
    """Return whether `values` is a cxcywh box followed by keypoints that are mostly inside it."""
    x1, y1, x2, y2 = to_xyxy("cxcywh", *values[:4])
    if min(x1, y1) < -KEYPOINT_TOLERANCE or max(x2, y2) > 1 + KEYPOINT_TOLERANCE:
        return False
    keypoint_values = values[4:]
    # An optional third value is the visibility flag. Unlabeled keypoints are at (0, 0).
    values_per_point = (
        3 if len(keypoint_values) % 3 == 0 and set(keypoint_values[2::3]) <= {0, 1, 2} else 2
    )
    points = [
        (x, y)
        for x, y in zip(
            keypoint_values[0::values_per_point], keypoint_values[1::values_per_point], strict=False
        )
        if x or y
    ]
    inside_count = sum(
        x1 - KEYPOINT_TOLERANCE <= x <= x2 + KEYPOINT_TOLERANCE
        and y1 - KEYPOINT_TOLERANCE <= y <= y2 + KEYPOINT_TOLERANCE
        for x, y in points
    )
    return len(keypoint_values) % values_per_point == 0 and inside_count >= 0.75 * len(points)


def _is_parallelogram(values: Sequence[float]) -> bool:
    """Return whether `values` is a parallelogram, as a normalized oriented box is."""
    return len(values) == 8 and all(
        abs(values[i] + values[i + 4] - values[i + 2] - values[i + 6]) < 1e-3 for i in (0, 1)
    )


@lru_cache(1)
def _get_column_schema(headers: tuple[str, ...]) -> ColumnSchema:
    return ColumnSchema(headers, "dataset.columns")


def _parse_with_schema(path: str, schema: ColumnSchema) -> ImageRecord:
    """Parse a file by `dataset.columns`. Extra cells are ignored; coordinates may be pixels."""
    if "class" not in schema.field_indices or not schema.box_format or len(schema.box_columns) == 1:
        raise DataError(
            f"dataset.columns must name the class and the box, as in {BOX_COLUMNS_OVERRIDE}; "
            f"got {schema.headers}"
        )
    objects = []
    for location, cells in _iter_rows(path):
        context = f"{path}, {location}"
        if len(cells) < len(schema.headers):
            raise DataError(
                f"{context} has {len(cells)} columns; dataset.columns lists {len(schema.headers)}"
            )
        name = parse_class_name_or_id(cells[schema.field_indices["class"]], context)
        objects.append(ObjectRecord(name, schema.parse_box(cells, context), location))
    return ImageRecord(
        path, objects, is_normalized=all(max(x.box) <= MAX_NORMALIZED_COORDINATE for x in objects)
    )
