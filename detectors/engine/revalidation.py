"""Re-evaluate the checkpoints of a resumed run whose validation data has changed."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from detectors.callbacks.checkpoint import BEST_CHECKPOINT_FILE, CheckpointCallback
from detectors.datasets import Dataset
from detectors.datasets.image_hashes import compute_image_hashes
from detectors.engine.run_directory import strip_training_state
from detectors.weights.safe_pickle import read_torch_file

logger = logging.getLogger(__name__)


class RevalidationCallback(Callback):
    """Keep a resumed run from comparing new epochs with an AP that was measured on other data.

    Args:
        output_directory: the directory that holds `best.ckpt`.
        compute_ap: returns the AP of a checkpoint file on the current validation split.
    """

    def __init__(self, output_directory: Path, compute_ap: Callable[[Path], float]) -> None:
        self.best_path, self.compute_ap = output_directory / BEST_CHECKPOINT_FILE, compute_ap
        self.validation_hash: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"validation_hash": self.validation_hash}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.validation_hash = state_dict["validation_hash"]

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        previous_hash = self.validation_hash
        self.validation_hash = hash_validation_data(task.data.dataset, task.data.max_detections)
        if not trainer.ckpt_path or previous_hash == self.validation_hash:
            return
        best = self._select_best_checkpoint(trainer) if trainer.is_global_zero else (0.0, 0)
        best_ap, best_step = trainer.strategy.broadcast(best)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, CheckpointCallback):
                callback.best_score, callback.best_step = best_ap, best_step
        if early_stopping := trainer.early_stopping_callback:
            early_stopping.best_score, early_stopping.wait_count = torch.tensor(best_ap), 0

    def _select_best_checkpoint(self, trainer: Trainer) -> tuple[float, int]:
        """Keep the better of the best and the resumed weights; return their AP and step."""
        last_path = Path(str(trainer.ckpt_path))
        with torch.random.fork_rng(devices=[]):  # building a network consumes random numbers
            best_ap, last_ap = self.compute_ap(self.best_path), self.compute_ap(last_path)
        logger.info(
            "On the current validation data, %s has mAP %.3f and %s has mAP %.3f.",
            BEST_CHECKPOINT_FILE,
            best_ap,
            last_path.name,
            last_ap,
        )
        content = read_torch_file(last_path if last_ap > best_ap else self.best_path)
        if last_ap > best_ap:
            checkpoint_io = trainer.strategy.checkpoint_io
            checkpoint_io.save_checkpoint(strip_training_state(content), self.best_path)
        return max(best_ap, last_ap), content["global_step"]


def hash_validation_data(dataset: Dataset, max_detections: int | None) -> str:
    """Return a digest of all that validation AP depends on, other than the weights."""
    split = dataset.splits["val"]
    digest = hashlib.sha256(
        ascii([dataset.class_names, dataset.value_range, max_detections]).encode()
    )
    for array in (compute_image_hashes(split.paths), split.offsets, split.objects):
        digest.update(array.tobytes())
    for index in range(len(split)) if split.annotated_classes else ():
        digest.update(split.get_annotated_mask(index, dataset.class_names).tobytes())
    if dataset.unlabeled:  # agreement is measured on some of them
        digest.update(compute_image_hashes(dataset.unlabeled.paths).tobytes())
    return digest.hexdigest()
