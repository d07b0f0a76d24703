"""Train, evaluate and run the classic object detectors on your own annotated images."""

from typing import TYPE_CHECKING

from detectors.errors import DetectorsError
from detectors.lazy_exports import build_lazy_getattr

if TYPE_CHECKING:
    from detectors.analysis.anchors import anchors as anchors
    from detectors.analysis.audit.api import audit as audit
    from detectors.analysis.compare import compare as compare
    from detectors.analysis.explain.api import explain as explain
    from detectors.analysis.inspect import inspect as inspect
    from detectors.config.plan import Plan as Plan
    from detectors.datasets.convert import convert as convert
    from detectors.datasets.dataset import Dataset as Dataset
    from detectors.datasets.reader import read_dataset as read_dataset
    from detectors.detector import Detector as Detector
    from detectors.engine.train import Run as Run
    from detectors.engine.train import pretrain as pretrain
    from detectors.engine.train import train as train
    from detectors.inference.counting import ObjectCounter as ObjectCounter
    from detectors.inference.tracker import Tracker as Tracker
    from detectors.models.registry import register as register

__version__ = "0.3.0"

# Imported lazily, so that `detectors --help` does not import torch.
_MODULE_BY_EXPORT = {
    "Dataset": "datasets.dataset",
    "Detector": "detector",
    "ObjectCounter": "inference.counting",
    "Plan": "config.plan",
    "Run": "engine.train",
    "Tracker": "inference.tracker",
    "anchors": "analysis.anchors",
    "audit": "analysis.audit.api",
    "compare": "analysis.compare",
    "convert": "datasets.convert",
    "explain": "analysis.explain.api",
    "inspect": "analysis.inspect",
    "pretrain": "engine.train",
    "read_dataset": "datasets.reader",
    "register": "models.registry",
    "train": "engine.train",
}
__all__ = ["DetectorsError", *_MODULE_BY_EXPORT]
__getattr__ = build_lazy_getattr(__name__, _MODULE_BY_EXPORT)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
