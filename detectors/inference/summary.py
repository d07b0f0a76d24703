"""`PredictionSummary`, the totals that a prediction job returns and prints."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from detectors.errors import DataError
from detectors.inference.counting import Counts, format_counts
from detectors.inference.result import Result
from detectors.inference.writers import SKIPPED_LOG_FILE
from detectors.io.walk import MediaListing

MAX_SUMMARY_ITEMS = 12  # the number of classes, and of failures, that the summary lists
MIN_OBJECT_FRAMES = 3  # a shorter track is usually a false positive or a fragment of another


@dataclass(repr=False)
class PredictionSummary:
    """The image, frame and detection counts of a prediction job, and its read errors."""

    folder: Path
    listing: MediaListing
    images: int = 0
    frames: int = 0  # of videos and streams
    detections: Counter[str] = field(default_factory=Counter)  # by class name
    failures: list[DataError] = field(default_factory=list)
    counts: Counts | None = None  # with `lines` or `zones`, the content of counts.json
    track_class_counts: dict[int, Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )

    @property
    def objects(self) -> Counter[str]:
        """With `track=True`, the number of tracks by their most frequent class name.

        A track counts once its ID has been reported in `MIN_OBJECT_FRAMES` frames.
        """
        return Counter(
            counts.most_common(1)[0][0]
            for counts in self.track_class_counts.values()
            if counts.total() >= MIN_OBJECT_FRAMES
        )

    def add(self, result: Result) -> None:
        """Add `result` to the counts."""
        self.images += result.time is None
        self.frames += result.time is not None
        self.detections.update(names := result.names)
        if result.tracks is not None:
            for track_id, name in zip(result.tracks.tolist(), names, strict=True):
                if track_id >= 0:
                    self.track_class_counts[track_id][name] += 1

    def __repr__(self) -> str:
        counts = {"image": self.images, "frame": self.frames}
        inputs = [f"{n:,} {unit}{'s' if n > 1 else ''}" for unit, n in counts.items() if n]
        lines = []
        if inputs:
            detections = _format_class_counts(self.detections, MAX_SUMMARY_ITEMS)
            lines.append(f"Detections in {' and '.join(inputs)}: {detections}")
        if self.track_class_counts:
            objects = self.objects
            line = f"Distinct objects: {_format_class_counts(objects, len(objects))}"
            if short_count := len(self.track_class_counts) - objects.total():
                line += f" (tracks under {MIN_OBJECT_FRAMES} frames, not counted: {short_count:,})"
            lines.append(line)
        lines += format_counts(self.counts or {})
        lines += self.listing.describe_skipped_paths()
        lines += [f"Skipped: {error}" for error in self.failures[:MAX_SUMMARY_ITEMS]]
        if (omitted_count := len(self.failures) - MAX_SUMMARY_ITEMS) > 0:
            lines.append(f"Skipped: {omitted_count:,} more; see {self.folder / SKIPPED_LOG_FILE}")
        return "\n".join([*lines, f"Written to {self.folder}"])


def _format_class_counts(counts: Counter[str], max_classes: int) -> str:
    items = [f"{n:,} {name}" for name, n in counts.most_common(max_classes)]
    if len(counts) > max_classes:
        items.append(f"and {len(counts) - max_classes} more classes")
    return ", ".join(items) or "none"
