"""Run latency scripts in alternating rounds, so that changes in system load affect all equally."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from commands import Measurements
from timing import INTERLEAVED_VARIABLE, READY_LINE, ROUND_COUNT

COOLDOWN_SECONDS = 0.05  # a thread pool busy-waits briefly after its last task


class Script(NamedTuple):
    """A benchmark script that calls `timing.measure_latency`: its file name and arguments."""

    arguments: Sequence[object]
    python_path: Path | None = None


def run_interleaved(scripts: Mapping[str, Script]) -> dict[str, Measurements]:
    """Run each of `scripts` in its own process, and return their measurements by name."""
    processes = {name: start_script(script) for name, script in scripts.items()}
    run_rounds(processes.values())
    return {name: collect_measurements(process) for name, process in processes.items()}


def start_script(script: Script) -> psutil.Popen:
    """Start `script`, and return its process once it is ready for the first round."""
    name, *arguments = map(str, script.arguments)
    environment = os.environ | {INTERLEAVED_VARIABLE: "1", "PYTHONWARNINGS": "ignore"}
    if script.python_path:
        environment["PYTHONPATH"] = str(script.python_path)
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = psutil.Popen(command, env=environment, text=True, **pipes)
    _wait_until_ready(process)
    return process


def run_rounds(processes: Iterable[psutil.Popen]) -> None:
    """Run `ROUND_COUNT` rounds in each of `processes`, one process at a time."""
    for process in list(processes) * ROUND_COUNT:
        time.sleep(COOLDOWN_SECONDS)
        print(file=process.stdin, flush=True)
        _wait_until_ready(process)


def collect_measurements(process: psutil.Popen) -> Measurements:
    """Let `process` exit, and return its last line of JSON with its RSS as `peak_gb`."""
    memory = {"peak_gb": process.memory_info().rss / 1e9}
    return json.loads(process.communicate("\n")[0].splitlines()[-1]) | memory


def _wait_until_ready(process: psutil.Popen) -> None:
    if not any(line.strip() == READY_LINE for line in process.stdout):
        raise subprocess.CalledProcessError(process.wait(), process.args)
