"""Overfit each published network on four images, from random or ImageNet weights.

python benchmarks/overfit.py [MODEL ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from pytorch_lightning import Trainer

from detectors import Detector, models, tasks
from detectors.data import DetectionData
from detectors.data.transforms import Augmentation
from detectors.datasets import read_dataset
from detectors.datasets.demo import write_shapes_dataset
from detectors.evaluation.coco import compute_coco_metrics
from detectors.evaluation.evaluator import predict_split
from detectors.hardware import choose_device, choose_precision

IMAGE_SIZE = 160
# (image size, steps, network arguments, task arguments), small enough for a CPU.
CASES = {
    "YOLOv1": (448, 70, {"variant": "full"}, {}),
    "YOLOv2": (IMAGE_SIZE, 70, {"variant": "full"}, {}),
    "YOLOv3": (IMAGE_SIZE, 70, {"variant": "full"}, {}),
    "YOLOv4": (IMAGE_SIZE, 70, {"variant": "full"}, {}),
    "YOLOv7": (IMAGE_SIZE, 150, {"variant": "full"}, {}),
    "SSD": (128, 60, {"variant": "vgg16", "image_size": 128}, {}),
    "FasterRCNN": (128, 100, {"variant": "vgg16", "image_size": 128}, {"regions_per_image": 32}),
    "RCNN": (128, 8, {"variant": "vgg16", "proposals": 60}, {"regions_per_image": 4}),
}


def overfit_model(name: str, root: Path) -> float:
    """Train the model `name` on `root`, and return its mAP50 on the training split."""
    image_size, steps, arguments, task_arguments = CASES[name]
    dataset = read_dataset(root)
    split, names = dataset.splits["train"], dataset.class_names
    data = DetectionData(dataset, image_size, augmentation=Augmentation())
    torch.manual_seed(0)
    network = getattr(models, name)(len(names), **arguments)
    task = getattr(tasks, f"{name}Task")(network, **task_arguments)
    Trainer(
        max_epochs=steps,
        devices=1,
        precision=choose_precision(choose_device()),
        limit_val_batches=0,
        barebones=True,
    ).fit(task, data)
    detections = predict_split(Detector(task.trained_model()).build_predictor(), split, names)
    return compute_coco_metrics(split, names, detections).ap50


def main() -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        write_shapes_dataset(Path(temp_directory), {"train": 4, "val": 1}, 128)
        for name in sys.argv[1:] or CASES:
            start = time.perf_counter()
            ap50 = overfit_model(name, Path(temp_directory))
            print(f"{name}: mAP50 {ap50:.3f} in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
