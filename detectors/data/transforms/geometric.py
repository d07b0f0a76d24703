"""Per-batch transforms that move pixels."""

from dataclasses import dataclass

import numpy as np

from detectors.data.transforms.base import GeometricTransform
from detectors.data.transforms.warp import OFFSCREEN_COORDINATE, Warp
from detectors.errors import validate_range
from detectors.structures import Batch, Size


@dataclass(frozen=True, kw_only=True)
class Mosaic(GeometricTransform):
    """Combine four images of the batch around a random center (Bochkovskiy et al. 2020)."""

    source_image_count = 4
    until: float = 0.75

    def update_warp(self, warp: Warp, batch: Batch, rng: np.random.Generator) -> Warp:
        image_count = len(batch.images)
        order = rng.permutation(image_count)  # each image is combined with the next three
        is_mosaic = self.sample_apply_mask(rng, image_count)
        source_indices = order[(order.argsort()[:, None] + np.arange(4)) % image_count]
        source_indices[is_mosaic] = source_indices[is_mosaic][:, rng.permutation(4)]
        centers = rng.integers(0, warp.size[::-1], (image_count, 2)).astype(float)
        centers[~is_mosaic] = OFFSCREEN_COORDINATE
        # Each tile has its inner corner at the center, so that no padding lies between the tiles.
        corner_columns = np.array([[2, 3], [0, 3], [2, 1], [0, 1]])
        inner_corners = batch.content_boxes.numpy()[source_indices[..., None], corner_columns]
        shifts = centers[:, None] - inner_corners
        shifts[~is_mosaic, 0] = 0
        return warp._replace(source_indices=source_indices, shifts=shifts, mosaic_centers=centers)


@dataclass(frozen=True, kw_only=True)
class Affine(GeometricTransform):
    """Scale by 1 ± `scale`, rotate by ± `degrees`, and shift by ± `translate` of the size."""

    scale: float = 0.5
    translate: float = 0.1
    degrees: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_range("Affine.scale", self.scale, 0, 0.95)
        validate_range("Affine.translate", self.translate, 0, 1)
        validate_range("Affine.degrees", self.degrees, 0, 180)

    def update_warp(self, warp: Warp, batch: Batch, rng: np.random.Generator) -> Warp:
        height, width = warp.size
        limits = (
            self.scale,
            np.radians(self.degrees),
            self.translate * width,
            self.translate * height,
        )
        zoom, angle, *shift = self.sample_jitter(rng, len(batch.images), *limits)
        cos, sin = (1 + zoom) * np.cos(angle), (1 + zoom) * np.sin(angle)
        linear = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)
        return warp.compose_affine(linear, np.stack(shift, 1))


@dataclass(frozen=True, kw_only=True)
class Rotate(Affine):
    """Rotate by ± `degrees`. A box becomes the axis-aligned one around its rotated corners."""

    scale: float = 0.0
    translate: float = 0.0
    degrees: float = 10.0


@dataclass(frozen=True, kw_only=True)
class RandomCrop(GeometricTransform):
    """Enlarge a random window, with sides of at least `min_side` of the input's, to fill it."""

    min_side: float = 0.6

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_range("RandomCrop.min_side", self.min_side, 0.05, 1)

    def update_warp(self, warp: Warp, batch: Batch, rng: np.random.Generator) -> Warp:
        crop_fraction, *position = self.sample_jitter(
            rng, len(batch.images), 1 - self.min_side, 1, 1
        )
        zoom = 1 / (1 - np.abs(crop_fraction)[:, None])
        shift = np.stack(position, 1) * (zoom - 1) * np.array(warp.size[::-1]) / 2
        return warp.compose_affine(zoom[..., None] * np.eye(2), shift)


@dataclass(frozen=True, kw_only=True)
class Flip(GeometricTransform):
    """Flip horizontally, or vertically if `vertical` is set."""

    p: float = 0.5
    vertical: bool = False

    def update_warp(self, warp: Warp, batch: Batch, rng: np.random.Generator) -> Warp:
        signs = np.ones((len(batch.images), 2))
        signs[self.sample_apply_mask(rng, len(signs)), int(self.vertical)] = -1
        return warp.compose_affine(signs[..., None] * np.eye(2))


@dataclass(frozen=True, kw_only=True)
class Resize(GeometricTransform):
    """Scale the whole batch to `size`, for multi-scale training."""

    size: Size

    def update_warp(self, warp: Warp, batch: Batch, rng: np.random.Generator) -> Warp:
        scale = np.array(self.size[::-1]) / np.array(warp.size[::-1])
        return warp.compose_affine(np.diag(scale), size=self.size)
