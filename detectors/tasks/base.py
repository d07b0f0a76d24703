"""The base class of all tasks: the training step, and its interface to Lightning."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn

from detectors.callbacks.losses import DivergenceGuard, LossLogger
from detectors.callbacks.schedule import ScheduleState
from detectors.callbacks.step import TrainingStep
from detectors.callbacks.step_selection import StepSelector
from detectors.callbacks.validation import EvaluationOutput, ValidationCallback
from detectors.callbacks.weights import (
    EMACallback,
    FreezeBatchNorm,
    PreciseBN,
    freeze_running_stats,
)
from detectors.data.collate import SampleBatch, SampleDetections, build_split, unpack_batch
from detectors.data.datamodule import DetectionData
from detectors.datasets.training_images import NO_TRAINING, UNKNOWN_TRAINING, TrainingImages
from detectors.errors import ConfigError
from detectors.evaluation.coco import Metrics, compute_coco_metrics, get_eval_postprocess_config
from detectors.hardware import DTYPES
from detectors.inference.predictor import Predictor
from detectors.models import DetectionNetwork
from detectors.models.registry import is_built_in
from detectors.ops.nms import EVAL_POSTPROCESS
from detectors.ops.padding import masked_mean, sanitize_padding
from detectors.optim import ModelEMA
from detectors.preprocessing import Preprocessing
from detectors.structures import Batch, Targets
from detectors.system import configure_malloc
from detectors.tasks.assignment import (
    DEFAULT_ANCHOR_RATIO,
    AssignmentSpec,
    StageAssignment,
    convert_matcher_result,
)
from detectors.tasks.fine_tuning import RunLimits, get_fine_tuning_fields, resolve_recipe
from detectors.tasks.inputs import TaskInputs
from detectors.tasks.model_labels import decode_targets
from detectors.tasks.recipe import Recipe
from detectors.tasks.serialization import (
    TASK_ENTRY_KEY,
    read_task_checkpoint,
    record_arguments,
    serialize_arguments,
)
from detectors.tasks.teacher_callback import TeacherCallback
from detectors.weights.checkpoint import (
    DETECTOR_ENTRY_KEY,
    TrainedModel,
    read_training_images,
    serialize_model,
)
from detectors.weights.migrations import migrate_from_version_1, migrate_training_state

Network = TypeVar("Network", bound=DetectionNetwork)
LossDict = dict[str, Tensor]  # named scalars


class DetectionTask(LightningModule, Generic[Network]):
    """A network with its target assignment and loss.

    A subclass implements `assign`, `loss` and `statistics` without host synchronization. The
    callbacks of `configure_callbacks` do the rest of a run.

    Args:
        class_names: by label; by default those of the `DetectionData`, or "0", "1" and so on.
        image_size: the size to which the samples of an ordinary DataLoader are letterboxed. By
            default it is the largest image size in the first batch, at most the network's default.
    """

    has_unused_parameters = False  # DDP's `find_unused_parameters`
    constructor_arguments: Mapping[str, Any] = {}  # except the network; see `record_arguments`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__init__ = record_arguments(cls.__init__)  # type: ignore[method-assign]

    def __init__(
        self,
        network: Network,
        recipe: Recipe | None = None,
        *,
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.inputs = TaskInputs(network, class_names, image_size)
        self._raw_output: Any = None
        self.network = network.to(memory_format=torch.channels_last)
        self.recipe = recipe or Recipe()
        self._auto_fields = [
            key for key, x in get_fine_tuning_fields(self.recipe).items() if x == "auto"
        ]
        nn.ModuleList(self.recipe.get_frozen_layers(network)).requires_grad_(False)
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise ConfigError(
                f"freeze={self.recipe.freeze} leaves nothing to train; name fewer layers"
            )
        self._loaded_version_1 = False
        self._prepared_data: DetectionData | None = None
        self.gains: dict[str, float] = {}  # by loss term
        self.average: ModelEMA[Network] | None = None
        self.step = TrainingStep(self)
        self.recent_loss: float | None = None
        self.schedule_state, self.validation = ScheduleState(), ValidationCallback()
        self.teacher = TeacherCallback()
        self.metrics_by_step: dict[int, Metrics] = {}  # only the latest of `compute_metrics`

    def assign(self, output: Any, targets: Targets) -> Any:
        """Match the priors in `output` to the ground-truth boxes in `targets`."""
        raise NotImplementedError

    def loss(self, output: Any, targets: Targets, matches: Any) -> LossDict:
        """Return the weighted loss terms, whose sum is minimized."""
        raise NotImplementedError

    def statistics(self, output: Any, matches: Any) -> LossDict:
        """Return scalars to log, such as those of `compute_train_metrics`."""
        raise NotImplementedError

    def ignore_uncertain(self, output: Any, matches: Any, uncertain: Targets) -> tuple[Any, Any]:
        """Return `output` and `matches` without negatives on a teacher's `uncertain` detections."""
        return output, matches

    def describe_assignment(self) -> AssignmentSpec:
        """Return the properties of `assign` that `explain` needs."""
        return AssignmentSpec(max_anchor_ratio=getattr(self, "anchor_ratio", DEFAULT_ANCHOR_RATIO))

    def extract_stage_assignments(
        self, output: Any, matches: Any, image_index: int
    ) -> list[StageAssignment]:
        """Convert the `matches` of one image for `explain`, with one record per head or stage."""
        return [convert_matcher_result(output, matches, image_index)]

    def adapt_to_data(self, data: DetectionData) -> None:
        """Adapt the network to the training split of `data`, such as by fitting its anchors."""

    def apply_loss_weights(self, **terms: Tensor) -> LossDict:
        """Multiply each of the loss `terms` by its entry in `gains`."""
        return {name: self.gains[name] * term for name, term in terms.items()}

    def forward(self, images: Tensor, proposals: Targets | None = None) -> Any:
        """Return the input of `assign` for uint8 or 0..1 `images` [B, 3, H, W]."""
        return self.network(self.network.prepare_input(images))

    def convert_raw_output(self, raw_output: Any, images: Tensor) -> Any:
        """Return the result of `forward`, given the network's inference output on `images`."""
        return raw_output

    def forward_roi_head(self, output: Any, matches: Any) -> Any:
        """Return the input of `loss`. A two-stage network runs on the sampled regions here."""
        return output

    def compute_losses(self, output: Any, targets: Targets) -> tuple[LossDict, LossDict]:
        """Return the loss terms and the statistics of `output`, the result of `forward`."""
        uncertain = None
        if self.teacher.is_active:
            targets, uncertain = decode_targets(targets, self.network.num_classes)
        targets = sanitize_padding(targets)
        with _disable_autocast(self.device), torch.no_grad():
            matches = self.assign(output, targets)
        if uncertain:
            output, matches = self.ignore_uncertain(output, matches, sanitize_padding(uncertain))
        output = self.forward_roi_head(output, matches)
        with _disable_autocast(self.device):
            with torch.no_grad():
                statistics = self.statistics(output, matches)
            return self.loss(output, targets, matches), statistics

    def run_train_step(
        self, images: Tensor, targets: Targets, proposals: Targets | None = None
    ) -> tuple[LossDict, LossDict]:
        """Run `forward` and `compute_losses`."""
        return self.compute_losses(self(images, proposals), targets)

    def compute_loss_dict(
        self, images: Sequence[Any] | Tensor, targets: Sequence[Mapping[str, Any]]
    ) -> LossDict:
        """Return the weighted loss terms of a batch, for a training loop without Lightning.

        Args:
            images: PIL images, arrays or tensors of any size, uint8 or in 0..1.
            targets: for each image, "boxes" [N, 4] as xyxy pixels and "labels" [N].
        """
        batch, network = self.inputs.convert_samples(images, targets), self.network
        device = next(network.parameters()).device
        pixels = batch.images.to(device)
        if self.training:
            freeze_running_stats(self, self.recipe.get_eval_mode_layers(network), pixels)
            if (record := network.weights_info.training_images) is None or record.is_complete:
                self._record_training_images(UNKNOWN_TRAINING)
        return self.run_train_step(pixels, batch.targets.to(device))[0]

    def build_predictor(self) -> Any:
        """Return the first argument of `predict_batch`, once per evaluation loop.

        It has the same backend as `Detector`, so that a checkpoint reproduces its logged AP.
        """
        # A user's task or network may need outputs that the fused network no longer has.
        reuses_output = is_built_in(self) and is_built_in(self.network)
        is_validation = not (self.trainer.testing or self.trainer.predicting)
        return Predictor.from_model(
            self.trained_model(),
            device=self.device,
            dtype=self.prediction_dtype,
            on_output=self.store_raw_output if reuses_output and is_validation else None,
        )

    def store_raw_output(self, raw_output: Any) -> None:
        """Keep the predictor's `raw_output`, from which `validation_step` computes the loss."""
        self._raw_output = raw_output

    def predict_batch(self, predictor: Any, batch: Batch | SampleBatch) -> list[Any]:
        """Return the input of `compute_metrics` for each image of `batch`."""
        if isinstance(batch, SampleBatch):
            config = get_eval_postprocess_config(build_split(batch.objects))
            detections = batch.restore_detections(predictor.detect(batch.images, config))
            return list(map(SampleDetections, detections, batch.objects))
        max_detections = (
            self.data.max_detections
            or get_eval_postprocess_config(self.data.evaluation_split).max_detections
        )
        config = replace(EVAL_POSTPROCESS, max_detections=max_detections)
        return predictor.detect(batch.images, config)

    def compute_metrics(self, validation_outputs: dict[int, Any]) -> dict[str, float]:
        """Return "ap" and "ap50" from the results of `predict_batch`, by image index."""
        outputs = [validation_outputs[index] for index in sorted(validation_outputs)]
        if outputs and isinstance(outputs[0], SampleDetections):
            split, max_detections = build_split([output.objects for output in outputs]), None
            detections = {index: output.detections for index, output in enumerate(outputs)}
        else:
            split, max_detections = self.data.evaluation_split, self.data.max_detections
            iou = EVAL_POSTPROCESS.resolve_iou_threshold(self.network.nms_iou)
            detections = self.data.restore_detections(validation_outputs, iou=iou)
        metrics = compute_coco_metrics(split, self.class_names, detections, max_detections)
        self.metrics_by_step = {self.global_step: metrics}
        return {"ap": metrics.ap, "ap50": metrics.ap50}

    def trained_model(self) -> TrainedModel:
        """Return the evaluated network with its class names and preprocessing, for `Detector`."""
        preprocessing = self.inputs.build_inference_preprocessing()
        return TrainedModel(self.ema_network, self.class_names, preprocessing)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **kwargs: Any
    ) -> Self:
        """Rebuild a task from a checkpoint, with the weights that were validated.

        Args:
            map_location: the device of the task; by default the CPU.
            kwargs: constructor arguments that replace the stored ones. With `network`, this is
                Lightning's method, which loads the state dict into that network.
        """
        if "network" in kwargs:
            return super().load_from_checkpoint(checkpoint_path, map_location, **kwargs)
        model, arguments = read_task_checkpoint(cls, checkpoint_path, kwargs)
        task = cls(cast(Network, model.network), **arguments)
        task.inputs.restore_values(model.class_names, model.preprocessing)
        return task.to(map_location or "cpu")

    @property
    def class_names(self) -> list[str]:
        """The name of each label."""
        return self.inputs.class_names

    @property
    def has_data_module(self) -> bool:
        """Whether the Trainer was given a `DetectionData`, and not ordinary DataLoaders."""
        return isinstance(getattr(self._trainer, "datamodule", None), DetectionData)

    @property
    def data(self) -> DetectionData:
        """The `DetectionData` of the Trainer."""
        if not self.has_data_module:
            raise ConfigError(
                "expected a DetectionData, as in trainer.fit(task, data); got only its loaders"
            )
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def training_size_count(self) -> int:
        """The number of input sizes in training."""
        return len(self.data.training_sizes) if self.has_data_module else 1

    @property
    def ema_network(self) -> Network:
        """The network that is validated and saved: the EMA, or without one `network`."""
        return self.average.network if self.average else self.network

    @property
    def prediction_dtype(self) -> torch.dtype:
        """The dtype of the predictor, which follows the Trainer's precision."""
        return DTYPES.get(self.trainer.precision, torch.float32)

    def validate_run(self, data: DetectionData, process_count: int) -> None:
        """Raise `ConfigError` if the task cannot be trained on `data`."""
        self.inputs.validate_data(data)

    def prepare_training(
        self, data: DetectionData, limits: RunLimits, world_size: int, device: torch.device
    ) -> None:
        """Adapt the network to `data`, then resolve the "auto" fields of the recipe.

        `setup` calls this unless the caller already has, to know the result before `Trainer.fit`.

        Args:
            device: where the initial weights are evaluated.
        """
        self.adapt_to_data(data)
        self.recipe = resolve_recipe(self.recipe, self.network, data, limits, world_size, device)
        self._prepared_data = data

    def setup(self, stage: str) -> None:
        trainer, strategy = self.trainer, self.trainer.strategy
        configure_malloc()
        if self.has_data_module:
            self.validate_run(self.data, trainer.world_size)
            self.inputs.bind_data(self.data)
        if stage == "fit":
            limits = trainer, trainer.world_size, strategy.root_device
            if not self.has_data_module:
                if self.constructor_arguments.get("fit_anchors") is True:
                    raise ConfigError(
                        "fit_anchors=True needs the boxes of a DetectionData; got a DataLoader"
                    )
                self.recipe = resolve_recipe(self.recipe, self.network, None, *limits)
            elif self._prepared_data is not self.data:
                self.prepare_training(self.data, *limits)
            rank_zero_fields = strategy.broadcast(get_fine_tuning_fields(self.recipe))
            self.recipe = replace(self.recipe, **rank_zero_fields)
        self.average = self.average or self.recipe.build_ema(self.network)

    def configure_callbacks(self) -> list[Callback]:
        around_step = FreezeBatchNorm(), PreciseBN(), StepSelector(), EMACallback(), self.teacher
        return [self.schedule_state, *around_step, DivergenceGuard(), LossLogger(), self.validation]

    def configure_optimizers(self) -> Any:
        self.schedule_state.compute_step_range(self.trainer, self.recipe.count_update_steps)
        return self.recipe.build_optimizers(
            self.network, self.schedule_state.step_count, self.get_schedule_restart_step()
        )

    def get_schedule_restart_step(self) -> float:
        """Return the step at which a second stage restarts the learning rate schedule, or 0."""
        return 0

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Batch | SampleBatch:
        """Convert the `(images, targets)` of an ordinary DataLoader, while they are on the CPU."""
        # With any data module, Lightning warns if a module overrides a public batch hook.
        batch = super()._on_before_batch_transfer(batch, dataloader_idx)
        if not isinstance(batch, Batch):
            images, targets = unpack_batch(batch, ignore_targets=self.trainer.predicting)
            return self.inputs.convert_samples(images, targets, self.trainer)
        if not self.trainer.predicting:
            _ = self.data  # raises without it, as it augments the batch and has the boxes
        if self.teacher.is_active and self.trainer.training:
            return self.teacher.label_batch(batch, self)
        return batch

    def training_step(self, batch: Batch | SampleBatch, batch_index: int) -> dict[str, Any]:
        logged = self.step(batch.images, batch.targets, batch.extra_boxes)
        return {"loss": logged["loss"], "logged": logged}

    def backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        self.step.backward(loss)

    def validation_step(self, batch: Batch | SampleBatch, batch_index: int) -> Any:
        predictions = self.test_step(batch, batch_index).predictions
        return EvaluationOutput(predictions, self._compute_validation_loss(batch))

    def test_step(self, batch: Batch | SampleBatch, batch_index: int) -> Any:
        with _disable_autocast(self.device):
            return EvaluationOutput(self.predict_batch(self.validation.get_predictor(self), batch))

    def predict_step(
        self, batch: Batch | SampleBatch, batch_index: int, dataloader_idx: int = 0
    ) -> list[dict[str, Tensor]]:
        """Return "boxes", "scores" and "labels" for each image, in the pixels of the loader."""
        with _disable_autocast(self.device):
            detections = self.validation.get_predictor(self).detect(batch.images, EVAL_POSTPROCESS)
        if isinstance(batch, SampleBatch):
            detections = batch.restore_detections(detections)
        return [image_detections._asdict() for image_detections in detections]

    def _compute_validation_loss(self, batch: Batch | SampleBatch) -> Tensor:
        """Return the total loss of `ema_network`, from the predictor's output if it was stored."""
        raw_output, self._raw_output = self._raw_output, None
        task = self._build_ema_view()
        # Sampling in `assign` must not change the random numbers of training.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            if raw_output is None:
                output = task(batch.images, batch.extra_boxes)
            else:
                output = task.convert_raw_output(raw_output, batch.images)
            losses, _ = task.compute_losses(output, batch.targets)
        return torch.stack(list(losses.values())).sum()

    def _build_ema_view(self) -> Self:
        """Return a shallow copy of the task whose `network` is `ema_network`."""
        view = copy.copy(self)
        vars(view)["network"] = self.ema_network  # `setattr` would alter the shared submodules
        view.trainer = self.trainer
        return view

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["start"] = self.network.weights_info.pretrained_scope
        checkpoint["fine_tuning"] = get_fine_tuning_fields(self.recipe)
        checkpoint[DETECTOR_ENTRY_KEY] = serialize_model(self.trained_model())
        checkpoint[TASK_ENTRY_KEY] = serialize_arguments(type(self), self.constructor_arguments)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the "auto" values that were resolved at the start of the run."""
        migrate_training_state(checkpoint)  # before the callbacks and the optimizer read it
        self.network.update_weights_info(pretrained_scope=checkpoint["start"])
        stored = checkpoint["fine_tuning"]
        self.recipe = replace(self.recipe, **{name: stored[name] for name in self._auto_fields})
        self.average = self.recipe.build_ema(self.network)
        self._loaded_version_1 = checkpoint.get(DETECTOR_ENTRY_KEY, {}).get("format_version") == 1
        if stored_images := read_training_images(checkpoint.get(DETECTOR_ENTRY_KEY, {})):
            self.network.update_weights_info(training_images=stored_images)
        if not self.has_data_module and (entry := checkpoint.get(DETECTOR_ENTRY_KEY)):
            preprocessing = Preprocessing.from_dict(entry["preprocessing"])
            self.inputs.restore_values(entry["class_names"], preprocessing)

    def on_fit_start(self) -> None:
        for network in {self.network, self.ema_network} if self._loaded_version_1 else ():
            migrate_from_version_1(network)
        record = UNKNOWN_TRAINING
        if self.has_data_module:
            train, val = self.data.dataset.training_split, self.data.dataset.splits["val"]
            record = TrainingImages.from_paths(train.paths, val.paths)
        self._record_training_images(record)

    def _record_training_images(self, current: TrainingImages) -> None:
        """Add the images of the `current` run to those that the initial weights were trained on."""
        weights_info = self.network.weights_info
        default = NO_TRAINING if weights_info.pretrained_scope == "scratch" else UNKNOWN_TRAINING
        record = (weights_info.training_images or default).merge(current)
        for network in (self.network, self.ema_network):
            network.update_weights_info(training_images=record)


def _disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def compute_train_metrics(confidence: Tensor, positive: Tensor, negative: Tensor) -> LossDict:
    """Return the positives and negatives per image, and the mean `confidence` [B, P] of each."""
    return {
        "positives": positive.sum() / len(positive),
        "negatives": negative.sum() / len(negative),
        "confidence_objects": masked_mean(confidence, positive),
        "confidence_background": masked_mean(confidence, negative),
    }
