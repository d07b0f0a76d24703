"""Content hashes that identify an image under any path, encoding and size.

Checkpoints store these hashes, so the way they are computed is part of the stored format.
"""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from detectors.errors import DataError
from detectors.files import get_cache_directory
from detectors.io.image import LazyImage, read_image
from detectors.prefetch import prefetch_map

logger = logging.getLogger(__name__)

ImageHashes = NDArray[np.uint8]  # [N, HASH_SIZE]: a file hash, then a perceptual hash
THUMBNAIL_SIZE, FREQUENCY_COUNT = 32, 8
FILE_HASH_SIZE = 8
HASH_SIZE = FILE_HASH_SIZE + FREQUENCY_COUNT**2
PERCEPTUAL_NORM = 255
MIN_CONTRAST = 1  # standard deviation in gray levels
MAX_DISTANCE = 0.12 * PERCEPTUAL_NORM
NEIGHBOR_COUNT, MAX_DISTANCE_RATIO = 8, 0.5
QUERY_BATCH_SIZE = 10_000
SEARCH_TOLERANCE = 4  # an exact search in 64 dimensions would visit most of the tree
MIN_LOGGED_IMAGE_COUNT = 5000


def compute_image_hashes(paths: Sequence[str]) -> ImageHashes:
    """Return the hash of each image, from the cache unless its file has changed."""
    keys = [_get_cache_key(path) for path in paths]
    cached = {path.content_hash: path.content_hash for path in paths if isinstance(path, LazyImage)}
    # A cache that cannot be read or written only costs time.
    with suppress(OSError, sqlite3.Error), closing(_open_cache()) as cache:
        for key in keys:
            cached.update(cache.execute("SELECT key, hash FROM hashes WHERE key = ?", [key]))
    missing = {key: path for key, path in zip(keys, paths, strict=True) if key not in cached}
    if len(missing) >= MIN_LOGGED_IMAGE_COUNT:
        logger.info("Hashing %s images, once.", f"{len(missing):,}")
    computed = dict(zip(missing, prefetch_map(_hash_image, missing.values(), 64), strict=True))
    with suppress(OSError, sqlite3.Error), closing(_open_cache()) as cache, cache:
        readable = (item for item in computed.items() if any(item[1]))
        cache.executemany("INSERT OR REPLACE INTO hashes VALUES (?, ?)", readable)
    cached |= computed
    rows = bytearray().join(cached[key] for key in keys)
    return np.frombuffer(rows, np.uint8).reshape(-1, HASH_SIZE)


def hash_pixels(pixels: NDArray[np.uint8]) -> bytes:
    """Return one row of `ImageHashes` for contiguous RGB `pixels` that come from no file."""
    return hashlib.sha256(pixels.data).digest()[:FILE_HASH_SIZE] + _compute_perceptual_hash(pixels)


def match_hashes(queries: ImageHashes, references: ImageHashes) -> NDArray[np.int64]:
    """Return for each of `queries` the index of the same image in `references`, or -1.

    The first identical file is the match. Otherwise the nearest perceptual hash is, if it is within
    `MAX_DISTANCE` and passes a ratio test (Lowe 2004) against the `NEIGHBOR_COUNT`-th nearest. That
    test keeps a new image of a fixed camera from matching the many similar ones in `references`.
    """
    from scipy.spatial import KDTree

    index_by_file = {
        row[:FILE_HASH_SIZE].tobytes(): index
        for index, row in reversed(list(enumerate(references)))
        if row.any()
    }
    matches = np.array(
        [index_by_file.get(row[:FILE_HASH_SIZE].tobytes(), -1) for row in queries], np.int64
    )
    unmatched = np.flatnonzero((matches < 0) & queries[:, FILE_HASH_SIZE:].any(1))
    if not len(unmatched) or not len(references):
        return matches
    tree = KDTree(references[:, FILE_HASH_SIZE:])
    for batch in np.array_split(unmatched, len(unmatched) // QUERY_BATCH_SIZE + 1):
        distances, indices = tree.query(
            queries[batch, FILE_HASH_SIZE:],
            [1, NEIGHBOR_COUNT],
            eps=SEARCH_TOLERANCE,
            distance_upper_bound=MAX_DISTANCE / MAX_DISTANCE_RATIO,
        )
        is_match = distances[:, 0] <= np.minimum(MAX_DISTANCE_RATIO * distances[:, 1], MAX_DISTANCE)
        matches[batch[is_match]] = indices[is_match, 0]
    return matches


def _hash_image(path: str) -> bytes:
    """Return one row of `ImageHashes`. A part that cannot be computed is zero."""
    file_hash = b""
    with suppress(OSError, DataError):  # an unreadable image is reported when it is first used
        with Path(path).open("rb") as file:
            file_hash = hashlib.file_digest(file, "sha256").digest()[:FILE_HASH_SIZE]
        return file_hash + _compute_perceptual_hash(read_image(path, min_size=4 * THUMBNAIL_SIZE))
    return file_hash.ljust(HASH_SIZE, b"\0")


def _compute_perceptual_hash(pixels: NDArray[np.uint8]) -> bytes:
    """Return the normalized magnitudes of the lowest DCT frequencies; zeros for a flat image.

    Without their signs, they are equal for a flipped copy and are not a thumbnail of the image.
    """
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    thumbnail = cv2.resize(gray, (THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    spectrum = cv2.dct(thumbnail.astype(np.float32))[:FREQUENCY_COUNT, :FREQUENCY_COUNT]
    # Amplitudes fall with frequency, so without weights a shared gradient would dominate.
    magnitudes = np.abs(spectrum) * np.hypot(*np.indices(spectrum.shape))
    if thumbnail.std() < MIN_CONTRAST or not magnitudes.any():
        return bytes(magnitudes.size)
    normalized = magnitudes * PERCEPTUAL_NORM / np.linalg.norm(magnitudes)
    return normalized.round().astype(np.uint8).tobytes()


def _get_cache_key(path: str) -> bytes:
    if isinstance(path, LazyImage):
        return path.content_hash
    version = ""
    with suppress(OSError):
        status = Path(path).stat()
        version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return hashlib.sha256(os.fsencode(f"{path}\0{version}")).digest()[:16]


def _open_cache() -> sqlite3.Connection:
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    cache = sqlite3.connect(get_cache_directory() / "image-hashes-1.sqlite", timeout=1)
    cache.execute("CREATE TABLE IF NOT EXISTS hashes (key BLOB PRIMARY KEY, hash BLOB)")
    return cache
