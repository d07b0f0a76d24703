"""Box geometry, IoU and delta coding. Boxes are [..., 4] and broadcast over leading axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detectors.structures import Size, Targets

IoUType = Literal["iou", "giou", "diou", "ciou", "greedynms"]
EPSILON = 1e-7
DARKNET_DIOU_EXPONENT = 0.6
MAX_LOG_SCALE = math.log(1000 / 16)  # keeps `exp` finite
# Box pairs per chunk: small enough for a CPU cache, large enough to saturate a GPU.
CPU_PAIRS_PER_CHUNK, GPU_PAIRS_PER_CHUNK = 1 << 20, 1 << 24


def box_centers(boxes: Tensor) -> Tensor:
    """Return the (x, y) centers of `boxes`: [..., 2]."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_wh(boxes: Tensor) -> Tensor:
    """Return the widths and heights of `boxes`: [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def box_from_center_wh(center: Tensor, wh: Tensor) -> Tensor:
    """Return xyxy boxes [..., 4] from `center` and `wh`, both [..., 2]."""
    return torch.cat([center - wh / 2, center + wh / 2], -1)


def box_wh_iou(wh_a: Tensor, wh_b: Tensor) -> Tensor:
    """Return the IoU of concentric boxes with the widths and heights `wh_a` and `wh_b` [..., 2]."""
    (width_a, height_a), (width_b, height_b) = wh_a.unbind(-1), wh_b.unbind(-1)
    intersection = width_a.minimum(width_b) * height_a.minimum(height_b)
    return intersection / (width_a * height_a + width_b * height_b - intersection + EPSILON)


def box_iou(a: Tensor, b: Tensor, iou_type: IoUType = "iou") -> Tensor:
    """Return the float32 IoU, GIoU (Rezatofighi et al. 2019), DIoU or CIoU (Zheng et al. 2020).

    Unlike torchvision's functions, it broadcasts `a` against `b`, needs no host synchronization and
    is finite for zero-area boxes. "greedynms" is Darknet's variant of DIoU, whose distance term is
    raised to the power `DARKNET_DIOU_EXPONENT`.
    """
    # One contiguous tensor per coordinate, so that the arithmetic is vectorized.
    ax1, ay1, ax2, ay2 = a.float().movedim(-1, 0).contiguous()
    bx1, by1, bx2, by2 = b.float().movedim(-1, 0).contiguous()
    a_width, a_height, b_width, b_height = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1
    intersection_width = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu()
    intersection_height = (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    intersection = intersection_width * intersection_height
    union = a_width * a_height + (b_width * b_height + EPSILON) - intersection
    iou = intersection / union
    if iou_type == "iou":
        return iou

    enclosing_width = ax2.maximum(bx2) - ax1.minimum(bx1)
    enclosing_height = ay2.maximum(by2) - ay1.minimum(by1)
    if iou_type == "giou":
        return iou - 1 + union / (enclosing_width * enclosing_height + EPSILON)

    distance = ((ax1 + ax2 - bx1 - bx2).square() + (ay1 + ay2 - by1 - by2).square()) / 4
    distance = distance / (enclosing_width.square() + enclosing_height.square() + EPSILON)
    if iou_type == "greedynms":
        return iou - distance**DARKNET_DIOU_EXPONENT

    diou = iou - distance
    if iou_type == "diou":
        return diou

    angle = (b_width / (b_height + EPSILON)).atan() - (a_width / (a_height + EPSILON)).atan()
    aspect = 4 / math.pi**2 * angle.square()
    weight = (aspect / (1 - iou + aspect + EPSILON)).detach()
    return diou - weight * aspect


@dataclass(frozen=True)
class BoxCoder:
    """Encode boxes as deltas from priors: center offsets in prior sizes, and log size ratios.

    The deltas are divided by the variances, as in SSD. Tensor arguments broadcast.
    """

    center_variance: float = 0.1
    size_variance: float = 0.2

    def encode(self, boxes: Tensor, priors: Tensor) -> Tensor:
        """Return the deltas [..., 4] that transform `priors` into `boxes`."""
        prior_wh = box_wh(priors).clamp(min=1e-3)
        shift = (box_centers(boxes) - box_centers(priors)) / prior_wh
        scale = (box_wh(boxes).clamp(min=1e-3) / prior_wh).log()
        return torch.cat([shift / self.center_variance, scale / self.size_variance], -1)

    def decode(self, deltas: Tensor, priors: Tensor, size: Size | None = None) -> Tensor:
        """Apply `deltas` to `priors` in float32, and clip to the image `size` if it is given."""
        deltas, prior_wh = deltas.float(), box_wh(priors)
        center = box_centers(priors) + deltas[..., :2] * self.center_variance * prior_wh
        scale = (deltas[..., 2:] * self.size_variance).clamp(max=MAX_LOG_SCALE).exp()
        boxes = box_from_center_wh(center, scale * prior_wh)
        if size is None:
            return boxes
        limits = enumerate((size[1], size[0]) * 2)  # no strided slice, which some runtimes lack
        return torch.cat([boxes[..., i : i + 1].clamp(0, limit) for i, limit in limits], -1)


def iter_iou_chunks(boxes: Tensor, targets: Targets) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk of the G axis and its IoU [B, chunk, P] with `boxes` [B or 1, P, 4].

    Padding in `targets` must be finite; its IoU is -1 or less.
    """
    batch_size, box_count = targets.valid.shape
    pairs_per_chunk = CPU_PAIRS_PER_CHUNK if boxes.is_cpu else GPU_PAIRS_PER_CHUNK
    chunk_size = max(pairs_per_chunk // (batch_size * boxes.shape[1]), 1)
    x1, y1, x2, y2 = boxes.detach().float()[:, None].movedim(-1, 0).contiguous()
    area = (x2 - x1) * (y2 - y1) + 1e-7
    for start in range(0, box_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        gt_x1, gt_y1, gt_x2, gt_y2 = targets.boxes[:, chunk, None].unbind(-1)
        # In place, unlike `box_iou`, since these are the largest tensors of a step.
        intersection = x2.minimum(gt_x2).sub_(x1.maximum(gt_x1)).relu_()
        intersection.mul_(y2.minimum(gt_y2).sub_(y1.maximum(gt_y1)).relu_())
        union = (area + (gt_x2 - gt_x1) * (gt_y2 - gt_y1)).sub_(intersection)
        yield chunk, intersection.div_(union).sub_(2.0 * ~targets.valid[:, chunk, None])


@torch.no_grad()
def has_overlap_above(boxes: Tensor, targets: Targets, threshold: float) -> Tensor:
    """Return which `boxes` [B, P, 4] have an IoU above `threshold` with any target: [B, P]."""
    best = boxes.new_zeros(boxes.shape[:2])
    for _, iou in iter_iou_chunks(boxes, targets):
        best = best.maximum(iou.amax(1))
    return best > threshold


def compute_iou_and_ioa(
    boxes: NDArray[np.floating], gt_boxes: NDArray[np.floating]
) -> tuple[np.ndarray, ...]:
    """Return the IoU and the intersection over box area, both [K, G], of `boxes` and `gt_boxes`."""
    boxes = boxes.astype(np.float64)[:, None]
    wh = np.minimum(boxes[..., 2:], gt_boxes[:, 2:]) - np.maximum(boxes[..., :2], gt_boxes[:, :2])
    intersection = wh.clip(0).prod(2)
    area = (boxes[..., 2:] - boxes[..., :2]).prod(2).clip(1e-12)
    gt_area = (gt_boxes[:, 2:] - gt_boxes[:, :2]).prod(1)
    return intersection / (area + gt_area - intersection), intersection / area
