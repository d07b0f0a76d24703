"""Pascal VOC XML: one file per image, in the devkit's directories or next to the images."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import (
    ImageRecord,
    ObjectRecord,
    OutputImagesBySplit,
    ParsedAnnotations,
    WritableFormat,
    compute_rotated_box_bounds,
    parse_bool,
    parse_class_name,
    parse_declared_size,
    parse_float_fields,
    round_coordinate,
    write_lines,
)
from detectors.datasets.parsing import read_xml
from detectors.errors import DataError
from detectors.sanitizing import escape_control_characters

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
ROOT_TAG_PATTERN = re.compile(rb"<annotation[\s>/]")


class VocFormat(WritableFormat):
    """The Pascal VOC format. Crowd boxes are written as difficult boxes."""

    title = "Pascal VOC"
    has_file_per_image = True
    supported_fields = frozenset({"difficult"})
    image_directory = "JPEGImages"

    def find_files(self, file_index: FileIndex) -> list[str]:
        return file_index.find_files_by_content(ROOT_TAG_PATTERN.search, ".xml", per_image=True)

    def parse_file(self, path: str, annotations: ParsedAnnotations) -> list[ImageRecord]:
        root = read_xml(path)
        if root.tag != "annotation" or (
            len(root) and root.find("object") is None and root.find(".//bndbox") is not None
        ):
            raise DataError(
                f"{path} is not Pascal VOC: expected <object> directly under <annotation>"
            )
        objects = [
            _parse_object(x, path, f"object {i}") for i, x in enumerate(root.findall("object"), 1)
        ]
        height, width = (root.findtext(f"size/{tag}", "").strip() for tag in ("height", "width"))
        size = parse_declared_size(height, width, path)
        hint = root.findtext("filename", "").strip()
        return [ImageRecord(path, objects, declared_size=size, image_path_hint=hint)]

    def write_annotations(
        self, images_by_split: OutputImagesBySplit, class_names: Sequence[str], directory: Path
    ) -> None:
        for split, output_images in images_by_split.items():
            write_lines(
                directory / "ImageSets/Main" / f"{split}.txt", (x.path.stem for x in output_images)
            )
            for image_path, (height, width), objects, _ in output_images:
                lines = [
                    f"  <filename>{_escape_text(image_path.name)}</filename>",
                    "  "
                    f"<size><width>{width}</width><height>{height}</height><depth>3</depth></size>",
                ]
                for box, label, difficult, crowd, _ in objects.tolist():
                    corners = "".join(
                        f"<{tag}>{round_coordinate(x)}</{tag}>"
                        for tag, x in zip(CORNER_TAGS, box, strict=True)
                    )
                    lines += [
                        "  <object>",
                        f"    <name>{_escape_text(class_names[label])}</name>",
                        f"    <difficult>{int(difficult or crowd)}</difficult>",
                        f"    <bndbox>{corners}</bndbox>",
                        "  </object>",
                    ]
                path = directory / "Annotations" / f"{image_path.stem}.xml"
                write_lines(path, ["<annotation>", *lines, "</annotation>"])


def _parse_object(element: Element, path: str, location: str) -> ObjectRecord:
    """Parse an <object> element, applying the rotation attribute that CVAT adds."""
    context = f"{path}, {location}"
    if (corners := element.find("bndbox")) is None:
        raise DataError(f"{context}: <bndbox> is missing")
    x1, y1, x2, y2 = parse_float_fields(corners.findtext, CORNER_TAGS, context)
    box = x1, y1, x2, y2
    if (attributes := element.find("attributes")) is not None:
        box = compute_rotated_box_bounds(
            box, attributes.findtext("attribute[name='rotation']/value"), context
        )
    difficult = parse_bool(element.findtext("difficult"), "difficult", context)
    return ObjectRecord(
        parse_class_name(element.findtext("name"), context), box, location, difficult
    )


def _escape_text(text: str) -> str:
    """Escape `text` for XML 1.0, which forbids most control characters even as references."""
    return escape(escape_control_characters(text))
