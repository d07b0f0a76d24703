"""Small descriptors of images, and the comparisons that find transformed copies with them."""

from collections.abc import Iterator

import cv2
import numpy as np
import scipy  # which imports its slow submodules on first use
from numpy.typing import NDArray

from detectors.preprocessing import Pixels

GrayImages = NDArray[np.uint8]
Correlations = NDArray[np.float32]

WORKING_SIZE = 128  # of the longer side, in pixels
THUMBNAIL_SIZE = 32
RING_COUNT, ANGLE_COUNT, HARMONIC_COUNT = 8, 32, 10
DESCRIPTOR_DTYPE = np.dtype(
    [
        ("thumbnail", "u1", (THUMBNAIL_SIZE, THUMBNAIL_SIZE)),
        # The inscribed circle is unchanged by any rotation, the inscribed ellipse by stretching.
        ("polar", "u1", (2, RING_COUNT, ANGLE_COUNT)),
        ("is_decoded", "?"),
    ]
)
PADDING_TOLERANCE = 10  # in gray levels
MIN_CONTENT_FRACTION, MAX_CONTENT_FRACTION = 0.15, 0.96  # of a padded image's area
MIN_RECTANGULARITY = 0.9  # area of the convex hull over that of its bounding rectangle
MIN_CONTRAST = 2.0  # standard deviation in gray levels
MAX_SHIFT = THUMBNAIL_SIZE // 2
MIN_OVERLAP = 0.45


def compute_descriptor(pixels: Pixels) -> tuple[GrayImages, GrayImages, bool]:
    """Return the fields of `DESCRIPTOR_DTYPE` for an RGB image, computed without its padding."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    scale = WORKING_SIZE / max(gray.shape)
    height, width = (max(round(side * scale), 1) for side in gray.shape)
    gray = _resize(gray, width, height)
    for _ in range(2):  # the image inside the padding may have a border of its own
        corner_values = np.unique(gray[[0, 0, -1, -1], [0, -1, 0, -1]]).tolist()
        gray = min((_crop_padding(gray, value) for value in corner_values), key=np.size)
    side = min(gray.shape)
    top, left = ((length - side) // 2 for length in gray.shape)
    thumbnail = _resize(gray, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    square = _resize(gray[top : top + side, left : left + side], THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return thumbnail, np.stack([_to_polar(square), _to_polar(thumbnail)]), True


def downsample(thumbnails: GrayImages) -> NDArray[np.float32]:
    """Return `thumbnails` [N, S, S] at half their size, which averages out encoding noise."""
    rows = thumbnails[:, ::2].astype(np.float32) + thumbnails[:, 1::2]
    return np.asarray((rows[:, :, ::2] + rows[:, :, 1::2]) / 4, np.float32)


def compute_perceptual_hashes(thumbnails: GrayImages) -> NDArray[np.uint64]:
    """Return the 64-bit pHash of each thumbnail: its low DCT frequencies against their median."""
    frequencies = scipy.fft.dctn(downsample(thumbnails), axes=(1, 2))[:, :8, :8].reshape(-1, 64)
    return _pack_bits(frequencies > np.median(frequencies, 1, keepdims=True))


def compute_polar_hashes(polar: GrayImages) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each of `polar` [N, rings, angles] that ignores rotations and flips.

    Both change the phase of an angular harmonic equally at every radius. Each bit says whether two
    radial DCT components of one harmonic are in phase.
    """
    components = scipy.fft.dct(_compute_harmonics(polar), axis=1).swapaxes(1, 2)
    first, second = np.triu_indices(5, 1)
    products = components[:, :, first] * components[:, :, second].conj()
    return _pack_bits(products.real.reshape(-1, HARMONIC_COUNT * len(first))[:, :64] > 0)


def correlate_aligned(first: GrayImages, second: GrayImages) -> Correlations:
    """Return the correlation of each pair of thumbnails; 1 if they are equal, even if flat."""
    a, b = downsample(first), downsample(second)
    covariances = ((a - a.mean((1, 2), keepdims=True)) * b).mean((1, 2))
    correlations = covariances / (a.std((1, 2)) * b.std((1, 2))).clip(1e-3)
    return np.where((a == b).all((1, 2)), 1, correlations)


def correlate_rotated(first: GrayImages, second: GrayImages) -> Correlations:
    """Return the highest correlation of each pair of polar images over all rotations and flips.

    Higher harmonics get more weight, so that a shared horizon or vignette is not a match.
    """
    weights = np.arange(1, HARMONIC_COUNT + 1, dtype=np.float32)
    a, b = (_compute_harmonics(polar) * weights for polar in (first, second))
    spectra = np.stack([(a * b.conj()).sum(1), (a * b).sum(1)], 1)
    angles = np.linspace(0, 2 * np.pi, 8 * ANGLE_COUNT, endpoint=False)
    covariances = (spectra @ np.exp(1j * np.outer(weights, angles)).astype(np.complex64)).real
    norms = np.linalg.norm([a, b], axis=(2, 3)).clip(MIN_CONTRAST * RING_COUNT)
    return covariances.max((1, 2)) / norms.prod(0)


def correlate_shifted(first: GrayImages, second: GrayImages) -> Correlations:
    """Return the highest correlation of each pair of thumbnails over all translations.

    The horizontal and the vertical gradients are correlated where the two overlap, and the lower
    value counts, so that one shared edge is not a match.
    """
    shape = (THUMBNAIL_SIZE + MAX_SHIFT,) * 2

    def transform(values: np.ndarray) -> np.ndarray:
        return scipy.fft.rfft2(values, shape)

    def cross_correlate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.fft.irfft2(a * b.conj(), shape)

    window = transform(np.ones((THUMBNAIL_SIZE - 2,) * 2, np.float32))
    areas = cross_correlate(window, window)
    is_allowed = areas >= MIN_OVERLAP * areas.max()
    correlations = []
    for a, b in zip(_compute_gradients(first), _compute_gradients(second), strict=True):
        covariances = cross_correlate(transform(a), transform(b))[:, is_allowed]
        energies_a = cross_correlate(transform(a * a), window)[:, is_allowed]
        energies_b = cross_correlate(window, transform(b * b))[:, is_allowed]
        minimum = areas[is_allowed] * MIN_CONTRAST
        correlations.append(
            covariances / np.sqrt(energies_a.clip(minimum) * energies_b.clip(minimum))
        )
    return np.minimum(*correlations).max(1)


def _crop_padding(gray: GrayImages, padding_value: int) -> GrayImages:
    """Return the rectangle, at any angle, that `padding_value` surrounds, or else `gray` itself."""
    is_content = cv2.absdiff(gray, np.full_like(gray, padding_value)) > PADDING_TOLERANCE
    if np.count_nonzero(is_content) > MAX_CONTENT_FRACTION * gray.size:
        return gray
    mask = cv2.medianBlur(is_content.astype(np.uint8), 3)  # removes JPEG ringing
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return gray
    hull = cv2.convexHull(np.concatenate(contours))
    center, (width, height), angle = cv2.minAreaRect(hull)
    area_fraction = (width + 1) * (height + 1) / gray.size
    is_rectangle = cv2.contourArea(hull) >= MIN_RECTANGULARITY * width * height
    if not is_rectangle or not MIN_CONTENT_FRACTION <= area_fraction <= MAX_CONTENT_FRACTION:
        return gray
    quarter_turns = round(angle / 90)
    if quarter_turns % 2:
        width, height = height, width
    matrix = cv2.getRotationMatrix2D(center, angle - 90 * quarter_turns, 1)
    # The outermost pixels are blended with the padding, and are dropped.
    size = max(round(width) - 1, 1), max(round(height) - 1, 1)
    matrix[:, 2] += (np.array(size) - 1) / 2 - center
    content = np.asarray(cv2.warpAffine(gray, matrix, size), np.uint8)
    # A flat rectangle on a flat background is an object, not a padded image.
    lower_quartile, upper_quartile = np.percentile(content, (25, 75))
    return content if upper_quartile - lower_quartile >= MIN_CONTRAST else gray


def _resize(gray: np.ndarray, width: int, height: int) -> GrayImages:
    return np.asarray(cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def _to_polar(square: GrayImages) -> GrayImages:
    """Sample the inscribed circle of `square` on `RING_COUNT` rings."""
    center = (THUMBNAIL_SIZE - 1) / 2
    radii = np.linspace(0.2, 0.9, RING_COUNT) * center
    points = np.outer(radii, np.exp(2j * np.pi * np.arange(ANGLE_COUNT) / ANGLE_COUNT))
    x, y = (np.asarray(part + center, np.float32) for part in (points.real, points.imag))
    return np.asarray(cv2.remap(cv2.GaussianBlur(square, (5, 5), 1), x, y, cv2.INTER_LINEAR))


def _compute_harmonics(polar: GrayImages) -> NDArray[np.complex64]:
    """Return the angular Fourier coefficients [N, rings, HARMONIC_COUNT], without the mean."""
    return scipy.fft.rfft(polar.astype(np.float32), norm="ortho")[:, :, 1 : HARMONIC_COUNT + 1]


def _compute_gradients(thumbnails: GrayImages) -> Iterator[NDArray[np.float32]]:
    """Yield the horizontal and the vertical Sobel gradients [N, S - 2, S - 2], each centered."""
    values = thumbnails.astype(np.float32)
    horizontal = values[:, :, 2:] - values[:, :, :-2]
    vertical = values[:, 2:] - values[:, :-2]
    for gradients in (
        horizontal[:, :-2] + 2 * horizontal[:, 1:-1] + horizontal[:, 2:],
        vertical[:, :, :-2] + 2 * vertical[:, :, 1:-1] + vertical[:, :, 2:],
    ):
        yield (gradients - gradients.mean((1, 2), keepdims=True)) / 4


def _pack_bits(bits: NDArray[np.bool_]) -> NDArray[np.uint64]:
    return np.ascontiguousarray(np.packbits(bits, axis=1)).view(np.uint64)[:, 0]
