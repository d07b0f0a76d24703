"""The step range of the learning rate schedule, also when a resumed run changes its length."""

import math
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer


class ScheduleState(Callback):
    """Holds the step range of the current schedule, and stores it in checkpoints.

    The weights are updated from `start_step` to `precise_bn_start_step`, and `PreciseBN` runs
    from there to `end_step`. A run that is extended after its learning rate has decayed to zero
    gets a new schedule for the added epochs.
    """

    def __init__(self) -> None:
        self.start_step = 0
        self.precise_bn_start_step = self.end_step = math.inf
        self._resumed_step = self._resumed_epochs = 0

    @property
    def step_count(self) -> float:
        """The number of steps that the schedule spans."""
        return self.end_step - self.start_step

    def compute_step_range(
        self, trainer: Trainer, count_update_steps: Callable[[float], float]
    ) -> None:
        """Set the step range from the limits of `trainer`.

        Args:
            count_update_steps: returns how many of a schedule's steps update the weights.
        """
        end, step = trainer.estimated_stepping_batches, self._resumed_step
        if self._resumed_epochs and (epochs := trainer.max_epochs or 0) > 0:
            # Earlier epochs may have been truncated, or run on another number of devices.
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            end = step + per_epoch * (epochs - self._resumed_epochs)
            end = min(end, trainer.max_steps) if trainer.max_steps >= 0 else end
        update_count = count_update_steps(min(end, self.end_step) - self.start_step)
        has_decayed = step >= self.start_step + update_count
        if has_decayed and end != self.end_step and 0 < step < end:
            self.start_step = step
        self.end_step = end
        self.precise_bn_start_step = self.start_step + count_update_steps(self.step_count)

    def on_fit_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._max_steps = trainer.max_steps
        if self._resumed_epochs:  # with max_steps set, Lightning would re-enter the finished epoch
            trainer.fit_loop.epoch_loop.max_steps = -1

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps
        for config in trainer.lr_scheduler_configs if trainer.global_step else ():
            # The restored learning rate belongs to the previous schedule.
            schedule: Any = config.scheduler
            schedule.last_epoch = trainer.global_step - self.start_step - 1
            schedule.step()

    def on_save_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["timeline"] = [self.start_step, self.end_step]

    def on_load_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumed_step = checkpoint["global_step"]
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
        self._resumed_epochs = epochs if epochs > checkpoint["epoch"] else 0  # 0 within an epoch
        self.start_step, self.end_step = checkpoint["timeline"]
