import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from detectors.preprocessing import Preprocessing, pad_and_stack_images
from detectors.structures import Detections
from tests.helpers import make_random_boxes

sizes = st.tuples(st.integers(3, 4000), st.integers(3, 4000))
modes = st.sampled_from([{}, {"trim_to": 32}, {"stretch": True}])


@given(sizes, modes)
@example((1571, 3775), {})
def test_letterbox_round_trips_boxes(size, mode):
    placement, boxes = (
        Preprocessing((352, 640), **mode).compute_letterbox(size),
        make_random_boxes(8, size),
    )
    on_canvas = torch.from_numpy(placement.apply_to_boxes(boxes.numpy()))
    restored = placement.restore_detections(Detections(on_canvas, torch.ones(8), torch.zeros(8)))
    torch.testing.assert_close(restored.boxes, boxes, atol=0.02, rtol=0)


@given(sizes, modes)
@example((1571, 3775), {})
def test_the_content_box_matches_the_pixels(size, mode):
    placement = Preprocessing((352, 640), **mode).compute_letterbox(size)
    canvas = pad_and_stack_images([np.zeros((*size, 3), np.uint8)], [placement])[0, 0]
    rows, columns = (canvas == 0).nonzero(as_tuple=True)
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == placement.content_box
    whole = placement.apply_to_boxes(np.array([[0, 0, size[1], size[0]]]))
    assert whole[0].tolist() == pytest.approx(placement.content_box)
    assert canvas.shape[0] % 32 == canvas.shape[1] % 32 == 0
