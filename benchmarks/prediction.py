"""A subprocess of `speed.py`: measure the latency or the throughput of `Detector`."""

import argparse

import torch
from timing import measure_latency, measure_throughput, print_measurements

from detectors import Detector
from detectors.ops.nms import PostprocessConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["array", "files", "device"])
    parser.add_argument("weights")
    parser.add_argument("image_directory")
    parser.add_argument("--eager", action="store_true", help="do not use CUDA graphs")
    args = parser.parse_args()
    detector = Detector.load(args.weights, replay=not args.eager)
    if args.mode == "files":
        print_measurements(measure_throughput(detector.predict, args.image_directory))
    elif args.mode == "array":
        print_measurements(measure_latency(detector.predict, args.image_directory))
    else:
        image = torch.randint(256, (1, 3, *detector.preprocessing.size)).byte().to(detector.device)
        detect = detector.build_predictor().detect
        print_measurements(
            measure_latency(lambda _: detect(image, PostprocessConfig()), args.image_directory)
        )


if __name__ == "__main__":
    main()
