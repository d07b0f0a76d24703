"""Resize and pad images to the network's input size, and map boxes back to the original."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from detectors.errors import ConfigError, validate_choice, validate_int, validate_range
from detectors.structures import ArrayT, Detections, Size, get_array_module

if TYPE_CHECKING:
    import torch
    from torch import Tensor


Pixels = NDArray[np.uint8]  # [H, W, 3] RGB
ValueRange = tuple[float, float]  # the values of a high-bit-depth image that become black and white
PADDING_VALUE = 114
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 32, 8192
EXPLICIT_RANGE_KEY = "has_explicit_value_range"


class ExplicitValueRange(tuple[float, float]):
    """A `ValueRange` that the user set. Unlike a measured one, it applies to every image."""

    __slots__ = ()


def parse_image_size(size: int | Sequence[int]) -> Size:
    """Return (height, width) from one side length or from a pair."""
    lengths: list[Any] = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(lengths) != 2 or isinstance(size, str):
        raise ConfigError(f"image_size must be an integer or [height,width]; got {size!r}")
    for length in lengths:
        validate_int("image_size", length)
    return int(lengths[0]), int(lengths[1])


def validate_image_size(size: Size, multiple: int, model_name: str) -> None:
    """Raise `ConfigError` unless both sides of `size` are in range and divisible by `multiple`."""
    if not MIN_IMAGE_SIZE <= min(size) <= max(size) <= MAX_IMAGE_SIZE:
        raise ConfigError(
            f"image_size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}; got {list(size)}"
        )
    for length in size:
        if length % multiple:
            nearest = sorted({max(length // multiple, 1) * multiple, length + -length % multiple})
            raise ConfigError(
                f"image_size must be a multiple of {multiple} for {model_name}; got {length}. "
                f"Use {' or '.join(map(str, nearest))}."
            )


def parse_value_range(values: Sequence[float] | None) -> ValueRange | None:
    """Return `values` as a validated (minimum, maximum), or None."""
    match values:
        case None:
            return None
        case [low, high] if all(isinstance(x, Real) for x in values) and 0 < high - low < math.inf:
            return float(low), float(high)
    raise ConfigError(
        f"value_range must be two increasing numbers, such as [0,4095]; got {values!r}"
    )


class LetterboxTransform(NamedTuple):
    """The resizing and padding of one image, in integer pixels."""

    original_size: Size
    resized_size: Size
    padded_size: Size
    padding_value: int = PADDING_VALUE

    @property
    def content_box(self) -> tuple[int, int, int, int]:
        """x1, y1, x2, y2 in the padded image. An odd pixel of padding is at the bottom or right."""
        height, width = self.resized_size
        top, left = (self.padded_size[0] - height) // 2, (self.padded_size[1] - width) // 2
        return left, top, left + width, top + height

    def resize(self, pixels: Pixels) -> Pixels:
        """Resize `pixels` to `resized_size`, without padding."""
        if pixels.shape[:2] == self.resized_size:
            return pixels
        return np.asarray(
            cv2.resize(pixels, self.resized_size[::-1], interpolation=cv2.INTER_LINEAR)
        )

    def apply_to_boxes(self, boxes: NDArray[np.floating]) -> NDArray[np.float32]:
        """Map boxes [N, 4] from the original image to the padded one."""
        return (boxes * self.scale + self.content_box[:2] * 2).astype(np.float32)

    def restore_detections(self, detections: Detections[ArrayT]) -> Detections[ArrayT]:
        """Map boxes to the original image and clip them; drop those entirely in the padding."""
        boxes, xp = detections.boxes, get_array_module(detections.boxes)
        offset, scale, limit = xp.asarray(
            [self.content_box[:2] * 2, self.scale, self.original_size[::-1] * 2],
            dtype=boxes.dtype,
            device=boxes.device,
        )
        boxes = xp.minimum(((boxes - offset) / scale).clip(0), limit)
        return detections._replace(boxes=boxes).select((boxes[:, 2:] > boxes[:, :2]).all(1))

    @property
    def scale(self) -> tuple[float, ...]:
        """The scale factor for each of a box's four coordinates."""
        return (
            self.resized_size[1] / self.original_size[1],
            self.resized_size[0] / self.original_size[0],
        ) * 2


@dataclass(frozen=True)
class Preprocessing:
    """The input format that a network was trained on. It is stored with the weights.

    Attributes:
        size: height and width of the input.
        stretch: fill the input, instead of keeping the aspect ratio and padding (letterbox).
        trim_to: if set, padding is reduced to the next multiple of this, to save computation.
        value_range: the values of 16-bit and floating-point images that become black and white.
            Without it, each such image is scaled by its own range.
        tile: if set, the network was trained on crops with this side, at full resolution.
    """

    size: Size
    stretch: bool = False
    trim_to: int | None = None
    padding_value: int = PADDING_VALUE
    value_range: ValueRange | None = None
    tile: int | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Preprocessing:
        """Validate and load the values stored in a checkpoint or an export."""
        fields = {**fields}
        value_range = parse_value_range(fields.get("value_range"))
        if fields.pop(EXPLICIT_RANGE_KEY, False) and value_range:
            value_range = ExplicitValueRange(value_range)
        stored = cls(
            **{**fields, "size": parse_image_size(fields["size"]), "value_range": value_range}
        )
        validate_int("tile", 1 if stored.tile is None else stored.tile)
        validate_choice("stretch", stored.stretch, [True, False])
        validate_int("trim_to", 1 if stored.trim_to is None else stored.trim_to)
        validate_range("padding_value", stored.padding_value, 0, 255)
        return stored

    def to_dict(self) -> dict[str, Any]:
        """Return the plain values that `from_dict` loads."""
        fields = asdict(self)
        if isinstance(self.value_range, ExplicitValueRange):
            fields |= {"value_range": tuple(self.value_range), EXPLICIT_RANGE_KEY: True}
        return fields

    def compute_letterbox(self, original_size: Size) -> LetterboxTransform:
        """Return the transform for an image of `original_size`."""
        if self.stretch:
            return LetterboxTransform(original_size, self.size, self.size)
        ratio = min(self.size[0] / original_size[0], self.size[1] / original_size[1])
        height, width = (max(round(length * ratio), 1) for length in original_size)
        padded = self.size
        if multiple := self.trim_to:
            padded = (
                min(height + -height % multiple, padded[0]),
                min(width + -width % multiple, padded[1]),
            )
        return LetterboxTransform(original_size, (height, width), padded, self.padding_value)


def pad_and_stack_arrays(
    images: Sequence[Pixels], letterboxes: Sequence[LetterboxTransform]
) -> NDArray[np.uint8]:
    """Resize and pad images to one size; return [B, 3, H, W] in channels-last memory."""
    batch = np.empty((len(images), *letterboxes[0].padded_size, 3), np.uint8)
    for padded, pixels, letterbox in zip(batch, images, letterboxes, strict=True):
        left, top, right, bottom = letterbox.content_box
        for margin in padded[:top], padded[bottom:], padded[:, :left], padded[:, right:]:
            margin[...] = letterbox.padding_value
        padded[top:bottom, left:right] = letterbox.resize(pixels)
    return batch.transpose(0, 3, 1, 2)


def pad_and_stack_images(
    images: Sequence[Pixels], letterboxes: Sequence[LetterboxTransform]
) -> Tensor:
    """Return the result of `pad_and_stack_arrays` as a tensor."""
    import torch

    return torch.from_numpy(pad_and_stack_arrays(images, letterboxes))


def to_unit_range(images: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Convert `images` to `dtype`, by default float32, in 0..1. Floats are not rescaled."""
    converted = images.float() if dtype is None else images.to(dtype)
    return converted if images.is_floating_point() else converted.div_(255)
