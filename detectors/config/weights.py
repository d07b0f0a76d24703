"""Resolve the config key `weights` to files. Only `weights=coco` imports torch."""

import inspect
import logging
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from detectors.errors import ConfigError

logger = logging.getLogger(__name__)


def is_weights_keyword(config: DictConfig, keyword: str) -> bool:
    """Return whether `config.weights` is `keyword`, such as "coco", and not a file of that name."""
    return str(config.weights).lower() == keyword and not Path(config.weights).is_file()


def resolve_weight_files(config: DictConfig) -> dict[str, Any]:
    """Return the arguments `weights`, `cfg` and `names`; `weights=coco` downloads the files."""
    if not is_weights_keyword(config, "coco"):
        return {key: config[key] for key in ("weights", "cfg", "names")}
    if "model" not in config:
        raise ConfigError("weights=coco requires model=; add one, such as model=yolov5")
    from detectors.weights.model_zoo import get_coco_weights

    model_class, variant = resolve_model_class_and_variant(config)
    published = get_coco_weights(model_class.name, str(variant))
    logger.info(
        "Weights: %s\n  Their licence, which a model trained from them may inherit: %s",
        published.url,
        published.license,
    )
    return published.fetch(config.cfg, config.names)


def resolve_model_class_and_variant(config: DictConfig) -> tuple[Any, str | None]:
    """Return the network class of `config.model`, and its variant or the default one."""
    from detectors.config.instantiate import resolve_target

    model_class = resolve_target(config.model._target_)
    parameter = inspect.signature(model_class).parameters.get("variant")
    return model_class, config.model.get("variant") or getattr(parameter, "default", None)
