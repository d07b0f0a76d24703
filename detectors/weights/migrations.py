"""Migrations of the checkpoints, run configs and exports that earlier releases stored.

Release 0.2.0 wrote format 1. A migrated run continues with the behavior that it started with.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from detectors.preprocessing import Preprocessing

if TYPE_CHECKING:
    from detectors.models import DetectionNetwork


VERSION_1_FINE_TUNING = {
    "pretrained_lr_factor": 0.33,
    "output_lr_factor": 0.33,
    "freeze_statistics": False,
    "start_share": 0.0,
}


def migrate_from_version_1(network: DetectionNetwork) -> None:
    """Update `network` in place, after it has loaded a state dict of format 1."""
    from detectors.models import YOLOv5, YOLOv7  # imports torch, which an export does not need

    if network.num_classes == 1 and isinstance(network, YOLOv5 | YOLOv7):
        network.reset_class_output()  # it was not trained, but it scaled every score


def migrate_preprocessing(stored: Preprocessing, network: DetectionNetwork) -> Preprocessing:
    """Return `stored` with a `trim_to` that suits `network`; up to 0.3.0 it was always 32."""
    if stored.trim_to is None:
        return stored
    return replace(stored, trim_to=math.lcm(stored.trim_to, network.padding_multiple))


def migrate_training_state(checkpoint: dict[str, Any]) -> None:
    """Add to a Lightning `checkpoint`, in place, the training state that format 1 lacks."""
    checkpoint.setdefault("fine_tuning", dict(VERSION_1_FINE_TUNING))
    if not checkpoint.get("optimizer_states"):
        return
    groups = checkpoint["optimizer_states"][0]["param_groups"]
    if all("hidden" in group for group in groups):  # only Muon has this key in every group
        for group in groups:
            group.setdefault("vector_lr_factor", 1.0)
    # The learning rate was zero only at the end of the schedule.
    end_step = math.inf if any(group["lr"] for group in groups) else checkpoint["global_step"]
    checkpoint.setdefault("timeline", [0, end_step])


def migrate_export_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Return an export's metadata with the keys that format 1 lacks."""
    return {"precision": "32", "batch_size": None, "nms_overlap": "iou", "score_floor": 0} | stored


def migrate_run_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a run's `config.yaml` with the values that release 0.2.0 used but did not store."""
    if "automatic" in stored:
        return stored
    lr_factor = stored["recipe"].get(
        "pretrained_lr_factor", VERSION_1_FINE_TUNING["pretrained_lr_factor"]
    )
    recipe = VERSION_1_FINE_TUNING | {"output_lr_factor": lr_factor} | stored["recipe"]
    recipe["compile"] = recipe.get("compile") is True  # "auto" was the default, not a choice
    task = stored["task"]
    if task.get("_target_") == "detectors.tasks.YOLOv4Task":
        task = {"oversize_gain": 0, **task}
    dataset = {"max_left_out": 1, **stored["dataset"]}
    defaults: dict[str, Any] = {"tile": None, "max_detections": 100, "automatic": []}
    return defaults | stored | {"task": task, "recipe": recipe, "dataset": dataset}
