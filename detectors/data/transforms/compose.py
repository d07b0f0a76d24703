"""Compose per-image (albumentations) and per-batch transforms into an augmentation."""

import copy
import os
import warnings
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from detectors.data.transforms.base import GeometricTransform, PixelTransform
from detectors.data.transforms.geometric import Affine, Flip, Mosaic, Resize
from detectors.data.transforms.photometric import HSV
from detectors.data.transforms.warp import Warp, resample_images
from detectors.datasets.classes import find_left_right_pairs
from detectors.datasets.dataset import Objects
from detectors.epoch_scaling import interpolate_by_epochs
from detectors.errors import ConfigError, validate_range
from detectors.preprocessing import Pixels
from detectors.structures import Batch, Size


class Augmentation:
    """The random transforms of training images.

    Args:
        per_image: albumentations transforms, which run first, in the loader.
        per_batch: transforms of this package, which run on the model's device.
        min_visible: a box is dropped if less than this fraction of its area stays visible.
    """

    def __init__(
        self,
        per_image: Sequence[Any] = (),
        per_batch: Sequence[GeometricTransform | PixelTransform] = (),
        *,
        min_visible: float = 0.2,
    ) -> None:
        validate_range("min_visible", min_visible, 0, 0.99)
        for transform in per_batch:
            if not isinstance(transform, GeometricTransform | PixelTransform):
                raise ConfigError(
                    f"per_batch takes the transforms of detectors.data.transforms; got "
                    f"{type(transform).__name__}. Those of albumentations go under per_image."
                )
        self.per_image = AlbumentationsPipeline(per_image, min_visible) if per_image else None
        self.transforms, self.min_visible = list(per_batch), min_visible

    @classmethod
    def standard(cls, class_names: Sequence[str] = (), epochs: int | None = None) -> "Augmentation":
        """Return `augmentation=mosaic` for a run of `epochs`, by default a long one.

        Flipping is disabled if `class_names` has a left and a right version of a class.
        """
        interpolate = partial(interpolate_by_epochs, epochs=epochs)
        flip = Flip(p=0) if find_left_right_pairs(class_names) else Flip()
        color = HSV(
            hue=interpolate(0.01, 0.015),
            saturation=interpolate(0.4, 0.7),
            value=interpolate(0.25, 0.4),
        )
        mosaic, affine = Mosaic(until=interpolate(0.5, 0.75)), Affine(scale=interpolate(0.25, 0.35))
        return cls(per_batch=[mosaic, affine, flip, color])

    @property
    def source_image_count(self) -> int:
        """The largest number of images that a transform combines into one."""
        return max(
            (transform.source_image_count for transform in self.transforms if transform.p),
            default=1,
        )

    def bind_classes(self, class_names: Sequence[str]) -> "Augmentation":
        """Return a copy whose transforms have resolved their class names to labels."""
        bound = copy.copy(self)
        bound.transforms = [transform.bind_classes(class_names) for transform in self.transforms]
        return bound

    def augment_batch(self, batch: Batch, progress: float = 0.0, size: Size | None = None) -> Batch:
        """Apply the `per_batch` transforms to a batch whose targets are on the CPU.

        Args:
            progress: the completed fraction of training, which is compared with each `until`.
            size: the output size, by default that of `batch`.
        """
        rng = np.random.default_rng([batch.seed, 1])
        transforms, warp = list(self.transforms), None
        if size and size != batch.images.shape[2:]:
            # Right after the last geometric transform, where it costs no second resampling.
            geometric_ends = [
                i for i, x in enumerate(transforms, 1) if isinstance(x, GeometricTransform)
            ]
            transforms.insert(max(geometric_ends, default=0), Resize(size=size))
        for transform in transforms:
            if transform.p == 0 or (transform.until < 1 and progress >= transform.until):
                continue
            # A mosaic is assembled from resampled images.
            if warp and isinstance(transform, PixelTransform | Mosaic):
                batch, warp = self._apply_warp(batch, warp), None
            if isinstance(transform, PixelTransform):
                batch = transform(batch, rng)
            else:
                warp = transform.update_warp(warp or Warp.create_identity(batch), batch, rng)
        return self._apply_warp(batch, warp) if warp else batch

    def _apply_warp(self, batch: Batch, warp: Warp) -> Batch:
        warped = warp.transform_boxes(batch, self.min_visible)
        return warped._replace(images=resample_images(warp, batch.images))


def import_albumentations() -> ModuleType:
    """Import albumentations, which is slow to load, with its online update check disabled."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    return albumentations


class AlbumentationsPipeline:
    """Applies albumentations transforms to one image and its boxes, with a seed per call."""

    def __init__(self, transforms: Sequence[Any], min_visible: float) -> None:
        albumentations = import_albumentations()
        for transform in transforms:
            if not isinstance(
                transform, albumentations.BasicTransform | albumentations.BaseCompose
            ):
                raise ConfigError(
                    f"per_image takes albumentations transforms; got {type(transform).__name__}"
                )
        boxes = albumentations.BboxParams(
            "pascal_voc", ["rows"], min_visibility=min_visible, clip=True
        )
        with warnings.catch_warnings(action="ignore"):  # it warns if no transform moves boxes
            self._compose = albumentations.Compose(list(transforms), bbox_params=boxes)

    def __call__(self, pixels: Pixels, objects: Objects, seed: int) -> tuple[Pixels, Objects]:
        # `Compose` has a generator of its own, which every worker would otherwise repeat.
        self._compose.set_random_seed(seed)
        try:
            result = self._compose(
                image=pixels.copy(), bboxes=objects["box"], rows=np.arange(len(objects))
            )
        except Exception as error:  # each transform raises its own exception types
            height, width = pixels.shape[:2]
            raise ConfigError(
                f"per_image failed on an image of {width} x {height}: {error}"
            ) from error
        pixels = result["image"]
        if (
            not isinstance(pixels, np.ndarray)
            or pixels.dtype != np.uint8
            or pixels.shape[2:] != (3,)
        ):
            raise ConfigError(
                "per_image must leave 8-bit RGB arrays; remove Normalize, ToFloat and ToTensorV2, "
                "since the network scales its own input"
            )
        objects = objects[np.asarray(result["rows"], np.int64)]
        objects["box"] = np.reshape(result["bboxes"], (-1, 4))
        return np.ascontiguousarray(pixels), objects
