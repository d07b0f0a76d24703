import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from pytorch_lightning import Trainer

from detectors.callbacks.checkpoint import CheckpointCallback
from detectors.cli import run_command
from detectors.config.compose import CONFIG_DIRECTORY
from detectors.weights import load_weights
from tests.helpers import (
    FEW_REGIONS_OVERRIDES,
    make_voc_xml,
    read_json,
    read_metrics_history,
    run_cli,
    write_image,
    write_voc,
)

pytestmark = pytest.mark.tiny_yolov5


@pytest.fixture(scope="module")
def run_directory(shapes_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "first"
    overrides = {"trainer__max_epochs": 25, "recipe__ema_decay": 0.9, "augmentation": "basic"}
    run_cli(
        "train",
        "task.fit_anchors=true",
        dataset__root=shapes_directory,
        output=directory,
        **overrides,
    )
    return directory


def test_run_writes_expected_files(run_directory):
    image_names = {"curves.png", "train_batch.jpg", "val_predictions.jpg"}
    other_names = {
        "best.ckpt",
        "last.ckpt",
        "config.yaml",
        "metrics.csv",
        "metrics.json",
        "tensorboard",
    }
    other_names.add("split.json")
    assert {path.name for path in run_directory.glob("[!.]*")} == image_names | other_names
    assert all(Image.open(run_directory / name).width > 300 for name in image_names)
    metrics = read_json(run_directory / "metrics.json")
    assert metrics["epochs"] == 25 and metrics["train_seconds"] > 0 and "ap50" in metrics["test"]
    assert (
        read_metrics_history(run_directory)[-1]["train/loss"]
        < read_metrics_history(run_directory)[0]["train/loss"]
    )


def test_best_ema_checkpoint_reproduces_logged_ap(run_directory, shapes_directory, tmp_path):
    run_cli(
        "evaluate",
        weights=run_directory / "best.ckpt",
        dataset__root=shapes_directory,
        output=tmp_path,
    )
    logged = max(row["val/ap"] for row in read_metrics_history(run_directory))
    assert logged > 0
    evaluated, stored = (read_json(x / "metrics.json")["val"] for x in (tmp_path, run_directory))
    assert evaluated["ap"] == pytest.approx(logged, abs=1e-6)
    for key in ("ap", "ap75", "ar", "images", "max_detections"):
        assert stored[key] == pytest.approx(evaluated[key], abs=1e-6)
    last = torch.load(run_directory / "last.ckpt", weights_only=True)
    assert not last["detector"]["weights"]["head.0.bias"].equal(
        last["state_dict"]["network.head.0.bias"]
    )


@pytest.mark.parametrize("name", ["best.ckpt", "last.ckpt"])
def test_checkpoint_is_self_contained(run_directory, shapes_directory, tmp_path, name):
    moved = Path(shutil.copy(run_directory / name, tmp_path))
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(moved)
    assert str(shapes_directory.parent.parent).encode() not in moved.read_bytes()
    model = load_weights(moved)
    assert model.class_names == ["ellipse", "rectangle", "triangle", "star"]
    assert model.network.anchors.max() < 96  # those fitted to these images


def test_suggested_command_works_with_special_characters(
    shapes_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes_directory, "2024_01_15")
    output = "数据 (a=1) [${x}] it's"
    run_cli(
        "train",
        dataset__root="2024_01_15",
        output=output,
        trainer__max_epochs=1,
        image_size="[64,96]",
    )
    stdout = capsys.readouterr().out
    assert "triangle" in stdout.partition("COCO protocol")[2]
    program, name, *arguments = shlex.split(stdout.splitlines()[-1])
    assert program == "detectors" and Path(output, "best.ckpt").is_file()
    run_command(name, arguments)
    (lines,) = Path("runs").glob("predict-*/detections.jsonl")
    assert json.loads(lines.read_text())["width"] == 96
    run_cli("train", resume=f"{output}/last.ckpt", trainer__max_epochs=2)
    assert len(read_metrics_history(Path(output))) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_resumed_run_equals_uninterrupted_run(shapes_directory, tmp_path, monkeypatch, workers):
    overrides = {
        "dataset__root": shapes_directory,
        "trainer__max_epochs": 4,
        "recipe__ema_decay": 0.9,
    }
    overrides |= {"image_size": 64, "workers": workers}
    run_cli("train", output=tmp_path / "whole", **overrides)

    def raise_interrupt(self, trainer, task):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(CheckpointCallback, "on_train_epoch_start", raise_interrupt)
        run_cli("train", output=tmp_path / "broken", **overrides)
    run_cli("train", resume=tmp_path / "broken/last.ckpt")
    expected, resumed = (
        torch.load(tmp_path / name / "last.ckpt")["state_dict"] for name in ("whole", "broken")
    )
    assert all(resumed[key].equal(expected[key]) for key in expected)
    assert [row["epoch"] for row in read_metrics_history(tmp_path / "broken")] == [1, 2, 3, 4]


def test_three_images_without_a_validation_split_train(tmp_path):
    for stem in "abc":
        write_voc(tmp_path / "data", stem)
    run_cli(
        "train", dataset__root=tmp_path / "data", output=tmp_path / "run", trainer__max_epochs=1
    )
    assert {name: len(paths) for name, paths in read_json(tmp_path / "run/split.json").items()} == {
        "train": 2,
        "val": 1,
    }


@pytest.mark.tiny_yolov5(enabled=False)
def test_official_weights_are_fine_tuned_and_new_layers_listed(
    test_data_directory, shapes_directory, tmp_path, capsys
):
    weights = test_data_directory / "weights/yolov5n.pt"
    run_cli(
        "train",
        weights=weights,
        dataset__root=shapes_directory,
        output=tmp_path,
        trainer__max_epochs=1,
    )
    assert "new outputs: head.0, head.1, head.2" in capsys.readouterr().out
    before, after = (
        next(load_weights(x).network.parameters()) for x in (weights, tmp_path / "best.ckpt")
    )
    assert 0 < (before - after).abs().max() < 0.01


def test_sweep_creates_one_directory_per_job(shapes_directory, tmp_path):
    run_cli(
        "train",
        "-m",
        model="yolov4,yolov5",
        dataset__root=shapes_directory,
        output=tmp_path,
        trainer__max_epochs=1,
    )
    names = [load_weights(tmp_path / job / "best.ckpt").network.name for job in "01"]
    assert names == ["yolov4", "yolov5"]
    run_cli("compare", runs=tmp_path, output=tmp_path / "out")
    rows = {row["model"]: row for row in read_json(tmp_path / "out/compare.json")}
    assert rows["yolov5 n"]["ap"] == read_json(tmp_path / "1/metrics.json")["val"]["ap"]
    assert rows["yolov4 tiny"]["parameters"] > rows["yolov5 n"]["parameters"]
    assert rows["yolov5 n"]["milliseconds"] > 0 and (tmp_path / "out/compare.png").is_file()


def test_pretrained_backbone_initializes_another_model(shapes_directory, tmp_path, capsys):
    for index in range(12):
        path = tmp_path / "classes" / ("train", "car")[index % 2] / f"{index}.png"
        write_image(path, seed=index)  # copies of one image would stay on one side of the split
        Image.open(path).point(lambda x, index=index: x // 4 + 190 * (index % 2)).save(path)
    overrides = {
        "image_size": 64,
        "trainer__max_epochs": 12,
        "augmentation": "none",
        "batch_size": 4,
    }
    run_cli(
        "pretrain",
        model="yolov2",
        dataset__root=tmp_path / "classes",
        output=tmp_path / "a",
        **overrides,
    )
    assert read_json(tmp_path / "a/metrics.json")["val"]["accuracy"] == 1
    backbone_path = tmp_path / "a/best.ckpt"
    overrides = {
        "dataset__root": shapes_directory,
        "weights": backbone_path,
        "trainer__max_epochs": 1,
        "optimizer__lr": 0,
    }
    run_cli("train", model="yolov3", output=tmp_path / "b", **overrides)
    assert "Weights: the backbone" in capsys.readouterr().out
    kernel = next(load_weights(tmp_path / "b/best.ckpt").network.parameters())
    assert kernel.equal(torch.load(backbone_path)["backbone"]["weights"]["stages.0.0.conv.weight"])
    with pytest.raises(SystemExit, match="a backbone of yolov2 tiny, does not fit"):
        run_cli("train", model="yolov5", output=tmp_path / "c", **overrides)


def list_group_overrides(group):
    return sorted(f"{group}={path.stem}" for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


@pytest.mark.parametrize(
    "choice",
    [
        *(
            pytest.param(choice, marks=pytest.mark.tiny_yolov5(enabled=False))
            for choice in list_group_overrides("model")
        ),
        *list_group_overrides("augmentation"),
        *list_group_overrides("optimizer"),
    ],
)
def test_every_config_trains(choice, shapes_directory, tmp_path):
    fast_overrides = {
        "trainer__max_epochs": 1,
        "trainer__limit_train_batches": 2,
        "model__pretrained": False,
    }
    run_cli(
        "train",
        choice,
        *FEW_REGIONS_OVERRIDES.get(choice, []),
        dataset__root=shapes_directory,
        output=tmp_path / "run",
        image_size=64,
        **fast_overrides,
    )
    assert read_metrics_history(tmp_path / "run")[0]["train/loss"] > 0
    shutil.rmtree(tmp_path / "run")


@pytest.mark.parametrize(
    "choice", [x for x in list_group_overrides("experiment") if x.endswith("_paper")]
)
@pytest.mark.tiny_yolov5(enabled=False)
def test_every_paper_recipe_is_accepted(choice, shapes_directory, tmp_path, monkeypatch):
    def exit_with_summary(trainer, task, data, **_):
        raise SystemExit(f"{task.network.display_name} for {trainer.max_epochs}")

    monkeypatch.setattr(Trainer, "fit", exit_with_summary)
    # No step runs, and YOLOv4's would need 17 GB of free memory.
    monkeypatch.setattr("detectors.engine.auto_scale.get_memory_budget", lambda _: 80e9)
    name = choice.removeprefix("experiment=").removesuffix("_paper")
    with pytest.raises(SystemExit, match=rf"^{name} (full|l|s|vgg16) for \d+"):
        run_cli(
            "train",
            choice,
            dataset__root=shapes_directory,
            output=tmp_path,
            model__pretrained=False,
        )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("dataset.root=nowhere", "nowhere does not exist"),
        ("dataset.root=", "dataset.root"),
        ("dataset.root=broken", r"a\.xml is not valid XML"),
        ("model=yolov9", "unknown model 'yolov9'; choose from .*yolov5"),
        ("model.variant=xl", "variant must be one of n, s"),
        ("trainer.max_epoch=3", r"Did you mean trainer\.max_epochs\?"),
        ("epoch=3", r"Did you mean epochs\?"),
        ("epochs=0", "epochs .* must be"),
        ("data=coco8.yaml", r"Did you mean dataset\.root\?"),
        ("imgsz=320", r"Did you mean image_size\?"),
        ("+imgsz=320", r"Did you mean image_size\?"),
        ("++batch=4", r"Did you mean batch_size\?"),
        ("lr0=0.01", r"Did you mean optimizer\.lr\?"),
        ("+conf=0.9", "confidence, which train does not take"),
        ("model=best.pt", r"weights=best\.pt"),
        ("model=yolov5s", r"model=yolov5 model\.variant=s"),
        ("device=0", "device=cuda:0"),
        ("+dataset.colour=1", r"unknown config key 'dataset\.colour'"),
        ("+usual_epochs.mine=1", r"unknown config key 'usual_epochs\.mine'"),
        ("+recipe.schedule.warmup=1", "warmup"),
        ("+logger.verbose=1", "Lightning logger"),
        ("+model.num_classes=2", "derived from the dataset"),
        ("cfg=a.cfg", "add weights="),
        ("launcher=local", "add -m"),
        ("trainer.max_time=2", "00:02:00:00 for two hours"),
        ("image_size=600", "multiple of 32 .* Use 576 or 608"),
        ("image_size=large", "image_size must be"),
        ("multi_scale=[100,200]", "multiples of 32"),
        ("batch_size=0", "batch_size must be"),
        ("optimizer.lr=fast", r"optimizer\.lr must be"),
        ("trainer.precision=8", "precision must be one of"),
        ("trainer.devices=many", r"trainer\.devices must be"),
        ("+task.colour=1", "colour"),
        ("weights=gone.pt", r"gone\.pt does not exist"),
        ("freeze=spine", "no layer 'spine'; it has backbone, neck, head"),
        ("freeze=[backbone,neck,head]", "nothing to train"),
        ("patience=0", "patience must be"),
        ("dataset.splits={train:gone.txt}", r"gone\.txt does not exist"),
        ("yolov5", "expected key=value"),
    ],
)
def test_invalid_override_gives_short_error_and_no_output(
    argument, message, shapes_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_voc(tmp_path / "broken", xml=make_voc_xml()[:-9])
    with pytest.raises(SystemExit, match=f"^Error: .*{message}") as raised:
        run_cli("train", f"dataset.root={shapes_directory}", argument)
    assert len(str(raised.value)) < 400
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]


def test_existing_run_is_not_overwritten_or_reconfigured(run_directory, shapes_directory):
    with pytest.raises(SystemExit, match="already holds a run"):
        run_cli("train", dataset__root=shapes_directory, output=run_directory)
    with pytest.raises(SystemExit, match="image_size cannot change"):
        run_cli("train", resume=run_directory / "last.ckpt", image_size=64)
    with pytest.raises(SystemExit, match="has no optimizer state"):
        run_cli("train", resume=run_directory / "best.ckpt")
