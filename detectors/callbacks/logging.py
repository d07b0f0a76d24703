"""Callbacks that report on a run: metrics history, a sample batch and the progress bar."""

import csv
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from detectors.callbacks.protocol import Task
from detectors.callbacks.validation import is_initial_validation
from detectors.files import read_text
from detectors.output import OutputDirectory, get_fallback_name
from detectors.structures import Batch
from detectors.visualization.console import create_progress_bar, print_epoch
from detectors.visualization.draw import draw_batch, make_image_grid
from detectors.visualization.plots import plot_training_curves

HISTORY_FILE = "metrics.csv"


def read_history(directory: Path) -> list[dict[str, float]]:
    """Return the rows of `metrics.csv`, or of its fallback file if the run had to write that."""
    path = directory / get_fallback_name(HISTORY_FILE)
    text = read_text(path if path.is_file() else directory / HISTORY_FILE)
    rows = csv.DictReader(text.splitlines())
    return [{key: float(value) for key, value in row.items() if value} for row in rows]


class MetricsHistory(Checkpoint):
    """Writes and prints a row per epoch. The rows are stored in `last.ckpt`, for resuming.

    It subclasses `Checkpoint` because Lightning calls those last, after the task has logged.
    """

    state_key = "History"  # stored in last.ckpt, so it must not follow the class name

    def __init__(self, output_directory: OutputDirectory) -> None:
        self.output_directory = output_directory
        self.rows: list[dict[str, float]] = []
        self._epoch_start_time = self._last_step_end_time = self._learning_rate = 0.0
        self._image_count, self._validated = 0, False

    @property
    def totals(self) -> dict[str, float]:
        """The number of training epochs, and their total duration."""
        seconds = [row["seconds"] for row in self.rows if row["epoch"]]
        return {"epochs": len(seconds), "train_seconds": round(sum(seconds), 2)}

    def on_train_epoch_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._epoch_start_time, self._image_count, self._validated = time.perf_counter(), 0, False

    def on_train_batch_start(
        self, trainer: Trainer, task: Task, batch: Any, batch_index: int
    ) -> None:
        self._learning_rate = trainer.optimizers[0].param_groups[-1]["lr"]
        self._image_count += len(batch[0]) * trainer.world_size

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._last_step_end_time = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._validated = True
        if is_initial_validation(trainer):
            self._append_row(trainer, {"epoch": 0, **self._get_logged_metrics(trainer)})

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        row = {
            "epoch": trainer.current_epoch + 1,
            **self._get_logged_metrics(trainer),
            "lr": self._learning_rate,
            "images_per_second": self._image_count
            / (self._last_step_end_time - self._epoch_start_time),
            "seconds": time.perf_counter() - self._epoch_start_time,
        }
        if task.device.type == "cuda":
            row["peak_gpu_gb"] = torch.cuda.max_memory_reserved(task.device) / 1e9
        self._append_row(trainer, row)

    def on_train_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.is_global_zero and self.rows:
            self.output_directory.write_report(HISTORY_FILE, self._write_csv)
            self.output_directory.write_report(
                "curves.png", partial(plot_training_curves, self.rows)
            )

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def _get_logged_metrics(self, trainer: Trainer) -> dict[str, float]:
        metrics = trainer.callback_metrics.items()
        return {key: float(x) for key, x in metrics if self._validated or key[:4] != "val/"}

    def _append_row(self, trainer: Trainer, row: dict[str, float]) -> None:
        self.rows.append(row)
        if trainer.is_global_zero:
            self.output_directory.write_report(HISTORY_FILE, self._write_csv)
            print_epoch(row, trainer.max_epochs)

    def _write_csv(self, path: Path) -> None:
        columns = dict.fromkeys(key for row in reversed(self.rows) for key in row)
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(self.rows)


class BatchVisualizer(Callback):
    """Writes the first augmented batch, with its boxes, to `train_batch.jpg`."""

    def __init__(self, output_directory: OutputDirectory, class_names: Sequence[str]) -> None:
        self.output_directory, self.class_names = output_directory, class_names

    def on_train_batch_start(
        self, trainer: Trainer, task: Task, batch: Batch, batch_index: int
    ) -> None:
        if trainer.global_step == batch_index == 0 and trainer.is_global_zero:
            image = make_image_grid(draw_batch(batch, self.class_names))
            self.output_directory.write_report("train_batch.jpg", partial(image.save, quality=90))


class RunProgressBar(Callback):
    """One progress bar for the entire run, so that its time estimate includes validation."""

    def __init__(self) -> None:
        self._bar = create_progress_bar()

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        self._progress_task_id = self._bar.add_task(
            "Training", total=task.schedule_state.end_step, completed=trainer.global_step
        )
        if trainer.is_global_zero and not self._bar.disable:
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, task: Task, *_: Any) -> None:
        description = f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
        if task.recent_loss is not None:
            description += f"  loss {task.recent_loss:.4f}"
        self._bar.update(
            self._progress_task_id, completed=trainer.global_step, description=description
        )

    def on_train_end(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
