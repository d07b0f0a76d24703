"""Batch samplers, which choose the sample indices of each batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from detectors.data.cache import POOL_PIXELS
from detectors.datasets.dataset import Split

EXTRA_SAMPLE_RADIUS = 16  # extra samples come from this many positions before or after a batch
MAX_UNLABELED_FRACTION = 0.9  # of an epoch; with less, a run overfits a few annotated images


class BatchIndices(NamedTuple):
    """The sample indices of one batch, and the seed of its augmentation."""

    indices: list[int]
    seed: int = 0


class BatchSampler(Sampler[BatchIndices]):
    """Yields each sample once per epoch, and pads the last batch so that all have one size.

    A batch carries its own seed, so its augmentation does not depend on the worker or the rank.

    Args:
        weights: the relative frequency of each sample. They do not change the epoch's length.
        min_batch_size: smaller batches get extra samples, as sources for Mosaic or MixUp.
    """

    def __init__(
        self,
        sample_count: int,
        batch_size: int,
        seed: int,
        epoch: int = 0,
        *,
        weights: NDArray[np.float64] | None = None,
        min_batch_size: int = 1,
    ) -> None:
        self.sample_count, self.seed, self.epoch = sample_count, seed, epoch
        self.weights, self.min_batch_size = weights, min_batch_size
        self.batch_size = min(batch_size, max(sample_count, 2))

    def set_epoch(self, epoch: int) -> None:
        """Select the shuffle of `epoch`. Lightning calls this."""
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.sample_count / self.batch_size)

    def __iter__(self) -> Iterator[BatchIndices]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = self.sample_epoch_indices(rng)
        for step, indices in enumerate(np.resize(order, (len(self), self.batch_size)).tolist()):
            if self.batch_size < self.min_batch_size:
                start = step * self.batch_size
                nearby = order[max(start - EXTRA_SAMPLE_RADIUS, 0) : start + EXTRA_SAMPLE_RADIUS]
                indices += rng.choice(nearby, self.min_batch_size - self.batch_size).tolist()
            yield BatchIndices(indices, int(rng.integers(2**31)))

    def sample_epoch_indices(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """Return the sample indices of one epoch, in order."""
        order = rng.permutation(self.sample_count)
        if self.weights is None:
            return order
        # Systematic sampling, so that each count is within one of its expectation.
        cumulative_weights = self.weights[order].cumsum()
        positions = (
            (np.arange(self.sample_count) + rng.random())
            * cumulative_weights[-1]
            / self.sample_count
        )
        return rng.permutation(order[cumulative_weights[:-1].searchsorted(positions)])


class TileBatchSampler(BatchSampler):
    """Samples the tiles of a few images at a time, so that only those need to be in memory.

    Args:
        image_indices: for each tile, the index of its image in `split`.
        weights: one per image.
    """

    def __init__(
        self,
        split: Split,
        image_indices: NDArray[np.int64],
        batch_size: int,
        seed: int,
        epoch: int = 0,
        *,
        weights: NDArray[np.float64] | None = None,
        min_batch_size: int = 1,
    ) -> None:
        tile_weights = None if weights is None else weights[image_indices]
        super().__init__(
            len(image_indices),
            batch_size,
            seed,
            epoch,
            weights=tile_weights,
            min_batch_size=min_batch_size,
        )
        self.image_indices, self.image_areas = image_indices, split.sizes.prod(1)

    def sample_epoch_indices(self, rng: np.random.Generator) -> NDArray[np.int64]:
        order, image_order = (
            super().sample_epoch_indices(rng),
            rng.permutation(len(self.image_areas)),
        )
        pools = np.empty_like(image_order)
        pools[image_order] = (
            self.image_areas[image_order].cumsum() - self.image_areas[image_order]
        ) // POOL_PIXELS
        return order[pools[self.image_indices[order]].argsort(kind="stable")]


def build_sequential_batches(sample_count: int, batch_size: int) -> list[BatchIndices]:
    """Return the indices 0 to `sample_count` in order, in batches of `batch_size`."""
    indices = list(range(sample_count))
    starts = range(0, sample_count, batch_size)
    return [BatchIndices(indices[start : start + batch_size]) for start in starts]


def compute_repeat_factors(split: Split) -> NDArray[np.float64]:
    """Return each image's repeat factor (Gupta et al. 2019).

    It is the square root of how much rarer the image's rarest class is than the most common one.
    """
    image_indices, labels = np.unique([split.image_indices, split.objects["label"]], axis=1)
    image_counts = np.bincount(labels)
    weights = np.ones(len(split))
    np.maximum.at(weights, image_indices, np.sqrt(image_counts.max() / image_counts[labels]))
    return weights


def limit_unlabeled_weight(
    weights: NDArray[np.float64] | None, image_count: int, unlabeled_count: int
) -> NDArray[np.float64]:
    """Return `weights` with at most `MAX_UNLABELED_FRACTION` of their sum on unlabeled images.

    Those are the last `unlabeled_count` of `image_count` images. None means equal weights.
    """
    weights = np.ones(image_count) if weights is None else weights.copy()
    annotated, unlabeled = np.split(weights, [image_count - unlabeled_count])
    max_sum = annotated.sum() * MAX_UNLABELED_FRACTION / (1 - MAX_UNLABELED_FRACTION)
    unlabeled[:] = min(annotated.mean(), max_sum / unlabeled_count)
    return weights
