"""The directory walker and ignore list, with the file listings for training and prediction."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from detectors.errors import DataError
from detectors.files import (
    OUTPUT_MARKER_FILE,
    find_output_names,
    get_natural_sort_key,
    is_output_directory,
)
from detectors.io.image import IMAGE_SUFFIXES
from detectors.io.multiframe import count_pages
from detectors.output import MANIFEST_FILE, read_manifest
from detectors.problems import Problem, ProblemCode

# What operating systems, file servers and this package put beside a user's files. Never reported.
IGNORED_NAMES = frozenset({"__MACOSX", "@eaDir", "__pycache__", "Thumbs.db", "desktop.ini"})
IGNORED_PREFIXES = ("._", ".DS_Store", ".detectors-")
# Media is detected by content, but a file with one of these suffixes is a failure if unreadable.
MEDIA_SUFFIXES = IMAGE_SUFFIXES | {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp"),
    *(".mts", ".m2ts", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl"),
    *(".jp2", ".ppm", ".pgm", ".exr", ".dcm"),
}
TEXT_SUFFIXES = frozenset({".txt", ".xml", ".json", ".jsonl", ".csv", ".yaml"})  # never opened
MAX_LISTED_PATHS = 5  # per skip reason


class SkipReason(StrEnum):
    """Why a path is skipped. The value is the text that is displayed."""

    HIDDEN = "hidden"
    OUTPUT = "written by detectors"
    SYMLINK_CYCLE = "symlink cycle"
    NOT_MEDIA = "not an image or a video"
    UNMATCHED_DIRECTORY = "a directory that the pattern does not enter"


class DirectoryListing(NamedTuple):
    """One directory of a walk. As with `os.walk`, edit `subdirectories` in place to prune it."""

    directory: str
    subdirectories: list[str]
    file_names: list[str]
    all_names: set[str]  # including the hidden and ignored ones


def walk_directory(
    root: Path,
    *,
    is_output: Callable[[Path, set[str]], bool],
    on_skip: Callable[[SkipReason, Path], None],
    on_error: Callable[[OSError], None],
) -> Iterator[DirectoryListing]:
    """Yield `root` and each directory below it, top-down in sorted order, following symlinks.

    Args:
        root: the directory to walk.
        is_output: given a subdirectory and the names in it, returns whether to skip it as output.
        on_skip: called for each hidden path, symlink cycle and output directory.
        on_error: called for each directory that cannot be listed.
    """

    def select_names(directory: str, names: list[str]) -> list[str]:
        selected = []
        for name in sorted(names):
            if name[0] != "." and name not in IGNORED_NAMES:
                selected.append(name)
            elif not _is_ignored(name):
                on_skip(SkipReason.HIDDEN, Path(directory, name))
        return selected

    for directory, subdirectories, file_names in os.walk(root, onerror=on_error, followlinks=True):
        path, all_names = Path(directory), {*subdirectories, *file_names}
        if path != root and (reason := _get_skip_reason(path, all_names, is_output)):
            on_skip(reason, path)
            subdirectories.clear()
            continue
        file_names = select_names(directory, file_names)
        subdirectories[:] = select_names(directory, subdirectories)
        yield DirectoryListing(directory, subdirectories, file_names, all_names)


def _is_ignored(name: str) -> bool:
    return name in IGNORED_NAMES or name.startswith(IGNORED_PREFIXES)


def _get_skip_reason(
    directory: Path, names: set[str], is_output: Callable[[Path, set[str]], bool]
) -> SkipReason | None:
    """Return why `directory`, which contains `names`, is not entered, or None if it is."""
    if directory.name[0] == "." and directory.name != "..":
        return SkipReason.HIDDEN
    if directory.is_symlink() and any(map(directory.samefile, directory.absolute().parents)):
        return SkipReason.SYMLINK_CYCLE
    return SkipReason.OUTPUT if is_output(directory, names) else None


def walk_dataset(root: Path, problems: list[Problem]) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory of the dataset at `root` with its sorted file names.

    Unreadable directories and this package's outputs are appended to `problems`. If `root` itself
    is a prediction output, its `labels` directory is read, but not its reports and rendered images.
    """
    predicted_labels = None

    def is_output(directory: Path, names: set[str]) -> bool:
        return directory != predicted_labels and is_output_directory(directory, names)

    def report_skip(reason: SkipReason, path: Path) -> None:
        if reason is SkipReason.OUTPUT:
            problems.append(Problem(ProblemCode.OUTPUT_FILE, str(path)))

    def report_error(error: OSError) -> None:
        location = f"{error.filename} ({error.strerror})"
        problems.append(Problem(ProblemCode.UNREADABLE_DIRECTORY, location))

    for directory, subdirectories, file_names, all_names in walk_directory(
        root, is_output=is_output, on_skip=report_skip, on_error=report_error
    ):
        if directory == str(root) and is_output_directory(root, all_names - {OUTPUT_MARKER_FILE}):
            predicted_labels = root / "labels"
        output_names = find_output_names(all_names)
        for name in sorted(output_names):
            report_skip(SkipReason.OUTPUT, Path(directory, name))
        subdirectories[:] = [name for name in subdirectories if name not in output_names]
        yield directory, [name for name in file_names if name not in output_names]


def list_files(root: Path) -> Iterator[Path]:
    """Yield the path of each file that `walk_dataset` lists under `root`."""
    for directory, file_names in walk_dataset(root, []):
        yield from (Path(directory, name) for name in file_names)


@dataclass
class MediaListing:
    """The image and video files of a prediction source, and the paths that were skipped."""

    root: Path  # output paths mirror the input paths relative to this directory
    files: list[Path] = field(default_factory=list)
    skipped_paths: dict[SkipReason, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def describe_skipped_paths(self) -> list[str]:
        """Return one line per skip reason, with example paths that cover the file suffixes."""
        lines = []
        for reason, paths in self.skipped_paths.items():
            first_by_suffix = {path.suffix.lower(): path for path in reversed(paths)}
            candidates = dict.fromkeys([*first_by_suffix.values(), *paths[:MAX_LISTED_PATHS]])
            examples = sorted(list(candidates)[: 2 * MAX_LISTED_PATHS])
            names = [os.path.relpath(path, self.root) for path in examples]
            if len(paths) > len(examples):
                names.append("...")
            lines.append(f"Skipped {len(paths):,} ({reason}): {', '.join(names)}")
        return lines

    def add_file(self, path: Path) -> None:
        """Add `path` to `files` if it is an image or a video, and else to `skipped_paths`."""
        if _is_media(path):
            self.files.append(path)
        else:
            self.skip_path(SkipReason.NOT_MEDIA, path)

    def skip_path(self, reason: SkipReason, path: Path) -> None:
        """Record that `path` is skipped for `reason`."""
        self.skipped_paths[reason].append(path)


def list_media(source: str | os.PathLike[str]) -> MediaListing:
    """List the images and videos of `source`: a file, a directory tree or a glob pattern.

    Files are in natural order within each directory, so numbered frames are in sequence.
    This package's outputs are skipped. Raises `DataError` if there is no image or video.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        listing = _list_directory_media(path)
    elif os.path.lexists(path):
        return MediaListing(path.parent, [path])
    elif glob.has_magic(str(path)):
        listing = _list_glob_media(path)
    else:
        raise DataError(f"source: {path} does not exist; check the path")
    if not listing.files:
        lines = [f"source: {path} holds no images or videos", *listing.describe_skipped_paths()]
        raise DataError("\n".join(lines))
    listing.files.sort(key=_get_path_sort_key)
    return listing


def _get_path_sort_key(path: Path) -> tuple[list[list[int | str]], list[int | str]]:
    return [get_natural_sort_key(name) for name in path.parent.parts], get_natural_sort_key(
        path.name
    )


def _is_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in MEDIA_SUFFIXES or not path.exists():  # reading it reports the error
        return True
    if suffix in TEXT_SUFFIXES or not path.is_file():
        return False
    from detectors.io.video import is_video  # PyAV is slow to import

    return count_pages(path) > 0 or is_video(path)


def _is_output_or_rendered_images(directory: Path, names: Collection[str]) -> bool:
    """Return whether `directory` is an output, or the `pictures` or `crops` of a prediction job."""
    if is_output_directory(directory, names):
        return True
    if directory.name not in ("pictures", "crops"):
        return False
    if (manifest := directory.parent / MANIFEST_FILE).is_file():
        return any(name.partition("/")[0] == directory.name for name in read_manifest(manifest))
    return directory.name in find_output_names([path.name for path in directory.parent.iterdir()])


def _list_directory_media(root: Path) -> MediaListing:
    listing = MediaListing(root)
    for directory, _, file_names, _ in walk_directory(
        root,
        is_output=_is_output_or_rendered_images,
        on_skip=listing.skip_path,
        # An unreadable directory is listed as a file, so that reading it is reported as a failure.
        on_error=lambda error: listing.files.append(Path(error.filename)),
    ):
        for name in file_names:
            listing.add_file(Path(directory, name))
    return listing


def _list_glob_media(pattern: Path) -> MediaListing:
    """List the media that `pattern` matches, with the skip rules of `walk_directory`."""
    root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    listing, relative_pattern = MediaListing(root), str(pattern.relative_to(root))

    @cache
    def is_skipped(directory: Path) -> bool:
        if directory == root:
            return False
        if is_skipped(directory.parent) or _is_ignored(directory.name):
            return True
        is_readable = os.access(directory, os.R_OK | os.X_OK)
        names = {path.name for path in directory.iterdir()} if is_readable else set()
        if reason := _get_skip_reason(directory, names, _is_output_or_rendered_images):
            listing.skip_path(reason, directory)
        return reason is not None

    for path in sorted(root.glob(relative_pattern)):
        if path == root or is_skipped(path.parent) or _is_ignored(path.name):
            continue
        if path.is_dir():
            if "**" not in relative_pattern:
                listing.skip_path(SkipReason.UNMATCHED_DIRECTORY, path)
        elif path.name[0] == ".":
            listing.skip_path(SkipReason.HIDDEN, path)
        else:
            listing.add_file(path)
    return listing
