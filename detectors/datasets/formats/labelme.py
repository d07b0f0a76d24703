"""LabelMe JSON: one file per image. Each shape is converted to its bounding box."""

import math
import re
from typing import Any

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Format,
    ImageRecord,
    ObjectRecord,
    ParsedAnnotations,
    compute_bounding_box,
    parse_bool,
    parse_class_name,
    parse_declared_size,
    parse_floats,
)
from detectors.errors import DataError
from detectors.files import read_json
from detectors.problems import Problem, ProblemCode

KEY_PATTERN = re.compile(rb'"(?:shapes|imagepath|imagedata)"\s*:')
SHAPES_WITH_AREA = "rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle"


class LabelMeFormat(Format):
    """The JSON files of the LabelMe desktop tool."""

    title = "LabelMe"
    has_file_per_image = True

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(KEY_PATTERN.search, ".json", per_image=True)

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        content = read_json(path)
        if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
            raise DataError(f'{path}: LabelMe JSON needs a list under "shapes"')
        size = parse_declared_size(content.get("imageHeight"), content.get("imageWidth"), path)
        objects = _parse_objects(content["shapes"], path, annotations)
        if content["shapes"] and not objects:  # it has objects, so it is not background
            return []
        hint = str(content.get("imagePath") or "")
        return [ImageRecord(path, objects, declared_size=size, image_path_hint=hint)]


def _parse_objects(
    shapes: list[Any], path: str, annotations: ParsedAnnotations
) -> list[ObjectRecord]:
    """Parse `shapes`, merging polygons with the same label and `group_id` into one object."""
    objects: dict[object, ObjectRecord] = {}
    for index, shape in enumerate(shapes, 1):
        context = f"{path}, shape {index}"
        try:
            shape_type = (shape.get("shape_type") or "polygon").strip().lower()
            flags = shape.get("flags") or {}
            points = [parse_floats(point, ("x", "y"), context) for point in shape["points"]]
            if shape_type == "circle":
                (x, y), radius = points[0], math.dist(*points)
                points = [[x - radius, y - radius], [x + radius, y + radius]]
            xs, ys = map(list, zip(*points, strict=True))
            difficult = parse_bool(
                shape.get("difficult") or flags.get("difficult"), "difficult", context
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise DataError(f"{context} must have points as [x, y] pairs") from error
        if shape_type not in SHAPES_WITH_AREA:
            if not shape_type.startswith(("point", "line")):
                raise DataError(
                    f"{context}: shape_type {shape_type!r:.60} is unknown; "
                    f"expected one of {', '.join(SHAPES_WITH_AREA)}"
                )
            annotations.problems.append(Problem(ProblemCode.LABELME_SHAPE, context))
            continue
        name, group_id = parse_class_name(shape.get("label"), context), shape.get("group_id")
        key = (name, str(group_id)) if shape_type == "polygon" and group_id is not None else index
        if key in objects:
            xs += objects[key].box[0::2]
            ys += objects[key].box[1::2]
        objects[key] = ObjectRecord(name, compute_bounding_box(xs, ys), f"shape {index}", difficult)
    return list(objects.values())
