"""Torch datasets in `DetectionData`."""

import random
from itertools import islice

import pytest
import torch

from detectors.data import DetectionData
from detectors.data.transforms import Augmentation
from detectors.datasets.samples import SampleError
from detectors.datasets.torch_dataset import read_torch_datasets
from detectors.errors import ConfigError, DataError
from detectors.problems import ProblemCode
from tests.torch_datasets import (
    CLASS_NAMES,
    Rectangles,
    RectangleStream,
    draw_sample,
    sample_global_generators,
)


def build_data(train, val=None, **options):
    splits = {"train": train, "val": val or Rectangles(3, start=100)}
    options = {"class_names": CLASS_NAMES, "workers": 0, "augmentation": Augmentation(), **options}
    return DetectionData(splits, 64, 4, **options)


def read_epoch(data, epoch):
    loader = data.train_dataloader()
    loader.sampler.set_epoch(epoch)
    return list(loader)


def get_boxes_by_index(batches):
    return {
        int(index): boxes[0].tolist()
        for batch in batches
        for index, boxes in zip(batch.indices, batch.targets.boxes, strict=True)
    }


def assert_boxes_cover_rectangles(batch):
    for image, boxes, labels in zip(batch.images, *batch.targets[:2], strict=True):
        x1, y1, x2, y2 = boxes[0].round().int().tolist()
        assert image[labels[0], y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].min() > 240


def test_random_transforms_vary_by_epoch_and_are_reproducible():
    dataset = Rectangles(8, random_fn=sample_global_generators)
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    data = build_data(dataset, Rectangles(3, 100, sample_global_generators))
    first, second = read_epoch(data, 0), read_epoch(data, 1)
    for batch in [*first, *second, *data.val_dataloader()]:
        assert_boxes_cover_rectangles(batch)
    assert get_boxes_by_index(first) != get_boxes_by_index(second)
    assert get_boxes_by_index(second) == get_boxes_by_index(
        read_epoch(build_data(dataset, workers=1), 1)
    )
    assert torch.get_rng_state().equal(torch_state) and random.getstate() == python_state


@pytest.mark.parametrize(("cache_gb", "expected_count"), [("auto", 8), (1, 0)])
def test_samples_are_cached_only_on_request(cache_gb, expected_count):
    data = build_data(dataset := Rectangles(8), cache_gb=cache_gb, sampling="uniform")
    read_epoch(data, 0)
    dataset.access_count = 0
    read_epoch(data, 1)
    assert dataset.access_count == expected_count


def test_private_generator_is_accepted_in_train_but_not_in_val():
    generator = random.Random(0)
    for batch in read_epoch(build_data(Rectangles(8, random_fn=generator.random)), 0):
        assert_boxes_cover_rectangles(batch)
    with pytest.raises(SampleError, match=r"^val\[\d\] returned another size or other boxes"):
        list(build_data(Rectangles(8), Rectangles(3, 100, generator.random)).val_dataloader())


def test_single_dataset_gets_validation_split_and_default_class_names():
    data = DetectionData([draw_sample(index) for index in range(20)], 64)
    train, val = (set(data.dataset.splits[name].paths) for name in ("train", "val"))
    assert (
        data.class_names == ["0", "1"] and val and len(train | val) == len(train) + len(val) == 20
    )


def test_validation_copies_of_training_images_are_reported():
    problems = build_data(Rectangles(8), Rectangles(3, start=7)).dataset.problems
    assert (ProblemCode.LEAK, "train[7] (train) and val[0] (val)") in problems


def test_get_annotations_replaces_reading_the_training_images():
    class Annotated(Rectangles):
        def get_annotations(self):
            samples = map(draw_sample, range(len(self)))
            return [target | {"size": pixels.shape[:2]} for pixels, target in samples]

    data = build_data(dataset := Annotated(8))
    assert data.compute_box_wh().equal(build_data(Rectangles(8)).compute_box_wh())
    assert dataset.access_count == 0


def test_stream_epoch_continues_where_the_last_one_ended():
    loader = build_data(RectangleStream(10), RectangleStream(3)).train_dataloader()
    batches = [*islice(loader, 1), *islice(loader, 2)]
    left_edges = torch.cat([batch.targets.boxes[:, 0, 0] for batch in batches]).tolist()
    assert left_edges == [draw_sample(index % 10)[1]["boxes"][0][0] for index in range(12)]
    assert_boxes_cover_rectangles(batches[-1])


def test_exhausted_stream_raises_instead_of_looping():
    class OneShot(RectangleStream):
        samples = map(draw_sample, range(4))

        def __iter__(self):
            return self.samples

    with pytest.raises(DataError, match="must start a new pass"):
        next(iter(build_data(OneShot(4)).train_dataloader()))


@pytest.mark.parametrize(
    ("data", "class_names", "message"),
    [
        ({"train": Rectangles(2), "valid": Rectangles(2)}, None, "key of data .* got 'valid'"),
        ({"train": Rectangles(2), "val": "directory"}, None, "the val data must be .* got str"),
        (RectangleStream(2), CLASS_NAMES, "needs class_names=.* and a validation dataset"),
        (Rectangles(2), "red", "class_names must be a list"),
        (Rectangles(2), ["red", "red"], "distinct names"),
        (Rectangles(2), ["red"], r'dataset\[1\]: target\["labels"\]'),
        (Rectangles(0), None, "dataset has no samples"),
    ],
)
def test_invalid_data_is_rejected(data, class_names, message):
    with pytest.raises((ConfigError, DataError), match=message):
        read_torch_datasets(data, class_names)
