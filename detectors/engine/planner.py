"""Resolve a config into a `Plan`, and build the network, task and data module of its run.

Each of them is built once, as soon as the config keys that it depends on are resolved. Nothing is
written to the output directory.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from detectors.config.compose import override_config, parse_override_key, to_container
from detectors.config.instantiate import instantiate_target, resolve_target
from detectors.config.plan import Plan
from detectors.data import DetectionData
from detectors.data.datamodule import compute_training_sizes
from detectors.data.stream import STREAM_EPOCH_BATCHES
from detectors.data.tiles import count_samples_per_epoch, describe_small_boxes
from detectors.datasets import Dataset, read_dataset
from detectors.datasets.classes import align_dataset_classes, find_left_right_pairs
from detectors.datasets.holdout import NoUnseenImagesError, ensure_validation_split
from detectors.datasets.merge import apply_value_range
from detectors.datasets.provenance import resolve_training_images
from detectors.datasets.reader import read_classification_dataset
from detectors.datasets.torch_dataset import get_stream
from detectors.datasets.training_images import (
    TrainingImages,
    count_trained_images,
    describe_trained_images,
)
from detectors.engine.auto_scale import (
    check_memory,
    estimate_activation_bytes_per_image,
    select_batch_size,
    select_epoch_count,
)
from detectors.engine.build import (
    IN_MEMORY_LAYOUT,
    build_data_module,
    build_dataset,
    build_initialized_network,
    build_network,
    build_task,
    has_weights_file,
    is_weights_keyword,
    load_configured_weights,
    uses_demo_dataset,
)
from detectors.engine.launch import get_world_size, list_local_devices
from detectors.engine.teacher import add_initial_classes, find_kept_classes, resolve_supervision
from detectors.errors import ConfigError, DataError, validate_int
from detectors.evaluation.coco import describe_max_detections, get_eval_postprocess_config
from detectors.hardware import DTYPES
from detectors.models import DetectionNetwork
from detectors.models.classifier import Classifier
from detectors.models.registry import filter_constructor_arguments
from detectors.preprocessing import ExplicitValueRange, parse_image_size
from detectors.tasks import DetectionTask
from detectors.tasks.agreement import AgreementEvaluator
from detectors.tasks.classifier import ClassifierTask
from detectors.tasks.fine_tuning import get_fine_tuning_fields
from detectors.visualization.console import print_summary
from detectors.weights import TrainedModel
from detectors.weights.backbone import PretrainedBackbone
from detectors.weights.load import InitialWeights
from detectors.weights.safe_pickle import read_torch_file

logger = logging.getLogger(__name__)
DEFAULT_FLIP_PROBABILITY = 0.5


@dataclass(frozen=True)
class TrainingSetup:
    """A `plan`, with the `task` and the data module `data` that it describes, ready to fit."""

    plan: Plan
    task: DetectionTask[Any]
    data: DetectionData
    agreement: AgreementEvaluator | None = None


def resolve_plan(config: DictConfig, dataset: Dataset | None = None) -> TrainingSetup:
    """Resolve the config of a `train` run, and build its task and data module.

    Args:
        config: the composed config, after `resolve_hardware`.
        dataset: the dataset to train on; by default, the one that `config.dataset` describes.
    """
    initial_weights = load_configured_weights(config)
    config, dataset, network = _resolve_network(config, dataset, initial_weights)
    config, dataset, supervision = resolve_supervision(config, dataset, initial_weights, network)
    if network.weights_info.pretrained_scope == "whole" and not config.resume:
        # The initial weights are evaluated on the full validation split, as epoch 0.
        config = override_config(config, {"trainer.num_sanity_val_steps": -1})
    config = _resolve_max_detections(config, dataset)
    config = _resolve_optimization(config, dataset)
    task = build_task(config, network)
    task.teacher = supervision.teacher
    if supervision.agreement:
        task.validation.derive_metrics = supervision.agreement.derive_metrics
    config, data = _prepare_task(config, task, dataset)
    if advice := describe_small_boxes(dataset.splits["train"], data.preprocessing):
        logger.warning(advice)
    plan = Plan.from_config(_record_network(config, network))
    return TrainingSetup(plan, task, data, supervision.agreement)


def resolve_pretraining_plan(config: DictConfig) -> TrainingSetup:
    """Resolve the config of a `pretrain` run, and build its task and data module."""
    dataset = ensure_validation_split(read_classification_dataset(config.dataset.root))
    print_summary(dataset.format_summary())
    config = _resolve_optimization(_resolve_preprocessing(config, dataset, None), dataset)
    if instantiate_target(config.augmentation).source_image_count > 1:
        raise ConfigError(
            "pretrain needs one class per image, but augmentation mixes several images; use "
            "augmentation=basic or augmentation=none"
        )
    network = Classifier(build_network(config, num_classes=1), len(dataset.class_names))
    task = ClassifierTask(network, instantiate_target(config.recipe))
    config, data = _prepare_task(config, task, dataset)
    return TrainingSetup(Plan.from_config(config), task, data)


def build_task_and_data_module(
    config: DictConfig, dataset: Dataset | None = None
) -> tuple[DetectionTask[Any], DetectionData]:
    """Build a task with its initial weights and fitted anchors, and its data module.

    Unlike `resolve_plan`, this resolves nothing that only optimization depends on.
    """
    config, dataset, network = _resolve_network(config, dataset, load_configured_weights(config))
    task, data = build_task(config, network), build_data_module(config, dataset)
    task.adapt_to_data(data)
    return task, data


def select_image_size(
    config: DictConfig,
    dataset: Dataset,
    initial_weights: InitialWeights | None = None,
    tile: int | None = None,
) -> Any:
    """Return the default `image_size`: a side length, or `[height, width]`.

    A trained model keeps its size, unless it is a published model, `tile` differs from its own, or
    `dataset` has other classes whose boxes would be too small.
    """
    model_class, train_split = resolve_target(config.model._target_), dataset.splits["train"]
    longest_side = max(int(split.sizes.max()) for split in dataset.splits.values())
    data_size = tile or model_class.select_image_size(
        longest_side, train_split.compute_small_object_fraction()
    )
    if not isinstance(initial_weights, TrainedModel):
        return data_size
    trained = initial_weights.preprocessing
    if "image_size" not in initial_weights.network.arguments:  # else its input size is fixed
        has_default_size = max(trained.size) == model_class.default_image_size
        is_published = is_weights_keyword(config, "coco") or (
            has_default_size and not _is_project_checkpoint(config)
        )
        has_new_classes = set(initial_weights.class_names) != set(dataset.class_names)
        is_too_small = data_size > max(trained.size) and describe_small_boxes(train_split, trained)
        if is_published or tile != trained.tile or (has_new_classes and is_too_small):
            return data_size
    height, width = trained.size
    size = height if height == width else [height, width]
    logger.info("Using image_size=%s, at which the initial weights were trained.", size)
    return size


def _resolve_network(
    config: DictConfig, explicit_dataset: Dataset | None, initial_weights: InitialWeights | None
) -> tuple[DictConfig, Dataset, DetectionNetwork]:
    """Resolve the dataset and the preprocessing, then build and initialize the network."""
    config, dataset = _resolve_dataset(config, explicit_dataset, initial_weights)
    training_images = _resolve_initial_images(config, dataset, initial_weights)
    try:
        dataset = ensure_validation_split(dataset, training_images)
    except NoUnseenImagesError:
        if not config.resume:
            raise
        # All images are copies of each other, so the run keeps the split that it started with.
        dataset = ensure_validation_split(dataset)
    print_summary(dataset.format_summary())
    val_paths = dataset.splits["val"].paths
    if trained_count := count_trained_images(training_images, val_paths):
        logger.warning(describe_trained_images(trained_count, len(val_paths), "val"))

    dataset = add_initial_classes(config, dataset, initial_weights)
    config = _resolve_preprocessing(config, dataset, initial_weights)
    has_kept_classes = bool(find_kept_classes(config, dataset, initial_weights))
    network = build_initialized_network(
        config, dataset.class_names, initial_weights, has_kept_classes=has_kept_classes
    )
    network.update_weights_info(training_images=training_images)
    has_explicit_anchors = config.model.get("anchors") or config.model.get("sizes")
    keeps_anchors = has_explicit_anchors or config.keep_classes is True
    if config.resume or (keeps_anchors and config.task.get("fit_anchors") == "auto"):
        config = _disable_anchor_fitting(config)
    return config, dataset, network


def _resolve_dataset(
    config: DictConfig, explicit_dataset: Dataset | None, initial_weights: InitialWeights | None
) -> tuple[DictConfig, Dataset]:
    """Return `config` with the dataset's absolute paths and options, and the dataset."""
    trained_model = initial_weights if isinstance(initial_weights, TrainedModel) else None
    if explicit_dataset and config.dataset.get("val_fraction") is not None:
        explicit_dataset = read_dataset(explicit_dataset, val_fraction=config.dataset.val_fraction)
    dataset = explicit_dataset or build_dataset(config)
    inherited_range = trained_model.preprocessing.value_range if trained_model else None
    if inherited_range and not isinstance(dataset.value_range, ExplicitValueRange):
        dataset = apply_value_range(dataset, inherited_range)
    if explicit_dataset or not uses_demo_dataset(config):
        source = dataset.source or ({"layout": IN_MEMORY_LAYOUT} if explicit_dataset else {})
        config = override_config(config, {"dataset": to_container(config.dataset) | source})
    if not (config.resume and trained_model):
        return config, dataset
    aligned_dataset = align_dataset_classes(dataset, trained_model.class_names)
    if not aligned_dataset:
        raise DataError(
            f"the dataset's classes have changed since {config.resume} was saved; start a new "
            f"run with weights={config.resume}"
        )
    return config, aligned_dataset


def _resolve_initial_images(
    config: DictConfig, dataset: Dataset, initial_weights: InitialWeights | None
) -> TrainingImages | None:
    """Return the record of the images that `initial_weights` were trained on, if any."""
    if isinstance(initial_weights, TrainedModel):
        stored_record = initial_weights.network.weights_info.training_images
    elif isinstance(initial_weights, PretrainedBackbone):
        stored_record = initial_weights.training_images
    else:
        return None
    is_checkpoint = config.resume or _is_project_checkpoint(config)
    path = Path(config.resume or config.weights).expanduser() if is_checkpoint else None
    return resolve_training_images(stored_record, path, dataset)


def _resolve_preprocessing(
    config: DictConfig, dataset: Dataset, initial_weights: InitialWeights | None
) -> DictConfig:
    """Resolve `stretch`, `tile`, `flip` and `image_size`.

    If `initial_weights` are a checkpoint of this package, "auto" inherits from it.
    """
    inherited = None
    if isinstance(initial_weights, TrainedModel) and _is_project_checkpoint(config):
        inherited = initial_weights.preprocessing
    resolved: dict[str, Any] = {}
    if config.stretch == "auto":
        resolved["stretch"] = bool(inherited and inherited.stretch)
    if config.tile == "auto":
        resolved["tile"] = inherited.tile if inherited else None
    tile = resolved.get("tile", config.tile)
    if tile is not None:
        validate_int("tile", tile, minimum=32)
    if config.flip == "auto":
        pairs = find_left_right_pairs(dataset.class_names)
        resolved["flip"] = 0 if pairs else DEFAULT_FLIP_PROBABILITY
        if pairs:
            logger.info("Using flip=0, because a horizontal flip would turn %s into %s.", *pairs[0])
    if config.image_size is None:
        is_default_demo = uses_demo_dataset(config) and not (tile or initial_weights)
        size = config.get("demo_image_size") if is_default_demo else None
        resolved["image_size"] = size or select_image_size(config, dataset, initial_weights, tile)
    return override_config(config, resolved)


def _resolve_max_detections(config: DictConfig, dataset: Dataset) -> DictConfig:
    """Resolve `max_detections` from the number of boxes per validation image."""
    val_split, explicit_limit = dataset.splits["val"], config.max_detections
    if explicit_limit == "auto":
        explicit_limit = None
        resolved = {
            "max_detections": get_eval_postprocess_config(val_split).max_detections,
            "automatic": [*config.automatic, "max_detections"],
        }
        config = override_config(config, resolved)
    validate_int("max_detections", config.max_detections)
    if message := describe_max_detections(val_split, explicit_limit):
        logger.info(message)
    return config


def _resolve_optimization(config: DictConfig, dataset: Dataset) -> DictConfig:
    """Resolve `trainer.max_epochs` and `optimizer.fused`."""
    epochs = config.trainer.max_epochs
    if get_stream(dataset.splits["train"]):
        epochs = _count_stream_epochs(config)
    elif epochs is None:
        validate_int("usual_epochs.own", config.usual_epochs.own)
        if uses_demo_dataset(config):
            epochs = config.usual_epochs.demo
        else:
            sample_count = count_samples_per_epoch(dataset.training_split, config.tile)
            epochs = select_epoch_count(config.usual_epochs.own, sample_count)
    validate_int("epochs (trainer.max_epochs)", epochs)
    config = override_config(config, {"trainer.max_epochs": epochs})
    if config.trainer.gradient_clip_val and config.recipe.optimizer.get("fused"):
        # Lightning cannot clip gradients for a fused optimizer, which unscales them itself.
        optimizer = to_container(config.recipe.optimizer) | {"fused": False}
        config = override_config(config, {"optimizer": optimizer, "recipe.optimizer": optimizer})
    return config


def _count_stream_epochs(config: DictConfig) -> int:
    """Return the number of epochs in which an `IterableDataset` reaches `trainer.max_steps`."""
    trainer = config.trainer
    if trainer.max_steps == -1:
        raise ConfigError(
            "an IterableDataset has no length, so it trains for a number of steps; pass "
            'overrides={"trainer.max_steps": N}'
        )
    if "trainer.max_epochs" in map(parse_override_key, config.overrides):
        return trainer.max_epochs
    validate_int("trainer.max_steps", trainer.max_steps)
    validate_int("trainer.accumulate_grad_batches", trainer.accumulate_grad_batches)
    batch_count, limit = STREAM_EPOCH_BATCHES, trainer.limit_train_batches
    if isinstance(limit, int | float):
        batch_count = (
            min(limit, batch_count) if isinstance(limit, int) else int(limit * batch_count)
        )
    steps_per_epoch = math.ceil(max(batch_count, 1) / trainer.accumulate_grad_batches)
    checkpoint = read_torch_file(Path(config.resume)) if config.resume else {}
    remaining_steps = max(trainer.max_steps - checkpoint.get("global_step", 0), 0)
    return checkpoint.get("epoch", -1) + 1 + math.ceil(remaining_steps / steps_per_epoch)


def _prepare_task(
    config: DictConfig, task: DetectionTask[Any], dataset: Dataset
) -> tuple[DictConfig, DetectionData]:
    """Resolve `batch_size`, build the data module, and prepare `task` for training on it.

    Returns:
        The config with the batch size and the task's resolved recipe, and the data module.
    """
    world_size, devices = get_world_size(config), list_local_devices(config)
    sample_count = count_samples_per_epoch(dataset.training_split, config.tile)
    sizes = compute_training_sizes(
        parse_image_size(to_container(config.image_size)), to_container(config.multi_scale)
    )
    image_bytes = estimate_activation_bytes_per_image(
        task.network, sizes[-1], DTYPES[config.trainer.precision]
    )
    if config.batch_size == "auto":
        batch_size = min(
            select_batch_size(sample_count // world_size, image_bytes, device) for device in devices
        )
        config = override_config(config, {"batch_size": batch_size})
    data = build_data_module(config, dataset)
    task.validate_run(data, world_size)
    check_memory(min(data.batch_size, sample_count), image_bytes, devices[0])
    task.prepare_training(data, config.trainer, world_size, devices[0])
    recipe_fields = get_fine_tuning_fields(task.recipe)
    resolved = {f"recipe.{name}": value for name, value in recipe_fields.items()}
    return override_config(config, resolved), data


def _record_network(config: DictConfig, network: DetectionNetwork) -> DictConfig:
    """Return a config that rebuilds `network` exactly, including its fitted anchors."""
    has_timm_weights = network.weights_info.pretrained_scope == "backbone" and not has_weights_file(
        config
    )
    arguments = network.arguments | {"pretrained": has_timm_weights}
    model = to_container(config.model) | filter_constructor_arguments(type(network), arguments)
    del model["num_classes"]
    return _disable_anchor_fitting(override_config(config, {"model": model}))


def _disable_anchor_fitting(config: DictConfig) -> DictConfig:
    if "fit_anchors" not in config.task:
        return config
    return override_config(config, {"task.fit_anchors": False})


def _is_project_checkpoint(config: DictConfig) -> bool:
    """Return whether `weights` is a checkpoint of this package rather than a published file."""
    return Path(config.weights or "").suffix == ".ckpt"
