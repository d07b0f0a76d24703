"""Read the stored config of a run, and apply the overrides that a resumed run allows."""

import logging
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detectors.callbacks.checkpoint import LAST_CHECKPOINT_FILE
from detectors.config.compose import (
    CONFIG_DIRECTORY,
    flatten_config,
    override_config,
    parse_override_key,
    to_container,
)
from detectors.config.plan import CONFIG_FILE
from detectors.data import transforms
from detectors.engine.loggers import REMOTE_LOGGER_NAMES
from detectors.errors import ConfigError, WeightsError
from detectors.weights.download import resolve_existing_file
from detectors.weights.migrations import migrate_run_config
from detectors.weights.safe_pickle import read_torch_file

logger = logging.getLogger(__name__)
MUTABLE_KEY_PREFIXES = (
    "trainer.",
    "dataset.",
    "logger",
    "patience",
    "max_detections",
    "workers",
    "cache_gb",
    "unlabeled",
    "teacher",
)
REQUIRED_KEYS = frozenset({"model", "task", "recipe", "dataset", "trainer", "overrides"})
PER_INVOCATION_KEYS = "resume", "output", "launcher", "imports"
NON_INSTANTIATED_KEYS = (
    *("dataset", "weights", "cfg", "names", "unlabeled", "teacher"),
    *("resume", "output", "overrides"),
)
# Matches albumentations transforms, torch optimizers and registered models.
ALLOWED_TARGET_PATTERN = re.compile(r"(albumentations|torch\.optim)\.[A-Z]\w+|registered\.[\w.-]+")


def resolve_slurm_requeue(config: DictConfig) -> DictConfig:
    """Set `resume` to the job's own `last.ckpt` if Slurm requeued it with the same overrides."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" or not config.output:
        return config
    checkpoint_path = Path(config.output).expanduser() / LAST_CHECKPOINT_FILE
    config_path = checkpoint_path.with_name(CONFIG_FILE)
    if not (checkpoint_path.is_file() and config_path.is_file()):
        return config
    stored = set(_get_persistent_overrides(read_run_config(config_path)["overrides"]))
    current = set(_get_persistent_overrides(config.overrides))
    if current == stored or (config.resume and current <= stored):
        return override_config(config, {"resume": checkpoint_path})
    return config


def resolve_resume_config(config: DictConfig) -> DictConfig:
    """Return the config stored next to `config.resume`, with the overrides of `config` applied."""
    checkpoint_path = resolve_existing_file(config.resume, "resume")
    checkpoint = read_torch_file(checkpoint_path)
    if not isinstance(checkpoint, dict) or "optimizer_states" not in checkpoint:
        raise WeightsError(
            f"resume={checkpoint_path} has no optimizer state; resume from a run's last.ckpt, or "
            "start a new run from this file with weights="
        )
    config_path = resolve_existing_file(checkpoint_path.with_name(CONFIG_FILE), "resume")
    stored = read_run_config(config_path)
    if "logger" in map(parse_override_key, config.overrides):
        stored.pop("logger", None)  # it is replaced, so it need not be trusted
    _reject_untrusted_targets(stored, config, config_path)
    # Keys that an older run lacks keep their defaults.
    run_config = override_config(config, migrate_run_config(stored))

    updates: dict[str, Any] = dict.fromkeys(run_config.automatic, "auto")
    overrides = _get_persistent_overrides(config.overrides)
    new_overrides = [override for override in overrides if override not in run_config.overrides]
    for override in overrides:
        key = parse_override_key(override)
        value = to_container(OmegaConf.select(config, key))
        if key.startswith(MUTABLE_KEY_PREFIXES):
            updates[key] = value
        elif override in new_overrides and value != to_container(OmegaConf.select(run_config, key)):
            raise ConfigError(
                f"{key} cannot change in a resumed run; got {override}. Remove that override, or "
                f"start a new run with weights={checkpoint_path}"
            )
    updates |= {
        "resume": checkpoint_path,
        "imports": to_container(config.imports),  # never those of the stored config
        "output": config.output or checkpoint_path.parent,
        "overrides": [*run_config.overrides, *new_overrides],
        "trainer.num_sanity_val_steps": 0,
    }
    run_config = override_config(run_config, updates)
    _validate_epoch_count(run_config.trainer, checkpoint["epoch"] + 1)
    return run_config


def read_run_config(path: Path) -> dict[str, Any]:
    """Read a run's `config.yaml` as plain values. A file with an interpolation is rejected."""
    try:
        config = OmegaConf.load(path)
        for key, text in flatten_config(OmegaConf.to_container(config)):
            # Hydra resolves the nodes that it instantiates a second time, so there even an escaped
            # interpolation could execute code.
            may_be_escaped = key.partition(".")[0] in NON_INSTANTIATED_KEYS
            if re.search(r"(?<!\\)(\\\\)*\$\{" if may_be_escaped else r"\$\{", text):
                raise ValueError(f"{key} contains an interpolation")
        stored = to_container(config)
        missing_keys = REQUIRED_KEYS - stored.keys()
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, AttributeError) as error:
        raise WeightsError(f"{path} is invalid: {' '.join(str(error).split())[:160]}") from error
    if missing_keys:
        raise WeightsError(f"{path} is not a run's config: it lacks the key {min(missing_keys)!r}")
    return stored


def _validate_epoch_count(trainer: DictConfig, completed_epochs: int) -> None:
    """Raise if `trainer.max_epochs` is below `completed_epochs`, and warn if they are equal."""
    epochs = trainer.max_epochs
    if not isinstance(epochs, int) or epochs < completed_epochs:
        raise ConfigError(
            f"the run has completed {completed_epochs} epochs, so epochs (trainer.max_epochs) must "
            f"be at least that; got {epochs}. It counts from the start of the run."
        )
    if epochs == completed_epochs and trainer.max_steps == -1:
        logger.warning(
            "The run has completed its %d epochs; to train longer, add epochs=%d",
            epochs,
            2 * epochs,
        )


def _reject_untrusted_targets(stored: dict[str, Any], config: DictConfig, path: Path) -> None:
    """Raise `WeightsError` if the untrusted config `stored` has a `_target_` outside the allowlist.

    The allowlist has the targets in `conf/` and in the user's `config`, this package's transforms,
    and `ALLOWED_TARGET_PATTERN`. A logger that can upload the run must be in the user's `config`.
    """
    allowlist = _read_built_in_targets() - REMOTE_LOGGER_NAMES.keys()
    allowlist |= _list_targets(OmegaConf.to_container(config))
    allowlist |= {f"{transforms.__name__}.{name}" for name in transforms.__all__}
    for key, target in flatten_config(stored):
        is_allowed = target in allowlist or ALLOWED_TARGET_PATTERN.fullmatch(target)
        if key.endswith("_target_") and not is_allowed:
            raise WeightsError(
                f"{path}: _target_ {target!r} is not in the allowlist and was not instantiated. If "
                "you trust this file, pass the original overrides again together with resume=."
            )


@cache
def _read_built_in_targets() -> set[str]:
    files = CONFIG_DIRECTORY.glob("**/*.yaml")
    return _list_targets([yaml.safe_load(file.read_bytes()) for file in files])


def _list_targets(config: Any) -> set[str]:
    return {target for key, target in flatten_config(config) if key.endswith("_target_")}


def _get_persistent_overrides(overrides: Iterable[str]) -> list[str]:
    """Return the `overrides` that apply to the whole run, rather than to one invocation."""
    return [item for item in overrides if parse_override_key(item) not in PER_INVOCATION_KEYS]
