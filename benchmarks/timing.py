"""Timing functions that this package and the baseline implementations share."""

import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
import torch

INTERLEAVED_VARIABLE, READY_LINE = "BENCHMARK_INTERLEAVED", "ready for the next round"
WARMUP_IMAGE_COUNT, ROUND_COUNT, IMAGES_PER_ROUND = 8, 8, 10
FILE_COUNT = 2000 if torch.cuda.is_available() else 160


def get_process_age() -> float:
    """Return the seconds since this process started."""
    return time.time() - psutil.Process().create_time()


def list_images(directory: str | Path, count: int) -> list[Path]:
    """Return `count` JPEG paths from `directory`, repeating them if there are fewer."""
    return list(itertools.islice(itertools.cycle(sorted(Path(directory).glob("*.jpg"))), count))


def measure_latency(predict: Callable[[Any], object], directory: str | Path) -> dict[str, float]:
    """Return the median milliseconds of `predict` on a 640 x 480 array, and the start-up time.

    Under `interleaving.py`, each round waits for a line on stdin.
    """
    predict(load_images(directory, 1)[0])
    startup_seconds, images, seconds = (
        get_process_age(),
        load_images(directory, ROUND_COUNT * IMAGES_PER_ROUND),
        [],
    )
    time_calls(predict, images[:WARMUP_IMAGE_COUNT])
    for start in range(0, len(images), IMAGES_PER_ROUND):
        _wait_for_round()
        seconds += time_calls(predict, images[start : start + IMAGES_PER_ROUND])
    _wait_for_round()
    return {"value": 1000 * statistics.median(seconds), "startup_seconds": startup_seconds}


def _wait_for_round() -> None:
    if INTERLEAVED_VARIABLE in os.environ:
        print(READY_LINE, flush=True)
        input()


def load_images(directory: str | Path, count: int) -> list[np.ndarray]:
    """Decode `count` JPEG files from `directory` to 640 x 480 RGB arrays."""
    decoded = (
        cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in list_images(directory, count)
    )
    return [cv2.resize(image, (640, 480)) for image in decoded]


def time_calls(predict: Callable[[Any], object], images: Sequence[np.ndarray]) -> list[float]:
    """Return the seconds of `predict` on each of `images`, after one warm-up call."""
    seconds = []
    for image in [images[0], *images]:
        start = time.perf_counter()
        predict(image)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def measure_throughput(
    predict: Callable[[Sequence[Path]], object], directory: str | Path
) -> dict[str, float]:
    """Return the JPEG files per second that `predict` processes, after a warm-up."""
    predict(list_images(directory, FILE_COUNT // 4))
    start = time.perf_counter()
    predict(list_images(directory, FILE_COUNT))
    return {"value": FILE_COUNT / (time.perf_counter() - start)}


def summarize_training(
    timestamps: Sequence[float], image_count: float, startup_seconds: float
) -> dict[str, float]:
    """Return the throughput, start-up time and epoch time of a baseline's training run.

    `timestamps` alternates between the start and the end of each epoch. The first epoch's extra
    time is added to `startup_seconds`.
    """
    first_seconds, *seconds = (
        end - start for start, end in zip(timestamps[::2], timestamps[1::2], strict=True)
    )
    median_seconds = statistics.median(seconds)
    return {
        "value": image_count / median_seconds,
        "startup_seconds": startup_seconds + first_seconds - median_seconds,
        "epoch_seconds": (timestamps[-2] - timestamps[2])
        / (len(seconds) - 1),  # includes validation
    }


def print_measurements(measurements: dict[str, float]) -> None:
    """Print `measurements` as a line of JSON, with the peak GPU memory if CUDA is available."""
    if torch.cuda.is_available():
        measurements["peak_gpu_gb"] = torch.cuda.max_memory_reserved() / 1e9
    print(json.dumps(measurements))
