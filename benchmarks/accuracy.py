"""Measure the mAP and the training time of the train command.

    python benchmarks/accuracy.py models BCCD [MODEL ...]
    python benchmarks/accuracy.py weights BCCD MASKS VOC RACCOON yolov5n.pt [--model yolov5]
    python benchmarks/accuracy.py voc VOC
    python benchmarks/accuracy.py demo [MODEL ...]

`models` trains every model on BCCD at its automatic image size. `weights` trains one model on four
datasets from each kind of initial weights. `voc` trains SSD and Faster R-CNN on VOC. These three
evaluate the last epoch, so that no checkpoint is selected on the reported split.
"""

import argparse
import json
from pathlib import Path

from commands import format_table_header, format_table_row, run_command, run_training

from detectors import Detector, Run

BCCD_EPOCHS = {
    "yolov1": 45,
    "yolov2": 16,
    "yolov3": 12,
    "yolov4": 12,
    "yolov5": 12,
    "yolov7": 12,
    "yolox": 40,
    "ssd": 15,
    "faster_rcnn": 8,
    "rcnn": 3,
}
VOC_EPOCHS = 4
# The image size, the number of epochs and the evaluated split.
DATASETS = {
    "BCCD": (320, 25, "test"),
    "Masks": (416, 50, "val"),
    "VOC": (192, 10, "val"),
    "Raccoon": (224, 15, "val"),
}


def read_json(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8"))


def compare_models(args: argparse.Namespace) -> None:
    """Print each model's test mAP on BCCD, training time, latency and parameter count."""
    print(
        format_table_header(
            "Model", "Size", "Epochs", "mAP", "mAP50", "Training", "Latency", "Parameters"
        )
    )
    for name in args.names or BCCD_EPOCHS:
        directory, overrides = args.output / name, [f"epochs={BCCD_EPOCHS[name]}"]
        overrides.append("trainer.check_val_every_n_epoch=1000")  # validate only the last epoch
        run = run_training(
            f"model={name}", f"dataset.root={args.bccd}", *overrides, output=directory
        )
        run_command("compare", f"runs={directory}", "split=test", f"output={directory}")
        (row,) = read_json(directory / "compare.json")
        cells = [f"`{name}`", Run(directory).plan.image_size, run["epochs"]]
        cells += [f"{row['ap']:.3f}", f"{row['ap50']:.3f}", f"{run['wall_seconds']:.0f} s"]
        cells += [f"{row['milliseconds']:.1f} ms", f"{row['parameters'] / 1e6:.1f} M"]
        print(format_table_row(cells), flush=True)


def train_and_evaluate(
    directory: Path, root: Path, split: str, epochs: int, *overrides: str
) -> list[str]:
    """Train on `root`, and return the formatted mAP and mAP50 of the last epoch on `split`."""
    overrides += f"dataset.root={root}", f"trainer.check_val_every_n_epoch={epochs}"
    run_training(*overrides, f"epochs={epochs}", output=directory)
    scores = Detector.load(directory / "last.ckpt").evaluate(root, split=split)
    return [f"{scores.ap:.3f}", f"{scores.ap50:.3f}"]


def compare_initial_weights(args: argparse.Namespace) -> None:
    """Print the mAP of `args.model` on each dataset from random, ImageNet and COCO weights."""
    print(format_table_header("Dataset", "Initial weights", "mAP", "mAP50"))
    initial_weights = {"scratch": "null", "ImageNet": "imagenet", "COCO": args.weights}
    for (name, (image_size, epochs, split)), root in zip(
        DATASETS.items(), args.datasets, strict=True
    ):
        for weights_name, weights in initial_weights.items():
            if args.only.lower() in f"{name} {weights_name}".lower():
                directory = args.output / f"{name}-{weights_name}"
                overrides = f"model={args.model}", f"weights={weights}", f"image_size={image_size}"
                scores = train_and_evaluate(directory, root, split, epochs, *overrides)
                print(format_table_row([name, weights_name, *scores]), flush=True)


def compare_on_voc(args: argparse.Namespace) -> None:
    """Print each model's validation mAP after `VOC_EPOCHS` epochs on VOC."""
    print(format_table_header("Model", "mAP", "mAP50"))
    for name in args.names or ["ssd", "faster_rcnn"]:
        directory = args.output / f"VOC-{name}"
        scores = train_and_evaluate(directory, args.voc, "val", VOC_EPOCHS, f"model={name}")
        print(format_table_row([f"`{name}`", *scores]), flush=True)


def compare_on_demo(args: argparse.Namespace) -> None:
    """Print each model's validation mAP and training time on the demo dataset."""
    print(format_table_header("Model", "Epochs", "mAP", "mAP50", "Time"))
    for name in args.names or BCCD_EPOCHS:
        run = run_training(f"model={name}", output=args.output / f"demo-{name}")
        scores = (f"{run['val'][key]:.3f}" for key in ("ap", "ap50"))
        print(
            format_table_row([f"`{name}`", run["epochs"], *scores, f"{run['wall_seconds']:.0f} s"])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    subparsers = parser.add_subparsers(dest="table", required=True)
    functions = {
        "models": compare_models,
        "weights": compare_initial_weights,
        "voc": compare_on_voc,
        "demo": compare_on_demo,
    }
    parsers = {function: subparsers.add_parser(name) for name, function in functions.items()}
    parsers[compare_models].add_argument("bccd", type=Path)
    parsers[compare_on_voc].add_argument("voc", type=Path)
    parsers[compare_initial_weights].add_argument("datasets", type=Path, nargs=len(DATASETS))
    parsers[compare_initial_weights].add_argument("weights", type=Path)
    parsers[compare_initial_weights].add_argument("--model", default="yolov5")
    parsers[compare_initial_weights].add_argument(
        "--only", default="", help='such as "masks scratch"'
    )
    for function, subparser in parsers.items():
        subparser.set_defaults(run=function)
        if function is not compare_initial_weights:
            subparser.add_argument("names", nargs="*")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
