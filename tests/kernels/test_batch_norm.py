import copy
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from detectors.kernels import batch_norm
from detectors.kernels.batch_norm import apply_norm_activation, can_fuse_norm_activation
from detectors.kernels.fallback import is_close
from detectors.models import YOLOv5
from tests.helpers import seed_strategy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are used on Linux")
ACTIVATIONS = [nn.SiLU(), nn.Mish(), nn.LeakyReLU(0.1), nn.ReLU(), nn.Identity()]
shapes = st.tuples(
    st.integers(2, 4), st.sampled_from([1, 3, 16, 40, 600]), st.integers(2, 40), st.integers(1, 9)
)


def compute_outputs(function, x, grad, norm):
    x = x.detach().requires_grad_()
    output = function(x, norm)
    return output, *torch.autograd.grad(output, [x, *norm.parameters()], grad), *norm.buffers()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("training", [True, False])
@given(shape=shapes, activation=st.sampled_from(ACTIVATIONS), seed=seed_strategy)
def test_values_gradients_and_statistics_are_pytorchs_in_float64(
    dtype, tolerance, training, shape, activation, seed
):
    torch.manual_seed(seed)
    x = (3 * torch.randn(shape) + 10).to(dtype, memory_format=torch.channels_last)
    grad, norm = torch.randn(shape).to(dtype), nn.BatchNorm2d(shape[1], 1e-3, 0.3).train(training)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.detach().uniform_(0.5, 2)
    norm.running_mean += 9
    exact = copy.deepcopy(norm).double()
    assert can_fuse_norm_activation(x.requires_grad_(), norm, activation)
    actual = compute_outputs(
        lambda x, norm: apply_norm_activation(x, norm, activation), x, grad, norm
    )
    expected = compute_outputs(
        lambda x, norm: activation(norm(x)), x.double(), grad.double(), exact
    )
    assert actual[0].dtype == actual[1].dtype == dtype
    assert is_close(actual, expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS[:3])
def test_extreme_values_are_exact_and_nan_propagates(dtype, activation):
    x = torch.tensor([-1e4, -100, -30, 0, 30, 100, 1e4, torch.nan]).view(8, 1, 1, 1).to(dtype)
    norm, grad = nn.BatchNorm2d(1).eval(), torch.ones_like(x)
    actual = compute_outputs(
        lambda x, norm: apply_norm_activation(x, norm, activation), x, grad, norm
    )
    expected = compute_outputs(lambda x, norm: activation(norm(x)), x, grad, norm)
    torch.testing.assert_close(actual[:2], expected[:2], equal_nan=True)


def test_network_gradients_match_the_reference_layers(monkeypatch):
    images = torch.rand(4, 3, 96, 96)
    network = YOLOv5(3).to(memory_format=torch.channels_last)

    def compute_gradients():
        loss = network(network.prepare_input(images)).logits.square().mean()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, network.parameters())])

    fused = compute_gradients()
    monkeypatch.setattr(batch_norm, "can_fuse_norm_activation", lambda *_: False)
    assert not fused.equal(reference := compute_gradients()) and is_close(fused, reference, 2e-3)
