"""A split that is cached on a GPU, so that no image is decoded or transferred twice."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from detectors.data.loader import BatchDataset
from detectors.data.samplers import BatchIndices
from detectors.ops.padding import pack_targets, pad_boxes
from detectors.structures import Batch


class DeviceCache(Dataset[Batch]):
    """Returns the batches of `source` with their pixels on `device`. It fills on first access.

    `source` must return the same sample on every access, so it may neither crop nor augment.
    """

    def __init__(self, source: BatchDataset, device: torch.device) -> None:
        self._source, image_count = source, len(source)
        size = source.cache.preprocessing.size
        with torch.inference_mode(False):  # it is written both inside and outside validation
            self._images = torch.empty(image_count, *size, 3, dtype=torch.uint8, device=device)
        self._extents = np.empty((image_count, 4), np.float32)
        self._indices = np.empty(image_count, np.int64)
        self._annotations: dict[int, tuple[NDArray[np.float32], NDArray[np.int64]]] = {}

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, request: BatchIndices) -> Batch:
        rows = request.indices
        if missing := [row for row in dict.fromkeys(rows) if row not in self._annotations]:
            self._load_images(missing)
        device_rows = torch.tensor(rows).to(self._images.device, non_blocking=True)
        images = self._images.index_select(0, device_rows).permute(0, 3, 1, 2)
        targets = pack_targets(
            pad_boxes(*zip(*(self._annotations[row] for row in rows), strict=True))
        )
        extents, indices = (torch.from_numpy(x[rows]) for x in (self._extents, self._indices))
        return Batch(images, targets, extents, indices, request.seed)

    def _load_images(self, rows: list[int]) -> None:
        batch = self._source[BatchIndices(rows)]
        self._images[rows] = batch.images.permute(0, 2, 3, 1).to(self._images.device)
        self._extents[rows], self._indices[rows] = (
            batch.content_boxes.numpy(),
            batch.indices.numpy(),
        )
        targets = (part.numpy() for part in batch.targets)
        for row, boxes, labels, valid in zip(rows, *targets, strict=True):
            self._annotations[row] = boxes[valid], labels[valid]
