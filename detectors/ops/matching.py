"""Match priors to ground-truth boxes and sample them, for whole batches with static shapes."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from detectors.ops.anchors import Grid, compute_max_wh_ratio
from detectors.ops.boxes import box_centers, box_wh, box_wh_iou, iter_iou_chunks
from detectors.ops.padding import scatter_max
from detectors.structures import Matches, Targets

PADDING_COST = 1e6  # finite, so that arithmetic on it gives no NaN
CENTER_RADIUS = 1.5  # of YOLOX's center prior, in strides
OFF_CENTER_COST = 1e5  # above any real cost, and below that of padding


def flatten_box_matches(prior_index: Tensor, valid: Tensor, targets: Targets) -> Matches:
    """Flatten each box's `prior_index` [B, G, ...] and broadcastable `valid` into `Matches`."""
    valid = valid.expand_as(prior_index).flatten(2) & targets.valid[..., None]
    gt_index = torch.arange(valid.shape[1], device=valid.device)[:, None].expand_as(valid)
    return Matches(prior_index.flatten(1), gt_index.flatten(1), valid.flatten(1))


def deduplicate_prior_matches(matches: Matches, prior_count: int) -> Matches:
    """Keep only the last box that is matched to each prior, as Darknet does."""
    gt_numbers = (matches.gt_index + 1) * matches.valid
    last_gt_numbers = scatter_max(gt_numbers, matches.prior_index, prior_count).gather(
        1, matches.prior_index
    )
    return matches._replace(valid=matches.valid & (gt_numbers == last_gt_numbers))


@torch.no_grad()
def match_best_anchor(
    grid: Grid, targets: Targets, *, extra_iou_threshold: float | None = None
) -> Matches:
    """Match each box to the anchor of highest shape IoU over all levels, in its center cell.

    Anchors whose shape IoU exceeds `extra_iou_threshold` are matched too.
    """
    shape_iou = box_wh_iou(
        box_wh(targets.boxes)[:, :, None], grid.anchors.flatten(0, 1)
    )  # [B, G, L * A]
    prior_index = grid.get_prior_indices(
        grid.to_cell_coordinates(box_centers(targets.boxes))
    ).flatten(2)
    best = shape_iou.argmax(2, keepdim=True)
    if extra_iou_threshold is None:
        return flatten_box_matches(
            prior_index.gather(2, best), torch.ones_like(best).bool(), targets
        )
    return flatten_box_matches(
        prior_index, (shape_iou > extra_iou_threshold).scatter(2, best, True), targets
    )


@torch.no_grad()
def match_neighbors(
    grid: Grid, targets: Targets, *, max_ratio: float, use_all_neighbors: bool = False
) -> Matches:
    """Match each box to anchors within `max_ratio` of its size, in and next to its center cell.

    This is YOLOv5's assignment. It uses the nearer neighbor along each axis, or all four with
    `use_all_neighbors`. A prior can be matched to several boxes.
    """
    is_similar = (
        compute_max_wh_ratio(box_wh(targets.boxes)[:, :, None, None], grid.anchors) < max_ratio
    )
    center = grid.to_cell_coordinates(box_centers(targets.boxes))[:, :, None]  # [B, G, 1, L, 2]
    unit_offsets = torch.eye(2, device=center.device)[:, None]  # [2, 1, 2]
    if use_all_neighbors:
        offsets = torch.cat([unit_offsets, -unit_offsets])
    else:
        offsets = unit_offsets * (center.frac() - 0.5).sign()  # zero at the exact cell center
    neighbors = center + offsets
    is_valid = ((neighbors > 0) & (neighbors < grid.levels[:, :2])).all(-1) & offsets.any(-1)

    positions = torch.cat([center, neighbors], 2)
    is_valid = torch.cat([torch.ones_like(is_valid[:, :, :1]), is_valid], 2)
    return flatten_box_matches(
        grid.get_prior_indices(positions), is_valid[..., None] & is_similar[:, :, None], targets
    )


@torch.no_grad()
def match_center_cells(grid: Grid, targets: Targets) -> Matches:
    """Match each box to the cells, on every level, within `CENTER_RADIUS` of its center."""
    center = grid.to_cell_coordinates(box_centers(targets.boxes))[:, :, None]  # [B, G, 1, L, 2]
    steps = torch.arange(-1, 2, device=center.device)
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1).reshape(9, 1, 2)
    cells = center.floor() + offsets
    is_near = (cells + 0.5 - center).abs() < CENTER_RADIUS
    is_valid = (is_near & (cells >= 0) & (cells < grid.levels[:, :2])).all(-1)
    return flatten_box_matches(grid.get_prior_indices(cells), is_valid[..., None], targets)


def compute_center_regions(priors: Tensor) -> Tensor:
    """Return the squares [..., 4] within `CENTER_RADIUS` of the cells of `priors` [..., 6]."""
    center, stride = priors[..., :2] + 0.5, priors[..., 4:5]
    return torch.cat([center - CENTER_RADIUS, center + CENTER_RADIUS], -1) * stride


class SampledMatches(NamedTuple):
    """Priors labeled as positive or negative. The loss ignores those that are neither."""

    prior_index: Tensor  # [B, M]
    gt_index: Tensor  # [B, M], in range everywhere, meaningful only where positive
    positive: Tensor  # [B, M]
    negative: Tensor  # [B, M]


@torch.no_grad()
def match_by_iou(
    priors: Tensor,
    targets: Targets,
    *,
    low: float,
    high: float,
    best: Literal["owns", "counts"] | None = None,
) -> SampledMatches:
    """Match `priors` [B or 1, P, 4] by maximum IoU: positive from `high`, negative below `low`.

    Args:
        best: how each box's best prior is treated, regardless of IoU. "owns" assigns it to that
            box, as in SSD. "counts" makes it and its ties positive, as in Faster R-CNN.
    """
    shape = len(targets.valid), priors.shape[1]
    best_iou = priors.new_full(shape, -1, dtype=torch.float32)
    gt_index = torch.zeros_like(best_iou, dtype=torch.long)
    best_match_margin, forced_gt_numbers = torch.zeros_like(best_iou), torch.zeros_like(gt_index)
    gt_numbers = torch.arange(1, targets.valid.shape[1] + 1, device=priors.device)
    for chunk, iou in iter_iou_chunks(priors, targets):
        chunk_iou, chunk_index = iou.max(1)
        gt_index = torch.where(chunk_iou > best_iou, chunk_index + chunk.start, gt_index)
        best_iou = best_iou.maximum(chunk_iou)
        if best == "owns":
            valid_gt_numbers = gt_numbers[chunk] * targets.valid[:, chunk]
            forced_gt_numbers = forced_gt_numbers.maximum(
                scatter_max(valid_gt_numbers, iou.argmax(2), shape[1])
            )
        elif best == "counts":
            tie_threshold = (iou.amax(2, keepdim=True) - 1e-6).clamp(min=1e-9)
            best_match_margin = best_match_margin.maximum(iou.sub_(tie_threshold).amax(1))
    positive = (best_iou >= high) | (best_match_margin > 0) | (forced_gt_numbers > 0)
    return SampledMatches(
        torch.arange(shape[1], device=priors.device).expand(shape),
        torch.where(forced_gt_numbers > 0, forced_gt_numbers - 1, gt_index),
        positive,
        (best_iou < low) & ~positive,
    )


def sample_balanced(
    matches: SampledMatches, sample_count: int, positive_fraction: float
) -> SampledMatches:
    """Sample up to `sample_count` priors per image, at most `positive_fraction` being positive."""
    sample_count = min(sample_count, matches.positive.shape[1])
    # Priority: 2 to 4 for sampled positives, 0.5 to 1 for negatives, 0 for everything else.
    random_keys = 0.5 + torch.rand_like(matches.positive, dtype=torch.float32) / 2
    positive_keys, index = (random_keys * matches.positive).topk(
        int(sample_count * positive_fraction), sorted=False
    )
    priority = (random_keys * matches.negative).scatter_add(1, index, 4 * positive_keys)
    priority, index = priority.topk(sample_count, sorted=False)
    prior_index = matches.prior_index.gather(1, index)
    gt_index = matches.gt_index.gather(1, index)
    return SampledMatches(prior_index, gt_index, priority > 1.5, (priority > 0) & (priority < 1.5))


def mine_hard_negatives(
    matches: SampledMatches, losses: Tensor, *, ratio: float, count_when_empty: int
) -> SampledMatches:
    """Keep the negatives with the highest `losses` [B, M], `ratio` per positive.

    An image without positives keeps `count_when_empty` negatives.
    """
    positive_count = matches.positive.sum(1, keepdim=True)
    negative_count = torch.where(positive_count > 0, ratio * positive_count, count_when_empty)
    order = losses.where(matches.negative, -1).argsort(1, descending=True)
    is_selected = torch.arange(order.shape[1], device=order.device) < negative_count
    return matches._replace(negative=matches.negative & is_selected.scatter(1, order, is_selected))


def select_unique_priors(candidates: Matches, prior_count: int) -> tuple[Tensor, Tensor]:
    """Return the distinct prior indices [B, N] in `candidates`, and their validity mask."""
    is_candidate = scatter_max(candidates.valid.float(), candidates.prior_index, prior_count)
    valid, index = is_candidate.topk(min(prior_count, candidates.valid.shape[1]), sorted=False)
    return index, valid > 0


@torch.no_grad()
def match_simota(
    prior_index: Tensor,
    candidate_valid: Tensor,
    boxes: Tensor,
    logits: Tensor,
    targets: Targets,
    *,
    top_ious: int,
    iou_weight: float,
    center_regions: Tensor | None = None,
) -> Matches:
    """Match candidates to boxes by SimOTA (Ge et al. 2021).

    A candidate that several boxes select is matched to the box of lowest cost among all boxes.

    Args:
        prior_index, candidate_valid: [B, N], from `select_unique_priors`.
        boxes, logits: [B, N, 4] and [B, N, 5 + C], the candidates' predictions.
        top_ious: a box's dynamic k is the sum of this many of its highest IoUs.
        iou_weight: the weight of the IoU cost relative to the classification cost.
        center_regions: [B, N, 4]. A box whose center is outside a candidate's region selects that
            candidate only after all others.
    """
    # The BCE against a one-hot label is the BCE against zeros minus the label's log-odds.
    logits = logits.float().mT
    log_p = (F.logsigmoid(logits[:, 5:].contiguous()) + F.logsigmoid(logits[:, 4:5])) / 2
    log_not_p = torch.log(-torch.expm1(log_p.clamp(max=-1e-7)))
    class_cost = (
        (PADDING_COST * ~candidate_valid - log_not_p.sum(1))[:, None] + log_not_p - log_p
    )  # [B, C, N]

    top_k = min(top_ious, prior_index.shape[1])
    rank = torch.arange(top_k, device=prior_index.device)
    gt_range = torch.arange(targets.valid.shape[1], device=prior_index.device)
    image_index = torch.arange(len(prior_index), device=prior_index.device)[:, None]
    min_cost = torch.full_like(candidate_valid, torch.inf, dtype=torch.float32)
    min_cost_gt_index, match_counts, gt_index_sums = (
        torch.zeros_like(prior_index) for _ in range(3)
    )
    for chunk, iou in iter_iou_chunks(boxes * candidate_valid[..., None], targets):
        gt_valid = targets.valid[:, chunk, None]
        dynamic_k = (
            iou.relu_().topk(top_k, sorted=False).values.sum(-1, keepdim=True).long().clamp(min=1)
        )
        cost = class_cost[image_index, targets.labels[:, chunk]].add_(PADDING_COST * ~gt_valid)
        cost.sub_(iou.add_(1e-8).log_(), alpha=iou_weight)
        if center_regions is not None:
            x1, y1, x2, y2 = center_regions[:, None].unbind(-1)
            x, y = box_centers(targets.boxes[:, chunk, None]).unbind(-1)
            cost.add_(OFF_CENTER_COST * ((x <= x1) | (x >= x2) | (y <= y1) | (y >= y2)))

        top_costs, top_index = cost.topk(top_k, largest=False)
        is_selected = ((rank < dynamic_k) & (top_costs < PADDING_COST / 2)).long()
        match_counts.scatter_add_(1, top_index.flatten(1), is_selected.flatten(1))
        gt_index_sums.scatter_add_(
            1, top_index.flatten(1), (is_selected * gt_range[chunk, None]).flatten(1)
        )
        chunk_cost, chunk_index = cost.min(1)
        min_cost_gt_index = torch.where(
            chunk_cost < min_cost, chunk_index + chunk.start, min_cost_gt_index
        )
        min_cost = min_cost.minimum(chunk_cost)

    gt_index = torch.where(match_counts == 1, gt_index_sums, min_cost_gt_index)
    # At most `top_k` candidates match each box, so the rest are dropped before the loss.
    kept_counts, keep_index = match_counts.topk(
        min(prior_index.shape[1], top_k * len(gt_range)), sorted=False
    )
    return Matches(
        prior_index.gather(1, keep_index), gt_index.gather(1, keep_index), kept_counts > 0
    )
