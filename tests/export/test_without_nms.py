"""`nms=false` and ncnn: graphs with static shapes, for runtimes that support few operators."""

import functools
import json
import re
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from detectors import Detector
from detectors.errors import ConfigError, WeightsError
from detectors.ops.boxes import box_iou
from tests.export.helpers import ONE_STAGE_MODELS, make_scene_batch, make_untrained_model
from tests.helpers import run_cli

# Of those that onnx-tensorrt's docs/operators.md lists as supported in TensorRT 8.4.
TENSORRT_OPERATORS = {
    *("Add", "Cast", "Clip", "Concat", "Conv", "ConvTranspose", "Div", "Exp", "Expand", "Gather"),
    *("Gemm", "LeakyRelu", "MatMul", "MaxPool", "Min", "Mul", "Pad", "Pow", "ReduceL2", "Relu"),
    *("Reshape", "Resize", "Sigmoid", "Slice", "Softmax", "Softplus", "Split", "Squeeze", "Sub"),
    *("Tanh", "Transpose", "Unsqueeze"),
}
OPSETS = {"YOLOv1": 17, "YOLOv2": 13, "YOLOv4": 12, "YOLOv5": 11, "YOLOv7": 21}


def assert_same_predictions(path, model, images):
    expected, actual = (
        detector.predict(images, confidence=0.001, max_detections=5)
        for detector in (Detector(model, device="cpu", precision=32), Detector.load(path))
    )
    for result, reference in zip(actual, expected, strict=True):
        assert result.names == reference.names and len(result) > 0
        torch.testing.assert_close(result.scores, reference.scores, atol=1e-4, rtol=0)
        assert (box_iou(result.boxes[:, None], reference.boxes).amax(1) > 0.99).all()


@pytest.mark.parametrize("name", ONE_STAGE_MODELS)
def test_opencv_matches_pytorch(name, tmp_path):
    model, opset = make_untrained_model(name), OPSETS.get(name, 18)
    path = Detector(model, precision=32).export(tmp_path, nms=False, batch_size=2, opset=opset)
    file = onnx.load(path)
    assert [x.version for x in file.opset_import] == [opset]
    assert {node.op_type for node in file.graph.node} <= TENSORRT_OPERATORS
    kernels = {x.name: x.dims[2:] for x in file.graph.initializer}
    for node in file.graph.node:  # OpenCV 4 gets a padded 1 x 1 convolution wrong
        if node.op_type == "Conv" and kernels[node.input[1]] == [1, 1]:
            assert not any(any(x.ints) for x in node.attribute if x.name == "pads")
    shapes = {
        x.name: [side.dim_value for side in x.type.tensor_type.shape.dim]
        for x in (*file.graph.input, *file.graph.output)
    }
    images, network = make_scene_batch(2, 7) / 255, model.network.fuse_for_inference()
    boxes, scores = network.decode(network(images))
    assert shapes == {
        "images": [2, 3, 128, 128],
        "boxes": [*boxes.shape],
        "scores": [*scores.shape],
    }

    net = cv2.dnn.readNet(str(path))
    net.setInput(images.contiguous().numpy())
    actual_boxes, actual_scores = net.forward(["boxes", "scores"])
    np.testing.assert_allclose(actual_boxes, boxes, atol=0.1, rtol=1e-3)
    np.testing.assert_allclose(actual_scores, scores, atol=1e-4)
    assert_same_predictions(path, model, make_scene_batch(3))  # one full and one partial batch


@pytest.mark.parametrize("name", ["YOLOv2", "SSD"])
def test_ncnn_matches_pytorch(name, tmp_path):
    model = make_untrained_model(name)
    path = Detector(model, precision=32).export(tmp_path, format="ncnn")
    assert_same_predictions(tmp_path, model, make_scene_batch(2))
    path.with_suffix(".bin").write_bytes(b"truncated")
    with pytest.raises(WeightsError, match="is corrupt"):
        Detector.load(path)


def test_export_keeps_diou_nms(tmp_path, caplog):
    model = make_untrained_model("YOLOv4", nms="diou")
    path = Detector(model, precision=32).export(
        tmp_path, format="torch", batch_size=1, dynamic_size=False
    )
    assert "uses IoU NMS" in caplog.text
    counts = [
        len(detector.predict(make_scene_batch(1), confidence=0.001, iou=0.1)[0])
        for detector in (Detector.load(path), Detector(model, precision=32))
    ]
    model.network.nms = "iou"
    iou_result = Detector(model, precision=32).predict(
        make_scene_batch(1), confidence=0.001, iou=0.1
    )[0]
    assert counts[0] == counts[1] > len(iou_result)


def test_documented_example_needs_only_opencv(test_data_directory, tmp_path, monkeypatch):
    weights = test_data_directory / "weights/yolov5n.pt"
    output_directory = tmp_path / "plain"
    run_cli("export", weights=weights, nms=False, opset=17, image_size=320, output=output_directory)
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    (example,) = (x for x in re.findall(r"```python\n(.*?)```", manual, re.S) if "cv2.dnn" in x)
    image = Image.open(test_data_directory / "data/coco_val80/val2017/000000005001.jpg").resize(
        (1280, 720)
    )
    image.save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    rows = []
    exec(example, {"print": lambda *row: rows.append(row)})

    (expected,) = Detector.load(output_directory).predict("photo.jpg")
    assert json.loads((output_directory / "model.onnx.json").read_text())["preprocessing"][
        "size"
    ] == [
        320,
        320,
    ]
    assert [row[0] for row in rows] == expected.names and len(rows) > 3
    boxes = torch.tensor([list(map(float, row[2:])) for row in rows])
    assert (box_iou(boxes, expected.boxes) > 0.9).all()
    assert (boxes >= 0).all() and (boxes <= torch.tensor([1280, 720] * 2)).all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FasterRCNN", {"nms": False}, "cannot be exported without NMS"),
        ("RCNN", {"format": "ncnn"}, "cannot be exported without NMS"),
        ("YOLOv5", {"format": "ncnn", "nms": True}, "nms=true is not supported by format=ncnn"),
        (
            "YOLOv5",
            {"format": "ncnn", "batch_size": 2},
            "batch_size must be 1 for format=ncnn; got 2",
        ),
        ("YOLOv5", {"nms": False, "confidence": 0.5}, "pass confidence= when predicting"),
        ("YOLOv5", {"nms": False, "dynamic_size": True}, "static shapes"),
        ("YOLOv5", {"nms": False, "image_size": 100}, "multiple of 32"),
        ("YOLOv5", {"format": "torch", "opset": 17}, "only to format=onnx"),
        ("YOLOv5", {"opset": 9}, "opset must be one of 11"),
        ("YOLOv5", {"batch_size": 0}, "batch_size must be"),
        ("YOLOv5", {"precision": "int8"}, "add dataset.root="),
        ("YOLOv5", {"precision": "int8", "format": "ncnn"}, "needs format=onnx"),
        ("YOLOv5", {"half": True}, "unknown keyword 'half'; expected one of folder, format, data"),
    ],
)
def test_unsupported_settings_are_rejected(name, options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        Detector(get_cached_model(name), precision=32).export(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


get_cached_model = functools.cache(make_untrained_model)
