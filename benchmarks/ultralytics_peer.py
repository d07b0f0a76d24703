"""Time Ultralytics offline through its public API. The arguments are those of `yolov5_peer.py`.

That package is AGPL: install it outside the project, and copy nothing from it.

    pip install --no-deps --target ULTRALYTICS ultralytics ultralytics-thop polars

Its YOLOv5 has a different head and weights, so it predicts untrained and spends no time on NMS.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from timing import get_process_age, measure_latency, measure_throughput
from yolov5_peer import run_benchmark

HALF_PRECISION_OPTIONS = {"half": True} if torch.cuda.is_available() else {}


def build_model(variant: str) -> Any:
    """Build an untrained YOLOv5 `variant`, with Ultralytics' network access disabled."""
    config_directory = tempfile.mkdtemp()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=config_directory)
    import ultralytics
    from ultralytics.data import utils
    from ultralytics.engine import trainer

    ultralytics.settings.update(sync=False, tensorboard=False, mlflow=False, raytune=False)
    # Both checks download files.
    utils.check_font = lambda *_, **__: None
    trainer.check_amp = lambda *_: torch.cuda.is_available()
    return ultralytics.YOLO(f"yolov5{variant}.yaml")


def train_baseline(args: argparse.Namespace) -> tuple[list[float], float, float]:
    """Train, and return the arguments of `timing.summarize_training`."""
    model, timestamps, startup_seconds = build_model(args.variant), [], []
    for event in ("on_train_epoch_start", "on_train_epoch_end"):
        model.add_callback(event, lambda _: timestamps.append(time.perf_counter()))
    model.add_callback("on_train_start", lambda _: startup_seconds.append(get_process_age()))
    model.train(
        data=args.data,
        imgsz=args.size,
        epochs=args.epochs,
        batch=args.batch,
        workers=args.workers,
        cache="ram",
        plots=False,
        pretrained=False,
        close_mosaic=0,
        project=tempfile.mkdtemp(),
    )
    return (
        timestamps[: 2 * args.epochs],
        len(model.trainer.train_loader.dataset),
        startup_seconds[0],
    )


def measure_prediction(args: argparse.Namespace) -> dict[str, float]:
    """Measure the latency or the throughput, according to `args.mode`."""
    model = build_model("n")

    def predict_boxes(source: Any) -> list[Any]:
        return [
            x.boxes.data.cpu()
            for x in model.predict(source, verbose=False, **HALF_PRECISION_OPTIONS)
        ]

    def predict_files(paths: list[Path]) -> list[Any]:
        return [predict_boxes(str(path)) for path in paths]

    return (
        measure_latency(predict_boxes, args.images)
        if args.mode == "array"
        else measure_throughput(predict_files, args.images)
    )


if __name__ == "__main__":
    run_benchmark(train_baseline, measure_prediction)
