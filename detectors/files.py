"""Locate the cache and output directories, read text files, and write files atomically."""

import errno
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from detectors.errors import DataError, OutputError

MAX_TEXT_BYTES = 2 << 30
MIN_FREE_BYTES = 1 << 16  # a disk with less free space counts as full
DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
UNWRITABLE_ERRNOS = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EIO
OUTPUT_MARKER_FILE = ".detectors-output"
# File names that identify command output in a directory that also contains user files.
OUTPUT_MARKER_NAMES = frozenset({"best.ckpt", "last.ckpt", "detections.jsonl", "report.html"})
OUTPUT_NAMES = OUTPUT_MARKER_NAMES | {
    *("config.yaml", "plan.yaml", "plan.json", "split.json", "metrics.csv", "metrics.json"),
    *("train_batch.jpg", "val_predictions.jpg", "curves.png", "compare.png", "anchors.png"),
    *("summary.json", "thresholds.json", "coco_results.json", "suspects.jsonl", "tensorboard"),
    *("metrics.latest.csv", "curves.latest.png", "val_predictions.latest.jpg"),
}


def get_cache_directory() -> Path:
    """Return `DETECTORS_CACHE`, or else the platform's user cache directory."""
    return Path(os.environ.get("DETECTORS_CACHE") or platformdirs.user_cache_path("detectors"))


def resolve_output_directory(output: str | Path | None, command: str) -> Path:
    """Return `output`, or else a unique path under runs/ for `command`. Nothing is created."""
    if not output:  # the random suffix separates commands that start in the same second
        return Path("runs", f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    return Path(output).expanduser()


def is_output_directory(directory: Path, names: Collection[str] | None = None) -> bool:
    """Return whether `directory` contains only command output. `names` is its listing, if known."""
    if names is None:
        names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    if OUTPUT_MARKER_FILE in names:
        return True
    # Release 0.2.0 wrote no marker file, and copying tools may skip hidden files.
    output_names = find_output_names(names)
    return bool(output_names) and all(
        name.startswith(".") or name in output_names or name == "labels" for name in names
    )


def find_output_names(names: Collection[str]) -> frozenset[str]:
    """Return the command output among `names`, the listing of one directory."""
    if OUTPUT_MARKER_FILE not in names and OUTPUT_MARKER_NAMES.isdisjoint(names):
        return frozenset()
    image_directories = {"pictures", "crops"} if "detections.jsonl" in names else set()
    return (OUTPUT_NAMES | image_directories).intersection(names)


def get_natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key under which numbers in `name` compare by value: "9" precedes "10"."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def read_bytes(path: str | Path) -> bytes:
    """Return the content of `path`. Raise `DataError` if it is unreadable or too large."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than a read)
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise DataError(f"{path} is over the limit of 2 GiB; split it")
            return file.readall()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error


def read_text(path: str | Path) -> str:
    """Return the UTF-8 text of `path` without a BOM, or raise `DataError`."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: the text is not UTF-8; save it as UTF-8") from error


def read_json(path: str | Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse the JSON file at `path`, or raise `DataError`."""
    try:
        return json.loads(read_text(path), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from error


@contextmanager
def translate_write_errors(directory: Path, setting: str = "output=") -> Iterator[None]:
    """Raise `OutputError` if the block fails because `directory` is full or not writable.

    `setting` is the config key or environment variable that selects `directory`.
    """
    try:
        yield
    except (OSError, RuntimeError) as error:  # native writers raise RuntimeError, without errno
        error_number = getattr(error, "errno", None) or getattr(error.__context__, "errno", None)
        is_full = os.access(directory, os.W_OK) and (
            shutil.disk_usage(directory).free < MIN_FREE_BYTES
        )
        if error_number in DISK_FULL_ERRNOS or is_full:
            raise OutputError(
                f"cannot write to {directory}: the disk is full; free some space or change "
                f"{setting}, then repeat the command or resume the run"
            ) from error
        if error_number in UNWRITABLE_ERRNOS:
            raise OutputError(
                f"cannot write to {directory} ({error}); check the permissions, or change {setting}"
            ) from error
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:  # else a power loss could leave an empty file
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: object, *, indent: int | None = 2) -> None:
    """Write `content` to `path` atomically, as UTF-8 JSON."""
    with write_atomically(path) as temporary_path:
        text = json.dumps(content, indent=indent, ensure_ascii=False)
        # A file name that is not UTF-8 becomes a JSON escape.
        temporary_path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
