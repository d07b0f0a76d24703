"""NMS in PyTorch: for region proposals, for exported graphs and with other overlap measures."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from detectors.ops.boxes import IoUType, box_iou
from detectors.ops.device_nms import has_nms_kernel, run_nms_kernel
from detectors.ops.padding import batched_gather
from detectors.ops.tracing import OnnxNMS, is_exporting
from detectors.structures import Detections

PADDING_SCORE = -1e9


def nms(boxes: Tensor, scores: Tensor, iou: float) -> Tensor:
    """Return the indices that torchvision's NMS keeps. It runs on any device and is exportable."""
    if torch.jit.is_tracing():
        return OnnxNMS.apply(boxes, scores, iou)
    import torchvision  # importing it would double the startup time of prediction

    return torchvision.ops.nms(boxes, scores, iou)


def apply_generalized_nms(
    candidates: Detections[np.ndarray], threshold: float, iou_type: IoUType
) -> np.ndarray:
    """Return the indices that per-class NMS keeps. `candidates` are sorted by descending score."""
    boxes, _, labels = map(torch.from_numpy, candidates)

    def compute_suppression_mask(higher_ranked: Tensor, lower_ranked: Tensor) -> Tensor:
        is_overlapping = (
            box_iou(boxes[higher_ranked, None], boxes[lower_ranked], iou_type) > threshold
        )
        return is_overlapping & (labels[higher_ranked, None] == labels[lower_ranked])

    keep_indices = labels[:0]
    for block in torch.arange(len(boxes), device=boxes.device).split(256):
        block = block[~compute_suppression_mask(keep_indices, block).any(0)]
        suppresses = compute_suppression_mask(block, block).triu(1)
        # Only kept boxes suppress others; the fixed point of this iteration is greedy NMS.
        keep_mask = torch.ones_like(block, dtype=torch.bool)
        while not (next_keep_mask := ~suppresses[keep_mask].any(0)).equal(keep_mask):
            keep_mask = next_keep_mask
        keep_indices = torch.cat([keep_indices, block[keep_mask]])
    return keep_indices.numpy()


def select_top_proposals(
    boxes: Tensor, scores: Tensor, *, pre_nms_top_k: int, post_nms_top_k: int, iou: float
) -> tuple[Tensor, Tensor]:
    """Apply NMS to the `pre_nms_top_k` highest-scoring `boxes` [B, P, 4] of at least 1 pixel.

    Returns:
        Zero-padded proposals [B, K, 4] with K <= `post_nms_top_k`, and their validity mask [B, K].
    """
    large_enough = (boxes[..., 2] - boxes[..., 0] >= 1) & (boxes[..., 3] - boxes[..., 1] >= 1)
    if is_exporting():  # the batch size is symbolic, so no loop over images
        order, is_candidate = _select_padded_topk(scores, large_enough, pre_nms_top_k)
        boxes = batched_gather(boxes, order)
        index, valid = apply_padded_nms(
            boxes, batched_gather(scores, order), is_candidate, 0 * order, iou, post_nms_top_k
        )
        return batched_gather(boxes, index) * valid[..., None], valid
    scores, order = scores.where(large_enough, -torch.inf).topk(min(pre_nms_top_k, scores.shape[1]))
    boxes = batched_gather(boxes, order)
    index = _compute_keep_indices(boxes, scores, iou, min(post_nms_top_k, order.shape[1]))
    valid = (index >= 0) & (batched_gather(scores, index.relu()) > -torch.inf)
    return batched_gather(boxes, index.relu()).where(valid[..., None], 0), valid


@torch._disable_dynamo  # data-dependent shapes; the public decorator would import the compiler
def _compute_keep_indices(boxes: Tensor, scores: Tensor, iou: float, max_detections: int) -> Tensor:
    """Return the indices [B, max_detections] that NMS keeps in each image, padded with -1."""
    if len(boxes) > 1 and has_nms_kernel(boxes, "iou", max_detections):
        labels, counts = torch.zeros_like(scores, dtype=torch.long), scores.isfinite().sum(1)
        return run_nms_kernel(boxes, labels, counts, iou, "iou", max_detections)
    index = torch.full((len(boxes), max_detections), -1, device=boxes.device)
    for image, (image_boxes, image_scores) in enumerate(zip(boxes, scores, strict=True)):
        keep_indices = nms(image_boxes, image_scores, iou)[:max_detections]
        index[image, : len(keep_indices)] = keep_indices
    return index


def apply_padded_nms(
    boxes: Tensor,
    scores: Tensor,
    is_candidate: Tensor,
    labels: Tensor,
    iou: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    """Apply per-class NMS to `boxes` [B, P, 4] where `is_candidate`, in one exportable call.

    Returns:
        The kept indices [B, max_detections] by descending score, and their validity mask.
    """
    (rows,) = is_candidate.flatten().nonzero(as_tuple=True)
    # Offset images along x and classes along y, which keeps the offsets small enough for float32.
    candidate_boxes = boxes * is_candidate[..., None]
    span = candidate_boxes.max() - candidate_boxes.min() + 1
    offsets = torch.stack([rows // boxes.shape[1], labels.flatten()[rows]] * 2, 1) * span
    # torch.export assumes that at least two boxes are kept, so add two that overlap nothing.
    dummy_boxes = span * boxes.new_tensor([[-3, -3, -2, -2], [-5, -5, -4, -4]])
    offset_boxes = torch.cat([boxes.flatten(0, 1)[rows] + offsets, dummy_boxes])
    keep_indices = nms(
        offset_boxes, F.pad(scores.flatten()[rows], (0, 2), value=PADDING_SCORE), iou
    )
    slots = F.pad(rows + 1, (0, 2))[keep_indices]  # the dummy boxes go to slot 0
    keep_mask = (
        F.pad(torch.zeros_like(scores).flatten(), (1, 0)).scatter(0, slots, 1.0)[1:].view_as(scores)
    )
    return _select_padded_topk(scores, keep_mask > 0, max_detections)


def _select_padded_topk(scores: Tensor, mask: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return the indices [B, top_k] of the highest `scores` in `mask`, and their validity mask."""
    padded = F.pad(scores.where(mask, PADDING_SCORE), (0, top_k), value=PADDING_SCORE)
    top_scores, index = padded.topk(top_k)
    return index * (top_scores > PADDING_SCORE), top_scores > PADDING_SCORE
