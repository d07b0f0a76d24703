"""CUDA graph capture and Triton kernels.

Triton is slow to import, so callers import the kernel modules on first use.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

Output = TypeVar("Output")
IS_CAPTURED_CODE = ContextVar("IS_CAPTURED_CODE", default=False)


def can_use_triton(x: Tensor) -> bool:
    """Return whether Triton kernels run on the device of `x`; False while compiling or tracing."""
    return x.is_cuda and not torch.compiler.is_compiling() and _supports_triton(x.device)


@contextmanager
def prepare_for_capture() -> Iterator[None]:
    """Mark code that is captured, or warms up for that, so that kernel launches cost nothing."""
    token = IS_CAPTURED_CODE.set(True)
    try:
        yield
    finally:
        IS_CAPTURED_CODE.reset(token)


def capture_graph(
    function: Callable[[], Output], device: torch.device, pool: Any = None
) -> tuple[Callable[[], None], Output]:
    """Capture the kernels that `function` launches, without running them.

    Args:
        pool: a `torch.cuda.graph_pool_handle()`, for graphs that share their memory.

    Returns:
        The function that replays the graph, and the tensors that each replay overwrites.
    """
    graph = torch.cuda.CUDAGraph()
    # "thread_local" lets other threads, such as the loader's, use the device during capture.
    capture = torch.cuda.graph(graph, pool, _get_capture_stream(device), "thread_local")
    with torch.cuda.device(device), capture:
        return graph.replay, function()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _supports_triton(device: torch.device) -> bool:
    """PyTorch installs Triton on Linux. It requires compute capability 8.0 (Ampere)."""
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)
