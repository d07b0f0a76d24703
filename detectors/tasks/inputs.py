"""A task's class names and preprocessing, and the conversion of ordinary DataLoader batches."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor

from detectors.data.collate import SampleBatch, build_sample_batch, convert_images
from detectors.data.datamodule import DetectionData
from detectors.errors import ConfigError
from detectors.models import DetectionNetwork
from detectors.preprocessing import Pixels, Preprocessing, parse_image_size

logger = logging.getLogger(__name__)


class TaskInputs:
    """The class names and the preprocessing with which `network` is trained.

    The arguments `class_names` and `image_size` are explicit values. A value that is None is
    taken from the `DetectionData`, a checkpoint or the first batch.
    """

    def __init__(
        self,
        network: DetectionNetwork,
        class_names: Sequence[str] | None,
        image_size: int | Sequence[int] | None,
    ) -> None:
        if class_names is not None and (
            isinstance(class_names, str) or len(class_names) != network.num_classes
        ):
            raise ConfigError(
                f"class_names must be a list of {network.num_classes} names, the network's "
                f"num_classes; got {class_names!r:.200}"
            )
        labels = range(network.num_classes)
        self.class_names = [str(name) for name in (labels if class_names is None else class_names)]
        self.preprocessing: Preprocessing | None = None
        if image_size is not None:
            network.check_image_size(size := parse_image_size(image_size))
            self.preprocessing = Preprocessing(size)
        self._network = network
        self._has_explicit_names = class_names is not None
        self._explicit_preprocessing = self.preprocessing

    def validate_data(self, data: DetectionData) -> None:
        """Raise `ConfigError` if `data` contradicts the network or an explicit value."""
        if data.num_classes != self._network.num_classes:
            raise ConfigError(
                f"the network has {self._network.num_classes} classes and the data "
                f"{data.num_classes}; build it with num_classes=data.num_classes"
            )
        if self._has_explicit_names and self.class_names != data.class_names:
            raise ConfigError(
                f"the task has class_names={self.class_names} and the data {data.class_names}; "
                "they must be equal"
            )
        if (explicit := self._explicit_preprocessing) and explicit.size != data.preprocessing.size:
            raise ConfigError(
                f"the task has image_size={list(explicit.size)} and the data "
                f"{list(data.preprocessing.size)}; they must be equal"
            )
        for size in {data.preprocessing.size, *data.training_sizes}:
            self._network.check_training_input(size, data.batch_size)

    def bind_data(self, data: DetectionData) -> None:
        """Take the class names and the preprocessing of `data`."""
        self.class_names, self.preprocessing = data.class_names, data.preprocessing

    def restore_values(self, class_names: Sequence[str], preprocessing: Preprocessing) -> None:
        """Take the values that a checkpoint stores, except in place of explicit ones."""
        self.preprocessing = self._explicit_preprocessing or replace(preprocessing, trim_to=None)
        if not self._has_explicit_names:
            self.class_names = list(class_names)

    def build_inference_preprocessing(self) -> Preprocessing:
        """Return the preprocessing with which `Detector` runs the trained network."""
        default_size = self._network.arguments.get("image_size") or self._network.default_image_size
        trained_on = self.preprocessing or Preprocessing(parse_image_size(default_size))
        return replace(
            self._network.build_preprocessing(trained_on.size, stretch=trained_on.stretch),
            tile=trained_on.tile,
            value_range=trained_on.value_range,
        )

    def convert_samples(
        self, images: Sequence[Any] | Tensor, targets: Any, trainer: Trainer | None = None
    ) -> SampleBatch:
        """Validate and letterbox `images` and `targets`.

        If the input size is still unknown, this batch decides it, for all ranks of `trainer`.
        """
        pixels = convert_images(images)
        if self.preprocessing is None:
            self.preprocessing = self._infer_preprocessing(pixels, trainer)
        if self.preprocessing.tile:
            raise ConfigError(
                f"these weights were trained with tile={self.preprocessing.tile}, which an "
                "ordinary DataLoader does not support; use DetectionData or Detector"
            )
        is_training = trainer is None or trainer.training
        return build_sample_batch(
            pixels, targets, self.preprocessing, self._network.num_classes, is_training=is_training
        )

    def _infer_preprocessing(
        self, images: Sequence[Pixels], trainer: Trainer | None
    ) -> Preprocessing:
        """Return the input size that the network requires, or else one that suits `images`."""
        max_side = max(max(pixels.shape[:2]) for pixels in images)
        size = self._network.arguments.get("image_size")
        size = parse_image_size(size or self._network.select_base_image_size(max_side))
        if trainer and trainer.state.fn == "fit":
            size = trainer.strategy.broadcast(size)
        logger.info("Samples are letterboxed to image_size=%s, a keyword of the task.", list(size))
        return Preprocessing(size)
