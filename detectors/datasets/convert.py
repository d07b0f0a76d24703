"""Convert a dataset to another annotation format."""

import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from detectors.datasets.dataset import Dataset
from detectors.datasets.formats import WRITERS
from detectors.datasets.formats.base import OutputImage, WritableFormat
from detectors.datasets.holdout import ensure_validation_split
from detectors.datasets.paths import normalize_file_name
from detectors.datasets.reader import DatasetSource, read_dataset
from detectors.errors import ConfigError, DataError, validate_choice
from detectors.files import resolve_output_directory
from detectors.output import OutputDirectory

CopyJob = tuple[str, PurePosixPath]  # source image, destination within the output directory
ProgressWrapper = Callable[[list[CopyJob]], Iterable[CopyJob]]


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`. `warnings` lists what the target format could not store."""

    folder: Path
    layout: str
    dataset: Dataset
    warnings: Sequence[str]

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        destination = f"Written as {WRITERS[self.layout].title} to {self.folder}"
        return "\n".join([self.dataset.format_summary(), *self.warnings, destination])


def convert(
    data: DatasetSource | Sequence[DatasetSource],
    to: str,
    output: str | Path | None = None,
    *,
    track: ProgressWrapper = iter,
) -> Conversion:
    """Write a dataset in another annotation format, with copies of its images.

    Args:
        data: a `Dataset`, or any source that `read_dataset` accepts.
        to: "voc", "coco", "yolo", "csv", "list", "cvat" or "label_studio".
        output: a new or empty directory outside the input; by default a new one under runs/.
        track: wraps the list of images to copy in order to report progress, as `tqdm` does.
    """
    format_name = str(to).lower()
    validate_choice("to", format_name, WRITERS)
    output_directory, dataset = resolve_output_directory(output, "convert"), read_dataset(data)
    for source in dataset.directories if output else []:
        if output_directory.resolve().is_relative_to(source.resolve()):
            raise ConfigError(
                f"output={output_directory} is inside the input {source}; "
                "expected a path outside it"
            )
    can_hold_out = "val" not in dataset.splits and len(dataset.splits.get("train", ())) > 1
    if needs_val_split := format_name == "yolo" and can_hold_out:
        dataset = ensure_validation_split(dataset)
    warnings = write_dataset(dataset, format_name, output_directory, track)
    if needs_val_split:
        warnings.append("YOLO trainers need a val split, so one was held out of train.")
    if any(split.annotated_classes for split in dataset.splits.values()):
        warnings.append(
            "The format cannot record that a class is unannotated in some images, so it will be "
            "read as background there. For training, list the original datasets in dataset.root."
        )
    return Conversion(output_directory, format_name, dataset, warnings)


def write_dataset(
    dataset: Dataset, format_name: str, directory: str | Path, track: ProgressWrapper = iter
) -> list[str]:
    """Write images and annotations atomically to a new or empty `directory`; return warnings."""
    validate_choice("to", format_name, WRITERS)
    output_directory = OutputDirectory(directory, "convert")
    with output_directory.replace_outputs() as staging_directory:
        # Any other file would be read as a part of the dataset.
        if any(output_directory.path.glob("[!.]*")):
            raise ConfigError(f"output={directory} is not empty; expected a new or empty directory")
        return write_dataset_files(dataset, format_name, staging_directory, track)


def write_dataset_files(
    dataset: Dataset,
    format_name: str,
    staging_directory: Path,
    track: ProgressWrapper = iter,
    *,
    scores: Mapping[str, Sequence[float]] | None = None,
) -> list[str]:
    """Write the files of `write_dataset` into `staging_directory`, which the caller commits.

    `scores` has the score of each object by image path, if the objects are predictions.
    """
    writer = WRITERS[format_name]
    images_by_split: dict[str, list[OutputImage]] = {
        split_name: [] for split_name in dataset.splits
    }
    copy_jobs: list[CopyJob] = []
    stem_counts: dict[str, int] = {}
    for split_name, split in dataset.splits.items():
        for index, path in enumerate(split.paths):
            image = PurePosixPath(
                writer.image_directory.format(split=split_name),
                _reserve_unique_name(Path(path), stem_counts),
            )
            images_by_split[split_name].append(
                OutputImage(
                    image,
                    split.get_image_size(index),
                    split.get_objects(index),
                    scores[path] if scores else None,
                )
            )
            copy_jobs.append((path, image))

    for parent in {image.parent for _, image in copy_jobs}:
        (staging_directory / parent).mkdir(parents=True, exist_ok=True)
    try:
        writer.write_annotations(images_by_split, dataset.class_names, staging_directory)
    except UnicodeEncodeError as error:
        raise DataError(
            f"a file name is not valid Unicode; rename it: {error.object[:200]!a}"
        ) from error
    for source, image in track(copy_jobs):
        shutil.copyfile(source, staging_directory / image)

    warnings = _describe_dropped_fields(dataset, writer)
    if renamed := [
        (source, image) for source, image in copy_jobs if Path(source).name != image.name
    ]:
        warnings.append(
            f"{len(renamed):,} images were renamed to make their stems unique, "
            f"first {renamed[0][0]} to {renamed[0][1]}."
        )
    return warnings


def _reserve_unique_name(path: Path, stem_counts: dict[str, int]) -> str:
    """Return a file name for `path` whose stem is unique, ignoring case, and reserve it.

    `stem_counts` maps each reserved stem to the highest suffix number used with it.
    """
    stem = " ".join(path.stem.replace("\\", "_").split()) or "image"
    stem = re.sub("^#", "_", stem)  # "#" starts a comment in a list file
    key = normalize_file_name(stem)
    number, unique_stem = stem_counts.get(key, 1), stem
    while normalize_file_name(unique_stem) in stem_counts:
        number += 1
        unique_stem = f"{stem}-{number}"
    stem_counts[normalize_file_name(unique_stem)] = 1
    stem_counts[key] = number
    return unique_stem + path.suffix


def _describe_dropped_fields(dataset: Dataset, writer: WritableFormat) -> list[str]:
    """Return a warning for each field that `dataset` uses and `writer` cannot store."""
    objects = np.concatenate([split.objects for split in dataset.splits.values()])
    title, supported_fields = writer.title, writer.supported_fields
    warnings = []
    for flag in ("difficult", "crowd"):
        if flag not in supported_fields and (box_count := objects[flag].sum()):
            fallback = "difficult" if "difficult" in supported_fields else "ordinary"
            warnings.append(
                f"{title} has no {flag} flag, so {box_count:,} such boxes are now {fallback} boxes."
            )
    splits = dataset.splits.values()
    if region_count := sum(len(x.get_ignore_regions(i)) for x in splits for i in range(len(x))):
        warnings.append(
            f"{title} has no ignore regions, so {region_count:,} such regions are now background."
        )
    used_names = sorted(dataset.class_names[label] for label in np.unique(objects["label"]))
    if "class order" not in supported_fields and used_names != list(dataset.class_names):
        warnings.append(f"{title} has no class list, so class order and unused classes are lost.")
    return warnings
