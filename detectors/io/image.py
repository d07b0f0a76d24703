"""Decode image files to 8-bit RGB, with the EXIF orientation applied."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageStat

from detectors.errors import DataError
from detectors.files import read_bytes
from detectors.preprocessing import ExplicitValueRange, Pixels, ValueRange
from detectors.structures import Size

logger = logging.getLogger(__name__)

ImageSource = str | Path | bytes
HEIC_SUFFIXES = ".heic", ".heif"
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif"}
).union(HEIC_SUFFIXES)
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")
MAX_PIXELS = 160_000_000
NO_DATA_THRESHOLD = 1e30  # geospatial rasters mark missing values with the largest float
MIN_GRAY_LEVELS = 8  # an image with fewer is nearly blank
GDAL_NO_DATA_TAG = 42113
LIGHT_FOREGROUND_THRESHOLD = 192  # mean luminance, 0 to 255

EXIF_OPERATIONS = (
    Image.Transpose.TRANSPOSE,
    Image.Transpose.FLIP_LEFT_RIGHT,
    Image.Transpose.FLIP_TOP_BOTTOM,
)
# By EXIF orientation, which of those are applied to the stored pixels, in that order.
EXIF_TRANSFORMS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class UnsupportedTiffError(Exception):
    """Pillow does not support the pixel format, such as floating-point RGB; OpenCV may."""


class LazyImage(str):
    """The name of an image that is not a file. `read_image` accepts it in place of a path.

    Attributes:
        content_hash: its row of `ImageHashes`, which is all zeros if it is unknown.
    """

    content_hash: bytes

    def load_pixels(self) -> Pixels:
        """Return the image as uint8 RGB [H, W, 3]."""
        raise NotImplementedError


class ImageHeader(NamedTuple):
    """The properties of an image file that are known without decoding it."""

    size: Size  # (height, width), after the EXIF orientation is applied
    orientation: int  # EXIF, 1 to 8
    is_high_bit_depth: bool  # more than 8 bits per channel
    is_multipage: bool = False


def read_image_header(path: ImageSource) -> ImageHeader:
    """Return the header of the image at `path`. Only TIFFs that Pillow rejects are decoded."""
    try:
        with _open_image(path) as image:
            orientation = _get_exif_orientation(image)
            is_transposed = EXIF_TRANSFORMS[orientation][0] and not _is_transposed_by_pillow(image)
            size = image.size if is_transposed else (image.height, image.width)
            is_high_bit_depth = _is_high_bit_depth(image) or _has_16_bit_color(image)
            is_multipage = image.format in ("TIFF", "GIF") and getattr(image, "is_animated", False)
            return ImageHeader(size, orientation, is_high_bit_depth, is_multipage)
    except UnsupportedTiffError:
        height, width, _ = _decode_with_opencv(path).shape
        return ImageHeader((height, width), 1, is_high_bit_depth=True)


def read_image(
    source: ImageSource,
    *,
    min_scale: float = 1,
    min_size: int | None = None,
    value_range: ValueRange | None = None,
) -> Pixels:
    """Decode `source` to uint8 RGB [H, W, 3].

    Args:
        source: A file path, or the content of an image file.
        min_scale: Allows a JPEG to be downscaled to this factor while decoding, which is faster.
        min_size: As `min_scale`, but the minimum length of the shorter side in pixels.
        value_range: See `to_uint8_rgb`.
    """
    return to_uint8_rgb(read_raw_image(source, min_scale, min_size), value_range)


def read_raw_image(
    source: ImageSource, min_scale: float = 1, min_size: int | None = None
) -> np.ndarray:
    """Decode `source` to an array [H, W, 1 or 3] with the bit depth of the file."""
    if isinstance(source, LazyImage):
        return source.load_pixels()
    with suppress(UnsupportedTiffError), _open_image(source) as image:
        if min_size:
            min_scale = min_size / min(image.size)
        if min_scale < 1:
            width, height = (math.ceil(side * min_scale) for side in image.size)
            image.draft(None, (width, height))
        if not _has_16_bit_color(image):
            return _pil_to_array(image)
    return _decode_with_opencv(source)


def pil_to_pixels(image: Image.Image, value_range: ValueRange | None = None) -> Pixels:
    """Convert `image` to uint8 RGB [H, W, 3], as `read_image` converts a file."""
    return to_uint8_rgb(_pil_to_array(image), value_range)


def to_uint8_rgb(values: np.ndarray, value_range: ValueRange | None = None) -> Pixels:
    """Convert `values` [H, W, 1 or 3] to uint8 RGB.

    Other dtypes are scaled so that `value_range` maps to 0..255. By default, the range is
    estimated from `values`, as it is if a measured `value_range` would leave them nearly blank.
    """
    if values.dtype != np.uint8:
        values = _scale_to_uint8(values, value_range)
    return values.repeat(3, -1) if values.shape[-1] == 1 else np.ascontiguousarray(values)


def _scale_to_uint8(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    low, high = value_range or merge_value_ranges([compute_robust_min_max(values)])
    scaled = (values.astype(np.float32).clip(low, high) - low) * (255 / (high - low))
    pixels = np.nan_to_num(scaled).round().astype(np.uint8)
    if value_range and pixels[::4, ::4].std() < MIN_GRAY_LEVELS:  # a cheap first test
        image_range = compute_robust_min_max(values)
        if image_range[0] < image_range[1] and is_low_contrast(image_range, value_range):
            is_explicit = isinstance(value_range, ExplicitValueRange)
            _warn_about_blank_images(low, high, is_explicit=is_explicit)
            return pixels if is_explicit else _scale_to_uint8(values, None)
    return pixels


@cache
def _warn_about_blank_images(low: float, high: float, *, is_explicit: bool) -> None:
    """Log one warning per value range and process."""
    message = (
        "The explicit dataset.value_range=[%g,%g] leaves some images nearly blank. Convert their "
        "values to that range, or set a range that covers them."
        if is_explicit
        else "The measured value range [%g,%g] would leave some images nearly blank; each of them "
        "is scaled by its own range instead."
    )
    logger.warning(message, low, high)


def is_low_contrast(image_range: ValueRange, value_range: ValueRange) -> bool:
    """Return whether `image_range` covers fewer than `MIN_GRAY_LEVELS` within `value_range`."""
    low, high = value_range
    overlap = min(image_range[1], high) - max(image_range[0], low)
    return 255 * overlap < MIN_GRAY_LEVELS * (high - low)


def compute_robust_min_max(values: np.ndarray) -> ValueRange:
    """Return the minimum and maximum of `values`, ignoring no-data values and hot pixels."""
    values = values.astype(np.float32)
    is_valid = np.abs(values) < NO_DATA_THRESHOLD
    if not is_valid.any():
        return 0, 0
    values[~is_valid] = values[is_valid].min()
    filtered = cv2.medianBlur(values, 3)
    if filtered.min() < filtered.max():
        values = filtered
    return float(values.min()), float(values.max())


def merge_value_ranges(ranges: Sequence[ValueRange]) -> ValueRange:
    """Return the black and white levels that cover all of `ranges`.

    The black level is 0, unless that would leave more than half of the gray levels unused.
    """
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if 0 <= low <= high / 2 or 0 < low == high:
        low = 0
    return low, high if high > low else low + 1


def _pil_to_array(image: Image.Image) -> np.ndarray:
    """Return the EXIF-transposed values [H, W, 1 or 3] of `image`, with NaN for no-data."""
    orientation = 1 if _is_transposed_by_pillow(image) else _get_exif_orientation(image)
    for operation in compress(EXIF_OPERATIONS, EXIF_TRANSFORMS[orientation]):
        image = image.transpose(operation)  # NumPy copies three-byte pixels far more slowly
    if _is_high_bit_depth(image):
        values = np.asarray(image)[..., None]
        no_data = getattr(image, "tag_v2", {}).get(GDAL_NO_DATA_TAG)
        return np.where(values == np.float32(no_data), np.nan, values) if no_data else values
    if image.has_transparency_data:
        return np.asarray(_flatten_alpha(image.convert("RGBA")))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_with_opencv(source: ImageSource) -> np.ndarray:
    content = np.frombuffer(source if isinstance(source, bytes) else read_bytes(source), np.uint8)
    try:
        values = cv2.imdecode(content, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error:
        values = None
    if values is None or values.shape[0] * values.shape[1] > MAX_PIXELS:
        raise DataError(
            f"{_describe_source(source)} cannot be decoded; expected a valid image with 1 or 3 "
            f"channels and at most {MAX_PIXELS:,} pixels"
        )
    return values[..., None] if values.ndim == 2 else values[..., ::-1]


def _describe_source(source: ImageSource) -> str:
    return "the image" if isinstance(source, bytes) else str(source)


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite an RGBA `image` over white, or over black if its foreground is light."""
    alpha = image.getchannel("A")
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == max_alpha:
        return image.convert("RGB")
    is_light = ImageStat.Stat(image.convert("L"), alpha).mean[0] > LIGHT_FOREGROUND_THRESHOLD
    background = Image.new("RGB", image.size, "black" if is_light else "white")
    background.paste(image, mask=alpha)
    return background


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Return whether `image` is 16-bit RGB, of which Pillow keeps only the high byte."""
    return (
        image.format in ("PNG", "TIFF")
        and image.mode in ("RGB", "RGBA")
        and any(";16" in str(tile.args) for tile in image.tile)
    )


def _get_exif_orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and image.info.keys().isdisjoint(("exif", "xmp")):
        return 1
    # The PNG plugin's `getexif` decodes the entire file to find a trailing EXIF chunk.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return orientation if orientation in EXIF_TRANSFORMS else 1


def _is_transposed_by_pillow(image: Image.Image) -> bool:
    return image.format == "TIFF"


@cache
def _suppress_decompression_bomb_warning() -> None:
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


@cache
def _can_read_heic() -> bool:
    """Register the HEIF plugin with Pillow, and return whether it is installed."""
    try:
        import pi_heif
    except ImportError:
        return False
    pi_heif.register_heif_opener()
    return True


@contextmanager
def _open_image(source: ImageSource) -> Iterator[ImageFile.ImageFile]:
    """Open `source` with Pillow, and translate decoder errors in the block to `DataError`."""
    _suppress_decompression_bomb_warning()
    path = _describe_source(source)
    is_heic = path.lower().endswith(HEIC_SUFFIXES) or (
        isinstance(source, bytes) and source[4:11] == b"ftyphei"
    )
    formats = (*PILLOW_FORMATS, "HEIF") if is_heic and _can_read_heic() else PILLOW_FORMATS
    try:
        with Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else path, formats=formats
        ) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{path} exceeds the limit of {MAX_PIXELS:,} pixels; split it into tiles"
        ) from error
    except Image.UnidentifiedImageError as error:
        if path.lower().endswith((".tif", ".tiff")):
            raise UnsupportedTiffError from error
        if is_heic and not _can_read_heic():
            raise DataError(
                f"{path} is a HEIC image, which requires the heic extra; in the checkout, run "
                "pip install '.[heic]'"
            ) from error
        raise DataError(f"{path} is not an image in {', '.join(PILLOW_FORMATS)} format") from error
    except Exception as error:  # decoders raise many types
        raise DataError(f"{path} cannot be decoded: {error}") from error
