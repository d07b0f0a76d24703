"""Select per-class score thresholds for the best F1, or for a required precision or recall."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from detectors.errors import ConfigError, validate_range
from detectors.evaluation.voc import PRCurve, ThresholdMetrics


@dataclass(frozen=True)
class Requirement:
    """The `minimum` that each class must reach in `metric`."""

    metric: Literal["precision", "recall"]
    minimum: float

    @classmethod
    def from_keywords(cls, min_precision: float | None, min_recall: float | None) -> Self | None:
        """Return the requirement that one of the keywords sets, or None if neither is set."""
        if min_precision is not None and min_recall is not None:
            raise ConfigError(
                f"set either min_precision or min_recall; got {min_precision} and {min_recall}"
            )
        if min_precision is not None:
            return cls("precision", min_precision)
        return None if min_recall is None else cls("recall", min_recall)

    def __post_init__(self) -> None:
        validate_range(f"min_{self.metric}", self.minimum, 0, 1)

    def __str__(self) -> str:
        return f"min_{self.metric}={self.minimum:g}"

    def select_point(self, curve: PRCurve, candidates: np.ndarray) -> int:
        """Return the index among `candidates` that meets the minimum and maximizes the other rate.

        If none meets it, return the closest one.
        """
        required, other = curve.precision[candidates], curve.recall[candidates]
        if self.metric == "recall":
            required, other = other, required
        return int(candidates[np.lexsort([required, other, required.clip(max=self.minimum)])[-1]])

    def describe_outcome(
        self, metrics: Mapping[str, ThresholdMetrics], curves: Mapping[str, PRCurve]
    ) -> str:
        """Return a note that names each class of `curves` whose `metrics` are below the minimum."""
        values = {
            name: (metrics[name][self.metric] or 0) if name in metrics else 0 for name in curves
        }
        failures = [f"{name} ({x:.3f})" for name, x in values.items() if x < self.minimum]
        if not failures:
            return f"Every annotated class reaches {self}."
        return f"These classes do not reach {self}: {', '.join(failures)}."


def select_thresholds(
    curves: Mapping[str, PRCurve], requirement: Requirement | None = None, min_score: float = 0
) -> dict[str, float]:
    """Return a threshold of at least `min_score` for each class that has a true positive.

    It lies midway between two scores, and maximizes F1 unless there is a `requirement`.
    """
    thresholds = {}
    for name, curve in curves.items():
        if not curve.recall.any():
            continue
        scores, precision, recall = curve
        next_scores = np.append(scores[1:], scores[-1] * 0.99)
        candidates = np.flatnonzero(np.append(np.diff(scores) < 0, True))  # never between ties
        if requirement:
            index = requirement.select_point(curve, candidates)
        else:
            f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
            index = candidates[f1[candidates].argmax()]
        thresholds[name] = max(float(scores[index] + next_scores[index]) / 2, min_score)
    return thresholds
