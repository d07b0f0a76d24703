"""Measure the throughput of `detectors serve` against `Detector.predict`, and its memory.

    python benchmarks/serving.py speed yolov5n.pt IMAGE_DIRECTORY
    python benchmarks/serving.py memory yolov5n.pt IMAGE_DIRECTORY --image-size 64

The clients run on the same cores as the server.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

CLIENT_COUNT = 16


@contextmanager
def start_server(args: argparse.Namespace) -> Iterator[tuple[psutil.Popen, int]]:
    """Yield the process of `detectors serve` and its port."""
    overrides = [f"weights={args.weights}", f"image_size={args.image_size}", "port=0"]
    command = [sys.executable, "-m", "detectors", "serve", *overrides]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if "Serving" in line)
            yield process, int(re.search(r":(\d+)", line)[1])
        finally:
            process.terminate()


def post_images(port: int, contents: Sequence[bytes]) -> list[dict]:
    """Post `contents` from `CLIENT_COUNT` connections, and return the records in order."""
    records, remaining = [{}] * len(contents), enumerate(contents)

    def run_client(_: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for index, content in remaining:
                connection.request("POST", "/predict", content)
                records[index] = json.load(connection.getresponse())["detections"]

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(run_client, range(CLIENT_COUNT)))
    return records


def compare_speed(args: argparse.Namespace, files: list[Path]) -> None:
    """Print both throughputs in alternating rounds, and how many responses equal `predict`."""
    from detectors import Detector

    contents = [file.read_bytes() for file in files]
    with start_server(args) as (_, port):
        detector = Detector.load(args.weights, image_size=args.image_size)
        detector.predict(files)
        post_images(port, contents)
        for _ in range(args.rounds):
            start = time.perf_counter()
            results = detector.predict(files * 2)
            middle = time.perf_counter()
            records = post_images(port, contents * 2)
            predict_rate = len(results) / (middle - start)
            serve_rate = len(records) / (time.perf_counter() - middle)
            equal_count = sum(x.records() == y for x, y in zip(results, records, strict=True))
            print(
                f"predict {predict_rate:.1f} images/s, serve {serve_rate:.1f} "
                f"({serve_rate / predict_rate:.0%}); {equal_count} of {len(records)} equal"
            )


def measure_memory(args: argparse.Namespace, files: list[Path]) -> None:
    """Print the server's RSS after each tenth of `args.requests`."""
    contents, step = [file.read_bytes() for file in files], args.requests // 10
    with start_server(args) as (process, port):
        for request_count in range(step, args.requests + 1, step):
            post_images(port, [contents[index % len(contents)] for index in range(step)])
            print(f"{request_count} requests: {process.memory_info().rss / 1e6:.0f} MB", flush=True)


def main() -> None:
    measurements = {"speed": compare_speed, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("weights", type=Path)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    measurements[args.measurement](args, sorted(args.image_directory.glob("*.jpg")))


if __name__ == "__main__":
    main()
