"""Label the classes that are not annotated in a training image, before it is augmented."""

import copy
import random
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from detectors.data.datamodule import DetectionData
from detectors.data.tiles import count_samples_per_epoch
from detectors.datasets.torch_dataset import get_sample_source
from detectors.inference.predictor import Predictor
from detectors.models import DetectionNetwork
from detectors.ops.boxes import box_wh
from detectors.ops.padding import pack_targets, pad_boxes
from detectors.optim import ModelEMA
from detectors.preprocessing import Pixels
from detectors.structures import Batch, Detections
from detectors.tasks.model_labels import add_detections
from detectors.tasks.teacher import CONFIDENT_SCORE, Teacher, compute_enlarged_size
from detectors.weights.checkpoint import TrainedModel, deserialize_model, serialize_model
from detectors.weights.safe_pickle import read_torch_file

if TYPE_CHECKING:
    from detectors.tasks.base import DetectionTask

MAX_UNCERTAIN_COUNT = 10  # per image and teacher; padded boxes cost time in every step
EMA_DECAY = 0.999
ROUND_COUNT, MAX_ROUND_STEPS = 10, 10_000  # each round has its own snapshot of the average
WARMUP_ROUND_COUNT = 3  # in which all detections of the average are uncertain


class TeacherCallback(Callback):
    """Adds model-labelled boxes to training batches, for each image's unannotated classes.

    The classes that no fixed teacher supplies are labelled by an EMA of the trained network
    (Tarvainen and Valpola 2017), which sees the images without augmentation (Liu et al. 2021).

    Args:
        build_fixed_teachers: returns trained models on a device, for disjoint sets of classes.
        kept_labels: classes that count as unannotated in every training image.
        initial_model: stored in the checkpoint, for `read_initial_model`.
        frozen_rows: the values in the network's `class_rows` of outputs that are not trained.
    """

    state_key = "Teacher"  # stored in last.ckpt

    def __init__(
        self,
        build_fixed_teachers: Callable[[torch.device], list[Teacher]] | None = None,
        kept_labels: Sequence[int] = (),
        initial_model: TrainedModel | None = None,
        frozen_rows: Sequence[int] = (),
    ) -> None:
        self.build_fixed_teachers, self.kept_labels = build_fixed_teachers, list(kept_labels)
        self.initial_model, self.is_active = initial_model, False
        self.frozen_rows = list(frozen_rows)
        self._fixed_teachers: list[Teacher] = []
        self._ema_teacher: Teacher | None = None
        self._average: ModelEMA[Any] | None = None
        self._snapshot: dict[str, Tensor] | None = None  # of the average, at the round's start
        self._needs_warmup: bool | None = None
        self._stored_average: dict[str, Tensor] | None = None

    def on_train_start(self, trainer: Trainer, task: "DetectionTask[Any]") -> None:
        if not task.has_data_module:
            return
        dataset, tile = task.data.dataset, task.data.preprocessing.tile
        self._dataset, split = dataset, dataset.training_split
        is_partial = dataset.unlabeled or not split.annotated_classes.keys().isdisjoint(split.paths)
        self.is_active = bool(is_partial or self.kept_labels)
        # A teacher may have a larger input size, so it reads the files if the boxes fit.
        self._reads_files = not (
            tile or task.data.augmentation.per_image or get_sample_source(split)
        )
        self._sample_count = count_samples_per_epoch(split, tile)
        self._fixed_teachers = [
            self._adapt_teacher(teacher)
            for teacher in (self.build_fixed_teachers or (lambda _: []))(task.device)
        ]
        if self.initial_model and self.frozen_rows:
            layers = self.initial_model.network.class_rows()
            _freeze_output_rows(task.network, layers, self.frozen_rows, trainer.optimizers[0])
        supplied = [label for teacher in self._fixed_teachers for label in teacher.labels]
        self._ema_labels = np.setdiff1d(split.objects["label"], supplied).tolist()
        self._step, self._ema_teacher = trainer.global_step, None
        self._round_steps = min(task.schedule_state.end_step / ROUND_COUNT, MAX_ROUND_STEPS)
        if is_partial and self._ema_labels:
            if self._needs_warmup is None:
                self._needs_warmup = not _has_trained_classes(task)
            self._average = ModelEMA(task.network, EMA_DECAY).eval()
            if self._stored_average:
                self._average.network.load_state_dict(self._stored_average)
            self._average.bind_network(task.ema_network)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        task: "DetectionTask[Any]",
        outputs: Any,
        batch: Batch,
        batch_index: int,
    ) -> None:
        if self._average and trainer.global_step > self._step:  # not while gradients accumulate
            self._average.update(self._step)
            previous_round, self._step = self._round, trainer.global_step
            if self._round != previous_round:
                self._snapshot = self._ema_teacher = None

    def on_train_end(self, *_: Any) -> None:
        self.is_active, self._ema_teacher, self._fixed_teachers = False, None, []
        self._snapshot = None

    def state_dict(self) -> dict[str, Any]:
        state = {
            "average": self._average and self._average.network.state_dict(),
            "snapshot": self._snapshot,
            "needs_warmup": self._needs_warmup,
            "initial_model": self.initial_model and serialize_model(self.initial_model),
        }
        return {key: value for key, value in state.items() if value is not None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored_average, self._snapshot = state_dict.get("average"), state_dict.get("snapshot")
        self._needs_warmup = state_dict.get("needs_warmup")

    def label_batch(self, batch: Batch, task: "DetectionTask[Any]") -> Batch:
        """Return `batch`, whose targets are on the CPU, with the teachers' encoded boxes."""
        class_count = len(task.class_names)
        # An untrained average would mark the objects of unlabeled images as background. After its
        # warm-up, half of the batches stay annotated, or it would reinforce its own errors.
        lacks_teacher = self._dataset.unlabeled and self._needs_warmup and not self._fixed_teachers
        if lacks_teacher and (self._is_warming_up or random.Random(batch.seed).random() < 0.5):
            loader = cast("DataLoader[Batch]", task.trainer.train_dataloader)
            batch = loader.dataset[task.data.sample_annotated_batch(len(batch.indices), batch.seed)]
        masks = [self.get_unannotated_mask(x, task.data) for x in batch.indices.tolist()]
        image_boxes = [
            Detections(boxes[valid], torch.ones_like(boxes[valid, 0]), labels[valid])
            for boxes, labels, valid in zip(*batch.targets, strict=True)
        ]
        for teacher in self._list_teachers(task):
            rows = [row for row, mask in enumerate(masks) if mask[list(teacher.labels)].any()]
            for row, detections in zip(rows, self._detect_rows(teacher, batch, rows), strict=True):
                detections = detections.select(masks[row][detections.labels])
                count = int((detections.scores >= teacher.threshold).sum()) + MAX_UNCERTAIN_COUNT
                image_boxes[row] = add_detections(
                    image_boxes[row],
                    detections.select(slice(count)),
                    teacher.threshold,
                    class_count,
                )
        targets = pad_boxes([x.boxes for x in image_boxes], [x.labels for x in image_boxes])
        return batch._replace(targets=pack_targets(targets))

    def get_unannotated_mask(self, sample_index: int, data: DetectionData) -> Tensor:
        """Return which classes [C] are unannotated in a sample; none if it is blank."""
        mask = ~data.get_annotated_mask(sample_index)
        mask[self.kept_labels] = sample_index >= 0
        return mask

    @property
    def _round(self) -> int:
        return int(self._step / self._round_steps)

    @property
    def _is_warming_up(self) -> bool:
        return bool(self._needs_warmup) and self._round < WARMUP_ROUND_COUNT

    def _detect_rows(self, teacher: Teacher, batch: Batch, rows: list[int]) -> list[Detections]:
        """Return the detections of `teacher` in the images at `rows`, in the batch's pixels."""
        content_boxes, split = batch.content_boxes[rows], self._dataset.training_split
        paths: dict[int, str] = {}  # by offset in `rows`
        scales = torch.ones(len(rows), 2)
        for offset, index in enumerate(batch.indices[rows].tolist() if self._reads_files else ()):
            # Crowd and ignore regions are masked in the sample, but not in the file.
            if not (
                split.get_objects(index)["crowd"].any() or len(split.get_ignore_regions(index))
            ):
                paths[offset] = split.paths[index]
                scales[offset] = box_wh(content_boxes[offset]) / torch.tensor(
                    split.get_image_size(index)[::-1]
                )
        images = [paths.get(offset) or _crop_content(batch, row) for offset, row in enumerate(rows)]
        return [
            x._replace(boxes=x.boxes * scale.repeat(2) + content_box[:2].repeat(2))
            for x, scale, content_box in zip(
                teacher.detect(images), scales, content_boxes, strict=True
            )
        ]

    def _list_teachers(self, task: "DetectionTask[Any]") -> list[Teacher]:
        if not self._average:
            return self._fixed_teachers
        if not self._ema_teacher:
            network = copy.deepcopy(self._average.network)
            self._snapshot = self._snapshot or network.state_dict()
            network.load_state_dict(self._snapshot)
            model = task.trained_model()._replace(network=network)
            teacher = Teacher(
                Predictor.from_model(model, device=task.device, dtype=task.prediction_dtype),
                task.class_names,
                self._ema_labels,
                compute_enlarged_size(model),
                torch.inf if self._is_warming_up else CONFIDENT_SCORE,
            )
            self._ema_teacher = self._adapt_teacher(teacher)
        return [*self._fixed_teachers, self._ema_teacher]

    def _adapt_teacher(self, teacher: Teacher) -> Teacher:
        """Return `teacher` for the samples of a batch, which are already tiled, with a cache."""
        preprocessing = replace(teacher.predictor.preprocessing, tile=None, trim_to=None)
        predictor = replace(
            teacher.predictor, preprocessing=preprocessing, prefetch=False, is_thread_safe=False
        )
        return replace(teacher, predictor=predictor, cache_size=self._sample_count)


def read_initial_model(checkpoint_path: Path) -> TrainedModel | None:
    """Return the initial weights of the run in `checkpoint_path`, if they are a teacher in it."""
    state = read_torch_file(checkpoint_path)["callbacks"].get(TeacherCallback.state_key, {})
    entry = state.get("initial_model")
    return deserialize_model(entry, checkpoint_path) if entry else None


def _has_trained_classes(task: "DetectionTask[Any]") -> bool:
    """Return whether the initial weights have all classes, and a high AP50 on the dataset."""
    # The recipe blends with the initial weights only if their AP50 is high.
    is_blended = task.average is not None and task.average.start is not None
    return is_blended and task.network.weights_info.matched_class_fraction == 1


def _freeze_output_rows(
    network: DetectionNetwork, layers: Container[str], labels: Sequence[int], optimizer: Optimizer
) -> None:
    """Restore the rows of `labels` in the output `layers` after each step of `optimizer`."""
    copies = []
    for layer, _, tensor, row_labels in network.list_class_outputs():
        if layer in layers:
            rows = torch.isin(row_labels, torch.tensor(labels)).nonzero()[:, 0]
            copies.append((tensor, rows.to(tensor.device), tensor[rows]))

    def restore_rows(*_: Any) -> None:
        for parameter, rows, values in copies:
            parameter.index_copy_(0, rows, values)

    optimizer.register_step_post_hook(restore_rows)


def _crop_content(batch: Batch, row: int) -> Pixels:
    """Return the image at `row` of `batch` without its padding."""
    x1, y1, x2, y2 = batch.content_boxes[row].round().int().tolist()
    return batch.images[row, :, y1:y2, x1:x2].permute(1, 2, 0).contiguous().cpu().numpy()
