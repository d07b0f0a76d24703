"""Run commands in subprocesses, measure them, and format the results as Markdown tables."""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

Measurements = dict[str, Any]


def run_measured(
    command: Sequence[object], python_path: Path | None = None, startup_marker: Path | None = None
) -> tuple[str, Measurements]:
    """Run `command`, and return its stdout with `wall_seconds` and `peak_gb`.

    `peak_gb` is the peak RSS of the main process. With `startup_marker`, `startup_seconds` is the
    time until that file exists. `python_path` becomes PYTHONPATH.
    """
    environment = os.environ | ({"PYTHONPATH": str(python_path)} if python_path else {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak_rss, usage = time.perf_counter(), 0, {}
        arguments = [str(part) for part in command]
        process = psutil.Popen(arguments, stdout=output, stderr=errors, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_rss = max(peak_rss, process.memory_info().rss)
            if startup_marker and not usage and startup_marker.exists():
                usage["startup_seconds"] = time.perf_counter() - start
            time.sleep(0.05)
        usage |= {"wall_seconds": time.perf_counter() - start, "peak_gb": peak_rss / 1e9}
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.stderr.write(errors.read())
            raise subprocess.CalledProcessError(process.returncode, arguments)
        return output.read(), usage


def run_command(*arguments: object, startup_marker: Path | None = None) -> Measurements:
    """Run `detectors` with `arguments`, and return the measurements of `run_measured`."""
    return run_measured(
        [sys.executable, "-m", "detectors", *arguments], startup_marker=startup_marker
    )[1]


def run_script(name: str, *arguments: object, python_path: Path | None = None) -> Measurements:
    """Run the benchmark script `name`, and return its last line of JSON with `peak_gb`."""
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    output, usage = run_measured(command, python_path)
    return json.loads(output.splitlines()[-1]) | {"peak_gb": usage["peak_gb"]}


def run_training(*overrides: str, output: Path | None = None) -> Measurements:
    """Train with `overrides`, and return `metrics.json` with the time and memory measurements.

    `value` (images/s) and `epoch_seconds` are medians over the epochs after the first. The first
    epoch's extra time, such as decoding and compilation, is added to `startup_seconds`.
    """
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = output or Path(temp_directory)
        usage = run_command(
            "train", *overrides, f"output={directory}", startup_marker=directory / "train_batch.jpg"
        )
        with (directory / "metrics.csv").open() as file:
            rows = [{k: float(x) for k, x in row.items() if x} for row in csv.DictReader(file)]
        rows = [row for row in rows if row["epoch"]]  # epoch 0 only validates the initial weights
        measurements = json.loads((directory / "metrics.json").read_text()) | usage
    for key, name in (("images_per_second", "value"), ("seconds", "epoch_seconds")):
        measurements[name] = statistics.median(row[key] for row in rows[1:] or rows)
    measurements["startup_seconds"] += max(rows[0]["seconds"] - measurements["epoch_seconds"], 0)
    return measurements | {key: rows[-1][key] for key in ["peak_gpu_gb"] if key in rows[-1]}


def format_table_row(cells: Iterable[object]) -> str:
    """Format `cells` as a row of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def format_table_header(*titles: str) -> str:
    """Format `titles` as the header of a Markdown table."""
    return f"{format_table_row(titles)}\n|{'---|' * len(titles)}"
