"""Muon (Jordan et al. 2024) for hidden kernels, with AdamW for the other parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from detectors.errors import validate_int, validate_range

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
# Adam changes an output by fan-in times the learning rate, so wider layers get a lower one.
WIDE_FAN_IN = 1024
# Copying a larger kernel into a batch costs more than the saved calls, which are cheap on a CPU.
MAX_BATCHED_ELEMENTS, MAX_CPU_BATCHED_ELEMENTS = 1 << 19, 1 << 13
LearningRate = float | Tensor


def compute_whitening_matrices(grams: Tensor, steps: int) -> Tensor:
    """Return, for Gram matrices X Xᵀ [N, rows, rows], Q such that Q X has singular values near 1.

    This is the Newton-Schulz iteration on X, carried out on the small square matrices alone.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-20
    grams, product = grams / squared_norms, squared_norms.rsqrt()
    for step in range(steps):
        factor = torch.baddbmm(grams, grams, grams, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        product = factor.bmm(product) if step else factor * product
        if step + 1 < steps:
            grams = factor.bmm(grams).bmm(factor)
    return product


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32, whose rounding gives a Gram matrix negative eigenvalues that diverge."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    previous = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, previous, strict=True):
            backend.fp32_precision = precision


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum for groups marked `hidden`, and AdamW for the others.

    Updates are scaled to the magnitude of AdamW's (Liu et al. 2025), so one `lr` serves both.

    Args:
        vector_lr_factor: scales the learning rate of biases and norm parameters, which must
            change by much more than a kernel's weights.
        steps: the number of Newton-Schulz iterations.
        block_rows: a kernel's filters are orthogonalized in blocks of at most this many, so that
            the cost is linear in a layer's size.
    """

    # If set, `step` calls it in place of `update_parameters`.
    captured_update: Callable[[Sequence[float]], None] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        *,
        weight_decay: float = 0.05,
        momentum: float = 0.9,
        vector_lr_factor: float = 5.0,
        betas: tuple[float, float] = (0.9, 0.999),
        steps: int = 5,
        block_rows: int = 32,
    ) -> None:
        validate_range("optimizer.lr", lr, 0)
        validate_range("optimizer.weight_decay", weight_decay, 0)
        validate_range("optimizer.momentum", momentum, 0, 1)
        validate_range("optimizer.vector_lr_factor", vector_lr_factor, 0)
        validate_int("optimizer.steps", steps)
        validate_range("optimizer.steps", steps, 1, 6)  # more would amplify rounding errors
        validate_int("optimizer.block_rows", block_rows)
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "hidden": False}
        super().__init__(params, defaults | {"vector_lr_factor": vector_lr_factor})
        self.defaults |= {"betas": tuple(betas), "steps": steps, "block_rows": block_rows}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        update = self.captured_update or self.update_parameters
        update([group["lr"] for group in self.param_groups])
        return loss

    @torch.no_grad()
    def update_parameters(self, learning_rates: Sequence[LearningRate]) -> None:
        """Apply the gradients, with one learning rate per parameter group.

        No tensor value is read on the host. With learning rates that are scalar tensors on the
        parameters' device, a CUDA graph can capture the update once the state is initialized.
        """
        with _disable_tf32():
            for group, lr in zip(self.param_groups, learning_rates, strict=True):
                params = [param for param in group["params"] if param.grad is not None]
                if params and group["hidden"]:
                    self._muon_step(params, group, lr)
                    continue
                params_by_factor = defaultdict(list)
                for param in params:
                    params_by_factor[_get_adamw_lr_factor(param, group)].append(param)
                for factor, factor_params in params_by_factor.items():
                    self._adamw_step(factor_params, group, lr * factor)

    def _get_state_buffers(
        self, params: list[Any], name: str, make: Callable[[Any], Tensor]
    ) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = make(param)
        return [self.state[param][name] for param in params]

    def _muon_step(self, params: list[Any], group: dict[str, Any], lr: LearningRate) -> None:
        grads = [param.grad for param in params]
        momenta = self._get_state_buffers(params, "momentum", torch.zeros_like)
        torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
        torch._foreach_lerp_(grads, momenta, group["momentum"])
        decay = 1 - lr * group["weight_decay"]
        if not params[0].is_cpu:  # one launch; on a CPU, a separate pass over the weights is slower
            torch._foreach_mul_(params, decay)
            decay = 1.0

        for batches in _batch_blocks(params, self.defaults["block_rows"]):
            grams = torch.cat([batch.grads.bmm(batch.grads.mT) for batch in batches])
            matrices = compute_whitening_matrices(grams, self.defaults["steps"]) * lr
            block_counts = [len(batch.grads) for batch in batches]
            for batch, factors in zip(batches, matrices.split(block_counts), strict=True):
                batch.apply_update(factors, float(decay))

    def _adamw_step(self, params: list[Any], group: dict[str, Any], lr: LearningRate) -> None:
        adamw(
            params,
            [param.grad for param in params],
            self._get_state_buffers(params, "exp_avg", torch.zeros_like),
            self._get_state_buffers(params, "exp_avg_sq", torch.zeros_like),
            [],
            self._get_state_buffers(params, "steps", lambda param: param.new_zeros(())),
            fused=True,
            amsgrad=False,
            beta1=self.defaults["betas"][0],
            beta2=self.defaults["betas"][1],
            lr=lr,
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


class _BlockBatch(NamedTuple):
    """Kernels whose blocks have one shape, so that one matrix product serves all of them."""

    weights: list[Tensor]  # views [blocks, rows, columns] of the parameters
    grads: Tensor  # the concatenated gradients of `weights`

    def apply_update(self, factors: Tensor, decay: float) -> None:
        """Multiply by `decay`, and subtract `factors @ grads` at the scale of an AdamW update."""
        scale = -0.2 * math.sqrt(max(self.grads.shape[1:]))
        if len(self.weights) == 1:
            self.weights[0].baddbmm_(factors, self.grads, beta=decay, alpha=scale)
        else:
            if decay != 1:
                torch._foreach_mul_(self.weights, decay)
            updates = factors.bmm(self.grads).split([len(x) for x in self.weights])
            torch._foreach_add_(self.weights, updates, alpha=scale)


def _batch_blocks(params: list[Any], max_rows: int) -> list[list[_BlockBatch]]:
    """Return the batches of `params`, in one list for each number of rows per block."""
    views_by_shape = defaultdict(list)
    for index, param in enumerate(params):
        # The order of a filter's weights does not matter, so use the order in memory.
        order = [0, *sorted(range(1, param.ndim), key=param.stride, reverse=True)]
        rows = _select_block_size(len(param), max_rows)
        weights = param.permute(order).view(len(param) // rows, rows, -1)
        max_elements = MAX_CPU_BATCHED_ELEMENTS if param.is_cpu else MAX_BATCHED_ELEMENTS
        key = weights.shape[1:], index if param.numel() > max_elements else None
        views_by_shape[key].append((weights, param.grad.permute(order).reshape(weights.shape)))
    batches_by_rows = defaultdict(list)
    for views in views_by_shape.values():
        grads = torch.cat([grad for _, grad in views]) if len(views) > 1 else views[0][1]
        batches_by_rows[grads.shape[1]].append(_BlockBatch([x for x, _ in views], grads))
    return list(batches_by_rows.values())


def _get_adamw_lr_factor(param: Tensor, group: dict[str, Any]) -> float:
    if param.ndim <= 1:
        return group["vector_lr_factor"]
    return WIDE_FAN_IN / max(math.prod(param.shape[1:]), WIDE_FAN_IN)


def _select_block_size(rows: int, limit: int) -> int:
    return next(size for size in range(min(rows, limit), 0, -1) if rows % size == 0)
