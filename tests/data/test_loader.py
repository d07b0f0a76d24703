import multiprocessing
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import DataLoader

from detectors.data import DetectionData
from detectors.data.cache import ImageCache
from detectors.data.device_cache import DeviceCache
from detectors.data.loader import BatchDataset, BatchLoader
from detectors.data.samplers import BatchIndices, BatchSampler, compute_repeat_factors
from detectors.data.transforms import Augmentation, Flip
from detectors.data.transforms.compose import import_albumentations
from detectors.datasets import read_dataset
from detectors.datasets.dataset import OBJECT_DTYPE, Split
from detectors.datasets.demo import draw_scene
from detectors.errors import DataError
from detectors.io.image import read_image
from detectors.preprocessing import Preprocessing, pad_and_stack_images
from tests.helpers import make_voc_xml, write_voc

SMALL_INPUT = Preprocessing((64, 64))


def create_cache(root, max_bytes=1e9):
    return ImageCache(read_dataset(root).splits["train"], SMALL_INPUT, max_bytes)


@pytest.mark.parametrize(("images", "steps", "size"), [(17, 2, 16), (3, 1, 3), (1, 1, 2)])
def test_an_epoch_has_every_image_and_no_short_batch(images, steps, size):
    orders = list(BatchSampler(images, 16, seed=0))
    assert [len(order.indices) for order in orders] == [size] * steps
    assert {index for order in orders for index in order.indices} == set(range(images))


def test_augmentation_differs_by_batch_and_epoch_but_not_by_worker(shapes_directory):
    noise = Augmentation([import_albumentations().GaussNoise(p=1)])

    def sample_batches(workers, epoch, seed=0):
        orders = [BatchIndices([0, 0], order.seed) for order in BatchSampler(8, 2, seed, epoch)]
        batches = BatchDataset(create_cache(shapes_directory), noise.per_image)
        loader = DataLoader(batches, None, sampler=orders, num_workers=workers)
        return [image.numpy().tobytes() for batch in loader for image in batch.images]

    first = sample_batches(workers=2, epoch=0)
    assert first == sample_batches(workers=0, epoch=0)
    assert len({*first, *sample_batches(0, epoch=1), *sample_batches(0, epoch=0, seed=1)}) == 24


def test_the_cache_respects_max_bytes_and_changes_no_batch(shapes_directory):
    budget = 5.5 * 64 * 64 * 3
    partial, none, order = (
        create_cache(shapes_directory, budget),
        create_cache(shapes_directory, 0),
        BatchIndices(list(range(17))),
    )
    assert partial.capacity == 5 and partial.byte_count <= budget
    for _ in range(2):
        assert BatchDataset(partial)[order].images.equal(BatchDataset(none)[order].images)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_fill_one_shared_cache(shapes_directory, tmp_path, start_method):
    if start_method not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"no {start_method} here")
    batches, order = (
        BatchDataset(create_cache(shutil.copytree(shapes_directory, tmp_path / "copy"))),
        BatchIndices([0, 1]),
    )
    loader = DataLoader(
        batches, None, sampler=[order], num_workers=1, multiprocessing_context=start_method
    )
    (from_worker,) = loader
    shutil.rmtree(tmp_path / "copy")
    assert batches[order].images.equal(from_worker.images)
    with pytest.raises(DataError, match="no longer exists,"):
        batches[BatchIndices([2])]


def test_an_undecodable_image_is_logged_once_and_skipped(shapes_directory, tmp_path, caplog):
    cache = create_cache(shutil.copytree(shapes_directory, tmp_path / "copy"))
    path = Path(cache.split.paths[1])
    path.write_bytes(path.read_bytes()[:1500])
    batch = BatchDataset(cache)[BatchIndices([0, 1, 1])]
    assert batch.indices.tolist() == [0, -1, -1]
    assert batch.targets.valid.any(1).tolist() == [True, False, False]
    assert caplog.text.count(path.name) == 1


def test_multi_scale_keeps_the_shape_and_loads_at_the_largest_size(shapes_directory):
    data = DetectionData(shapes_directory, [64, 128], multi_scale=[64, 192])
    assert data.training_sizes == [(32, 64), (64, 96), (64, 128), (64, 160), (96, 192)]
    assert next(iter(data.train_dataloader())).images.shape[2:] == (96, 192)
    assert next(iter(data.val_dataloader())).images.shape[2:] == (64, 128)


def test_repeat_factors_are_the_square_root_of_inverse_frequency():
    objects = np.zeros(102, OBJECT_DTYPE)
    objects["label"][100:] = 1
    starts = np.array([*range(101), 102])  # the last image holds both rare boxes
    weights = compute_repeat_factors(
        Split([""] * 101, np.ones((101, 2), int), objects, starts, range(101))
    )
    assert weights.tolist() == [1] * 100 + [10]
    drawn = [x for order in BatchSampler(101, 1, 0, weights=weights) for x in order.indices]
    assert len(drawn) == 101 and drawn.count(100) in (9, 10)


@pytest.mark.parametrize(("sampling", "expected"), [("rare", 3 / 12), ("uniform", 1 / 10)])
def test_annotated_batches_follow_the_sampling_and_omit_unlabeled_images(
    tmp_path, sampling, expected
):
    for index, name in enumerate(["cat"] * 9 + ["dog"]):
        write_voc(tmp_path / "train", str(index), make_voc_xml([(name, 1, 1, 20, 20)]))
    write_voc(tmp_path / "val", "val")
    dataset = read_dataset(tmp_path)
    dataset = replace(dataset, unlabeled=dataset.splits["val"])
    indices = DetectionData(dataset, 64, sampling=sampling).sample_annotated_batch(4000, 0).indices
    assert set(indices) == set(range(10))
    assert indices.count(9) / 4000 == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_at_reduced_scale_only_for_training(tmp_path, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    scene = Image.fromarray(draw_scene(np.random.default_rng(0), 64)[0]).resize((2003, 1501))
    for split in ("train", "val"):
        write_voc(tmp_path / split, split, make_voc_xml(width=0, height=0))
        scene.save(tmp_path / split / f"{split}.jpg", exif=exif)
    data = DetectionData(tmp_path, 128, 1)
    trained, validated = (
        next(iter(loader)).images[0] for loader in (data.train_dataloader(), data.val_dataloader())
    )
    image_index = read_image(tmp_path / "val/val.jpg")
    assert validated.equal(
        pad_and_stack_images(
            [image_index], [data.preprocessing.compute_letterbox(image_index.shape[:2])]
        )[0]
    )
    assert 0 < (trained.float() - validated).abs().mean() < 1


def test_workers_that_race_for_the_same_images_all_get_the_right_pixels(shapes_directory):
    request = BatchIndices(list(range(17)))
    loader = BatchLoader(
        BatchDataset(create_cache(shapes_directory)), None, sampler=[request] * 6, num_workers=2
    )
    expected = BatchDataset(create_cache(shapes_directory, 0))[request].images
    assert [batch.images.equal(expected) for batch in loader] == [True] * 6


def test_an_error_in_a_worker_arrives_without_a_traceback(shapes_directory, tmp_path):
    cache = create_cache(shutil.copytree(shapes_directory, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    with pytest.raises(DataError, match=r"^\S+ no longer exists, .* resume$"):
        list(BatchLoader(BatchDataset(cache), None, sampler=[BatchIndices([0])], num_workers=1))


@pytest.mark.parametrize(
    ("start_method", "call", "workers"),
    [
        ("spawn", "main()", 0),
        ("spawn", "if __name__ == '__main__':\n    pass\nmain()", 0),
        ("spawn", "if __name__ == '__main__':\n    main()", 2),
        ("fork", "main()", 2),
    ],
)
def test_a_script_without_a_main_guard_spawns_no_workers_and_warns_once(
    start_method, call, workers, shapes_directory, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: start_method)
    script = tmp_path / f"{tmp_path.name}.py"
    script.write_text(
        "from detectors.data import DetectionData\n"
        "def main():\n"
        "    global loaders\n"
        f"    data = DetectionData({str(shapes_directory)!r}, 64, workers=2)\n"
        "    loaders = data.train_dataloader(), data.val_dataloader()\n" + call
    )
    loaders = runpy.run_path(str(script), run_name="__main__")["loaders"]
    assert [loader.num_workers for loader in loaders] == [workers] * 2
    assert caplog.text.count(f"{script.name} under `if __name__") == (workers == 0)


def get_corner_boxes(pixels):
    return np.array([[0, 0, 8, 8]])


def test_extra_boxes_move_with_the_pixels_and_stay_out_of_the_targets(shapes_directory):
    flip = Augmentation([import_albumentations().VerticalFlip(p=1)], [Flip(p=1)])
    data = DetectionData(shapes_directory, 64, 2, augmentation=flip)
    reference = next(iter(data.train_dataloader()))
    data.set_proposal_fn(get_corner_boxes)
    batch = next(iter(data.train_dataloader()))
    assert reference.extra_boxes is None and batch.targets.valid.equal(reference.targets.valid)
    extra = flip.augment_batch(batch).extra_boxes
    assert extra.boxes[extra.valid].tolist() == [[56, 56, 64, 64]] * 2


@pytest.mark.parametrize("tile", [None, 32])
def test_high_bit_depth_images_use_the_dataset_value_range(tmp_path, tile):
    for name, value in {"train": 1000, "val": 4000}.items():
        write_voc(tmp_path / name, name)
        (tmp_path / name / f"{name}.jpg").unlink()
        Image.fromarray(np.full((48, 64), value, np.uint16)).save(tmp_path / name / f"{name}.png")
    data = DetectionData(replace(read_dataset(tmp_path), value_range=(0, 4000)), 64, tile=tile)
    assert data.preprocessing.value_range == (0, 4000)
    assert next(iter(data.train_dataloader())).images[0, 0, 32, 32] == 64


def test_the_default_augmentation_does_not_flip_left_and_right_classes(shapes_directory):
    def flip_chances(dataset):
        return [x.p for x in DetectionData(dataset).augmentation.transforms if isinstance(x, Flip)]

    assert flip_chances(shapes_directory) == [0.5]
    sided = read_dataset(shapes_directory, rename={"star": "left_hand", "ellipse": "right_hand"})
    assert flip_chances(sided) == [0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_device_cache_returns_the_loaders_batches(shapes_directory, device):
    loader = DetectionData(shapes_directory, (64, 96), 5, workers=0).train_dataloader()
    resident = DeviceCache(loader.dataset, torch.device(device))
    for request in [*loader.sampler, *loader.sampler]:
        actual, expected = resident[request], loader.dataset[request]
        assert actual.images.cpu().equal(expected.images) and actual.seed == expected.seed
        assert actual.content_boxes.equal(expected.content_boxes) and actual.indices.equal(
            expected.indices
        )
        assert (valid := actual.targets.valid).equal(expected.targets.valid)
        assert all(a[valid].equal(b[valid]) for a, b in zip(actual[1], expected[1], strict=True))
