"""Load samples and collate them into a `Batch`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, get_worker_info

from detectors.data.cache import ImageCache
from detectors.data.ignore_regions import mask_ignore_regions
from detectors.data.samplers import BatchIndices
from detectors.data.tiles import RandomTileSampler, TileSampler, crop_objects
from detectors.data.transforms.compose import AlbumentationsPipeline
from detectors.datasets.dataset import OBJECT_DTYPE, Objects, Split
from detectors.datasets.torch_dataset import SampleReference
from detectors.errors import DetectorsError
from detectors.ops.padding import pack_targets, pad_boxes
from detectors.prefetch import prefetch_map
from detectors.preprocessing import (
    PADDING_VALUE,
    LetterboxTransform,
    Pixels,
    Preprocessing,
    pad_and_stack_images,
)
from detectors.structures import Batch

ProposalFn = Callable[[Pixels], NDArray[Any]]  # returns boxes [N, 4] in an image's pixels
EXTRA_BOX_LABEL = -1  # the label under which extra boxes pass through the per-image transforms
MIN_DOWNSCALED_BOX_SIZE = 4  # smaller boxes in a downscaled entire image are left to its tiles


class Sample(NamedTuple):
    """An image or a tile, resized to the input size but not padded."""

    pixels: Pixels
    objects: Objects


class BatchDataset(Dataset[Batch]):
    """Returns one `Batch` per `BatchIndices`. Crowd regions are not among its targets.

    Args:
        proposal_fn: computes each sample's `extra_boxes`.
        tile_sampler: if given, the samples are its tiles instead of entire images.
        is_training: access the uncached samples of a torch dataset under a new seed each time, so
            that its own random transforms apply, and mask crowd and ignore regions.
    """

    def __init__(
        self,
        cache: ImageCache,
        per_image: AlbumentationsPipeline | None = None,
        proposal_fn: ProposalFn | None = None,
        tile_sampler: TileSampler | None = None,
        *,
        is_training: bool = False,
    ) -> None:
        self.cache, self.per_image, self.is_training = cache, per_image, is_training
        self.proposal_fn, self.tile_sampler = proposal_fn, tile_sampler
        self.image_indices = (
            tile_sampler.image_indices if tile_sampler else np.arange(len(cache.split))
        )

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.image_indices)

    def __getitem__(self, request: BatchIndices) -> Batch:
        try:
            return self.collate(self.load_samples(request), request.indices, request.seed)
        except DetectorsError as error:
            if not get_worker_info():
                raise
            return error  # type: ignore[return-value]  # for `BatchLoader` to raise

    def load_samples(self, request: BatchIndices) -> list[Sample | None]:
        """Return the samples before augmentation; None for an image that cannot be decoded."""
        image_indices = self.image_indices[request.indices].tolist()
        seeds = range(request.seed, request.seed + len(image_indices))
        references = [self._get_varying_sample(index) for index in image_indices]
        use_threads = not get_worker_info()
        fixed_indices = [i for i, x in zip(image_indices, references, strict=True) if not x]
        decoded = iter(self.cache.get_images(fixed_indices, use_threads=use_threads))
        accesses = [(x, seed) for x, seed in zip(references, seeds, strict=True) if x]
        map_accesses: Any = (
            partial(prefetch_map, prefetch_count=len(accesses)) if use_threads else map
        )
        varying = iter(list(map_accesses(self._load_varying_sample, accesses)))
        samples: list[Sample | None] = []
        for index, reference, seed in zip(request.indices, references, seeds, strict=True):
            if reference:
                samples.append(next(varying))
            elif (pixels := next(decoded)) is not None:
                samples.append(self._build_sample(index, pixels, seed))
            else:
                samples.append(None)
        return samples

    def resize_sample(self, pixels: Pixels, objects: Objects) -> Sample:
        """Return an image of any size and its non-crowd `objects`, resized to the input size."""
        letterbox = self.cache.preprocessing.compute_letterbox(pixels.shape[:2])
        if self.is_training:
            pixels = mask_ignore_regions(pixels, objects, letterbox.original_size)
        objects = objects[~objects["crowd"]]
        objects["box"] *= letterbox.scale
        return Sample(letterbox.resize(pixels), objects)

    def _get_varying_sample(self, image_index: int) -> SampleReference | None:
        """Return the image's reference if its pixels and boxes may differ on this access."""
        path = self.cache.split.paths[image_index]
        is_fixed = not self.is_training or self.tile_sampler or image_index < self.cache.capacity
        return path if isinstance(path, SampleReference) and not is_fixed else None

    def _load_varying_sample(self, access: tuple[SampleReference, int]) -> Sample:
        reference, seed = access
        return self.resize_sample(*reference.load_sample(seed))

    def _build_sample(self, index: int, pixels: Pixels, seed: int) -> Sample:
        image_index = int(self.image_indices[index])
        split = self.cache.split
        objects = split.get_objects(image_index)
        if self.is_training:
            size, regions = split.get_image_size(image_index), split.get_ignore_regions(image_index)
            pixels = mask_ignore_regions(pixels, objects, size, regions)
        objects = objects[~objects["crowd"]]
        if self.tile_sampler is None:
            objects["box"] *= self.cache.compute_letterbox(image_index).scale
            return Sample(pixels, objects)
        x1, y1, x2, y2 = window = self.tile_sampler.get_window(index, seed)
        letterbox = self.cache.preprocessing.compute_letterbox((y2 - y1, x2 - x1))
        objects = crop_objects(objects, window)
        objects["box"] *= letterbox.scale
        if max(letterbox.original_size) > (self.cache.preprocessing.tile or 0):
            longer_sides = (objects["box"][:, 2:] - objects["box"][:, :2]).max(1)
            objects = objects[longer_sides >= MIN_DOWNSCALED_BOX_SIZE]
        return Sample(letterbox.resize(pixels[y1:y2, x1:x2]), objects)

    def collate(self, samples: Sequence[Sample | None], indices: Sequence[int], seed: int) -> Batch:
        """Transform, pad and stack `samples`. One that is None becomes blank, with index -1."""
        seeds = range(seed, seed + len(samples))
        images, letterboxes, objects = zip(
            *map(self._transform_sample, samples, seeds), strict=True
        )
        padded = pad_boxes([x["box"] for x in objects], [x["label"] for x in objects])
        extra = padded.labels == EXTRA_BOX_LABEL
        return Batch(
            pad_and_stack_images(images, letterboxes),
            pack_targets(padded._replace(labels=padded.labels.relu(), valid=padded.valid & ~extra)),
            torch.tensor([letterbox.content_box for letterbox in letterboxes], dtype=torch.float32),
            torch.tensor([i if x else -1 for i, x in zip(indices, samples, strict=True)]),
            seed,
            pack_targets(padded._replace(valid=padded.valid & extra)) if self.proposal_fn else None,
        )

    def _transform_sample(
        self, sample: Sample | None, seed: int
    ) -> tuple[Pixels, LetterboxTransform, Objects]:
        """Add proposals, apply `per_image`, and map the boxes to the padded input."""
        preprocessing = self.cache.preprocessing
        if sample is None:
            blank = np.full((1, 1, 3), PADDING_VALUE, np.uint8)
            return (
                blank,
                preprocessing.compute_letterbox(preprocessing.size),
                np.zeros(0, OBJECT_DTYPE),
            )
        pixels, objects = sample
        if self.proposal_fn:
            boxes = self.proposal_fn(pixels)
            extra = np.zeros(len(boxes), OBJECT_DTYPE)
            extra["box"], extra["label"] = boxes, EXTRA_BOX_LABEL
            objects = np.concatenate([objects, extra])
        if self.per_image:
            pixels, objects = self.per_image(pixels, objects, seed)
        letterbox = preprocessing.compute_letterbox((pixels.shape[0], pixels.shape[1]))
        objects["box"] = letterbox.apply_to_boxes(objects["box"])
        return pixels, letterbox, objects


class BatchLoader(DataLoader[Batch]):
    """Re-raises a worker's `DetectorsError` unchanged; PyTorch would add a traceback to it."""

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return map(_raise_if_error, super().__iter__())


def _raise_if_error(batch: Batch | DetectorsError) -> Batch:
    if isinstance(batch, DetectorsError):
        raise batch
    return batch


def sample_batch(
    split: Split,
    preprocessing: Preprocessing,
    count: int,
    per_image: AlbumentationsPipeline | None = None,
) -> Batch:
    """Return a seeded random batch of `count` images or tiles, as the training loader would."""
    tile_sampler = RandomTileSampler(split, preprocessing.tile) if preprocessing.tile else None
    dataset = BatchDataset(
        ImageCache(split, preprocessing, max_bytes=0), per_image, tile_sampler=tile_sampler
    )
    indices = np.resize(np.random.default_rng(0).permutation(len(dataset)), count)
    return dataset[BatchIndices(indices.tolist())]
