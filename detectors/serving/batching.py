"""Batch the images of concurrent requests."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from detectors.inference.predictor import INFERENCE_WORKER_COUNT, Predictor
from detectors.inference.result import Result
from detectors.inference.stream import StreamConfig, collect_results
from detectors.io.frame import Frame
from detectors.preprocessing import Pixels


class _Request(NamedTuple):
    pixels: Pixels
    config: StreamConfig
    future: Future[Result]


class RequestBatcher:
    """Predicts on the waiting images in batches. It never delays an image to fill a batch."""

    def __init__(self, predictor: Predictor) -> None:
        self._worker_count, batch_size, self._thread_count = 1, predictor.batch_size, 0
        if predictor.is_thread_safe:  # two small batches keep the cores busy; see `Predictor.run`
            import torch

            self._thread_count = torch.get_num_threads()
            if self._thread_count % INFERENCE_WORKER_COUNT == 0:
                self._worker_count = INFERENCE_WORKER_COUNT
                batch_size = max(batch_size // (2 * INFERENCE_WORKER_COUNT), 1)
        self._predictor = replace(
            predictor, batch_size=batch_size, is_thread_safe=False, prefetch=False
        )
        self._executor = ThreadPoolExecutor(self._worker_count)
        self._lock, self._waiting, self._running_count = threading.Lock(), deque[_Request](), 0

    def submit(self, pixels: Pixels, config: StreamConfig) -> Future[Result]:
        """Queue an RGB image, and return the future of its result."""
        request = _Request(pixels, config, Future())
        request.future.set_running_or_notify_cancel()  # a queued request cannot be cancelled
        with self._lock:
            self._waiting.append(request)
        self._executor.submit(self._run_batch)
        return request.future

    def close(self) -> None:
        """Finish the queued requests, and stop the workers."""
        self._executor.submit(self._set_thread_count, is_alone=True)
        self._executor.shutdown()

    def _run_batch(self) -> None:
        """Predict on the oldest requests that share a config, unless earlier calls took all."""
        batch: list[_Request] = []
        with self._lock:
            while self._waiting and len(batch) < self._predictor.batch_size:
                if batch and self._waiting[0].config != batch[0].config:
                    break
                batch.append(self._waiting.popleft())
            if not batch:
                return
            is_alone = not (self._waiting or self._running_count)
            self._running_count += 1
        try:
            self._set_thread_count(is_alone)
            frames = tuple(Frame(None, request.pixels) for request in batch)
            results = collect_results(self._predictor, frames, batch[0].config, None)
        except Exception as error:  # such as out of memory; the server keeps running
            for request in batch:
                request.future.set_exception(error)
        else:
            for request, result in zip(batch, results, strict=True):
                request.future.set_result(result)
        finally:
            with self._lock:
                self._running_count -= 1

    def _set_thread_count(self, is_alone: bool) -> None:
        """Give this worker its share of PyTorch's threads, or all of them if it `is_alone`."""
        if self._worker_count > 1:
            import torch

            torch.get_num_threads()  # initializes the thread, which would undo the next line
            torch.set_num_threads(self._thread_count // (1 if is_alone else self._worker_count))
