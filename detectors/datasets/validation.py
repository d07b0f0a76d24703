"""Validate parsed annotations against their images, and build the `Dataset`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from detectors.datasets.classes import update_class_problems
from detectors.datasets.dataset import OBJECT_DTYPE, SPLITS, Dataset, Split
from detectors.datasets.formats.base import ImageRecord, ParsedAnnotations
from detectors.datasets.formats.columns import to_xyxy
from detectors.datasets.leakage import find_images_in_multiple_splits
from detectors.datasets.merge import drop_duplicate_boxes
from detectors.datasets.metadata import IGNORE_REGION_NAMES
from detectors.errors import DataError
from detectors.io.image import (
    EXIF_TRANSFORMS,
    ImageHeader,
    compute_robust_min_max,
    is_low_contrast,
    merge_value_ranges,
    read_image_header,
    read_raw_image,
)
from detectors.prefetch import prefetch_map
from detectors.preprocessing import ValueRange
from detectors.problems import SKIPPED_ANNOTATION_CODES, Problem, ProblemCode

BoxArray = NDArray[np.float64]
DEFAULT_MAX_SKIPPED_FRACTION = 0.25  # a higher fraction suggests that the format was misread
TOLERATED_IMAGE_COUNT, TOLERATED_BOX_COUNT = 1, 2  # may be skipped in a dataset of any size
MAX_OVERHANG_FRACTION = 0.05  # of the image's side
MAX_MEASURED_IMAGES = 500
IGNORE_REGION_LABEL = -1  # until the regions are separated from the objects
# The order is that of the conditions in `_classify_invalid_boxes`.
INVALID_BOX_CODES = (
    ProblemCode.SWAPPED_CORNERS,
    ProblemCode.EMPTY_BOX,
    ProblemCode.BOX_OUTSIDE_IMAGE,
    ProblemCode.NORMALIZED_BOX,
)


def build_dataset(
    description: str,
    annotations: ParsedAnnotations,
    *,
    strict: bool = True,
    max_left_out: float = DEFAULT_MAX_SKIPPED_FRACTION,
    value_range: ValueRange | None = None,
) -> Dataset:
    """Validate the paired `annotations` against the image headers, and return the dataset.

    Unless `strict`, errors are listed among the problems, and their records are skipped.
    """
    records_by_split = _group_records_by_split(annotations)
    if strict:
        _raise_first_error(annotations)
    is_unsplit = not any(record.split for record in annotations.records)
    splits, high_bit_depth_paths = {}, []
    for name, records in records_by_split.items():
        headers = _read_valid_headers(records, annotations)
        if records := [record for record in records if record.image in headers]:
            split = _build_split(
                records, [headers[record.image] for record in records], annotations, max_left_out
            )
            splits[name] = drop_duplicate_boxes(
                split, annotations.class_names, annotations.problems
            )
            high_bit_depth_paths += [
                image for image, header in headers.items() if header.is_high_bit_depth
            ]
    _check_skipped_fraction(annotations, sum(map(len, splits.values())), max_left_out)
    if strict:
        _raise_first_error(annotations)
    problems = [
        Problem(ProblemCode.FATAL_ERROR, message)
        for message in dict.fromkeys(annotations.error_collector)
    ] + annotations.problems
    if not splits and not annotations.error_collector:
        causes = [
            problem for problem in problems if problem.kind in SKIPPED_ANNOTATION_CODES
        ] or problems
        example = f" ({causes[0].describe()})" if causes else ""
        raise DataError(f"{description} has no valid annotated image{example}")
    dataset = Dataset(
        description,
        annotations.class_names,
        splits,
        problems,
        measure_value_range(high_bit_depth_paths, value_range, problems),
        annotations.decisions,
        unsplit_paths=frozenset(splits["train"].paths if splits and is_unsplit else ()),
    )
    return update_class_problems(
        replace(dataset, problems=problems + find_images_in_multiple_splits(dataset))
    )


def _raise_first_error(annotations: ParsedAnnotations) -> None:
    if errors := list(dict.fromkeys(annotations.error_collector)):
        suffix = f" (and {len(errors) - 1:,} more; `detectors inspect` lists all)"
        raise DataError(f"{errors[0]}{suffix if len(errors) > 1 else ''}")


def _check_skipped_fraction(
    annotations: ParsedAnnotations, kept_count: int, max_left_out: float
) -> None:
    """Collect an error if the fraction of skipped annotated images exceeds `max_left_out`."""
    skipped_count = annotations.skipped_image_count
    background_count = sum(record.is_implicit_background for record in annotations.records)
    total_count = skipped_count + kept_count - background_count
    if skipped_count > max(max_left_out * total_count, TOLERATED_IMAGE_COUNT):
        causes = [
            problem for problem in annotations.problems if problem.kind in SKIPPED_ANNOTATION_CODES
        ]
        counts = Counter(problem.kind for problem in causes)
        example = max(causes, key=lambda problem: counts[problem.kind])
        annotations.error_collector.append(
            f"{skipped_count:,} of {total_count:,} annotated images would be skipped, which "
            f"exceeds dataset.max_left_out={max_left_out:g}. Most common cause: "
            f"{example.describe()}. Fix these files, or set dataset.max_left_out=1"
        )


def _group_records_by_split(annotations: ParsedAnnotations) -> dict[str, list[ImageRecord]]:
    """Return one record per image and split. A record without a split defaults to "train"."""
    records_by_split: dict[str, dict[str, ImageRecord]] = {name: {} for name in SPLITS}
    for record in sorted(annotations.records, key=lambda record: record.split is None):
        if record.error:
            annotations.error_collector.append(record.error)
            continue
        # A file with all annotations may exist in addition to the per-split files.
        split = record.split or next(
            (name for name in SPLITS if record.image in records_by_split[name]), "train"
        )
        first = records_by_split[split].setdefault(record.image, record)
        if first is not record and not first.has_same_boxes(record):
            annotations.error_collector.append(
                f"{record.image} has different annotations in {first.describe_location()} and in "
                f"{record.describe_location()}; remove one, or select one with dataset.labels="
            )
    if (records_by_split["train"] or records_by_split["val"]) and not any(
        record.objects for record in records_by_split["test"].values()
    ):
        annotations.problems += [
            Problem(ProblemCode.UNLABELED_TEST_IMAGE, image)
            for image in records_by_split.pop("test")
        ]
    return {name: list(records.values()) for name, records in records_by_split.items()}


def _read_valid_headers(
    records: Sequence[ImageRecord], annotations: ParsedAnnotations
) -> dict[str, ImageHeader]:
    """Return by path the headers of the readable images whose size matches the declared one."""
    headers = {}
    for record in records:
        try:
            header = read_image_header(record.image)
        except DataError as error:
            problem = Problem(ProblemCode.UNREADABLE_IMAGE, str(error))
            if record.is_implicit_background:
                annotations.problems.append(problem)
            else:
                annotations.skip_image(problem)
            continue
        declared = record.declared_size
        # Normalized coordinates remain valid when an image is resized.
        is_checked = declared and 0 not in declared and not record.is_normalized
        if (
            declared
            and is_checked
            and declared != header.size
            and not _declares_unrotated_size(record, header)
        ):
            annotations.error_collector.append(
                f"{record.label_file} is for an image of {declared[1]:g} x {declared[0]:g}, "
                f"but {record.image} is {header.size[1]} x {header.size[0]}. If the image was "
                "resized or rotated after annotation, restore it; otherwise correct the "
                "declared size."
            )
            continue
        if record.is_implicit_background:
            annotations.problems.append(Problem(ProblemCode.BACKGROUND_IMAGE, record.image))
        if header.is_multipage:
            annotations.problems.append(Problem(ProblemCode.MULTIPAGE_IMAGE, record.image))
        headers[record.image] = header
    return headers


def _declares_unrotated_size(record: ImageRecord, header: ImageHeader) -> bool:
    """Return whether `record` declares the image's size before EXIF transposition."""
    swaps_axes = EXIF_TRANSFORMS[header.orientation][0]
    return swaps_axes and header.size != record.declared_size == header.size[::-1]


def _build_split(
    records: Sequence[ImageRecord],
    headers: Sequence[ImageHeader],
    annotations: ParsedAnnotations,
    max_left_out: float,
) -> Split:
    """Build a split from `records`, clipping boxes to their image and dropping invalid ones."""
    label_by_name = {name: label for label, name in enumerate(annotations.class_names)}
    items = [item for record in records for item in record.objects]
    objects = np.zeros(len(items), OBJECT_DTYPE)
    objects["box"] = np.fromiter((item.box for item in items), "4f8", len(items))
    objects["label"] = [
        IGNORE_REGION_LABEL if item.name in IGNORE_REGION_NAMES else label_by_name[str(item.name)]
        for item in items
    ]
    for field in ("difficult", "crowd", "area"):
        objects[field] = [getattr(item, field) for item in items]
    ids = [record.image_id for record in records if record.image_id is not None]
    split = Split(
        [record.image for record in records],
        np.array([header.size for header in headers], np.int64),
        objects,
        np.cumsum([0, *(len(record.objects) for record in records)]),
        ids if len(set(ids)) == len(records) else range(1, len(records) + 1),
        {
            name: key
            for name, key in annotations.category_ids.get(records[0].label_file, {}).items()
            if name in label_by_name
        },
    )
    image_indices = split.image_indices
    limits = np.tile(split.sizes[:, ::-1].astype(np.float32), 2)[image_indices]

    def format_location(index: np.integer) -> str:
        return f"{records[image_indices[index]].label_file}, {items[index].location}"

    with np.errstate(all="ignore"):  # overflowed coordinates are classified as invalid
        boxes = objects["box"]
        _convert_boxes_to_pixels(split, records, headers, annotations)
        code_indices = _classify_invalid_boxes(boxes, limits)
        outside = np.flatnonzero((code_indices < 0) & ((boxes < 0) | (boxes > limits)).any(1))
        overhang = np.maximum(-boxes[outside], boxes[outside] - limits[outside])
        boxes.clip(0, limits, out=boxes)
    invalid = np.flatnonzero(code_indices >= 0)
    invalid_problems = [
        Problem(INVALID_BOX_CODES[code_indices[i]], format_location(i)) for i in invalid
    ]
    annotations.problems += invalid_problems
    clipped = outside[(overhang > 0.01).any(1)]  # more than a rounding error
    annotations.problems += [Problem(ProblemCode.CLIPPED_BOX, format_location(i)) for i in clipped]

    far_outside = outside[
        (overhang > np.maximum(MAX_OVERHANG_FRACTION * limits[outside], 2)).any(1)
    ]
    suspect_count = len(invalid) + len(far_outside)
    are_all_invalid = 0 < len(invalid) == len(items)
    if are_all_invalid or suspect_count > max(max_left_out * len(items), TOLERATED_BOX_COUNT):
        if len(invalid) >= len(far_outside):
            example = invalid_problems[0]
        else:
            example = Problem(ProblemCode.CLIPPED_BOX, format_location(far_outside[0]))
        annotations.error_collector.append(
            f"{suspect_count:,} of {len(items):,} boxes are invalid or far outside their image. "
            "Check the box format (xyxy, xywh or cxcywh) and its unit; for CSV and YOLO rows, "
            "dataset.columns= sets it. If the boxes are correct, set dataset.max_left_out=1. "
            f"Example of {example.describe()}"
        )
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    objects["area"] = np.where(objects["area"] > 0, objects["area"], areas)
    return _separate_ignore_regions(
        split.select_objects(code_indices < 0) if len(invalid) else split
    )


def _separate_ignore_regions(split: Split) -> Split:
    """Move the objects with `IGNORE_REGION_LABEL` to the split's `ignore_regions`."""
    is_region = split.objects["label"] == IGNORE_REGION_LABEL
    if not is_region.any():
        return split
    regions = split.select_objects(is_region)
    ignore_regions = {
        split.paths[index]: regions.get_objects(index)["box"]
        for index in np.unique(regions.image_indices).tolist()
    }
    return replace(split.select_objects(~is_region), ignore_regions=ignore_regions)


def _convert_boxes_to_pixels(
    split: Split,
    records: Sequence[ImageRecord],
    headers: Sequence[ImageHeader],
    annotations: ParsedAnnotations,
) -> None:
    """Convert the boxes of `split` to xyxy pixels after EXIF transposition, in place."""
    boxes, image_indices = split.objects["box"], split.image_indices
    needs_exif_transform = np.array(
        [
            _declares_unrotated_size(record, header) and not record.is_exif_transposed
            for record, header in zip(records, headers, strict=True)
        ]
    )
    limits = np.tile(np.where(needs_exif_transform[:, None], split.sizes, split.sizes[:, ::-1]), 2)
    is_normalized = np.array([[record.is_normalized] for record in records])
    if is_normalized.any():
        boxes *= np.where(is_normalized, limits, 1)[image_indices]
    for file, settings_by_format in annotations.ambiguous_box_formats.items():
        rows = np.array([record.label_file == file for record in records])[image_indices]
        boxes[rows] = _resolve_box_format(
            boxes[rows], limits[image_indices[rows]], settings_by_format, file
        )
    for index in np.flatnonzero(needs_exif_transform).tolist():
        start, end = split.offsets[index : index + 2]
        boxes[start:end] = _apply_exif_to_boxes(boxes[start:end], headers[index])


def _resolve_box_format(
    values: BoxArray, limits: BoxArray, settings_by_format: dict[str, str], file: str
) -> BoxArray:
    """Convert `values` [N, 4] to xyxy by the only box format that keeps all within `limits`."""
    boxes = {
        box_format: np.stack(to_xyxy(box_format, *values.T), 1) for box_format in settings_by_format
    }
    tolerance = 1 + 0.01 * limits
    fitting = [
        box_format
        for box_format, corners in boxes.items()
        if ((corners >= -tolerance) & (corners <= limits + tolerance)).all()
        and (corners[:, 2:] >= corners[:, :2]).all()
    ]
    if len(fitting) == 1 or not len(values):
        return boxes[fitting[0]]
    choices = "; ".join(
        settings_by_format[box_format] for box_format in fitting or settings_by_format
    )
    raise DataError(
        f"{file}: a box's first two numbers could be a corner or a center, and "
        f"{'several box formats fit' if fitting else 'no box format fits'} all rows. "
        f"Choose: {choices}"
    )


def _classify_invalid_boxes(boxes: BoxArray, limits: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return for each of the xyxy `boxes` its index in `INVALID_BOX_CODES`, or -1 if valid."""
    box_wh = boxes[:, 2:] - boxes[:, :2]
    overlaps_image = ((boxes[:, 2:] > 0) & (boxes[:, :2] < limits[:, :2])).all(1)
    is_normalized = (boxes <= 1).all(1) & (box_wh[:, 0] < 1)
    conditions = [(box_wh < 0).any(1), (box_wh == 0).any(1), ~overlaps_image, is_normalized]
    return np.select(conditions, [0, 1, 2, 3], -1)


def _apply_exif_to_boxes(boxes: BoxArray, header: ImageHeader) -> BoxArray:
    """Return the xyxy `boxes` [N, 4] transformed by the EXIF orientation in `header`."""
    swap, flip_x, flip_y = EXIF_TRANSFORMS[header.orientation]
    height, width = header.size
    x1, y1, x2, y2 = boxes.T[[1, 0, 3, 2]] if swap else boxes.T
    x1, x2 = (width - x2, width - x1) if flip_x else (x1, x2)
    y1, y2 = (height - y2, height - y1) if flip_y else (y1, y2)
    return np.stack([x1, y1, x2, y2], 1)


def measure_value_range(
    paths: Sequence[str], explicit_range: ValueRange | None, problems: list[Problem]
) -> ValueRange | None:
    """Return `explicit_range`, or else a value range that covers an even sample of `paths`.

    Sampled images that are nearly blank within the range are appended to `problems`.
    """
    sample = paths[:: ceil(len(paths) / MAX_MEASURED_IMAGES) or 1]
    ranges_by_path = {
        path: image_range
        for path, image_range in zip(
            sample, prefetch_map(_read_image_range, sample, 8), strict=True
        )
        if image_range
    }
    if not ranges_by_path:
        return explicit_range
    value_range = explicit_range or merge_value_ranges(list(ranges_by_path.values()))
    problems += [
        Problem(ProblemCode.LOW_CONTRAST_IMAGE, path)
        for path, image_range in ranges_by_path.items()
        if is_low_contrast(image_range, value_range)
    ]
    return value_range


def _read_image_range(path: str) -> ValueRange | None:
    try:
        return compute_robust_min_max(read_raw_image(path))
    except DataError:
        return None  # it is reported when it is first used
