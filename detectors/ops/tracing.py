"""Support for recording a network as a graph for export."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_exporting() -> bool:
    """Return whether `torch.export` or the TorchScript tracer is recording the current call.

    Sizes are then symbolic, so the code must not loop over them or use them as cache keys.
    """
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


class OnnxNMS(torch.autograd.Function):
    """Records ONNX's NonMaxSuppression under the TorchScript tracer, without torchvision."""

    @staticmethod
    def forward(context: Any, boxes: Tensor, scores: Tensor, iou: float) -> Tensor:
        """Return placeholder indices: the trace depends only on their dtype and rank."""
        return torch.arange(scores.shape[0])

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, iou: float) -> Any:
        """Add the nodes that map `boxes` [N, 4] and `scores` [N] to the kept indices."""

        def add_constant(value: object) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value))

        selected = graph.op(
            "NonMaxSuppression",
            graph.op("Unsqueeze", boxes, add_constant([0])),
            graph.op("Unsqueeze", scores, add_constant([0, 1])),
            add_constant([sys.maxsize]),
            add_constant([float(iou)]),
        )
        return graph.op("Gather", selected, add_constant(2), axis_i=1)  # of image, class, box
