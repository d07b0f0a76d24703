"""The checkpoint entry that suffices for prediction. It holds tensors and plain values only."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detectors.datasets.training_images import TrainingImages
from detectors.errors import WeightsError
from detectors.models import DetectionNetwork
from detectors.models.base import WeightsInfo
from detectors.models.registry import NETWORK_REGISTRY, filter_constructor_arguments
from detectors.preprocessing import Preprocessing
from detectors.weights.migrations import migrate_from_version_1, migrate_preprocessing

DETECTOR_ENTRY_KEY = "detector"
FORMAT_VERSION = 2  # since 1: `tile`, `value_range`, and a usable class output with one class


class TrainedModel(NamedTuple):
    """A network with the class names and the preprocessing that it was trained with."""

    network: DetectionNetwork
    class_names: list[str]
    preprocessing: Preprocessing


def serialize_model(model: TrainedModel) -> dict[str, Any]:
    """Return the checkpoint entry for `model`."""
    return {
        "format_version": FORMAT_VERSION,
        "model": model.network.name,
        "arguments": model.network.arguments,
        "class_names": list(model.class_names),
        "preprocessing": model.preprocessing.to_dict(),
        "weights": model.network.state_dict(),
        **({"lacks_statistics": True} if model.network.weights_info.lacks_running_stats else {}),
        **store_training_images(model.network),
    }


def store_training_images(network: DetectionNetwork) -> dict[str, Any]:
    """Return the item of an entry that records the training images, if they are known."""
    record = network.weights_info.training_images
    return {"training_images": record.to_stored()} if record else {}


def read_training_images(entry: Mapping[str, Any]) -> TrainingImages | None:
    """Return the training images recorded in `entry`, or None if there is no record."""
    stored = entry.get("training_images")
    return None if stored is None else TrainingImages.from_stored(stored)


def check_format_version(entry: Mapping[str, Any], path: Path) -> None:
    """Raise `WeightsError` if a newer release wrote `entry`, which was read from `path`."""
    if (version := entry["format_version"]) > FORMAT_VERSION:
        raise WeightsError(
            f"{path} has format_version {version}; expected at most {FORMAT_VERSION}. To load it, "
            "upgrade detectors"
        )


def deserialize_model(entry: Any, path: Path) -> TrainedModel:
    """Build the built-in or registered network that `entry` describes; `path` is for errors."""
    try:
        check_format_version(entry, path)
        if not (network_class := NETWORK_REGISTRY.get(entry["model"])):
            raise WeightsError(
                f"{path} contains the model {entry['model']}, which is not registered. If it "
                "is your own, first import the file that registers it; else upgrade detectors"
            )
        build_network = partial(
            network_class,
            **filter_constructor_arguments(
                network_class, entry["arguments"] | {"pretrained": False}
            ),
        )
        with torch.device("meta"):  # so that invalid arguments cannot exhaust the memory
            _check_shapes(build_network(), entry["weights"], str(path))
        if any(x.nbytes > x.untyped_storage().nbytes() for x in entry["weights"].values()):
            raise ValueError("a tensor has more elements than its storage")
        network = build_network()
        network.load_state_dict(entry["weights"])
        if entry["format_version"] == 1:
            migrate_from_version_1(network)
        class_names = [str(name) for name in entry["class_names"]]
        if len(class_names) != network.num_classes:
            raise ValueError(f"{len(class_names)} names for {network.num_classes} classes")
        preprocessing = migrate_preprocessing(
            Preprocessing.from_dict(entry["preprocessing"]), network
        )
        network.check_image_size(preprocessing.size)
        network.weights_info = WeightsInfo(
            "whole",
            lacks_running_stats=entry.get("lacks_statistics") is True,
            training_images=read_training_images(entry),
        )
    except WeightsError:
        raise
    except Exception as error:  # a constructor can raise anything on damaged arguments
        raise WeightsError(f"{path} is a damaged checkpoint ({error!r:.200})") from error
    return TrainedModel(network, class_names, preprocessing)


def load_state_dict_strict(module: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Load all of `state` into `module`, or nothing; the error names `source` and the key."""
    _check_shapes(module, state, source)
    module.load_state_dict(state)


def _check_shapes(module: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Raise `WeightsError` unless `state` has exactly the keys and shapes of `module`."""
    expected_state = module.state_dict()
    for name in (*expected_state, *state):
        shapes = [
            list(tensors[name].shape) if name in tensors else "absent"
            for tensors in (state, expected_state)
        ]
        if shapes[0] != shapes[1]:
            raise WeightsError(
                f"{source} does not fit the network: {name} is {shapes[0]} in the file and "
                f"{shapes[1]} in the network"
            )
