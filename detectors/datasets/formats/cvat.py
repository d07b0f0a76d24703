"""CVAT XML 1.1, for images or video. Each shape is converted to its bounding box."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    Box,
    ImageRecord,
    ObjectRecord,
    OutputImage,
    OutputImagesBySplit,
    ParsedAnnotations,
    WritableFormat,
    compute_ellipse_bounds,
    compute_rotated_box_bounds,
    parse_bool,
    parse_class_name,
    parse_declared_size,
    parse_float,
    parse_float_fields,
    parse_polygon_bounds,
    round_coordinate,
    write_lines,
)
from detectors.datasets.parsing import read_xml
from detectors.datasets.paths import find_split_in_name
from detectors.errors import DataError
from detectors.problems import Problem, ProblemCode
from detectors.sanitizing import escape_control_characters

MAX_FRAMES = 1_000_000
CORNER_ATTRIBUTES = "xtl", "ytl", "xbr", "ybr"
MASK_ATTRIBUTES = "left", "top", "width", "height"
LABEL_TYPES_WITHOUT_BOX = "tag", "points", "polyline", "cuboid", "skeleton"


@dataclass
class TrackedFrame:
    """What the tracks of a video export have on one frame."""

    objects: list[ObjectRecord] = field(default_factory=list)
    is_exported: bool = False  # the file lists a shape on it, so it was not deleted
    has_unsupported_shape: bool = False


class CvatFormat(WritableFormat):
    """The "CVAT for images" and "CVAT for video" exports."""

    title = "CVAT XML"
    supported_fields = frozenset({"difficult", "crowd", "class order"})
    image_directory = "images/{split}"

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(re.compile(rb"<annotations[\s>]").search, ".xml")

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        records = []
        frames: defaultdict[int, TrackedFrame] = defaultdict(TrackedFrame)

        def handle_image(element: Element) -> None:
            with annotations.error_collector:
                record = _parse_image(element, path, annotations)
                # An image with only unsupported shapes has objects, so it is not background.
                if record.objects or all(shape.tag == "tag" for shape in element):
                    records.append(record)

        def handle_track(element: Element) -> None:
            with annotations.error_collector:
                _add_track(element, frames, path, annotations)

        root = read_xml(path, {"image": handle_image, "track": handle_track})
        annotations.class_names += [
            parse_class_name(label.findtext("name"), path)
            for label in root.iterfind("meta/*/labels/label")
            if label.findtext("type") not in LABEL_TYPES_WITHOUT_BOX
        ]
        if root.find("track") is not None:
            records += _build_frame_records(frames, root, path, annotations.file_index)
        # The export of a single task or job declares its subset in the metadata.
        split = find_split_in_name(root.findtext("meta/*/subset") or "")
        for record in records:
            record.split = record.split or split
        return records

    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        class_names = [escape_control_characters(name) for name in class_names]
        for split, output_images in images_by_split.items():
            root = Element("annotations")
            SubElement(root, "version").text = "1.1"
            task = SubElement(SubElement(root, "meta"), "task")
            SubElement(task, "subset").text = split
            labels = SubElement(task, "labels")
            for name in class_names:
                SubElement(SubElement(labels, "label"), "name").text = name
            for index, output_image in enumerate(output_images):
                root.append(_build_image_element(output_image, index, class_names))
            indent(root)
            write_lines(directory / f"{split}.xml", [tostring(root, encoding="unicode")])


def _build_image_element(image: OutputImage, index: int, class_names: Sequence[str]) -> Element:
    """Return the <image> element for `image`. Flags and scores become attributes of its boxes."""
    height, width = map(str, image.size)
    name = escape_control_characters(image.path.name)
    element = Element("image", id=str(index), name=name, width=width, height=height)
    for row, (box, label, difficult, crowd, _) in enumerate(image.objects.tolist()):
        corners = {
            key: str(round_coordinate(x)) for key, x in zip(CORNER_ATTRIBUTES, box, strict=True)
        }
        shape = SubElement(element, "box", corners, label=class_names[label], occluded="0")
        if difficult:
            SubElement(shape, "attribute", name="difficult").text = "true"
        if crowd:
            SubElement(shape, "attribute", name="is_crowd").text = "true"
        if image.scores is not None:
            SubElement(shape, "attribute", name="score").text = f"{image.scores[row]:.4f}"
    return element


def _parse_image(element: Element, path: str, annotations: ParsedAnnotations) -> ImageRecord:
    """Parse an <image> element and its shapes."""
    name, subset = element.get("name", "").strip(), element.get("subset", "")
    location = f"image {element.get('id', name)}"
    shapes = (
        _parse_object(shape, shape.get("label"), path, f"image {name}, shape {index}", annotations)
        for index, shape in enumerate(element, 1)
    )
    size = parse_declared_size(element.get("height"), element.get("width"), f"{path}, {location}")
    image_path = f"{subset}/{name}" if subset else name  # projects use images/SUBSET
    objects = list(filter(None, shapes))
    return ImageRecord(path, objects, image_path, location, find_split_in_name(subset), size)


def _add_track(
    track: Element,
    frames: defaultdict[int, TrackedFrame],
    path: str,
    annotations: ParsedAnnotations,
) -> None:
    """Add `track` to `frames` where it is visible, interpolating linearly between keyframes."""
    keyframes = []
    for shape in track:
        location = f"track {track.get('id')}, frame {shape.get('frame')}"
        frame = _parse_frame_number(shape.get("frame"), f"{path}, {location}")
        is_outside = parse_bool(shape.get("outside"), "outside", f"{path}, {location}")
        if item := _parse_object(shape, track.get("label"), path, location, annotations):
            keyframes.append((frame, item, is_outside))
        if not is_outside:
            frames[frame].is_exported = True
            frames[frame].has_unsupported_shape |= item is None
            frames[frame].objects += [item] if item else []
    keyframes.sort(key=lambda keyframe: keyframe[0])
    for (start, first, is_outside), (end, last, _) in pairwise(keyframes):
        for frame in range(start + 1, start if is_outside else end):
            fraction = (frame - start) / (end - start)
            box = [a + fraction * (b - a) for a, b in zip(first.box, last.box, strict=True)]
            item = ObjectRecord(first.name, box, first.location, first.difficult, first.crowd)
            frames[frame].objects.append(item)


def _build_frame_records(
    frames: defaultdict[int, TrackedFrame],
    root: Element,
    path: str,
    file_index: FileIndex | None,
) -> list[ImageRecord]:
    """Return a record for each frame of the task, including frames without objects."""
    if len(tasks := root.findall("meta//task") or root.findall("meta/job")) > 1:
        raise DataError(
            f'{path} has tracks of {len(tasks)} tasks; expected 1. Export it as "CVAT for images"'
        )
    frame_numbers: range | list[int] = sorted(frames)
    if tasks and tasks[0].findtext("stop_frame"):
        start, stop = (
            _parse_frame_number(tasks[0].findtext(tag) or 0, f"{path}, {tag}")
            for tag in ("start_frame", "stop_frame")
        )
        step = re.fullmatch(r"step=([1-9]\d{0,6})", tasks[0].findtext("frame_filter") or "")
        frame_numbers = range(start, stop + 1, int(step[1]) if step else 1)
    if file_index and frame_numbers:
        is_image_task = bool(tasks) and tasks[0].findtext("mode") == "annotation"
        _check_frame_images(frame_numbers, file_index, path, is_image_task=is_image_task)
        # Deleted frames are not exported, and neither are their objects.
        frame_numbers = [
            n for n in frame_numbers if frames[n].is_exported or _has_frame_image(file_index, n)
        ]
    split = find_split_in_name(tasks[0].findtext("subset") or "") if tasks else None
    height, width = (root.findtext(f"meta//original_size/{tag}") for tag in ("height", "width"))
    size = parse_declared_size(height, width, path)
    return [
        ImageRecord(path, frames[n].objects, f"frame_{n:06}", f"frame {n}", split, size)
        for n in frame_numbers
        if frames[n].objects or not frames[n].has_unsupported_shape  # else it is not background
    ]


def _has_frame_image(file_index: FileIndex, frame: int) -> bool:
    return bool(file_index.find_images_by_stem(f"frame_{frame:06}"))


def _check_frame_images(
    frame_numbers: Sequence[int], file_index: FileIndex, path: str, *, is_image_task: bool
) -> None:
    """Raise `DataError` if the images' names may be numbered differently from `frame_numbers`."""
    # In an image task, a frame number is an index into a list of images that the file omits.
    if is_image_task and not all(_has_frame_image(file_index, n) for n in frame_numbers):
        raise DataError(
            f"{path} refers to the images of an image task by index, not by name; export the task "
            'as "CVAT for images"'
        )
    first, last = frame_numbers[0], frame_numbers[-1]
    if (
        first == 0
        and not _has_frame_image(file_index, 0)
        and _has_frame_image(file_index, last + 1)
    ):
        raise DataError(
            f"{path} has frames 0 to {last}, but the images are numbered from 1 to {last + 1}; "
            'export the task with its images, or as "CVAT for images"'
        )


def _parse_frame_number(text: object, context: str) -> int:
    if not 0 <= (frame := int(parse_float(text, "frame", context))) <= MAX_FRAMES:
        raise DataError(f"{context}: frame must be in [0, {MAX_FRAMES}]; got {frame}")
    return frame


def _parse_object(
    shape: Element, label: str | None, path: str, location: str, annotations: ParsedAnnotations
) -> ObjectRecord | None:
    """Return the object for `shape`, or record a problem and return None if it has no area."""
    context = f"{path}, {location}"
    if (box := _parse_box(shape, context)) is None:
        annotations.problems.append(Problem(ProblemCode.CVAT_SHAPE, context))
        return None
    attributes = {x.get("name", "").lower(): x.text for x in shape} if len(shape) else {}
    difficult = parse_bool(attributes.get("difficult"), "difficult", context)
    crowd = parse_bool(attributes.get("is_crowd") or attributes.get("iscrowd"), "crowd", context)
    return ObjectRecord(parse_class_name(label, context), box, location, difficult, crowd)


def _parse_box(shape: Element, context: str) -> Box | None:
    """Return the bounding box of a polygon, mask, ellipse or box, and None for other shapes."""
    match shape.tag:
        case "polygon":
            points = re.split("[,;]", shape.get("points", ""))
            if len(points) % 2:
                raise DataError(f"{context}: points must be x,y pairs; got {len(points)} values")
            return parse_polygon_bounds(points[0::2], points[1::2], context)
        case "mask":
            left, top, width, height = parse_float_fields(shape.get, MASK_ATTRIBUTES, context)
            return left, top, left + width, top + height
        case "ellipse":
            angle = math.radians(parse_float(shape.get("rotation") or 0, "rotation", context))
            ellipse = parse_float_fields(shape.get, ("cx", "cy", "rx", "ry"), context)
            return compute_ellipse_bounds(ellipse, angle)
        case "box":
            x1, y1, x2, y2 = parse_float_fields(shape.get, CORNER_ATTRIBUTES, context)
            return compute_rotated_box_bounds((x1, y1, x2, y2), shape.get("rotation"), context)
    return None
