"""Count how many of 60 injected annotation errors are among the top 120 suspects of `audit`.

    python benchmarks/audit.py WEIGHTS DATASET [--seeds 5] [--image-size N] [--rename OLD=NEW ...]

If cleanlab is installed, its ObjectLab scores are evaluated on the same detections.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detectors import Detector
from detectors.analysis.audit.api import predict_low_score_detections
from detectors.analysis.audit.matching import compute_pairwise_iou
from detectors.analysis.audit.ranking import find_label_issues
from detectors.datasets import Split, read_dataset
from detectors.evaluation.coco import DetectionsByImage
from detectors.evaluation.evaluator import SplitEvaluator

ISSUE_TYPES = ("missing", "spurious", "wrong_class", "loose")
ERRORS_PER_TYPE, TOP_K = 15, 120
LOOSE_IOU_RANGE = 0.35, 0.6


class Issue(NamedTuple):
    """An injected or a reported annotation error."""

    image_index: int
    issue_type: str
    box: np.ndarray


def inject_errors(split: Split, seed: int) -> tuple[Split, list[Issue]]:
    """Return a copy of `split` with random annotation errors, and the list of those errors.

    Crowd and difficult boxes are not modified. Boxes of any size are.
    """
    rng, objects, image_indices = (
        np.random.default_rng(seed),
        split.objects.copy(),
        split.image_indices,
    )
    eligible_rows = np.flatnonzero(~objects["crowd"] & ~objects["difficult"])
    classes, injected = np.unique(objects["label"]), []
    keep = np.ones(len(objects), bool)
    for index, row in enumerate(
        rng.choice(eligible_rows, ERRORS_PER_TYPE * len(ISSUE_TYPES), replace=False)
    ):
        issue_type = ISSUE_TYPES[index % len(ISSUE_TYPES)]
        if issue_type == "missing":
            keep[row] = False
        elif issue_type == "wrong_class":
            objects["label"][row] = rng.choice(classes[classes != objects["label"][row]])
        elif issue_type == "loose":
            objects["box"][row] = perturb_box(
                objects["box"][row], split.sizes[image_indices[row]], rng
            )
        else:
            image_index, box = sample_background_box(split, objects["box"][eligible_rows], rng)
            objects, image_indices = (
                np.append(objects, objects[row]),
                np.append(image_indices, image_index),
            )
            objects["box"][-1], keep, row = box, np.append(keep, True), -1
        injected.append(Issue(image_indices[row], issue_type, objects["box"][row].copy()))
    order = np.flatnonzero(keep)[image_indices[keep].argsort(kind="stable")]
    offsets = image_indices[order].searchsorted(np.arange(len(split) + 1))
    return replace(split, objects=objects[order], offsets=offsets), injected


def perturb_box(box: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shift each edge of `box` randomly, until the IoU with it is within `LOOSE_IOU_RANGE`."""
    while True:
        perturbed = box + rng.uniform(-0.5, 0.5, 4) * np.tile(box[2:] - box[:2], 2)
        perturbed = perturbed.clip(0, np.tile(size[::-1], 2))
        if (
            LOOSE_IOU_RANGE[0]
            < compute_pairwise_iou(perturbed[None], box[None])
            < LOOSE_IOU_RANGE[1]
        ):
            return perturbed


def sample_background_box(
    split: Split, boxes: np.ndarray, rng: np.random.Generator
) -> tuple[int, np.ndarray]:
    """Return an image index and a background box in it, with the size of one of `boxes`."""
    while True:
        image_index, (x1, y1, x2, y2) = int(rng.integers(len(split))), rng.choice(boxes)
        max_offset = split.sizes[image_index, ::-1] - (x2 - x1, y2 - y1)
        box = np.tile(rng.random(2) * max_offset, 2) + np.array([0, 0, x2 - x1, y2 - y1])
        if (
            max_offset.min() > 0
            and (compute_pairwise_iou(box[None], split.get_objects(image_index)["box"]) < 0.2).all()
        ):
            return image_index, box


def match_issues(injected: list[Issue], suspects: list[Issue]) -> Iterable[tuple[str, bool]]:
    """Yield (type, whether the type is correct) for each error that a top suspect overlaps."""
    for image_index, issue_type, box in injected:
        candidates = [x for x in suspects[:TOP_K] if x.image_index == image_index]
        if matched_types := [
            x.issue_type for x in candidates if compute_pairwise_iou(x.box[None], box[None]) >= 0.5
        ]:
            yield issue_type, issue_type in matched_types


def rank_with_audit(
    split: Split, detections: DetectionsByImage, is_known_class: np.ndarray
) -> list[Issue]:
    """Return this package's suspects in descending order of score."""
    return [
        Issue(x.image_index, x.issue_type, np.array(x.box))
        for x in find_label_issues(split, detections, is_known_class)
    ]


def rank_with_objectlab(
    split: Split,
    detections: DetectionsByImage,
    is_known_class: np.ndarray,
    confidence_threshold: float = 0.95,
) -> list[Issue]:
    """Return ObjectLab's suspects, with its three per-box scores merged into one ranking."""
    from cleanlab.object_detection import rank

    labels, predictions = [], []
    for index, image_detections in detections.items():
        objects = split.get_objects(index)
        labels.append({"bboxes": objects["box"].astype(np.float32), "labels": objects["label"]})
        boxes, scores, classes = (
            x.numpy() for x in image_detections.select(image_detections.scores > 0.05)
        )
        rows = np.column_stack([boxes, scores])
        predictions.append([rows[classes == label] for label in range(len(is_known_class))])
    inputs = {"labels": labels, "predictions": predictions}
    thresholded_inputs = inputs | {"high_probability_threshold": confidence_threshold}
    detected_boxes = [np.concatenate(x)[:, :4] for x in predictions]
    annotated_boxes = [x["bboxes"] for x in labels]
    scored = [
        (quality, Issue(index, issue_type, box))
        for issue_type, qualities, boxes in [
            ("missing", rank.compute_overlooked_box_scores(**thresholded_inputs), detected_boxes),
            ("wrong_class", rank.compute_swap_box_scores(**thresholded_inputs), annotated_boxes),
            ("loose", rank.compute_badloc_box_scores(**inputs), annotated_boxes),
        ]
        for index, image_qualities, image_boxes in zip(detections, qualities, boxes, strict=True)
        for quality, box in zip(image_qualities, image_boxes, strict=True)
        if quality < 1
    ]
    return [issue for _, issue in sorted(scored, key=lambda pair: pair[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--rename", nargs="+", default=[])
    args = parser.parse_args()
    detector = Detector.load(args.weights, image_size=args.image_size)
    dataset = read_dataset(args.dataset, rename=dict(x.split("=") for x in args.rename))
    split, names = dataset.splits[args.split], dataset.class_names
    detections = predict_low_score_detections(
        SplitEvaluator(detector.build_predictor(), names), split
    )
    is_known_class = np.isin(names, detector.class_names)
    rankers = {"audit": rank_with_audit}
    if find_spec("cleanlab"):
        rankers["ObjectLab"] = rank_with_objectlab
        rankers["ObjectLab, threshold 0.5"] = partial(rank_with_objectlab, confidence_threshold=0.5)
    print(f"{len(split)} images, {len(split.objects)} boxes")
    for title, ranker in rankers.items():
        trials = []
        for seed in range(args.seeds):
            corrupted, injected = inject_errors(split, seed)
            trials.append(
                list(match_issues(injected, ranker(corrupted, detections, is_known_class)))
            )
        matches = [match for trial in trials for match in trial]
        counts_by_type = Counter(issue_type for issue_type, _ in matches)
        correct_type_count = sum(is_correct_type for _, is_correct_type in matches)
        print(
            f"{title}: {len(matches) / args.seeds:.1f} of {ERRORS_PER_TYPE * len(ISSUE_TYPES)} "
            f"({', '.join(str(len(trial)) for trial in trials)}); "
            f"{correct_type_count / args.seeds:.1f} with the correct type; "
            + ", ".join(
                f"{issue_type} {counts_by_type[issue_type] / args.seeds:.1f}"
                for issue_type in ISSUE_TYPES
            )
        )


if __name__ == "__main__":
    main()
