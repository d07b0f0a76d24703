"""Conversion and validation of the `(image, target)` samples of a torch dataset."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision import tv_tensors
from torchvision.ops import box_convert

from detectors.datasets.samples import SampleError, convert_sample

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)
BOXES = [[2.0, 4.0, 12.0, 10.0]]
TARGET = {"boxes": BOXES, "labels": [1]}


@pytest.mark.parametrize(
    "image",
    [PIXELS, PIXELS / 255, Image.fromarray(PIXELS), TENSOR, TENSOR / 255, tv_tensors.Image(TENSOR)],
    ids=["array", "float array", "PIL", "tensor", "float tensor", "tv_tensor"],
)
def test_every_image_type_gives_equal_pixels(image):
    pixels, _ = convert_sample((image, TARGET), "sample")
    assert np.array_equal(pixels, PIXELS) and not np.shares_memory(pixels, PIXELS)


def test_exif_orientation_does_not_rotate_image_away_from_its_boxes(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        assert convert_sample((image, TARGET), "sample")[0].shape == PIXELS.shape
        assert image.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_bounding_boxes_are_converted_to_xyxy_without_modification(box_format):
    values = box_convert(torch.tensor(BOXES, dtype=torch.float64), "xyxy", box_format)
    boxes = tv_tensors.BoundingBoxes(values.clone(), format=box_format, canvas_size=(20, 30))
    _, objects = convert_sample((TENSOR, {"boxes": boxes, "labels": torch.tensor([1])}), "sample")
    assert objects["box"].tolist() == BOXES and boxes.equal(values)


def test_boxes_are_clipped_and_keep_their_flags():
    target = {
        "boxes": [[-5, 2, 10, 25], [40, 0, 50, 5], [1, 1, 5, 5]],
        "labels": [0, 1, 2],
        "iscrowd": [1, 0, 0],
        "difficult": torch.tensor([False, False, True]),
    }
    _, objects = convert_sample((PIXELS, target), "sample")
    assert objects["box"].tolist() == [[0, 2, 10, 20], [1, 1, 5, 5]]
    assert objects[["label", "crowd", "difficult", "area"]].tolist() == [
        (0, True, False, 180),
        (2, False, True, 16),
    ]


@pytest.mark.parametrize(
    "target",
    [{"boxes": [], "labels": []}, {"boxes": torch.zeros(0, 4), "labels": []}, {"image_id": 7}],
)
def test_image_may_have_no_boxes(target):
    assert len(convert_sample((PIXELS, target), "sample")[1]) == 0


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"image": PIXELS}, r"must be a pair .* keys \['image'\]"),
        (("a.jpg", TARGET), "image must be a PIL image, an array or a tensor; got str"),
        ((TENSOR.numpy(), TARGET), r"got ndarray of shape \[3, 20, 30\]"),
        ((TENSOR / 64 - 2, TARGET), "without mean and std normalization"),
        ((PIXELS * np.nan, TARGET), "from nan"),
        ((PIXELS, [{"bbox": BOXES[0]}]), "target must be a dict .* list of length 1"),
        ((PIXELS, TARGET | {"boxes": BOXES[0]}), r'"boxes"\] must have shape \[N, 4\]; got \[4\]'),
        ((PIXELS, TARGET | {"boxes": [[12, 4, 2, 10]]}), "x1 <= x2"),
        ((PIXELS, TARGET | {"boxes": [[0.1, 0.2, 0.5, 0.6]]}), "must be in pixels"),
        ((PIXELS, TARGET | {"boxes": [[2, 4, np.nan, 10]]}), "must be finite"),
        ((PIXELS, TARGET | {"labels": ["cat"]}), r'"labels"\] must be numbers'),
        ((PIXELS, TARGET | {"labels": []}), r'"labels"\] must have shape \[1\]'),
        ((PIXELS, TARGET | {"labels": [2]}), "integers from 0 to 1, .* got 2"),
        ((PIXELS, TARGET | {"labels": [0.5]}), "integers from 0 to 1, .* got 0.5"),
        ((PIXELS, TARGET | {"iscrowd": [0, 0]}), r'"iscrowd"\] must have shape \[1\]'),
    ],
)
def test_invalid_sample_error_names_index_and_field(sample, message):
    with pytest.raises(SampleError, match=rf"^train\[3\].*{message}"):
        convert_sample(sample, "train[3]", class_count=2)
