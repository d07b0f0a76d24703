"""Read image files with several frames: multi-page TIFFs and animations."""

import io
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from detectors.errors import DataError
from detectors.io.frame import Frame, PartialReadError, describe_corrupt_frames
from detectors.io.image import PILLOW_FORMATS, pil_to_pixels
from detectors.preprocessing import ValueRange

TIFF_SUBFILE_TYPE_TAG = 254
TIFF_PREVIEW_OR_MASK_BITS = 0b101
DEFAULT_FRAME_DURATION_MS = 100  # what browsers use for a frame without a duration


def count_pages(file: Path | bytes) -> int:
    """Return the page count of `file`, capped at 2, or 0 if it is not an image."""
    try:
        with _open_multiframe_image(file) as image:
            if image.format == "MPO" or not getattr(image, "is_animated", False):
                return 1  # the other frames of an MPO are depth or gain maps
            return 1 + any(index > 0 for index in _iter_page_indices(image))
    except Image.UnidentifiedImageError:
        return 0
    except Exception:  # decoders raise many types; the error is reported when decoding
        return 1


def read_pages(
    file: Path | bytes, value_range: ValueRange | None, every: int = 1
) -> Iterator[Frame]:
    """Yield the pages of `file` whose index is a multiple of `every`, timestamped if animated.

    Raises:
        PartialReadError: After the last page, if some pages could not be decoded.
        DataError: If no page could be decoded.
    """
    source = file if isinstance(file, Path) else None
    time, page_count = 0.0, 0
    corrupt_indices, problems = [], []
    with _open_multiframe_image(file) as image:
        try:
            for index in _iter_page_indices(image):
                page_count = index + 1
                try:
                    pixels = pil_to_pixels(image, value_range)
                except Exception:
                    corrupt_indices.append(index)
                    continue
                frame = Frame(source, pixels, index)
                if image.format != "TIFF":
                    duration = (image.info.get("duration") or DEFAULT_FRAME_DURATION_MS) / 1000
                    frame = frame._replace(time=time, fps=1 / duration)
                    time += duration
                if index % every == 0:
                    yield frame
        except Exception as error:
            problems.append(f"is truncated after {page_count:,} frames ({error})")
    if corrupt_indices:
        problems.insert(0, describe_corrupt_frames(corrupt_indices))
    if problems:
        error_class = PartialReadError if len(corrupt_indices) < page_count else DataError
        raise error_class(f"{source or 'the in-memory image'} {', and '.join(problems)}")


def _open_multiframe_image(file: Path | bytes) -> Image.Image:
    return Image.open(file if isinstance(file, Path) else io.BytesIO(file), formats=PILLOW_FORMATS)


def _iter_page_indices(image: Image.Image) -> Iterator[int]:
    """Seek `image` to each page and yield its index, skipping TIFF previews and masks."""
    index = 0
    while True:
        subfile_type = getattr(image, "tag_v2", {}).get(TIFF_SUBFILE_TYPE_TAG, 0)
        if index == 0 or not subfile_type & TIFF_PREVIEW_OR_MASK_BITS:
            yield index
        index += 1
        try:
            image.seek(index)
        except EOFError:
            return
