"""Post-training int8 quantization, calibrated on the user's images.

The output layers and box decoding stay in float32, since 256 levels cannot represent boxes and
scores accurately.
"""

import logging
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from detectors.datasets.dataset import Dataset
from detectors.datasets.reader import DatasetSource, NoLabelsError, read_dataset
from detectors.errors import DataError
from detectors.export.backends import import_extra
from detectors.io.image import IMAGE_SUFFIXES, read_image
from detectors.io.walk import list_files
from detectors.ops.tiling import compute_tile_windows
from detectors.preprocessing import Preprocessing, pad_and_stack_images

logger = logging.getLogger(__name__)
LINEAR_OP_TYPES = "Gemm", "MatMul"
INTERMEDIATE_OP_TYPES = "Add", "Concat", "LeakyRelu", "MaxPool", "Relu", "Resize"
# The first layers' channels differ too much in range for their outputs to share one scale.
FP32_STEM_FRACTION, MIN_FP32_STEM_LAYER_COUNT = 1 / 8, 3
MIN_QUANTIZED_LINEAR_WEIGHTS = 1 << 20  # smaller layers are output layers, or cheap
# SiLU and Mish are about 0 below this, so the range of their inputs is clipped here.
ACTIVATION_RANGE_MIN = np.float32(-6)
MIN_RECOMMENDED_CALIBRATION_IMAGES = 16


def quantize_model(
    model: Any, feeds: Iterable[Sequence[np.ndarray]], *, for_onnx_runtime: bool
) -> Any:
    """Return the ONNX `model` with QuantizeLinear and DequantizeLinear nodes.

    Args:
        feeds: The model inputs for each calibration image.
        for_onnx_runtime: Also quantize the operators between convolutions, which ONNX Runtime's
            integer kernels require. OpenVINO is faster and more accurate without.
    """
    quantization = import_extra("onnxruntime.quantization", "onnx")
    graph, consumers = model.graph, defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node.op_type)
    nodes = list(_select_nodes_to_quantize(graph, consumers, for_onnx_runtime))
    options: dict[str, Any] = {
        "CalibMovingAverage": True,  # averages the per-image ranges, to resist outliers
        "OpTypesToExcludeOutputQuantization": [*LINEAR_OP_TYPES]
        if for_onnx_runtime
        else [*LINEAR_OP_TYPES, "Conv"],
        "TensorQuantOverrides": {
            node.output[0]: [{"rmin": ACTIVATION_RANGE_MIN}]
            for node in nodes
            if for_onnx_runtime
            and sorted(consumers[node.output[0]]) in (["Mul", "Sigmoid"], ["Mul", "Softplus"])
        },
    }
    names = [entry.name for entry in graph.input]
    arrays = (dict(zip(names, feed, strict=True)) for feed in feeds)
    with tempfile.TemporaryDirectory() as temporary_directory, _suppress_root_logger():
        source, target = (
            Path(temporary_directory, "float.onnx"),
            Path(temporary_directory, "int8.onnx"),
        )
        source.write_bytes(model.SerializeToString())
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(arrays, None)),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # Signed 8-bit weights overflow on CPUs without VNNI, so they get 7 bits. ONNX Runtime's
            # kernels for unsigned weights do not overflow, and can use all 8.
            weight_type=quantization.QuantType["QUInt8" if for_onnx_runtime else "QInt8"],
            reduce_range=not for_onnx_runtime,
            extra_options=options,
        )
        return import_extra("onnx", "onnx").load(target)


def _select_nodes_to_quantize(
    graph: Any, consumers: dict[str, list[str]], for_onnx_runtime: bool
) -> Iterator[Any]:
    """Yield the nodes to quantize. `consumers` maps a tensor name to its consuming op types."""
    weight_counts = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    quantized_tensors: set[str] = set()  # outputs of quantized Conv and intermediate nodes
    conv_names = [node.name for node in graph.node if node.op_type == "Conv"]
    stem_count = max(math.ceil(FP32_STEM_FRACTION * len(conv_names)), MIN_FP32_STEM_LAYER_COUNT)
    # OpenVINO quantizes no convolution outputs, and needs the float32 stem only for depthwise
    # layers: they read one channel each, so no other channel averages out its rounding error.
    has_depthwise_stem = any(
        attribute.name == "group" and attribute.i > 1
        for node in graph.node
        if node.name in conv_names[:stem_count]
        for attribute in node.attribute
    )
    stem = conv_names[:stem_count] if for_onnx_runtime or has_depthwise_stem else []
    for node in graph.node:
        if node.op_type == "Conv":
            is_output_layer = "Transpose" in consumers[node.output[0]]
            is_selected = not is_output_layer and node.name not in stem
        elif node.op_type in LINEAR_OP_TYPES:
            is_selected = weight_counts.get(node.input[1], 0) >= MIN_QUANTIZED_LINEAR_WEIGHTS
        else:
            is_intermediate = (
                node.op_type in INTERMEDIATE_OP_TYPES
                and not quantized_tensors.isdisjoint(node.input)
            )
            is_selected = for_onnx_runtime and is_intermediate
        if is_selected:
            yield node
            if node.op_type not in LINEAR_OP_TYPES:
                quantized_tensors.update(node.output)


@contextmanager
def _suppress_root_logger() -> Iterator[None]:
    """Silence the quantizer, whose root-level log calls would also install a permanent handler."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    root.addFilter(reject_all := logging.Filter("nothing"))
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.removeFilter(reject_all)


def read_calibration_data(
    data: DatasetSource | Sequence[DatasetSource], *, needs_labels: bool
) -> Dataset | list[str]:
    """Return `data` as a dataset. Without annotations, return image paths unless `needs_labels`."""
    try:
        return read_dataset(data)
    except NoLabelsError:
        if needs_labels:
            raise
    paths: list[str] = []
    for source in data if isinstance(data, list | tuple) else [data]:
        if isinstance(source, Dataset):
            paths += get_calibration_paths(source)
        else:
            files = list_files(Path(source).expanduser())  # type: ignore[arg-type]
            paths += [str(file) for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not paths:
        raise DataError(f"dataset.root: expected calibration images; {data} contains none")
    logger.warning("The images have no annotations, so the effect of int8 on mAP is not measured.")
    return paths


def load_calibration_images(
    paths: Sequence[str], preprocessing: Preprocessing, count: int
) -> dict[str, Tensor]:
    """Return a seeded sample of up to `count` of `paths`, mapped to uint8 inputs [1, 3, H, W]."""
    rng, batches = np.random.default_rng(0), dict[str, Tensor]()
    for index in rng.permutation(len(paths)):
        if len(batches) == count:
            break
        try:
            pixels = read_image(paths[index], value_range=preprocessing.value_range)
        except DataError as error:
            logger.warning("Skipped a calibration image: %s", error)
            continue
        if preprocessing.tile:
            windows = compute_tile_windows((pixels.shape[0], pixels.shape[1]), preprocessing.tile)
            x1, y1, x2, y2 = windows[rng.integers(len(windows))]
            pixels = pixels[y1:y2, x1:x2]
        letterbox = preprocessing.compute_letterbox((pixels.shape[0], pixels.shape[1]))
        batches[paths[index]] = pad_and_stack_images([pixels], [letterbox])
    if not batches:
        raise DataError(f"none of the {len(paths):,} calibration images could be decoded")
    if len(batches) < min(count, MIN_RECOMMENDED_CALIBRATION_IMAGES):
        logger.warning(
            "Int8 is calibrated on only %d images; about 100 are recommended.", len(batches)
        )
    return batches


def get_calibration_paths(dataset: Dataset) -> Sequence[str]:
    """Return the image paths of the train split, or else of the first split."""
    return dataset.splits.get("train", next(iter(dataset.splits.values()))).paths
