"""Group one image's detections into candidate objects, and pair those with its annotations."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from detectors.datasets.dataset import Objects, Split
from detectors.ops.boxes import box_iou
from detectors.structures import Detections, Size

FloatArray = NDArray[np.float64]
SAME_OBJECT_IOU = 0.7  # detections of any class with a higher IoU form one candidate
MIN_PAIR_IOU = 0.3  # the minimum IoU of an annotation and a candidate that are paired


class ImageMatches(NamedTuple):
    """The G annotations of an image, and its K candidate objects by descending score."""

    size: Size
    annotations: Objects  # without crowd regions and classes that the model lacks
    boxes: FloatArray  # [K, 4]
    detections: Detections  # before grouping
    candidate_indices: NDArray[np.int64]  # the candidate of each detection
    scores: FloatArray  # [K] the score of each candidate's top class
    classes: NDArray[np.int64]  # [K]
    pairs: tuple[NDArray[np.int64], NDArray[np.int64]]  # annotation and candidate indices

    @classmethod
    def from_detections(
        cls, split: Split, index: int, detections: Detections, is_known_class: NDArray[np.bool_]
    ) -> "ImageMatches":
        """Group the `detections` of one image, and pair them with its annotations.

        Crowd and ignore regions, annotations of classes for which `is_known_class` is False, and
        the detections on any of them are excluded. A detection of an annotated object is kept.
        """
        objects = split.get_objects(index)
        boxes, is_crowd = detections.boxes.numpy(), objects["crowd"]
        is_unknown = ~is_known_class[objects["label"]] & ~is_crowd
        in_crowd = compute_pairwise_ioa(boxes, objects["box"][is_crowd]) > 0.5
        in_crowd &= detections.labels.numpy()[:, None] == objects["label"][is_crowd]
        in_region = compute_pairwise_ioa(boxes, split.get_ignore_regions(index)) > 0.5
        on_object = compute_pairwise_iou(boxes, objects["box"]) > MIN_PAIR_IOU
        is_excluded = (in_crowd.any(1) | in_region.any(1)) & ~on_object[:, ~is_crowd].any(1)
        is_excluded |= on_object[:, is_unknown].any(1)
        detections = detections.select(torch.from_numpy(~is_excluded))
        detections = detections.select(detections.scores.argsort(descending=True, stable=True))

        groups = _group_overlapping_boxes(detections.boxes.numpy())
        top_indices, candidate_indices = np.unique(groups, return_inverse=True)
        boxes, scores, classes = (field.numpy()[top_indices] for field in detections)
        annotations = objects[~is_crowd & ~is_unknown]
        iou = compute_pairwise_iou(annotations["box"], boxes)
        affinity = np.where(iou >= MIN_PAIR_IOU, iou**2 * np.sqrt(scores), 0)
        rows, columns = linear_sum_assignment(affinity, maximize=True)
        is_paired = affinity[rows, columns] > 0
        return cls(
            split.get_image_size(index),
            annotations,
            boxes.astype(float),
            detections,
            candidate_indices,
            scores.astype(float),
            classes,
            pairs=(rows[is_paired], columns[is_paired]),
        )

    def compute_class_score_fractions(self, exponent: float) -> FloatArray:
        """Return each candidate's normalized `score**exponent` [G, K] of each annotated class."""
        detected, annotated = self.detections.labels.numpy(), self.annotations["label"]
        classes = np.union1d(detected, annotated)
        table = np.zeros((len(classes), len(self.boxes)))
        scores = self.detections.scores.double().numpy() ** exponent
        np.maximum.at(table, (classes.searchsorted(detected), self.candidate_indices), scores)
        return (table / table.sum(0))[classes.searchsorted(annotated)]


def _group_overlapping_boxes(boxes: FloatArray) -> NDArray[np.int64]:
    """Return the index of each box's top-scoring group member; `boxes` are sorted by score."""
    overlaps, groups = compute_pairwise_iou(boxes, boxes) > SAME_OBJECT_IOU, np.full(len(boxes), -1)
    for index in range(len(boxes)):
        if groups[index] < 0:
            groups[overlaps[index] & (groups < 0)] = groups[index] = index
    return groups


def compute_pairwise_iou(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return the IoU [A, B] of boxes `a` [A, 4] and `b` [B, 4]."""
    return box_iou(torch.tensor(a.copy())[:, None], torch.tensor(b.copy())).double().numpy()


def compute_pairwise_ioa(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return the intersection [A, B] of boxes `a` and `b`, divided by the area of `a`."""
    intersection_wh = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    return intersection_wh.clip(min=0).prod(-1) / compute_box_areas(a)[:, None]


def compute_box_areas(boxes: FloatArray) -> FloatArray:
    """Return the areas of `boxes` [N, 4] in square pixels, clipped to at least 1."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(1).clip(min=1)
