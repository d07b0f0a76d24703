"""`detectors.train`, `detectors.pretrain` and the `Run` that they return."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import Callback

from detectors.callbacks.checkpoint import BEST_CHECKPOINT_FILE, CheckpointCallback
from detectors.callbacks.logging import MetricsHistory, read_history
from detectors.config.compose import escape_interpolations, override_config, parse_override_key
from detectors.config.keywords import compose_from_keywords, resolve_data_argument
from detectors.config.plan import CONFIG_FILE, Plan
from detectors.datasets import Dataset
from detectors.datasets.reader import DatasetSource
from detectors.datasets.torch_dataset import TorchData
from detectors.datasets.training_images import count_trained_images, describe_trained_images
from detectors.detector import Detector
from detectors.engine.error_handling import configure_job_process
from detectors.engine.launch import launch_job, list_local_devices, resolve_hardware
from detectors.engine.planner import TrainingSetup, resolve_plan, resolve_pretraining_plan
from detectors.engine.resume import read_run_config, resolve_resume_config, resolve_slurm_requeue
from detectors.engine.revalidation import RevalidationCallback
from detectors.engine.run_directory import reject_existing_run
from detectors.engine.trainer import fit_task
from detectors.errors import ConfigError
from detectors.evaluation.coco import Metrics, compute_coco_metrics
from detectors.evaluation.evaluator import compute_threshold_metrics, predict_split
from detectors.evaluation.scores import print_metrics
from detectors.files import read_json, resolve_output_directory, write_json
from detectors.inference.predictor import Predictor
from detectors.io.image import LazyImage
from detectors.keywords import validate_keywords
from detectors.models import DetectionNetwork
from detectors.models.registry import is_built_in
from detectors.output import OutputDirectory
from detectors.tasks.agreement import SELECTION_KEY
from detectors.visualization.console import console, get_metric_label
from detectors.visualization.draw import make_image_grid
from detectors.weights.safe_pickle import read_torch_file

logger = logging.getLogger(__name__)
METRICS_FILE = "metrics.json"
METRIC_LABELS = {"ap": "mAP", "ap50": "mAP50", "accuracy": "accuracy"}
PREVIEW_IMAGE_COUNT, PREVIEW_IMAGE_SIZE = 12, (512, 512)


class Run:
    """The results of a training run. A notebook displays it as its training curves.

    Args:
        folder: the run's output directory.
        device: the device of `detector`.
        precision: the precision of `detector`.
    """

    def __init__(self, folder: str | Path, device: str = "auto", precision: str = "auto") -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._device, self._precision = device, precision

    @cached_property
    def detector(self) -> Detector:
        """A `Detector` with the weights of `best.ckpt`."""
        return Detector.load(
            self.folder / BEST_CHECKPOINT_FILE, device=self._device, precision=self._precision
        )

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`, as in `run.metrics["val"]["ap"]`."""
        return read_json(self.folder / METRICS_FILE)

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, one per epoch."""
        return read_history(self.folder)

    @property
    def plan(self) -> Plan:
        """The resolved config, read from `config.yaml`."""
        stored = read_run_config(self.folder / CONFIG_FILE)
        return Plan.from_config(OmegaConf.create(escape_interpolations(stored)))

    def __repr__(self) -> str:
        if not (self.folder / METRICS_FILE).is_file():
            return f"<Run in {self.folder}: not finished>"
        metrics = self.metrics
        parts = [f"{metrics['epochs']} epochs"]
        for split_name in ("val", "test"):
            for key, label in METRIC_LABELS.items():
                if (value := metrics.get(split_name, {}).get(key)) is not None:
                    parts.append(f"{split_name} {label} {value:.3f}")
        return f"<Run in {self.folder}: {', '.join(parts)}>"

    def _repr_png_(self) -> bytes | None:
        path = self.folder / "curves.png"
        return path.read_bytes() if path.is_file() else None


@validate_keywords
def train(
    model: str | type[DetectionNetwork] | None = None,
    data: DatasetSource | Sequence[DatasetSource] | TorchData | None = None,
    *,
    class_names: Sequence[str] | None = None,
    weights: str | Path | None = None,
    keep_classes: bool | None = None,
    unlabeled: str | Path | Sequence[str | Path] | None = None,
    teacher: str | Path | None = None,
    variant: str | None = None,
    epochs: int | None = None,
    image_size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    tile: int | None = None,
    augmentation: str | None = None,
    device: str | torch.device | None = None,
    seed: int | None = None,
    output: str | Path | None = None,
    resume: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Train a detector. An omitted argument has the same default as in `detectors train`.

    Args:
        model: a family name such as "yolov5", or a built-in or registered network class.
        data: a dataset directory, a `Dataset`, or a list of those; a torch dataset of
            `(image, target)` samples, or a dict of them by split name. By default the demo dataset.
        class_names: the name of each label of a torch dataset.
        weights: the initial weights: "coco", "imagenet", a path or a URL.
        keep_classes: keep all classes of `weights`, and add those of `data`.
        unlabeled: directories or files of images and videos without annotations, to train on too.
        teacher: a model that labels them: any path or URL that `Detector.load` accepts.
        variant: the model size, such as "s" or "full".
        image_size: the network's input size: a side length, or (height, width).
        tile: train and validate on crops of this side length, at the images' full resolution.
        augmentation: "none", "basic", "mosaic" or "strong".
        device: such as "cpu" or "cuda:1".
        output: the output directory; by default a new one under `runs/`.
        resume: the `last.ckpt` of the run to resume.
        callbacks: additional Lightning callbacks.
        overrides: any other config keys, as in `{"task.box_gain": 0.1}`.
    """
    with configure_job_process():
        dataset, root = resolve_data_argument(data, class_names)
    dataset_keys = [
        key
        for key in overrides or {}
        if key.startswith("dataset") and key != "dataset.val_fraction"
    ]
    if dataset and dataset_keys:
        raise ConfigError(
            f"the override {dataset_keys[0]} cannot change a Dataset; pass it to read_dataset"
        )
    keywords = {
        "model": model,
        "model.variant": variant,
        "dataset.root": root,
        "weights": weights,
        "keep_classes": keep_classes,
        "unlabeled": unlabeled,
        "teacher": teacher,
        "epochs": epochs,
        "image_size": image_size,
        "batch_size": batch_size,
        "tile": tile,
        "augmentation": augmentation,
        "device": None if device is None else str(device),
        "seed": seed,
        "output": output,
        "resume": resume,
    }
    config = compose_from_keywords("train", keywords, overrides)
    return train_from_config(config, dataset, callbacks)


def train_from_config(
    config: DictConfig, dataset: Dataset | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """Train a detector from a composed `config`; `dataset` takes the place of `config.dataset`."""
    with configure_job_process():
        config = resolve_slurm_requeue(config)
        if config.resume:
            config = resolve_resume_config(config)
    output_path = resolve_output_directory(config.output, "train")
    reject_existing_run(output_path, config.resume)
    config = resolve_hardware(override_config(config, {"output": output_path}))
    launch_job(partial(_run_training, dataset=dataset, callbacks=callbacks), config)
    return Run(output_path, str(list_local_devices(config)[0]), config.trainer.precision)


def _run_training(
    config: DictConfig, dataset: Dataset | None, callbacks: Sequence[Callback]
) -> None:
    """Plan and train in one process; on rank 0, then evaluate the best checkpoint."""
    setup = resolve_plan(config, dataset)
    output_path, agreement = Path(setup.plan.output), setup.agreement

    def compute_val_ap(checkpoint_path: Path) -> float:
        detector = _load_detector(setup, checkpoint_path)
        predictor = detector.build_predictor(batch_size=setup.plan.batch_size)
        ap = _evaluate_split(setup, predictor, "val").ap
        if not agreement:
            return ap
        return agreement.compute_selection_score(ap, agreement.compute_agreement(predictor))

    revalidation = RevalidationCallback(output_path, compute_val_ap)
    monitor = SELECTION_KEY if agreement else "val/ap"
    with fit_task(setup, monitor, [revalidation, *callbacks]) as history:
        if history is None:
            return
        detector = _load_detector(setup, output_path / BEST_CHECKPOINT_FILE)
        _write_metrics(history, _evaluate_held_out_splits(setup, detector))
        _write_prediction_preview(detector, setup.data.dataset, history.output_directory)
        _warn_if_not_improved(history)
        console.print(f"\nWritten to {output_path}")


def _load_detector(setup: TrainingSetup, checkpoint_path: Path) -> Detector:
    """Load `checkpoint_path` with the device and precision of the running Trainer."""
    device = setup.task.trainer.strategy.root_device
    return Detector.load(checkpoint_path, device=device, precision=setup.plan.trainer.precision)


def _evaluate_split(setup: TrainingSetup, predictor: Predictor, split_name: str) -> Metrics:
    plan, dataset = setup.plan, setup.data.dataset
    split = dataset.splits[split_name]
    # With None, the limit is resolved from this split rather than from the validation split.
    max_detections = None if "max_detections" in plan.automatic else plan.max_detections
    detections = predict_split(predictor, split, dataset.class_names, max_detections)
    return compute_coco_metrics(split, dataset.class_names, detections, max_detections)


def _get_best_validation_metrics(setup: TrainingSetup) -> Metrics | None:
    """Return the latest validation's metrics, if evaluating `best.ckpt` would repeat it."""
    task, callbacks = setup.task, setup.task.trainer.checkpoint_callbacks
    (best_step,) = (x.best_step for x in callbacks if isinstance(x, CheckpointCallback))
    metrics = task.metrics_by_step.get(best_step)
    is_complete = metrics and metrics.image_count == len(setup.data.dataset.splits["val"])
    return metrics if is_complete and is_built_in(task) and is_built_in(task.network) else None


def _evaluate_held_out_splits(setup: TrainingSetup, detector: Detector) -> dict[str, Any]:
    """Print the metrics of each split except "train", and return them as JSON by split name."""
    dataset = setup.data.dataset
    training_images = detector.resolve_training_images(dataset)
    predictor = detector.build_predictor(batch_size=setup.plan.batch_size)
    report: dict[str, Any] = {}
    for name, split in dataset.splits.items():
        if name == "train":
            continue
        metrics = _get_best_validation_metrics(setup) if name == "val" else None
        metrics = metrics or _evaluate_split(setup, predictor, name)
        threshold_metrics = compute_threshold_metrics(predictor, dataset, name, training_images)
        print_metrics(name, metrics, threshold_metrics, show_legend=not report)
        if trained_count := count_trained_images(training_images, split.paths):
            logger.warning(describe_trained_images(trained_count, len(split), name))
        report[name] = metrics.to_json() | {"trained_on_images": trained_count}
    if setup.agreement:
        report["val"]["agreement"] = agreement = setup.agreement.compute_agreement(predictor)
        console.print(f"\nAgreement (AP50 against model-labelled boxes): {agreement:.3f}")
    return report


def _write_metrics(history: MetricsHistory, metrics_by_split: dict[str, Any]) -> None:
    with history.output_directory.stage_files() as staging_directory:
        write_json(staging_directory / METRICS_FILE, metrics_by_split | history.totals)


def _write_prediction_preview(
    detector: Detector, dataset: Dataset, output_directory: OutputDirectory
) -> None:
    """Write `val_predictions.jpg`, a grid of the detections on the first validation images."""
    images = []
    sources = [
        path.load_pixels() if isinstance(path, LazyImage) else path
        for path in dataset.splits["val"].paths[:PREVIEW_IMAGE_COUNT]
    ]
    for result in detector.stream(sources, on_error=lambda _: None):
        image = result.draw()
        image.thumbnail(PREVIEW_IMAGE_SIZE)
        images.append(image)
    if images:
        save_fn = partial(make_image_grid(images).save, quality=90)
        output_directory.write_report("val_predictions.jpg", save_fn)


def _warn_if_not_improved(history: MetricsHistory) -> None:
    """Print a warning if `best.ckpt` still has the initial weights, evaluated as epoch 0."""
    first_row, *later_rows = history.rows
    if first_row["epoch"] != 0:
        return
    key = SELECTION_KEY if SELECTION_KEY in first_row else "val/ap"
    initial_ap = first_row[key]
    trained_ap = max((row.get(key, 0) for row in later_rows), default=0)
    best_path = history.output_directory.path / BEST_CHECKPOINT_FILE
    is_initial_best = initial_ap > 0 and initial_ap >= trained_ap
    if is_initial_best and read_torch_file(best_path)["global_step"] == 0:
        console.print(
            f"\nTraining did not improve on the initial weights ({get_metric_label(key)} "
            f"{initial_ap:.3f}, against {trained_ap:.3f} at best), so best.ckpt contains those. "
            "Try more epochs, more images or a lower optimizer.lr.",
            style="yellow",
        )


@validate_keywords
def pretrain(
    model: str,
    data: str | Path,
    *,
    epochs: int | None = None,
    output: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Train the backbone of `model` as a classifier. Its `best.ckpt` can be passed as `weights=`.

    Args:
        data: a directory with one subdirectory of images per class.
        overrides: any other config keys, as in `{"image_size": 128}`.
    """
    keywords = {"model": model, "dataset.root": data, "epochs": epochs, "output": output}
    return pretrain_from_config(compose_from_keywords("pretrain", keywords, overrides))


def pretrain_from_config(config: DictConfig) -> Run:
    """Train a backbone as an image classifier from a composed `config`."""
    if not config.dataset.root:
        raise ConfigError(
            "dataset.root is required: a directory with one subdirectory of images per class"
        )
    for key in map(parse_override_key, config.overrides):
        if key.startswith("task."):
            raise ConfigError(f"{key} configures a detection loss, which pretrain does not use")
    output_path = resolve_output_directory(config.output, "pretrain")
    reject_existing_run(output_path)
    updates = {"output": output_path, "task": None, "weights": None, "tile": None}
    if "image_size" in config.model:  # sizes the detection head, which is not trained here
        updates["model.image_size"] = None
    launch_job(_run_pretraining, resolve_hardware(override_config(config, updates)))
    return Run(output_path)


def _run_pretraining(config: DictConfig) -> None:
    with fit_task(resolve_pretraining_plan(config), "val/accuracy") as history:
        if history is not None:
            accuracy = max(row.get("val/accuracy", 0) for row in history.rows)
            _write_metrics(history, {"val": {"accuracy": accuracy}})
