"""Measure the latency of the network behind each choice of initial weights.

    python benchmarks/initial_weights.py yolox_nano.pth yolov5n.pt IMAGE_DIRECTORY [--official PEER]

Each network runs at its default image size, from a 640 x 480 array to boxes. The one with the
ImageNet backbone is untrained. `yolov5_peer.py` describes how to install the baseline.
"""

import argparse
import tempfile
from pathlib import Path

from commands import format_table_header, format_table_row
from interleaving import Script, run_interleaved
from synthetic_data import write_untrained_checkpoint

from detectors.weights.model_zoo import get_imagenet_backbone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("yolox", "yolov5", "image_directory", "--official"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        backbone = get_imagenet_backbone("yolov5", "n")
        weights_by_name = {
            "YOLOX-Nano": args.yolox,
            "YOLOv5n": args.yolov5,
            "YOLOv5n, ImageNet backbone": write_untrained_checkpoint(
                Path(temp_directory, "imagenet.ckpt"), "yolov5", "n", 640, backbone
            ),
        }
        scripts = {
            name: Script(["prediction.py", "array", weights, args.image_directory])
            for name, weights in weights_by_name.items()
        }
        if args.official:
            arguments = ["yolov5_peer.py", "array", args.yolov5, args.image_directory]
            scripts["Official YOLOv5n"] = Script(arguments, args.official)
        results = run_interleaved(scripts)
    print(format_table_header("Network", "Latency"))
    for name, measurements in results.items():
        print(format_table_row([name, f"{measurements['value']:.1f} ms"]))


if __name__ == "__main__":
    main()
