"""Initialize the outputs of added classes from those of the most similar kept classes.

A new output has few negatives, so from a random start it learns to fire on every object. The
outputs of similar classes already reject most other objects.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detectors.datasets.dataset import Split
from detectors.errors import DataError
from detectors.models import DetectionNetwork
from detectors.ops.boxes import box_iou
from detectors.tasks.model_labels import SAME_OBJECT_IOU
from detectors.tasks.teacher import Teacher

IMAGES_PER_CLASS = 32
MIN_SIMILARITY = 0.1  # the teacher's mean total score on a box of the new class


def measure_class_similarity(teacher: Teacher, split: Split, label: int) -> Tensor:
    """Return the mean score [C] that `teacher` gives each class on the boxes of `label`."""
    indices = np.unique(split.image_indices[split.objects["label"] == label])
    scores, box_count = torch.zeros(len(teacher.class_names)), 0
    for index in indices[:: max(-(-len(indices) // IMAGES_PER_CLASS), 1)].tolist():
        try:
            (detections,) = teacher.detect([split.paths[index]])
        except DataError:  # reported when the image is loaded for training
            continue
        objects = split.get_objects(index)
        boxes = torch.tensor(objects["box"][objects["label"] == label])
        is_on_box = (box_iou(detections.boxes[:, None], boxes) > SAME_OBJECT_IOU).any(1)
        scores.index_add_(0, detections.labels, detections.scores * is_on_box)
        box_count += len(boxes)
    return scores / max(box_count, 1)


def imprint_new_classes(
    network: DetectionNetwork, teacher: Teacher, split: Split, labels: Sequence[int]
) -> dict[int, int]:
    """Set the output rows of `labels` to means of other rows, weighted by their similarity.

    Returns:
        For each label that `teacher` detects as other classes, the most similar of those.
    """
    nearest_labels, outputs = {}, network.list_class_outputs()
    for label in labels:
        similarity = measure_class_similarity(teacher, split, label)
        if similarity.sum() < MIN_SIMILARITY:
            continue
        nearest_labels[label] = int(similarity.argmax())
        for _, _, tensor, row_labels in outputs:
            tensor[row_labels == label] = sum(
                similarity[other] / similarity.sum() * tensor[row_labels == other]
                for other in similarity.nonzero()[:, 0]
            )
    return nearest_labels
