"""Reduced networks, for tests that assert nothing about the architecture."""

from unittest import mock

from torch import nn

from detectors.layers.backbone import Stages
from detectors.layers.blocks import Conv
from detectors.models import yolov5


def patch_tiny_yolov5():
    """Return a context in which `YOLOv5` has a backbone of 5 convolutions and no neck.

    Most of a short run is spent on building, copying, saving and loading layers, of which
    YOLOv5n has 57 before its head.
    """

    def build_backbone(widths, depths):
        convs = [Conv(*channels, 3, 2) for channels in zip([3, *widths], widths, strict=False)]
        return Stages([convs[:3], convs[3:4], convs[4:]], widths[2:])

    return mock.patch.multiple(yolov5, build_csp_backbone=build_backbone, Neck=nn.Identity)


def reduce_width(network, divisor=4):
    """Divide, in place, each hidden channel count that is a multiple of 32 by `divisor`.

    A checkpoint of the result does not load, because the constructor's arguments are unchanged.
    """
    output_layers = set(nn.ModuleList(network.get_output_layers()).modules())
    for layer in network.modules():
        for tensor in [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]:
            for axis, size in enumerate(tensor.shape[:2]):
                if size % 32 == 0 and not (axis == 0 and layer in output_layers):
                    tensor.data = tensor.data.narrow(axis, 0, size // divisor).clone()
