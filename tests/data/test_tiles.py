from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytorch_lightning import Trainer

from detectors import Detector, read_dataset
from detectors.data import DetectionData, cache, samplers
from detectors.data.tiles import RandomTileSampler, count_samples_per_epoch, describe_small_boxes
from detectors.data.transforms import Augmentation
from detectors.datasets.dataset import OBJECT_DTYPE, Split
from detectors.errors import ConfigError
from detectors.preprocessing import Preprocessing
from detectors.structures import Detections
from detectors.tasks import YOLOv5Task
from detectors.weights import load_weights
from tests.helpers import make_voc_xml, seed_strategy

HEIGHT, WIDTH, SIDE = 300, 400, 12


@pytest.fixture(scope="module")
def aerial_dataset(tmp_path_factory):
    """Black images, each with three small white squares far apart."""
    root, rng = tmp_path_factory.mktemp("aerial"), np.random.default_rng(0)
    for split, count in {"train": 6, "val": 2}.items():
        (root / split).mkdir()
        for number in range(count):
            pixels, objects = np.zeros((HEIGHT, WIDTH, 3), np.uint8), []
            for column in range(3):
                x, y = rng.integers([0, 0], [100, HEIGHT - SIDE]) + np.array([130 * column, 0])
                pixels[y : y + SIDE, x : x + SIDE] = 255
                objects.append(("dot", x, y, x + SIDE, y + SIDE))
            Image.fromarray(pixels).save(root / split / f"{split}{number}.png")
            (root / split / f"{split}{number}.xml").write_text(make_voc_xml(objects, WIDTH, HEIGHT))
    return root


def create_single_image_split(height, width, *boxes):
    objects = np.zeros(len(boxes), OBJECT_DTYPE)
    objects["box"] = np.reshape(boxes, (-1, 4))
    return Split(["a.jpg"], np.array([[height, width]]), objects, np.array([0, len(boxes)]), [0])


@pytest.mark.parametrize("size", [64, 128])
def test_crops_keep_full_resolution_and_their_boxes_lie_on_the_objects(aerial_dataset, size):
    data, whole = DetectionData(aerial_dataset, size, tile=64, augmentation=Augmentation()), 0
    assert data.compute_box_wh().unique().tolist() == [SIDE * size / 64]
    for batch in data.train_dataloader():
        for image, boxes, _, valid in zip(batch.images, *batch.targets, strict=True):
            for x1, y1, x2, y2 in boxes[valid].round().long().tolist():
                assert (image[:, y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] == 255).all()
                whole += x2 - x1 == y2 - y1 == SIDE * size / 64
    assert whole > 0.7 * count_samples_per_epoch(data.dataset.splits["train"], 64)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400), seed_strategy)
def test_a_sample_is_a_tile_inside_its_image_or_the_entire_image(height, width, tile, seed):
    crops = RandomTileSampler(
        create_single_image_split(height, width, [0, 0, width / 2, height / 9]), tile
    )
    whole, *tiles = (crops.get_window(sample, seed) for sample in range(len(crops.image_indices)))
    assert whole == (0, 0, width, height) and bool(tiles) == (max(height, width) > tile)
    for x1, y1, x2, y2 in tiles:
        assert min(x1, y1, width - x2, height - y2) >= 0
        assert (x2 - x1, y2 - y1) == (min(tile, width), min(tile, height))


def test_most_tiles_contain_the_only_object_and_some_are_background():
    split = create_single_image_split(4000, 4000, [2000, 1000, 2020, 1030])
    windows = np.array([RandomTileSampler(split, 640).get_window(1, seed) for seed in range(300)])
    shown = ((windows[:, :2] <= (2000, 1000)) & (windows[:, 2:] >= (2020, 1030))).all(1)
    assert 0.7 < shown.mean() < 0.9 and len(np.unique(windows, axis=0)) > 290
    assert (
        len(
            {
                RandomTileSampler(split, 640, deterministic=True).get_window(1, seed)
                for seed in range(9)
            }
        )
        == 1
    )


def test_an_uncached_image_is_decoded_once_for_all_its_tiles(aerial_dataset, monkeypatch):
    for module in (cache, samplers):
        monkeypatch.setattr(module, "POOL_PIXELS", 2 * HEIGHT * WIDTH)
    decodes, read_image = Counter(), cache.read_image
    monkeypatch.setattr(
        cache, "read_image", lambda path, **kw: decodes.update([path]) or read_image(path, **kw)
    )
    loader = DetectionData(aerial_dataset, batch_size=6, tile=64, cache_gb=0).train_dataloader()
    batches = list(loader)
    assert len(batches) * 6 == 6 * 31 and list(decodes.values()) == [1] * 6
    assert len(loader.dataset.cache._lru_images) <= 3
    cached = DetectionData(aerial_dataset, batch_size=6, tile=64).train_dataloader()
    assert all(a.images.equal(b.images) for a, b in zip(batches, cached, strict=True))


def test_validation_tiles_merge_back_into_the_annotations(aerial_dataset):
    data, predictions = DetectionData(aerial_dataset, 96, tile=64), {}
    for batch in data.val_dataloader():
        for index, boxes, labels, valid in zip(batch.indices.tolist(), *batch.targets, strict=True):
            predictions[index] = Detections(boxes, torch.ones(len(boxes)), labels).select(valid)
    actual, split = data.restore_detections(predictions, 0.5), data.dataset.splits["val"]
    assert list(actual) == [0, 1]
    for index, detections in actual.items():
        boxes = np.array(sorted(detections.boxes.tolist()))
        assert boxes == pytest.approx(split.get_objects(index)["box"], abs=0.01)


@pytest.mark.parametrize(
    ("image_size", "box", "tile", "setting"),
    [
        (4000, 30, None, "tile=640."),
        (4000, 5, None, "tile=384 image_size=640."),
        (4000, 5, 640, "tile=384 image_size=640."),
        (4000, 30, 640, None),
        (4000, 60, None, None),
    ],
)
def test_small_boxes_get_an_override_that_enlarges_them(image_size, box, tile, setting):
    split = create_single_image_split(image_size, image_size, [0, 0, box, box])
    message = describe_small_boxes(split, Preprocessing((640, 640), tile=tile))
    assert message is None if setting is None else message.endswith(f"Use {setting}")


def test_an_invalid_tile_size_is_rejected(aerial_dataset):
    with pytest.raises(ConfigError, match="tile must be an integer of at least 32"):
        DetectionData(aerial_dataset, tile=True)


def test_tiled_validation_gives_the_ap_of_evaluate(test_data_directory):
    model, coco = (
        load_weights(test_data_directory / "weights/yolov5n.pt"),
        read_dataset(test_data_directory / "data/coco_val80"),
    )
    image_indices, numbers = coco.splits["val"], np.arange(80)
    splits = {
        "train": image_indices.select_images(numbers == 9),
        "val": image_indices.select_images(numbers < 3),
    }
    dataset = read_dataset(replace(coco, splits=splits), keep=model.class_names)
    task, data = YOLOv5Task(model.network), DetectionData(dataset, 160, tile=320)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (logged,) = trainer.validate(task, data, verbose=False)
    detector = Detector(task.trained_model(), device="cpu", precision=32)
    assert detector.preprocessing.tile == 320 and logged["val/ap"] > 0.1
    assert detector.evaluate(dataset).ap == pytest.approx(logged["val/ap"], abs=1e-4)
