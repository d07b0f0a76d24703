"""Runs that are killed, exhaust disk or memory, or resume from an untrusted directory."""

import errno
import gc
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import yaml

from detectors.callbacks.logging import MetricsHistory
from detectors.files import resolve_output_directory
from detectors.output import STAGING_DIRECTORY, OutputDirectory
from detectors.tasks import YOLOv5Task
from detectors.weights import load_weights
from tests.helpers import read_metrics_history, run_cli

FAST_OVERRIDES = ["image_size=64", "trainer.precision=32"]


@pytest.fixture(scope="module")
def uninterrupted_run(shapes_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    run_cli(
        "train",
        *FAST_OVERRIDES,
        dataset__root=shapes_directory,
        trainer__max_epochs=8,
        output=directory,
    )
    return directory


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_run_killed_during_save_resumes_to_same_weights(
    name, shapes_directory, uninterrupted_run, tmp_path
):
    overrides = [
        *FAST_OVERRIDES,
        f"dataset.root={shapes_directory}",
        "trainer.max_epochs=8",
        f"output={tmp_path}",
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "detectors", "train", *overrides],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    )
    staged_checkpoint = tmp_path / STAGING_DIRECTORY / "new/last.ckpt"
    while not ((tmp_path / "last.ckpt").exists() and staged_checkpoint.exists()):
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(getattr(signal, name))
    stdout, _ = process.communicate(timeout=60)
    assert "Traceback" not in stdout and ("resume=" in stdout) == (name == "SIGINT")
    load_weights(tmp_path / "best.ckpt")

    run_cli("train", resume=tmp_path / "last.ckpt")
    resumed, expected = (torch.load(x / "last.ckpt") for x in (tmp_path, uninterrupted_run))
    assert all(x.equal(expected["state_dict"][key]) for key, x in resumed["state_dict"].items())
    assert resumed["callbacks"]["Checkpoints"] == expected["callbacks"]["Checkpoints"]
    assert [x["lr"] for x in read_metrics_history(tmp_path)] == [
        x["lr"] for x in read_metrics_history(uninterrupted_run)
    ]
    assert not (tmp_path / STAGING_DIRECTORY).exists()


@pytest.mark.tiny_yolov5
def test_full_disk_keeps_last_checkpoint(shapes_directory, tmp_path, monkeypatch):
    save = torch.save

    def save_until_full(content, file):
        if content["epoch"] < 2:
            return save(content, file)
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"disk is full.*resume"):
        patch.setattr(torch, "save", save_until_full)
        run_cli(
            "train",
            *FAST_OVERRIDES,
            dataset__root=shapes_directory,
            trainer__max_epochs=3,
            output=tmp_path,
        )
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 1
    run_cli("train", resume=tmp_path / "last.ckpt")
    assert [row["epoch"] for row in read_metrics_history(tmp_path)] == [1, 2, 3]


@pytest.mark.tiny_yolov5
def test_out_of_memory_error_suggests_fix(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(YOLOv5Task, "assign", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=r"^Error: out of memory; lower batch_size"):
        run_cli("train", *FAST_OVERRIDES, dataset__root=shapes_directory, output=tmp_path)


def test_oversized_step_is_rejected_before_training(shapes_directory, tmp_path):
    overrides = "model.variant=l", "image_size=8192", "batch_size=16"
    with pytest.raises(
        SystemExit, match=r"a training step on 16 images needs over \d+.*lower batch_size"
    ):
        run_cli("train", *overrides, dataset__root=shapes_directory, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.tiny_yolov5
def test_deleted_image_is_named_in_error(shapes_directory, tmp_path, monkeypatch, workers):
    data = shutil.copytree(shapes_directory, tmp_path / "data")
    deleted_path = min((data / "train").iterdir())
    monkeypatch.setattr(
        MetricsHistory, "on_validation_end", lambda *_: deleted_path.unlink(missing_ok=True)
    )
    with pytest.raises(
        SystemExit, match=rf"^Error: \S+{deleted_path.name} no longer exists.*resume$"
    ):
        run_cli(
            "train",
            *FAST_OVERRIDES,
            dataset__root=data,
            cache_gb=0,
            workers=workers,
            output=tmp_path / "a",
        )
    load_weights(tmp_path / "a/last.ckpt")


def test_memory_is_bounded_over_many_epochs(shapes_directory, tmp_path, monkeypatch):
    tensor_counts, rss_bytes = {}, {}

    def record_memory(self, trainer, task):
        if trainer.current_epoch in (9, 29):
            gc.collect()
            tensor_counts[trainer.current_epoch] = sum(
                type(x) is torch.Tensor for x in gc.get_objects()
            )
            processes = [psutil.Process(), *psutil.Process().children()]
            rss_bytes[trainer.current_epoch] = sum(x.memory_info().rss for x in processes)

    monkeypatch.setattr(MetricsHistory, "on_validation_end", record_memory)
    run_cli(
        "train",
        *FAST_OVERRIDES,
        dataset__root=shapes_directory,
        workers=1,
        trainer__max_epochs=30,
        output=tmp_path,
    )
    assert tensor_counts[29] - tensor_counts[9] < 20  # under one per epoch
    assert rss_bytes[29] - rss_bytes[9] < 75e6  # half a copy of the network per epoch


@pytest.mark.tiny_yolov5
def test_runs_never_share_output_directory(shapes_directory, tmp_path):
    assert len({resolve_output_directory(None, "train") for _ in range(3)}) == 3
    with (
        OutputDirectory(tmp_path, "train").lock(),
        pytest.raises(SystemExit, match="another job is writing"),
    ):
        run_cli("train", *FAST_OVERRIDES, dataset__root=shapes_directory, output=tmp_path)


def test_resume_in_other_directory_keeps_best_checkpoint(uninterrupted_run, tmp_path):
    run_cli("train", resume=uninterrupted_run / "last.ckpt", output=tmp_path)
    assert (tmp_path / "best.ckpt").read_bytes() == (uninterrupted_run / "best.ckpt").read_bytes()


def test_config_without_newer_keys_resumes(uninterrupted_run, tmp_path):
    stored = yaml.safe_load((uninterrupted_run / "config.yaml").read_text())
    for node, key in [(stored, "logger"), (stored, "patience"), (stored["recipe"], "compile")]:
        del node[key]
    shutil.copy(uninterrupted_run / "last.ckpt", tmp_path)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    run_cli("train", resume=tmp_path / "last.ckpt", trainer__max_epochs=9)
    assert len(read_metrics_history(tmp_path)) == 9


@pytest.mark.parametrize(
    "payload",
    [
        "{_target_: os.mkdir, _args_: [PROOF]}",
        "{_target_: torch.optim.Optimizer.__init__.__globals__.get, _args_: [PROOF]}",
        "'${oc.create:{_target_: os.mkdir, _args_: [PROOF]}}'",
        r"'\${oc.create:{_target_: os.mkdir, _args_: [PROOF]}}'",
        "!!python/object/apply:os.mkdir [PROOF]",
    ],
)
def test_stored_config_cannot_execute_code(uninterrupted_run, tmp_path, monkeypatch, payload):
    monkeypatch.chdir(tmp_path)
    shutil.copy(uninterrupted_run / "last.ckpt", tmp_path)
    config = (uninterrupted_run / "config.yaml").read_text()
    assert "variant: 'n'\n" in config
    config = config.replace("variant: 'n'", f"variant: {payload}")
    (tmp_path / "config.yaml").write_text(config)
    with pytest.raises(
        SystemExit, match=r"config\.yaml(: _target_ .* not in the allowlist| is invalid)"
    ):
        run_cli("train", resume="last.ckpt")
    assert not (tmp_path / "PROOF").exists()
