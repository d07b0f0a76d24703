"""Measure each model's latency from a 640 x 480 array to boxes, against two baselines.

    python benchmarks/latencies.py IMAGE_DIRECTORY [MODEL ...] [--size 576] [--precision 32]

The networks are the default variants, untrained, with 20 classes. "Reference" is the same fused
network in float32 on stock PyTorch layers. torchvision gets the same backbone, layers and numbers
of proposals, in float32. A low GFLOP/s indicates overhead.
"""

import argparse
import inspect
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from commands import format_table_header, format_table_row
from timing import load_images, time_calls
from torch.utils.flop_counter import FlopCounterMode
from torchvision_peers import TORCHVISION_BUILDERS

from detectors import Detector
from detectors.io.frame import Frame
from detectors.models.registry import NETWORK_REGISTRY
from detectors.ops.nms import PostprocessConfig
from detectors.preprocessing import pad_and_stack_images
from detectors.weights import TrainedModel

ROUND_COUNT, IMAGES_PER_ROUND, CLASS_COUNT = 3, 3, 20


def build_implementations(
    name: str, image_size: int, precision: str
) -> dict[str, Callable[[np.ndarray], Any]]:
    """Return a prediction function for each implementation of the model `name`."""
    model_class = NETWORK_REGISTRY[name]
    options = (
        {"image_size": image_size}
        if "image_size" in inspect.signature(model_class).parameters
        else {}
    )
    network = model_class(CLASS_COUNT, pretrained=False, **options).eval()
    model = TrainedModel(
        network,
        [*map(str, range(CLASS_COUNT))],
        network.build_preprocessing((image_size, image_size)),
    )
    detector = Detector(model, device="cpu", precision=precision)
    reference = replace(detector.build_predictor(), detect=network.fuse_for_inference().detect)
    implementations = {
        "detectors": detector.predict,
        "reference": lambda image: list(
            reference.run([Frame(None, image)], PostprocessConfig(), print)
        ),
    }
    if name in TORCHVISION_BUILDERS:
        baseline = TORCHVISION_BUILDERS[name](network, image_size).eval()
        baseline.score_thresh = getattr(baseline, "roi_heads", baseline).score_thresh = (
            PostprocessConfig.confidence
        )

        def predict_with_torchvision(image: np.ndarray) -> Any:
            letterbox = model.preprocessing.compute_letterbox(image.shape[:2])
            return baseline(list(pad_and_stack_images([image], [letterbox]) / 255))

        implementations["torchvision"] = predict_with_torchvision
    return implementations


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory")
    parser.add_argument("models", nargs="*", default=list(NETWORK_REGISTRY))
    parser.add_argument("--size", type=int, default=576)
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    images = load_images(args.image_directory, ROUND_COUNT * IMAGES_PER_ROUND)
    print(format_table_header("Model", "This package", "GFLOP/s", "Reference", "torchvision"))
    for name in args.models:
        implementations = build_implementations(name, args.size, args.precision)
        with FlopCounterMode(display=False) as counter:
            implementations["reference"](images[0])
        seconds: dict[str, list[float]] = {implementation: [] for implementation in implementations}
        for start in range(
            0, IMAGES_PER_ROUND if name == "rcnn" else len(images), IMAGES_PER_ROUND
        ):
            for implementation, predict in implementations.items():
                seconds[implementation] += time_calls(
                    predict, images[start : start + IMAGES_PER_ROUND]
                )
        median_seconds, *baseline_medians = map(statistics.median, seconds.values())
        cells = [
            f"{1000 * median_seconds:.1f} ms",
            f"{counter.get_total_flops() / median_seconds / 1e9:.0f}",
        ]
        cells += [
            f"{1000 * baseline_seconds:.1f} ms ({baseline_seconds / median_seconds:.2f}x)"
            for baseline_seconds in baseline_medians
        ]
        print(format_table_row([f"`{name}`", *cells, *[""] * (4 - len(cells))]), flush=True)


if __name__ == "__main__":
    main()
