"""Train torchvision's SSD or Faster R-CNN with the recipe of a run, and evaluate it.

    python benchmarks/torchvision_accuracy.py RUN

It uses the run's ImageNet backbone, anchor sizes, batches, augmentation, epochs and schedule, with
SGD as in torchvision's reference recipes. The last weights are evaluated on `test`.
"""

import argparse
import json
from pathlib import Path

import torch
import yaml
from torchvision_peers import TORCHVISION_BUILDERS, to_torchvision_batch
from train_step import DEVICE, get_autocast_context

from detectors.data import DetectionData
from detectors.data.cache import ImageCache
from detectors.data.loader import BatchDataset
from detectors.data.samplers import build_sequential_batches
from detectors.evaluation.coco import compute_coco_metrics
from detectors.optim import Schedule
from detectors.structures import Detections
from detectors.system import configure_malloc
from detectors.weights import load_weights

# Faster R-CNN's reference learning rate. SSD's (0.002 for 32 images) is for VGG without BatchNorm.
LR_PER_IMAGE = 0.02 / 16


def train_model(model: torch.nn.Module, data: DetectionData, epochs: int) -> None:
    """Train the torchvision `model` on `data` for `epochs`."""
    loader = data.train_dataloader()
    step_count, lr = epochs * len(loader), LR_PER_IMAGE * data.batch_size
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda x: Schedule(50).compute_lr_factor(x, step_count)
    )
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            batch = data.augmentation.augment_batch(batch, scheduler.last_epoch / step_count)
            batch = batch._replace(images=batch.images.to(DEVICE), targets=batch.targets.to(DEVICE))
            with get_autocast_context():
                loss = sum(model(*to_torchvision_batch(batch)).values())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.step()
            scheduler.step()


@torch.no_grad()
def evaluate_model(model: torch.nn.Module, data: DetectionData) -> dict[str, float]:
    """Return the mAP and mAP50 of the torchvision `model` on the test split of `data`."""
    split, detections_by_image = data.dataset.splits["test"], {}
    batches = BatchDataset(ImageCache(split, data.preprocessing, 0))
    for batch_spec in build_sequential_batches(len(split), data.batch_size):
        outputs = model.eval()(list(batches[batch_spec].images.to(DEVICE) / 255))
        for index, x in zip(batch_spec.indices, outputs, strict=True):
            detections = Detections(x["boxes"].cpu(), x["scores"].cpu(), x["labels"].cpu() - 1)
            detections_by_image[index] = data.preprocessing.compute_letterbox(
                split.get_image_size(index)
            ).restore_detections(detections)
    metrics = compute_coco_metrics(split, data.class_names, detections_by_image)
    return {"ap": metrics.ap, "ap50": metrics.ap50}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    config = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
    trained = load_weights(run / "best.ckpt").network
    configure_malloc()
    torch.manual_seed(0)
    network = type(trained)(**trained.arguments | {"pretrained": True})
    model = TORCHVISION_BUILDERS[network.name](network, config["image_size"])
    model.to(DEVICE, memory_format=torch.channels_last)
    data = DetectionData(config["dataset"]["root"], config["image_size"], config["batch_size"])
    train_model(model, data, config["trainer"]["max_epochs"])
    print(json.dumps(evaluate_model(model, data)))


if __name__ == "__main__":
    main()
