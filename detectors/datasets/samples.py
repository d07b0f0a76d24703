"""Validate and convert the `(image, target)` samples of a torch dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from detectors.datasets.dataset import OBJECT_DTYPE, Objects
from detectors.errors import DataError
from detectors.io.image import pil_to_pixels, to_uint8_rgb
from detectors.preprocessing import Pixels
from detectors.structures import Size

MAX_FLOAT_OVERSHOOT = 0.25  # bicubic resampling leaves values slightly outside 0..1
OPTIONAL_FIELDS = {"iscrowd": "crowd", "difficult": "difficult", "area": "area"}


class SampleError(DataError):
    """A sample of a torch dataset is invalid. Unlike a corrupt image file, it is never skipped."""


def convert_sample(
    sample: Any, location: str, class_count: int | None = None
) -> tuple[Pixels, Objects]:
    """Return the pixels and the objects of `sample`; see `convert_image` and `convert_target`."""
    image, target = unpack_sample(sample, location)
    pixels = convert_image(image, location)
    return pixels, convert_target(target, pixels.shape[:2], location, class_count)


def unpack_sample(sample: Any, location: str) -> tuple[Any, Any]:
    """Return the image and the target of `sample`, or raise if it is not a pair."""
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise SampleError(f"{location} must be a pair (image, target); got {_describe(sample)}")
    return sample[0], sample[1]


def convert_image(image: Any, location: str) -> Pixels:
    """Return a uint8 RGB copy [H, W, 3] of `image`.

    Args:
        image: a PIL image, an array [H, W, C] or a tensor [C, H, W], with 1, 3 or 4 channels, or
            either without C. Values are uint8, or floating point from 0 to 1.
        location: names the sample in errors.
    """
    if isinstance(image, Image.Image):
        if image.mode == "RGB" and not image.has_transparency_data:
            return np.asarray(image)
        if not image.mode.startswith(("I", "F")):
            # A dataset's boxes refer to the image as returned, so EXIF must not rotate it.
            return pil_to_pixels(_strip_metadata(image))
        image = np.asarray(image)
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise SampleError(
            f"{location}: image must be a PIL image, an array or a tensor; got {_describe(image)}"
        )
    values = _to_numpy(image)
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and isinstance(image, torch.Tensor):
        values = np.moveaxis(values, 0, -1)
    if not values.size or values.shape[2:] not in ((1,), (3,), (4,)):
        raise SampleError(
            f"{location}: image must be an array [height, width, 3] or a tensor [3, height, "
            f"width]; got {type(image).__name__} of shape {list(image.shape)}"
        )
    values = values[..., :3]
    if values.dtype == np.uint8:
        return to_uint8_rgb(values.copy())
    low, high = values.min(), values.max()
    if (
        values.dtype.kind != "f"
        or not -MAX_FLOAT_OVERSHOOT <= low <= high <= 1 + MAX_FLOAT_OVERSHOOT
    ):
        raise SampleError(
            f"{location}: image must be uint8, or floating point from 0 to 1 without mean and std "
            f"normalization; got {values.dtype} from {low} to {high}"
        )
    return to_uint8_rgb(values, (0, 1))


def convert_target(
    target: Any, size: Size, location: str, class_count: int | None = None
) -> Objects:
    """Return `parse_target`'s objects, clipped to `size` and without those that become empty."""
    return clip_objects(parse_target(target, location, class_count), size)


def parse_target(target: Any, location: str, class_count: int | None = None) -> Objects:
    """Validate `target`, and return its objects without clipping them.

    Args:
        target: "boxes" [N, 4] in xyxy pixels or as `tv_tensors.BoundingBoxes` of any axis-aligned
            format, integer "labels" [N], and optionally "iscrowd", "difficult" and "area" [N].
        location: names the sample in errors.
        class_count: if given, the exclusive upper bound of the labels.
    """
    if isinstance(target, Mapping) and set(target) == {"image_id"}:
        return np.zeros(0, OBJECT_DTYPE)  # torchvision's COCO wrapper, for an image without boxes
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= set(target):
        raise SampleError(
            f'{location}: target must be a dict with "boxes" and "labels"; got {_describe(target)}'
        )
    boxes = _parse_boxes(target, location)
    objects = np.zeros(len(boxes), OBJECT_DTYPE)
    objects["box"] = boxes
    labels = _parse_field(target, "labels", (len(boxes),), location)
    is_invalid = (labels < 0) | (labels != labels.round()) | (labels >= (class_count or np.inf))
    if is_invalid.any():
        bounds = f"from 0 to {class_count - 1}" if class_count else "of at least 0"
        raise SampleError(
            f'{location}: target["labels"] must be integers {bounds}, the indices of class_names; '
            f"got {labels[is_invalid][0]:g}"
        )
    objects["label"] = labels
    for key, field in OPTIONAL_FIELDS.items():
        if target.get(key) is not None:
            objects[field] = _parse_field(target, key, (len(boxes),), location)
    return objects


def clip_objects(objects: Objects, size: Size) -> Objects:
    """Return `objects` clipped to an image of `size`, without those that become empty."""
    height, width = size
    objects = objects.copy()
    objects["box"] = boxes = objects["box"].clip(0, (width, height, width, height))
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    objects["area"] = np.where(objects["area"] > 0, objects["area"], areas)
    return objects[areas > 0]


def _parse_boxes(target: Mapping[str, Any], location: str) -> NDArray[np.float64]:
    boxes = _parse_field(target, "boxes", (-1, 4), location)
    box_format = getattr(getattr(target["boxes"], "format", None), "name", "XYXY")
    if box_format == "CXCYWH":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if box_format in ("XYWH", "CXCYWH"):
        boxes[:, 2:] += boxes[:, :2]
    box_wh = boxes[:, 2:] - boxes[:, :2]
    is_swapped = (box_wh < 0).any(1)
    if is_swapped.any():
        raise SampleError(
            f'{location}: target["boxes"] must be [x1, y1, x2, y2] with x1 <= x2 and y1 <= y2; got '
            f"{boxes[is_swapped][0].tolist()}"
        )
    if len(boxes) and boxes.max() <= 1 and ((box_wh > 0) & (box_wh < 1)).all():
        raise SampleError(
            f'{location}: target["boxes"] must be in pixels, not normalized to 0..1; got '
            f"{boxes[0].tolist()}"
        )
    return boxes


def _parse_field(
    target: Mapping[str, Any], key: str, shape: tuple[int, ...], location: str
) -> NDArray[np.float64]:
    """Return a finite float64 copy of `target[key]` with `shape`, in which -1 is any length."""
    prefix = f'{location}: target["{key}"] must'
    try:
        values = _to_numpy(target[key]).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise SampleError(f"{prefix} be numbers; got {target[key]!r:.80}") from error
    if not values.size and shape[0] <= 0:
        return np.zeros((0, *shape[1:]))
    if (
        values.ndim != len(shape)
        or values.shape[1:] != shape[1:]
        or shape[0] not in (-1, len(values))
    ):
        expected = "[N, 4]" if shape[0] < 0 else f"[{shape[0]}], one value per box"
        raise SampleError(f"{prefix} have shape {expected}; got {list(values.shape)}")
    if not np.isfinite(values).all():
        raise SampleError(f"{prefix} be finite; got {values[~np.isfinite(values)][0]}")
    return values


def _to_numpy(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    tensor = values.as_subclass(torch.Tensor).detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _strip_metadata(image: Image.Image) -> Image.Image:
    """Return a copy of `image` that keeps only its pixels and transparency."""
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.info.clear()
    return image


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!r:.100}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    return type(value).__name__
