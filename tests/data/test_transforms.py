import colorsys

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from detectors.data.transforms import (
    HSV,
    Affine,
    Augmentation,
    CutOut,
    Flip,
    MixUp,
    Mosaic,
    RandomCrop,
    Replicate,
    Rotate,
)
from detectors.data.transforms.compose import import_albumentations
from detectors.datasets.dataset import OBJECT_DTYPE
from detectors.errors import ConfigError
from detectors.ops.boxes import box_iou
from detectors.ops.padding import pad_boxes
from detectors.preprocessing import PADDING_VALUE, to_unit_range
from detectors.structures import Batch
from tests.helpers import seed_strategy

A = import_albumentations()
SIZE = 96, 128


def create_painted_batch(count, seed):
    """Each image has one box, filled in the colour channel of its label, and padding above."""
    rng = np.random.default_rng(seed)
    images = torch.zeros(count, 3, *SIZE, dtype=torch.uint8)
    images[:, :, :8] = PADDING_VALUE
    boxes = []
    for index in range(count):
        x, y, width, height = rng.integers([0, 8, 20, 20], [80, 50, 48, 46]).tolist()
        images[index, index % 3, y : y + height, x : x + width] = 255
        boxes.append(torch.tensor([[x, y, x + width, y + height]]).float())
    targets = pad_boxes(boxes, [torch.tensor([index % 3]) for index in range(count)])
    extents = torch.tensor([[0, 8, SIZE[1], SIZE[0]]] * count).float()
    return Batch(images, targets, extents, torch.arange(count), seed)


def assert_boxes_follow_pixels(batch, *, filled=True):
    for image, boxes, labels, valid in zip(
        to_unit_range(batch.images), *batch.targets, strict=True
    ):
        unexplained = image > 0.9
        for box, label in zip(boxes[valid], labels[valid], strict=True):
            x1, y1, x2, y2 = box.round().long().tolist()
            if filled:
                assert (image[label, y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] > 0.9).all()
            unexplained[label, max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
        assert not unexplained[:, 2:-2, 2:-2].any()  # thinner slivers have lost their boxes


@pytest.mark.parametrize(
    "transforms",
    [
        [Flip(), Flip(vertical=True)],
        [Affine(translate=0.4)],
        [Mosaic(p=0.7)],
        [RandomCrop(min_side=0.4)],
        [Replicate(times=2), Mosaic(), RandomCrop()],
        [Mosaic(), Affine(), Flip()],
        [Flip(), HSV(hue=0, saturation=0, value=0), Mosaic(), Affine(scale=0.2)],
    ],
)
@given(seed_strategy, st.sampled_from([1, 4]), st.sampled_from([None, (64, 96)]))
def test_boxes_follow_the_pixels(transforms, seed, count, size):
    batch, augmentation = (
        create_painted_batch(count, seed),
        Augmentation([], transforms, min_visible=0),
    )
    for images in (batch.images, batch.images / 255):
        result = augmentation.augment_batch(batch._replace(images=images), size=size)
        assert result.images.shape[2:] == (size or SIZE)
        assert_boxes_follow_pixels(result)
    again = create_painted_batch(count, seed)
    assert batch.images.equal(again.images) and batch.targets.boxes.equal(again.targets.boxes)


@given(seed_strategy)
def test_a_rotated_box_tightly_encloses_its_pixels(seed):
    rotation = Rotate(degrees=180)
    batch = Augmentation(per_batch=[rotation], min_visible=0).augment_batch(
        create_painted_batch(3, seed)
    )
    assert_boxes_follow_pixels(batch, filled=False)
    for label, (image, box) in enumerate(zip(batch.images, batch.targets.boxes[:, 0], strict=True)):
        if (box[:2] > 0).all() and box[2] < SIZE[1] and box[3] < SIZE[0]:
            rows, columns = (image[label] > 0.6 * 255).nonzero(as_tuple=True)
            bounding_box = torch.stack(
                [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            )
            assert (bounding_box - box).abs().max() < 2


def test_a_flip_moves_pixels_without_blurring_them():
    batch = create_painted_batch(2, 0)
    flipped = Augmentation(per_batch=[Flip(p=1)]).augment_batch(batch).images
    assert flipped.equal(batch.images.flip(3))


@given(seed_strategy, st.sampled_from([None, (64, 96)]), st.sampled_from([0, 0.7]))
def test_opencv_and_tensor_implementations_match(seed, size, mosaic):
    transforms = [Mosaic(p=mosaic), Affine(degrees=20), Flip(), HSV(saturation=0.3, value=0.2)]
    batch, augment = create_painted_batch(4, seed), Augmentation(per_batch=transforms).augment_batch
    on_bytes = augment(batch, size=size)
    on_floats = augment(batch._replace(images=batch.images / 255), size=size)
    assert on_bytes.images.dtype == torch.uint8
    assert on_bytes.targets.boxes.equal(on_floats.targets.boxes)
    # Only OpenCV blends across a mosaic's seams: a row and a column, zoomed by up to 1.5.
    seams = 1.5 * (1 / SIZE[0] + 1 / SIZE[1]) if mosaic else 0
    assert ((on_bytes.images / 255 - on_floats.images).abs() > 0.02).float().mean() <= seams


def test_mosaic_stops_at_its_until_fraction():
    augmentation, batch = Augmentation(per_batch=[Mosaic(until=0.75)]), create_painted_batch(8, 0)
    assert augmentation.augment_batch(batch, 0.74).targets.valid.sum(1).max() > 1
    assert augmentation.augment_batch(batch, 0.75) is batch


def test_mostly_clipped_boxes_are_dropped_but_tiny_unclipped_boxes_stay():
    boxes = torch.tensor([[-95.0, 10, 5, 60], [50, 50, 51, 51]])
    batch = create_painted_batch(1, 0)._replace(targets=pad_boxes([boxes], [torch.tensor([0, 1])]))
    targets = Augmentation(per_batch=[Flip(p=1)]).augment_batch(batch).targets
    assert targets.labels[targets.valid].tolist() == [1]


@pytest.mark.parametrize(("changed", "kept"), [(0, [1, 2]), (1, [0]), (2, [0, 1])])
def test_each_hsv_gain_changes_only_its_component(changed, kept):
    color = torch.tensor([0.5, 0.3, 0.2])
    gains = dict(zip(("hue", "saturation", "value"), 0.02 * np.eye(3)[changed], strict=True))
    batch = create_painted_batch(8, 0)._replace(images=color.view(1, 3, 1, 1).expand(8, 3, 2, 2))
    colors = HSV(**gains)(batch, np.random.default_rng(0)).images[:, :, 0, 0]
    change = np.abs(
        [colorsys.rgb_to_hsv(*x) for x in colors.tolist()]
        - np.array(colorsys.rgb_to_hsv(*color.tolist()))
    ).max(0)
    assert change[changed] > 0.004
    assert (change[kept] < (0.04 if changed == 0 else 1e-5)).all()


@given(seed_strategy)
def test_mixup_keeps_the_boxes_of_both_images(seed):
    batch = Augmentation(per_batch=[MixUp(p=1)]).augment_batch(create_painted_batch(3, seed))
    assert batch.targets.valid.sum(1).tolist() == [2, 2, 2]
    below_padding = batch.images[:, :, 8:]
    assert all(0.25 < x < 0.75 for x in below_padding.unique().tolist() if x)
    foreground = torch.nn.functional.pad((below_padding > 0).float(), (0, 0, 8, 0))
    assert_boxes_follow_pixels(batch._replace(images=foreground))


@given(seed_strategy)
def test_cutout_masks_a_quarter_of_a_box_and_keeps_its_label(seed):
    before = create_painted_batch(3, seed)
    after = Augmentation(per_batch=[CutOut(p=1)]).augment_batch(before)
    assert after.targets is before.targets
    for changed, box in zip(
        (after.images != before.images / 255).any(1), before.targets.boxes[:, 0], strict=True
    ):
        rows, columns = changed.nonzero(as_tuple=True)
        patch = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (patch[:2] >= box[:2]).all() and (patch[2:] <= box[2:]).all()
        assert ((patch[2:] - patch[:2]) - (box[2:] - box[:2]) / 2).abs().max() <= 1


@given(seed_strategy)
@example(0)  # a small green box
def test_replicate_pastes_only_its_classes_without_overlap(seed):
    augmentation = Augmentation(per_batch=[Replicate(classes=["green"], times=2)])
    batch = augmentation.bind_classes(["red", "green", "blue"]).augment_batch(
        create_painted_batch(3, seed)
    )
    assert_boxes_follow_pixels(batch)
    red, green, blue = batch.targets.valid.sum(1).tolist()
    has_space = (batch.targets.boxes[1, 0, 2:] - batch.targets.boxes[1, 0, :2]).max() < 30
    assert red == blue == 1 and (green == 3 if has_space else green <= 3)
    boxes = batch.targets.boxes[1, :green]
    assert box_iou(boxes[:, None], boxes).triu(1).max() == 0 and boxes[:, 1].min() >= 8
    with pytest.raises(ConfigError, match="must be one of cat; got 'green'"):
        augmentation.bind_classes(["cat"])


@pytest.mark.parametrize(
    "transform", [A.RandomRotate90(p=1), A.RandomCrop(70, 70), A.Transpose(p=1)]
)
@given(seed_strategy)
def test_boxes_follow_the_pixels_through_albumentations(transform, seed):
    batch = create_painted_batch(1, seed)
    pixels, objects = (
        batch.images[0].permute(1, 2, 0).numpy(),
        create_objects(batch.targets.boxes[0, 0].tolist()),
    )
    pixels, objects = Augmentation([transform], min_visible=0).per_image(pixels, objects, seed)
    targets = pad_boxes([torch.from_numpy(objects["box"].copy())])
    images = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    assert_boxes_follow_pixels(batch._replace(images=images, targets=targets))


def create_objects(*boxes):
    objects = np.zeros(len(boxes), OBJECT_DTYPE)
    objects["box"] = np.reshape(boxes, (-1, 4))
    objects["label"] = np.arange(len(boxes))
    objects["difficult"] = objects["label"] == 1
    return objects


def test_a_box_that_rounds_past_the_edge_is_no_error():
    flip = Augmentation([A.HorizontalFlip(p=1)]).per_image
    _, objects = flip(
        np.zeros((50, 100, 3), np.uint8), create_objects([60, 0, 100.00001, 50.00001]), 0
    )
    assert objects["box"][0] == pytest.approx([0, 0, 40, 50], abs=1e-3)


def test_labels_and_flags_stay_aligned_when_a_crop_removes_boxes():
    crop, pixels = (
        Augmentation([A.Crop(50, 0, 100, 50)]).per_image,
        np.zeros((50, 100, 3), np.uint8),
    )
    _, objects = crop(pixels, create_objects([0, 0, 20, 20], [60, 10, 80, 30]), 0)
    assert objects["label"].tolist() == [1] and objects["difficult"].tolist() == [True]
    assert objects["box"][0] == pytest.approx([10, 10, 30, 30], abs=1e-3)
    for before in (create_objects([0, 0, 20, 20]), create_objects()):
        assert crop(pixels, before, 0)[1]["box"].shape == (0, 4)
