"""Compose the config of a command from the keyword arguments of its Python function."""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detectors.config.compose import (
    KEY_ALIASES,
    compose_config,
    list_config_groups,
    override_config,
    parse_override_key,
)
from detectors.config.validation import format_hydra_error, reject_unknown_keys
from detectors.datasets import Dataset, read_dataset
from detectors.datasets.reader import DatasetSource
from detectors.datasets.torch_dataset import TorchData, is_torch_data, resolve_torch_data
from detectors.errors import ConfigError
from detectors.io.urls import get_url_scheme
from detectors.models.registry import NETWORK_REGISTRY, REGISTERED_TARGETS, find_builtin_base_name
from detectors.sanitizing import redact_url

SWEEP_GROUPS = "launcher", "search"


def compose_from_keywords(
    command: str, keywords: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> DictConfig:
    """Return the read-only config of `command`.

    Args:
        command: the name of a config file in `conf/`, such as "train".
        keywords: values by dotted key. None means that the argument was omitted.
        overrides: more values by dotted key. None sets the key to null.
    """
    values = _merge_arguments(keywords, overrides or {})
    if isinstance(values.get("model"), type):
        values["model"] = _get_registered_name(values["model"])
    recorded_overrides = [f"{key}={_format_override_value(value)}" for key, value in values.items()]
    choices = _pop_group_choices(values)
    target = f"registered.{choices.get('model')}"
    if target in REGISTERED_TARGETS:
        choices["model"] = find_builtin_base_name(REGISTERED_TARGETS[target]) or "yolov3"
    try:
        defaults = compose_config(command, [f"{key}='{name}'" for key, name in choices.items()])
        if target in REGISTERED_TARGETS:
            defaults = _adapt_config_to_registered_model(defaults, target)
        config = override_config(defaults, values)
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(format_hydra_error(error, command)) from None
    reject_unknown_keys(config, defaults, command)
    return override_config(config, {"overrides": recorded_overrides})


def resolve_data_argument(
    data: DatasetSource | Sequence[DatasetSource] | TorchData | None,
    class_names: Sequence[str] | None = None,
) -> tuple[Dataset | None, Any]:
    """Return `(dataset, None)` if `data` is in memory, or `(None, data)` if it is only paths.

    The second element is the value of the config key `dataset.root`.
    """
    data = resolve_torch_data(data, class_names)
    sources = data if isinstance(data, list | tuple) else [data]
    if any(map(is_torch_data, sources)):
        raise ConfigError("data cannot list torch datasets; join them with torch's ConcatDataset")
    has_dataset = any(isinstance(source, Dataset) for source in sources)
    return (read_dataset(data), None) if has_dataset else (None, data)


def _merge_arguments(keywords: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return all explicit values by canonical key, and raise if a key has two different values."""
    explicit_keywords = [(key, value) for key, value in keywords.items() if value is not None]
    values: dict[str, Any] = {}
    for name, argument in [*explicit_keywords, *overrides.items()]:
        key = parse_override_key(name)
        key, value = KEY_ALIASES.get(key, key), _convert_numpy_values(argument)
        if values.setdefault(key, value) != value:
            raise ConfigError(f"{key} is given twice, as {values[key]!r} and as {value!r}")
    return values


def _convert_numpy_values(value: Any) -> Any:
    """Replace the NumPy scalars and arrays in `value`, which OmegaConf rejects, by built-ins."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {
            _convert_numpy_values(key): _convert_numpy_values(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_convert_numpy_values(item) for item in value]
    return value


def _get_registered_name(model_class: type) -> str:
    name = getattr(model_class, "name", "")
    if NETWORK_REGISTRY.get(name) is not model_class:
        raise ConfigError(
            f"model class {model_class.__name__} is not registered; decorate it with "
            "@detectors.register"
        )
    return name


def _pop_group_choices(values: dict[str, Any]) -> dict[str, str]:
    """Remove from `values`, and return, the entries that select an option of a config group."""
    choices = {}
    for group, options in list_config_groups().items():
        if group not in values:
            continue
        choices[group] = name = values.pop(group)
        if group in SWEEP_GROUPS:
            raise ConfigError(f"{group}={name} applies only to a command-line sweep, with -m")
        if not isinstance(name, str):
            raise ConfigError(f"{group} must be one of {', '.join(options)}; got {name!r}")
    return choices


def _adapt_config_to_registered_model(config: DictConfig, target: str) -> DictConfig:
    """Return a built-in model's `config` with the network and task of `target` substituted."""
    sections: dict[str, Any] = {"model": {"_target_": target}}
    if "image_size" in inspect.signature(REGISTERED_TARGETS[target]).parameters:
        sections["model"]["image_size"] = "${image_size}"
    if task_class := REGISTERED_TARGETS.get(f"{target}.task"):
        sections["task"] = {"_target_": f"{target}.task"}
        if parameter := inspect.signature(task_class).parameters.get("fit_anchors"):
            sections["task"]["fit_anchors"] = parameter.default
    return OmegaConf.create(cast(dict[str, Any], OmegaConf.to_container(config)) | sections)


def _format_override_value(value: Any) -> str:
    """Format `value` as on a command line, without the credentials of a URL."""
    if isinstance(value, int | float | list | dict) or value is None:
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return redact_url(value) if get_url_scheme(value) else str(value)
