"""Run `nms=false` exports in other runtimes, and print their maximum error against PyTorch.

    pip install --no-deps --target OPENCV4 "opencv-python-headless<5"
    npm install --prefix WEB onnxruntime-web
    python benchmarks/runtimes.py IMAGE WEIGHTS [WEIGHTS ...] --opencv OPENCV4 --web WEB

The exit status is 1 if a box differs by over 0.25 pixels plus 0.1%, or a score by over 0.002.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from commands import format_table_header, format_table_row

from detectors import Detector
from detectors.io.image import read_image
from detectors.preprocessing import pad_and_stack_images

OPENCV_SCRIPT = """
import os, sys, cv2, numpy
os.chdir(sys.argv[1])
net = cv2.dnn.readNet("model.onnx")
net.setInput(numpy.fromfile("images", "float32").reshape(1, 3, *map(int, sys.argv[2:])))
for name, output in zip(["boxes", "scores"], net.forward(["boxes", "scores"])):
    output.tofile(name)
print("OpenCV", cv2.__version__)
"""
Runtime = tuple[list[object], dict[str, str]]  # a command and its environment


def compare_runtimes(
    weights: str, runtimes: list[Runtime], args: argparse.Namespace, directory: Path
) -> bool:
    """Export `weights`, print each runtime's errors, and return whether all are in tolerance."""
    detector = Detector.load(weights, device="cpu", precision=32)
    preprocessing = Detector.load(
        detector.export(directory, nms=False, opset=args.opset, image_size=args.size)
    ).preprocessing
    pixels, network = read_image(args.image), detector.model.network
    images = (
        pad_and_stack_images([pixels], [preprocessing.compute_letterbox(pixels.shape[:2])]) / 255
    )
    images.contiguous().numpy().tofile(directory / "images")
    boxes, scores = (x.flatten().numpy() for x in network.decode(network(images)))
    all_close = True
    for command, environment in runtimes:
        arguments = list(map(str, [*command, directory, *preprocessing.size]))
        name = subprocess.check_output(arguments, env=os.environ | environment, text=True).strip()
        actual_boxes, actual_scores = (
            np.fromfile(directory / x, np.float32) for x in ("boxes", "scores")
        )
        all_close &= np.allclose(actual_boxes, boxes, 1e-3, 0.25) and np.allclose(
            actual_scores, scores, 0, 2e-3
        )
        errors = (f"{np.abs(x).max():.1e}" for x in (actual_boxes - boxes, actual_scores - scores))
        print(format_table_row([network.display_name, name, *errors]), flush=True)
    return all_close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--opencv", type=Path, help="a directory with a second OpenCV version")
    parser.add_argument("--web", type=Path)
    parser.add_argument("--opset", type=int, default=17)
    parser.add_argument("--size", type=int)
    args = parser.parse_args()
    runtimes: list[Runtime] = [([sys.executable, "-c", OPENCV_SCRIPT], {})]
    if args.opencv:
        runtimes.append((runtimes[0][0], {"PYTHONPATH": str(args.opencv.absolute())}))
    if args.web:
        script, modules = Path(__file__).with_name("onnx_web.cjs"), args.web / "node_modules"
        runtimes.append((["node", script], {"NODE_PATH": str(modules.absolute())}))
    print(format_table_header("Model", "Runtime", "Max box error (pixels)", "Max score error"))
    with tempfile.TemporaryDirectory() as temp_directory:
        results = [
            compare_runtimes(weights, runtimes, args, Path(temp_directory))
            for weights in args.weights
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
