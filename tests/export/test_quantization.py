import json
import re
import shutil
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch

from detectors import Detector
from detectors.datasets.training_images import TrainingImages
from detectors.errors import WeightsError
from detectors.export import exporter
from detectors.export.quantization import _select_nodes_to_quantize, load_calibration_images
from detectors.preprocessing import Preprocessing
from tests.datasets.rectangles import get_image_ids, write_rectangles
from tests.export.helpers import make_scene_batch, make_untrained_model
from tests.helpers import run_cli, write_image


@pytest.fixture(scope="module")
def yolov5_options(test_data_directory):
    return {
        "weights": test_data_directory / "weights/yolov5n.pt",
        "image_size": 320,
        "batch_size": 1,
    }


def test_int8_is_small_and_reports_map_change(
    test_data_directory, yolov5_options, tmp_path, capsys
):
    options = {"dynamic_size": False, "calibration_images": 16, "output": tmp_path}
    run_cli(
        "export",
        precision="int8",
        dataset__root=test_data_directory / "data/coco_val80",
        **yolov5_options,
        **options,
    )
    line = re.search(r"mAP on 64 val images: (\S+) before, (\S+) after", capsys.readouterr().out)
    before, after = map(float, line.groups())
    assert before > 0.2 and before - after <= 0.01
    assert (tmp_path / "model.onnx").stat().st_size < 3e6


def test_int8_is_calibrated_on_images_without_annotations(
    test_data_directory, yolov5_options, tmp_path, capsys
):
    (directory := tmp_path / "images").mkdir()
    for image_path in sorted((test_data_directory / "data/coco_val80/val2017").iterdir())[:6]:
        shutil.copy(image_path, directory)
    (directory / "broken.jpg").write_bytes(b"\xff\xd8")
    options = {"format": "openvino", "nms": False, "output": tmp_path / "out"}
    run_cli("export", precision="int8", dataset__root=directory, **yolov5_options, **options)
    printed = capsys.readouterr()
    assert all(
        x in printed.out + printed.err for x in ("no annotations", "broken.jpg", "on 6 images")
    )
    assert (tmp_path / "out/model.bin").stat().st_size < 3e6
    (actual,) = Detector.load(tmp_path / "out").predict(image_path)
    (expected,) = Detector.load(yolov5_options["weights"], image_size=320).predict(image_path)
    assert actual.names[0] == expected.names[0]


@pytest.mark.parametrize(
    ("trained_count", "calibration_count", "evaluated_count", "note"),
    [
        (8, 128, 4, "excluded the 8 images that the weights were trained on"),
        (12, 4, 8, "The weights were trained on 8 of these 8 train images"),
        (0, 4, 8, "Excluded the 4 calibration images"),
        (0, 128, 6, "Excluded the 6 calibration images"),
    ],
)
def test_int8_evaluation_excludes_training_and_calibration_images(
    tmp_path, monkeypatch, capsys, trained_count, calibration_count, evaluated_count, note
):
    def record_evaluation(predictor, selection):
        evaluated_ids.update(get_image_ids(selection.split.paths))
        return SimpleNamespace(ap=0, ap50=0)

    def record_calibration(*arguments):
        batches = load_calibration_images(*arguments)
        calibration_ids.update(get_image_ids(batches))
        return batches

    evaluated_ids, calibration_ids = set(), set()
    monkeypatch.setattr(exporter, "_evaluate_predictor", record_evaluation)
    monkeypatch.setattr(exporter, "load_calibration_images", record_calibration)
    monkeypatch.setattr(exporter, "write_export", Mock())
    monkeypatch.setattr(exporter, "load_export", Mock())
    paths = sorted(map(str, write_rectangles(tmp_path / "original", 12, seed=0).glob("*.png")))
    model = make_untrained_model("YOLOv3")
    model.network.update_weights_info(
        training_images=TrainingImages.from_paths(paths[:trained_count], [])
    )
    root = (tmp_path / "original").rename(tmp_path / "moved")
    Detector(model, precision=32).export(
        tmp_path / "out", precision="int8", data=root, calibration_images=calibration_count
    )
    assert note in capsys.readouterr().out and len(evaluated_ids) == evaluated_count
    if trained_count < len(paths):
        assert evaluated_ids.isdisjoint(get_image_ids(paths[:trained_count]))
    assert calibration_ids and evaluated_ids.isdisjoint(calibration_ids)


def test_tiled_model_is_calibrated_on_tiles(tmp_path):
    paths = [str(write_image(tmp_path / f"{index}.png", 640, 64)) for index in range(8)]
    batches = load_calibration_images(paths, Preprocessing((64, 64), tile=64), 6).values()
    unpadded = [batch for batch in batches if (batch == 114).float().mean() < 0.1]
    assert len(batches) == 6 and len(unpadded) > 3


def test_incorrect_quantization_is_not_written(shapes_directory, tmp_path, monkeypatch):
    def corrupt_weights(model, *_, **__):
        first = next(x for x in model.graph.initializer if len(x.dims) == 4)
        first.raw_data = (-50 * onnx.numpy_helper.to_array(first)).tobytes()
        return model

    monkeypatch.setattr(exporter, "quantize_model", corrupt_weights)
    directory = shutil.copytree(
        shapes_directory / "val", tmp_path / "images", ignore=shutil.ignore_patterns("*.json")
    )
    with pytest.raises(WeightsError, match="differs from PyTorch"):
        Detector(make_untrained_model("YOLOv3"), precision=32).export(
            tmp_path / "out",
            precision="int8",
            nms=False,
            data=directory,
        )
    assert not (tmp_path / "out").exists()


def test_half_precision_halves_the_file_and_keeps_float32_outputs(tmp_path):
    model = make_untrained_model("YOLOv3")
    path = Detector(model, precision=32).export(tmp_path, precision=16, nms=False)
    assert path.stat().st_size < 2.05 * sum(x.numel() for x in model.network.parameters())
    outputs = Detector.load(path).network.run_graph(make_scene_batch(1))
    boxes, scores = map(torch.from_numpy, outputs)
    expected = model.network.eval().decode(model.network.compute_raw_output(make_scene_batch(1)))
    assert boxes.dtype == scores.dtype == torch.float32
    torch.testing.assert_close(scores, expected[1], atol=2e-3, rtol=0)


def test_format_1_export_opens(tmp_path):
    """Use the metadata of release 0.2.0, on a graph with a constant output."""
    outputs = {
        **{name: np.zeros((1, 1), np.float32) for name in ("boxes", "scores", "labels")},
        "all_boxes": np.float32([[[8, 16, 24, 48]]]),
        "all_scores": np.float32([[[0.1, 0.9]]]),
    }
    helper, tensor = onnx.helper, onnx.numpy_helper.from_array
    graph = helper.make_graph(
        [helper.make_node("Constant", [], [name], value=tensor(x)) for name, x in outputs.items()],
        "constant",
        [helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, ["B", "H", "W", 3])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    )
    file = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    metadata = {
        "format_version": 1,
        "model": "yolov5 n",
        "class_names": ["cat", "dog"],
        "preprocessing": {"size": [64, 64], "stretch": False, "trim_to": 32, "padding_value": 114},
        "size_multiple": 32,
        "proposals": None,
        "nms_iou": None,
        "built_in": {"confidence": 0.25, "iou": 0.45, "max_detections": 300},
    }
    file.metadata_props.add(key="detectors", value=json.dumps(metadata))
    onnx.save(file, tmp_path / "model.onnx")
    (actual,) = Detector.load(tmp_path / "model.onnx").predict(np.zeros((128, 128, 3), np.uint8))
    assert actual.names == ["dog"] and actual.boxes.tolist() == [[16, 32, 48, 96]]


@pytest.mark.parametrize(("group_count", "expected_names"), [(1, "abcde"), (8, "de")])
def test_openvino_keeps_only_a_depthwise_stem_in_float32(group_count, expected_names):
    nodes = [
        onnx.helper.make_node(
            "Conv", [source, "weight"], [name], name, group=group_count if name == "b" else 1
        )
        for source, name in zip("xabcd", "abcde", strict=True)
    ]
    graph = onnx.helper.make_graph(nodes, "chain", [], [])
    selected = _select_nodes_to_quantize(graph, defaultdict(list), for_onnx_runtime=False)
    assert "".join(node.name for node in selected) == expected_names
