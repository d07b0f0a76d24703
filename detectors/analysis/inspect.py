"""`detectors.inspect`: statistics, issues and sample images of a dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from detectors.data.loader import sample_batch
from detectors.data.tiles import describe_small_boxes
from detectors.data.transforms import Augmentation
from detectors.datasets.classes import find_left_right_pairs
from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.leakage import detect_split_leakage
from detectors.datasets.reader import DatasetSource, read_dataset
from detectors.errors import DataError, validate_int
from detectors.files import resolve_output_directory, write_json
from detectors.io.image import compute_robust_min_max, is_low_contrast, read_image, read_raw_image
from detectors.keywords import validate_keywords
from detectors.models import YOLOv5
from detectors.output import OutputDirectory
from detectors.prefetch import prefetch_map
from detectors.preprocessing import Preprocessing, parse_image_size
from detectors.problems import Problem, ProblemCode
from detectors.structures import Batch
from detectors.visualization.console import track_progress
from detectors.visualization.draw import batch_to_pixels
from detectors.visualization.html import build_gallery_item, render_iframe, write_html_report

MAX_LISTED_PROBLEMS = 500  # per kind in the report; summary.json has all
SUMMARY_FILE, REPORT_FILE = "summary.json", "report.html"
AUGMENTED_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. A notebook displays it as the HTML report."""

    dataset: Dataset
    folder: Path
    advice: Sequence[str] = ()  # notes on the training config

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / REPORT_FILE

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json: images, boxes, classes, splits, problems and advice."""
        return _summarize_dataset(self.dataset) | {"advice": list(self.advice)}

    @property
    def problems(self) -> Sequence[Problem]:
        """Every problem in the dataset, including those found by decoding_problems its images."""
        return self.dataset.problems

    @property
    def errors(self) -> list[str]:
        """The problems that must be fixed before training."""
        return self.dataset.group_problems_by_kind().get(ProblemCode.FATAL_ERROR, [])

    def __repr__(self) -> str:
        return "\n".join([self.dataset.format_summary(), *self.advice, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        return render_iframe(self.report)


@validate_keywords
def inspect(
    data: DatasetSource | Sequence[DatasetSource],
    output: str | Path | None = None,
    *,
    samples: int = 24,
    image_size: int | Sequence[int] | None = None,
    tile: int | None = None,
    augmentation: Augmentation | None = None,
) -> Inspection:
    """Decode every image of a dataset, and write `summary.json` and `report.html`.

    Invalid annotations do not raise; they are returned in `Inspection.errors`.

    Args:
        data: a `Dataset`, or an argument of `read_dataset`.
        output: the output directory; by default a new one under runs/.
        samples: the number of images to draw with their annotations.
        image_size, tile: as in `train`; by default the size that YOLOv5 would be trained at.
        augmentation: the augmentation to show samples of; by default `Augmentation.standard()`.
    """
    validate_int("samples", samples, minimum=0)
    if tile is not None:
        validate_int("tile", tile)
    directory = resolve_output_directory(output, "inspect")
    output_directory = OutputDirectory(directory, "inspect", [SUMMARY_FILE, REPORT_FILE])
    dataset, augmented = read_dataset(data, strict=False), None
    advice = [
        f"Training disables horizontal flips, which would turn {left} into {right}."
        for left, right in find_left_right_pairs(dataset.class_names)[:1]
    ]
    with output_directory.replace_outputs() as staging_directory:
        if split := next(iter(dataset.splits.values()), None):
            if image_size is None:
                max_image_size = max(int(x.sizes.max()) for x in dataset.splits.values())
                image_size = tile or YOLOv5.select_image_size(
                    max_image_size, split.compute_small_object_fraction()
                )
            preprocessing = Preprocessing(
                parse_image_size(image_size), value_range=dataset.value_range, tile=tile
            )
            names = dataset.class_names
            augmentation = (augmentation or Augmentation.standard(names)).bind_classes(names)
            batch = sample_batch(
                split, preprocessing, AUGMENTED_SAMPLE_COUNT, augmentation.per_image
            )
            augmented = augmentation.augment_batch(batch)
            advice += filter(None, [describe_small_boxes(split, preprocessing)])
        inspection = Inspection(_detect_image_problems(dataset), directory, advice)
        write_json(staging_directory / SUMMARY_FILE, inspection.summary)
        _write_report(inspection, augmented, samples, staging_directory / REPORT_FILE)
    return inspection


def _detect_image_problems(dataset: Dataset) -> Dataset:
    """Return `dataset` with the problems that decoding and an exhaustive leakage check find."""
    image_count = sum(map(len, dataset.splits.values()))
    decoding_problems = filter(
        None, track_progress(_iter_decoding_problems(dataset), image_count, "Decoding")
    )
    problems = [*dataset.problems, *sorted({*decoding_problems} - {*dataset.problems})]
    return detect_split_leakage(
        replace(dataset, problems=problems, is_leakage_checked=False), exhaustive=True
    )


def _count_class_boxes(split: Split, num_classes: int) -> list[int]:
    return np.bincount(split.objects["label"], minlength=num_classes).tolist()


def _summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the image and box counts, overall and by split and class, and the problems."""
    names = dataset.class_names
    counts = {name: _count_class_boxes(split, len(names)) for name, split in dataset.splits.items()}
    return {
        "images": sum(map(len, dataset.splits.values())),
        "boxes": sum(map(sum, counts.values())),
        "classes": dict(zip(names, map(sum, zip(*counts.values(), strict=True)), strict=False)),
        "splits": {
            name: {"images": len(dataset.splits[name]), "classes": dict(zip(names, x, strict=True))}
            for name, x in counts.items()
        },
        "problems": [problem._asdict() for problem in dataset.problems],
    }


def _write_report(
    inspection: Inspection, augmented: Batch | None, samples: int, path: Path
) -> None:
    dataset, gallery = inspection.dataset, []
    if augmented:
        for pixels, boxes, labels, valid in zip(
            batch_to_pixels(augmented), *augmented.targets, strict=False
        ):
            gallery.append(build_gallery_item(pixels, boxes[valid].numpy(), labels[valid].tolist()))
    write_html_report(
        path,
        "inspection.html",
        dataset.class_names,
        description=dataset.description,
        decisions=dataset.decisions,
        summary=inspection.summary,
        problems=dataset.group_problems_by_kind(),
        max_listed=MAX_LISTED_PROBLEMS,
        histograms=_compute_histograms(list(dataset.splits.values())),
        annotated=_render_annotated_samples(dataset, samples),
        augmented=gallery,
    )


def _compute_histograms(splits: Sequence[Split]) -> dict[str, list[tuple[str, int]]]:
    """Return the (bin label, count) pairs of each box statistic, by title."""
    if not splits:
        return {}
    boxes = np.concatenate([split.objects["box"] for split in splits])
    image_sizes = np.concatenate([split.sizes.max(1)[split.image_indices] for split in splits])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    size = np.sqrt(width * height)
    box_counts = np.concatenate([np.diff(split.offsets) for split in splits])
    distributions: dict[str, tuple[np.ndarray, list[float]]] = {
        "Box size in pixels (square root of the area)": (size, [8, 16, 32, 64, 128, 256, 512]),
        "Box size in % of the image's longer side": (
            100 * size / image_sizes,
            [1, 2, 4, 8, 16, 32, 64],
        ),
        "Aspect ratio (width / height)": (width / height, [0.25, 0.5, 0.8, 1.25, 2, 4]),
        "Boxes per image": (box_counts, [1, 2, 5, 10, 20, 50, 100]),
    }
    histograms = {}
    for title, (values, edges) in distributions.items():
        counts = np.bincount(np.digitize(values, edges), minlength=len(edges) + 1).tolist()
        intervals = (f"[{low}, {high})" for low, high in pairwise(edges))
        bins = [f"< {edges[0]}", *intervals, f"≥ {edges[-1]}"]
        histograms[title] = list(zip(bins, counts, strict=True))
    return histograms


def _render_annotated_samples(dataset: Dataset, count: int) -> list[dict[str, Any]]:
    """Return `count` gallery items: up to half by class, rarest first, and the rest at random."""
    selected: list[tuple[str, int]] = []
    for name, split in list(dataset.splits.items())[:1]:
        _, first_indices, counts = np.unique(
            split.objects["label"], return_index=True, return_counts=True
        )
        image_indices = split.image_indices[first_indices[counts.argsort()]]
        selected += [(name, index) for index in image_indices[: count // 2].tolist()]
    for fraction in np.random.default_rng(0).random(4 * count):
        selected += [(name, int(fraction * len(split))) for name, split in dataset.splits.items()]
    gallery = []
    for name, index in list(dict.fromkeys(selected))[:count]:
        split = dataset.splits[name]
        try:
            pixels = read_image(split.paths[index], value_range=dataset.value_range)
        except DataError:
            continue  # already reported as a problem
        objects = split.get_objects(index)
        is_flagged = (objects["difficult"] | objects["crowd"]).tolist()
        caption = f"{name}: {Path(split.paths[index]).name}"
        labels = objects["label"].tolist()
        gallery.append(
            build_gallery_item(pixels, objects["box"], labels, dashed=is_flagged, caption=caption)
        )
    return gallery


def _iter_decoding_problems(dataset: Dataset) -> Iterator[Problem | None]:
    """Yield for each image a problem if it is undecodable or has low contrast, otherwise None."""

    def check_image(path: str) -> Problem | None:
        try:
            values = read_raw_image(path)
        except DataError as error:
            return Problem(ProblemCode.UNDECODABLE_IMAGE, str(error))
        if values.dtype == np.uint8 or not dataset.value_range:
            return None
        if is_low_contrast(compute_robust_min_max(values), dataset.value_range):
            return Problem(ProblemCode.LOW_CONTRAST_IMAGE, path)
        return None

    paths = (path for split in dataset.splits.values() for path in split.paths)
    return prefetch_map(check_image, paths, prefetch_count=16)
