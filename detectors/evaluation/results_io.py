"""Read and write saved detections: COCO results, JSON lines and annotation files."""

import filecmp
import io
import json
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from detectors.datasets.dataset import Dataset, Split
from detectors.datasets.formats.base import parse_float
from detectors.datasets.formats.coco import normalize_id
from detectors.datasets.holdout import SPLIT_FILE
from detectors.datasets.provenance import hash_split_file
from detectors.datasets.reader import read_dataset
from detectors.errors import DataError, validate_choice
from detectors.evaluation.coco import DetectionsByImage, xyxy_to_xywh
from detectors.evaluation.splits import SplitSelection, has_splits, select_split
from detectors.files import is_output_directory, read_json, read_text
from detectors.structures import Detections, Size

COCO_RESULTS_FILE = "coco_results.json"
MAX_LISTED_NAMES = 8
DetectionRow = tuple[Sequence[float], float, str]  # box, score and class name


def _get_category_ids(split: Split, class_names: Sequence[str]) -> dict[str, int | str]:
    return split.category_ids or {name: label for label, name in enumerate(class_names, 1)}


def to_coco_results(
    split: Split, class_names: Sequence[str], detections: DetectionsByImage
) -> list[dict[str, Any]]:
    """Return `detections` as COCO results, with the IDs of the annotation file.

    If `split` has no IDs, they are numbered from 1 and each entry also gets a `file_name`.
    """
    category_ids, entries = _get_category_ids(split, class_names), []
    for index, (boxes, scores, labels) in detections.items():
        image_fields = {"image_id": split.image_ids[index]}
        if not split.category_ids:
            image_fields["file_name"] = Path(split.paths[index]).name
        rows = zip(
            xyxy_to_xywh(boxes.numpy()).tolist(), scores.tolist(), labels.tolist(), strict=True
        )
        entries += [
            {**image_fields, "category_id": category_ids[name], "bbox": box, "score": score}
            for box, score, label in rows
            if (name := class_names[label]) in category_ids
        ]
    return entries


def read_coco_results(
    path: Path, split: Split, class_names: Sequence[str], image_ids: str | None = None
) -> DetectionsByImage:
    """Read the COCO results at `path`. Images and categories can be given by ID or by name.

    Args:
        image_ids: "numbers" or "names", for a file whose image IDs can be read either way.
    """
    validate_choice("image_ids", image_ids, [None, "numbers", "names"])
    if not isinstance(entries := read_json(path), list):
        raise DataError(
            f"{path} must be a list of detections with image_id, category_id, bbox and score"
        )
    for position, entry in enumerate(entries, 1):
        box = entry.get("bbox") if isinstance(entry, dict) else None
        if not isinstance(box, list) or len(box) != 4:
            raise DataError(
                f"{path}, detection {position} needs a bbox of [x, y, width, height]; "
                f"got {box!r:.100}"
            )
    label_by_id = {name: label for label, name in enumerate(class_names)}
    label_by_id |= {
        normalize_id(key): label_by_id[x]
        for x, key in _get_category_ids(split, class_names).items()
        if x in label_by_id
    }
    indices_by_id = _resolve_image_ids(path, entries, split, image_ids)
    rows: list[list[list[float]]] = [[] for _ in range(len(split))]
    for position, entry in enumerate(entries, 1):
        location = f"{path}, detection {position}"
        for key, valid_ids in (("image_id", indices_by_id), ("category_id", label_by_id)):
            if normalize_id(entry.get(key)) not in valid_ids:
                raise DataError(
                    f"{location}: {key} {entry.get(key)!r} is not in this split; "
                    "check split= and dataset.root="
                )
        index, *other_indices = indices_by_id[normalize_id(entry["image_id"])]
        if other_indices:
            raise DataError(
                f"{location}: image_id {entry['image_id']!r} could be {split.paths[index]} or "
                f"{split.paths[other_indices[0]]}; add its directory to image_id"
            )
        x, y, width, height = (parse_float(value, "bbox", location) for value in entry["bbox"])
        score = parse_float(entry.get("score"), "score", location)
        label = label_by_id[normalize_id(entry["category_id"])]
        rows[index].append([x, y, x + width, y + height, score, label])
    return dict(enumerate(map(rows_to_detections, rows)))


def rows_to_detections(rows: Sequence[Sequence[float]]) -> Detections:
    """Convert `rows` of x1, y1, x2, y2, score and label to float64 `Detections`."""
    table = torch.tensor(rows, dtype=torch.float64).view(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].long())


def _resolve_image_ids(
    path: Path, entries: Sequence[dict[str, Any]], split: Split, id_type: str | None
) -> dict[str, list[int]]:
    """Map each `image_id` in `entries` to its candidate image indices, or raise if ambiguous."""
    entry_by_id = {normalize_id(entry.get("image_id")): entry for entry in entries}
    by_number = {normalize_id(key): [index] for index, key in enumerate(split.image_ids)}
    suffix_index = PathSuffixIndex(split.paths)
    by_name = {key: matches for key in entry_by_id if (matches := suffix_index.find_matches(key))}
    if id_type:
        return by_number if id_type == "numbers" else by_name
    if all(
        "file_name" in entry for entry in entry_by_id.values()
    ):  # unlike IDs, these survive renumbering
        by_name = {
            key: suffix_index.find_matches(str(entry["file_name"]))
            for key, entry in entry_by_id.items()
        }
        return {
            key: by_number[key] if by_number.get(key, [None])[0] in matches else matches
            for key, matches in by_name.items()
            if matches
        }
    ambiguous_ids = [
        key
        for key in entry_by_id
        if key in by_number and by_name.get(key, by_number[key]) != by_number[key]
    ]
    if not ambiguous_ids:
        return by_name | by_number
    has_numeric_ids = not any(isinstance(entry["image_id"], str) for entry in entry_by_id.values())
    if not entry_by_id.keys() <= by_name.keys() or (has_numeric_ids and split.category_ids):
        return by_number  # a COCO annotation file defines the IDs
    if not entry_by_id.keys() <= by_number.keys() or not (has_numeric_ids or split.category_ids):
        return by_name  # `to_coco_results` never writes generated IDs as strings
    key = ambiguous_ids[0]
    raise DataError(
        f"{path}: image_id {key} could be the image with that number, "
        f"{split.paths[by_number[key][0]]}, or the one with that name, "
        f"{split.paths[by_name[key][0]]}; add image_ids=numbers or image_ids=names"
    )


class PathSuffixIndex:
    """Looks up `paths` by their trailing components, for moved datasets and relative paths."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._parts = [_split_path_reversed(path) for path in paths]
        self._by_name: defaultdict[str, list[int]] = defaultdict(list)
        for index, parts in enumerate(self._parts):
            for name in {parts[0], Path(parts[0]).stem}:
                self._by_name[name].append(index)

    def find_matches(self, path: str) -> list[int]:
        """Return the indices with the file name or stem of `path` and the most common parents."""
        depths = {
            index: self.count_common_directories(path, index)
            for index in self._by_name.get(_split_path_reversed(path)[0], [])
        }
        max_depth = max(depths.values(), default=0)
        return [index for index, depth in depths.items() if depth == max_depth]

    def count_common_directories(self, path: str, index: int) -> int:
        """Count the trailing directories that `path` has in common with the path at `index`."""
        pairs = zip(_split_path_reversed(path)[1:], self._parts[index][1:], strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _split_path_reversed(path: str) -> list[str]:
    """Return the file name of `path`, followed by its directories from the innermost."""
    return unicodedata.normalize("NFC", path).replace("\\", "/").split("/")[::-1]


class SavedDetections(NamedTuple):
    """Detections read from a file, with the split that they belong to."""

    split_selection: SplitSelection
    detections: DetectionsByImage
    notes: list[str]


class DetectionRecord(NamedTuple):
    """The saved detections of one image. `location` names their file and line in errors."""

    location: str
    source: str
    size: Size | None
    rows: Sequence[DetectionRow]


def read_saved_detections(
    path: Path, dataset: Dataset, split_name: str | None = None, image_ids: str | None = None
) -> SavedDetections:
    """Read COCO results, or the output directory, `detections.jsonl` or `labels` of prediction."""
    if not path.exists():
        raise DataError(f"results: {path} does not exist; check the path")
    # `Scores.save` writes a split.json next to the results if it generated the split.
    has_split_file = path.name == COCO_RESULTS_FILE and path.with_name(SPLIT_FILE).is_file()
    selection = select_split(
        dataset, split_name, hash_split_file(path.parent, dataset) if has_split_file else None
    )
    if not has_splits(dataset) and len(selection.split) == len(dataset.splits["train"]):
        selection = selection._replace(note="The dataset has no splits: evaluated all images.")
    if (jsonl_path := path / "detections.jsonl").is_file():
        path = jsonl_path
    if path.suffix.lower() == ".jsonl":
        return _match_records_to_split(list(_read_jsonl_records(path)), selection)
    if directory := _find_annotation_directory(path):
        saved = _match_records_to_split(
            list(_read_annotation_records(directory, selection.split)), selection
        )
        saved.notes.append(f"{path} has no scores, so each box has the score 1.")
        return saved
    detections = read_coco_results(path, selection.split, dataset.class_names, image_ids)
    return SavedDetections(selection, detections, [])


def _find_annotation_directory(path: Path) -> Path | None:
    """Return `path` if it is a directory, or else the `labels` output of prediction around it."""
    if path.is_dir():
        return path
    parents = path.absolute().parents[:2]
    return next((x for x in parents if x.name == "labels" and is_output_directory(x)), None)


def _read_jsonl_records(path: Path) -> Iterator[DetectionRecord]:
    for line_number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        location = f"{path}, line {line_number}"
        if not line.strip():
            continue
        try:
            entry, rows = json.loads(line), []
            for detection in entry["detections"]:
                x1, y1, x2, y2 = (parse_float(x, "box", location) for x in detection["box"])
                score = parse_float(detection["score"], "score", location)
                rows.append(((x1, y1, x2, y2), score, str(detection["label"])))
            source = str(entry["source"])
            size = (int(entry["height"]), int(entry["width"])) if "width" in entry else None
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise DataError(
                f"{location} must be JSON with a source and detections, each with a box of four "
                f"numbers, a score and a label ({error!r:.100})"
            ) from error
        # Annotations refer to the first page of a file.
        yield DetectionRecord(
            location,
            f"{source}, frame {entry['frame']}" if entry.get("frame") else source,
            size,
            rows,
        )


def _read_annotation_records(directory: Path, evaluated_split: Split) -> Iterator[DetectionRecord]:
    """Yield a record per image in `directory`. These are copies, so they are matched by content."""
    predicted_dataset, paths_by_size = read_dataset(directory), defaultdict(list)
    for path in map(Path, evaluated_split.paths):
        paths_by_size[path.stat().st_size].append(path)
    for split in predicted_dataset.splits.values():
        for index, copy_path in enumerate(map(Path, split.paths)):
            candidates = paths_by_size[copy_path.stat().st_size]
            by_name = sorted(candidates, key=lambda path: path.name != copy_path.name)
            if original_path := next(
                (x for x in by_name if filecmp.cmp(x, copy_path, shallow=False)), None
            ):
                candidates.remove(original_path)
            rows: list[DetectionRow] = [
                (x["box"].tolist(), 1.0, predicted_dataset.class_names[x["label"]])
                for x in split.get_objects(index)
            ]
            yield DetectionRecord(str(copy_path), str(original_path or ""), None, rows)


def _match_records_to_split(
    records: Sequence[DetectionRecord], selection: SplitSelection
) -> SavedDetections:
    """Pair `records` with the selected images. Images without a record are excluded and counted."""
    split, class_names = selection.split, selection.dataset.class_names
    record_by_path = _index_records_by_image(records, selection.dataset)
    label_by_name = {name: label for label, name in enumerate(class_names)}
    unknown_counts, detections = Counter[str](), {}
    for index, path in enumerate(split.paths):
        if (record := record_by_path.get(path)) is None:
            continue
        if record.size and record.size != (size := split.get_image_size(index)):
            raise DataError(
                f"{record.location} has the image size {record.size[1]} x {record.size[0]}; "
                f"expected {size[1]} x {size[0]}, that of {path}. Check results= and dataset.root="
            )
        unknown_counts.update(name for _, _, name in record.rows if name not in label_by_name)
        rows = [
            [*box, score, label_by_name[name]]
            for box, score, name in record.rows
            if name in label_by_name
        ]
        detections[index] = rows_to_detections(rows)
    if not detections:
        raise DataError(
            f"the results name no image of the {selection.name} split, such as {split.paths[0]}; "
            "check results=, split= and dataset.root="
        )
    notes = []
    if missing_indices := np.setdiff1d(np.arange(len(split)), list(detections)).tolist():
        notes.append(
            f"Excluded {len(missing_indices):,} of {len(split):,} images that the results "
            f"do not mention, first {split.paths[missing_indices[0]]}."
        )
    if ignored_count := len(records) - len(detections):
        notes.append(
            f"Ignored the results for {ignored_count:,} images or frames outside this split."
        )
    if unknown_counts:
        names = format_truncated_list([name for name, _ in unknown_counts.most_common()])
        count = unknown_counts.total()
        notes.append(f"Ignored {count:,} detections of classes that the dataset lacks ({names}).")
    return SavedDetections(selection, detections, notes)


def _index_records_by_image(
    records: Sequence[DetectionRecord], dataset: Dataset
) -> dict[str, DetectionRecord]:
    """Map image paths to records, across all splits so that train/1.jpg never matches val/1.jpg."""
    paths = list(dict.fromkeys(path for split in dataset.splits.values() for path in split.paths))
    suffix_index, index_by_path = (
        PathSuffixIndex(paths),
        {path: index for index, path in enumerate(paths)},
    )
    best_matches: dict[str, tuple[float, DetectionRecord]] = {}
    for record in records:
        absolute_path = os.path.abspath(record.source)  # noqa: PTH100 (it must not follow links)
        matches = (
            [index_by_path[absolute_path]]
            if absolute_path in index_by_path
            else suffix_index.find_matches(record.source)
        )
        if len(matches) > 1:
            raise DataError(
                f"{record.location}: {record.source} could be {paths[matches[0]]} or "
                f"{paths[matches[1]]}; predict on the dataset's directory"
            )
        for index in matches:
            depth = (
                np.inf
                if absolute_path in index_by_path
                else suffix_index.count_common_directories(record.source, index)
            )
            best_depth, best_record = best_matches.get(paths[index], (-1, record))
            if depth == best_depth:
                raise DataError(
                    f"{best_record.location} and {record.location} could both refer to "
                    f"{paths[index]}"
                )
            if depth > best_depth:
                best_matches[paths[index]] = depth, record
    return {path: record for path, (_, record) in best_matches.items()}


def format_truncated_list(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names`, with an ellipsis if there are more."""
    return ", ".join(names[:MAX_LISTED_NAMES]) + (", ..." if len(names) > MAX_LISTED_NAMES else "")
