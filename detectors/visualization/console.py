"""Terminal output. Class names and paths are never interpreted as markup."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

from detectors.sanitizing import escape_control_characters

Item = TypeVar("Item")
MAX_CLASS_TABLE_RUNS = 4
METRIC_LABELS = {
    "val/ap": "mAP",
    "val/ap50": "mAP50",
    "val/loss": "val loss",
    "val/selection_score": "selection score",
}


class EscapingConsole(Console):
    """A console that escapes control characters in every string, including table cells."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_control_characters(text), **options)


console = EscapingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)


def create_progress_bar() -> Progress:
    """Return a transient progress bar, which is disabled unless the output is a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("remaining"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=120,
    )


def track_progress(items: Iterable[Item], total: int | None, description: str) -> Iterator[Item]:
    """Yield `items` while showing a progress bar."""
    with create_progress_bar() as bar:
        yield from bar.track(items, total, description=escape_control_characters(description))


def print_summary(summary: str) -> None:
    """Print the lines of `summary`, highlighting the warnings, which start with "  ! "."""
    for line in summary.split("\n"):
        console.print(line, style="yellow" if line.startswith("  ! ") else None)


def print_class_counts(counts_by_split: Mapping[str, Mapping[str, int]]) -> None:
    """Print a table of box counts, given by split name and then by class name."""
    table = Table("Class", box=box.SIMPLE_HEAD, show_edge=False)
    for split in counts_by_split:
        table.add_column(split, justify="right")
    for name in next(iter(counts_by_split.values()), {}):
        table.add_row(name, *(f"{counts[name]:,}" for counts in counts_by_split.values()))
    console.print()
    console.print(table)


def print_comparison(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print a table with the accuracy, latency and cost of each run in `rows`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("Run", "Directory"):
        table.add_column(heading, overflow="fold")
    for heading in ("mAP", "mAP50", "Latency", "Parameters", "Train time"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(
            row["name"],
            row["run"],
            *(f"{row[key]:.3f}" for key in ("ap", "ap50")),
            f"{row['milliseconds']:.1f} ms",
            f"{row['parameters'] / 1e6:.1f} M",
            str(timedelta(seconds=round(row["train_seconds"]))),
        )
    console.print(table)
    if len(rows) > 1:
        _print_class_differences(rows[:MAX_CLASS_TABLE_RUNS])


def _print_class_differences(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print the AP by class of the first of `rows`, and the others' differences from it."""
    table = Table("Class", box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_column(row["run"], justify="right", overflow="fold")
    for name, ap in rows[0]["class_ap"].items():
        differences = (row["class_ap_difference"].get(name) for row in rows[1:])
        cells = ("-" if x is None else f"{x:+.3f}" for x in differences)
        table.add_row(name, "-" if ap is None else f"{ap:.3f}", *cells)
    console.print(f"\nAP by class of the best run, and differences of the next {len(rows) - 1}:")
    console.print(table)


def print_epoch(row: Mapping[str, float], epoch_count: int | None) -> None:
    """Print one `row` of the metrics history. Epoch 0 is the validation before training."""
    epoch = int(row["epoch"])
    parts = [f"Epoch {epoch:>{len(str(epoch_count))}}/{epoch_count}"]
    parts.append(f"loss {row['train/loss']:.4f}" if epoch else "(initial weights)")
    for key, value in row.items():
        if key.startswith("val/"):
            decimals = 4 if key == "val/loss" else 3
            parts.append(f"{get_metric_label(key)} {value:.{decimals}f}")
    if epoch:
        parts.append(f"{row['images_per_second']:.0f} images/s")
    if epoch_count and 0 < epoch < epoch_count:
        parts.append(f"ETA {timedelta(seconds=round(row['seconds'] * (epoch_count - epoch)))}")
    console.print("  ".join(parts))


def get_metric_label(key: str) -> str:
    """Return the display name of a logged `key`, such as "mAP" for "val/ap"."""
    return METRIC_LABELS.get(key, key.partition("/")[2])
