import pytest
import torch
from torch.nn import functional as F

from detectors.inference import cuda_graph as replaying
from detectors.inference.backends import build_backend
from detectors.inference.cuda_graph import CUDAGraphRunner
from detectors.ops import device_nms
from detectors.ops.nms import PostprocessConfig, postprocess_detections
from tests.cuda_graphs import mock_graph_capture
from tests.export.helpers import ONE_STAGE_MODELS, make_scene_batch, make_untrained_model

KEEP_ALL = PostprocessConfig(confidence=0, max_detections=5)


@pytest.fixture(scope="module")
def network():
    return make_untrained_model("YOLOv5").network.fuse_for_inference()


@pytest.fixture
def mock_device_nms(monkeypatch):
    def select(boxes, scores, selection, overlap):
        actual = postprocess_detections(boxes, scores, selection, overlap)
        rows = [torch.column_stack(x) for x in actual]
        return torch.stack([F.pad(x, (0, 0, 0, selection.max_detections - len(x))) for x in rows])

    monkeypatch.setattr(replaying, "postprocess_on_device", select)
    monkeypatch.setattr(replaying, "can_postprocess_on_device", lambda *_: True)


def create_runner(network, monkeypatch, failure_mode=None):
    mock_graph_capture(monkeypatch, replaying, failure_mode)
    return CUDAGraphRunner(network)


@pytest.mark.parametrize("failure_mode", [None, "capture", "stale", "wrong", "later"])
@pytest.mark.expects_fallback
def test_replay_gives_the_eager_result_even_if_its_graph_fails(
    network, mock_device_nms, failure_mode, caplog, monkeypatch
):
    replay = create_runner(network, monkeypatch, failure_mode)
    for image in make_scene_batch(6).split(1):
        (actual,), (expected,) = (x.detect(image, KEEP_ALL) for x in (replay, network))
        torch.testing.assert_close(actual, expected)
    assert len(replay.graphs) == (failure_mode != "capture")
    warnings = [line.split(" because")[0] for line in caplog.messages]
    assert warnings == (["Graph replay is disabled"] if failure_mode else [])


def test_batches_of_any_size_use_one_graph(network, mock_device_nms, monkeypatch):
    replay, images = create_runner(network, monkeypatch), make_scene_batch(19)
    for count in (19, 2, 8):
        actual, expected = (x.detect(images[:count], KEEP_ALL) for x in (replay, network))
        torch.testing.assert_close([x.scores for x in actual], [x.scores for x in expected])
    assert len(replay.graphs) == 1


@pytest.mark.parametrize("multi_label", [False, True])
def test_device_postprocessing_reads_no_value_on_the_host(multi_label, monkeypatch):
    monkeypatch.setattr(device_nms, "run_nms_kernel", lambda _, labels, *__: labels[:, :5])
    config = PostprocessConfig(multi_label=multi_label, class_confidences=(0.3, 0.5, 0.7))
    boxes, scores = (torch.empty(2, 40, size, device="meta") for size in (4, 3))
    rows = device_nms.postprocess_on_device(boxes, scores, config, "iou")
    assert rows.is_meta and rows.shape == (2, 5, 6)


def test_other_devices_run_eagerly(network):
    on_device, detect = build_backend(network, torch.device("meta"), torch.float32, replay=True)
    assert detect == on_device.detect
    assert not any("forward" in vars(layer) for layer in on_device.modules())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONE_STAGE_MODELS)
def test_a_replayed_graph_matches_the_eager_network(name, caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    exact = make_untrained_model(name).network.fuse_for_inference()
    network, detect = build_backend(exact, torch.device("cuda"), torch.float32, replay=True)
    images = make_scene_batch(27).cuda()
    for batch in [*images[:6].split(1), images]:
        expected = [network.detect(image, KEEP_ALL)[0].scores for image in batch.split(1)]
        actual = [x.scores for x in detect(batch, KEEP_ALL)]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert len(detect.__self__.graphs) == 2 and not caplog.messages
