"""The optimizer, learning rate schedule and fine-tuning settings of any network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from detectors.errors import (
    ConfigError,
    validate_bool_or_auto,
    validate_choice,
    validate_int,
    validate_range,
)
from detectors.models import DetectionNetwork
from detectors.optim import ModelEMA, Muon, Schedule

Network = TypeVar("Network", bound=DetectionNetwork)
MIN_STEPS_FOR_COMPILE = 15_000  # two minutes of compilation, at 8 ms saved per step


@dataclass(frozen=True)
class Recipe:
    """The optimizer, its schedule and weight averaging.

    `fine_tuning.adapt_recipe` resolves the fields that are "auto".

    Attributes:
        optimizer: called with the parameter groups, such as `partial(torch.optim.SGD, lr=0.01)`.
        pretrained_lr_factor: scales the learning rate of pretrained layers.
        output_lr_factor: replaces that factor for the kernels of pretrained output layers. It
            defaults to an explicit `pretrained_lr_factor`.
        freeze_statistics: keep the running stats of pretrained BatchNorm layers fixed.
        start_share: the validated and saved weights are a blend with this fraction of the initial
            weights, except in the output layers.
        ema_decay: if positive, an EMA of the weights is validated and saved.
        settling_steps: the number of final steps, at most a tenth of the run, for `PreciseBN`.
        freeze: the names of layers whose weights and running stats stay fixed.
        compile: use `torch.compile`: True, False, or "auto" for long runs on a GPU.
        cuda_graph: on one CUDA device, capture the step as a CUDA graph where that is possible.
    """

    optimizer: Callable[..., Optimizer] = Muon
    schedule: Schedule = field(default_factory=Schedule)
    pretrained_lr_factor: float | str = "auto"
    output_lr_factor: float | str = "auto"
    freeze_statistics: bool | str = "auto"
    start_share: float | str = "auto"
    ema_decay: float = 0.0
    settling_steps: int = 16
    freeze: str | Sequence[str] | None = None
    compile: bool | str = False
    cuda_graph: bool = True

    def __post_init__(self) -> None:
        for name, maximum in (
            ("pretrained_lr_factor", inf),
            ("output_lr_factor", inf),
            ("start_share", 0.99),
        ):
            if getattr(self, name) != "auto":
                validate_range(f"recipe.{name}", getattr(self, name), 0, maximum)
        validate_bool_or_auto("recipe.freeze_statistics", self.freeze_statistics)
        validate_range("recipe.ema_decay", self.ema_decay, 0, 1)
        validate_int("recipe.settling_steps", self.settling_steps, minimum=0)
        validate_bool_or_auto("recipe.compile", self.compile)
        validate_choice("recipe.cuda_graph", self.cuda_graph, [True, False])

    def get_frozen_layers(self, network: DetectionNetwork) -> list[nn.Module]:
        """Return the layers of `network` that `freeze` names."""
        layers = dict(network.named_modules())
        names = self.freeze if isinstance(self.freeze, list | tuple) else [self.freeze]
        for name in names if self.freeze else ():
            if name not in layers:
                examples = [x for x in layers if x and x.count(".") < 3][:3]
                examples = list(dict.fromkeys([*dict(network.named_children()), *examples]))
                raise ConfigError(
                    f"freeze: {network.name} has no layer {name!r}; it has {', '.join(examples)} "
                    "and the layers within them"
                )
        return [layers[name] for name in names if name]

    def get_eval_mode_layers(self, network: DetectionNetwork) -> list[nn.Module]:
        """Return the layers whose BatchNorm running stats stay fixed during training."""
        pretrained = (
            network.get_pretrained_layers().modules() if self.freeze_statistics is True else ()
        )
        norms = [x for x in pretrained if isinstance(x, nn.BatchNorm2d | nn.SyncBatchNorm)]
        return [*self.get_frozen_layers(network), *norms]

    def build_ema(self, network: Network) -> ModelEMA[Network] | None:
        """Return the average that is validated and saved in place of `network`, or None."""
        is_fine_tuning = network.weights_info.pretrained_scope == "whole"
        initial_fraction = _resolve_auto_value(self.start_share, 0) if is_fine_tuning else 0
        if not (self.ema_decay or initial_fraction):
            return None
        return ModelEMA(
            network, self.ema_decay, initial_fraction, exempt=network.get_output_layers()
        )

    def should_compile(self, device: torch.device, step_count: float, size_count: int) -> bool:
        """Return whether to compile a run with `size_count` input sizes. On a CPU it is slower."""
        if self.compile == "auto":
            return device.type == "cuda" and step_count >= MIN_STEPS_FOR_COMPILE and size_count == 1
        return bool(self.compile)

    def count_update_steps(self, step_count: float) -> float:
        """Return how many of `step_count` steps update the weights, before `PreciseBN`."""
        return step_count - int(min(self.settling_steps, step_count / 10))

    def build_optimizers(
        self, network: DetectionNetwork, steps: float, restart_step: float = 0
    ) -> Any:
        """Return the result of Lightning's `configure_optimizers` for a run of `steps` steps.

        The schedule runs once up to `restart_step`, and again from there.
        """
        _reject_frozen_untrained_outputs(network, self.get_frozen_layers(network))
        end = self.count_update_steps(steps)

        def compute_factor(scale: float, step: int) -> float:
            if step >= end:
                return 0
            if step < restart_step:
                return scale * self.schedule.compute_lr_factor(step, restart_step)
            return scale * self.schedule.compute_lr_factor(
                step - int(restart_step), end - restart_step
            )

        groups: list[dict[str, Any]] = []
        factors: list[Callable[[int], float]] = []
        scope = network.weights_info.pretrained_scope
        backbone = set(nn.ModuleList(network.get_imagenet_layers()).parameters())
        for is_backbone, is_pretrained in ((True, scope != "scratch"), (False, scope == "whole")):
            parameters = [p for p in network.parameters() if (p in backbone) == is_backbone]
            scale = output_scale = 1.0
            if is_pretrained:
                scale = output_scale = _resolve_auto_value(self.pretrained_lr_factor, 1)
            if is_pretrained and not is_backbone:  # the backbone has only the input layer
                output_scale = _resolve_auto_value(self.output_lr_factor, scale)
            groups += _build_parameter_groups(parameters, network)
            factors += [partial(compute_factor, x) for x in (scale, output_scale, scale)]
        optimizer = self.optimizer(groups)
        return [optimizer], [{"scheduler": LambdaLR(optimizer, factors), "interval": "step"}]


def _reject_frozen_untrained_outputs(network: DetectionNetwork, frozen: list[nn.Module]) -> None:
    frozen_modules = set(nn.ModuleList(frozen).modules())
    untrained = (
        network.weights_info.reinitialized_layers
        if network.weights_info.pretrained_scope == "whole"
        else network.class_rows()
    )
    for name, layer in network.named_modules():
        if layer in frozen_modules and name in untrained:
            raise ConfigError(
                f"freeze includes {name}, an untrained output layer that would give random scores; "
                "remove it from freeze"
            )


def _resolve_auto_value(value: float | str, default: float) -> float:
    return default if isinstance(value, str) else value


def _build_parameter_groups(
    parameters: Sequence[nn.Parameter], network: DetectionNetwork
) -> list[dict[str, Any]]:
    """Return three groups: hidden kernels, input and output kernels, and vectors without decay."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    input_output = {p for layer in network.get_output_layers() for p in layer.parameters()}
    input_output.add(next(network.parameters()))
    return [
        {"params": [p for p in parameters if p.ndim > 1 and p not in input_output], "hidden": True},
        {"params": [p for p in parameters if p.ndim > 1 and p in input_output]},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
