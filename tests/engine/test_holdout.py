"""The commands agree on which images a checkpoint was trained on, and validate what they train."""

import shutil

import pytest
import torch

import detectors
from detectors import Detector
from detectors.analysis.compare import compare
from tests.datasets.rectangles import get_image_ids, write_rectangles
from tests.helpers import read_json

pytestmark = pytest.mark.tiny_yolov5


def train_model(data, output, epochs=1, **keywords):
    overrides = {"workers": 0, "logger": "none"}
    return detectors.train(
        "yolov5", data, output=output, epochs=epochs, image_size=64, overrides=overrides, **keywords
    )


def read_split_ids(run, name):
    return get_image_ids(read_json(run.folder / "split.json")[name])


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("holdout")
    return train_model(write_rectangles(directory / "data", 12, seed=0), directory / "run")


@pytest.fixture
def data(tmp_path):
    """The images of `first_run` under another path."""
    return write_rectangles(tmp_path / "renamed", 12, seed=0)


@pytest.fixture
def checkpoint(first_run, tmp_path):
    """The weights of `first_run`, away from its split.json."""
    return shutil.copy(first_run.folder / "best.ckpt", tmp_path)


def test_evaluate_and_audit_exclude_training_images(first_run, checkpoint, data, tmp_path):
    expected_ids = read_split_ids(first_run, "val")
    scores = Detector.load(checkpoint).evaluate(data)
    assert get_image_ids(scores.split_selection.split.paths) == expected_ids
    assert (
        scores.to_json()["trained_on_images"] == first_run.metrics["val"]["trained_on_images"] == 0
    )
    audit = detectors.audit(checkpoint, data, tmp_path / "audit", split="val")
    assert f"in {len(expected_ids)} images" in repr(audit)
    assert b"image_0_" not in (first_run.folder / "last.ckpt").read_bytes()


def test_training_images_in_an_explicit_split_are_counted(first_run, checkpoint, tmp_path):
    write_rectangles(tmp_path / "data/train", 4, seed=1)
    write_rectangles(tmp_path / "data/val", 12, seed=0)
    expected_count = len(read_split_ids(first_run, "train"))
    run = train_model(tmp_path / "data", tmp_path / "runs/a", weights=checkpoint)
    assert run.metrics["val"]["trained_on_images"] == expected_count
    assert f"trained on {expected_count} of these 12" in repr(
        run.detector.evaluate(tmp_path / "data")
    )
    assert f"trained on {expected_count} val images" in repr(compare(tmp_path / "runs"))


def test_new_class_is_validated_and_epoch_zero_is_not_best(
    first_run, checkpoint, data, tmp_path, monkeypatch
):
    aps = iter([0.9, 0.1])
    monkeypatch.setattr(
        "detectors.tasks.DetectionTask.compute_metrics", lambda *_: {"ap": next(aps)}
    )
    new_data = write_rectangles(tmp_path / "new", 10, 1, ["blue"])
    run = train_model([data, new_data], tmp_path / "run", weights=checkpoint)
    assert read_split_ids(first_run, "val") < read_split_ids(run, "val")
    assert run.metrics["val"]["classes"]["blue"]["boxes"] > 0
    assert [row["val/ap"] for row in run.history] == pytest.approx([0.9, 0.1])
    assert torch.load(run.folder / "best.ckpt")["global_step"] > 0


@pytest.mark.parametrize("has_changed", [False, True])
def test_resumed_run_reevaluates_on_changed_annotations(data, tmp_path, monkeypatch, has_changed):
    aps = iter([0.9, 0.1, 0.2])
    monkeypatch.setattr(
        "detectors.tasks.DetectionTask.compute_metrics", lambda *_: {"ap": next(aps)}
    )
    run = train_model(data, tmp_path / "run", epochs=2)
    if has_changed:  # the untrained network's true AP is below 0.2
        (data / "classes.txt").write_text("green\nred")
    detectors.train(resume=run.folder / "last.ckpt", epochs=3)
    assert torch.load(run.folder / "best.ckpt")["epoch"] == (2 if has_changed else 0)


def test_export_excludes_training_images_by_sidecar(first_run, checkpoint, data, tmp_path):
    path = Detector.load(checkpoint).export(tmp_path / "export", "torch", nms=False)
    scores = Detector.load(path).evaluate(data)
    assert get_image_ids(scores.split_selection.split.paths) == read_split_ids(first_run, "val")
    path.with_name(f"{path.name}.training-images.npz").unlink()
    scores = Detector.load(path).evaluate(data)
    assert scores.to_json()["trained_on_images"] is None and "do not record" in repr(scores)
