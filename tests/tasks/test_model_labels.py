"""Model-labelled boxes: their encoding, their conflicts and their effect on each task's loss."""

import pytest
import torch
from hypothesis import given

from detectors.ops import tensor_nms
from detectors.ops.boxes import box_iou
from detectors.ops.padding import pad_boxes
from detectors.structures import Detections
from detectors.tasks.model_labels import add_detections, fuse_views, list_label_names
from tests.helpers import make_random_boxes, make_random_targets, seed_strategy
from tests.small_networks import reduce_width
from tests.tasks.test_task_contract import NAMES, compute_total_loss, make_task

BOX, OTHER_BOX = [8.0, 8, 40, 40], [60.0, 60, 90, 90]


def make_detections(boxes, scores, labels):
    return Detections(torch.tensor(boxes), torch.tensor(scores), torch.tensor(labels))


@pytest.mark.parametrize(
    ("existing_label", "new_score", "expected"),
    [
        (0, 0.9, ["cat", "dog (model-labelled)"]),
        (2, 0.9, ["cat (model-labelled)", "dog (model-labelled)"]),
        (4, 0.6, ["dog (model-labelled)"] * 2),
        (4, 0.4, ["cat? (model-labelled)", "dog? (model-labelled)"]),
    ],
)
def test_a_confident_detection_replaces_only_an_uncertain_box(existing_label, new_score, expected):
    existing = make_detections([BOX], [0.3], [existing_label])
    new = make_detections([BOX, OTHER_BOX], [new_score] * 2, [1, 1])
    names = list_label_names(["cat", "dog"])
    assert [names[x] for x in add_detections(existing, new, 0.5, 2).labels] == expected


@given(seed_strategy)
def test_annotated_boxes_stay_and_no_detection_duplicates_them(seed):
    boxes = make_random_boxes(30, (32, 32), seed, min_size=12)
    labels = torch.zeros(30, dtype=torch.int64)
    annotated = Detections(boxes[:3], torch.ones(3), labels[:3])
    new = Detections(boxes[3:], torch.linspace(1, 0, 27), labels[3:])
    result = add_detections(annotated, new, 0.5, 1)
    assert torch.equal(result.boxes[result.labels == 0], annotated.boxes)
    is_distinct = box_iou(new.boxes[:, None], annotated.boxes).amax(1) <= 0.5
    assert torch.equal(result.boxes[3:], new.boxes[is_distinct])


def test_fused_views_average_the_scores_and_boxes_of_each_object():
    shifted_box = [x + 5 for x in BOX]
    first = make_detections([OTHER_BOX, BOX], [0.9, 0.8], [0, 0])
    second = make_detections([shifted_box, OTHER_BOX], [0.4, 0.2], [0, 1])
    boxes, scores, labels = fuse_views([first, second])
    assert scores.tolist() == pytest.approx([0.6, 0.45, 0.1]) and labels.tolist() == [0, 0, 1]
    torch.testing.assert_close(boxes, torch.tensor([[x + 1 for x in BOX], OTHER_BOX, OTHER_BOX]))


@given(seed_strategy)
def test_a_view_fused_with_itself_is_unchanged_and_with_an_empty_one_is_halved(seed):
    boxes = make_random_boxes(8, (64, 64), seed, min_size=4)
    view = Detections(boxes, torch.linspace(0.9, 0.1, 8), torch.arange(8))
    empty = view.select(slice(0))
    torch.testing.assert_close(fuse_views([view, view]), view)
    torch.testing.assert_close(fuse_views([empty, view]), view._replace(scores=view.scores / 2))
    assert not len(fuse_views([empty, empty]).scores)


@pytest.mark.parametrize("name", NAMES)
def test_uncertain_boxes_are_neither_objects_nor_background(name, monkeypatch):
    task, images = make_task(name, size=64), torch.rand(2, 3, 64, 64)
    if name not in ("YOLOv5", "YOLOX"):  # already narrow
        reduce_width(task.network)
    task.teacher.is_active = True
    boxes = make_random_boxes(100, (64, 64))

    def compute_gradient(boxes, label, is_valid=True):
        torch.manual_seed(0)
        task.zero_grad()
        labels = torch.full((len(boxes),), label)
        targets = pad_boxes([boxes] * 2, [labels] * 2)
        targets.valid.fill_(is_valid)
        compute_total_loss(task, images, targets).backward()
        return torch.cat([x.grad.flatten() for x in task.parameters() if x.grad is not None])

    annotated, model_labelled = (compute_gradient(boxes[:2], label) for label in (1, 3 + 1))
    assert torch.equal(annotated, model_labelled)
    background = compute_gradient(boxes, 0, is_valid=False)
    assert torch.allclose(compute_gradient(boxes + 1000, 6 + 1), background)
    assert not torch.allclose(compute_gradient(boxes, 6 + 1), background)

    monkeypatch.setattr(tensor_nms, "nms", lambda boxes, scores, iou: scores.argsort())
    targets = make_random_targets([3, 0], classes=9).to("meta")
    assert compute_total_loss(task.to("meta"), images.to("meta"), targets).is_meta
