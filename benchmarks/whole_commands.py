"""Time each command and Python call from process start to exit, beside Ultralytics.

    python benchmarks/whole_commands.py yolov5n.pt JPEGS DATASET [--ultralytics PEER] [--only TEXT]

`JPEGS` is a directory of JPEG files, and `DATASET` is annotated. `ultralytics_peer.py` describes
how to install the baseline, which also needs onnxslim here. It runs an untrained YOLO26n, its
smallest current model, and so has no boxes to draw. It trains without plots, which download a font.
"""

import argparse
import compileall
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from commands import format_table_header, format_table_row, run_measured

import detectors

IMAGE_COUNT, LARGE_IMAGE_COUNT, LARGE_IMAGE_SIZE = 160, 24, (4000, 3000)
TRAINING_IMAGE_SIZE = 192
YOLO_COMMAND = sys.executable, "-m", "ultralytics"
# The baseline would log to each of these that is installed.
DISABLED_SERVICES = [f"{x}=False" for x in ("sync", "mlflow", "clearml", "comet", "dvc", "raytune")]
# The dataset check would download a font.
YOLO_TRAIN_SCRIPT = (
    "import runpy; from ultralytics.data import utils; utils.check_font = lambda *_, **__: None; "
    "runpy.run_module('ultralytics', run_name='__main__')"
)
Command = list[object]


class Row(NamedTuple):
    """One job. Each function prepares its inputs, and returns the command for an output path."""

    title: str
    build_command: Callable[[Path], Command]
    build_peer_command: Callable[[Path], Command] | None = None


class Inputs:
    """The files that the commands read. Each is created in `directory` on first use."""

    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args, self.directory = args, directory
        self.jpegs = sorted(args.jpegs.glob("*.jpg"))

    def get_path(self, name: str) -> Path:
        """Return the input `name`, calling the method `write_<stem>` if it does not exist."""
        if not (path := self.directory / name).exists():
            getattr(self, f"write_{Path(name).stem}")(path)
        return path

    def write_images(self, path: Path) -> None:
        path.mkdir()
        for index, jpeg in enumerate(islice(cycle(self.jpegs), IMAGE_COUNT)):
            shutil.copyfile(jpeg, path / f"{index}.jpg")

    def write_large_images(self, path: Path) -> None:
        """Enlarge the JPEG files, with noise so that they decode as slowly as those of a camera."""
        path.mkdir()
        noise = np.random.default_rng(0).integers(0, 10, (*LARGE_IMAGE_SIZE[::-1], 3), np.uint8)
        for index, jpeg in enumerate(islice(cycle(self.jpegs), LARGE_IMAGE_COUNT)):
            pixels = cv2.resize(cv2.imread(str(jpeg)), LARGE_IMAGE_SIZE)
            cv2.imwrite(str(path / f"{index}.jpg"), cv2.add(pixels, noise))

    def write_exported(self, path: Path) -> None:
        run_measured(build_command("export", path, f"weights={self.args.weights}"))

    def write_run(self, path: Path) -> None:
        run_measured(build_command("train", path, *list_training_overrides(self.args.dataset)))

    def write_yolo_dataset(self, path: Path) -> None:
        from synthetic_data import write_yolo_dataset  # imports torch

        write_yolo_dataset(self.args.dataset, path)

    def write_yolo26n(self, path: Path) -> None:
        if path.suffix == ".pt":
            script = f"from ultralytics import YOLO; YOLO('yolo26n.yaml').save({str(path)!r})"
            command: Command = [sys.executable, "-c", script]
        else:
            command = build_peer_export_command(self.get_path("yolo26n.pt"))
        run_measured(command, self.args.ultralytics)


def build_command(name: str, output: Path, *overrides: str) -> Command:
    """Return the command line of `detectors name`."""
    return [sys.executable, "-m", "detectors", name, *overrides, f"output={output}"]


def list_training_overrides(dataset: Path) -> list[str]:
    """Return the overrides for one epoch of the default model on `dataset`."""
    return [f"dataset.root={dataset}", f"image_size={TRAINING_IMAGE_SIZE}", "epochs=1"]


def build_peer_export_command(weights: Path) -> Command:
    """Return the baseline's command that writes an ONNX file with dynamic shapes and NMS."""
    options = f"model={weights}", "format=onnx", "dynamic=True", "nms=True"
    return [*YOLO_COMMAND, "export", *options]


def list_rows(inputs: Inputs) -> list[Row]:
    """Return all jobs."""
    weights, dataset, jpeg = inputs.args.weights, inputs.args.dataset, inputs.jpegs[0]

    def get_source(name: str | None) -> Path:
        return inputs.get_path(name) if name else jpeg

    def build_predict(source: str | None, is_exported: bool, output: Path) -> Command:
        model = inputs.get_path("exported") if is_exported else weights
        return build_command("predict", output, f"weights={model}", f"source={get_source(source)}")

    def build_peer_predict(source: str | None, is_exported: bool, output: Path) -> Command:
        model = inputs.get_path("yolo26n.onnx" if is_exported else "yolo26n.pt")
        options = f"model={model}", f"source={get_source(source)}", f"project={output}"
        return [*YOLO_COMMAND, "predict", *options]

    def build_peer_train(output: Path) -> Command:
        options = [f"data={inputs.get_path('yolo_dataset') / 'data.yaml'}", f"project={output}"]
        options += ["model=yolo26n.yaml", f"imgsz={TRAINING_IMAGE_SIZE}", "epochs=1", "plots=False"]
        options += ["pretrained=False", "amp=False"]  # each would download weights
        return [sys.executable, "-c", YOLO_TRAIN_SCRIPT, "train", *options]

    def build_with_run(name: str, output: Path) -> Command:
        run = inputs.get_path("run")
        if name == "compare":
            return build_command(name, output, f"runs={run}")
        return build_command(name, output, f"weights={run}/best.ckpt", f"dataset.root={dataset}")

    def build_on_dataset(name: str, overrides: list[str], output: Path) -> Command:
        return build_command(name, output, f"dataset.root={dataset}", *overrides)

    def build_script(script: str, output: Path) -> Command:
        paths = {"weights": weights, "jpeg": jpeg, "dataset": dataset, "output": output}
        values = {name: repr(str(path)) for name, path in paths.items()}
        return [sys.executable, "-c", f"import detectors; {script.format(**values)}"]

    def build_peer_script(_: Path) -> Command:
        model = str(inputs.get_path("yolo26n.pt"))
        script = f"from ultralytics import YOLO; YOLO({model!r})({str(jpeg)!r})[0].boxes"
        return [sys.executable, "-c", script]

    sources = {
        "one image": None,
        f"{IMAGE_COUNT} images": "images",
        f"{LARGE_IMAGE_COUNT} images of 12 MP": "large_images",
    }
    dataset_commands = {"inspect": [], "convert": ["to=coco"], "anchors": [], "explain": []}
    load = "detectors.Detector.load({weights})"
    return [
        *(
            Row(
                f"`predict`, {title}{', from ONNX' if is_exported else ''}",
                partial(build_predict, source, is_exported),
                partial(build_peer_predict, source, is_exported),
            )
            for is_exported in (False, True)
            for title, source in sources.items()
        ),
        Row(
            "`export` to ONNX",
            lambda output: build_command("export", output, f"weights={weights}"),
            lambda _: build_peer_export_command(inputs.get_path("yolo26n.pt")),
        ),
        Row(
            "`train`, one epoch",
            lambda output: build_command("train", output, *list_training_overrides(dataset)),
            build_peer_train,
        ),
        Row(
            "Python: `Detector.load` and `predict`",
            partial(build_script, load + ".predict({jpeg})[0].boxes"),
            build_peer_script,
        ),
        Row("Python: `Detector.export`", partial(build_script, load + ".export({output})")),
        Row("Python: `read_dataset`", partial(build_script, "detectors.read_dataset({dataset})")),
        *(Row(f"`{x}`", partial(build_with_run, x)) for x in ("evaluate", "audit", "compare")),
        *(Row(f"`{x[0]}`", partial(build_on_dataset, *x)) for x in dataset_commands.items()),
        Row("`--help`", lambda _: [sys.executable, "-m", "detectors", "--help"]),
    ]


def measure_row(row: Row, peer_directory: Path | None, round_count: int) -> list[str]:
    """Return the cells of `row`: the medians of alternating rounds, and their ratio."""
    builders = {None: row.build_command}
    if peer_directory and row.build_peer_command:
        builders[peer_directory] = row.build_peer_command
    seconds: dict[Path | None, list[float]] = {python_path: [] for python_path in builders}
    for _ in range(round_count):
        for python_path, build in builders.items():
            with tempfile.TemporaryDirectory() as directory:
                _, usage = run_measured(build(Path(directory, "output")), python_path)
            seconds[python_path].append(usage["wall_seconds"])
    medians = list(map(statistics.median, seconds.values()))
    ratio = [f"{medians[1] / medians[0]:.2f}"] if len(medians) > 1 else ["", ""]
    return [row.title, *(f"{median:.1f} s" for median in medians), *ratio]


def main() -> None:
    """Print a Markdown table of the selected rows."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("weights", "jpegs", "dataset"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--ultralytics", type=Path, help="the directory with the baseline")
    parser.add_argument("--only", nargs="+", default=[""], help="text in the titles of the rows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inputs", type=Path, help="a directory that keeps inputs between runs")
    args = parser.parse_args()
    compileall.compile_dir(detectors.__path__[0], quiet=1)  # as pip has done for the baseline
    with tempfile.TemporaryDirectory() as temp_directory:
        (directory := (args.inputs or Path(temp_directory)).absolute()).mkdir(exist_ok=True)
        os.environ.update(
            YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(directory)
        )
        if args.ultralytics:
            run_measured([*YOLO_COMMAND, "settings", *DISABLED_SERVICES], args.ultralytics)
        print(format_table_header("Job", "This package", "Ultralytics", "Speedup"))
        for row in list_rows(Inputs(args, directory)):
            if any(text in row.title for text in args.only):
                print(format_table_row(measure_row(row, args.ultralytics, args.rounds)), flush=True)


if __name__ == "__main__":
    main()
