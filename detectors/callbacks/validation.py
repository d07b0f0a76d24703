"""Evaluation of a task in Lightning's validation, test and prediction loops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from detectors.callbacks.protocol import Task
from detectors.callbacks.weights import broadcast_state_dict
from detectors.data.collate import SampleBatch
from detectors.structures import Batch


class EvaluationOutput(NamedTuple):
    """The result of a task's `validation_step` or `test_step`."""

    predictions: list[Any]  # one per image, from `predict_batch`
    loss: Tensor | None = None


class ValidationCallback(Callback):
    """Logs the task's metrics as `val/NAME` or `test/NAME`, and validates in the last epoch.

    Attributes:
        predictor: In an evaluation or prediction loop, the result of the task's `build_predictor`.
        derive_metrics: Returns additional metrics, given the task and its own.
    """

    predictor: Any = None
    derive_metrics: Callable[[Any, dict[str, float]], dict[str, float]] | None = None

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        self._interval = trainer.check_val_every_n_epoch

    def on_train_batch_end(self, trainer: Trainer, task: Task, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step == trainer.max_steps
        is_last_epoch = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if is_last_epoch and self._interval:
            trainer.check_val_every_n_epoch = 1

    def on_train_end(self, trainer: Trainer, task: Task) -> None:
        trainer.check_val_every_n_epoch = self._interval

    def on_validation_epoch_start(self, trainer: Trainer, task: Task) -> None:
        broadcast_state_dict(trainer, task.ema_network)
        self.predictor = None
        self._predictions: dict[int, Any] = {}  # by image index
        self._losses: list[Tensor] = []
        self._batch_sizes: list[int] = []

    def on_validation_batch_end(
        self, trainer: Trainer, task: Task, outputs: Any, batch: Batch | SampleBatch, *_: Any
    ) -> None:
        predictions, loss = outputs
        if isinstance(batch, SampleBatch):
            indices = _compute_sample_indices(trainer, sum(self._batch_sizes), len(predictions))
        else:
            indices = batch.indices.tolist()
        for index, prediction in zip(indices, predictions, strict=True):
            if index >= 0:  # otherwise it is padding
                self._predictions[index] = prediction
        self._batch_sizes.append(len(predictions))
        if loss is not None:
            self._losses.append(loss * len(predictions))

    def on_validation_epoch_end(self, trainer: Trainer, task: Task) -> None:
        loss_sum = float(torch.stack(self._losses).sum()) if self._losses else 0.0
        shards: list[Any] = [(self._predictions, loss_sum, sum(self._batch_sizes))]
        self._predictions, self.predictor = {}, None
        if trainer.world_size > 1:
            local_shard, shards = shards[0], [None] * trainer.world_size
            torch.distributed.all_gather_object(shards, local_shard)
        predictions, loss_sums, image_counts = zip(*shards, strict=True)
        # Merged by index, so that an image on two ranks counts once.
        metrics = task.compute_metrics({k: v for shard in predictions for k, v in shard.items()})
        if self.derive_metrics:
            metrics = metrics | self.derive_metrics(task, metrics)
        if not trainer.testing:
            metrics = metrics | {"loss": sum(loss_sums) / max(sum(image_counts), 1)}
        prefix = "test" if trainer.testing else "val"
        task.log_dict({f"{prefix}/{name}": x for name, x in metrics.items()}, sync_dist=True)

    def on_predict_epoch_start(self, *_: Any) -> None:
        self.predictor = None

    on_predict_epoch_end = on_predict_epoch_start  # type: ignore[assignment]
    on_test_epoch_start = on_validation_epoch_start  # type: ignore[assignment]
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end  # type: ignore[assignment]

    def get_predictor(self, task: Task) -> Any:
        """Return `predictor`. It is built at the first batch, which may decide the image size."""
        if self.predictor is None:
            self.predictor = task.build_predictor()
        return self.predictor


def _compute_sample_indices(trainer: Trainer, start: int, count: int) -> list[int]:
    """Return indices that are unique across ranks for `count` samples from position `start`.

    The samples that `DistributedSampler` repeats to make the shards equal get -1.
    """
    loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if isinstance(loader, list | tuple):
        loader = loader[0]
    sampler: Any = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    limit = len(sampler.dataset) if isinstance(sampler, DistributedSampler) else float("inf")  # type: ignore[arg-type]
    indices = (x * trainer.world_size + trainer.global_rank for x in range(start, start + count))
    return [index if index < limit else -1 for index in indices]


def is_initial_validation(trainer: Trainer) -> bool:
    """Return whether `trainer` is evaluating the initial weights on the full validation split."""
    is_full_split = trainer.num_sanity_val_steps == float("inf")
    return trainer.sanity_checking and is_full_split and trainer.global_step == 0
