"""Resolve `keep_classes`, `unlabeled` and `teacher` into classes, images and teachers."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig

from detectors.config.compose import override_config, to_container
from detectors.datasets.classes import align_dataset_classes
from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.torch_dataset import get_sample_source, get_stream
from detectors.datasets.training_images import count_trained_images
from detectors.datasets.unlabeled import build_unlabeled_split, read_unlabeled_images
from detectors.detector import Detector
from detectors.engine.launch import list_local_devices
from detectors.errors import ConfigError, validate_bool_or_auto
from detectors.evaluation.coco import is_crowd_or_difficult
from detectors.evaluation.results_io import format_truncated_list
from detectors.export.runtime import ExportedModel
from detectors.models import DetectionNetwork
from detectors.models.base import SHARED_ROW
from detectors.preprocessing import parse_image_size
from detectors.structures import Size
from detectors.tasks.agreement import AgreementEvaluator, label_split
from detectors.tasks.imprinting import imprint_new_classes
from detectors.tasks.teacher import Teacher, compute_enlarged_size
from detectors.tasks.teacher_callback import TeacherCallback, read_initial_model
from detectors.weights import TrainedModel
from detectors.weights.download import resolve_local_path
from detectors.weights.load import InitialWeights
from detectors.weights.model_zoo import find_license
from detectors.weights.transfer import match_classes

logger = logging.getLogger(__name__)
UNLABELED_HOLDOUT_STRIDE = 10
MAX_AGREEMENT_IMAGES = 200  # of the validation split, and again of the unlabeled images


class TeacherModel(NamedTuple):
    """A fixed teacher before it is moved to a device, and the `labels` that it supplies."""

    model: TrainedModel | ExportedModel
    labels: list[int]
    enlarged_size: Size | None = None


@dataclass(frozen=True)
class Supervision:
    """The callback that labels unannotated classes, and their evaluator if they have one."""

    teacher: TeacherCallback
    agreement: AgreementEvaluator | None = None


def add_initial_classes(
    config: DictConfig, dataset: Dataset, initial_weights: InitialWeights | None
) -> Dataset:
    """With `keep_classes=true`, return `dataset` with the classes of `initial_weights` added."""
    validate_bool_or_auto("keep_classes", config.keep_classes)
    if config.resume:
        return dataset
    if not isinstance(initial_weights, TrainedModel):
        if config.keep_classes is True:
            raise ConfigError(
                "keep_classes=true needs weights= to be a trained detector; got "
                f"weights={config.weights}"
            )
        return dataset
    matches = match_classes(dataset.class_names, initial_weights.class_names)
    dataset_names = {initial_name: name for name, initial_name in matches.items()}
    if config.keep_classes is not True:
        if dropped := [name for name in initial_weights.class_names if name not in dataset_names]:
            logger.info(
                "Dropped %d classes of the initial weights, which keep_classes=true keeps: %s",
                *(len(dropped), ", ".join(dropped)),
            )
        return dataset
    initial_names = [dataset_names.get(name, name) for name in initial_weights.class_names]
    names = [*initial_names, *dataset.class_names]
    if any(map(get_sample_source, dataset.splits.values())):  # its samples have fixed labels
        names = [*dataset.class_names, *initial_names]
    return align_dataset_classes(dataset, list(dict.fromkeys(names))) or dataset


def find_kept_classes(
    config: DictConfig, dataset: Dataset, initial_weights: InitialWeights | None
) -> list[str]:
    """Return the classes that have no training box, and that `initial_weights` must teach."""
    is_enabled = config.keep_classes
    if is_enabled == "auto":  # a stream's later samples may have boxes of any class
        is_enabled = not get_stream(dataset.splits["train"])
    if not (is_enabled and isinstance(initial_weights, TrainedModel)):
        return []
    return list(match_classes(_list_boxless_classes(dataset), initial_weights.class_names))


def resolve_supervision(
    config: DictConfig,
    dataset: Dataset,
    initial_weights: InitialWeights | None,
    network: DetectionNetwork,
) -> tuple[DictConfig, Dataset, Supervision]:
    """Select a teacher for each class that is unannotated in some training images.

    Returns:
        The config with absolute paths, the dataset with its unlabeled images, and the callbacks.
    """
    initial_model = read_initial_model(Path(config.resume)) if config.resume else initial_weights
    kept_names = find_kept_classes(config, dataset, initial_model)
    config, dataset = _add_unlabeled_images(config, dataset, network)
    models, frozen_rows = [], []
    if config.teacher:
        config, model = _load_teacher(config, dataset)
        models.append(model)
    names = list(dataset.class_names)
    taught_names = {names[label] for model in models for label in model.labels}
    if not (kept_names and isinstance(initial_model, TrainedModel)):
        initial_model = None
    elif labels := [names.index(name) for name in kept_names if name not in taught_names]:
        resized = _resize_initial_model(config, dataset, initial_model)
        models.append(TeacherModel(resized, labels, compute_enlarged_size(resized)))
        frozen_rows = _select_frozen_rows(initial_model.network, labels, len(names))
        if not (config.resume or initial_model.network.has_constant_class_output):
            _initialize_added_classes(config, dataset, network, resized, labels)
    boxless_names = _list_boxless_classes(dataset)
    teacher_only = [x for x in boxless_names if x in taught_names and x not in kept_names]
    if teacher_only and network.needs_proposals:
        raise ConfigError(
            f"{network.name} fits its SVMs on annotated boxes, so teacher= cannot add a class "
            f"without any; got {format_truncated_list(teacher_only)}"
        )
    _log_boxless_classes(dataset, [*kept_names, *teacher_only])
    kept_labels = [names.index(name) for name in [*kept_names, *teacher_only]]
    build_teachers = partial(_build_teachers, models, names, config.trainer.precision)
    teacher = TeacherCallback(build_teachers, kept_labels, initial_model, frozen_rows)
    val_objects = dataset.splits["val"].objects
    validated_labels = val_objects["label"][~is_crowd_or_difficult(val_objects)]
    if not (labels := np.setdiff1d(kept_labels, validated_labels).tolist()):
        return config, dataset, Supervision(teacher)
    dataset, held_out = _hold_out_agreement_images(dataset, has_own_images=bool(config.unlabeled))
    # With one view, the initial weights agree with themselves.
    teachers = [
        replace(x, enlarged_size=None) for x in build_teachers(list_local_devices(config)[0])
    ]
    reference = label_split(held_out, teachers, labels)
    return config, dataset, Supervision(teacher, _build_agreement(reference, names, len(labels)))


def _initialize_added_classes(
    config: DictConfig,
    dataset: Dataset,
    network: DetectionNetwork,
    initial_model: TrainedModel,
    kept_labels: list[int],
) -> None:
    """Initialize the classes that `initial_model` lacks from similar kept classes."""
    names, device = dataset.class_names, list_local_devices(config)[0]
    matches = match_classes(names, initial_model.class_names)
    labels = [label for label, name in enumerate(names) if name not in matches]
    models = [TeacherModel(initial_model, kept_labels)]
    (teacher,) = _build_teachers(models, names, config.trainer.precision, device)
    if nearest := imprint_new_classes(network, teacher, dataset.splits["train"], labels):
        pairs = [f"{names[new]} (mostly {names[kept]})" for new, kept in nearest.items()]
        logger.info("Classes initialized from similar ones: %s", format_truncated_list(pairs))


def _select_frozen_rows(
    initial_network: DetectionNetwork, labels: list[int], class_count: int
) -> list[int]:
    """Return the kept `labels`, and `SHARED_ROW` if they are most of the classes.

    These outputs see far more negatives than positives, which is the main cause of forgetting.
    """
    if initial_network.has_constant_class_output:  # it must learn to reject the new classes
        return []
    return [*labels, SHARED_ROW] if 2 * len(labels) > class_count else labels


def _list_boxless_classes(dataset: Dataset) -> list[str]:
    objects = dataset.splits["train"].objects
    trained_labels = set(objects["label"][~objects["crowd"]].tolist())
    return [name for label, name in enumerate(dataset.class_names) if label not in trained_labels]


def _log_boxless_classes(dataset: Dataset, taught_names: Sequence[str]) -> None:
    if taught_names:
        message = "Classes without a training box, trained on model-labelled boxes (%d): %s"
        logger.info(message, len(taught_names), format_truncated_list(taught_names))
    names = [name for name in _list_boxless_classes(dataset) if name not in taught_names]
    if names and not get_stream(dataset.splits["train"]):
        message = "Classes without a training box or a teacher, which are not learned (%d): %s"
        logger.warning(message, len(names), format_truncated_list(names))


def _add_unlabeled_images(
    config: DictConfig, dataset: Dataset, network: DetectionNetwork
) -> tuple[DictConfig, Dataset]:
    """Add the images of `unlabeled`; with only a `teacher`, the training images a second time."""
    train = dataset.splits["train"]
    if not (config.unlabeled or config.teacher):
        return config, dataset
    if get_stream(train):
        raise ConfigError(
            "unlabeled and teacher need a training dataset with a length; got an IterableDataset"
        )
    if not config.unlabeled:
        logger.info("Without unlabeled=, the teacher labels a copy of each training image.")
        return config, replace(dataset, unlabeled=build_unlabeled_split(train.paths, train.sizes))
    sources = to_container(config.unlabeled)
    sources = [
        str(Path(str(source)).expanduser().absolute())
        for source in (sources if isinstance(sources, list) else [sources])
    ]
    unlabeled = read_unlabeled_images(sources, dataset, network.weights_info.training_images)
    config = override_config(config, {"unlabeled": sources if len(sources) > 1 else sources[0]})
    return config, replace(dataset, unlabeled=unlabeled)


def _load_teacher(config: DictConfig, dataset: Dataset) -> tuple[DictConfig, TeacherModel]:
    """Load `config.teacher`, and log what it teaches. The config gets its local path."""
    path = resolve_local_path(config.teacher).absolute()
    if not path.exists():
        raise ConfigError(f"teacher: {path} does not exist; check the path")
    detector = Detector.load(path, device="cpu", precision="32")
    matches = match_classes(dataset.class_names, detector.class_names)
    if not matches:
        raise ConfigError(
            f"teacher={path} has the classes {format_truncated_list(detector.class_names)}; "
            f"expected one of {format_truncated_list(dataset.class_names)}. Map the names with "
            "dataset.rename="
        )
    logger.info("Teacher: %s, for %s", detector.network.display_name, ", ".join(matches))
    if license_name := find_license(path):
        logger.info("  Its licence, which a model trained with it may inherit: %s", license_name)
    val_paths = dataset.splits["val"].paths
    if count := count_trained_images(detector.resolve_training_images(dataset), val_paths):
        logger.warning(
            "The teacher was trained on %d of the %d val images, which can inflate the metrics.",
            *(count, len(val_paths)),
        )
    labels, model = [dataset.class_names.index(name) for name in matches], detector.model
    if not model.preprocessing.value_range:
        model = model._replace(
            preprocessing=replace(model.preprocessing, value_range=dataset.value_range)
        )
    return override_config(config, {"teacher": path}), TeacherModel(model, labels)


def _resize_initial_model(
    config: DictConfig, dataset: Dataset, model: TrainedModel
) -> TrainedModel:
    """Return `model` with the preprocessing of this run, as far as its network allows."""
    size = model.network.arguments.get("image_size") or to_container(config.image_size)
    preprocessing = model.network.build_preprocessing(
        parse_image_size(size), stretch=model.preprocessing.stretch
    )
    return model._replace(
        preprocessing=replace(
            preprocessing, tile=config.tile, value_range=dataset.value_range, trim_to=None
        )
    )


def _build_teachers(
    models: Sequence[TeacherModel], class_names: Sequence[str], precision: str, device: torch.device
) -> list[Teacher]:
    teachers = []
    for model, labels, enlarged_size in models:
        if isinstance(model, ExportedModel):
            predictor = model.to_predictor()
        else:
            predictor = Detector(model, device=device, precision=precision).build_predictor()
        teachers.append(Teacher(predictor, class_names, labels, enlarged_size))
    return teachers


def _hold_out_agreement_images(dataset: Dataset, has_own_images: bool) -> tuple[Dataset, Split]:
    """Return `dataset` without some of its unlabeled images, and those with validation images."""

    def build_stride_mask(split: Split, min_stride: int) -> np.ndarray:
        stride = max(min_stride, math.ceil(len(split) / MAX_AGREEMENT_IMAGES))
        return np.arange(1, len(split) + 1) % stride == 0

    val, unlabeled = dataset.splits["val"], dataset.unlabeled
    parts = [val.select_images(build_stride_mask(val, 1))]
    if unlabeled and has_own_images:
        is_held_out = build_stride_mask(unlabeled, UNLABELED_HOLDOUT_STRIDE)
        parts.append(unlabeled.select_images(is_held_out))
        dataset = replace(dataset, unlabeled=unlabeled.select_images(~is_held_out))
    return dataset, Split.concat(parts)


def _build_agreement(
    reference: Split, class_names: Sequence[str], class_count: int
) -> AgreementEvaluator | None:
    """Return the callback for `class_count` classes, or None if `reference` has no boxes."""
    box_count = int((~reference.objects["difficult"]).sum())
    if not box_count:
        logger.warning(
            "The teacher detects none of the %d unannotated classes in %d held-out images, so they "
            "are not validated. Add images that show them with unlabeled=.",
            *(class_count, len(reference)),
        )
        return None
    logger.info(
        "Agreement is the AP50 against %d model-labelled boxes in %d held-out images. With mAP, "
        "it selects best.ckpt.",
        *(box_count, len(reference)),
    )
    return AgreementEvaluator(reference, class_names, class_count / len(class_names))
