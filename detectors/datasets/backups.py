"""Detect annotation files that are backups of other annotation files."""

from collections import defaultdict
from collections.abc import Sequence

from detectors.datasets.file_index import FileIndex
from detectors.datasets.paths import (
    SPLIT_ALIASES,
    get_directory_key,
    get_file_stem,
    get_parent_directory,
)

BACKUP_TOKENS = frozenset({"old", "backup", "bak", "bkp", "copy", "orig", "original", "previous"})
MIN_SHARED_FRACTION = 0.5  # of the file stems in a backup directory

Tokens = frozenset[str]


def drop_backup_files(files: Sequence[str], file_index: FileIndex, *, per_image: bool) -> list[str]:
    """Return the annotation `files` without backups such as `labels_old/` or `train_old.json`.

    A backup has the path tokens of its original, plus others that no image directory has. If the
    format has one file `per_image`, a directory must also share most file stems with the original.
    Otherwise, one of the additional tokens must be in `BACKUP_TOKENS`.
    """

    def get_tokens(parts: Sequence[str]) -> Tokens:
        return frozenset(" ".join(get_directory_key(parts)).split())

    files_by_source: defaultdict[str, list[str]] = defaultdict(list)
    for path in files:
        files_by_source[get_parent_directory(path) if per_image else path].append(path)
    if len(files_by_source) < 2:
        return list(files)
    image_keys = {
        get_tokens(file_index.get_image_parts(directory))
        for directory in file_index.image_directories
    }
    image_tokens = set[str]().union(*image_keys)
    files_by_key: defaultdict[Tokens, list[str]] = defaultdict(list)
    for source, paths in files_by_source.items():
        parts = file_index.get_label_parts(source)
        if not per_image:
            parts = (*parts[:-1], get_file_stem(source))
        files_by_key[get_tokens(parts)] += paths

    backups: set[str] = set()
    for key, paths in files_by_key.items():
        extra_tokens = key - image_tokens - SPLIT_ALIASES.keys()
        if not per_image:
            extra_tokens &= BACKUP_TOKENS
        if not extra_tokens or not (originals := files_by_key.get(key - extra_tokens)):
            continue
        stems = set(map(get_file_stem, paths))
        shared_count = len(stems.intersection(map(get_file_stem, originals)))
        if not per_image or shared_count > MIN_SHARED_FRACTION * len(stems):
            backups.update(paths)
    return [path for path in files if path not in backups]
