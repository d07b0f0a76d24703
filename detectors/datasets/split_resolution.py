"""Assign each record to a split, for every annotation format.

In order of precedence: `dataset.splits`, a data.yaml or obj.data, split lists, and the names of
annotation files and directories.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from detectors.datasets.dataset import SPLITS
from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import ImageRecord, ParsedAnnotations
from detectors.datasets.metadata import DatasetDescriptor
from detectors.datasets.pairing import ImageResolver
from detectors.datasets.parsing import read_file_prefix, read_lines
from detectors.datasets.paths import (
    AMBIGUOUS_SPLIT,
    SPLIT_ALIASES,
    find_split_in_name,
    get_file_name,
    get_file_stem,
    get_parent_directory,
    infer_directory_splits,
    is_within,
    iter_ancestors,
    normalize_file_name,
    parse_split_name,
    split_path,
)
from detectors.errors import DataError
from detectors.problems import Problem, ProblemCode

ImagesBySplit = dict[str, list[str]]
# After an image, Paddle's lists have its label file, and VOC's per-class lists have 1, 0 or -1.
LINE_SUFFIX_PATTERN = re.compile(r"\s+(?:\S+\.(?:xml|json|txt)|-?[01])$|\s+#.*", re.IGNORECASE)
SNIFFED_LINE_COUNT = 20  # lines that are read to detect an image list


class SplitResolver:
    """Set the `split` of each record. An image that is listed in two splits gets a record in each.

    Args:
        annotations: the paired records, which are modified in place.
        file_index: the dataset's files.
        implies_background: whether a listed image without an annotation file is a background image.
    """

    def __init__(
        self, annotations: ParsedAnnotations, file_index: FileIndex, *, implies_background: bool
    ) -> None:
        self.annotations, self.file_index = annotations, file_index
        self.implies_background = implies_background
        self.sources: list[str] = []
        self.assigned_records: list[ImageRecord] = []
        self.ambiguous_images: set[str] = set()
        # The records that no split source has assigned yet, by annotation directory.
        self.pending_records: defaultdict[str, list[ImageRecord]] = defaultdict(list)
        for record in annotations.records:
            self.pending_records[get_parent_directory(record.label_file)].append(record)
        self.scopes = {
            parent for directory in self.pending_records for parent in iter_ancestors(directory)
        }
        self.labeled_images = {record.image for record in annotations.records}
        self.files_have_splits = any(
            record.split or (record.name and find_split_in_name(get_file_stem(record.label_file)))
            for record in annotations.records
        )

    def assign_splits(
        self,
        explicit_splits: Mapping[str, Sequence[Path]],
        root_descriptor: DatasetDescriptor | None,
        descriptors: Sequence[DatasetDescriptor],
    ) -> None:
        """Assign the splits from the source with the highest precedence.

        Args:
            explicit_splits: the resolved paths in `dataset.splits`.
            root_descriptor: the descriptor that `dataset.root` selects, if any.
            descriptors: all descriptors of the dataset.
        """
        self._infer_splits_from_paths()
        if explicit_splits:
            images_by_split = {
                split: [image for path in paths for image in self._list_images_at(str(path))]
                for split, paths in explicit_splits.items()
            }
            self._assign_records(
                self._pop_pending_records(""), images_by_split, "dataset.splits", is_exhaustive=True
            )
        else:
            # A descriptor above dataset.labels also covers annotations that were not requested.
            local_descriptors = [
                descriptor
                for descriptor in descriptors
                if is_within(descriptor.file, self.file_index.label_root)
            ]
            self._apply_descriptors(
                [
                    descriptor
                    for descriptor in ([root_descriptor] if root_descriptor else local_descriptors)
                    if descriptor.splits
                ],
                bool(root_descriptor),
            )
            if not self.files_have_splits:
                self._apply_split_lists()
        remaining = self._pop_pending_records("")
        if image := next(
            (record.image for record in remaining if record.image in self.ambiguous_images), None
        ):
            self.annotations.error_collector.append(
                f"the directory of {image} may name a held-out split or a class. Set "
                "'dataset.splits={train:[DIRECTORY,...],val:[DIRECTORY,...]}', or "
                "'dataset.splits={train:.}' if no directory is a split"
            )
        if any(record.split for record in remaining):
            self.sources.append("the annotation files and directory names")
        self.annotations.records = self.assigned_records + remaining
        if len(self.sources) > 2:
            self.sources[2:] = [f"{len(self.sources) - 2:,} more"]
        if self.sources:
            self.annotations.decisions.append(f"splits from {' and '.join(self.sources)}")

    def _infer_splits_from_paths(self) -> None:
        """Set the default split of each record from its annotation path and image path."""
        records = self.annotations.records
        label_parts = {path: self.file_index.get_label_parts(path) for path in self.pending_records}
        image_directories = {get_parent_directory(record.image) for record in records}
        image_parts = {path: self.file_index.get_image_parts(path) for path in image_directories}
        label_splits = infer_directory_splits(label_parts.values())
        image_splits = infer_directory_splits(image_parts.values())
        for record in records:
            # The name of a per-image annotation file does not indicate a split.
            stem = get_file_stem(record.label_file) if record.name else ""
            stem = "" if stem == get_file_stem(record.image) else stem
            candidates = (
                record.split,
                parse_split_name(stem),
                label_splits[label_parts[get_parent_directory(record.label_file)]],
                find_split_in_name(stem),
                image_splits[image_parts[get_parent_directory(record.image)]],
            )
            record.split = next((split for split in candidates if split in SPLITS), None)
            if (
                not record.split
                and AMBIGUOUS_SPLIT in candidates
                and not self._is_in_class_directory(record.image)
            ):
                self.ambiguous_images.add(record.image)

    def _is_in_class_directory(self, image: str) -> bool:
        """Return whether each directory of `image` that names a split has a class's name."""
        parts = self.file_index.get_image_parts(get_parent_directory(image))
        names = {normalize_file_name(part) for part in parts if find_split_in_name(part)}
        return bool(names) and names <= set(map(normalize_file_name, self.annotations.class_names))

    def _apply_descriptors(
        self, descriptors: Sequence[DatasetDescriptor], is_explicit: bool
    ) -> None:
        """Assign the splits of each descriptor to the records in its scope, innermost first."""
        sources_by_scope = defaultdict(list)
        for descriptor in descriptors:
            sources_by_scope[self._find_scope(descriptor.directory)].append(descriptor)
        for scope in sorted(sources_by_scope, key=len, reverse=True):
            # A descriptor in the scope directory overrides those in its subdirectories.
            group = [
                descriptor
                for descriptor in sources_by_scope[scope]
                if descriptor.directory == scope
            ] or sources_by_scope[scope]
            splits_by_source = {
                descriptor.file: self._list_descriptor_images(descriptor) for descriptor in group
            }
            source, images_by_split = _require_consistent_splits(
                splits_by_source, "choose with dataset.root=FILE"
            )
            if not any(images_by_split.values()):
                continue
            self._apply_split_source(
                self._pop_pending_records(scope), images_by_split, source, is_explicit=is_explicit
            )

    def _apply_split_source(
        self,
        records: list[ImageRecord],
        images_by_split: ImagesBySplit,
        source: str,
        *,
        is_explicit: bool,
    ) -> None:
        """Assign `records` to the splits that `source` lists.

        A list may be stale, so omitted images count against `dataset.max_left_out` unless the user
        selected the source (`is_explicit`).
        """
        unlisted = self._assign_records(records, images_by_split, source)
        empty = [split for split in ("train", "val") if images_by_split.get(split) == []]
        if empty and unlisted:
            raise DataError(
                f"{source}: its {empty[0]} path contains no image, and {unlisted[0].image} is in "
                "none of its splits; correct the path, or set dataset.splits="
            )
        if not is_explicit:
            self.annotations.skipped_image_count += _count_omitted_images(unlisted, images_by_split)

    def _list_descriptor_images(self, descriptor: DatasetDescriptor) -> ImagesBySplit:
        images_by_split: ImagesBySplit = {}
        first_keys: dict[str, str] = {}
        for key, entries in descriptor.splits.items():
            split, images = SPLIT_ALIASES[key.lower()], []
            for entry in entries:
                if path := self._resolve_descriptor_path(entry, descriptor):
                    images += self._list_images_at(path)
                else:
                    location = f"{descriptor.file} ({split}: {entry})"
                    self.annotations.problems.append(Problem(ProblemCode.PATH_NOT_FOUND, location))
            if images and images_by_split.get(split) and set(images) != set(images_by_split[split]):
                raise DataError(
                    f"{descriptor.file}: the keys {first_keys[split]!r} and {key!r} list "
                    f"different {split} images. Remove one of them, or set dataset.splits="
                )
            if not images_by_split.get(split):
                images_by_split[split], first_keys[split] = images, key
        return images_by_split

    def _resolve_descriptor_path(self, entry: str, descriptor: DatasetDescriptor) -> str | None:
        """Resolve `entry` as written, or else to the one path with the longest common suffix."""
        known_paths = {
            *self.file_index.list_files(".txt", ".json", ".csv", ".xml"),
            self.file_index.image_root,
        }
        parents = {
            path
            for directory in self.file_index.image_directories
            for path in iter_ancestors(directory)
        }
        known_paths.update(path for path in parents if is_within(path, self.file_index.image_root))
        if (exact := descriptor.resolve_path(entry)) and (
            str(exact) in known_paths or str(exact) in self.file_index.image_set
        ):
            return str(exact)
        parts = split_path(normalize_file_name(entry))
        suffix = entry.rpartition(".")[2].lower()
        candidates = (
            known_paths
            if suffix in ("txt", "json", "csv", "xml")
            else known_paths - {*self.annotations.files}
        )
        keys = {path: normalize_file_name(path) for path in candidates}
        for start in range(len(parts)):
            path_suffix = os.sep + os.sep.join(parts[start:])  # noqa: PTH118
            matches = sorted(path for path, key in keys.items() if key.endswith(path_suffix))
            matches = [
                path
                for path in matches
                if keys[path] == normalize_file_name(descriptor.directory) + path_suffix
            ] or matches
            if len(matches) == 1:
                return matches[0]
            if matches and not start:
                raise DataError(
                    f"{descriptor.file}: {entry} could mean {matches[0]} or {matches[1]}; "
                    "correct it"
                )
            if matches or parse_split_name(parts[start]):  # a shorter suffix fits any split
                break
        return None

    def _apply_split_lists(self) -> None:
        """Assign the pending records by image lists such as train.txt, innermost scope first."""
        if not self.pending_records:
            return
        lists_by_directory = defaultdict(list)
        for path in self.file_index.list_files(".txt"):
            if path not in self.file_index.used_files and self._is_split_list(path):
                lists_by_directory[get_parent_directory(path)].append(path)
        sources_by_scope: defaultdict[str, dict[str, ImagesBySplit]] = defaultdict(dict)
        for directory, paths in lists_by_directory.items():
            self.file_index.used_files.update(paths)
            # VOC's other lists are for segmentation, layout and actions.
            if (
                get_file_name(get_parent_directory(directory)).lower() != "imagesets"
                or get_file_name(directory).lower() == "main"
            ):
                lists = _select_split_lists(paths)
                sources_by_scope[self._find_scope(directory)][lists[0]] = self._read_split_lists(
                    lists
                )
        for scope in sorted(sources_by_scope, key=len, reverse=True):
            source, images_by_split = _require_consistent_splits(
                sources_by_scope[scope], "choose with dataset.splits="
            )
            if any(images_by_split.values()) and (records := self._pop_pending_records(scope)):
                self._apply_split_source(
                    records, images_by_split, f"the lists beside {source}", is_explicit=False
                )

    def _is_split_list(self, path: str) -> bool:
        if not _get_list_split(path):
            return False
        lines = (
            read_file_prefix(path)
            .decode("utf-8-sig", errors="replace")
            .splitlines()[:SNIFFED_LINE_COUNT]
        )
        names = (split_path(self._parse_list_line(line.strip()))[-1:] for line in lines)
        has_standard_name = get_file_stem(path).lower() in (
            "train",
            "val",
            "valid",
            "trainval",
            "test",
        )
        return has_standard_name or any(
            name and self.file_index.find_images_by_stem(name[0]) for name in names
        )

    def _read_split_lists(self, lists: Sequence[str]) -> ImagesBySplit:
        images_by_split: ImagesBySplit = defaultdict(list)
        for path in lists:
            if read_lines(path):  # tools write empty lists for the splits that they lack
                images_by_split[str(_get_list_split(path))] += self._list_images_at(path)
        if any(map(_is_trainval, lists)):
            held_out = set(images_by_split.get("val", []))
            images_by_split["train"] = [
                image for image in images_by_split["train"] if image not in held_out
            ]
        return dict(images_by_split)

    def _list_images_at(self, path: str) -> list[str]:
        """Return the images at `path`: an image, a directory, an annotation file or a list."""
        if path in self.file_index.image_set:
            return [path]
        if Path(path).is_dir():
            images = [image for image in self.file_index.images if is_within(image, path)]
            return images or [
                record.image
                for record in self.annotations.records
                if is_within(record.label_file, path)
            ]
        if path in self.annotations.files:
            return [
                record.image for record in self.annotations.records if record.label_file == path
            ]
        self.file_index.used_files.add(path)
        has_stems = _is_in_image_sets(path)
        lines = [
            ImageRecord(
                path, [], self._parse_list_line(line), f"line {number}", name_is_stem=has_stems
            )
            for number, line in read_lines(path)
        ]
        resolver = ImageResolver(
            self.file_index, self.annotations, labeled_images=self.labeled_images
        )
        self.annotations.problems += [
            Problem(ProblemCode.LISTED_IMAGE_NOT_FOUND, line.describe_location())
            for line in resolver.resolve_images(lines)
        ]
        return [line.image for line in lines if line.image]

    def _parse_list_line(self, line: str) -> str:
        """Return the image path in `line`, without quotes and `LINE_SUFFIX_PATTERN`."""
        if (
            line_suffix := LINE_SUFFIX_PATTERN.search(line)
        ) and not self.file_index.find_images_by_stem(get_file_name(line)):
            line = line[: line_suffix.start()]
        return line.strip('"')

    def _find_scope(self, directory: str) -> str:
        """Return the nearest of `directory` and its parents that has annotation files below it."""
        return next((parent for parent in iter_ancestors(directory) if parent in self.scopes), "")

    def _pop_pending_records(self, scope: str) -> list[ImageRecord]:
        """Remove and return the pending records below `scope`; all of them if `scope` is ""."""
        directories = [
            directory
            for directory in self.pending_records
            if not scope or is_within(directory, scope)
        ]
        return [
            record for directory in directories for record in self.pending_records.pop(directory)
        ]

    def _assign_records(
        self,
        records: list[ImageRecord],
        images_by_split: ImagesBySplit,
        source: str,
        *,
        is_exhaustive: bool = False,
    ) -> list[ImageRecord]:
        """Assign `records` to `images_by_split`, and return those that are in no split.

        Unless `is_exhaustive`, a record keeps an inferred split for which `source` lists nothing.
        """
        self.sources.append(source)
        by_image = defaultdict(list)
        for record in records:
            by_image[record.image].append(record)
        listed: set[str] = set()
        for split in SPLITS:
            images = dict.fromkeys(images_by_split.get(split, []))
            has_labels = any(image in by_image for image in images)
            for image in images:
                for record in by_image.get(image, []):
                    self.assigned_records.append(replace(record) if image in listed else record)
                    self.assigned_records[-1].split = split
                if image not in self.labeled_images and self.implies_background and has_labels:
                    self.assigned_records.append(
                        ImageRecord("", [], split=split, image=image, is_implicit_background=True)
                    )
            listed.update(images)
        unlisted = []
        for record in (record for record in records if record.image not in listed):
            # A split that `source` omits may still be inferred from a directory name.
            if record.split and not images_by_split.get(record.split) and not is_exhaustive:
                self.assigned_records.append(record)
            elif "train" not in images_by_split:
                self.assigned_records.append(replace(record, split="train"))
            elif not record.is_implicit_background:
                unlisted.append(record)
        self.annotations.problems += [
            Problem(ProblemCode.UNLISTED_IMAGE, record.image) for record in unlisted
        ]
        return unlisted


def _count_omitted_images(unlisted: Sequence[ImageRecord], images_by_split: ImagesBySplit) -> int:
    """Count the `unlisted` records, except those of a separate copy of the listed images.

    A copy is in a directory without listed images, and has the stem and file size of a listed one.
    """
    if not unlisted:
        return 0

    def get_signature(image: str) -> tuple[str, int]:
        return get_file_stem(image), Path(image).stat().st_size if Path(image).is_file() else -1

    listed = {image for images in images_by_split.values() for image in images}
    directories = set(map(get_parent_directory, listed))
    stems = {get_file_stem(record.image) for record in unlisted}
    signatures = {get_signature(image) for image in listed if get_file_stem(image) in stems}
    return sum(
        get_parent_directory(record.image) in directories
        or get_signature(record.image) not in signatures
        for record in unlisted
    )


def _select_split_lists(paths: Sequence[str]) -> list[str]:
    """Select among one directory's lists: those named only by split, else per-class or per-year."""
    lists = [path for path in paths if _is_named_after_split(path)] or list(paths)
    if any(_get_list_split(path) == "train" and not _is_trainval(path) for path in lists):
        lists = [path for path in lists if not _is_trainval(path)]
    lists.sort(key=lambda path: SPLITS.index(str(_get_list_split(path))))
    if not _is_in_image_sets(lists[0]):
        for first, second in pairwise(lists):
            if (split := _get_list_split(first)) == _get_list_split(second):
                raise DataError(
                    f"{first} and {second} both list {split} images; choose with dataset.splits="
                )
    return lists


def _is_in_image_sets(path: str) -> bool:
    """Return whether `path` is in VOC's ImageSets directory or a direct subdirectory of it."""
    return "imagesets" in map(str.lower, Path(path).parts[-3:-1])


def _get_list_name(path: str) -> str:
    """Return the stem of `path` without VOC's class prefix, since a class may be called `train`."""
    return (
        get_file_stem(path).rpartition("_")[2] if _is_in_image_sets(path) else get_file_stem(path)
    )


def _is_named_after_split(path: str) -> bool:
    return _get_list_name(path) == get_file_stem(path) and bool(
        parse_split_name(get_file_stem(path))
    )


def _get_list_split(path: str) -> str | None:
    return find_split_in_name(_get_list_name(path))


def _is_trainval(path: str) -> bool:
    return bool(re.search(r"train[\W_]?val", _get_list_name(path).lower()))


def _require_consistent_splits(
    splits_by_source: Mapping[str, ImagesBySplit], fix: str
) -> tuple[str, ImagesBySplit]:
    """Return the first source and its splits. Raise `DataError` with `fix` if another differs."""
    (source, images_by_split), *others = splits_by_source.items()
    for other, other_splits in others:
        if any(
            {*images_by_split.get(split, [])} != {*other_splits.get(split, [])} for split in SPLITS
        ):
            raise DataError(f"{source} and {other} define different splits; {fix}")
    return source, images_by_split
