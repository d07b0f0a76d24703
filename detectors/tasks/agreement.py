"""Validate the classes that have no annotations, by their agreement with the teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from detectors.datasets.dataset import OBJECT_DTYPE, Split
from detectors.errors import DataError
from detectors.evaluation.coco import compute_coco_metrics
from detectors.evaluation.evaluator import predict_split
from detectors.inference.predictor import Predictor
from detectors.ops.boxes import box_iou, box_wh
from detectors.tasks.model_labels import SAME_OBJECT_IOU
from detectors.tasks.teacher import Teacher

if TYPE_CHECKING:
    from detectors.tasks.base import DetectionTask

SELECTION_KEY = "val/selection_score"


@dataclass(frozen=True)
class AgreementEvaluator:
    """Computes the AP50 against model-labelled boxes, and the score that selects `best.ckpt`.

    Attributes:
        reference: held-out images with the teachers' detections, from `label_split`.
        class_fraction: the fraction of `class_names` that are validated this way.
    """

    reference: Split
    class_names: Sequence[str]
    class_fraction: float

    def compute_agreement(self, predictor: Predictor) -> float:
        """Return the AP50 of `predictor` on `reference`."""
        detections = predict_split(predictor, self.reference, self.class_names)
        return compute_coco_metrics(self.reference, self.class_names, detections).ap50

    def compute_selection_score(self, ap: float, agreement: float) -> float:
        """Estimate the mAP of all classes, as if the teacher had the mAP `ap` on its own."""
        return ap * (1 - self.class_fraction * (1 - agreement))

    def derive_metrics(
        self, task: "DetectionTask[Any]", metrics: dict[str, float]
    ) -> dict[str, float]:
        """Return the agreement and the selection score of `task`, whose own are `metrics`."""
        if "ap" not in metrics:
            return {}
        predictor = Predictor.from_model(
            task.trained_model(), device=task.device, dtype=task.prediction_dtype
        )
        agreement = self.compute_agreement(predictor)
        score = self.compute_selection_score(metrics["ap"], agreement)
        return {"agreement": agreement, "selection_score": score}


def label_split(split: Split, teachers: Sequence[Teacher], labels: Sequence[int]) -> Split:
    """Return `split` with the detections of `teachers` for `labels` in place of its objects.

    A detection is marked as difficult, so that it does not count, if it is uncertain or lies on an
    annotated object: the teacher may have taken that for a class that it knows.
    """
    parts = []
    for index, path in enumerate(split.paths):
        annotated = torch.tensor(split.get_objects(index)["box"].copy())
        image_parts = [np.zeros(0, OBJECT_DTYPE)]
        for teacher in teachers:
            try:
                ((boxes, scores, predicted_labels),) = teacher.detect([path])
            except DataError:  # reported when the image is evaluated
                break
            is_annotated = (box_iou(boxes[:, None], annotated) > SAME_OBJECT_IOU).any(1)
            objects = np.zeros(len(boxes), OBJECT_DTYPE)
            objects["box"], objects["label"] = boxes.numpy(), predicted_labels.numpy()
            objects["area"] = box_wh(boxes).prod(1).numpy()
            objects["difficult"] = (is_annotated | (scores < teacher.threshold)).numpy()
            image_parts.append(objects[np.isin(objects["label"], labels)])
        parts.append(np.concatenate(image_parts))
    offsets = np.cumsum([0, *map(len, parts)])
    return replace(split, objects=np.concatenate(parts), offsets=offsets, annotated_classes={})
