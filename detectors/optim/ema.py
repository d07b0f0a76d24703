"""The exponential moving average of a network's weights, and their blend with the initial ones."""

import copy
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


class ModelEMA(nn.Module, Generic[Network]):
    """An exponential moving average (EMA) of the weights, with a warm-up of its decay.

    Args:
        start_share: the average follows a blend of the current weights with this fraction of the
            initial ones, which limits forgetting (Wortsman et al. 2022).
        exempt: layers that are not blended.
    """

    def __init__(
        self,
        network: Network,
        decay: float,
        start_share: float = 0.0,
        exempt: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.start = copy.deepcopy(self.network) if start_share else None
        self.decay = decay
        self._tensors: list[list[Tensor]] = []
        excluded = set(_list_float_tensors(nn.ModuleList(exempt)))
        self._initial_weight_fractions = [
            0.0 if x in excluded else start_share for x in _list_float_tensors(network)
        ]

    def bind_network(self, network: Network) -> None:
        """List the tensors for `update` once. Call it after moving to the device."""
        self._tensors = [
            _list_float_tensors(x) for x in (self.network, network, self.start or nn.Identity())
        ]

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Move the average toward the bound network, after the optimizer step `step`."""
        average, latest, start = self._tensors
        if start and step == 0:  # weights from a fused file have only now got running stats
            torch._foreach_copy_(start, latest)
        weight = 1 - min(self.decay, step / (step + 9))
        # Two interpolations move the average toward the blend, without allocating it.
        initial_weights = [weight * fraction for fraction in self._initial_weight_fractions]
        torch._foreach_lerp_(average, latest, [(weight - x) / (1 - x) for x in initial_weights])
        if start:
            torch._foreach_lerp_(average, start, initial_weights)


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [x for x in (*network.parameters(), *network.buffers()) if x.is_floating_point()]
