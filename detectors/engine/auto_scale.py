"""Scale the default epoch count and batch size to the dataset size and the device memory."""

import math

import torch
from torch import Tensor

from detectors.errors import ConfigError
from detectors.hardware import get_memory_budget
from detectors.models import DetectionNetwork
from detectors.structures import Size

REFERENCE_IMAGE_COUNT = 1000
DEFAULT_BATCH_SIZE, MAX_AUTO_BATCH_SIZE, MIN_STEPS_PER_EPOCH = 8, 64, 250
# Accounts for the neck, the head, the gradients and the kernels' workspace.
STEP_TO_BACKBONE_MEMORY_RATIO = 5
PROBE_IMAGE_SIZE = 128


def select_epoch_count(reference_epochs: int, image_count: int) -> int:
    """Scale `reference_epochs`, the default for 1,000 images, by 0.5 to 2 for `image_count`."""
    scale = min(max((REFERENCE_IMAGE_COUNT / image_count) ** 0.25, 0.5), 2)
    return max(round(reference_epochs * scale), 1)


def select_batch_size(image_count: int, image_bytes: float, device: torch.device) -> int:
    """Return the default batch size, a power of two.

    Small batches converge in fewer epochs, so only a GPU with many images gets a larger one.

    Args:
        image_count: training images per epoch on `device`.
        image_bytes: the result of `estimate_activation_bytes_per_image`.
    """
    if device.type != "cuda" or not image_bytes:
        return DEFAULT_BATCH_SIZE
    target = min(max(image_count / MIN_STEPS_PER_EPOCH, DEFAULT_BATCH_SIZE), MAX_AUTO_BATCH_SIZE)
    memory_limit = get_memory_budget(device) / (STEP_TO_BACKBONE_MEMORY_RATIO * image_bytes)
    return 2 ** int(math.log2(max(min(target, memory_limit), 2)))


def estimate_activation_bytes_per_image(
    network: DetectionNetwork, size: Size, dtype: torch.dtype
) -> float:
    """Return the bytes that the backbone saves for the backward pass of one image of `size`.

    This is a lower bound on the memory of a training step. It is 0 for a network whose backbone
    runs on region crops.
    """
    if network.needs_proposals:
        return 0
    element_counts: dict[int, int] = {}  # by data pointer

    def record_tensor(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and not tensor.is_leaf:
            element_counts[tensor.data_ptr()] = tensor.numel()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        network.backbone.eval()(torch.zeros(1, 3, PROBE_IMAGE_SIZE, PROBE_IMAGE_SIZE))
    network.backbone.train()
    return sum(element_counts.values()) * dtype.itemsize * math.prod(size) / PROBE_IMAGE_SIZE**2


def check_memory(batch_size: int, image_bytes: float, device: torch.device) -> None:
    """Raise `ConfigError` if a step cannot fit on `device`, before the OS kills the process."""
    required_bytes, free_bytes = batch_size * image_bytes, get_memory_budget(device)
    if required_bytes > free_bytes:
        raise ConfigError(
            f"a training step on {batch_size} images needs over {required_bytes / 1e9:.1f} GB, but "
            f"{device} has {free_bytes / 1e9:.1f} GB free; lower batch_size or image_size"
        )
