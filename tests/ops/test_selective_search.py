import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detectors.datasets.demo import draw_scene
from detectors.ops import selective_search as proposals
from detectors.ops.boxes import box_iou
from detectors.ops.selective_search import (
    compute_proposals,
    compute_proposals_parallel,
    selective_search,
)
from tests.helpers import seed_strategy


def make_scene(seed):
    pixels, objects = draw_scene(np.random.default_rng(seed), 128)
    boxes = torch.tensor([box for _, box in objects]).float()
    return pixels, torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)


def test_top_proposals_have_high_recall():
    best_ious = []
    for pixels, boxes in map(make_scene, range(6)):
        best_ious += box_iou(boxes[:, None], torch.from_numpy(selective_search(pixels)[:150])).amax(
            1
        )
    assert (torch.stack(best_ious) > 0.5).float().mean() > 0.9


@given(seed_strategy, st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 256]))
def test_proposals_are_unique_and_inside_the_image(seed, height, width, levels):
    boxes = selective_search(
        np.random.default_rng(seed).integers(0, levels, (height, width, 3), np.uint8)
    )
    assert boxes.shape[1] == 4 and len(np.unique(boxes, axis=0)) == len(boxes)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= [width, height]).all()


def test_cache_is_keyed_by_content_and_ignores_padding(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTORS_CACHE", str(tmp_path))
    images = [make_scene(seed)[0] for seed in range(3)]
    expected = [compute_proposals(image, 114) for image in images]
    assert not any(tmp_path.iterdir())
    assert all(
        map(
            np.array_equal,
            list(compute_proposals_parallel(images, 114, 2, write_cache=True)),
            expected,
        )
    )

    monkeypatch.setattr(proposals, "selective_search", None)
    padded = np.pad(images[1], ((5, 9), (20, 0), (0, 0)), constant_values=114)
    assert np.array_equal(compute_proposals(padded, 114) - [20, 5, 20, 5], expected[1])
    with pytest.raises(TypeError):
        compute_proposals(images[1][::-1], 114)
