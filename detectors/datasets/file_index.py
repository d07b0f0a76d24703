"""Step 1 of reading: list the files of a dataset once, and track which of them are used."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from detectors.datasets.parsing import read_file_prefix
from detectors.datasets.paths import (
    PathParts,
    get_file_name,
    get_file_stem,
    get_parent_directory,
    is_within,
    normalize_file_name,
)
from detectors.io.image import IMAGE_SUFFIXES
from detectors.io.walk import walk_dataset
from detectors.problems import Problem, ProblemCode

LABEL_SUFFIXES = ".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".yaml", ".yml"
UNSUPPORTED_IMAGE_SUFFIXES = ".dcm", ".dng", ".cr2", ".nef", ".arw", ".jp2", ".jxl", ".ppm", ".pgm"
MASK_DIRECTORIES = "SegmentationClass", "SegmentationObject"  # VOC's, named like its images
README_PATTERN = re.compile(r"readme|licen[sc]e", re.IGNORECASE)
LABEL_DIRECTORY_PATTERN = re.compile(r"label|annotation", re.IGNORECASE)
METADATA_FILE_PATTERN = re.compile(
    r"(?:classes|names|labels|train|val|valid|test)\.txt$", re.IGNORECASE
)
UPLOAD_PREFIX_PATTERN = re.compile(r"[0-9a-f]{8}(?:-|__)")  # Label Studio adds it to file names
# The output directories of Ultralytics and YOLOv5, which hold predictions in YOLO format.
PREDICTION_DIRECTORY_PATTERN = re.compile(
    r"[/\\]runs[/\\](?:(?:detect|segment|pose|obb)[/\\][^/\\]+|(?:train|val|test)[/\\]exp\d*)"
    r"(?![^/\\])"
)
MAX_CACHED_PREFIXES = 256
SNIFFED_FILE_COUNT = 50  # per directory of per-image annotation files


class FileIndex:
    """The image files under `images` and the other files under `labels`, which may be equal.

    Attributes:
        image_root, label_root: the common parent directory of `images` and of `labels`.
        columns: the value of `dataset.columns`.
        used_files: the files, other than images, that have been parsed.
    """

    def __init__(
        self, images: Sequence[Path], labels: Sequence[Path], columns: Sequence[str] | None = None
    ) -> None:
        self.image_root = os.path.commonpath(images)
        self.label_root = os.path.commonpath(
            [path if path.is_dir() else path.parent for path in labels]
        )
        self.columns = columns
        roots = dict.fromkeys([*images, *labels])
        self.root_directories = [root for root in roots if root.is_dir()]
        self.images: list[str] = []
        self.used_files: set[str] = set()
        self._read_prefix = lru_cache(MAX_CACHED_PREFIXES)(read_file_prefix)  # shared by formats
        self._walk_problems: list[Problem] = []
        self._files_by_suffix: defaultdict[str, list[str]] = defaultdict(list)
        self._images_by_stem: defaultdict[str, list[str]] = defaultdict(list)
        self._partitions_by_suffix: dict[str, tuple[list[str], list[str]]] = {}
        for root in roots:
            self._index_tree(root, with_images=root in images, with_labels=root in labels)
        self.image_set = set(self.images)
        self.image_directories = {get_parent_directory(image) for image in self.images}

    def _index_tree(self, root: Path, *, with_images: bool, with_labels: bool) -> None:
        """Index the images, the other files, or both under `root`, which may be a single file."""
        listings = (
            walk_dataset(root, self._walk_problems)
            if root.is_dir()
            else [(str(root.parent), [root.name])]
        )
        for directory, names in listings:
            if get_file_name(directory) in MASK_DIRECTORIES:
                self._walk_problems.append(Problem(ProblemCode.MASK_DIRECTORY, directory))
                continue
            run = PREDICTION_DIRECTORY_PATTERN.search(directory)
            if run and run.end() > len(str(root)):  # unless the user selected it as the root
                if run.end() == len(directory):
                    self._walk_problems.append(Problem(ProblemCode.FOREIGN_OUTPUT, directory))
                continue
            for name in names:
                stem, _, suffix = name.rpartition(".")
                path = directory + os.sep + name
                if (suffix := f".{suffix.lower()}") not in IMAGE_SUFFIXES:
                    if with_labels or suffix in UNSUPPORTED_IMAGE_SUFFIXES:
                        self._files_by_suffix[suffix].append(path)
                elif with_images:
                    self.images.append(path)
                    self._images_by_stem[normalize_file_name(stem)].append(path)

    def list_files(self, *suffixes: str) -> list[str]:
        """Return the paths of the non-image files with one of the lower-case `suffixes`."""
        return [path for suffix in suffixes for path in self._files_by_suffix[suffix]]

    def find_files_by_content(
        self, predicate: Callable[[bytes], object], *suffixes: str, per_image: bool = False
    ) -> list[str]:
        """Return the files with one of `suffixes` whose first bytes satisfy `predicate`.

        Files that have the stem of an image are only sampled, and accepted per directory, if there
        are many or if `per_image` is true.
        """
        matches = []
        for suffix in suffixes:
            paired, unpaired = self._partition_by_image_stem(suffix)
            if per_image or len(paired) > 4 * SNIFFED_FILE_COUNT:
                matches += self._filter_by_directory_sample(paired, predicate)
            else:
                unpaired = sorted(paired + unpaired)
            matches += [path for path in unpaired if predicate(self._read_prefix(path))]
        return matches

    def find_fixed_column_files(self, row_pattern: re.Pattern[bytes]) -> list[str]:
        """Return the per-image text files with a `row_pattern`; none if `columns` is explicit."""
        if self.columns:
            return []
        return self.find_files_by_content(row_pattern.search, ".txt", per_image=True)

    def _filter_by_directory_sample(
        self, paths: Sequence[str], predicate: Callable[[bytes], object]
    ) -> list[str]:
        """Return `paths` without the directories whose sampled files all fail `predicate`.

        Captions and calibration files have image stems too. A label or image directory is kept, so
        that its invalid files are reported. The result is empty if no sample passes.
        """
        paths_by_directory = defaultdict(list)
        for path in paths:
            paths_by_directory[get_parent_directory(path)].append(path)
        matches, has_match = [], False
        for directory, files in paths_by_directory.items():
            prefixes = islice(
                filter(bytes.strip, map(self._read_prefix, files)), SNIFFED_FILE_COUNT
            )
            results = {bool(predicate(text)) for text in prefixes}
            has_match = has_match or True in results
            is_label_directory = LABEL_DIRECTORY_PATTERN.search(directory, len(self.label_root))
            if results != {False} or is_label_directory or directory in self.image_directories:
                matches += [path for path in files if not _is_metadata_file(path, predicate)]
        return matches if has_match else []

    def _partition_by_image_stem(self, suffix: str) -> tuple[list[str], list[str]]:
        """Return the files with `suffix` that have the stem of an image, and the remaining ones."""
        if suffix not in self._partitions_by_suffix:
            paired, unpaired = self._partitions_by_suffix[suffix] = [], []
            for path in self._files_by_suffix[suffix]:
                (paired if self.find_images_by_stem(get_file_stem(path)) else unpaired).append(path)
        return self._partitions_by_suffix[suffix]

    def find_images_by_stem(self, name: str) -> list[str]:
        """Return the images, in any directory and with any suffix, that `name` can refer to."""
        key = normalize_file_name(name)
        stem, _, suffix = key.rpartition(".")
        matches = self._images_by_stem.get(key, [])
        if f".{suffix}" in IMAGE_SUFFIXES and (stem_matches := self._images_by_stem.get(stem)):
            return matches + stem_matches if matches else stem_matches
        if matches:
            return matches
        if prefix := UPLOAD_PREFIX_PATTERN.match(key):
            upload_name = key[prefix.end() :]
            return self.find_images_by_stem(upload_name) or self._find_renamed_upload(upload_name)
        return self.find_images_by_stem(unquoted) if (unquoted := unquote(key)) != key else []

    def _find_renamed_upload(self, name: str) -> list[str]:
        """Return the images that Django's `get_valid_filename` would rename to `name`."""
        images = self._images_by_upload_stem
        return images.get(name) or images.get(name.rpartition(".")[0], [])

    @cached_property
    def _images_by_upload_stem(self) -> dict[str, list[str]]:
        images_by_stem: defaultdict[str, list[str]] = defaultdict(list)
        for stem, images in self._images_by_stem.items():
            images_by_stem[re.sub(r"[^-\w.]", "", stem.strip().replace(" ", "_"))] += images
        return images_by_stem

    @property
    def has_unique_stems(self) -> bool:
        """Whether no two images have the same stem."""
        return len(self._images_by_stem) == len(self.images)

    def get_image_parts(self, directory: str) -> PathParts:
        """Return the components of `directory` relative to `image_root`."""
        return _get_relative_parts(directory, self.image_root)

    def get_label_parts(self, directory: str) -> PathParts:
        """Return the components of `directory` relative to `label_root`."""
        return _get_relative_parts(directory, self.label_root)

    def report_unused_files(self, images_with_labels: Iterable[str]) -> list[Problem]:
        """Return a problem for each skipped path, unlabeled image and unparsed annotation file."""
        labeled_images = set(images_with_labels)
        unread = (path for path in self.list_files(*LABEL_SUFFIXES) if path not in self.used_files)
        paths_by_code = {
            ProblemCode.UNLABELED_IMAGE: (
                path for path in self.images if path not in labeled_images
            ),
            ProblemCode.UNSUPPORTED_IMAGE: self.list_files(*UNSUPPORTED_IMAGE_SUFFIXES),
            ProblemCode.UNREAD_FILE: (
                path for path in unread if not README_PATTERN.match(get_file_name(path))
            ),
        }
        problems = list(self._walk_problems)
        for code, paths in paths_by_code.items():
            problems += [Problem(code, path) for path in paths]
        return problems


def _is_metadata_file(path: str, predicate: Callable[[bytes], object]) -> bool:
    """Return whether `path` is a class or split list whose stem happens to be an image's."""
    if not METADATA_FILE_PATTERN.search(path, len(path) - 16):
        return False
    return bool((text := read_file_prefix(path)).strip()) and not predicate(text)


def _get_relative_parts(directory: str, root: str) -> PathParts:
    return Path(directory[len(root) :].lstrip(os.sep)).parts if is_within(directory, root) else ()
