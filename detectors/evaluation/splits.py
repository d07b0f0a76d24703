"""Selection of the images of a dataset to evaluate on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.holdout import NoUnseenImagesError, ensure_validation_split
from detectors.datasets.training_images import (
    TrainingImages,
    count_trained_images,
    describe_trained_images,
    find_seen_images,
)
from detectors.errors import ConfigError, validate_choice


class SplitSelection(NamedTuple):
    """The images to evaluate on, and how they were selected."""

    dataset: Dataset
    name: str  # the key of its metrics in metrics.json
    split: Split
    note: str | None = None  # which images these are, if the dataset does not define the split
    is_generated: bool = False  # whether the splits of `dataset` were generated here
    trained_count: int | None = None  # of `split`, how many are training images; None if unknown


def has_splits(dataset: Dataset) -> bool:
    """Return whether `dataset` has any split other than the default, "train"."""
    return set(dataset.splits) != {"train"}


def select_split(
    dataset: Dataset, name: str | None, training_images: TrainingImages | None = None
) -> SplitSelection:
    """Return the split `name`, or by default "val", and how many of its images were trained on.

    If the dataset has no splits, the default is the images that are not in `training_images`.
    """
    selection = _select_images(dataset, name, training_images)
    trained_count = count_trained_images(training_images, selection.split.paths)
    return selection._replace(trained_count=trained_count)


def describe_choice(selection: SplitSelection, training_images: TrainingImages | None) -> list[str]:
    """Return the notes on which images were evaluated, and whether the weights have seen them."""
    notes = [selection.note] if selection.note else []
    if selection.trained_count:
        notes.append(
            describe_trained_images(selection.trained_count, len(selection.split), selection.name)
        )
    elif training_images is None:
        notes.append("The weights do not record their training images, so these may be among them.")
    elif selection.note and not training_images.is_complete:
        notes.append(
            "The weights' record of training images is incomplete: pretraining on other data, or "
            "an earlier run whose images were not found, may have included these."
        )
    return notes


def _select_images(
    dataset: Dataset, name: str | None, training_images: TrainingImages | None
) -> SplitSelection:
    """Return the result of `select_split`, without `trained_count`."""
    if name is not None:
        validate_choice("split", name, ["train", "val", "test", "all"])
    if name == "all" and has_splits(dataset):
        raise ConfigError(
            f"split=all needs a dataset without splits; expected one of {', '.join(dataset.splits)}"
        )
    if name in ("all", "train", "test") or "train" not in dataset.splits:
        key = "train" if name == "all" else name or max(dataset.splits)  # val before test
        validate_choice("split", key, dataset.splits)
        return SplitSelection(dataset, name or key, dataset.splits[key])

    train_split = dataset.splits["train"]
    if not has_splits(dataset):
        is_trained, is_held_out = find_seen_images(training_images, train_split.paths)
        if is_trained.all():
            raise NoUnseenImagesError(
                f"the weights were trained on all of these images ({len(train_split):,}), or on "
                "copies of them; set dataset.root= to other images, or split=all to evaluate these"
            )
        if is_trained.any():
            splits = {
                "train": train_split.select_images(is_trained),
                "val": train_split.select_images(~is_trained),
            }
            note = (
                f"The dataset has no splits: excluded the {len(splits['train']):,} images that the "
                f"weights were trained on, and evaluated the other {len(splits['val']):,}."
            )
            return SplitSelection(
                replace(dataset, splits=splits), "val", splits["val"], note, is_generated=True
            )
        if name is None or is_held_out.any():
            note = f"The dataset has no splits: evaluated all {len(train_split):,} images."
            return SplitSelection(dataset, "val", train_split, note)
    split_dataset = ensure_validation_split(dataset, training_images)
    val_split = split_dataset.splits["val"]
    note = (
        f"The dataset has no val split: evaluated a generated split of {len(val_split):,} images."
    )
    is_generated = "val" not in dataset.splits
    return SplitSelection(
        split_dataset, "val", val_split, note if is_generated else None, is_generated
    )


def select_threshold_split(
    dataset: Dataset, training_images: TrainingImages | None
) -> Split | None:
    """Return the validation images that are not in the test split, or None if there are none."""
    if "val" not in dataset.splits and len(dataset.splits.get("train", ())) < 2:
        return None
    try:
        val_split = _select_images(dataset, "val", training_images).split
    except NoUnseenImagesError:
        return None
    test_paths = set(dataset.splits["test"].paths)
    return (
        val_split.select_images(np.array([path not in test_paths for path in val_split.paths]))
        or None
    )
