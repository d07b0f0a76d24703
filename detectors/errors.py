"""Errors that the user can fix, which commands print without a traceback, and validators."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import cast

from detectors.sanitizing import sanitize_message


class DetectorsError(Exception):
    """The base class of this package's errors. The message names the cause and the fix."""

    def __str__(self) -> str:
        return sanitize_message(super().__str__())


class ConfigError(DetectorsError, ValueError):
    """An argument or config value is invalid."""


class DataError(DetectorsError):
    """A dataset, an annotation file or an image cannot be used."""


class WeightsError(DetectorsError):
    """A weights file cannot be read, or does not match the network."""


class OutputError(DetectorsError):
    """An output or cache file cannot be written."""


class TrainingError(DetectorsError):
    """A training run cannot continue."""


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `ConfigError` unless `value` is one of `choices`."""
    if value not in list(choices):
        raise ConfigError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def validate_bool_or_auto(name: str, value: object) -> None:
    """Raise `ConfigError` unless `value` is True, False or "auto"."""
    validate_choice(name, value, ["auto", True, False])


def validate_range(name: str, value: object, minimum: float, maximum: float = float("inf")) -> None:
    """Raise `ConfigError` unless `value` is a number from `minimum` to `maximum`, inclusive."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and minimum <= cast(float, value) <= maximum):
        bounds = (
            f"of at least {minimum}" if maximum == float("inf") else f"from {minimum} to {maximum}"
        )
        raise ConfigError(f"{name} must be a number {bounds}; got {value!r}")


def validate_int(name: str, value: object, minimum: int = 1) -> None:
    """Raise `ConfigError` unless `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be an integer of at least {minimum}; got {value!r}")


def validate_gains(**gains: float) -> dict[str, float]:
    """Return the loss `gains`, after checking that none is negative."""
    for name, gain in gains.items():
        validate_range(f"the {name} gain", gain, 0)
    return {name: float(gain) for name, gain in gains.items()}


def validate_positive_numbers(name: str, values: object, length: int | None = None) -> list[float]:
    """Return `values` as a list of positive numbers, which has `length` if that is given."""
    if not isinstance(values, list | tuple) or len(values) != (length or len(values)):
        raise ConfigError(f"{name} must be a list of {length or 'some'} numbers; got {values!r}")
    for value in values:
        validate_range(f"each of {name}", value, 1e-6)
    return [int(value) if isinstance(value, Integral) else float(value) for value in values]
