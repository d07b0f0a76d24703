"""Generate anchors and default boxes over feature maps, and cluster anchors from a dataset."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detectors.ops.boxes import box_from_center_wh, box_wh_iou
from detectors.structures import Size

MAX_CLUSTERED_BOXES = 20_000


def generate_priors(anchor_wh: Tensor, grid_size: Size, strides: tuple[float, float]) -> Tensor:
    """Return boxes [H * W * A, 4] of `anchor_wh` [A, 2] at each cell center, in row-major order.

    `grid_size` is (H, W), and `strides` is the (vertical, horizontal) cell size in pixels.
    """
    y, x = (
        (torch.arange(count, device=anchor_wh.device) + 0.5) * stride
        for count, stride in zip(grid_size, strides, strict=True)
    )
    centers = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    return box_from_center_wh(centers[:, :, None], anchor_wh).flatten(0, 2)


def flatten_head_output(outputs: Tensor, field_count: int) -> Tensor:
    """Reshape [B, A * field_count, H, W] to [B, P, field_count], ordered as `generate_priors`."""
    return outputs.permute(0, 2, 3, 1).reshape(outputs.shape[0], -1, field_count)


class Grid(NamedTuple):
    """The priors of a YOLO head, ordered by level (finest first), row, column and anchor."""

    anchors: Tensor  # [L, A, 2] width and height in pixels
    levels: Tensor  # [L, 4] int64: columns, rows, stride, index of the first prior
    priors: Tensor  # [P, 6]: column, row, anchor width, anchor height, stride, level

    @classmethod
    def build(cls, anchors: Tensor, strides: Sequence[int], grid_sizes: Sequence[Size]) -> "Grid":
        """Build the grid for `anchors` [L, A, 2] and each level's stride and (rows, columns)."""
        levels, priors, first_prior, device = [], [], 0, anchors.device
        for level, (stride, (rows, columns)) in enumerate(zip(strides, grid_sizes, strict=True)):
            levels.append([columns, rows, stride, first_prior])
            first_prior += rows * columns * anchors.shape[1]
            column, row = torch.arange(columns, device=device), torch.arange(rows, device=device)
            width, height = anchors[level].unbind(1)
            ones = torch.ones_like(width)
            fields = (
                column[:, None].float(),
                row[:, None, None].float(),
                width,
                height,
                stride * ones,
                level * ones,
            )
            priors.append(torch.stack(torch.broadcast_tensors(*fields), -1).flatten(0, 2))
        level_table = torch.tensor(levels).to(device, non_blocking=device.type == "cuda")
        return cls(anchors, level_table, torch.cat(priors))

    @property
    def image_wh(self) -> Tensor:
        """The input width and height in pixels: [2]."""
        return self.levels[0, :2] * self.levels[0, 2]

    def to_cell_coordinates(self, points: Tensor) -> Tensor:
        """Convert `points` [..., 2] from pixels to the cell units of each level: [..., L, 2]."""
        return points[..., None, :] / self.levels[:, 2:3]

    def get_prior_indices(self, positions: Tensor) -> Tensor:
        """Return the prior indices [..., L, A] of the cells nearest to `positions` [..., L, 2]."""
        column, row = positions.long().clamp(min=0).minimum(self.levels[:, :2] - 1).unbind(-1)
        anchors_per_cell = self.anchors.shape[1]
        first_index = self.levels[:, 3] + (row * self.levels[:, 0] + column) * anchors_per_cell
        return first_index[..., None] + torch.arange(anchors_per_cell, device=first_index.device)


class GridOutput(NamedTuple):
    """The raw output of a YOLO network."""

    logits: Tensor  # [B, P, 5 + C]: x, y, width, height, objectness, classes
    grid: Grid
    auxiliary: Tensor | None = None  # like `logits`, from a training-only auxiliary head


def compute_max_wh_ratio(wh: Tensor, anchors: Tensor) -> Tensor:
    """Return the largest factor by which `wh` and `anchors` [..., 2] differ in width or height."""
    ratio = wh / anchors
    return ratio.maximum(1 / ratio).amax(-1)


def compute_mean_best_iou(wh: Tensor, anchors: Tensor) -> float:
    """Return the mean IoU of each box size in `wh` [N, 2] with its best anchor [A, 2]."""
    return float(box_wh_iou(wh[:, None], anchors).amax(1).mean())


def cluster_anchors(
    wh: Tensor, anchor_count: int, *, restart_count: int = 4, max_iterations: int = 50
) -> Tensor:
    """Cluster box sizes by k-means++ with the distance 1 - IoU (Redmon and Farhadi 2017).

    Args:
        wh: [N, 2] widths and heights, N >= 1; subsampled to `MAX_CLUSTERED_BOXES`.

    Returns:
        Anchors [anchor_count, 2] in order of increasing area. The result is deterministic.
    """
    generator = torch.Generator().manual_seed(0)
    wh = wh[torch.randperm(len(wh), generator=generator)[:MAX_CLUSTERED_BOXES]].float()
    candidates = []
    for _ in range(restart_count):
        anchors = wh[torch.randint(len(wh), (1,), generator=generator)]
        while len(anchors) < anchor_count:
            distance = 1 - box_wh_iou(wh[:, None], anchors).amax(1)
            index = torch.multinomial(distance.square() + 1e-12, 1, generator=generator)
            anchors = torch.cat([anchors, wh[index]])
        for _ in range(max_iterations):
            nearest = box_wh_iou(wh[:, None], anchors).argmax(1)[:, None].expand(-1, 2)
            updated = anchors.scatter_reduce(0, nearest, wh, "mean", include_self=False)
            if updated.equal(anchors):
                break
            anchors = updated
        candidates.append(anchors)
    best = max(candidates, key=lambda anchors: compute_mean_best_iou(wh, anchors))
    return best[best.prod(1).argsort()]
