"""The result of an audit, and its files `suspects.jsonl` and `report.html`."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detectors.analysis.audit.ranking import Box, IssueType
from detectors.datasets.dataset import Dataset
from detectors.io.image import read_image
from detectors.output import OutputDirectory
from detectors.preprocessing import ValueRange
from detectors.visualization.html import (
    build_overlay,
    compute_crop_window,
    render_iframe,
    write_html_report,
)

OUTPUT_FILES = SUSPECTS_FILE, REPORT_FILE = "suspects.jsonl", "report.html"
CROP_SIZE = 320
LIKELY_ISSUE_PROBABILITY = 0.1
ISSUE_DESCRIPTIONS = {
    "missing": ("Missing", "A detected object has no annotation."),
    "spurious": ("Spurious", "Nothing is detected in the annotated box."),
    "wrong_class": ("Wrong class", "The object is detected as another class."),
    "loose": ("Loose", "The annotated box has an unusually low IoU with the detection."),
}


class Detection(NamedTuple):
    """The detection behind an issue, with its class name."""

    box: Box
    label: str
    score: float


class LabelIssue(NamedTuple):
    """A probably wrong annotation or, for "missing", a detection that probably lacks one.

    Attributes:
        box: xyxy in pixels of the EXIF-transposed image.
        score: the approximate probability of an annotation error.
        detection: the associated detection; None for "spurious".
        trained_on: whether the weights are known to have been trained on this image.
    """

    source: Path
    kind: IssueType
    box: Box
    label: str
    score: float
    detection: Detection | None
    split: str
    trained_on: bool

    def to_json(self) -> dict[str, Any]:
        """Return the issue as a record of `suspects.jsonl`."""

        def round_fields(fields: dict[str, Any]) -> dict[str, Any]:
            box = [round(x, 2) for x in fields["box"]]
            return fields | {"box": box, "score": round(fields["score"], 5)}

        detection = self.detection and round_fields(self.detection._asdict())
        return round_fields(self._asdict()) | {"source": str(self.source), "detection": detection}


@dataclass(frozen=True)
class Audit:
    """The result of `audit`, with `suspects` by descending score. Notebooks display the report."""

    suspects: Sequence[LabelIssue]
    description: str
    notes: Sequence[str]
    folder: Path

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / REPORT_FILE

    @property
    def likely_issue_counts(self) -> Counter[str]:
        """The number of issues of each kind with a score of at least `LIKELY_ISSUE_PROBABILITY`."""
        return Counter(x.kind for x in self.suspects if x.score >= LIKELY_ISSUE_PROBABILITY)

    def __repr__(self) -> str:
        counts = self.likely_issue_counts
        summary = ", ".join(
            f"{counts[key]:,} {title.lower()}" for key, (title, _) in ISSUE_DESCRIPTIONS.items()
        )
        summary = f"Issues with a probability of {LIKELY_ISSUE_PROBABILITY:.0%} or more: {summary}."
        return "\n".join([self.description, summary, *self.notes, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        return render_iframe(self.report)


def write_audit(
    audit: Audit, dataset: Dataset, sample_count: int, value_range: ValueRange | None
) -> None:
    """Write every issue to `suspects.jsonl`, and the first `sample_count` to `report.html`."""
    issues = audit.suspects[:sample_count]
    crops = _render_issue_crops(issues, dataset, value_range)
    # Show the full path if images in different directories have the same name.
    paths = {Path(path) for split in dataset.splits.values() for path in split.paths}
    name_counts = Counter(path.name for path in paths)
    captions = [x.source if name_counts[x.source.name] > 1 else x.source.name for x in issues]
    output_directory = OutputDirectory(audit.folder, "audit", OUTPUT_FILES)
    with output_directory.replace_outputs() as staging_directory:
        lines = "".join(json.dumps(x.to_json(), ensure_ascii=False) + "\n" for x in audit.suspects)
        (staging_directory / SUSPECTS_FILE).write_text(
            lines, encoding="utf-8", errors="backslashreplace"
        )
        write_html_report(
            staging_directory / REPORT_FILE,
            "audit.html",
            dataset.class_names,
            description=audit.description,
            notes=audit.notes,
            issue_types=ISSUE_DESCRIPTIONS,
            likely_probability=LIKELY_ISSUE_PROBABILITY,
            likely_counts=audit.likely_issue_counts,
            counts=Counter(x.kind for x in audit.suspects),
            cards=list(zip(issues, crops, captions, strict=True)),
        )


def _render_issue_crops(
    issues: Sequence[LabelIssue], dataset: Dataset, value_range: ValueRange | None
) -> list[dict[str, Any]]:
    """Return an overlay for each of `issues`, decoding each image once."""
    issues_by_path, crops = defaultdict(list), {}
    for issue in issues:
        issues_by_path[issue.source].append(issue)
    locations = {
        Path(path): (split, index)
        for split in dataset.splits.values()
        for index, path in enumerate(split.paths)
    }
    for path, image_issues in issues_by_path.items():
        pixels = read_image(path, value_range=value_range)
        split, index = locations[path]
        size, image_boxes = split.get_image_size(index), split.get_objects(index)["box"]
        for issue in image_issues:
            annotated = [] if issue.kind == "missing" else [issue.box]
            detected = [issue.detection.box] if issue.detection else []
            window = compute_crop_window(np.array(annotated + detected), size)
            crops[issue] = build_overlay(
                pixels, window, CROP_SIZE, other=image_boxes, label=annotated, detection=detected
            )
    return [crops[issue] for issue in issues]
