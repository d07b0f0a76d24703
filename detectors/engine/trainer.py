"""Build Lightning's Trainer from a plan, and fit the task with it."""

import logging
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, Timer
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from detectors.callbacks.checkpoint import (
    LAST_CHECKPOINT_FILE,
    AtomicCheckpointIO,
    CheckpointCallback,
)
from detectors.callbacks.logging import BatchVisualizer, MetricsHistory, RunProgressBar
from detectors.config.compose import parse_override_key, to_container
from detectors.config.instantiate import instantiate_recursive, instantiate_target
from detectors.config.plan import Plan
from detectors.engine.error_handling import is_main_process
from detectors.engine.loggers import REMOTE_LOGGER_NAMES, build_loggers, track_run
from detectors.engine.planner import TrainingSetup
from detectors.engine.run_directory import COMMAND, initialize_run_directory, open_run_directory
from detectors.errors import ConfigError, validate_int
from detectors.output import OutputDirectory
from detectors.tasks import DetectionTask
from detectors.tasks.model_labels import list_label_names
from detectors.visualization.console import console

# Warnings about deliberate choices, such as the worker count, log interval and memory format.
IGNORED_WARNINGS_PATTERN = (
    ".*(many workers|logging interval|LeafSpec|in eval mode|no logger configured|Grad strides|"
    "callbacks used to create the checkpoint|Early stopping conditioned)"
)


class PerInvocationTimer(Timer):
    """Apply `trainer.max_time` to each invocation, so that a run that it stopped can resume."""

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        """Skip the initial check, so that any limit allows one step and writes a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {}


@contextmanager
def fit_task(
    setup: TrainingSetup, monitor: str, callbacks: Sequence[Callback] = ()
) -> Iterator[MetricsHistory | None]:
    """Train, then yield the history while its output directory is still locked.

    The directory is created only after the config is validated. Ranks other than 0 yield None.

    Args:
        setup: the plan, task and data module.
        monitor: the logged metric that selects `best.ckpt` and drives early stopping.
        callbacks: additional callbacks for the Trainer.
    """
    plan, task, data = setup.plan, setup.task, setup.data
    path = Path(plan.output)
    if is_main_process():
        output_directory = open_run_directory(path, plan.resume)
    else:
        output_directory = OutputDirectory(path, COMMAND)
    history = MetricsHistory(output_directory)
    visualizer = BatchVisualizer(output_directory, list_label_names(data.class_names))
    with ExitStack() as stack:
        stack.enter_context(_isolate_lightning())
        trainer = build_trainer(plan, task, [visualizer, history, *callbacks], monitor)
        trainer.strategy.checkpoint_io = AtomicCheckpointIO(output_directory)
        task.recipe.build_optimizers(task.network, steps=1)  # validates the optimizer's arguments
        if trainer.is_global_zero:
            stack.enter_context(output_directory.lock())
            initialize_run_directory(output_directory, plan, data.dataset)
            stack.enter_context(track_run(trainer, plan))
        parameter_count = sum(parameter.numel() for parameter in task.parameters())
        model_summary = f"Model: {task.network.display_name}, {parameter_count:,} parameters"
        if trainer.world_size > 1:
            model_summary += f", in each of {trainer.world_size} processes"
        console.print(f"{model_summary}\n{plan}\nOutput: {path}")
        try:
            trainer.fit(task, data, ckpt_path=plan.resume, weights_only=True)
        except SystemExit:  # Lightning raises it for SIGINT and SIGTERM
            if resume_hint := _format_resume_hint(plan):
                console.print(f"Stopped. {resume_hint}")
            raise
        if history.totals["epochs"] < plan.trainer.max_epochs:
            _print_stop_reason(trainer, plan, monitor)
        yield history if trainer.is_global_zero else None


def build_trainer(
    plan: Plan, task: DetectionTask[Any], callbacks: Sequence[Callback], monitor: str
) -> Trainer:
    """Instantiate `plan.trainer` with `callbacks`, and those that the plan's other keys imply."""
    config, path = plan.trainer, Path(plan.output)
    callbacks = [*callbacks, *instantiate_recursive(config.get("callbacks") or [])]
    if plan.patience is not None:
        validate_int("patience", plan.patience)
        early_stopping = EarlyStopping(
            monitor,
            patience=plan.patience,
            mode="max",
            strict=False,
            check_on_train_epoch_end=False,
        )
        callbacks.append(early_stopping)
    if config.max_time is not None:
        callbacks.append(_build_timer(to_container(config.max_time)))
    if config.enable_progress_bar:
        callbacks.append(RunProgressBar())
    has_static_shapes = not (plan.multi_scale or task.network.has_data_dependent_ops)
    default_benchmark = has_static_shapes and not config.deterministic
    arguments: dict[str, Any] = {
        "default_root_dir": config.get("default_root_dir") or path,
        "callbacks": [*callbacks, CheckpointCallback(path, monitor)],
        "max_time": None,
        "enable_progress_bar": False,
        # With None, Lightning would inherit these two global flags from the calling process.
        "deterministic": config.deterministic or False,
        "benchmark": default_benchmark if config.benchmark is None else config.benchmark,
    }
    if not config.logger:
        arguments["logger"] = build_loggers(plan) or False
    device_count = config.devices if isinstance(config.devices, int) else len(config.devices)
    is_distributed = device_count * config.num_nodes > 1
    if is_distributed and config.strategy in ("auto", "ddp") and task.has_unused_parameters:
        arguments["strategy"] = "ddp_find_unused_parameters_true"
    try:
        return instantiate_target(config, **arguments)
    except Exception as error:  # Lightning raises several exception types for invalid arguments
        raise ConfigError(f"trainer: {error}") from error


@contextmanager
def _isolate_lightning() -> Iterator[None]:
    """Silence Lightning's notices; on exit, restore them and the torch flags that it sets."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", IGNORED_WARNINGS_PATTERN)
        for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        yield


def _build_timer(duration: Any) -> PerInvocationTimer:
    try:
        return PerInvocationTimer(duration if isinstance(duration, dict) else str(duration))
    except (MisconfigurationException, TypeError) as error:
        raise ConfigError(
            "trainer.max_time must be days:hours:minutes:seconds, such as 00:02:00:00 for two "
            f"hours; got {duration}"
        ) from error


def _format_resume_hint(plan: Plan) -> str:
    """Return the sentence with the resume command, or "" if the run cannot be resumed."""
    checkpoint_path = Path(plan.output, LAST_CHECKPOINT_FILE)
    if plan.task is None or not checkpoint_path.exists():
        return ""
    # A stored config can neither import code nor upload, so those overrides are repeated.
    has_remote_logger = any(name in plan.logger for name in REMOTE_LOGGER_NAMES.values())
    prefixes = ("imports", "logger") if has_remote_logger else ("imports",)
    repeated = [x for x in plan.overrides if parse_override_key(x).startswith(prefixes)]
    return f"To resume: detectors train {shlex.join([f'resume={checkpoint_path}', *repeated])}"


def _print_stop_reason(trainer: Trainer, plan: Plan, monitor: str) -> None:
    """Print whether `trainer.max_time` or early stopping ended the run."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    timers = [callback for callback in callbacks if isinstance(callback, PerInvocationTimer)]
    if timers and (timers[0].time_remaining() or 0) <= 0:
        console.print(f"Stopped at trainer.max_time. {_format_resume_hint(plan)}")
    elif getattr(trainer.early_stopping_callback, "wait_count", 0) >= (plan.patience or 1):
        console.print(f"Stopped early: {monitor} did not improve within patience={plan.patience}.")
