"""Synthetic datasets and untrained checkpoints, for benchmarks that are given none."""

from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from detectors import convert
from detectors.datasets.demo import draw_scene
from detectors.files import write_json
from detectors.models.registry import NETWORK_REGISTRY
from detectors.weights import TrainedModel
from detectors.weights.checkpoint import DETECTOR_ENTRY_KEY, serialize_model

UNIQUE_IMAGE_COUNT = 32


def write_coco_dataset(
    directory: Path,
    image_count: int,
    *,
    longer_side: int = 640,
    box_count: int = 7,
    class_count: int = 80,
) -> Path:
    """Write a COCO dataset of 4:3 JPEG files with `box_count` random boxes each.

    `train` has `image_count` images, and `val` a quarter as many, up to 256. Returns `directory`.
    """
    rng, width, height = np.random.default_rng(0), longer_side, longer_side * 3 // 4
    directory.mkdir(parents=True)
    categories = [{"id": label, "name": f"class {label}"} for label in range(class_count)]
    for split, count in {"train": image_count, "val": min(image_count // 4, 256)}.items():
        (directory / split).mkdir()
        image_records, annotations = [], []
        for index in range(count):
            path = directory / split / f"{split}_{index}.jpg"
            if index < UNIQUE_IMAGE_COUNT:
                scene = cv2.resize(draw_scene(rng, 640)[0], (width, height))
                Image.fromarray(scene).save(path, quality=95)
            else:
                path.hardlink_to(path.with_name(f"{split}_{index % UNIQUE_IMAGE_COUNT}.jpg"))
            image_records.append(
                {"id": index, "file_name": path.name, "width": width, "height": height}
            )
            box_wh = np.exp(rng.uniform(np.log(0.03), np.log(0.6), (box_count, 2))) * (
                width,
                height,
            )
            corners = rng.random((box_count, 2)) * ((width, height) - box_wh)
            annotations += [
                {"image_id": index, "category_id": int(rng.integers(class_count)), "bbox": box}
                for box in np.hstack([corners, box_wh]).round(1).tolist()
            ]
        numbered = [{"id": n, "iscrowd": 0, **x} for n, x in enumerate(annotations, 1)]
        content = {"images": image_records, "annotations": numbered, "categories": categories}
        write_json(directory / f"instances_{split}.json", content, indent=None)
    return directory


def write_yolo_dataset(dataset: Path, directory: Path) -> Path:
    """Convert `dataset` to YOLO format, and return a data.yaml with an absolute `path`."""
    convert(dataset, "yolo", directory)
    data_yaml = directory / "data.yaml"
    data_yaml.write_text(f"path: {directory.absolute()}\n{data_yaml.read_text()}")
    return data_yaml


def write_untrained_checkpoint(
    path: Path, model: str, variant: str, size: int, backbone: str | None = None
) -> Path:
    """Write a checkpoint with random weights for 80 classes, and return `path`.

    It detects nothing, so its latency excludes the usual NMS time.
    """
    network = NETWORK_REGISTRY[model](80, variant, backbone=backbone, pretrained=False)
    trained = TrainedModel(
        network, list(map(str, range(80))), network.build_preprocessing((size, size))
    )
    torch.save({DETECTOR_ENTRY_KEY: serialize_model(trained)}, path)
    return path
