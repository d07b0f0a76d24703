"""BatchNorm and its activation as one differentiable operation on a CPU."""

from math import gcd
from typing import Any

import torch
from torch import Tensor

MAX_ROW_LENGTH = 512  # unless one pixel has more channels


class FusedBatchNormCPU(torch.autograd.Function):
    """Runs the Numba kernels on a channels-last float32 or bfloat16 tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        norm: Any,
        activation_code: int,
        slope: float,
    ) -> Tensor:
        from detectors.kernels.cpu import batch_norm_kernels, jit

        thread_count, output = jit.sync_thread_count(), torch.empty_like(x)
        vectors = tuple(v.numpy() for v in (weight, bias, norm.running_mean, norm.running_var))
        scalars = (
            norm.training,
            float(norm.momentum),
            float(norm.eps),
            activation_code,
            slope,
            thread_count,
        )
        terms = batch_norm_kernels.forward(
            _as_row_array(x), vectors, *scalars, _as_row_array(output)
        )
        if norm.training:
            norm.num_batches_tracked.numpy()[...] += 1
        ctx.save_for_backward(x, weight)
        ctx.scalars = terms, norm.training, activation_code, slope, thread_count
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from detectors.kernels.cpu import batch_norm_kernels

        x, weight = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        x_grad, weight_grad, bias_grad = map(torch.empty_like, (x, weight, weight))
        grads = _as_row_array(x_grad), weight_grad.numpy(), bias_grad.numpy()
        batch_norm_kernels.backward(_as_row_array(x), _as_row_array(grad), *ctx.scalars, grads)
        return x_grad, weight_grad, bias_grad, None, None, None


def _as_row_array(x: Tensor) -> Any:
    """View a channels-last tensor as an array whose rows hold an integer number of pixels."""
    channels, size = x.shape[1], x.numel()
    length = channels * gcd(size // channels, 1 << (MAX_ROW_LENGTH // channels >> 1).bit_length())
    rows = x.as_strided((size // length, length), (length, 1))
    return (rows if x.dtype == torch.float32 else rows.view(torch.uint16)).numpy()
