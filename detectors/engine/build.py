"""Build the dataset, network, task and data module that a config describes."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from omegaconf import DictConfig

from detectors.config.compose import override_config, to_container
from detectors.config.instantiate import instantiate_target, resolve_target
from detectors.config.weights import (
    is_weights_keyword,
    resolve_model_class_and_variant,
    resolve_weight_files,
)
from detectors.datasets import Dataset, demo_dataset, read_dataset
from detectors.errors import ConfigError, validate_int
from detectors.models import DetectionNetwork
from detectors.models.registry import NETWORK_REGISTRY, filter_constructor_arguments
from detectors.weights import TrainedModel, load_weights, transfer_weights
from detectors.weights.backbone import PretrainedBackbone
from detectors.weights.load import InitialWeights, load_initial_weights
from detectors.weights.model_zoo import get_imagenet_backbone

if TYPE_CHECKING:
    from detectors.data import DetectionData


logger = logging.getLogger(__name__)
IN_MEMORY_LAYOUT = "python"  # the `dataset.layout` of a dataset that was not read from files
DATA_MODULE_KEYS = (
    *("image_size", "tile", "stretch", "multi_scale"),
    *("sampling", "workers", "cache_gb", "seed"),
)


def uses_demo_dataset(config: DictConfig) -> bool:
    """Return whether `config.dataset` names no files, which selects the demo dataset."""
    has_path = any(config.dataset.get(key) is not None for key in ("root", "images", "labels"))
    return config.dataset.get("layout") == "auto" and not has_path


def build_dataset(config: DictConfig, *, strict: bool = True) -> Dataset:
    """Read the dataset that `config.dataset` describes; `strict` is passed to `read_dataset`."""
    options = to_container(config.dataset)
    if options["layout"] == IN_MEMORY_LAYOUT:
        raise ConfigError(
            "this run's Dataset was built in memory and cannot be read from files; pass it to "
            "train() again as data="
        )
    if isinstance(options.get("rename"), str):
        options["rename"] = _parse_rename_mapping(options["rename"])
    if uses_demo_dataset(config):
        description = "the generated demo dataset, because dataset.root is not set"
        options["root"] = replace(demo_dataset(), description=description)
    return read_dataset(**options, strict=strict)


def _parse_rename_mapping(text: str) -> dict[str, str]:
    """Parse `{old:new,...}`, which arrives as text because Hydra accepts only ASCII keys."""
    name = r"""\s*('[^']*'|"[^"]*"|[^,:{}]+?)\s*"""
    if not re.fullmatch(rf"\{{({name}:{name}(,|(?=\}})))*\}}", text):
        raise ConfigError(f"dataset.rename must have the form {{old:new,old:new}}; got {text}")
    pairs = re.findall(rf"{name}:{name}[,}}]", text)
    return {old.strip("'\""): new.strip("'\"") for old, new in pairs}


def build_data_module(config: DictConfig, dataset: Dataset) -> "DetectionData":
    """Build the data module for `dataset`. Keys that are still "auto" get their defaults."""
    from detectors.data import DetectionData  # imports Lightning, which only training needs

    options = {key: to_container(config[key]) for key in DATA_MODULE_KEYS}
    for key in ("batch_size", "max_detections"):
        if key in config and config[key] != "auto":
            options[key] = config[key]
    return DetectionData(dataset, augmentation=instantiate_target(config.augmentation), **options)


def build_task(config: DictConfig, network: DetectionNetwork) -> Any:
    """Build the `DetectionTask` that trains `network` with `config.recipe`."""
    recipe = instantiate_target(config.recipe)
    return instantiate_target(config.task, network=network, recipe=recipe)


def has_weights_file(config: DictConfig) -> bool:
    """Return whether the initial weights come from a file, rather than from timm or at random."""
    return bool(config.resume or (config.weights and not is_weights_keyword(config, "imagenet")))


def load_configured_weights(config: DictConfig) -> InitialWeights | None:
    """Load the file that `resume` or `weights` names, or return None if there is none."""
    if config.resume:
        return load_weights(config.resume)
    if has_weights_file(config):
        return load_initial_weights(**resolve_weight_files(config))
    if config.cfg or config.names:
        raise ConfigError("cfg and names apply only to Darknet weights; add weights=FILE.weights")
    return None


def build_initialized_network(
    config: DictConfig,
    class_names: Sequence[str],
    initial_weights: InitialWeights | None,
    *,
    has_kept_classes: bool = False,
) -> DetectionNetwork:
    """Build the network for `class_names`, load `initial_weights`, and log what they covered."""
    if config.resume and isinstance(initial_weights, TrainedModel):
        return initial_weights.network
    if is_weights_keyword(config, "imagenet"):
        config = _apply_imagenet_backbone(config)
    network = build_network(config, len(class_names), initial_weights)
    if isinstance(initial_weights, TrainedModel):
        result = transfer_weights(
            initial_weights, network, class_names, keep_constant_output=has_kept_classes
        )
        logger.info(result.format_summary())
    elif initial_weights:
        summary = initial_weights.load_into(network)
        logger.info("Weights: %s; the other layers are randomly initialized", summary)
    return network


def build_network(
    config: DictConfig, num_classes: int, initial_weights: InitialWeights | None = None
) -> DetectionNetwork:
    """Instantiate `config.model` with `config.seed`, without loading `initial_weights`.

    An argument that is null takes its value from `initial_weights`, or else its default.
    """
    model_class = resolve_target(config.model._target_)
    if model_class not in NETWORK_REGISTRY.values():  # its checkpoints could not be loaded
        raise ConfigError(
            f"model class {model_class.__name__} is not registered; decorate it with "
            "@detectors.register"
        )
    if "num_classes" in config.model:
        raise ConfigError(
            "model.num_classes is derived from the dataset; select classes with dataset.keep="
        )
    inherited = {}
    match initial_weights:
        case TrainedModel() if isinstance(initial_weights.network, model_class):
            inherited = initial_weights.network.arguments
        case PretrainedBackbone() if initial_weights.model == model_class.name:
            inherited = initial_weights.arguments
    explicit = {
        key: value for key, value in to_container(config.model).items() if value is not None
    }
    arguments = filter_constructor_arguments(model_class, inherited) | explicit
    if initial_weights:
        arguments |= filter_constructor_arguments(model_class, {"pretrained": False})
    validate_int("seed", config.seed, minimum=0)
    torch.manual_seed(config.seed)
    return instantiate_target(arguments, num_classes=num_classes)


def _apply_imagenet_backbone(config: DictConfig) -> DictConfig:
    """Set `model.backbone` to the timm backbone that `weights=imagenet` selects for the model."""
    model_class, variant = resolve_model_class_and_variant(config)
    if config.model.get("backbone"):
        return config
    backbone = get_imagenet_backbone(model_class.name, variant)
    if not backbone:
        return config
    if config.model.get("pretrained") is False:
        logger.warning(
            "The backbone %s is randomly initialized, because model.pretrained=false.", backbone
        )
    else:
        logger.info("Weights: the ImageNet backbone %s, under the Apache-2.0 licence", backbone)
    return override_config(config, {"model.backbone": backbone})
