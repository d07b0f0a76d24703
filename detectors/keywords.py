"""Declaration and validation of the keyword arguments of public functions."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from detectors.errors import ConfigError

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def validate_keywords(
    function: Callable[Parameters, Returned], hints: Mapping[str, str] | None = None
) -> Callable[Parameters, Returned]:
    """Make `function` raise a `ConfigError` with a suggestion when it gets an unknown keyword.

    `hints` maps keywords to a sentence that replaces the suggestion.
    """
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        for keyword in kwargs:
            if keyword not in names:
                matches = difflib.get_close_matches(keyword, names, n=1, cutoff=0.5)
                suggestion = f" Did you mean {matches[0]}?" if matches else ""
                if hints and keyword in hints:
                    suggestion = f" {hints[keyword]}"
                raise ConfigError(
                    f"{function.__qualname__}() got the unknown keyword {keyword!r}; expected one "
                    f"of {', '.join(names)}.{suggestion}"
                )
        return function(*args, **kwargs)

    return call_function


def expand_keywords(
    *config_classes: type,
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Replace `**options` in a function's signature with the fields of `config_classes`.

    `help`, completion in notebooks and `validate_keywords` then see each keyword and its default.
    """

    def set_signature(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[:-1]
        for config_class in config_classes:
            fields = inspect.signature(config_class).parameters.values()
            parameters += [field.replace(kind=field.KEYWORD_ONLY) for field in fields]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return set_signature


def build_from_keywords(config_class: type[Returned], options: Mapping[str, Any]) -> Returned:
    """Instantiate `config_class` from those `options` that are its fields."""
    names = {field.name for field in dataclasses.fields(config_class)}  # type: ignore[arg-type]
    return config_class(**{name: value for name, value in options.items() if name in names})
