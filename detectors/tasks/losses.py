"""Losses, training metrics and region sampling shared by SSD, Faster R-CNN and R-CNN."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detectors.ops.boxes import BoxCoder
from detectors.ops.matching import SampledMatches, match_by_iou, sample_balanced
from detectors.ops.padding import batched_gather
from detectors.structures import Targets
from detectors.tasks.base import LossDict, compute_train_metrics


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Return the log-softmax [B, C + 1, M] of `logits` [B, M, C + 1].

    With few classes, the softmax is faster in the transposed layout.
    """
    return F.log_softmax(logits.mT.to(torch.float32, memory_format=torch.contiguous_format), 1)


def compute_class_loss(logits: Tensor, labels: Tensor, samples: SampledMatches) -> Tensor:
    """Sum the cross-entropy of `logits` [B, M, C + 1], given the ground-truth `labels` [B, G]."""
    background_label = logits.shape[-1] - 1
    target = batched_gather(labels, samples.gt_index).where(samples.positive, background_label)
    losses = -compute_log_probabilities(logits).gather(1, target[:, None])[:, 0]
    return losses.where(samples.positive | samples.negative, 0).sum()


def compute_box_loss(
    deltas: Tensor,
    priors: Tensor,
    targets: Targets,
    samples: SampledMatches,
    coder: BoxCoder,
    beta: float,
) -> Tensor:
    """Sum the smooth L1 loss over the positives among `deltas` and `priors` [B, M, 4]."""
    target = coder.encode(batched_gather(targets.boxes, samples.gt_index), priors)
    losses = F.smooth_l1_loss(deltas.float(), target, reduction="none", beta=beta)
    return losses.where(samples.positive[..., None], 0).sum()


def count_samples(samples: SampledMatches) -> Tensor:
    """Return the number of positives and negatives in the batch, clamped to at least 1."""
    return (samples.positive | samples.negative).sum().clamp(min=1)


def compute_softmax_metrics(logits: Tensor, samples: SampledMatches) -> LossDict:
    """Return `compute_train_metrics` for softmax `logits` [B, M, C + 1], background last."""
    return compute_train_metrics(
        1 - compute_log_probabilities(logits)[:, -1].exp(), samples.positive, samples.negative
    )


def sample_regions(
    boxes: Tensor,
    valid: Tensor,
    targets: Targets,
    *,
    count: int,
    positive_fraction: float,
    low: float,
    high: float,
) -> tuple[Tensor, SampledMatches]:
    """Sample regions [B, count, 4] from the proposal `boxes` [B, R, 4] and the ground truth.

    A region is negative below an IoU of `low` and positive from `high`.
    """
    boxes, valid = torch.cat([boxes, targets.boxes], 1), torch.cat([valid, targets.valid], 1)
    matches = match_by_iou(boxes, targets, low=low, high=high)
    matches = matches._replace(positive=matches.positive & valid, negative=matches.negative & valid)
    samples = sample_balanced(matches, count, positive_fraction)
    return batched_gather(boxes, samples.prior_index), samples
