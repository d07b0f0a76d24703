from contextlib import contextmanager

import pytest
import torch

from detectors.kernels.fallback import FastPath, is_close


def compute_double(x):
    return {"doubled": (2 * x, None)}


def raise_error(x):
    raise RuntimeError("no kernel\nand a long story")


def count_calls(function, calls):
    def call(x):
        calls.append(len(x))
        return function(x)

    return call


def test_the_reference_runs_once_per_shape(caplog):
    plain_calls = []
    path = FastPath("Doubling", compute_double, count_calls(compute_double, plain_calls))
    for length in (2, 2, 3, 2, 3):
        assert path(torch.ones(length))["doubled"][0].tolist() == [2] * length
    assert plain_calls == [2, 3] and not caplog.messages


@pytest.mark.parametrize(
    ("failure_mode", "reason"),
    [
        (lambda x: compute_double(1.1 * x), "differed"),
        (lambda x: compute_double(x * torch.nan), "differed"),
        (lambda x: compute_double(x[:1]), "differed"),
        (lambda x: None, "differed"),
        (raise_error, "RuntimeError: no kernel)"),
    ],
)
@pytest.mark.expects_fallback
def test_a_failing_fast_path_is_disabled_with_one_warning(failure_mode, reason, caplog):
    fast_calls = []
    path = FastPath("Doubling", count_calls(failure_mode, fast_calls), compute_double)
    for length in (2, 2, 3):
        assert path(torch.ones(length))["doubled"][0].tolist() == [2] * length
    (line,) = caplog.messages
    assert line.startswith("Doubling is disabled") and reason in line and "\n" not in line
    assert fast_calls == [2]


@pytest.mark.expects_fallback
def test_a_later_error_falls_back_too(caplog):
    path = FastPath(
        "Doubling", lambda x: raise_error(x) if x[0] else compute_double(x), compute_double
    )
    assert [path(torch.tensor([x]))["doubled"][0].item() for x in (0, 1, 2)] == [0, 2, 4]
    assert len(caplog.messages) == 1


def test_an_error_of_the_reference_propagates(caplog):
    with pytest.raises(RuntimeError, match="no kernel"):
        FastPath("Doubling", raise_error, raise_error)(torch.ones(1))
    assert not caplog.messages


@pytest.mark.parametrize("error", [0, 1])
@pytest.mark.expects_fallback
def test_the_comparison_leaves_no_side_effect(error):
    steps = torch.zeros(1)

    @contextmanager
    def preserve_calls():
        before = steps.clone()
        yield
        steps.copy_(before)

    def step(size):
        return lambda: steps.add_(size).clone()

    FastPath("Stepping", step(1 + error), step(1), preserve_state=preserve_calls)()
    assert steps.item() == 1


def test_is_close_accepts_rounding_and_matching_infinities():
    values = torch.randn(1000).index_fill(0, torch.tensor(3), -torch.inf)
    assert is_close(values.bfloat16(), values)
