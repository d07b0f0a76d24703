"""A job of `gpu.py`: train one model on BCCD, then evaluate it on both devices and export it."""

import argparse
import sys
from pathlib import Path

import torch
from accuracy import BCCD_EPOCHS

import detectors
from detectors import Detector

# The mAP50 on BCCD's test split after training on a CPU, less a margin for the seed.
MIN_AP50 = {"yolov1": 0.65, "yolov2": 0.8, "rcnn": 0.8}
DEFAULT_MIN_AP50, AP_TOLERANCE, MAX_MEMORY_GROWTH = 0.83, 0.01, 1.1
TRIAL_OVERRIDES = {"image_size": 64, "trainer.max_epochs": 3, "model.pretrained": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "precision", "bccd"):
        parser.add_argument(name)
    parser.add_argument("output", type=Path)
    parser.add_argument("--export", action="store_true")
    parser.add_argument("--trial", action="store_true")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    overrides = {"trainer.max_epochs": BCCD_EPOCHS[args.model]} | (
        TRIAL_OVERRIDES if args.trial else {}
    )
    overrides["trainer.precision"] = args.precision
    run = detectors.train(
        args.model, args.bccd, device=device, output=args.output / "run", overrides=overrides
    )
    ap50, checkpoint = run.metrics["test"]["ap50"], run.folder / "best.ckpt"
    peak_gb = [row["peak_gpu_gb"] for row in run.history if "peak_gpu_gb" in row] or [0]
    device_ap = (
        Detector.load(checkpoint, device=device, precision=32).evaluate(args.bccd, "test").ap
    )
    cpu_detector = Detector.load(checkpoint, device="cpu", precision=32)
    checks = {
        "minimum mAP50": args.trial or ap50 >= MIN_AP50.get(args.model, DEFAULT_MIN_AP50),
        "constant memory": peak_gb[-1] <= MAX_MEMORY_GROWTH * peak_gb[len(peak_gb) // 2],
        "equal mAP on a CPU": abs(cpu_detector.evaluate(args.bccd, "test").ap - device_ap)
        <= AP_TOLERANCE,
    }
    if args.export:
        run.detector.export(args.output / "export")  # raises if verification fails
    if args.model == "yolov5":
        short_run = {"trainer.max_epochs": 1, "trainer.limit_train_batches": 2}
        for target_device in ("cpu", device):  # continue on the CPU, then on the GPU again
            directory = args.output / f"on-{target_device}-from-{checkpoint.parent.name}"
            detectors.train(
                args.model,
                args.bccd,
                weights=checkpoint,
                device=target_device,
                output=directory,
                overrides=short_run,
            )
            checkpoint = directory / "last.ckpt"
    failed_checks = ", ".join(name for name, passed in checks.items() if not passed)
    summary = f"mAP50 {ap50:.3f}, batch size {run.plan.batch_size}, {peak_gb[-1]:.1f} GB"
    print(f"{summary}; failed: {failed_checks}" if failed_checks else summary)
    sys.exit(bool(failed_checks))


if __name__ == "__main__":
    main()
