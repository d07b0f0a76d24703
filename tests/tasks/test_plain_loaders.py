"""Tasks with ordinary DataLoaders: in Lightning's loops, and in a loop without Lightning."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision

from detectors import Detector
from detectors.data import DetectionData, collate_fn
from detectors.errors import ConfigError, DataError
from detectors.models import YOLOv5
from detectors.optim import Schedule
from detectors.tasks import Recipe, SSDTask, YOLOv5Task
from tests.tasks.test_lightning_trainer import make_trainer
from tests.tasks.test_task_contract import NAMES, make_task

CLASS_NAMES = ["red", "green"]


def make_samples(count):
    """Return images of different sizes, each with one red or green rectangle."""
    generator, samples = torch.Generator().manual_seed(0), []
    for index in range(count):
        image = torch.rand(3, 48 + 8 * (index % 3), 64, generator=generator) / 4
        x, y = torch.randint(2, 18, (2,), generator=generator).tolist()
        image[index % 2, y : y + 28, x : x + 36] += 0.7
        boxes = torch.tensor([[x, y, x + 36, y + 28]]).float()
        samples.append((image, {"boxes": boxes, "labels": torch.tensor([index % 2])}))
    return samples


def make_loader(count=7, batch_size=4):
    return DataLoader(make_samples(count), batch_size, collate_fn=collate_fn)


@pytest.fixture(scope="module")
def trained_task():
    torch.manual_seed(0)
    task = YOLOv5Task(YOLOv5(2), class_names=CLASS_NAMES)
    optimizer = torch.optim.AdamW(task.parameters(), lr=2e-3)
    ((images, targets),) = make_loader(batch_size=7)
    for _ in range(60):
        optimizer.zero_grad()
        sum(task.compute_loss_dict(images, targets).values()).backward()
        optimizer.step()
    return task


@pytest.mark.parametrize("name", NAMES)
def test_every_model_fits_evaluates_predicts_and_reloads(name, tmp_path):
    task = make_task(name, size=128 if name == "YOLOv1" else 64, classes=2)
    # Without noise, selective search finds few regions.
    samples = [(image.round(), target) for image, target in make_samples(2)]
    loader = DataLoader(samples, 2, collate_fn=collate_fn)
    trainer = make_trainer(
        tmp_path, max_steps=1, num_sanity_val_steps=0, enable_checkpointing=False
    )
    trainer.fit(task, loader, loader)
    assert {"val/ap", "val/ap50"} <= set(trainer.callback_metrics)
    assert 0 < trainer.callback_metrics["val/loss"] < torch.inf
    trainer.save_checkpoint(tmp_path / "task.ckpt", weights_only=True)
    assert set(trainer.test(task, loader, verbose=False)[0]) == {"test/ap", "test/ap50"}
    (expected,) = trainer.predict(task, loader)
    assert len(expected) == 2 and set(expected[0]) == {"boxes", "scores", "labels"}
    (actual,) = trainer.predict(type(task).load_from_checkpoint(tmp_path / "task.ckpt"), loader)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_plain_loop_learns_and_torchmetrics_agrees_with_the_logged_ap(trained_task, tmp_path):
    trainer, loader = make_trainer(tmp_path), make_loader(15)
    (logged,) = trainer.validate(trained_task, loader, verbose=False)
    metric = MeanAveragePrecision()
    for predictions, (_, targets) in zip(
        trainer.predict(trained_task, loader), loader, strict=True
    ):
        metric.update(predictions, targets)
    reference = metric.compute()
    assert logged["val/ap50"] > 0.3
    assert logged["val/ap"] == pytest.approx(float(reference["map"]), abs=1e-4)
    assert logged["val/ap50"] == pytest.approx(float(reference["map_50"]), abs=1e-4)
    assert Detector(trained_task.trained_model()).class_names == CLASS_NAMES


def test_the_validation_loss_is_that_of_the_eval_mode_network_in_one_pass(trained_task, tmp_path):
    loader, calls = make_loader(batch_size=7), []
    with torch.no_grad():
        expected = sum(trained_task.eval().compute_loss_dict(*next(iter(loader))).values())
    with trained_task.network.backbone.register_forward_hook(lambda *_: calls.append(1)):
        (logged,) = make_trainer(tmp_path).validate(trained_task, loader, verbose=False)
    assert logged["val/loss"] == pytest.approx(float(expected), rel=1e-3) and len(calls) == 1


def test_a_data_module_is_tested_on_its_test_split(trained_task, tmp_path):
    samples, trainer = make_samples(12), make_trainer(tmp_path)
    splits = {"train": samples[:2], "val": samples[2:5], "test": samples[5:]}
    data = DetectionData(splits, 64, class_names=CLASS_NAMES)
    (actual,) = trainer.test(trained_task, data, verbose=False)
    loader = DataLoader(splits.pop("test"), 8, collate_fn=collate_fn)
    (expected,) = make_trainer(tmp_path).test(trained_task, loader, verbose=False)
    assert actual == pytest.approx(expected) and actual["test/ap"] > 0
    assert trainer.validate(trained_task, data, verbose=False)[0]["val/ap"] != actual["test/ap"]
    with pytest.raises(DataError, match="needs a test split; got train, val"):
        trainer.test(trained_task, DetectionData(splits, 64, class_names=CLASS_NAMES))


def test_predictions_are_in_the_pixels_of_unlabeled_images(trained_task, tmp_path):
    ((pixels,), (target,)), trainer = collate_fn(make_samples(1)), make_trainer(tmp_path)
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((192, 144), Image.NEAREST)
    ((large,),) = trainer.predict(trained_task, DataLoader([image], collate_fn=collate_fn))
    ((small,),) = trainer.predict(
        trained_task, DataLoader([(pixels, target)], collate_fn=collate_fn)
    )
    torch.testing.assert_close(large["boxes"][0], 3 * small["boxes"][0])


def test_lightning_callbacks_work_and_their_checkpoint_restores_the_arguments(tmp_path):
    recipe = Recipe(partial(torch.optim.SGD, lr=0.02), Schedule(warmup_steps=3), ema_decay=0.5)
    task = YOLOv5Task(YOLOv5(2), recipe, class_names=CLASS_NAMES, box_gain=0.3, image_size=96)
    checkpoint = ModelCheckpoint(tmp_path, monitor="val/loss")
    early_stopping = EarlyStopping("val/ap", min_delta=2, patience=1, mode="max")
    callbacks = [checkpoint, early_stopping, monitor := LearningRateMonitor("step")]
    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1, "max_epochs": 9}
    trainer = make_trainer(tmp_path, callbacks=callbacks, **options)
    trainer.fit(task, make_loader(2), make_loader(2))
    assert trainer.current_epoch == 2 and max(map(max, monitor.lrs.values())) > 0

    loaded = YOLOv5Task.load_from_checkpoint(checkpoint.best_model_path)
    assert loaded.class_names == CLASS_NAMES and loaded.gains == task.gains
    assert loaded.recipe.schedule == recipe.schedule and loaded.inputs.preprocessing.size == (
        96,
        96,
    )
    assert loaded.recipe.optimizer.keywords == {"lr": 0.02}
    (logged,) = make_trainer(tmp_path).validate(loaded, make_loader(2), verbose=False)
    assert logged["val/loss"] == pytest.approx(float(checkpoint.best_model_score))
    with pytest.raises(ConfigError, match="saved by YOLOv5Task, not by SSDTask"):
        SSDTask.load_from_checkpoint(checkpoint.best_model_path)


def test_an_argument_that_cannot_be_stored_must_be_passed_again(shapes_directory, tmp_path):
    recipe = Recipe(lambda groups: torch.optim.SGD(groups, lr=0.1))
    trainer = make_trainer(tmp_path, max_steps=1, limit_val_batches=1, num_sanity_val_steps=0)
    task, data = YOLOv5Task(YOLOv5(4), recipe), DetectionData(shapes_directory, 64, 2)
    trainer.fit(task, data)
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(ConfigError, match="does not store recipe"):
        YOLOv5Task.load_from_checkpoint(path)
    assert YOLOv5Task.load_from_checkpoint(path, recipe=recipe).class_names == data.class_names
    assert len(trainer.predict(task, data.val_dataloader())[0]) == 2


def test_pretrained_weights_get_a_lower_learning_rate(tmp_path):
    network = YOLOv5(2)
    network.update_weights_info(pretrained_scope="whole")
    task = YOLOv5Task(network)
    make_trainer(tmp_path, max_steps=1, enable_checkpointing=False).fit(task, make_loader(2))
    assert task.recipe.pretrained_lr_factor < 0.2 and task.recipe.freeze_statistics is True
    assert not network.weights_info.training_images.is_complete


def test_invalid_arguments_and_samples_are_rejected(trained_task, tmp_path):
    images, targets = next(iter(make_loader(2)))
    with pytest.raises(ConfigError, match="class_names must be a list of 2 names"):
        YOLOv5Task(trained_task.network, class_names=["red"])
    with pytest.raises(ConfigError, match="fit_anchors=True needs"):
        make_trainer(tmp_path).fit(YOLOv5Task(YOLOv5(2), fit_anchors=True), make_loader(2))
    with pytest.raises(DataError, match="list of 2 dicts, one per image; got 1"):
        trained_task.compute_loss_dict(images, targets[:1])
    with pytest.raises(DataError, match=r"sample 1 .*labels.* from 0 to 1.*got 2"):
        trained_task.compute_loss_dict(images, [targets[0], targets[1] | {"labels": [2]}])


DDP_SCRIPT = """
import json, sys
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import BasePredictionWriter
from detectors.tasks import YOLOv5Task
from tests.tasks.test_plain_loaders import make_loader

class PredictionWriter(BasePredictionWriter):
    def write_on_batch_end(self, trainer, task, predictions, indices, *_):
        for index, prediction in zip(indices, predictions, strict=True):
            torch.save(prediction, f"{sys.argv[1]}.{index}")

task = YOLOv5Task.load_from_checkpoint(sys.argv[1])
trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_steps=2, logger=False,
                  enable_checkpointing=False, enable_progress_bar=False,
                  callbacks=[PredictionWriter()])
trainer.predict(task, make_loader(3, batch_size=1))
(metrics,) = trainer.test(task, make_loader(15), verbose=False)
trainer.fit(task, make_loader(), make_loader(3))
print(json.dumps(metrics | {key: float(x) for key, x in trainer.callback_metrics.items()}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_ddp_gives_the_metrics_and_predictions_of_one_process(trained_task, tmp_path):
    trainer = make_trainer(tmp_path)
    (expected,) = trainer.test(trained_task, make_loader(15), verbose=False)
    trainer.save_checkpoint(tmp_path / "task.ckpt", weights_only=True)
    command = [sys.executable, "-c", DDP_SCRIPT, tmp_path / "task.ckpt"]
    root = Path(__file__).parents[2]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr[-3000:]
    actual = json.loads(process.stdout.splitlines()[-1])
    assert actual["test/ap"] == pytest.approx(expected["test/ap"], abs=1e-6)
    assert actual["val/loss"] > 0
    predictions = [[torch.load(tmp_path / f"task.ckpt.{index}")] for index in range(3)]
    expected = trainer.predict(trained_task, make_loader(3, batch_size=1))
    torch.testing.assert_close(predictions, expected, rtol=0, atol=1e-3)
