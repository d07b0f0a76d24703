import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from detectors.ops.tile_merging import merge_tiles
from detectors.ops.tiling import compute_tile_windows
from detectors.structures import Detections
from tests.helpers import seed_strategy


@given(
    st.integers(1, 900),
    st.integers(1, 900),
    st.integers(32, 400),
    st.sampled_from([0.05, 0.2, 0.5]),
)
def test_tiles_cover_the_image_and_overlap(height, width, tile_size, overlap):
    windows, covered = (
        compute_tile_windows((height, width), tile_size, overlap),
        np.zeros((height, width), bool),
    )
    assert windows[0] == (0, 0, width, height)
    for x1, y1, x2, y2 in windows[1:] or windows:
        assert x2 - x1 <= tile_size and y2 - y1 <= tile_size and x2 <= width and y2 <= height
        covered[y1:y2, x1:x2] = True
    assert covered.all()
    assert np.diff(sorted({x[0] for x in windows})).max(initial=0) <= tile_size * (1 - overlap) + 1


@given(seed_strategy, st.booleans())
def test_merge_returns_one_complete_box_per_object(seed, use_full_image):
    rng = np.random.default_rng(seed)
    cells = np.array([(x, y) for x in range(0, 1000, 250) for y in range(0, 750, 250)])
    wh = rng.uniform(10, 230, cells.shape)
    corners = cells + 5 + rng.uniform(0, 240 - wh)
    gt_boxes = torch.from_numpy(np.hstack([corners, corners + wh])).float()
    windows, detections = compute_tile_windows((750, 1000), 200, 0.2), []
    for index, (x1, y1, x2, y2) in enumerate(windows):
        fragments = (
            (gt_boxes - torch.tensor([x1, y1] * 2))
            .clamp(min=0)
            .minimum(torch.tensor([x2 - x1, y2 - y1] * 2))
        )
        fragments = fragments[
            (fragments[:, 2:] > fragments[:, :2]).all(1) & (index > 0 or use_full_image)
        ]
        scores = torch.from_numpy(rng.uniform(0.5, 1, len(fragments))).float()
        detections.append(Detections(fragments, scores, torch.zeros(len(fragments)).long()))
    merged = merge_tiles(detections, windows, 0.45)
    assert len(merged.boxes) == len(gt_boxes)
    assert torch.cdist(gt_boxes, merged.boxes).amin(1).max() < 0.1


def make_random_detections(seed):
    windows, rng = compute_tile_windows((300, 400), 200), np.random.default_rng(seed)
    detections = []
    for x1, y1, x2, y2 in windows:
        corners = rng.uniform(-40, 200, (40, 2))
        boxes = np.hstack([corners, corners + rng.uniform(45, 200, (40, 2))])
        boxes = torch.from_numpy(boxes.clip(0, (x2 - x1, y2 - y1) * 2)).float()
        scores, labels = torch.from_numpy(rng.random(40)).float(), rng.integers(2, size=40)
        detections.append(Detections(boxes, scores, torch.from_numpy(labels)))
    return detections, windows


@given(seed_strategy)
def test_high_score_boxes_do_not_depend_on_low_score_boxes(seed):
    detections, windows = make_random_detections(seed)
    unfiltered = merge_tiles(detections, windows, 0.45)
    filtered = merge_tiles([x.select(x.scores > 0.3) for x in detections], windows, 0.45)
    assert unfiltered.boxes[unfiltered.scores > 0.6].equal(filtered.boxes[filtered.scores > 0.6])


def test_agnostic_merge_joins_fragments_of_different_classes():
    windows, empty = compute_tile_windows((100, 180), 100), torch.zeros(0)
    detections = [
        Detections(empty.view(0, 4), empty, empty.long()),
        Detections(torch.tensor([[50.0, 10, 100, 40]]), torch.tensor([0.7]), torch.tensor([1])),
        Detections(torch.tensor([[0.0, 10, 60, 40]]), torch.tensor([0.9]), torch.tensor([2])),
    ]
    assert merge_tiles(detections, windows, 0.45).labels.tolist() == [2, 1]
    merged = merge_tiles(detections, windows, 0.45, agnostic=True)
    assert merged.boxes.tolist() == [[50, 10, 140, 40]] and merged.labels.tolist() == [2]
