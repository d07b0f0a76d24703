"""Detect leakage: evaluation images that have a duplicate in the training split."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from detectors.datasets.dataset import Dataset
from detectors.datasets.duplicates import (
    DuplicateIndex,
    IndexPairs,
    compute_connected_components,
    find_roboflow_variants,
)
from detectors.datasets.paths import (
    extract_name_tokens,
    find_split_in_name,
    get_parent_directory,
    parse_split_name,
)
from detectors.errors import DataError
from detectors.files import read_bytes
from detectors.problems import Problem, ProblemCode

MAX_HASHED_IMAGES = 20_000  # above it, training detects only identical files and named variants


def detect_split_leakage(
    dataset: Dataset,
    *,
    exhaustive: bool = False,
    precomputed_pairs: tuple[Sequence[str], IndexPairs] | None = None,
) -> Dataset:
    """Return `dataset` with a problem for each val or test image that has a duplicate in train.

    Args:
        dataset: the dataset with its final splits.
        exhaustive: compare all images, even if there are more than `MAX_HASHED_IMAGES`.
        precomputed_pairs: image paths and their duplicate pairs, if already computed.
    """
    if dataset.is_leakage_checked or "train" not in dataset.splits or len(dataset.splits) < 2:
        return dataset
    split_by_path = {path: name for name, split in dataset.splits.items() for path in split.paths}
    decisions = list(dataset.decisions)
    if precomputed_pairs:
        paths, pairs = precomputed_pairs
    elif exhaustive or len(split_by_path) <= MAX_HASHED_IMAGES:
        paths = sorted(split_by_path)
        pairs = DuplicateIndex(paths).near_duplicates
    else:
        paths, pairs = _find_exact_duplicates(split_by_path)
        decisions.append("searched for identical files only; `inspect` also finds altered copies")

    # Report a direct match if there is one, and else any training image of the same group.
    is_trained = np.array([split_by_path.get(path) == "train" for path in paths], bool)
    groups = compute_connected_components(len(paths), pairs)
    train_index_by_group = dict(
        zip(groups[is_trained].tolist(), np.flatnonzero(is_trained).tolist(), strict=True)
    )
    train_indices = {
        i: train_index_by_group[group]
        for i, group in enumerate(groups.tolist())
        if group in train_index_by_group
    }
    symmetric_pairs = np.concatenate([pairs, pairs[:, ::-1]])
    train_indices |= dict(symmetric_pairs[is_trained[symmetric_pairs[:, 1]]].tolist())
    leaks = [
        Problem(
            ProblemCode.LEAK,
            f"{paths[train_index]} (train) and {paths[index]} ({split_by_path[paths[index]]})",
        )
        for index, train_index in train_indices.items()
        if not is_trained[index] and paths[index] in split_by_path
    ]
    codes = ProblemCode.LEAK, ProblemCode.HELD_OUT_DIRECTORY
    problems = [problem for problem in dataset.problems if problem.kind not in codes]
    problems += [*_find_held_out_directories(dataset), *leaks]
    return replace(dataset, problems=problems, decisions=decisions, is_leakage_checked=True)


def find_images_in_multiple_splits(dataset: Dataset) -> list[Problem]:
    """Return a problem for each image path that is in more than one split of `dataset`."""
    first_split: dict[str, str] = {}
    return [
        Problem(ProblemCode.MULTIPLE_SPLITS, f"{path} ({first} and {name})")
        for name, split in dataset.splits.items()
        for path in split.paths
        if (first := first_split.setdefault(path, name)) != name
    ]


def _find_held_out_directories(dataset: Dataset) -> list[Problem]:
    """Return a problem for each training directory named like `test_tube`, or in a root `TestData`.

    These are trained on because a class name is the likelier reading, or the user chose the root.
    """
    problems = []
    for directory in sorted(
        map(Path, set(map(get_parent_directory, dataset.splits["train"].paths)))
    ):
        if not (root := next(filter(directory.is_relative_to, dataset.directories), None)):
            continue
        root_name = next(filter(extract_name_tokens, reversed(root.parts)), "")
        root_split = parse_split_name(root_name) or find_split_in_name(
            "".join(extract_name_tokens(root_name)[-1:])
        )
        splits = {root_split, *map(find_split_in_name, directory.relative_to(root).parts)}
        if "train" not in splits and splits & {"val", "test"}:
            problems.append(Problem(ProblemCode.HELD_OUT_DIRECTORY, str(directory)))
    return problems


def _find_exact_duplicates(split_by_path: dict[str, str]) -> tuple[list[str], IndexPairs]:
    """Return the sorted paths, and the pairs of identical files and of Roboflow variants.

    Only files whose size occurs both in train and in another split are read.
    """
    paths = sorted(split_by_path)
    indices_by_size: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, path in enumerate(paths):
        with suppress(OSError):
            indices_by_size[os.stat(path).st_size][split_by_path[path] == "train"].append(index)  # noqa: PTH116
    candidates = [
        i
        for partitions in indices_by_size.values()
        if all(partitions)
        for partition in partitions
        for i in partition
    ]
    index_by_hash: dict[int, int] = {}
    pairs = [(index_by_hash.setdefault(_hash_file(paths[i]), i), i) for i in candidates]
    return paths, np.concatenate(
        [find_roboflow_variants(paths), np.array(pairs, int).reshape(-1, 2)]
    )


def _hash_file(path: str) -> int:
    try:
        return hash(read_bytes(path))
    except DataError:
        return hash(path)
