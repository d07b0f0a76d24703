import json

import numpy as np
import onnxruntime
import pytest
import torch

from detectors import Detector
from detectors.errors import ConfigError
from detectors.export.providers import CPU_PROVIDER, CUDA_PROVIDER, TENSORRT_PROVIDER
from tests.export.helpers import make_scene_batch, make_untrained_model
from tests.helpers import run_cli

PIXELS = make_scene_batch(1)[0].permute(1, 2, 0).contiguous().numpy()


@pytest.fixture(scope="module")
def thresholded_export(tmp_path_factory):
    """Return an ONNX file with each class's median score as its threshold, and its result."""
    directory = tmp_path_factory.mktemp("export")
    torch.manual_seed(0)
    detector = Detector(make_untrained_model("YOLOv2"), precision=32)
    (result,) = detector.predict(PIXELS, confidence=0.001)
    scores = result.to_pandas().groupby("name").score
    thresholds = (scores.median() + 1e-5).astype(float).to_dict()
    assert len(thresholds) == 3
    (path := directory / "thresholds.json").write_text(json.dumps(thresholds))
    model_path = detector.export(directory, confidence=path, dynamic_size=False, batch_size=1)
    return model_path, detector.predict(PIXELS, confidence=path)[0]


def test_graph_and_prediction_apply_the_class_thresholds(thresholded_export):
    path, expected = thresholded_export
    _, scores, labels, *_ = onnxruntime.InferenceSession(path).run(None, {"images": PIXELS[None]})
    assert labels[scores > 0].tolist() == expected.labels.tolist()
    np.testing.assert_allclose(scores[scores > 0], expected.scores, atol=1e-5)
    detector = Detector.load(path)
    assert detector.predict(PIXELS)[0].names == expected.names
    assert len(detector.predict(PIXELS, confidence=0.001)[0]) > len(expected) > 0


def test_thresholds_of_another_model_are_rejected(test_data_directory, tmp_path):
    (path := tmp_path / "thresholds.json").write_text('{"mask": 0.5}')
    weights = test_data_directory / "weights/yolov5n.pt"
    with pytest.raises(SystemExit, match=r"each class name in confidence .* got 'mask'"):
        run_cli("export", weights=weights, confidence=path, output=tmp_path / "out")


def mock_gpu_runtime(monkeypatch, loadable_providers):
    """Imitate onnxruntime-gpu; return the list that records the requested providers."""
    requested = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers):
            super().__init__(path, options, providers=[CPU_PROVIDER])
            requested.extend(providers)

        def get_providers(self):
            return [*loadable_providers, CPU_PROVIDER]

    available = [TENSORRT_PROVIDER, CUDA_PROVIDER, CPU_PROVIDER]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    return requested


@pytest.mark.parametrize(
    ("device", "providers", "index"),
    [
        ("cuda", [CUDA_PROVIDER], 0),
        (torch.device("cuda", 1), [CUDA_PROVIDER], 1),
        ("tensorrt:2", [TENSORRT_PROVIDER, CUDA_PROVIDER], 2),
    ],
)
def test_device_selects_the_provider(thresholded_export, monkeypatch, device, providers, index):
    path, expected = thresholded_export
    requested = mock_gpu_runtime(monkeypatch, providers)
    detector = Detector.load(path, device=device)
    assert requested == [*((name, {"device_id": index}) for name in providers), CPU_PROVIDER]
    assert detector.device.type == "cuda" and detector.predict(PIXELS)[0].names == expected.names


def test_unavailable_device_is_an_error(thresholded_export, monkeypatch, tmp_path):
    path, _ = thresholded_export
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU_PROVIDER])
    with pytest.raises(ConfigError, match=r"device=cuda needs .* pip install onnxruntime-gpu"):
        Detector.load(path, device="cuda")
    with pytest.raises(ConfigError, match=r"device must be cpu, cuda.*got mps"):
        Detector.load(path, device="mps")
    (tmp_path / "model.xml").touch()
    with pytest.raises(ConfigError, match="device=cuda needs an ONNX export"):
        Detector.load(tmp_path, device="cuda")
    mock_gpu_runtime(monkeypatch, [CUDA_PROVIDER])
    with pytest.raises(ConfigError, match=f"{TENSORRT_PROVIDER} failed to load"):
        Detector.load(path, device="tensorrt")
