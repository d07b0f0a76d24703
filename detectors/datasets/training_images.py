"""The record of the images that weights, and the weights they started from, were trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from detectors.datasets.duplicates import DuplicateIndex
from detectors.datasets.image_hashes import (
    HASH_SIZE,
    ImageHashes,
    compute_image_hashes,
    match_hashes,
)

Mask = NDArray[np.bool_]
NO_HASHES = np.zeros((0, HASH_SIZE), np.uint8)
SIDECAR_SUFFIX = ".training-images.npz"


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """Content hashes, and no paths.

    Attributes:
        trained: the images that the weights or their ancestors were trained on.
        held_out: the validation images of those runs that none of them trained on.
        is_complete: False if the weights descend from others whose training images are unknown.
    """

    trained: ImageHashes
    held_out: ImageHashes
    is_complete: bool

    @classmethod
    def from_paths(cls, train_paths: Sequence[str], val_paths: Sequence[str]) -> Self:
        """Return the record of one run that starts from random weights."""
        trained = compute_image_hashes(train_paths)
        is_complete = bool(trained.any(1).all())  # an image that was not read has a zero hash
        return cls(trained, compute_image_hashes(val_paths), is_complete)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Read what `to_stored` returned, or a sidecar file. Raises ValueError if it is invalid."""
        trained, held_out = np.asarray(stored["trained"]), np.asarray(stored["held_out"])
        for hashes in (trained, held_out):
            is_expanded = hashes.size > 0 and not hashes.flags.c_contiguous
            if hashes.dtype != np.uint8 or hashes.shape[1:] != (HASH_SIZE,) or is_expanded:
                raise ValueError(
                    f"expected contiguous uint8 image hashes [N, {HASH_SIZE}]; got {hashes.dtype} "
                    f"{list(hashes.shape)}"
                )
        return cls(trained, held_out, bool(stored["is_complete"]))

    def to_stored(self) -> dict[str, Any]:
        """Return tensors and plain values, as a checkpoint holds them."""
        return {
            "trained": torch.from_numpy(self.trained),
            "held_out": torch.from_numpy(self.held_out),
            "is_complete": self.is_complete,
        }

    def merge(self, other: "TrainingImages") -> "TrainingImages":
        """Return the record of both. An image that either was trained on is not held out."""
        trained = _concatenate_unique(self.trained, other.trained)
        held_out = _concatenate_unique(self.held_out, other.held_out)
        held_out = held_out[match_hashes(held_out, trained) < 0]
        return TrainingImages(trained, held_out, self.is_complete and other.is_complete)


NO_TRAINING = TrainingImages(NO_HASHES, NO_HASHES, is_complete=True)
UNKNOWN_TRAINING = TrainingImages(NO_HASHES, NO_HASHES, is_complete=False)


class SeenImages(NamedTuple):
    """Two disjoint masks over a list of images. An image in neither is new to the weights."""

    is_trained: Mask
    is_held_out: Mask


def find_seen_images(record: TrainingImages | None, paths: Sequence[str]) -> SeenImages:
    """Return which of `paths` the weights were trained on, and which their runs held out."""
    if record is None or not len(record.trained):
        return SeenImages(np.zeros(len(paths), bool), np.zeros(len(paths), bool))
    references = np.concatenate([record.trained, record.held_out])
    matches = match_hashes(compute_image_hashes(paths), references)
    is_new, is_held_out = matches < 0, matches >= len(record.trained)
    is_trained = ~is_new & ~is_held_out
    if is_new.any() and is_trained.any():  # the duplicate search finds more kinds of copies
        pairs = DuplicateIndex(paths).duplicates
        originals, copies = np.concatenate([pairs, pairs[:, ::-1]]).T
        is_trained[copies[is_trained[originals] & is_new[copies]]] = True
    return SeenImages(is_trained, is_held_out)


def count_trained_images(record: TrainingImages | None, paths: Sequence[str]) -> int | None:
    """Return how many of `paths` are training images, or None if there is no record."""
    return None if record is None else int(find_seen_images(record, paths).is_trained.sum())


def describe_trained_images(trained_count: int, image_count: int, split_name: str) -> str:
    """Return the note that accompanies a metric which was measured on training images."""
    return (
        f"The weights were trained on {trained_count:,} of these {image_count:,} {split_name} "
        "images, or on copies of them, which inflates the metrics."
    )


def save_sidecar(record: TrainingImages | None, model_path: Path) -> None:
    """Write `record`, if there is one, beside an exported model. Prediction does not read it."""
    if record is not None:
        np.savez(model_path.with_name(model_path.name + SIDECAR_SUFFIX), **record.to_stored())


def _concatenate_unique(first: ImageHashes, second: ImageHashes) -> ImageHashes:
    rows = np.concatenate([first, second]).view(f"V{HASH_SIZE}")
    return np.unique(rows).view(np.uint8).reshape(-1, HASH_SIZE)
