"""Matches, losses and gradients against those of the official YOLOv5 and YOLOv7."""

import numpy as np
import pytest
import torch

from detectors.models import YOLOv5, YOLOv7
from detectors.ops import boxes as box_ops
from detectors.ops.anchors import Grid, GridOutput
from detectors.ops.padding import pad_boxes, sanitize_padding
from detectors.tasks import YOLOv5Task, YOLOv7Task
from tests.helpers import list_match_triples

STRIDES = 8, 16, 32
UNIT_GAINS = {
    "normalise": "levels",
    "box_gain": 1,
    "objectness_gain": (640 / 192) ** 2,
    "class_gain": 1,
    "min_class_scale": 1,
}


class Reference:
    def __init__(self, path):
        self.file = file = {key: torch.from_numpy(x) for key, x in np.load(path).items()}
        self.grid = Grid.build(file["anchors"].float(), STRIDES, [(192 // s,) * 2 for s in STRIDES])
        self.box_indices = [(file["box_image"] == image).nonzero()[:, 0] for image in range(4)]
        boxes = [file["box_xyxy"][rows].float() for rows in self.box_indices]
        labels = [file["box_label"][rows].long() for rows in self.box_indices]
        self.targets = sanitize_padding(pad_boxes(boxes, labels))

    def flatten_levels(self, name):
        levels = [self.file[f"{name}_stride{stride}"] for stride in STRIDES]
        return torch.cat([x.permute(0, 2, 3, 1, 4).flatten(1, 3) for x in levels], 1)

    def list_matches(self, name):
        rows = []
        for image, level, anchor, row, column, box in self.file[name].tolist():
            columns, _, _, start = self.grid.levels[level].tolist()
            prior = start + (row * columns + column) * 3 + anchor
            rows.append((image, prior, self.box_indices[image].tolist().index(box)))
        return sorted(rows)

    def check_losses(self, losses, prefix):
        for term, name in {"box": "box", "objectness": "objectness", "classes": "class"}.items():
            assert losses[term].item() == pytest.approx(
                self.file[f"{prefix}loss_{name}"].item(), rel=1e-5
            )


@pytest.mark.parametrize(
    ("network_class", "task_class", "prefix"),
    [(YOLOv5, YOLOv5Task, ""), (YOLOv7, YOLOv7Task, "dedup_")],
)
@pytest.mark.parametrize("pairs_per_chunk", [1, 1 << 20])
def test_matches_losses_and_gradients(
    test_data_directory, network_class, task_class, prefix, pairs_per_chunk, monkeypatch
):
    monkeypatch.setattr(box_ops, "CPU_PAIRS_PER_CHUNK", pairs_per_chunk)
    reference = Reference(test_data_directory / "reference" / network_class.name / "loss.npz")
    task = task_class(network_class(5), **UNIT_GAINS)
    output = GridOutput(reference.flatten_levels("logits").requires_grad_(), reference.grid)
    matches = task.assign(output, reference.targets)
    assert list_match_triples(getattr(matches, "lead", matches)) == reference.list_matches(
        f"{prefix}matches"
    )

    losses = task.loss(output, reference.targets, matches)
    reference.check_losses(losses, prefix)
    sum(losses.values()).backward()
    torch.testing.assert_close(
        output.logits.grad, reference.flatten_levels(f"{prefix}grad"), atol=1e-6, rtol=0
    )


def test_the_auxiliary_head(test_data_directory):
    reference = Reference(test_data_directory / "reference/yolov7/loss.npz")
    task = YOLOv7Task(YOLOv7(5, auxiliary=True), **UNIT_GAINS)
    output = GridOutput(
        reference.flatten_levels("logits"), reference.grid, reference.flatten_levels("aux_logits")
    )
    matches = task.assign(output, reference.targets)
    assert list_match_triples(matches.lead) == reference.list_matches("dedup_aux_lead_matches")
    assert list_match_triples(matches.auxiliary) == reference.list_matches("dedup_aux_matches")
    reference.check_losses(task.loss(output, reference.targets, matches), "dedup_aux_")
