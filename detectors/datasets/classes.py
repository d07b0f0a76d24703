"""Rename, select and validate the classes of a dataset."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from detectors.datasets.dataset import Dataset, Split
from detectors.errors import ConfigError
from detectors.problems import Problem, ProblemCode

TOKEN_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_左右]+|\d+|[左右]")
LEFT_RIGHT_TOKENS = {
    **dict.fromkeys(["left", "l", "lt", "links", "gauche", "左"], "left"),
    **dict.fromkeys(["right", "r", "rt", "rechts", "droite", "右"], "right"),
}


def find_left_right_pairs(class_names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of `class_names` that differ only by side: `left_hand`, `right_hand`.

    A horizontal flip would give an object of one class the label of the other.
    """
    names_by_template: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in class_names:
        words = [word.casefold() for word in TOKEN_PATTERN.findall(name)]
        if len(words) == 1 and len(name) == 1 and name.isascii() and len(class_names) > 2:
            continue  # a letter of the alphabet
        for index, word in enumerate(words):
            if word in LEFT_RIGHT_TOKENS:
                template = "".join([*words[:index], "|", *words[index + 1 :]])
                names_by_template[template][LEFT_RIGHT_TOKENS[word]] = name
            elif side := re.search("left|right", word):  # as in turnleft
                parts = [*words[:index], word.replace(side[0], "|", 1), *words[index + 1 :]]
                names_by_template["".join(parts)][side[0]] = name
    return [(pair["left"], pair["right"]) for pair in names_by_template.values() if len(pair) == 2]


def update_class_problems(dataset: Dataset) -> Dataset:
    """Return `dataset` with its class problems recomputed, as after renaming or splitting."""
    groups = defaultdict(list)
    for name in dataset.class_names:
        key = re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", name).casefold())
        groups[key].append(repr(name))
    problems = [
        problem
        for problem in dataset.problems
        if problem.kind not in (ProblemCode.SIMILAR_CLASS_NAMES, ProblemCode.NO_TRAINING_BOXES)
    ]
    problems += [
        Problem(ProblemCode.SIMILAR_CLASS_NAMES, " and ".join(names))
        for names in groups.values()
        if len(names) > 1
    ]
    if train := dataset.splits.get("train"):
        trained = train.objects["label"][~train.objects["crowd"]]
        for name, split in dataset.splits.items():
            problems += [
                Problem(
                    ProblemCode.NO_TRAINING_BOXES, f"{dataset.class_names[label]} (only in {name})"
                )
                for label in np.setdiff1d(split.objects["label"], trained)
                if name != "train"
            ]
    return replace(dataset, problems=problems)


def resolve_class_mapping(
    names: Iterable[str], rename: Mapping[str, str] | None, keep: Sequence[str] | None
) -> tuple[list[str], dict[str, str]]:
    """Apply `rename` and then `keep` to `names`; return the classes and the old-to-new mapping."""
    if not isinstance(rename or {}, Mapping):
        raise ConfigError(f"rename must map old names to new, as in {{kitty:cat}}; got {rename!r}")
    new_names = {name: name for name in names}
    for old, new in (rename or {}).items():
        new_names[_validate_class_name("rename", old, new_names)] = _normalize_class_name(
            "rename", new
        )
    classes = list(dict.fromkeys(new_names.values()))
    if keep is not None:
        requested = [keep] if isinstance(keep, str | int) else list(keep)
        if not requested:
            raise ConfigError("keep is empty; expected at least one class name, or None")
        for name in requested:
            if str(name) not in classes and (new_name := new_names.get(str(name))):
                raise ConfigError(f"keep: {name!r} has been renamed; write {new_name!r}")
        classes = list(
            dict.fromkeys(_validate_class_name("keep", name, classes) for name in requested)
        )
    kept = set(classes)
    return classes, {old: new for old, new in new_names.items() if new in kept}


def align_dataset_classes(dataset: Dataset, class_names: Sequence[str]) -> Dataset | None:
    """Return `dataset` with exactly `class_names`, or None if it has boxes of other classes."""
    name_mapping = {name: name for name in dataset.class_names if name in class_names}
    if not name_mapping and list(class_names) == [str(label) for label in range(len(class_names))]:
        name_mapping = dict(
            zip(dataset.class_names, class_names, strict=False)
        )  # unnamed class ids
    splits = {
        name: remap_labels(split, dataset.class_names, name_mapping, class_names)
        for name, split in dataset.splits.items()
    }
    if any(
        len(splits[name].objects) < len(split.objects) for name, split in dataset.splits.items()
    ):
        return None
    return replace(dataset, class_names=list(class_names), splits=splits)


def remap_labels(
    split: Split, old_names: Sequence[str], new_names: Mapping[str, str], classes: Sequence[str]
) -> Split:
    """Return `split` with labels that index `classes`, without objects absent from `new_names`."""
    label_by_name = {name: label for label, name in enumerate(classes)}
    labels = np.array(
        [label_by_name[new_names[name]] if name in new_names else -1 for name in old_names], int
    )
    objects = split.objects.copy()
    objects["label"] = labels[objects["label"]]
    # Of classes that are merged, the one that keeps its name keeps its id.
    ids = {new_names[name]: key for name, key in split.category_ids.items() if name in new_names}
    ids |= {name: key for name, key in split.category_ids.items() if new_names.get(name) == name}
    renamed = {
        names: frozenset(new_names[name] for name in names if name in new_names)
        for names in set(split.annotated_classes.values())
    }
    annotated = {path: renamed[names] for path, names in split.annotated_classes.items()}
    split = replace(split, objects=objects, category_ids=ids, annotated_classes=annotated)
    return split.select_objects(objects["label"] >= 0)


def _normalize_class_name(key: str, value: object) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ConfigError(f"{key}: a class name must be text; got {value!r}")
    return unicodedata.normalize("NFC", str(value).strip())


def _validate_class_name(key: str, value: object, names: Iterable[str]) -> str:
    """Return the normalized `value` if it is in `names`, or raise an error for the config `key`."""
    if (name := _normalize_class_name(key, value)) in names:
        return name
    names_by_casefold = {known.casefold(): known for known in names}
    nearest = difflib.get_close_matches(name.casefold(), names_by_casefold, n=1, cutoff=0)
    hint = f"; the nearest is {names_by_casefold[nearest[0]]!r}" if nearest else ""
    raise ConfigError(f"{key}: no dataset has a class {name!r}{hint}")
