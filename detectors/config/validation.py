"""Reject unknown config keys, and format config errors with the nearest valid key."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from detectors.config.compose import KEY_ALIASES, compose_config, flatten_config, list_config_groups
from detectors.errors import ConfigError

# Argument names of other detection libraries, and the equivalent config key.
KEY_SUGGESTIONS = {
    "agnostic_nms": "agnostic",
    "batch": "batch_size",
    "cache": "cache_gb",
    "conf": "confidence",
    "data": "dataset.root",
    "dynamic": "dynamic_size",
    "fliplr": "flip",
    "half": "precision",
    "img": "image_size",
    "imgsz": "image_size",
    "int8": "precision",
    "lr0": "optimizer.lr",
    "max_det": "max_detections",
    "name": "output",
    "project": "output",
    "time": "trainer.max_time",
    "vid_stride": "every",
    **KEY_ALIASES,
}
# The package extra that installs each Hydra plugin.
PLUGIN_EXTRAS = {
    "optuna": "optuna",
    "ray": "ray",
    "submitit_local": "slurm",
    "submitit_slurm": "slurm",
}
# Sections that a `model=` option may add to the config of any command.
MODEL_SECTIONS = "task", "usual_epochs", "demo_image_size", "trainer", "recipe"
# Sections that pass their keys to a constructor, which may accept more than `conf/` lists.
EXTENSIBLE_KEY_PREFIXES = "trainer.", "task.", "model.", "recipe.", "optimizer."


def reject_unknown_keys(config: DictConfig, defaults: DictConfig, command: str) -> None:
    """Raise `ConfigError` if `config` has a key that `defaults` lacks and no interpolation uses.

    The siblings of a `_target_` are checked later, against its signature.
    """
    actual = OmegaConf.to_container(config)
    expected: Any = OmegaConf.to_container(defaults)
    expected = dict.fromkeys([*list_config_groups(), *MODEL_SECTIONS]) | expected
    all_text = " ".join(text for _, text in flatten_config(actual))
    referenced_keys = re.findall(r"\$\{\.*([\w.]+)\}", all_text)
    for key in _find_unknown_keys(actual, expected):
        if not any(f"{reference}.".startswith(f"{key}.") for reference in referenced_keys):
            raise ConfigError(_format_unknown_key_error(key, defaults, command))


def format_hydra_error(error: Exception, command: str) -> str:
    """Return a short message for an `error` that Hydra or OmegaConf raised for `command`."""
    text = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        plugin = name.rpartition("/")[2]
        if extra := PLUGIN_EXTRAS.get(plugin):
            return f'{plugin} is not installed; in a checkout, run: pip install ".[{extra}]"'
        if group == "model" and "." in name:
            return f"model must be a family name, such as yolov5; pass a file as weights={name}"
        if group == "model" and (match := re.fullmatch(r"(yolov\d)-?(\w+)", name)):
            return f"unknown model {name!r}; use model={match[1]} model.variant={match[2]}"
        return f"unknown {group} {name!r}; choose from {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot parse the override {error.override!r}; expected key=value, without spaces"
    if match := re.match(r"Could not override '([^']+)'", text):
        message = _format_unknown_key_error(match[1], compose_config(command), command)
        if match[1].startswith(EXTENSIBLE_KEY_PREFIXES):
            message += " To pass a constructor argument that is not listed, prefix it with +."
        return message
    return " ".join(text.splitlines()[:2])


def _find_unknown_keys(actual: Any, expected: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of the nested dict `actual` that `expected` lacks."""
    if isinstance(actual, dict) and isinstance(expected, dict) and "_target_" not in actual:
        for key, value in actual.items():
            if key not in expected:
                yield f"{prefix}{key}"
            elif key != "logger":  # its keys are arbitrary logger names
                yield from _find_unknown_keys(value, expected[key], f"{prefix}{key}.")


def _format_unknown_key_error(key: str, defaults: DictConfig, command: str) -> str:
    valid_keys = list(dict(flatten_config(OmegaConf.to_container(defaults))))
    equivalent = KEY_SUGGESTIONS.get(key, key)
    suffixes = f".{equivalent}", f".max_{equivalent}"
    matches = [valid_key for valid_key in valid_keys if f".{valid_key}".endswith(suffixes)]
    matches += difflib.get_close_matches(key, [*valid_keys, *KEY_ALIASES], n=1, cutoff=0.7)
    hint = ""
    if matches:
        hint = f"Did you mean {matches[0]}? "
    elif key in KEY_SUGGESTIONS:
        hint = f"The equivalent is {equivalent}, which {command} does not take. "
    return f"unknown config key {key!r}. {hint}See `detectors {command} --help`."
