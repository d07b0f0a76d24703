"""R-CNN's second and third stage: an SVM and a box regressor per class, in bounded memory."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from detectors.errors import validate_int, validate_range

HARD_NEGATIVE_MARGIN = -1.0  # a negative with a higher SVM score is hard
MAX_EXAMPLE_BYTES = 1 << 30  # summed over all classes
MIN_EXAMPLES = 100


@dataclass(frozen=True)
class HeadSettings:
    """Hyperparameters of R-CNN's SVMs and box regressors.

    Attributes:
        positive_iou, negative_iou: the thresholds on a region's IoU with the boxes of a class
            that make it a positive or a negative for that class's SVM.
        regression_iou: the minimum IoU of the regions on which the regressor is fitted.
        feature_norm: the mean L2 norm to which features are scaled; `svm_c` and `ridge` assume it.
        regions_per_image: the number of regions used per image.
        max_examples: the limit per class on positives, negatives and regression examples, each.
    """

    svm_c: float = 1.0
    ridge: float = 0.1
    feature_norm: float = 1.0
    positive_iou: float = 0.5
    negative_iou: float = 0.3
    regression_iou: float = 0.5
    regions_per_image: int = 256
    max_examples: int = 3000

    def __post_init__(self) -> None:
        for name in ("svm_c", "ridge", "feature_norm"):
            validate_range(name, getattr(self, name), 1e-9)
        for name in ("positive_iou", "negative_iou", "regression_iou"):
            validate_range(name, getattr(self, name), 0, 1)
        validate_int("regions_per_image", self.regions_per_image)
        validate_int("max_examples", self.max_examples)


class PriorityReservoir:
    """A buffer that keeps the `capacity` rows of highest priority among all that are added."""

    def __init__(self, capacity: int, feature_count: int) -> None:
        self.capacity = capacity
        self.rows, self.priorities = torch.empty(0, feature_count), torch.empty(0)

    def add(self, rows: Tensor, priorities: Tensor | None = None) -> None:
        """Add `rows`. Without `priorities`, the buffer holds a uniform random sample."""
        priorities = torch.rand(len(rows)) if priorities is None else priorities
        priorities = torch.cat([self.priorities, priorities])
        self.priorities, keep_indices = priorities.topk(
            min(self.capacity, len(priorities)), sorted=False
        )
        self.rows = torch.cat([self.rows, rows])[keep_indices]


class ClassExamples:
    """The positives, hard negatives and regression examples of one class, and its SVM."""

    def __init__(self, settings: HeadSettings, feature_count: int, num_classes: int) -> None:
        memory_limit = max(MAX_EXAMPLE_BYTES // (3 * 4 * feature_count * num_classes), MIN_EXAMPLES)
        capacity = min(settings.max_examples, memory_limit)
        self.settings, self.feature_count = settings, feature_count
        self.positives = PriorityReservoir(capacity, feature_count)
        self.negatives = PriorityReservoir(capacity, feature_count)
        self.regression_examples = PriorityReservoir(capacity, feature_count + 4)
        self.weight, self.bias = torch.zeros(feature_count), 0.0

    def add(self, features: Tensor, iou: Tensor, deltas: Tensor) -> None:
        """Add regions: `features` [N, D], best `iou` [N] with this class, and `deltas` [N, 4]."""
        self.positives.add(features[iou >= self.settings.positive_iou])
        self.regression_examples.add(
            torch.cat([features, deltas], 1)[iou >= self.settings.regression_iou]
        )
        negatives = features[iou < self.settings.negative_iou]
        self.negatives.add(negatives, self._compute_hardness(negatives))

    def fit_svm(self) -> None:
        """Fit the SVM on the current examples, and rescore the negatives with it."""
        from sklearn.exceptions import ConvergenceWarning  # slow to import
        from sklearn.svm import LinearSVC

        if len(self.positives.rows) and len(self.negatives.rows):
            features, labels = self._get_svm_examples()
            scale = self._compute_feature_scale(features)
            svm = LinearSVC(
                C=self.settings.svm_c,
                loss="hinge",
                tol=0.01,
                intercept_scaling=self.settings.feature_norm,
                random_state=0,
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                svm.fit(features * scale, labels)
            self.weight = torch.from_numpy(svm.coef_[0] * scale).float()
            self.bias = float(svm.intercept_[0])
            self.negatives.priorities = self._compute_hardness(self.negatives.rows)

    @torch.no_grad()
    def fit_linear_heads(self, label: int, svms: nn.Linear, regressors: nn.Linear) -> None:
        """Fit both heads, and write them into the rows of `label` in `svms` and `regressors`.

        The SVM is calibrated by Platt scaling (Platt 1999); the regressor is a ridge regression.
        """
        from sklearn.linear_model import LogisticRegression, Ridge

        self.fit_svm()
        # Without negatives the probability is a constant 1, and without positives 0.
        slope, offset = 0.0, (20.0 if len(self.positives.rows) else -20.0)
        if len(self.positives.rows) and len(self.negatives.rows):
            features, labels = self._get_svm_examples()
            platt = LogisticRegression().fit((features @ self.weight + self.bias)[:, None], labels)
            slope, offset = max(float(platt.coef_[0, 0]), 1e-3), float(platt.intercept_[0])
        svms.weight[label], svms.bias[label] = slope * self.weight, slope * self.bias + offset

        rows = slice(4 * label, 4 * label + 4)
        regressors.weight[rows], regressors.bias[rows] = 0, 0
        if len(self.regression_examples.rows):
            features, deltas = self.regression_examples.rows.double().split(
                [self.feature_count, 4], 1
            )
            scale = self._compute_feature_scale(features)
            ridge = Ridge(self.settings.ridge).fit(features * scale, deltas)
            regressors.weight[rows] = torch.from_numpy(ridge.coef_ * scale).float()
            regressors.bias[rows] = torch.from_numpy(ridge.intercept_).float()

    def _compute_hardness(self, negatives: Tensor) -> Tensor:
        """Return the priority of `negatives`: the SVM score, with random ties among easy ones."""
        scores = (negatives @ self.weight + self.bias).clamp(min=HARD_NEGATIVE_MARGIN)
        return scores + 1e-3 * torch.rand(len(negatives))

    def _get_svm_examples(self) -> tuple[Tensor, np.ndarray]:
        rows = self.positives.rows, self.negatives.rows
        return torch.cat(rows), np.repeat([1, 0], [len(part) for part in rows])

    def _compute_feature_scale(self, features: Tensor) -> float:
        return self.settings.feature_norm / max(float(features.norm(dim=1).mean()), 1e-6)
