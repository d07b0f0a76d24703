"""BatchNorm and its activation on channels-last tensors, in two passes over memory each way.

A feature map is read as a matrix with a row per pixel. Each program takes `BLOCK_CHANNELS` columns
and every n-th block of `BLOCK_ROWS` rows. Each program stores a partial sum, in place of an atomic
addition, so that the results are deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_ROWS, BLOCK_CHANNELS = tl.constexpr(64), tl.constexpr(32)
MAX_PROGRAMS = tl.constexpr(1024)  # for one block of channels
REDUCED_CHANNELS = tl.constexpr(4)  # channels whose partial sums one program adds up
jit_kernel = triton.jit(do_not_specialize=["row_count", "part_count"])


@triton.jit
def _get_channel_block(channel_count: tl.tensor) -> tl.tuple:
    column = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    return column, column < channel_count


@triton.jit
def _get_row_block(start: tl.tensor, row_count: tl.tensor, channel_mask: tl.tensor) -> tl.tuple:
    row = (start + tl.arange(0, BLOCK_ROWS))[:, None]
    return row.to(tl.int64), (row < row_count) & channel_mask[None, :]


@triton.jit
def _store_sums(
    partial: tl.tensor, first_sum: tl.tensor, second_sum: tl.tensor, channel_count: tl.tensor
) -> None:
    column, channel_mask = _get_channel_block(channel_count)
    pointer = partial + tl.program_id(1) * 2 * channel_count + column
    tl.store(pointer, tl.sum(first_sum, 0), channel_mask)
    tl.store(pointer + channel_count, tl.sum(second_sum, 0), channel_mask)


@triton.jit
def _load_sums(partial: tl.tensor, part_count: tl.tensor, channel_count: tl.tensor) -> tl.tuple:
    column, part = (
        tl.program_id(0) * REDUCED_CHANNELS + tl.arange(0, REDUCED_CHANNELS),
        tl.arange(0, MAX_PROGRAMS),
    )
    pointer, channel_mask = (
        partial + part[:, None] * 2 * channel_count + column,
        (part < part_count)[:, None],
    )
    return (
        column,
        tl.sum(tl.load(pointer, channel_mask, 0), 0),
        tl.sum(tl.load(pointer + channel_count, channel_mask, 0), 0),
    )


@triton.jit
def _load_norm_terms(terms: tl.tuple, epsilon: tl.tensor, channel_count: tl.tensor) -> tl.tuple:
    """Return each channel's mean, inverse standard deviation, weight and bias."""
    column, channel_mask = _get_channel_block(channel_count)
    mean, variance = (
        tl.load(terms[0] + column, channel_mask, 0),
        tl.load(terms[1] + column, channel_mask, 1),
    )
    weight, bias = (
        tl.load(terms[2] + column, channel_mask, 0),
        tl.load(terms[3] + column, channel_mask, 0),
    )
    return mean, tl.rsqrt(variance + epsilon), weight, bias


@triton.jit
def _apply_activation(z: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Return the value and the derivative of a leaky ReLU (0), SiLU (1) or Mish (2)."""
    if ACTIVATION == 0:
        gate = tl.where(z > 0, 1.0, slope)
        derivative = gate
    elif ACTIVATION == 1:
        gate = tl.sigmoid(z)
        derivative = gate * (1 + z * (1 - gate))
    else:
        exponential = tl.exp(tl.minimum(z, 20.0))
        gate = (
            exponential * (exponential + 2) / (exponential * (exponential + 2) + 2)
        )  # tanh(softplus(z))
        derivative = gate + z * (1 - gate * gate) * exponential / (exponential + 1)
    return z * gate, derivative


@jit_kernel
def _sum_values(
    x: tl.tensor, partial: tl.tensor, row_count: tl.tensor, channel_count: tl.tensor
) -> None:
    """Sum x and its square, relative to the first row to avoid cancellation."""
    column, channel_mask = _get_channel_block(channel_count)
    origin = tl.load(x + column, channel_mask, 0).to(tl.float32)
    first_sum, second_sum = (
        tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32),
        tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32),
    )
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        row, mask = _get_row_block(start, row_count, channel_mask)
        value = tl.load(x + row * channel_count + column, mask, 0).to(tl.float32)
        value = tl.where(mask, value - origin, 0)
        first_sum += value
        second_sum += value * value
    _store_sums(partial, first_sum, second_sum, channel_count)


@jit_kernel
def _reduce_statistics(
    x: tl.tensor,
    partial: tl.tensor,
    batch_stats: tl.tensor,
    running_stats: tl.tuple,
    momentum: tl.tensor,
    part_count: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    column, first_sum, second_sum = _load_sums(partial, part_count, channel_count)
    shift = first_sum / row_count
    mean = tl.load(x + column).to(tl.float32) + shift
    variance = tl.abs(second_sum / row_count - shift * shift)  # unlike a clamp, propagates NaN
    tl.store(batch_stats + column, mean)
    tl.store(batch_stats + channel_count + column, variance)
    means, variances = running_stats[0] + column, running_stats[1] + column
    tl.store(means, (1 - momentum) * tl.load(means) + momentum * mean)
    unbiased = variance * row_count / (row_count - 1)
    tl.store(variances, (1 - momentum) * tl.load(variances) + momentum * unbiased)
    if tl.program_id(0) == 0:
        tl.store(running_stats[2], tl.load(running_stats[2]) + 1)


@jit_kernel
def _normalize_and_activate(
    x: tl.tensor,
    y: tl.tensor,
    terms: tl.tuple,
    epsilon: tl.tensor,
    slope: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    column, channel_mask = _get_channel_block(channel_count)
    mean, scale, weight, bias = _load_norm_terms(terms, epsilon, channel_count)
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        row, mask = _get_row_block(start, row_count, channel_mask)
        value = tl.load(x + row * channel_count + column, mask, 0).to(tl.float32)
        output, _ = _apply_activation((value - mean) * (scale * weight) + bias, slope, ACTIVATION)
        tl.store(y + row * channel_count + column, output, mask)


@jit_kernel
def _sum_gradients(
    x: tl.tensor,
    grad: tl.tensor,
    partial: tl.tensor,
    terms: tl.tuple,
    epsilon: tl.tensor,
    slope: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    grad_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    column, channel_mask = _get_channel_block(channel_count)
    mean, scale, weight, bias = _load_norm_terms(terms, epsilon, channel_count)
    first_sum, second_sum = (
        tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32),
        tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32),
    )
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        row, mask = _get_row_block(start, row_count, channel_mask)
        normalized = (
            tl.load(x + row * channel_count + column, mask, 0).to(tl.float32) - mean
        ) * scale
        _, derivative = _apply_activation(normalized * weight + bias, slope, ACTIVATION)
        z_grad = tl.load(grad + row * grad_stride + column, mask, 0).to(tl.float32) * derivative
        first_sum += z_grad
        second_sum += z_grad * normalized
    _store_sums(partial, first_sum, second_sum, channel_count)


@jit_kernel
def _reduce_gradients(
    partial: tl.tensor,
    bias_grad: tl.tensor,
    weight_grad: tl.tensor,
    part_count: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    column, first_sum, second_sum = _load_sums(partial, part_count, channel_count)
    tl.store(bias_grad + column, first_sum)
    tl.store(weight_grad + column, second_sum)


@jit_kernel
def _compute_input_gradient(
    x: tl.tensor,
    grad: tl.tensor,
    x_grad: tl.tensor,
    bias_grad: tl.tensor,
    weight_grad: tl.tensor,
    row_weight: tl.tensor,
    terms: tl.tuple,
    epsilon: tl.tensor,
    slope: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    grad_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """`row_weight` is 1 / `row_count` with batch statistics, and 0 with running stats."""
    column, channel_mask = _get_channel_block(channel_count)
    mean, scale, weight, bias = _load_norm_terms(terms, epsilon, channel_count)
    first_sum = tl.load(bias_grad + column, channel_mask, 0) * row_weight
    second_sum = tl.load(weight_grad + column, channel_mask, 0) * row_weight
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        row, mask = _get_row_block(start, row_count, channel_mask)
        normalized = (
            tl.load(x + row * channel_count + column, mask, 0).to(tl.float32) - mean
        ) * scale
        _, derivative = _apply_activation(normalized * weight + bias, slope, ACTIVATION)
        z_grad = tl.load(grad + row * grad_stride + column, mask, 0).to(tl.float32) * derivative
        result = weight * scale * (z_grad - first_sum - normalized * second_sum)
        tl.store(x_grad + row * channel_count + column, result, mask)


def _compute_launch_grid(x: Tensor) -> tuple[int, int, int, int]:
    """Return the row and channel counts, and the program counts along channels and rows."""
    channel_count = x.shape[1]
    row_count, block_count = x.numel() // channel_count, -(-channel_count // BLOCK_CHANNELS.value)
    return (
        row_count,
        channel_count,
        block_count,
        min(-(-row_count // BLOCK_ROWS.value), max(MAX_PROGRAMS.value // block_count, 1)),
    )


class FusedBatchNormCUDA(torch.autograd.Function):
    """Requires a channel count that is a multiple of 16, so that each kernel compiles once."""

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
        row_count, channel_count, block_count, part_count = _compute_launch_grid(x)
        mean, variance, output = norm.running_mean, norm.running_var, torch.empty_like(x)
        with torch.cuda.device_of(x):
            if norm.training:
                partial, batch_stats = (
                    weight.new_empty(part_count, 2, channel_count),
                    weight.new_empty(2, channel_count),
                )
                running_stats = mean, variance, norm.num_batches_tracked
                _sum_values[block_count, part_count](x, partial, row_count, channel_count)
                _reduce_statistics[channel_count // REDUCED_CHANNELS.value,](
                    x,
                    partial,
                    batch_stats,
                    running_stats,
                    float(norm.momentum),
                    part_count,
                    row_count,
                    channel_count,
                )
                mean, variance = batch_stats
            terms, scalars = (
                (mean, variance, weight, bias),
                (norm.eps, slope, row_count, channel_count),
            )
            _normalize_and_activate[block_count, part_count](
                x, output, terms, *scalars, activation_code
            )
        ctx.save_for_backward(x, *terms)
        ctx.scalars, ctx.activation_code, ctx.row_weight = (
            scalars,
            activation_code,
            norm.training / row_count,
        )
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, terms = ctx.saved_tensors[0], ctx.saved_tensors[1:]
        _, channel_count, block_count, part_count = _compute_launch_grid(x)
        if not _is_channel_slice(grad):
            grad = torch.empty_like(x).copy_(grad)
        partial, x_grad = terms[2].new_empty(part_count, 2, channel_count), torch.empty_like(x)
        bias_grad, weight_grad = torch.empty_like(terms[3]), torch.empty_like(terms[2])
        arguments = (
            terms,
            *ctx.scalars,
            grad.stride(3) if x.shape[3] > 1 else channel_count,
            ctx.activation_code,
        )
        _sum_gradients[block_count, part_count](x, grad, partial, *arguments)
        _reduce_gradients[channel_count // REDUCED_CHANNELS.value,](
            partial, bias_grad, weight_grad, part_count, channel_count
        )
        _compute_input_gradient[block_count, part_count](
            x, grad, x_grad, bias_grad, weight_grad, ctx.row_weight, *arguments
        )
        return x_grad, weight_grad, bias_grad, None, None, None


def _is_channel_slice(grad: Tensor) -> bool:
    """Return whether `grad` is a channel slice of a channels-last tensor, as after a `cat`."""
    (height, width), step = grad.shape[2:], grad.stride(3)
    is_aligned = width > 1 and step % 16 == 0 and grad.data_ptr() % 16 == 0
    return is_aligned and grad.stride() == (height * width * step, 1, width * step, step)
