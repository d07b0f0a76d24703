"""From annotation files to a `Dataset`: reading, validating, splitting and converting."""

from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.demo import demo_dataset
from detectors.datasets.reader import read_dataset

__all__ = ["Dataset", "Split", "demo_dataset", "read_dataset"]
