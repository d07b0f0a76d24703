"""Measure the mAP on 3 x 3 grids of images, with and without tiling, against single images.

python benchmarks/tiles.py WEIGHTS DATASET [--split val]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from detectors import Detector
from detectors.datasets import Split, read_dataset
from detectors.evaluation.coco import compute_coco_metrics
from detectors.evaluation.evaluator import predict_split
from detectors.io.image import read_image
from detectors.preprocessing import PADDING_VALUE, Preprocessing

GRID_SIZE = 3


def write_grids(split: Split, cell_size: int, directory: Path) -> Split:
    """Letterbox the images of `split` into cells of grids, and return the split of the grids."""
    objects, paths, images_per_grid = split.objects.copy(), [], GRID_SIZE**2
    for first_index in range(0, len(split), images_per_grid):
        grid = np.full((GRID_SIZE * cell_size, GRID_SIZE * cell_size, 3), PADDING_VALUE, np.uint8)
        for cell, index in enumerate(
            range(first_index, min(first_index + images_per_grid, len(split)))
        ):
            letterbox = Preprocessing((cell_size, cell_size)).compute_letterbox(
                split.get_image_size(index)
            )
            corner = np.tile([cell % GRID_SIZE * cell_size, cell // GRID_SIZE * cell_size], 2)
            x1, y1, x2, y2 = corner + letterbox.content_box
            grid[y1:y2, x1:x2] = letterbox.resize(read_image(split.paths[index]))
            image_mask = split.image_indices == index
            objects["box"][image_mask] = (
                letterbox.apply_to_boxes(objects["box"][image_mask]) + corner
            )
        paths.append(str(directory / f"{len(paths)}.bmp"))
        Image.fromarray(grid).save(paths[-1])
    return replace(
        split,
        paths=paths,
        sizes=np.full((len(paths), 2), GRID_SIZE * cell_size),
        objects=objects,
        offsets=np.append(split.offsets[:-1:images_per_grid], len(objects)),
        image_ids=range(len(paths)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    detector, dataset = Detector.load(args.weights), read_dataset(args.dataset)
    original_split, names = dataset.splits[args.split], dataset.class_names
    cell_size = max(detector.preprocessing.size)

    def compute_ap(split: Split, tile: int | None = None) -> float:
        detections = predict_split(detector.build_predictor(tile=tile), split, names)
        return compute_coco_metrics(split, names, detections).ap

    with tempfile.TemporaryDirectory() as temp_directory:
        grid_split = write_grids(original_split, cell_size, Path(temp_directory))
        original_ap = compute_ap(original_split)
        print(f"{len(original_split)} single images: mAP {original_ap:.3f}")
        for title, ap in {
            "resized": compute_ap(grid_split),
            f"with tile={cell_size}": compute_ap(grid_split, tile=cell_size),
        }.items():
            print(f"{len(grid_split)} grids {title}: mAP {ap:.3f}, {ap / original_ap:.0%} of that")


if __name__ == "__main__":
    main()
