"""Translate command-line arguments into Hydra's override grammar."""

import os
import re
import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from detectors.config.compose import KEY_ALIASES, escape_interpolations, parse_override_key
from detectors.errors import ConfigError
from detectors.io.urls import get_url_scheme
from detectors.sanitizing import redact_url

FLAGS_WITH_VALUE = "--config-dir", "-cd", "--cfg", "-c", "--package", "-p"
SWEEP_FILE_SIGNATURES = {
    "multirun.yaml": b"config_sources:",
    "optimization_results.yaml": b"name: optuna",
}
TRAINING_COMMANDS = "train", "pretrain", "explain"
# Unquoted, Hydra parses `2024_01_15` and `007` as numbers, and rejects `~`, `=` and non-ASCII text.
PATH_KEYS = frozenset(
    {
        "weights",
        "teacher",
        "unlabeled",
        "cfg",
        "names",
        "resume",
        "results",
        "runs",
        "font",
        "source",
        "output",
        "dataset.root",
        "dataset.images",
        "dataset.labels",
        "dataset.names",
    }
)
TEXT_KEYS = PATH_KEYS | {"dataset.rename", "dataset.keep", "lines", "zones"}
LIST_KEYS = "dataset.root", "unlabeled", "dataset.keep", "classes", "runs"
QUOTED_PATTERN = r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\""
MAPPING_PATTERN = r"\{(?:[^{}]|\{[^{}]*\})*\}"
# One item of a list: the text up to a comma outside quotes and brackets.
LIST_ITEM_PATTERN = re.compile(
    rf"\s*(?:(?:{QUOTED_PATTERN})\s*(?=,|$)|(?:\[[^\]]*\]|{MAPPING_PATTERN}|[^,])+)"
)


def is_sweep(arguments: Sequence[str]) -> bool:
    """Return whether `arguments` select Hydra's multirun mode."""
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def to_hydra_arguments(command: str, arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with flags first, key aliases expanded and values quoted for Hydra."""
    flags, overrides, sweep = [], [], is_sweep(arguments)
    for previous, argument in pairwise(["", *arguments]):
        if argument.startswith("-") or previous in FLAGS_WITH_VALUE:
            flags.append(argument)
            continue
        key, equals, value = argument.partition("=")
        if command in TRAINING_COMMANDS:
            key = KEY_ALIASES.get(parse_override_key(key), key)
        if key in ("launcher", "search") and not sweep:
            raise ConfigError(f"{key}= takes effect only in a sweep; add -m")
        if key == "output" and sweep:
            _check_sweep_files(Path(value.strip("'\"")))
        if equals:
            value = _quote_override_value(parse_override_key(key), value, sweep)
        overrides.append(key + equals + value)
    if re.search(r"(^| )(--cfg|-c)[ =]job", " ".join(flags)):
        flags.append("--resolve")
    return [*flags, *overrides]


def _check_sweep_files(directory: Path) -> None:
    """Raise if Hydra, which bypasses `OutputDirectory`, would overwrite a file of the user."""
    for name, signature in SWEEP_FILE_SIGNATURES.items():
        path = directory / name
        if path.is_file() and path.stat().st_size and signature not in path.read_bytes():
            raise ConfigError(
                f"{path} was not written by a sweep, and is not overwritten; move it, or change "
                "output="
            )


def _quote_override_value(key: str, value: str, sweep: bool) -> str:
    """Quote `value` so that Hydra keeps paths and names as text. In a `sweep`, commas split it."""
    is_text = key in TEXT_KEYS or (key == "confidence" and value.lower().endswith(".json"))
    if re.fullmatch(QUOTED_PATTERN, value) and get_url_scheme(value[1:]):
        return _quote_override_value(key, value[1:-1], sweep=False)
    if value == "null" or re.fullmatch(QUOTED_PATTERN, value):
        return value
    is_path = is_text and os.path.exists(value)  # noqa: PTH110 (it never raises)
    choices = LIST_ITEM_PATTERN.findall(value) if is_text or not value.isascii() else []
    if sweep and len(choices) > 1 and not is_path:
        return ",".join(_quote_override_value(key, choice.strip(), False) for choice in choices)
    if get_url_scheme(value) and redact_url(value) != value:
        return _move_url_to_environment(value)
    if key in LIST_KEYS and not is_path and value.startswith("[") and value.endswith("]"):
        items = (item.strip() for item in LIST_ITEM_PATTERN.findall(value[1:-1]))
        # A mapping has the options of one dataset, and is left to Hydra.
        quoted = (
            item if re.fullmatch(r"\{.*:.*\}", item) else _quote_override_value(key, item, False)
            for item in items
        )
        return f"[{','.join(quoted)}]"
    is_special_name = key == "classes" and not re.fullmatch(r"[\w -]*", value, re.ASCII)
    if is_text or is_special_name or not (value.isascii() or value.startswith(("{", "["))):
        return QuotedString(escape_interpolations(value), Quote.single).with_quotes()
    return value


def _move_url_to_environment(url: str) -> str:
    """Store `url` in an environment variable, and return an interpolation that reads it.

    This hides its credentials from Hydra, which echoes overrides in errors and saves them in
    sweeps.
    """
    name = f"DETECTORS_ADDRESS_{zlib.crc32(os.fsencode(redact_url(url))):x}"
    while os.environ.setdefault(name, url) != url:  # they differ only in redacted parts
        name += "_"
    return f"${{oc.env:{name}}}"
