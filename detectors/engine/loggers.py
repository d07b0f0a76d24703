"""Build the Lightning loggers of a run, and send them its config and final results."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from pytorch_lightning.loggers.logger import DummyLogger

from detectors.callbacks.checkpoint import BEST_CHECKPOINT_FILE
from detectors.config.compose import to_container
from detectors.config.instantiate import instantiate_target
from detectors.config.plan import Plan
from detectors.engine.error_handling import is_main_process
from detectors.errors import ConfigError, validate_choice
from detectors.files import read_json

log = logging.getLogger(__name__)
# The loggers that can upload a run. Each has a config in conf/logger, a module and a package extra
# of this name.
REMOTE_LOGGER_NAMES = {
    "pytorch_lightning.loggers.MLFlowLogger": "mlflow",
    "pytorch_lightning.loggers.WandbLogger": "wandb",
}
DEFAULT_MLFLOW_URI = "sqlite:///mlflow.db"
IMAGE_FILES = "train_batch.jpg", "val_predictions.jpg", "curves.png"
EXCLUDED_PARAMETERS = "logger", "overrides"  # they may contain credentials
MAX_CLASS_NAME_LENGTH = 100


def build_loggers(plan: Plan) -> list[Logger]:
    """Instantiate the nodes under `plan.logger`, with defaults for the arguments that are null."""
    run_name = "/".join(Path(plan.output).parts[-2:])  # a sweep's job directory is only a number
    nodes = to_container(plan.logger)
    validate_choice("logger.log_checkpoint", nodes.pop("log_checkpoint", False), [True, False])
    loggers: list[Logger] = []
    for name, node in nodes.items():
        if not node:
            continue
        if not isinstance(node, dict) or "_target_" not in node:
            raise ConfigError(
                f"logger.{name} must be a Lightning logger's config, with a _target_; got {node!r}"
            )
        defaults = {"save_dir": plan.output}
        if extra := REMOTE_LOGGER_NAMES.get(node["_target_"]):
            if not find_spec(extra):
                raise ConfigError(
                    f'{extra} is not installed; in a checkout, run: pip install ".[{extra}]"'
                )
            if not is_main_process():  # concurrent clients would race to create MLflow's database
                loggers.append(DummyLogger())
                continue
            tracking_uri = os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_MLFLOW_URI
            defaults |= {"name": run_name, "run_name": run_name, "tracking_uri": tracking_uri}
        # Passed beside the node, as Hydra would interpolate a `${` in the output path.
        arguments = {key: defaults.get(key) for key, value in node.items() if value is None}
        with _wrap_logger_errors():
            loggers.append(instantiate_target(node, **arguments))
    return loggers


@contextmanager
def track_run(trainer: Trainer, plan: Plan) -> Iterator[None]:
    """Log the config on entry, and the results in `plan.output` on a normal exit.

    A W&B run is finished on exit, so that the next job gets its own, unless the caller started it.
    """
    has_active_wandb_run = getattr(sys.modules.get("wandb"), "run", None) is not None
    with ExitStack() as stack:
        for logger in trainer.loggers:
            with _wrap_logger_errors():
                logger.log_hyperparams(_get_parameters(plan))
            if isinstance(logger, WandbLogger) and not has_active_wandb_run:
                stack.push(partial(_finish_wandb_run, logger))
        yield
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):  # it would open a second event file
                continue
            try:
                _log_results(logger, plan, trainer.global_step)
            except Exception as error:  # the run is complete, so a failed upload must not fail it
                log.warning("%s did not receive the results: %s", type(logger).__name__, error)


def _finish_wandb_run(logger: WandbLogger, exception_type: type | None, *_: Any) -> None:
    logger.experiment.finish(exit_code=1 if exception_type else 0)


@contextmanager
def _wrap_logger_errors() -> Iterator[None]:
    """Raise a logger's exception, such as for a missing login, as a `ConfigError`."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"logger: {error}") from error


def _get_parameters(plan: Plan) -> dict[str, Any]:
    parameters = {key: x for key, x in plan.to_dict().items() if key not in EXCLUDED_PARAMETERS}
    # Class names are the keys of `dataset.rename`, and MLflow restricts the characters of keys.
    parameters["dataset"] = {
        key: str(value) if isinstance(value, dict | list) else value
        for key, value in parameters["dataset"].items()
    }
    return parameters


def _log_results(logger: Logger, plan: Plan, step: int) -> None:
    """Send the best checkpoint's metrics to `logger`, with the images if it stores files."""
    directory = Path(plan.output)
    logger.log_metrics(_flatten_metrics(read_json(directory / "metrics.json")), step)
    image_paths = [directory / name for name in IMAGE_FILES if (directory / name).is_file()]
    checkpoint_path = directory / BEST_CHECKPOINT_FILE
    _log_files(logger, image_paths, checkpoint_path if plan.logger.get("log_checkpoint") else None)
    logger.save()


def _flatten_metrics(report: dict[str, Any]) -> dict[str, float]:
    """Return the numbers of `metrics.json` as `best/SPLIT/METRIC`, with an AP per class."""
    metrics: dict[str, Any] = {}
    for split_name in ("val", "test"):
        split_metrics = report.get(split_name, {})
        metrics |= {f"best/{split_name}/{key}": x for key, x in split_metrics.items()}
        for index, (name, row) in enumerate(split_metrics.get("classes", {}).items()):
            # The index keeps keys unique when the characters that MLflow rejects are removed.
            class_key = f"{index}_" + re.sub(r"[^\w-]", "_", name)[:MAX_CLASS_NAME_LENGTH]
            metrics[f"best/{split_name}/class_ap/{class_key}"] = row["ap"]
    return {key: value for key, value in metrics.items() if isinstance(value, float)}


def _log_files(logger: Logger, image_paths: Sequence[Path], checkpoint_path: Path | None) -> None:
    if isinstance(logger, WandbLogger):
        for path in image_paths:
            logger.log_image(path.stem, [str(path)])
        if checkpoint_path:
            name = f"model-{logger.version}"
            logger.experiment.log_artifact(str(checkpoint_path), name=name, type="model")
    elif isinstance(logger, MLFlowLogger):
        for path in [*image_paths, checkpoint_path] if checkpoint_path else image_paths:
            logger.experiment.log_artifact(logger.run_id, str(path))
