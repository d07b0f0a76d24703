"""`Teacher`, a trained model that labels images with the classes of the network in training."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from detectors.inference.predictor import Predictor
from detectors.io.frame import Frame
from detectors.io.image import read_image
from detectors.ops.nms import PostprocessConfig
from detectors.preprocessing import MAX_IMAGE_SIZE, Pixels
from detectors.structures import Detections, Size
from detectors.tasks.model_labels import fuse_views
from detectors.weights.checkpoint import TrainedModel
from detectors.weights.transfer import match_classes

MIN_SCORE = 0.05  # below it, a detection is background
CONFIDENT_SCORE = 0.3  # from it, a detection is trained on
ENLARGEMENT = 1.5  # of the second view of an image, relative to the input size


@dataclass
class Teacher:
    """A model that supplies the targets of some of the trained network's classes.

    Attributes:
        class_names: those of the trained network, which `labels` and all results index.
        labels: the classes that it supplies.
        enlarged_size: if set, each image is also seen at this size, and the results are fused.
        threshold: the score from which a detection is trained on.
        cache_size: the number of distinct images whose detections are reused.
    """

    predictor: Predictor
    class_names: Sequence[str]
    labels: Sequence[int]
    enlarged_size: Size | None = None
    threshold: float = CONFIDENT_SCORE
    cache_size: int = 0
    _cache: dict[bytes | str, Detections] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        own_names = self.predictor.class_names
        matches = match_classes(self.class_names, own_names)
        label_by_name = {matches[self.class_names[label]]: label for label in self.labels}
        self._label_map = torch.tensor([label_by_name.get(name, -1) for name in own_names])

    def detect(self, images: Sequence[Pixels | str]) -> list[Detections]:
        """Return the detections of `labels` in arrays or image files, by descending score."""
        keys = [_compute_cache_key(image) for image in images]
        missing = {key: x for key, x in zip(keys, images, strict=True) if key not in self._cache}
        frames = [Frame(None, self._load_pixels(image)) for image in missing.values()]
        sizes = filter(None, [self.predictor.preprocessing.size, self.enlarged_size])
        views = [self._detect_view(frames, size) for size in sizes]
        detections = {}
        for key, *image_views in zip(missing, *views, strict=True):
            detections[key] = fuse_views(image_views)
            if len(self._cache) < self.cache_size:
                self._cache[key] = detections[key]
        return [detections[key] if key in detections else self._cache[key] for key in keys]

    def _detect_view(self, frames: Sequence[Frame], size: Size) -> Iterator[Detections]:
        preprocessing = replace(self.predictor.preprocessing, size=size)
        predictor = replace(self.predictor, preprocessing=preprocessing)
        for result in predictor.run(frames, PostprocessConfig(MIN_SCORE), lambda _: None):
            labels = self._label_map[result.labels]
            yield Detections(result.boxes, result.scores, labels).select(labels >= 0)

    def _load_pixels(self, image: Pixels | str) -> Pixels:
        if not isinstance(image, str):
            return image
        return read_image(image, value_range=self.predictor.preprocessing.value_range)


def compute_enlarged_size(model: TrainedModel) -> Size | None:
    """Return the size of a second view, or None if the input size does not scale the features."""
    network = model.network
    if "image_size" in network.arguments or network.needs_proposals:
        return None
    height, width = (
        math.ceil(ENLARGEMENT * length / network.padding_multiple) * network.padding_multiple
        for length in model.preprocessing.size
    )
    return (height, width) if max(height, width) <= MAX_IMAGE_SIZE else None


def _compute_cache_key(image: Pixels | str) -> bytes | str:
    if isinstance(image, str):
        return image
    return hashlib.sha256(f"{image.shape}".encode() + image.tobytes()).digest()
