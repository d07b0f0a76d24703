"""Map the column headers of CSV and YOLO rows to annotation fields."""

import re
from collections.abc import Sequence
from typing import Any

from detectors.datasets.formats.base import Box, compute_bounding_box, parse_float
from detectors.errors import DataError

# The normalized headers of each field, in order of preference.
HEADER_ALIASES = {
    "file": "filename imagename imagepath filepath imagefile image file path img imageid frame",
    "class": "classname labelname categoryname class label category name classid categoryid",
    "x1": "xmin x1 left xtl bboxx",
    "y1": "ymin y1 top ytl bboxy",
    "x2": "xmax x2 right xbr",
    "y2": "ymax y2 bottom ybr",
    "cx": "xcenter centerx xcentre centrex cx xc",
    "cy": "ycenter centery ycentre centrey cy yc",
    "box_width": "bboxwidth boxwidth bboxw",
    "box_height": "bboxheight boxheight bboxh",
    "image_width": "imagewidth imgwidth",
    "image_height": "imageheight imgheight",
    "box": "bbox box",  # four numbers in one cell
    "angle": "angle rotation theta",
    "crowd": "iscrowd crowd isgroupof",
    "split": "split subset set",
    **{x: x for x in ("x", "y", "w", "h", "width", "height", "x3", "y3", "x4", "y4", "difficult")},
    **{x: x for x in ("xyxy", "xywh", "cxcywh")},  # like "box", with an explicit format
}
BOX_FORMATS = "xyxy", "xywh", "cxcywh"
POSITION_FIELDS = frozenset({"x1", "x2", "cx", "x", "box", *BOX_FORMATS})
# In order of preference: a table with both "w" and "width" uses the shorter name for the box.
BOX_SIZE_FIELDS = ("box_width", "box_height"), ("w", "h"), ("width", "height")
IMAGE_SIZE_FIELDS = ("image_height", "image_width"), ("height", "width"), ("h", "w")


def normalize_header(header: object) -> str:
    """Return `header` in lower case, without punctuation or a pixel unit."""
    return re.sub(r"\((?:px|pixels)\)|[^a-z0-9]", "", str(header).lower())


def map_header_fields(headers: Sequence[str]) -> dict[str, int]:
    """Return the column index of each field in `HEADER_ALIASES` that `headers` contains."""
    keys = [normalize_header(header) for header in headers]
    return {
        field: keys.index(matches[0])
        for field, aliases in HEADER_ALIASES.items()
        if (matches := [alias for alias in aliases.split() if alias in keys])
    }


def to_xyxy(box_format: str, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Convert four coordinates (numbers or arrays) in `box_format` to x1, y1, x2, y2."""
    if box_format == "cxcywh":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    return (a, b, a + c, b + d) if box_format == "xywh" else (a, b, c, d)


class ColumnSchema:
    """The fields of a table's columns, inferred from `headers`.

    Attributes:
        field_indices: the column index of each recognized field.
        box_format: "xyxy", "xywh", "cxcywh" or "polygon"; None if the headers are ambiguous.
        box_columns: the indices of the coordinate columns, or of one column with all four.
        size_columns: the indices of the image height and width; empty if there are none.
        overrides_by_box_format: if ambiguous, the override that selects each candidate format.
    """

    def __init__(self, headers: Sequence[str], context: str) -> None:
        self.headers = [normalize_header(header) for header in headers]
        self.field_indices = map_header_fields(headers)
        self._values_by_text: dict[str, float] = {}
        fields = set(self.field_indices)
        for box_format, box_fields in _list_box_field_candidates(fields):
            if fields.issuperset(box_fields):
                self.box_format = box_format
                break
        else:
            raise DataError(
                f"{context}: expected the box columns xmin,ymin,xmax,ymax or xmin,ymin,width,"
                f"height or xcenter,ycenter,width,height; got {','.join(headers)!r:.200}"
            )
        self.box_columns = [self.field_indices[field] for field in box_fields]
        other_fields = fields.difference(box_fields)
        size_fields = next(filter(other_fields.issuperset, IMAGE_SIZE_FIELDS), ())
        self.size_columns = [self.field_indices[field] for field in size_fields]
        self.overrides_by_box_format = {} if self.box_format else self._list_box_format_overrides()

    def _list_box_format_overrides(self) -> dict[str, str]:
        headers_by_format = {box_format: [box_format] for box_format in BOX_FORMATS}
        if len(self.box_columns) > 1:
            headers_by_format = {"xywh": ["xmin", "ymin"], "cxcywh": ["xcenter", "ycenter"]}
        return {
            box_format: self.format_override(dict(zip(self.box_columns, headers, strict=False)))
            for box_format, headers in headers_by_format.items()
        }

    def format_override(self, replacements: dict[int, str]) -> str:
        """Return the `dataset.columns` override for these headers, with `replacements` by index."""
        recognized = set(self.field_indices.values())
        headers = (
            replacements.get(index, header if index in recognized else "_")
            for index, header in enumerate(self.headers)
        )
        return f"dataset.columns=[{','.join(headers)}]"

    def _parse_coordinate(self, text: str, column: int, context: str) -> float:
        """Parse `text`. Equal pixel values share one float, which saves memory in large files."""
        if (value := self._values_by_text.get(text)) is None:
            value = parse_float(text, self.headers[column], context)
            if len(text) <= 4:
                self._values_by_text[text] = value
        return value

    def parse_box(self, cells: Sequence[str], context: str) -> Box:
        """Return the xyxy box in `cells`, or its raw coordinates if `box_format` is None."""
        if len(self.box_columns) > 1:
            values = [self._parse_coordinate(cells[i], i, context) for i in self.box_columns]
        else:
            texts = re.findall(r"[^\s,;()\[\]]+", cells[self.box_columns[0]])
            if len(values := [parse_float(text, "a coordinate", context) for text in texts]) != 4:
                raise DataError(f"{context}: a box must have 4 coordinates; got {len(values)}")
        if self.box_format == "polygon":
            return compute_bounding_box(values[0::2], values[1::2])
        return to_xyxy(self.box_format or "xyxy", *values)


def _list_box_field_candidates(fields: set[str]) -> list[tuple[str | None, tuple[str, ...]]]:
    """Return the (box format, required fields) pairs to try on `fields`, in order of preference."""
    candidates: list[tuple[str | None, tuple[str, ...]]] = [
        ("polygon", ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")),
        ("xyxy", ("x1", "y1", "x2", "y2")),
        ("xyxy", ("x", "y", "x2", "y2")),
    ]
    if fields.isdisjoint({"x2", "y2"}):  # otherwise, width and height may be those of the image
        wh = next((pair for pair in BOX_SIZE_FIELDS if pair[0] in fields), BOX_SIZE_FIELDS[-1])
        candidates += [
            ("xywh", ("x1", "y1", *wh)),
            ("cxcywh", ("cx", "cy", *wh)),
            (None, ("x", "y", *wh)),
        ]
    return [*candidates, *((name, (name,)) for name in BOX_FORMATS), (None, ("box",))]
