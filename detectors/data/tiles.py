"""Sample tiles from large images, so that small objects keep their resolution."""

from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detectors.datasets.dataset import Objects, Split
from detectors.ops.tiling import Window, compute_tile_windows
from detectors.preprocessing import Preprocessing

OBJECT_TILE_FRACTION = 0.8  # of the tiles are placed around an object; the rest are uniform
EMPTY_IMAGE_TILE_FRACTION = 0.25  # scales the tile count of an image without objects
MIN_VISIBLE_FRACTION = 0.2
MIN_LEARNABLE_BOX_SIZE = 8  # the finest stride of any of the networks


class TileSampler(Protocol):
    """Divides the images of a split into samples."""

    image_indices: NDArray[np.int64]  # for each sample, the index of its image

    def get_window(self, sample_index: int, seed: int) -> Window:
        """Return x1, y1, x2, y2 of a sample in its image."""


class GridTileSampler:
    """The tiles that tiled prediction uses, in the order of the images."""

    def __init__(self, split: Split, tile: int) -> None:
        self.windows = [
            compute_tile_windows(split.get_image_size(index), tile) for index in range(len(split))
        ]
        counts = [len(windows) for windows in self.windows]
        self.image_indices = np.repeat(np.arange(len(split)), counts)
        self.offsets = np.cumsum([0, *counts])

    def get_window(self, sample_index: int, seed: int = 0) -> Window:
        image_index = self.image_indices[sample_index]
        return self.windows[image_index][sample_index - self.offsets[image_index]]


class RandomTileSampler:
    """Tiles at random positions, most of them around an object.

    The first sample of each image is the entire image, which prediction also uses.

    Args:
        deterministic: a sample is the same tile in every epoch, so that proposals can be cached.
    """

    def __init__(self, split: Split, tile: int, *, deterministic: bool = False) -> None:
        self.split, self.tile, self.deterministic = split, tile, deterministic
        self.image_indices = np.repeat(np.arange(len(split)), _count_tiles_per_image(split, tile))

    def get_window(self, sample_index: int, seed: int) -> Window:
        image_index = int(self.image_indices[sample_index])
        height, width = self.split.get_image_size(image_index)
        if sample_index == 0 or self.image_indices[sample_index - 1] != image_index:
            return 0, 0, width, height
        rng = np.random.default_rng([sample_index, 0 if self.deterministic else seed])
        tile_wh = np.minimum([width, height], self.tile)
        max_corner = (width, height) - tile_wh
        corner = rng.random(2) * max_corner
        objects = self.split.get_objects(image_index)
        boxes = objects["box"][~objects["crowd"]]
        if len(boxes) and rng.random() < OBJECT_TILE_FRACTION:
            # The tile contains the box, or lies inside it along an axis where the box is longer.
            start, end = rng.choice(boxes).reshape(2, 2)
            corner = start + rng.random(2) * (end - tile_wh - start)
        x, y = corner.round().clip(0, max_corner).astype(int).tolist()
        return x, y, x + int(tile_wh[0]), y + int(tile_wh[1])


def count_samples_per_epoch(split: Split, tile: int | None) -> int:
    """Return the number of images or tiles in one epoch on `split`."""
    return int(_count_tiles_per_image(split, tile).sum()) if tile else len(split)


def _count_tiles_per_image(split: Split, tile: int) -> NDArray[np.int64]:
    """Return 1 for each entire image, plus the number of tiles that add up to its area."""
    tiles = (split.sizes / tile).clip(min=1).prod(1)
    fraction = np.where(np.diff(split.offsets) > 0, 1, EMPTY_IMAGE_TILE_FRACTION)
    return 1 + np.ceil(tiles * fraction).astype(np.int64) * (tiles > 1)


def crop_objects(objects: Objects, window: Window) -> Objects:
    """Return the sufficiently visible `objects`, clipped to `window` and in its pixels."""
    x1, y1, x2, y2 = window
    boxes = (objects["box"] - (x1, y1, x1, y1)).clip(0, (x2 - x1, y2 - y1) * 2)
    min_areas = MIN_VISIBLE_FRACTION * _compute_box_wh(objects["box"]).prod(1)
    is_visible = _compute_box_wh(boxes).prod(1) > min_areas
    objects = objects[is_visible]
    objects["box"] = boxes[is_visible]
    return objects


def compute_input_box_wh(split: Split, preprocessing: Preprocessing) -> Tensor:
    """Return the widths and heights [N, 2] of the boxes in input pixels, with or without tiles."""
    if not preprocessing.tile:
        return split.compute_box_wh(preprocessing)
    tile_split = replace(split, sizes=split.sizes.clip(max=preprocessing.tile))
    tile_wh = tile_split.compute_box_wh(preprocessing)
    return tile_wh.minimum(tile_wh.new_tensor(preprocessing.size[::-1]))


def describe_small_boxes(split: Split, preprocessing: Preprocessing) -> str | None:
    """Return a warning with a suggested override if most boxes are too small; otherwise None."""
    sizes = compute_input_box_wh(split, preprocessing).prod(1).sqrt()
    small_count = int((sizes < MIN_LEARNABLE_BOX_SIZE).sum())
    if 2 * small_count <= len(sizes):
        return None
    height, width = preprocessing.size
    return (
        f"{small_count / len(sizes):.0%} of the boxes are under {MIN_LEARNABLE_BOX_SIZE} pixels at "
        f"{width} x "
        f"{height}, too small to learn. Use {suggest_resolution_override(split, preprocessing)}."
    )


def suggest_resolution_override(split: Split, preprocessing: Preprocessing) -> str:
    """Return overrides that make the median box at least 8 pixels, and downscale nothing."""
    input_size = max(preprocessing.size)
    boxes = split.objects["box"][~split.objects["crowd"]]
    median_size = float(np.median(np.sqrt(_compute_box_wh(boxes).prod(1))))
    tile = min(
        input_size, max(int(input_size * median_size / MIN_LEARNABLE_BOX_SIZE) // 32 * 32, 32)
    )
    if tile >= min(preprocessing.tile or np.inf, np.median(split.sizes.max(1))):
        return f"image_size={2 * input_size}"
    return f"tile={tile}" if tile == input_size else f"tile={tile} image_size={input_size}"


def _compute_box_wh(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return boxes[:, 2:] - boxes[:, :2]
