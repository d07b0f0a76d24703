"""A synthetic dataset of overlapping shapes, so that training works without a download."""

import tempfile
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detectors.datasets.dataset import Dataset
from detectors.datasets.reader import read_dataset
from detectors.files import get_cache_directory, translate_write_errors, write_json
from detectors.preprocessing import Pixels

SHAPE_NAMES = ("ellipse", "rectangle", "triangle", "star")
SPLIT_SIZES = {"train": 400, "val": 80}
IMAGE_SIZE = 256
MIN_VISIBLE_FRACTION = 0.6


def demo_dataset(directory: str | Path | None = None) -> Dataset:
    """Return the demo dataset, generating it on first use in `directory` (default: the cache)."""
    directory = Path(directory or get_cache_directory() / "demo-1")
    if not directory.exists():
        with translate_write_errors(directory.parent, "DETECTORS_CACHE"):
            directory.parent.mkdir(parents=True, exist_ok=True)
            scratch_directory = tempfile.TemporaryDirectory(dir=directory.parent, prefix=".")
        with (
            scratch_directory as scratch,
            translate_write_errors(directory.parent, "DETECTORS_CACHE"),
        ):
            write_shapes_dataset(staging_directory := Path(scratch, directory.name), SPLIT_SIZES)
            try:
                staging_directory.rename(directory)
            except OSError:
                if not directory.exists():  # otherwise another process created it first
                    raise
    return read_dataset(directory)


def write_shapes_dataset(
    directory: Path, split_sizes: dict[str, int], image_size: int = IMAGE_SIZE
) -> None:
    """Write a deterministic COCO dataset with `split_sizes` images per split to `directory`."""
    rng = np.random.default_rng(0)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(SHAPE_NAMES)]
    (directory / "annotations").mkdir(parents=True)
    for split, image_count in split_sizes.items():
        (directory / split).mkdir()
        images, annotations = [], []
        for image_id in range(image_count):
            pixels, objects = draw_scene(rng, image_size)
            name = f"{split}_{image_id:04}.jpg"
            Image.fromarray(pixels).save(directory / split / name, quality=92)
            images.append(
                {"id": image_id, "file_name": name, "width": image_size, "height": image_size}
            )
            annotations += [
                {"image_id": image_id, "category_id": label + 1, "bbox": box}
                for label, box in objects
            ]
        content = {
            "images": images,
            "annotations": [{"id": index, **item} for index, item in enumerate(annotations, 1)],
            "categories": categories,
        }
        write_json(directory / "annotations" / f"instances_{split}.json", content, indent=None)


def draw_scene(
    rng: np.random.Generator, image_size: int
) -> tuple[Pixels, list[tuple[int, list[int]]]]:
    """Return a random RGB image and the (label, xywh box) of each shape in it."""
    background = rng.integers(40, 150, (5, 5, 3), dtype=np.uint8)
    pixels = cv2.resize(background, (image_size, image_size), interpolation=cv2.INTER_CUBIC)
    for _ in range(rng.integers(6, 14)):
        polyline = rng.uniform(0, image_size, 2) + rng.normal(0, image_size / 10, (3, 2)).cumsum(0)
        color = rng.integers(0, 256, 3).tolist()
        cv2.polylines(pixels, [polyline.astype(np.int32)], False, color, 1, cv2.LINE_AA)

    objects: list[tuple[int, list[int]]] = []
    instance_mask = np.zeros((image_size, image_size), np.uint8)  # 1 + the topmost shape's index
    areas: list[int] = []
    sizes = image_size * np.exp(rng.uniform(np.log(0.07), np.log(0.5), rng.integers(2, 9)))
    for size in sorted(sizes, reverse=True):
        label = int(rng.integers(len(SHAPE_NAMES)))
        half_wh = size / 2 * np.exp(rng.uniform(-0.25, 0.25) * np.array([1, -1]))
        outline = _generate_outline(SHAPE_NAMES[label], rng) * half_wh + rng.uniform(
            half_wh, image_size - 1 - half_wh
        )
        points = outline.round().astype(np.int32)
        next_mask = cv2.fillPoly(instance_mask.copy(), [points], len(objects) + 1)
        visible_areas = np.bincount(next_mask.ravel(), minlength=len(objects) + 2)[1:]
        if (visible_areas[:-1] < MIN_VISIBLE_FRACTION * np.array(areas)).any():
            continue
        instance_mask = np.asarray(next_mask, np.uint8)
        areas.append(int(visible_areas[-1]))
        color = rng.permutation([rng.integers(190, 256), *rng.integers(0, 256, 2)]).tolist()
        cv2.fillPoly(pixels, [points], color, cv2.LINE_AA)
        objects.append((label, list(cv2.boundingRect(points))))
    noisy = pixels + 4 * rng.standard_normal(pixels.shape, np.float32)
    return noisy.clip(0, 255).astype(np.uint8), objects


def _generate_outline(shape: str, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return the vertices [N, 2] of a randomly rotated `shape` within the unit circle."""
    vertex_count = {"ellipse": 40, "rectangle": 4, "triangle": 3, "star": 10}[shape]
    rotation = (
        np.pi / 4 + rng.uniform(-0.2, 0.2) if shape == "rectangle" else rng.uniform(0, 2 * np.pi)
    )
    angles = rotation + np.arange(vertex_count) * 2 * np.pi / vertex_count
    radii = np.resize([1, 0.45] if shape == "star" else [1], vertex_count)
    return np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]
