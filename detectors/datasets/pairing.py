"""Step 4 of reading: pair each annotation record with its image, for every format.

A record is first matched in its expected directory: the declared path, or the directory parallel to
its annotation file. Otherwise it may match an image with the same stem elsewhere, unless that image
or its directory belongs to other annotations.
"""

import os
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cached_property
from itertools import product

from detectors.datasets.file_index import FileIndex
from detectors.datasets.formats.base import ImageRecord, ParsedAnnotations
from detectors.datasets.paths import (
    SPLIT_ALIASES,
    PathParts,
    find_split_in_name,
    get_directory_key,
    get_file_name,
    get_file_stem,
    get_parent_directory,
    is_within,
    normalize_file_name,
    split_path,
)
from detectors.errors import DataError
from detectors.problems import Problem, ProblemCode

MAX_CANDIDATES = 16
# With at least this many images, all with unique stems, a stem alone identifies an image.
MIN_IMAGES_FOR_STEM_MATCH = 100


def pair_records_with_images(
    annotations: ParsedAnnotations, file_index: FileIndex, *, allow_external_paths: bool
) -> None:
    """Set the `image` of each record in `annotations`; skip and report the records without one.

    With `allow_external_paths`, a declared path that exists is accepted even outside `file_index`.
    """
    resolver = ImageResolver(file_index, annotations, allow_external_paths=allow_external_paths)
    for record in resolver.resolve_images(annotations.records):
        location = record.describe_location()
        if candidates := file_index.find_images_by_stem(_get_image_file_name(record)):
            location += f"; {candidates[0]} belongs to other annotations or another directory"
        annotations.skip_image(Problem(ProblemCode.IMAGE_NOT_FOUND, location))
    annotations.records = _merge_partial_records(
        [record for record in annotations.records if record.image]
    )


class RecordGroup:
    """The records that share an annotation source, a declared image directory and a split.

    Args:
        label_path: the annotation file, or the directory of per-image annotation files.
        declared_directory: the image directory as written in the file; None for per-image files.
        declared_split: the split that the records declare, if any.
        file_index: the dataset's files.
        existing_keys: the `get_directory_key` of each image directory.
    """

    def __init__(
        self,
        label_path: str,
        declared_directory: str | None,
        declared_split: str | None,
        file_index: FileIndex,
        existing_keys: Container[PathParts],
    ) -> None:
        self.records: list[ImageRecord] = []
        self.file_index, self.declared_directory = file_index, declared_directory
        is_per_image = declared_directory is None
        self.label_directory = label_path if is_per_image else get_parent_directory(label_path)
        self.declared_parts = split_path(declared_directory or "")
        label_key = get_directory_key(file_index.get_label_parts(self.label_directory))
        declared_key = get_directory_key(self.declared_parts)
        self.has_bare_file_names = not is_per_image and not declared_key
        file_key = () if is_per_image else get_directory_key([get_file_stem(label_path)])
        split = declared_split or find_split_in_name(" ".join(file_key))
        self.directory_tokens = {*label_key, *declared_key, *file_key, *filter(None, [split])}
        self.split = _find_split_in_key(label_key if is_per_image else declared_key[-1:])
        self.label_split = split or _find_split_in_key(label_key)

        # Candidate keys of the image directory, most specific first. The leading components of a
        # declared path are often stale; if all are, only the annotation file's path is used.
        infixes = [file_key, (split,), ()] if split else [file_key, ()]
        suffixes = [declared_key[start:] for start in range(len(declared_key))]
        keys = [
            (*prefix, *infix, *suffix)
            for prefix, suffix, infix in product((label_key, ()), suffixes, infixes)
        ]
        self.expected_directory_keys = [key for key in keys if key in existing_keys][:1]
        self.is_stale = bool(declared_key) and not self.expected_directory_keys
        if not self.expected_directory_keys:
            keys = [(*label_key, *infix) for infix in infixes]
            self.expected_directory_keys = [key for key in keys if key in existing_keys]

    def resolve_declared_directory(self, *, allow_external_paths: bool) -> str | None:
        """Resolve `declared_directory` against the annotation directory or one of its parents."""
        if not self.declared_directory:
            return None
        bases = [self.label_directory]
        while bases[-1] != self.file_index.label_root and is_within(
            bases[-1], self.file_index.label_root
        ):
            bases.append(get_parent_directory(bases[-1]))
        paths = [
            _join_path(base, self.declared_directory)
            for base in (*bases, self.file_index.image_root)
        ]
        if listed := next(
            (path for path in paths if path in self.file_index.image_directories), None
        ):
            return listed
        return paths[0] if allow_external_paths and os.path.isdir(paths[0]) else None  # noqa: PTH112

    @cached_property
    def directories_with_all_images(self) -> set[str]:
        """The directories that contain an image for every record that has a candidate image."""
        if len(self.records) < 2:
            return set()
        candidates = (
            self.file_index.find_images_by_stem(_get_image_file_name(record))
            for record in self.records
        )
        return set.intersection(
            *({*map(get_parent_directory, images)} for images in candidates if images)
        )


class ImageResolver:
    """Resolve the images of annotation records, or of the lines of split lists.

    Args:
        file_index: the dataset's files.
        annotations: its `error_collector` receives the errors for ambiguous matches.
        allow_external_paths: accept a declared path that exists outside `file_index`.
        labeled_images: for split lists, the annotated images, which are preferred in a tie.
    """

    def __init__(
        self,
        file_index: FileIndex,
        annotations: ParsedAnnotations,
        *,
        allow_external_paths: bool = False,
        labeled_images: Container[str] | None = None,
    ) -> None:
        self.file_index, self.errors = file_index, annotations.error_collector
        self.allow_external_paths, self.labeled_images = allow_external_paths, labeled_images
        self.directory_keys = {
            directory: get_directory_key(file_index.get_image_parts(directory))
            for directory in file_index.image_directories
        }
        self.can_match_by_stem = labeled_images is not None or (
            file_index.has_unique_stems and len(file_index.images) >= MIN_IMAGES_FOR_STEM_MATCH
        )
        self._images_by_token: dict[str, dict[str, list[str]]] = {}

    def resolve_images(self, records: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Set the `image` of each of `records`, and return the records that have none."""
        pending: list[tuple[ImageRecord, RecordGroup]] = []
        for group in self._group_records(records):
            declared_directory = group.resolve_declared_directory(
                allow_external_paths=self.allow_external_paths
            )
            for record in group.records:
                with self.errors:
                    record.image = self._find_direct_match(record, group, declared_directory)
                    if not record.image:
                        pending.append((record, group))
        # Records with a stale declared path but a known image directory are resolved first.
        stale = [
            (record, group)
            for record, group in pending
            if group.is_stale and group.expected_directory_keys
        ]
        self._assign_unclaimed_images(stale, records, allow_fallback=False)
        unresolved = [(record, group) for record, group in pending if not record.image]
        return self._assign_unclaimed_images(unresolved, records, allow_fallback=True)

    def _assign_unclaimed_images(
        self,
        pending: Sequence[tuple[ImageRecord, RecordGroup]],
        records: Sequence[ImageRecord],
        *,
        allow_fallback: bool,
    ) -> list[ImageRecord]:
        """Match `pending` to images that none of `records` has, and return the unmatched records.

        With `allow_fallback`, images outside a group's expected directories are candidates too.
        """
        records_by_image = (
            {record.image: record for record in records if record.image} if pending else {}
        )
        paired_keys = {
            self.directory_keys.get(directory)
            for directory in map(get_parent_directory, records_by_image)
        }
        unmatched = []
        for record, group in pending:
            candidates = [
                image
                for image in self._find_candidate_images(record, group)
                if (image not in records_by_image or records_by_image[image].has_same_boxes(record))
                and (
                    (directory_key := self.directory_keys[get_parent_directory(image)])
                    in group.expected_directory_keys
                    or (
                        allow_fallback
                        and self._is_fallback_allowed(group, directory_key, paired_keys)
                    )
                )
            ]
            with self.errors:
                record.image = self._select_best_candidate(
                    candidates, record, group
                ) or self._resolve_path_hint(record, records_by_image)
                if not record.image:
                    unmatched.append(record)
        return unmatched

    def _group_records(self, records: Sequence[ImageRecord]) -> list[RecordGroup]:
        groups: dict[tuple[str, str | None, str | None], RecordGroup] = {}
        existing_keys = set(self.directory_keys.values())
        for record in records:
            if record.name is None:
                label_path, declared_directory = get_parent_directory(record.label_file), None
            else:
                label_path = record.label_file
                declared_directory = record.name.replace("\\", "/").rpartition("/")[0]
            key = label_path, declared_directory, record.split
            if (group := groups.get(key)) is None:
                group = groups[key] = RecordGroup(*key, self.file_index, existing_keys)
            group.records.append(record)
        return list(groups.values())

    def _find_direct_match(
        self, record: ImageRecord, group: RecordGroup, declared_directory: str | None
    ) -> str:
        """Return the image at the declared path or in an expected directory, or else ""."""
        name = _get_image_file_name(record)
        if declared_directory:
            path = declared_directory + os.sep + name
            is_listed = declared_directory in self.directory_keys
            if path in self.file_index.image_set if is_listed else os.path.isfile(path):  # noqa: PTH113
                return path
        if group.is_stale:
            return ""
        candidates = [
            image
            for image in self._find_candidate_images(record, group)
            if self.directory_keys[get_parent_directory(image)] in group.expected_directory_keys
            and _score_name_match(name, image, record)
        ]
        return self._select_best_candidate(candidates, record, group)

    def _find_candidate_images(self, record: ImageRecord, group: RecordGroup) -> list[str]:
        """Return the image paths whose stem matches the file name in `record`.

        If there are more than `MAX_CANDIDATES`, keep only the paths whose directory shares a token
        with `group`.
        """
        images = self.file_index.find_images_by_stem(name := _get_image_file_name(record))
        if len(images) <= MAX_CANDIDATES:
            return images
        if name not in self._images_by_token:
            self._images_by_token[name] = defaultdict(list)
            for image in images:
                for token in set(self.directory_keys[get_parent_directory(image)]) or [""]:
                    self._images_by_token[name][token].append(image)
        images_by_token = self._images_by_token[name]
        tokens = (
            group.expected_directory_keys[0]
            if group.expected_directory_keys
            else sorted(group.directory_tokens)
        )
        matches = [images_by_token[token] for token in tokens if token in images_by_token]
        return min(matches, key=len) + images_by_token.get("", []) if matches else images

    def _is_fallback_allowed(
        self, group: RecordGroup, directory_key: PathParts, paired_keys: Container[PathParts | None]
    ) -> bool:
        """Return whether `group` may match an image in the unexpected directory `directory_key`."""
        if not directory_key or (group.has_bare_file_names and self.can_match_by_stem):
            return True
        if group.split and _find_split_in_key(directory_key) not in (None, group.split):
            return False
        if directory_key in paired_keys and not group.has_bare_file_names:
            return False
        if not group.expected_directory_keys:
            return True
        depth = min(len(directory_key), len(group.expected_directory_keys[0]))
        # Accept an ancestor or a descendant of the expected directory.
        return directory_key[:depth] == group.expected_directory_keys[0][:depth]

    def _select_best_candidate(
        self, images: Sequence[str], record: ImageRecord, group: RecordGroup
    ) -> str:
        """Return the highest-ranked of `images`, or "" if empty. Raise `DataError` on a tie."""
        if len(images) < 2:
            return images[0] if images else ""
        name = _get_image_file_name(record)

        def rank_candidate(image: str) -> tuple[int, ...]:
            directory = get_parent_directory(image)
            directory_key, parts = self.directory_keys[directory], split_path(directory)
            label_parts = split_path(group.label_directory)
            is_label_directory = directory == group.label_directory
            has_all_images = directory in group.directories_with_all_images
            return (
                directory_key in group.expected_directory_keys,
                _score_name_match(name, image, record),
                is_label_directory and (has_all_images or not group.directories_with_all_images),
                _get_common_prefix_length(parts[::-1], group.declared_parts[::-1]),
                len(group.directory_tokens.intersection(directory_key)),
                group.label_split is not None
                and _find_split_in_key(directory_key) == group.label_split,
                self.labeled_images is not None and image in self.labeled_images,
                has_all_images,
                is_label_directory,
                _get_common_prefix_length(parts, label_parts),
                get_file_name(directory).lower() in ("images", "jpegimages"),
                name in (get_file_name(image), get_file_stem(image)),
                split_path(record.image_path_hint)[-1:] == (get_file_name(image),),
            )

        (score, best), (next_score, second), *_ = sorted(
            ((rank_candidate(image), image) for image in images),
            key=lambda pair: pair[0],
            reverse=True,
        )
        if score == next_score:
            raise DataError(
                f"{record.describe_location()} could describe {best} or {second}; remove or "
                "rename one, or set dataset.images= to the image directory"
            )
        return best

    def _resolve_path_hint(self, record: ImageRecord, records_by_image: Container[str]) -> str:
        """Return the unpaired image at `record.image_path_hint`, as for a renamed file, or ""."""
        path = _join_path(get_parent_directory(record.label_file), record.image_path_hint)
        return path if path in self.file_index.image_set and path not in records_by_image else ""


def _get_image_file_name(record: ImageRecord) -> str:
    if record.name is None:
        return get_file_stem(record.label_file)
    return record.name.replace("\\", "/").rpartition("/")[2]


def _score_name_match(name: str, image: str, record: ImageRecord) -> int:
    """Return 2 if `name` matches `image` in the expected form, 1 in the other form, else 0.

    The forms are stem and file name: `a.png` is a file name, and also the stem of a.png.jpg.
    """
    key, is_stem = normalize_file_name(name), record.name is None or record.name_is_stem
    if key == normalize_file_name(get_file_stem(image)):
        return 2 if is_stem else 1
    if key == normalize_file_name(get_file_name(image)):
        return 1 if is_stem else 2
    return 0


def _join_path(directory: str, declared_directory: str) -> str:
    return os.path.normpath(os.path.join(directory, declared_directory.replace("\\", "/")))  # noqa: PTH118


def _find_split_in_key(directory_key: PathParts) -> str | None:
    """Return the first split name in `directory_key`, ignoring a numeric suffix such as a year."""
    partitions = (token.partition(" ") for token in directory_key)
    return next(
        (
            name
            for name, _, rest in partitions
            if name in SPLIT_ALIASES and not rest.strip("0123456789")
        ),
        None,
    )


def _get_common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    for index, (first_part, second_part) in enumerate(zip(first, second, strict=False)):
        if first_part != second_part:
            return index
    return min(len(first), len(second))


def _merge_partial_records(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Merge the partial records of one file that refer to the same image and directory."""
    first_records: dict[tuple[str, str, str | None], ImageRecord] = {}
    merged = []
    for record in records:
        first = record
        if record.is_partial:
            first = first_records.setdefault(
                (record.image, record.label_file, record.split), record
            )
        if first is not record and _has_compatible_directories(first, record):
            first.objects += record.objects
        else:
            merged.append(record)
    return merged


def _has_compatible_directories(*records: ImageRecord) -> bool:
    """Return whether the declared directory of one of two `records` is a suffix of the other's."""
    first, second = (
        get_directory_key(split_path(record.name or "")[:-1])[::-1] for record in records
    )
    return _get_common_prefix_length(first, second) == min(len(first), len(second))
