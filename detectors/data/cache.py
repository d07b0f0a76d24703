"""A cache of decoded images, resized to the input size."""

import ctypes
import logging
from collections.abc import Sequence
from multiprocessing.sharedctypes import RawArray

import numpy as np

from detectors.datasets.dataset import Split
from detectors.datasets.samples import SampleError
from detectors.errors import DataError
from detectors.io.image import read_image
from detectors.prefetch import prefetch_map
from detectors.preprocessing import LetterboxTransform, Pixels, Preprocessing

logger = logging.getLogger(__name__)
NOT_LOADED, CACHED, CORRUPT = range(3)
POOL_PIXELS = 100_000_000  # tiles are sampled from images with about this many pixels at a time


class ImageCache:
    """Fills on first access, in memory that all loader processes share.

    It holds as many images as fit in `max_bytes`; the others are decoded on every access. Unless
    `decode_full_size` is set, a large JPEG is decoded at a reduced scale of at least twice the
    input size, so its pixels differ slightly from those in prediction.

    Images for tiling keep their full size. Of those that do not fit, each process keeps the most
    recently used, because the sampler requests their other tiles next.
    """

    def __init__(
        self,
        split: Split,
        preprocessing: Preprocessing,
        max_bytes: float,
        *,
        decode_full_size: bool = True,
    ) -> None:
        self.split, self.preprocessing = split, preprocessing
        self.decode_full_size = decode_full_size
        sizes = [self.compute_letterbox(index).resized_size for index in range(len(split))]
        self._areas = np.array([height * width for height, width in sizes], np.int64)
        ends = 3 * self._areas.cumsum()
        self._offsets = np.concatenate([[0], ends[ends <= max_bytes]])
        self._pixels = RawArray(ctypes.c_uint8, self.byte_count)
        self._states = RawArray(ctypes.c_uint8, len(split))
        self._lru_images: dict[int, Pixels] = {}  # the least recently used comes first

    @property
    def capacity(self) -> int:
        """The number of images that fit."""
        return len(self._offsets) - 1

    @property
    def byte_count(self) -> int:
        """The total size of the images that fit."""
        return int(self._offsets[-1])

    def compute_letterbox(self, index: int) -> LetterboxTransform:
        """Return the transform from the original size of an image to its cached size."""
        size = self.split.get_image_size(index)
        if self.preprocessing.tile:
            return LetterboxTransform(size, size, size)
        return self.preprocessing.compute_letterbox(size)

    def get_images(self, indices: Sequence[int], *, use_threads: bool) -> list[Pixels | None]:
        """Return `get_image` for each index. A repeated index is decoded once."""
        images: dict[int, Pixels | None] = {
            i: self._lru_images[i] for i in indices if i in self._lru_images
        }
        missing = [index for index in dict.fromkeys(indices) if index not in images]
        if use_threads and any(self._states[index] == NOT_LOADED for index in missing):
            images.update(
                zip(missing, prefetch_map(self.get_image, missing, len(missing)), strict=True)
            )
        else:
            images.update(zip(missing, map(self.get_image, missing), strict=True))
        if self.preprocessing.tile:
            self._update_lru(images)
        return [images[index] for index in indices]

    def get_image(self, index: int) -> Pixels | None:
        """Return the resized read-only image, or None if it cannot be decoded (logged once)."""
        if self._states[index] == CORRUPT:
            return None
        if index >= self.capacity:
            return self._decode_image(index)
        memory = np.frombuffer(memoryview(self._pixels), np.uint8)
        slot = memory[self._offsets[index] : self._offsets[index + 1]]
        slot = slot.reshape(*self.compute_letterbox(index).resized_size, 3)
        if self._states[index] == NOT_LOADED:
            if (pixels := self._decode_image(index)) is None:
                return None
            slot[:] = pixels  # processes that get here together write the same bytes
            self._states[index] = CACHED
        slot.flags.writeable = False
        return slot

    def _decode_image(self, index: int) -> Pixels | None:
        path, letterbox = self.split.paths[index], self.compute_letterbox(index)
        try:
            min_scale = 1 if self.decode_full_size else 2 * max(letterbox.scale)
            return letterbox.resize(
                read_image(path, min_scale=min_scale, value_range=self.preprocessing.value_range)
            )
        except SampleError:
            raise
        except DataError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise DataError(
                    f"{path} no longer exists, but did when the dataset was read; restore it or "
                    "remove its annotations, then run again or resume"
                ) from error
            self._states[index] = CORRUPT
            logger.warning("Skipped: %s", error)
            return None

    def _update_lru(self, images: dict[int, Pixels | None]) -> None:
        for index, pixels in images.items():
            if index >= self.capacity and pixels is not None:
                self._lru_images.pop(index, None)
                self._lru_images[index] = pixels
        # A pool ends with the image that exceeds the limit.
        while self._areas[list(self._lru_images)].sum() > POOL_PIXELS + self._areas.max():
            del self._lru_images[next(iter(self._lru_images))]
