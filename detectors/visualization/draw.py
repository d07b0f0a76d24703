"""Draw boxes and captions on images, in an installed font that has the captions' glyphs."""

from __future__ import annotations

import colorsys
import logging
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detectors.errors import ConfigError
from detectors.preprocessing import Pixels, to_unit_range
from detectors.structures import Batch, to_numpy

if TYPE_CHECKING:
    from torch import Tensor


logger = logging.getLogger(__name__)
GOLDEN_RATIO = (5**0.5 - 1) / 2
Color = tuple[int, int, int]
UNCONFIRMED_COLOR = 160, 160, 160


def validate_font(path: str | Path | None) -> None:
    """Raise `ConfigError` unless `path` is None or a readable font file."""
    if path is not None:
        load_font(Path(path).expanduser(), 10)


@lru_cache
def load_font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    """Load the font at `path` with `size` in pixels."""
    try:
        return ImageFont.truetype(path, size)
    except OSError as error:
        raise ConfigError(
            f"font: {path} cannot be read; expected a .ttf, .ttc or .otf file"
        ) from error


@lru_cache(4096)
def find_font(text: str, preferred: str | Path | None = None) -> Path | None:
    """Return a font with all glyphs of `text`, or None if there is none.

    The search order is `preferred`, the default font, then the installed fonts.
    """
    if text.isascii():
        return Path(preferred).expanduser() if preferred else _get_default_font()
    from matplotlib import font_manager, ft2font  # slow to import

    installed_fonts = sorted(
        font_manager.findSystemFonts(),
        key=lambda name: ("Sans" not in name, "Regular" not in name, name),
    )
    for path in map(Path, [*filter(None, [preferred]), _get_default_font(), *installed_fonts]):
        with suppress(OSError, RuntimeError, ConfigError):  # a font that FreeType cannot scale
            path = path.expanduser()
            font = ft2font.FT2Font(str(path))
            has_glyphs = all(font.get_char_index(ord(character)) for character in f"{text} 0.")
            if has_glyphs and "LastResort" not in path.name:
                load_font(path, 11)
                return path
    logger.warning(
        "No installed font has the glyphs of %r, so the class index is drawn instead. Install a "
        "font, or pass font=FILE to predict.",
        text,
    )
    return None


@lru_cache
def _get_default_font() -> Path:
    """Return the path of Matplotlib's bundled font, without importing Matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"


def get_class_color(label: int) -> Color:
    """Return the RGB color of `label`. Golden-ratio hue steps keep adjacent labels distinct."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + label * GOLDEN_RATIO) % 1, 0.85, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes_pil(
    pixels: Pixels,
    boxes: Tensor,
    labels: Tensor,
    class_names: Sequence[str],
    scores: Tensor | None = None,
    font_file: str | Path | None = None,
) -> Image.Image:
    """Return the result of `draw_boxes` as a PIL image."""
    return Image.fromarray(draw_boxes(pixels, boxes, labels, class_names, scores, font_file))


def draw_boxes(
    pixels: Pixels,
    boxes: Tensor | np.ndarray,
    labels: Tensor | np.ndarray,
    class_names: Sequence[str],
    scores: Tensor | np.ndarray | None = None,
    font_file: str | Path | None = None,
    tracks: Tensor | np.ndarray | None = None,
) -> Pixels:
    """Return a copy of `pixels` with boxes and captions. Earlier boxes are drawn on top.

    Args:
        pixels: uint8 RGB [H, W, 3].
        boxes: [K, 4] xyxy pixels.
        labels: [K] indices into `class_names`, which select the colors.
        scores: [K], appended to the captions.
        font_file: The preferred font; see `find_font`.
        tracks: [K] track IDs, which select the colors instead. A negative ID is drawn in gray.
    """
    image, (height, width, _) = pixels.copy(), pixels.shape
    boxes = to_numpy(boxes)
    # The font size follows the image size, limited by the box size. With tracks it is constant.
    scale = math.sqrt(width * height)
    if len(boxes) and tracks is None:
        median_box_size = statistics.median_low((boxes[:, 2:] - boxes[:, :2]).max(1).tolist())
        scale = min(scale, max(12 * median_box_size, 640))
    font_size = max(round(scale / (45 if tracks is None else 60)), 10)
    thickness = max(round(scale / 300), 1)
    corners = boxes.round().astype(int).clip(0).tolist()
    color_keys = (labels if tracks is None else tracks).tolist()
    colors = [get_class_color(key) if key >= 0 else UNCONFIRMED_COLOR for key in color_keys]
    for (x1, y1, x2, y2), color in zip(corners[::-1], colors[::-1], strict=True):
        box = image[y1 : y2 + 1, x1 : x2 + 1]
        box[:thickness] = box[-thickness:] = box[:, :thickness] = box[:, -thickness:] = color
    for index, label in reversed(list(enumerate(labels.tolist()))):
        name = " ".join(class_names[label].split())
        if (font := find_font(name, font_file)) is None:
            name, font = f"class {label}", find_font("", font_file)
        words = [f"#{color_keys[index]}"] if tracks is not None and color_keys[index] >= 0 else []
        words += [name] if scores is None else [name, f"{scores[index]:.2f}"]
        caption = render_caption(words, font, font_size, colors[index])[:height, :width]
        (x1, y1, _, _), (caption_height, caption_width, _) = corners[index], caption.shape
        left = min(x1, width - caption_width)
        top = min(y1 - caption_height if y1 >= caption_height else y1, height - caption_height)
        image[top : top + caption_height, left : left + caption_width] = caption
    return image


def render_caption(words: Sequence[str], font: Path | None, size: int, color: Color) -> Pixels:
    """Return `words` in black or white, whichever contrasts more, on a `color` background."""
    red, green, blue = color
    text_level = 0 if 0.3 * red + 0.59 * green + 0.11 * blue > 140 else 255
    palette = np.linspace(color, (text_level,) * 3, 256).astype(np.uint8)
    return palette.take(np.hstack([_render_text_mask(word, font, size) for word in words]), 0)


@lru_cache(4096)  # text rendering dominates the drawing time
def _render_text_mask(word: str, font_file: Path, size: int) -> Pixels:
    """Return the uint8 coverage mask [H, W] of `word`, with half a space on each side."""
    font, margin = load_font(font_file, size), size // 6
    image = Image.new("L", (round(font.getlength(word)) + 2 * margin, sum(font.getmetrics())))
    ImageDraw.Draw(image).text((margin, 0), word, 255, font)
    return np.asarray(image)


def make_image_grid(images: Sequence[Image.Image], columns: int = 4, gap: int = 4) -> Image.Image:
    """Arrange `images` in a grid, `gap` pixels apart."""
    columns = min(columns, len(images))
    width, height = (max(image.size[axis] for image in images) + gap for axis in (0, 1))
    rows = math.ceil(len(images) / columns)
    grid = Image.new("RGB", (columns * width + gap, rows * height + gap), "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % columns * width + gap, index // columns * height + gap))
    return grid


def batch_to_pixels(batch: Batch, limit: int = 16) -> list[Pixels]:
    """Return the first `limit` images of `batch` as uint8 RGB arrays [H, W, 3]."""
    images = (to_unit_range(batch.images[:limit]) * 255).round().byte()
    return list(images.permute(0, 2, 3, 1).cpu().numpy())


def draw_batch(batch: Batch, class_names: Sequence[str]) -> list[Image.Image]:
    """Draw the ground-truth boxes on the first images of `batch`."""
    return [
        draw_boxes_pil(pixels, boxes[valid], labels[valid], class_names)
        for pixels, boxes, labels, valid in zip(
            batch_to_pixels(batch), *batch.targets, strict=False
        )
    ]
