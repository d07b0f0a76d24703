"""The interface of a training step, with its eager and compiled implementations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.kernels.fallback import FastPath, is_close
from detectors.models import DetectionNetwork
from detectors.structures import Targets

GRADIENT_TOLERANCE = 0.25  # in half precision, rounding changes a gradient far more than a loss
Scalars = dict[str, Tensor]


class StepTask(Protocol):
    """The members of `DetectionTask` that a training step uses."""

    gains: dict[str, float]

    @property
    def network(self) -> DetectionNetwork: ...
    @property
    def device(self) -> torch.device: ...
    def forward(self, images: Tensor, proposals: Targets | None = None) -> Any: ...
    def compute_losses(self, output: Any, targets: Targets) -> tuple[Scalars, Scalars]: ...
    def run_train_step(
        self, images: Tensor, targets: Targets, proposals: Targets | None = None
    ) -> tuple[Scalars, Scalars]: ...


class TrainingStep:
    """Computes a task's loss and gradients eagerly. Subclasses give the same results faster."""

    def __init__(self, task: StepTask) -> None:
        self._task = task

    def __call__(
        self, images: Tensor, targets: Targets, proposals: Targets | None = None
    ) -> Scalars:
        """Return the total as "loss", each term as "loss_NAME", and the task's statistics."""
        return _merge_scalars(*self._task.run_train_step(images, targets, proposals))

    def backward(self, loss: Tensor) -> None:
        """Fill the parameters' gradients, given the "loss" of the last call, scaled in float16."""
        loss.backward()

    def close(self) -> None:
        """Release any memory that the step holds."""


class CompiledStep(TrainingStep):
    """Runs `torch.compile` on the network and on the loss.

    They are compiled separately, so that a new box count does not recompile the network.
    """

    def __init__(self, task: StepTask, *, cuda_graphs: bool = False) -> None:
        super().__init__(task)
        self._is_dry_run = False
        self._pad_targets, self._pad_proposals = RunningMaxPadding(), RunningMaxPadding()
        # PyTorch's own random numbers, so that the compiled and eager steps sample equal regions.
        options: dict[str, Any] = {"triton.cudagraphs": cuda_graphs, "fallback_random": True}
        functions = task.forward, task.compute_losses
        forward, losses = (torch.compile(x, dynamic=False, options=options) for x in functions)
        self._fast_path = FastPath(
            "The compiled step",
            partial(self._run_step, forward, losses),
            partial(self._run_step, *functions),
            compare_fn=lambda a, b: (
                is_close(a[0], b[0]) and is_close(a[1], b[1], GRADIENT_TOLERANCE)
            ),
            preserve_state=self._enter_dry_run,
        )

    def __call__(
        self, images: Tensor, targets: Targets, proposals: Targets | None = None
    ) -> Scalars:
        proposals = proposals and self._pad_proposals(proposals)
        return _merge_scalars(*self._fast_path(images, self._pad_targets(targets), proposals))

    def _run_step(
        self,
        forward: Callable[..., Any],
        compute_losses: Callable[..., Any],
        images: Tensor,
        targets: Targets,
        proposals: Targets | None,
    ) -> Any:
        """Return the losses and statistics; in a dry run, the losses and the flat gradient."""
        torch.compiler.cudagraph_mark_step_begin()
        losses, statistics = compute_losses(forward(images, proposals), targets)
        if not self._is_dry_run:
            return losses, statistics
        terms = torch.stack(list(losses.values()))
        trainable = [x for x in self._task.network.parameters() if x.requires_grad]
        gradients = torch.autograd.grad(terms.sum(), trainable, materialize_grads=True)
        return terms.detach(), torch.cat([x.flatten() for x in gradients])

    @contextmanager
    def _enter_dry_run(self) -> Iterator[None]:
        self._is_dry_run = True
        try:
            with preserve_state(self._task.network, self._task.device):
                yield
        finally:
            self._is_dry_run = False


class RunningMaxPadding:
    """Pads targets to the largest box count so far, so that only a new maximum changes shapes."""

    def __init__(self) -> None:
        self.max_box_count = 0

    def __call__(self, targets: Targets) -> Targets:
        boxes, labels, valid = targets
        self.max_box_count = max(self.max_box_count, valid.shape[1])
        if self.max_box_count == valid.shape[1]:
            return targets
        padding = (0, self.max_box_count - valid.shape[1])
        return Targets(
            F.pad(boxes, (0, 0, *padding)), F.pad(labels, padding), F.pad(valid, padding)
        )


@contextmanager
def preserve_state(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the BatchNorm running stats and the random generators on exit."""
    saved_buffers = [x.clone() for x in network.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for buffer, saved in zip(network.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved)


def _merge_scalars(losses: Scalars, statistics: Scalars) -> Scalars:
    terms = {f"loss_{name}": term for name, term in losses.items()}
    return {"loss": torch.stack(list(losses.values())).sum(), **terms, **statistics}
