"""The `Format` protocol, the records that formats read and write, and shared field parsers.

Throughout this package, `location` is a position within a file ("line 3"), and `context` is the
file path and location with which an error message begins.
"""

import math
import re
import sys
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol, runtime_checkable

from detectors.datasets.dataset import Objects
from detectors.datasets.file_index import FileIndex
from detectors.errors import DataError
from detectors.problems import Problem
from detectors.structures import Size

Box = tuple[float, float, float, float]  # x1, y1, x2, y2
# Above this, a coordinate is in pixels. It exceeds 1 because boxes may extend past the image.
MAX_NORMALIZED_COORDINATE = 1.5
DEFAULT_CLASS_NAME = "object"  # for files that name no class
IGNORE_CLASS_NAME = "__ignore__"  # marks a region that is neither an object nor background
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
DECIMAL_COMMA_PATTERN = re.compile(r"(-?\d+),(\d+(?:[eE][-+]?\d+)?)")


class ObjectRecord:
    """One annotated object, as its annotation file describes it.

    A file can have millions, so the box is stored without a tuple, and a line without its text.

    Args:
        name: the class name, or a class id until the reader resolves it.
        location: its position in the file, or a line number.
        area: the mask area in pixels; 0 if unknown.
    """

    __slots__ = "_location", "_x1", "_x2", "_y1", "_y2", "area", "crowd", "difficult", "name"

    def __init__(
        self,
        name: str | int,
        box: Sequence[float],
        location: str | int,
        difficult: bool = False,
        crowd: bool = False,
        area: float = 0,
    ) -> None:
        self.name, self._location = name, location
        self._x1, self._y1, self._x2, self._y2 = box
        self.difficult, self.crowd, self.area = difficult, crowd, area

    @property
    def box(self) -> Box:
        """The coordinates, in the unit of the file."""
        return self._x1, self._y1, self._x2, self._y2

    @property
    def location(self) -> str:
        """The position in the file, such as "line 3"."""
        return self._location if isinstance(self._location, str) else f"line {self._location}"


@dataclass(slots=True)
class ImageRecord:
    """The annotations of one image in one annotation file."""

    label_file: str
    objects: list[ObjectRecord]
    name: str | None = None  # the image path in the file; None if the file has the image's stem
    location: str = ""
    split: str | None = None
    declared_size: tuple[float, float] | None = None  # height, width
    image_id: int | str | None = None
    image_path_hint: str = ""  # the image path inside a per-image file, which may be stale
    name_is_stem: bool = False
    is_normalized: bool = False  # coordinates are fractions of the image size
    is_exif_transposed: bool = False  # boxes follow the EXIF orientation, whatever `declared_size`
    is_partial: bool = False  # other records in the file may add objects to the same image
    is_implicit_background: bool = False  # the image has no annotation file
    error: str = ""  # a parse error, which is fatal only if the record is used
    image: str = ""  # the resolved image path, set by pairing

    def describe_location(self) -> str:
        """Return the annotation file, followed by the location and image name if there is one."""
        if not self.location:
            return self.label_file
        return f"{self.label_file}, {self.location} ({self.name})"

    def has_same_boxes(self, other: "ImageRecord") -> bool:
        """Return whether `other` has the same set of (class, box) pairs."""
        return {(x.name, x.box) for x in self.objects} == {(x.name, x.box) for x in other.objects}


class ErrorCollector(list[str]):
    """A context manager that suppresses `DataError` and records its message for a joint report."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: object, traceback: object) -> bool:
        if isinstance(error, DataError):
            self.append(str(error))
        return isinstance(error, DataError)


@dataclass
class ParsedAnnotations:
    """The mutable state that the steps of reading one dataset share.

    Attributes:
        files: all annotation files of the dataset.
        columns: the value of `dataset.columns`.
        has_keypoints: whether the numbers after a YOLO box are keypoints; None if unknown.
        file_index: the dataset's files, for formats that refer to images by frame number.
        class_names: the class names that the annotation files declare, in order.
        category_ids: for each annotation file, the COCO category id of each class name.
        ambiguous_box_formats: for each file, the candidate box formats and the override for each.
        column_overrides: the values of `dataset.columns` that fit YOLO rows; None if unchecked.
        decisions: descriptions of what was inferred, for the dataset summary.
        skipped_image_count: the number of images whose annotations were skipped.
    """

    files: Sequence[str] = ()
    columns: Sequence[str] | None = None
    has_keypoints: bool | None = None
    file_index: FileIndex | None = None
    records: list[ImageRecord] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    category_ids: dict[str, dict[str, int | str]] = field(default_factory=dict)
    ambiguous_box_formats: dict[str, dict[str, str]] = field(default_factory=dict)
    column_overrides: list[str] | None = None
    decisions: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    error_collector: ErrorCollector = field(default_factory=ErrorCollector)
    skipped_image_count: int = 0

    def skip_image(self, problem: Problem) -> None:
        """Record that the annotations of one image are skipped because of `problem`."""
        self.problems.append(problem)
        self.skipped_image_count += 1


class OutputImage(NamedTuple):
    """An image and its objects, as passed to `WritableFormat.write_annotations`."""

    path: PurePosixPath  # relative to the output directory; its stem is unique
    size: Size
    objects: Objects
    scores: Sequence[float] | None = None  # one per object, if the objects are predictions


OutputImagesBySplit = Mapping[str, Sequence[OutputImage]]


class Format(Protocol):
    """An annotation format. It only detects and parses files.

    Pairing records with images, naming class ids and resolving splits are the reader's steps.
    Subclass this protocol to inherit the attributes' defaults.

    Attributes:
        title: the format's name in messages.
        has_file_per_image: whether each image has its own annotation file, with the same stem.
        uses_class_ids: whether objects have class ids, which a class list maps to names.
        implies_background: whether an image without an annotation file is a background image.
        accepts_columns: whether `dataset.columns` applies to the format.
    """

    title: str
    has_file_per_image: bool = False
    uses_class_ids: bool = False
    implies_background: bool = False
    accepts_columns: bool = False

    @abstractmethod
    def find_files(self, file_index: FileIndex) -> list[str]:
        """Return the paths in `file_index` whose content identifies them as this format."""

    @abstractmethod
    def parse_file(self, path: str, annotations: ParsedAnnotations) -> Iterable[ImageRecord]:
        """Return the image records in the file at `path`.

        Declared class names, skipped shapes and errors in single records are added to
        `annotations`. An error that invalidates the whole file raises `DataError`.
        """


@runtime_checkable
class WritableFormat(Format, Protocol):
    """An annotation format that can also be written.

    Attributes:
        image_directory: the images' directory within the output; `{split}` is the split name.
        supported_fields: which of "difficult", "crowd" and "class order" the format stores.
    """

    image_directory: str
    supported_fields: frozenset[str]

    @abstractmethod
    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        """Write the annotation files into `directory`. The caller copies the images."""


@contextmanager
def translate_structure_errors(context: str, expected: str) -> Iterator[None]:
    """Raise `DataError` if the block fails on JSON that lacks the `expected` structure."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{context}: expected {expected} ({error!r:.80})") from error


def parse_float(value: object, field_name: str, context: str) -> float:
    """Return `value` as a finite float. A decimal comma is accepted unless it is ambiguous."""
    try:
        if math.isfinite(result := float(value)) and not isinstance(value, bool):  # type: ignore[arg-type]
            return result
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, str) and (match := DECIMAL_COMMA_PATTERN.fullmatch(value.strip())):
            integer, fraction = match.groups()
            if re.fullmatch(r"-?[1-9]\d?,\d{3}", value.strip()):
                raise DataError(
                    f"{context}: {field_name} {value!r} could be {integer}{fraction} or "
                    f"{integer}.{fraction}; write it without the comma"
                ) from None
            return parse_float(f"{integer}.{fraction}", field_name, context)
    actual = "it is missing" if value in (None, "") else f"got {value!r:.60}"
    raise DataError(f"{context}: {field_name} must be a number; {actual}")


def parse_floats(values: Sequence[Any], names: str | Sequence[str], context: str) -> list[float]:
    """Return `parse_float` of each of `values`, with one field name for all or one for each."""
    try:  # the usual case, without a Python call per value
        numbers = list(map(float, values))
        if math.isfinite(sum(numbers)) and bool not in map(type, values):
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    names = [names] * len(values) if isinstance(names, str) else names
    return [parse_float(value, name, context) for value, name in zip(values, names, strict=True)]


def parse_float_fields(
    get_field: Callable[[str], object], names: Sequence[str], context: str
) -> list[float]:
    """Return the number that `get_field` gives for each of `names`."""
    return parse_floats(list(map(get_field, names)), names, context)


def parse_bool(value: object, field_name: str, context: str) -> bool:
    """Return whether `value` is "true", "yes" or a positive number. A missing value is False."""
    if not value or value == "0":
        return False
    text = str(value).strip().lower()
    if text in ("true", "yes"):
        return True
    if text in ("", "false", "no", "unspecified"):
        return False
    return parse_float(text, field_name, context) > 0


def parse_class_name(value: object, context: str) -> str:
    """Return `value` as a stripped, NFC-normalized class name without control characters."""
    if isinstance(value, str | int) and (name := str(value).strip()):
        if not name.isprintable() and CONTROL_CHARACTER_PATTERN.search(name):
            raise DataError(
                f"{context}: the class name {name!r:.60} contains a line break or control character"
            )
        return sys.intern(unicodedata.normalize("NFC", name))
    raise DataError(f"{context}: the class name is missing")


def parse_class_name_or_id(text: str, context: str) -> str | int:
    """Return `text` as a class id if it is numeric, and as a class name otherwise."""
    if text.isdecimal() and len(text) < 10:
        return int(text)
    if not re.fullmatch(r"[-+]?[\d.,]+(?:e[-+]?\d+)?", text, re.IGNORECASE):
        return parse_class_name(text, context)
    value = parse_float(text, "the class id", context)
    if not value.is_integer() or value < 0:
        raise DataError(f"{context}: the class id must be a non-negative integer; got {text:.20}")
    return int(value)


def parse_declared_size(height: object, width: object, context: str) -> tuple[float, float]:
    """Return the image size that an annotation file declares, with 0 for a missing value."""
    return parse_float(height or 0, "height", context), parse_float(width or 0, "width", context)


def parse_xywh_box(values: object, context: str) -> Box:
    """Return the xyxy box for the list `values` of x, y, width and height."""
    if not isinstance(values, list) or len(values) != 4:
        raise DataError(f"{context}: bbox must be [x, y, width, height]; got {values!r:.60}")
    x, y, width, height = parse_floats(values, "bbox", context)
    return x, y, x + width, y + height


def parse_polygon_bounds(xs: Sequence[object], ys: Sequence[object], context: str) -> Box:
    """Return the bounding box of the points with the unparsed coordinates `xs` and `ys`."""
    return compute_bounding_box(parse_floats(xs, "x", context), parse_floats(ys, "y", context))


def compute_ellipse_bounds(ellipse: Sequence[float], angle: float) -> Box:
    """Return the bounding box of `ellipse` (cx, cy, rx, ry) rotated by `angle` radians."""
    x, y, rx, ry = ellipse
    cos, sin = math.cos(angle), math.sin(angle)
    dx, dy = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return x - dx, y - dy, x + dx, y + dy


def compute_bounding_box(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """Return the smallest box that contains the points with coordinates `xs` and `ys`."""
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_box_bounds(box: Box, degrees: object, context: str) -> Box:
    """Return the bounding box of `box` rotated about its center by `degrees`, an unparsed field."""
    if not degrees or not (angle := math.radians(parse_float(degrees, "rotation", context))):
        return box
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    x, y, half_width, half_height = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2
    dx, dy = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    return x - dx, y - dy, x + dx, y + dy


def round_coordinate(value: float, decimals: int = 4) -> int | float:
    """Round `value` to `decimals` digits, and return an int if the result is integral."""
    rounded = round(float(value), decimals)
    return int(rounded) if rounded.is_integer() else rounded


def write_lines(path: Path, lines: Iterable[object]) -> None:
    """Write `lines` to `path` as UTF-8 with LF line endings, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")
