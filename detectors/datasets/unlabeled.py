"""Read the images and videos of `unlabeled=` as a split in which no class is annotated."""

import hashlib
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from detectors.datasets.dataset import OBJECT_DTYPE, Dataset, Split
from detectors.datasets.duplicates import DuplicateIndex
from detectors.datasets.image_hashes import compute_image_hashes, match_hashes
from detectors.datasets.training_images import TrainingImages, find_seen_images
from detectors.errors import DataError
from detectors.files import get_cache_directory, translate_write_errors
from detectors.io.image import read_image_header
from detectors.io.sources import SourceReader
from detectors.io.walk import list_media
from detectors.preprocessing import ValueRange
from detectors.structures import Size

logger = logging.getLogger(__name__)
FRAMES_PER_SECOND = 2  # consecutive frames differ too little to be worth a training step each
FRAME_JPEG_QUALITY = 95


def read_unlabeled_images(
    sources: Sequence[str], dataset: Dataset, initial_images: TrainingImages | None
) -> Split:
    """Return the images and video frames of `sources`, except those that must not be used.

    Args:
        sources: files, directories or glob patterns.
        dataset: its images are excluded, and so are near duplicates of its held-out images.
        initial_images: the record of the initial weights, whose held-out images are excluded.
    """
    sizes = dict(item for source in sources for item in _iter_images(source, dataset.value_range))
    paths = list(sizes)
    is_held_out = _find_held_out_images(paths, dataset)
    is_held_out |= find_seen_images(initial_images, paths).is_held_out
    train_hashes = compute_image_hashes(dataset.splits["train"].paths)
    is_annotated = ~is_held_out & (match_hashes(compute_image_hashes(paths), train_hashes) >= 0)
    is_used = ~(is_held_out | is_annotated)
    summary = (
        f"{is_used.sum():,} images, after excluding {is_held_out.sum():,} validation or test "
        f"images and {is_annotated.sum():,} annotated training images, with their duplicates"
    )
    if not is_used.any():
        name = sources[0] if len(sources) == 1 else f"[{sources[0]},...]"
        raise DataError(f"unlabeled={name} has {summary}; expected at least 1")
    logger.info("Unlabeled: %s.", summary)
    return build_unlabeled_split(paths, np.array(list(sizes.values()))).select_images(is_used)


def build_unlabeled_split(paths: Sequence[str], sizes: NDArray[np.int64]) -> Split:
    """Return a split without objects of the images at `paths`, whose `sizes` are [N, 2]."""
    offsets = np.zeros(len(paths) + 1, np.int64)
    return Split(paths, sizes, np.zeros(0, OBJECT_DTYPE), offsets, range(1, len(paths) + 1))


def _find_held_out_images(paths: Sequence[str], dataset: Dataset) -> NDArray[np.bool_]:
    """Return which of `paths` are images of the "val" or "test" split, or near duplicates."""
    held_out = [x for name, split in dataset.splits.items() if name != "train" for x in split.paths]
    is_held_out = match_hashes(compute_image_hashes(paths), compute_image_hashes(held_out)) >= 0
    pairs = np.sort(DuplicateIndex([*paths, *held_out]).near_duplicates)
    is_held_out[pairs[(pairs[:, 0] < len(paths)) & (pairs[:, 1] >= len(paths)), 0]] = True
    return is_held_out


def _iter_images(source: str, value_range: ValueRange | None) -> Iterator[tuple[str, Size]]:
    """Yield the path and the size of each image of `source`, and log the files that are skipped."""
    try:
        listing = list_media(source)
    except DataError as error:
        raise DataError(f"unlabeled: {str(error).removeprefix('source: ')}") from error
    for note in listing.describe_skipped_paths():
        logger.warning("Unlabeled: %s", note)
    for file in map(Path.absolute, listing.files):
        with suppress(DataError):  # then it is a video, or `_extract_frames` reports it
            if not (header := read_image_header(file)).is_multipage:
                yield str(file), header.size
                continue
        for frame_path in _extract_frames(file, value_range):
            yield str(frame_path), read_image_header(frame_path).size


def _extract_frames(file: Path, value_range: ValueRange | None) -> list[Path]:
    """Write the sampled frames, or all pages, of `file` to the cache once; return their paths."""
    status = file.stat() if file.exists() else None
    version = status and (status.st_size, status.st_mtime_ns)
    key = hashlib.sha256(os.fsencode(f"{file}\0{version}\0{value_range}")).hexdigest()[:32]
    directory = get_cache_directory() / "frames-1" / key
    completion_marker, errors = directory / "complete", list[DataError]()
    with translate_write_errors(directory, "DETECTORS_CACHE"):
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):  # the processes of a distributed run all get here
            reader, previous_interval = SourceReader(errors.append, value_range, 1, 0), None
            for frame in () if completion_marker.exists() else reader.iter_frames(file):
                if frame.pixels is None:
                    errors.append(DataError(f"{file} cannot be decoded"))
                    continue
                interval = frame.number
                if frame.time is not None:
                    interval = math.floor(frame.time * FRAMES_PER_SECOND)
                if interval != previous_interval:
                    path = directory / f"{frame.number:08}.jpg"
                    Image.fromarray(frame.pixels).save(path, quality=FRAME_JPEG_QUALITY)
                previous_interval = interval
            if not errors:
                completion_marker.touch()
    for error in errors:
        logger.warning("Unlabeled: %s", error)
    frame_paths = sorted(directory.glob("*.jpg"))
    if frame_paths:
        logger.info(
            "Unlabeled: %d frames of %s, at most %d per second.",
            *(len(frame_paths), file, FRAMES_PER_SECOND),
        )
    return frame_paths
