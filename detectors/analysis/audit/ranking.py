"""Estimate the probability that each annotation is wrong, and that each detection lacks one.

An annotation has competing hypotheses: it is correct, and its object was detected or missed; it has
a loose box or a wrong class on a detected object; or there is no object. Each has a likelihood, and
belief propagation (Williams and Lau 2014) associates candidates with annotations one to one, so
that one annotation error yields one issue.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.analysis.audit.calibration import PRIOR_ERROR_RATE, Calibration
from detectors.analysis.audit.matching import (
    FloatArray,
    ImageMatches,
    compute_box_areas,
    compute_pairwise_iou,
)
from detectors.datasets.dataset import Split
from detectors.evaluation.coco import DetectionsByImage

IssueType = Literal["missing", "spurious", "wrong_class", "loose"]
Box = tuple[float, float, float, float]
MIN_ISSUE_PROBABILITY = 0.005
LOOSE_BOX_ERROR = 0.7  # -log(IoU) of a loose box with its object, for an IoU of 0.5
TAIL_INDEX = 6  # of the box error distribution; a lower value gives a heavier tail
LOG_SHAPE_VOLUME = 10  # the range of log box widths times the range of log box heights
BELIEF_PROPAGATION_ITERATIONS = 8


class Prediction(NamedTuple):
    """A candidate object, with the index and score of its top class."""

    box: Box
    label: int
    score: float


class ScoredIssue(NamedTuple):
    """A probable annotation error. For "missing", `box` and `label` are the prediction's."""

    probability: float
    image_index: int
    issue_type: IssueType
    box: Box
    label: int
    prediction: Prediction | None


def find_label_issues(
    split: Split, detections: DetectionsByImage, is_known_class: NDArray[np.bool_]
) -> list[ScoredIssue]:
    """Return the probable annotation errors in `split`, by descending probability.

    Args:
        detections: multi-label detections at a very low score threshold.
        is_known_class: [C] whether the model has each of the dataset's classes.
    """
    images = {
        index: ImageMatches.from_detections(split, index, image_detections, is_known_class)
        for index, image_detections in detections.items()
    }
    if not images:
        return []
    calibration = Calibration(list(images.values()), len(is_known_class))
    issues: list[ScoredIssue] = []
    for index, image in images.items():
        issues += _score_image_issues(index, image, calibration)
    return sorted(issues, key=lambda issue: -issue.probability)


def _score_image_issues(
    index: int, image: ImageMatches, calibration: Calibration
) -> Iterator[ScoredIssue]:
    """Yield the issues of image `index` with a probability of at least `MIN_ISSUE_PROBABILITY`."""
    boxes, classes = image.annotations["box"], image.annotations["label"]
    frequencies, areas = calibration.class_frequencies, compute_box_areas(boxes)

    # Likelihoods [G] of an annotation without a candidate. The class of an erroneous annotation
    # follows an even mixture of the class frequencies and the uniform distribution.
    error_class_prior = (frequencies + 1 / len(frequencies))[classes] / 2
    box_prior = calibration.annotations_per_image * areas / np.prod(image.size) / LOG_SHAPE_VOLUME
    missed = box_prior * frequencies[classes] * calibration.compute_miss_probabilities(image)
    spurious = box_prior * error_class_prior * PRIOR_ERROR_RATE

    # Likelihoods [G, K] of an annotation on a candidate.
    odds, iou = calibration.compute_object_odds(image), compute_pairwise_iou(boxes, image.boxes)
    errors = -np.log(iou.clip(min=1e-9))
    tight = odds * _compute_box_density(errors, calibration.compute_expected_box_errors(image))
    same_class = calibration.compute_class_probabilities(image)
    correct = tight * same_class
    wrong_class = tight * (1 - same_class) * PRIOR_ERROR_RATE * error_class_prior[:, None]
    loose = odds * _compute_box_density(errors, LOOSE_BOX_ERROR) * same_class * PRIOR_ERROR_RATE
    on_object = correct + wrong_class + loose

    # Odds [K] of an unannotated object. A candidate that overlaps an annotation of its class is
    # more often a localization error than a separate object.
    same_class_iou = (iou * (classes[:, None] == image.classes)).max(0, initial=0)
    unannotated = odds * PRIOR_ERROR_RATE * (1 - same_class_iou) ** 4

    paired, unpaired_annotation, unpaired_candidate = _compute_match_probabilities(
        on_object / np.outer(missed + spurious, 1 + unannotated)
    )
    by_candidate = {
        "wrong_class": paired * wrong_class / on_object,
        "loose": paired * loose / on_object,
    }
    probabilities: dict[IssueType, FloatArray] = {
        "spurious": unpaired_annotation * spurious / (missed + spurious),
        "wrong_class": by_candidate["wrong_class"].sum(1),
        "loose": by_candidate["loose"].sum(1),
    }
    total = sum(probabilities.values(), np.zeros(len(boxes)))
    for row in np.flatnonzero(total >= MIN_ISSUE_PROBABILITY):
        issue_type = max(probabilities, key=lambda key: probabilities[key][row])
        prediction = None
        if issue_type != "spurious":
            prediction = _get_prediction(image, by_candidate[issue_type][row].argmax())
        box = tuple(boxes[row].tolist())
        yield ScoredIssue(float(total[row]), index, issue_type, box, int(classes[row]), prediction)
    missing = unpaired_candidate * unannotated / (1 + unannotated)
    for column in np.flatnonzero(missing >= MIN_ISSUE_PROBABILITY):
        prediction = _get_prediction(image, column)
        yield ScoredIssue(
            float(missing[column]), index, "missing", prediction.box, prediction.label, prediction
        )


def _get_prediction(image: ImageMatches, column: np.intp) -> Prediction:
    box = tuple(image.boxes[column].tolist())
    return Prediction(box, int(image.classes[column]), float(image.scores[column]))


def _compute_box_density(errors: FloatArray, expected_error: FloatArray | float) -> FloatArray:
    """Return the probability density of a box with the error `errors`, which is -log(IoU).

    The error approximates the sum of the relative errors of the four edges, whose distribution is
    modeled as Laplace with a heavier tail.
    """
    scale = expected_error / 4
    return (1 + errors / (TAIL_INDEX * scale)) ** -(TAIL_INDEX + 4.0) / (2 * scale) ** 4


def _compute_match_probabilities(weights: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Approximate the marginals of a one-to-one matching whose pairs have the odds `weights`.

    Returns:
        The probability of each pair [G, K], of each row being unpaired [G], and of each column
        being unpaired [K].
    """
    column_messages = np.ones_like(weights)
    for _ in range(BELIEF_PROPAGATION_ITERATIONS):
        row_weights = weights * column_messages
        row_messages = weights / (1 + (row_weights.sum(1, keepdims=True) - row_weights).clip(min=0))
        column_messages = 1 / (1 + (row_messages.sum(0) - row_messages).clip(min=0))
    row_weights = weights * column_messages
    unpaired_rows = 1 / (1 + row_weights.sum(1))
    return row_weights * unpaired_rows[:, None], unpaired_rows, 1 / (1 + row_messages.sum(0))
