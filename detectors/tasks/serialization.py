"""Store a task's constructor arguments in a checkpoint as plain values, and restore them."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from detectors.errors import ConfigError, WeightsError
from detectors.optim import Muon, Schedule
from detectors.tasks.linear_heads import HeadSettings
from detectors.tasks.recipe import Recipe
from detectors.weights.checkpoint import DETECTOR_ENTRY_KEY, TrainedModel, deserialize_model
from detectors.weights.download import resolve_existing_file
from detectors.weights.safe_pickle import read_torch_file

logger = logging.getLogger(__name__)
TASK_ENTRY_KEY = "task"
# A checkpoint can name only these classes, so loading one imports nothing.
DATACLASSES = {cls.__name__: cls for cls in (Recipe, Schedule, HeadSettings)}
OPTIMIZERS = {"detectors.optim.Muon": Muon} | {
    f"torch.optim.{name}": cls for name, cls in inspect.getmembers(torch.optim, inspect.isclass)
}


def record_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap a task's `__init__`, so that it sets `constructor_arguments` to those it was given."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        # A subclass's wrapper returns last, so its arguments replace those of its base classes.
        positional = list(signature.bind_partial(self, *args).arguments.items())[1:]
        self.constructor_arguments = {
            name: value
            for name, value in (*positional, *kwargs.items())
            if value is not self.network and not _is_variadic(signature, name)
        }
        for name, values in positional:  # as in `__init__(self, *args, **kwargs)`
            if _is_variadic(signature, name):
                recipes = [value for value in values if isinstance(value, Recipe)]
                self.constructor_arguments |= {"recipe": recipes[0]} if recipes else {}

    return wrapper


def serialize_arguments(task_class: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the task entry of a checkpoint. It lists the arguments that it cannot store."""
    stored, omitted = {}, []
    for name, value in arguments.items():
        try:
            stored[name] = _encode_value(value)
        except TypeError:
            omitted.append(name)
    return {"class": task_class.__name__, "arguments": stored, "omitted": omitted}


def read_task_checkpoint(
    task_class: type, checkpoint_path: str | Path, overrides: Mapping[str, Any]
) -> tuple[TrainedModel, dict[str, Any]]:
    """Return a checkpoint's model, and its task's arguments updated with `overrides`."""
    path = resolve_existing_file(checkpoint_path, "checkpoint_path")
    checkpoint = read_torch_file(path)
    if not isinstance(checkpoint, dict) or DETECTOR_ENTRY_KEY not in checkpoint:
        raise WeightsError(f"{path} is not the checkpoint of a detection task")
    model = deserialize_model(checkpoint[DETECTOR_ENTRY_KEY], path)
    if entry := checkpoint.get(TASK_ENTRY_KEY):
        return model, _deserialize_arguments(task_class, entry, overrides)
    logger.warning("%s stores no task arguments, so the defaults are used.", path)
    return model, dict(overrides)


def _deserialize_arguments(
    task_class: type, entry: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the constructor arguments in the task `entry`, updated with `overrides`."""
    if entry["class"] not in (cls.__name__ for cls in task_class.__mro__):
        raise ConfigError(
            f"the checkpoint was saved by {entry['class']}, not by {task_class.__name__}; call "
            f"{entry['class']}.load_from_checkpoint"
        )
    if missing := [name for name in entry["omitted"] if name not in overrides]:
        raise ConfigError(
            f"the checkpoint does not store {', '.join(missing)}, which is not a plain value; "
            "pass it to load_from_checkpoint as a keyword"
        )
    return {**_decode_mapping(entry["arguments"]), **overrides}


def _is_variadic(signature: inspect.Signature, name: str) -> bool:
    parameter = signature.parameters.get(name)
    return parameter is not None and parameter.kind is parameter.VAR_POSITIONAL


def _encode_value(value: Any) -> Any:
    """Return `value` as plain values, in which a dict is a tagged object, or raise TypeError."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if type(value) in (list, tuple):
        return type(value)(map(_encode_value, value))
    if type(value) is dict and all(type(key) is str for key in value):
        return {"type": "dict", "arguments": _encode_mapping(value)}
    if type(value) in DATACLASSES.values():
        arguments = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"type": type(value).__name__, "arguments": _encode_mapping(arguments)}
    factory, keywords = value, {}
    if isinstance(value, functools.partial) and not value.args:
        factory, keywords = value.func, value.keywords
    for name, optimizer_class in OPTIMIZERS.items():
        if factory is optimizer_class:
            return {"type": name, "arguments": _encode_mapping(keywords)}
    raise TypeError(f"cannot store a {type(value).__name__}")


def _decode_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_decode_value, value))
    if not isinstance(value, dict):
        return value
    name, arguments = value["type"], _decode_mapping(value["arguments"])
    if name in OPTIMIZERS:
        return functools.partial(OPTIMIZERS[name], **arguments)
    return arguments if name == "dict" else DATACLASSES[name](**arguments)


def _encode_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _encode_value(value) for key, value in values.items()}


def _decode_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _decode_value(value) for key, value in values.items()}
