"""Class names for weight files that store none."""

import logging
from pathlib import Path

from detectors.errors import WeightsError
from detectors.files import read_text

logger = logging.getLogger(__name__)


def read_class_names(path: Path | None, class_count: int, source: Path) -> list[str]:
    """Read one name per line from `path`, or number the `class_count` classes of `source`."""
    if path is None:
        logger.warning("Classes are numbered, since no names=FILE was given.")
        return [str(label) for label in range(class_count)]
    names = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if len(names) != class_count:
        raise WeightsError(f"{path} has {len(names)} names, but {source} has classes={class_count}")
    return names


def get_coco_category_names() -> list[str]:
    """Return the names of COCO's category ids 1 to 90, with "N/A" for the ten unused ones."""
    from torchvision.models.detection import SSD300_VGG16_Weights  # slow to import

    return list(SSD300_VGG16_Weights.COCO_V1.meta["categories"][1:])
