"""Import Darknet `.cfg` and `.weights` files of YOLOv2, v3 and v4.

Routes, pooling and activations have no weights, so a file's size cannot tell them apart.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detectors.errors import ConfigError, WeightsError
from detectors.files import read_text
from detectors.layers.blocks import Conv
from detectors.layers.darknet import max_pool, reorg
from detectors.models import YOLOv2, YOLOv3, YOLOv4
from detectors.models.base import WeightsInfo
from detectors.models.yolo import YOLO
from detectors.ops.boxes import DARKNET_DIOU_EXPONENT, IoUType
from detectors.preprocessing import Preprocessing
from detectors.weights.checkpoint import TrainedModel
from detectors.weights.importers.class_names import read_class_names
from detectors.weights.importers.conv_weights import (
    ConvLayer,
    ConvWeights,
    list_conv_layers,
    load_conv_weights,
)

logger = logging.getLogger(__name__)
MAX_OPTION_VALUE = 100_000
DARKNET_NETWORK_CLASSES = YOLOv2, YOLOv3, YOLOv4
VARIANTS_BY_HEAD_TYPE: dict[str, list[tuple[Any, list[str]]]] = {
    "region": [(YOLOv2, ["tiny", "full"])],
    "yolo": [(YOLOv3, ["tiny", "tiny_3l", "full", "spp"]), (YOLOv4, ["tiny", "tiny_3l", "full"])],
}
NMS_BY_BETA: dict[float, IoUType] = {DARKNET_DIOU_EXPONENT: "greedynms", 1: "diou"}
# Pads a level that has fewer anchors than another. It is too small to match any box.
PADDING_ANCHOR = [0.01, 0.01]
HEAD_SECTION_TYPES = ("yolo", "region")
SECTION_ALIASES = {"conv": "convolutional", "max": "maxpool", "network": "net"}
# Options that change what a layer computes, with the only value that the networks here have.
FIXED_OPTIONS = {
    "net": {"channels": 3},
    "convolutional": {"groups": 1, "dilation": 1, "antialiasing": 0, "xnor": 0, "binary": 0},
    "maxpool": {"maxpool_depth": 0, "antialiasing": 0},
    "yolo": {"new_coords": 0},
    "region": {"softmax": 1, "coords": 4},
}
DARKNET_ACTIVATION_NAMES = {nn.LeakyReLU: "leaky", nn.Mish: "mish"}
DISABLED_ANCHOR_LOGIT = -12.0  # as the logit of both objectness and class, a score under 1e-10
PROBE_IMAGE_SIZE = 64, 448  # wide enough to tell a 9 from a 13 wide pooling at stride 32
DARKNET_PADDING_VALUE = 128
TRUNCATED_FILE_HINT = "it is truncated, or is for another network"


class CfgSection(NamedTuple):
    """One `[section]` of a cfg. `location` names its file, layer and line, for errors."""

    section_type: str
    options: dict[str, str]
    location: str

    def parse_floats(self, key: str, default: str | None = None) -> list[float]:
        """Return the comma-separated numbers of the option `key`."""
        text = self.options.get(key, default)
        try:
            numbers = [float(part) for part in str(text).strip(", ").split(",")]
        except ValueError:
            numbers = [math.nan]
        if not all(abs(number) <= MAX_OPTION_VALUE for number in numbers):
            detail = "it is missing" if text is None else f"got {text!r:.60}"
            raise WeightsError(
                f"{self.location}: {key} must be given as numbers up to {MAX_OPTION_VALUE:,}; "
                f"{detail}"
            )
        return numbers

    def parse_int(self, key: str, default: int | None = None) -> int:
        """Return the first number of the option `key`, as an integer."""
        return int(self.parse_floats(key, None if default is None else str(default))[0])


def read_cfg(path: Path) -> tuple[CfgSection, list[CfgSection]]:
    """Return the `[net]` section of the cfg at `path`, and its layer sections."""
    sections: list[CfgSection] = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0].partition(";")[0].strip().lower()
        if line.startswith("["):
            section_type = line.strip("[] ")
            layer = f"layer {len(sections) - 1} " if sections else ""
            sections.append(
                CfgSection(
                    SECTION_ALIASES.get(section_type, section_type),
                    {},
                    f"{path}, {layer}[{section_type}] (line {line_number})",
                )
            )
        elif "=" in line and sections:
            key, _, value = line.partition("=")
            sections[-1].options.setdefault(key.strip(), value.strip())  # Darknet takes the first
        elif line:
            raise WeightsError(f"{path}, line {line_number}: expected [section] or key=value")
    if (
        not sections
        or sections[0].section_type != "net"
        or not any(s.section_type in HEAD_SECTION_TYPES for s in sections)
    ):
        raise WeightsError(
            f"{path} is not the cfg of a YOLOv2, v3 or v4: it needs [net], and [yolo] or [region]"
        )
    return sections[0], sections[1:]


def check_options(section: CfgSection) -> None:
    """Raise `WeightsError` if `section` has an option value that the networks do not implement."""
    for key, value in FIXED_OPTIONS.get(section.section_type, {}).items():
        if section.parse_int(key, value) != value:
            raise WeightsError(f"{section.location}: only {key}={value} is supported")
    if "tree" in section.options:
        raise WeightsError(f"{section.location}: a class tree is not supported")


def list_hidden_convolutions(layers: Sequence[CfgSection]) -> list[CfgSection]:
    """Return the convolutional sections in `layers` that do not feed a head."""
    pairs = pairwise(layers)
    return [
        layer
        for layer, next_layer in pairs
        if layer.section_type == "convolutional"
        and next_layer.section_type not in HEAD_SECTION_TYPES
    ]


def build_network_from_cfg(layers: Sequence[CfgSection]) -> YOLO:
    """Build the variant that shares the most leading convolutions with `layers`, with its heads."""
    heads = [layer for layer in layers if layer.section_type in HEAD_SECTION_TYPES]
    cfg_shapes = [
        (conv.parse_int("filters"), conv.parse_int("size", 1))
        for conv in list_hidden_convolutions(layers)
    ]

    def count_matching_convs(network: YOLO) -> int:
        convs = (layer.conv for layer in list_conv_layers([network.backbone, network.neck]))
        is_equal = [
            (conv.out_channels, conv.kernel_size[0]) == x
            for conv, x in zip(convs, cfg_shapes, strict=False)
        ]
        return [*is_equal, False].index(False)

    candidates = _build_meta_variants(heads[0].section_type)
    # A variant ties with the one that adds a level to it, so the head count breaks ties.
    nearest = max(candidates, key=lambda x: (count_matching_convs(x), len(x.strides) == len(heads)))
    variant = nearest.arguments["variant"]
    arguments: dict[str, Any] = {}
    if isinstance(nearest, YOLOv2):
        arguments["head_width"] = min(cfg_shapes[-1][0], 1024) if cfg_shapes else 1024
    else:
        arguments["nms"] = _parse_nms_type(heads[-1])
    # With another head count, keep the default anchors: `pair_convolutions` will raise.
    if len(heads) == len(nearest.strides):
        if not (isinstance(nearest, YOLOv4) and variant == "full"):
            heads.reverse()  # to finest first
        anchors = [parse_anchors(head) for head in heads]
        max_count = max(map(len, anchors))
        arguments["anchors"] = [
            level + [PADDING_ANCHOR] * (max_count - len(level)) for level in anchors
        ]
        scale_x_y = [head.parse_floats("scale_x_y", "1")[0] for head in heads]
        if isinstance(nearest, YOLOv4):
            arguments["scale_x_y"] = scale_x_y
        elif set(scale_x_y) != {1}:
            raise WeightsError(f"{heads[0].location}: scale_x_y is supported only in YOLOv4")
    return type(nearest)(heads[0].parse_int("classes", 20), variant, **arguments)


@cache
def _build_meta_variants(head_type: str) -> list[YOLO]:
    """Return, on the meta device, each variant whose heads are cfg sections of `head_type`."""
    with torch.device("meta"):
        return [
            network_class(1, variant)
            for network_class, variants in VARIANTS_BY_HEAD_TYPE[head_type]
            for variant in variants
        ]


def _parse_nms_type(head: CfgSection) -> IoUType:
    """Return the NMS type of `head`. Darknet's "greedynms" is "diounms" with the default beta."""
    nms_kind, beta = head.options.get("nms_kind"), DARKNET_DIOU_EXPONENT
    if nms_kind not in ("greedynms", "diounms"):
        return "iou"
    if nms_kind == "diounms":
        (beta, *_) = head.parse_floats("beta_nms", str(beta))
    nearest = min(NMS_BY_BETA, key=lambda known: abs(known - beta))
    if nearest != beta:
        logger.warning(
            "%s: beta_nms=%g is not supported; using the nearest supported value, %g.",
            head.location,
            beta,
            nearest,
        )
    return NMS_BY_BETA[nearest]


def parse_anchors(head: CfgSection) -> list[list[float]]:
    """Return the [width, height] in pixels of the anchors that the section `head` uses."""
    values = [
        value * (32 if head.section_type == "region" else 1)
        for value in head.parse_floats("anchors")
    ]
    pairs = [values[index : index + 2] for index in range(0, len(values) - 1, 2)]
    mask = head.parse_floats("mask") if "mask" in head.options else range(head.parse_int("num", 1))
    if not all(0 <= index < len(pairs) for index in mask):
        raise WeightsError(
            f"{head.location}: mask or num refers to more than its {len(pairs)} anchors"
        )
    return [pairs[int(index)] for index in mask]


@torch.no_grad()
def pair_convolutions(
    network: YOLO, layers: Sequence[CfgSection]
) -> list[tuple[CfgSection, nn.Module]]:
    """Pair each convolutional section in `layers` with the module of `network` that it describes.

    A probe image runs through both. A pair must receive equal inputs, which verifies the layers
    without weights. The first difference raises `WeightsError`.
    """
    hidden_convs: list[nn.Module] = [x for x in network.modules() if isinstance(x, Conv)]
    heads = list(network.head.children())
    x = torch.rand(1, 3, *PROBE_IMAGE_SIZE, generator=torch.Generator().manual_seed(0))
    activations = _capture_activations(network, [*hidden_convs, *heads], x)
    network_name = f"{network.name} {network.arguments['variant']}"
    outputs: list[Tensor] = []
    pairs, unchecked = [], []
    for index, layer in enumerate(layers):
        check_options(layer)
        if layer.section_type != "convolutional":
            try:
                x = _run_cfg_layer(layer, x, outputs)
            except (RuntimeError, LookupError, ValueError, ZeroDivisionError) as error:
                raise WeightsError(f"{layer.location} differs from {network_name}") from error
            unchecked += [layer] if layer.section_type not in HEAD_SECTION_TYPES else []
        else:
            is_head = (
                index + 1 < len(layers) and layers[index + 1].section_type in HEAD_SECTION_TYPES
            )
            candidates = heads if is_head else hidden_convs[:1]
            matches = [module for module in candidates if _is_close(activations[module][0], x)]
            if not matches:
                first = (unchecked or [layer])[0]
                raise WeightsError(
                    f"{first.location} is where the cfg differs from {network_name}: the "
                    f"convolution at layer {index} gets another input"
                )
            (heads if is_head else hidden_convs).remove(matches[0])
            module = (
                _slice_head_conv(matches[0], layers[index + 1], network) if is_head else matches[0]
            )
            _check_convolution(layer, module, network_name)
            pairs.append((layer, module))
            x, unchecked = activations[matches[0]][1], []
        outputs.append(x)
    if hidden_convs or heads:
        raise WeightsError(f"{layers[-1].location} is the last layer, but {network_name} has more")
    return pairs


def _slice_head_conv(conv: nn.Module, head: CfgSection, network: YOLO) -> nn.Conv2d:
    """Return a view of `conv` for the anchors of `head`, and disable its padding anchors."""
    assert isinstance(conv, nn.Conv2d) and conv.bias is not None
    row_count = len(parse_anchors(head)) * (5 + network.num_classes)
    conv.weight[row_count:], conv.bias[row_count:] = 0, DISABLED_ANCHOR_LOGIT
    view = nn.Conv2d(conv.in_channels, len(conv.bias[:row_count]), 1, device="meta")
    view.weight, view.bias = (
        nn.Parameter(conv.weight[:row_count]),
        nn.Parameter(conv.bias[:row_count]),
    )
    return view


def _capture_activations(
    network: YOLO, modules: Sequence[nn.Module], image: Tensor
) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """Run `network` on `image`, and return the input and output of each of `modules`."""
    activations: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    hooks = [
        module.register_forward_hook(
            lambda hooked, inputs, output: activations.update({hooked: (inputs[0], output)})
        )
        for module in modules
    ]
    # In training mode, so that the untrained network's activations do not vanish with depth.
    network.train()(image)
    for hook in hooks:
        hook.remove()
    return activations


def _is_close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-4)


def _run_cfg_layer(layer: CfgSection, x: Tensor, outputs: list[Tensor]) -> Tensor:
    """Apply a `layer` without weights to `x`; `outputs` are those of all previous layers."""

    def get_sources(key: str) -> list[Tensor]:
        return [outputs[int(index)] for index in layer.parse_floats(key)]

    match layer.section_type:
        case "maxpool" if layer.parse_int("size", 1) <= 13:
            stride = layer.parse_int("stride", 1)
            return max_pool(x, layer.parse_int("size", stride), stride)
        case "route":
            groups, group = layer.parse_int("groups", 1), layer.parse_int("group_id", 0)
            return torch.cat(
                [source.chunk(groups, 1)[group] for source in get_sources("layers")], 1
            )
        case "shortcut" if layer.options.get("activation", "linear") == "linear":
            return sum(get_sources("from"), x)
        case "upsample" if layer.parse_int("stride", 2) == 2:
            return F.interpolate(x, scale_factor=2)
        case "reorg" if layer.parse_int("stride", 1) == 2:
            return reorg(x)
        case "yolo" | "region" | "dropout":
            return x
    raise ValueError(layer.section_type)


def _check_convolution(layer: CfgSection, module: nn.Module, network_name: str) -> None:
    """Raise `WeightsError` if the options of `layer` differ from those of `module`."""
    conv = module.conv if isinstance(module, Conv) else module
    assert isinstance(conv, nn.Conv2d)
    size = layer.parse_int("size", 1)
    options = {
        "filters": (layer.parse_int("filters"), conv.out_channels),
        "size": (size, conv.kernel_size[0]),
        "stride": (layer.parse_int("stride", 1), conv.stride[0]),
        "padding": (
            size // 2 if layer.parse_int("pad", 0) else layer.parse_int("padding", 0),
            conv.padding[0],
        ),
        "batch_normalize": (layer.parse_int("batch_normalize", 0), int(conv is not module)),
        "activation": (
            layer.options.get("activation", "logistic"),
            DARKNET_ACTIVATION_NAMES[type(module.activation)]
            if isinstance(module, Conv)
            else "linear",
        ),
    }
    for key, (actual, expected) in options.items():
        if actual != expected:
            raise WeightsError(
                f"{layer.location} has {key}={actual}, where {network_name} has {expected}"
            )


def import_darknet(weights: Path, cfg: Path, names: Path | None) -> TrainedModel:
    """Load Darknet `weights`. The class count, anchors and preprocessing come from `cfg`."""
    net, layers = read_cfg(cfg)
    check_options(net)
    size = net.parse_int("height"), net.parse_int("width")
    try:
        network = build_network_from_cfg(layers)
        network.check_image_size(size)
    except ConfigError as error:
        raise WeightsError(f"{cfg}: {error}") from error
    class_names = read_class_names(names, network.num_classes, cfg)
    pairs = pair_convolutions(network, layers)
    conv_layers = list_conv_layers(module for _, module in pairs)
    conv_weights = read_darknet_weights(
        weights, zip((layer.location for layer, _ in pairs), conv_layers, strict=True)
    )
    if len(conv_weights) < len(conv_layers):
        raise WeightsError(
            f"{weights} ends before {pairs[len(conv_weights)][0].location}; {TRUNCATED_FILE_HINT}"
        )
    load_conv_weights(conv_layers, conv_weights, f"{weights} does not fit")
    network.weights_info = WeightsInfo("whole")
    stretch = not net.parse_int("letter_box", 0)
    return TrainedModel(
        network, class_names, Preprocessing(size, stretch, None, DARKNET_PADDING_VALUE)
    )


def read_darknet_weights(
    path: Path, conv_layers: Iterable[tuple[str, ConvLayer]]
) -> list[ConvWeights]:
    """Read weights for the named `conv_layers`, in order. The file may end between two layers."""
    with path.open("rb") as file:
        version = np.fromfile(file, "<i4", 3).tolist()
        if len(version) < 3 or not all(0 <= part < 1000 for part in version):
            raise WeightsError(f"{path} does not start with a Darknet weights header")
        file.seek(8 if 10 * version[0] + version[1] >= 2 else 4, 1)  # the count of images seen
        remaining_bytes, conv_weights = path.stat().st_size - file.tell(), []
        for name, (conv, norm) in conv_layers:
            if not remaining_bytes:
                break
            sizes = [conv.out_channels] * (4 if norm else 1) + [math.prod(conv.weight.shape)]
            if (remaining_bytes := remaining_bytes - 4 * sum(sizes)) < 0:
                raise WeightsError(f"{path} ends inside {name}; {TRUNCATED_FILE_HINT}")
            bias, *rest, kernel = torch.from_numpy(np.fromfile(file, "<f4", sum(sizes))).split(
                sizes
            )
            kernel = kernel.view(conv.weight.shape)
            if norm:
                scale, mean, variance = rest
                conv_weights.append(ConvWeights(name, kernel, norm=(scale, bias, mean, variance)))
            else:
                conv_weights.append(ConvWeights(name, kernel, bias))
    if remaining_bytes:
        raise WeightsError(
            f"{path} has {remaining_bytes:,} bytes left after the last layer, {name}; it is for "
            "another network, or another number of classes"
        )
    return conv_weights
