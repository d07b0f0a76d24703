"""3 x 3 convolution with a quarter of the multiplications: F(4, 3) of Lavin and Gray (2016).

Inputs and kernels are transformed so that the convolution becomes 36 matrix products.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detectors.kernels.cpu.self_test import passes_self_test

# The paper's Bᵀ, Aᵀ and G. The gradient's transform is A, placed within the padded tile.
INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], np.float32
)
GRADIENT_TRANSFORM = np.pad(OUTPUT_TRANSFORM, [(1, 1), (0, 0)]).T.copy()
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
KERNEL_TRANSFORM = np.kron(_G, _G).astype(np.float32)  # [36, 9]

# Below these the transforms cost more than they save. So does a kernel that outgrows the caches.
MIN_CHANNELS, MIN_TILES, MAX_CHANNEL_PAIRS = 32, 64, 256 * 512
VALUES_PER_PASS = 1 << 21  # larger batches are split, which bounds the memory


def should_use_winograd(x: Tensor, weight: Tensor) -> bool:
    """Return whether Winograd is faster than direct convolution, as it is in float32 on AVX2."""
    outputs, inputs = weight.shape[:2]
    return (
        x.dtype == torch.float32
        and min(inputs, outputs) >= MIN_CHANNELS
        and inputs * outputs <= MAX_CHANNEL_PAIRS
        and _count_tiles(x) >= MIN_TILES
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
        and passes_self_test("Winograd convolution", _run_winograd_test_case, x.dtype)
    )


class WinogradConv(torch.autograd.Function):
    """Convolves a channels-last tensor with stride 1 and padding 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _apply_transformed_kernels(
            x, _transform_kernels(weight, torch.from_numpy(KERNEL_TRANSFORM)).mT
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, weight), kernel = ctx.saved_tensors, torch.from_numpy(KERNEL_TRANSFORM)
        grad = grad.contiguous(memory_format=torch.channels_last)
        flipped_kernels = _transform_kernels(weight, kernel.flip(1))
        x_grad = _apply_transformed_kernels(grad, flipped_kernels)
        if not ctx.needs_input_grad[1]:
            return x_grad, None
        total = x.new_empty(36, *weight.shape[:2])
        for index, (grad_part, x_part) in enumerate(_split_batch(grad, x)):
            factors = (
                _transform_to_tiles(grad_part, GRADIENT_TRANSFORM).mT,
                _transform_to_tiles(x_part, INPUT_TRANSFORM),
            )
            total.baddbmm_(*factors, beta=min(index, 1))
        weight_grad = (kernel.T @ total.flatten(1)).view(3, 3, *weight.shape[:2])
        return x_grad, weight_grad.permute(2, 3, 0, 1)


def _transform_kernels(weight: Tensor, matrix: Tensor) -> Tensor:
    """Transform kernels [outputs, inputs, 3, 3] to [36, outputs, inputs]."""
    return (matrix @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2])


def _apply_transformed_kernels(x: Tensor, kernels: Tensor) -> Tensor:
    shape = len(x), kernels.shape[2], *x.shape[2:]
    output = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)
    for x_part, output_part in _split_batch(x, output):
        _apply_tile_transform(
            output_part, OUTPUT_TRANSFORM, _transform_to_tiles(x_part, INPUT_TRANSFORM) @ kernels
        )
    return output


def _split_batch(a: Tensor, b: Tensor) -> list[tuple[Tensor, Tensor]]:
    image_count = max(VALUES_PER_PASS * len(a) // max(a.numel(), b.numel()), 1)
    return list(zip(a.split(image_count), b.split(image_count), strict=True))


def _count_tiles(x: Tensor) -> int:
    return len(x) * -(-x.shape[2] // 4) * -(-x.shape[3] // 4)


def _transform_to_tiles(x: Tensor, matrix: NDArray[np.float32]) -> Tensor:
    _apply_tile_transform(x, matrix, tiles := x.new_empty(36, _count_tiles(x), x.shape[1]))
    return tiles


def _apply_tile_transform(x: Tensor, matrix: NDArray[np.float32], tiles: Tensor) -> None:
    from detectors.kernels.cpu import jit, winograd_kernels

    jit.sync_thread_count()
    winograd_kernels.transform_tiles(x.permute(0, 2, 3, 1).numpy(), matrix, tiles.numpy())


def _run_winograd_test_case(is_fast: bool, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    weight = torch.arange(16.0 * 16 * 9).square().sin().view(16, 16, 3, 3).requires_grad_()
    return WinogradConv.apply(x, weight) if is_fast else torch.conv2d(x, weight, padding=1), [
        weight
    ]
