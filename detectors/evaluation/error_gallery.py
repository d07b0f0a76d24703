"""The evaluation report's images with the most errors, overall and by class and error type."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from detectors.datasets.dataset import Split
from detectors.errors import DataError
from detectors.evaluation.error_analysis import BoxError, ErrorAnalysis, classify_box_errors
from detectors.io.image import read_image
from detectors.preprocessing import ValueRange
from detectors.visualization.html import build_gallery_item

ERROR_TYPES = "false_negative", "false_positive", "classification", "localization", "duplicate"
UNFILTERED_IMAGE_COUNT, IMAGE_COUNT_PER_FILTER, MAX_IMAGE_COUNT = 12, 4, 100
NORMALIZED_CAPTION_SIZE = 0.3, 0.04  # typical width and height, relative to the image width
ANY = "any"  # the value of a filter that is not set


def build_error_gallery(
    analysis: ErrorAnalysis, split: Split, value_range: ValueRange | None
) -> dict[str, Any]:
    """Return the `gallery` of the evaluation template. Every count is of drawn boxes."""
    boxes_by_image = {
        index: classify_box_errors(split, index, analysis.thresholded_detections[index])
        for index, *_ in analysis.worst_images
    }
    errors_by_image = {
        index: [box for box in boxes if box.error_type in ERROR_TYPES]
        for index, boxes in boxes_by_image.items()
    }
    images: list[dict[str, Any]] = []
    for index in _select_images(errors_by_image):
        try:
            pixels = read_image(split.paths[index], value_range=value_range)
        except DataError:
            continue  # saved detections can be evaluated without the images
        boxes, errors = boxes_by_image[index], errors_by_image[index]
        item = build_gallery_item(
            pixels,
            np.array([box.box for box in boxes]).reshape(-1, 4),
            [box.label for box in boxes],
            scores=[box.score or 0 for box in boxes],
            caption=Path(split.paths[index]).name,
        )
        item["errors"], item["captioned"] = boxes, _select_captioned(errors, pixels.shape[1])
        item["box_filters"] = [list(_iter_matching_filters(box)) for box in boxes]
        item["filters"] = sorted(set(chain(*item["box_filters"])))
        images.append(item | {"counts": _count_error_types(errors)})
    shown_errors = [box for x in images for box in x["errors"] if box.error_type in ERROR_TYPES]
    return {
        "images": images,
        "unfiltered_count": UNFILTERED_IMAGE_COUNT,
        "image_count": len(errors_by_image),
        "counts": _count_error_types(list(chain(*errors_by_image.values()))),
        "labels": sorted({label for box in shown_errors for label in _get_labels(box)}),
        "types": list(_count_error_types(shown_errors)),
    }


def _get_labels(box: BoxError) -> list[int]:
    """Return the classes that an error belongs to: both, for a classification error."""
    return [box.label] if box.true_label is None else [box.label, box.true_label]


def _iter_matching_filters(box: BoxError) -> Iterator[str]:
    """Yield the filter settings, as "label-type", under which `box` is highlighted."""
    if box.error_type in ERROR_TYPES:
        yield f"{ANY}-{box.error_type}"
        for label in _get_labels(box):
            yield from (f"{label}-{ANY}", f"{label}-{box.error_type}")


def _count_error_types(errors: Sequence[BoxError]) -> dict[str, int]:
    counts = Counter[str](error.error_type for error in errors)
    return {name: counts[name] for name in ERROR_TYPES if counts[name]}


def _select_images(errors_by_image: dict[int, list[BoxError]]) -> list[int]:
    """Return the worst images overall and under each filter, by descending error count.

    Up to `MAX_IMAGE_COUNT`, each filter gets its worst image before any gets its second.
    """
    ranked = sorted(errors_by_image, key=lambda index: (-len(errors_by_image[index]), index))
    counts_by_filter = defaultdict[str, Counter[int]](Counter)
    for index in ranked:
        for name in chain(*map(_iter_matching_filters, errors_by_image[index])):
            counts_by_filter[name][index] += 1
    rankings = [
        [index for index, _ in counts_by_filter[name].most_common(IMAGE_COUNT_PER_FILTER)]
        for name in sorted(counts_by_filter, key=lambda name: ANY not in name)
    ]
    candidates = dict.fromkeys(chain(ranked[:UNFILTERED_IMAGE_COUNT], *zip_longest(*rankings)))
    selected = set([index for index in candidates if index is not None][:MAX_IMAGE_COUNT])
    return [index for index in ranked if index in selected]


def _select_captioned(errors: Sequence[BoxError], image_width: int) -> list[BoxError]:
    """Return the errors whose captions do not overlap the caption of a larger box."""
    selected: list[BoxError] = []
    for error in sorted(errors, key=lambda x: -(x.box[2] - x.box[0]) * (x.box[3] - x.box[1])):
        offsets = (np.subtract(error.box[:2], other.box[:2]) / image_width for other in selected)
        if not any((np.abs(offset) < NORMALIZED_CAPTION_SIZE).all() for offset in offsets):
            selected.append(error)
    return selected
