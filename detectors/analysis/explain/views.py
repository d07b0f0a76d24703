"""Training images and tiles as network inputs, before augmentation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detectors.data.tiles import crop_objects
from detectors.datasets.dataset import Split
from detectors.io.image import read_image
from detectors.ops.padding import pad_boxes, sanitize_padding
from detectors.ops.tiling import Window, compute_tile_windows
from detectors.preprocessing import LetterboxTransform, Preprocessing, pad_and_stack_images
from detectors.structures import Targets


class ImageView(NamedTuple):
    """An image or tile with its boxes, which are available without decoding the image."""

    path: str
    window: Window
    letterbox: LetterboxTransform
    object_indices: NDArray[np.int64]  # into `Split.objects`
    boxes: NDArray[np.float32]  # in input pixels
    labels: NDArray[np.int64]

    def load_padded_image(self, preprocessing: Preprocessing) -> Tensor:
        """Return the letterboxed uint8 image [1, 3, H, W]."""
        x1, y1, x2, y2 = self.window
        pixels = read_image(self.path, value_range=preprocessing.value_range)
        return pad_and_stack_images([pixels[y1:y2, x1:x2]], [self.letterbox])

    def select_box(self, box_index: int) -> "ImageView":
        """Return a copy that has only the box `box_index`."""
        return self._replace(
            object_indices=self.object_indices[[box_index]],
            boxes=self.boxes[[box_index]],
            labels=self.labels[[box_index]],
        )


def build_views(
    split: Split, preprocessing: Preprocessing, image_indices: Iterable[int]
) -> list[ImageView]:
    """Return a view of each image in `image_indices`, or of each tile, that contains a box."""
    views = []
    for index in image_indices:
        size, objects = split.get_image_size(index), split.get_objects(index)
        # Carry each object's index through `crop_objects` in the label field.
        objects["label"] = np.arange(*split.offsets[index : index + 2])
        for window in compute_tile_windows(size, preprocessing.tile or max(size)):
            if len(cropped := crop_objects(objects[~objects["crowd"]], window)):
                x1, y1, x2, y2 = window
                letterbox = preprocessing.compute_letterbox((y2 - y1, x2 - x1))
                indices, boxes = cropped["label"].copy(), letterbox.apply_to_boxes(cropped["box"])
                labels = split.objects["label"][indices]
                views.append(
                    ImageView(split.paths[index], window, letterbox, indices, boxes, labels)
                )
    return views


def sample_evenly(count: int, limit: int) -> list[int]:
    """Return up to `limit` evenly spaced indices below `count`."""
    return np.linspace(0, count, min(count, limit), endpoint=False).astype(int).tolist()


def build_view_targets(views: Sequence[ImageView]) -> Targets:
    """Return the boxes and labels of `views` as one padded batch."""
    boxes = [torch.from_numpy(view.boxes) for view in views]
    return sanitize_padding(pad_boxes(boxes, [torch.from_numpy(view.labels) for view in views]))
