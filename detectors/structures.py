"""The tuples of tensors that pass between data, networks and tasks.

Axes: B batch, G padded boxes, P priors, M matches, C classes, K detections. Boxes are float32
x1, y1, x2, y2 in pixels from the top left corner, and sizes are (height, width).
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeGuard, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Size = tuple[int, int]
ArrayT = TypeVar("ArrayT", "Tensor", np.ndarray)


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def get_array_module(array: Tensor | np.ndarray) -> Any:
    """Return `torch` or `numpy`, for code that uses only functions that both have."""
    return import_module("torch") if is_tensor(array) else np


def to_numpy(array: Tensor | np.ndarray) -> np.ndarray:
    """Return `array` in NumPy, sharing the memory of a CPU tensor."""
    return array.numpy(force=True) if is_tensor(array) else np.asarray(array)


class Targets(NamedTuple):
    """The ground-truth boxes of a batch. Only `valid` marks padding, which may hold any value."""

    boxes: Tensor  # [B, G, 4], G >= 1
    labels: Tensor  # [B, G] int64
    valid: Tensor  # [B, G] bool

    def to(self, device: torch.device | str) -> Targets:
        """Return the targets on `device`."""
        # On mps, a non-blocking copy may read memory that has been freed.
        is_cuda = str(device).startswith("cuda")
        return Targets(*(part.to(device, non_blocking=is_cuda) for part in self))


class Batch(NamedTuple):
    """Images padded to one size, with their boxes in input pixels."""

    images: Tensor  # [B, 3, H, W] RGB; uint8, or floating point in 0..1
    targets: Targets
    content_boxes: Tensor  # [B, 4] the region of each image that is not padding
    indices: Tensor  # [B] indices in the split; -1 for an image that could not be decoded
    seed: int = 0  # of its augmentation
    extra_boxes: Targets | None = None  # proposals, which are augmented like the targets

    def take_first(self, count: int) -> Batch:
        """Return the batch of the first `count` images."""

        def slice_targets(targets: Targets) -> Targets:
            return Targets(*(part[:count] for part in targets))

        return self._replace(
            images=self.images[:count],
            targets=slice_targets(self.targets),
            content_boxes=self.content_boxes[:count],
            indices=self.indices[:count],
            extra_boxes=self.extra_boxes and slice_targets(self.extra_boxes),
        )


class Matches(NamedTuple):
    """Pairs of a prior (anchor, default box or region) and its assigned ground-truth box."""

    prior_index: Tensor  # [B, M] int64, in range even where not valid
    gt_index: Tensor  # [B, M] int64, likewise
    valid: Tensor  # [B, M] bool
    ignored: Tensor | None = None  # [B, P] bool: not background, even when unmatched


class Detections(NamedTuple, Generic[ArrayT]):
    """The predicted boxes of one image, as tensors or as NumPy arrays."""

    boxes: ArrayT  # [K, 4]
    scores: ArrayT  # [K] in 0..1
    labels: ArrayT  # [K] int64

    def select(self, index: Any) -> Detections[ArrayT]:  # type: ignore[misc]
        """Return the detections that an index array, a mask or a slice selects."""
        return Detections(self.boxes[index], self.scores[index], self.labels[index])
