"""Post-processing on a CUDA device, with a Triton kernel and without a host sync."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from detectors.kernels.cuda import can_use_triton
from detectors.kernels.fallback import FastPath, get_argument_key
from detectors.ops.boxes import DARKNET_DIOU_EXPONENT, IoUType
from detectors.ops.nms import (
    PostprocessConfig,
    apply_configured_nms,
    get_candidate_limit,
    select_candidate_scores,
    select_top_candidates,
)
from detectors.ops.padding import batched_gather
from detectors.structures import Detections

MAX_KERNEL_DETECTIONS = 2048  # more do not fit in a GPU's registers
DISTANCE_EXPONENTS = {"iou": 0, "diou": 1, "greedynms": DARKNET_DIOU_EXPONENT}


def can_postprocess_on_device(tensor: Tensor, config: PostprocessConfig, iou_type: IoUType) -> bool:
    """Return whether `postprocess_on_device` is available on the device of `tensor`."""
    return has_nms_kernel(tensor, iou_type, config.max_detections)


def postprocess_on_device(
    boxes: Tensor, scores: Tensor, config: PostprocessConfig, iou_type: IoUType
) -> Tensor:
    """Apply `postprocess_detections` without a host sync; return rows [B, max_detections, 6]."""
    scores, labels = select_candidate_scores(scores, config)
    boxes, scores, labels = select_top_candidates(
        boxes, scores, labels, get_candidate_limit(scores, config)
    )
    nms_labels, valid_counts = labels * (not config.agnostic), (scores > config.confidence).sum(1)
    index = run_nms_kernel(
        boxes,
        nms_labels,
        valid_counts,
        config.resolve_iou_threshold(),
        iou_type,
        config.max_detections,
    )
    rows = torch.cat([boxes, scores[..., None], labels[..., None]], 2)
    return batched_gather(rows, index.relu()).masked_fill(index[..., None] < 0, 0)


def unpack_detections(rows: Tensor) -> list[Detections]:
    """Split `rows` [B, K, 6] of (box, score, label) by image, dropping zero-score padding."""
    rows = rows.cpu()
    padded = Detections(rows[..., :4], rows[..., 4], rows[..., 5].long())
    counts = padded.scores.count_nonzero(1).tolist()
    return [Detections(*(x[image, :count] for x in padded)) for image, count in enumerate(counts)]


def has_nms_kernel(tensor: Tensor, iou_type: IoUType, max_detections: int) -> bool:
    """Return whether a verified kernel supports these options on the device of `tensor`."""
    is_supported = iou_type in DISTANCE_EXPONENTS and max_detections <= MAX_KERNEL_DETECTIONS
    return (
        can_use_triton(tensor)
        and is_supported
        and NMS_KERNEL.is_verified(tensor.device, iou_type, max_detections)
    )


def run_nms_kernel(
    boxes: Tensor,
    labels: Tensor,
    counts: Tensor,
    iou: float,
    iou_type: IoUType,
    max_detections: int,
) -> Tensor:
    """Return the indices that NMS keeps of the first `counts` sorted boxes, padded with -1."""
    from detectors.kernels.cuda.nms import batched_nms

    return batched_nms(boxes, labels, counts, iou, DISTANCE_EXPONENTS[iou_type], max_detections)


def _run_nms_test_case(
    use_kernel: bool, device: torch.device, iou_type: IoUType, max_detections: int
) -> Tensor:
    """Return the indices that the kernel or the reference NMS keeps of fixed synthetic boxes."""
    corners, sizes = torch.rand(2, 60, 2, generator=torch.Generator().manual_seed(0))
    boxes, labels = torch.cat([corners, corners + sizes + 1], 1), torch.arange(60) % 3
    if not use_kernel:
        candidates = Detections(boxes.numpy(), np.linspace(1, 0.1, 60), labels.numpy())
        keep_indices = apply_configured_nms(candidates, PostprocessConfig(iou=0.45), iou_type)
        return torch.from_numpy(keep_indices[:max_detections])
    inputs = (x[None].to(device) for x in (boxes, labels, torch.tensor(60)))
    index = run_nms_kernel(
        next(inputs), next(inputs), next(inputs), 0.45, iou_type, max_detections
    ).cpu()
    return index[index >= 0]


NMS_KERNEL = FastPath(
    "The kernel for NMS",
    partial(_run_nms_test_case, True),
    partial(_run_nms_test_case, False),
    compare_fn=torch.equal,
    cache_key_fn=get_argument_key,
)
