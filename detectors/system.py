"""The CPU count, the allocator and the garbage collector. This module does not import torch."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager


def get_cpu_count() -> int:
    """Return the number of CPUs that this process can use, within affinity and cgroup quota."""
    import joblib  # slow to import

    return joblib.cpu_count()


def configure_malloc() -> None:
    """Make glibc reuse large blocks, which avoids page faults at every step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)  # the highest that glibc documents
        libc.mallopt(trim_threshold, 1 << 30)


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Suspend the cyclic collector, which would repeatedly scan millions of new objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector while imports or graph passes create long-lived objects."""
    with disable_garbage_collection():
        try:
            yield
        finally:
            gc.freeze()
            gc.unfreeze()  # the two calls move all objects to the oldest generation without a scan
