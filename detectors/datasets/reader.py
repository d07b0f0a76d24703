"""Read a dataset: list files, parse metadata, parse annotations, pair them with images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from detectors.datasets.backups import drop_backup_files
from detectors.datasets.dataset import SPLITS, Dataset
from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats import FORMATS
from detectors.datasets.formats.base import Format, ImageRecord, ObjectRecord, ParsedAnnotations
from detectors.datasets.merge import apply_value_range, mark_exhaustive, merge_datasets
from detectors.datasets.metadata import (
    DESCRIPTOR_SUFFIXES,
    DatasetDescriptor,
    DatasetMetadata,
    find_metadata,
    read_descriptor,
    resolve_class_names,
    to_absolute_path,
)
from detectors.datasets.pairing import pair_records_with_images
from detectors.datasets.paths import (
    AMBIGUOUS_SPLIT,
    find_split_in_name,
    get_file_stem,
    get_parent_directory,
    is_within,
    parse_split_name,
    resolve_root_splits,
)
from detectors.datasets.split_resolution import SplitResolver
from detectors.datasets.validation import (
    DEFAULT_MAX_SKIPPED_FRACTION,
    build_dataset,
)
from detectors.errors import ConfigError, DataError, validate_choice, validate_range
from detectors.io.image import read_image_header
from detectors.preprocessing import ExplicitValueRange, ValueRange, parse_value_range
from detectors.problems import Problem, ProblemCode
from detectors.system import disable_garbage_collection

MIN_VAL_FRACTION, MAX_VAL_FRACTION = 0.001, 0.5
DatasetSource = str | PathLike[str] | Dataset | Mapping[str, Any]


class NoLabelsError(DataError):
    """A directory contains images, but no annotations in a known format."""


@dataclass(frozen=True)
class ReaderConfig:
    """The options for reading one dataset; see `read_dataset`."""

    layout: str = "auto"
    images: Path | None = None
    labels: Path | None = None
    names: Path | None = None
    splits: Mapping[str, Sequence[str]] | None = None
    columns: Sequence[str] | None = None
    value_range: ValueRange | None = None
    max_left_out: float = DEFAULT_MAX_SKIPPED_FRACTION

    def get_explicit_options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }


def read_dataset(
    root: DatasetSource | Sequence[DatasetSource] | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    keep: Sequence[str] | None = None,
    exhaustive: bool = False,
    layout: str = "auto",
    images: str | Path | None = None,
    labels: str | Path | None = None,
    names: str | Path | None = None,
    splits: Mapping[str, Sequence[str]] | None = None,
    columns: Sequence[str] | None = None,
    value_range: Sequence[float] | None = None,
    val_fraction: float | None = None,
    max_left_out: float = DEFAULT_MAX_SKIPPED_FRACTION,
    strict: bool = True,
) -> Dataset:
    """Read a dataset's annotations and image headers, and report each unused file.

    Args:
        root: a directory with images and annotations, a data.yaml or an annotation file; a
            `Dataset`, or a mapping of these arguments; or a list of any of them, which are merged
            by class name.
        rename: new class names. Classes that get the same name are merged.
        keep: the classes to use, after renaming. Images that lose all boxes stay as background.
        exhaustive: in a merge, a class that a dataset does not list is background in its images.
            By default it is unannotated there, in training and in evaluation.
        layout: the name of the annotation format, or "auto" to detect it.
        images, labels: an image directory, and an annotation file or directory, instead of `root`.
        names: the class list file; by default the dataset's.
        splits: for "train", "val" and "test", their image lists, annotation files or directories,
            relative to the annotation directory. By default the splits are detected.
        columns: the field in each column of a CSV or YOLO row, if that is ambiguous.
        value_range: the values of 16-bit and floating-point images that map to black and white.
        val_fraction: the fraction of images in a generated validation split. By default 0.2, and
            at most 5,000 images.
        max_left_out: the largest fraction of annotated images or boxes that may be skipped.
        strict: if False, invalid annotations are listed as problems instead of raising `DataError`.
    """
    validate_choice("layout", layout, ["auto", *FORMATS])
    validate_choice("exhaustive", exhaustive, [False, True])
    validate_range("max_left_out", max_left_out, 0, 1)
    if val_fraction is not None:
        validate_range("val_fraction", val_fraction, MIN_VAL_FRACTION, MAX_VAL_FRACTION)
    explicit_range = parse_value_range(value_range)
    config = ReaderConfig(
        layout=layout,
        images=resolve_existing_path("images", images) if images else None,
        labels=resolve_existing_path("labels", labels) if labels else None,
        names=resolve_existing_path("names", names) if names else None,
        splits=splits,
        columns=_validate_columns(columns),
        value_range=ExplicitValueRange(explicit_range) if explicit_range else None,
        max_left_out=max_left_out,
    )
    roots = list(root) if isinstance(root, list | tuple) and root else [root or None]
    if len(roots) > 1 and labels:
        raise ConfigError(
            f"dataset.labels={labels} requires one dataset.root; got {len(roots)}. List the "
            "annotation files in dataset.root= instead"
        )
    datasets = [_read_source(source, config, strict=strict) for source in roots]
    if len(datasets) > 1:
        dataset = merge_datasets(_assign_root_splits(datasets), rename, keep)
    else:
        dataset = (
            merge_datasets(datasets, rename, keep) if rename or keep is not None else datasets[0]
        )
    if exhaustive:
        dataset = mark_exhaustive(dataset)
    if config.value_range:
        dataset = apply_value_range(dataset, config.value_range)
    fraction = val_fraction or dataset.val_fraction
    if dataset is datasets[0] and fraction == dataset.val_fraction:
        return dataset
    overrides = _to_serializable(
        {
            "rename": rename,
            "keep": keep,
            "exhaustive": exhaustive or None,
            "value_range": config.value_range,
            "val_fraction": val_fraction,
        }
    )
    source = _build_source_arguments(datasets, overrides)
    return replace(dataset, val_fraction=fraction, source=source)


def _build_source_arguments(
    datasets: Sequence[Dataset], overrides: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the `read_dataset` arguments that reproduce `datasets` with `overrides`, if known."""
    sources = [dataset.source for dataset in datasets if dataset.source]
    if len(sources) < len(datasets):
        return None
    if len(sources) == 1 and sources[0].keys().isdisjoint({"rename", "keep"}):
        return sources[0] | overrides
    are_paths_only = all(
        source.keys() == {"root"} and isinstance(source["root"], str) for source in sources
    )
    return {
        "root": [source["root"] for source in sources] if are_paths_only else sources
    } | overrides


def _validate_columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is not None and not isinstance(columns, list | tuple):
        raise ConfigError(f"columns must be a list, such as [class,cx,cy,w,h]; got {columns!r}")
    return [str(heading) for heading in columns] if columns else None


def resolve_existing_path(name: str, path: Any) -> Path:
    """Return `path` as an absolute path, or raise an error that names the key `dataset.<name>`."""
    if not path:
        raise ConfigError(
            "expected dataset.root=DIRECTORY, or both dataset.images= and dataset.labels="
        )
    expanded = Path(path if isinstance(path, PathLike) else str(path)).expanduser()
    if not expanded.exists():
        raise DataError(f"dataset.{name}: {expanded.absolute()} does not exist; check the path")
    return to_absolute_path(expanded)


def _read_source(root: Any, config: ReaderConfig, *, strict: bool) -> Dataset:
    """Return the dataset for one entry of `read_dataset`'s `root`."""
    if isinstance(root, Dataset):
        if unused := config.get_explicit_options().keys() - {"value_range"}:
            raise ConfigError(f"{min(unused)} has no effect on a Dataset that has been read")
        return root
    if isinstance(root, Mapping):
        valid_keys = {
            "root",
            "rename",
            "keep",
            "exhaustive",
            "val_fraction",
            *(field.name for field in fields(ReaderConfig)),
        }
        for key in root:
            validate_choice("each key of a mapping in dataset.root", key, sorted(valid_keys))
        return read_dataset(**config.get_explicit_options() | dict(root), strict=strict)
    with disable_garbage_collection():
        dataset = _read_directory(root, config, strict=strict)
    source = {
        "root": root and resolve_existing_path("root", root),
        **config.get_explicit_options(),
    }
    return replace(dataset, source=_to_serializable(source))


def _read_directory(root: str | Path | None, config: ReaderConfig, *, strict: bool) -> Dataset:
    """Read one dataset from the file system."""
    # 1. List the files.
    file_index, root_descriptor = _build_file_index(root, config)

    # 2. Parse the metadata: descriptors, class lists and the paths in dataset.splits.
    metadata = find_metadata(file_index, root_descriptor, config.names)
    explicit_splits = _resolve_split_files(config.splits or {}, file_index)

    # 3. Parse the annotations. This precedes pairing, since most formats name their images.
    has_descriptor = root_descriptor is not None or any(
        is_within(descriptor.file, file_index.label_root) for descriptor in metadata.descriptors
    )
    annotation_format, files = _detect_format(
        file_index, config.layout, has_descriptor=has_descriptor
    )
    explicit_files = {str(path) for paths in explicit_splits.values() for path in paths}
    files = sorted(explicit_files.intersection(files)) or drop_backup_files(
        files, file_index, per_image=annotation_format.has_file_per_image
    )
    annotations = _parse_annotation_files(annotation_format, files, metadata, file_index)
    file_index.used_files.update(files)

    # 4. Pair the annotations with images.
    pair_records_with_images(annotations, file_index, allow_external_paths=not config.images)
    labeled_images = [record.image for record in annotations.records]
    implies_background = annotation_format.implies_background and len(files) > 0
    if implies_background and not Path(config.labels or root or "").samefile(files[0]):
        _add_background_images(annotations, file_index)

    # Apply the metadata to the paired records, and validate them.
    resolve_class_names(annotations, metadata, has_ids=annotation_format.uses_class_ids)
    split_resolver = SplitResolver(annotations, file_index, implies_background=implies_background)
    split_resolver.assign_splits(explicit_splits, root_descriptor, metadata.descriptors)
    descriptor_files = [descriptor.file for descriptor in metadata.descriptors]
    file_index.used_files.update(metadata.class_files, descriptor_files)
    labeled_images += [record.image for record in annotations.records]
    annotations.problems += file_index.report_unused_files(labeled_images)
    dataset = build_dataset(
        f"{annotation_format.title} in {file_index.label_root}",
        annotations,
        strict=strict,
        max_left_out=config.max_left_out,
        value_range=config.value_range,
    )
    return replace(dataset, directories=file_index.root_directories)


def _build_file_index(
    root: str | Path | None, config: ReaderConfig
) -> tuple[FileIndex, DatasetDescriptor | None]:
    """Return the dataset's file index, and its descriptor if `root` selects one."""
    labels = config.labels or resolve_existing_path("root", root)
    images = config.images or resolve_existing_path("root", root)
    if config.images and not images.is_dir():
        raise DataError(f"dataset.images: {images} is a file; expected a directory of images")
    if labels.is_file() and labels.suffix.lower() in DESCRIPTOR_SUFFIXES:
        if not (descriptor := read_descriptor(str(labels))):
            raise DataError(
                f"{labels} is not a dataset descriptor: expected names, or train and val"
            )
        roots = descriptor.list_root_directories()
        file_index = FileIndex([images] if images.is_dir() else roots, roots, config.columns)
    else:
        descriptor = None
        file_index = FileIndex(
            [images if images.is_dir() else images.parent], [labels], config.columns
        )
        if not file_index.images and images.is_file():  # as for annotations/train.json
            file_index = FileIndex([images.parent.parent], [labels], config.columns)
        files = file_index.list_files(*DESCRIPTOR_SUFFIXES)
        if not file_index.images and len(files) == 1 and read_descriptor(files[0]):
            return _build_file_index(files[0], replace(config, labels=None))
    if not file_index.images:
        skipped = [
            problem
            for problem in file_index.report_unused_files([])
            if problem.kind != ProblemCode.UNREAD_FILE
        ]
        cause = f" ({skipped[0].describe()})" if skipped else ""
        raise DataError(
            f"{file_index.image_root} holds no images{cause}; set dataset.images= to their "
            "directory"
        )
    return file_index, descriptor


def _detect_format(
    file_index: FileIndex, layout: str, *, has_descriptor: bool
) -> tuple[Format, list[str]]:
    """Return the only annotation format that matches `file_index` and `layout`, and its files."""
    names = FORMATS if layout == "auto" else [layout]
    files_by_format = {
        name: files for name in names if (files := FORMATS[name].find_files(file_index))
    }
    if not files_by_format:
        title = "any known" if layout == "auto" else FORMATS[layout].title
        raise NoLabelsError(
            f"{file_index.label_root} holds no annotations in {title} format; if they are "
            "elsewhere, set dataset.labels=. A CSV file needs a header such as "
            "filename,class,xmin,ymin,xmax,ymax, or the same as dataset.columns=."
        )
    # Per-image annotation files that match no image do not make the format ambiguous.
    files_by_format = {
        name: files
        for name, files in files_by_format.items()
        if not FORMATS[name].has_file_per_image
        or any(file_index.find_images_by_stem(get_file_stem(path)) for path in files)
    } or files_by_format
    if has_descriptor and "yolo" in files_by_format:
        files_by_format = {"yolo": files_by_format["yolo"]}
    if len(files_by_format) > 1:
        detected = " and ".join(
            f"{FORMATS[name].title} ({files[0]})" for name, files in files_by_format.items()
        )
        choices = " or ".join(f"dataset={name}" for name in files_by_format)
        raise DataError(
            f"{file_index.label_root} holds annotations as {detected}; choose with {choices}"
        )
    ((name, files),) = files_by_format.items()
    if file_index.columns and not FORMATS[name].accepts_columns:
        raise ConfigError(f"dataset.columns is for CSV and YOLO text, not {FORMATS[name].title}")
    return FORMATS[name], files


def _parse_annotation_files(
    annotation_format: Format,
    files: Sequence[str],
    metadata: DatasetMetadata,
    file_index: FileIndex,
) -> ParsedAnnotations:
    """Parse `files`. Errors are collected in the result instead of being raised."""
    has_keypoints = any(descriptor.has_keypoints for descriptor in metadata.descriptors) or None
    annotations = ParsedAnnotations(files, file_index.columns, has_keypoints, file_index)
    if (
        not annotation_format.has_file_per_image
    ):  # train first: a class's first occurrence sets its index
        files = sorted(
            files, key=lambda path: find_split_in_name(" ".join(Path(path).parts[-2:])) != "train"
        )
    for path in files:
        try:
            annotations.records += annotation_format.parse_file(path, annotations)
        except MemoryError:
            raise DataError(f"{path} is too large for the available memory; split it") from None
        except DataError as error:
            if annotation_format.has_file_per_image:
                annotations.records.append(ImageRecord(path, [], error=str(error)))
            else:
                annotations.error_collector.append(str(error))
    return annotations


def _add_background_images(annotations: ParsedAnnotations, file_index: FileIndex) -> None:
    """Add an empty record for each unannotated image in a directory that has annotated images."""
    label_file_by_directory = {
        get_parent_directory(record.image): record.label_file for record in annotations.records
    }
    labeled_images = {record.image for record in annotations.records}
    annotations.records += [
        ImageRecord(label_file, [], image=image, is_implicit_background=True)
        for image in file_index.images
        if image not in labeled_images
        and (label_file := label_file_by_directory.get(get_parent_directory(image)))
    ]


def _resolve_split_files(
    splits: Mapping[str, Sequence[str]], file_index: FileIndex
) -> dict[str, list[Path]]:
    """Validate `dataset.splits`, and return its entries as absolute paths."""
    if not isinstance(splits, Mapping):
        raise ConfigError(f"dataset.splits must map train, val or test to files; got {splits!r}")
    paths_by_split = {}
    for split, files in splits.items():
        validate_choice("each key of dataset.splits", split, SPLITS)
        if files:
            names = files if isinstance(files, list | tuple) else [files]
            paths_by_split[split] = [
                resolve_existing_path("splits", Path(file_index.label_root, str(name)))
                for name in names
            ]
    return paths_by_split


def _assign_root_splits(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return `datasets` with the splits that their roots name, as in [cats_train, cats_test]."""
    roots = [dataset.directories[0].parts if dataset.directories else () for dataset in datasets]
    splits = resolve_root_splits(roots)
    return [_normalize_splits_for_merge(*pair) for pair in zip(datasets, splits, strict=True)]


def _normalize_splits_for_merge(dataset: Dataset, root_split: str | None) -> Dataset:
    """Return `dataset` with its splits resolved; `root_split` applies only if it has none."""
    train, val = dataset.splits.get("train"), dataset.splits.get("val")
    if train and val and set(train.paths) <= set(val.paths):  # a placeholder for a missing val
        splits = {name: split for name, split in dataset.splits.items() if name != "val"}
        return replace(dataset, splits=splits, unsplit_paths=frozenset(train.paths))
    if not (root_split and train and dataset.unsplit_paths and len(dataset.splits) == 1):
        return dataset
    if root_split == AMBIGUOUS_SPLIT:
        raise DataError(
            f"dataset.root: the name of {dataset.directories[0]} may or may not mark a held-out "
            "split. Replace that entry with {root:DIRECTORY,splits:{SPLIT:.}}, where SPLIT is "
            "train, val or test"
        )
    return replace(dataset, splits={root_split: train}, unsplit_paths=frozenset())


def _to_serializable(value: Any) -> Any:
    """Convert `value` to the types that a config file can store, dropping None entries."""
    if isinstance(value, Mapping):
        return {str(key): _to_serializable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | set):
        return [_to_serializable(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def read_classification_dataset(root: str | Path) -> Dataset:
    """Read `root/CLASS/...` or `root/SPLIT/CLASS/...`. Each image gets one box that covers it."""
    root = resolve_existing_path("root", root)
    file_index = FileIndex([root], [root])
    paths = [(image, Path(image).relative_to(root).parts) for image in file_index.images]
    # A class may well be called "train".
    has_splits = all(
        len(parts) > 2 and parse_split_name(parts[0]) for _, parts in paths if len(parts) > 1
    )
    annotations = ParsedAnnotations(problems=file_index.report_unused_files(file_index.images))
    for image, parts in paths:
        if len(parts) == 1:
            annotations.problems.append(Problem(ProblemCode.UNCLASSIFIED_IMAGE, image))
            continue
        try:
            height, width = read_image_header(image).size
        except DataError as error:
            annotations.problems.append(Problem(ProblemCode.UNREADABLE_IMAGE, str(error)))
            continue
        split, class_name = (
            (parse_split_name(parts[0]), parts[1]) if has_splits else (None, parts[0])
        )
        objects = [ObjectRecord(class_name, (0, 0, width, height), "its directory")]
        annotations.records.append(ImageRecord(image, objects, split=split, image=image))
    annotations.class_names = sorted(
        {str(record.objects[0].name) for record in annotations.records}
    )
    if len(annotations.class_names) < 2:
        raise DataError(
            f"{root} needs a directory of images for each of at least two classes; got "
            f"{annotations.class_names}"
        )
    return build_dataset(f"class directories in {root}", annotations)
