"""Coding, matching, pooling and sampling for SSD and the R-CNNs, compared with torchvision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops
from torchvision.models.detection import _utils as detection_utils

from detectors.ops import boxes as box_ops
from detectors.ops.anchors import generate_priors
from detectors.ops.boxes import BoxCoder
from detectors.ops.matching import (
    SampledMatches,
    match_by_iou,
    mine_hard_negatives,
    sample_balanced,
)
from detectors.ops.padding import pad_boxes, sanitize_padding
from detectors.ops.roi import roi_align, roi_pool, warp_regions
from detectors.ops.tensor_nms import select_top_proposals
from tests.helpers import make_random_boxes, seed_strategy


@given(seed_strategy)
def test_box_coder_matches_torchvision_and_round_trips(seed):
    boxes, priors = (
        make_random_boxes(30, seed=seed, min_size=3),
        make_random_boxes(30, seed=seed + 1, min_size=3),
    )
    deltas, reference_coder = (
        BoxCoder().encode(boxes, priors),
        detection_utils.BoxCoder((10, 10, 5, 5)),
    )
    torch.testing.assert_close(
        deltas, reference_coder.encode_single(boxes, priors), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(BoxCoder().decode(deltas, priors), boxes, atol=1e-3, rtol=0)
    expected = ops.clip_boxes_to_image(reference_coder.decode_single(9 * deltas, priors), (90, 128))
    torch.testing.assert_close(
        BoxCoder().decode(9 * deltas, priors, (90, 128)), expected, atol=1e-2, rtol=0
    )


@pytest.mark.parametrize(
    ("best", "low", "high", "matcher"),
    [
        ("owns", 0.5, 0.5, detection_utils.SSDMatcher(0.5)),
        ("counts", 0.3, 0.7, detection_utils.Matcher(0.7, 0.3, allow_low_quality_matches=True)),
        (None, 0.3, 0.5, detection_utils.Matcher(0.5, 0.3)),
    ],
)
@given(seed_strategy, st.sampled_from([1, 1 << 20]))
def test_match_by_iou_matches_torchvision(best, low, high, matcher, seed, pairs_per_chunk):
    priors = generate_priors(torch.tensor([[32.0, 32], [64, 32], [40, 80]]), (8, 8), (16, 16))
    boxes = make_random_boxes(12, seed=seed).round()
    targets = sanitize_padding(pad_boxes([boxes, boxes[:0], boxes[:2]]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(box_ops, "CPU_PAIRS_PER_CHUNK", pairs_per_chunk)
        actual = match_by_iou(priors[None], targets, low=low, high=high, best=best)
    match_indices = actual.gt_index.where(actual.positive, torch.where(actual.negative, -1, -2))
    assert match_indices[0].equal(matcher(ops.box_iou(boxes, priors)))
    assert match_indices[2].equal(matcher(ops.box_iou(boxes[:2], priors)))
    assert actual.negative[1].all()


def make_sampled_matches(positive_count, negative_count, count=100):
    index = torch.arange(count)[None]
    return SampledMatches(index, index, index < positive_count, index >= count - negative_count)


@given(st.integers(0, 40), st.integers(0, 50))
def test_sample_balanced_respects_counts_and_labels(positive_count, negative_count):
    sample = sample_balanced(make_sampled_matches(positive_count, negative_count), 32, 0.25)
    assert sample.positive.sum() == min(positive_count, 8)
    assert sample.negative.sum() == min(negative_count, 32 - min(positive_count, 8))
    assert (sample.prior_index[sample.positive] < positive_count).all()
    assert (sample.prior_index[sample.negative] >= 100 - negative_count).all()
    assert len(sample.prior_index.unique()) == 32 and sample.gt_index.equal(sample.prior_index)


@pytest.mark.parametrize(("positive_count", "first_kept"), [(4, 88), (0, 95), (30, 50)])
def test_mining_keeps_the_hardest_negatives(positive_count, first_kept):
    losses = torch.arange(100.0)[None]
    mined = mine_hard_negatives(
        make_sampled_matches(positive_count, 50), losses, ratio=3, count_when_empty=5
    )
    assert mined.negative[0].nonzero()[:, 0].tolist() == list(range(first_kept, 100))


@given(seed_strategy)
def test_roi_ops_and_gradients_match_torchvision(seed):
    features = torch.randn(
        2, 5, 6, 8, generator=torch.Generator().manual_seed(seed)
    ).requires_grad_()
    regions = make_random_boxes(14, (96, 128), seed).view(2, 7, 4)
    actual = roi_align(features, regions, 7, 16).flatten(0, 1).permute(0, 3, 1, 2)
    expected = ops.roi_align(features, list(regions), 7, 1 / 16, 2, aligned=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(x.square().sum(), features) for x in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    assert (
        roi_pool(features, regions, 7, 16)[1, 2]
        .permute(2, 0, 1)
        .equal(ops.roi_pool(features[1:], [regions[1, 2:3]], 7, 1 / 16)[0])
    )


def test_warp_regions_crops_region_with_context():
    image, region = torch.rand(3, 60, 90), torch.tensor([[20.0, 10, 44, 34]])
    torch.testing.assert_close(
        warp_regions(image[None], region[None], 24, 0)[0], image[:, 10:34, 20:44]
    )
    torch.testing.assert_close(
        warp_regions(image[None], region[None], 32, 4 / 32)[0], image[:, 6:38, 16:48]
    )


def test_proposals_are_padded_and_exclude_boxes_without_area():
    boxes = torch.stack([make_random_boxes(50), torch.zeros(50, 4)])
    scores = torch.rand(2, 50)
    proposals, valid = select_top_proposals(
        boxes, scores, pre_nms_top_k=50, post_nms_top_k=45, iou=0.1
    )
    assert proposals.shape == (2, 45, 4) and not valid[1].any()
    assert proposals[0, valid[0]].equal(boxes[0, ops.nms(boxes[0], scores[0], 0.1)])
