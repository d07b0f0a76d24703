"""Numba decorators that compile for the host CPU and run on PyTorch's threads.

Numba is slow to import, so callers import the kernel modules on first use.
"""

from functools import cache
from typing import Any

import numba
import torch

# No flag that assumes finite values: a NaN must reach the loss, which stops the run.
JIT_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "arcp", "nsz"}, "error_model": "numpy"}
jit_inline = numba.njit(forceinline=True, **JIT_OPTIONS)
jit_serial = numba.njit(**JIT_OPTIONS)
jit_parallel = numba.njit(parallel=True, **JIT_OPTIONS)
jit_entry_point = numba.njit(cache=True, **JIT_OPTIONS)  # its cache file includes its callees


def sync_thread_count() -> int:
    """Set Numba's thread count to PyTorch's, and return it. Call it before a `jit_entry_point`."""
    numba.set_num_threads(thread_count := min(torch.get_num_threads(), _start_thread_pool()))
    return thread_count


@cache
def _start_thread_pool() -> int:
    """Start Numba on OpenMP, which shares PyTorch's threads; return the maximum thread count."""
    torch_thread_count = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]
    max_thread_count = numba.get_num_threads()
    torch.set_num_threads(torch_thread_count)  # starting the pool resets the shared count
    if numba.threading_layer() != "omp":
        raise RuntimeError("Numba finds no OpenMP library; install the system's libgomp")
    return max_thread_count
