"""Callbacks that update the EMA weights and the BatchNorm running stats."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

from detectors.callbacks.protocol import Task
from detectors.layers.batch_norm import initialize_running_stats
from detectors.structures import Batch


class EMACallback(Callback):
    """Updates `task.average`, a submodule of the task that is moved and saved with it."""

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        self._step = trainer.global_step
        if task.average:
            task.average.bind_network(task.network)

    def on_train_batch_end(self, trainer: Trainer, task: Task, *_: Any) -> None:
        if task.average and trainer.global_step > self._step:  # not while gradients accumulate
            task.average.update(self._step)
            self._step = trainer.global_step


class FreezeBatchNorm(Callback):
    """Keeps the recipe's frozen layers in eval mode, so that their running stats stay fixed."""

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        self._layers = task.recipe.get_eval_mode_layers(task.network)

    def on_train_batch_start(
        self, trainer: Trainer, task: Task, batch: Batch, batch_index: int
    ) -> None:
        lacked_running_stats = task.network.weights_info.lacks_running_stats
        freeze_running_stats(task, self._layers, batch.images)
        if lacked_running_stats:
            broadcast_state_dict(trainer, task.network)


class PreciseBN(Callback):
    """Re-estimates BatchNorm running stats during the last `recipe.settling_steps` steps.

    The learning rate is 0 in those steps. The momentum is 1 / (n + 1) at the n-th of them, so
    the running stats become a cumulative average.
    """

    def __init__(self) -> None:
        self._momenta: dict[nn.BatchNorm2d | nn.SyncBatchNorm, float | None] = {}

    def on_train_batch_start(self, trainer: Trainer, task: Task, *_: Any) -> None:
        step_count = trainer.global_step - task.schedule_state.precise_bn_start_step
        for layer in task.network.modules() if step_count >= 0 else ():
            if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
                self._momenta.setdefault(layer, layer.momentum)
                layer.momentum = 1 / (step_count + 1)

    def on_train_end(self, *_: Any) -> None:
        for layer, momentum in self._momenta.items():
            layer.momentum = momentum


def freeze_running_stats(task: Task, layers: Sequence[nn.Module], images: Tensor) -> None:
    """Put `layers` in eval mode, first estimating running stats on `images` if there are none."""
    network = task.network
    if network.weights_info.lacks_running_stats:
        initialize_running_stats(network, network.prepare_input(images))
        network.update_weights_info(lacks_running_stats=False)
        task.ema_network.update_weights_info(lacks_running_stats=False)
    for layer in layers:
        if layer.training:
            layer.eval()


def broadcast_state_dict(trainer: Trainer, network: nn.Module) -> None:
    """Copy rank 0's weights and running stats, which are the ones saved, to all ranks."""
    if trainer.world_size > 1:
        for tensor in network.state_dict().values():
            torch.distributed.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)
