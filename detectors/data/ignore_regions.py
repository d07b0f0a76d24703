"""Hide crowd and ignore regions from training, for every model."""

import numpy as np
from numpy.typing import ArrayLike

from detectors.datasets.dataset import Objects
from detectors.preprocessing import PADDING_VALUE, Pixels
from detectors.structures import Size

CONTEXT_FRACTION = 0.1  # of a box's side; the mask's edge must not reveal the box's edge


def mask_ignore_regions(
    pixels: Pixels, objects: Objects, image_size: Size, ignore_regions: ArrayLike = ()
) -> Pixels:
    """Return `pixels` with padding in the crowd boxes of `objects` and in `ignore_regions` [K, 4].

    The unannotated objects in those regions are then not trained on as background. Ground-truth
    boxes stay visible, with a margin. Boxes refer to an image of `image_size`, from which `pixels`
    may have been resized. `pixels` is not modified.
    """
    crowd_boxes = objects["box"][objects["crowd"]]
    regions = np.concatenate([crowd_boxes, np.reshape(ignore_regions, (-1, 4))])
    if not len(regions):
        return pixels
    boxes = objects["box"][~objects["crowd"]]
    margins = CONTEXT_FRACTION * (boxes[:, 2:] - boxes[:, :2])
    boxes += np.hstack([-margins, margins])
    scale = np.tile(np.divide(pixels.shape[:2], image_size)[::-1], 2)
    masked = pixels.copy()
    for x1, y1, x2, y2 in (regions * scale).clip(0).round().astype(int):
        masked[y1:y2, x1:x2] = PADDING_VALUE
    for x1, y1, x2, y2 in (boxes * scale).clip(0).round().astype(int):
        masked[y1:y2, x1:x2] = pixels[y1:y2, x1:x2]
    return masked
