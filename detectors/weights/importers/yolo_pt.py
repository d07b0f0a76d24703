"""Import the official YOLOv5 and YOLOv7 `.pt` files, without the official code."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from detectors.errors import DetectorsError, WeightsError
from detectors.files import get_natural_sort_key
from detectors.layers.blocks import Conv
from detectors.layers.heads import ImplicitHead
from detectors.models import YOLOv5, YOLOv7
from detectors.models.base import WeightsInfo
from detectors.models.yolo import YOLO
from detectors.structures import Size
from detectors.weights.checkpoint import TrainedModel
from detectors.weights.importers.conv_weights import (
    BATCH_NORM_TENSOR_NAMES,
    ConvWeights,
    list_conv_layers,
    load_conv_weights,
)
from detectors.weights.safe_pickle import PickleStub

YOLO_STRIDES = (8, 16, 32)
DEFAULT_IMAGE_SIZE = 640
YOLOV5_BY_STEM_WIDTH = {16: "n", 32: "s", 48: "m", 64: "l", 80: "x"}
YOLOV7_BY_HEAD = {"model.77": "tiny", "model.105": "full", "model.121": "x"}


def import_yolo_pt(content: Any, path: Path) -> TrainedModel:
    """Build a model from `content`: a pickled module (its EMA, if present) or a state dict."""
    try:
        module = content.get("ema") or content.get("model") or content
        state = dict(_iter_named_tensors(module)) if isinstance(module, PickleStub) else module
        network = _build_network_from_state_dict(state)
        error_prefix = f"{path} is not the standard {network.name} {network.arguments['variant']}"
        _check_activations(module, network, error_prefix)
        conv_weights = list(_iter_conv_weights(state))
        load_conv_weights(list_conv_layers([network]), conv_weights, error_prefix)
        is_fused = conv_weights[0].norm is None
        if isinstance(network.head, ImplicitHead):
            _load_implicit_vectors(network.head, state, module, is_fused, path)
        if network.num_classes == 1:  # the official code has no class loss for one class
            network.reset_class_output()
        names = getattr(module, "names", range(network.num_classes))
        class_names = [str(names[label]) for label in range(network.num_classes)]
        preprocessing = network.build_preprocessing(_get_training_image_size(content))
    except DetectorsError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise _make_unknown_format_error(path) from error
    network.weights_info = WeightsInfo("whole", lacks_running_stats=is_fused)
    return TrainedModel(network, class_names, preprocessing)


def _get_training_image_size(content: dict[str, Any]) -> Size:
    """Return the size in a run's `opt`, rounded up to a multiple of the largest stride."""
    options = content.get("opt")
    length = (
        int(options.get("imgsz", DEFAULT_IMAGE_SIZE))
        if isinstance(options, dict)
        else DEFAULT_IMAGE_SIZE
    )
    length += -length % YOLO_STRIDES[-1]
    return length, length


def _make_unknown_format_error(path: Path) -> WeightsError:
    return WeightsError(
        f"{path} is neither a checkpoint of this package nor an official file that "
        "docs/weights.md lists"
    )


def _iter_named_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _iter_named_modules(child, f"{prefix}{name}.")


def _iter_named_tensors(root: Any) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in _iter_named_modules(root):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield prefix + name, tensor


def _build_network_from_state_dict(state: dict[str, Tensor]) -> YOLO:
    """Return an untrained network with the variant, class count and anchors of `state`."""
    (head,) = (name.removesuffix(".anchors") for name in state if name.endswith(".anchors"))
    anchors_in_cells = state[f"{head}.anchors"].float()
    anchors = [
        (level * stride).tolist()
        for level, stride in zip(anchors_in_cells, YOLO_STRIDES, strict=True)
    ]
    bias = state[f"{head}.m.0.bias"]
    num_classes = min(len(bias), bias.untyped_storage().nbytes()) // anchors_in_cells.shape[1] - 5
    if head == "model.24":
        variant = YOLOV5_BY_STEM_WIDTH[len(state["model.0.conv.weight"])]
        return YOLOv5(num_classes, variant, anchors=anchors)
    return YOLOv7(num_classes, YOLOV7_BY_HEAD[head], anchors=anchors)


def _load_implicit_vectors(
    head: ImplicitHead, state: dict[str, Tensor], root: Any, is_fused: bool, path: Path
) -> None:
    """Load the shifts and scales of `head`, or the identity if they are absent or already fused."""
    vectors = {".".join(k.split(".")[2:4]): state[k] for k in state if k.endswith(".implicit")}
    if vectors and is_fused:
        if not isinstance(root, PickleStub):
            raise WeightsError(
                f"{path} is fused but contains implicit vectors, and does not record whether its "
                "head includes them; pass the complete official .pt instead of its state dict"
            )
        # A head that includes them was pickled with another `forward`.
        if any("ia" in x._modules and "forward" in vars(x) for _, x in _iter_named_modules(root)):
            vectors = {}
    for level, (shift, scale) in enumerate(zip(head.shifts, head.scales, strict=True)):
        shift.detach()[:] = vectors[f"ia.{level}"].view_as(shift) if vectors else 0
        scale.detach()[:] = vectors[f"im.{level}"].view_as(scale) if vectors else 1


def _check_activations(root: Any, network: YOLO, error_prefix: str) -> None:
    """Raise `WeightsError` if the activation types differ, which no tensor shape would reveal."""
    if isinstance(root, PickleStub):
        expected = next(type(x.activation) for x in network.modules() if isinstance(x, Conv))
        for prefix, module in _iter_named_modules(root):
            if prefix.endswith(".act.") and (name := type(module).__name__) != expected.__name__:
                raise WeightsError(
                    f"{error_prefix}: {prefix[:-1]} is {name}, not {expected.__name__}"
                )


def _iter_conv_weights(state: dict[str, Tensor]) -> Iterator[ConvWeights]:
    """Yield the convolutions sorted by name, which is the networks' definition order."""
    kernels = (key for key in state if key.endswith(".weight") and state[key].ndim == 4)
    for name in sorted((key.removesuffix(".weight") for key in kernels), key=get_natural_sort_key):
        if name.endswith("rbr_reparam"):  # a fused RepConv, whose 1 x 1 branch now adds nothing
            center = state[f"{name}.weight"][..., 1:2, 1:2]
            zeros = center.new_zeros(len(center))
            yield ConvWeights(name, center, norm=(zeros, zeros, zeros, zeros + 1))
        norm_name = re.sub(r"(rbr_\w+)\.0$", r"\1.1", re.sub(r"conv$", "bn", name))
        norm = None
        if f"{norm_name}.running_var" in state:
            norm = tuple(state[f"{norm_name}.{tensor}"] for tensor in BATCH_NORM_TENSOR_NAMES)
        yield ConvWeights(name, state[f"{name}.weight"], state.get(f"{name}.bias"), norm)
