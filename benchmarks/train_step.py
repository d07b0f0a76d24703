"""Time one model's training step, or that of torchvision's model with the same backbone.

    python benchmarks/train_step.py DATASET MODEL [--only torchvision]

A step is the forward pass, assignment, loss, backward pass and optimizer update, on augmented
images of DATASET. For a YOLO, the fraction spent on assignment and loss is reported too.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from timing import print_measurements
from torchvision_peers import TORCHVISION_BUILDERS, to_torchvision_batch

from detectors import tasks
from detectors.data import DetectionData
from detectors.hardware import DTYPES, choose_device, choose_precision
from detectors.models.registry import NETWORK_REGISTRY
from detectors.ops.padding import sanitize_padding
from detectors.structures import Batch
from detectors.system import configure_malloc

WARMUP_STEPS, TIMED_STEPS = 3, 8
DEVICE = choose_device()
DTYPE = DTYPES[choose_precision(DEVICE)]


def get_autocast_context(enabled: bool = True) -> torch.autocast:
    """Return an autocast context for `DTYPE`, which is disabled for float32."""
    return torch.autocast(DEVICE.type, DTYPE, enabled and torch.float32 != DTYPE)


def measure_median_ms(run_step: Callable[[int], object]) -> float:
    """Return the median milliseconds of `run_step(index)`, after `WARMUP_STEPS` calls."""
    seconds = []
    for index in range(WARMUP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        run_step(index)
        torch.get_device_module(DEVICE).synchronize()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[WARMUP_STEPS:])


def time_step(
    compute_loss: Callable[[int], torch.Tensor], optimizer: torch.optim.Optimizer
) -> float:
    """Return the median milliseconds of `compute_loss`, backward and `optimizer.step`."""

    def run_step(index: int) -> None:
        optimizer.zero_grad()
        compute_loss(index).backward()
        optimizer.step()

    return measure_median_ms(run_step)


def time_task(task: tasks.DetectionTask, batches: Sequence[Batch]) -> float:
    """Return the median milliseconds of a training step of `task`."""

    def compute_loss(index: int) -> torch.Tensor:
        with get_autocast_context():
            return sum(task.run_train_step(*batches[index][:2])[0].values())

    (optimizer,), _ = task.recipe.build_optimizers(task.network, 100)
    return time_step(compute_loss, optimizer)


def time_assignment_and_loss(task: tasks.DetectionTask, batches: Sequence[Batch]) -> float:
    """Return the median milliseconds of assignment, logged metrics, loss and its backward."""
    with torch.no_grad(), get_autocast_context():
        outputs = [task(batch.images) for batch in batches]

    def run_step(index: int) -> None:
        output = outputs[index]._replace(logits=outputs[index].logits.clone().requires_grad_())
        targets = sanitize_padding(batches[index].targets)
        with torch.no_grad():
            matches = task.assign(output, targets)
            task.statistics(output, matches)
        sum(task.loss(output, targets, matches).values()).backward()

    return measure_median_ms(run_step)


def time_torchvision(model: torch.nn.Module, batches: Sequence[Batch], tuned: bool) -> float:
    """Return the median milliseconds of a step. `tuned` enables autocast and channels-last."""
    model.to(DEVICE, memory_format=torch.channels_last if tuned else torch.contiguous_format)

    def compute_loss(index: int) -> torch.Tensor:
        with get_autocast_context(tuned):
            return sum(model(*to_torchvision_batch(batches[index])).values())

    return time_step(compute_loss, torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("model", choices=[name for name in NETWORK_REGISTRY if name != "rcnn"])
    parser.add_argument("--variant")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--only", choices=["detectors", "torchvision", "torchvision tuned"])
    args = parser.parse_args()
    configure_malloc()
    data = DetectionData(args.dataset, args.size, args.batch, workers=0)
    loaded = itertools.islice(itertools.cycle(data.train_dataloader()), WARMUP_STEPS + TIMED_STEPS)
    batches = [
        batch._replace(images=batch.images.to(DEVICE), targets=batch.targets.to(DEVICE))
        for batch in map(data.augmentation.augment_batch, loaded)
    ]
    model_class = NETWORK_REGISTRY[args.model]
    variant = [args.variant] if args.variant else []
    options = {"image_size": args.size} if args.model in ("yolov1", *TORCHVISION_BUILDERS) else {}
    network = model_class(data.num_classes, *variant, pretrained=False, **options)
    measurements = {}
    if args.only in (None, "detectors"):
        task = getattr(tasks, f"{model_class.__name__}Task")(network).to(DEVICE)
        step_ms = time_task(task, batches)
        if args.model not in TORCHVISION_BUILDERS:
            measurements["assignment_and_loss"] = time_assignment_and_loss(task, batches) / step_ms
    else:
        step_ms = time_torchvision(
            TORCHVISION_BUILDERS[args.model](network, args.size), batches, "tuned" in args.only
        )
    print_measurements({"value": 1000 * args.batch / step_ms, **measurements})


if __name__ == "__main__":
    main()
