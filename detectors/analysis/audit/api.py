"""`detectors.audit`: rank a dataset's probable annotation errors with a trained model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from detectors.analysis.audit.ranking import ScoredIssue, find_label_issues
from detectors.analysis.audit.report import OUTPUT_FILES, Audit, Detection, LabelIssue, write_audit
from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.reader import DatasetSource, read_dataset
from detectors.datasets.training_images import TrainingImages, find_seen_images
from detectors.detector import Detector
from detectors.errors import validate_choice, validate_int
from detectors.evaluation.coco import DetectionsByImage, get_eval_postprocess_config
from detectors.evaluation.evaluator import SplitEvaluator, apply_explicit_value_range
from detectors.evaluation.splits import select_split
from detectors.files import resolve_output_directory
from detectors.keywords import validate_keywords
from detectors.output import OutputDirectory

TRAINING_OVERLAP_NOTE = (
    "A model fits the annotation errors in its training images, which hides them."
)
EXTRA_DETECTION_COUNT = 200  # per image, in addition to the limit used for evaluation
MAX_LISTED_READ_ERRORS = 8


@validate_keywords
def audit(
    weights: Detector | str | Path,
    data: DatasetSource | Sequence[DatasetSource],
    output: str | Path | None = None,
    *,
    split: str = "all",
    samples: int = 120,
    tile: int | None = None,
    batch_size: int | None = None,
) -> Audit:
    """Rank probable annotation errors, and write `suspects.jsonl` and `report.html`.

    Args:
        weights: a `Detector`, or an argument of `Detector.load`.
        data: a `Dataset`, or an argument of `read_dataset`.
        output: the output directory; by default a new one under runs/.
        split: "train", "val", "test" or "all". "val" is the split that `evaluate` uses.
        samples: the number of issues that the report shows.
        tile, batch_size: as in `Detector.stream`.
    """
    validate_int("samples", samples, minimum=0)
    output_directory = OutputDirectory(
        resolve_output_directory(output, "audit"), "audit", OUTPUT_FILES
    ).path
    detector = weights if isinstance(weights, Detector) else Detector.load(weights)
    dataset = read_dataset(data)
    training_images, selection_note = detector.resolve_training_images(dataset), None
    validate_choice("split", split, dict.fromkeys(["all", "val", *dataset.splits]))
    splits = {name: x for name, x in dataset.splits.items() if split in ("all", name)}
    if split == "val":
        selection = select_split(dataset, split, training_images)
        splits, selection_note = {split: selection.split}, selection.note
    class_names = dataset.class_names
    is_known_class = np.isin(class_names, detector.class_names)
    predictor = detector.build_predictor(tile=tile, batch_size=batch_size)
    predictor = apply_explicit_value_range(predictor, dataset)
    evaluator = SplitEvaluator(predictor, class_names)

    issues, image_count, annotation_count, trained_count = [], 0, 0, 0
    for split_name, subset, is_trained in _iter_audit_subsets(splits, training_images):
        detections = predict_low_score_detections(evaluator, subset)
        for issue in find_label_issues(subset, detections, is_known_class):
            issues.append(_build_label_issue(issue, subset, class_names, split_name, is_trained))
        objects = subset.objects[np.isin(subset.image_indices, list(detections))]
        annotation_count += int((is_known_class[objects["label"]] & ~objects["crowd"]).sum())
        image_count += len(detections)
        if is_trained:
            trained_count += len(detections)

    notes = [_describe_training_overlap(trained_count, image_count), selection_note]
    if training_images is None:
        notes.append(_describe_possible_training_overlap(detector, dataset, split))
    if unknown_names := np.array(class_names)[~is_known_class].tolist():
        notes.append(
            f"The model lacks these classes, so their annotations were not checked: "
            f"{', '.join(unknown_names)}. If it has them under other names, set dataset.rename."
        )
    if read_errors := list(evaluator.read_errors):
        examples = "; ".join(read_errors[:MAX_LISTED_READ_ERRORS])
        notes.append(f"Unreadable images that were skipped ({len(read_errors):,}): {examples}")
    model_name = detector.weights.name if detector.weights else detector.network.display_name
    result = Audit(
        sorted(issues, key=lambda issue: -issue.score),
        f"Checked {annotation_count:,} annotations in {image_count:,} images of "
        f"{dataset.description} with {model_name}.",
        list(filter(None, notes)),
        output_directory,
    )
    write_audit(result, dataset, samples, predictor.preprocessing.value_range)
    return result


def predict_low_score_detections(evaluator: SplitEvaluator, split: Split) -> DetectionsByImage:
    """Return detections down to the evaluation threshold, to tell hard objects from background."""
    config = get_eval_postprocess_config(split)
    return evaluator.predict_for_ap(
        split, replace(config, max_detections=config.max_detections + EXTRA_DETECTION_COUNT)
    )


def _iter_audit_subsets(
    splits: dict[str, Split], training_images: TrainingImages | None
) -> Iterator[tuple[str, Split, bool]]:
    """Yield (split name, subset, whether the weights were trained on it), each image once.

    Training images are calibrated separately, since their detections have much higher scores.
    """
    visited_paths: set[str] = set()
    for name, split in splits.items():
        is_new = np.array([path not in visited_paths for path in split.paths], bool)
        trained_mask = find_seen_images(training_images, split.paths).is_trained
        visited_paths.update(split.paths)
        for is_trained in (False, True):
            if (mask := is_new & (trained_mask == is_trained)).any():
                yield name, split.select_images(mask), is_trained


def _describe_possible_training_overlap(detector: Detector, dataset: Dataset, split: str) -> str:
    """Return the note for weights that do not record their training images."""
    overlap = "The weights may have been trained on these images"
    has_same_classes = sorted(detector.class_names) == sorted(dataset.class_names)
    if has_same_classes and split in ("all", "train") and (train := dataset.splits.get("train")):
        overlap = (
            f"The weights have this dataset's classes, so they were probably trained on most or "
            f"all of its {len(train):,} training images"
        )
    return f"{overlap}; they do not record their training images. {TRAINING_OVERLAP_NOTE}"


def _describe_training_overlap(trained_count: int, image_count: int) -> str | None:
    """Return the note on audited images that the weights were trained on, or None without any."""
    if not trained_count:
        return None
    return (
        f"The weights were trained on {trained_count:,} of these {image_count:,} images. "
        f"{TRAINING_OVERLAP_NOTE} To check those fully, use weights trained on other images."
    )


def _build_label_issue(
    issue: ScoredIssue, subset: Split, class_names: Sequence[str], split_name: str, is_trained: bool
) -> LabelIssue:
    """Resolve the image and class indices of `issue` to a path and class names."""
    detection = None
    if prediction := issue.prediction:
        detection = Detection(prediction.box, class_names[prediction.label], prediction.score)
    return LabelIssue(
        source=Path(subset.paths[issue.image_index]),
        kind=issue.issue_type,
        box=issue.box,
        label=class_names[issue.label],
        score=issue.probability,
        detection=detection,
        split=split_name,
        trained_on=is_trained,
    )
