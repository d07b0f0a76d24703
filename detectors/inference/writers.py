"""The output files of a prediction job."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TextIO

import numpy as np
from PIL import Image

from detectors.errors import validate_choice
from detectors.inference.counting import CountEvent, Counts, ObjectCounter, Regions
from detectors.inference.result import Result
from detectors.io.frame import DEFAULT_FPS, FrameSource
from detectors.output import OutputDirectory, write_output_marker
from detectors.preprocessing import Pixels
from detectors.visualization.draw import validate_font

if TYPE_CHECKING:
    from detectors.datasets.dataset import Objects
    from detectors.io.video import VideoWriter

DETECTIONS_FILE, SKIPPED_LOG_FILE = "detections.jsonl", "skipped.log"
COUNTS_FILE, EVENTS_FILE = "counts.json", "events.jsonl"
WRITABLE_IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"}
)
UNSAFE_FILENAME_PATTERN = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|^[. ]|[. ]$')


@dataclass(frozen=True)
class WriterConfig:
    """What to write in addition to `detections.jsonl`.

    Attributes:
        draw: Write images and videos with the detections drawn on them.
        font: A font file. Defaults to an installed font that covers the class names.
        crops: Write a JPEG of each detection, in one directory per class.
        labels: An annotation format, such as "yolo", in which to write the detections as a dataset.
        lines, zones: Where to count tracked objects; see `ObjectCounter`. They imply `track`.
    """

    draw: bool = True
    font: str | Path | None = None
    crops: bool = False
    labels: str | None = None
    lines: Regions | None = None
    zones: Regions | None = None

    def __post_init__(self) -> None:
        ObjectCounter(self.lines, self.zones)  # validates them
        validate_choice("draw", self.draw, [True, False])
        validate_choice("crops", self.crops, [True, False])
        validate_font(self.font)
        if self.labels:
            from detectors.datasets.formats import WRITERS  # the datasets package imports torch

            validate_choice("labels", self.labels, WRITERS)

    @property
    def is_counting(self) -> bool:
        """Whether there are lines or zones."""
        return bool(self.lines or self.zones)

    @property
    def output_names(self) -> list[str]:
        """The names of all files and subdirectories that a job may write."""
        count_files = [COUNTS_FILE, EVENTS_FILE] if self.is_counting else []
        return [DETECTIONS_FILE, SKIPPED_LOG_FILE, *count_files, *self.subdirectories]

    @property
    def subdirectories(self) -> list[str]:
        """The names of the enabled output subdirectories."""
        enabled = {"pictures": self.draw, "crops": self.crops, "labels": self.labels}
        return [name for name, is_enabled in enabled.items() if is_enabled]


class ResultPaths(NamedTuple):
    """A result and the paths of its output files."""

    result: Result
    visualization_path: Path | None  # an image or a video
    crop_paths: list[Path]
    frame_path: Path | None  # with `labels`, a temporary image of a video frame or page

    @property
    def files(self) -> list[Path]:
        """All of the paths."""
        return list(filter(None, [self.visualization_path, self.frame_path, *self.crop_paths]))


class PredictionWriter:
    """Writes the outputs of each result in three steps: `allocate_paths`, `render` and `append`.

    Args:
        output_directory: The locked output directory.
        root: The source directory whose tree the outputs mirror.
        directory: Where to write files that are committed later. If None, they are written in
            place as results arrive.
        frame_directory: Holds video frames until `write_labels` copies them.
        stale_names: The earlier output to delete at the first result.
        frame_stride: The number of source frames that each video result stands for.
    """

    def __init__(
        self,
        output_directory: OutputDirectory,
        root: Path,
        class_names: Sequence[str],
        config: WriterConfig,
        *,
        directory: Path | None,
        frame_directory: Path,
        stale_names: Sequence[str],
        frame_stride: int = 1,
    ) -> None:
        self._frame_stride = frame_stride
        self.output_directory, self.root = output_directory, root
        self.class_names, self.config = class_names, config
        self._stale_names, self._staging_directory = stale_names, directory
        self._frame_directory = frame_directory
        self._counter = ObjectCounter(config.lines, config.zones) if config.is_counting else None
        self._previous_result: Result | None = None
        self._exit_stack, self._video_exit_stack = ExitStack(), ExitStack()
        self._jsonl_files: dict[str, TextIO] = {}
        self._video: tuple[Path, VideoWriter] | None = None
        self._adopted_video: Path | None = None
        self._annotated_images: list[tuple[str, tuple[int, int], Objects]] = []
        self._scores_by_image: dict[str, list[float]] = {}
        self._reserved_paths: set[str] = set()
        self._current_source: tuple[FrameSource, Path] | None = None
        self._visualization: tuple[Path, Path] | None = None
        self._class_directories = [
            self._reserve_unique_path(Path("crops", _sanitize_file_name(name)))
            for name in class_names
        ]

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(self._video_exit_stack)
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def write_text(self, name: str, text: str) -> None:
        """Write `text` to the output file `name`."""
        (path := self._add_file(name)).write_text(text, "utf-8", "backslashreplace")
        self._record_file(path)

    def allocate_paths(self, result: Result) -> ResultPaths:
        """Reserve the output paths of `result`. Results must arrive in order.

        With lines or zones, this also counts `result`, whose totals are drawn.
        """
        if self._current_source is None:
            self.output_directory.remove_files(self._stale_names)
        if self._counter:
            result = self._count_result(self._counter, result)
        if self._current_source is None or self._current_source[0] != result.source:
            self._current_source = result.source, self._allocate_source_path(result)
        source_name, visualization_path, crop_paths = self._current_source[1], None, []
        suffix = "" if result.frame is None else f"-{result.frame:06}"
        if self.config.draw:
            name = source_name
            if suffix and result.time is None:  # each page of a file is drawn separately
                name = self._reserve_unique_path(name.with_stem(name.stem + suffix))
            name = "pictures" / name
            if self._visualization is None or self._visualization[0] != name:  # else the same video
                self._visualization = name, self._add_file(name)
            visualization_path = self._visualization[1]
        if self.config.crops:
            for index, label in enumerate(result.arrays.labels.tolist()):
                name = self._class_directories[label] / f"{source_name}{suffix}-{index}.jpg"
                crop_paths.append(self._add_file(name))
        frame_path = None
        if self.config.labels and suffix:
            frame_path = self._frame_directory / source_name / f"{source_name.stem}{suffix}.jpg"
        return ResultPaths(result, visualization_path, crop_paths, frame_path)

    def render(self, paths: ResultPaths) -> tuple[ResultPaths, Pixels | None]:
        """Save the crops and the drawn image; return a drawn video frame instead. Thread-safe."""
        result, visualization_path, crop_paths, frame_path = paths
        if frame_path:
            frame_path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(result.pixels).save(frame_path, quality=95)
        for path, crop in zip(crop_paths, result.crops() if crop_paths else [], strict=True):
            crop.save(path, quality=95)
        if visualization_path and result.time is not None:
            return paths, result.draw_array(self.config.font)
        if visualization_path:
            result.draw(self.config.font).save(visualization_path, quality=90, compress_level=1)
        return paths, None

    def append(self, paths: ResultPaths, video_frame: Pixels | None) -> None:
        """Append the result to `detections.jsonl`, and `video_frame` to its video, in order."""
        result = paths.result
        self._append_records(DETECTIONS_FILE, [result.to_json()], flush=result.live)
        if result.events:
            self._append_events(result.events)
        if video_frame is not None and paths.visualization_path:
            self._get_video_writer(paths.visualization_path, result).write(video_frame, result.time)
        elif paths.visualization_path and result.time is None:
            self._record_file(paths.visualization_path)
        for path in paths.crop_paths:
            self._record_file(path)
        if self.config.labels:
            from detectors.datasets.dataset import OBJECT_DTYPE

            objects = np.zeros(len(result), OBJECT_DTYPE)
            objects["box"], objects["label"] = result.boxes.numpy().round(2), result.labels.numpy()
            objects["area"] = (objects["box"][:, 2:] - objects["box"][:, :2]).prod(1)
            image, has_area = str(paths.frame_path or result.source), objects["area"] > 0
            self._annotated_images.append((image, (result.height, result.width), objects[has_area]))
            self._scores_by_image[image] = result.scores.numpy()[has_area].tolist()

    def adopt(self, result: Result, rendered_paths: Sequence[Path]) -> Result:
        """Append `result`, whose files an earlier writer rendered to `rendered_paths`."""
        paths = self.allocate_paths(result)
        is_first_frame = result.time is None or paths.visualization_path != self._adopted_video
        for rendered_path, path in zip(rendered_paths, paths.files, strict=True):
            if path != paths.visualization_path or is_first_frame:
                path.parent.mkdir(parents=True, exist_ok=True)
                rendered_path.replace(path)
        if result.time is not None and paths.visualization_path and is_first_frame:
            self._record_file(paths.visualization_path)
            self._adopted_video = paths.visualization_path
        self.append(paths, None)
        return paths.result

    def close_video(self) -> None:
        """Complete the video that is being written, if any."""
        self._video_exit_stack.close()

    def write_counts(self) -> Counts | None:
        """With lines or zones, write the remaining events and the counts; return the counts."""
        if self._counter is None:
            return None
        self._append_events(self._counter.finish())
        self.write_text(COUNTS_FILE, json.dumps(self._counter.counts, indent=2, ensure_ascii=False))
        return self._counter.counts

    def write_labels(self) -> list[str]:
        """Write the images and their detections as a dataset; return warnings on what it omits."""
        if not (self.config.labels and self._annotated_images):
            return []
        from detectors.datasets.convert import write_dataset_files
        from detectors.datasets.dataset import Dataset, Split

        paths, sizes, objects = zip(*self._annotated_images, strict=True)
        offsets = np.cumsum([0, *map(len, objects)])
        split = Split(paths, np.array(sizes), np.concatenate(objects), offsets, range(len(paths)))
        dataset = Dataset("", self.class_names, {"train": split})
        with (
            nullcontext(self._staging_directory)
            if self._staging_directory
            else self.output_directory.stage_files()
        ) as staging_directory:
            warnings = write_dataset_files(
                dataset,
                self.config.labels,
                staging_directory / "labels",
                scores=self._scores_by_image,
            )
            write_output_marker(staging_directory / "labels")
        return warnings

    def _count_result(self, counter: ObjectCounter, result: Result) -> Result:
        """Return `result` with its events, after those that the end of a video confirms."""
        final_events = counter.finish() if result.starts_sequence(self._previous_result) else []
        self._previous_result = result = counter.update(result)
        return replace(result, events=(*final_events, *result.events))

    def _append_events(self, events: Sequence[CountEvent]) -> None:
        self._append_records(EVENTS_FILE, [event._asdict() for event in events], flush=True)

    def _append_records(self, name: str, records: Sequence[object], *, flush: bool) -> None:
        """Append a line of JSON per record to the output file `name`."""
        if name not in self._jsonl_files:
            self._exit_stack.callback(self._record_file, path := self._add_file(name))
            file = path.open("w", encoding="utf-8", errors="backslashreplace")
            self._jsonl_files[name] = self._exit_stack.enter_context(file)
        for record in records:
            print(json.dumps(record, ensure_ascii=False), file=self._jsonl_files[name], flush=flush)

    def _add_file(self, name: str | Path) -> Path:
        """Return the path at which to write the output file `name`."""
        if self._staging_directory is None:
            return self.output_directory.add_file(name)
        (path := self._staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def _record_file(self, path: Path) -> None:
        if self._staging_directory is None:
            self.output_directory.record_file(path)

    def _get_video_writer(self, path: Path, result: Result) -> VideoWriter:
        """Return the open writer of `path`, closing that of the previous video."""
        if self._video is None or self._video[0] != path:
            from detectors.io.video import VideoWriter, read_duration  # PyAV is slow to import

            self.close_video()
            fps, end_time = (result.frame_rate or DEFAULT_FPS) / self._frame_stride, None
            if self._frame_stride > 1 and isinstance(result.source, Path):
                end_time = read_duration(result.source)
            writer = VideoWriter(
                path, fps, result.width, result.height, live=result.live, end_time=end_time
            )
            self._video = path, writer
            self._video_exit_stack.callback(self._record_file, path)
            self._video_exit_stack.callback(writer.close)
        return self._video[1]

    def _allocate_source_path(self, result: Result) -> Path:
        """Return a unique relative output path for the source of `result`."""
        source = result.source
        if isinstance(source, Path):
            # A glob may contain `..`, but no output may leave the output directory.
            name = Path(*("_" if x == ".." else x for x in source.relative_to(self.root).parts))
        elif isinstance(source, str):
            name = Path(re.sub(r"[^\w.]+", "-", source.partition("?")[0]).strip("-")[:100])
        else:
            name = Path(f"camera-{source}")
        default_suffix = ".jpg" if result.time is None else ".mp4"
        valid_suffixes = WRITABLE_IMAGE_SUFFIXES if result.time is None else {default_suffix}
        return self._reserve_unique_path(
            name if name.suffix.lower() in valid_suffixes else Path(f"{name}{default_suffix}")
        )

    def _reserve_unique_path(self, name: Path) -> Path:
        """Return `name`, with a number appended if it is reserved in any letter case."""
        path, numbers = name, itertools.count(2)
        while str(path).casefold() in self._reserved_paths:
            path = name.with_stem(f"{name.stem}-{next(numbers)}")
        self._reserved_paths.add(str(path).casefold())
        return path


def _sanitize_file_name(name: str) -> str:
    """Percent-encode the characters that some file system forbids: / becomes %2F."""
    return UNSAFE_FILENAME_PATTERN.sub(lambda x: f"%{ord(x[0]):02X}", name[:60]) or "_"
