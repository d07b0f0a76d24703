"""The assignments and losses of YOLOv1 to v4, against naive loops."""

import math
from functools import cache

import pytest
import torch
from hypothesis import given
from torchvision import ops

from detectors.data import DetectionData
from detectors.models import YOLOv1, YOLOv2, YOLOv3, YOLOv4
from detectors.ops.anchors import Grid, GridOutput
from detectors.ops.padding import pad_boxes, sanitize_padding
from detectors.tasks import YOLOv1Task, YOLOv2Task, YOLOv3Task, YOLOv4Task
from tests.helpers import list_match_triples, make_random_targets, seed_strategy

HEIGHT, WIDTH = SIZE = 128, 192


@cache
def build_network(network_class):
    return network_class(3, image_size=SIZE) if network_class is YOLOv1 else network_class(3)


class ReferenceCase:
    """Random outputs and boxes, with the priors and predictions listed one by one."""

    def __init__(self, network_class, seed):
        self.network = network = build_network(network_class)
        self.priors = [
            (stride, row, column, *anchor)
            for stride, anchors in zip(network.strides, network.anchors.tolist(), strict=True)
            for row in range(HEIGHT // stride)
            for column in range(WIDTH // stride)
            for anchor in anchors
        ]
        shapes = [(HEIGHT // stride, WIDTH // stride) for stride in network.strides]
        logits = torch.randn(3, len(self.priors), 8, generator=torch.Generator().manual_seed(seed))
        self.output = GridOutput(logits / 2, Grid.build(network.anchors, network.strides, shapes))
        self.targets = sanitize_padding(make_random_targets([12, 0, 3], SIZE, seed=seed))
        self.predicted = network.decode_boxes(self.output.logits, self.output.grid.priors)

    def iter_box_priors(self):
        for image, box in self.targets.valid.nonzero().tolist():
            x1, y1, x2, y2 = self.targets.boxes[image, box].tolist()
            x, y = (x1 + x2) / 2, (y1 + y2) / 2
            cell_priors = [
                p for p, (s, r, c, *_) in enumerate(self.priors) if (r, c) == (y // s, x // s)
            ]
            yield image, box, cell_priors

    def compute_iou(self, image, prior, box, iou_fn=ops.box_iou):
        return iou_fn(
            self.predicted[image, prior, None], self.targets.boxes[image, box, None]
        ).item()

    def compute_shape_iou(self, image, prior, box):
        x1, y1, x2, y2 = self.targets.boxes[image, box].tolist()
        width, height = self.priors[prior][3:]
        overlap = min(width, x2 - x1) * min(height, y2 - y1)
        return overlap / (width * height + (x2 - x1) * (y2 - y1) - overlap)

    def match_best_priors(self, score_fn):
        box_by_prior = {}
        for image, box, cell_priors in self.iter_box_priors():
            box_by_prior[image, max(cell_priors, key=lambda prior: score_fn(image, prior, box))] = (
                box
            )
        return sorted((*key, box) for key, box in box_by_prior.items())

    def compute_ignore_mask(self, threshold):
        return torch.stack(
            [
                (ops.box_iou(predicted, boxes[valid]) > threshold).any(1)
                for predicted, boxes, _, valid in zip(self.predicted, *self.targets, strict=True)
            ]
        )

    def list_negative_logits(self, rows, ignore_iou=1):
        """Return the objectness logits that are neither matched nor ignored."""
        negative = ~self.compute_ignore_mask(ignore_iou)
        for image, prior, _ in rows:
            negative[image, prior] = False
        return self.output.logits[..., 4][negative].tolist()

    def iter_pairs(self, rows):
        """Yield logits, center offset, size relative to the anchor, 2 - area, and label."""
        for image, prior, box in rows:
            stride, row, column, width, height = self.priors[prior]
            x1, y1, x2, y2 = self.targets.boxes[image, box].tolist()
            yield (
                self.output.logits[image, prior].tolist(),
                [(x1 + x2) / 2 / stride - column, (y1 + y2) / 2 / stride - row],
                [(x2 - x1) / width, (y2 - y1) / height],
                2 - (x2 - x1) * (y2 - y1) / (WIDTH * HEIGHT),
                self.targets.labels[image, box].item(),
            )

    def check_task(self, task, rows, total, ignore_iou=None):
        matches = task.assign(self.output, self.targets)
        assert list_match_triples(matches) == rows
        assert ignore_iou is None or matches.ignored.equal(self.compute_ignore_mask(ignore_iou))
        losses = task.loss(self.output, self.targets, matches)
        assert sum(losses.values()).item() == pytest.approx(total / 3, rel=1e-4)


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


def compute_bce(logit, target):
    return -target * math.log(compute_sigmoid(logit)) - (1 - target) * math.log(
        1 - compute_sigmoid(logit)
    )


@given(seed_strategy)
def test_yolov1(seed):
    case = ReferenceCase(YOLOv1, seed)
    rows = case.match_best_priors(case.compute_iou)
    total = 0.5 * sum(x**2 for x in case.list_negative_logits(rows))
    for row, (logits, center, scale, _, label) in zip(rows, case.iter_pairs(rows), strict=True):
        total += 5 * math.dist(logits[:4], [*center, *map(math.sqrt, scale)]) ** 2
        total += (logits[4] - case.compute_iou(*row)) ** 2
        total += sum((x - (c == label)) ** 2 for c, x in enumerate(logits[5:]))
    case.check_task(YOLOv1Task(case.network), rows, total)


@pytest.mark.parametrize(("target", "gamma"), [("iou", None), ("one", 2)])
@given(seed_strategy)
def test_yolov2(target, gamma, seed):
    def compute_confidence_loss(logit, target_value):
        return (compute_sigmoid(logit) - target_value) ** 2 * (
            compute_bce(logit, target_value) if gamma else 1
        )

    case = ReferenceCase(YOLOv2, seed)
    rows = case.match_best_priors(case.compute_shape_iou)
    total = sum(compute_confidence_loss(x, 0) for x in case.list_negative_logits(rows, 0.6))
    for row, (logits, center, scale, weight, label) in zip(
        rows, case.iter_pairs(rows), strict=True
    ):
        predicted = [*map(compute_sigmoid, logits[:2]), *logits[2:4]]
        total += weight * math.dist(predicted, [*center, *map(math.log, scale)]) ** 2
        total += 5 * compute_confidence_loss(
            logits[4], case.compute_iou(*row) if target == "iou" else 1
        )
        total += math.log(sum(map(math.exp, logits[5:]))) - logits[5 + label]
    gains = {"box_gain": 1, "objectness_gain": 5, "class_gain": 1}
    task = YOLOv2Task(case.network, confidence_target=target, focal_gamma=gamma, **gains)
    case.check_task(task, rows, total, 0.6)


@given(seed_strategy)
def test_yolov3(seed):
    case = ReferenceCase(YOLOv3, seed)
    rows = case.match_best_priors(case.compute_shape_iou)
    total = sum(compute_bce(x, 0) for x in case.list_negative_logits(rows, 0.5))
    for logits, center, scale, weight, label in case.iter_pairs(rows):
        total += weight * sum(map(compute_bce, logits[:2], center))
        total += weight * math.dist(logits[2:4], map(math.log, scale)) ** 2 / 2
        total += compute_bce(logits[4], 1) + sum(
            compute_bce(x, c == label) for c, x in enumerate(logits[5:])
        )
    case.check_task(YOLOv3Task(case.network, ignore_iou=0.5), rows, total, 0.5)


@pytest.mark.parametrize(
    ("iou_type", "iou_fn"), [("ciou", ops.complete_box_iou), ("giou", ops.generalized_box_iou)]
)
@given(seed_strategy)
def test_yolov4(iou_type, iou_fn, seed):
    case, rows = ReferenceCase(YOLOv4, seed), []
    for image, box, cell_priors in case.iter_box_priors():
        shape_ious = {prior: case.compute_shape_iou(image, prior, box) for prior in cell_priors}
        rows += [
            (image, p, box)
            for p in cell_priors
            if shape_ious[p] > 0.213 or shape_ious[p] == max(shape_ious.values())
        ]
    total = sum(compute_bce(x, 0) for x in case.list_negative_logits(rows, 0.7))
    total += sum(compute_bce(case.output.logits[key][4], 1) for key in {row[:2] for row in rows})
    for row, (logits, *_, label) in zip(rows, case.iter_pairs(rows), strict=True):
        total += 5 * (1 - case.compute_iou(*row, iou_fn))
        total += sum(compute_bce(x, 0.95 if c == label else 0.05) for c, x in enumerate(logits[5:]))
    task = YOLOv4Task(
        case.network, box_loss=iou_type, label_smoothing=0.1, oversize_gain=0, box_gain=5
    )
    case.check_task(task, sorted(rows), total, 0.7)


@pytest.mark.parametrize(("scope", "is_kept"), [("scratch", False), ("whole", True)])
def test_a_pretrained_head_keeps_anchors_with_high_recall(shapes_directory, scope, is_kept):
    network = YOLOv2(4)
    network.update_weights_info(pretrained_scope=scope)
    before = network.anchors.clone()
    YOLOv2Task(network).adapt_to_data(DetectionData(shapes_directory, 320))
    assert network.anchors.equal(before) == is_kept


def test_yolov4_penalizes_only_boxes_above_the_size_limit():
    network, targets = (
        YOLOv4(1),
        pad_boxes([torch.tensor([[20.0, 20, 50, 50]])], [torch.zeros(1).long()]),
    )
    output = network(torch.rand(1, 3, 64, 64))

    def compute_size_gradient(logit, gain):
        logits = torch.full_like(output.logits, logit, requires_grad=True)
        task = YOLOv4Task(network, oversize_gain=gain)
        task.compute_losses(output._replace(logits=logits), targets)[0]["box"].backward()
        return logits.grad[..., 2:4].max().item()

    assert compute_size_gradient(5.0, 0) < 0.01 and compute_size_gradient(5.0, 0.1) > 0.4
    assert compute_size_gradient(0.0, 0.1) == compute_size_gradient(0.0, 0)
