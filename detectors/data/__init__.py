"""From a dataset to batches: caching, sampling, tiling and augmentation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detectors.datasets.demo import demo_dataset

if TYPE_CHECKING:
    from detectors.data.collate import collate_fn
    from detectors.data.datamodule import DetectionData

__all__ = ["DetectionData", "collate_fn", "demo_dataset"]


def __getattr__(name: str) -> Any:
    # On demand, so that commands that do not train do not wait for Lightning.
    if name == "DetectionData":
        return import_module("detectors.data.datamodule").DetectionData
    if name == "collate_fn":
        return import_module("detectors.data.collate").collate_fn
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
