"""Measure the time and memory to read a large dataset, generate a split and start training.

    python benchmarks/labels.py [--images 10000 100000] [--start] [FORMAT ...]
    python benchmarks/labels.py --copies [--images 10000 100000]

The datasets are synthetic: 640 x 480 JPEG files with seven boxes each. They need 2 GB of disk. With
--copies, the images are 160 x 120 and distinct, except that 10% are smaller, lower-quality copies.
The script then generates a validation split, and counts the copies that leak across it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
import psutil
from commands import run_measured
from PIL import Image

from detectors.datasets import read_dataset
from detectors.datasets.dataset import OBJECT_DTYPE
from detectors.datasets.formats import FORMATS, WRITERS
from detectors.datasets.formats.base import OutputImage, OutputImagesBySplit, write_lines
from detectors.datasets.holdout import ensure_validation_split

FORMAT_NAMES = [*WRITERS, "labelme"]
CLASS_NAMES = [f"class{label}" for label in range(20)]
READ_SCRIPT = """
import sys, time, psutil
from detectors.datasets import read_dataset
before = psutil.Process().memory_info().rss
start, cpu_start = time.perf_counter(), time.process_time()
boxes = sum(len(split.objects) for split in read_dataset(sys.argv[1]).splits.values())
print(time.perf_counter() - start, time.process_time() - cpu_start, before / 1e9, boxes)
"""


def generate_annotations(image_count: int, directory_template: str) -> OutputImagesBySplit:
    """Generate seven random boxes for each of `image_count` images, 5% of them in `val`."""
    rng, objects = np.random.default_rng(0), np.zeros((image_count, 7), OBJECT_DTYPE)
    corners = rng.integers(0, 300, (image_count, 7, 2))
    objects["box"] = np.concatenate([corners, corners + rng.integers(10, 150, corners.shape)], -1)
    objects["label"] = rng.integers(len(CLASS_NAMES), size=objects.shape)
    splits = {
        "train": range(image_count - image_count // 20),
        "val": range(image_count - image_count // 20, image_count),
    }
    return {
        split: [
            OutputImage(
                PurePosixPath(directory_template.format(split=split), f"{i:06}.jpg"),
                (480, 640),
                objects[i],
            )
            for i in indices
        ]
        for split, indices in splits.items()
    }


def write_labelme(images_by_split: OutputImagesBySplit, root: Path) -> None:
    """Write one LabelMe JSON file per image under `root`."""
    for image, _, objects, _ in (
        x for split_images in images_by_split.values() for x in split_images
    ):
        shapes = [
            {
                "label": CLASS_NAMES[x["label"]],
                "shape_type": "rectangle",
                "points": x["box"].reshape(2, 2).tolist(),
            }
            for x in objects
        ]
        (root / image).with_suffix(".json").write_text(json.dumps({"shapes": shapes}))


def write_dataset(format_name: str, image_count: int, root: Path) -> None:
    """Write `image_count` images to `root`, with annotations in `format_name`."""
    images_by_split = generate_annotations(
        image_count, getattr(FORMATS[format_name], "image_directory", "{split}")
    )
    for split_images in images_by_split.values():
        (root / split_images[0].path.parent).mkdir(parents=True, exist_ok=True)
        for index, (image, *_) in enumerate(split_images):
            if index % 10_000:  # stay below the file system's hard link limit
                os.link(root / split_images[index - index % 10_000].path, root / image)
            else:
                Image.new("RGB", (640, 480), "teal").save(root / image)
    if format_name in WRITERS:
        WRITERS[format_name].write_annotations(images_by_split, CLASS_NAMES, root)
    else:
        write_labelme(images_by_split, root)


def write_dataset_with_duplicates(image_count: int, root: Path) -> list[tuple[str, str]]:
    """Write a dataset with 10% near-duplicates, and return the (original, copy) path pairs."""
    rng, pairs, lines = np.random.default_rng(0), [], []
    for directory in ("photos", "web"):
        (root / directory).mkdir(parents=True)
    for index in range(image_count - image_count // 10):
        noise = rng.integers(0, 256, (6, 8, 3), np.uint8)
        pixels = cv2.resize(noise, (160, 120), interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(original := str(root / f"photos/{index}.jpg"), pixels)
        lines.append(f"{original} 5,5,50,50,thing")
        if index < image_count // 10:
            smaller = cv2.resize(pixels, (100, 75), interpolation=cv2.INTER_AREA)
            copy = str(root / f"web/{rng.bytes(8).hex()}.jpg")
            cv2.imwrite(copy, smaller, [cv2.IMWRITE_JPEG_QUALITY, 50])
            lines.append(f"{copy} 5,5,50,50,thing")
            pairs.append((original, copy))
    write_lines(root / "boxes.txt", lines)
    return pairs


def time_split_generation(root: Path, pairs: list[tuple[str, str]]) -> str:
    """Time `ensure_validation_split` with a cold and a warm cache, and count leaked `pairs`."""
    dataset, seconds = read_dataset(root), []
    for _ in range(2):
        start = time.perf_counter()
        held_out = set(ensure_validation_split(dataset).splits["val"].paths)
        seconds.append(time.perf_counter() - start)
    leak_count = sum((original in held_out) != (copy in held_out) for original, copy in pairs)
    return (
        f"{seconds[0]:.1f} s, then {seconds[1]:.1f} s with the hashes cached; {len(held_out):,} "
        f"held out, {leak_count} of {len(pairs):,} copies leaked"
    )


def measure_training_startup(root: Path, workers: int) -> tuple[float, float]:
    """Return the seconds until the first training batch, and a loader worker's USS in GB."""
    output, start = root.with_name("run"), time.perf_counter()
    overrides = [
        f"dataset.root={root}",
        f"output={output}",
        f"workers={workers}",
        "cache_gb=0" if workers else "cache_gb=auto",
    ]
    process = psutil.Popen(
        [sys.executable, "-m", "detectors", "train", *overrides], stdout=subprocess.DEVNULL
    )
    while not (output / "train_batch.jpg").exists():
        if process.poll() is not None:
            raise RuntimeError("training ended before its first step")
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    time.sleep(10 if workers else 0)
    children = process.children()
    worker_uss = max((child.memory_full_info().uss for child in children), default=0)
    for target_process in (process, *children):
        target_process.kill()
    process.wait()
    shutil.rmtree(output)
    return seconds, worker_uss / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMAT_NAMES)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--start", action="store_true", help="also start training on each dataset")
    parser.add_argument("--copies", action="store_true", help="time the generation of a split")
    args = parser.parse_args()
    if args.copies:
        for image_count in args.images:
            with tempfile.TemporaryDirectory() as temp_directory:
                os.environ["DETECTORS_CACHE"] = temp_directory
                pairs = write_dataset_with_duplicates(
                    image_count, root := Path(temp_directory, "dataset")
                )
                print(f"{image_count:,} images: {time_split_generation(root, pairs)}", flush=True)
        return
    for format_name in args.formats:
        for image_count in args.images:
            with tempfile.TemporaryDirectory() as temp_directory:
                write_dataset(format_name, image_count, root := Path(temp_directory, "dataset"))
                output, usage = run_measured([sys.executable, "-c", READ_SCRIPT, root])
                seconds, cpu_seconds, import_gb, box_count = map(float, output.split())
                if box_count != 7 * image_count:
                    raise RuntimeError(f"{box_count} boxes were read")
                line = f"{format_name}, {image_count:,} images: {seconds:.1f} s, "
                line += f"{cpu_seconds:.1f} CPU s, "
                line += f"{usage['peak_gb'] - import_gb:.2f} GB above the imports' {import_gb:.2f}"
                if args.start and image_count == max(args.images):
                    line += f"; first step after {measure_training_startup(root, 0)[0]:.1f} s"
                if args.start and format_name == args.formats[0]:
                    line += f"; {measure_training_startup(root, 2)[1]:.2f} GB per worker"
                print(line, flush=True)


if __name__ == "__main__":
    main()
