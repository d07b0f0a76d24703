"""Greedy NMS of a whole batch in one launch, with a result of fixed shape."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["candidate_count", "max_count"])
def _suppress_boxes(
    boxes: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    output: tl.tensor,
    threshold: tl.tensor,
    exponent: tl.tensor,
    candidate_count: tl.tensor,
    max_count: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Each program takes one image, and holds the kept boxes in its registers."""
    image, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    left, top = tl.zeros((SLOTS,), tl.float32), tl.zeros((SLOTS,), tl.float32)
    right, bottom = tl.zeros((SLOTS,), tl.float32), tl.zeros((SLOTS,), tl.float32)
    kept_labels, kept_indices = tl.full((SLOTS,), -1, tl.int32), tl.full((SLOTS,), -1, tl.int32)
    count, index, kept_count = tl.load(counts + image), 0, 0
    while (index < count) & (kept_count < max_count):
        offset = image * candidate_count + index
        x1, y1 = tl.load(boxes + 4 * offset), tl.load(boxes + 4 * offset + 1)
        x2, y2 = tl.load(boxes + 4 * offset + 2), tl.load(boxes + 4 * offset + 3)
        label = tl.load(labels + offset).to(tl.int32)
        intersection = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0)
        intersection *= tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0)
        overlap = intersection / (
            (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - intersection + 1e-9
        )
        if exponent > 0:
            center_dx, center_dy = left + right - x1 - x2, top + bottom - y1 - y2
            width = tl.maximum(right, x2) - tl.minimum(left, x1)
            height = tl.maximum(bottom, y2) - tl.minimum(top, y1)
            distance = (center_dx * center_dx + center_dy * center_dy) / (
                width * width + height * height + 1e-9
            )
            overlap -= tl.exp(exponent * tl.log(distance / 4 + 1e-30))
        if tl.max(((overlap > threshold) & (kept_labels == label)).to(tl.int32)) == 0:
            is_slot = slot == kept_count
            left, top = tl.where(is_slot, x1, left), tl.where(is_slot, y1, top)
            right, bottom = tl.where(is_slot, x2, right), tl.where(is_slot, y2, bottom)
            kept_labels, kept_indices = (
                tl.where(is_slot, label, kept_labels),
                tl.where(is_slot, index, kept_indices),
            )
            kept_count += 1
        index += 1
    tl.store(output + image * max_count + slot, kept_indices, slot < max_count)


def batched_nms(
    boxes: Tensor, labels: Tensor, counts: Tensor, threshold: float, exponent: float, max_count: int
) -> Tensor:
    """Return the kept indices [B, max_count], padded with -1, of boxes [B, N, 4] sorted by score.

    Args:
        counts: [B] how many of each image's boxes are candidates.
        exponent: the power of DIoU's distance term; 0 for plain IoU.
    """
    output, slots = (
        labels.new_empty(len(boxes), max_count),
        max(triton.next_power_of_2(max_count), 32),
    )
    inputs = boxes.float().contiguous(), labels.contiguous(), counts
    with torch.cuda.device_of(boxes):
        _suppress_boxes[len(boxes),](
            *inputs,
            output,
            float(threshold),
            float(exponent),
            boxes.shape[1],
            max_count,
            slots,
            num_warps=max(slots // 256, 1),
        )
    return output
