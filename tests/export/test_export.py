import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detectors import Detector, DetectorsError
from detectors.datasets.demo import draw_scene
from detectors.errors import ConfigError, WeightsError
from detectors.export import graph
from detectors.ops.boxes import box_iou
from detectors.ops.nms import PostprocessConfig
from detectors.weights import load_weights
from tests.export.helpers import make_untrained_model
from tests.helpers import read_json, run_cli

# YOLOv5 is tested below, with official weights. test_without_nms.py covers the other YOLO models.
MODEL_NAMES = ["YOLOv1", "YOLOv7", "SSD", "FasterRCNN", "RCNN"]


@pytest.mark.parametrize(
    ("name", "export_format"),
    [
        *((name, "onnx") for name in MODEL_NAMES),
        ("SSD", "openvino"),
        ("FasterRCNN", "torch"),
        ("RCNN", "torch"),
    ],
)
def test_export_matches_network_on_wide_image(name, export_format, tmp_path):
    model = make_untrained_model(name)
    path = Detector(model, precision=32).export(tmp_path, format=export_format, confidence=0.02)
    assert all(
        str(Path(__file__).parents[2]).encode() not in x.read_bytes() for x in tmp_path.iterdir()
    )
    pixels = draw_scene(np.random.default_rng(9), 256)[0][:144]
    expected, actual = (
        detector.predict(pixels, confidence=0.001, max_detections=5)[0]
        for detector in (Detector(model, device="cpu", precision=32), Detector.load(path))
    )
    assert actual.names == expected.names and len(actual) > 0
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    assert (box_iou(actual.boxes[:, None], expected.boxes).amax(1) > 0.99).all()


@pytest.fixture(scope="module")
def export_yolov5(test_data_directory, tmp_path_factory):
    @functools.cache
    def get_export_path(export_format):
        directory = tmp_path_factory.mktemp(export_format)
        run_cli(
            "export",
            weights=test_data_directory / "weights/yolov5n.pt",
            format=export_format,
            output=directory,
        )
        return directory if export_format == "openvino" else next(directory.glob("model.*"))

    return get_export_path


@pytest.mark.parametrize("export_format", ["onnx", "openvino", "torch"])
def test_graph_nms_handles_other_shapes_and_blank_images(
    test_data_directory, export_yolov5, export_format
):
    image_paths = sorted((test_data_directory / "data/coco_val80/val2017").iterdir())[:2]
    arrays = [np.asarray(Image.open(path).resize((416, 320))) for path in image_paths]
    images = torch.from_numpy(np.stack([*arrays, 0 * arrays[0]]))
    run_graph = Detector.load(export_yolov5(export_format)).network.run
    network = load_weights(test_data_directory / "weights/yolov5n.pt").network.fuse_for_inference()
    expected = network.detect(images.permute(0, 3, 1, 2), PostprocessConfig())
    assert [len(x.scores) > 0 for x in expected] == [True, True, False]
    outputs = map(torch.from_numpy, run_graph([images.numpy()])[:3])
    for boxes, scores, labels, reference in zip(*outputs, expected, strict=True):
        assert labels[scores > 0].equal(reference.labels)
        torch.testing.assert_close(boxes[scores > 0], reference.boxes, atol=0.05, rtol=0)
    assert not run_graph([images[2:].numpy()])[1].any()


def test_export_reproduces_checkpoint_map(test_data_directory, export_yolov5, tmp_path):
    run_cli(
        "evaluate",
        weights=export_yolov5("onnx"),
        dataset__root=test_data_directory / "data/coco_val80",
        output=tmp_path,
    )
    assert read_json(tmp_path / "metrics.json")["val"]["ap"] == pytest.approx(0.3185, abs=0.001)


def test_documented_example_needs_only_onnx_runtime(test_data_directory, export_yolov5, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    (example,) = (x for x in re.findall(r"```python\n(.*?)```", manual, re.S) if "onnxruntime" in x)
    image = Image.open(test_data_directory / "data/coco_val80/val2017/000000005001.jpg").resize(
        (1280, 720)
    )
    image.save(tmp_path / "photo.jpg")
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported/model.onnx").write_bytes(export_yolov5("onnx").read_bytes())
    script = f"import sys; sys.modules['torch'] = sys.modules['detectors'] = None\n{example}"
    lines = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    ).splitlines()
    (expected,) = Detector.load(export_yolov5("onnx")).predict(tmp_path / "photo.jpg")
    boxes = np.array([line.split()[-4:] for line in lines], float)
    assert (boxes >= 0).all() and (boxes <= [1280, 720] * 2).all()
    name, _, *box = lines[0].split()
    assert (
        name == "person"
        and box_iou(torch.tensor(list(map(float, box))), expected.boxes).max() > 0.9
    )


def test_incorrect_export_fails_verification_and_is_not_written(tmp_path, monkeypatch):
    original = graph.apply_padded_nms
    monkeypatch.setattr(graph, "apply_padded_nms", lambda *args: original(*args[:4], 1.0, args[5]))
    with pytest.raises(WeightsError, match="kept duplicates"):
        Detector(make_untrained_model("SSD"), precision=32).export(
            tmp_path / "out", format="torch", confidence=0.02
        )
    assert not (tmp_path / "out").exists()


def test_unsupported_size_and_invalid_file_are_rejected(tmp_path):
    with pytest.raises(ConfigError, match="only its batch size can be dynamic"):
        Detector(make_untrained_model("SSD"), precision=32).export(tmp_path, dynamic_size=True)
    path = Detector(make_untrained_model("YOLOv3"), precision=32).export(
        tmp_path, format="torch", dynamic_size=False
    )
    assert len(Detector.load(path).predict(np.zeros((20, 90, 3), np.uint8))) == 1
    with pytest.raises(ConfigError, match=r"image_size must be \[128, 128\]"):
        Detector.load(path, image_size=256)
    (tmp_path / "other.onnx").write_bytes(b"not a model")
    with pytest.raises(WeightsError, match="not written by `detectors export`"):
        Detector.load(tmp_path / "other.onnx")


def test_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(DetectorsError, match=r'pip install "\.\[openvino\]"'):
        Detector(make_untrained_model("YOLOv5"), precision=32).export(tmp_path, format="openvino")


def test_openvino_runs_first_shape_and_other_shapes(test_data_directory, export_yolov5, caplog):
    image = np.asarray(Image.open(test_data_directory / "data/coco_val80/val2017/000000005001.jpg"))
    reference_detector = Detector.load(
        test_data_directory / "weights/yolov5n.pt", image_size=320, precision=32
    )
    detector = Detector.load(export_yolov5("openvino"), image_size=320)
    for pixels in (image, image[:, :300], image):
        (actual,), (expected,) = detector.predict(pixels), reference_detector.predict(pixels)
        torch.testing.assert_close(actual.boxes, expected.boxes, atol=0.05, rtol=0)
    assert not caplog.messages
    detector.predict(image, confidence=0)
    assert "export with confidence=0" in caplog.text


def test_openvino_telemetry_is_never_loaded(export_yolov5):
    Detector.load(export_yolov5("openvino"))
    assert not any(
        module for name, module in sys.modules.items() if name.startswith("openvino_telemetry")
    )


@pytest.mark.parametrize("export_format", ["onnx", "openvino"])
def test_predict_command_runs_export_without_torch(
    test_data_directory, export_yolov5, export_format, tmp_path
):
    image_path = test_data_directory / "data/coco_val80/val2017/000000005001.jpg"
    script = "import sys; sys.modules['torch'] = None; from detectors.cli import main; main()"
    arguments = f"weights={export_yolov5(export_format)}", f"source={image_path}", "crops=true"
    command = [sys.executable, "-c", script, "predict", *arguments, f"output={tmp_path}"]
    subprocess.run(command, check=True)
    reference = Detector.load(test_data_directory / "weights/yolov5n.pt", precision=32)
    (expected,) = reference.predict(image_path)
    actual = read_json(tmp_path / "detections.jsonl")["detections"]
    assert [x["label"] for x in actual] == expected.names
    np.testing.assert_allclose([x["box"] for x in actual], expected.boxes, atol=0.05)
    assert (tmp_path / "pictures" / image_path.name).is_file()
