"""Winograd's transforms between float32 images [B, H, W, C] and their tiles [36, tiles, C].

A tile is 6 x 6 values that stand for 4 x 4 pixels. A transform applies one matrix along the rows
and along the columns; each thread takes strips of tiles.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from detectors.kernels.cpu.jit import jit_entry_point, jit_inline, jit_parallel

Array = NDArray[np.float32]


@jit_inline
def _combine_rows(weights: Array, rows: Array, start: Any, out: Array) -> None:
    """Write the weighted sum of six rows to `out`, starting at column `start`."""
    a, b, c, d, e, f = weights
    for column in range(len(out)):
        k = np.uint64(start) + np.uint64(column)  # a check for a negative index prevents SIMD
        first_half = a * rows[0, k] + b * rows[1, k] + c * rows[2, k]
        out[column] = first_half + d * rows[3, k] + e * rows[4, k] + f * rows[5, k]


@jit_inline
def _transform_strip(image: Array, top: int, matrix: Array, out: Array, first_tile: int) -> None:
    height, width, channels = image.shape
    tile_columns = -(-width // 4)
    padded = np.zeros((6, (4 * tile_columns + 2) * channels), np.float32)
    for row in range(max(1 - top, 0), min(6, height + 1 - top)):
        source, target = image[top + row - 1].reshape(-1), padded[row, channels:]
        for column in range(len(source)):
            target[column] = source[column]
    combined = np.empty((4 * tile_columns + 2, channels), np.float32)
    for i in range(6):
        _combine_rows(matrix[i], padded, 0, combined.reshape(-1))
        for tile in range(tile_columns):
            for j in range(6):
                _combine_rows(matrix[j], combined[4 * tile :], 0, out[6 * i + j, first_tile + tile])


@jit_inline
def _restore_strip(tiles: Array, first_tile: int, matrix: Array, image: Array, top: int) -> None:
    height, width, channels = image.shape
    tile_columns = -(-width // 4)
    combined = np.empty((6, 4 * tile_columns, channels), np.float32)
    for i in range(6):
        rows = tiles[6 * i : 6 * i + 6].reshape(6, -1)
        for tile in range(tile_columns):
            for j in range(4):
                _combine_rows(
                    matrix[j], rows, (first_tile + tile) * channels, combined[i, 4 * tile + j]
                )
    for row in range(min(4, height - top)):
        _combine_rows(matrix[row], combined.reshape(6, -1), 0, image[top + row].reshape(-1))


@jit_parallel
def _transform_strips(images: Array, matrix: Array, tiles: Array) -> None:
    tile_rows, tile_columns = -(-images.shape[1] // 4), -(-images.shape[2] // 4)
    for index in prange(len(images) * tile_rows):
        strip = np.int64(index)
        image, top = images[strip // tile_rows], strip % tile_rows * 4
        if len(matrix) == 6:
            _transform_strip(image, top, matrix, tiles, strip * tile_columns)
        else:
            _restore_strip(tiles, strip * tile_columns, matrix, image, top)


@jit_entry_point
def transform_tiles(images: Array, matrix: Array, tiles: Array) -> None:
    """Fill `tiles` from zero-padded `images` with a 6 x 6 matrix, or the reverse with a 4 x 6."""
    _transform_strips(images, matrix, tiles)
