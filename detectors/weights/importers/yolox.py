"""Import the official YOLOX `.pth` files, and checkpoints of the official training code."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from detectors.errors import DetectorsError, WeightsError
from detectors.files import get_natural_sort_key
from detectors.layers.batch_norm import normalize_kernels
from detectors.models.base import WeightsInfo
from detectors.models.yolox import STRIDES, VARIANTS, YOLOX
from detectors.weights.checkpoint import TrainedModel
from detectors.weights.importers.class_names import get_coco_category_names, read_class_names
from detectors.weights.importers.conv_weights import (
    BATCH_NORM_TENSOR_NAMES,
    ConvWeights,
    list_conv_layers,
    load_conv_weights,
)

STEM_NAME = "backbone.backbone.stem.conv"
YOLOX_MARKER_KEY = f"{STEM_NAME}.conv.weight"
# The official names, in the order in which `Neck` defines its layers.
NECK_NAMES = [
    "lateral_conv0",
    "C3_p4",
    "reduce_conv1",
    "C3_p3",
    "bu_conv2",
    "C3_n3",
    "bu_conv1",
    "C3_n4",
]
COCO_CLASS_COUNT = 80
KERNEL_RMS = 0.04


def import_yolox(state: dict[str, Tensor], path: Path, names: Path | None) -> TrainedModel:
    """Build a `YOLOX` from the official `state`, which was read from `path`.

    The file stores no class names. Without the file `names`, 80 classes get those of COCO.
    """
    try:
        variant_by_width = {width: variant for variant, (_, width) in VARIANTS.items()}
        variant = variant_by_width[len(state[YOLOX_MARKER_KEY])]
        bias = state["head.cls_preds.0.bias"]
        network = YOLOX(min(len(bias), bias.untyped_storage().nbytes()), variant)
        error_prefix = f"{path} is not the standard yolox {variant}"
        load_conv_weights(list_conv_layers([network]), _iter_conv_weights(state), error_prefix)
    except DetectorsError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise WeightsError(f"{path} is not a standard YOLOX variant: {error!r:.200}") from error
    # Fine-tuning then does not depend on the scale of each filter, which BatchNorm cancels.
    normalize_kernels(network, KERNEL_RMS)
    network.weights_info = WeightsInfo("whole")
    if names is None and network.num_classes == COCO_CLASS_COUNT:
        class_names = [name for name in get_coco_category_names() if name != "N/A"]
    else:
        class_names = read_class_names(names, network.num_classes, path)
    length = 416 if variant in ("nano", "tiny") else 640
    return TrainedModel(network, class_names, network.build_preprocessing((length, length)))


def _iter_conv_weights(state: dict[str, Tensor]) -> Iterator[ConvWeights]:
    """Yield the convolutions of `state` in the order in which `YOLOX` defines its own."""
    (stem,) = _list_normalized_convs(state, STEM_NAME)
    yield stem._replace(kernel=_convert_stem_kernel(stem.kernel.float()))
    yield from _list_normalized_convs(state, "backbone.backbone.dark")
    for name in NECK_NAMES:
        yield from _list_normalized_convs(state, f"backbone.{name}.")
    for level in range(len(STRIDES)):
        for name in ("stems", "reg_convs", "cls_convs"):
            yield from _list_normalized_convs(state, f"head.{name}.{level}.")
        for outputs in (["reg_preds", "obj_preds"], ["cls_preds"]):
            kernel, bias = (
                torch.cat([state[f"head.{name}.{level}.{suffix}"] for name in outputs])
                for suffix in ("weight", "bias")
            )
            yield ConvWeights(f"head.{outputs[0]}.{level}", kernel, bias)


def _list_normalized_convs(state: dict[str, Tensor], prefix: str) -> list[ConvWeights]:
    """Return the convolutions with BatchNorm whose keys start with `prefix`, sorted by name."""
    names = [
        key.removesuffix(".conv.weight")
        for key in state
        if key.startswith(prefix) and key.endswith(".conv.weight")
    ]
    return [
        ConvWeights(
            name,
            state[f"{name}.conv.weight"],
            norm=tuple(state[f"{name}.bn.{tensor}"] for tensor in BATCH_NORM_TENSOR_NAMES),
        )
        for name in sorted(names, key=get_natural_sort_key)
    ]


def _convert_stem_kernel(kernel: Tensor) -> Tensor:
    """Convert [N, 12, 3, 3] on space-to-depth BGR in 0..255 to [N, 3, 6, 6] on RGB in 0..1."""
    # The 12 channels are ordered by column offset, row offset and color.
    patches = kernel.unflatten(1, (2, 2, 3)).permute(0, 3, 4, 2, 5, 1)
    return 255 * patches.reshape(-1, 3, 6, 6).flip(1)
