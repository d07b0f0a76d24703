"""Adapt torch datasets of `(image, target)` samples to a `Dataset`.

The annotations, which anchor fitting, sampling and evaluation need in advance, come from one pass
over the samples. The pixels are not kept: each image is a `SampleReference` that loads them again.
"""

import copy
import logging
import random
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from detectors.datasets.classes import update_class_problems
from detectors.datasets.dataset import SPLITS, Dataset, Objects, Split
from detectors.datasets.image_hashes import HASH_SIZE, hash_pixels
from detectors.datasets.leakage import MAX_HASHED_IMAGES
from detectors.datasets.samples import (
    SampleError,
    clip_objects,
    convert_image,
    convert_sample,
    parse_target,
    unpack_sample,
)
from detectors.errors import ConfigError, DataError, validate_choice
from detectors.io.image import LazyImage
from detectors.preprocessing import Pixels
from detectors.problems import Problem, ProblemCode
from detectors.structures import Size

logger = logging.getLogger(__name__)
TorchData = Any  # a map-style or iterable torch dataset, or a dict of them by split name
STREAM_SCAN_COUNT = 512  # samples of a training stream that stand for all of it in planning
MAX_BUFFERED_BYTES = 4e9  # of the pixels of an iterable val or test dataset
MIN_LOGGED_SAMPLE_COUNT = 2000
NO_HASH = bytes(HASH_SIZE)
_ACCESS_LOCK = threading.RLock()


@dataclass(frozen=True, eq=False)
class SampleSource:
    """A torch `dataset`, the `name` that errors give it, and the exclusive bound of its labels.

    Each access runs alone and under a seed, so the dataset need not be thread-safe, and transforms
    that use the global generators of torch, NumPy or `random` are reproducible.
    """

    dataset: Any
    name: str
    class_count: int | None

    @property
    def is_stream(self) -> bool:
        """Whether `dataset` is an `IterableDataset`."""
        return isinstance(self.dataset, IterableDataset)

    def get_sample(self, index: int, seed: int) -> Any:
        """Return `dataset[index]`, unconverted."""
        with _seed_access(seed, f"{self.name}[{index}]"):
            sample = self.dataset[index]
            match sample:
                case (Image.Image() as image, _):
                    image.load()  # its file, such as an archive, may be shared between samples
            return sample

    def iter_samples(self, seed: int = 0) -> Iterator[Any]:
        """Yield one pass of unconverted samples. The sample at index i has the seed `seed` + i."""
        if not self.is_stream:
            yield from (self.get_sample(i, seed + i) for i in range(len(self.dataset)))
            return
        with _seed_access(seed, self.name):
            iterator = iter(self.dataset)
        for index in count():
            with _seed_access(seed + index, f"{self.name}[{index}]"):
                samples = list(islice(iterator, 1))
            if not samples:
                return
            yield samples[0]


class SampleRecord(NamedTuple):
    """What the first access to a sample returned, without the pixels."""

    size: Size
    objects: Objects
    content_hash: bytes


class SampleReference(LazyImage):
    """An entry of `Split.paths`, such as "train[3]", that stands for one sample of `source`."""

    source: SampleSource
    sample_index: int
    record: SampleRecord

    def load_sample(self, seed: int) -> tuple[Pixels, Objects]:
        """Access the sample under `seed`. Its pixels, size and boxes may differ from `record`."""
        sample = self.source.get_sample(self.sample_index, seed)
        return convert_sample(sample, str(self), self.source.class_count)

    def load_pixels(self) -> Pixels:
        """Repeat the first access, and return pixels that match the annotations in `record`."""
        pixels, objects = self.load_sample(seed=self.sample_index)
        expected = self.record.objects
        if not (
            pixels.shape[:2] == self.record.size
            and np.array_equal(objects["label"], expected["label"])
            and np.allclose(objects["box"], expected["box"], atol=0.01)
        ):
            raise SampleError(
                f"{self} returned another size or other boxes than before. Evaluation, tile= and "
                "cache_gb= need repeatable samples: pass a val dataset without random geometric "
                "transforms, or let those use the global generator of torch, NumPy or random."
            )
        return pixels


def is_torch_data(data: Any) -> bool:
    """Return whether `data` is a torch dataset, or a dict of them, rather than paths or options."""
    if isinstance(data, Mapping):
        return any(key in SPLITS for key in data) and any(map(is_torch_data, data.values()))
    if isinstance(data, Sequence):  # of samples; else it is a path, or lists datasets to merge
        return len(data) > 0 and isinstance(data[0], tuple)
    return isinstance(data, IterableDataset) or hasattr(data, "__getitem__")


def resolve_torch_data(data: Any, class_names: Sequence[str] | None) -> Any:
    """Return `read_torch_datasets(data, class_names)` for torch datasets, else `data` unchanged."""
    if is_torch_data(data):
        return read_torch_datasets(data, class_names)
    if class_names is not None:
        raise ConfigError(
            "class_names applies only to a torch dataset; for annotation files, use read_dataset's "
            "names=, rename= or keep="
        )
    return data


def get_sample_source(split: Split) -> SampleSource | None:
    """Return the torch dataset behind `split`, or None if its images are files."""
    references = (path for path in split.paths if isinstance(path, SampleReference))
    return next((reference.source for reference in references), None)


def get_stream(split: Split) -> SampleSource | None:
    """Return the `IterableDataset` of which `split` has the first samples, if there is one."""
    source = get_sample_source(split)
    return source if source and source.is_stream else None


def read_torch_datasets(
    data: TorchData, class_names: Sequence[str] | None = None, default_split: str = "train"
) -> Dataset:
    """Read the annotations of `data`, validating each sample.

    Args:
        data: a dataset of `(image, target)` samples, or a dict of them by split name.
        class_names: the name of each label; by default "0" up to the highest label.
        default_split: the split that a single dataset becomes.
    """
    datasets = dict(data) if isinstance(data, Mapping) else {default_split: data}
    for name, dataset in datasets.items():
        validate_choice("each key of data", name, SPLITS)
        if not isinstance(dataset, IterableDataset) and not (
            is_torch_data(dataset) and hasattr(dataset, "__len__")
        ):
            raise ConfigError(
                f"the {name} data must be an IterableDataset, or have __len__ and __getitem__; got "
                f"{type(dataset).__name__}"
            )
    is_stream = isinstance(datasets.get("train"), IterableDataset)
    if is_stream and ("val" not in datasets or class_names is None):
        raise ConfigError(
            "an IterableDataset is not read in advance, so it needs class_names=[...] and a "
            'validation dataset: {"train": stream, "val": val_dataset}'
        )
    _validate_class_names(class_names)
    # Generating a validation split compares the images, so `get_annotations` would save nothing.
    has_annotations = "val" in datasets and hasattr(datasets.get("train"), "get_annotations")
    problems: list[Problem] = []
    splits = {}
    for name in filter(datasets.__contains__, SPLITS):
        label = name if isinstance(data, Mapping) else "dataset"
        source = SampleSource(datasets[name], label, len(class_names) if class_names else None)
        if source.is_stream and name != "train":
            source = replace(source, dataset=_buffer_stream(source))
        if name == "train" and has_annotations:
            records = _read_annotations(source)
        else:
            records = _scan_samples(source)
        splits[name] = _build_split(source, records, problems)

    decisions = []
    if class_names is None:
        highest_label = max(split.objects["label"].max(initial=0) for split in splits.values())
        class_names = [str(index) for index in range(highest_label + 1)]
        decisions.append("classes are named by their labels; pass class_names= to name them")
    if is_stream:
        decisions.append(
            f"train is a stream, described by its first {len(splits['train'])} samples"
        )
    is_large = "val" in splits and sum(map(len, splits.values())) > MAX_HASHED_IMAGES
    skips_leakage_check = is_stream or has_annotations or is_large
    if skips_leakage_check:
        decisions.append("train is not searched for duplicates of the val and test images")
    description = " and ".join(dict.fromkeys(type(item).__name__ for item in datasets.values()))
    dataset = Dataset(description, list(class_names), splits, problems, decisions=decisions)
    return update_class_problems(replace(dataset, is_leakage_checked=skips_leakage_check))


def _validate_class_names(class_names: Sequence[str] | None) -> None:
    if class_names is None:
        return
    is_list = isinstance(class_names, list | tuple) and len(class_names) > 0
    if not (is_list and all(isinstance(name, str) and name for name in class_names)) or len(
        set(class_names)
    ) < len(class_names):
        raise ConfigError(f"class_names must be a list of distinct names; got {class_names!r:.200}")


def _scan_samples(source: SampleSource) -> Iterator[SampleRecord]:
    """Yield the unclipped record of each sample; for a stream, of its first samples, unhashed."""
    samples = source.iter_samples()
    if source.is_stream:
        samples = islice(samples, STREAM_SCAN_COUNT)
    elif len(source.dataset) >= MIN_LOGGED_SAMPLE_COUNT:
        logger.info("Reading the %s samples of %s.", f"{len(source.dataset):,}", source.name)
    for index, sample in enumerate(samples):
        location = f"{source.name}[{index}]"
        image, target = unpack_sample(sample, location)
        pixels = convert_image(image, location)
        objects = parse_target(target, location, source.class_count)
        yield SampleRecord(
            pixels.shape[:2], objects, NO_HASH if source.is_stream else hash_pixels(pixels)
        )


def _read_annotations(source: SampleSource) -> Iterator[SampleRecord]:
    """Yield the records that the dataset's `get_annotations()` gives without decoding an image."""
    targets = list(source.dataset.get_annotations())
    if not source.is_stream and len(targets) != len(source.dataset):
        raise SampleError(
            f"{source.name}.get_annotations() must return {len(source.dataset)} targets, one per "
            f"sample; got {len(targets)}"
        )
    for index, target in enumerate(targets):
        location = f"{source.name}.get_annotations()[{index}]"
        objects = parse_target(target, location, source.class_count)
        size = np.asarray(target.get("size", ()))
        if size.shape != (2,) or size.dtype.kind not in "iu" or size.min() < 1:
            raise SampleError(
                f'{location}: target["size"] must be the image\'s (height, width); got '
                f"{target.get('size')!r}"
            )
        yield SampleRecord((int(size[0]), int(size[1])), objects, NO_HASH)


def _buffer_stream(source: SampleSource) -> list[tuple[Pixels, Any]]:
    """Read a finite stream into a list, because evaluation needs random access."""
    samples, byte_count = [], 0
    for index, sample in enumerate(source.iter_samples()):
        location = f"{source.name}[{index}]"
        image, target = unpack_sample(sample, location)
        samples.append((pixels := convert_image(image, location), copy.deepcopy(target)))
        byte_count += pixels.nbytes
        if byte_count > MAX_BUFFERED_BYTES:
            raise DataError(
                f"the {source.name} IterableDataset is held in memory for evaluation, and exceeds "
                f"{MAX_BUFFERED_BYTES / 1e9:g} GB after {len(samples):,} samples; pass fewer "
                "samples, or a map-style dataset"
            )
    return samples


def _build_split(
    source: SampleSource, records: Iterable[SampleRecord], problems: list[Problem]
) -> Split:
    """Clip the objects of `records` into a split, and append what that changed to `problems`."""
    references = []
    for index, record in enumerate(records):
        reference = SampleReference(f"{source.name}[{index}]")
        objects = clip_objects(record.objects, record.size)
        if len(objects) < len(record.objects):
            problems.append(Problem(ProblemCode.EMPTY_BOX, str(reference)))
        elif not np.allclose(objects["box"], record.objects["box"], atol=0.01):
            problems.append(Problem(ProblemCode.CLIPPED_BOX, str(reference)))
        reference.source, reference.sample_index = source, index
        reference.record = record._replace(objects=objects)
        reference.content_hash = record.content_hash
        references.append(reference)
    if not references:
        raise DataError(f"{source.name} has no samples")
    objects_by_image = [reference.record.objects for reference in references]
    return Split(
        references,
        np.array([reference.record.size for reference in references], np.int64),
        np.concatenate(objects_by_image),
        np.cumsum([0, *map(len, objects_by_image)]),
        range(1, len(references) + 1),
    )


@contextmanager
def _seed_access(seed: int, location: str) -> Iterator[None]:
    """Hold the access lock with the global CPU generators seeded, and restore them on exit."""
    with _ACCESS_LOCK, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        except Exception as error:
            error.add_note(f"while loading {location}")
            raise
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
