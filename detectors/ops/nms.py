"""Post-processing: score thresholds and non-maximum suppression (NMS).

It takes tensors on any device, or NumPy arrays, so that an exported model runs without torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from detectors.errors import validate_int, validate_range
from detectors.structures import ArrayT, Detections, get_array_module, is_tensor, to_numpy

if TYPE_CHECKING:
    from detectors.ops.boxes import IoUType

MAX_CANDIDATES = 30_000


@dataclass(frozen=True)
class PostprocessConfig:
    """The thresholds that turn raw predictions into detections. Defaults are for inference.

    Attributes:
        confidence: the score threshold, exclusive.
        iou: the NMS threshold. None means the network's default, or else 0.45 (0.6 with
            `multi_label`).
        max_detections: the maximum number of detections per image.
        multi_label: whether a box can be reported for several classes instead of the top one.
        class_confidences: an additional score threshold for each label.
        agnostic: whether NMS is class-agnostic.
    """

    confidence: float = 0.25
    iou: float | None = None
    max_detections: int = 300
    multi_label: bool = False
    class_confidences: tuple[float, ...] | None = None
    agnostic: bool = False

    def __post_init__(self) -> None:
        validate_range("confidence", self.confidence, 0, 1)
        validate_range("iou", self.iou or 0, 0, 1)
        validate_int("max_detections", self.max_detections)

    def resolve_iou_threshold(self, model_default: float | None = None) -> float:
        """Return `iou` if it is set, else `model_default`, else the default for `multi_label`."""
        if self.iou is not None:
            return self.iou
        if model_default is not None:
            return model_default
        return 0.6 if self.multi_label else 0.45


# Low-confidence detections can only raise AP, so evaluation keeps nearly all of them.
EVAL_POSTPROCESS = PostprocessConfig(confidence=0.001, max_detections=100, multi_label=True)


def postprocess_detections(
    boxes: ArrayT, scores: ArrayT, config: PostprocessConfig, iou_type: IoUType = "iou"
) -> list[Detections[ArrayT]]:
    """Apply score thresholds and NMS, and return each image's detections on the CPU.

    `boxes` is [B, P, 4] or per class [B, P, C, 4], and `scores` is [B, P, C].
    """
    if is_tensor(boxes) and is_tensor(scores) and len(scores) > 1:
        from detectors.ops import device_nms  # imports torch

        if device_nms.can_postprocess_on_device(scores, config, iou_type):
            rows = device_nms.postprocess_on_device(boxes, scores, config, iou_type)
            return device_nms.unpack_detections(rows)
    xp = get_array_module(scores)
    scores, labels = select_candidate_scores(scores, config)
    # Only a higher-scoring box can suppress another, so NMS over the top k is exact once it keeps
    # `max_detections` boxes. Increasing k on demand avoids most of the quadratic cost.
    max_top_k = get_candidate_limit(scores, config)
    top_k, detections = min(4 * config.max_detections, max_top_k), dict[int, Detections]()
    while pending := [image for image in range(len(scores)) if image not in detections]:
        images = pending if detections else slice(None)
        top = select_top_candidates(boxes[images], scores[images], labels[images], top_k)
        top_candidates = Detections(*map(to_numpy, top))
        valid_counts = (top_candidates.scores > config.confidence).sum(1).tolist()
        for row, image in enumerate(pending):
            candidates = top_candidates.select((row, slice(valid_counts[row])))
            keep_indices = apply_configured_nms(candidates, config, iou_type)
            if (
                valid_counts[row] < top_k
                or top_k == max_top_k
                or len(keep_indices) >= config.max_detections
            ):
                kept = candidates.select(keep_indices[: config.max_detections])
                detections[image] = Detections(*(xp.asarray(x, device="cpu") for x in kept))
        top_k = min(3 * top_k, max_top_k)
    return [detections[image] for image in range(len(scores))]


def select_candidate_scores(scores: ArrayT, config: PostprocessConfig) -> tuple[ArrayT, ArrayT]:
    """Return scores and labels, [B, P, C] with `multi_label` and otherwise [B, P, 1]."""
    xp, device = get_array_module(scores), scores.device
    if config.multi_label:
        labels = xp.broadcast_to(xp.arange(scores.shape[2], device=device), scores.shape)
    else:
        scores, labels = xp.amax(scores, -1)[..., None], scores.argmax(-1)[..., None]
    if config.class_confidences:
        build_array = _get_cuda_constant if getattr(scores, "is_cuda", False) else _build_array
        thresholds = build_array(xp, config.class_confidences, scores.dtype, device)
        scores = scores * (scores > thresholds[labels])
    return scores, labels


def _build_array(xp: Any, values: tuple[float, ...], dtype: Any, device: Any) -> Any:
    return xp.asarray(values, dtype=dtype, device=device)


# A CUDA graph cannot copy from the host, and keeps the address.
_get_cuda_constant = cache(_build_array)


def get_candidate_limit(scores: ArrayT, config: PostprocessConfig) -> int:
    """Return the maximum number of an image's `scores` [B, P, K] that enter NMS."""
    return min(scores.shape[1] * scores.shape[2], max(MAX_CANDIDATES, config.max_detections))


def select_top_candidates(
    boxes: ArrayT, scores: ArrayT, labels: ArrayT, top_k: int
) -> Detections[ArrayT]:
    """Return each image's `top_k` candidates by descending score, with ties in prior order."""
    xp, (batch_size, prior_count, scores_per_prior) = get_array_module(scores), scores.shape
    scores = scores.reshape(batch_size, prior_count * scores_per_prior)
    image_index = xp.arange(batch_size, device=scores.device)[:, None]
    top_index = _find_top_indices(scores, top_k)
    scores = xp.nan_to_num(scores[image_index, top_index])
    order = xp.argsort(-scores, stable=True)
    scores, top_index = scores[image_index, order], top_index[image_index, order]
    prior_index = top_index // scores_per_prior
    labels = labels[image_index, prior_index, top_index % scores_per_prior]
    boxes = (
        boxes[image_index, prior_index]
        if boxes.ndim == 3
        else boxes[image_index, prior_index, labels]
    )
    return Detections(boxes, scores, labels)


def _find_top_indices(scores: Any, top_k: int) -> Any:
    """Return the indices [B, top_k] of the highest `scores` [B, N], in ascending order."""
    if is_tensor(scores):
        return scores.topk(top_k, sorted=False).indices.sort().values
    return np.sort(np.argpartition(-scores, top_k - 1)[:, :top_k])


def apply_configured_nms(
    candidates: Detections[np.ndarray], config: PostprocessConfig, iou_type: IoUType
) -> np.ndarray:
    """Return the indices that NMS keeps. `candidates` are sorted by descending score."""
    if config.agnostic:
        candidates = candidates._replace(labels=np.zeros_like(candidates.labels))
    if iou_type == "iou":
        return apply_class_nms(candidates, config.resolve_iou_threshold())
    from detectors.ops.tensor_nms import apply_generalized_nms  # imports torch

    return apply_generalized_nms(candidates, config.resolve_iou_threshold(), iou_type)


def apply_class_nms(candidates: Detections, iou: float) -> np.ndarray:
    """Return the indices that per-class NMS keeps, by descending score."""
    boxes, scores, labels = map(to_numpy, candidates)
    if not len(boxes):
        return np.zeros(0, np.int64)
    # Offset each class so that classes cannot overlap; float64 keeps the IoUs unchanged.
    boxes = boxes.astype(np.float64)
    corners = boxes[:, :2] + labels[:, None] * (boxes.max() - boxes.min() + 1)
    offset_xywh: Any = np.hstack([corners, boxes[:, 2:] - boxes[:, :2]])
    return np.array(cv2.dnn.NMSBoxes(offset_xywh, scores.tolist(), 0, iou), np.int64)
