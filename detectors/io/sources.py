"""Convert any prediction source to an iterator of frames."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from PIL import Image

from detectors.errors import DataError
from detectors.io.frame import ErrorCallback, Frame
from detectors.io.image import IMAGE_SUFFIXES, pil_to_pixels, read_image, to_uint8_rgb
from detectors.io.multiframe import count_pages, read_pages
from detectors.io.urls import get_url_scheme
from detectors.io.walk import list_media
from detectors.preprocessing import Pixels, ValueRange
from detectors.structures import is_tensor

if TYPE_CHECKING:
    from torch import Tensor


logger = logging.getLogger(__name__)
Array: TypeAlias = "np.ndarray | Tensor"
Source: TypeAlias = (
    "str | int | bytes | os.PathLike[str] | Image.Image | Array | Frame | Iterable[Source]"
)
JPEG_MAGIC = b"\xff\xd8\xff"


def is_live(source: Source) -> bool:
    """Return whether `source` is a camera index or a URL, whose frames must not be buffered."""
    return isinstance(source, int) or get_url_scheme(source) is not None


def is_collection(source: Source) -> bool:
    """Return whether `source` is a path that is not a file: a directory or a glob pattern."""
    is_path = isinstance(source, str | os.PathLike) and not is_live(source)
    return is_path and not Path(source).expanduser().is_file()  # type: ignore[arg-type]


@dataclass(frozen=True)
class SourceReader:
    """Read the frames of a source. Only single-image files are left for the caller to decode.

    Attributes:
        on_error: Called with the error of each unreadable item; reading then continues.
        value_range: The black and white levels of high-bit-depth images.
        every: The frame stride for videos and multi-page files.
        reconnect: The timeout in seconds for reconnecting to a live stream.
    """

    on_error: ErrorCallback
    value_range: ValueRange | None
    every: int
    reconnect: float

    def iter_frames(self, source: Source) -> Iterator[Frame]:
        """Yield the frames of `source`, recursing into directories and iterables."""
        if isinstance(source, str | os.PathLike) and not is_live(source):
            listing = list_media(source)
            for file in listing.files:
                yield from self._handle_read_errors(self._read_file(file), file)
            for note in listing.describe_skipped_paths():
                logger.warning(note)
        elif isinstance(source, Frame):
            yield source
        elif _is_single_source(source):
            yield from self._handle_read_errors(self._read_single_source(source), source)
        else:
            for item in source:  # type: ignore[union-attr]
                try:
                    yield from self.iter_frames(item)
                except DataError as error:
                    self.on_error(error)

    def _handle_read_errors(self, frames: Iterator[Frame], source: Source) -> Iterator[Frame]:
        """Yield `frames`, and pass any error of their decoder to `on_error` as a `DataError`."""
        try:
            yield from frames
        except DataError as error:
            self.on_error(error)
        except Exception as error:  # decoders raise many types
            name = source if isinstance(source, str | int | Path) else "the in-memory source"
            self.on_error(DataError(f"{name} cannot be decoded: {type(error).__name__}: {error}"))

    def _read_single_source(self, source: Source) -> Iterator[Frame]:
        if isinstance(source, np.ndarray) or is_tensor(source):
            yield Frame(None, _array_to_pixels(source, self.value_range))
        elif isinstance(source, Image.Image):
            try:
                pixels = pil_to_pixels(source, self.value_range)
            except OSError as error:
                raise DataError(f"a PIL image cannot be decoded: {error}") from error
            yield Frame(None, pixels)
        elif isinstance(source, bytes | bytearray | memoryview):
            yield from self._read_file(bytes(source))
        elif isinstance(source, str | int):
            from detectors.io import stream  # PyAV is slow to import

            if isinstance(source, int):
                yield from stream.read_camera(source, self.every)
            else:
                yield from stream.read_url(source, self.every, self.reconnect)
        else:
            raise DataError(
                "source must be a path, a URL, a camera index, a PIL image, an array, a tensor or "
                f"the bytes of a file; got {type(source).__name__}"
            )

    def _read_file(self, file: Path | bytes) -> Iterator[Frame]:
        """Yield the frames of an image or video file, whose type is detected from its content."""
        has_image_suffix = isinstance(file, Path) and file.suffix.lower() in IMAGE_SUFFIXES
        is_jpeg = _read_magic_bytes(file) == JPEG_MAGIC
        page_count = 1 if is_jpeg else count_pages(file)
        # Concatenated JPEGs are an MJPEG video, unless the file has an image suffix.
        if not page_count or (is_jpeg and isinstance(file, Path) and not has_image_suffix):
            from detectors.io.video import VideoReader, is_video

            if is_video(file):
                yield from VideoReader.open(file).iter_frames(self.every)
                return
            if not page_count and not has_image_suffix:
                raise DataError(
                    f"{file if isinstance(file, Path) else 'the bytes'} cannot be decoded as an "
                    "image or a video: the content is corrupt or in an unsupported format"
                )
        if page_count > 1:
            yield from read_pages(file, self.value_range, self.every)
        elif isinstance(file, Path):
            yield Frame(file)
        else:
            yield Frame(None, read_image(file, value_range=self.value_range))


def _is_single_source(source: Source) -> bool:
    if isinstance(source, np.ndarray) or is_tensor(source):
        return source.ndim < 4
    is_string = isinstance(source, str | bytes | bytearray | memoryview)
    return is_string or not isinstance(source, Iterable)


def _read_magic_bytes(file: Path | bytes) -> bytes:
    if isinstance(file, bytes):
        return file[: len(JPEG_MAGIC)]
    try:
        if file.exists() and not (file.is_file() or file.is_dir()):  # reading a pipe would block
            raise DataError(f"{file} is not a regular file")
        with file.open("rb") as content:
            return content.read(len(JPEG_MAGIC))
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}") from error


def _array_to_pixels(image: Array, value_range: ValueRange | None) -> Pixels:
    """Return a uint8 RGB copy of `image`, whose buffer the caller may reuse for the next frame."""
    if is_tensor(image):
        tensor = image.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        array = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy()
    else:
        array = image  # type: ignore[assignment]
    channels = array[..., None] if array.ndim == 2 else array
    if not array.size or channels.shape[2:] not in ((1,), (3,), (4,)):
        raise DataError(
            "source must be an RGB array [height, width, 3] or tensor [3, height, width]; "
            f"got shape {list(image.shape)}"
        )
    channels = channels[..., :3]
    if array.dtype == np.uint8:
        return to_uint8_rgb(channels.copy())
    if array.dtype == np.uint16 or value_range:
        return to_uint8_rgb(channels, value_range)
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        return to_uint8_rgb(channels, (0, 1))
    raise DataError(
        "source values must be uint8, uint16, or floating point from 0 to 1; "
        f"got {array.dtype} from {array.min()} to {array.max()}"
    )
