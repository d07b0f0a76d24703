"""Compose configs from `conf/`, and derive read-only copies. This module does not import torch."""

import inspect
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from detectors.epoch_scaling import interpolate_by_epochs

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Inside the package in a wheel, and next to it in a source checkout.
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "conf"
    if (PACKAGE_DIRECTORY / "conf").is_dir()
    else PACKAGE_DIRECTORY.parent / "conf"
)
# Short forms that the training commands accept.
KEY_ALIASES = {"epochs": "trainer.max_epochs", "device": "trainer.accelerator"}


def compose_config(command: str, overrides: Sequence[str] = ()) -> DictConfig:
    """Compose the config of `command` with Hydra `overrides`."""
    with initialize_hydra():
        return hydra.compose(command, list(overrides))


@contextmanager
def initialize_hydra() -> Iterator[Any]:
    """Yield a Hydra instance that reads `conf/`, also inside a running Hydra app."""
    register_resolvers()
    outer_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
            yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = outer_hydra


def register_resolvers() -> None:
    """Register the OmegaConf resolvers that `conf/` uses.

    `key: ${default:}` is the default of the parameter `key` of the sibling `_target_`, and
    `${default:dotted.name}` takes it from another callable, so each default is defined once.
    `${by_epochs:a,b}` is `a` for a short run and `b` for a long one, or one of unknown length.
    """

    def resolve_default(target: str = "", *, _node_: Any, _parent_: DictConfig) -> Any:
        parameters = inspect.signature(get_object(target or _parent_._target_)).parameters
        value = getattr(parameters.get(_node_._key()), "default", None)
        return OmegaConf.create(list(value)) if isinstance(value, tuple) else value

    def resolve_by_epochs(short_value: float, long_value: float, *, _root_: DictConfig) -> float:
        epochs = OmegaConf.select(_root_, "trainer.max_epochs")
        return interpolate_by_epochs(short_value, long_value, epochs)

    OmegaConf.register_new_resolver("default", resolve_default, replace=True)
    OmegaConf.register_new_resolver("by_epochs", resolve_by_epochs, replace=True)


def override_config(config: DictConfig, overrides: Mapping[str, Any]) -> DictConfig:
    """Return a read-only copy of `config` with `overrides` (dotted key to value) applied.

    Interpolations that refer to an overridden key resolve to its new value.
    """
    config = pickle.loads(pickle.dumps(config))  # five times as fast as `copy.deepcopy`
    OmegaConf.set_readonly(config, False)
    for key, value in overrides.items():
        OmegaConf.update(config, key, escape_interpolations(value), merge=False, force_add=True)
    OmegaConf.set_readonly(config, True)
    return config


def to_container(value: Any) -> Any:
    """Convert a config node to resolved dicts and lists; return any other `value` unchanged."""
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def escape_interpolations(value: Any) -> Any:
    """Return `value` with `${` escaped in every string and path, so OmegaConf keeps it literal."""
    if isinstance(value, Mapping):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, str | Path):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return [escape_interpolations(item) for item in value] if isinstance(value, Sequence) else value


def flatten_config(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each leaf of nested dicts and lists."""
    if isinstance(node, dict):
        for name, item in node.items():
            yield from flatten_config(item, f"{key}.{name}".lstrip("."))
    elif isinstance(node, list) and node:
        for item in node:
            yield from flatten_config(item, key)
    else:
        yield key, str(node)


def parse_override_key(override: str) -> str:
    """Return the dotted key of a Hydra override such as `+task.box_gain=1`."""
    return override.partition("=")[0].lstrip("+~")


def list_config_groups() -> dict[str, list[str]]:
    """Return the option names of each config group, such as "mosaic" for "augmentation"."""
    directories = sorted(path for path in CONFIG_DIRECTORY.iterdir() if path.is_dir())
    return {
        directory.name: sorted(option.stem for option in directory.glob("*.yaml"))
        for directory in directories
    }
