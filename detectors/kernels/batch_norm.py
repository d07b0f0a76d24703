"""Dispatch BatchNorm and its activation to one fused operation, for training.

Unfused, they take a quarter to a half of a small network's step on a CPU, and save two tensors for
the backward pass instead of one.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detectors.kernels.cpu.batch_norm import FusedBatchNormCPU
from detectors.kernels.cpu.self_test import (
    compute_output_and_gradients,
    is_cpu_training_input,
    passes_self_test,
)
from detectors.kernels.cuda import IS_CAPTURED_CODE, can_use_triton
from detectors.kernels.fallback import FastPath, get_argument_key

# Code 0 is a leaky ReLU, which is a ReLU at slope 0 and the identity at slope 1.
ACTIVATION_CODES = {nn.LeakyReLU: 0, nn.ReLU: 0, nn.Identity: 0, nn.SiLU: 1, nn.Mish: 2}


def apply_norm_activation(x: Tensor, norm: nn.Module, activation: nn.Module) -> Tensor:
    """Return `activation(norm(x))`, fused if a kernel supports the input."""
    if can_fuse_norm_activation(x, norm, activation):
        return apply_fused_norm_activation(x, norm, activation)
    return activation(norm(x))


def can_fuse_norm_activation(x: Tensor, norm: nn.Module, activation: nn.Module) -> bool:
    """Return whether a verified kernel supports these layers and the device and layout of `x`."""
    is_supported = (
        x.numel() > x.shape[1]
        and type(activation) in ACTIVATION_CODES
        and isinstance(norm, nn.BatchNorm2d)
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.weight.dtype == torch.float32
    )
    # In an eager step, launching the Triton kernels takes longer than they save.
    if is_supported and IS_CAPTURED_CODE.get() and can_use_triton(x):
        return (
            x.shape[1] % 16 == 0
            and x.is_contiguous(memory_format=torch.channels_last)
            and BATCH_NORM_KERNEL.is_verified(x.device, x.dtype, type(activation))
        )
    return (
        is_supported
        and is_cpu_training_input(x)
        and x.dtype in (torch.float32, torch.bfloat16)
        and passes_self_test("Fused BatchNorm", _run_test_case, x.dtype)
    )


def apply_fused_norm_activation(x: Tensor, norm: Any, activation: nn.Module) -> Tensor:
    """Run the fused kernel for the device of `x`."""
    function: Any = FusedBatchNormCPU
    if can_use_triton(x):
        from detectors.kernels.cuda.batch_norm import FusedBatchNormCUDA as function
    slope = getattr(activation, "negative_slope", isinstance(activation, nn.Identity))
    return function.apply(
        x, norm.weight, norm.bias, norm, ACTIVATION_CODES[type(activation)], float(slope)
    )


def _run_test_case(
    is_fused: bool, x: Tensor, activation_class: type[nn.Module] = nn.SiLU
) -> tuple[Tensor, list[Tensor]]:
    norm, activation = nn.BatchNorm2d(x.shape[1], device=x.device), activation_class()
    output = apply_fused_norm_activation(x, norm, activation) if is_fused else activation(norm(x))
    return output, list(norm.parameters())


def _run_cuda_test_case(
    is_fused: bool, device: torch.device, dtype: torch.dtype, activation_class: type[nn.Module]
) -> Any:
    return compute_output_and_gradients(
        partial(_run_test_case, is_fused, activation_class=activation_class), dtype, device
    )


BATCH_NORM_KERNEL = FastPath(
    "Fused BatchNorm",
    partial(_run_cuda_test_case, True),
    partial(_run_cuda_test_case, False),
    cache_key_fn=get_argument_key,
)
