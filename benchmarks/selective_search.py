"""Measure the time and recall of selective search against OpenCV's fast mode, on one core.

    python benchmarks/selective_search.py DATASET --peer PYTHON

PYTHON is the interpreter of a separate environment with `opencv-contrib-python-headless`, since two
OpenCV wheels cannot be installed together.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch

from detectors.datasets import read_dataset
from detectors.io.image import read_image
from detectors.ops.boxes import box_iou
from detectors.ops.selective_search import selective_search

OPENCV_SCRIPT = """
import cv2, json, sys, time
cv2.setNumThreads(1)
for path in sys.argv[1:]:
    image, start = cv2.imread(path), time.perf_counter()
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(image)
    search.switchToSelectiveSearchFast()
    boxes = search.process()
    boxes[:, 2:] += boxes[:, :2]
    print(json.dumps([time.perf_counter() - start, boxes.tolist()]))
"""


def time_search(path: str) -> tuple[float, list[list[int]]]:
    """Return the seconds and the proposals of selective search on the image at `path`."""
    image, start = read_image(path), time.perf_counter()
    boxes = selective_search(image)
    return time.perf_counter() - start, boxes.tolist()


def main() -> None:
    psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])  # limit to one core
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--layout", default="auto")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--peer", type=Path)
    args = parser.parse_args()
    split = next(iter(read_dataset(args.dataset, layout=args.layout).splits.values()))
    paths = split.paths[-args.images :]
    ground_truth = [split.get_objects(index) for index in range(len(split))][-args.images :]
    cv2.setNumThreads(1)
    time_search(paths[0])  # warm-up, for the lazy imports
    runs = {"detectors": list(map(time_search, paths))}
    if args.peer:
        lines = subprocess.check_output(
            [args.peer, "-c", OPENCV_SCRIPT, *paths], text=True
        ).splitlines()
        runs["OpenCV"] = list(map(json.loads, lines))

    measurements = {}
    for name, results in runs.items():
        seconds, proposals = zip(*results, strict=True)
        ious = [
            box_iou(torch.tensor(objects["box"][~objects["crowd"]])[:, None], torch.tensor(boxes))
            for objects, boxes in zip(ground_truth, proposals, strict=True)
        ]
        recall = torch.cat([iou.amax(1) >= 0.5 for iou in ious]).float().mean().item()
        proposal_count = np.mean(list(map(len, proposals)))
        measurements[name] = {"value": np.mean(seconds), "recall": recall, "boxes": proposal_count}
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
