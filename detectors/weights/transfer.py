"""Initialize a network from a trained model, whose classes may differ."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from detectors.errors import WeightsError
from detectors.models import DetectionNetwork
from detectors.models.base import SHARED_ROW
from detectors.weights.checkpoint import TrainedModel, load_state_dict_strict

MAX_LISTED_NAMES = 100
# Pascal VOC's and Darknet's names, where COCO's differ by more than a space.
VOC_TO_COCO_NAMES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


class TransferResult(NamedTuple):
    """The result of `transfer_weights`.

    Attributes:
        fresh_classes: the classes whose outputs keep their random initialization.
        reset_layers: the layers that have such outputs.
        kept_classes: maps each other class to its name in the source model.
    """

    fresh_classes: list[str]
    reset_layers: list[str]
    kept_classes: dict[str, str]

    def format_summary(self) -> str:
        """Return one line for each field that is not empty."""
        transferred = [
            name if name == source_name else f"{name} (from {source_name})"
            for name, source_name in self.kept_classes.items()
        ]
        lines = {
            "Classes with pretrained outputs": transferred,
            "Classes with reinitialized outputs": self.fresh_classes,
            "Layers with new outputs": self.reset_layers,
        }
        return "\n".join(
            f"{title}: {_format_name_list(names)}" for title, names in lines.items() if names
        )


def _format_name_list(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def match_classes(class_names: Sequence[str], source_names: Sequence[str]) -> dict[str, str]:
    """Map each class to the same source name, or else to the only one that normalizes equally."""
    names_by_key = defaultdict(list)
    for name in source_names:
        names_by_key[_normalize_class_name(name)].append(name)
    matches = {}
    for name in class_names:
        candidates = names_by_key[_normalize_class_name(name)]
        if name in candidates:
            matches[name] = name
        elif len(candidates) == 1:
            matches[name] = candidates[0]
    return matches


def _normalize_class_name(name: str) -> str:
    # A hyphen is removed only between letters: "-1" and "1", or "B-" and "B", are different.
    key = re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", "", name.casefold())
    return VOC_TO_COCO_NAMES.get(key, key)


def transfer_weights(
    source: TrainedModel,
    network: DetectionNetwork,
    class_names: Sequence[str],
    *,
    keep_constant_output: bool = False,
) -> TransferResult:
    """Copy the weights of `source` into `network`, except for the outputs of new classes.

    Classes are paired by `match_classes`, and `network.weights_info` records the outcome. Any
    other difference between the networks raises `WeightsError`.

    Args:
        keep_constant_output: also copy the class output of a one-class network, for a class that
            has no annotations from which to learn a new one.
    """
    _check_same_architecture(source.network, network)
    matches = match_classes(class_names, source.class_names)
    is_constant = source.network.has_constant_class_output and not keep_constant_output
    if is_constant and not network.has_constant_class_output:
        matches = {}
    source_labels = {name: label for label, name in enumerate(source.class_names)}
    label_pairs = [
        (label, source_labels[matches[name]])
        for label, name in enumerate(class_names)
        if name in matches
    ]
    new_classes = [name for name in class_names if name not in matches]

    state = _remap_class_outputs(source.network, network, label_pairs)
    initial_state = network.state_dict()
    for key in network.get_non_transferable_keys(has_new_classes=bool(new_classes)):
        state[key] = initial_state[key]
    load_state_dict_strict(network, state, "the weights file")

    source_layers = source.network.class_rows()
    reset_layers = [x for x in network.class_rows() if new_classes or x not in source_layers]
    network.weights_info = replace(
        source.network.weights_info,
        pretrained_scope="whole",
        reinitialized_layers=tuple(reset_layers),
        matched_class_fraction=len(matches) / len(class_names),
    )
    return TransferResult(new_classes, reset_layers, matches)


def _check_same_architecture(source: DetectionNetwork, target: DetectionNetwork) -> None:
    if source.name != target.name:
        raise WeightsError(
            f"the weights are for {source.name}, not {target.name}; use model={source.name}"
        )
    if (variant := source.arguments.get("variant")) != target.arguments.get("variant"):
        raise WeightsError(
            f"the weights are for {source.name} {variant}, not {target.arguments['variant']}; "
            f"use model.variant={variant}"
        )


def _remap_class_outputs(
    source: DetectionNetwork, target: DetectionNetwork, label_pairs: list[tuple[int, int]]
) -> dict[str, Tensor]:
    """Return the state dict of `source`, with class-dependent rows in the order of `target`.

    `label_pairs` holds (target label, source label). Other classes keep the values of `target`.
    A tensor of incompatible shape stays unchanged, so that loading reports it.
    """
    state, source_rows_by_layer = source.state_dict(), source.class_rows()
    for layer, key, tensor, target_rows in target.list_class_outputs():
        source_rows = source_rows_by_layer.get(layer)
        if source_rows is None:  # such as an auxiliary head that only `target` has
            state[key] = tensor
        elif (
            state[key].shape[1:] == tensor.shape[1:]
            and (source_rows == SHARED_ROW).sum() == (target_rows == SHARED_ROW).sum()
        ):
            merged = tensor.clone()
            for target_label, source_label in [(SHARED_ROW, SHARED_ROW), *label_pairs]:
                merged[target_rows == target_label] = state[key][source_rows == source_label]
            state[key] = merged
    return state
