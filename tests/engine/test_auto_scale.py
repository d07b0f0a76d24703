import pytest
import torch

from detectors.engine import auto_scale
from detectors.models import YOLOv5


@pytest.mark.parametrize(("images", "epochs"), [(3, 100), (200, 75), (1000, 50), (100_000, 25)])
def test_fewer_images_get_more_epochs(images, epochs):
    assert auto_scale.select_epoch_count(50, images) == epochs


@pytest.mark.parametrize(
    ("device", "images", "gigabytes", "expected"),
    [
        ("cpu", 100_000, 80, 8),
        ("cuda", 700, 80, 8),
        ("cuda", 5000, 80, 16),
        ("cuda", 100_000, 80, 64),
        ("cuda", 100_000, 3, 4),
    ],
)
def test_batch_size_scales_with_dataset_and_memory(
    monkeypatch, device, images, gigabytes, expected
):
    monkeypatch.setattr(auto_scale, "get_memory_budget", lambda _: gigabytes * 1e9)
    assert auto_scale.select_batch_size(images, 1e8, torch.device(device)) == expected


def test_memory_estimate_is_lower_bound():
    network, saved_bytes = YOLOv5(80), {}
    estimate = auto_scale.estimate_activation_bytes_per_image(network, (256, 320), torch.float32)

    def record_tensor(tensor):
        saved_bytes[tensor.data_ptr()] = 0 if tensor.is_leaf else tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        output = network(torch.rand(1, 3, 256, 320))
    assert output.logits.requires_grad and estimate < sum(saved_bytes.values()) < 2 * estimate
