"""Stopping, validating and resuming runs."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from pytorch_lightning import Callback

import detectors
from detectors.callbacks.checkpoint import AtomicCheckpointIO, CheckpointCallback
from detectors.data import DetectionData
from detectors.errors import ConfigError
from detectors.models import YOLOv5
from detectors.tasks import YOLOv5Task
from detectors.weights import load_weights
from tests.helpers import make_voc_xml, read_metrics_history, run_cli, write_image, write_voc
from tests.tasks.test_lightning_trainer import make_trainer

pytestmark = pytest.mark.tiny_yolov5


def train_run(data, directory, epochs, callbacks=(), **keywords):
    overrides = {"logger": "none", "image_size": 32, "trainer.precision": 32}
    overrides |= {key.replace("__", "."): value for key, value in keywords.items()}
    options = {"output": directory, "callbacks": callbacks, "overrides": overrides}
    return detectors.train(data=data, epochs=epochs, **options)


class LearningRateRecorder(Callback):
    def __init__(self):
        self.rates = []

    def on_train_batch_start(self, trainer, *_):
        self.rates.append(trainer.optimizers[0].param_groups[-1]["lr"])


class Killed(BaseException):
    pass


class KillAtSecondEpoch(Callback):
    def on_train_epoch_start(self, trainer, task):
        if trainer.current_epoch == 1:
            raise Killed


@pytest.fixture(scope="module")
def finished_run(shapes_directory, tmp_path_factory):
    """Its 36 steps end with one epoch (three steps) that only re-estimates BatchNorm stats."""
    overrides = {"trainer__check_val_every_n_epoch": 5, "augmentation": "none", "image_size": 64}
    return train_run(shapes_directory, tmp_path_factory.mktemp("finished"), 12, **overrides)


@pytest.fixture
def copied_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run.folder, tmp_path / "run")


def test_last_epoch_is_validated_at_any_interval(finished_run):
    assert [row["epoch"] for row in finished_run.history if "val/ap" in row] == [5, 10, 12]


def test_added_epoch_trains_and_is_validated(finished_run, copied_directory):
    run = detectors.train(
        resume=copied_directory / "last.ckpt",
        epochs=13,
        callbacks=[recorder := LearningRateRecorder()],
    )
    assert (
        finished_run.history[-1]["lr"] == 0 and len(recorder.rates) == 3 and min(recorder.rates) > 0
    )
    assert "val/ap" in run.history[-1]
    before, after = (
        load_weights(x / "last.ckpt").network for x in (finished_run.folder, copied_directory)
    )
    assert not before.head[0].weight.equal(after.head[0].weight)


def test_added_epoch_trains_under_plain_trainer(shapes_directory, tmp_path):
    for epochs, last in [(4, None), (5, tmp_path / "last.ckpt")]:
        callbacks = [CheckpointCallback(tmp_path), recorder := LearningRateRecorder()]
        trainer = make_trainer(
            tmp_path, max_epochs=epochs, callbacks=callbacks, limit_val_batches=0
        )
        trainer.fit(YOLOv5Task(YOLOv5(4)), DetectionData(shapes_directory, 32), ckpt_path=last)
    assert len(recorder.rates) == 3 and min(recorder.rates) > 0


def test_too_few_epochs_are_rejected_without_changing_config(copied_directory):
    stored_config = (copied_directory / "config.yaml").read_bytes()
    with pytest.raises(SystemExit, match=r"^Error: the run has completed 12 epochs"):
        run_cli("train", resume=copied_directory / "last.ckpt", trainer__max_epochs=1)
    assert (copied_directory / "config.yaml").read_bytes() == stored_config


def test_max_time_applies_per_invocation(shapes_directory, tmp_path, capsys):
    run = train_run(shapes_directory, tmp_path, 6, trainer__max_time="00:00:00:00")
    assert "Stopped at trainer.max_time. To resume" in capsys.readouterr().out
    assert len(run.history) == 1 and "val/ap" in run.history[0]
    assert len(detectors.train(resume=tmp_path / "last.ckpt").history) == 2
    overrides, recorder = {"trainer.max_time": None}, LearningRateRecorder()
    detectors.train(resume=tmp_path / "last.ckpt", overrides=overrides, callbacks=[recorder])
    assert len(recorder.rates) == 12 and recorder.rates[-1] == 0 < min(recorder.rates[:-1])


def test_max_steps_ends_with_validation_and_can_increase(shapes_directory, tmp_path):
    run = train_run(
        shapes_directory, tmp_path, 9, trainer__max_steps=4, trainer__check_val_every_n_epoch=9
    )
    assert ["val/ap" in row for row in run.history] == [False, True]
    overrides, recorder = {"trainer.max_steps": 9}, LearningRateRecorder()
    run = detectors.train(resume=tmp_path / "last.ckpt", overrides=overrides, callbacks=[recorder])
    assert len(recorder.rates) == 5 and min(recorder.rates) > 0 and "val/ap" in run.history[-1]


def test_run_with_max_steps_resumes_at_epoch_boundary(shapes_directory, tmp_path):
    with pytest.raises(Killed):
        train_run(shapes_directory, tmp_path, 9, [KillAtSecondEpoch()], trainer__max_steps=6)
    run = detectors.train(
        resume=tmp_path / "last.ckpt", callbacks=[recorder := LearningRateRecorder()]
    )
    assert len(recorder.rates) == 3 and [row["epoch"] for row in run.history] == [1, 2]


def test_added_rcnn_epoch_fits_and_validates_svms(shapes_directory, tmp_path):
    small_model = {"model__proposals": 8, "model__warp_size": 32, "task__regions_per_image": 4}
    small_model |= {"model": "rcnn", "model__pretrained": False, "trainer__limit_train_batches": 1}
    train_run(shapes_directory, tmp_path, 2, **small_model)
    run = detectors.train(resume=tmp_path / "last.ckpt", epochs=3)
    assert ["val/ap" in row for row in run.history] == [False, True, True]
    assert load_weights(tmp_path / "last.ckpt").network.has_svms


@pytest.mark.parametrize("killed_at", [2, 4], ids=["first epoch", "second epoch"])
def test_kill_between_checkpoints_restores_best(shapes_directory, tmp_path, monkeypatch, killed_at):
    save, saves = AtomicCheckpointIO.save_checkpoint, []

    def save_or_raise(*arguments, **options):
        saves.append(None)
        if len(saves) == killed_at:
            raise Killed
        save(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(AtomicCheckpointIO, "save_checkpoint", save_or_raise)
        train_run(shapes_directory, tmp_path, killed_at // 2, trainer__limit_val_batches=0)
    detectors.train(resume=tmp_path / "last.ckpt")
    best, last = (torch.load(tmp_path / name) for name in ("best.ckpt", "last.ckpt"))
    assert best["global_step"] == last["global_step"] and "optimizer_states" not in best


def test_requeued_slurm_job_resumes_in_place(shapes_directory, tmp_path, monkeypatch):
    with pytest.raises(Killed):
        train_run(shapes_directory, tmp_path, 2, [KillAtSecondEpoch()])
    with pytest.raises(ConfigError, match="already holds a run"):
        train_run(shapes_directory, tmp_path, 2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(ConfigError, match="already holds a run"):
        train_run(shapes_directory, tmp_path, 2, seed=5)
    assert (
        len(train_run(shapes_directory, tmp_path, 2, [recorder := LearningRateRecorder()]).history)
        == 2
    )
    assert len(recorder.rates) == 3


def test_initial_weights_stay_best_without_improvement(
    finished_run, shapes_directory, tmp_path, capsys
):
    class CorruptWeights(Callback):
        def on_train_epoch_start(self, trainer, task):
            if not (tmp_path / "killed once").exists():
                (tmp_path / "killed once").touch()
                raise Killed
            for layer in task.ema_network.head + task.network.head:
                layer.bias.detach().fill_(-50)

    initial_overrides = {"weights": finished_run.folder / "best.ckpt", "image_size": 64}
    with pytest.raises(Killed):
        train_run(shapes_directory, tmp_path, 1, [CorruptWeights()], **initial_overrides)
    run = train_run(
        shapes_directory, tmp_path, 1, [CorruptWeights()], **initial_overrides
    )  # the directory holds only the initial weights
    initial_ap, stdout = finished_run.metrics["val"]["ap"], capsys.readouterr().out
    assert initial_ap > 0 and [row["epoch"] for row in run.history] == [0, 1]
    assert run.history[0]["val/ap"] == pytest.approx(initial_ap) == run.metrics["val"]["ap"]
    assert run.metrics["epochs"] == 1 and "Epoch 0/1" in stdout
    assert "did not improve on the initial weights" in stdout
    assert "with pretrained outputs: ellipse, rectangle, triangle, star" in stdout


def test_release_0_2_run_resumes_with_stored_recipe(finished_run, shapes_directory, tmp_path):
    """The config is as that release wrote it; the checkpoint is reduced to its keys."""
    text = Path(__file__).with_name("config_of_0.2.0.yaml").read_text()
    (tmp_path / "config.yaml").write_text(text.replace("DATASET", str(shapes_directory)))
    content = torch.load(finished_run.folder / "last.ckpt")
    del (
        content["timeline"],
        content["fine_tuning"],
        content["callbacks"]["Checkpoints"]["best_step"],
    )
    content["callbacks"]["Timer"] = {"time_elapsed": {"train": 1e9}}
    content["detector"]["format_version"], content["start"] = 1, "whole"
    content["state_dict"] |= {f"average.{key}": x for key, x in content["state_dict"].items()}
    torch.save(content, tmp_path / "last.ckpt")

    run = detectors.train(
        resume=tmp_path / "last.ckpt", epochs=13, callbacks=[recorder := LearningRateRecorder()]
    )
    recipe = run.plan.recipe
    assert (recipe.pretrained_lr_factor, recipe.output_lr_factor) == (0.7, 0.7)
    assert (recipe.freeze_statistics, recipe.start_share, recipe.ema_decay) == (False, 0, 0.9)
    assert (
        recorder.rates[0] == pytest.approx(3e-3 * 0.7 / 16)
        and len(read_metrics_history(tmp_path)) == 13
    )


def test_version_1_single_class_output_is_reset(tmp_path):
    for stem in "abc":
        write_voc(tmp_path / "data", stem)
    train_run(tmp_path / "data", tmp_path / "run", 1)
    content = torch.load(last := tmp_path / "run/last.ckpt")
    content["detector"]["format_version"] = 1
    for level in range(3):
        content["detector"]["weights"][f"head.{level}.bias"][5::6] = -6
        content["state_dict"][f"network.head.{level}.bias"][5::6] = -6
    torch.save(content, last)
    for _ in ("as it is", "resumed"):
        network = load_weights(last).network.eval()
        output = network(torch.rand(1, 3, 32, 32))
        scores, objectness = (
            network.decode(output)[1][..., 0],
            network.compute_objectness(output.logits),
        )
        assert torch.allclose(scores, objectness, rtol=0.01)
        detectors.train(resume=last, epochs=2)


def test_crowded_images_raise_max_detections(tmp_path, capsys):
    dots = [("dot", x, y, x + 4, y + 4) for x in range(1, 60, 5) for y in range(1, 44, 4)]
    for stem in "abc":
        write_voc(tmp_path / "data", stem, make_voc_xml(dots))
    run = train_run(tmp_path / "data", tmp_path / "run", 1, image_size=64)
    assert (
        len(dots) == 132 and run.plan.max_detections == run.metrics["val"]["max_detections"] == 300
    )
    assert "ap" in run.metrics["val"]["at_100_detections"]
    assert "up to 300 detections" in capsys.readouterr().out
    evaluated_ap = run.detector.evaluate(tmp_path / "data", "all").ap  # three equal images
    assert run.history[0]["val/ap"] == pytest.approx(evaluated_ap, abs=1e-6)


def test_checkpoint_stores_tile_size(shapes_directory, tmp_path):
    run = train_run(
        shapes_directory, tmp_path, 1, tile=64, image_size=None, trainer__limit_train_batches=1
    )
    assert run.detector.preprocessing.tile == 64 and run.detector.preprocessing.size == (64, 64)


def test_adamw_trains_with_clipped_gradients_in_mixed_precision(shapes_directory, tmp_path):
    overrides = {"optimizer": "adamw", "trainer__precision": "bf16"}
    run = train_run(shapes_directory, tmp_path, 1, trainer__gradient_clip_val=1e-3, **overrides)
    state = torch.load(run.folder / "last.ckpt")["optimizer_states"][0]["state"]
    assert 0 < torch.nn.utils.get_total_norm([x["exp_avg"] for x in state.values()]) < 1e-3


def test_validation_memory_is_independent_of_class_count(tmp_path, monkeypatch):
    monkeypatch.setattr("detectors.engine.train.print_metrics", Mock())  # a table of 10,000 rows
    resource = pytest.importorskip("resource")
    for index in range(4):
        write_image(tmp_path / f"data/{index}.jpg").with_suffix(".txt").write_text("0 .5 .5 .4 .4")
    (tmp_path / "data/classes.txt").write_text("".join(f"k{i}\n" for i in range(10_000)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run = train_run(tmp_path / "data", tmp_path / "run", 1, batch_size=2)
    assert run.metrics["val"]["classes"]["k0"]["boxes"] == 1
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < max(before, 2.5e6) + 0.5e6
