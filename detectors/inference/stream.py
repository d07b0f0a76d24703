"""Prediction on any source: frame reading, per-class thresholds and tracking."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from detectors.errors import ConfigError, DataError, validate_choice, validate_int, validate_range
from detectors.inference.predictor import Predictor
from detectors.inference.result import Result
from detectors.inference.thresholds import (
    Confidence,
    override_class_thresholds,
    resolve_class_thresholds,
)
from detectors.io.frame import ErrorCallback, Frame, PartialReadError
from detectors.io.sources import Source, SourceReader, is_collection, is_live
from detectors.ops.nms import PostprocessConfig
from detectors.ops.tiling import DEFAULT_TILE_OVERLAP
from detectors.prefetch import prefetch_items

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StreamConfig:
    """The keywords that `Detector.stream`, `predict` and `predict_to` share.

    Attributes:
        confidence: The score threshold, or thresholds by class name in a mapping or JSON file.
        classes: The names or indices of the classes to report. Defaults to all.
        iou, agnostic, max_detections, multi_label: See `PostprocessConfig`.
        track: Assign each object an ID that it keeps across the frames of the source. To track
            across calls, use `Tracker`.
        every: The frame stride in videos.
        limit: The maximum number of results.
        reconnect: The timeout, in seconds, for reconnecting to a live stream.
        tile, overlap, batch_size: See `Detector.build_predictor`.
    """

    confidence: Confidence = PostprocessConfig.confidence
    classes: Sequence[str | int] | None = None
    iou: float | None = None
    agnostic: bool = False
    max_detections: int = PostprocessConfig.max_detections
    multi_label: bool = False
    track: bool = False
    every: int = 1
    limit: int | None = None
    reconnect: float = 10
    tile: int | None = None
    overlap: float = DEFAULT_TILE_OVERLAP
    batch_size: int | None = None

    def __post_init__(self) -> None:
        validate_choice("track", self.track, [True, False])
        validate_int("every", self.every)
        if self.limit is not None:
            validate_int("limit", self.limit)
        validate_range("reconnect", self.reconnect, 0)


def stream_results(
    predictor: Predictor,
    source: Source,
    config: StreamConfig,
    on_error: ErrorCallback | None,
    track_ids: Iterator[int] | None = None,
) -> Iterator[Result]:
    """Return an iterator over the results for `source`. `config` is validated immediately.

    `track_ids` are the IDs to assign if `source` is only a part of the files of a job.
    """
    thresholds = resolve_class_thresholds(config.confidence, config.classes, predictor.class_names)
    postprocess = PostprocessConfig(
        iou=config.iou,
        max_detections=config.max_detections,
        multi_label=config.multi_label,
        agnostic=config.agnostic,
    )
    has_many_files = is_collection(source)

    def warn_or_raise(error: DataError) -> None:
        if not (isinstance(error, PartialReadError) or has_many_files):
            raise error
        logger.warning("Skipped: %s", error)

    on_error = on_error or warn_or_raise
    value_range = predictor.preprocessing.value_range
    frames = SourceReader(on_error, value_range, config.every, config.reconnect).iter_frames(source)
    if is_live(source):
        predictor = replace(predictor, batch_size=1, prefetch=False)
    elif isinstance(source, str | bytes | os.PathLike | list):  # these can be videos
        frames = prefetch_items(frames, predictor.batch_size)
    if config.track:
        from detectors.inference import tracker  # scipy.optimize is slow to import

        low_thresholds = tracker.get_tracking_thresholds(thresholds)
        postprocess = override_class_thresholds(low_thresholds, postprocess)
        results = tracker.track_results(
            predictor.run(
                frames if track_ids else _reject_single_image(frames), postprocess, on_error
            ),
            dict(zip(predictor.class_names, thresholds, strict=True)),
            track_ids,
        )
    else:
        postprocess = override_class_thresholds(thresholds, postprocess)
        results = predictor.run(frames, postprocess, on_error)
    return _warn_on_max_detections(islice(results, config.limit), config.max_detections)


def collect_results(
    predictor: Predictor, source: Source, config: StreamConfig, on_error: ErrorCallback | None
) -> list[Result]:
    """Return all results for `source`, without the pixels that can be read again from a file."""
    results = []
    for result in stream_results(predictor, source, config, on_error):
        if result.live and config.limit is None:
            raise ConfigError(
                "source is a camera or live stream, which never ends, and limit is None; set "
                "limit, or iterate over detector.stream(source)"
            )
        is_file = isinstance(result.source, Path)
        results.append(result.release_pixels() if is_file else result)
    return results


def _reject_single_image(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Yield `frames`, and raise if they end after one still image, which can have no tracks."""
    frame_count, is_still_image = 0, False
    for frame in frames:
        frame_count, is_still_image = frame_count + 1, frame.time is None
        yield frame
    if frame_count == 1 and is_still_image:
        raise ConfigError(
            "track=True needs a video or a sequence of images; got one image. Tracks do not "
            "persist between calls: pass all frames to detector.stream(frames, track=True), or "
            "each result to update() of one detectors.Tracker()."
        )


def _warn_on_max_detections(results: Iterable[Result], max_detections: int) -> Iterator[Result]:
    """Yield `results`, then log one warning if any of them reached `max_detections`."""
    capped_count, first_source = 0, None
    try:
        for result in results:
            if result.capped:
                capped_count, first_source = capped_count + 1, first_source or result.source
            yield result
    finally:
        if capped_count:
            logger.warning(
                "%s reached max_detections=%d, so objects may be missing%s; increase it.",
                f"{capped_count:,} images" if capped_count > 1 else "An image",
                max_detections,
                f" (first in {first_source})" if first_source else "",
            )
