"""Resolve the "auto" fields of a recipe from an evaluation of the initial weights.

The step size of Muon and Adam does not depend on the gradient's magnitude, so at the default
learning rate they overwrite pretrained features. The higher the AP of the initial weights, the
lower the learning rate.
"""

import copy
import logging
import math
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from detectors.data.datamodule import DetectionData
from detectors.datasets.dataset import OBJECT_DTYPE, Split
from detectors.evaluation.coco import compute_coco_metrics
from detectors.hardware import DTYPES, choose_precision
from detectors.layers.batch_norm import measure_variance_shift
from detectors.models import DetectionNetwork
from detectors.ops.boxes import box_wh
from detectors.ops.nms import EVAL_POSTPROCESS, postprocess_detections
from detectors.preprocessing import MIN_IMAGE_SIZE, to_unit_range
from detectors.structures import Detections
from detectors.tasks.recipe import Recipe

logger = logging.getLogger(__name__)
MAX_PROBE_IMAGES, MAX_SHIFT_PROBE_IMAGES, MAX_SHIFT_CROP_SIZE = 128, 32, 256
# The run trains on at least this many images for each one probed, which costs R-CNN far more.
TRAIN_IMAGES_PER_PROBE, RCNN_TRAIN_IMAGES_PER_PROBE = 10, 300
REFERENCE_KERNEL_RMS = 0.04  # of the kernels for which the factors below are stated
REFERENCE_EPOCHS = 12
MIN_IN_DOMAIN_AP50 = 0.08
MIN_LONG_RUN_STEPS = 500
MAX_IN_DOMAIN_VARIANCE_SHIFT = 2  # natural images give 1.1 to 1.7, microscope slides 2.4 or more
SMALL_OBJECT_SIZE = 32  # pixels a side, as COCO has it; ImageNet's objects fill most of 224
SGD_LR_FACTOR = 0.33  # its steps shrink with the gradient by themselves


class RunLimits(Protocol):
    """The length of a run, as a Trainer or its config gives it."""

    @property
    def max_epochs(self) -> int | None: ...
    @property
    def max_steps(self) -> int: ...
    @property
    def limit_train_batches(self) -> int | float | None: ...


class FineTuningConfig(NamedTuple):
    """The fields of `Recipe` that may be "auto"."""

    pretrained_lr_factor: float
    output_lr_factor: float
    freeze_statistics: bool
    start_share: float


FROM_SCRATCH = FineTuningConfig(1.0, 1.0, False, 0.0)
IN_DOMAIN_BACKBONE = FineTuningConfig(0.01, 1.0, True, 0.0)
OUT_OF_DOMAIN_BACKBONE = FineTuningConfig(0.1, 1.0, False, 0.0)
OUT_OF_DOMAIN_SHORT_RUN = FineTuningConfig(0.2, 0.7, True, 0.0)
OUT_OF_DOMAIN_LONG_RUN = FineTuningConfig(0.6, 0.7, False, 0.0)
UNEVALUATED_DETECTOR = FineTuningConfig(0.07, 0.5, True, 0.0)  # as for a moderate AP50


def select_fine_tuning(
    class_agnostic_ap50: float, matched_class_fraction: float, steps: float, epochs: float
) -> FineTuningConfig:
    """Return the settings for fine-tuning a fully pretrained detector.

    Args:
        class_agnostic_ap50: the result of `evaluate_initial_weights`.
        matched_class_fraction: the fraction of the dataset's classes that the weights have.
    """
    if class_agnostic_ap50 < MIN_IN_DOMAIN_AP50:
        return OUT_OF_DOMAIN_LONG_RUN if steps >= MIN_LONG_RUN_STEPS else OUT_OF_DOMAIN_SHORT_RUN
    # Weights that localize the objects still have much to learn if they lack the classes.
    transfer_quality = matched_class_fraction * np.interp(class_agnostic_ap50, [0.35, 0.6], [0, 1])
    factor = np.interp(transfer_quality, [0, 1], [0.07, 0.025])
    # In a longer run, poor initial weights can be retrained, while good ones only drift.
    factor *= max(epochs / REFERENCE_EPOCHS, 1) ** np.interp(
        class_agnostic_ap50, [0.35, 0.6], [0.25, -0.5]
    )
    output_factor = np.interp(transfer_quality, [0, 1], [0.5, 0.2])
    initial_fraction = np.interp(class_agnostic_ap50, [0.35, 0.55], [0, 0.3])
    return FineTuningConfig(
        float(factor), round(float(output_factor), 2), True, round(float(initial_fraction), 2)
    )


def adapt_recipe(
    recipe: Recipe,
    network: DetectionNetwork,
    data: DetectionData | None,
    steps: float,
    epochs: float,
    device: torch.device,
) -> tuple[Recipe, str | None]:
    """Return `recipe` without "auto" fields, and a message that explains the choice, or None."""
    if recipe.pretrained_lr_factor != "auto" and recipe.output_lr_factor == "auto":
        recipe = replace(recipe, output_lr_factor=recipe.pretrained_lr_factor)
    auto_fields = [name for name in FineTuningConfig._fields if getattr(recipe, name) == "auto"]
    if not auto_fields:
        return recipe, None
    if network.weights_info.pretrained_scope == "scratch":
        return _fill_auto_fields(recipe, FROM_SCRATCH, auto_fields), None

    is_backbone = network.weights_info.pretrained_scope == "backbone"
    if data is None:
        config = OUT_OF_DOMAIN_BACKBONE if is_backbone else UNEVALUATED_DETECTOR
        reason = "The initial weights are not evaluated on an ordinary DataLoader"
    elif is_backbone:
        config, reason = _select_backbone_fine_tuning(network, data, steps)
    else:
        per_probe = (
            RCNN_TRAIN_IMAGES_PER_PROBE if network.needs_proposals else TRAIN_IMAGES_PER_PROBE
        )
        max_image_count = int(min(steps * data.batch_size / per_probe, MAX_PROBE_IMAGES))
        ap50, image_count = evaluate_initial_weights(network, data, max(max_image_count, 1), device)
        matched_fraction = network.weights_info.matched_class_fraction
        config = select_fine_tuning(ap50, matched_fraction, steps, epochs)
        reason = (
            f"The initial weights have class-agnostic AP50 {ap50:.2f} on {image_count} training "
            f"images and {matched_fraction:.0%} of the classes, and the run has {steps:,.0f} steps"
        )
    factor = min(
        config.pretrained_lr_factor * _compute_kernel_rms(network) / REFERENCE_KERNEL_RMS, 1
    )
    config = config._replace(pretrained_lr_factor=float(f"{factor:.2g}"))
    if isinstance(recipe.optimizer([torch.zeros(1)]), torch.optim.SGD):
        config = config._replace(pretrained_lr_factor=SGD_LR_FACTOR, output_lr_factor=SGD_LR_FACTOR)
    recipe = _fill_auto_fields(recipe, config, auto_fields)
    overrides = " ".join(f"recipe.{name}={getattr(recipe, name)}".lower() for name in auto_fields)
    return recipe, f"{reason}, so: {overrides}"


def _select_backbone_fine_tuning(
    network: DetectionNetwork, data: DetectionData, steps: float
) -> tuple[FineTuningConfig, str]:
    """Return the settings for a network with only a pretrained backbone, and the reason."""
    opening = "Only the backbone is pretrained, on"
    if (box_size := float(data.compute_box_wh().prod(1).sqrt().median())) < SMALL_OBJECT_SIZE:
        return (
            OUT_OF_DOMAIN_BACKBONE,
            f"{opening} far larger objects than these ({box_size:.0f} pixels)",
        )
    max_image_count = int(
        min(steps * data.batch_size / TRAIN_IMAGES_PER_PROBE, MAX_SHIFT_PROBE_IMAGES)
    )
    shift = measure_backbone_shift(network, data, max(max_image_count, 1))
    evidence = f"(BatchNorm variances shift by a factor of {shift:.1f})"
    if shift <= MAX_IN_DOMAIN_VARIANCE_SHIFT:
        return IN_DOMAIN_BACKBONE, f"{opening} images like these {evidence}"
    return OUT_OF_DOMAIN_BACKBONE, f"{opening} images unlike these {evidence}"


@torch.no_grad()
def evaluate_initial_weights(
    network: DetectionNetwork, data: DetectionData, max_image_count: int, device: torch.device
) -> tuple[float, int]:
    """Return the class-agnostic AP50 on up to `max_image_count` training images, and the count."""
    network = network.fuse_for_inference(DTYPES[choose_precision(device)]).to(device)
    postprocess = replace(EVAL_POSTPROCESS, iou=0.5)
    detections: list[Detections] = []
    gt_boxes = []
    for batch in islice(
        data.build_unaugmented_train_loader(), -(-max_image_count // data.batch_size)
    ):
        images = batch.images[: max_image_count - len(detections)].to(device)
        boxes, scores = network.decode(network.compute_raw_output(images))
        # An object of a class that is unannotated in its image must not be a false positive.
        is_annotated = torch.stack([data.get_annotated_mask(x) for x in batch.indices.tolist()])
        scores = scores * is_annotated[: len(images), None].to(device)
        max_scores, labels = scores.max(-1, keepdim=True)
        if boxes.ndim == 4:  # a box for each class
            boxes = boxes.take_along_dim(labels[..., None], 2)[:, :, 0]
        # Untrained class outputs scale all scores down, which must not put them under a threshold.
        detections += postprocess_detections(
            boxes, max_scores / max_scores.max().clamp(min=1e-12), postprocess
        )
        targets = batch.targets
        gt_boxes += [targets.boxes[i, targets.valid[i]].numpy() for i in range(len(images))]
    split = _build_class_agnostic_split(gt_boxes, data.preprocessing.size)
    return compute_coco_metrics(split, ["object"], dict(enumerate(detections))).ap50, len(
        detections
    )


def measure_backbone_shift(
    network: DetectionNetwork, data: DetectionData, max_image_count: int
) -> float:
    """Return `measure_variance_shift` on center crops of up to `max_image_count` images."""
    batches = list(
        islice(data.build_unaugmented_train_loader(), -(-max_image_count // data.batch_size))
    )
    images = torch.cat([batch.images for batch in batches])[:max_image_count]
    # Exclude the padding, which would distort the statistics.
    content_boxes = torch.cat([batch.content_boxes for batch in batches])[:max_image_count]
    width, height = (
        box_wh(content_boxes)
        .median(0)
        .values.clamp(MIN_IMAGE_SIZE, MAX_SHIFT_CROP_SIZE)
        .int()
        .tolist()
    )
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    center_crops = to_unit_range(images[..., top : top + height, left : left + width])
    return measure_variance_shift(copy.deepcopy(network.backbone).cpu(), center_crops)


def _build_class_agnostic_split(boxes: list[np.ndarray], size: tuple[int, int]) -> Split:
    objects = np.zeros(sum(map(len, boxes)), OBJECT_DTYPE)
    objects["box"] = np.concatenate(boxes)
    offsets, images = np.cumsum([0, *map(len, boxes)]), range(len(boxes))
    return Split([str(i) for i in images], np.tile(size, (len(boxes), 1)), objects, offsets, images)


def _compute_kernel_rms(network: DetectionNetwork) -> float:
    """Return the median RMS of the pretrained kernels, which varies tenfold between networks."""
    kernels = [x.detach() for x in network.get_pretrained_layers().parameters() if x.ndim > 1]
    return float(torch.stack([x.square().mean().sqrt() for x in kernels]).median())


def _fill_auto_fields(recipe: Recipe, config: FineTuningConfig, names: list[str]) -> Recipe:
    return replace(recipe, **{name: getattr(config, name) for name in names})


def get_fine_tuning_fields(recipe: Recipe) -> dict[str, Any]:
    """Return the values in `recipe` of the fields of `FineTuningConfig`."""
    return {name: getattr(recipe, name) for name in FineTuningConfig._fields}


def resolve_recipe(
    recipe: Recipe,
    network: DetectionNetwork,
    data: DetectionData | None,
    limits: RunLimits,
    process_count: int,
    device: torch.device,
) -> Recipe:
    """Return `recipe` without "auto" fine-tuning fields, and log the reason.

    Args:
        data: None for an ordinary DataLoader.
    """
    steps, epochs = _compute_run_length(data, limits, process_count) if data else (0, 0)
    recipe, message = adapt_recipe(recipe, network, data, steps, epochs, device)
    if message:
        logger.info(message)
    return recipe


def _compute_run_length(
    data: DetectionData, limits: RunLimits, process_count: int
) -> tuple[float, float]:
    """Return the number of steps and of epochs that `limits` allow."""
    steps_per_epoch = data.count_batches_per_epoch(process_count)
    batches: float = steps_per_epoch
    if isinstance(limit := limits.limit_train_batches, int | float):
        batches = min(limit, batches) if isinstance(limit, int) else limit * batches
    epochs = max(limits.max_epochs or 0, 0) or 1000  # Lightning's default
    steps = max(min(batches * epochs, limits.max_steps if limits.max_steps > 0 else math.inf), 1)
    return steps, steps / steps_per_epoch
