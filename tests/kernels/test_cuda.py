"""The Triton kernels against their references: on a CUDA device, or in Triton's interpreter."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from detectors.data.transforms import HSV, Affine, Augmentation, Flip, Mosaic, photometric, warp
from detectors.kernels import batch_norm
from detectors.kernels.cuda import prepare_for_capture
from detectors.kernels.fallback import is_close
from detectors.ops import device_nms
from detectors.ops.nms import PostprocessConfig, postprocess_detections
from detectors.ops.tensor_nms import select_top_proposals
from detectors.structures import Batch
from tests.helpers import make_random_boxes, make_random_targets
from tests.kernels.test_batch_norm import ACTIVATIONS, compute_outputs

pytest.importorskip("triton")
CALLERS = batch_norm, device_nms, warp
FAST_PATHS = (
    batch_norm.BATCH_NORM_KERNEL,
    device_nms.NMS_KERNEL,
    warp.WARP_KERNEL,
    photometric.COLOR_KERNEL,
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels run for real here")
    return torch.device(request.param)


@pytest.fixture
def use_kernels(monkeypatch):
    """Return a function that enables the kernels; until then the references run."""

    def set_enabled(is_on=True):
        for module in CALLERS:
            monkeypatch.setattr(module, "can_use_triton", lambda _: is_on)

    set_enabled(False)
    for path in FAST_PATHS:
        monkeypatch.setattr(path, "is_enabled", True)
        monkeypatch.setattr(path, "_verified_keys", set())
    with prepare_for_capture():
        yield set_enabled


def has_run(fast_path):
    return fast_path.is_enabled and fast_path._verified_keys


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS[:3], ids=lambda x: type(x).__name__)
@pytest.mark.parametrize(("channels", "width"), [(16, 31), (48, 1)])
def test_fused_batch_norm_is_pytorchs(device, use_kernels, training, activation, channels, width):
    dtype, tolerance = (torch.bfloat16, 1e-2) if device.type == "cuda" else (torch.float32, 1e-4)
    layout = {"dtype": dtype, "memory_format": torch.channels_last}
    x = (3 * torch.randn(3, channels, 5, width, device=device) + 10).to(**layout)
    grad = torch.randn(3, 80, 5, width, device=device).to(**layout)[:, 16 : 16 + channels]
    norm = nn.BatchNorm2d(channels, 1e-3, 0.3, device=device).train(training)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.detach().uniform_(0.5, 2)
    norm.running_mean += 9
    exact = copy.deepcopy(norm).double()
    expected = compute_outputs(
        lambda x, norm: activation(norm(x)), x.double(), grad.double(), exact
    )
    use_kernels()
    actual = compute_outputs(
        lambda x, norm: batch_norm.apply_norm_activation(x, norm, activation), x, grad, norm
    )
    assert has_run(batch_norm.BATCH_NORM_KERNEL) and is_close(actual, expected, tolerance)


def test_batch_norm_is_fused_only_in_a_captured_step(monkeypatch):
    monkeypatch.setattr(batch_norm, "can_use_triton", lambda _: True)
    monkeypatch.setattr(batch_norm.BATCH_NORM_KERNEL, "is_verified", lambda *_: True)
    arguments = torch.rand(2, 4, 5, 16).movedim(3, 1), nn.BatchNorm2d(16), nn.SiLU()
    with prepare_for_capture():
        assert batch_norm.can_fuse_norm_activation(*arguments)
    assert not batch_norm.can_fuse_norm_activation(*arguments)


def augment_images(device, transforms, size=None):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 24, 40, 3), np.uint8)
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).to(device)
    extents = torch.tensor([[0.0, 2, 40, 22]]).expand(4, 4)
    batch = Batch(images, make_random_targets([2] * 4, (24, 40)), extents, torch.arange(4))
    return Augmentation(per_batch=transforms).augment_batch(batch, size=size).images


@pytest.mark.parametrize(
    ("transforms", "size"),
    [([Mosaic(p=0.7), Affine(degrees=20), Flip()], None), ([Flip()], (32, 48)), ([HSV()], None)],
)
def test_augmented_pixels_match_the_reference(device, use_kernels, monkeypatch, transforms, size):
    monkeypatch.setattr(warp, "can_use_opencv", lambda _: False)
    monkeypatch.setattr(photometric, "can_use_opencv", lambda _: False)
    expected = augment_images(device, transforms, size)
    use_kernels()
    actual = augment_images(device, transforms, size)
    assert actual.dtype == torch.uint8 and (actual - 255 * expected).abs().max() < 0.51


def create_overlapping_boxes(device):
    scores = torch.randperm(120, generator=torch.Generator().manual_seed(0)).view(40, 3) / 120
    boxes = make_random_boxes(40, min_size=50).expand(2, -1, -1)
    return boxes.to(device), torch.stack([0 * scores, scores]).to(device)


@pytest.mark.parametrize(
    ("overlap", "selection"),
    [
        ("iou", PostprocessConfig(0.5, 0.3, multi_label=True)),
        ("iou", PostprocessConfig(0.2, max_detections=4, agnostic=True)),
        ("diou", PostprocessConfig(iou=0.3, class_confidences=(0.3, 1, 0.8))),
        ("greedynms", PostprocessConfig(iou=0.3)),
    ],
)
def test_nms_keeps_the_same_boxes(device, use_kernels, overlap, selection):
    expected = postprocess_detections(*create_overlapping_boxes(device), selection, overlap)
    use_kernels()
    actual = postprocess_detections(*create_overlapping_boxes(device), selection, overlap)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert has_run(device_nms.NMS_KERNEL) and 1 < len(actual[1].scores) < 35


def test_proposals_are_the_same(device, use_kernels):
    boxes, scores = create_overlapping_boxes(device)
    scores = scores[1, :, :2].T
    expected = select_top_proposals(boxes, scores, pre_nms_top_k=30, post_nms_top_k=20, iou=0.5)
    use_kernels()
    torch.testing.assert_close(
        select_top_proposals(boxes, scores, pre_nms_top_k=30, post_nms_top_k=20, iou=0.5), expected
    )
    assert has_run(device_nms.NMS_KERNEL) and not expected[1].all()


def run_fused_layer(device):
    x = torch.arange(640.0, device=device).sin().view(2, 4, 5, 16).movedim(3, 1)
    return batch_norm.apply_norm_activation(x, nn.BatchNorm2d(16, device=device), nn.SiLU())


KERNEL_CALLS = {
    "batch_norm.FusedBatchNormCUDA.apply": run_fused_layer,
    "augmentation.warp_images": lambda device: augment_images(device, [Affine()]),
    "augmentation.recolor_images": lambda device: augment_images(device, [HSV()]),
    "nms.batched_nms": lambda device: postprocess_detections(
        *create_overlapping_boxes(device), PostprocessConfig()
    ),
}


@pytest.mark.expects_fallback
@pytest.mark.parametrize("failure_mode", ["error", "wrong"])
@pytest.mark.parametrize("kernel", KERNEL_CALLS)
def test_a_failing_kernel_falls_back_with_one_warning(
    device, use_kernels, monkeypatch, caplog, kernel, failure_mode
):
    def run_with_failure(first, *_):
        if failure_mode == "error":
            raise RuntimeError("Failed to find C compiler")
        return 0 * first if isinstance(first, torch.Tensor) else None

    monkeypatch.setattr(warp, "can_use_opencv", lambda _: False)
    monkeypatch.setattr(photometric, "can_use_opencv", lambda _: False)
    expected = KERNEL_CALLS[kernel](device)
    use_kernels()
    monkeypatch.setattr(f"detectors.kernels.cuda.{kernel}", run_with_failure)
    for _ in range(2):
        torch.testing.assert_close(KERNEL_CALLS[kernel](device), expected)
    assert len(caplog.messages) == 1 and "is disabled" in caplog.text
