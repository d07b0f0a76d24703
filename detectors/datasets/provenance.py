"""Resolve the `TrainingImages` of weights from a checkpoint, a sidecar or a run's split.json."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile

import numpy as np
import yaml

from detectors.datasets.dataset import Dataset
from detectors.datasets.holdout import SPLIT_FILE, load_saved_split, read_split_file
from detectors.datasets.training_images import NO_TRAINING, SIDECAR_SUFFIX, TrainingImages
from detectors.errors import WeightsError

MIN_MOVED_FRACTION = 0.9  # of the missing file names; unrelated datasets share a few names too
UNKNOWN_WEIGHTS = Path("unknown")


def resolve_training_images(
    stored: TrainingImages | None, weights_path: Path | None, dataset: Dataset | None = None
) -> TrainingImages | None:
    """Return the record of the images that weights were trained on, or None if it is unknown.

    Args:
        stored: the record inside the weights. Exports have none, nor do imported weights and the
            checkpoints of releases up to 0.3.0.
        weights_path: the weights' file, or the directory of an export.
        dataset: where to look for images that have moved since a split.json listed them.
    """
    if stored is not None or weights_path is None:
        return stored
    if weights_path.is_dir():
        directory, sidecars = weights_path, list(weights_path.glob(f"*{SIDECAR_SUFFIX}"))
    else:
        directory, sidecars = weights_path.parent, [Path(f"{weights_path}{SIDECAR_SUFFIX}")]
    if len(sidecars) == 1 and sidecars[0].is_file():
        return _read_sidecar(sidecars[0])
    if not (directory / SPLIT_FILE).is_file():
        return None
    record, visited = NO_TRAINING, set()
    while directory.resolve() not in visited:
        visited.add(directory.resolve())
        record = record.merge(hash_split_file(directory, dataset))
        if not (parent := _read_initial_weights(directory)):
            break
        if parent.suffix != ".ckpt" or not parent.with_name(SPLIT_FILE).is_file():
            record = replace(record, is_complete=False)
            break
        directory = parent.parent
    return record if len(record.trained) else None


def hash_split_file(directory: Path, dataset: Dataset | None) -> TrainingImages:
    """Return the record of the images that the split.json in `directory` lists by path.

    An image that is missing from its path is looked up in `dataset`: by its relative path, and
    else, for a training image, by its file name.
    """
    listed = read_split_file(directory)
    moved = (load_saved_split(dataset, directory) if dataset else None) or {}
    existing = {
        name: {path for path in paths if Path(path).is_file()} for name, paths in listed.items()
    }
    train, val = (existing.get(name, set()) | moved.get(name, set()) for name in ("train", "val"))
    listed_train = set(listed.get("train", ()))
    missing_names = set(map(_get_file_name, listed_train - train))
    found_names = missing_names & set(map(_get_file_name, train - listed_train))
    splits = dataset.splits.values() if dataset else ()
    unlisted = {path for split in splits for path in split.paths} - train - val
    renamed = {path for path in unlisted if _get_file_name(path) in missing_names}
    renamed_names = set(map(_get_file_name, renamed))
    if moved or len(renamed_names) >= MIN_MOVED_FRACTION * len(missing_names):
        train, found_names = train | renamed, found_names | renamed_names
    record = TrainingImages.from_paths(sorted(train), sorted(val))
    return replace(record, is_complete=found_names == missing_names)


def _get_file_name(path: str) -> str:
    return PureWindowsPath(path).name  # it splits at both kinds of separator


def _read_initial_weights(run_directory: Path) -> Path | None:
    """Return the `weights=` of a run, None if it had none, or `UNKNOWN_WEIGHTS`."""
    try:
        config = yaml.safe_load((run_directory / "config.yaml").read_bytes())
        if not config["weights"]:
            return UNKNOWN_WEIGHTS if config["model"].get("pretrained") else None
        weights, output = Path(config["weights"]).expanduser(), Path(config["output"])
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        return UNKNOWN_WEIGHTS
    # Relative paths start from the run's working directory, which `output` leads back to.
    absolute = run_directory.absolute()
    if absolute.parts[-len(output.parts) :] == output.parts and not output.is_absolute():
        return absolute.parents[len(output.parts) - 1] / weights
    return weights


def _read_sidecar(path: Path) -> TrainingImages:
    try:
        with np.load(path) as stored:
            return TrainingImages.from_stored(stored)
    except (OSError, ValueError, EOFError, KeyError, TypeError, BadZipFile) as error:
        raise WeightsError(
            f"{path} is damaged ({error!r:.200}); export the model again, or delete this file"
        ) from error
