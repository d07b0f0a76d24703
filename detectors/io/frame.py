"""The frame type that every prediction source yields."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from detectors.errors import DataError
from detectors.preprocessing import Pixels

DEFAULT_FPS = 30.0  # for a source that declares no frame rate
MAX_LISTED_FRAMES = 10
# A file path, a redacted URL, a camera index, or None for in-memory input.
FrameSource = Path | str | int | None
ErrorCallback = Callable[[DataError], None]


class PartialReadError(DataError):
    """Some frames of a source could not be read; the others were yielded."""


class Frame(NamedTuple):
    """An image, a page of a document, or a frame of a video."""

    source: FrameSource
    pixels: Pixels | None = None  # EXIF-transposed RGB; None until an image file is decoded
    number: int | None = None  # zero-based page or frame index in the source
    time: float | None = None  # seconds since the first frame
    fps: float | None = None  # mean frame rate
    live: bool = False  # the source is a camera or a live stream


def describe_corrupt_frames(indices: Sequence[int]) -> str:
    """Return the part of a `PartialReadError` message that lists the skipped frame `indices`."""
    listed_indices = ", ".join(map(str, indices[:MAX_LISTED_FRAMES]))
    if len(indices) > MAX_LISTED_FRAMES:
        listed_indices += ", ..."
    noun = "frame" if len(indices) == 1 else "frames"
    return f"has {len(indices):,} corrupt {noun}, skipped ({listed_indices})"
