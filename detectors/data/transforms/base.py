"""The base classes of per-batch transforms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from detectors.data.transforms.warp import FloatArray, Warp
from detectors.errors import validate_range
from detectors.structures import Batch


@dataclass(frozen=True, kw_only=True)
class Transform:
    """A random transform of the images of a batch.

    Attributes:
        p: the probability that an image is transformed.
        until: the fraction of training after which the transform is disabled.
    """

    source_image_count: ClassVar[int] = 1  # how many images of the batch go into one
    p: float = 1.0
    until: float = 1.0

    def __post_init__(self) -> None:
        validate_range(f"{type(self).__name__}.p", self.p, 0, 1)
        validate_range(f"{type(self).__name__}.until", self.until, 0, 1)

    def bind_classes(self, class_names: Sequence[str]) -> Self:
        """Return the transform with its class names resolved against `class_names`."""
        return self

    def sample_apply_mask(self, rng: np.random.Generator, count: int) -> NDArray[np.bool_]:
        """Return which of `count` items are transformed, each with probability `p`."""
        return rng.random(count) < self.p

    def sample_jitter(self, rng: np.random.Generator, count: int, *limits: float) -> FloatArray:
        """Return [len(limits), count] uniform values within ± each limit; 0 for skipped images."""
        values = rng.uniform(-1, 1, (len(limits), count)) * np.array(limits)[:, None]
        return values * self.sample_apply_mask(rng, count)


class GeometricTransform(Transform):
    """Moves pixels. Consecutive geometric transforms share one `Warp`, and so one resampling."""

    def update_warp(self, warp: Warp, batch: Batch, rng: np.random.Generator) -> Warp:
        """Sample this transform's parameters on the host, and compose them with `warp`."""
        raise NotImplementedError


class PixelTransform(Transform):
    """Changes pixels, which are on the device, and perhaps targets, which are on the CPU."""

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return self.apply(batch, self.sample_parameters(batch, rng))

    def sample_parameters(self, batch: Batch, rng: np.random.Generator) -> Any:
        """Return all random parameters for `batch`, on the host and without reading pixels."""
        raise NotImplementedError

    def apply(self, batch: Batch, parameters: Any) -> Batch:
        """Transform `batch` deterministically, without waiting for the device."""
        raise NotImplementedError
