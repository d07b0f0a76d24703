"""The result of an evaluation, with its files, HTML report and terminal table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from detectors.datasets.dataset import Split
from detectors.datasets.holdout import SPLIT_FILE, save_split
from detectors.evaluation.coco import COCO_MAX_DETECTIONS, DetectionsByImage, Metrics
from detectors.evaluation.error_analysis import ErrorAnalysis
from detectors.evaluation.error_gallery import build_error_gallery
from detectors.evaluation.results_io import COCO_RESULTS_FILE, to_coco_results
from detectors.evaluation.splits import SplitSelection
from detectors.evaluation.voc import ThresholdMetrics
from detectors.files import write_json
from detectors.output import OutputDirectory
from detectors.preprocessing import ValueRange
from detectors.visualization.console import console
from detectors.visualization.html import write_html_report

METRICS_FILE, REPORT_FILE = "metrics.json", "report.html"
THRESHOLDS_FILE = "thresholds.json"
OUTPUT_FILES = METRICS_FILE, REPORT_FILE, THRESHOLDS_FILE, COCO_RESULTS_FILE, SPLIT_FILE
METRIC_HEADINGS = "Boxes", "AP", "AP50", "Threshold", "Precision", "Recall"
METRIC_LEGEND = "AP is mAP@0.5:0.95. Precision and recall are at the threshold, at IoU 0.5."
MAX_DISPLAYED_CLASSES = 20
MAX_MATRIX_CLASSES = 25


@dataclass(frozen=True, repr=False)
class Scores:
    """The result of an evaluation. All metrics are in [0, 1]."""

    split_selection: SplitSelection
    description: str  # the model and the dataset
    notes: Sequence[str]  # on the selection of images, and on what was excluded
    analysis: ErrorAnalysis
    thresholds: Mapping[str, float] | None  # for `confidence=`; None if there is only a test split
    detections: DetectionsByImage | None = None  # None if the detections were read from a file
    value_range: ValueRange | None = None

    @property
    def split(self) -> str:
        """The name of the evaluated split."""
        return self.split_selection.name

    @property
    def metrics(self) -> Metrics:
        """The COCO and VOC metrics of `analysis`."""
        return self.analysis.metrics

    @property
    def ap(self) -> float:
        """COCO's mAP@0.5:0.95: the mean over the classes and over IoU thresholds."""
        return self.metrics.ap

    @property
    def ap50(self) -> float:
        """mAP at IoU 0.5."""
        return self.metrics.ap50

    @property
    def classes(self) -> dict[str, dict[str, Any]]:
        """By name: `boxes`, `ap`, `ap50`, and in `best_f1` threshold, precision and recall."""
        return self.to_json()["classes"]

    def to_json(self) -> dict[str, Any]:
        """Return the split's entry in `metrics.json`."""
        context = {
            "trained_on_images": self.split_selection.trained_count,
            "notes": list(self.notes),
        }
        return self.analysis.to_json() | context

    def save(self, folder: str | Path) -> Path:
        """Write the files of `detectors evaluate`, and return the path of the report."""
        split, class_names = self.split_selection.split, self.split_selection.dataset.class_names
        output_directory = OutputDirectory(folder, "evaluate", OUTPUT_FILES)
        with output_directory.replace_outputs() as staging_directory:
            write_json(staging_directory / METRICS_FILE, {self.split: self.to_json()})
            if self.thresholds is not None:
                write_json(staging_directory / THRESHOLDS_FILE, self.thresholds)
            if self.detections is not None:
                results = to_coco_results(split, class_names, self.detections)
                write_json(staging_directory / COCO_RESULTS_FILE, results, indent=None)
                if self.split_selection.is_generated:
                    save_split(self.split_selection.dataset, staging_directory)
            write_evaluation_report(
                staging_directory / REPORT_FILE,
                self.analysis,
                split,
                class_names,
                [self.description, *self.notes],
                has_thresholds=self.thresholds is not None,
                value_range=self.value_range,
            )
        return output_directory.path / REPORT_FILE

    def __repr__(self) -> str:
        rows = {name: row for name, row in self.classes.items() if row["boxes"]}
        table = [("Class", list(METRIC_HEADINGS))]
        table += [(name, _format_class_row(row, row["best_f1"])) for name, row in rows.items()]
        name_width = max(len(name) for name, _ in table)
        lines = [
            f"{self.split}: mAP {self.ap:.3f}, mAP50 {self.ap50:.3f}, "
            f"{self.metrics.image_count:,} images",
            *_describe_standard_ap(self.metrics),
        ]
        for name, cells in table[: 1 + MAX_DISPLAYED_CLASSES]:
            lines.append(name.ljust(name_width) + "".join(cell.rjust(10) for cell in cells))
        if len(rows) > MAX_DISPLAYED_CLASSES:
            lines.append(f"... and {len(rows) - MAX_DISPLAYED_CLASSES} more, in .classes")
        return "\n".join([*lines, METRIC_LEGEND, *self.notes])


def write_evaluation_report(
    path: Path,
    analysis: ErrorAnalysis,
    split: Split,
    class_names: Sequence[str],
    lines: Sequence[str],
    *,
    has_thresholds: bool,
    value_range: ValueRange | None,
) -> None:
    """Write `analysis` as an HTML page to `path`, with `lines` as its introduction."""
    confusion = analysis.confusion_matrix
    totals = confusion.sum(0) + confusion.sum(1)
    active_labels = np.flatnonzero(totals[:-1])
    error_counts = totals - 2 * confusion.diagonal()
    most_confused = active_labels[np.argsort(-error_counts[active_labels], kind="stable")]
    matrix_labels = [*sorted(most_confused[:MAX_MATRIX_CLASSES].tolist()), len(class_names)]
    curves = {
        name: " ".join(
            f"{x},{100 - 100 * y:.1f}" for x, y in enumerate(curve.interpolate_precision(101))
        )
        for name, curve in analysis.curves.items()
    }
    write_html_report(
        path,
        "evaluation.html",
        class_names,
        lines=lines,
        has_thresholds=has_thresholds,
        report=analysis.to_json(),
        curves=curves,
        matrix_labels=matrix_labels,
        matrix=confusion[np.ix_(matrix_labels, matrix_labels)].tolist(),
        hidden_classes=len(active_labels) + 1 - len(matrix_labels),
        gallery=build_error_gallery(analysis, split, value_range),
    )


def print_metrics(
    split_name: str,
    metrics: Metrics,
    threshold_metrics: Mapping[str, ThresholdMetrics],
    *,
    show_legend: bool = True,
) -> None:
    """Print a table of each class's AP, and its precision and recall at its threshold."""
    table = Table("Class", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in METRIC_HEADINGS:
        table.add_column(heading, justify="right")
    for name, row in metrics.classes.items():
        table.add_row(name, *_format_class_row(row, threshold_metrics.get(name)))
    box_count = sum(row["boxes"] for row in metrics.classes.values())
    total_row = _format_class_row({**metrics.summary, "boxes": box_count}, None)
    table.add_row("all", *total_row[:3], style="bold")
    console.print(
        f"\n{split_name}: {metrics.image_count:,} images, COCO protocol, up to "
        f"{metrics.max_detections} detections each"
    )
    console.print(table)
    if show_legend:
        console.print(METRIC_LEGEND)
    for line in _describe_standard_ap(metrics):
        console.print(line)


def _describe_standard_ap(metrics: Metrics) -> list[str]:
    """Return a line with the mAP at COCO's detection limit, if `metrics` used a higher limit."""
    if not (standard := metrics.at_100_detections):
        return []
    ap, ap50 = _format_metric(standard["ap"]), _format_metric(standard["ap50"])
    return [f"With COCO's {COCO_MAX_DETECTIONS} detections: mAP {ap}, mAP50 {ap50}"]


def _format_class_row(
    row: Mapping[str, Any], threshold_metrics: ThresholdMetrics | None
) -> list[str]:
    """Return the cells under `METRIC_HEADINGS` for one entry of `Metrics.classes`."""
    at_threshold: Mapping[str, Any] = threshold_metrics or {}
    values = [row["ap"], row["ap50"], *map(at_threshold.get, ("threshold", "precision", "recall"))]
    return [f"{row['boxes']:,}", *map(_format_metric, values)]


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
