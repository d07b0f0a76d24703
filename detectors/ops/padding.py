"""Operations on padded batches that need no host synchronization."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from detectors.structures import Targets

MIN_BUCKET_SIZE = 8


def batched_gather(values: Tensor, index: Tensor) -> Tensor:
    """Return, for each image, the rows `index` [B, ...] of `values` [B, N, ...]."""
    batch_size, row_count = values.shape[:2]
    first_row = torch.arange(batch_size, device=index.device)[:, None] * row_count
    rows = values.flatten(0, 1).index_select(0, (index.flatten(1) + first_row).flatten())
    return rows.unflatten(0, index.shape)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is True, or zero if it is all False."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def scatter_max(values: Tensor, index: Tensor, output_length: int) -> Tensor:
    """Scatter non-negative `values` [B, M] to `index` in zeros [B, output_length], by maximum."""
    return values.new_zeros(len(values), output_length).scatter_reduce(1, index, values, "amax")


def sanitize_padding(targets: Targets) -> Targets:
    """Replace padding with unit boxes of class 0, which are safe for division and indexing."""
    unit_box = torch.arange(4, device=targets.boxes.device) // 2
    boxes = torch.where(targets.valid[..., None], targets.boxes.float(), unit_box)
    return Targets(boxes, targets.labels * targets.valid, targets.valid)


def pack_targets(targets: Targets) -> Targets:
    """Move valid boxes to the front and pad to the next power of two, so that few shapes occur.

    The targets must be on the CPU, as this reads values.
    """
    boxes, labels, valid = (part.numpy() for part in targets)
    box_counts = valid.sum(1)
    bucket_size = max(MIN_BUCKET_SIZE, 1 << (int(box_counts.max()) - 1).bit_length())
    return _build_targets(boxes[valid], labels[valid], box_counts, bucket_size)


def pad_boxes(boxes: Sequence[ArrayLike], labels: Sequence[ArrayLike] | None = None) -> Targets:
    """Stack each image's boxes [N, 4] and labels [N], which are arrays or CPU tensors."""
    box_arrays = [np.asarray(image_boxes) for image_boxes in boxes]
    box_counts = np.array([len(image_boxes) for image_boxes in box_arrays])
    all_labels = 0 if labels is None else np.concatenate([np.asarray(x) for x in labels])
    slot_count = max(int(box_counts.max()), 1)
    return _build_targets(np.concatenate(box_arrays), all_labels, box_counts, slot_count)


def _build_targets(
    boxes: ArrayLike, labels: ArrayLike, box_counts: NDArray[np.integer], slot_count: int
) -> Targets:
    """Distribute the concatenated boxes and labels of a batch over `slot_count` slots per image."""
    valid = np.arange(slot_count) < box_counts[:, None]
    padded_boxes = np.zeros((*valid.shape, 4), np.float32)
    padded_labels = np.zeros(valid.shape, np.int64)
    padded_boxes[valid], padded_labels[valid] = boxes, labels
    return Targets(*map(torch.from_numpy, (padded_boxes, padded_labels, valid)))
