"""The training step as CUDA graphs.

A small network's step has a thousand kernels, which take longer to launch than to run. One graph
holds the forward pass, assignment, loss and backward pass, and another holds Muon's update. Between
the two, gradient clipping, loss scaling and callbacks see the gradients as in an eager step.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from detectors.callbacks.step import (
    GRADIENT_TOLERANCE,
    RunningMaxPadding,
    Scalars,
    StepTask,
    TrainingStep,
    preserve_state,
)
from detectors.kernels.cuda import capture_graph, prepare_for_capture
from detectors.kernels.fallback import FastPath, is_close, iter_tensors
from detectors.optim import Muon
from detectors.structures import Targets


class StepOutput(NamedTuple):
    names: list[str]
    values: Tensor  # of the logged scalars, with the total loss first
    gradients: list[Tensor | None]


class StepGraph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]  # which each replay reads
    output: StepOutput  # which each replay overwrites


class CapturedStep(TrainingStep):
    """Holds one graph of the step at a time, so that it needs the memory of an eager step.

    Args:
        optimizer: its update is captured too, if it is a `Muon`.
        scaler: the loss scaler in float16.
    """

    def __init__(
        self,
        task: StepTask,
        optimizer: Optimizer | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        super().__init__(task)
        self._scaler, self._pad_targets = scaler, RunningMaxPadding()
        self._parameters = list(task.network.parameters())
        self._modules = list(task.network.modules())
        self._graph: StepGraph | None = None
        self._key: Hashable = None
        self._gradients: list[Tensor | None] = []
        self._update = CapturedUpdate(optimizer) if isinstance(optimizer, Muon) else None
        self.capture_count = 0
        self.fast_path = FastPath(
            "The captured step",
            self._replay_graph,
            self._compute_gradients,
            compare_fn=_is_close_output,
            cache_key_fn=lambda *_: self._key,
            preserve_state=lambda: preserve_state(task.network, task.device),
        )

    def __call__(
        self, images: Tensor, targets: Targets, proposals: Targets | None = None
    ) -> Scalars:
        """Return the logged scalars, and keep the gradients for `backward`."""
        targets = self._pad_targets(targets)
        key, previous_key = self._compute_key(images, targets), self._key
        if key != previous_key:
            self.close()
            self._key = key
        # Capture only a key that repeats, in case a callback changes it at every step.
        compute = self.fast_path if key == previous_key else self._compute_gradients
        names, values, self._gradients = compute(images, targets)
        if not self.fast_path.is_enabled:
            self._graph = None
        return dict(zip(names, values.clone(), strict=True))

    def backward(self, loss: Tensor) -> None:
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        if self._update:
            self._update.set_enabled(self._graph is not None)

    def close(self) -> None:
        self._graph, self._gradients = None, []
        self._task.network.zero_grad()
        if self._update:
            self._update.set_enabled(False)

    def _compute_key(self, images: Tensor, targets: Targets) -> Hashable:
        """Return everything that is constant in a graph, and that data or a callback may change."""
        return (
            (images.shape, images.dtype, targets.valid.shape),
            tuple(self._task.gains.values()),
            tuple([parameter.requires_grad for parameter in self._parameters]),
            tuple([module.training for module in self._modules]),
        )

    def _compute_gradients(self, images: Tensor, targets: Targets) -> StepOutput:
        device, network = images.device.type, self._task.network
        network.zero_grad()
        is_autocast = torch.is_autocast_enabled(device)
        # A cached cast of the weights would be captured as a constant.
        with (
            prepare_for_capture(),
            torch.autocast(device, enabled=is_autocast, cache_enabled=False),
        ):
            scalars = super().__call__(images, targets)
        with torch.autocast(device, enabled=False):
            (self._scaler.scale(scalars["loss"]) if self._scaler else scalars["loss"]).backward()
        gradients = [parameter.grad for parameter in self._parameters]
        network.zero_grad()
        return StepOutput(list(scalars), torch.stack(list(scalars.values())).detach(), gradients)

    def _replay_graph(self, images: Tensor, targets: Targets) -> StepOutput:
        if self._graph is None:
            # Capture on zeros, so that the comparison detects a graph that ignores its inputs.
            zeros = torch.zeros_like(images), Targets(*map(torch.zeros_like, targets))
            replay, output = capture_graph(lambda: self._compute_gradients(*zeros), images.device)
            self._graph = StepGraph(replay, list(iter_tensors(zeros)), output)
            self.capture_count += 1
        for static, tensor in zip(self._graph.inputs, iter_tensors((images, targets)), strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return self._graph.output


class CapturedUpdate:
    """Replays `Muon.update_parameters` while the gradients stay at the same addresses."""

    def __init__(self, optimizer: Muon) -> None:
        self._optimizer = optimizer
        self._replay: Callable[[], None] | None = None
        self._key: object = None

    def set_enabled(self, is_enabled: bool) -> None:
        """Make `optimizer.step` use this object, or else the eager update."""
        self._optimizer.captured_update = self if is_enabled else None
        if not is_enabled:
            self._replay = self._key = None

    def __call__(self, learning_rates: Sequence[float]) -> None:
        groups = self._optimizer.param_groups
        key = [
            (
                [x.grad is not None and x.grad.data_ptr() for x in group["params"]],
                [value for name, value in group.items() if name not in ("params", "lr")],
            )
            for group in groups
        ]
        host_rates = torch.tensor(learning_rates, dtype=torch.float32)
        if key != self._key:  # an eager update initializes the state and the libraries
            device = next(x.device for group in groups for x in group["params"])
            self._key, self._replay, self._learning_rates = key, None, host_rates.to(device)
            self._update_parameters()
            return
        self._learning_rates.copy_(host_rates, non_blocking=True)
        if self._replay is None:
            self._replay, _ = capture_graph(self._update_parameters, self._learning_rates.device)
        self._replay()

    def _update_parameters(self) -> None:
        self._optimizer.update_parameters(self._learning_rates.unbind())


def _is_close_output(actual: StepOutput, expected: StepOutput) -> bool:
    actual_gradient, expected_gradient = (
        torch.cat([x.flatten() for x in iter_tensors(output.gradients)])
        for output in (actual, expected)
    )
    has_overflow = not expected_gradient.isfinite().all()  # in float16, until the scale has fallen
    return is_close(actual.values[0], expected.values[0]) and (
        has_overflow or is_close(actual_gradient, expected_gradient, GRADIENT_TOLERANCE)
    )
