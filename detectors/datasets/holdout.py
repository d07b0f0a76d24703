"""Generate a validation split for datasets without one, keeping duplicates in the same split."""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detectors.datasets.classes import update_class_problems
from detectors.datasets.dataset import SPLITS, Dataset, Split
from detectors.datasets.duplicates import (
    DuplicateIndex,
    IndexPairs,
    compute_connected_components,
    parse_roboflow_source_name,
)
from detectors.datasets.leakage import detect_split_leakage
from detectors.datasets.paths import get_file_stem
from detectors.datasets.training_images import SeenImages, TrainingImages, find_seen_images
from detectors.errors import ConfigError, DataError
from detectors.files import read_json, write_json

Mask = NDArray[np.bool_]
VALIDATION_FRACTION = 0.2
MAX_VALIDATION_IMAGES = 5000
MAX_GROUP_FRACTION = 0.95  # of the images; a larger group leaves too few for validation
SEGMENT_COUNT = 10
MAX_REUSED_FRACTION = 2 / 3  # a dataset with more earlier validation images is divided anew
SPLIT_FILE = "split.json"


class NoUnseenImagesError(ConfigError):
    """The weights were trained on every image that could be held out."""


def ensure_validation_split(
    dataset: Dataset, training_images: TrainingImages | None = None
) -> Dataset:
    """Return `dataset` with both "train" and "val", and with its leaks among its problems.

    Explicit splits are kept. Each source dataset without a validation split gives a fraction of
    its images to a generated one.

    Args:
        dataset: the dataset as it was read.
        training_images: the record of the weights that will be validated. Their training images
            stay in "train" and their validation images in "val"; new images are divided.
    """
    splits = _drop_split_overlap(dataset.splits)
    has_both = {"train", "val"} <= splits.keys()
    if has_both and dataset.unsplit_paths.isdisjoint(splits["train"].paths):
        if dataset.val_fraction:
            decision = f"val_fraction={dataset.val_fraction:g} is unused: a val split exists"
            dataset = replace(dataset, decisions=[*dataset.decisions, decision], val_fraction=None)
        return detect_split_leakage(update_class_problems(replace(dataset, splits=splits)))

    name = next(name for name in SPLITS if name in splits)
    source_split, explicit_val = splits.pop(name), splits.pop("val", None)
    if len(source_split) < 2 and not has_both:
        raise DataError("training needs at least two annotated images, one for validation; got 1")
    paths = sorted({path for split in dataset.splits.values() for path in split.paths})
    duplicate_index = DuplicateIndex(paths)
    is_eligible = np.array(
        [not has_both or path in dataset.unsplit_paths for path in source_split.paths]
    )
    seen = find_seen_images(training_images, source_split.paths)
    sources = np.array([dataset.source_indices.get(path, 0) for path in source_split.paths])
    held_out = _select_validation_images(
        source_split,
        is_eligible,
        seen,
        sources,
        explicit_val,
        paths,
        duplicate_index,
        dataset.val_fraction,
    )
    if held_out.all():
        raise DataError("every training image has a duplicate in val; remove them from one split")
    if not (
        parts := [part for part in (explicit_val, source_split.select_images(held_out)) if part]
    ):
        raise NoUnseenImagesError(
            f"the weights were trained on all {len(source_split):,} images of "
            f"{dataset.description}, or "
            "on copies of them, so none can be held out; add other images to dataset.root=, or "
            "name a val split with dataset.splits="
        )
    source = "the datasets without a val split" if has_both else f"its {name} images"
    decisions = [f"val is generated from {source}, with duplicates kept in the same split"]
    if trained_count := int((seen.is_trained & is_eligible).sum()):
        decisions.append(f"val excludes the {trained_count:,} images that the weights trained on")
    split_dataset = replace(
        dataset,
        splits={
            "train": source_split.select_images(~held_out),
            "val": Split.concat(parts),
            **splits,
        },
        decisions=[*dataset.decisions, *decisions],
        unsplit_paths=frozenset(),
        is_leakage_checked=False,
        val_fraction=None,
    )
    return detect_split_leakage(
        update_class_problems(split_dataset),
        precomputed_pairs=(paths, duplicate_index.near_duplicates),
    )


def save_split(dataset: Dataset, directory: Path) -> None:
    """Write the image paths of each split of `dataset` to `split.json` in `directory`."""
    write_json(
        directory / SPLIT_FILE, {name: split.paths for name, split in dataset.splits.items()}
    )


def read_split_file(directory: Path) -> dict[str, list[str]]:
    """Return the image paths of each split in the `split.json` in `directory`."""
    saved = read_json(path := directory / SPLIT_FILE)
    if not isinstance(saved, dict) or not all(
        isinstance(paths, list) and all(isinstance(entry, str) for entry in paths)
        for paths in saved.values()
    ):
        raise DataError(f"{path} is damaged: it must list the images of each split")
    return saved


def load_saved_split(dataset: Dataset, directory: Path) -> dict[str, set[str]] | None:
    """Return by split the images of `dataset` in the `split.json` in `directory`, or None.

    None means that the run used another dataset. If the dataset has moved, paths are compared
    relative to their common directory.
    """
    saved = read_split_file(directory)
    present = {path for split in dataset.splits.values() for path in split.paths}
    listed = {path for paths in saved.values() for path in paths}
    current_paths = {path: path for path in listed & present}
    if not current_paths and listed:
        moved = {
            relative_path: path for path, relative_path in _strip_common_directory(present).items()
        }
        current_paths = {
            path: moved[relative_path]
            for path, relative_path in _strip_common_directory(listed).items()
            if relative_path in moved
        }
        if len(current_paths) < 0.9 * max(
            len(listed), len(present)
        ):  # unrelated datasets share a few names
            return None
    paths_by_split = {
        name: {current_paths[path] for path in paths if path in current_paths}
        for name, paths in saved.items()
    }
    return paths_by_split if current_paths else None


def _strip_common_directory(paths: set[str]) -> dict[str, str]:
    """Map each of `paths` to its POSIX path relative to their common directory."""
    posix_paths = {path: path.replace("\\", "/").lstrip("/") for path in paths}
    common = posixpath.commonpath([posixpath.dirname(text) for text in posix_paths.values()])
    return {path: text[len(common) :].lstrip("/") for path, text in posix_paths.items()}


def _drop_split_overlap(splits: dict[str, Split]) -> dict[str, Split]:
    """Remove val and test images from train. A split that contains all of train is dropped."""
    if "train" not in splits:
        return dict(splits)
    train = splits["train"]
    others = {
        name: split
        for name, split in splits.items()
        if name != "train" and not set(train.paths) <= set(split.paths)
    }
    evaluated = {path for split in others.values() for path in split.paths}
    if not (is_train_only := np.array([path not in evaluated for path in train.paths])).any():
        raise DataError("every training image is also in val or test; remove them from train")
    return {"train": train if is_train_only.all() else train.select_images(is_train_only), **others}


def _select_validation_images(
    split: Split,
    is_eligible: Mask,
    seen: SeenImages,
    sources: NDArray[np.int64],
    val: Split | None,
    paths: list[str],
    duplicate_index: DuplicateIndex,
    val_fraction: float | None,
) -> Mask:
    """Return a mask of the images of `split` to hold out.

    Args:
        split: the images to divide.
        is_eligible: False for images whose explicit split is "train".
        seen: which images the weights were trained on, and which they were validated on.
        sources: for each image, the index of the dataset that it was merged from.
        val: the explicit validation split.
        paths: the images of all splits, as `duplicate_index` indexes them.
        duplicate_index: the duplicates among `paths`.
        val_fraction: see `Dataset`.
    """
    index_by_path = {path: index for index, path in enumerate(paths)}
    members = np.array([index_by_path[path] for path in split.paths])
    evaluated = np.array([index_by_path[path] for path in val.paths] if val else [], int)
    for pairs in _iter_grouping_candidates(duplicate_index, members[is_eligible]):
        groups = compute_connected_components(len(paths), pairs)
        if (
            np.bincount(groups[members[is_eligible]]).max()
            <= MAX_GROUP_FRACTION * is_eligible.sum()
        ):
            break
    is_explicit_val_copy = np.isin(groups[members], groups[evaluated])
    groups = groups[members]
    is_explicit_train_copy = np.isin(groups, groups[~is_eligible])
    was_held_out = seen.is_held_out & ~is_explicit_train_copy
    for source in np.unique(sources):
        if was_held_out[sources == source].mean() > MAX_REUSED_FRACTION:
            was_held_out[sources == source] = False
    # A duplicate of an image that already has a split goes to the same split.
    is_trained_copy = np.isin(groups, groups[seen.is_trained]) & ~was_held_out
    held_out = is_eligible & is_explicit_val_copy & ~is_trained_copy
    is_undecided = is_eligible & ~held_out & ~is_explicit_train_copy & ~is_trained_copy
    if not (is_undecided.any() or val):  # all unseen images resemble training images, as video does
        is_undecided = ~seen.is_trained
    is_training = is_eligible & ~is_undecided & ~held_out
    if is_undecided.sum() > 1 or (is_undecided.any() and is_training.any()):
        held_out[is_undecided] = _select_holdout_groups(
            split.select_images(is_undecided),
            groups[is_undecided],
            sources[is_undecided],
            was_held_out[is_undecided],
            split.select_images(is_training),
            val_fraction,
        )
    return held_out


def _iter_grouping_candidates(
    duplicate_index: DuplicateIndex, members: NDArray[np.int64]
) -> Iterator[IndexPairs]:
    """Yield the image pairs to keep in one split, from the strictest grouping to the loosest.

    A single long video is divided into `SEGMENT_COUNT` segments, not into single frames.
    """
    yield duplicate_index.near_duplicates
    in_order = duplicate_index.order[np.isin(duplicate_index.order, members)]
    segment_indices = np.arange(len(in_order)) * SEGMENT_COUNT // len(in_order)
    segment_pairs = np.stack([in_order[:-1], in_order[1:]], 1)[np.diff(segment_indices) == 0]
    yield np.concatenate([duplicate_index.duplicates, segment_pairs])
    yield duplicate_index.duplicates
    yield segment_pairs


def _select_holdout_groups(
    split: Split,
    groups: NDArray[np.int64],
    sources: NDArray[np.int64],
    was_held_out: Mask,
    fixed_training: Split,
    val_fraction: float | None,
) -> Mask:
    """Return which images of `split` to hold out, in complete `groups`.

    Groups that were held out before stay so. Each of `sources` gives its fraction of the others,
    by a hash of the file name, so that moving or growing a dataset changes few choices. Then a
    class in two or more groups is put on both sides, and one in a single group in training.
    `fixed_training` holds the images of the same datasets that cannot be held out.
    """
    _, first_images, groups, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    hashes, sources = _hash_groups(split.paths, groups), sources[first_images]
    image_count = len(split) + len(fixed_training)
    fraction = val_fraction or min(VALIDATION_FRACTION, MAX_VALIDATION_IMAGES / image_count)
    held_out = np.bincount(groups, was_held_out) > 0
    is_new = ~held_out
    for source in np.unique(sources[is_new]):
        stratum = np.flatnonzero(is_new & (sources == source))
        is_only_stratum = len(stratum) == len(sizes) and not fixed_training
        held_out[stratum] = _sample_groups(
            fraction, sizes[stratum], hashes[stratum], is_only_stratum
        )

    labels, object_groups = split.objects["label"], groups[split.image_indices]
    by_class = sorted(
        (np.unique(object_groups[labels == label]) for label in np.unique(labels)), key=len
    )
    needed_in_training = np.zeros(len(sizes), bool)
    if not fixed_training:
        needed_in_training[sizes > len(split) / 2] = True
    untrained_labels = np.setdiff1d(labels, fixed_training.objects["label"])
    for group in sorted(
        (np.unique(object_groups[labels == label]) for label in untrained_labels), key=len
    ):
        if not needed_in_training[group].any():
            candidates = group[~held_out[group]] if not held_out[group].all() else group
            needed_in_training[candidates[hashes[candidates].argmax()]] = True
    held_out &= ~needed_in_training
    for group in [*by_class, np.arange(len(sizes))]:
        if not held_out[group].any() and len(eligible := group[~needed_in_training[group]]):
            held_out[eligible[np.lexsort((hashes[eligible], sizes[eligible]))[0]]] = True
    if (held_out.all() and not fixed_training) or not held_out.any():
        held_out = np.arange(len(sizes)) == np.lexsort((hashes, sizes))[0]
    return held_out[groups]


def _sample_groups(
    fraction: float, sizes: NDArray[np.int64], hashes: NDArray[np.float64], is_only_stratum: bool
) -> Mask:
    """Return the groups that make up about `fraction` of the images of one stratum."""
    selected, target_count = hashes < fraction, fraction * sizes.sum()
    if is_only_stratum and sizes.max() == 1:
        return selected
    if not 0.5 < sizes[selected].sum() / target_count < 1.5:
        selected = _select_groups_by_size(target_count, sizes, hashes)
    if not (is_only_stratum or selected.any()) and len(sizes) > 1:
        selected[np.lexsort((hashes, sizes))[0]] = True
    return selected


def _hash_groups(paths: Sequence[str], groups: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return a hash in [0, 1) for each group, computed from its first file stem in sorted order."""
    names = sorted(
        zip(
            (parse_roboflow_source_name(path) or get_file_stem(path) for path in paths),
            groups.tolist(),
            strict=True,
        )
    )
    first_names = {group: name for name, group in reversed(names)}
    digests = (
        hashlib.sha256(first_names[key].encode(errors="replace")).digest()
        for key in sorted(first_names)
    )
    return np.array([int.from_bytes(digest[:4]) for digest in digests]) / 2**32


def _select_groups_by_size(
    target_count: float, sizes: NDArray[np.int64], hashes: NDArray[np.float64]
) -> Mask:
    """Select groups in the order of `hashes` until they total about `target_count` images."""
    selected = np.zeros(len(sizes), bool)
    for group in hashes.argsort():
        if sizes[group] < 2 * target_count:
            selected[group], target_count = True, target_count - sizes[group]
    return selected
