"""The in-memory representation of a dataset, independent of its annotation format."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detectors.preprocessing import Preprocessing, ValueRange
from detectors.problems import Problem, ProblemCode
from detectors.sanitizing import escape_control_characters
from detectors.structures import Size

# `area` is COCO's mask area where there is one, which decides what counts as small or large.
OBJECT_DTYPE = np.dtype(
    [("box", "f8", 4), ("label", "i8"), ("difficult", "?"), ("crowd", "?"), ("area", "f8")]
)
Objects = NDArray[np.void]
MIN_BOXES_PER_CLASS = 10  # for a meaningful median box size
SPLITS = "train", "val", "test"
PARTIAL_ANNOTATION_NOTE = (
    "classes that a merged dataset does not list are unannotated in its images, not background; "
    "dataset.exhaustive=true changes that"
)


@dataclass(frozen=True)
class Split:
    """Images and their objects, in flat arrays that data loader workers share without copying.

    Attributes:
        paths: the N image paths.
        sizes: [N, 2] height and width of each image, after EXIF transposition.
        objects: the objects of all images, concatenated, with xyxy boxes in pixels.
        offsets: [N + 1] index in `objects` of each image's first object.
        image_ids, category_ids: the annotation file's ids, if it has any, for saved results.
        ignore_regions: by image path, boxes [K, 4] that are neither an object nor background.
        annotated_classes: by image path, the names of the classes that are annotated in it. Other
            classes are not background there. In an image without an entry, all are annotated.
    """

    paths: Sequence[str]
    sizes: NDArray[np.int64]
    objects: Objects
    offsets: NDArray[np.int64]
    image_ids: Sequence[int | str]
    category_ids: dict[str, int | str] = field(default_factory=dict)
    ignore_regions: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    annotated_classes: dict[str, frozenset[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.paths)

    def get_image_size(self, index: int) -> Size:
        """Return the (height, width) of the image at `index`."""
        return int(self.sizes[index, 0]), int(self.sizes[index, 1])

    def get_objects(self, index: int) -> Objects:
        """Return a copy of the objects of the image at `index`."""
        return self.objects[self.offsets[index] : self.offsets[index + 1]].copy()

    def get_ignore_regions(self, index: int) -> NDArray[np.float64]:
        """Return the ignore regions [K, 4] of the image at `index`."""
        return self.ignore_regions.get(self.paths[index], np.zeros((0, 4)))

    def get_annotated_mask(self, index: int, class_names: Sequence[str]) -> NDArray[np.bool_]:
        """Return which of `class_names` are annotated in the image at `index`."""
        annotated = self.annotated_classes.get(self.paths[index])
        return np.array([annotated is None or name in annotated for name in class_names], bool)

    def convert_ignore_regions_to_crowd(self) -> "Split":
        """Return the split with each ignore region as one crowd box per annotated class."""
        if not self.ignore_regions:
            return self
        labels, parts = np.unique(self.objects["label"]), []
        for index in range(len(self)):
            regions = self.get_ignore_regions(index)
            crowd = np.zeros((len(regions), len(labels)), OBJECT_DTYPE)
            crowd["box"], crowd["label"], crowd["crowd"] = regions[:, None], labels, True
            parts.append(np.concatenate([self.get_objects(index), crowd.ravel()]))
        offsets = np.cumsum([0, *map(len, parts)])
        return replace(self, objects=np.concatenate(parts), offsets=offsets, ignore_regions={})

    @property
    def image_indices(self) -> NDArray[np.int64]:
        """For each object, the index of its image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def compute_box_wh(self, preprocessing: Preprocessing) -> torch.Tensor:
        """Return the widths and heights [N, 2] of the non-crowd boxes, in network input pixels."""
        scales = np.array(
            [
                preprocessing.compute_letterbox(self.get_image_size(i)).scale
                for i in range(len(self))
            ]
        )
        boxes = (self.objects["box"] * scales[self.image_indices])[~self.objects["crowd"]]
        return torch.from_numpy(boxes[:, 2:] - boxes[:, :2]).float().clamp(min=2)

    def compute_small_object_fraction(self) -> float:
        """Return the lowest per-class median of sqrt(box area) / longer image side."""
        boxes, labels = self.objects["box"], self.objects["label"]
        relative_sizes = (
            np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)) / self.sizes.max(1)[self.image_indices]
        )
        frequent_labels = np.flatnonzero(np.bincount(labels) >= MIN_BOXES_PER_CLASS)
        return float(
            min(
                (np.median(relative_sizes[labels == label]) for label in frequent_labels), default=1
            )
        )

    def select_images(self, mask: NDArray[np.bool_]) -> "Split":
        """Return the split with only the images where `mask` is true."""
        indices = np.flatnonzero(mask).tolist()
        return Split(
            [self.paths[index] for index in indices],
            self.sizes[mask],
            self.objects[mask[self.image_indices]],
            np.concatenate([[0], np.diff(self.offsets)[mask].cumsum()]),
            [self.image_ids[index] for index in indices],
            self.category_ids,
            self.ignore_regions,
            self.annotated_classes,
        )

    def select_objects(self, mask: NDArray[np.bool_]) -> "Split":
        """Return the split with all its images, but only the objects where `mask` is true."""
        offsets = np.concatenate([[0], mask.cumsum()])[self.offsets]
        return replace(self, objects=self.objects[mask], offsets=offsets)

    @classmethod
    def concat(cls, parts: Sequence["Split"]) -> "Split":
        """Concatenate `parts`. Image ids are reassigned, since the original ones could collide."""
        if len(parts) == 1:
            return parts[0]
        paths = [path for part in parts for path in part.paths]
        return cls(
            paths,
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.objects for part in parts]),
            np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum(),
            range(1, len(paths) + 1),
            ignore_regions={
                path: regions for part in parts for path, regions in part.ignore_regions.items()
            },
            annotated_classes={
                path: names for part in parts for path, names in part.annotated_classes.items()
            },
        )

    def __repr__(self) -> str:
        return f"<Split: {len(self):,} images, {len(self.objects):,} boxes>"


@dataclass(frozen=True)
class Dataset:
    """The splits and classes of a dataset, with the problems detected while reading it.

    Attributes:
        splits: the available ones of "train", "val" and "test".
        value_range: the values of 16-bit and floating-point images that map to black and white.
        decisions: one phrase each on the origin of the class names and of the splits.
        directories: the root directories that it was read from.
        source: serializable arguments with which `read_dataset` reads it again, if it was read.
        unsplit_paths: the "train" images from which a validation split may be generated.
        is_leakage_checked: whether its splits have been searched for duplicates of each other.
        source_indices: by image path, the index of the dataset that it was merged from.
        val_fraction: the fraction of images in a generated validation split; None for the default.
        is_exhaustive: in a merge, the other datasets' classes are background in its images.
        unlabeled: images without annotations, which a teacher labels during training.
    """

    description: str
    class_names: Sequence[str]
    splits: dict[str, Split]
    problems: Sequence[Problem] = ()
    value_range: ValueRange | None = None
    decisions: Sequence[str] = ()
    directories: Sequence[Path] = ()
    source: dict[str, Any] | None = None
    unsplit_paths: frozenset[str] = frozenset()
    is_leakage_checked: bool = False
    source_indices: dict[str, int] = field(default_factory=dict)
    val_fraction: float | None = None
    is_exhaustive: bool = False
    unlabeled: Split | None = None

    @cached_property
    def training_split(self) -> Split:
        """The "train" split, followed by the `unlabeled` images."""
        return Split.concat([self.splits["train"], *filter(None, [self.unlabeled])])

    def group_problems_by_kind(self) -> dict[ProblemCode, list[str]]:
        """Return the locations of `problems`, grouped by code."""
        locations = defaultdict(list)
        for code, location in self.problems:
            locations[ProblemCode(code)].append(location)
        return dict(locations)

    def format_summary(self) -> str:
        """Return the counts and the problems as text, with control characters escaped.

        Each problem type has a line that begins with "  ! ", followed by example locations.
        """
        names = ", ".join(self.class_names[:12]) + (", ..." if len(self.class_names) > 12 else "")
        lines = [f"Data: {self.description}"]
        for name, split in self.splits.items():
            lines.append(f"  {name}: {len(split):,} images, {len(split.objects):,} boxes")
        lines.append(f"  classes ({len(self.class_names)}): {names}")
        lines += [f"  {decision}" for decision in self.decisions]
        if any(split.annotated_classes for split in self.splits.values()):
            lines.append(f"  {PARTIAL_ANNOTATION_NOTE}")
        if self.value_range:
            low, high = self.value_range
            lines.append(f"  value range of high-bit-depth images: {low:g} to {high:g}")
        for code, locations in self.group_problems_by_kind().items():
            lines.append(f"  ! {code.description}: {len(locations):,}")
            lines += [f"      {location}" for location in locations[:3]]
        # A newline in a file name would otherwise pass for another line of the summary.
        return "\n".join(escape_control_characters(line).replace("\n", r"\n") for line in lines)

    def __repr__(self) -> str:
        return self.format_summary()
