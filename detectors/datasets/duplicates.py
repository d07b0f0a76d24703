"""Finding duplicate images: re-encoded, resized, flipped, rotated or padded, and video frames."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from detectors.datasets import image_matching as matching
from detectors.datasets.paths import get_file_name, get_parent_directory
from detectors.errors import DataError
from detectors.files import get_cache_directory, write_atomically
from detectors.io.image import LazyImage, read_image
from detectors.prefetch import prefetch_map

logger = logging.getLogger(__name__)
IndexPairs = NDArray[np.int64]  # [N, 2] indices of images
Descriptors = NDArray[np.void]

# Two images are similar within any (minimum thumbnail correlation, maximum pHash distance) bound.
# The bounds are looser for images with consecutive names, as video frames have.
ANY_PAIR_BOUNDS = (0.97, 12), (0.9, 8)
CONSECUTIVE_BOUNDS = (0.93, 64), (0.8, 16)
MIN_ROTATED_CORRELATION, MIN_SHIFTED_CORRELATION = 0.93, 0.75
MAX_HASH_DISTANCE = 12  # in bits
MAX_ENCODING_DIFFERENCE = 10  # gray levels in a thumbnail
PERMUTATION_COUNT, NEIGHBOR_COUNT = 24, 4
HASH_CHUNK_SIZE = 8  # images that a thread takes at once
BATCH_SIZE = 500  # descriptors or pairs in one array operation
MIN_SECONDS_TO_CACHE = 0.2
MIN_IMAGES_TO_LOG = 5000
ROBOFLOW_VARIANT_PATTERN = re.compile(r"(.+)\.rf\.[0-9a-f]{8,}\.\w+")


class DuplicateIndex:
    """The pairs of duplicates among some images. The result is cached for the list as a whole.

    Attributes:
        duplicates: pairs that differ only by encoding, size, a flip, a rotation or padding, or
            that are named as variants of one image.
        near_duplicates: those, near duplicates, and consecutive frames of a video.
        order: the images by directory and name, with numbers in their natural order.
    """

    duplicates: IndexPairs
    near_duplicates: IndexPairs

    def __init__(self, paths: Sequence[str]) -> None:
        self.order = np.array(
            sorted(range(len(paths)), key=lambda i: _get_natural_sort_key(paths[i])), np.int64
        )
        cache_path, start_time = _get_cache_path(paths), time.monotonic()
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(cache_path) as cached:
            self.duplicates, self.near_duplicates = cached["same_photo"], cached["same_scene"]
            return
        if len(paths) >= MIN_IMAGES_TO_LOG:
            logger.info("Searching %s images for duplicates, once.", f"{len(paths):,}")
        descriptors = _compute_descriptors(paths)
        duplicates, near_duplicates = find_duplicates(descriptors)
        frames = find_video_frames(descriptors, _list_consecutive_pairs(paths))
        self.duplicates = np.concatenate([find_roboflow_variants(paths), duplicates])
        self.near_duplicates = np.concatenate([self.duplicates, near_duplicates, frames])
        if time.monotonic() - start_time >= MIN_SECONDS_TO_CACHE:
            with suppress(OSError):  # a cache that cannot be written only costs time
                cache_path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(cache_path) as partial, partial.open("wb") as file:
                    np.savez(file, same_photo=self.duplicates, same_scene=self.near_duplicates)


def compute_connected_components(count: int, pairs: IndexPairs) -> NDArray[np.int64]:
    """Return the component index of each of `count` nodes in the graph with the edges `pairs`."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), (count, count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def parse_roboflow_source_name(path: str) -> str | None:
    """Return `NAME_jpg` for a Roboflow variant `NAME_jpg.rf.HASH.jpg`, and else None."""
    return (match := ROBOFLOW_VARIANT_PATTERN.fullmatch(get_file_name(path))) and match[1]


def find_roboflow_variants(paths: Sequence[str]) -> IndexPairs:
    """Return the index pairs of `paths` that Roboflow generated from the same source image."""
    first: dict[str, int] = {}
    source_names = (
        (index, name)
        for index, path in enumerate(paths)
        if (name := parse_roboflow_source_name(path))
    )
    pairs = [(first.setdefault(name, index), index) for index, name in source_names]
    return np.array(pairs, np.int64).reshape(-1, 2)


def find_duplicates(descriptors: Descriptors) -> tuple[IndexPairs, IndexPairs]:
    """Return the pairs of duplicates and the pairs of near duplicates, in O(N log N) time."""
    thumbnails, polar = descriptors["thumbnail"], descriptors["polar"]

    def search(
        compute_hashes: Callable[[np.ndarray], np.ndarray], images: np.ndarray
    ) -> IndexPairs:
        indices = np.flatnonzero(descriptors["is_decoded"])
        hashes = _map_batches(lambda batch: compute_hashes(images[batch]), indices)
        return indices[_find_similar_hash_pairs(hashes)]

    def search_rotated(images: np.ndarray) -> IndexPairs:
        pairs = search(matching.compute_polar_hashes, images)
        correlations = _compare_pairs(matching.correlate_rotated, images, pairs)
        return pairs[correlations >= MIN_ROTATED_CORRELATION]

    def measure_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.abs(matching.downsample(first) - matching.downsample(second)).max((1, 2))

    similar = search(matching.compute_perceptual_hashes, thumbnails)
    similar = similar[_is_similar(thumbnails, similar, ANY_PAIR_BOUNDS)]
    rotated = np.unique(np.concatenate([search_rotated(x) for x in polar.swapaxes(0, 1)]), axis=0)
    # Frames of a fixed camera also match, at an angle of 0, but are not copies of one image.
    is_aligned = _is_similar(thumbnails, rotated, CONSECUTIVE_BOUNDS)
    aligned = np.concatenate([similar, rotated[is_aligned]])
    is_equal = _compare_pairs(measure_difference, thumbnails, aligned) <= MAX_ENCODING_DIFFERENCE
    return np.concatenate([aligned[is_equal], rotated[~is_aligned]]), aligned[~is_equal]


def find_video_frames(descriptors: Descriptors, pairs: IndexPairs) -> IndexPairs:
    """Return those of `pairs` that show one scene, from a fixed or a panning camera."""
    thumbnails = descriptors["thumbnail"]
    pairs = pairs[descriptors["is_decoded"][pairs].all(1)]
    correlations = _compare_pairs(matching.correlate_shifted, thumbnails, pairs)
    is_shifted = correlations >= MIN_SHIFTED_CORRELATION
    return pairs[is_shifted | _is_similar(thumbnails, pairs, CONSECUTIVE_BOUNDS)]


def _list_consecutive_pairs(paths: Sequence[str]) -> IndexPairs:
    """Return the pairs of images whose names are adjacent in natural order.

    The names are sorted within each directory and across directories, since a clip may have been
    divided between train/ and val/. For `0001_left` and `0001_right`, they are also sorted within
    each pattern of letters.
    """
    keys = [_get_natural_sort_key(path) for path in paths]
    patterns = [re.sub(r"\d+", "0", name) for _, name in keys]
    pairs = set()
    for groups in (
        [directory for directory, _ in keys],
        [(directory, pattern) for (directory, _), pattern in zip(keys, patterns, strict=True)],
        patterns,
    ):
        rows = sorted(zip(groups, (name for _, name in keys), range(len(keys)), strict=True))
        pairs |= {(a[2], b[2]) for a, b in pairwise(rows) if a[0] == b[0]}
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def _compute_descriptors(paths: Sequence[str]) -> Descriptors:
    descriptors = np.zeros(len(paths), matching.DESCRIPTOR_DTYPE)

    def compute_chunk(start: int) -> None:
        for index in range(start, min(start + HASH_CHUNK_SIZE, len(paths))):
            with suppress(DataError):  # an undecodable image is reported when it is first used
                pixels = read_image(paths[index], min_size=matching.WORKING_SIZE // 2)
                descriptors[index] = matching.compute_descriptor(pixels)

    list(prefetch_map(compute_chunk, range(0, len(paths), HASH_CHUNK_SIZE), 64))
    return descriptors


def _get_cache_path(paths: Sequence[str]) -> Path:
    """Return the cache file for `paths`, keyed by their names, sizes and modification times."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(f"\0{path}"))
        if isinstance(path, LazyImage):
            digest.update(path.content_hash)
            continue
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            digest.update(f" {status.st_size} {status.st_mtime_ns}".encode())
    return get_cache_directory() / "duplicates-1" / f"{digest.hexdigest()[:32]}.npz"


def _find_similar_hash_pairs(hashes: NDArray[np.uint64]) -> IndexPairs:
    """Return index pairs of `hashes` within `MAX_HASH_DISTANCE`, by an approximate search.

    Hashes are sorted by random bit permutations, and each is compared with its next
    `NEIGHBOR_COUNT` neighbors (Charikar 2002), so the work per image is constant.
    """
    rng, count = np.random.default_rng(0), len(hashes)
    bits = np.unpackbits(np.ascontiguousarray(hashes).view(np.uint8).reshape(-1, 8), axis=1)
    encoded_pairs = []
    for _ in range(PERMUTATION_COUNT):
        keys = np.ascontiguousarray(np.packbits(bits[:, rng.permutation(64)], axis=1))
        order = keys.view(">u8")[:, 0].argsort(kind="stable")
        for step in range(1, NEIGHBOR_COUNT + 1):
            first_indices, second_indices = order[:-step], order[step:]
            is_near = (
                np.bitwise_count(hashes[first_indices] ^ hashes[second_indices])
                <= MAX_HASH_DISTANCE
            )
            encoded_pairs.append(
                (
                    np.minimum(first_indices, second_indices) * count
                    + np.maximum(first_indices, second_indices)
                )[is_near]
            )
    return np.stack(np.divmod(np.unique(np.concatenate(encoded_pairs)), max(count, 1)), 1)


def _is_similar(
    thumbnails: np.ndarray, pairs: IndexPairs, bounds: Sequence[tuple[float, int]]
) -> NDArray[np.bool_]:
    """Return whether each pair is within any (minimum correlation, maximum distance) bound."""

    def compare(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        correlations = matching.correlate_aligned(first, second)
        first_hashes, second_hashes = map(matching.compute_perceptual_hashes, (first, second))
        distances = np.bitwise_count(first_hashes ^ second_hashes)
        return np.any([(correlations >= low) & (distances <= high) for low, high in bounds], 0)

    return _compare_pairs(compare, thumbnails, pairs)


def _compare_pairs(
    compare: Callable[[np.ndarray, np.ndarray], np.ndarray], images: np.ndarray, pairs: IndexPairs
) -> np.ndarray:
    """Return `compare` of the two `images` of each of `pairs`, computed in batches."""
    return _map_batches(lambda batch: compare(images[batch[:, 0]], images[batch[:, 1]]), pairs)


def _map_batches(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Apply `function` to `rows` in batches, which bounds the memory of its temporary arrays."""
    batches = np.array_split(rows, len(rows) // BATCH_SIZE + 1)
    return np.concatenate([function(batch) for batch in batches])


def _get_natural_sort_key(path: str) -> tuple[str, str]:
    """Return the directory and the file name of `path`, with its numbers zero-padded."""
    return get_parent_directory(path), re.sub(
        r"\d+", lambda digits: digits[0].zfill(20), get_file_name(path)
    )
