"""Numba kernels for BatchNorm with its activation, compiled for the host CPU.

A tensor is [rows, columns] in channels-last memory, where a row holds an integer number of
pixels and is long enough for vector instructions. It is float32, or bfloat16 viewed as uint16.
Per-channel vectors are float32, and repeated to the length of a row. Sums are taken in float32 over
blocks of rows, and those are added up in float64.
"""

from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import overload
from numpy import float32, int32, uint16, uint32
from numpy.typing import NDArray

from detectors.kernels.cpu.jit import jit_entry_point, jit_inline, jit_parallel, jit_serial

Array = NDArray[Any]
LEAKY, SILU, MISH = range(3)  # LEAKY's slope makes it a ReLU or the identity too
ZERO, ONE, TWO, FOUR = float32(0), float32(1), float32(2), float32(4)
MAX_BLOCK_ROWS = 1024  # few blocks, since threads that slice one array slow each other down
# Of 2 ** x on [-0.5, 0.5], highest power first; the relative error is below 3e-7.
EXP2_COEFFICIENTS = tuple(
    map(float32, (1.3400432e-3, 9.6760367e-3, 5.5503272e-2, 0.24022107, 0.69314719, 1.0))
)


def to_float32(value: Any) -> Any:
    """Convert a float32, or a bfloat16 viewed as uint16, to float32. Only for jitted code."""


def to_storage_dtype(value: Any, reference: Array) -> Any:
    """Convert a float32 to the dtype of `reference`. Only for jitted code."""


@overload(to_float32, jit_options={"forceinline": True})
def _overload_to_float32(value):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if value == types.float32:
        return lambda value: value
    return lambda value: uint32(uint32(value) << uint32(16)).view(float32)


@overload(to_storage_dtype, jit_options={"forceinline": True})
def _overload_to_storage_dtype(value, reference):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if reference.dtype == types.float32:
        return lambda value, reference: value
    return lambda value, reference: uint16(
        uint32(float32(value).view(uint32) + uint32(0x8000)) >> 16
    )


@jit_inline
def compute_fast_exp(x: Any) -> Any:
    """Approximate exp(x) inline; a call to the library's would prevent vectorization."""
    power = min(max(x * float32(1.442695), float32(-60)), float32(60))
    integer_part = np.rint(power)
    fraction = power - integer_part
    result = EXP2_COEFFICIENTS[0]
    for coefficient in EXP2_COEFFICIENTS[1:]:
        result = result * fraction + coefficient
    return result * int32((int32(integer_part) + 127) << 23).view(float32)


@jit_inline
def apply_activation(z: Any, activation_code: int, slope: Any) -> tuple[Any, Any]:
    """Return the activation's value and its derivative at `z`."""
    if activation_code == SILU:
        gate = ONE / (ONE + compute_fast_exp(-z))
        return z * gate, gate * (ONE + z * (ONE - gate))
    if activation_code == MISH:  # tanh(softplus(z)) is n / (n + 2), with n = e^z (e^z + 2)
        e = compute_fast_exp(z)
        n = e * (e + TWO)
        weight_factor = ONE / (n + TWO)
        return z * (n * weight_factor), n * weight_factor + z * (
            FOUR * e * (e + ONE) * weight_factor
        ) * weight_factor
    factor = ONE if z > ZERO else slope
    return z * factor, factor


@jit_inline
def _start_block(x: Array, block_sums: Array, block: int) -> slice:
    """Zero the sums of `block`, and return the slice of its rows."""
    block_sums[block].fill(0)
    length = -(-len(x) // len(block_sums))
    return slice(np.int64(block) * length, (np.int64(block) + 1) * length)


@jit_serial
def _add_moments(x: Array, origin: Array, sums: Array, squares: Array) -> None:
    for row in range(len(x)):
        for column in range(len(origin)):
            value = to_float32(x[row, column]) - origin[column]
            sums[column] += value
            squares[column] += value * value


@jit_parallel
def _compute_moments(x: Array, origin: Array, block_sums: Array) -> None:
    for block in prange(len(block_sums)):
        rows = _start_block(x, block_sums, block)
        _add_moments(x[rows], origin, block_sums[block, 0], block_sums[block, 1])


@jit_parallel
def _apply_norm_activation(
    x: Array, terms: Array, activation_code: int, slope: Any, out: Array
) -> None:
    mean, scale, shift = terms[0], terms[1], terms[2]
    for row in prange(len(x)):
        for column in range(len(mean)):
            z = (to_float32(x[row, column]) - mean[column]) * scale[column] + shift[column]
            out[row, column] = to_storage_dtype(apply_activation(z, activation_code, slope)[0], out)


@jit_serial
def _add_gradients(
    x: Array,
    grad: Array,
    terms: Array,
    activation_code: int,
    slope: Any,
    out: Array,
    block_sums: Array,
) -> None:
    mean, scale, shift, sums, products = terms[0], terms[1], terms[2], block_sums[0], block_sums[1]
    for row in range(len(x)):
        for column in range(len(mean)):
            centered = to_float32(x[row, column]) - mean[column]
            derivative = apply_activation(
                centered * scale[column] + shift[column], activation_code, slope
            )[1]
            z_grad = to_float32(grad[row, column]) * derivative
            sums[column] += z_grad
            products[column] += z_grad * centered
            out[row, column] = to_storage_dtype(z_grad * scale[column], out)


@jit_parallel
def _compute_gradients(
    x: Array,
    grad: Array,
    terms: Array,
    activation_code: int,
    slope: Any,
    out: Array,
    block_sums: Array,
) -> None:
    for block in prange(len(block_sums)):
        rows = _start_block(x, block_sums, block)
        _add_gradients(
            x[rows], grad[rows], terms, activation_code, slope, out[rows], block_sums[block]
        )


@jit_parallel
def _subtract_batch_stats_gradient(x: Array, terms: Array, out: Array) -> None:
    mean, factor, offset = terms[0], terms[1], terms[2]
    for row in prange(len(x)):
        for column in range(len(mean)):
            part = (to_float32(x[row, column]) - mean[column]) * factor[column] + offset[column]
            out[row, column] = to_storage_dtype(to_float32(out[row, column]) - part, out)


@jit_serial
def _allocate_block_sums(x: Array, thread_count: int) -> Array:
    return np.empty(
        (thread_count * -(-len(x) // (thread_count * MAX_BLOCK_ROWS)), 2, x.shape[1]), float32
    )


@jit_serial
def _reduce_by_channel(block_sums: Array, channels: int) -> Array:
    """Sum [blocks, 2, columns] to [2, channels]."""
    result = np.zeros((2, channels))
    for block in range(len(block_sums)):
        for sum_index in range(2):
            for start in range(0, block_sums.shape[2], channels):
                pixel = block_sums[block, sum_index, start:]
                for channel in range(channels):
                    result[sum_index, channel] += pixel[channel]
    return result


@jit_entry_point
def forward(
    x: Array,
    norm: tuple[Array, Array, Array, Array],
    use_batch_stats: bool,
    momentum: float,
    epsilon: float,
    activation_code: int,
    slope: float,
    thread_count: int,
    out: Array,
) -> Array:
    """Fill `out`; return [4, columns]: the mean, scale, shift and inverse standard deviation.

    Args:
        norm: BatchNorm's weight, bias, running mean and running variance.
        use_batch_stats: normalize by the statistics of `x`, and update the running stats.
    """
    weight, bias, running_mean, running_variance = norm
    channels, columns = len(weight), x.shape[1]
    terms = np.empty((4, columns), float32)
    means, variances = running_mean, running_variance
    if use_batch_stats:
        for column in range(columns):  # sums relative to one pixel avoid cancellation
            terms[0, column] = to_float32(x[len(x) // 2, column % channels])
        block_sums = _allocate_block_sums(x, thread_count)
        _compute_moments(x, terms[0], block_sums)
        sums, count = _reduce_by_channel(block_sums, channels), x.size // channels
        means, variances = np.empty(channels, float32), np.empty(channels, float32)
        for channel in range(channels):
            offset = sums[0, channel] / count
            means[channel] = terms[0, channel] + offset
            variances[channel] = abs(sums[1, channel] / count - offset * offset)
            unbiased = variances[channel] * count / (count - 1)
            running_mean[channel] += momentum * (means[channel] - running_mean[channel])
            running_variance[channel] += momentum * (unbiased - running_variance[channel])
    for column in range(columns):
        channel = column % channels
        inverse = 1 / np.sqrt(variances[channel] + epsilon)
        terms[0, column], terms[1, column] = means[channel], weight[channel] * inverse
        terms[2, column], terms[3, column] = bias[channel], inverse
    _apply_norm_activation(x, terms, activation_code, float32(slope), out)
    return terms


@jit_entry_point
def backward(
    x: Array,
    grad: Array,
    terms: Array,
    use_batch_stats: bool,
    activation_code: int,
    slope: float,
    thread_count: int,
    grads: tuple[Array, Array, Array],
) -> None:
    """Fill the `grads` of `x`, the weight and the bias, given the `terms` of `forward`."""
    x_grad, weight_grad, bias_grad = grads
    channels = len(weight_grad)
    block_sums = _allocate_block_sums(x, thread_count)
    _compute_gradients(x, grad, terms, activation_code, float32(slope), x_grad, block_sums)
    sums = _reduce_by_channel(block_sums, channels)
    for channel in range(channels):
        bias_grad[channel] = sums[0, channel]
        weight_grad[channel] = sums[1, channel] * terms[3, channel]
    if use_batch_stats:  # each value also affects its channel's mean and variance
        linear_terms = terms.copy()
        for column in range(x.shape[1]):
            weight_factor = terms[1, column] * channels / x.size
            linear_terms[1, column] = (
                weight_factor * weight_grad[column % channels] * terms[3, column]
            )
            linear_terms[2, column] = weight_factor * bias_grad[column % channels]
        _subtract_batch_stats_gradient(x, linear_terms, x_grad)
