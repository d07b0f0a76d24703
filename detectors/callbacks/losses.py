"""Callbacks that log the loss terms, and stop a run that has diverged."""

from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from detectors.callbacks.protocol import Task
from detectors.errors import TrainingError

LOSS_CHECK_INTERVAL = 20  # reading a loss waits for the device


class LossLogger(Callback):
    """Logs each epoch's mean of every loss term and statistic, as `train/NAME`."""

    def on_train_epoch_start(self, *_: Any) -> None:
        self._rows: list[Tensor] = []

    def on_train_start(self, *_: Any) -> None:
        self._rows = []  # a run may be resumed within an epoch

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, *_: Any) -> None:
        self._names = list(outputs["logged"])
        self._rows.append(torch.stack(list(outputs["logged"].values())).detach())

    def on_train_epoch_end(self, trainer: Trainer, task: Task) -> None:
        if self._rows:
            means = torch.stack(self._rows).nan_to_num(posinf=torch.nan).nanmean(0)
            logged = zip(self._names, means, strict=True)
            task.log_dict({f"train/{name}": mean for name, mean in logged}, sync_dist=True)


class DivergenceGuard(Callback):
    """Stops the run before non-finite weights are evaluated or saved."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, *_: Any) -> None:
        self._losses.append(outputs["logged"]["loss"].detach().clone())
        if len(self._losses) >= LOSS_CHECK_INTERVAL:
            losses, self._losses = torch.stack(self._losses).cpu(), []
            if not losses.isfinite().any():
                raise _make_divergence_error("the loss", trainer)
            task.recent_loss = float(losses[losses.isfinite()].mean())

    def on_train_epoch_end(self, trainer: Trainer, task: Task) -> None:
        weights = [x for x in task.network.state_dict().values() if x.is_floating_point()]
        if not torch.nn.utils.get_total_norm(weights).isfinite():
            raise _make_divergence_error("a weight", trainer)

    def on_validation_start(self, trainer: Trainer, task: Task) -> None:
        self.on_train_epoch_end(trainer, task)


def _make_divergence_error(subject: str, trainer: Trainer) -> TrainingError:
    return TrainingError(
        f"{subject} is not finite in epoch {trainer.current_epoch + 1}, so training stops; earlier "
        "checkpoints are kept. Lower optimizer.lr, or try trainer.precision=32."
    )
