"""`Result`, the detections of one image or video frame."""

from __future__ import annotations

import io
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from detectors.io.frame import FrameSource
from detectors.io.image import read_image
from detectors.io.multiframe import count_pages, read_pages
from detectors.preprocessing import Pixels, ValueRange
from detectors.structures import Detections, to_numpy
from detectors.visualization.draw import draw_boxes
from detectors.visualization.overlays import Overlay, draw_overlays

if TYPE_CHECKING:
    import pandas
    import supervision
    from torch import Tensor

    from detectors.inference.counting import CountEvent

NOTEBOOK_MAX_IMAGE_SIZE = 1024


class TensorField:
    """A dataclass field that stores a NumPy array, and is read as a tensor in the same memory.

    A job that only writes its results therefore does not import torch.
    """

    def __init__(self, *, is_optional: bool = False) -> None:
        self.is_optional = is_optional

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self.name] = None if value is None else to_numpy(value)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None and not self.is_optional:  # `dataclass` reads the default this way
            raise AttributeError(self.name)
        if instance is None or (array := vars(instance)[self.name]) is None:
            return None
        import torch

        return torch.from_numpy(array)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Detections by descending score, as CPU tensors in pixels of the EXIF-transposed image.

    It is indexed like its tensors: `result[result.scores > 0.5]` is a result with fewer detections.
    """

    boxes: TensorField = TensorField()  # [K, 4] x1, y1, x2, y2
    scores: TensorField = TensorField()  # [K]
    labels: TensorField = TensorField()  # [K] indices into `class_names`
    # mypy takes a `TensorField` for a default value.
    width: int  # type: ignore[misc]
    height: int  # type: ignore[misc]
    class_names: Sequence[str]  # type: ignore[misc]
    source: FrameSource = None
    frame: int | None = None  # the frame index in a video, or the page index in a file
    time: float | None = None  # seconds since the video's first frame
    frame_rate: float | None = None
    live: bool = False  # whether the source is a camera or a live stream
    # [K] with track=True: the track ID, or -1 until confirmed
    tracks: TensorField = TensorField(is_optional=True)
    cutoff: float = 0  # if max_detections was reached, the score below which boxes may be missing
    cached_pixels: Pixels | None = None  # if None, `pixels` reads `source` again
    value_range: ValueRange | None = None
    events: Sequence[CountEvent] = ()  # from `ObjectCounter`: those that this frame confirmed
    overlays: Sequence[Overlay] = ()  # from `ObjectCounter`: the lines, zones and totals to draw

    def __len__(self) -> int:
        return len(self.arrays.boxes)

    def __getitem__(self, index: Any) -> Result:
        """Select detections by a mask, a list of indices, a slice or one index."""
        import torch

        rows = torch.arange(len(self))[index].reshape(-1)
        tensors: dict[str, Any] = {name: tensor[rows] for name, tensor in self.to_dict().items()}
        return replace(self, **tensors)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(self.names).most_common())
        source = "an image" if self.source is None else self.source
        frame = "" if self.frame is None else f"frame {self.frame} of "
        size = f"{self.width} x {self.height}"
        return f"<Result of {frame}{source} ({size}): {counts or 'no detections'}>"

    @property
    def arrays(self) -> Detections[np.ndarray]:
        """`boxes`, `scores` and `labels` as NumPy arrays, which does not import torch."""
        return Detections(*(vars(self)[name] for name in Detections._fields))

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[label] for label in self.arrays.labels.tolist()]

    @property
    def capped(self) -> bool:
        """Whether `max_detections` was reached, so that objects may be missing."""
        return self.cutoff > 0

    @property
    def pixels(self) -> Pixels:
        """The RGB image [H, W, 3], read from `source` unless it is cached."""
        if self.cached_pixels is not None:
            return self.cached_pixels
        assert isinstance(self.source, Path)
        if self.frame is None:
            return read_image(self.source, value_range=self.value_range)
        if count_pages(self.source) > 1:
            pages = read_pages(self.source, self.value_range)
            return next(x.pixels for x in pages if x.number == self.frame and x.pixels is not None)
        from detectors.io.video import read_frame  # PyAV is slow to import

        return read_frame(self.source, self.frame, self.time or 0)

    def release_pixels(self) -> Result:
        """Return the result without `cached_pixels`."""
        fields: dict[str, Any] = {**vars(self), "cached_pixels": None}
        return Result(**fields)  # `replace` would import torch

    def draw(self, font: str | Path | None = None) -> Image.Image:
        """Return the image with the detections drawn on it.

        `font` is a font file. It defaults to an installed font that covers the class names.
        """
        return Image.fromarray(self.draw_array(font))

    def draw_array(self, font: str | Path | None = None) -> Pixels:
        """Return the image of `draw` as an RGB array."""
        boxes, scores, labels = self.arrays
        image = draw_boxes(self.pixels, boxes, labels, self.class_names, scores, font, self.tracks)
        draw_overlays(image, self.overlays, font)
        return image

    def starts_sequence(self, previous: Result | None) -> bool:
        """Return whether this frame does not continue the video of the result `previous`.

        The images of one directory are treated as the frames of a video.
        """

        def get_sequence_key(result: Result) -> object:
            is_image_file = isinstance(result.source, Path) and result.frame is None
            source = Path(str(result.source)).parent if is_image_file else result.source
            return source, result.height, result.width

        return (
            previous is None
            or self.frame == 0
            or get_sequence_key(self) != get_sequence_key(previous)
        )

    def crops(self) -> list[Image.Image]:
        """Return the image region of each detection."""
        pixels = self.pixels
        return [
            Image.fromarray(pixels[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)])
            for x1, y1, x2, y2 in self.arrays.boxes.tolist()
        ]

    def records(self) -> list[dict[str, Any]]:
        """Return a JSON-serializable box, score, label and, if tracked, track ID per detection."""
        boxes, scores, _ = self.arrays
        rows = zip(boxes.tolist(), scores.tolist(), self.names, strict=True)
        records = [
            {"box": [round(x, 2) for x in box], "score": round(score, 5), "label": name}
            for box, score, name in rows
        ]
        if self.tracks is not None:
            for record, track in zip(records, self.tracks.tolist(), strict=True):
                record["track"] = track if track >= 0 else None
        return records

    def to_dict(self) -> dict[str, Tensor]:
        """Return `boxes`, `scores` and `labels`, as torchmetrics takes them, and any `tracks`."""
        tensors = {"boxes": self.boxes, "scores": self.scores, "labels": self.labels}
        return tensors if self.tracks is None else tensors | {"tracks": self.tracks}

    def to_pandas(self) -> pandas.DataFrame:
        """Return a row per detection: x1, y1, x2, y2, score, label, name and, if tracked, track."""
        import pandas  # not a dependency

        table = pandas.DataFrame(self.boxes.numpy(), columns=["x1", "y1", "x2", "y2"], copy=True)
        table["score"], table["label"] = self.scores.numpy(), self.labels.numpy()
        table["name"] = pandas.Series(self.names, dtype=str)
        if self.tracks is not None:
            table["track"] = self.tracks.numpy()
        return table

    def to_supervision(self) -> supervision.Detections:
        """Return a copy as supervision's `Detections`, with names in `data["class_name"]`."""
        import supervision  # not a dependency

        arrays = {name: tensor.numpy().copy() for name, tensor in self.to_dict().items()}
        return supervision.Detections(
            xyxy=arrays["boxes"],
            confidence=arrays["scores"],
            class_id=arrays["labels"],
            tracker_id=arrays.get("tracks"),
            data={"class_name": np.array(self.names, str)},
        )

    def to_json(self) -> dict[str, Any]:
        """Return the result's line of `detections.jsonl`."""
        record: dict[str, Any] = {"source": None if self.source is None else str(self.source)}
        if self.frame is not None:
            record["frame"] = self.frame
        if self.time is not None:
            record["time"] = round(self.time, 6)
        record["width"], record["height"] = self.width, self.height
        if self.capped:
            record["capped"] = True
        return record | {"detections": self.records()}

    def _repr_jpeg_(self) -> bytes:
        image, buffer = self.draw(), io.BytesIO()
        image.thumbnail((NOTEBOOK_MAX_IMAGE_SIZE, NOTEBOOK_MAX_IMAGE_SIZE))
        image.save(buffer, "JPEG", quality=90)
        return buffer.getvalue()
