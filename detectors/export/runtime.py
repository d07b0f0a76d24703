"""Load an exported model, and run it with the pre- and post-processing of its checkpoint."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from detectors.errors import ConfigError, DetectorsError, WeightsError
from detectors.export.backends import OPENERS_BY_SUFFIX, RunGraphFn, open_onnx
from detectors.export.providers import CPU_DEVICES
from detectors.export.settings import MODEL_FILE_NAMES
from detectors.inference.predictor import Predictor
from detectors.ops.nms import PostprocessConfig, postprocess_detections
from detectors.preprocessing import (
    Preprocessing,
    parse_image_size,
    validate_image_size,
)
from detectors.structures import Detections, Size, to_numpy
from detectors.weights.download import resolve_existing_file, resolve_local_path
from detectors.weights.migrations import migrate_export_metadata

if TYPE_CHECKING:
    from torch import Tensor


logger = logging.getLogger(__name__)
EXPORT_FORMAT_VERSION = 2


class ExportedNetwork:
    """An exported graph, with the part of the `DetectionNetwork` interface that prediction uses."""

    def __init__(self, run: RunGraphFn, metadata: dict[str, Any]) -> None:
        self.run = run
        self.display_name, self.precision = metadata["model"], metadata["precision"]
        self.nms_iou, self.nms = metadata["nms_iou"], metadata["nms_overlap"]
        self.has_nms = metadata["built_in"] is not None
        self.class_thresholds = (metadata["built_in"] or {}).get("class_thresholds")
        self.score_threshold = metadata["score_floor"]
        self.proposal_count, self.size_multiple = metadata["proposals"], metadata["size_multiple"]
        self.fixed_size = (
            None if self.size_multiple else parse_image_size(metadata["preprocessing"]["size"])
        )
        self.batch_size = metadata["batch_size"]
        self._has_warned = False

    def check_image_size(self, size: Size) -> None:
        """Raise `ConfigError` if the graph does not accept inputs of `size`."""
        if self.fixed_size and size != self.fixed_size:
            raise ConfigError(
                f"image_size must be {list(self.fixed_size)} for this export; got {list(size)}"
            )
        validate_image_size(size, self.size_multiple or 1, "this export")

    def prepare_inputs(self, images: Tensor | np.ndarray) -> list[np.ndarray]:
        """Convert uint8 `images` [B, 3, H, W] to the inputs of the graph."""
        images = to_numpy(images)
        if not self.has_nms:
            return [np.divide(images, 255, dtype=np.float32, order="C")]
        inputs = [np.ascontiguousarray(images.transpose(0, 2, 3, 1))]
        if self.proposal_count:
            import torch

            from detectors.models.rcnn import generate_selective_search_proposals

            tensor = torch.from_numpy(images)
            proposals = generate_selective_search_proposals(tensor, self.proposal_count)
            inputs.append(proposals.boxes.numpy())
        return inputs

    def run_graph(self, images: Tensor | np.ndarray) -> list[np.ndarray]:
        """Return the graph outputs for uint8 `images` [B, 3, H, W], padding a static batch."""
        image_count = len(images)
        if self.batch_size and image_count < self.batch_size:
            images = images[np.arange(self.batch_size).clip(max=image_count - 1)]
        return [output[:image_count] for output in self.run(self.prepare_inputs(images))]

    def detect(self, images: Tensor | np.ndarray, config: PostprocessConfig) -> list[Detections]:
        """Run the graph on uint8 `images` [B, 3, H, W], and apply NMS to its raw outputs."""
        if config.confidence < self.score_threshold and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "confidence=%g is below %g, under which this export drops most boxes. To keep "
                "them, export with confidence=0.",
                config.confidence,
                self.score_threshold,
            )
        config = replace(config, iou=config.resolve_iou_threshold(self.nms_iou))
        # R-CNN's graph warps all regions at once, so it gets one image per call.
        batch_size = self.batch_size or (1 if self.proposal_count else len(images))
        detections = []
        for start in range(0, len(images), batch_size):
            *_, boxes, scores = self.run_graph(images[start : start + batch_size])
            # NumPy reduces short rows slowly, so the few scores above the threshold are indexed.
            above_threshold = np.flatnonzero(scores > config.confidence)
            rows = np.unique(above_threshold // scores.shape[2] % scores.shape[1])
            detections += postprocess_detections(boxes[:, rows], scores[:, rows], config, self.nms)
        return detections


class ExportedModel(NamedTuple):
    """A loaded export: the counterpart of `TrainedModel`."""

    network: ExportedNetwork
    class_names: list[str]
    preprocessing: Preprocessing
    device: str = "cpu"

    def to_predictor(self) -> Predictor:
        """Return a predictor whose backend is the export's runtime."""
        network = self.network
        return Predictor(network.detect, self.preprocessing, self.class_names, network.nms_iou)


def _resolve_model_file(weights: str | Path) -> Path:
    """Return the model file if `weights` is an export directory, or else the path itself."""
    path = resolve_local_path(weights)
    model_files = [path / name for name in MODEL_FILE_NAMES.values() if (path / name).is_file()]
    if not model_files or any(path.glob("*.ckpt")):  # a run directory selects its checkpoint
        return path
    if len(model_files) > 1:
        names = " and ".join(file.name for file in model_files)
        raise ConfigError(f"weights: {path} contains {names}; pass the path of one of them")
    return model_files[0]


def is_export(weights: str | Path) -> bool:
    """Return whether `weights` is an exported model file, or a directory with one."""
    return _resolve_model_file(weights).suffix.lower() in OPENERS_BY_SUFFIX


def load_export(weights: str | Path, device: str = "cpu") -> ExportedModel:
    """Open the exported model file or directory `weights` in its runtime, on `device`."""
    path = resolve_existing_file(_resolve_model_file(weights), "weights")
    open_file = OPENERS_BY_SUFFIX[path.suffix.lower()]
    if open_file is open_onnx:
        open_file = partial(open_onnx, device=device)
    elif device not in CPU_DEVICES:
        raise ConfigError(f"device={device} needs an ONNX export; {path.name} runs on the CPU")
    try:
        run, metadata_json = open_file(path)
        metadata = migrate_export_metadata(json.loads(metadata_json))
        if metadata["format_version"] > EXPORT_FORMAT_VERSION:
            raise WeightsError(
                f"{path} has format version {metadata['format_version']}; expected at most "
                f"{EXPORT_FORMAT_VERSION}. Upgrade detectors."
            )
        preprocessing = Preprocessing.from_dict(metadata["preprocessing"])
        return ExportedModel(
            ExportedNetwork(run, metadata), list(metadata["class_names"]), preprocessing, device
        )
    except DetectorsError:
        raise
    except Exception as error:  # each runtime raises its own exception types
        reason = " ".join(str(error).split())[:200]
        raise WeightsError(
            f"{path} is corrupt, or was not written by `detectors export` ({reason})"
        ) from error
