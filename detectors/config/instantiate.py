"""Instantiate the objects that config nodes describe with `_target_`."""

import difflib
import inspect
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig

from detectors.config.compose import escape_interpolations, to_container
from detectors.errors import ConfigError, DetectorsError
from detectors.models.registry import REGISTERED_TARGETS


def resolve_target(target: str) -> Any:
    """Return the callable that `target` names: an import path, or `registered.NAME`.

    Registered classes are looked up by name, because a script or notebook has no import path.
    """
    if target.startswith("registered.") and target not in REGISTERED_TARGETS:
        raise ConfigError(
            f"model {target.split('.')[1]!r} is not registered; import the module that registers "
            "it first"
        )
    return REGISTERED_TARGETS.get(target) or get_object(target)


def instantiate_target(node: DictConfig | dict[str, Any], **arguments: Any) -> Any:
    """Call the `_target_` of `node` with its other keys and `arguments`.

    Values are passed as plain Python objects, so that no config object reaches a checkpoint.
    """
    values = dict(to_container(node))
    target = values["_target_"]
    if target.startswith("registered."):
        factory = partial(resolve_target(values.pop("_target_")), **values)
    else:
        factory = instantiate_recursive(values, _partial_=True)
    try:
        inspect.signature(factory).bind(**arguments)
    except (TypeError, ValueError) as error:
        parameters = inspect.signature(factory.func).parameters
        unknown_keys = sorted(factory.keywords.keys() - parameters.keys())
        if not unknown_keys:
            raise ConfigError(f"{target}: {error}") from error
        matches = difflib.get_close_matches(unknown_keys[0], parameters, n=1)
        hint = f". Did you mean {matches[0]}?" if matches else ""
        raise ConfigError(f"{target} has no parameter {', '.join(unknown_keys)}{hint}") from error
    return factory(**arguments)


def instantiate_recursive(node: Any, **options: Any) -> Any:
    """Call Hydra's `instantiate` on a copy of `node`, because it modifies what it resolves."""
    try:
        return instantiate(escape_interpolations(to_container(node)), _convert_="all", **options)
    except InstantiationException as error:  # wraps the error of a nested constructor
        cause = error.__cause__ if isinstance(error.__cause__, DetectorsError) else error
        raise ConfigError(" ".join(str(cause).splitlines()[:2])) from error
