"""Small torch datasets, importable by spawned processes."""

import os
import random

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

CLASS_NAMES = ["red", "green"]


def draw_sample(index):
    """Return a smooth gray image, whose size depends on `index`, with one pure-color rectangle."""
    rng, label = np.random.default_rng(index), index % 2
    background = Image.fromarray(rng.integers(60, 160, (6, 6), np.uint8))
    pixels = np.array(background.resize((64, 48 + index % 3 * 8), Image.BICUBIC).convert("RGB"))
    x, y = rng.integers(0, 24, 2).tolist()
    pixels[y : y + 20, x : x + 16] = (255, 0, 0) if label == 0 else (0, 255, 0)
    return pixels, {"boxes": [[x, y, x + 16, y + 20]], "labels": [label]}


class Rectangles(Dataset):
    """Samples `start` to `start + length`, optionally padded on the left by a random amount."""

    def __init__(self, length, start=0, random_fn=None):
        self.length, self.start, self.random_fn = length, start, random_fn
        self.access_count = 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.access_count += 1
        pixels, target = draw_sample(self.start + index)
        padding = int(32 * self.random_fn()) if self.random_fn else 0
        boxes = torch.tensor(target["boxes"]) + torch.tensor([padding, 0, padding, 0])
        return np.pad(pixels, [(0, 0), (padding, 0), (0, 0)]), target | {"boxes": boxes}


def sample_global_generators():
    return (random.random() + np.random.random() + float(torch.rand(()))) / 3


class RectangleStream(IterableDataset):
    """A finite stream. If `is_sharded`, each of two ranks yields only its own half."""

    def __init__(self, length, is_sharded=False):
        self.length, self.is_sharded = length, is_sharded

    def __iter__(self):
        start, step = (int(os.environ["LOCAL_RANK"]), 2) if self._is_sharding() else (0, 1)
        return map(draw_sample, range(start, self.length, step))

    def _is_sharding(self):
        return self.is_sharded and torch.distributed.is_initialized()
