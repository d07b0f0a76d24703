"""The networks that a checkpoint may name: the built-in ones and those that users register."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, overload

from detectors import models
from detectors.errors import ConfigError
from detectors.models.base import DetectionNetwork
from detectors.models.yolo import YOLO

NetworkClass = TypeVar("NetworkClass", bound=type[DetectionNetwork])
BUILTIN_NETWORKS: dict[str, Any] = {
    network.name: network
    for network in (getattr(models, name) for name in models.__all__)
    if hasattr(network, "name")
}
NETWORK_REGISTRY = dict(BUILTIN_NETWORKS)
# Registered networks and tasks, by their `_target_` in a run's config.
REGISTERED_TARGETS: dict[str, Any] = {}


@overload
def register(network: NetworkClass, *, task: type | None = None) -> NetworkClass: ...
@overload
def register(*, task: type | None = None) -> Callable[[NetworkClass], NetworkClass]: ...
def register(network: Any = None, *, task: type | None = None) -> Any:
    """Register a network class, so that it can be trained, saved, loaded and exported.

    Its name is its `name`, or else that of its class in lower case. Its constructor takes
    `num_classes`, and otherwise only plain values with defaults, which checkpoints store.

    Args:
        task: the `DetectionTask` class that trains it. By default that of the model it extends,
            and YOLOv3's for any other `YOLO`.
    """
    if network is None:
        return functools.partial(register, task=task)
    if not (isinstance(network, type) and issubclass(network, DetectionNetwork)):
        raise ConfigError(f"register takes a subclass of DetectionNetwork; got {network!r}")
    name = vars(network).get("name", network.__name__.lower())
    if name in BUILTIN_NETWORKS or not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(
            f"{name!r} cannot name a new model: `name` must consist of letters, digits, _ and -, "
            "and differ from the built-in names; give the class another `name`"
        )
    if task is None and not find_builtin_base_name(network):
        raise ConfigError(f"{network.__name__} has no default task; use @register(task=YourTask)")
    network.name = name
    network.default_image_size = getattr(network, "default_image_size", 640)
    network.__init__ = _record_constructor_arguments(network.__init__)  # type: ignore[method-assign]
    NETWORK_REGISTRY[name] = REGISTERED_TARGETS[f"registered.{name}"] = network
    REGISTERED_TARGETS.pop(f"registered.{name}.task", None)
    if task:
        REGISTERED_TARGETS[f"registered.{name}.task"] = task
    return network


def find_builtin_base_name(network_class: type) -> str | None:
    """Return the built-in model whose config and task suit `network_class`, if there is one."""
    base_names = (
        name
        for name, builtin_class in BUILTIN_NETWORKS.items()
        if issubclass(network_class, builtin_class)
    )
    return next(base_names, "yolov3" if issubclass(network_class, YOLO) else None)


def filter_constructor_arguments(network_class: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop the `arguments` that the constructor of a registered `network_class` does not accept."""
    parameters = inspect.signature(network_class).parameters
    accepts_any_keyword = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if accepts_any_keyword or network_class in BUILTIN_NETWORKS.values():
        return arguments
    return {key: value for key, value in arguments.items() if key in parameters}


def _record_constructor_arguments(constructor: Any) -> Any:
    """Wrap `constructor` so that it stores all of its named arguments in `self.arguments`."""

    @functools.wraps(constructor)
    def record_arguments(self: DetectionNetwork, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        bound = inspect.signature(constructor).bind(self, *args, **kwargs)
        bound.apply_defaults()
        for key, parameter in list(bound.signature.parameters.items())[1:]:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self.arguments.setdefault(key, bound.arguments[key])

    return record_arguments


def is_built_in(instance: object) -> bool:
    """Return whether `instance` is of a class of this package, and so safe to trace or capture.

    A user's network or task may keep state or branch in Python on each call.
    """
    return type(instance).__module__.startswith("detectors.")
