"""VGG16 (Simonyan and Zisserman 2015), in the parts that SSD and the R-CNNs use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detectors.kernels.cpu.convolution import enable_fast_convolutions
from detectors.layers.backbone import Backbone, Normalize, create_timm_model

BLOCKS = (64, 2), (128, 2), (256, 3), (512, 3), (512, 3)  # width and depth


def build_layer_with_relu(layer: nn.Conv2d | nn.Linear) -> list[nn.Module]:
    """Return `layer`, with Kaiming initialization, followed by a ReLU."""
    assert layer.bias is not None
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.bias)
    return [layer, nn.ReLU(inplace=True)]


def build_two_layer_mlp(in_features: int, width: int) -> nn.Sequential:
    """Return two linear layers of `width` outputs, each followed by a ReLU."""
    return nn.Sequential(
        *build_layer_with_relu(nn.Linear(in_features, width)),
        *build_layer_with_relu(nn.Linear(width, width)),
    )


class VGG16(Backbone):
    """VGG16 up to conv5_3 (stride 16), also returning conv4_3 (stride 8) if `levels` is 2."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.channels = (512,) * levels
        self.normalise = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.blocks = nn.ModuleList()
        in_channels = 3
        for index, (width, depth) in enumerate(BLOCKS):
            layers: list[nn.Module] = [nn.MaxPool2d(2, ceil_mode=True)] if index else []
            for _ in range(depth):
                layers += build_layer_with_relu(nn.Conv2d(in_channels, width, 3, padding=1))
                in_channels = width
            self.blocks.append(nn.Sequential(*layers))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [self.normalise(images)]
        with enable_fast_convolutions(self, images):
            for block in self.blocks:
                features = [features[-1], block(features[-1])]
        return features[-len(self.channels) :]

    def load_imagenet(self) -> list[Tensor]:
        """Load the ImageNet convolutions; return fc6 [4096, 512, 7, 7], fc7 and their biases.

        The order is weight, bias, weight, bias.
        """
        weights = list(create_timm_model("vgg16.tv_in1k", pretrained=True).parameters())
        parameters = list(self.parameters())
        copy_weights(parameters, weights[: len(parameters)])
        return list(weights[len(parameters) : len(parameters) + 4])


@torch.no_grad()
def copy_weights(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy `values` into `targets`, flattening a kernel channels-last for a linear layer."""
    for target, value in zip(targets, values, strict=True):
        needs_flattening = target.ndim == 2 and value.ndim == 4
        target.copy_(value.permute(0, 2, 3, 1).flatten(1) if needs_flattening else value)
