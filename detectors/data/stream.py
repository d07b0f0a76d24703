"""Batches from an `IterableDataset`, in epochs of a fixed length."""

import logging
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from detectors.data.loader import BatchDataset, BatchLoader
from detectors.datasets.image_hashes import hash_pixels
from detectors.datasets.samples import convert_sample
from detectors.datasets.torch_dataset import SampleSource
from detectors.errors import DataError, DetectorsError
from detectors.structures import Batch

logger = logging.getLogger(__name__)
STREAM_EPOCH_BATCHES = 250  # a stream has no length, but validation and checkpoints need epochs


class StreamBatches(IterableDataset[Batch]):
    """An endless sequence of batches from `source`, which restarts whenever it is exhausted.

    Args:
        collator: resizes, transforms and collates the samples.
        seed: with `epoch`, seeds the dataset's and the augmentation's random numbers.
        epoch: the epoch at which the run starts or resumes.
        shard: (rank, world size), to keep only this rank's samples of a stream that all ranks read.
    """

    def __init__(
        self,
        source: SampleSource,
        collator: BatchDataset,
        batch_size: int,
        seed: int,
        epoch: int = 0,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self.source, self.collator, self.batch_size = source, collator, batch_size
        self.seed, self.epoch, self.shard = seed, epoch, shard

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        rank, world_size = self.shard
        rng = np.random.default_rng([self.seed, self.epoch, rank, worker.id if worker else 0])
        samples = (
            self.collator.resize_sample(*convert_sample(sample, location, self.source.class_count))
            for sample, location in islice(self._iter_passes(), rank, None, world_size)
        )
        try:
            while True:
                batch = list(islice(samples, self.batch_size))
                yield self.collator.collate(batch, range(len(batch)), int(rng.integers(2**31)))
        except DetectorsError as error:
            if not worker:
                raise
            yield error  # type: ignore[misc]  # for `BatchLoader` to raise

    def _iter_passes(self) -> Iterator[tuple[Any, str]]:
        """Yield each sample of one pass after another, with its name for errors."""
        for pass_index in count(self.epoch):
            if hasattr(self.source.dataset, "set_epoch"):  # Hugging Face's way to reshuffle
                self.source.dataset.set_epoch(pass_index)
            seed = int(np.random.default_rng([self.seed, pass_index]).integers(2**31))
            index = -1
            for index, sample in enumerate(self.source.iter_samples(seed)):
                yield sample, f"{self.source.name}[{index}]"
            if index < 0:
                raise DataError(
                    f"{self.source.name} yielded no sample; its __iter__ must start a new pass on "
                    "each call, with samples for every rank and loader worker"
                )


class StreamLoader:
    """Divides an endless `loader` into epochs, each of which continues where the last one ended."""

    def __init__(self, loader: BatchLoader) -> None:
        self.loader = loader
        self._batches: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return STREAM_EPOCH_BATCHES

    def __iter__(self) -> Iterator[Batch]:
        self._batches = self._batches or iter(self.loader)
        return islice(self._batches, len(self))


def select_stream_shard(source: SampleSource) -> tuple[int, int]:
    """Return (rank, world size) if all ranks read the same samples from `source`, else (0, 1).

    A dataset that shards itself by rank must not be sharded again. All ranks must call this.
    """
    if not torch.distributed.is_initialized():
        return 0, 1
    world_size = torch.distributed.get_world_size()
    first_hashes = [
        hash_pixels(convert_sample(sample, source.name)[0])
        for sample in islice(source.iter_samples(), 4)
    ]
    hashes_by_rank: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(hashes_by_rank, first_hashes)
    if any(hashes != first_hashes for hashes in hashes_by_rank):
        return 0, 1
    logger.info(
        "All processes read the same stream, so each keeps 1 in %d samples. To read less, shard "
        "the dataset by rank.",
        world_size,
    )
    return torch.distributed.get_rank(), world_size
