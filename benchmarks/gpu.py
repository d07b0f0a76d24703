"""Run the GPU checks, a timed fine-tuning run and the throughput table within ten minutes.

    python benchmarks/gpu.py BCCD MASKS yolov5n.pt [--official PEER] [--ultralytics PEER]
    python benchmarks/gpu.py --trial

The report is gpu.md, with one log per job beside it. A job that exceeds its stage's deadline is
killed and reported as unfinished; `--minutes` raises the limit. `--trial` is a dry run on tiny
synthetic data, on a CPU if there is no GPU, and its figures are meaningless. The ImageNet weights
of ResNet-18 should already be cached.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from commands import format_table_header, format_table_row
from synthetic_data import write_untrained_checkpoint, write_yolo_dataset

from detectors import Run
from detectors.datasets.demo import write_shapes_dataset
from detectors.models.registry import NETWORK_REGISTRY
from detectors.system import get_cpu_count

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent


class JobResult(NamedTuple):
    title: str
    status: str  # passed, failed or unfinished
    seconds: float
    last_line: str


class GPUBenchmark:
    """Runs the three stages, and collects the result of each job."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.results = args, list[JobResult]()
        self.trial_flags = ["--trial"] if args.trial else []
        self.deadline = 0.0

    def run_job(self, title: str, *arguments: object, **environment: str) -> JobResult:
        """Run Python with `arguments` and `environment`, and kill it at `self.deadline`."""
        log, start = self.args.output / f"{title.replace(' ', '-')}.log", time.time()
        with log.open("w") as file:
            command = [sys.executable, *map(str, arguments)]
            process = psutil.Popen(
                command, stdout=file, stderr=subprocess.STDOUT, env=os.environ | environment
            )
            try:
                status = "failed" if process.wait(max(self.deadline - start, 0)) else "passed"
            except psutil.TimeoutExpired:
                status = "unfinished"
                for target_process in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        target_process.kill()
        last_line = ["", *log.read_text(errors="replace").strip().splitlines()][-1]
        result = JobResult(title, status, time.time() - start, last_line.replace("|", "/")[:160])
        self.results.append(result)
        print(f"{title}: {status}", flush=True)
        return result

    def run_checks(self) -> str:
        """Run the GPU tests and `gpu_model.py` for each model, in parallel as none is timed."""
        tests = ["-m", "pytest", "-q", "-n0", "-m", "gpu", BENCHMARK_DIRECTORY.parent / "tests"]
        jobs: dict[str, list[object]] = {"tests": tests}
        precisions = ["bf16", "16"] if torch.cuda.is_available() else ["32"]
        for precision in precisions:
            for model in self.args.models:
                directory = self.args.output / f"{model}-{precision}"
                arguments = [
                    BENCHMARK_DIRECTORY / "gpu_model.py",
                    model,
                    precision,
                    self.args.bccd,
                    directory,
                ]
                export = ["--export"] if precision == precisions[0] else []
                jobs[f"{model} in {precision}"] = [*arguments, *export, *self.trial_flags]
        with ThreadPoolExecutor(max(get_cpu_count() * 2 // 3, 1)) as pool:
            list(pool.map(lambda job: self.run_job(job, *jobs[job], OMP_NUM_THREADS="1"), jobs))
        return ""

    def time_fine_tuning(self) -> str:
        """Time a whole fine-tuning run on Masks against Ultralytics, and return a summary."""
        args, (size, epochs) = self.args, (64, 3) if self.args.trial else (416, 50)
        overrides = [f"weights={args.weights}", f"dataset.root={args.masks}", f"epochs={epochs}"]
        overrides += [f"image_size={size}", f"output={args.output / 'fine-tune'}"]
        result = self.run_job("fine-tune", "-m", "detectors", "train", *overrides)
        if result.status != "passed":
            return ""
        ap = Run(args.output / "fine-tune").metrics["val"]["ap"]
        line = f"Fine-tuning took {result.seconds:.0f} s, and reached mAP {ap:.3f}."
        if not args.ultralytics:
            return line
        data = write_yolo_dataset(args.masks, args.output / "yolo-dataset")
        arguments = [BENCHMARK_DIRECTORY / "ultralytics_peer.py", "train", data]
        arguments += [f"--size={size}", f"--epochs={epochs}"]
        baseline = self.run_job("Ultralytics", *arguments, PYTHONPATH=str(args.ultralytics))
        if baseline.status == "failed":
            return line
        prefix = "over " if baseline.status == "unfinished" else ""
        ratio = baseline.seconds / result.seconds
        return f"{line} Ultralytics took {prefix}{ratio:.1f} times as long."

    def time_throughput(self) -> str:
        """Run `speed.py gpu`, and return its Markdown table."""
        args, table = self.args, self.args.output / "speed" / "speed.md"
        arguments = ["gpu", "--weights", args.weights, "--images", 1024, "--output", table.parent]
        for baseline in ("official", "ultralytics"):
            if python_path := getattr(args, baseline):
                arguments += [f"--{baseline}", python_path]
        self.run_job(
            "throughput",
            BENCHMARK_DIRECTORY / "speed.py",
            *arguments,
            "--only",
            args.only,
            *self.trial_flags,
        )
        return table.read_text() if table.is_file() else ""

    def run_all(self) -> str:
        """Run all stages, and return the Markdown report."""
        start, sections = psutil.Process().create_time(), []
        # Each stage's deadline, as a fraction of the time limit. Unused time carries over.
        stages = {
            self.run_checks: 0.38,
            self.time_fine_tuning: 0.64,
            self.time_throughput: 0.98,
        }
        for stage, time_fraction in stages.items():
            self.deadline = start + time_fraction * 60 * self.args.minutes
            sections.append(stage())
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
        rows = [
            format_table_row([x.title, x.status, f"{x.seconds:.0f} s", x.last_line])
            for x in self.results
        ]
        table = "\n".join([format_table_header("Job", "Status", "Time", "Last line"), *rows])
        return "\n\n".join(
            filter(None, [f"# {device}, torch {torch.__version__}", table, *sections])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bccd", "masks", "weights"):
        parser.add_argument(name, nargs="?", type=Path)
    for name in ("official", "ultralytics"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute())
    parser.add_argument("--models", nargs="+", default=list(NETWORK_REGISTRY))
    parser.add_argument("--only", default="", help="rows of the throughput table")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument(
        "--output", type=Path, default=Path(f"runs/gpu-{time.strftime('%m%d-%H%M%S')}")
    )
    parser.add_argument("--trial", action="store_true")
    args = parser.parse_args()
    if not args.trial and not (torch.cuda.is_available() and args.weights):
        sys.exit("Expected a CUDA device and the arguments BCCD MASKS yolov5n.pt, or --trial.")
    args.output = args.output.absolute()
    args.output.mkdir(parents=True)
    if args.trial:
        args.bccd = args.masks = args.output / "shapes"
        write_shapes_dataset(args.bccd, {"train": 8, "val": 2, "test": 2}, image_size=64)
        args.weights = write_untrained_checkpoint(args.output / "initial.ckpt", "yolov5", "n", 64)
    benchmark = GPUBenchmark(args)
    (args.output / "gpu.md").write_text((report := benchmark.run_all()) + "\n", encoding="utf-8")
    print(f"\n{report}")
    sys.exit(any(x.status != "passed" for x in benchmark.results if x.title != "Ultralytics"))


if __name__ == "__main__":
    main()
