import pytest
import torch
from torch import nn

from detectors.optim import ModelEMA, Muon, Schedule
from detectors.weights.migrations import migrate_training_state


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("rank", [1, 32])
def test_hidden_kernels_move_by_newton_schulz_of_their_blocks(memory_format, rank):
    kernel = nn.Parameter(torch.randn(64, 8, 3, 3).to(memory_format=memory_format))
    gradient = 1e-4 * torch.randn(2, 32, rank) @ torch.randn(2, rank, 72)
    kernel.grad = gradient.view_as(kernel).clone(memory_format=memory_format)
    x = gradient.double() / gradient.norm(dim=(1, 2), keepdim=True)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    expected = kernel.detach() * (1 - 0.01 * 0.05) - 0.01 * 0.2 * 72**0.5 * x.view_as(kernel)
    Muon([{"params": [kernel], "hidden": True}], lr=0.01, block_rows=32).step()
    torch.testing.assert_close(kernel.detach(), expected.float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("in_channels", [2, 32])  # batched, and too large for a batch on a CPU
def test_kernels_of_one_shape_are_updated_as_if_separate(in_channels):
    kernels, grads = torch.randn(2, 3, 32, in_channels, 3, 3)
    joint, separate = ([nn.Parameter(x.clone()) for x in kernels] for _ in range(2))
    for parameter, grad in zip(joint + separate, [*grads, *grads], strict=True):
        parameter.grad = grad.clone()
    for params in (joint, *([x] for x in separate)):
        Muon([{"params": params, "hidden": True}], lr=0.1).step()
    torch.testing.assert_close(joint, separate)


def test_other_parameters_move_as_under_adamw():
    parameter, reference = (nn.Parameter(torch.ones(5, 3)) for _ in range(2))
    optimizers = (
        Muon([parameter], lr=0.1),
        torch.optim.AdamW([reference], lr=0.1, weight_decay=0.05),
    )
    for gradient in torch.randn(4, 5, 3):
        parameter.grad, reference.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(parameter, reference)


def test_the_schedule_warms_up_holds_and_decays():
    factors = [Schedule(9, 0.6).compute_lr_factor(step, 100) for step in (0, 9, 40, 70, 100)]
    assert factors == pytest.approx([0.1, 1, 1, 0.5, 0])
    stepped = [Schedule(0, 0, (0.5, 0.8)).compute_lr_factor(step, 100) for step in (49, 50, 80)]
    assert stepped == pytest.approx([1, 0.1, 0.01])


def test_ema_decay_warms_up():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    average = ModelEMA(layer, decay=0.99)
    nn.init.ones_(layer.weight)
    average.bind_network(layer)
    average.update(step=1)
    assert average.network.weight.item() == pytest.approx(0.9)
    average.update(step=10_000)
    assert average.network.weight.item() == pytest.approx(0.901)


def test_biases_have_a_higher_learning_rate_unless_the_stored_optimizer_lacks_it():
    def first_step(saved_by_0_2):
        bias = nn.Parameter(torch.zeros(3))
        optimizer, bias.grad = Muon([bias], lr=0.01), torch.ones(3)
        state = optimizer.state_dict()
        if saved_by_0_2:
            del state["param_groups"][0]["vector_lr_factor"]
            migrate_training_state({"optimizer_states": [state]})
        optimizer.load_state_dict(state)
        optimizer.step()
        return -bias[0].item()

    assert [first_step(False), first_step(True)] == pytest.approx([0.05, 0.01])


def test_ema_blends_initial_weights_except_in_exempt_layers():
    network = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    average = ModelEMA(network, decay=0, start_share=0.25, exempt=[network[1]])
    for step, value in enumerate([1.0, 2.0, 5.0]):
        for layer in network:
            nn.init.constant_(layer.weight, value)
        average.bind_network(network)
        average.update(step)
    assert [layer.weight.item() for layer in average.network] == [4, 5]
