"""Render self-contained HTML reports. All user-provided text is escaped."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from detectors.ops.tiling import Window
from detectors.preprocessing import Pixels
from detectors.structures import Size
from detectors.visualization.draw import get_class_color

THUMBNAIL_SIZE = 480
MIN_WINDOW_SIZE = 48


def write_html_report(path: Path, template: str, names: Sequence[str], **values: Any) -> None:
    """Write the page of `render_html` to `path`."""
    path.write_text(render_html(template, names, **values), encoding="utf-8", errors="replace")


def render_html(template: str, names: Sequence[str], **values: Any) -> str:
    """Render `template` with `values`, the class `names` and their `colors`."""
    environment = Environment(
        loader=PackageLoader("detectors.visualization"), autoescape=True, trim_blocks=True
    )
    colors = ["#{:02x}{:02x}{:02x}".format(*get_class_color(label)) for label in range(len(names))]
    return environment.get_template(template).render(names=names, colors=colors, **values)


def build_gallery_item(
    pixels: Pixels,
    boxes: np.ndarray,
    labels: Sequence[int],
    *,
    dashed: Sequence[bool] | None = None,
    scores: Sequence[float] | None = None,
    caption: str = "",
) -> dict[str, Any]:
    """Return an item of the `gallery` macro: a thumbnail with `boxes` [N, 4] (xyxy pixels)."""
    height, width = pixels.shape[:2]
    percent_boxes = (100 * boxes.astype(float) / (width, height, width, height)).round(2).tolist()
    defaults = [None] * len(labels)
    return {
        "jpeg": _encode_jpeg_base64(pixels, THUMBNAIL_SIZE),
        "boxes": list(
            zip(percent_boxes, labels, dashed or defaults, scores or defaults, strict=True)
        ),
        "caption": caption,
    }


def compute_crop_window(boxes: np.ndarray, size: Size, margin: float = 0.3) -> Window:
    """Return a square window around `boxes` [N, 4], inside an image of `size` if it fits.

    `margin` is the padding on each side, as a fraction of the longer side of the boxes' union.
    """
    start, end, limits = boxes[:, :2].min(0), boxes[:, 2:].max(0), np.array(size[::-1])
    side = min(max((end - start).max() * (1 + 2 * margin), MIN_WINDOW_SIZE), limits.max())
    corner = ((start + end - side) / 2).clip(0, limits - side)
    corner = np.where(side <= limits, corner, (limits - side) / 2)
    x, y = corner.round().astype(int).tolist()
    return x, y, x + round(side), y + round(side)


def build_overlay(
    pixels: Pixels, window: Window, side: int = THUMBNAIL_SIZE, **layers: Any
) -> dict[str, Any]:
    """Return the argument of the `scene` macro: a crop of `pixels` with boxes as SVG paths.

    Args:
        window: The crop in xyxy pixels, which may extend beyond the image.
        side: The maximum side of the embedded JPEG, in pixels.
        layers: Boxes [N, 4] in image pixels, by CSS class. Later layers are drawn on top.
    """
    x1, y1, x2, y2 = window
    height, width = pixels.shape[:2]
    left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
    return {
        "jpeg": _encode_jpeg_base64(pixels[top:bottom, left:right], side),
        "view_box": (x1, y1, x2 - x1, y2 - y1),
        "image_box": (left, top, right - left, bottom - top),
        "layers": {name: _boxes_to_svg_path(boxes) for name, boxes in layers.items() if len(boxes)},
    }


def render_iframe(page: Path) -> str:
    """Return an iframe with the HTML file `page`, which isolates its styles in a notebook."""
    content = html.escape(page.read_text(encoding="utf-8"))
    return f'<iframe srcdoc="{content}" style="width: 100%; height: 40em; border: 0"></iframe>'


def _boxes_to_svg_path(boxes: Any) -> str:
    rows = np.asarray(boxes, float).round(1).tolist()
    return "".join(f"M{x1:g} {y1:g}H{x2:g}V{y2:g}H{x1:g}z" for x1, y1, x2, y2 in rows)


def _encode_jpeg_base64(pixels: Pixels, side: int) -> str:
    image, encoded = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(encoded, "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()
