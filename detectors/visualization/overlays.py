"""Draw counting lines and zones with their totals."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from detectors.preprocessing import Pixels
from detectors.visualization.draw import find_font, render_caption

OVERLAY_COLORS = (255, 225, 0), (0, 235, 255), (255, 130, 255), (140, 255, 90), (255, 255, 255)
MAX_COORDINATE = 2**30  # OpenCV draws in 32-bit integers


class Overlay(NamedTuple):
    """A line or a polygon, and its caption."""

    points: np.ndarray  # [N, 2] in pixels; a line has two
    caption: str


def draw_overlays(image: Pixels, overlays: Sequence[Overlay], font: str | Path | None) -> None:
    """Draw `overlays` on `image` in place, and list their captions in its top left corner."""
    height, width, _ = image.shape
    scale, top = math.sqrt(width * height), 0
    thickness, font_size = max(round(scale / 250), 1), max(round(scale / 35), 10)
    colors = [OVERLAY_COLORS[index % len(OVERLAY_COLORS)] for index in range(len(overlays))]
    for (points, _), color in zip(overlays, colors, strict=True):
        paths = [points] if len(points) > 2 else [points, _build_arrow(points, scale / 25)]
        vertices = [x.round().clip(-MAX_COORDINATE, MAX_COORDINATE).astype(np.int32) for x in paths]
        cv2.polylines(image, vertices, True, (0, 0, 0), thickness + 2, cv2.LINE_AA)
        cv2.polylines(image, vertices, True, color, thickness, cv2.LINE_AA)
    for (_, text), color in zip(overlays, colors, strict=True):
        font_file = find_font("".join(sorted(set(text) - set("0123456789"))), font)
        caption = render_caption(text.split(), font_file or find_font("", font), font_size, color)
        caption = caption[: height - top, :width]
        image[top : top + len(caption), : caption.shape[1]] = caption
        top += len(caption)


def _build_arrow(line: np.ndarray, length: float) -> np.ndarray:
    """Return a triangle [3, 2] at the middle of `line` that points forward."""
    direction = (line[1] - line[0]) * length / np.linalg.norm(line[1] - line[0])
    normal = np.array([direction[1], -direction[0]])
    return line.mean(0) + np.array([-direction / 2, normal, direction / 2])
