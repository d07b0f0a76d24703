"""Prediction as a CUDA graph, since launching the kernels takes longer than running them."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detectors.kernels.cuda import capture_graph
from detectors.kernels.fallback import FastPath
from detectors.models import DetectionNetwork
from detectors.ops.device_nms import (
    can_postprocess_on_device,
    postprocess_on_device,
    unpack_detections,
)
from detectors.ops.nms import PostprocessConfig
from detectors.structures import Detections

WARMUP_CALL_COUNT = 2  # eager calls that show that an input shape recurs
MAX_GRAPH_COUNT = 64
CHUNK_SIZE = 8  # batches run in chunks of one size, as cuDNN is slow to set up each new shape


class CapturedGraph(NamedTuple):
    """A CUDA graph with its static input and output."""

    replay: Callable[[], None]
    images: Tensor  # which each replay reads
    rows: Tensor  # which each replay overwrites


class CUDAGraphRunner:
    """Runs a fused network and its post-processing, with a graph for each recurring input shape."""

    def __init__(self, network: DetectionNetwork) -> None:
        self.network = network
        self.graphs: dict[Hashable, CapturedGraph] = {}
        self.fast_path = FastPath(
            "Graph replay", self._replay_graph, self._detect_eagerly, cache_key_fn=_get_graph_key
        )
        self._call_counts: Counter[Hashable] = Counter()
        # The graphs share their memory, so each output is copied before the next replay.
        self._lock = threading.Lock()

    def detect(self, images: Tensor, config: PostprocessConfig) -> list[Detections]:
        """Return what `DetectionNetwork.detect` returns."""
        config, image_count = self.network.resolve_postprocess(config), len(images)
        disable_autocast = torch.autocast(images.device.type, enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), disable_autocast:
            # A single image is finished on the CPU sooner than the NMS kernel is loaded.
            is_single = image_count == 1 and not self._should_replay(images, config)
            if is_single or not can_postprocess_on_device(images, config, self.network.nms):
                self._call_counts[_get_graph_key(images, config)] += 1
                return self.network.detect(images, config)
            rows = torch.cat([self._detect_chunk(x, config) for x in _split_chunks(images)])
        return unpack_detections(rows[:image_count])

    def _detect_chunk(self, images: Tensor, config: PostprocessConfig) -> Tensor:
        if self._should_replay(images, config):
            return self.fast_path(images, config).clone()
        self._call_counts[_get_graph_key(images, config)] += 1
        return self._detect_eagerly(images, config)

    def _should_replay(self, images: Tensor, config: PostprocessConfig) -> bool:
        key = _get_graph_key(images, config)
        has_capacity = key in self.graphs or len(self.graphs) < MAX_GRAPH_COUNT
        return has_capacity and self._call_counts[key] >= WARMUP_CALL_COUNT

    def _detect_eagerly(self, images: Tensor, config: PostprocessConfig) -> Tensor:
        boxes, scores = self.network.decode(self.network.compute_raw_output(images))
        return postprocess_on_device(boxes, scores, config, self.network.nms)

    def _replay_graph(self, images: Tensor, config: PostprocessConfig) -> Tensor:
        if (key := _get_graph_key(images, config)) not in self.graphs:
            # Capture on zeros, so that the comparison detects a graph that ignores its input.
            zeros = torch.zeros_like(images)
            replay, rows = capture_graph(
                lambda: self._detect_eagerly(zeros, config), images.device, self._memory_pool
            )
            self.graphs[key] = CapturedGraph(replay, zeros, rows)
        graph = self.graphs[key]
        graph.images.copy_(images)
        graph.replay()
        return graph.rows

    @cached_property
    def _memory_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()


def _get_graph_key(images: Tensor, config: PostprocessConfig) -> Hashable:
    return images.shape, images.dtype, config


def _split_chunks(images: Tensor) -> list[Tensor]:
    """Split a batch into chunks of `CHUNK_SIZE`; the last is padded with its last image."""
    *full_chunks, last = images.split(CHUNK_SIZE)
    if len(images) > 1 and len(last) < CHUNK_SIZE:
        last = torch.cat([last, last[-1:].expand(CHUNK_SIZE - len(last), -1, -1, -1)])
    return [*full_chunks, last]
