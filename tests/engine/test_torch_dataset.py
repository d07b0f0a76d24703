"""`detectors.train` on torch datasets."""

import pytest
import torch
from pytorch_lightning import Callback

import detectors
from detectors.data import DetectionData
from detectors.errors import ConfigError
from tests.tasks.test_lightning_trainer import make_trainer
from tests.tasks.test_task_contract import NAMES, make_task
from tests.torch_datasets import CLASS_NAMES, Rectangles, RectangleStream, sample_global_generators

pytestmark = pytest.mark.tiny_yolov5
OVERRIDES = {"logger": "none", "trainer.precision": 32, "workers": 0}


def train_run(train_data, output, overrides=None, **keywords):
    data = {"train": train_data, "val": Rectangles(3, start=100)}
    options = {"class_names": CLASS_NAMES, "image_size": 64, "batch_size": 4, "output": output}
    return detectors.train(data=data, overrides=OVERRIDES | (overrides or {}), **options | keywords)


class Interrupt(BaseException):
    pass


class InterruptSecondEpoch(Callback):
    def on_train_epoch_start(self, trainer, task):
        if trainer.current_epoch == 1:
            raise Interrupt


class BatchRecorder(Callback):
    """Saves each rank's ground-truth boxes and final weights."""

    def __init__(self, directory):
        self.directory, self.boxes = directory, []

    def on_train_batch_start(self, trainer, task, batch, batch_index):
        self.boxes += map(tuple, batch.targets.boxes[:, 0].tolist())

    def on_train_end(self, trainer, task):
        record = self.boxes, task.network.head[0].weight
        torch.save(record, self.directory / f"rank_{trainer.global_rank}.pt")


def test_randomly_transformed_dataset_resumes_to_same_weights(tmp_path):
    dataset = Rectangles(8, random_fn=sample_global_generators)
    overrides = {"task.fit_anchors": True}
    run = train_run(dataset, tmp_path / "a", overrides, epochs=2)
    assert run.detector.class_names == CLASS_NAMES and run.metrics["val"]["images"] == 3
    assert max(max(anchor) for level in run.plan.model.anchors for anchor in level) < 32
    assert run.metrics["val"]["trained_on_images"] == 0
    assert (run.folder / "val_predictions.jpg").is_file()

    with pytest.raises(Interrupt):
        train_run(dataset, tmp_path / "b", overrides, epochs=2, callbacks=[InterruptSecondEpoch()])
    with pytest.raises(ConfigError, match=r"pass it to train\(\) again"):
        detectors.train(resume=tmp_path / "b/last.ckpt")
    train_run(dataset, tmp_path / "b", resume=tmp_path / "b/last.ckpt")
    expected, actual = (torch.load(tmp_path / x / "last.ckpt")["state_dict"] for x in "ab")
    assert all(actual[key].equal(expected[key]) for key in expected)


@pytest.mark.parametrize("name", NAMES)
def test_every_model_fine_tunes_on_a_torch_dataset(name, tmp_path):
    size = 128 if name == "YOLOv1" else 64
    task = make_task(name, size, classes=2)
    task.network.update_weights_info(pretrained_scope="whole")
    splits = {"train": Rectangles(2), "val": Rectangles(1, start=100)}
    trainer = make_trainer(
        tmp_path, max_steps=1, num_sanity_val_steps=0, enable_checkpointing=False
    )
    trainer.fit(task, DetectionData(splits, size, 2, class_names=CLASS_NAMES, workers=0))
    assert task.class_names == CLASS_NAMES and task.recipe.freeze_statistics is True
    assert trainer.callback_metrics["train/positives"] > 0
    assert 0 < trainer.callback_metrics["val/loss"] < torch.inf


def test_tiled_run_is_fine_tuned_with_its_tile_size(tmp_path):
    train_run(Rectangles(4), tmp_path / "a", epochs=1, tile=32, image_size=32)
    weights = tmp_path / "a/last.ckpt"
    run = train_run(Rectangles(4), tmp_path / "b", epochs=1, weights=weights, image_size=None)
    assert run.plan.tile == run.detector.preprocessing.tile == 32
    assert run.plan.recipe.freeze_statistics is True
    assert run.detector.evaluate(Rectangles(3, start=100)).ap == run.metrics["val"]["ap"]


def test_single_dataset_is_split_by_val_fraction(tmp_path):
    overrides = OVERRIDES | {"dataset.val_fraction": 0.5, "trainer.limit_train_batches": 1}
    run = detectors.train(
        "yolov5", Rectangles(40), epochs=1, image_size=32, output=tmp_path, overrides=overrides
    )
    assert 15 <= run.metrics["val"]["images"] <= 25 and run.detector.class_names == ["0", "1"]


def test_stream_trains_for_max_steps_and_resumes(tmp_path):
    with pytest.raises(ConfigError, match=r"trainer\.max_steps"):
        train_run(RectangleStream(8), tmp_path)
    train_run(RectangleStream(8), tmp_path, {"trainer.max_steps": 2})
    last = tmp_path / "last.ckpt"
    assert torch.load(last)["global_step"] == 2
    run = train_run(RectangleStream(8), tmp_path, {"trainer.max_steps": 3}, resume=last)
    assert torch.load(last)["global_step"] == 3
    assert ["val/ap" in row for row in run.history] == [True, True]


@pytest.mark.tiny_yolov5(enabled=False)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_two_processes_divide_a_stream_exactly(tmp_path, request, is_sharded):
    if is_sharded:  # the other case starts new interpreters, as a user's run does
        request.getfixturevalue("preloaded_ranks")
    overrides = {"trainer.max_steps": 2, "trainer.devices": 2}
    keywords = {"augmentation": "none", "device": "cpu", "callbacks": [BatchRecorder(tmp_path)]}
    train_run(RectangleStream(64, is_sharded), tmp_path / "run", overrides, **keywords)
    (boxes_0, weight_0), (boxes_1, weight_1) = (
        torch.load(tmp_path / f"rank_{rank}.pt") for rank in (0, 1)
    )
    left_edges = [box[0] for pair in zip(boxes_0, boxes_1, strict=True) for box in pair]
    assert left_edges == [target["boxes"][0][0] for _, target in RectangleStream(16)]
    assert weight_0.equal(weight_1)
