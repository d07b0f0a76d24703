"""Accumulate the geometric transforms of a batch, and apply them in one resampling.

They are computed on the host with NumPy, whose overhead on small arrays is a fraction of PyTorch's.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from detectors.kernels.cuda import can_use_triton
from detectors.kernels.fallback import FastPath, get_constant_key
from detectors.ops.padding import pack_targets
from detectors.preprocessing import PADDING_VALUE, to_unit_range
from detectors.structures import Batch, Size, Targets

FloatArray = NDArray[np.floating]
OFFSCREEN_COORDINATE = 1e6  # a mosaic center here leaves only the first tile visible
MIN_BOX_SIZE = 2


class Warp(NamedTuple):
    """For each output, tiles are placed on a plane, and a matrix maps the plane to the output.

    There is one tile, or four around a mosaic center: top left, top right, bottom left and
    bottom right.
    """

    source_indices: NDArray[np.int64]  # [B, T] the image of the batch that each tile shows
    shifts: FloatArray  # [B, T, 2] from a tile's pixels to the plane
    mosaic_centers: FloatArray  # [B, 2]
    matrix: FloatArray  # [B, 3, 3]
    size: Size

    @classmethod
    def create_identity(cls, batch: Batch) -> "Warp":
        """Return the warp that leaves `batch` unchanged."""
        image_count, _, height, width = batch.images.shape
        return cls(
            np.arange(image_count)[:, None],
            np.zeros((image_count, 1, 2)),
            np.full((image_count, 2), OFFSCREEN_COORDINATE),
            np.tile(np.eye(3), (image_count, 1, 1)),
            (height, width),
        )

    def compose_affine(
        self, linear: FloatArray, shift: FloatArray | float = 0, size: Size | None = None
    ) -> "Warp":
        """Append `linear` [B, 2, 2] about the image center, then `shift`, onto an output `size`."""
        size = size or self.size
        old_center, new_center = np.array(self.size[::-1]) / 2, np.array(size[::-1]) / 2
        affine = np.tile(np.eye(3), (len(self.matrix), 1, 1))
        affine[:, :2, :2] = linear
        affine[:, :2, 2] = new_center + shift - linear @ old_center
        return self._replace(matrix=affine @ self.matrix, size=size)

    def transform_boxes(self, batch: Batch, min_visible: float) -> Batch:
        """Return `batch` with its boxes and extents warped, and its pixels unchanged."""
        tile_extents = batch.content_boxes.numpy()[self.source_indices][:, :, None]
        minimum, maximum = map(self._clip_points, self._transform_corners(tile_extents))
        extents = np.concatenate([minimum.min(2), maximum.max(2)], 1)
        extra_boxes = batch.extra_boxes
        return batch._replace(
            targets=self._transform_targets(batch.targets, min_visible),
            extra_boxes=extra_boxes and self._transform_targets(extra_boxes, min_visible),
            content_boxes=torch.from_numpy(extents.astype(np.float32)),
        )

    def _transform_corners(self, boxes: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the minimum and maximum corners [B, 2, T * G] of warped boxes [B, T, G, 4]."""
        start, end = boxes[..., :2], boxes[..., 2:]
        centers = ((start + end) / 2 + self.shifts[:, :, None]).reshape(len(boxes), -1, 2)
        half_sizes = ((end - start) / 2).reshape(centers.shape)
        linear = self.matrix[:, :2, :2]
        centers = linear @ centers.mT + self.matrix[:, :2, 2:]
        half_sizes = np.abs(linear) @ half_sizes.mT
        return centers - half_sizes, centers + half_sizes

    def _clip_points(self, points: FloatArray) -> FloatArray:
        return points.clip(0, np.array(self.size[::-1])[:, None])

    def _transform_targets(self, targets: Targets, min_visible: float) -> Targets:
        boxes, labels, valid = (part.numpy()[self.source_indices] for part in targets)
        minimum, maximum = self._transform_corners(boxes)
        clipped_minimum, clipped_maximum = self._clip_points(minimum), self._clip_points(maximum)
        full_wh, visible_wh = maximum - minimum, clipped_maximum - clipped_minimum
        valid = valid.reshape(len(valid), -1)
        valid &= visible_wh.prod(1) > min_visible * full_wh.prod(1)
        valid &= (visible_wh >= full_wh.clip(max=MIN_BOX_SIZE)).all(1)  # tiny unclipped boxes stay
        boxes = np.concatenate([clipped_minimum, clipped_maximum], 1, dtype=np.float32).mT
        return pack_targets(
            Targets(*map(torch.from_numpy, (boxes, labels.reshape(valid.shape), valid)))
        )


def can_use_opencv(images: Tensor) -> bool:
    """Return whether OpenCV can transform `images`: uint8 on the CPU."""
    return images.is_cpu and images.dtype == torch.uint8


def can_use_kernels(images: Tensor) -> bool:
    """Return whether the Triton kernels can transform `images`: uint8 on a CUDA device."""
    return can_use_triton(images) and images.dtype == torch.uint8


def is_close_image(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two image batches differ by less than one 8-bit level on average."""
    return bool((to_unit_range(actual) - to_unit_range(expected)).abs().mean() < 1 / 255)


def resample_images(warp: Warp, images: Tensor) -> Tensor:
    """Apply `warp` to images [B, 3, H, W] with the fastest implementation for their device."""
    if can_use_kernels(images):
        return WARP_KERNEL(warp, images)
    if can_use_opencv(images):
        return _resample_with_opencv(warp, images)
    return _resample_with_grid_sample(warp, images)


def _resample_with_triton(warp: Warp, images: Tensor) -> Tensor:
    from detectors.kernels.cuda.augmentation import warp_images

    image_count = len(images)
    tiles = np.concatenate([warp.shifts, warp.source_indices[..., None]], 2)
    columns = [
        np.linalg.inv(warp.matrix)[:, :2].reshape(image_count, -1),
        warp.mosaic_centers,
        np.broadcast_to(tiles, (image_count, 4, 3)).reshape(image_count, -1),
    ]
    table = torch.from_numpy(np.concatenate(columns, 1, dtype=np.float32))
    return warp_images(images, table, warp.size, PADDING_VALUE)


def _resample_with_opencv(warp: Warp, images: Tensor) -> Tensor:
    pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
    results = np.empty((len(pixels), *warp.size, 3), np.uint8)
    parts = (
        warp.source_indices,
        warp.shifts.astype(int),
        warp.mosaic_centers.astype(int),
        warp.matrix,
    )
    for result, source_indices, shifts, center, matrix in zip(results, *parts, strict=True):
        plane, origin = _assemble_mosaic(
            [pixels[source] for source in source_indices], shifts, center
        )
        linear = matrix[:2, :2]
        # OpenCV counts from the centers of pixels, and the matrix from their corners.
        affine = np.column_stack([linear, linear @ (origin + 0.5) + matrix[:2, 2] - 0.5])
        cv2.warpAffine(plane, affine, warp.size[::-1], result, borderValue=(PADDING_VALUE,) * 3)
    return torch.from_numpy(results).permute(0, 3, 1, 2)


def _assemble_mosaic(
    tiles: list[np.ndarray], shifts: np.ndarray, center: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tiles as one image, and the position of its top left corner on the plane."""
    tile_wh = np.array(tiles[0].shape[1::-1])
    if (center > tile_wh).any():  # no mosaic
        return tiles[0], shifts[0]
    plane, origin = np.full((*2 * tile_wh[::-1], 3), PADDING_VALUE, np.uint8), center - tile_wh
    for tile, shift, quadrant in zip(tiles, shifts, [(0, 0), (1, 0), (0, 1), (1, 1)], strict=True):
        corner = origin + tile_wh * quadrant
        span = np.stack([np.maximum(corner, shift), np.minimum(corner, shift) + tile_wh], 1)
        (x1, x2), (y1, y2) = span - origin[:, None]
        (left, right), (top, bottom) = span - shift[:, None]
        plane[y1:y2, x1:x2] = tile[top:bottom, left:right]
    return plane, origin


def _resample_with_grid_sample(warp: Warp, images: Tensor) -> Tensor:
    """Sample bilinearly from the images, each padded by one pixel and stacked vertically."""
    image_count, _, height, width = images.shape
    fill = PADDING_VALUE / 255 if images.is_floating_point() else PADDING_VALUE
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1), value=fill)
    stacked = to_unit_range(padded).flatten(0, 1).permute(2, 0, 1).expand(image_count, -1, -1, -1)

    # From here on, lengths are in grid_sample's units: the stacked image spans -1 to 1.
    unit = 2 / np.array([width + 2, image_count * (height + 2)])
    inverse, centers, corners, tops = (
        torch.from_numpy(part).float().to(images.device, non_blocking=images.is_cuda)
        for part in (
            np.linalg.inv(warp.matrix)[:, :2] * unit[:, None],
            warp.mosaic_centers * unit,
            (warp.shifts - 1) * unit + np.array([1, 0]),
            warp.source_indices * (height + 2) * unit[1] - 1,
        )
    )
    rows, columns = (torch.arange(length, device=images.device) + 0.5 for length in warp.size)
    row_points = inverse[..., 0, None] * columns + inverse[..., 2, None]
    points = row_points[:, :, None] + (inverse[..., 1, None] * rows)[..., None]  # [B, 2, H, W]
    x, y = points.unbind(1)
    tile = None
    if corners.shape[1] > 1:
        right, below = (points > centers[..., None, None]).view(torch.uint8).unbind(1)
        tile = right.add(below, alpha=2).flatten(1).long()

    def gather_tile_values(values: Tensor) -> Tensor:
        return values[..., None] if tile is None else values.gather(1, tile).view_as(x)

    row_height = float(unit[1])
    x.sub_(gather_tile_values(corners[..., 0]))
    y.sub_(gather_tile_values(corners[..., 1])).clamp_(
        0.5 * row_height, (height + 1.5) * row_height
    ).add_(gather_tile_values(tops))
    grid = torch.stack([x, y], -1)
    if not grid.is_mps:
        return F.grid_sample(stacked, grid, padding_mode="border", align_corners=False)
    return F.grid_sample(
        stacked, _clamp_grid_to_border(grid, torch.from_numpy(unit).float()), align_corners=False
    )


def _clamp_grid_to_border(grid: Tensor, pixel_size: Tensor) -> Tensor:
    """Emulate `padding_mode="border"`, which mps lacks before torch 2.13."""
    limit = (1 - pixel_size / 2).to(grid.device)
    return grid.clamp(-limit, limit)


WARP_KERNEL = FastPath(
    "The warp kernel",
    _resample_with_triton,
    _resample_with_grid_sample,
    compare_fn=is_close_image,
    cache_key_fn=get_constant_key,
)
