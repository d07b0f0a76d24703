"""CSV: one row per box, in pixels or normalized coordinates."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    DEFAULT_CLASS_NAME,
    MAX_NORMALIZED_COORDINATE,
    Box,
    ImageRecord,
    ObjectRecord,
    OutputImagesBySplit,
    ParsedAnnotations,
    WritableFormat,
    parse_bool,
    parse_class_name,
    parse_float,
    round_coordinate,
)
from detectors.datasets.formats.columns import (
    POSITION_FIELDS,
    ColumnSchema,
    map_header_fields,
    normalize_header,
)
from detectors.datasets.parsing import iter_csv_rows, open_text
from detectors.datasets.paths import find_split_in_name
from detectors.errors import DataError
from detectors.io.image import IMAGE_SUFFIXES

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20
RETINANET_HEADERS = "filename", "xmin", "ymin", "xmax", "ymax", "class"
# A spreadsheet evaluates such text as a formula, or strips its leading apostrophe.
FORMULA_PATTERN = re.compile(r"'*[=+\-@]")
THOUSANDS_SEPARATOR_PATTERN = re.compile(r"[1-9]\.\d{3}")
NUMERIC_CELL_PATTERN = re.compile(r"[-+\s.,\[(]*\d[-+\s\d.,e\])]*", re.IGNORECASE)


class TableLayout(NamedTuple):
    """Where the data rows of a CSV file start, and how to split them into columns."""

    first_data_line: int  # 1-based; follows any title lines and the header
    delimiter: str
    headers: Sequence[str]


class CsvFormat(WritableFormat):
    """CSV or TSV with a header, or with the headerless column order of keras-retinanet."""

    title = "CSV"
    supported_fields = frozenset({"difficult", "crowd"})
    image_directory = "images/{split}"
    accepts_columns = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        def has_box_table(prefix: bytes) -> bool:
            lines = filter(None, prefix.decode("utf-8-sig", errors="replace").splitlines())
            return _detect_table_layout(lines, file_index.columns) is not None

        return file_index.find_files_by_content(has_box_table, ".csv", ".tsv")

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        with open_text(path) as file:
            table = _detect_table_layout(file, annotations.columns)
        if table is None:
            raise DataError(
                f"{path} has no header; expected one like {','.join(RETINANET_HEADERS)}"
            )
        schema = ColumnSchema(table.headers, f"{path}, line {table.first_data_line - 1}")
        has_unrecognized_columns = sum(map(bool, schema.headers)) > len(schema.field_indices)
        if "class" not in schema.field_indices and has_unrecognized_columns:
            raise DataError(
                f"{path}: no column is named class or label. Rename the class column or, for a "
                f"single-class dataset, set {schema.format_override({})}"
            )
        if schema.overrides_by_box_format:
            annotations.ambiguous_box_formats[path] = schema.overrides_by_box_format

        records: dict[tuple[str, str], ImageRecord] = {}
        separator_context = None  # the first row whose decimal point may be a thousands separator
        for line_number, cells in _iter_data_rows(path, table, schema):
            with annotations.error_collector:
                _parse_row(cells, schema, records, path, line_number)
                if table.delimiter == ";" and any(
                    THOUSANDS_SEPARATOR_PATTERN.fullmatch(cells[x]) for x in schema.box_columns
                ):
                    separator_context = separator_context or f"{path}, line {line_number}"

        objects = [item for record in records.values() for item in record.objects]
        is_headerless = table.headers is RETINANET_HEADERS
        if is_headerless and objects and all(str(item.name).isdigit() for item in objects):
            raise DataError(
                f"{path} has no header, and the class could be the first or the last number. Set "
                f"{schema.format_override({})} or "
                "dataset.columns=[filename,class,xmin,ymin,xmax,ymax]"
            )
        is_normalized = all(max(item.box) <= MAX_NORMALIZED_COORDINATE for item in objects)
        if separator_context and not is_normalized and _has_integer_large_coordinates(objects):
            raise DataError(
                f"{separator_context}: '.' may be a thousands separator; save the file without them"
            )
        for record in records.values():
            record.is_normalized = is_normalized
        return list(records.values())

    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        for split, output_images in images_by_split.items():
            # Excel needs the byte order mark to read UTF-8.
            with (directory / f"{split}.csv").open("w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(file)
                corners = "xmin", "ymin", "xmax", "ymax"
                writer.writerow(
                    ["filename", "width", "height", "class", *corners, "difficult", "iscrowd"]
                )
                for image_path, (height, width), objects, _ in output_images:
                    rows = [
                        [
                            _escape_formula(class_names[label]),
                            *map(round_coordinate, box),
                            int(difficult),
                            int(crowd),
                        ]
                        for box, label, difficult, crowd, _ in objects.tolist()
                    ]
                    writer.writerows(
                        [image_path, width, height, *row] for row in rows or [[""] * 7]
                    )


def _detect_table_layout(
    lines: Iterable[str], explicit_headers: Sequence[str] | None
) -> TableLayout | None:
    """Return the layout given by the first header or data row in `lines`, or None.

    A header must name an image column and a box column. Without one, the columns are
    `explicit_headers` or else those of RetinaNet's headerless files.
    """
    first_lines = list(islice(lines, MAX_TITLE_LINES))
    headers = explicit_headers or RETINANET_HEADERS
    for index, line in enumerate(first_lines):
        for delimiter in DELIMITERS:
            cells = _split_cells(line, delimiter)
            fields = map_header_fields(cells).keys()
            if not explicit_headers and "file" in fields and fields & POSITION_FIELDS:
                return TableLayout(index + 2, delimiter, cells)
            if not _is_data_row(cells, headers):
                continue
            # An earlier row with an image path is invalid data, not a title, and must be reported.
            rows = [_split_cells(x, delimiter) for x in first_lines[:index]]
            start = next((i for i, row in enumerate(rows) if any(map(_is_image_path, row))), index)
            has_unknown_header = any(sum(map(bool, row)) >= len(headers) for row in rows[:start])
            if has_unknown_header and not explicit_headers:
                return None
            return TableLayout(start + 1, delimiter, headers)
    return None


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _is_image_path(cell: str) -> bool:
    return cell.lower().endswith(tuple(IMAGE_SUFFIXES))


def _is_data_row(cells: Sequence[str], headers: Sequence[str]) -> bool:
    """Return whether `cells` is a box or a background image under `headers`."""
    if "file" not in (field_indices := map_header_fields(headers)) or len(cells) < len(headers):
        return False
    has_image_path = _is_image_path(cells[field_indices["file"]])
    box_cells = [cells[column] for column in ColumnSchema(headers, "dataset.columns").box_columns]
    if headers is RETINANET_HEADERS and (not has_image_path or any(cells[len(headers) :])):
        return False
    return all(map(NUMERIC_CELL_PATTERN.fullmatch, box_cells)) or (
        has_image_path and not any(box_cells)
    )


def _iter_data_rows(
    path: str, table: TableLayout, schema: ColumnSchema
) -> Iterator[tuple[int, list[str]]]:
    """Stream the line number and cells of each row that is not a title, header or comment."""
    with open_text(path) as file:
        for line_number, cells in iter_csv_rows(file, table.delimiter, path):
            if line_number >= table.first_data_line and not _is_comment_or_header(cells, schema):
                yield line_number, cells


def _is_comment_or_header(cells: Sequence[str], schema: ColumnSchema) -> bool:
    """Return whether `cells` is a comment, or a repeated header as in concatenated files."""
    if cells[0].startswith("#") and not any(map(NUMERIC_CELL_PATTERN.fullmatch, cells[1:])):
        return not _is_image_path(cells[0])
    column = schema.box_columns[0]
    coordinate = cells[column] if column < len(cells) else ""
    return not coordinate[:1].isdigit() and normalize_header(coordinate) == schema.headers[column]


def _parse_row(
    cells: list[str],
    schema: ColumnSchema,
    records: dict[tuple[str, str], ImageRecord],
    path: str,
    line_number: int,
) -> None:
    """Add the image and box in `cells` to `records`, which is keyed by image name and split."""
    context = f"{path}, line {line_number}"
    if any(cells[len(schema.headers) :]):
        raise DataError(
            f"{context} has {len(cells)} cells; expected {len(schema.headers)}. "
            "Quote cells that contain the delimiter"
        )
    cells += [""] * (len(schema.headers) - len(cells))
    row = {field: cells[column] for field, column in schema.field_indices.items()}
    is_background = not row.get("class") and not any(cells[column] for column in schema.box_columns)
    box = None if is_background else schema.parse_box(cells, context)
    name, split = key = _unescape_formula(row["file"]), row.get("split", "")
    if key not in records:
        if not name:
            raise DataError(f"{context}: the image name is missing")
        if split and not find_split_in_name(split):
            raise DataError(f"{context}: split must be train, val or test; got {split!r:.60}")
        size = _parse_image_size(cells, schema, box, context)
        records[key] = ImageRecord(
            path, [], name, f"line {line_number}", find_split_in_name(split), size, is_partial=True
        )
    if not box:
        return
    if row.get("angle") and parse_float(row["angle"], "angle", context):
        override = schema.format_override({schema.field_indices["angle"]: "_"})
        raise DataError(
            f"{context}: the box is rotated by an angle of unknown unit; list its corners as "
            f"x1,y1 to x4,y4, or ignore the angle with {override}"
        )
    item = ObjectRecord(
        parse_class_name(_unescape_formula(row.get("class", DEFAULT_CLASS_NAME)), context),
        box,
        line_number,
        parse_bool(row.get("difficult"), "difficult", context),
        parse_bool(row.get("crowd"), "iscrowd", context),
    )
    records[key].objects.append(item)


def _parse_image_size(
    cells: Sequence[str], schema: ColumnSchema, box: Box | None, context: str
) -> tuple[float, float] | None:
    """Return the image (height, width), or None if those columns are absent or describe `box`."""
    if not schema.size_columns:
        return None
    height, width = (
        parse_float(cells[x] or 0, schema.headers[x], context) for x in schema.size_columns
    )
    if box and abs(box[2] - box[0] - width) <= 1 and abs(box[3] - box[1] - height) <= 1:
        return None
    return height, width


def _has_integer_large_coordinates(objects: list[ObjectRecord]) -> bool:
    """Return whether only coordinates below 10 have decimals, as when 1.234 means 1234."""
    return all(x.is_integer() for item in objects for x in item.box if x >= 10)


def _escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if FORMULA_PATTERN.match(text) else text


def _unescape_formula(text: str) -> str:
    return text[1:] if text[:1] == "'" and FORMULA_PATTERN.match(text) else text
