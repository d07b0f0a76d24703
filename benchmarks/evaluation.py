"""Time COCO evaluation against pycocotools, on the same results file.

The synthetic dataset has 5,000 images and 80 classes, with seven boxes and 98 detections per image.
"""

import contextlib
import io
import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from synthetic_data import write_coco_dataset

from detectors.datasets import read_dataset
from detectors.evaluation.coco import compute_coco_metrics
from detectors.evaluation.error_analysis import analyze_detections
from detectors.evaluation.results_io import read_coco_results
from detectors.files import write_json

IMAGE_COUNT = 5000


def write_inputs(directory: Path) -> None:
    """Write the dataset and a `results.json` of noisy detections to `directory`."""
    write_coco_dataset(directory, IMAGE_COUNT)
    (directory / "instances_val.json").unlink()
    ground_truth, rng = (
        json.loads((directory / "instances_train.json").read_text()),
        np.random.default_rng(0),
    )
    detections = []
    for annotation in ground_truth["annotations"]:
        box = np.array(annotation["bbox"])
        annotation["area"] = box[2] * box[3]
        for noise_level in rng.random(14):
            noisy_box = np.abs(box + noise_level * rng.normal(0, 0.2, 4) * np.tile(box[2:], 2))
            label = annotation["category_id"] if noise_level < 0.5 else int(rng.integers(80))
            detection = {
                "bbox": noisy_box.tolist(),
                "score": rng.random() * (1 - noise_level),
                "category_id": label,
            }
            detections.append({"image_id": annotation["image_id"], **detection})
    write_json(directory / "instances_train.json", {"info": {}, **ground_truth}, indent=None)
    write_json(directory / "results.json", detections, indent=None)


def main() -> None:
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.redirect_stdout(io.StringIO()):
        write_inputs(directory := Path(temp_directory, "dataset"))
        timestamps = [time.perf_counter()]
        dataset = read_dataset(directory)
        split, names = dataset.splits["train"], dataset.class_names
        detections = read_coco_results(directory / "results.json", split, names)
        timestamps.append(time.perf_counter())
        metrics = compute_coco_metrics(split, names, detections)
        timestamps.append(time.perf_counter())
        analyze_detections(split, names, detections)
        timestamps.append(time.perf_counter())
        ground_truth = COCO(directory / "instances_train.json")
        coco_eval = COCOeval(
            ground_truth, ground_truth.loadRes(str(directory / "results.json")), "bbox"
        )
        timestamps.append(time.perf_counter())
        coco_eval.evaluate()
        coco_eval.accumulate()
        coco_eval.summarize()
        timestamps.append(time.perf_counter())
    (
        read_seconds,
        metric_seconds,
        analysis_seconds,
        baseline_read_seconds,
        baseline_metric_seconds,
    ) = (b - a for a, b in pairwise(timestamps))
    difference = max(
        abs(a - b) for a, b in zip(metrics.summary.values(), coco_eval.stats, strict=True)
    )
    if difference > 1e-6:
        raise RuntimeError(f"the metrics differ from pycocotools' by {difference}")
    measurements = {
        "value": metric_seconds,
        "reading_seconds": read_seconds,
        "analysis_seconds": analysis_seconds,
    }
    baseline_measurements = {
        "value": baseline_metric_seconds,
        "reading_seconds": baseline_read_seconds,
    }
    print(json.dumps({"detectors": measurements, "pycocotools": baseline_measurements}))


if __name__ == "__main__":
    main()
