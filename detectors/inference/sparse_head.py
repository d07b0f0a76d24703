"""A YOLO inference head that computes classes and boxes only in cells with enough objectness."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.layers.heads import GridHead, ImplicitHead
from detectors.models.base import DetectionNetwork
from detectors.models.yolo import YOLO
from detectors.ops.anchors import Grid, GridOutput

BOX_AND_OBJECTNESS_CHANNELS = 5
HALF_PRECISION_MARGIN = 0.7  # a factor on the threshold, well beyond the rounding error


class SparseRows(NamedTuple):
    """A subset of the rows of a YOLO head's output."""

    logits: Tensor  # [B, R, 5 + C]
    prior_index: Tensor  # [R] their rows of `Grid.priors`
    score_threshold: float  # no other row's objectness is above this


def find_indices_above_threshold(scores: Tensor, threshold: float) -> Tensor:
    """Return the indices along N at which any of `scores` [B, N, K] exceeds `threshold`.

    Index 0 is always included, since some runtimes fail on empty tensors.
    """
    max_scores = scores.amax(2).amax(0)
    (indices,) = ((max_scores > threshold) | (torch.arange(scores.shape[1]) < 1)).nonzero(
        as_tuple=True
    )
    if torch.compiler.is_exporting():  # these checks import SymPy
        torch._check(indices.shape[0] >= 1)
        torch._check(indices.shape[0] < 1 << 31)  # or the derived bounds overflow int64
    return indices


class SparseHead(nn.Module):
    """Computes objectness in every cell, and the other outputs only where it exceeds a threshold.

    No score exceeds its objectness, so no detection above the threshold is lost. The selected cells
    are few, so they are computed in float32: half precision would shift boxes and tie scores.

    Args:
        network: The fused network, in any precision.
        fp32_network: The same network in float32, fused or not. Only its head is copied.
    """

    def __init__(self, network: DetectionNetwork, fp32_network: DetectionNetwork) -> None:
        super().__init__()
        assert isinstance(network, YOLO)
        self.headless_network = copy.copy(network)
        self.headless_network._modules = {**network._modules, "head": nn.Identity()}
        head = copy.deepcopy(fp32_network.get_submodule("head")).requires_grad_(False)
        if isinstance(head, ImplicitHead):
            head.fuse_inplace()
            head = head.convs
        assert isinstance(head, GridHead)
        self.head = head.cpu().float()
        dtype = next(network.parameters()).dtype
        self.objectness_layers = nn.ModuleList(
            _build_objectness_layer(x, head.outputs_per_anchor) for x in self.head
        ).to(dtype)
        self.margin = 1 if dtype == torch.float32 else HALF_PRECISION_MARGIN

    def forward(self, images: Tensor, threshold: float) -> GridOutput:
        features, grid, _ = self.headless_network(images)
        return to_grid_output(self.compute_sparse_rows(features, threshold), grid)

    def compute_sparse_rows(self, features: Sequence[Tensor], threshold: float) -> SparseRows:
        """Return the rows of the cells that exceed `threshold` in any image of the batch."""
        logits, prior_indices, offset, outputs_per_anchor = [], [], 0, self.head.outputs_per_anchor
        for conv, objectness_layer, x in zip(
            self.head, self.objectness_layers, features, strict=True
        ):
            cells = x.flatten(2).mT  # [B, cells, channels]
            box_and_objectness = objectness_layer(cells).unflatten(
                2, (-1, BOX_AND_OBJECTNESS_CHANNELS)
            )
            anchor_count = box_and_objectness.shape[2]
            indices = find_indices_above_threshold(
                self.headless_network.compute_objectness(box_and_objectness),
                threshold * self.margin,
            )
            weight = conv.weight.flatten(1)  # type: ignore[operator]
            outputs = F.linear(cells.index_select(1, indices).float(), weight, conv.bias)  # type: ignore[arg-type]
            logits.append(
                outputs.reshape(x.shape[0], indices.shape[0] * anchor_count, outputs_per_anchor)
            )
            prior_indices.append(
                (offset + indices[:, None] * anchor_count + torch.arange(anchor_count)).flatten()
            )
            offset += cells.shape[1] * anchor_count
        return SparseRows(torch.cat(logits, 1), torch.cat(prior_indices), threshold)

    def compute_dense_rows(self, features: Sequence[Tensor], threshold: float) -> SparseRows:
        """Return all rows: the reference implementation of `compute_sparse_rows`."""
        logits = self.head([x.float() for x in features])
        return SparseRows(logits, torch.arange(logits.shape[1]), threshold)


def _build_objectness_layer(conv: nn.Module, outputs_per_anchor: int) -> nn.Linear:
    """Return the part of the 1 x 1 `conv` that computes each anchor's box and objectness."""
    weight, bias = (
        parameter.unflatten(0, (-1, outputs_per_anchor))[:, :BOX_AND_OBJECTNESS_CHANNELS]
        .flatten(0, 1)
        .clone()
        for parameter in conv.parameters()
    )
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.load_state_dict({"weight": weight.flatten(1), "bias": bias}, assign=True)
    return layer.requires_grad_(False)


def to_grid_output(rows: SparseRows, grid: Grid) -> GridOutput:
    """Return `rows` as a `GridOutput` that has only their priors."""
    return GridOutput(
        rows.logits, grid._replace(priors=grid.priors.index_select(0, rows.prior_index))
    )
