"""The prediction job: predict on a source and write the outputs, resumably and on several ranks."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from detectors import __version__
from detectors.distributed import Shard, gather_from_ranks, get_shard, wait_for_ranks
from detectors.errors import ConfigError, DataError
from detectors.files import resolve_output_directory
from detectors.inference.journal import PROGRESS_DIRECTORY, Journal, group_files, select_shard
from detectors.inference.predictor import Predictor
from detectors.inference.result import Result
from detectors.inference.stream import StreamConfig, stream_results
from detectors.inference.summary import MAX_SUMMARY_ITEMS, PredictionSummary
from detectors.inference.thresholds import read_confidence
from detectors.inference.writers import (
    COUNTS_FILE,
    DETECTIONS_FILE,
    EVENTS_FILE,
    SKIPPED_LOG_FILE,
    PredictionWriter,
    ResultPaths,
    WriterConfig,
)
from detectors.io.image import IMAGE_SUFFIXES
from detectors.io.sources import is_live
from detectors.io.walk import MediaListing, list_media
from detectors.output import OutputDirectory
from detectors.prefetch import prefetch_map
from detectors.preprocessing import Pixels
from detectors.visualization.console import track_progress

logger = logging.getLogger(__name__)
RENDER_PREFETCH_COUNT = 4


def predict_to_directory(
    predictor: Predictor,
    source: str | Path | int,
    output: str | Path | None,
    stream_config: StreamConfig,
    writer_config: WriterConfig,
    model_fingerprint: object,
) -> PredictionSummary:
    """Predict on `source` and write the results to the directory `output`.

    A job continues after the files that an interrupted one finished, if that had the same configs
    and `model_fingerprint`. Inside `join_ranks`, rank 0 returns the summary of all ranks.
    Read errors are collected in the summary. They are raised only if nothing could be read.
    """
    shard, is_live_source = get_shard(), is_live(source)
    if shard.rank_count > 1 and (is_live_source or stream_config.limit):
        raise ConfigError(
            f"a camera, a URL or limit= cannot be shared among {shard.rank_count} processes; "
            "start one"
        )
    path = gather_from_ranks(resolve_output_directory(output, "predict"))[0]
    listing = MediaListing(Path()) if is_live_source else list_media(str(source))
    output_directory = OutputDirectory(path, "predict", writer_config.output_names)
    _validate_outputs(listing, output_directory, writer_config)
    stream_results(predictor, (), stream_config, None)  # validates, before progress is discarded
    job = _Job(predictor, listing, output_directory, stream_config, writer_config)
    wait_for_ranks()  # all have inspected the directory before any writes to it
    with output_directory.lock() if shard.rank == 0 else nullcontext():
        wait_for_ranks()
        if is_live_source:
            summary = job.run_live(source)
        else:
            summary, is_in_place = job.run_shard(shard, model_fingerprint)
            errors_by_rank = gather_from_ranks(summary.failures)
            if shard.rank:
                return summary
            if not is_in_place:
                summary = job.merge_shards(errors_by_rank)
        job.delete_progress()
    return summary


@dataclass(frozen=True)
class _Job:
    """The three ways of writing results: from a live source, from files, and from journals."""

    predictor: Predictor
    listing: MediaListing
    output_directory: OutputDirectory
    stream_config: StreamConfig
    writer_config: WriterConfig

    def run_live(self, source: str | Path | int) -> PredictionSummary:
        """Predict on a camera or URL, writing in place, until it ends or Ctrl+C is pressed."""
        summary = PredictionSummary(self.output_directory.path, self.listing)
        results = stream_results(
            self.predictor, source, self.stream_config, summary.failures.append
        )
        with self._open_writer(None, _get_stale_names(self.output_directory)) as writer:
            with suppress(KeyboardInterrupt):
                for paths, video_frame in self._render(results, writer, [], prefetch=False):
                    writer.append(paths, video_frame)
                    summary.add(paths.result)
            self._finish(writer, summary)
        return summary

    def run_shard(self, shard: Shard, model_fingerprint: object) -> tuple[PredictionSummary, bool]:
        """Predict on the unfinished files of `shard`.

        Returns:
            The shard's summary, and whether the output is in place. It is in the journal's
            directory instead if there are other ranks, or earlier output to replace.
        """
        groups = select_shard(group_files(self.listing.files, self.stream_config.track), shard)
        journal = Journal(self.output_directory.path, shard.rank)
        options = self._describe_options() | {"model": model_fingerprint, "the rank count": shard}
        journal.load(options, groups)
        finished_file_count = sum(map(len, groups[: journal.finished_count]))
        stale_names = _get_stale_names(self.output_directory)
        stale_files = self.output_directory.list_files(stale_names)
        was_staged = (journal.directory / DETECTIONS_FILE).exists()
        must_stage = was_staged if finished_file_count else bool(stale_files)
        is_in_place = shard.rank_count == 1 and not must_stage
        if finished_file_count:
            logger.info("Continuing after %s finished files.", f"{finished_file_count:,}")
        if is_in_place:  # what the interrupted job left unfinished
            for path in {
                self.output_directory.path / x for x in stale_files
            } - journal.output_paths:
                path.unlink()
        summary = PredictionSummary(self.output_directory.path, self.listing)
        summary.failures += map(DataError, journal.errors)
        directory = None if is_in_place else journal.directory
        with journal.open(options), self._open_writer(directory, rank=shard.rank) as writer:
            for result, paths in journal.iter_results(self.predictor.class_names):
                summary.add(writer.adopt(result, paths))
            self._predict_groups(groups, shard, journal, writer, summary)
            if is_in_place:
                self._finish(writer, summary)
        return summary, is_in_place

    def merge_shards(self, errors_by_rank: Sequence[Sequence[DataError]]) -> PredictionSummary:
        """Commit the output of all ranks as one job's, in place of any earlier output."""
        path, stale_names = self.output_directory.path, _get_stale_names(self.output_directory)
        summary = PredictionSummary(path, self.listing, failures=list(chain(*errors_by_rank)))
        journals = [Journal(path, rank) for rank in range(len(errors_by_rank))]
        new_ids = defaultdict[int, int](count(1).__next__, {-1: -1})
        with (
            self.output_directory.stage_files(stale_names=stale_names) as staging_directory,
            self._open_writer(staging_directory) as writer,
        ):
            for result, paths in chain(*(x.iter_results(writer.class_names) for x in journals)):
                # Number the tracks as one process does, unless their IDs are already drawn.
                if result.tracks is not None and not self.writer_config.draw:
                    ids = np.array([new_ids[x] for x in result.tracks.tolist()], np.int64)
                    result = replace(result, tracks=ids)
                summary.add(writer.adopt(result, paths))
            self._finish(writer, summary)
        return summary

    def delete_progress(self) -> None:
        """Delete the journals and working files of all ranks."""
        shutil.rmtree(self.output_directory.path / PROGRESS_DIRECTORY, ignore_errors=True)

    def _predict_groups(
        self,
        groups: Sequence[Sequence[Path]],
        shard: Shard,
        journal: Journal,
        writer: PredictionWriter,
        summary: PredictionSummary,
    ) -> None:
        """Predict on the `groups` that `journal` has not finished, and log each as it ends."""
        group_indices = {
            file: index
            for index in range(journal.finished_count, len(groups))
            for file in groups[index]
        }
        known_errors = set(journal.errors)  # reading runs ahead, so some of these can recur

        def record_error(error: DataError) -> None:
            if str(error) not in known_errors:
                summary.failures.append(error)

        def finish_groups(group_count: int) -> None:
            while journal.finished_count < group_count:
                writer.close_video()
                journal.finish_group(groups[journal.finished_count], summary.failures)

        files, config, track_ids = list(group_indices), self.stream_config, None
        if len(self.listing.files) > 1:
            last_id = max(summary.track_class_counts, default=shard.rank + 1 - shard.rank_count)
            track_ids = count(last_id + shard.rank_count, shard.rank_count)
        results = stream_results(self.predictor, files, config, record_error, track_ids)
        results = islice(results, config.limit and config.limit - summary.images - summary.frames)
        prefetch = not self.predictor.preprocessing.tile
        for paths, video_frame in self._render(results, writer, files, prefetch=prefetch):
            finish_groups(group_indices[cast(Path, paths.result.source)])
            writer.append(paths, video_frame)
            journal.add_result(paths.result, paths.files)
            summary.add(paths.result)
        finish_groups(len(groups))

    def _render(
        self, results: Iterator[Result], writer: PredictionWriter, files: list[Path], prefetch: bool
    ) -> Iterable[tuple[ResultPaths, Pixels | None]]:
        allocated = map(writer.allocate_paths, results)
        rendered = (
            prefetch_map(writer.render, allocated, RENDER_PREFETCH_COUNT)
            if prefetch
            else map(writer.render, allocated)
        )
        total = _estimate_result_count(files, self.stream_config)
        return track_progress(rendered, total, "Predicting")

    def _open_writer(
        self, directory: Path | None, stale_names: Sequence[str] = (), rank: int = 0
    ) -> PredictionWriter:
        return PredictionWriter(
            self.output_directory,
            self.listing.root,
            self.predictor.class_names,
            self.writer_config,
            directory=directory,
            frame_directory=Journal(self.output_directory.path, rank).directory / "frames",
            stale_names=stale_names,
            frame_stride=self.stream_config.every,
        )

    def _describe_options(self) -> dict[str, Any]:
        """Return everything but the weights that the output of a file depends on."""
        options = vars(self.stream_config) | vars(self.writer_config)
        del options["batch_size"]
        return options | {
            "confidence": read_confidence(self.stream_config.confidence),
            "class names": self.predictor.class_names,
            "preprocessing": self.predictor.preprocessing,
            "source": self.listing.root,
            "the version of detectors": __version__,
        }

    def _finish(self, writer: PredictionWriter, summary: PredictionSummary) -> None:
        """Write the files that cover the entire job."""
        if summary.failures and not summary.images + summary.frames:
            self.delete_progress()
            raise DataError("\n".join(map(str, summary.failures[:MAX_SUMMARY_ITEMS])))
        summary.counts = writer.write_counts()
        for warning in writer.write_labels():
            logger.warning(warning)
        _write_skipped_log(summary, writer)


def _get_stale_names(output_directory: OutputDirectory) -> list[str]:
    """Return the output that a job replaces. Once the user edits `labels/`, all of it is kept."""
    names = [DETECTIONS_FILE, SKIPPED_LOG_FILE, COUNTS_FILE, EVENTS_FILE, "pictures", "crops"]
    return [*names, "labels"] if output_directory.is_unmodified("labels") else names


def _validate_outputs(
    listing: MediaListing, output_directory: OutputDirectory, config: WriterConfig
) -> None:
    """Raise if `labels=` cannot be written, or if the outputs would replace the source."""
    path, stale_names = output_directory.path, _get_stale_names(output_directory)
    if config.labels and "labels" not in stale_names and any((path / "labels").glob("[!.]*")):
        raise ConfigError(
            f"{path / 'labels'} was edited and is not empty; move it, or change output="
        )
    stale_directories = {
        name.partition("/")[0] for name in output_directory.list_files(stale_names)
    }
    source_directories = {file.parent for file in listing.files}
    for name in stale_directories.union(config.subdirectories):
        replaced_path = (path / name).resolve()
        if any(source.resolve().is_relative_to(replaced_path) for source in source_directories):
            raise ConfigError(f"the outputs in {path} would replace the source; change output=")


def _estimate_result_count(files: Sequence[Path], config: StreamConfig) -> int | None:
    """Return the approximate number of results, or None if it is unknown."""
    video_paths = [x for x in files if x.suffix.lower() not in IMAGE_SUFFIXES]
    result_count = len(files) - len(video_paths)
    if video_paths:
        from detectors.io.video import estimate_frame_count  # PyAV is slow to import

        result_count += sum(map(estimate_frame_count, video_paths)) // config.every
    return min(filter(None, [result_count, config.limit]), default=None)


def _write_skipped_log(summary: PredictionSummary, writer: PredictionWriter) -> None:
    lines = [f"{error}\n" for error in summary.failures]
    for reason, paths in summary.listing.skipped_paths.items():
        lines += [f"{path}: {reason}\n" for path in paths]
    if lines:
        writer.write_text(SKIPPED_LOG_FILE, "".join(lines))
