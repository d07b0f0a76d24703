"""Save `best.ckpt` and `last.ckpt` atomically, so that a killed run loses at most one epoch."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from detectors.callbacks.protocol import Task
from detectors.callbacks.validation import is_initial_validation
from detectors.output import OutputDirectory

BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE = "best.ckpt", "last.ckpt"
RESULT_FILES = "metrics.json", "val_predictions.jpg"  # a new checkpoint outdates them
RENAME_TIMEOUT_SECONDS = 10


class CheckpointCallback(Checkpoint):
    """Saves the training state after each epoch, and the weights after the best one.

    Unlike Lightning's `ModelCheckpoint`, it stores no local paths in the files.
    """

    state_key = "Checkpoints"  # stored in last.ckpt, so it must not follow the class name

    def __init__(self, output_directory: str | Path, monitor: str = "val/ap") -> None:
        self.output_directory, self.monitor = Path(output_directory), monitor
        self.best_score, self.best_step = -1.0, -1

    def on_validation_end(self, trainer: Trainer, task: Task) -> None:
        # The initial weights cannot detect a new class, however high their mean AP is.
        has_all_classes = task.network.weights_info.matched_class_fraction == 1
        if is_initial_validation(trainer) and has_all_classes and self._update_best_score(trainer):
            trainer.save_checkpoint(self.output_directory / BEST_CHECKPOINT_FILE, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        is_best = self._update_best_score(trainer)
        # last.ckpt first, because best.ckpt can be restored from it.
        trainer.save_checkpoint(self.output_directory / LAST_CHECKPOINT_FILE, weights_only=False)
        if is_best:
            trainer.save_checkpoint(self.output_directory / BEST_CHECKPOINT_FILE, weights_only=True)

    def on_save_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: Any) -> None:
        checkpoint["random_state"] = torch.get_rng_state()

    def on_load_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: Any) -> None:
        if "random_state" in checkpoint:
            torch.set_rng_state(checkpoint["random_state"])

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "best_step": self.best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.best_step = state_dict["best_score"], state_dict.get("best_step", -1)

    def _update_best_score(self, trainer: Trainer) -> bool:
        """Record the monitored metric if it is the best so far, and return whether it is."""
        # Until the metric is positive, the latest weights count as the best.
        score = float(trainer.callback_metrics.get(self.monitor, -1))
        if is_best := score > self.best_score or self.best_score <= 0:
            self.best_score, self.best_step = score, trainer.global_step
        return is_best


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint only after the new file is completely written."""

    def __init__(self, output_directory: OutputDirectory) -> None:
        super().__init__()
        self.output_directory = output_directory

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        output_directory, name = self.output_directory, Path(path).name
        if (
            name not in (BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE)
            or Path(path) != output_directory.path / name
        ):
            super().save_checkpoint(checkpoint, path, storage_options)  # another callback's file
            return
        with (
            output_directory.stage_files(timeout=RENAME_TIMEOUT_SECONDS) as staging_directory,
            (staging_directory / name).open("wb") as file,
        ):
            torch.save(checkpoint, file)
        output_directory.remove_files(RESULT_FILES)
