"""Selective search (Uijlings et al. 2013), fast mode, in parallel and cached by image content.

The module does not import torch, so that worker processes start quickly.
"""

import hashlib
import heapq
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from detectors.files import get_cache_directory, translate_write_errors

COLOR_SPACES = cv2.COLOR_RGB2HSV_FULL, cv2.COLOR_RGB2Lab
# Felzenszwalb's thresholds, for an image of 500 x 375 pixels; scaled down for smaller images.
SEGMENTATION_SCALES, REFERENCE_IMAGE_AREA = (100, 200), 500 * 375
COLOR_BINS, TEXTURE_BINS, ORIENTATIONS = 25, 10, 8
MIN_BOX_SIZE = 4
PROPOSAL_CACHE_NAME = "proposals-1"  # increment the version when the algorithm changes


def selective_search(pixels: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Return object proposals [N, 4] for the RGB image `pixels`, in order of rank.

    Each segmentation is merged with and without color similarity. A region is ranked by how late it
    is merged away, not by how late it is formed as in the paper, which favors distinct objects.
    """
    with ThreadPoolExecutor(len(COLOR_SPACES)) as executor:  # most of it runs outside the GIL
        hierarchies = executor.map(
            _compute_hierarchies, (cv2.cvtColor(pixels, x) for x in COLOR_SPACES)
        )
        boxes, ranks = zip(*chain.from_iterable(hierarchies), strict=True)
    rank = np.concatenate(ranks)
    ordered = np.concatenate(boxes)[np.argsort(rank * np.random.default_rng(0).random(len(rank)))]
    ordered = ordered[np.sort(np.unique(ordered, axis=0, return_index=True)[1])]
    return ordered[(ordered[:, 2:] - ordered[:, :2] >= MIN_BOX_SIZE).all(1)].astype(np.int32)


def _compute_hierarchies(image: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (boxes, ranks) of each scale and merge strategy for one color space."""
    from skimage.segmentation import felzenszwalb  # slow to import

    hierarchies, bins = [], _compute_histogram_bins(image)
    relative_size = min(image[..., 0].size / REFERENCE_IMAGE_AREA, 1) ** 0.5
    for scale in SEGMENTATION_SCALES:
        scale = round(scale * relative_size)
        segments = felzenszwalb(image, max(scale, 1), sigma=0.8, min_size=max(scale // 2, 1))
        sizes, histograms, boxes, pairs = _compute_segment_features(segments, bins)
        for features in (histograms, histograms[:, 3 * COLOR_BINS :]):
            hierarchies.append(_merge_segments(sizes, features, boxes, pairs))
    return hierarchies


def _compute_histogram_bins(image: np.ndarray) -> list[tuple[np.ndarray, int, float]]:
    """Return (per-pixel bin index, bin count, weight) for each color and texture histogram."""
    bins = [
        (channel.astype(np.uint16) * COLOR_BINS >> 8, COLOR_BINS, 1 / 3)
        for channel in cv2.split(image)
    ]
    for channel in cv2.split(cv2.GaussianBlur(image, (0, 0), 1)):
        dx, dy = cv2.Scharr(channel, cv2.CV_32F, 1, 0), cv2.Scharr(channel, cv2.CV_32F, 0, 1)
        for angle in np.arange(ORIENTATIONS // 2) * 2 * np.pi / ORIENTATIONS:
            gradient = dx * float(np.cos(angle)) + dy * float(np.sin(angle))
            gradient *= (TEXTURE_BINS - 0.01) / max(float(np.abs(gradient).max()), 1)
            # Positive and negative gradients are two orientations that share one histogram.
            bins.append(
                (
                    (gradient + TEXTURE_BINS).astype(np.uint8),
                    2 * TEXTURE_BINS,
                    2 / (3 * ORIENTATIONS),
                )
            )
    return bins


def _compute_segment_features(
    segments: np.ndarray, bins: list[tuple[np.ndarray, int, float]]
) -> tuple[np.ndarray, ...]:
    """Return the size, histograms and box of each segment, and the adjacent pairs [2, N]."""
    from scipy.ndimage import find_objects

    sizes = np.bincount(segments.ravel())
    segment_count = len(sizes)
    histograms = [
        weight
        * np.bincount(
            (segments * bin_count + index).ravel(), minlength=segment_count * bin_count
        ).reshape(segment_count, -1)
        for index, bin_count, weight in bins
    ]
    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in find_objects(segments + 1)])
    neighbors = (segments[:, :-1], segments[:, 1:]), (segments[:-1], segments[1:])
    pair_keys = [
        (np.minimum(a, b) * segment_count + np.maximum(a, b))[a != b] for a, b in neighbors
    ]
    pairs = np.stack(np.divmod(np.unique(np.concatenate(pair_keys)), segment_count))
    return sizes, (np.hstack(histograms) / sizes[:, None]).astype(np.float32), boxes, pairs


def _merge_segments(
    sizes: np.ndarray, histograms: np.ndarray, boxes: np.ndarray, pairs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Greedily merge the most similar adjacent regions; return all regions' boxes and ranks."""
    segment_count, image_area = len(sizes), sizes.sum()
    sizes, histograms, boxes = (np.concatenate([x, x[1:]]) for x in (sizes, histograms, boxes))
    boxes[:, :2] *= -1  # so that an enclosing box is an element-wise maximum

    def compute_costs(a: np.ndarray | int, b: np.ndarray) -> list[float]:
        # The size term plus the fill term equals 2 - area_fraction.
        enclosing = np.maximum(boxes[a], boxes[b])
        area_fraction = (
            (enclosing[:, 0] + enclosing[:, 2]) * (enclosing[:, 1] + enclosing[:, 3]) / image_area
        )
        return (area_fraction - np.minimum(histograms[a], histograms[b]).sum(1)).tolist()

    neighbors: list[set[int]] = [set() for _ in range(segment_count)]
    for a, b in pairs.T.tolist():
        neighbors[a].add(b)
        neighbors[b].add(a)
    queue = list(zip(compute_costs(*pairs), *pairs.tolist(), strict=True))
    heapq.heapify(queue)
    ranks = [0] * len(sizes)  # 0 until a region is merged into another
    while queue:
        _, a, b = heapq.heappop(queue)
        if ranks[a] or ranks[b]:
            continue
        merged = len(neighbors)
        ranks[a] = ranks[b] = len(sizes) - merged
        sizes[merged] = sizes[a] + sizes[b]
        weight = float(sizes[a] / sizes[merged])
        histograms[merged] = weight * histograms[a] + (1 - weight) * histograms[b]
        boxes[merged] = np.maximum(boxes[a], boxes[b])
        merged_neighbors = [other for other in neighbors[a] | neighbors[b] if not ranks[other]]
        neighbors.append(set(merged_neighbors))
        for cost, other in zip(
            compute_costs(merged, np.array(merged_neighbors, int)), merged_neighbors, strict=True
        ):
            neighbors[other].add(merged)
            heapq.heappush(queue, (cost, other, merged))
    boxes[:, :2] *= -1
    return boxes, np.array(ranks)


def compute_proposals(
    pixels: NDArray[np.uint8],
    padding_value: int,
    *,
    write_cache: bool = False,
    cache_directory: Path | None = None,
) -> NDArray[np.int32]:
    """Return proposals [N, 4] in rank order for `pixels`, ignoring a `padding_value` border.

    The cache is always read, but written only if `write_cache` is set.
    """
    content_mask = (pixels != padding_value).any(2)
    rows, columns = np.flatnonzero(content_mask.any(1)), np.flatnonzero(content_mask.any(0))
    if not len(rows):
        return np.zeros((0, 4), np.int32)
    image = np.ascontiguousarray(pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
    digest = hashlib.sha256(image.tobytes() + str(image.shape).encode()).hexdigest()
    path = (
        (cache_directory or get_cache_directory())
        / PROPOSAL_CACHE_NAME
        / digest[:2]
        / f"{digest[2:32]}.npy"
    )
    if path.exists():
        boxes = np.load(path)
    else:
        boxes = selective_search(image)
        if write_cache:
            with translate_write_errors(path.parent, "DETECTORS_CACHE"):
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    np.save(file, boxes)
                Path(file.name).replace(path)
    return boxes + np.array([columns[0], rows[0]] * 2, np.int32)


def compute_proposals_parallel(
    images: Iterable[NDArray[np.uint8]],
    padding_value: int,
    worker_count: int,
    *,
    write_cache: bool = False,
) -> Iterator[NDArray[np.int32]]:
    """Yield `compute_proposals` of each image in order, keeping few images in memory."""
    from joblib import Parallel, delayed

    make_job, cache_directory = delayed(compute_proposals), get_cache_directory()
    jobs = (
        make_job(image, padding_value, write_cache=write_cache, cache_directory=cache_directory)
        for image in images
    )
    return Parallel(worker_count, return_as="generator", max_nbytes=None)(jobs)
