"""Thread pools that run a bounded number of items ahead of their consumer."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from detectors.system import get_cpu_count

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")


def prefetch_map(
    function: Callable[[InputT], OutputT],
    items: Iterable[InputT],
    prefetch_count: int,
    initializer: Callable[[], object] | None = None,
) -> Iterator[OutputT]:
    """Apply `function` to `items` in threads, in order, at most `prefetch_count` items ahead.

    `initializer` is called in each thread. A single item is processed without a thread.
    """
    items = iter(items)
    first_items = list(islice(items, 2))
    if len(first_items) < 2:  # not worth a thread
        yield from map(function, first_items)
        return
    with ThreadPoolExecutor(min(prefetch_count, get_cpu_count()), initializer=initializer) as pool:
        futures = (pool.submit(function, item) for item in chain(first_items, items))
        pending = deque(islice(futures, prefetch_count))
        while pending:
            future = pending.popleft()
            pending.extend(islice(futures, 1))
            yield future.result()


def map_with_thread_budget(
    function: Callable[[InputT], OutputT], items: Iterable[InputT], worker_count: int
) -> Iterator[OutputT]:
    """Run `prefetch_map` with PyTorch's CPU threads divided among `worker_count` workers."""
    import torch

    thread_count, was_limited = torch.get_num_threads(), threading.Event()

    def limit_worker_threads() -> None:
        torch.get_num_threads()  # initializes the thread, which would otherwise undo the next line
        torch.set_num_threads(max(thread_count // worker_count, 1))
        was_limited.set()

    try:
        yield from prefetch_map(function, items, worker_count, limit_worker_threads)
    finally:
        if was_limited.is_set():  # later threads start with the number that was last set
            torch.set_num_threads(thread_count)


def prefetch_items(items: Iterator[InputT], prefetch_count: int) -> Iterator[InputT]:
    """Yield `items`, which must not be None. After the first two, a thread reads ahead."""
    first_items = list(islice(items, 2))
    yield from first_items
    if len(first_items) == 2:
        with ThreadPoolExecutor(1) as thread:
            pending = deque(thread.submit(next, items, None) for _ in range(prefetch_count))
            while (item := pending.popleft().result()) is not None:
                pending.append(thread.submit(next, items, None))
                yield item
