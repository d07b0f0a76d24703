"""The progress of a prediction job, from which it continues and from which shards are merged."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from detectors.distributed import Shard
from detectors.inference.result import Result
from detectors.io.image import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)
PROGRESS_DIRECTORY = ".detectors-progress"
RESULT_FIELDS = "width", "height", "frame", "time", "cutoff"
ARRAY_DTYPES = {"boxes": np.float32, "scores": np.float32, "labels": np.int64, "tracks": np.int64}


def get_file_signature(path: Path) -> list[Any]:
    """Return the name, size and modification time of `path`, or zeros if it is unreadable."""
    try:
        status = path.stat()
    except OSError:
        return [str(path), 0, 0]
    return [str(path), status.st_size, status.st_mtime_ns]


def group_files(files: Sequence[Path], is_tracked: bool) -> list[list[Path]]:
    """Split `files` into the groups that one process must predict on without interruption.

    A group is one file or, if `is_tracked`, the consecutive images of a directory.
    """
    groups = [[file] for file in files[:1]]
    for pair in pairwise(files):
        are_images = all(file.suffix.lower() in IMAGE_SUFFIXES for file in pair)
        if not (is_tracked and are_images and pair[0].parent == pair[1].parent):
            groups.append([])
        groups[-1].append(pair[1])
    return groups


def select_shard(groups: list[list[Path]], shard: Shard) -> list[list[Path]]:
    """Return the consecutive `groups` of `shard`. All shards have about equally many bytes."""
    if shard.rank_count == 1:
        return groups
    sizes = np.array([1 + sum(get_file_signature(file)[1] for file in x) for x in groups])
    ranks = ((sizes.cumsum() - sizes / 2) / sizes.sum() * shard.rank_count).astype(int)
    return [group for group, rank in zip(groups, ranks, strict=True) if rank == shard.rank]


class Journal:
    """The log of one rank: its options, then for each group its results and a closing line.

    Attributes:
        directory: Holds the log, and the rank's output unless that is written in place.
        finished_count: The number of leading groups whose output is complete.
        errors: The read errors of those groups.
        output_paths: The images and videos that `load` found for those groups.
    """

    def __init__(self, output_path: Path, rank: int) -> None:
        self._output_path = output_path
        self.directory = output_path / PROGRESS_DIRECTORY / str(rank)
        self._path, self._finished_size = self.directory / "journal.jsonl", 0
        self._file: BinaryIO
        self.finished_count, self.errors, self.output_paths = 0, list[str](), set[Path]()

    def load(self, options: Mapping[str, Any], groups: Sequence[Sequence[Path]]) -> None:
        """Adopt the leading `groups` that a job with equal `options` finished, if unchanged."""
        entries = self._iter_entries()
        header, _ = next(entries, ({}, 0))
        options = json.loads(json.dumps(options, default=str))
        if changed_keys := [key for key in header if header[key] != options.get(key)]:
            logger.warning("Not continuing the interrupted job: %s changed.", changed_keys[0])
            return
        paths = set[Path]()
        for entry, offset in entries:
            if "files" not in entry:
                paths.update(self._output_path / name for name in entry["paths"])
                continue
            group = groups[self.finished_count] if self.finished_count < len(groups) else []
            is_unchanged = entry["files"] == list(map(get_file_signature, group))
            if not (is_unchanged and all(map(Path.is_file, paths))):
                break
            self.finished_count, self._finished_size = self.finished_count + 1, offset
            self.errors += entry["errors"]
            self.output_paths |= paths
            paths = set()

    @contextmanager
    def open(self, options: Mapping[str, Any]) -> Iterator[None]:
        """Discard what is not finished and allow writing. A log without progress is deleted."""
        if not self.finished_count:
            shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            with self._path.open("ab") as self._file:
                self._file.truncate(self._finished_size)
                if not self.finished_count:
                    self._write_entry(options)
                yield
        except BaseException:
            if not self.finished_count:
                shutil.rmtree(self.directory, ignore_errors=True)
                with suppress(OSError):  # other ranks have progress
                    self.directory.parent.rmdir()
            raise

    def add_result(self, result: Result, paths: Sequence[Path]) -> None:
        """Log `result`, without rounding, and the `paths` of its output files."""
        entry = {name: getattr(result, name) for name in RESULT_FIELDS}
        entry |= {name: array.tolist() for name, array in result.arrays._asdict().items()}
        if result.tracks is not None:
            entry["tracks"] = result.tracks.tolist()
        entry["source"] = str(result.source)
        entry["paths"] = [path.relative_to(self._output_path).as_posix() for path in paths]
        self._write_entry(entry)

    def finish_group(self, group: Sequence[Path], errors: Sequence[object]) -> None:
        """Log that the output of `group` is complete. `errors` are all read errors so far."""
        new_errors = list(map(str, errors[len(self.errors) :]))
        self._write_entry({"files": list(map(get_file_signature, group)), "errors": new_errors})
        self._file.flush()
        self.errors += new_errors
        self.finished_count += 1

    def iter_results(self, class_names: Sequence[str]) -> Iterator[tuple[Result, list[Path]]]:
        """Yield each logged result, and the paths of its output files."""
        for entry, _ in self._iter_entries():
            if "paths" in entry:
                fields = {name: entry[name] for name in RESULT_FIELDS}
                fields |= {
                    x: np.array(entry[x], ARRAY_DTYPES[x]) for x in ARRAY_DTYPES if x in entry
                }
                fields["boxes"] = fields["boxes"].reshape(-1, 4)
                result = Result(**fields, class_names=class_names, source=Path(entry["source"]))
                yield result, [self._output_path / name for name in entry["paths"]]

    def _write_entry(self, entry: Mapping[str, Any]) -> None:
        self._file.write(f"{json.dumps(entry, default=str)}\n".encode())

    def _iter_entries(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each entry and the offset of its end, up to a line that a kill left incomplete."""
        with suppress(FileNotFoundError, ValueError), self._path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield json.loads(line), file.tell()
