"""Label Studio exports, whose coordinates are percentages of the image size."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from xml.sax.saxutils import quoteattr

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Box,
    ImageRecord,
    ObjectRecord,
    OutputImage,
    OutputImagesBySplit,
    ParsedAnnotations,
    WritableFormat,
    compute_bounding_box,
    parse_class_name,
    parse_float,
    parse_float_fields,
    round_coordinate,
    translate_structure_errors,
    write_lines,
)
from detectors.datasets.parsing import detect_delimiter, iter_csv_rows
from detectors.errors import DataError
from detectors.files import read_json, read_text, write_json
from detectors.io.image import IMAGE_SUFFIXES
from detectors.problems import Problem, ProblemCode
from detectors.sanitizing import escape_control_characters

KEY_PATTERN = re.compile(
    rb'"original_width"+\s*:|"(?:rectangle|polygon)labels"+\s*:|"lead_time"|"was_cancelled"'
)
CSV_HEADERS = frozenset({"annotation_id", "annotator", "image"})
LABEL_KEYS = "rectanglelabels", "polygonlabels", "ellipselabels", "labels"
GEOMETRY_KEYS = frozenset({"x", "points", "rle", "vertices", "imageDataURL", "original_width"})

# The query of a local file, and of an upload that is kept in cloud storage.
PATH_QUERY_PATTERN = re.compile(r"(?:d|filepath)=(.*)")


class Annotation(NamedTuple):
    """One annotator's regions for one task. Per image, the highest `sort_key` is used."""

    sort_key: tuple[bool, str]  # is marked as ground truth, creation time
    data: dict[str, Any]  # the task's, with its image paths
    regions: list[dict[str, Any]]
    location: str


class LabelStudioFormat(WritableFormat):
    """Label Studio's JSON, JSON-MIN and CSV exports."""

    title = "Label Studio"
    supported_fields = frozenset[str]()
    image_directory = "images/{split}"

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(KEY_PATTERN.search, ".json", ".csv", ".tsv")

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> Iterator[ImageRecord]:
        content = read_json(path) if path.lower().endswith(".json") else _read_csv_tasks(path)
        submitted: list[Annotation] = []
        for index, task in enumerate(content if isinstance(content, list) else [content], 1):
            with translate_structure_errors(f"{path}, task {index}", "a Label Studio task"):
                submitted += _iter_annotations(task, f"task {index}")
        for image, candidates in _group_annotations_by_image(submitted, path).items():
            *superseded, (_, _, regions, location) = sorted(candidates, key=lambda x: x.sort_key)
            annotations.problems += [
                Problem(ProblemCode.SUPERSEDED_ANNOTATION, f"{path}, {x.location}")
                for x in superseded
            ]
            with annotations.error_collector:
                objects = list(_parse_objects(regions, path, location, annotations))
                # An image with only unsupported regions has objects, so it is not background.
                if objects or not regions:
                    yield ImageRecord(path, objects, image, location, is_normalized=True)

    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        for split, output_images in images_by_split.items():
            tasks = [_build_task(image, class_names) for image in output_images]
            write_json(directory / f"{split}.json", tasks, indent=None)
        names = (quoteattr(escape_control_characters(name)) for name in class_names)
        labeling_config = [
            "<View>",
            '  <Image name="image" value="$image"/>',
            '  <RectangleLabels name="label" toName="image">',
            *(f"    <Label value={name}/>" for name in names),
            "  </RectangleLabels>",
            "</View>",
        ]
        write_lines(directory / "labeling_config.html", labeling_config)


def _build_task(image: OutputImage, class_names: Sequence[str]) -> dict[str, Any]:
    """Return the task for `image`: an annotation, or a prediction if the objects have scores."""
    height, width = image.size
    boxes = 100 * image.objects["box"] / (width, height, width, height)
    boxes[:, 2:] -= boxes[:, :2]
    results = []
    for index, (box, label) in enumerate(zip(boxes.tolist(), image.objects["label"], strict=True)):
        xywh = (round_coordinate(value, 6) for value in box)
        value = dict(zip(("x", "y", "width", "height"), xywh, strict=True))
        result = {
            "id": str(index),
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "value": {**value, "rotation": 0, "rectanglelabels": [class_names[label]]},
        }
        if image.scores is not None:
            result["score"] = round(image.scores[index], 4)
        results.append(result)
    data = {"image": f"/data/local-files/?d={quote(str(image.path))}"}
    if image.scores is not None:
        return {"data": data, "predictions": [{"result": results}]}
    return {"data": data, "annotations": [{"result": results, "was_cancelled": False}]}


def _read_csv_tasks(path: str) -> list[dict[str, Any]]:
    """Return the rows of a CSV export as JSON-MIN tasks, decoding the cells that list regions."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = list(iter_csv_rows(io.StringIO(text, newline=None), detect_delimiter(text), path))
    start = next((i for i, (_, cells) in enumerate(rows) if CSV_HEADERS.intersection(cells)), 0)
    headers = rows[start][1] if rows else []
    tasks: dict[int, dict[str, Any]] = {
        line_number: dict(zip(headers, cells, strict=False))
        for line_number, cells in rows[start:]
        if cells != headers
    }
    region_columns = {
        key for row in tasks.values() for key in row if KEY_PATTERN.search(row[key].encode())
    }
    for line_number, row in tasks.items():
        for key in region_columns:
            try:
                row[key] = json.loads(row.get(key) or "[]")
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{path}, line {line_number}: {key} must be a JSON list of regions"
                ) from error
    return list(tasks.values())


def _iter_annotations(task: dict[str, Any], location: str) -> Iterator[Annotation]:
    """Yield the annotations of `task`, without cancelled ones or predictions."""
    if not isinstance(task.get("data"), dict):  # JSON-MIN has one flat annotation per entry
        regions = [
            item | {"to_name": key}  # it omits `to_name`, but each image has its own key
            for key, items in task.items()
            if isinstance(items, list)
            for item in items
            if isinstance(item, dict) and _is_region(item)
        ]
        if (regions or task.get("annotation_id")) and task.get("was_cancelled") is not True:
            yield Annotation((False, str(task.get("created_at"))), task, regions, location)
        return
    for entry in task.get("annotations") or task.get("completions") or []:
        if entry.get("was_cancelled") or entry.get("skipped"):
            continue
        regions_by_id: dict[object, dict[str, Any]] = {}  # labels may be a separate result
        for index, result in enumerate(entry["result"] or []):
            if _is_region(value := result.get("value") or {}):
                regions_by_id.setdefault(result.get("id", index), {}).update(result | value)
        sort_key = bool(entry.get("ground_truth")), str(entry.get("created_at"))
        yield Annotation(sort_key, task["data"], list(regions_by_id.values()), location)


def _is_region(value: dict[str, Any]) -> bool:
    """Return whether the result `value` marks a part of an image, in a supported shape or not."""
    return not GEOMETRY_KEYS.isdisjoint(value) or any(key.endswith("labels") for key in value)


def _group_annotations_by_image(
    submitted: Sequence[Annotation], path: str
) -> dict[str, list[Annotation]]:
    """Return for each image the `submitted` annotations, reduced to the regions on that image."""
    targets = {str(region.get("to_name")) for entry in submitted for region in entry.regions}
    annotations_by_image = defaultdict(list)
    for entry in submitted:
        context = f"{path}, {entry.location}"
        with translate_structure_errors(context, "a Label Studio task"):
            groups = _group_regions_by_image(entry.regions, entry.data, len(targets), context)
        for image, regions in groups.items():
            annotations_by_image[image].append(entry._replace(regions=regions))
    return annotations_by_image


def _group_regions_by_image(
    regions: list[dict[str, Any]], data: dict[str, Any], target_count: int, context: str
) -> dict[str, list[dict[str, Any]]]:
    """Assign `regions` to the images in the task `data`, by their `to_name` and `item_index`.

    `target_count` is the number of distinct `to_name` values in the file.
    """
    images_by_key = {key: names for key in data if (names := _parse_image_names(data[key]))}
    if not images_by_key:
        raise DataError(f"{context} has no image path or URL")
    default_images = None
    if len(images_by_key) == 1:
        (default_images,) = images_by_key.values()
    elif target_count <= 1:
        default_images = images_by_key.get("image")
    regions_by_image: dict[str, list[dict[str, Any]]] = {}
    for region in regions or [{}]:
        images = images_by_key.get(region.get("to_name", ""), default_images)
        if region and (not images or (len(images) > 1 and "item_index" not in region)):
            raise DataError(
                f"{context} has several images, and a region does not identify its own. Use the "
                "full JSON export, with each <Image> tag named after its data key"
            )
        for image in images or []:
            regions_by_image.setdefault(image, [])
        if region and images:
            regions_by_image[images[region.get("item_index") or 0]].append(region)
    return regions_by_image


def _parse_image_names(value: object) -> list[str]:
    """Return the image paths in a data `value`: uploads, local-files queries or bucket URLs."""
    names = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            url, _, query = item.partition("?")
            match = PATH_QUERY_PATTERN.match(query)
            names.append(unquote(match[1] if match else url))
    has_images = any(name.lower().endswith(tuple(IMAGE_SUFFIXES)) for name in names)
    return names if has_images else []


def _parse_objects(
    regions: list[dict[str, Any]], path: str, task_location: str, annotations: ParsedAnnotations
) -> Iterator[ObjectRecord]:
    """Yield one object per label of each region. Regions without a box are recorded as problems."""

    def get_geometry_key(region: dict[str, Any]) -> str:
        return repr([region.get(key) for key in ("x", "y", "width", "height", "points")])

    labeled_geometries: set[str] = set()  # filled if a region has its labels in another result
    for index, region in enumerate(regions, 1):
        location = f"{task_location}, region {index}"
        context = f"{path}, {location}"
        names = next(filter(None, map(region.get, LABEL_KEYS)), None)
        if (box := _parse_box(region, context)) is None:
            is_known = "x" in region or "rle" in region
            code = ProblemCode.LABEL_STUDIO_SHAPE if is_known else ProblemCode.UNSUPPORTED_SHAPE
            annotations.problems.append(Problem(code, context))
        elif names:
            for name in names if isinstance(names, list) else [names]:
                yield ObjectRecord(parse_class_name(name, context), box, location)
        else:
            labeled_geometries = labeled_geometries or {
                get_geometry_key(x) for x in regions if any(map(x.get, LABEL_KEYS))
            }
            if get_geometry_key(region) not in labeled_geometries:
                raise DataError(f"{context} has no label; label or delete the region")


def _parse_box(region: dict[str, Any], context: str) -> Box | None:
    """Return the normalized bounding box of `region`, or None if its shape is unsupported."""

    def parse_percentages(*keys: str) -> list[float]:
        return [value / 100 for value in parse_float_fields(region.get, keys, context)]

    if "points" in region:
        try:
            xs, ys = zip(*region["points"], strict=True)
        except (TypeError, ValueError) as error:
            raise DataError(f"{context} must have points as [x, y] pairs") from error
        return compute_bounding_box(
            *([parse_float(x, "a coordinate", context) / 100 for x in axis] for axis in (xs, ys))
        )
    if "height" not in region and "radiusX" not in region:
        return None
    # Rotation is clockwise about (x, y) in pixel space, so it depends on the aspect ratio.
    angle, aspect_ratio = (
        math.radians(parse_float(region.get("rotation") or 0, "rotation", context)),
        1.0,
    )
    if angle:
        width, height = parse_percentages("original_width", "original_height")
        aspect_ratio = width / height if width > 0 and height > 0 else 1
    cos, sin = math.cos(angle), math.sin(angle)
    if "radiusX" in region:
        x, y, rx, ry = parse_percentages("x", "y", "radiusX", "radiusY")
        dx, dy = (
            math.hypot(rx * cos, ry * sin / aspect_ratio),
            math.hypot(rx * sin * aspect_ratio, ry * cos),
        )
        return x - dx, y - dy, x + dx, y + dy
    x, y, width, height = parse_percentages("x", "y", "width", "height")
    if not angle and min(width, height) >= 0:
        return x, y, x + width, y + height
    offsets = [(0, 0), (width, 0), (0, height), (width, height)]
    return compute_bounding_box(
        [x + dx * cos - dy * sin / aspect_ratio for dx, dy in offsets],
        [y + dx * sin * aspect_ratio + dy * cos for dx, dy in offsets],
    )
