import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from detectors.kernels.cpu import winograd
from detectors.kernels.cpu.convolution import apply_conv, enable_fast_convolutions
from detectors.kernels.fallback import is_close
from tests.helpers import seed_strategy

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are used on Linux")


def compute_outputs(function, x, parameters):
    x = x.to(memory_format=torch.channels_last).detach().requires_grad_()
    output = function(x)
    return output, *torch.autograd.grad(output, [x, *parameters], output.detach().sin())


@on_linux
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 14), st.integers(1, 14)),
    outputs=st.integers(1, 40),
    per_pass=st.sampled_from([1, 1 << 21]),
    seed=seed_strategy,
)
def test_winograd_gives_the_direct_output_and_gradients(shape, outputs, per_pass, seed):
    torch.manual_seed(seed)
    x, conv = torch.randn(shape), nn.Conv2d(shape[1], outputs, 3, padding=1, bias=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "VALUES_PER_PASS", per_pass)
        actual = compute_outputs(
            lambda x: winograd.WinogradConv.apply(x, conv.weight), x, [conv.weight]
        )
    assert is_close(actual, compute_outputs(conv, x, [conv.weight]), 1e-4)


@on_linux
@pytest.mark.parametrize(
    ("capability", "options", "used"),
    [
        ("AVX2", {}, True),
        ("AVX512", {}, False),
        ("AVX2", {"stride": 2}, False),
        ("AVX2", {"dilation": 2}, False),
        ("AVX2", {"groups": 2}, False),
        ("AVX2", {"padding": 0}, False),
    ],
)
def test_a_layer_takes_winograd_only_where_it_applies(monkeypatch, capability, options, used):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    x, conv = torch.randn(4, 32, 16, 16), nn.Conv2d(32, 48, 3, **{"padding": 1, **options})
    expected = compute_outputs(conv, x, conv.parameters())
    parameter = compute_outputs(lambda x: apply_conv(conv, x), x, conv.parameters())
    with enable_fast_convolutions(conv, x):
        foreign = compute_outputs(conv, x, conv.parameters())
    for actual in (parameter, foreign):
        assert is_close(actual, expected, 1e-4) and actual[0].equal(expected[0]) != used


@pytest.mark.parametrize(("kernel", "stride"), [(5, 1), (3, 2)])
def test_slow_depthwise_layers_compute_in_float32_and_return_bfloat16(kernel, stride):
    x, conv = torch.randn(2, 16, 9, 9), nn.Conv2d(16, 16, kernel, stride, kernel // 2, groups=16)
    x = x.to(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16), enable_fast_convolutions(conv, x):
        output = conv(x)
    assert output.equal(conv(x).bfloat16())


@pytest.mark.parametrize(
    ("thread_count", "options", "is_matrix_product"),
    [
        (1, {}, True),
        (1, {"bias": False}, True),
        (2, {}, False),
        (1, {"stride": 2}, False),
        (1, {"padding": 1}, False),
        (1, {"groups": 2}, False),
        (1, {"kernel_size": (1, 3)}, False),
    ],
)
def test_pointwise_layer_is_a_matrix_product_on_one_thread(
    monkeypatch, thread_count, options, is_matrix_product
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    x, conv = torch.randn(2, 6, 5, 7), nn.Conv2d(6, 4, **{"kernel_size": 1, **options})
    actual = compute_outputs(lambda x: apply_conv(conv, x), x, conv.parameters())
    assert is_close(actual, compute_outputs(conv, x, conv.parameters()), 1e-5)
    assert actual[0].is_contiguous(memory_format=torch.channels_last)
    assert ("Convolution" not in actual[0].grad_fn.name()) == is_matrix_product
