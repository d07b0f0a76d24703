"""The LightningDataModule that serves a dataset to a task."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from detectors.data.cache import ImageCache
from detectors.data.device_cache import DeviceCache
from detectors.data.loader import BatchDataset, BatchLoader, ProposalFn
from detectors.data.samplers import (
    BatchIndices,
    BatchSampler,
    TileBatchSampler,
    build_sequential_batches,
    compute_repeat_factors,
    limit_unlabeled_weight,
)
from detectors.data.stream import (
    STREAM_EPOCH_BATCHES,
    StreamBatches,
    StreamLoader,
    select_stream_shard,
)
from detectors.data.tiles import (
    GridTileSampler,
    RandomTileSampler,
    compute_input_box_wh,
    count_samples_per_epoch,
)
from detectors.data.transforms import Augmentation
from detectors.data.transforms.compose import AlbumentationsPipeline
from detectors.data.workers import select_worker_count
from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.holdout import ensure_validation_split
from detectors.datasets.reader import read_dataset
from detectors.datasets.torch_dataset import (
    SampleSource,
    TorchData,
    get_sample_source,
    get_stream,
    resolve_torch_data,
)
from detectors.errors import ConfigError, DataError, validate_choice, validate_int, validate_range
from detectors.hardware import get_available_memory, get_memory_budget
from detectors.ops.tile_merging import merge_tiles
from detectors.preprocessing import Pixels, Preprocessing, parse_image_size
from detectors.structures import Batch, Detections, Size

logger = logging.getLogger(__name__)
CACHE_MEMORY_FRACTION, DEVICE_CACHE_FRACTION = 0.4, 0.15
DEVICE_CACHE_VAL_BATCH_FACTOR = 4  # scales the batch size, as validation stores no activations
SCALE_STEP = 32
DEFAULT_IMAGE_SIZE = 640


class DetectionData(LightningDataModule):
    """Loads uint8 batches, and augments them on the model's device.

    Args:
        dataset: a dataset directory, a `Dataset`, a torch dataset of `(image, target)` samples, or
            a dict of torch datasets by split name. A missing validation split is generated.
        image_size: a side length, or (height, width); by default `tile`, or else 640.
        class_names: the name of each label of a torch dataset.
        tile: train on full-resolution crops of this side length, and validate in tiles.
        augmentation: by default `Augmentation.standard`, for the Trainer's `max_epochs`.
        stretch: resize images without letterboxing.
        multi_scale: the range from which each training batch gets its longer side.
        sampling: "rare" to oversample images with rare classes, or "uniform".
        max_detections: per validation image; by default 100, or more for crowded images.
        workers: the number of loader processes, or "auto".
        cache_gb: memory for decoded images. "auto" is up to 40% of the free memory for files, and
            0 for a torch dataset. Images that fit in 15% of a GPU's memory are cached there,
            unless `workers` is set.
    """

    def __init__(
        self,
        dataset: Dataset | str | Path | TorchData,
        image_size: int | Sequence[int] | None = None,
        batch_size: int = 8,
        *,
        class_names: Sequence[str] | None = None,
        tile: int | None = None,
        augmentation: Augmentation | None = None,
        stretch: bool = False,
        multi_scale: Sequence[int] | None = None,
        sampling: str = "rare",
        max_detections: int | None = None,
        workers: int | str = "auto",
        cache_gb: float | str = "auto",
        seed: int = 0,
    ) -> None:
        super().__init__()
        validate_int("batch_size", batch_size)
        validate_choice("sampling", sampling, ["uniform", "rare"])
        validate_int("seed", seed, minimum=0)
        if tile is not None:
            validate_int("tile", tile, minimum=32)
        if max_detections is not None:
            validate_int("max_detections", max_detections)
        if workers != "auto":
            validate_int("workers", workers, minimum=0)
        if cache_gb != "auto":
            validate_range("cache_gb", cache_gb, 0)
        dataset = resolve_torch_data(dataset, class_names)
        if not isinstance(dataset, Dataset):
            dataset = read_dataset(dataset)
        self.dataset = ensure_validation_split(dataset)
        if self.dataset.splits["train"].objects["crowd"].all():
            raise DataError(f"the training images have no boxes ({dataset.description})")
        self._stream = get_stream(self.dataset.splits["train"])
        if cache_gb == "auto" and any(map(get_sample_source, self.dataset.splits.values())):
            cache_gb = 0  # a torch dataset may return other pixels on each access
        if self._stream and (tile or cache_gb):
            raise ConfigError(
                "tile and cache_gb need random access, which an IterableDataset lacks; got "
                f"tile={tile}, cache_gb={cache_gb}"
            )
        self.class_names = list(dataset.class_names)
        size = parse_image_size((tile or DEFAULT_IMAGE_SIZE) if image_size is None else image_size)
        self.preprocessing = Preprocessing(
            size, stretch, value_range=dataset.value_range, tile=tile
        )
        self.training_sizes = compute_training_sizes(self.preprocessing.size, multi_scale)
        self._explicit_augmentation = augmentation
        self._set_augmentation(epochs=None)
        self.batch_size, self.sampling, self.seed = batch_size, sampling, seed
        self.workers, self.cache_gb, self.max_detections = workers, cache_gb, max_detections
        self._caches: dict[str, ImageCache] = {}
        self._first_epoch = 0
        self._proposal_fn: ProposalFn | None = None

    @property
    def num_classes(self) -> int:
        """The number of classes, without a background class."""
        return len(self.class_names)

    @property
    def evaluation_split(self) -> Split:
        """The test split in `Trainer.test`, and otherwise the validation split."""
        return self.dataset.splits[self._evaluation_split_name]

    def setup(self, stage: str) -> None:
        if self._device.type != "cpu" or self._device_count > 1:
            self._caches.clear()  # without a Trainer, they were sized for one CPU process
        if stage == "test" and "test" not in self.dataset.splits:
            raise DataError(
                f"Trainer.test needs a test split; got {', '.join(self.dataset.splits)}. Use "
                "Trainer.validate for the validation split."
            )
        if stage != "fit" or not self.trainer:
            return
        if self._stream and self.trainer.max_steps < 0:
            raise ConfigError("an IterableDataset has no length; set the Trainer's max_steps")
        if not self._explicit_augmentation:
            self._set_augmentation(self.trainer.max_epochs)

    def count_batches_per_epoch(self, world_size: int) -> int:
        """Return the number of batches that each of `world_size` processes trains on per epoch."""
        if self._stream:
            return STREAM_EPOCH_BATCHES
        samples = count_samples_per_epoch(self.dataset.training_split, self.preprocessing.tile)
        return math.ceil(samples / self.batch_size / world_size)

    def compute_box_wh(self) -> Tensor:
        """Return the widths and heights [N, 2] of the training boxes, in input pixels."""
        return compute_input_box_wh(self.dataset.splits["train"], self.preprocessing)

    def get_annotated_mask(self, sample_index: int) -> Tensor:
        """Return which classes [C] are annotated in a training sample; all if it is blank."""
        split, class_count = self.dataset.splits["train"], self.num_classes
        if sample_index < 0 or not (self.dataset.unlabeled or split.annotated_classes):
            return torch.ones(class_count, dtype=torch.bool)
        index = self._tile_image_indices[sample_index] if self.preprocessing.tile else sample_index
        if index >= len(split):
            return torch.zeros(class_count, dtype=torch.bool)
        return torch.from_numpy(split.get_annotated_mask(index, self.class_names))

    def sample_annotated_batch(self, batch_size: int, seed: int) -> BatchIndices:
        """Return random training samples of the images that have annotations."""
        weights = self._annotated_sample_weights
        rng = np.random.default_rng(seed)
        indices = rng.choice(len(weights), batch_size, p=weights / weights.sum())
        return BatchIndices(indices.tolist(), seed)

    def set_proposal_fn(self, proposal_fn: ProposalFn) -> None:
        """Add the boxes that `proposal_fn` returns for each training image as `extra_boxes`.

        It runs in the loader's workers, so it must be picklable.
        """
        self._proposal_fn = proposal_fn

    def iter_unaugmented_images(self) -> tuple[Iterator[Pixels], int]:
        """Return an iterator over the resized, unpadded images or tiles, and their number.

        It covers `evaluation_split`, and the training split unless that is a stream.
        """
        datasets = [self._build_evaluation_dataset(self._evaluation_split_name)]
        if not self._stream:
            datasets.insert(0, self._build_train_dataset())
        samples = (
            sample
            for dataset in datasets
            for request in build_sequential_batches(len(dataset), self.batch_size)
            for sample in dataset.load_samples(request)
        )
        return (sample.pixels for sample in samples if sample), sum(map(len, datasets))

    def build_unaugmented_train_loader(self) -> Iterable[Batch]:
        """Return a loader of the shuffled annotated training images, without augmentation."""
        dataset = self._build_train_dataset()
        if self.dataset.unlabeled:
            cache = ImageCache(self.dataset.splits["train"], dataset.cache.preprocessing, 0)
            dataset = self._build_train_dataset(cache=cache)
        if self._stream:
            return self._build_stream_loader(self._stream, dataset, self.batch_size)
        return self._build_loader(dataset, self._build_sampler(dataset))

    def train_dataloader(self) -> DataLoader[Batch] | StreamLoader:
        dataset = self._build_train_dataset(self.augmentation.per_image)
        min_batch_size = self.augmentation.source_image_count
        if self._stream:
            batch_size = max(self.batch_size, min_batch_size)
            shard = select_stream_shard(self._stream)
            return self._build_stream_loader(self._stream, dataset, batch_size, shard)
        weights = compute_repeat_factors(dataset.cache.split) if self.sampling == "rare" else None
        if unlabeled := self.dataset.unlabeled:
            weights = limit_unlabeled_weight(weights, len(dataset.cache.split), len(unlabeled))
        sampler = self._build_sampler(
            dataset, epoch=self._first_epoch, weights=weights, min_batch_size=min_batch_size
        )
        return self._build_loader(dataset, sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._build_evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._build_evaluation_loader("test")

    def restore_detections(
        self, detections_by_sample: dict[int, Detections], iou: float
    ) -> dict[int, Detections]:
        """Return detections by image index in `evaluation_split`, in that image's pixels.

        Args:
            detections_by_sample: detections in input pixels, by `Batch.indices`.
            iou: the threshold of the NMS that merges the tiles of an image.
        """
        split, compute_letterbox = self.evaluation_split, self.preprocessing.compute_letterbox
        if not self.preprocessing.tile:
            return {
                index: compute_letterbox(split.get_image_size(index)).restore_detections(detections)
                for index, detections in detections_by_sample.items()
            }
        grid, detections_by_image = GridTileSampler(split, self.preprocessing.tile), {}
        for image_index, windows in enumerate(grid.windows):
            indices = range(grid.offsets[image_index], grid.offsets[image_index + 1])
            if not all(index in detections_by_sample for index in indices):
                continue
            tiles = []
            for index, (x1, y1, x2, y2) in zip(indices, windows, strict=True):
                letterbox = compute_letterbox((y2 - y1, x2 - x1))
                tiles.append(letterbox.restore_detections(detections_by_sample[index]))
            detections_by_image[image_index] = merge_tiles(tiles, windows, iou)
        return detections_by_image

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, index: int) -> Batch:
        """Move the images and augment the batch. Boxes are filtered on the CPU, and move last."""
        batch = batch._replace(images=batch.images.to(device, non_blocking=device.type == "cuda"))
        if self.trainer and self.trainer.training:
            progress = self.trainer.global_step / self.trainer.estimated_stepping_batches
            size = self.training_sizes[batch.seed % len(self.training_sizes)]
            batch = self.augmentation.augment_batch(batch, progress, size)
            batch = batch.take_first(self.batch_size)
        extra_boxes = batch.extra_boxes and batch.extra_boxes.to(device)
        return batch._replace(targets=batch.targets.to(device), extra_boxes=extra_boxes)

    def state_dict(self) -> dict[str, Any]:
        return {"next_epoch": self.trainer.current_epoch + 1 if self.trainer else 0}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Workers fetch their first batches before Lightning calls the sampler's `set_epoch`.
        self._first_epoch = state_dict["next_epoch"]

    @cached_property
    def _tile_image_indices(self) -> list[int]:
        assert self.preprocessing.tile
        sampler = RandomTileSampler(self.dataset.training_split, self.preprocessing.tile)
        return sampler.image_indices.tolist()

    @cached_property
    def _annotated_sample_weights(self) -> np.ndarray:
        split, tile = self.dataset.splits["train"], self.preprocessing.tile
        weights = compute_repeat_factors(split) if self.sampling == "rare" else np.ones(len(split))
        return weights[RandomTileSampler(split, tile).image_indices] if tile else weights

    @property
    def _evaluation_split_name(self) -> str:
        return "test" if self.trainer and self.trainer.state.fn == "test" else "val"

    @property
    def _device_count(self) -> int:
        return self.trainer.num_devices if self.trainer else 1

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def _uses_device_cache(self) -> bool:
        """Whether the images are cached on the GPU, which makes loader workers unnecessary."""
        is_varying = self.augmentation.per_image or self.preprocessing.tile or self._proposal_fn
        if self._device.type != "cuda" or self.workers != "auto" or is_varying:
            return False
        max_bytes = DEVICE_CACHE_FRACTION * get_memory_budget(self._device)
        if self.cache_gb != "auto":
            max_bytes = min(max_bytes, float(self.cache_gb) * 1e9)
        image_count = len(self.dataset.training_split) + len(self.evaluation_split)
        max_area = max(map(math.prod, [self.preprocessing.size, *self.training_sizes]))
        return 3 * image_count * max_area <= max_bytes

    def _set_augmentation(self, epochs: int | None) -> None:
        augmentation = self._explicit_augmentation or Augmentation.standard(
            self.class_names, epochs
        )
        self.augmentation = augmentation.bind_classes(self.class_names)

    def _build_train_dataset(
        self, per_image: AlbumentationsPipeline | None = None, cache: ImageCache | None = None
    ) -> BatchDataset:
        cache, tile, tile_sampler = cache or self._get_cache("train"), self.preprocessing.tile, None
        if tile:
            # Proposals are slow to compute and cached by content, so they need recurring tiles.
            has_proposals = self._proposal_fn is not None
            tile_sampler = RandomTileSampler(cache.split, tile, deterministic=has_proposals)
        return BatchDataset(cache, per_image, self._proposal_fn, tile_sampler, is_training=True)

    def _build_evaluation_loader(self, split_name: str) -> DataLoader[Batch]:
        dataset = self._build_evaluation_dataset(split_name)
        factor = DEVICE_CACHE_VAL_BATCH_FACTOR if self._uses_device_cache else 1
        batches = build_sequential_batches(len(dataset), factor * self.batch_size)
        return self._build_loader(dataset, batches)

    def _build_evaluation_dataset(self, split_name: str) -> BatchDataset:
        cache, tile = self._get_cache(split_name), self.preprocessing.tile
        tile_sampler = GridTileSampler(cache.split, tile) if tile else None
        return BatchDataset(cache, tile_sampler=tile_sampler)

    def _build_sampler(self, dataset: BatchDataset, **options: Any) -> BatchSampler:
        if dataset.tile_sampler:
            return TileBatchSampler(
                dataset.cache.split, dataset.image_indices, self.batch_size, self.seed, **options
            )
        return BatchSampler(len(dataset), self.batch_size, self.seed, **options)

    def _build_loader(
        self, dataset: BatchDataset, sampler: BatchSampler | list[BatchIndices]
    ) -> DataLoader[Batch]:
        if self._uses_device_cache:
            return self._create_loader(DeviceCache(dataset, self._device), 0, sampler=sampler)
        worker_count = select_worker_count(self.workers, self._device, self._device_count)
        return self._create_loader(dataset, worker_count, sampler=sampler)

    def _build_stream_loader(
        self,
        stream: SampleSource,
        collator: BatchDataset,
        batch_size: int,
        shard: tuple[int, int] = (0, 1),
    ) -> StreamLoader:
        worker_count = select_worker_count(self.workers, self._device, self._device_count)
        if self.workers == "auto":  # more would repeat a stream that does not shard by worker
            worker_count = min(worker_count, 1)
        batches = StreamBatches(stream, collator, batch_size, self.seed, self._first_epoch, shard)
        return StreamLoader(self._create_loader(batches, worker_count))

    def _create_loader(self, dataset: Any, worker_count: int, **options: Any) -> BatchLoader:
        return BatchLoader(
            dataset,
            batch_size=None,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=self._device.type == "cuda" and not isinstance(dataset, DeviceCache),
            generator=torch.Generator(),  # leaves the global generator to dropout
            **options,
        )

    def _get_cache(self, split_name: str) -> ImageCache:
        if split_name not in self._caches:
            self._caches[split_name] = self._build_cache(split_name)
        return self._caches[split_name]

    def _build_cache(self, split_name: str) -> ImageCache:
        """Build a host cache with this process's and this split's fraction of `cache_gb`."""
        splits = self.dataset.splits | {"train": self.dataset.training_split}
        split, is_train = splits[split_name], split_name == "train"
        if split_name == "test" or self._uses_device_cache:  # then each image is read once
            total_bytes = 0.0
        elif self.cache_gb == "auto":
            total_bytes = CACHE_MEMORY_FRACTION * get_available_memory()
        else:
            total_bytes = float(self.cache_gb) * 1e9
        fraction = len(split) / (len(splits["train"]) + len(splits["val"]))
        size = self.training_sizes[-1] if is_train else self.preprocessing.size
        cache = ImageCache(
            split,
            replace(self.preprocessing, size=size),
            total_bytes * fraction / self._device_count,
            # Validation gets the same pixels as `Detector`, so a checkpoint reproduces its AP.
            decode_full_size=not is_train,
        )
        if 0 < cache.capacity < len(split):
            logger.info(
                "The cache holds %d of %d %s images.", cache.capacity, len(split), split_name
            )
        return cache


def compute_training_sizes(size: Size, multi_scale: Sequence[int] | None) -> list[Size]:
    """Return increasing input sizes within `multi_scale`, with about the aspect ratio of `size`."""
    if multi_scale is None:
        return [size]
    match multi_scale:
        case [int(low), int(high)] if (
            0 < low <= high and low % SCALE_STEP == high % SCALE_STEP == 0
        ):
            steps = np.arange(low, high + 1, SCALE_STEP)[:, None] / max(size) * size / SCALE_STEP
            sizes = steps.round().clip(1).astype(int) * SCALE_STEP
            return [(height, width) for height, width in sizes.tolist()]
    raise ConfigError(
        f"multi_scale must be two increasing multiples of {SCALE_STEP}, such as [320,608]; "
        f"got {multi_scale}"
    )
