"""YOLOv7's assignment and loss."""

from collections.abc import Sequence
from typing import NamedTuple

from detectors.errors import validate_int, validate_range
from detectors.models.yolo import YOLO
from detectors.ops.anchors import GridOutput
from detectors.ops.matching import match_neighbors, match_simota, select_unique_priors
from detectors.ops.padding import batched_gather
from detectors.structures import Matches, Targets
from detectors.tasks.assignment import AssignmentSpec, StageAssignment, convert_grid_matches
from detectors.tasks.base import LossDict
from detectors.tasks.recipe import Recipe
from detectors.tasks.yolov5 import YOLOv5Task


class HeadMatches(NamedTuple):
    """The matches of the lead head, and of the auxiliary head if there is one."""

    lead: Matches
    auxiliary: Matches | None


class YOLOv7Task(YOLOv5Task):
    """YOLOv5's loss, on the matches that SimOTA selects from YOLOv5's.

    A prior that several boxes match is a single candidate, whereas the original repeats it.

    Args:
        top_ious: a box's dynamic k is the sum of its `top_ious` highest IoUs. The default is 10,
            or 20 with an auxiliary head.
        iou_weight: the weight of the log IoU in the matching cost, relative to the class loss.
    """

    def __init__(
        self,
        network: YOLO,
        recipe: Recipe | None = None,
        *,
        fit_anchors: bool | str = "auto",
        anchor_ratio: float = 4.0,
        top_ious: int | None = None,
        iou_weight: float = 3.0,
        auxiliary_gain: float = 0.25,
        normalise: str = "positives",
        box_gain: float = 0.05,
        objectness_gain: float = 1.0,
        class_gain: float = 0.5,
        min_class_scale: float = 0.125,
        level_gains: Sequence[float] = (4.0, 1.0, 0.4),
        class_names: Sequence[str] | None = None,
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            network,
            recipe,
            fit_anchors=fit_anchors,
            anchor_ratio=anchor_ratio,
            normalise=normalise,
            box_gain=box_gain,
            objectness_gain=objectness_gain,
            class_gain=class_gain,
            min_class_scale=min_class_scale,
            level_gains=level_gains,
            class_names=class_names,
            image_size=image_size,
        )
        if top_ious is None:
            top_ious = 20 if network.arguments.get("auxiliary") else 10
        validate_int("top_ious", top_ious)
        validate_range("iou_weight", iou_weight, 0)
        validate_range("auxiliary_gain", auxiliary_gain, 0)
        self.top_ious, self.iou_weight, self.auxiliary_gain = top_ious, iou_weight, auxiliary_gain

    def assign(self, output: GridOutput, targets: Targets) -> HeadMatches:  # type: ignore[override]
        """Match both heads by the lead head's predictions; the auxiliary head gets more cells."""

        def match_head(use_all_neighbors: bool) -> Matches:
            grid = output.grid
            candidates = match_neighbors(
                grid, targets, max_ratio=self.anchor_ratio, use_all_neighbors=use_all_neighbors
            )
            index, valid = select_unique_priors(candidates, len(grid.priors))
            logits = batched_gather(output.logits, index)
            boxes = self.network.decode_boxes(logits, grid.priors[index])
            return match_simota(
                index,
                valid,
                boxes,
                logits,
                targets,
                top_ious=self.top_ious,
                iou_weight=self.iou_weight,
            )

        lead = match_head(use_all_neighbors=False)
        auxiliary = None if output.auxiliary is None else match_head(use_all_neighbors=True)
        return HeadMatches(lead, auxiliary)

    def loss(self, output: GridOutput, targets: Targets, matches: HeadMatches) -> LossDict:  # type: ignore[override]
        lead = super().loss(output, targets, matches.lead)
        if output.auxiliary is None or matches.auxiliary is None:
            return lead
        auxiliary = super().loss(
            GridOutput(output.auxiliary, output.grid), targets, matches.auxiliary
        )
        return {name: lead[name] + self.auxiliary_gain * auxiliary[name] for name in lead}

    def get_lead_matches(self, matches: HeadMatches) -> Matches:
        return matches.lead

    def describe_assignment(self) -> AssignmentSpec:
        rule = (
            "The candidates are YOLOv5's matches: anchors within a factor of "
            f"{self.anchor_ratio:g} of the box size, in the center cell and two neighbors.",
            "SimOTA assigns each box to its k candidates of lowest cost, where k is the sum of "
            f"its {self.top_ious} highest IoUs, so the assignment changes during training.",
            "Every other prior is a negative.",
        )
        return AssignmentSpec(rule, max_anchor_ratio=self.anchor_ratio)

    def extract_stage_assignments(
        self, output: GridOutput, matches: HeadMatches, image_index: int
    ) -> list[StageAssignment]:
        heads = {"Lead head": matches.lead, "Auxiliary head": matches.auxiliary}
        return [
            convert_grid_matches(output, head_matches, image_index, title)
            for title, head_matches in heads.items()
            if head_matches is not None
        ]
