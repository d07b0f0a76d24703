"""Measure the peak memory of the predict command on long jobs and on a very large image.

    python benchmarks/memory.py WEIGHTS IMAGE_DIRECTORY [--only video] [--rate 5]

The inputs are built from the JPEG files in IMAGE_DIRECTORY. Long jobs run at 160 pixels for speed.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from commands import run_measured
from PIL import Image

from detectors.io.image import read_image
from detectors.io.video import VideoWriter

IMAGE_COUNTS, VIDEO_SECONDS, LARGE_IMAGE_SIZE = (1000, 10_000), (60, 600), 10_000
Jobs = Iterator[tuple[str, list[str]]]  # (title, overrides)


def generate_image_jobs(image_paths: list[Path], temp_directory: Path, _: int) -> Jobs:
    """Yield jobs on each of `IMAGE_COUNTS` images."""
    (directory := temp_directory / "images").mkdir()
    for index, image_path in zip(range(max(IMAGE_COUNTS)), itertools.cycle(image_paths)):
        (directory / f"{index:05}.jpg").symlink_to(image_path)
    for count in IMAGE_COUNTS:
        yield f"{count:,} images", [f"source={directory}", "image_size=160", f"limit={count}"]


def generate_video_jobs(image_paths: list[Path], temp_directory: Path, fps: int) -> Jobs:
    """Yield tracking jobs on each of `VIDEO_SECONDS` of video.

    Each image pans for two seconds, so that tracks start and end continually.
    """
    frames = [cv2.resize(read_image(path), (640, 360)) for path in image_paths]
    writer = VideoWriter(path := temp_directory / "video.mp4", fps, 640, 360)
    for index in range(max(VIDEO_SECONDS) * fps):
        image_index, step = divmod(index, 2 * fps)
        writer.write(np.roll(frames[image_index % len(frames)], 30 * step // fps, 1))
    writer.close()
    for seconds in VIDEO_SECONDS:
        overrides = [
            f"source={path}",
            "image_size=160",
            "track=true",
            f"limit={fps * seconds}",
        ]
        yield f"{seconds} s of video, tracked and drawn", overrides


def generate_tile_jobs(image_paths: list[Path], temp_directory: Path, _: int) -> Jobs:
    """Yield a tiled job on a square image with sides of `LARGE_IMAGE_SIZE` pixels."""
    large_image = Image.new("RGB", (LARGE_IMAGE_SIZE, LARGE_IMAGE_SIZE))
    corners = itertools.product(range(0, LARGE_IMAGE_SIZE, 640), range(0, LARGE_IMAGE_SIZE, 480))
    for corner, image_path in zip(corners, itertools.cycle(image_paths)):
        large_image.paste(Image.open(image_path), corner)
    large_image.save(path := temp_directory / "large.jpg")
    yield (
        f"{LARGE_IMAGE_SIZE:,} x {LARGE_IMAGE_SIZE:,} pixels in tiles",
        [f"source={path}", "tile=640"],
    )


def main() -> None:
    job_generators = {
        "images": generate_image_jobs,
        "video": generate_video_jobs,
        "tiles": generate_tile_jobs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--only", choices=job_generators, nargs="+", default=job_generators)
    parser.add_argument("--rate", type=int, default=30, help="the video's frame rate")
    args = parser.parse_args()
    image_paths = sorted(args.image_directory.resolve().glob("*.jpg"))
    command = [sys.executable, "-m", "detectors", "predict", f"weights={args.weights}"]
    for job_type in args.only:
        with tempfile.TemporaryDirectory() as temp_directory:
            for title, overrides in job_generators[job_type](
                image_paths, Path(temp_directory), args.rate
            ):
                _, usage = run_measured([*command, *overrides, f"output={temp_directory}/output"])
                print(
                    f"{title}: {usage['peak_gb']:.3f} GB, {usage['wall_seconds']:.0f} s", flush=True
                )


if __name__ == "__main__":
    main()
