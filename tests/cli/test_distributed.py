"""Several processes, sweeps, launchers and loggers."""

import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from tensorboardX.proto.event_pb2 import Event

from detectors.config.compose import CONFIG_DIRECTORY
from tests.helpers import make_voc_xml, read_json, read_metrics_history, run_cli, write_voc

pytestmark = pytest.mark.tiny_yolov5
FAST_OVERRIDES = ["image_size=64", "batch_size=4", "trainer.precision=32"]


def run_python(*arguments, cwd=None):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    assert "is disabled because" not in result.stdout + result.stderr  # no fast path fell back
    return result.stdout


def read_state_dict(directory):
    return torch.load(directory / "last.ckpt")["state_dict"]


def test_torchrun_matches_single_process_metrics_and_writes_once(shapes_directory, tmp_path):
    (tmp_path / "tiny_model.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        "from tests.small_networks import patch_tiny_yolov5\n"
        "patch_tiny_yolov5().start()\n"
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    overrides = [
        f"dataset.root={shapes_directory}",
        "imports=tiny_model.py",
        "trainer.max_epochs=20",
        "augmentation=none",
        *FAST_OVERRIDES,
    ]
    train = ["--local-addr=127.0.0.1", "-m", "detectors", "train", *overrides]
    stdout = run_python(*torchrun, *train, cwd=tmp_path)
    (directory,) = (tmp_path / "runs").iterdir()
    assert stdout.count("Epoch  1/20") == stdout.count("in each of 2 processes") == 1
    assert len(list(directory.glob("tensorboard/events*"))) == 1
    last = torch.load(directory / "last.ckpt")
    assert last["global_step"] == 20 * 3  # five batches of 17 images, shared by two

    # Five images make two batches, so each process saw a part of them.
    run_cli(
        "evaluate",
        weights=directory / "last.ckpt",
        dataset__root=shapes_directory,
        precision=32,
        output=tmp_path,
    )
    single = read_json(tmp_path / "metrics.json")["val"]
    assert single["ap50"] > 0
    assert read_metrics_history(directory)[-1]["val/ap50"] == pytest.approx(
        single["ap50"], abs=1e-6
    )


@pytest.mark.usefixtures("preloaded_ranks")
def test_distributed_sweep_handles_empty_batches_and_early_stopping(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(9):  # one training image has boxes, so some process always has none
        xml = make_voc_xml() if index in (0, 8) else make_voc_xml([])
        write_voc(tmp_path / "data" / ("train" if index < 6 else "val"), f"{index}", xml)
    overrides = ["dataset.root=data", "trainer.devices=2", "output=sweep", "image_size=64"]
    overrides += ["batch_size=2", "optimizer.lr=0", "patience=1", "trainer.max_epochs=8"]
    run_cli(
        "train", "-m", "model=faster_rcnn", "model.pretrained=false", "task.staged=true,false",
        "model.width=32", "model.backbone=test_resnet", "task.regions_per_image=16", *overrides,
    )  # fmt: skip
    assert {path.name for path in tmp_path.iterdir()} == {"data", "sweep"}
    for job, staged in enumerate([True, False]):
        directory = tmp_path / "sweep" / str(job)
        assert yaml.safe_load((directory / "config.yaml").read_text())["task"]["staged"] == staged
        # The first of two stages has no mAP, so it does not count towards early stopping.
        assert (6 if staged else 2) <= read_json(directory / "metrics.json")["epochs"] < 8


def test_rcnn_rejects_multiple_processes_before_training(shapes_directory, tmp_path):
    overrides = ["model=rcnn", "model.pretrained=false", "trainer.devices=2"]
    with pytest.raises(SystemExit, match=r"^Error: rcnn fits its SVMs in one process"):
        run_cli("train", *overrides, dataset__root=shapes_directory, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_sweep_job_equals_single_job(shapes_directory, tmp_path):
    overrides = [f"dataset.root={shapes_directory}", "trainer.max_epochs=1", *FAST_OVERRIDES]
    choices = "model=yolov4,yolov5", "augmentation=strong,basic"
    run_cli("train", *choices, "-m", *overrides, output=tmp_path / "sweep")
    run_cli("train", "model=yolov5", "augmentation=basic", *overrides, output=tmp_path / "alone")
    from_sweep, single = read_state_dict(tmp_path / "sweep/3"), read_state_dict(tmp_path / "alone")
    assert all(from_sweep[key].equal(single[key]) for key in single)


def test_optuna_maximizes_returned_ap(shapes_directory, tmp_path):
    overrides = [
        f"dataset.root={shapes_directory}",
        "trainer.max_epochs=8",
        "augmentation=none",
        *FAST_OVERRIDES,
    ]
    run_cli("train", "-m", "search=optuna", "hydra.sweeper.n_trials=2", *overrides, output=tmp_path)
    scores = [read_json(tmp_path / job / "metrics.json")["val"]["ap"] for job in "01"]
    results = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert min(scores) < max(scores) == pytest.approx(results["best_value"])


def test_local_launcher_keeps_visible_gpus(shapes_directory, tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(
        "import os, pathlib, pytorch_lightning\n"
        "class Probe(pytorch_lightning.Callback):\n"
        "    def on_fit_start(self, *_):\n"
        "        pathlib.Path('gpus.txt').write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    overrides = [
        f"dataset.root={shapes_directory}",
        "trainer.max_epochs=1",
        "device=cpu",
        *FAST_OVERRIDES,
    ]
    overrides.append("+trainer.callbacks=[{_target_:probe.Probe}]")
    run_python(
        "-m", "detectors", "train", "-m", "launcher=local", *overrides, "output=out", cwd=tmp_path
    )
    assert read_json(tmp_path / "out/0/metrics.json")["epochs"] == 1
    assert (tmp_path / "gpus.txt").read_text() == "3"


def test_slurm_launcher_requests_one_task_per_device():
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config = hydra.compose("train", ["launcher=slurm", "trainer.devices=4"], True)
    launcher = config.hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher")
    assert launcher.tasks_per_node == launcher.gpus_per_node == 4
    assert launcher.max_num_timeout > 0  # at 0, the time limit ends the job without a requeue


def read_events(path):
    content = path.read_bytes()
    while content:  # a length, its checksum, the event, and its checksum
        length = int.from_bytes(content[:8], "little")
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_tensorboard_and_custom_logger_receive_history(shapes_directory, tmp_path):
    (tmp_path / "conf/logger").mkdir(parents=True)
    logger_config = (
        "own: {_target_: pytorch_lightning.loggers.CSVLogger, save_dir: null, version: ''}\n"
    )
    (tmp_path / "conf/logger/own.yaml").write_text(
        (CONFIG_DIRECTORY / "logger/tensorboard.yaml").read_text() + logger_config
    )
    overrides = ["logger=own", "--config-dir", str(tmp_path / "conf"), "trainer.max_epochs=2"]
    run_cli(
        "train",
        *overrides,
        *FAST_OVERRIDES,
        dataset__root=shapes_directory,
        output=(run := tmp_path / "run"),
    )
    (events,) = run.glob("tensorboard/events*")
    values = [value for event in read_events(events) for value in event.summary.value]
    losses = [value.simple_value for value in values if value.tag == "train/loss"]
    assert losses == pytest.approx([row["train/loss"] for row in read_metrics_history(run)])
    assert "val/ap" in (run / "lightning_logs/metrics.csv").read_text()


@pytest.mark.tiny_yolov5(enabled=False)
def test_loader_workers_support_spawn(shapes_directory, tmp_path):
    overrides = [
        f"dataset.root={shapes_directory}",
        "trainer.max_epochs=1",
        "augmentation=strong",
        *FAST_OVERRIDES,
    ]
    script = "import multiprocessing; multiprocessing.set_start_method('spawn')\n"
    script += "from detectors.cli import run_command; run_command('train')"
    run_python("-c", script, *overrides, "workers=1", f"output={tmp_path / 'spawned'}")
    run_cli("train", *overrides, output=tmp_path / "direct")
    losses = [
        read_metrics_history(tmp_path / name)[0]["train/loss"] for name in ("spawned", "direct")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
