import copy
import pickle

import pytest
import torch
from torch import nn

from detectors import Detector
from detectors.hardware import has_bfloat16
from detectors.inference import onednn
from detectors.inference.backends import build_backend
from detectors.inference.predictor import Predictor
from detectors.inference.sparse_head import SparseHead
from detectors.ops.nms import EVAL_POSTPROCESS, PostprocessConfig
from tests.export.helpers import ONE_STAGE_MODELS, make_scene_batch, make_untrained_model

CPU = torch.device("cpu")
needs_onednn = pytest.mark.skipif(not onednn.has_onednn(), reason="needs an x86 processor")


def assert_matches_reference(detect, fp32_network, images):
    """Compare `detect` with `fp32_network.detect` on the 8 highest-scoring candidates."""
    scores = fp32_network.decode(fp32_network.compute_raw_output(images))[1].amax(2).flatten()
    config = PostprocessConfig(confidence=float(scores.topk(9).values[-2:].mean()), iou=1)
    actual, expected = detect(images, config), fp32_network.detect(images, config)
    assert 0 < sum(len(x.scores) for x in actual) <= 8
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=1e-4)


@pytest.mark.parametrize("name", [*ONE_STAGE_MODELS, "FasterRCNN"])
def test_backend_matches_reference(name, caplog):
    fp32_network = make_untrained_model(name).network.fuse_for_inference()
    _, detect = build_backend(fp32_network, CPU, torch.float32)
    assert_matches_reference(detect, fp32_network, make_scene_batch(2, 7))
    if name != "YOLOv1":
        assert_matches_reference(detect, fp32_network, make_scene_batch(1, 9)[:, :, :96])
    if has_bfloat16(CPU):
        build_backend(fp32_network, CPU, torch.bfloat16)[1](
            make_scene_batch(1), PostprocessConfig()
        )
    assert not caplog.messages


@needs_onednn
def test_fused_layers_support_odd_sizes_gradients_and_pickling(caplog):
    layers = nn.Sequential(nn.Conv2d(3, 4, 3, dilation=2), nn.ReLU(), nn.MaxPool2d(2))
    images = torch.randn(2, 3, 13, 16)
    expected = layers.requires_grad_(False)(images)
    onednn.fuse_layers(layers)
    assert isinstance(layers[1], nn.Identity)
    torch.testing.assert_close(layers(images), expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layers))(images), expected)
    layers(images.requires_grad_()).sum().backward()
    assert images.grad.any() and not caplog.messages


@pytest.mark.parametrize(
    ("owner", "method", "corrupt", "name"),
    [
        pytest.param(onednn.PackedConv, "run_fused", lambda x: -x, "Layer", marks=needs_onednn),
        pytest.param(onednn.PackedConv, "run_fused", lambda x: x[9], "Layer", marks=needs_onednn),
        (SparseHead, "compute_sparse_rows", lambda x: x._replace(logits=x.logits + 1), "Sparse"),
        (
            SparseHead,
            "compute_sparse_rows",
            lambda x: x._replace(logits=x.logits[:, :1], prior_index=x.prior_index[:1]),
            "Sparse",
        ),
    ],
)
@pytest.mark.expects_fallback
def test_faulty_fast_path_logs_once_and_falls_back(
    owner, method, corrupt, name, monkeypatch, caplog
):
    original, unverified = getattr(owner, method), copy.copy(onednn.LAYER_FUSION)
    unverified._verified_keys = set()
    monkeypatch.setattr(onednn, "LAYER_FUSION", unverified)
    monkeypatch.setattr(owner, method, lambda *arguments: corrupt(original(*arguments)))
    fp32_network = make_untrained_model("YOLOv5").network.fuse_for_inference()
    assert_matches_reference(
        build_backend(fp32_network, CPU, torch.float32)[1], fp32_network, make_scene_batch(1)
    )
    assert [line.split()[0] for line in caplog.messages] == [name]


@pytest.mark.parametrize(
    ("name", "precision", "dtype"),
    [
        ("YOLOv7", "32", torch.float32),
        ("YOLOv7", "bf16", torch.bfloat16),
        ("SSD", "32", torch.float32),
    ],
)
def test_predictor_fuses_once_and_equals_detector_exactly(name, precision, dtype, monkeypatch):
    """Validation builds its predictor in this way, and must reproduce the checkpoint's AP."""
    model, images = make_untrained_model(name), make_scene_batch(1)
    detector = Detector(model, device="cpu", precision=precision)
    network_class, calls = type(model.network), []
    fuse = network_class.fuse_for_inference

    def record_fusion(*arguments):
        calls.append(arguments)
        return fuse(*arguments)

    monkeypatch.setattr(network_class, "fuse_for_inference", record_fusion)
    actual = Predictor.from_model(model, dtype=dtype).detect(images, EVAL_POSTPROCESS)
    expected = detector.build_predictor().detect(images, EVAL_POSTPROCESS)
    assert len(calls) == 1 and len(actual[0].scores) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
