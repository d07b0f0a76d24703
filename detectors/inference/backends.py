"""Selection of the fastest inference implementation for a network and device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from detectors.errors import validate_choice
from detectors.inference.cuda_graph import CUDAGraphRunner
from detectors.inference.onednn import fuse_layers, has_onednn
from detectors.inference.sparse_head import (
    SparseHead,
    SparseRows,
    to_grid_output,
)
from detectors.kernels.fallback import FastPath, get_constant_key, is_close
from detectors.models import DetectionNetwork
from detectors.models.registry import is_built_in
from detectors.ops.nms import PostprocessConfig
from detectors.structures import Detections

DetectFn = Callable[[Tensor, PostprocessConfig], list[Detections]]  # see `DetectionNetwork.detect`
OutputCallback = Callable[[Any], None]


def build_backend(
    network: DetectionNetwork,
    device: torch.device,
    dtype: torch.dtype,
    *,
    replay: bool = False,
    on_output: OutputCallback | None = None,
) -> tuple[DetectionNetwork, DetectFn]:
    """Return a fused copy of `network` on `device` in `dtype`, and its fastest detect function.

    Args:
        network: A float32 network, fused or not. It is not modified.
        replay: On a CUDA device, capture CUDA graphs of the built-in networks that support it.
        on_output: Called with the network's dense raw output in each call. Not with `replay`.
    """
    validate_choice("replay", replay, [True, False])
    fused = network.fuse_for_inference(dtype).to(device)
    uses_sparse_head = device.type == "cpu" and fused.supports_sparse_head
    if on_output and not uses_sparse_head:
        fused.register_forward_hook(lambda _, __, output: on_output(output))
    if device.type != "cpu":
        can_replay = (
            device.type == "cuda" and is_built_in(fused) and not fused.has_data_dependent_ops
        )
        return fused, CUDAGraphRunner(fused).detect if replay and can_replay else fused.detect
    if has_onednn(dtype):
        fuse_layers(fused)
    if uses_sparse_head:
        return fused, SparseHeadBackend(fused, network, on_output).detect
    return fused, fused.detect


def supports_concurrent_calls(network: DetectionNetwork) -> bool:
    """Return whether `network` is known to keep no state during a forward pass.

    A user's network may keep some, and so may the feature hooks of a timm backbone.
    """
    return (
        is_built_in(network)
        and not network.has_data_dependent_ops
        and not network.arguments.get("backbone")
    )


class SparseHeadBackend:
    """Detects with a `SparseHead`, after checking it once against the dense head."""

    def __init__(
        self,
        network: DetectionNetwork,
        fp32_network: DetectionNetwork,
        on_output: OutputCallback | None = None,
    ) -> None:
        self.on_output = on_output
        self.network, self.sparse_head = network, SparseHead(network, fp32_network)
        self.fast_path = FastPath(
            "Sparse head",
            self.sparse_head.compute_sparse_rows,
            self.sparse_head.compute_dense_rows,
            compare_fn=self._compare_rows,
            cache_key_fn=get_constant_key,
        )

    @torch.no_grad()
    def detect(self, images: Tensor, config: PostprocessConfig) -> list[Detections]:
        """Return the same detections as `DetectionNetwork.detect`."""
        with torch.autocast("cpu", enabled=False):
            inputs = self.network.prepare_input(images)
            features, grid, _ = self.sparse_head.headless_network(inputs)
            if self.on_output:
                dense_rows = self.sparse_head.compute_dense_rows(features, config.confidence)
                self.on_output(to_grid_output(dense_rows, grid))
            rows = self.fast_path(features, config.confidence)
            return self.network.postprocess(to_grid_output(rows, grid), config)

    def _compare_rows(self, sparse: SparseRows, dense: SparseRows) -> bool:
        """Return whether `sparse` equals `dense` on its rows and has every row above threshold."""
        objectness = self.sparse_head.headless_network.compute_objectness(dense.logits)
        skipped_objectness = objectness.index_fill(1, sparse.prior_index, 0)
        is_complete = bool(skipped_objectness.max() <= sparse.score_threshold + 1e-5)
        return is_complete and is_close(sparse.logits, dense.logits[:, sparse.prior_index], 1e-4)
