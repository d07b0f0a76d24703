"""Wrap a network with its decoding, and trace it to `torch.export` and ONNX graphs."""

import io
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from detectors.errors import ConfigError
from detectors.export.backends import import_extra
from detectors.export.settings import DEFAULT_OPSET
from detectors.inference.sparse_head import SparseHead, find_indices_above_threshold
from detectors.models import DetectionNetwork
from detectors.models.registry import is_built_in
from detectors.ops.nms import EVAL_POSTPROCESS, PostprocessConfig
from detectors.ops.padding import batched_gather
from detectors.ops.tensor_nms import apply_padded_nms
from detectors.structures import Size, Targets
from detectors.weights.model_zoo import LARGER_BACKBONES, MOBILENET

INPUT_NAMES = "images", "proposals"
TORCHSCRIPT_BACKBONES = {None, MOBILENET, *LARGER_BACKBONES.values()}
MAX_TORCHSCRIPT_OPSET = 20
# High limits, so that with static shapes the priors are folded into constants.
FOLDING_OPTIONS = {"input_size_limit": 1 << 30, "output_size_limit": 1 << 30}


def _prepare_network(network: DetectionNetwork, dtype: torch.dtype) -> DetectionNetwork:
    return network.fuse_for_inference(dtype).cpu().to(memory_format=torch.contiguous_format)


class GraphWithoutNMS(nn.Module):
    """Map float32 RGB [B, 3, H, W] in 0..1 to boxes [B, P, 4] and scores [B, P, C] per prior."""

    output_names = "boxes", "scores"
    score_threshold = 0.0

    def __init__(self, network: DetectionNetwork, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = _prepare_network(network, dtype), dtype

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.decode(self.network(images.to(self.dtype)))


class GraphWithNMS(nn.Module):
    """Map letterboxed uint8 RGB images [B, H, W, 3] to `output_names`, with boxes in input pixels.

    The first three outputs are [B, max_detections, ...] in descending score order, with a score of
    0 for padding. The last two are the NMS inputs, for applying other thresholds; they contain all
    scores above `score_threshold`. A network that needs proposals also takes them as [B, R, 4],
    where a box without area is padding.
    """

    output_names = "boxes", "scores", "labels", "all_boxes", "all_scores"

    def __init__(
        self, network: DetectionNetwork, dtype: torch.dtype, postprocess_config: PostprocessConfig
    ) -> None:
        super().__init__()
        self.network, self.dtype = _prepare_network(network, dtype), dtype
        self.postprocess_config = postprocess_config
        self.score_threshold, self.sparse_head = 0.0, None
        if network.supports_sparse_head and postprocess_config.confidence > 0:
            self.score_threshold = min(postprocess_config.confidence, EVAL_POSTPROCESS.confidence)
            self.sparse_head = SparseHead(self.network, network.fuse_for_inference())

    def forward(self, images: Tensor, proposals: Tensor | None = None) -> tuple[Tensor, ...]:
        # TensorRT takes uint8 only as the input of a cast.
        images = (images.float().permute(0, 3, 1, 2) / 255).to(self.dtype)
        if proposals is not None:
            is_valid = (proposals[..., 2] > proposals[..., 0]) & (
                proposals[..., 3] > proposals[..., 1]
            )
            output = self.network(images, Targets(proposals, is_valid.long(), is_valid))
        elif self.sparse_head:
            output = self.sparse_head(images, self.score_threshold)
        else:
            output = self.network(images)
        all_boxes, all_scores = self.network.decode(output)
        config = self.postprocess_config
        # Filter first, since the argmax over the classes of all rows is slow.
        rows = find_indices_above_threshold(all_scores, config.confidence)
        scores, labels = all_scores.index_select(1, rows).max(-1)
        boxes = all_boxes.index_select(1, rows)
        if boxes.ndim == 4:
            boxes = boxes.gather(2, labels[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
        iou = config.resolve_iou_threshold(self.network.nms_iou)
        thresholds: Tensor | float = config.confidence
        if config.class_confidences:
            thresholds = scores.new_tensor(config.class_confidences)[labels]
        index, kept = apply_padded_nms(
            boxes, scores, scores > thresholds, labels, iou, config.max_detections
        )
        boxes, scores, labels = (batched_gather(x, index) for x in (boxes, scores, labels))
        return boxes * kept[..., None], scores * kept, labels * kept, all_boxes, all_scores


ExportGraph = GraphWithoutNMS | GraphWithNMS


def _build_example_inputs(
    graph: ExportGraph, size: Size, batch_size: int | None, dynamic_size: bool
) -> tuple[tuple[Tensor, ...], list[dict[int, str]]]:
    """Return inputs to trace `graph` with, and for each the names of its dynamic axes by index."""
    # `torch.export` specializes dimensions of size 1, so dynamic ones must be larger.
    min_side = max(128, 2 * graph.network.size_multiple)
    height, width = (max(side, min_side) for side in size) if dynamic_size else size
    batch, batch_axes = batch_size or 2, {} if batch_size else {0: "batch"}
    inputs = [torch.zeros(batch, height, width, 3, dtype=torch.uint8)]
    if isinstance(graph, GraphWithoutNMS):
        inputs = [torch.zeros(batch, 3, height, width)]
    axes = [batch_axes | ({1: "height", 2: "width"} if dynamic_size else {})]
    if graph.network.needs_proposals:
        inputs.append(torch.zeros(batch, 5, 4))
        axes.append(batch_axes | {1: "proposal_count"})
    return tuple(inputs), axes


def trace_graph(
    graph: ExportGraph, size: Size, batch_size: int | None, dynamic_size: bool
) -> ExportedProgram:
    """Trace `graph` with `torch.export`. The batch dimension is dynamic if `batch_size` is None."""
    inputs, axes = _build_example_inputs(graph, size, batch_size, dynamic_size)
    shapes: list[dict[int, Any]] = [dict.fromkeys(x, Dim.DYNAMIC) for x in axes]
    if dynamic_size and (step := graph.network.size_multiple) > 1:
        shapes[0] |= {1: step * Dim("rows", min=1), 2: step * Dim("columns", min=1)}
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(graph.eval(), inputs, dynamic_shapes=shapes, strict=False)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else []:
            node.meta.pop("stack_trace", None)  # contains local file paths
    return program


def supports_torchscript(network: DetectionNetwork) -> bool:
    """Return whether `network` is known to export correctly with the TorchScript tracer.

    That tracer is about ten times as fast as `torch.export`, but knows fewer operators, and records
    a Python branch on a size or a value as a constant, where `torch.export` raises.
    """
    return (
        is_built_in(network)
        and network.arguments.get("backbone") in TORCHSCRIPT_BACKBONES
        and not network.needs_proposals  # R-CNN's adaptive pooling has no translation
    )


class TorchScriptRewrites(TorchFunctionMode):
    """Replaces the calls that the TorchScript exporter translates incorrectly or not at all.

    It rejects `mT`, and takes the traced output shape of `unflatten` for a static one. If
    `has_static_shapes`, sizes are recorded as constants and `flatten` as a reshape, which leaves
    only operators that every runtime supports.
    """

    def __init__(self, has_static_shapes: bool) -> None:
        super().__init__()
        self.has_static_shapes = has_static_shapes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.has_static_shapes and func == Tensor.shape.__get__:  # type: ignore[attr-defined]
            return tuple(map(int, args[0].shape))
        if self.has_static_shapes and func is Tensor.flatten:
            return args[0].reshape(tuple(map(int, func(*args, **(kwargs or {})).shape)))
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-2, -1)
        if func is Tensor.unflatten:
            tensor, dim, sizes = args
            dim %= tensor.ndim
            return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])
        return func(*args, **(kwargs or {}))


def _export_with_torchscript(
    graph: ExportGraph, size: Size, batch_size: int | None, dynamic_size: bool, opset: int
) -> Any:
    """Trace `graph` with the TorchScript tracer, and return it as an `onnx_ir.Model`."""
    size = (1, 1) if dynamic_size else size  # tracing runs the network, so use the smallest input
    inputs, axes = _build_example_inputs(graph, size, batch_size, dynamic_size)
    if graph.network.has_data_dependent_ops:
        import_module("torchvision")  # for RoI pooling; the tracer would record its import
    file = io.BytesIO()
    with TorchScriptRewrites(has_static_shapes=isinstance(graph, GraphWithoutNMS)):
        torch.onnx.export(
            graph.eval(),
            inputs,
            file,  # type: ignore[arg-type]
            dynamo=False,
            input_names=INPUT_NAMES[: len(inputs)],
            output_names=graph.output_names,
            dynamic_axes=dict(zip(INPUT_NAMES, axes, strict=False)),
            opset_version=opset,
            do_constant_folding=False,
        )
    model = import_extra("onnx", "onnx").load_from_string(file.getvalue())
    ir_model = import_extra("onnx_ir", "onnx").from_proto(model)
    _simplify_model(ir_model)
    return ir_model


def _export_with_dynamo(
    graph: ExportGraph, size: Size, batch_size: int | None, dynamic_size: bool, opset: int
) -> Any:
    """Trace `graph` with `torch.export`, and return it as an `onnx_ir.Model`."""
    program = trace_graph(graph, size, batch_size, dynamic_size)
    converted: Any = torch.onnx.export(
        program,
        input_names=INPUT_NAMES[: len(program.graph_signature.user_inputs)],
        output_names=graph.output_names,
        opset_version=opset,
        optimize=False,
        verbose=False,
    )
    import_extra("onnxscript.optimizer", "onnx").optimize(converted.model, **FOLDING_OPTIONS)
    return converted.model


def to_onnx(
    graph: ExportGraph, size: Size, batch_size: int | None, dynamic_size: bool, opset: int
) -> Any:
    """Return `graph` as an optimized ONNX `ModelProto`. See `trace_graph` for the shapes."""
    uses_torchscript = supports_torchscript(graph.network) and opset <= MAX_TORCHSCRIPT_OPSET
    export = _export_with_torchscript if uses_torchscript else _export_with_dynamo
    ir_model = export(graph, size, batch_size, dynamic_size, max(opset, DEFAULT_OPSET))
    model = import_extra("onnx_ir", "onnx").to_proto(ir_model)
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        del part.metadata_props[:]  # PyTorch's source annotations
    if isinstance(graph, GraphWithNMS):
        _declare_output_shapes(model, graph)
    if opset < DEFAULT_OPSET:
        _convert_to_older_opset(model, opset)
    # Runtimes reject an IR version newer than their own, even if none of its features is used.
    model.ir_version = import_extra("onnx", "onnx").helper.find_min_ir_version_for(
        model.opset_import, ignore_unknown=True
    )
    return model


def _simplify_model(ir_model: Any) -> None:
    """Fold constants into initializers, and remove duplicate and unused nodes, in place.

    `onnxscript.optimizer.optimize` also matches rewrite rules, which takes ten times as long, for
    fusions that each runtime applies by itself.
    """
    passes = import_extra("onnx_ir.passes.common", "onnx")
    import_extra("onnxscript.optimizer", "onnx").fold_constants(
        ir_model,
        onnx_shape_inference=True,
        should_fold=lambda node: node.op_type == "ConstantOfShape" or None,  # None: the default
        **FOLDING_OPTIONS,
    )
    for model_pass in (
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    ):
        model_pass(ir_model)


def _declare_output_shapes(model: Any, graph: GraphWithNMS) -> None:
    """Set the output dimensions that shape inference loses after NMS."""
    batch_dim = model.graph.input[0].type.tensor_type.shape.dim[0]
    max_detections, class_count = graph.postprocess_config.max_detections, graph.network.num_classes
    boxes, scores, labels, all_boxes, all_scores = (
        output.type.tensor_type.shape.dim for output in model.graph.output
    )
    for dims in (boxes, scores, labels, all_boxes, all_scores):
        dims[0].CopyFrom(batch_dim)
    boxes[1].dim_value = scores[1].dim_value = labels[1].dim_value = max_detections
    all_boxes[1].dim_param = all_scores[1].dim_param = "candidate_count"
    boxes[2].dim_value = all_boxes[-1].dim_value = 4
    all_scores[2].dim_value = class_count


def extract_conv_padding(graph: Any) -> None:
    """Move the padding of 1 x 1 convolutions into Pad nodes, since OpenCV 4 miscomputes it."""
    onnx = import_extra("onnx", "onnx")
    kernel_sizes = {x.name: x.dims[2:] for x in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        pads: Any = next((x.ints for x in node.attribute if x.name == "pads"), [])
        if node.op_type == "Conv" and any(pads) and kernel_sizes.get(node.input[1]) == [1, 1]:
            pads_name, padded_name = f"{node.name}_pads", f"{node.name}_padded"
            values = [0, 0, *pads[:2], 0, 0, *pads[2:]]
            graph.initializer.append(
                onnx.helper.make_tensor(pads_name, onnx.TensorProto.INT64, [8], values)
            )
            pad = onnx.helper.make_node(
                "Pad", [node.input[0], pads_name], [padded_name], padded_name
            )
            node.input[0], pads[:] = padded_name, [0] * 4
            graph.node.insert(index, pad)


def _convert_to_older_opset(model: Any, opset: int) -> None:
    """Convert `model` from `DEFAULT_OPSET` to `opset` in place.

    ONNX's version converter has no adapters for Split, Pow and other operators that detectors use.
    Between these versions, operators only gained attributes whose defaults keep the old meaning,
    or turned attributes into inputs. The file is checked against PyTorch afterwards.
    """
    onnx = import_extra("onnx", "onnx")
    constants = {x.name: x for x in model.graph.initializer}
    for node in model.graph.node:
        if not onnx.defs.has(node.op_type, opset):
            raise ConfigError(
                f"opset={opset} lacks the operator {node.op_type}; use a higher opset"
            )
        source_schema = onnx.defs.get_schema(node.op_type, DEFAULT_OPSET)
        target_schema = onnx.defs.get_schema(node.op_type, opset)
        attributes = [x for x in node.attribute if x.name in target_schema.attributes]
        inputs = list(node.input)
        for parameter, name in zip(source_schema.inputs, node.input, strict=False):
            if parameter.name in target_schema.attributes and name in constants:
                values = onnx.numpy_helper.to_array(constants[name]).flatten().tolist()
                attributes.append(onnx.helper.make_attribute(parameter.name, values))
                inputs.remove(name)
        if node.op_type == "Resize" and opset < 13:  # its inputs are not optional there
            empty = onnx.helper.make_tensor(f"{node.name}_none", onnx.TensorProto.FLOAT, [0], [])
            model.graph.initializer.append(empty)
            inputs = [name or empty.name for name in inputs]
        del node.attribute[:], node.input[:]
        node.attribute.extend(attributes)
        node.input.extend(inputs)
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", opset))
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        reason = " ".join(str(error).split())[:160]
        raise ConfigError(f"opset={opset} is too low for this model ({reason})") from error
