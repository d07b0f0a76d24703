from unittest.mock import patch

import pytest
import torch

import detectors
from detectors.analysis.explain.coverage import UnmatchedReason, measure_anchor_coverage
from detectors.data import DetectionData
from detectors.errors import ConfigError
from detectors.models import YOLOv3, YOLOv5, registry
from detectors.ops.boxes import box_centers, box_iou, box_wh
from detectors.ops.matching import match_best_anchor
from detectors.tasks import DetectionTask, YOLOv3Task, YOLOv5Task
from detectors.tasks.assignment import AssignmentSpec, StageAssignment
from tests.helpers import make_voc_xml, run_cli, write_image

SMALL_MODEL_OVERRIDES = {
    "rcnn": {"model.pretrained": False, "model.warp_size": 32, "task.regions_per_image": 8},
    "faster_rcnn": {"model.pretrained": False, "task.regions_per_image": 16},
    "ssd": {"model.pretrained": False},
    **{f"yolov{version}": {} for version in (1, 2, 3, 4, 5, 7)},
}


def write_dataset(root, objects, image_size=128):
    for split in ("train", "val"):
        write_image(root / split / f"{split}.png", image_size - (split == "val"), image_size)
        (root / split / f"{split}.xml").write_text(make_voc_xml(objects, 0, 0))
    return root


@pytest.mark.parametrize("model", SMALL_MODEL_OVERRIDES)
def test_every_model_reports_priors_that_overlap_their_boxes(model, tmp_path):
    root = write_dataset(
        tmp_path / "dataset", [("&lt;i&gt;cat", 10, 20, 50, 70), ("dog", 70, 60, 120, 110)]
    )
    result = detectors.explain(
        model, root, tmp_path / "out", image_size=128, overrides=SMALL_MODEL_OVERRIDES[model]
    )
    (sample,) = result.lessons
    assert len(result.rule) == 3 and all(0 <= x < 1e4 for x in sample.losses.values())
    for stage in sample.stages:
        boxes = torch.from_numpy(sample.view.boxes)[stage.gt_index]
        assert len(boxes) and stage.background_count
        if stage.cells is None:
            assert (box_iou(boxes, stage.priors) > 0.2).all()
        else:  # the center cell, or for YOLOv5 and v7 a neighbor
            cell_distance = (box_centers(boxes) - box_centers(stage.cells)).abs() / box_wh(
                stage.cells
            )
            assert cell_distance.max() <= (1 if model in ("yolov5", "yolov7") else 0.5)
    page = result.report.read_text()
    assert "&lt;i&gt;cat" in page and "<i>cat" not in page
    assert all(f"{value:.3f}" in page for value in sample.losses.values())


def test_the_assignment_and_the_rule_follow_task_overrides(shapes_directory, tmp_path):
    def run_explain(ratio):
        overrides = {"task.anchor_ratio": ratio, "task.fit_anchors": False}
        return detectors.explain(
            "yolov5", shapes_directory, tmp_path, samples=1, overrides=overrides
        )

    narrow, wide = run_explain(4), run_explain(8)
    assert len(narrow.lessons[0].stages[0].priors) < len(wide.lessons[0].stages[0].priors)
    assert "a factor of 8" in wide.rule[0]


def test_unmatched_boxes_are_classified_by_reason(tmp_path):
    overlapping_objects = [("a", 40, 40, 80, 80), ("b", 41, 41, 81, 81)]
    data = DetectionData(write_dataset(tmp_path, [("a", 5, 5, 6, 6), *overlapping_objects]), 128)
    assert measure_anchor_coverage(YOLOv3Task(YOLOv3(2)), data).unmatched_boxes == {
        0: UnmatchedReason.SIZE_MISMATCH,
        1: UnmatchedReason.COLLISION,
    }
    assert measure_anchor_coverage(YOLOv5Task(YOLOv5(2)), data).unmatched_boxes == {
        0: UnmatchedReason.SIZE_MISMATCH
    }


def test_the_command_suggests_an_override_that_matches_small_boxes(tmp_path, capsys):
    root = write_dataset(
        tmp_path / "dataset", [("a", 100, 100, 112, 112), ("a", 0, 200, 200, 400)], 512
    )
    options = {"dataset__root": root, "image_size": 64, "task__fit_anchors": "false"}
    run_cli("explain", output=tmp_path / "out", **options)
    stdout = capsys.readouterr().out
    assert "1 of 2 training boxes are unmatched" in stdout and stdout.count("Data:") == 1
    assert "With <code>tile=64</code>, 0.0%" in (tmp_path / "out/report.html").read_text()


class MinimalTask(DetectionTask):
    """A user's task that has no method for `explain`."""

    def assign(self, output, targets):
        return match_best_anchor(output.grid, targets)

    def loss(self, output, targets, matches):
        return {"energy": output.logits.square().mean()}


class CustomMatchesTask(MinimalTask):
    def assign(self, output, targets):
        return {"centers": box_centers(targets.boxes), "valid": targets.valid}


class AnchorFreeTask(CustomMatchesTask):
    def describe_assignment(self):
        descriptions = {"energy": "Mean squared logit"}
        return AssignmentSpec(["One point per box."], None, loss_descriptions=descriptions)

    def extract_stage_assignments(self, output, matches, image_index):
        centers = matches["centers"][image_index, matches["valid"][image_index]]
        points = torch.cat([centers - 0.5, centers + 0.5], 1)
        return [StageAssignment("", "points", 64, points, torch.arange(len(points)), 63)]


class OverriddenAssignTask(YOLOv5Task):
    assign = MinimalTask.assign


@pytest.fixture
def explain_task(tmp_path):
    """Return a function that registers a model with a task class and explains it."""
    root = write_dataset(tmp_path / "dataset", [("cat", 10, 20, 50, 70)])

    def run_explain(task_class):
        model = detectors.register(task=task_class)(type("Custom", (YOLOv5,), {}))
        return detectors.explain(model, root, tmp_path / "out", image_size=128)

    with patch.dict(registry.NETWORK_REGISTRY), patch.dict(registry.REGISTERED_TARGETS):
        yield run_explain


@pytest.mark.parametrize("task_class", [MinimalTask, OverriddenAssignTask])
def test_a_registered_task_is_explained_without_an_inherited_rule(explain_task, task_class):
    result = explain_task(task_class)
    assert result.lessons[0].stages[0].gt_index.tolist() == [0]
    assert result.rule == [] and result.reach.lost_share == 0


def test_an_anchor_free_task_converts_its_own_matches(explain_task):
    result = explain_task(AnchorFreeTask)
    assert result.rule == ["One point per box."]
    assert (result.reach.box_count, result.reach.lost_share) == (1, 0)
    page = result.report.read_text()
    assert "Of 64 points" in page and "Mean squared logit" in page


def test_an_unknown_match_type_names_the_method_to_override(explain_task):
    with pytest.raises(ConfigError, match=r"got dict on GridOutput.*extract_stage_assignments"):
        explain_task(CustomMatchesTask)
