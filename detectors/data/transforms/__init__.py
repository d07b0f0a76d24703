"""Augmentation: albumentations on each image in the loader, then tensor steps on each batch."""

from detectors.data.transforms.compose import Augmentation
from detectors.data.transforms.geometric import Affine, Flip, Mosaic, RandomCrop, Rotate
from detectors.data.transforms.photometric import HSV, CutOut, MixUp, Replicate

__all__ = [
    "HSV",
    "Affine",
    "Augmentation",
    "CutOut",
    "Flip",
    "MixUp",
    "Mosaic",
    "RandomCrop",
    "Replicate",
    "Rotate",
]
