"""Backbones: modules that map images to a list of feature maps, finest first."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from detectors.errors import ConfigError, WeightsError
from detectors.kernels.cpu.convolution import enable_fast_convolutions

RESNET18 = "resnet18.a1_in1k"
# In the blocks of these modules, a BatchNorm right after a convolution is its only consumer.
FUSABLE_TIMM_MODULES = {
    "timm.layers.conv_bn_act",
    "timm.models._efficientnet_blocks",
    "timm.models._features",
    "timm.models.mobilenetv3",
    "timm.models.resnet",
}


class Backbone(nn.Module):
    """Base class of the backbones."""

    channels: tuple[int, ...]  # of each map


class Stages(Backbone):
    """A backbone that runs `stages` in sequence and returns the output of each."""

    def __init__(self, stages: Sequence[Sequence[nn.Module]], channels: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(*layers) for layers in stages)
        self.channels = tuple(channels)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


class Normalize(nn.Module):
    """Normalize RGB images in 0..1 by a per-channel `mean` and `std`."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float().view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).float().view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.std)


def create_timm_model(name: str, pretrained: bool, **arguments: object) -> nn.Module:
    """Return the timm model `name`. If `pretrained`, its weights are downloaded on first use."""
    import timm  # slow to import

    # Only timm's own names: a name in a checkpoint must not resolve to a URL or a directory.
    if not isinstance(name, str) or ":" in name or not timm.is_model(name):
        raise ConfigError(f"backbone {name!r} is not a timm model; see timm.list_models()")
    logging.getLogger("timm.models._builder").addFilter(_is_relevant_timm_record)
    try:
        return timm.create_model(name, pretrained, **arguments)  # type: ignore[arg-type]
    except Exception as error:  # the hub's client raises many exception types
        reason = " ".join(str(error).split())[:160]
        if not pretrained:
            raise ConfigError(
                f"backbone {name} cannot be used as a feature extractor: {reason}"
            ) from error
        create_timm_model(name, False, **arguments)  # raises if the cause is not the download
        raise WeightsError(
            f"the ImageNet weights of {name} could not be downloaded; perhaps this machine is "
            f"offline. Connect it, or add model.pretrained=false. ({reason})"
        ) from error


def _is_relevant_timm_record(record: logging.LogRecord) -> bool:
    """Return False for timm's warning on the classifier weights that a backbone does not load."""
    return not record.getMessage().startswith("Unexpected keys")


class TimmBackbone(Backbone):
    """The feature maps of the timm model `name` at `strides`, with its input normalization."""

    def __init__(self, name: str, strides: Sequence[int], pretrained: bool) -> None:
        super().__init__()
        with torch.device("cpu"), torch.random.fork_rng([]):
            probe = create_timm_model(name, False, features_only=True)
        reductions = [info["reduction"] for info in probe.feature_info.info]  # type: ignore[union-attr]
        if not set(strides) <= set(reductions):
            raise ConfigError(
                f"backbone {name} has maps at strides {sorted(set(reductions))}, but this model "
                f"needs {list(strides)}; choose a hierarchical one, such as resnet18"
            )
        index_by_stride = {stride: index for index, stride in enumerate(reductions)}
        indices = [index_by_stride[stride] for stride in strides]
        self.body = body = create_timm_model(
            name, pretrained, features_only=True, out_indices=indices
        )
        config: dict[str, Sequence[float]] = body.pretrained_cfg  # type: ignore[assignment]
        self.normalise = Normalize(config["mean"], config["std"])
        self.channels = tuple(body.feature_info.channels())  # type: ignore[union-attr, operator]
        self._check_shapes(name, strides)

    def forward(self, images: Tensor) -> list[Tensor]:
        with enable_fast_convolutions(self, images):
            return self.body(self.normalise(images))

    def fuse_inplace(self) -> None:
        """Merge each BatchNorm into the convolution before it, for prediction only."""
        for block in list(self.body.modules()):
            if (
                type(block) is not nn.Sequential
                and type(block).__module__ not in FUSABLE_TIMM_MODULES
            ):
                continue
            for (conv_name, conv), (norm_name, norm) in pairwise(list(block.named_children())):
                if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                    block.add_module(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                    # timm's BatchNorm may hold the activation too.
                    block.add_module(norm_name, getattr(norm, "act", nn.Identity()))

    @torch.no_grad()
    def _check_shapes(self, name: str, strides: Sequence[int]) -> None:
        """Raise `ConfigError` unless each output's size is the input size divided by its stride."""
        expected = [
            (channels, 64 // stride, 96 // stride)
            for channels, stride in zip(self.channels, strides, strict=True)
        ]
        try:
            shapes = [x.shape[1:] for x in self.eval()(torch.zeros(1, 3, 64, 96))]
        except (AssertionError, RuntimeError):
            shapes = []
        self.train()
        if shapes != expected:
            raise ConfigError(
                f"backbone {name} needs a fixed input size or trims its maps; choose a padded "
                "convolutional one, such as resnet18"
            )
