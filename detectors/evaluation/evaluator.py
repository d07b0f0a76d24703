"""Evaluation of a predictor, or of saved detections, on a dataset."""

import logging
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.reader import DatasetSource, read_dataset
from detectors.datasets.training_images import TrainingImages
from detectors.distributed import gather_from_ranks, get_shard
from detectors.errors import ConfigError, DataError, validate_int, validate_range
from detectors.evaluation.coco import (
    DetectionsByImage,
    describe_max_detections,
    get_eval_postprocess_config,
)
from detectors.evaluation.error_analysis import analyze_detections
from detectors.evaluation.results_io import format_truncated_list, read_saved_detections
from detectors.evaluation.scores import Scores
from detectors.evaluation.splits import (
    SplitSelection,
    describe_choice,
    select_split,
    select_threshold_split,
)
from detectors.evaluation.threshold_selection import Requirement, select_thresholds
from detectors.evaluation.voc import (
    OperatingPoint,
    ThresholdMetrics,
    compute_pr_curves,
)
from detectors.inference.predictor import Predictor
from detectors.inference.result import Result
from detectors.inference.thresholds import (
    Confidence,
    filter_by_thresholds,
    override_class_thresholds,
    read_confidence,
    resolve_class_thresholds,
)
from detectors.io.frame import Frame
from detectors.io.image import LazyImage
from detectors.ops.nms import EVAL_POSTPROCESS, PostprocessConfig
from detectors.preprocessing import ExplicitValueRange
from detectors.structures import Detections
from detectors.visualization.console import track_progress

logger = logging.getLogger(__name__)
EVAL_MIN_SCORE = EVAL_POSTPROCESS.confidence
THRESHOLDS_FROM_VAL_NOTE = "Thresholds were chosen on val; precision and recall are on test."
EXPLICIT_THRESHOLDS_NOTE = "Precision and recall are at the thresholds in confidence=."
DEFAULT_THRESHOLD_NOTE = (
    "Thresholds are never chosen on a test split, so precision and recall are at "
    f"confidence={PostprocessConfig.confidence}."
)


def evaluate_predictor(
    predictor: Predictor,
    dataset: Dataset,
    split_name: str | None = None,
    *,
    model_name: str,
    training_images: TrainingImages | None,
    confidence: Confidence | None = None,
    iou: float | None = None,
    agnostic: bool = False,
    max_detections: int | None = None,
    requirement: Requirement | None = None,
) -> Scores:
    """Compute COCO and VOC AP, and the precision and recall that prediction will have.

    Args:
        split_name: "train", "val", "test" or "all". See `select_split` for the default.
        model_name: The model's name in the report.
        training_images: The images that the weights were trained on; None if unknown.
        confidence: The minimum score for AP; by default `EVAL_MIN_SCORE`. Thresholds by class name
            also set the operating point of precision and recall.
        iou, agnostic: See `PostprocessConfig`.
        max_detections: The limit per image. For AP it defaults to 100, or more on crowded images.
        requirement: What the thresholds are selected for. Defaults to the best F1.
    """
    predictor = apply_explicit_value_range(predictor, dataset)
    selection = select_split(dataset, split_name, training_images)
    split, class_names = selection.split, selection.dataset.class_names
    confidence = EVAL_MIN_SCORE if confidence is None else read_confidence(confidence)
    ap_config = replace(get_eval_postprocess_config(split), iou=iou, agnostic=agnostic)
    prediction_config = PostprocessConfig(iou=iou, agnostic=agnostic)
    if max_detections is not None:
        ap_config = replace(ap_config, max_detections=max_detections)
        prediction_config = replace(prediction_config, max_detections=max_detections)

    evaluator = SplitEvaluator(predictor, class_names)
    min_scores = resolve_class_thresholds(confidence, None, predictor.class_names)
    thresholds, operating_point, threshold_note = _compute_operating_point(
        evaluator, selection, training_images, prediction_config, confidence, requirement
    )
    detections = evaluator.predict_for_ap(split, override_class_thresholds(min_scores, ap_config))
    analysis = analyze_detections(split, class_names, detections, max_detections, operating_point)
    notes = [
        *describe_choice(selection, training_images),
        describe_max_detections(split, max_detections),
        *evaluator.collect_warnings(split),
        threshold_note,
        requirement.describe_outcome(analysis.best_f1, analysis.curves) if requirement else None,
    ]
    if tile_size := predictor.preprocessing.tile:
        notes.append(f"Images were evaluated in tiles of {tile_size} pixels.")
    return Scores(
        selection,
        f"{model_name} on {selection.dataset.description}",
        list(filter(None, notes)),
        analysis,
        thresholds,
        detections,
        predictor.preprocessing.value_range,
    )


def apply_explicit_value_range(predictor: Predictor, dataset: Dataset) -> Predictor:
    """Return `predictor` with the value range of `dataset` in place of its own, if explicit."""
    if not isinstance(dataset.value_range, ExplicitValueRange):
        return predictor
    preprocessing = replace(predictor.preprocessing, value_range=dataset.value_range)
    return replace(predictor, preprocessing=preprocessing)


def compute_threshold_metrics(
    predictor: Predictor, dataset: Dataset, split_name: str, training_images: TrainingImages | None
) -> dict[str, ThresholdMetrics]:
    """Return the threshold, precision and recall of each class, as `evaluate_predictor` does."""
    selection = SplitSelection(dataset, split_name, dataset.splits[split_name])
    evaluator = SplitEvaluator(predictor, dataset.class_names)
    _, operating_point, _ = _compute_operating_point(
        evaluator, selection, training_images, PostprocessConfig(), EVAL_MIN_SCORE
    )
    return operating_point.compute_class_metrics(selection.split, dataset.class_names)


def _compute_operating_point(
    evaluator: "SplitEvaluator",
    selection: SplitSelection,
    training_images: TrainingImages | None,
    config: PostprocessConfig,
    confidence: float | Mapping[str, float],
    requirement: Requirement | None = None,
) -> tuple[Mapping[str, float] | None, OperatingPoint, str | None]:
    """Return the recommended thresholds, the operating point on `selection`, and a note.

    Thresholds are `confidence` if it is a mapping, and otherwise selected for `requirement`. They
    are never tuned on a test split: without a validation split they are None, and the default
    threshold applies.
    """
    split, is_test = selection.split, selection.name == "test"
    if isinstance(confidence, Mapping):
        if requirement:
            raise ConfigError(f"{requirement} selects the thresholds; remove those in confidence=")
        thresholds = {str(name): threshold for name, threshold in confidence.items()}
        point = evaluator.predict_at_thresholds(split, config, thresholds)
        return thresholds, point, EXPLICIT_THRESHOLDS_NOTE
    tuning_split = select_threshold_split(selection.dataset, training_images) if is_test else split
    if tuning_split is None:
        _reject_requirement_on_test_split(requirement)
        defaults = dict.fromkeys(evaluator.predictor.class_names, PostprocessConfig.confidence)
        point = evaluator.predict_at_thresholds(split, config, defaults)
        return None, point, DEFAULT_THRESHOLD_NOTE
    results = evaluator.predict_images(tuning_split, replace(config, confidence=EVAL_MIN_SCORE))
    thresholds = evaluator.select_thresholds(tuning_split, results, requirement)
    point = evaluator.predict_at_thresholds(split, config, thresholds, None if is_test else results)
    return thresholds, point, THRESHOLDS_FROM_VAL_NOTE if is_test else None


def _reject_requirement_on_test_split(requirement: Requirement | None) -> None:
    if requirement:
        raise ConfigError(
            f"{requirement} needs a val split, since thresholds are never selected on a test split"
        )


def evaluate_results(
    results: str | Path,
    data: DatasetSource | Sequence[DatasetSource],
    split: str | None = None,
    *,
    confidence: float | None = None,
    max_detections: int | None = None,
    image_ids: str | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
) -> Scores:
    """Evaluate saved detections: a COCO results file, or the output of `detectors predict`.

    Args:
        confidence: Count only the detections that score above this. Defaults to all.
        image_ids: "numbers" or "names", for a COCO file whose IDs can be read either way.
        min_precision, min_recall: See `Detector.evaluate`.
    """
    requirement = Requirement.from_keywords(min_precision, min_recall)
    validate_range("confidence", confidence or 0, 0, 1)
    if max_detections is not None:
        validate_int("max_detections", max_detections)
    selection, detections, notes = read_saved_detections(
        Path(results).expanduser(), read_dataset(data), split, image_ids
    )
    if confidence:
        detections = {index: x.select(x.scores > confidence) for index, x in detections.items()}
    class_names, is_test = selection.dataset.class_names, selection.name == "test"
    if is_test:
        _reject_requirement_on_test_split(requirement)
        thresholds = dict.fromkeys(class_names, PostprocessConfig.confidence)
        notes.append(DEFAULT_THRESHOLD_NOTE)
    else:
        curves = compute_pr_curves(selection.split, class_names, detections)
        thresholds = select_thresholds(curves, requirement)
    point = OperatingPoint.from_thresholds(detections, thresholds, class_names)
    analysis = analyze_detections(selection.split, class_names, detections, max_detections, point)
    if requirement:
        notes.append(requirement.describe_outcome(analysis.best_f1, analysis.curves))
    max_detections_note = describe_max_detections(selection.split, max_detections)
    return Scores(
        selection,
        f"{results} on {selection.dataset.description}",
        list(filter(None, [selection.note, max_detections_note, *notes])),
        analysis,
        None if is_test else thresholds,
        value_range=selection.dataset.value_range,
    )


def predict_split(
    predictor: Predictor,
    split: Split,
    class_names: Sequence[str],
    max_detections: int | None = None,
) -> DetectionsByImage:
    """Return the detections that AP is computed on, with labels that index `class_names`."""
    evaluator, config = SplitEvaluator(predictor, class_names), get_eval_postprocess_config(split)
    if max_detections:
        config = replace(config, max_detections=max_detections)
    detections = evaluator.predict_for_ap(split, config)
    for warning in evaluator.collect_warnings(split):
        logger.warning(warning)
    return detections


class SplitEvaluator:
    """Runs `predictor` on the splits of a dataset, matching its classes to `class_names` by name.

    Attributes:
        read_errors: The messages of decoding errors, as an ordered set.
    """

    def __init__(self, predictor: Predictor, class_names: Sequence[str]) -> None:
        self.predictor, self.class_names = predictor, class_names
        self.read_errors: dict[str, None] = {}
        label_by_name = {name: label for label, name in enumerate(class_names)}
        self.dataset_label_map = torch.tensor(
            [label_by_name.get(name, -1) for name in predictor.class_names]
        )
        if (self.dataset_label_map < 0).all():
            raise DataError(
                f"the model's classes ({format_truncated_list(predictor.class_names)}) and the "
                f"dataset's ({format_truncated_list(class_names)}) share no name; check weights= "
                "and dataset.root=, or map the names with dataset.rename="
            )

    def predict_images(
        self,
        split: Split,
        config: PostprocessConfig,
        indices: Iterable[int] | None = None,
        predictor: Predictor | None = None,
    ) -> dict[int, Result]:
        """Return results without pixels by image index, for `indices` or else all of `split`.

        Inside `join_ranks`, each rank predicts on a part and receives all results.
        """
        indices = range(len(split)) if indices is None else indices
        index_by_path = {Path(split.paths[index]): index for index in indices}
        rank, rank_count = get_shard()
        shard_indices, errors = list(index_by_path.values())[rank::rank_count], list[DataError]()
        frames = (_build_frame(split.paths[index]) for index in shard_indices)
        results = (predictor or self.predictor).run(frames, config, errors.append)
        shard_results = {
            index_by_path[Path(str(result.source))]: replace(result, cached_pixels=None)
            for result in track_progress(results, len(shard_indices), "Evaluating")
        }
        self.read_errors.update(dict.fromkeys(sorted(map(str, chain(*gather_from_ranks(errors))))))
        merged = ChainMap(*gather_from_ranks(shard_results))
        return {index: merged[index] for index in index_by_path.values() if index in merged}

    def predict_for_ap(self, split: Split, config: PostprocessConfig) -> DetectionsByImage:
        """Predict on images padded to the full input size, as in training and published AP."""
        untrimmed = replace(self.predictor.preprocessing, trim_to=None)
        predictor = replace(self.predictor, preprocessing=untrimmed)
        results = self.predict_images(split, config, predictor=predictor)
        if not results:
            first_error = next(iter(self.read_errors), "")
            raise DataError(f"no image of the split could be decoded: {first_error}")
        return self._remap_to_dataset_labels(results)

    def select_thresholds(
        self, split: Split, results: Mapping[int, Result], requirement: Requirement | None
    ) -> dict[str, float]:
        """Return the thresholds for `requirement` on `results`, by class name."""
        curves = compute_pr_curves(split, self.class_names, self._remap_to_dataset_labels(results))
        return select_thresholds(curves, requirement, EVAL_MIN_SCORE)

    def predict_at_thresholds(
        self,
        split: Split,
        config: PostprocessConfig,
        thresholds: Mapping[str, float],
        cached_results: Mapping[int, Result] | None = None,
    ) -> OperatingPoint:
        """Return the detections that prediction gives at `thresholds`.

        `cached_results`, at `EVAL_MIN_SCORE`, are reused unless they reached `max_detections`.
        """
        by_label = resolve_class_thresholds(thresholds, None, self.predictor.class_names)
        results, indices = {}, None
        if cached_results is not None:
            results = {i: filter_by_thresholds(x, by_label) for i, x in cached_results.items()}
            indices = [index for index, result in results.items() if result.capped]
        results |= self.predict_images(split, override_class_thresholds(by_label, config), indices)
        dataset_thresholds = {name: x for name, x in thresholds.items() if name in self.class_names}
        return OperatingPoint(dataset_thresholds, self._remap_to_dataset_labels(results))

    def collect_warnings(self, split: Split) -> list[str]:
        """Return warnings on the classes of `split` that the model lacks, and on read errors."""
        annotated = [self.class_names[label] for label in np.unique(split.objects["label"])]
        warnings = []
        if unknown := [name for name in annotated if name not in self.predictor.class_names]:
            names = format_truncated_list(unknown)
            warnings.append(f"The model does not know these classes, which have AP 0: {names}")
        if errors := list(self.read_errors):
            messages = format_truncated_list(errors)
            warnings.append(f"Images excluded from the metrics ({len(errors):,}): {messages}")
        return warnings

    def _remap_to_dataset_labels(self, results: Mapping[int, Result]) -> DetectionsByImage:
        """Convert labels to the dataset's, and drop the detections of classes that it lacks."""
        detections = {}
        for index, result in results.items():
            labels = self.dataset_label_map[result.labels]
            detections[index] = Detections(result.boxes, result.scores, labels).select(labels >= 0)
        return detections


def _build_frame(path: str) -> Frame:
    """Return the frame of an entry of `Split.paths`.

    The predictor decodes files, and skips corrupt ones. A sample of a torch dataset is loaded
    here, so that its errors propagate.
    """
    return Frame(Path(path), path.load_pixels() if isinstance(path, LazyImage) else None)
