"""Save plots as image files, without a display or Matplotlib's global state."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from torch import Tensor

from detectors.visualization.console import get_metric_label

PANEL_KEY_PATTERNS = {
    "Loss": "(train|val)/loss",
    "Mean confidence": "train/confidence_",
    "Validation": "val/(?!loss)",
}
MAX_SCATTER_POINTS = 5000


def plot_training_curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """Plot the losses and validation metrics in `history`, which has one row per epoch."""
    keys = list(dict.fromkeys(key for row in history for key in row))
    panels = {
        title: panel_keys
        for title, pattern in PANEL_KEY_PATTERNS.items()
        if (panel_keys := [key for key in keys if re.match(pattern, key)])
    }
    figure = Figure(figsize=(4.2 * len(panels), 3.4))
    for column, (title, panel_keys) in enumerate(panels.items()):
        # Fixed margins, because a layout engine doubles the time of drawing.
        axes = figure.add_axes(((column + 0.14) / len(panels), 0.14, 0.82 / len(panels), 0.77))
        for key in panel_keys:
            epochs, values = zip(
                *((row["epoch"], row[key]) for row in history if key in row), strict=True
            )
            axes.plot(epochs, values, marker=".", label=get_metric_label(key))
        axes.set(title=title, xlabel="Epoch", ylim=(0, 1 if title == "Validation" else None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)


def plot_anchors(
    box_sizes: Tensor,
    anchors: Tensor,
    default_anchors: Tensor,
    mean_iou: Mapping[int, float],
    path: Path,
) -> None:
    """Plot the box and anchor sizes, each [N, 2] in pixels, and `mean_iou` by anchor count."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    size_axes, iou_axes = figure.subplots(1, 2)
    sampled_sizes = box_sizes[:: len(box_sizes) // MAX_SCATTER_POINTS + 1]
    size_axes.scatter(*sampled_sizes.T, s=6, alpha=0.3, linewidths=0, label="ground-truth boxes")
    size_axes.scatter(*default_anchors.T, marker="x", color="0.3", label="default anchors")
    size_axes.scatter(*anchors.T, marker="*", s=120, color="tab:red", label="clustered anchors")
    size_axes.set(xscale="log", yscale="log", xlabel="Width (pixels)", ylabel="Height (pixels)")
    _set_decimal_log_ticks(size_axes.xaxis)
    _set_decimal_log_ticks(size_axes.yaxis)
    size_axes.legend()
    iou_axes.plot(list(mean_iou), list(mean_iou.values()), marker=".")
    iou_axes.scatter(
        len(anchors), mean_iou[len(anchors)], marker="*", s=120, color="tab:red", zorder=3
    )
    iou_axes.set(xlabel="Number of anchors", ylabel="Mean IoU with the best anchor")
    iou_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    iou_axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def plot_comparison(rows: Sequence[Mapping[str, Any]], split: str, path: Path) -> None:
    """Plot the mAP on `split` of each run in `rows` against latency and parameter count."""
    labels = [textwrap.fill(f"{number}  {row['name']}", 50) for number, row in enumerate(rows, 1)]
    line_count = sum(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(12, max(4.4, 0.25 * line_count)), layout="constrained")
    panels = {
        "Latency (ms per image)": ("milliseconds", 1),
        "Parameters (millions)": ("parameters", 1e6),
    }
    for axes, (title, (key, unit)) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        for number, row in enumerate(rows, 1):
            point, label = (row[key] / unit, row["ap"]), labels[number - 1]
            axes.scatter(*point, s=170, alpha=0.6, linewidths=0, label=label.replace("$", r"\$"))
            axes.annotate(str(number), point, ha="center", va="center_baseline", fontsize=9)
        axes.set(xscale="log", xlabel=title)
        _set_decimal_log_ticks(axes.xaxis)
        axes.margins(0.1)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"mAP@0.5:0.95 ({split})")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", markerscale=0.7)
    figure.savefig(path, dpi=110)


def _set_decimal_log_ticks(axis: Axis) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
