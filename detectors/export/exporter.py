"""Export a trained model, verify the file against PyTorch, and measure the change in mAP."""

import json
import logging
import math
import shutil
import tempfile
import warnings
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detectors.datasets.dataset import Dataset
from detectors.datasets.holdout import NoUnseenImagesError
from detectors.datasets.provenance import resolve_training_images
from detectors.datasets.reader import DatasetSource
from detectors.datasets.training_images import (
    SIDECAR_SUFFIX,
    TrainingImages,
    count_trained_images,
    save_sidecar,
)
from detectors.errors import ConfigError
from detectors.evaluation.coco import Metrics, compute_coco_metrics
from detectors.evaluation.evaluator import predict_split
from detectors.evaluation.splits import SplitSelection, describe_choice, select_split
from detectors.export import backends
from detectors.export.backends import import_extra
from detectors.export.graph import (
    ExportGraph,
    GraphWithNMS,
    GraphWithoutNMS,
    extract_conv_padding,
    to_onnx,
    trace_graph,
)
from detectors.export.quantization import (
    get_calibration_paths,
    load_calibration_images,
    quantize_model,
    read_calibration_data,
)
from detectors.export.runtime import (
    EXPORT_FORMAT_VERSION,
    ExportedModel,
    ExportedNetwork,
    load_export,
)
from detectors.export.settings import MODEL_FILE_NAMES, ExportSettings
from detectors.export.verification import verify_export
from detectors.files import resolve_output_directory, translate_write_errors
from detectors.inference.predictor import Predictor
from detectors.inference.thresholds import resolve_class_thresholds
from detectors.output import OutputDirectory, find_legacy_files
from detectors.preprocessing import parse_image_size
from detectors.system import pause_garbage_collection
from detectors.visualization.console import console
from detectors.weights import TrainedModel

logger = logging.getLogger(__name__)
EXPORT_SETTING_NAMES = [field.name for field in fields(ExportSettings)]
MAX_AP_DROP = 0.01
REQUIRED_MODULES = {
    "onnx": ["onnxscript", "onnxruntime"],
    "openvino": ["onnxscript", "onnxruntime", "openvino"],
    "ncnn": ["onnxscript", "pnnx", "ncnn"],
    "torch": [],
}
VERIFICATION_IMAGE_COUNT = 8
METADATA_SIGNATURE = b"nms_overlap"


def export_model(
    model: TrainedModel | ExportedModel,
    output_directory: str | Path | None,
    settings: ExportSettings,
    *,
    data: DatasetSource | Sequence[DatasetSource] | None = None,
    weights: Path | None = None,
) -> Path:
    """Export `model` to `output_directory`, and return the path of the model file.

    Args:
        data: The images for int8 calibration. If they are annotated, the mAP before and after
            the export is printed, in any precision.
        weights: The path of the checkpoint, beside which older runs list their training images.
    """
    if isinstance(model, ExportedModel):
        raise ConfigError("weights must be a checkpoint; got a model that is already exported")
    directory = resolve_output_directory(output_directory, "export")
    open_export_directory(directory, settings.format)  # fail before the calibration
    is_int8 = settings.precision == "int8"
    if is_int8 and data is None:
        raise ConfigError(
            "precision=int8 needs calibration images; add dataset.root=DIRECTORY (in Python, "
            "data=). Annotations are optional."
        )
    model = prepare_model_for_export(model, settings)
    images = None if data is None else read_calibration_data(data, needs_labels=not is_int8)
    dataset = images if isinstance(images, Dataset) else None
    training_images = resolve_training_images(
        model.network.weights_info.training_images, weights, dataset
    )
    model.network.update_weights_info(training_images=training_images)
    selection = None
    if dataset:
        try:
            selection = select_split(dataset, None, training_images)
        except NoUnseenImagesError:  # a drop in mAP shows on training images too
            selection = select_split(dataset, "train", training_images)
        images = selection.dataset  # its train split excludes a generated val split
    batches_by_path = {}
    if images and is_int8:
        paths = get_calibration_paths(images) if isinstance(images, Dataset) else images
        image_count = settings.calibration_images
        if selection and not set(paths).isdisjoint(selection.split.paths):
            image_count = min(image_count, math.ceil(len(selection.split) / 2))
        batches_by_path = load_calibration_images(paths, model.preprocessing, image_count)
        console.print(f"Calibrating int8 on {len(batches_by_path):,} images")
    if selection:
        selection = _exclude_calibration_images(selection, batches_by_path, training_images)
    with console.status(f"Exporting {model.network.display_name}"):
        path = write_export(model, directory, settings, list(batches_by_path.values()))
    if selection:
        for note in describe_choice(selection, training_images):
            console.print(note)
        before = _evaluate_predictor(Predictor.from_model(model), selection)
        after = _evaluate_predictor(load_export(path).to_predictor(), selection)
        _report_ap_change(before, after, selection)
    return path


def _exclude_calibration_images(
    selection: SplitSelection,
    calibration_paths: Collection[str],
    training_images: TrainingImages | None,
) -> SplitSelection | None:
    """Remove `calibration_paths` from the evaluated images. Return None if no image remains."""
    is_calibration = np.array([path in calibration_paths for path in selection.split.paths])
    if not is_calibration.any():
        return selection
    if is_calibration.all():
        logger.warning("All images were used for calibration, so mAP is not measured.")
        return None
    split = selection.split.select_images(~is_calibration)
    return selection._replace(
        split=split,
        note=f"Excluded the {is_calibration.sum():,} calibration images from the evaluation. "
        "Without a separate split, at most half of the images are used for calibration.",
        trained_count=count_trained_images(training_images, split.paths),
    )


def _evaluate_predictor(predictor: Predictor, selection: SplitSelection) -> Metrics:
    names = selection.dataset.class_names
    return compute_coco_metrics(
        selection.split, names, predict_split(predictor, selection.split, names)
    )


def _report_ap_change(before: Metrics, after: Metrics, selection: SplitSelection) -> None:
    console.print(
        f"mAP on {len(selection.split):,} {selection.name} images: {before.ap:.3f} before, "
        f"{after.ap:.3f} after (mAP50: {before.ap50:.3f} before, {after.ap50:.3f} after)"
    )
    if (ap_drop := before.ap - after.ap) > MAX_AP_DROP:
        logger.warning(
            "The export lowers mAP by %.3f. On few images this may be noise; otherwise use "
            "precision=16, which halves the file with almost no change in mAP.",
            ap_drop,
        )


def prepare_model_for_export(model: TrainedModel, settings: ExportSettings) -> TrainedModel:
    """Return a fused CPU copy of `model` with the preprocessing and NMS of the export.

    Raises:
        ConfigError: If the model does not support `settings`.
    """
    network, preprocessing = model.network.fuse_for_inference().cpu(), model.preprocessing
    if settings.image_size is not None:
        preprocessing = replace(preprocessing, size=parse_image_size(settings.image_size))
    network.check_image_size(preprocessing.size)
    settings.build_postprocess_config(model.class_names)  # fail before the calibration
    if settings.dynamic_size is True and not preprocessing.trim_to:
        raise ConfigError(
            f"dynamic_size=true is not supported by this {network.name} model, which has a fixed "
            "input size; only its batch size can be dynamic"
        )
    if not settings.dynamic_size:
        preprocessing = replace(preprocessing, trim_to=None)
    if not settings.nms and network.has_data_dependent_ops:
        raise ConfigError(
            f"{network.name} cannot be exported without NMS, since it runs NMS or selective search "
            "between its stages; use format=onnx or openvino, without nms=false"
        )
    if settings.plain_nms:
        network.nms = "iou"
    if settings.nms and network.nms != "iou":
        logger.warning(
            "The exported graph uses IoU NMS, since no runtime supports DIoU-NMS. This package "
            "still applies DIoU-NMS when it runs the file, unless you set plain_nms=true."
        )
    with pause_garbage_collection():
        for module in REQUIRED_MODULES[settings.format]:
            import_extra(module, settings.format)
    return model._replace(network=network, preprocessing=preprocessing)


def open_export_directory(path: Path, export_format: str) -> OutputDirectory:
    """Return the output directory for one format. Exports in other formats are left as they are."""
    model_file = Path(MODEL_FILE_NAMES[export_format])
    metadata_name = backends.get_metadata_path(model_file).name
    # The metadata is inside the model file, except for ncnn.
    model_signature = (
        metadata_name if export_format == "ncnn" else model_file.name,
        METADATA_SIGNATURE,
    )
    signatures = {
        model_file.name: model_signature,
        metadata_name: (metadata_name, METADATA_SIGNATURE),
    }
    if export_format in ("openvino", "ncnn"):
        signatures[model_file.with_suffix(".bin").name] = model_signature
    names = [*signatures, model_file.name + SIDECAR_SUFFIX]
    return OutputDirectory(path, "export", names, adopted_names=find_legacy_files(path, signatures))


def write_export(
    model: TrainedModel,
    directory: Path,
    settings: ExportSettings,
    calibration_batches: Sequence[Tensor] = (),
) -> Path:
    """Write and verify the result of `prepare_model_for_export`; return the model file's path.

    `calibration_batches`, each uint8 [1, 3, H, W], are required for int8.
    """
    output_directory = open_export_directory(directory, settings.format)
    # A runtime can keep the verified file open, which would block its rename on Windows.
    with (
        output_directory.replace_outputs() as staging_directory,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory,
        warnings.catch_warnings(action="ignore"),
    ):
        for name in ("torch.onnx", "onnxscript", "onnx_ir"):
            logging.getLogger(name).setLevel(logging.ERROR)
        path = Path(temporary_directory, MODEL_FILE_NAMES[settings.format])
        with translate_write_errors(Path(temporary_directory), "TMPDIR"):
            _write_model_file(model, path, settings, calibration_batches)
            save_sidecar(model.network.weights_info.training_images, path)
        verify_export(
            load_export(path),
            model.network,
            settings.build_postprocess_config(model.class_names),
            calibration_batches[:VERIFICATION_IMAGE_COUNT],
        )
        for file in filter(Path.is_file, Path(temporary_directory).iterdir()):
            shutil.copyfile(file, staging_directory / file.name)
    return directory / path.name


def _write_model_file(
    model: TrainedModel, path: Path, settings: ExportSettings, calibration_batches: Sequence[Tensor]
) -> None:
    # OpenVINO and ncnn round the weights themselves, and choose each device's arithmetic.
    half = settings.precision == "16"
    dtype = torch.float16 if half and settings.format in ("onnx", "torch") else torch.float32
    graph: ExportGraph = (
        GraphWithNMS(model.network, dtype, settings.build_postprocess_config(model.class_names))
        if settings.nms
        else GraphWithoutNMS(model.network, dtype)
    )
    metadata = _build_metadata(model, settings, graph.score_threshold)
    metadata_json = json.dumps(metadata)
    if not settings.nms:
        backends.get_metadata_path(path).write_text(metadata_json)
    preprocessing = model.preprocessing
    shapes = preprocessing.size, settings.batch_size, bool(preprocessing.trim_to)
    if settings.format == "torch":
        backends.write_torch(trace_graph(graph, *shapes), path, metadata_json)
        return
    with pause_garbage_collection():
        onnx_model = to_onnx(graph, *shapes, settings.opset)
    if settings.format == "onnx":
        extract_conv_padding(onnx_model.graph)
    if settings.precision == "int8":
        prepare_inputs = ExportedNetwork(list, metadata).prepare_inputs
        batches = (
            batch.expand(settings.batch_size or 1, -1, -1, -1) for batch in calibration_batches
        )
        onnx_model = quantize_model(
            onnx_model,
            map(prepare_inputs, batches),
            for_onnx_runtime=settings.format == "onnx",
        )
    if settings.format == "onnx":
        backends.write_onnx(onnx_model, path, metadata_json)
    elif settings.format == "openvino":
        backends.write_openvino(onnx_model, path, metadata_json, half=half)
    else:
        backends.write_ncnn(onnx_model, path, half=half)


def _build_metadata(
    model: TrainedModel, settings: ExportSettings, score_threshold: float
) -> dict[str, Any]:
    """Return the metadata that is stored with the graph, and that `load_export` reads."""
    network, config = model.network, settings.build_postprocess_config(model.class_names)
    thresholds = resolve_class_thresholds(settings.confidence, None, model.class_names)
    is_per_class = not isinstance(settings.confidence, Real)
    built_in = {
        "confidence": config.confidence,
        "class_thresholds": (
            dict(zip(model.class_names, thresholds, strict=True)) if is_per_class else None
        ),
        "iou": config.resolve_iou_threshold(network.nms_iou),
        "max_detections": config.max_detections,
    }
    return {
        "format_version": EXPORT_FORMAT_VERSION,
        "model": network.display_name,
        "class_names": model.class_names,
        "preprocessing": model.preprocessing.to_dict(),
        "precision": settings.precision,
        "batch_size": settings.batch_size,
        "size_multiple": network.size_multiple if model.preprocessing.trim_to else None,
        "proposals": network.proposal_count,
        "nms_iou": network.nms_iou,
        "nms_overlap": network.nms,
        "score_floor": score_threshold,
        "built_in": built_in if settings.nms else None,
    }
