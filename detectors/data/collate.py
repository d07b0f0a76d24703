"""Batches for an ordinary `DataLoader`, and their conversion to the input of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detectors.data.ignore_regions import mask_ignore_regions
from detectors.datasets.dataset import Objects, Split
from detectors.datasets.samples import SampleError, convert_image, convert_sample, convert_target
from detectors.errors import ConfigError
from detectors.ops.padding import pack_targets, pad_boxes
from detectors.preprocessing import LetterboxTransform, Pixels, Preprocessing, pad_and_stack_images
from detectors.structures import Detections, Targets

NO_TARGET: Mapping[str, Any] = {"boxes": [], "labels": []}


class SampleBatch(NamedTuple):
    """The letterboxed samples of an ordinary `DataLoader`."""

    images: Tensor  # [B, 3, H, W] uint8
    targets: Targets  # in input pixels, without crowd regions
    letterboxes: list[LetterboxTransform]
    objects: list[Objects]  # in the pixels of the samples
    extra_boxes: Targets | None = None  # as in `Batch`

    def restore_detections(self, detections: Sequence[Detections]) -> list[Detections]:
        """Map each image's `detections` from input pixels to the pixels of its sample."""
        pairs = zip(self.letterboxes, detections, strict=True)
        return [letterbox.restore_detections(x) for letterbox, x in pairs]


class SampleDetections(NamedTuple):
    """The detections and the ground truth of one sample, in its pixels."""

    detections: Detections
    objects: Objects


def collate_fn(samples: Sequence[Any]) -> tuple[list[Tensor], list[dict[str, Any]] | None]:
    """Validate `(image, target)` samples, and return them as two lists without resizing.

    Returns:
        The uint8 RGB images [3, H, W], and the targets with "boxes" as xyxy pixels. The targets
        are None if the samples are images alone, which only prediction accepts.
    """
    if not isinstance(samples[0], tuple | list):
        return [_to_chw_tensor(pixels) for pixels in convert_images(samples)], None
    images, targets = [], []
    for index, sample in enumerate(samples):
        pixels, objects = convert_sample(sample, _format_location(index))
        fields = {
            "boxes": torch.tensor(objects["box"].copy()).float(),
            "labels": torch.tensor(objects["label"].copy()),
            "iscrowd": torch.tensor(objects["crowd"].copy()).long(),
            "difficult": torch.tensor(objects["difficult"].copy()),
            "area": torch.tensor(objects["area"].copy()).float(),
        }
        images.append(_to_chw_tensor(pixels))
        targets.append({**sample[1], **fields})
    return images, targets


def unpack_batch(batch: Any, *, ignore_targets: bool) -> tuple[Any, Any]:
    """Return the images and the targets of `batch`; with `ignore_targets`, empty targets."""
    if isinstance(batch, Tensor):
        batch = batch, None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ConfigError(
            f"a batch must be (images, targets); got {type(batch).__name__}. Use "
            "DataLoader(collate_fn=detectors.data.collate_fn)."
        )
    images, targets = batch
    return images, [NO_TARGET] * len(images) if ignore_targets else targets


def convert_images(images: Sequence[Any] | Tensor) -> list[Pixels]:
    """Return each of `images` as uint8 RGB [H, W, 3]."""
    return [convert_image(image, _format_location(index)) for index, image in enumerate(images)]


def build_sample_batch(
    images: Sequence[Pixels],
    targets: Any,
    preprocessing: Preprocessing,
    class_count: int,
    *,
    is_training: bool,
) -> SampleBatch:
    """Letterbox `images` and `targets`, one dict per image. In training, mask crowd regions."""
    if not isinstance(targets, list | tuple) or len(targets) != len(images):
        received = (
            f"{len(targets)}" if isinstance(targets, list | tuple) else type(targets).__name__
        )
        raise SampleError(
            f"targets must be a list of {len(images)} dicts, one per image; got {received}. Use "
            "(image, target) samples and DataLoader(collate_fn=detectors.data.collate_fn)."
        )
    letterboxes, objects, boxes, labels = [], [], [], []
    for index, (pixels, target) in enumerate(zip(images, targets, strict=True)):
        size = pixels.shape[0], pixels.shape[1]
        letterboxes.append(preprocessing.compute_letterbox(size))
        objects.append(convert_target(target, size, _format_location(index), class_count))
        instances = objects[-1][~objects[-1]["crowd"]]
        boxes.append(letterboxes[-1].apply_to_boxes(instances["box"]))
        labels.append(instances["label"])
    if is_training:
        images = [
            mask_ignore_regions(x, y, x.shape[:2]) for x, y in zip(images, objects, strict=True)
        ]
    padded_images = pad_and_stack_images(images, letterboxes)
    return SampleBatch(padded_images, pack_targets(pad_boxes(boxes, labels)), letterboxes, objects)


def build_split(objects: Sequence[Objects]) -> Split:
    """Return a split for `compute_coco_metrics` with these `objects` per image, and no images."""
    count, offsets = len(objects), np.cumsum([0, *map(len, objects)])
    sizes = np.ones((count, 2), np.int64)
    return Split([""] * count, sizes, np.concatenate(objects), offsets, range(count))


def _format_location(index: int) -> str:
    return f"sample {index} of the batch"


def _to_chw_tensor(pixels: Pixels) -> Tensor:
    return torch.tensor(pixels).permute(2, 0, 1)
