import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from detectors.ops.nms import PostprocessConfig, postprocess_detections
from tests.helpers import make_random_boxes, seed_strategy


def run_reference_nms(boxes, scores, config, iou_type):
    """Return the (row, label) pairs that naive greedy NMS keeps."""
    iou_matrix = {"iou": ops.box_iou, "diou": ops.distance_box_iou}[iou_type](boxes, boxes).tolist()
    candidates = [
        (score, row, label)
        for row, by_label in enumerate(scores.tolist())
        for label, score in enumerate(by_label)
        if score > config.confidence and (config.multi_label or score == max(by_label))
    ]
    kept = []
    for _, row, label in sorted(candidates, reverse=True):
        if all(
            kept_label != label or iou_matrix[row][kept_row] <= config.iou
            for kept_row, kept_label in kept
        ):
            kept.append((row, label))
    return kept[: config.max_detections]


@pytest.mark.parametrize("iou_type", ["iou", "diou"])
@given(seed_strategy, st.booleans(), st.sampled_from([3, 40, 1000]), st.sampled_from([0.02, 0.5]))
def test_postprocessing_matches_reference_nms(iou_type, seed, multi_label, max_detections, iou):
    boxes = make_random_boxes(300, seed=seed, min_size=30)
    scores = torch.randperm(900, generator=torch.Generator().manual_seed(seed)).view(300, 3) / 900
    config = PostprocessConfig(0.2005, iou, max_detections, multi_label)
    rows, labels = map(list, zip(*run_reference_nms(boxes, scores, config, iou_type), strict=True))
    # The other images in the batch need fewer iterations, or have no candidates.
    batch = torch.stack([scores * (scores > 0.99), scores, 0 * scores])
    sparse, actual, empty = postprocess_detections(boxes.expand(3, -1, -1), batch, config, iou_type)
    assert sparse.scores.equal(actual.scores[actual.scores > 0.99]) and not len(empty.scores)
    assert actual.labels.tolist() == labels
    assert actual.boxes.equal(boxes[rows]) and actual.scores.equal(scores[rows, labels])
    arrays = boxes[None].numpy(), scores[None].numpy()
    (from_arrays,) = postprocess_detections(*arrays, config, iou_type)
    assert all(torch.from_numpy(x).equal(y) for x, y in zip(from_arrays, actual, strict=True))


@pytest.mark.parametrize("iou_type", ["iou", "diou"])
@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy])
def test_nothing_above_the_threshold_gives_empty_arrays(iou_type, count, convert):
    boxes, scores = make_random_boxes(count)[None], torch.zeros(1, count, 3)
    (actual,) = postprocess_detections(
        convert(boxes), convert(scores), PostprocessConfig(), iou_type
    )
    assert [part.shape for part in actual] == [(0, 4), (0,), (0,)]


def test_agnostic_suppression_ignores_classes():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]]])
    scores = torch.tensor([[[0.9, 0], [0, 0.8], [0, 0.7]]])
    for iou_type in ("iou", "diou"):
        by_class, agnostic = (
            postprocess_detections(boxes, scores, PostprocessConfig(agnostic=x), iou_type)[0]
            for x in (False, True)
        )
        assert by_class.labels.tolist() == [0, 1, 1] and agnostic.boxes[:, 0].tolist() == [0, 50]
