"""The directory that a command writes to: one lock, one manifest and one overwrite rule."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Self

from filelock import FileLock, Timeout

from detectors.errors import ConfigError, OutputError
from detectors.files import (
    OUTPUT_MARKER_FILE,
    is_output_directory,
    translate_write_errors,
    write_atomically,
)

logger = logging.getLogger(__name__)
MANIFEST_FILE, LOCK_FILE = ".detectors-files", ".detectors-lock"
STAGING_DIRECTORY = ".detectors-staging"
FILE_MANAGER_NAMES = frozenset({"Thumbs.db", "desktop.ini"})
MAX_FSYNC_FILE_COUNT = 64  # one fsync per image would dominate the time of a dataset copy
RETRY_INTERVAL_SECONDS = 0.1


class FileRecord(NamedTuple):
    """A line of the manifest.

    `sha256` is None while a file is being streamed. Release 0.3.0 recorded only `name`.
    """

    name: str
    command: str | None = None
    size: int | None = None
    mtime_ns: int | None = None
    sha256: str | None = None

    @classmethod
    def from_file(cls, path: Path, name: str, command: str) -> Self:
        """Return the record of the current content of `path`."""
        status = path.stat()
        return cls(name, command, status.st_size, status.st_mtime_ns, _hash_file(path))

    def matches(self, path: Path) -> bool:
        """Return whether `path` is a regular file with the recorded content."""
        if path.is_symlink() or not path.is_file():
            return False
        if self.sha256 is None:
            return True
        status = path.stat()
        if status.st_size != self.size:
            return False
        return status.st_mtime_ns == self.mtime_ns or _hash_file(path) == self.sha256


class OutputDirectory:
    """Write the files of a command without damaging any other file.

    A file is replaced or deleted only if the manifest shows that the same command wrote it and
    that its content has not changed since. The constructor writes nothing; call the methods that
    write inside `lock()`.

    Args:
        path: The directory, which need not exist.
        command: The name of the command, such as "evaluate".
        names: The files and subdirectories that the command may write.
        adopted_names: Files to treat as the command's output regardless of the manifest.

    Raises:
        ConfigError: If a file under `names` must not be replaced.
    """

    def __init__(
        self,
        path: str | Path,
        command: str,
        names: Collection[str] = (),
        *,
        adopted_names: Collection[str] = (),
    ) -> None:
        self.path, self.command, self.names = Path(path).expanduser(), command, names
        self._adopted_names = set(adopted_names)
        self._warned_names: set[str] = set()
        staging = self.path / STAGING_DIRECTORY
        self._staged, self._backup = staging / "new", staging / "old"
        self._journal, self._staged_manifest = staging / "journal", staging / "new.jsonl"
        with translate_write_errors(self.path):
            if os.path.lexists(self.path) and not self.path.is_dir():
                raise ConfigError(f"output: {self.path} is a file; expected a directory")
            self._load_manifest()
            if not self._journal.exists():  # else `lock` checks, after recovering the commit
                self._check_names()

    @contextmanager
    def lock(self) -> Iterator[Self]:
        """Create the directory and exclude other jobs. The OS releases a killed job's lock."""
        with translate_write_errors(self.path):
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK_FILE)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise ConfigError(
                    f"another job is writing to {self.path}; change output="
                ) from None
        try:
            with translate_write_errors(self.path):
                self._finish_commit()
                self._check_names()
                yield self
        finally:
            lock.release()
            with suppress(OSError):
                if is_new and all(path.name == LOCK_FILE for path in self.path.iterdir()):
                    (self.path / LOCK_FILE).unlink(missing_ok=True)
                    self.path.rmdir()

    @contextmanager
    def replace_outputs(self) -> Iterator[Path]:
        """Lock the directory and stage a file set that replaces all earlier output in `names`."""
        with self.lock(), self.stage_files(stale_names=self.names) as staging_directory:
            yield staging_directory

    @contextmanager
    def stage_files(
        self, *, stale_names: Collection[str] = (), timeout: float = 1
    ) -> Iterator[Path]:
        """Yield an empty directory, and commit all of its files or none when the block ends.

        Args:
            stale_names: Files and subdirectories whose earlier output the commit deletes.
            timeout: Seconds to wait for a file that another program has open, on Windows.
        """
        try:
            with translate_write_errors(self.path):
                self._staged.mkdir(parents=True)
                yield self._staged
                self._commit(stale_names, timeout)
        finally:
            with translate_write_errors(self.path):
                self._finish_commit()

    def write_report(self, name: str, write_fn: Callable[[Path], object]) -> None:
        """Write a file whose failure must not end the job, by calling `write_fn` with a path.

        While the file is open in another program or has been edited, the content is written to
        `get_fallback_name(name)`.
        """
        fallback_name = get_fallback_name(name)
        try:
            with self.stage_files(timeout=0) as staging_directory:
                write_fn(staging_directory / name)
        except (OutputError, ConfigError) as error:
            message = f"{name} is not up to date: {error}"
            with suppress(OutputError, ConfigError):
                with self.stage_files(timeout=0) as staging_directory:
                    write_fn(staging_directory / fallback_name)
                message += f". Writing {fallback_name} instead."
            if name not in self._warned_names:
                self._warned_names.add(name)
                logger.warning(message)
        else:
            with suppress(OutputError):
                self.remove_files([fallback_name])

    def add_file(self, name: str | Path) -> Path:
        """Return the path of a new file that is written in place, for output that is streamed.

        Pass the path to `record_file` once the file is complete.
        """
        name = Path(name).as_posix()
        self._check_file(name)
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        self._append_record(FileRecord(name, self.command))
        return self.path / name

    def record_file(self, path: Path) -> None:
        """Record the content of a file from `add_file`, so that later changes are detected."""
        if path.is_file():
            name = path.relative_to(self.path).as_posix()
            self._append_record(FileRecord.from_file(path, name, self.command))

    def remove_files(self, names: Collection[str]) -> None:
        """Delete the command's unmodified output in these files and subdirectories."""
        if self._list_records(names):
            with self.stage_files(stale_names=names):
                pass

    def list_files(self, names: Collection[str]) -> list[str]:
        """Return the command's unmodified output in these files and subdirectories."""
        return [name for name in self._list_records(names) if self._is_replaceable(name)]

    def is_unmodified(self, name: str) -> bool:
        """Return whether no file of a subdirectory was added, changed or deleted since the job."""
        existing_names = self._list_existing_files(name)
        expected_names = {*self._list_records([name]), *existing_names}
        return not existing_names or expected_names == set(self.list_files([name]))

    def _list_records(self, names: Collection[str]) -> list[str]:
        """Return the manifest entries that are in `names` or below one of them."""
        return [name for name in self._records if name.partition("/")[0] in names]

    def _list_existing_files(self, name: str) -> list[str]:
        root = self.path / name
        if root.is_symlink() or not root.is_dir() or root.suffix:
            return [name] if os.path.lexists(root) else []
        return [
            path.relative_to(self.path).as_posix()
            for path in root.rglob("[!.]*")
            if path.name not in FILE_MANAGER_NAMES and (path.is_symlink() or not path.is_dir())
        ]

    def _has_linked_parent(self, name: str) -> bool:
        return any((self.path / parent).is_symlink() for parent in Path(name).parents[:-1])

    def _is_replaceable(self, name: str) -> bool:
        record = self._records.get(name)
        return (
            record is not None
            and record.command in (None, self.command)
            and not self._has_linked_parent(name)
            and record.matches(self.path / name)
        )

    def _check_names(self) -> None:
        for name in self.names:
            for file_name in self._list_existing_files(name):
                self._check_file(file_name)

    def _check_file(self, name: str) -> None:
        """Raise `ConfigError` if writing `name` would replace anything but unmodified output."""
        path, record = self.path / name, self._records.get(name)
        if self._has_linked_parent(name):
            reason = "is below a symbolic link"
        elif not os.path.lexists(path) or self._is_replaceable(name):
            return
        elif record is None:
            reason = "was not written by this command"
        elif record.command not in (None, self.command):
            reason = f"was not written by this command but by `detectors {record.command}`"
        else:
            reason = "was modified after this command wrote it"
        raise ConfigError(f"{path} {reason}, and is not overwritten; move it, or change output=")

    def _load_manifest(self) -> None:
        self._records = read_manifest(self.path / MANIFEST_FILE)
        for name in self._adopted_names:
            if (self.path / name).is_file():
                self._records[name] = FileRecord.from_file(self.path / name, name, self.command)

    def _append_record(self, record: FileRecord) -> None:
        self._write_marker()
        with (self.path / MANIFEST_FILE).open("a", encoding="ascii") as file:
            file.write(_format_records([record]))
        self._records[record.name] = record

    def _write_marker(self) -> None:
        """Exclude the directory from input searches, unless that would hide the user's files."""
        if (self.path / MANIFEST_FILE).exists() or os.path.lexists(self.path / OUTPUT_MARKER_FILE):
            return
        if all(path.name[0] == "." for path in self.path.iterdir()) or is_output_directory(
            self.path
        ):
            write_output_marker(self.path)

    def _commit(self, stale_names: Collection[str], timeout: float) -> None:
        """Write the next manifest as a journal, then move old files out and new files in.

        In that order, a reader never sees old and new files together. A single file is replaced
        by one rename, so a checkpoint is never absent.
        """
        self._load_manifest()
        new_names = _list_tree(self._staged)
        if len(new_names) <= MAX_FSYNC_FILE_COUNT:
            for name in new_names:
                with (self._staged / name).open("rb+") as file:
                    os.fsync(file.fileno())
        old_names = {*self.list_files(stale_names), *filter(self._is_replaceable, new_names)}
        records = dict(self._records)
        for name in self._list_records(stale_names):
            if name in old_names or not os.path.lexists(self.path / name):
                del records[name]
        new_records = [
            FileRecord.from_file(self._staged / name, name, self.command) for name in new_names
        ]
        records |= {record.name: record for record in new_records}
        self._staged_manifest.write_text(_format_records(new_records), encoding="ascii")
        self._write_marker()
        if not new_names:  # nothing can be mixed, and a record without a file is harmless
            for name in old_names:
                _move_file(self.path / name, self._backup / name, timeout)
        with write_atomically(self._journal) as temporary_path:
            temporary_path.write_text(_format_records(records.values()), encoding="ascii")
        if new_names and len(old_names | set(new_names)) > 1:
            for name in sorted(old_names):
                _move_file(self.path / name, self._backup / name, timeout)
        for name in new_names:
            self._check_file(name)
        for name in new_names:
            _move_file(self._staged / name, self.path / name, timeout)
        self._adopted_names.clear()

    def _finish_commit(self) -> None:
        """Complete a commit if all files were moved, or else roll it back, even after a kill."""
        if self._journal.exists() and not _list_tree(self._staged):
            self._journal.replace(self.path / MANIFEST_FILE)
        elif self._journal.exists():
            for name, record in read_manifest(self._staged_manifest).items():
                if not (self._staged / name).exists() and record.matches(self.path / name):
                    _move_file(self.path / name, self._staged / name)
            for name in _list_tree(self._backup):
                if not os.path.lexists(self.path / name):
                    _move_file(self._backup / name, self.path / name)
            self._journal.unlink()
        shutil.rmtree(self.path / STAGING_DIRECTORY, ignore_errors=True)
        self._load_manifest()


def read_manifest(path: Path) -> dict[str, FileRecord]:
    """Return the last record of each file. Invalid lines, as a killed job leaves, are skipped."""
    records = {}
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError, TypeError):
            value = json.loads(line)
            record = FileRecord(value) if isinstance(value, str) else FileRecord(**value)
            relative_path = PureWindowsPath(record.name)
            if not relative_path.anchor and ".." not in relative_path.parts:
                records[record.name] = record
    return records


def get_fallback_name(name: str) -> str:
    """Return the name of a report that cannot replace `name`, such as "metrics.latest.csv"."""
    return Path(name).with_suffix(f".latest{Path(name).suffix}").name


def write_output_marker(directory: Path) -> None:
    """Mark `directory` as output, which is read as input only if the user names it."""
    (directory / OUTPUT_MARKER_FILE).write_text("Output of detectors\n", encoding="ascii")


def find_files_by_signature(
    directory: Path, signatures: Mapping[str, tuple[str, bytes]]
) -> list[str]:
    """Identify output that no manifest lists by its content.

    Args:
        directory: The output directory.
        signatures: For each file name, the file to search (itself, or one that is written with
            it) and the bytes that this file must contain.
    """
    return [
        name
        for name, (searched_name, signature) in signatures.items()
        if (directory / searched_name).is_file()
        and signature in (directory / searched_name).read_bytes()
    ]


def find_legacy_files(directory: Path, signatures: Mapping[str, tuple[str, bytes]]) -> list[str]:
    """Return the unlisted output in a directory of release 0.3.0, whose marker file is empty."""
    marker = directory / OUTPUT_MARKER_FILE
    if not marker.is_file() or marker.stat().st_size:
        return []
    records = read_manifest(directory / MANIFEST_FILE)
    unlisted_signatures = {
        name: signature
        for name, signature in signatures.items()
        if name not in records and signature[0] not in records
    }
    return find_files_by_signature(directory, unlisted_signatures)


def _format_records(records: Iterable[FileRecord]) -> str:
    # The newline comes first, to end a line that a killed job left incomplete.
    return "".join(f"\n{json.dumps(record._asdict())}" for record in records)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_tree(root: Path) -> list[str]:
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


def _move_file(source: Path, destination: Path, timeout: float = 0) -> None:
    """Rename a file, and delete the directories that become empty."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.replace(destination)
            break
        except OSError as error:
            if not isinstance(error, PermissionError) or time.monotonic() >= deadline:
                raise OutputError(
                    f"cannot move {source} to {destination} ({error.strerror or error}); if "
                    "another program has either file open, close it"
                ) from error
            time.sleep(RETRY_INTERVAL_SECONDS)
    with suppress(OSError):
        os.removedirs(source.parent)
