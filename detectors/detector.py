"""`Detector`, the public facade over prediction, evaluation and export.

Each method imports what only it needs, so that predicting with an export does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detectors.errors import ConfigError, validate_int, validate_range
from detectors.export.backends import import_extra
from detectors.export.runtime import ExportedModel, ExportedNetwork, is_export, load_export
from detectors.export.settings import ExportSettings
from detectors.inference.job import predict_to_directory
from detectors.inference.journal import get_file_signature
from detectors.inference.predictor import Predictor
from detectors.inference.result import Result
from detectors.inference.stream import StreamConfig, collect_results, stream_results
from detectors.inference.summary import PredictionSummary
from detectors.inference.thresholds import Confidence
from detectors.inference.writers import WriterConfig
from detectors.io.frame import ErrorCallback
from detectors.io.sources import Source
from detectors.keywords import (
    Parameters,
    Returned,
    build_from_keywords,
    expand_keywords,
    validate_keywords,
)
from detectors.ops.tiling import DEFAULT_TILE_OVERLAP
from detectors.preprocessing import parse_image_size
from detectors.serving.settings import ServerLimits
from detectors.system import configure_malloc

if TYPE_CHECKING:
    import torch
    from fastapi import FastAPI

    from detectors.datasets.dataset import Dataset
    from detectors.datasets.reader import DatasetSource
    from detectors.datasets.torch_dataset import TorchData
    from detectors.datasets.training_images import TrainingImages
    from detectors.evaluation.scores import Scores
    from detectors.models import DetectionNetwork
    from detectors.weights import TrainedModel


MIN_TILE_SIZE = 32
LOAD_KEYWORDS = "weights", "cfg", "names", "image_size", "device", "precision", "replay"


def _validate_method_keywords(
    method: Callable[Parameters, Returned],
) -> Callable[Parameters, Returned]:
    """Apply `validate_keywords`, with a hint for the keywords that only `Detector.load` takes."""
    return validate_keywords(method, dict.fromkeys(LOAD_KEYWORDS, "Pass it to Detector.load()."))


class Detector:
    """A trained model that predicts, evaluates and exports.

    Args:
        model: The model. Its network is copied, so the original can continue training.
        image_size: The input size, one side or (height, width). Defaults to the training size.
        device: "auto" selects a CUDA device if there is one, and the CPU for an exported model.
            An ONNX export also takes "cuda" and "tensorrt".
        precision: "32", "bf16", "16", or "auto" for the fastest on `device`. An exported model
            runs in the precision that it was exported in.
        replay: On a CUDA device, run recurring input shapes as CUDA graphs.
    """

    model: TrainedModel | ExportedModel  # fused, in float32 and on the CPU
    weights: Path | None = None  # the file that `load` read

    def __init__(
        self,
        model: TrainedModel | ExportedModel,
        *,
        image_size: int | Sequence[int] | None = None,
        device: str | torch.device = "auto",
        precision: str | int = "auto",
        replay: bool = True,
    ) -> None:
        self._precision = str(precision)
        self.class_names, self.preprocessing = model.class_names, model.preprocessing
        if image_size is not None:
            self.preprocessing = replace(model.preprocessing, size=parse_image_size(image_size))
        model.network.check_image_size(self.preprocessing.size)
        if isinstance(model, ExportedModel):
            self._device_name = _resolve_export_device(model, str(device), str(precision))
            self.model = model._replace(preprocessing=self.preprocessing)
            self._predictor = self.model.to_predictor()
        else:
            from detectors.hardware import DTYPES, choose_device, choose_precision
            from detectors.weights import TrainedModel

            self._device_name = str(choose_device(device))
            dtype = DTYPES[choose_precision(self.device, precision)]
            fused_network = model.network.fuse_for_inference().cpu()
            self.model = TrainedModel(fused_network, self.class_names, self.preprocessing)
            self._predictor = Predictor.from_model(
                self.model, device=self.device, dtype=dtype, replay=replay
            )
        configure_malloc()

    @classmethod
    @validate_keywords
    def load(
        cls,
        weights: str | Path,
        *,
        cfg: str | Path | None = None,
        names: str | Path | None = None,
        image_size: int | Sequence[int] | None = None,
        device: str | torch.device = "auto",
        precision: str | int = "auto",
        replay: bool = True,
    ) -> Detector:
        """Load a checkpoint, an export, an official `.pt` file or Darknet `.weights`.

        `cfg` and `names` are Darknet's network and class name files. See `Detector` for the rest.
        """
        model: TrainedModel | ExportedModel
        if is_export(weights):
            model = load_export(weights, str(device))
        else:
            from detectors.weights import load_weights

            model = load_weights(weights, cfg=cfg, names=names)
        detector = cls(
            model, image_size=image_size, device=device, precision=precision, replay=replay
        )
        if (path := Path(weights).expanduser()).exists():
            detector.weights = path.absolute()
        return detector

    @property
    def device(self) -> torch.device:
        """The device that the model runs on."""
        import torch

        return torch.device(self._device_name)

    @property
    def network(self) -> DetectionNetwork | ExportedNetwork:
        """The network of `model`."""
        return self.model.network

    def __repr__(self) -> str:
        height, width = self.preprocessing.size
        return (
            f"<Detector {self.network.display_name}: {len(self.class_names)} classes, "
            f"{width} x {height} pixels, on {self._device_name}>"
        )

    @_validate_method_keywords
    @expand_keywords(StreamConfig)
    def stream(
        self, source: Source, *, on_error: ErrorCallback | None = None, **options: Any
    ) -> Iterator[Result]:
        """Yield a result for each image or video frame, in order and in constant memory.

        Args:
            source: A file, directory, glob, URL, camera index, PIL image, RGB array or tensor, or
                an iterable of those.
            on_error: Called with each read error. By default, an error is raised if `source` is a
                single file, and logged for a file in a directory or for a damaged frame.
            options: The fields of `StreamConfig`, such as `confidence` and `track`.
        """
        predictor, config = self._configure_stream(options)
        return stream_results(predictor, source, config, on_error)

    @_validate_method_keywords
    @expand_keywords(StreamConfig)
    def predict(
        self, source: Source, *, on_error: ErrorCallback | None = None, **options: Any
    ) -> list[Result]:
        """Return the results of `stream` as a list. The pixels of files are not kept in memory."""
        predictor, config = self._configure_stream(options)
        return collect_results(predictor, source, config, on_error)

    @_validate_method_keywords
    @expand_keywords(StreamConfig, WriterConfig)
    def predict_to(
        self, output: str | Path | None, source: str | Path | int, **options: Any
    ) -> PredictionSummary:
        """Predict on `source` and write the files of `detectors predict` to the directory `output`.

        `options` are the fields of `StreamConfig` and `WriterConfig`.
        """
        writer_config = build_from_keywords(WriterConfig, options)
        if writer_config.is_counting and not options.setdefault("track", True):
            raise ConfigError("lines and zones count tracks; remove track=false")
        predictor, config = self._configure_stream(options)
        fingerprint = self._compute_fingerprint()
        return predict_to_directory(predictor, source, output, config, writer_config, fingerprint)

    @_validate_method_keywords
    @expand_keywords(StreamConfig, ServerLimits)
    def build_app(self, **options: Any) -> FastAPI:
        """Return the ASGI application of `detectors serve`. It needs the `serve` extra.

        `options` are the fields of `StreamConfig` that apply to one image, and of `ServerLimits`.
        """
        predictor, config = self._configure_stream(options)
        limits = build_from_keywords(ServerLimits, options)
        server = import_extra("detectors.serving.app", "serve")
        return server.build_app(predictor, self.network.display_name, config, limits)

    def _compute_fingerprint(self) -> object:
        """Return a value that changes with the weights or the precision."""
        if self.weights or isinstance(self.model, ExportedModel):
            return self._precision, self.weights and get_file_signature(self.weights)
        tensors = self.model.network.state_dict().values()
        return self._precision, str(sum(x.double().sum().item() for x in tensors))

    def _configure_stream(self, options: Mapping[str, Any]) -> tuple[Predictor, StreamConfig]:
        if isinstance(self.network, ExportedNetwork) and self.network.class_thresholds:
            options = {"confidence": self.network.class_thresholds, **options}
        config = build_from_keywords(StreamConfig, options)
        predictor = self.build_predictor(
            tile=config.tile, overlap=config.overlap, batch_size=config.batch_size
        )
        return predictor, config

    @_validate_method_keywords
    def evaluate(
        self,
        data: DatasetSource | Sequence[DatasetSource] | TorchData,
        split: str | None = None,
        *,
        class_names: Sequence[str] | None = None,
        confidence: Confidence | None = None,
        iou: float | None = None,
        agnostic: bool = False,
        max_detections: int | None = None,
        min_precision: float | None = None,
        min_recall: float | None = None,
        tile: int | None = None,
        overlap: float = DEFAULT_TILE_OVERLAP,
        batch_size: int | None = None,
    ) -> Scores:
        """Compute AP, precision and recall on `data`. See `evaluate_predictor` for the options.

        Args:
            data: What `read_dataset` takes or returns, a torch dataset of `(image, target)`
                samples, or a dict of torch datasets by split name.
            class_names: The name of each label of a torch dataset. Defaults to the model's.
            min_precision, min_recall: Select each class's threshold to reach this value, instead
                of the best F1. A note names the classes that do not reach it.
            tile, overlap, batch_size: See `build_predictor`.
        """
        from detectors.datasets.dataset import SPLITS
        from detectors.datasets.reader import read_dataset
        from detectors.datasets.torch_dataset import (
            is_torch_data,
            read_torch_datasets,
            resolve_torch_data,
        )
        from detectors.evaluation.evaluator import evaluate_predictor
        from detectors.evaluation.threshold_selection import Requirement

        requirement = Requirement.from_keywords(min_precision, min_recall)
        if is_torch_data(data):
            class_names = self.class_names if class_names is None else class_names
            default_split = "train" if split == "all" else split if split in SPLITS else "val"
            dataset = read_torch_datasets(data, class_names, default_split)
        else:
            dataset = read_dataset(resolve_torch_data(data, class_names))
        return evaluate_predictor(
            self.build_predictor(tile=tile, overlap=overlap, batch_size=batch_size),
            dataset,
            split,
            model_name=str(self.weights or self.network.display_name),
            training_images=self.resolve_training_images(dataset),
            confidence=confidence,
            iou=iou,
            agnostic=agnostic,
            max_detections=max_detections,
            requirement=requirement,
        )

    @_validate_method_keywords
    def export(
        self,
        folder: str | Path,
        format: str = ExportSettings.format,
        *,
        data: DatasetSource | Sequence[DatasetSource] | None = None,
        precision: str | int = ExportSettings.precision,
        nms: bool | str = "auto",
        image_size: int | Sequence[int] | None = None,
        batch_size: int | None = None,
        dynamic_size: bool | str = "auto",
        opset: int = ExportSettings.opset,
        confidence: Confidence = ExportSettings.confidence,
        iou: float | None = None,
        max_detections: int = ExportSettings.max_detections,
        plain_nms: bool = False,
        calibration_images: int = ExportSettings.calibration_images,
    ) -> Path:
        """Export the model to the directory `folder`, and return the path of the model file.

        See `export_model` for `data`, and `ExportSettings` for the rest.
        """
        from detectors.export.exporter import export_model

        settings = ExportSettings(
            format=format,
            precision=precision,
            nms=nms,
            image_size=image_size,
            batch_size=batch_size,
            dynamic_size=dynamic_size,
            opset=opset,
            confidence=confidence,
            iou=iou,
            max_detections=max_detections,
            plain_nms=plain_nms,
            calibration_images=calibration_images,
        )
        return export_model(self.model, folder, settings, data=data, weights=self.weights)

    def build_predictor(
        self,
        *,
        tile: int | None = None,
        overlap: float = DEFAULT_TILE_OVERLAP,
        batch_size: int | None = None,
    ) -> Predictor:
        """Return a `Predictor` that shares this detector's backend.

        Args:
            tile: The tile side, in pixels of the original image. Defaults to the tile size of
                training; `False` disables tiling.
            overlap: The fraction of a tile that overlaps the next one.
            batch_size: Defaults to 32 on a CUDA device and to 8 elsewhere.
        """
        preprocessing = self.preprocessing
        if tile is not None:
            validate_int("tile", tile or MIN_TILE_SIZE, minimum=MIN_TILE_SIZE)
            preprocessing = replace(preprocessing, tile=tile or None)
        validate_range("overlap", overlap, 0.05, 0.9)
        if batch_size is None:
            batch_size = self._predictor.batch_size
        validate_int("batch_size", batch_size)
        return replace(
            self._predictor, preprocessing=preprocessing, overlap=overlap, batch_size=batch_size
        )

    def resolve_training_images(self, dataset: Dataset | None = None) -> TrainingImages | None:
        """Return the record of the images that the weights were trained on; None if unknown."""
        from detectors.datasets.provenance import resolve_training_images

        network = self.network
        is_exported = isinstance(network, ExportedNetwork)
        stored = None if is_exported else network.weights_info.training_images  # type: ignore[union-attr]
        return resolve_training_images(stored, self.weights, dataset)


def _resolve_export_device(model: ExportedModel, device: str, precision: str) -> str:
    """Return the device that `model` was opened on, after checking `device` and `precision`."""
    if precision not in ("auto", "32", "32-true"):
        raise ConfigError(
            f"an exported model runs in the precision that it was exported in; got "
            f"precision={precision}. Set it to auto."
        )
    opened_device = "cpu" if model.device == "auto" else model.device
    if device not in ("auto", opened_device):
        raise ConfigError(f"the export was opened on {opened_device}; got device={device}")
    return opened_device.replace("tensorrt", "cuda")
