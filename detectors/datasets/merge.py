"""Merge several datasets into one, matching their classes by name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from detectors.datasets.classes import remap_labels, resolve_class_mapping, update_class_problems
from detectors.datasets.dataset import SPLITS, Dataset, Split
from detectors.datasets.leakage import find_images_in_multiple_splits
from detectors.errors import DataError
from detectors.io.image import is_low_contrast
from detectors.preprocessing import ExplicitValueRange, ValueRange
from detectors.problems import Problem, ProblemCode


def merge_datasets(
    datasets: Sequence[Dataset], rename: Mapping[str, str] | None, keep: Sequence[str] | None
) -> Dataset:
    """Merge `datasets` split by split, applying `rename` and then `keep` to the class names."""
    classes, new_names = resolve_class_mapping(
        (name for dataset in datasets for name in dataset.class_names), rename, keep
    )
    problems = [problem for dataset in datasets for problem in dataset.problems]
    decisions = list(
        dict.fromkeys(decision for dataset in datasets for decision in dataset.decisions)
    )
    splits, dropped_count = {}, 0
    for name in SPLITS:
        parts = []
        for dataset in datasets:
            if split := dataset.splits.get(name):
                part = remap_labels(split, dataset.class_names, new_names, classes)
                listed = frozenset(new_names[x] for x in dataset.class_names if x in new_names)
                # A dataset without any class consists of background images.
                if dataset.class_names and not dataset.is_exhaustive:
                    part = _record_annotated_classes(part, listed, classes)
                parts.append(part)
                dropped_count += len(split.objects) - len(parts[-1].objects)
        if parts:
            split = Split.concat(parts)
            splits[name] = drop_duplicate_boxes(_deduplicate_images(split), classes, problems)
    if renamed := [f"{old} to {new}" for old, new in new_names.items() if old != new]:
        decisions.append(f"renamed: {', '.join(renamed)}")
    if keep is not None:
        decisions.append(f"keep= drops {dropped_count:,} boxes of other classes")
    value_range = _merge_dataset_ranges(datasets)
    problems += _report_blank_datasets(datasets, value_range)
    combined = Dataset(
        " and ".join(dataset.description for dataset in datasets),
        classes,
        splits,
        problems,
        value_range,
        decisions,
        [directory for dataset in datasets for directory in dataset.directories],
        unsplit_paths=_collect_unsplit_paths(datasets),
        source_indices=_index_sources(datasets),
        val_fraction=_get_common_val_fraction(datasets),
        is_exhaustive=all(dataset.is_exhaustive for dataset in datasets),
    )
    used_paths = {path for split in splits.values() for path in split.paths}  # by any source
    problems = [
        problem
        for problem in problems
        if problem.kind != ProblemCode.MULTIPLE_SPLITS
        and not (problem.kind == ProblemCode.UNLABELED_IMAGE and problem.where in used_paths)
    ]
    return update_class_problems(
        replace(combined, problems=problems + find_images_in_multiple_splits(combined))
    )


def _record_annotated_classes(
    split: Split, listed: frozenset[str], classes: Sequence[str]
) -> Split:
    """Record `listed`, its dataset's classes, for each image in which some `classes` are not."""
    annotated = {path: split.annotated_classes.get(path, listed) for path in split.paths}
    partial = {path: names for path, names in annotated.items() if len(names) < len(classes)}
    return replace(split, annotated_classes=partial)


def mark_exhaustive(dataset: Dataset) -> Dataset:
    """Return `dataset` with every class annotated in every image, also in later merges."""
    splits = {name: replace(x, annotated_classes={}) for name, x in dataset.splits.items()}
    return replace(dataset, splits=splits, is_exhaustive=True)


def apply_value_range(dataset: Dataset, value_range: ValueRange) -> Dataset:
    """Return `dataset` with `value_range`, and a problem if that leaves its images nearly blank."""
    problems = [*dataset.problems, *_report_blank_datasets([dataset], value_range)]
    return replace(dataset, problems=problems, value_range=value_range)


def _merge_dataset_ranges(datasets: Sequence[Dataset]) -> ValueRange | None:
    """Return the range that covers the explicit ranges of `datasets`, or else the measured ones."""
    ranges = [dataset.value_range for dataset in datasets if dataset.value_range]
    if not ranges:
        return None
    explicit_ranges = [x for x in ranges if isinstance(x, ExplicitValueRange)]
    lows, highs = zip(*(explicit_ranges or ranges), strict=True)
    merged = min(lows), max(highs)
    return ExplicitValueRange(merged) if explicit_ranges else merged


def _report_blank_datasets(
    datasets: Sequence[Dataset], value_range: ValueRange | None
) -> list[Problem]:
    return [
        Problem(ProblemCode.LOW_CONTRAST_IMAGE, f"all of {dataset.description}")
        for dataset in datasets
        if dataset.value_range and value_range and is_low_contrast(dataset.value_range, value_range)
    ]


def _get_common_val_fraction(datasets: Sequence[Dataset]) -> float | None:
    fractions = {dataset.val_fraction for dataset in datasets if dataset.val_fraction}
    if len(fractions) > 1:
        raise DataError(f"merged datasets must have one val_fraction; got {sorted(fractions)}")
    return min(fractions, default=None)


def _collect_unsplit_paths(datasets: Sequence[Dataset]) -> frozenset[str]:
    """Return the training images of the datasets that must contribute to the validation split."""
    has_separate_val = any(
        "val" in dataset.splits and "train" not in dataset.splits for dataset in datasets
    )
    paths = set[str]().union(*(dataset.unsplit_paths for dataset in datasets))
    for dataset in datasets:
        # A train split alone may be half of [cats/train, cats/val], or set by dataset.splits=.
        is_explicit = has_separate_val or "splits" in (dataset.source or {})
        names = dataset.splits.keys()
        if names == {"train", "test"} or (names == {"train"} and not is_explicit):
            paths.update(dataset.splits["train"].paths)
    return frozenset(paths)


def _index_sources(datasets: Sequence[Dataset]) -> dict[str, int]:
    """Number the source datasets, including those of a dataset that is itself merged."""
    source_indices: dict[str, int] = {}
    for dataset in datasets:
        offset = max(source_indices.values(), default=-1) + 1
        for split in dataset.splits.values():
            for path in split.paths:
                source_indices.setdefault(path, offset + dataset.source_indices.get(path, 0))
    return source_indices


def drop_duplicate_boxes(split: Split, classes: Sequence[str], problems: list[Problem]) -> Split:
    """Return `split` without exact duplicate boxes, and append each one to `problems`.

    A duplicate would count as a false negative even for a perfect detector.
    """
    objects, image_indices = split.objects, split.image_indices
    # Sorting one number per box is far quicker than sorting rows; equal rows give equal numbers.
    keys = image_indices + (objects["box"] * (0.31, 0.57, 0.73, 0.91)).sum(1) / 1e6
    order = keys.argsort(kind="stable")
    tied = np.flatnonzero(np.diff(keys[order]) == 0)
    keep_mask, seen = np.ones(len(objects), bool), set()
    for index in np.union1d(order[tied], order[tied + 1]):
        box, label, _, crowd, _ = objects[index].tolist()
        image_index = int(image_indices[index])
        if (row := (image_index, label, crowd, *box)) in seen:
            keep_mask[index] = False
            corners = ", ".join(f"{coordinate:g}" for coordinate in box)
            location = f"{split.paths[image_index]} ({classes[label]} at {corners})"
            problems.append(Problem(ProblemCode.DUPLICATE_BOX, location))
        seen.add(row)
    return split if keep_mask.all() else split.select_objects(keep_mask)


def _deduplicate_images(split: Split) -> Split:
    """Keep the first occurrence of each image. Raise `DataError` if its annotations differ."""
    first_indices: dict[str, int] = {}
    for index, path in enumerate(split.paths):
        if (other := first_indices.setdefault(path, index)) != index:
            objects, other_objects = (
                split.get_objects(i)[["box", "label"]] for i in (index, other)
            )
            if not np.array_equal(objects, other_objects):
                raise DataError(
                    f"{path} has different annotations in two datasets; remove one from "
                    "dataset.root"
                )
    if len(first_indices) == len(split):
        return split
    return split.select_images(np.isin(np.arange(len(split)), list(first_indices.values())))
