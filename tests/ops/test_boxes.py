import pytest
import torch
from hypothesis import given
from torchvision import ops

from detectors.ops import boxes as box_ops
from detectors.ops.anchors import cluster_anchors, compute_mean_best_iou
from detectors.ops.boxes import box_centers, box_from_center_wh, box_iou, box_wh, box_wh_iou
from detectors.ops.padding import pack_targets
from detectors.structures import Targets
from tests.helpers import make_random_boxes, make_random_targets, seed_strategy

REFERENCE_FUNCTIONS = {
    "iou": ops.box_iou,
    "giou": ops.generalized_box_iou,
    "diou": ops.distance_box_iou,
    "ciou": ops.complete_box_iou,
}


@pytest.mark.parametrize("iou_type", REFERENCE_FUNCTIONS)
@given(seed_strategy)
def test_box_iou_matches_torchvision(iou_type, seed):
    a, b = make_random_boxes(7, seed=seed), make_random_boxes(5, seed=seed + 1)
    torch.testing.assert_close(
        box_iou(a[:, None], b, iou_type), REFERENCE_FUNCTIONS[iou_type](a, b)
    )


@pytest.mark.parametrize("iou_type", REFERENCE_FUNCTIONS)
def test_half_precision_and_boxes_without_area_give_finite_gradients(iou_type):
    boxes = torch.tensor([[0, 0, 600, 600], [5, 5, 6, 6], [3, 3, 3, 3]]).half().requires_grad_()
    iou = box_iou(boxes[:, None], boxes.detach(), iou_type)
    iou[:2].sum().backward()
    assert iou.isfinite().all() and boxes.grad.isfinite().all()
    assert iou[0, 0].item() == pytest.approx(1)


@given(seed_strategy)
def test_center_and_wh_round_trip(seed):
    boxes = make_random_boxes(9, seed=seed)
    torch.testing.assert_close(box_from_center_wh(box_centers(boxes), box_wh(boxes)), boxes)
    centered = box_from_center_wh(torch.zeros(2), box_wh(boxes))
    expected = ops.box_iou(centered, centered)
    torch.testing.assert_close(box_wh_iou(box_wh(boxes)[:, None], box_wh(boxes)), expected)


@given(seed_strategy)
def test_iou_chunks_concatenate_to_full_matrix(seed):
    boxes, targets = (
        make_random_boxes(40, seed=seed),
        make_random_targets([11, 0, 3], seed=seed + 1),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(box_ops, "CPU_PAIRS_PER_CHUNK", 3 * 40 * 3)
        chunks = [iou for _, iou in box_ops.iter_iou_chunks(boxes[None], targets)]
    iou = torch.cat(chunks, 1)
    assert len(chunks) > 1 and (iou[~targets.valid] <= -1).all()
    torch.testing.assert_close(iou[targets.valid], ops.box_iou(targets.boxes[targets.valid], boxes))


@given(seed_strategy)
def test_pack_targets_preserves_boxes_and_labels(seed):
    full = make_random_targets([40, 40], seed=seed)
    valid = full.valid & (torch.rand(2, 40, generator=torch.Generator().manual_seed(seed)) < 0.3)
    result = pack_targets(Targets(full.boxes, full.labels, valid))
    assert result.valid.shape[1] in (8, 16, 32)
    assert result.boxes[result.valid].equal(full.boxes[valid])
    assert result.labels[result.valid].equal(full.labels[valid])


def test_cluster_anchors_recovers_cluster_centers():
    expected = torch.tensor([[10.0, 20], [60, 30], [200, 220]])
    boxes = expected.repeat(100, 1) * (1 + 0.03 * torch.randn(300, 2))
    torch.testing.assert_close(cluster_anchors(boxes, 3), expected, rtol=0.02, atol=0)


def test_cluster_anchors_handles_fewer_boxes_than_anchors():
    boxes = torch.tensor([[10.0, 20]])
    anchors = cluster_anchors(boxes, 9)
    assert anchors.shape == (9, 2) and compute_mean_best_iou(boxes, anchors) == pytest.approx(1)
