"""`detectors.explain`: a report on a model's target assignment on the user's training images."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import nn

from detectors.analysis.explain.assignments import AssignmentSample, compute_assignment, draw_stage
from detectors.analysis.explain.coverage import (
    AnchorCoverage,
    measure_anchor_coverage,
)
from detectors.analysis.explain.views import build_views, sample_evenly
from detectors.config.compose import override_config
from detectors.config.keywords import compose_from_keywords, resolve_data_argument
from detectors.data import DetectionData
from detectors.data.tiles import describe_small_boxes
from detectors.datasets import Dataset
from detectors.datasets.reader import DatasetSource
from detectors.engine.error_handling import configure_job_process, find_user_error
from detectors.engine.planner import build_task_and_data_module
from detectors.errors import DataError, validate_int
from detectors.files import resolve_output_directory
from detectors.io.image import read_image
from detectors.keywords import validate_keywords
from detectors.models import DetectionNetwork
from detectors.output import OutputDirectory
from detectors.tasks import DetectionTask
from detectors.visualization.console import console
from detectors.visualization.html import (
    build_overlay,
    compute_crop_window,
    render_iframe,
    write_html_report,
)

logger = logging.getLogger(__name__)
REPORT_FILE = "report.html"
TRIAL_IMAGE_COUNT = 1000  # the number of images on which a candidate override is measured
MAX_DISPLAYED_UNMATCHED = 12
PREFERRED_BOX_COUNT = 8  # images with about this many boxes are drawn first
LOSS_DESCRIPTIONS = {
    "box": "Box regression loss of the positives",
    "objectness": "Loss on the confidence that a prior contains an object",
    "background": "Confidence loss of the negatives",
    "classes": "Classification loss",
}


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`. A notebook displays it as the HTML report.

    Attributes:
        rule: sentences that describe the task's assignment.
        lessons: the assignment and the loss terms of each sample image.
        reach: the anchor coverage of the training boxes.
        remedies: for each override that increases the coverage, the remaining unmatched fraction.
    """

    title: str
    rule: Sequence[str]
    lessons: Sequence[AssignmentSample]
    reach: AnchorCoverage
    remedies: Mapping[str, float]
    report: Path

    def __repr__(self) -> str:
        counts = f"{len(self.reach.unmatched_boxes):,} of {self.reach.box_count:,}"
        lines = [self.title, *self.rule, f"{counts} training boxes are unmatched."]
        for override, fraction in self.remedies.items():
            lines.append(f"  With {override}, {fraction:.1%} are unmatched.")
        return "\n".join([*lines, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        return render_iframe(self.report)


@validate_keywords
def explain(
    model: str | type[DetectionNetwork] | None = None,
    data: DatasetSource | Sequence[DatasetSource] | None = None,
    output: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    variant: str | None = None,
    image_size: int | Sequence[int] | None = None,
    tile: int | None = None,
    samples: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Explanation:
    """Write `report.html` on the target assignment that `train` would use with these arguments.

    Args:
        samples: the number of training images to draw.
    """
    dataset, root = resolve_data_argument(data)
    keywords = {
        "model": model,
        "model.variant": variant,
        "dataset.root": root,
        "weights": weights,
        "image_size": image_size,
        "tile": tile,
        "samples": samples,
        "output": output,
    }
    config = compose_from_keywords("explain", keywords, overrides)
    with configure_job_process():
        return explain_from_config(config, dataset)


def explain_from_config(config: DictConfig, dataset: Dataset | None = None) -> Explanation:
    """Run `explain` with a composed `config`; `dataset` replaces the one that it names."""
    validate_int("samples", config.samples, minimum=0)
    output_directory = OutputDirectory(
        resolve_output_directory(config.output, "explain"), "explain", [REPORT_FILE]
    )
    with torch.random.fork_rng(devices=[]):  # config.seed must not reseed the caller
        task, data = _build_training_task(config, dataset)
        samples = _collect_assignment_samples(task, data, config.samples)
        coverage = measure_anchor_coverage(task, data)
        suggestions = _find_suggested_overrides(config, task, data, coverage)
    height, width = data.preprocessing.size
    tiles = f", in tiles of {tile}" if (tile := data.preprocessing.tile) else ""
    title = f"{task.network.display_name} at {width} x {height} pixels{tiles}"
    result = Explanation(
        title,
        _get_assignment_rule(task),
        samples,
        coverage,
        suggestions,
        output_directory.path / REPORT_FILE,
    )
    with output_directory.replace_outputs() as staging_directory:
        _write_report(staging_directory / REPORT_FILE, result, task, data, config.weights)
    return result


def _build_training_task(
    config: DictConfig, dataset: Dataset | None
) -> tuple[DetectionTask[Any], DetectionData]:
    """Build the task in training mode, except for dropout and BatchNorm, as batches have size 1."""
    task, data = build_task_and_data_module(config, dataset)
    task.validate_run(data, 1)
    for layer in task.train().modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.Dropout):
            layer.eval()
    return task, data


def _get_assignment_rule(task: DetectionTask[Any]) -> list[str]:
    """Return the task's rule, or nothing if a subclass overrides `assign` but inherits the rule."""
    for task_class in type(task).__mro__:
        if "describe_assignment" in vars(task_class):
            return list(task.describe_assignment().rule)
        if "assign" in vars(task_class):
            break
    return []


def _collect_assignment_samples(
    task: DetectionTask[Any], data: DetectionData, count: int
) -> list[AssignmentSample]:
    """Compute the assignment on up to `count` distinct training images."""
    split, tile = data.dataset.splits["train"], data.preprocessing.tile or np.inf
    annotated_indices = np.unique(split.image_indices[~split.objects["crowd"]])
    candidates = annotated_indices[sample_evenly(len(annotated_indices), 8 * count)]
    views = build_views(split, data.preprocessing, candidates)
    views.sort(  # tiles at full resolution come was_quiet downscaled images
        key=lambda view: (
            max(view.letterbox.original_size) > tile,
            abs(len(view.object_indices) - PREFERRED_BOX_COUNT),
        )
    )
    samples: dict[str, AssignmentSample] = {}
    for view in views:
        if len(samples) < count and view.path not in samples:
            try:
                samples[view.path] = compute_assignment(task, view, data.preprocessing)
            except DataError as error:
                logger.warning("Skipped a sample image: %s", error)
    return list(samples.values())


def _find_suggested_overrides(
    config: DictConfig, task: DetectionTask[Any], data: DetectionData, coverage: AnchorCoverage
) -> dict[str, float]:
    """Return the unmatched fraction with each override that improves `coverage`, lowest first."""
    if not coverage.unmatched_boxes:
        return {}
    if coverage.image_count > TRIAL_IMAGE_COUNT:
        coverage = measure_anchor_coverage(task, data, TRIAL_IMAGE_COUNT)
    fractions = {}
    for overrides in _iter_candidate_overrides(config, task, data):
        try:
            with _suppress_console():
                trial = _build_training_task(override_config(config, overrides), data.dataset)
        except Exception as error:
            if not find_user_error(error):
                raise
            continue  # an invalid candidate, such as another size for fixed-size weights
        fraction = measure_anchor_coverage(*trial, TRIAL_IMAGE_COUNT).lost_share
        if fraction < coverage.lost_share:
            arguments = " ".join(f"{key}={value}".lower() for key, value in overrides.items())
            fractions[arguments] = fraction
    return dict(sorted(fractions.items(), key=lambda item: item[1]))


def _iter_candidate_overrides(
    config: DictConfig, task: DetectionTask[Any], data: DetectionData
) -> Iterator[dict[str, Any]]:
    """Yield the config overrides that may increase the coverage."""
    image_size, split = max(data.preprocessing.size), data.dataset.splits["train"]
    yield from map(dict, task.describe_assignment().suggested_overrides)
    if config.task.get("fit_anchors", True) is not True:
        yield {"task.fit_anchors": True}
    if not data.preprocessing.tile and np.median(split.sizes.max(1)) > 2 * image_size:
        yield {"tile": image_size}
    else:
        yield {"image_size": 2 * image_size}


@contextmanager
def _suppress_console() -> Iterator[None]:
    """Silence the console, so that a trial's log is not mistaken for that of the user's config."""
    was_quiet, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = was_quiet


def _write_report(
    path: Path, result: Explanation, task: DetectionTask[Any], data: DetectionData, weights: Any
) -> None:
    class_names, split = data.class_names, data.dataset.splits["train"]
    spec = task.describe_assignment()
    draw_anchors = spec.max_anchor_ratio is not None
    samples = [
        {
            "file_name": Path(sample.view.path).name,
            "box_count": len(sample.view.boxes),
            "losses": sample.losses,
            "stages": [
                draw_stage(sample, stage, class_names, draw_anchors=draw_anchors)
                for stage in sample.stages
            ],
        }
        for sample in result.lessons
    ]
    write_html_report(
        path,
        "explanation.html",
        class_names,
        result=result,
        model=task.network.display_name,
        weights=weights,
        description=data.dataset.description,
        draw_anchors=draw_anchors,
        samples=samples,
        loss_descriptions={**LOSS_DESCRIPTIONS, **spec.loss_descriptions},
        training_image_count=len(split),
        reason_counts=Counter(result.reach.unmatched_boxes.values()).most_common(),
        unmatched_crops=list(_render_unmatched_boxes(result.reach, data)),
        advice=describe_small_boxes(split, data.preprocessing),
    )


def _render_unmatched_boxes(
    coverage: AnchorCoverage, data: DetectionData
) -> Iterator[dict[str, Any]]:
    """Yield the template values of up to `MAX_DISPLAYED_UNMATCHED` unmatched boxes."""
    split, unmatched = data.dataset.splits["train"], list(coverage.unmatched_boxes.items())
    for index in sample_evenly(len(unmatched), MAX_DISPLAYED_UNMATCHED):
        object_index, reason = unmatched[index]
        image_index = int(split.image_indices[object_index])
        box, path = split.objects["box"][[object_index]], split.paths[image_index]
        try:
            pixels = read_image(path, value_range=data.preprocessing.value_range)
        except DataError:
            continue  # the box is still counted
        window = compute_crop_window(box, split.get_image_size(image_index), margin=0.6)
        image_boxes = split.get_objects(image_index)["box"]
        yield {
            "overlay": build_overlay(pixels, window, other=image_boxes, label=box),
            "class_name": data.class_names[split.objects["label"][object_index]],
            "file_name": Path(path).name,
            "reason": reason,
        }
