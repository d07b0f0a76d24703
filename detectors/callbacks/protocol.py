"""The interface of a task that the callbacks use. `DetectionTask` implements it."""

from typing import Any, Protocol

import torch
from torch import nn

from detectors.callbacks.schedule import ScheduleState
from detectors.callbacks.step import StepTask, TrainingStep
from detectors.models import DetectionNetwork
from detectors.optim import ModelEMA


class TaskRecipe(Protocol):
    """The members of `Recipe` that the callbacks use."""

    @property
    def cuda_graph(self) -> bool: ...
    def should_compile(self, device: torch.device, step_count: float, size_count: int) -> bool: ...
    def get_eval_mode_layers(self, network: DetectionNetwork) -> list[nn.Module]: ...


class Task(StepTask, Protocol):
    """The second argument of a callback's hooks."""

    step: TrainingStep
    schedule_state: ScheduleState
    recent_loss: float | None

    @property
    def recipe(self) -> TaskRecipe: ...
    @property
    def training_size_count(self) -> int: ...
    @property
    def average(self) -> ModelEMA[Any] | None: ...
    @property
    def ema_network(self) -> DetectionNetwork: ...
    def build_predictor(self) -> Any: ...
    def compute_metrics(self, outputs: dict[int, Any], /) -> dict[str, float]: ...
    def log_dict(self, dictionary: Any, *, sync_dist: bool = False) -> None: ...
