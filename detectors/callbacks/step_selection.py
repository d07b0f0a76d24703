"""The callback that gives a task the fastest `TrainingStep` that its run allows."""

import logging
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from detectors.callbacks.captured_step import CapturedStep
from detectors.callbacks.protocol import Task
from detectors.callbacks.step import CompiledStep, TrainingStep
from detectors.models.registry import is_built_in

logger = logging.getLogger(__name__)


class StepSelector(Callback):
    """Sets `task.step` at the start of training, and restores the eager step at the end."""

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        size_count = task.training_size_count
        # A replay overwrites the gradients, so they cannot be accumulated or reduced meanwhile.
        allows_graphs = (
            task.device.type == "cuda"
            and trainer.world_size == trainer.accumulate_grad_batches == 1
        )
        if not task.recipe.should_compile(task.device, task.schedule_state.step_count, size_count):
            if task.recipe.cuda_graph and allows_graphs and size_count == 1 and _can_capture(task):
                scaler = getattr(trainer.precision_plugin, "scaler", None)
                task.step = CapturedStep(task, trainer.optimizers[0], scaler)
        elif task.device.type == "mps":
            logger.warning("recipe.compile is not supported on mps; the step runs eagerly.")
        else:
            logger.info("Compiling the step, which takes a few minutes the first time.")
            torch.compiler.reset()  # or a sweep's earlier jobs would exhaust the recompile limit
            task.step = CompiledStep(task, cuda_graphs=allows_graphs and task.recipe.cuda_graph)

    def on_train_batch_start(self, trainer: Trainer, task: Task, *_: Any) -> None:
        # From here on, the BatchNorm momentum changes at every step.
        if trainer.global_step >= task.schedule_state.precise_bn_start_step:
            self.on_train_end(trainer, task)

    def on_train_end(self, trainer: Trainer, task: Task) -> None:
        if type(task.step) is not TrainingStep:
            task.step.close()
            task.step = TrainingStep(task)

    def on_exception(self, trainer: Trainer, task: Task, _: BaseException) -> None:
        self.on_train_end(trainer, task)


def _can_capture(task: Task) -> bool:
    """A replay runs no Python code, which a user's class or hook may depend on."""
    network = task.network
    has_module_hooks = any(
        x._forward_hooks or x._forward_pre_hooks or x._backward_hooks for x in network.modules()
    )
    has_hooks = has_module_hooks or any(x._backward_hooks for x in network.parameters())
    return (
        is_built_in(task)
        and is_built_in(network)
        and not (has_hooks or network.has_data_dependent_ops)
    )
