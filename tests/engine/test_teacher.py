"""Runs with `keep_classes`, `unlabeled`, `teacher` and merged datasets."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

import detectors
from detectors.datasets import read_dataset
from detectors.datasets.demo import write_shapes_dataset
from detectors.errors import ConfigError
from detectors.tasks import teacher, teacher_callback
from detectors.weights import load_weights
from tests.engine.test_resume import KillAtSecondEpoch, Killed, train_run
from tests.helpers import make_voc_xml, run_cli, write_image, write_voc


class LabelRecorder(Callback):
    """Records the encoded labels of each training image, by index."""

    def __init__(self):
        self.labels, self.indices_by_step = {}, []

    def on_train_batch_start(self, trainer, task, batch, batch_index):
        self.indices_by_step.append(batch.indices.tolist())
        for index, _, labels, valid in zip(batch.indices.tolist(), *batch.targets, strict=True):
            self.labels.setdefault(index, set()).update(labels[valid].tolist())


def read_output(capsys):
    return " ".join("".join(capsys.readouterr()).split())


@pytest.fixture
def coco_weights(test_data_directory):
    return test_data_directory / "weights/yolov5n.pt"


@pytest.fixture
def crate_directory(test_data_directory, tmp_path):
    """Return six photos of COCO's classes, annotated with a class `crate` alone."""
    for index, path in enumerate(sorted(test_data_directory.glob("data/voc_small/val/*"))[:6]):
        directory = tmp_path / "crates" / ("train" if index < 3 else "val")
        write_voc(directory, str(index), make_voc_xml([("crate", 1, 1, 20, 20)], 0, 0))
        shutil.copyfile(path, directory / f"{index}.jpg")
    return tmp_path / "crates"


def test_a_listed_class_without_boxes_is_kept_and_named(coco_weights, tmp_path, capsys):
    for index in range(4):
        split = "train" if index < 2 else "val"
        write_image(tmp_path / f"data/images/{split}/{index}.jpg", seed=index)
        (tmp_path / "data/labels" / split).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"data/labels/{split}/{index}.txt").write_text("1 0.5 0.5 0.4 0.6\n")
    (tmp_path / "data/data.yaml").write_text(
        "train: images/train\nval: images/val\nnames: [stop sign, crate]\n"
    )
    train_run(tmp_path / "data", tmp_path / "run", 1, weights=coco_weights)
    output = read_output(capsys)
    assert "training box, trained on model-labelled boxes (1): stop sign" in output
    assert "Dropped 79 classes" in output and "toothbrush" in output


def test_kept_classes_are_taught_validated_and_resumed(coco_weights, crate_directory, tmp_path):
    weights, recorder = shutil.copy(coco_weights, tmp_path), LabelRecorder()
    keywords = {"weights": weights, "keep_classes": True, "image_size": 128}
    run = train_run(crate_directory, tmp_path / "run", 2, [recorder], **keywords)
    assert run.detector.class_names == [*load_weights(weights).class_names, "crate"]
    labels = set().union(*recorder.labels.values())
    assert {x for x in labels if x < 81} == {80} and any(81 <= x < 161 for x in labels)
    assert run.history[0]["val/agreement"] > 0.95 and run.metrics["val"]["agreement"] > 0
    state = torch.load(run.folder / "last.ckpt")["callbacks"]["Checkpoints"]
    assert state["best_score"] == max(row["val/selection_score"] for row in run.history[1:])
    initial_bias = load_weights(weights).network.head[0].bias.view(3, 85)
    trained_bias = load_weights(run.folder / "last.ckpt").network.head[0].bias.view(3, 86)
    assert torch.equal(trained_bias[:, :85], initial_bias)

    with pytest.raises(Killed):
        train_run(crate_directory, tmp_path / "killed", 2, [KillAtSecondEpoch()], **keywords)
    (tmp_path / coco_weights.name).unlink()
    resumed = detectors.train(resume=tmp_path / "killed/last.ckpt")
    assert_equal_weights(resumed, run)


def test_an_added_class_starts_from_the_similar_kept_classes(
    coco_weights, test_data_directory, tmp_path, capsys
):
    keywords = {"weights": coco_weights, "keep_classes": True, "image_size": 160}
    dataset = read_dataset(test_data_directory / "data/raccoon")
    splits = {"train": dataset.splits["train"], "val": dataset.splits["test"]}
    splits = {name: x.select_images(np.arange(len(x)) < 6) for name, x in splits.items()}
    dataset = replace(dataset, splits=splits, unsplit_paths=frozenset(), source=None)
    run = train_run(dataset, tmp_path / "run", 1, **keywords)
    assert re.search(r"similar ones: raccoon \(mostly (cat|dog|bear)\)", read_output(capsys))
    network = load_weights(run.folder / "last.ckpt").network
    *kept_rows, added_row = network.head[2].weight.view(3, 86, -1)[0, 5:].detach()
    similarity = torch.cosine_similarity(torch.stack(kept_rows), added_row[None])
    assert run.detector.class_names[similarity.argmax()] in ("cat", "dog", "bear")
    assert similarity.max() > 0.6


def assert_equal_weights(run, other_run):
    actual, expected = (torch.load(x.folder / "last.ckpt")["state_dict"] for x in (run, other_run))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.tiny_yolov5
def test_an_average_labels_only_unannotated_classes_and_resumes(
    shapes_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(teacher, "MIN_SCORE", 0)  # an untrained network has low scores
    monkeypatch.setattr(teacher_callback, "ROUND_COUNT", 3)  # so that it resumes within a round
    monkeypatch.setattr(teacher_callback, "WARMUP_ROUND_COUNT", 1)
    write_shapes_dataset(tmp_path / "other", {"train": 8}, image_size=64)
    dataset, recorder = read_dataset(shapes_directory), LabelRecorder()
    write_voc(tmp_path / "cats/train", "a")
    roots, class_count = [shapes_directory, tmp_path / "cats"], len(dataset.class_names) + 1
    keywords = {"unlabeled": tmp_path / "other", "augmentation": "none", "sampling": "uniform"}
    run = train_run(roots, tmp_path / "run", 2, [recorder], **keywords)
    cat_label, cat_index = class_count - 1, len(dataset.splits["train"])
    labelled = {
        index: {x % class_count for x in labels if x >= class_count}
        for index, labels in recorder.labels.items()
    }
    shape_labels = [labels for index, labels in labelled.items() if index < cat_index]
    assert set().union(*shape_labels) == {cat_label}
    assert cat_label not in labelled[cat_index]
    assert any(labels for index, labels in labelled.items() if index > cat_index)
    assert max(recorder.indices_by_step[0]) <= cat_index  # no unlabeled image in the warm-up

    with pytest.raises(Killed):
        train_run(roots, tmp_path / "killed", 2, [KillAtSecondEpoch()], **keywords)
    assert_equal_weights(detectors.train(resume=tmp_path / "killed/last.ckpt"), run)


@pytest.mark.tiny_yolov5
def test_a_teacher_of_another_architecture_is_matched_by_name(
    test_data_directory, crate_directory, tmp_path, capsys
):
    recorder, path = LabelRecorder(), test_data_directory / "weights/yolox_nano.pth"
    dataset = read_dataset(crate_directory, rename={"crate": "Person"})
    train_run(
        dataset, tmp_path / "run", 1, [recorder], teacher=path, augmentation="none", image_size=96
    )
    assert all(recorder.labels[index] == {0} for index in range(3))
    assert any(1 in recorder.labels[index] for index in range(3, 6))
    output = read_output(capsys)
    assert "Teacher: yolox nano, for Person" in output and "Apache-2.0" in output
    with pytest.raises(ConfigError, match="expected one of crate"):
        train_run(crate_directory, tmp_path / "other", 1, teacher=path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("keep_classes=true", "needs weights="),
        ("keep_classes=maybe", "keep_classes"),
        ("teacher=missing.ckpt", "teacher: .*missing.ckpt does not exist"),
    ],
)
def test_invalid_options_are_rejected(shapes_directory, tmp_path, override, message):
    with pytest.raises(SystemExit, match=message):
        run_cli("train", override, dataset__root=shapes_directory, output=tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": "ssd", "model.pretrained": False, "image_size": 64},
        {"model": "faster_rcnn", "model.pretrained": False, "model.width": 32, "tile": 32},
        {"model": "rcnn", "model.pretrained": False, "model.proposals": 8, "model.warp_size": 32},
        pytest.param({"model": "yolov5"}, marks=pytest.mark.tiny_yolov5),
    ],
    ids=lambda overrides: overrides["model"],
)
def test_a_class_is_added_to_a_model_of_one_class(overrides, tmp_path):
    for seed, name in enumerate(["cats/train/a", "cats/val/b", "dogs/train/c", "dogs/val/d"]):
        path = tmp_path / name
        write_voc(path.parent, path.name, make_voc_xml([(name[:3], 4, 5, 30, 40)]))
        write_image(path.with_suffix(".jpg"), seed=seed)
    write_image(tmp_path / "unlabeled/e.jpg", seed=9)
    weights = train_run(tmp_path / "cats", tmp_path / "first", 1, **overrides).folder / "last.ckpt"
    keywords = {"weights": weights, "keep_classes": True, "unlabeled": tmp_path / "unlabeled"}
    run = train_run(tmp_path / "dogs", tmp_path / "second", 1, **overrides, **keywords)
    before, after = (load_weights(x) for x in (weights, run.folder / "last.ckpt"))
    assert after.class_names == ["cat", "dog"]
    for name, rows in before.network.class_rows().items():
        expected = before.network.get_submodule(name).bias[rows == 0]
        actual = after.network.get_submodule(name).bias[after.network.class_rows()[name] == 0]
        torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


@pytest.mark.usefixtures("preloaded_ranks")
def test_two_processes_label_and_validate(coco_weights, crate_directory, tmp_path):
    write_image(tmp_path / "unlabeled/a.jpg")
    keywords = {"weights": coco_weights, "keep_classes": True, "unlabeled": tmp_path / "unlabeled"}
    keywords |= {"trainer__devices": 2, "batch_size": 2, "image_size": 96}
    run = train_run(crate_directory, tmp_path / "run", 1, **keywords)
    assert run.history[0]["val/agreement"] > 0.95
    assert run.history[1]["val/agreement"] == pytest.approx(run.metrics["val"]["agreement"])
    state = torch.load(run.folder / "last.ckpt")["callbacks"]["Teacher"]
    assert state.keys() == {"average", "initial_model", "needs_warmup"}
