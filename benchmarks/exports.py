"""Measure each checkpoint's validation mAP in float32, in bfloat16 and after export.

    python benchmarks/exports.py DATASET WEIGHTS [WEIGHTS ...] [--files onnx-32 openvino-int8]

"All bfloat16" is the reference implementation, whose output layers are in bfloat16 too.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from detectors import Detector
from detectors.datasets import read_dataset
from detectors.evaluation.coco import compute_coco_metrics, get_eval_postprocess_config
from detectors.evaluation.evaluator import SplitEvaluator
from detectors.inference.predictor import Predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("weights", type=Path, nargs="+")
    parser.add_argument("--files", nargs="*", default=["onnx-32", "onnx-int8", "openvino-int8"])
    parser.add_argument("--calibration", type=Path, help="int8 images; by default the dataset's")
    args = parser.parse_args()
    dataset = read_dataset(args.dataset)
    split, names = dataset.splits["val"], dataset.class_names

    def compute_ap(predictor: Predictor) -> str:
        detections = SplitEvaluator(predictor, names).predict_for_ap(
            split, get_eval_postprocess_config(split)
        )
        return f"{compute_coco_metrics(split, names, detections).ap:.4f}"

    for weights in args.weights:
        fp32_detector, bf16_detector = (
            Detector.load(weights, device="cpu", precision=x) for x in (32, "bf16")
        )
        reference = replace(
            bf16_detector.build_predictor(),
            detect=fp32_detector.model.network.fuse_for_inference(torch.bfloat16).detect,
        )
        cells = [
            fp32_detector.network.display_name,
            f"float32 {compute_ap(fp32_detector.build_predictor())}",
        ]
        cells += [
            f"bfloat16 {compute_ap(bf16_detector.build_predictor())}",
            f"all bfloat16 {compute_ap(reference)}",
        ]
        for export_name in args.files:
            export_format, precision = export_name.split("-")
            with tempfile.TemporaryDirectory() as temp_directory:
                data = (args.calibration or dataset) if precision == "int8" else None
                path = fp32_detector.export(
                    temp_directory, export_format, precision=precision, data=data
                )
                cells.append(f"{export_name} {compute_ap(Detector.load(path).build_predictor())}")
        print(", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
