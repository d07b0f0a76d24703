"""Per-batch transforms that recolor, blend, mask or paste pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from torch import Tensor

from detectors.data.transforms.base import PixelTransform
from detectors.data.transforms.warp import can_use_kernels, can_use_opencv, is_close_image
from detectors.errors import ConfigError, validate_choice, validate_int, validate_range
from detectors.kernels.fallback import FastPath, get_constant_key
from detectors.ops.boxes import box_wh
from detectors.ops.padding import pack_targets, pad_boxes
from detectors.preprocessing import PADDING_VALUE, to_unit_range
from detectors.structures import Batch, Targets

PASTE_ATTEMPT_COUNT = 100


@dataclass(frozen=True, kw_only=True)
class HSV(PixelTransform):
    """Rotate the hue by ± `hue` of a circle, and scale by 1 ± `saturation` and 1 ± `value`.

    These are a rotation about, and scalings across and along, the gray axis of RGB. So one 3 x 3
    matrix per image applies all three without a conversion to HSV.
    """

    hue: float = 0.015
    saturation: float = 0.7
    value: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hue", "saturation", "value"):
            validate_range(f"HSV.{name}", getattr(self, name), 0, 1)

    def sample_parameters(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        """Return a color matrix for each image: [B, 3, 3]."""
        limits = self.hue * math.tau, self.saturation, self.value
        jitter = self.sample_jitter(rng, len(batch.images), *limits)
        angle, saturation, value = jitter[..., None, None]
        gray = np.full((3, 3), 1 / 3)
        quarter_rotation = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
        chroma = np.cos(angle) * (np.eye(3) - gray) + np.sin(angle) * quarter_rotation
        matrices = (1 + value) * (gray + (1 + saturation) * chroma)
        return torch.from_numpy(matrices.astype(np.float32))

    def apply(self, batch: Batch, parameters: Tensor) -> Batch:
        """Multiply each image's colors by its matrix in `parameters`."""
        if can_use_kernels(batch.images):
            return batch._replace(images=COLOR_KERNEL(batch.images, parameters))
        recolor = _recolor_with_opencv if can_use_opencv(batch.images) else _recolor_with_matmul
        return batch._replace(images=recolor(batch.images, parameters))


def _recolor_with_opencv(images: Tensor, matrices: Tensor) -> Tensor:
    pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
    recolored = np.stack(list(map(cv2.transform, pixels, matrices.numpy())))
    return torch.from_numpy(recolored).permute(0, 3, 1, 2)


def _recolor_with_matmul(images: Tensor, matrices: Tensor) -> Tensor:
    matrices = matrices.to(images.device, non_blocking=images.is_cuda)
    return (matrices @ to_unit_range(images).flatten(2)).clamp_(0, 1).view(images.shape)


def _recolor_with_triton(images: Tensor, matrices: Tensor) -> Tensor:
    from detectors.kernels.cuda.augmentation import recolor_images

    return recolor_images(images, matrices)


COLOR_KERNEL = FastPath(
    "The color kernel",
    _recolor_with_triton,
    _recolor_with_matmul,
    compare_fn=is_close_image,
    cache_key_fn=get_constant_key,
)


@dataclass(frozen=True, kw_only=True)
class MixUp(PixelTransform):
    """Blend in another image and its boxes, by a Beta(`alpha`, `alpha`) weight."""

    source_image_count = 2
    p: float = 0.15
    until: float = 0.75
    alpha: float = 32.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_range("MixUp.alpha", self.alpha, 0.01)

    def sample_parameters(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        """Return the weight [B] of each image's partner; 0 for images that are not blended."""
        image_count = len(batch.images)
        is_blended = self.sample_apply_mask(rng, image_count) & (image_count > 1)
        if not is_blended.any():
            return torch.zeros(image_count)
        return torch.from_numpy(rng.beta(self.alpha, self.alpha, image_count) * is_blended).float()

    def apply(self, batch: Batch, parameters: Tensor) -> Batch:
        weights, is_blended = parameters, parameters > 0
        if not is_blended.any():
            return batch
        images = to_unit_range(batch.images)
        images = images.lerp(
            images.roll(1, 0),
            weights.to(images.device, non_blocking=images.is_cuda).view(-1, 1, 1, 1),
        )

        def merge_partner_targets(targets: Targets) -> Targets:
            partners = Targets(*(part.roll(1, 0) for part in targets))
            partners = partners._replace(valid=partners.valid & is_blended[:, None])
            return pack_targets(
                Targets(*(torch.cat(pair, 1) for pair in zip(targets, partners, strict=True)))
            )

        content_boxes, partner_boxes = batch.content_boxes, batch.content_boxes.roll(1, 0)
        union_boxes = torch.cat(
            [
                content_boxes.minimum(partner_boxes)[:, :2],
                content_boxes.maximum(partner_boxes)[:, 2:],
            ],
            1,
        )
        return batch._replace(
            images=images,
            targets=merge_partner_targets(batch.targets),
            extra_boxes=batch.extra_boxes and merge_partner_targets(batch.extra_boxes),
            content_boxes=union_boxes.where(is_blended[:, None], content_boxes),
        )


@dataclass(frozen=True, kw_only=True)
class CutOut(PixelTransform):
    """With probability `p` per box, fill a patch of half its width and height with gray."""

    p: float = 0.2

    def sample_parameters(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        """Return each patch's minimum and maximum corner: [2, B, G, 2]; 0 for skipped boxes."""
        boxes, _, valid = batch.targets
        is_masked = torch.from_numpy(self.sample_apply_mask(rng, valid.numel())).view_as(valid)
        half = box_wh(boxes) / 2
        start = boxes[..., :2] + half * torch.from_numpy(rng.random(half.shape, np.float32))
        return torch.stack([start, start + half]).where((valid & is_masked)[..., None], 0)

    def apply(self, batch: Batch, parameters: Tensor) -> Batch:
        start, end = parameters.to(batch.images.device, non_blocking=batch.images.is_cuda)

        def compute_axis_mask(axis: int, length: int) -> Tensor:  # [B, G, length]
            centers = torch.arange(length, device=start.device) + 0.5
            return ((centers >= start[..., axis, None]) & (centers < end[..., axis, None])).float()

        height, width = batch.images.shape[2:]
        mask = compute_axis_mask(1, height).mT @ compute_axis_mask(0, width) > 0
        return batch._replace(
            images=to_unit_range(batch.images).masked_fill(mask[:, None], PADDING_VALUE / 255)
        )


class PatchCopy(NamedTuple):
    """One rectangle of pixels that `Replicate` copies within an image."""

    image_index: int
    source_box: tuple[int, int, int, int]
    destination: tuple[int, int]  # x and y of the top left corner


@dataclass(frozen=True, kw_only=True)
class Replicate(PixelTransform):
    """Paste each box of `classes` (default: all) up to `times` more times where there is no box."""

    classes: Sequence[str] | None = None
    times: int = 1
    labels: Sequence[int] | None = field(default=None, repr=False)  # set by `bind_classes`

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_int("Replicate.times", self.times)
        if not isinstance(self.classes, list | tuple | None):
            raise ConfigError(f"Replicate.classes must be a list of names; got {self.classes!r}")

    def bind_classes(self, class_names: Sequence[str]) -> Self:
        if self.classes is None:
            return self
        for name in self.classes:
            validate_choice("each of Replicate.classes", str(name), class_names)
        return replace(self, labels=[class_names.index(str(name)) for name in self.classes])

    def sample_parameters(
        self, batch: Batch, rng: np.random.Generator
    ) -> tuple[list[PatchCopy], Targets]:
        """Return the patches to copy, and the targets that include the copies."""
        if self.classes is not None and self.labels is None:
            raise ConfigError("Replicate needs the class names; call bind_classes first")
        copies, batch_boxes, batch_labels = [], [], []
        for index, is_applied in enumerate(self.sample_apply_mask(rng, len(batch.images))):
            valid = batch.targets.valid[index]
            boxes = batch.targets.boxes[index, valid].numpy()
            labels = batch.targets.labels[index, valid].tolist()
            originals = [n for n, x in enumerate(labels) if self.labels is None or x in self.labels]
            for original in originals * self.times if is_applied else []:
                x1, y1 = np.floor(boxes[original, :2]).astype(int)
                x2, y2 = np.ceil(boxes[original, 2:]).astype(int)
                if corner := _find_free_position(
                    x2 - x1, y2 - y1, batch.content_boxes[index].numpy(), boxes, rng
                ):
                    copies.append(PatchCopy(index, (x1, y1, x2, y2), corner))
                    offset = np.tile([corner[0] - x1, corner[1] - y1], 2)
                    boxes = np.vstack([boxes, boxes[original] + offset])
                    labels.append(labels[original])
            batch_boxes.append(boxes)
            batch_labels.append(labels)
        return copies, pack_targets(pad_boxes(batch_boxes, batch_labels))

    def apply(self, batch: Batch, parameters: tuple[list[PatchCopy], Targets]) -> Batch:
        (copies, targets), images = parameters, batch.images.clone()
        for index, (x1, y1, x2, y2), (x, y) in copies:
            patch = batch.images[index, :, y1:y2, x1:x2]
            images[index, :, y : y + patch.shape[1], x : x + patch.shape[2]] = patch
        return batch._replace(images=images, targets=targets)


def _find_free_position(
    width: int, height: int, content_box: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
) -> tuple[int, int] | None:
    """Return a top left corner in `content_box` at which a patch overlaps none of `boxes`."""
    low, high = np.ceil(content_box[:2]), np.floor(content_box[2:]) - (width, height)
    if (high < low).any():
        return None
    corners = rng.integers(low, high + 1, (PASTE_ATTEMPT_COUNT, 2))[:, None]
    overlaps = (corners < boxes[:, 2:]) & (corners + np.array([width, height]) > boxes[:, :2])
    free = corners[~overlaps.all(2).any(1), 0]
    return (int(free[0, 0]), int(free[0, 1])) if len(free) else None
