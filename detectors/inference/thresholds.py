"""Per-class score thresholds, resolved from `confidence=` and `classes=`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from detectors.errors import ConfigError, validate_choice, validate_range
from detectors.files import read_json
from detectors.inference.result import Result
from detectors.ops.nms import PostprocessConfig
from detectors.structures import is_tensor

Confidence = float | Mapping[str, float] | str | os.PathLike[str]
DISABLED_CLASS_THRESHOLD = 1.0  # no score is above it


def read_confidence(confidence: Confidence) -> float | Mapping[str, float]:
    """Return the content of `confidence` if it is the path of a JSON file, else `confidence`."""
    if not isinstance(confidence, str | os.PathLike):
        return confidence
    path = Path(confidence).expanduser()
    if not path.is_file() or not isinstance(content := read_json(path), dict):
        raise ConfigError(
            f"confidence must be a number, or a JSON file of numbers by class name; got {path}"
        )
    return content


def resolve_class_thresholds(
    confidence: Confidence, classes: Sequence[str | int] | None, class_names: Sequence[str]
) -> list[float]:
    """Return the score threshold of each label.

    A class that a mapping or JSON file omits gets the default threshold. A class that is not in
    `classes` gets `DISABLED_CLASS_THRESHOLD`.
    """
    confidence = read_confidence(confidence)
    if not isinstance(confidence, Mapping):
        validate_range("confidence", confidence, 0, 1)
        if classes is None:
            return [confidence] * len(class_names)
        confidence = dict.fromkeys(class_names, confidence)
    thresholds = {str(name): threshold for name, threshold in confidence.items()}
    enabled_names = set(class_names if classes is None else _resolve_classes(classes, class_names))
    for name in set(thresholds).difference(class_names):
        validate_choice("each class name in confidence", name, class_names)
    for name, threshold in thresholds.items():
        validate_range(f"the confidence of {name}", threshold, 0, 1)
    return [
        thresholds.get(name, PostprocessConfig.confidence)
        if name in enabled_names
        else DISABLED_CLASS_THRESHOLD
        for name in class_names
    ]


def _resolve_classes(classes: Any, class_names: Sequence[str]) -> list[str]:
    """Return the names of `classes`, which are names or indices into `class_names`.

    If a class name is itself a number, integers are names, so that each has one meaning.
    """
    if isinstance(classes, np.ndarray) or is_tensor(classes):
        classes = classes.tolist()
    if isinstance(classes, str | Integral):
        classes = [classes]
    allows_indices = not any(name.isdecimal() for name in class_names)
    names = []
    for item in classes:
        if allows_indices and isinstance(item, Integral) and not isinstance(item, bool):
            if not 0 <= int(item) < len(class_names):
                raise ConfigError(
                    f"each index in classes must be from 0 to {len(class_names) - 1}; got {item}"
                )
            names.append(class_names[int(item)])
        else:
            validate_choice("each of classes", str(item), class_names)
            names.append(str(item))
    return names


def override_class_thresholds(
    thresholds: Sequence[float], config: PostprocessConfig
) -> PostprocessConfig:
    """Return a copy of `config` with `thresholds`, which are indexed by label."""
    class_confidences = tuple(thresholds) if len(set(thresholds)) > 1 else None
    return replace(config, confidence=min(thresholds), class_confidences=class_confidences)


def is_above_threshold(result: Result, thresholds: Sequence[float]) -> np.ndarray:
    """Return a mask [K] of the detections that score above the threshold of their label."""
    _, scores, labels = result.arrays
    return scores > np.array(thresholds, scores.dtype)[labels]


def filter_by_thresholds(result: Result, thresholds: Sequence[float]) -> Result:
    """Return the result that prediction would have given at the higher `thresholds`."""
    cutoff = result.cutoff if result.cutoff > min(thresholds) else 0
    return replace(result[is_above_threshold(result, thresholds)], cutoff=cutoff)
