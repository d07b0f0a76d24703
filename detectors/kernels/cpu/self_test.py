"""Check that a compiled kernel matches PyTorch before it is used."""

import os
import sys
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from detectors.kernels.fallback import FastPath

# Runs the fast or the reference implementation on an input; returns the output and the parameters.
KernelTestCase = Callable[[bool, Tensor], tuple[Tensor, list[Tensor]]]


def is_cpu_training_input(x: Tensor) -> bool:
    """Return whether `x` is a channels-last CPU tensor that requires gradients, in eager mode."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.requires_grad
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def passes_self_test(name: str, test_case: KernelTestCase, dtype: torch.dtype) -> bool:
    """Return whether the kernel compiles on this machine, and matches PyTorch's results."""
    # Numba shares PyTorch's threads on Linux, where they do not survive a fork.
    return sys.platform == "linux" and _run_self_test(name, test_case, dtype) == os.getpid()


@cache
def _run_self_test(name: str, test_case: KernelTestCase, dtype: torch.dtype) -> int | None:
    """Return the id of the process in which the test passed, or None if it failed."""

    def run_test_case(is_fast: bool) -> tuple[Tensor, ...]:
        return compute_output_and_gradients(partial(test_case, is_fast), dtype, torch.device("cpu"))

    fast_path = FastPath(name, partial(run_test_case, True), partial(run_test_case, False))
    return os.getpid() if fast_path.is_verified() else None


@torch.inference_mode(False)
@torch.enable_grad()
def compute_output_and_gradients(
    layer: Callable[[Tensor], tuple[Tensor, list[Tensor]]], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    """Return the output and all gradients of `layer` on a small channels-last input."""
    x = torch.arange(960.0).sin().view(2, 6, 5, 16).movedim(3, 1).to(device, dtype).requires_grad_()
    output, parameters = layer(x)
    return output, *torch.autograd.grad(output, [x, *parameters], x.detach().square())
