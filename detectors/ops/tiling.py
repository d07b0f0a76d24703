"""Split a large image into tiles."""

import math

import numpy as np

from detectors.structures import Size

Window = tuple[int, int, int, int]  # x1, y1, x2, y2
DEFAULT_TILE_OVERLAP = 0.2  # as a fraction of the tile size
MIN_FRAGMENT_SCORE_RATIO = 0.5  # a box is merged only with boxes above this fraction of its score


def compute_tile_windows(
    size: Size, tile_size: int, overlap: float = DEFAULT_TILE_OVERLAP
) -> list[Window]:
    """Return the full-image window (for objects larger than a tile), then evenly spaced tiles."""

    def compute_offsets(length: int) -> list[int]:
        tile_count = 1 + math.ceil(max(length - tile_size, 0) / (tile_size * (1 - overlap)))
        return np.linspace(0, max(length - tile_size, 0), tile_count).round().astype(int).tolist()

    height, width = size
    tiles = [
        (x, y, min(x + tile_size, width), min(y + tile_size, height))
        for y in compute_offsets(height)
        for x in compute_offsets(width)
    ]
    return [(0, 0, width, height), *tiles] if len(tiles) > 1 else tiles
