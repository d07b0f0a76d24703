"""The export settings, their defaults and their validation."""

from collections.abc import Sequence
from dataclasses import dataclass

from detectors.errors import ConfigError, validate_bool_or_auto, validate_choice, validate_int
from detectors.inference.thresholds import (
    Confidence,
    override_class_thresholds,
    resolve_class_thresholds,
)
from detectors.ops.nms import PostprocessConfig

MODEL_FILE_NAMES = {
    "onnx": "model.onnx",
    "openvino": "model.xml",
    "ncnn": "model.ncnn.param",
    "torch": "model.pt2",
}
VALUE_ALIASES = {
    **{"torch.export": "torch", "pt2": "torch"},
    **{"fp32": "32", "float32": "32", "fp16": "16", "float16": "16", "8": "int8"},
}
DEFAULT_OPSET = 18  # the lowest opset that PyTorch's exporter writes
SUPPORTED_OPSETS = range(11, 22)


@dataclass
class ExportSettings:
    """The keywords of `Detector.export`, which are also the settings of `detectors export`.

    Attributes:
        format: "onnx", "openvino", "ncnn" or "torch".
        precision: 32, 16 or "int8".
        nms: Whether the graph includes NMS. False gives static shapes. "auto" is True, except
            for ncnn.
        image_size: The input size; by default the training size.
        batch_size: A static batch size. By default it is dynamic, or 1 without NMS.
        dynamic_size: Whether height and width are dynamic; "auto" is True if the model allows.
        opset: The ONNX opset version.
        confidence, iou, max_detections: The thresholds of the graph's NMS; see `PostprocessConfig`.
            `confidence` can also be thresholds by class name, in a mapping or JSON file.
        plain_nms: Make `Detector` use IoU NMS on the export of a model with DIoU-NMS.
        calibration_images: The maximum number of images for int8 calibration.
    """

    format: str = "onnx"
    precision: str | int = 32
    nms: bool | str = "auto"
    image_size: int | Sequence[int] | None = None
    batch_size: int | None = None
    dynamic_size: bool | str = "auto"
    opset: int = DEFAULT_OPSET
    confidence: Confidence = PostprocessConfig.confidence
    iou: float | None = None
    max_detections: int = PostprocessConfig.max_detections
    plain_nms: bool = False
    calibration_images: int = 128

    def __post_init__(self) -> None:
        self.format = _normalize_value(self.format)
        self.precision = _normalize_value(self.precision)
        validate_choice("format", self.format, MODEL_FILE_NAMES)
        validate_choice("precision", self.precision, ["32", "16", "int8"])
        validate_bool_or_auto("nms", self.nms)
        validate_bool_or_auto("dynamic_size", self.dynamic_size)
        validate_choice("plain_nms", self.plain_nms, [True, False])
        validate_int("opset", self.opset)
        validate_choice("opset", self.opset, SUPPORTED_OPSETS)
        validate_int("batch_size", 1 if self.batch_size is None else self.batch_size)
        validate_int("calibration_images", self.calibration_images)
        if self.nms == "auto":
            self.nms = self.format != "ncnn"
        self._reject_conflicts()
        if not self.nms:
            self.batch_size, self.dynamic_size = self.batch_size or 1, False

    def build_postprocess_config(self, class_names: Sequence[str]) -> PostprocessConfig:
        """Return the thresholds of the graph's NMS for a model with `class_names`."""
        return override_class_thresholds(
            resolve_class_thresholds(self.confidence, None, class_names),
            PostprocessConfig(iou=self.iou, max_detections=self.max_detections),
        )

    def _reject_conflicts(self) -> None:
        """Raise `ConfigError` if two settings are incompatible."""
        if self.format == "ncnn" and self.nms:
            raise ConfigError("nms=true is not supported by format=ncnn; remove nms=")
        if self.format == "ncnn" and self.batch_size not in (None, 1):
            raise ConfigError(f"batch_size must be 1 for format=ncnn; got {self.batch_size}")
        if self.precision == "int8" and self.format not in ("onnx", "openvino"):
            raise ConfigError(f"precision=int8 needs format=onnx or openvino; got {self.format}")
        if self.precision == "int8" and self.opset < 13:
            raise ConfigError(f"precision=int8 needs opset=13 or higher; got {self.opset}")
        if self.opset != DEFAULT_OPSET and self.format != "onnx":
            raise ConfigError(f"opset={self.opset} applies only to format=onnx; got {self.format}")
        if self.nms:
            return
        if self.dynamic_size is True:
            raise ConfigError(
                "dynamic_size=true needs nms=true; a graph without NMS has static shapes"
            )
        for name in ("confidence", "iou", "max_detections"):
            if (value := getattr(self, name)) != getattr(ExportSettings, name):
                raise ConfigError(
                    f"{name}={value} has no effect on a graph without NMS; "
                    f"pass {name}= when predicting"
                )


def _normalize_value(value: object) -> str:
    """Return the canonical spelling of a format or precision, such as "16" for "FP16"."""
    text = str(value).lower()
    return VALUE_ALIASES.get(text, text)
