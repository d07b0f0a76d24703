"""Weights for only the first layers of a network: initial weights that cannot predict."""

from pathlib import Path
from typing import Any, NamedTuple

from detectors.datasets.training_images import TrainingImages
from detectors.errors import WeightsError
from detectors.models import DetectionNetwork
from detectors.models.base import WeightsInfo
from detectors.models.classifier import Classifier
from detectors.weights.checkpoint import (
    FORMAT_VERSION,
    check_format_version,
    load_state_dict_strict,
    read_training_images,
    store_training_images,
)
from detectors.weights.importers.conv_weights import list_conv_layers, load_conv_weights
from detectors.weights.importers.darknet import DARKNET_NETWORK_CLASSES, read_darknet_weights

BACKBONE_ENTRY_KEY = "backbone"


def serialize_backbone(classifier: Classifier) -> dict[str, Any]:
    """Return the checkpoint entry for the backbone of `classifier`."""
    return {
        "format_version": FORMAT_VERSION,
        "model": classifier.arguments["model"],
        "arguments": {key: classifier.arguments[key] for key in ("variant", "backbone")},
        "weights": classifier.backbone.state_dict(),
        **store_training_images(classifier),
    }


class PretrainedBackbone(NamedTuple):
    """The result of `detectors pretrain`. It fits every model with the same backbone."""

    path: Path
    model: str
    arguments: dict[str, Any]
    weights: dict[str, Any]
    training_images: TrainingImages | None

    @classmethod
    def from_entry(cls, entry: Any, path: Path) -> "PretrainedBackbone":
        """Parse the output of `serialize_backbone`, read from `path`."""
        try:
            check_format_version(entry, path)
            arguments, weights = dict(entry["arguments"]), dict(entry["weights"])
            return cls(path, entry["model"], arguments, weights, read_training_images(entry))
        except (KeyError, TypeError, ValueError) as error:
            raise WeightsError(f"{path} is a damaged checkpoint ({error!r})") from error

    def load_into(self, network: DetectionNetwork) -> str:
        """Load the backbone of `network`, and return a description of the loaded layers."""
        source = f"{self.path}, a backbone of {self.model} {self.arguments['variant']},"
        load_state_dict_strict(network.backbone, self.weights, source)
        network.weights_info = WeightsInfo("backbone", training_images=self.training_images)
        return "the backbone"


class PartialDarknetWeights(NamedTuple):
    """The first layers of a Darknet network, as in `darknet53.conv.74`."""

    path: Path

    def load_into(self, network: DetectionNetwork) -> str:
        """Load the first convolutions of `network`, and return a description of them."""
        if not isinstance(network, DARKNET_NETWORK_CLASSES) or network.arguments["backbone"]:
            raise WeightsError(
                f"{self.path} is for model=yolov2, yolov3 or yolov4 with the default backbone"
            )
        model_description = f"model={network.name} model.variant={network.arguments['variant']}"
        conv_layers = list_conv_layers([network.backbone, network.neck])
        conv_weights = read_darknet_weights(
            self.path,
            (
                (f"convolution {number} of {model_description}", x)
                for number, x in enumerate(conv_layers, 1)
            ),
        )
        if not conv_weights:
            raise WeightsError(f"{self.path} contains no layer")
        load_conv_weights(
            conv_layers[: len(conv_weights)], conv_weights, f"{self.path} does not fit"
        )
        network.weights_info = WeightsInfo("backbone")
        return (
            f"the first {len(conv_weights)} of the {len(conv_layers)} convolutions before the head"
        )
