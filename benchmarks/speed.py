"""Measure training and inference speed against each installed baseline.

    python benchmarks/speed.py cpu|gpu [--only TEXT] [--avx2] [--dataset DIR] [--jpegs DIR]
        [--weights yolov5n.pt] [--official PEER] [--ultralytics PEER] [--opencv PYTHON]

The results are written to speed.json and speed.md. Omitted inputs are synthetic. `--jpegs` is a
directory of JPEG files within an annotated dataset. `yolov5_peer.py` and `ultralytics_peer.py`
describe how to install the baselines.

`--avx2` emulates a typical laptop: it restricts PyTorch, the baselines and OpenVINO to AVX2, and so
to float32. ONNX Runtime and ncnn have no such option, so their rows are omitted.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from commands import (
    Measurements,
    format_table_header,
    format_table_row,
    run_command,
    run_script,
    run_training,
)
from interleaving import Script, run_interleaved
from synthetic_data import write_coco_dataset, write_untrained_checkpoint, write_yolo_dataset

from detectors.datasets import read_dataset
from detectors.files import write_json

PACKAGE_NAME = "detectors"
BASELINE_SCRIPTS = {"official": "yolov5_peer.py", "ultralytics": "ultralytics_peer.py"}
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
}
Results = dict[str, Measurements]  # by implementation; "value" is in the row's unit


class Row(NamedTuple):
    title: str
    unit: str
    measure: Callable[[], Results]


class SpeedBenchmark:
    """The rows of the speed table, with inputs that are created on first use."""

    def __init__(self, args: argparse.Namespace, temp_directory: Path) -> None:
        self.args, self.temp_directory = args, temp_directory
        self.baselines = {
            name: directory for name in BASELINE_SCRIPTS if (directory := getattr(args, name))
        }

    @cached_property
    def dataset(self) -> Path:
        image_count = self.args.images or {"cpu": 208, "gpu": 4096}[self.args.table]
        if self.args.trial:
            image_count = 16
        return self.args.dataset or write_coco_dataset(self.temp_directory / "dataset", image_count)

    @cached_property
    def image_directory(self) -> Path:
        return self.args.jpegs or Path(read_dataset(self.dataset).splits["train"].paths[0]).parent

    @cached_property
    def weights(self) -> Path:
        return self.args.weights or write_untrained_checkpoint(
            self.temp_directory / "n.ckpt", "yolov5", "n", 640
        )

    @cached_property
    def data_yaml(self) -> Path:
        return write_yolo_dataset(self.dataset, self.temp_directory / "yolo")

    def run_baseline(self, name: str, *arguments: object) -> Measurements:
        """Run the script of the baseline `name` with `arguments`."""
        return run_script(BASELINE_SCRIPTS[name], *arguments, python_path=self.baselines[name])

    def measure_training(
        self,
        model: str,
        variant: str,
        image_size: int,
        batch_size: int | None = None,
        extra_overrides: Sequence[str] = (),
    ) -> Results:
        """Measure the throughput of the train command. Mosaic stays on, as in the baselines."""
        image_size, batch_size = (64, 2) if self.args.trial else (image_size, batch_size)
        overrides = (
            f"model={model} model.variant={variant} image_size={image_size} trainer.max_epochs=4"
        )
        overrides += " model.pretrained=false augmentation.per_batch.0.until=1"
        overrides += f" batch_size={batch_size or 'auto'} recipe.compile={self.args.compile}"
        arguments = f"dataset.root={self.dataset}", *overrides.split(), *extra_overrides
        results = {PACKAGE_NAME: run_training(*arguments)}
        for name in self.baselines if model == "yolov5" else ():
            # (batch size, workers). On a CPU, the baseline gets the faster of two.
            loaders = [(batch_size, 8)] if batch_size else [(16, 8), (8, 0)]
            options = ["train", self.data_yaml, f"--variant={variant}"]
            options += [f"--size={image_size}", "--epochs=4"]
            runs = [
                self.run_baseline(name, *options, "--batch", b, "--workers", w) for b, w in loaders
            ]
            results[name] = max(runs, key=lambda run: run["value"])
        if model in ("ssd", "faster_rcnn"):
            results["torchvision"] = self.measure_step(
                model, variant, image_size, batch_size, "torchvision"
            )
        return results

    def measure_fine_tuning(self) -> Results:
        """Measure training with frozen running stats, which the baselines do not offer."""
        overrides = f"weights={self.weights}", "recipe.freeze_statistics=true"
        return self.measure_training("yolov5", "n", 320, extra_overrides=overrides)

    def measure_step(
        self, model: str, variant: str, image_size: int, batch_size: int | None, implementation: str
    ) -> Measurements:
        """Measure the throughput of the training step of one `implementation`."""
        options = [f"--variant={variant}", f"--size={image_size}", f"--batch={batch_size or 8}"]
        return run_script("train_step.py", self.dataset, model, *options, "--only", implementation)

    def compare_steps(self, model: str, image_size: int) -> Results:
        """Measure the training step of `model` in this package and in torchvision."""
        implementations = PACKAGE_NAME, "torchvision", "torchvision tuned"
        return {
            implementation: self.measure_step(model, "resnet18", image_size, 8, implementation)
            for implementation in implementations
        }

    def measure_prediction(self, mode: str, weights: Path | None = None, *options: str) -> Results:
        """Measure the latency (`mode` "array") or throughput ("files") of each implementation."""
        arguments = ["prediction.py", mode, weights or self.weights, self.image_directory, *options]
        scripts = {PACKAGE_NAME: Script(arguments)}
        for name, directory in self.baselines.items():
            if name != "official" or self.weights.suffix == ".pt":
                scripts[name] = Script(
                    [BASELINE_SCRIPTS[name], mode, self.weights, self.image_directory], directory
                )
        if mode == "array":
            return run_interleaved(scripts)
        return {
            implementation: run_script(*x.arguments, python_path=x.python_path)
            for implementation, x in scripts.items()
        }

    def export_weights(self, export_format: str, precision: str) -> Path:
        """Export the weights, and return the output directory."""
        directory = self.temp_directory / f"{export_format}-{precision}"
        overrides = [f"weights={self.weights}", f"format={export_format}", f"precision={precision}"]
        if precision == "int8":
            overrides.append(f"dataset.root={self.image_directory}")
        if export_format == "ncnn":  # static shape: use the size that the other formats pad to
            overrides.append("image_size=[480,640]")
        run_command("export", *overrides, f"output={directory}")
        return directory

    def measure_export(self, export_format: str, precision: str) -> Results:
        """Measure the latency of an export against the baselines."""
        return self.measure_prediction("array", self.export_weights(export_format, precision))

    def measure_on_device(self) -> Results:
        """Measure YOLOv7's latency with a CUDA graph, on an input that is on the device."""
        image_size = 64 if self.args.trial else 640
        weights = write_untrained_checkpoint(
            self.temp_directory / "v7.ckpt", "yolov7", "full", image_size
        )
        return {PACKAGE_NAME: run_script("prediction.py", "device", weights, self.image_directory)}

    def run_comparison_script(self, name: str, *arguments: object) -> Results:
        """Run the script `name`, which also measures its own baseline."""
        return {
            implementation: x
            for implementation, x in run_script(name, *arguments).items()
            if isinstance(x, dict)
        }

    def build_rows(self) -> list[Row]:
        """Return the rows of the CPU or the GPU table, without running them."""
        measure_training, unit = self.measure_training, "images/s"
        predictions = [
            Row(
                "YOLOv5n, a 640 x 480 array to boxes",
                "ms",
                partial(self.measure_prediction, "array"),
            ),
            Row("YOLOv5n, JPEG files to boxes", unit, partial(self.measure_prediction, "files")),
        ]
        if self.args.table == "gpu":
            measure_eager = partial(self.measure_prediction, "array", None, "--eager")
            faster_rcnn = partial(measure_training, "faster_rcnn", "vgg16", 640, 8)
            return [  # shortest first, in case of a timeout
                *predictions,
                Row("YOLOv5n, array, without a CUDA graph", "ms", measure_eager),
                Row(
                    "YOLOv7, an image on the device to boxes, CUDA graph",
                    "ms",
                    self.measure_on_device,
                ),
                Row("YOLOv5s training", unit, partial(measure_training, "yolov5", "s", 640, 64)),
                Row("SSD300 training", unit, partial(measure_training, "ssd", "vgg16", 300, 32)),
                Row("YOLOv7 training", unit, partial(measure_training, "yolov7", "full", 640, 32)),
                Row("Faster R-CNN training", unit, faster_rcnn),
            ]
        opencv = ["--peer", self.args.opencv] if self.args.opencv else []
        return [
            Row(
                "YOLOv5n training, 320 pixels", unit, partial(measure_training, "yolov5", "n", 320)
            ),
            Row("YOLOv5n fine-tuning, 320 pixels", unit, self.measure_fine_tuning),
            *predictions,
            *(
                Row(
                    f"YOLOv5n, array, {export_format} in {name}",
                    "ms",
                    partial(self.measure_export, export_format, precision),
                )
                for name, precision in {"float32": "32", "int8": "int8"}.items()
                for export_format in (
                    ["openvino"] if self.args.avx2 else ["onnx", "openvino", "ncnn"]
                )
                if (export_format, name) != ("ncnn", "int8")
            ),
            Row("SSD step", unit, partial(self.compare_steps, "ssd", 300)),
            Row("Faster R-CNN step", unit, partial(self.compare_steps, "faster_rcnn", 320)),
            Row(
                "COCO evaluation, 5,000 images",
                "s",
                partial(self.run_comparison_script, "evaluation.py"),
            ),
            Row(
                "Selective search, one core",
                "s",
                lambda: self.run_comparison_script(
                    "selective_search.py", self.image_directory.parent, *opencv
                ),
            ),
        ]


def format_measurements(measurements: Measurements, unit: str) -> str:
    """Format the value of `measurements` in `unit`, with start-up time, memory and recall."""
    notes = {
        "startup_seconds": "start-up {:.1f} s",
        "peak_gb": "{:.2f} GB",
        "peak_gpu_gb": "{:.1f} GB on the GPU",
        "recall": "recall {:.3f}",
    }
    details = ", ".join(
        text.format(measurements[key]) for key, text in notes.items() if key in measurements
    )
    value = (
        f"{measurements['value']:,.0f}"
        if measurements["value"] >= 100
        else f"{measurements['value']:.3g}"
    )
    return f"{value} {unit} ({details})" if details else f"{value} {unit}"


def format_result_row(row: Row, results: Results) -> str:
    """Format `results` as a table row, with the speedup over each baseline."""
    package_result, baselines = (
        results[PACKAGE_NAME],
        {name: x for name, x in results.items() if name != PACKAGE_NAME},
    )
    exponent = 1 if row.unit.endswith("/s") else -1
    ratios = (
        f"{(package_result['value'] / x['value']) ** exponent:.2f}" for x in baselines.values()
    )
    baseline_cell = "<br>".join(
        f"{name}: {format_measurements(x, row.unit)}" for name, x in baselines.items()
    )
    return format_table_row(
        [
            row.title,
            format_measurements(package_result, row.unit),
            baseline_cell,
            "<br>".join(ratios),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["cpu", "gpu"])
    parser.add_argument("--only", default="", help="run the rows whose title contains this text")
    for name in ("dataset", "weights", "jpegs", *BASELINE_SCRIPTS, "opencv"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute())
    parser.add_argument("--output", type=Path, default=Path("runs/speed"))
    parser.add_argument("--trial", action="store_true", help="a dry run on tiny inputs")
    parser.add_argument("--images", type=int, help="the size of the synthetic dataset")
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--compile", action="store_true", help="compile the training step")
    args = parser.parse_args()
    os.environ.update(AVX2_ONLY if args.avx2 else {})  # inherited by the subprocesses
    if args.table == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not (torch.cuda.is_available() or args.trial):
        sys.exit("The GPU table needs a CUDA device.")
    args.output.mkdir(parents=True, exist_ok=True)
    lines, all_results = (
        [format_table_header("Benchmark", "This package", "Baselines", "Speedup")],
        {},
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        for row in SpeedBenchmark(args, Path(temp_directory)).build_rows():
            if args.only.lower() in row.title.lower():
                all_results[row.title] = {"unit": row.unit, "results": (results := row.measure())}
                lines.append(format_result_row(row, results))
                print(lines[-1], flush=True)
                write_json(args.output / "speed.json", all_results)
                (args.output / "speed.md").write_text("\n".join(lines) + "\n")
    if not all_results:
        sys.exit(f"--only={args.only!r} matches no row's title.")


if __name__ == "__main__":
    main()
