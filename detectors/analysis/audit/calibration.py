"""Calibrate a model's detections on a dataset's annotations, assuming that most are correct."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

from detectors.analysis.audit.matching import (
    FloatArray,
    ImageMatches,
    compute_box_areas,
    compute_pairwise_ioa,
    compute_pairwise_iou,
)

PRIOR_ERROR_RATE = 0.01  # per annotation and issue type
MAX_CALIBRATION_IMAGES = 2000  # enough for the few parameters that are fitted
PRIOR_STRENGTH = 2.0  # the weight of the L2 penalty on deviations from a prior
SCORE_EXPONENTS = (1.0, 1.5, 2.0)  # the first value is the prior
SCORE_SMOOTHING_VALUES = (0.02, 0.003, 0.008, 0.05, 0.12)  # the first value is the prior
PRIOR_BOX_ERROR = 0.2  # -log(IoU) of a correct annotation and a detection with a score of 0.5


class LogisticModel(NamedTuple):
    """Logistic regression with a bias per class, regularized towards a prior model."""

    weights: FloatArray
    class_biases: FloatArray

    @classmethod
    def fit(
        cls,
        features: FloatArray,
        classes: NDArray[np.int64],
        outcomes: NDArray[np.bool_],
        prior: "LogisticModel",
    ) -> "LogisticModel":
        """Fit the `outcomes` [N] from `features` [N, D] and `classes` [N] with L-BFGS."""
        initial_values, feature_count = np.concatenate(prior), features.shape[1]

        def compute_loss_and_gradient(values: FloatArray) -> tuple[float, FloatArray]:
            logits = features @ values[:feature_count] + values[feature_count:][classes]
            errors, deviation = expit(logits) - outcomes, values - initial_values
            bias_gradient = np.bincount(classes, errors, len(prior.class_biases))
            loss = (np.logaddexp(0, logits) - outcomes * logits).sum()
            gradient = np.concatenate([errors @ features, bias_gradient])
            return (
                loss + PRIOR_STRENGTH * deviation @ deviation / 2,
                gradient + PRIOR_STRENGTH * deviation,
            )

        fitted = minimize(compute_loss_and_gradient, initial_values, jac=True, method="L-BFGS-B").x
        return cls(fitted[:feature_count], fitted[feature_count:])

    def compute_logits(self, features: FloatArray, classes: NDArray[np.int64]) -> FloatArray:
        """Return the log odds [N] for `features` [N, D] and `classes` [N]."""
        return features @ self.weights + self.class_biases[classes]


class Calibration:
    """Fitted models of a detector's precision, miss rate, box error and class confusion."""

    def __init__(self, images: Sequence[ImageMatches], num_classes: int) -> None:
        images = images[:: math.ceil(len(images) / MAX_CALIBRATION_IMAGES)]
        labels = np.concatenate([image.annotations["label"] for image in images])
        self.annotations_per_image = (len(labels) + 1) / len(images)
        self.class_frequencies = (np.bincount(labels, minlength=num_classes) + 1) / (
            len(labels) + num_classes
        )
        self._object_model = LogisticModel.fit(
            np.concatenate([_compute_candidate_features(image) for image in images]),
            np.concatenate([image.classes for image in images]),
            np.concatenate([np.isin(range(len(x.boxes)), x.pairs[1]) for x in images]),
            LogisticModel(np.array([1.0, 1, 0, -1, 0, 0, 0]), np.zeros(num_classes)),
        )
        self._miss_model = LogisticModel.fit(
            np.concatenate([_compute_annotation_features(image) for image in images]),
            labels,
            np.concatenate([~np.isin(range(len(x.annotations)), x.pairs[0]) for x in images]),
            LogisticModel(np.array([-3.0, -0.5, 0, 0, 0]), np.zeros(num_classes)),
        )
        self._error_weights = _fit_box_error_weights(images)
        self._score_exponent, self._score_smoothing = self._fit_class_score_parameters(images)

    def compute_object_odds(self, image: ImageMatches) -> FloatArray:
        """Return the odds [K] that each candidate is an object that this dataset annotates."""
        return np.exp(
            self._object_model.compute_logits(_compute_candidate_features(image), image.classes)
        )

    def compute_miss_probabilities(self, image: ImageMatches) -> FloatArray:
        """Return the probability [G] that each annotated object gets no candidate."""
        return expit(
            self._miss_model.compute_logits(
                _compute_annotation_features(image), image.annotations["label"]
            )
        )

    def compute_expected_box_errors(self, image: ImageMatches) -> FloatArray:
        """Return the expected -log(IoU) [K] of each candidate with a correct annotation."""
        return np.exp(_compute_error_features(image) @ self._error_weights)

    def compute_class_probabilities(self, image: ImageMatches) -> FloatArray:
        """Return the probability [G, K] that a candidate object has an annotation's class."""
        frequencies = self.class_frequencies[image.annotations["label"], None]
        return _blend_with_class_prior(
            image.compute_class_score_fractions(self._score_exponent),
            frequencies,
            image.scores,
            self._score_smoothing,
        )

    def _fit_class_score_parameters(self, images: Sequence[ImageMatches]) -> tuple[float, float]:
        """Return the exponent and smoothing of class scores with the highest likelihood."""
        scores = np.concatenate([image.scores[image.pairs[1]] for image in images])
        labels = np.concatenate([image.annotations["label"][image.pairs[0]] for image in images])
        frequencies, log_likelihoods = self.class_frequencies[labels], {}
        for exponent in SCORE_EXPONENTS:
            fractions = np.concatenate(
                [image.compute_class_score_fractions(exponent)[image.pairs] for image in images]
            )
            for smoothing in SCORE_SMOOTHING_VALUES:
                probabilities = (
                    _blend_with_class_prior(fractions, frequencies, scores, smoothing)
                    + PRIOR_ERROR_RATE * frequencies
                )
                log_likelihoods[exponent, smoothing] = np.log(probabilities).sum()
        log_likelihoods[SCORE_EXPONENTS[0], SCORE_SMOOTHING_VALUES[0]] += PRIOR_STRENGTH
        return max(log_likelihoods, key=log_likelihoods.__getitem__)


def _blend_with_class_prior(
    fractions: FloatArray, frequencies: FloatArray, scores: FloatArray, smoothing: float
) -> FloatArray:
    """Blend class score `fractions` with the class `frequencies`, more strongly at low `scores`."""
    return (scores * fractions + smoothing * frequencies) / (scores + smoothing)


def _fit_box_error_weights(images: Sequence[ImageMatches]) -> FloatArray:
    """Fit a ridge regression to the log box errors of the paired candidates."""
    features = np.concatenate([_compute_error_features(image)[image.pairs[1]] for image in images])
    ious = [
        compute_pairwise_iou(image.annotations["box"], image.boxes)[image.pairs] for image in images
    ]
    errors = np.log(-np.log(np.concatenate(ious).clip(max=0.98)))
    prior = np.array([np.log(PRIOR_BOX_ERROR), -0.15, 0])
    ridge = features.T @ features + PRIOR_STRENGTH * np.eye(len(prior))
    return prior + np.linalg.solve(ridge, features.T @ (errors - features @ prior))


def _compute_error_features(image: ImageMatches) -> FloatArray:
    """Return the constant, score logit and log size [K, 3] of each candidate."""
    return _compute_candidate_features(image)[:, :3]


def _compute_candidate_features(image: ImageMatches) -> FloatArray:
    """Return the features [K, 7] that predict whether a candidate is an object.

    They are a constant, the score logit, the log size, the overlap in both directions with
    higher-scoring candidates of the same class, contact with the border, and the clipped logit.
    """
    boxes, logits = image.boxes, logit(image.scores.clip(1e-6, 0.999))
    is_higher_ranked = np.tri(len(boxes), k=-1) * (image.classes[:, None] == image.classes)
    weight = is_higher_ranked * image.scores
    ioa = compute_pairwise_ioa(boxes, boxes)
    return np.column_stack(
        [
            np.ones(len(boxes)),
            logits,
            _compute_log_size(boxes, image),
            4 * (weight * ioa).max(1, initial=0),
            4 * (weight * ioa.T).max(1, initial=0),
            _is_at_border(boxes, image),
            logits.clip(min=-1),
        ]
    )


def _compute_annotation_features(image: ImageMatches) -> FloatArray:
    """Return the miss model's features [G, 5]: constant, size, overlap, border, difficult."""
    boxes = image.annotations["box"]
    overlap = compute_pairwise_iou(boxes, boxes) * (1 - np.eye(len(boxes)))
    return np.column_stack(
        [
            np.ones(len(boxes)),
            _compute_log_size(boxes, image),
            4 * overlap.max(1, initial=0),
            _is_at_border(boxes, image),
            image.annotations["difficult"],
        ]
    )


def _compute_log_size(boxes: FloatArray, image: ImageMatches) -> FloatArray:
    """Return the log size of `boxes`, which is 0 at an eighth of the image size."""
    return np.log(8 * np.sqrt(compute_box_areas(boxes) / np.prod(image.size)))


def _is_at_border(boxes: FloatArray, image: ImageMatches) -> NDArray[np.bool_]:
    height, feature_count = image.size
    return np.abs(boxes - (0, 0, feature_count, height)).min(1) < 0.005 * max(image.size)
