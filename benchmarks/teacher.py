"""Measure `keep_classes`, merged datasets, `unlabeled` and `teacher`, with one table for each.

    python benchmarks/teacher.py yolov5n.pt DATA [--tables keep merge unlabeled masks teacher]

DATA holds `raccoon`, `coco_val80`, `voc_small` and `facemask`, and yolox_nano.pth is beside the
weights. Every figure is that of the last checkpoint, so no evaluation image selects one. A finished
run in `--output` is reused.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from commands import format_table_header, format_table_row

import detectors
from detectors.datasets import Dataset
from detectors.datasets.classes import align_dataset_classes
from detectors.datasets.dataset import Split
from detectors.evaluation.coco import compute_coco_metrics
from detectors.evaluation.evaluator import predict_split
from detectors.weights.transfer import match_classes

Runs = dict[str, tuple[Dataset, dict[str, Any]]]  # by name, the data and the keywords of `train`
FALSE_POSITIVE_SCORE = 0.25
UNLABELED_IMAGE_COUNT = 320
VAL_IMAGE_COUNT = 16  # during training; the tables use the full split afterwards


@dataclass(frozen=True)
class Benchmark:
    """The inputs that all tables share."""

    weights: Path
    data: Path
    output: Path
    seed: int = 0
    voc_size: int = 192
    voc_epochs: int = 2
    masks_size: int = 224
    masks_epochs: int = 6

    def train(self, name: str, dataset: Dataset, **keywords: Any) -> detectors.Detector:
        """Train the run `name`, unless it exists, and return its last checkpoint."""
        directory = self.output / f"{name}-{self.seed}"
        if not (directory / "cpu_seconds.txt").exists():
            val = dataset.splits["val"]
            val = val.select_images(np.arange(len(val)) < VAL_IMAGE_COUNT)
            splits = {"train": dataset.splits["train"], "val": val}
            dataset = replace(dataset, splits=splits, unsplit_paths=frozenset())
            overrides = {"trainer.check_val_every_n_epoch": keywords["epochs"], "logger": "none"}
            keywords |= {"weights": self.weights, "overrides": overrides | {"workers": 0}}
            start_time = time.process_time()
            detectors.train(data=dataset, output=directory, seed=self.seed, **keywords)
            (directory / "cpu_seconds.txt").write_text(f"{time.process_time() - start_time:.0f}")
        return detectors.Detector.load(directory / "last.ckpt")

    def read_cpu_seconds(self, name: str) -> str:
        return (self.output / f"{name}-{self.seed}" / "cpu_seconds.txt").read_text()

    def read_dataset(self, name: str) -> Dataset:
        return detectors.read_dataset(self.data / name)


def compute_ap(detector: detectors.Detector, dataset: Dataset, split: Split | None = None) -> float:
    """Return the mAP on `split`, by default the validation split, with classes matched by name."""
    split = split or dataset.splits["val"]
    matches = match_classes(dataset.class_names, detector.class_names)
    names = [matches.get(name, name) for name in dataset.class_names]
    detections = predict_split(detector.build_predictor(), split, names)
    return compute_coco_metrics(split, names, detections).ap


def keep_train_images(dataset: Dataset, mask: np.ndarray) -> Dataset:
    splits = dataset.splits | {"train": dataset.splits["train"].select_images(mask)}
    return replace(dataset, splits=splits, source=None)


def read_raccoons(benchmark: Benchmark) -> Dataset:
    """Return the 160 training images, with the 40 test images as the validation split."""
    dataset = benchmark.read_dataset("raccoon")
    splits = {"train": dataset.splits["train"], "val": dataset.splits["test"]}
    return replace(dataset, splits=splits, unsplit_paths=frozenset(), source=None)


def measure_kept_classes(benchmark: Benchmark) -> list[Sequence[str]]:
    """Add raccoons to the COCO classes."""
    raccoons, coco = read_raccoons(benchmark), benchmark.read_dataset("coco_val80")
    initial = detectors.Detector.load(benchmark.weights, image_size=256)
    listed = align_dataset_classes(raccoons, [*initial.class_names, "raccoon"])
    unlabeled = benchmark.read_dataset("voc_small").splits["train"].paths[:UNLABELED_IMAGE_COUNT]
    rows = [
        ["Run", "COCO mAP", "Raccoon mAP", "False raccoons", "CPU seconds"],
        ["Initial weights", f"{compute_ap(initial, coco):.3f}", "", "", ""],
    ]
    for name, dataset, keywords in (
        ("raccoons-alone", raccoons, {}),
        ("81-classes-without-teacher", listed, {"keep_classes": False}),
        ("keep-classes", raccoons, {"keep_classes": True}),
        ("keep-classes-unlabeled", raccoons, {"keep_classes": True, "unlabeled": list(unlabeled)}),
    ):
        detector = benchmark.train(name, dataset, image_size=256, epochs=10, **keywords)
        results = detector.stream(
            coco.splits["val"].paths, confidence=FALSE_POSITIVE_SCORE, classes=["raccoon"]
        )
        false_count = sum(len(result) for result in results)
        coco_ap = f"{compute_ap(detector, coco):.3f}" if len(detector.class_names) > 1 else ""
        cells = [coco_ap, f"{compute_ap(detector, raccoons):.3f}", str(false_count)]
        rows.append([name, *cells, benchmark.read_cpu_seconds(name)])
    return rows


def merge_halves(dataset: Dataset, exhaustive: bool) -> Dataset:
    """Merge the even training images, with the even classes, and the odd with the odd."""
    parity, names = np.arange(len(dataset.splits["train"])) % 2, list(dataset.class_names)
    halves = [
        detectors.read_dataset(keep_train_images(dataset, parity == x), keep=names[x::2])
        for x in (0, 1)
    ]
    halves[1] = replace(halves[1], splits={"train": halves[1].splits["train"]})
    return detectors.read_dataset(halves, exhaustive=exhaustive)


def compare_runs(
    benchmark: Benchmark, full: Dataset, runs: Runs, **defaults: int
) -> list[Sequence[str]]:
    """Return each run's mAP on `full`, and how much it closes the first one's gap to the last."""
    aps = {
        name: compute_ap(benchmark.train(name, dataset, **defaults | keywords), full)
        for name, (dataset, keywords) in runs.items()
    }
    first_ap, *_, last_ap = aps.values()
    rows: list[Sequence[str]] = [["Run", "mAP", "Gap recovered", "CPU seconds"]]
    for name, ap in aps.items():
        fraction = f"{(ap - first_ap) / (last_ap - first_ap):.0%}" if last_ap > first_ap else ""
        rows.append([name, f"{ap:.3f}", fraction, benchmark.read_cpu_seconds(name)])
    return rows


def compare_voc_runs(benchmark: Benchmark, voc: Dataset, runs: Runs) -> list[Sequence[str]]:
    """Compare `runs` with one on all of VOC's annotations."""
    defaults = {"image_size": benchmark.voc_size, "epochs": benchmark.voc_epochs}
    return compare_runs(benchmark, voc, runs | {"voc-all-annotated": (voc, {})}, **defaults)


def measure_merge(benchmark: Benchmark) -> list[Sequence[str]]:
    """Train on two halves of VOC that annotate ten classes each."""
    voc = benchmark.read_dataset("voc_small")
    runs: Runs = {
        "merge-exhaustive": (merge_halves(voc, exhaustive=True), {}),
        "merge": (merge_halves(voc, exhaustive=False), {}),
    }
    return compare_voc_runs(benchmark, voc, runs)


def split_tenth(dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Return `dataset` with every tenth training image, and the paths of the others."""
    train = dataset.splits["train"]
    is_annotated = np.arange(len(train)) % 10 == 0
    return keep_train_images(dataset, is_annotated), list(train.select_images(~is_annotated).paths)


def measure_unlabeled(benchmark: Benchmark) -> list[Sequence[str]]:
    """Train on VOC, of which a tenth is annotated. More steps alone are the control."""
    voc = benchmark.read_dataset("voc_small")
    tenth, unlabeled = split_tenth(voc)
    runs: Runs = {
        "tenth": (tenth, {}),
        "tenth-more-epochs": (tenth, {"epochs": 5 * benchmark.voc_epochs}),
        "tenth-unlabeled": (tenth, {"unlabeled": unlabeled}),
    }
    return compare_voc_runs(benchmark, voc, runs)


def measure_unlabeled_masks(benchmark: Benchmark) -> list[Sequence[str]]:
    """Do the same on the masks, whose classes the initial weights lack."""
    masks, epochs = benchmark.read_dataset("facemask"), benchmark.masks_epochs
    tenth, unlabeled = split_tenth(masks)
    runs: Runs = {
        "masks-tenth": (tenth, {"epochs": 5 * epochs}),
        "masks-tenth-equal-steps": (tenth, {"epochs": 19 * epochs}),
        "masks-tenth-unlabeled": (tenth, {"unlabeled": unlabeled, "epochs": 2 * epochs}),
        "masks-all-annotated": (masks, {"epochs": epochs}),
    }
    return compare_runs(benchmark, masks, runs, image_size=benchmark.masks_size)


def measure_teacher(benchmark: Benchmark) -> list[Sequence[str]]:
    """Train on that tenth and the other images, with YOLOX-Nano at 416 pixels as the teacher."""
    voc = benchmark.read_dataset("voc_small")
    tenth, unlabeled = split_tenth(voc)
    teacher = benchmark.weights.with_name("yolox_nano.pth")
    runs: Runs = {
        "tenth": (tenth, {}),
        "tenth-teacher": (tenth, {"unlabeled": unlabeled, "teacher": teacher}),
    }
    return compare_voc_runs(benchmark, voc, runs)


TABLES = {
    "keep": measure_kept_classes,
    "merge": measure_merge,
    "unlabeled": measure_unlabeled,
    "masks": measure_unlabeled_masks,
    "teacher": measure_teacher,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--output", type=Path, default=Path("runs/teacher"))
    for name in ("seed", "voc_size", "voc_epochs", "masks_size", "masks_epochs"):
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=int, default=getattr(Benchmark, name))
    options = vars(parser.parse_args())
    table_names = options.pop("tables")
    benchmark = Benchmark(**options)
    for header, *rows in [TABLES[name](benchmark) for name in table_names]:
        print("", format_table_header(*header), *map(format_table_row, rows), sep="\n")


if __name__ == "__main__":
    main()
