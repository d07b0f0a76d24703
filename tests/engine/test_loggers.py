"""W&B runs offline, and MLflow on a local store."""

import csv
import json
import os

import pytest
import yaml

from detectors import DetectorsError, Run, train
from detectors.engine import loggers
from detectors.engine.error_handling import OFFLINE_ENVIRONMENT, configure_job_process
from detectors.files import read_json
from tests.helpers import run_cli

pytestmark = pytest.mark.tiny_yolov5
FAST_OVERRIDES = ["epochs=1", "image_size=64", "trainer.limit_train_batches=1", "workers=0"]


@pytest.fixture(autouse=True)
def offline_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (variables | OFFLINE_ENVIRONMENT).items():
        monkeypatch.setenv(name, value)


def run_sweep(dataset_root, *overrides):
    arguments = "-m", "seed=0,1", "logger.log_checkpoint=true", *overrides, *FAST_OVERRIDES
    run_cli("train", *arguments, dataset__root=dataset_root, output="sweep")


def test_wandb_gets_one_run_per_job(shapes_directory, tmp_path, monkeypatch):
    import wandb

    finished_runs, finish = [], wandb.Run.finish

    def record_finish(run, *arguments, **keywords):
        finished_runs.append((run.id, run.name, dict(run.config), dict(run.summary)))
        finish(run, *arguments, **keywords)

    monkeypatch.setattr(wandb.Run, "finish", record_finish)
    try:
        run_sweep(shapes_directory, "logger=wandb")
        assert wandb.run is None
    finally:
        wandb.teardown()
    assert len({run_id for run_id, *_ in finished_runs}) == 2
    for job, (run_id, name, config, summary) in enumerate(finished_runs):
        directory = tmp_path / "sweep" / str(job)
        assert (name, config["seed"], config["image_size"]) == (f"sweep/{job}", job, 64)
        classes = read_json(directory / "metrics.json")["val"]["classes"]
        for index, (class_name, row) in enumerate(classes.items()):
            assert summary[f"best/val/class_ap/{index}_{class_name}"] == row["ap"]
        assert {"train/loss", "train_batch", "val_predictions", "curves"} <= summary.keys()
        (transaction_log,) = directory.glob("wandb/offline-run-*/run-*.wandb")
        assert f"model-{run_id}".encode() in transaction_log.read_bytes()


@pytest.mark.filterwarnings("ignore:MLFlow only allows")
def test_mlflow_gets_one_run_per_job(shapes_directory, tmp_path):
    from mlflow import MlflowClient

    run_sweep(shapes_directory, "logger=mlflow", "dataset.rename={star:'星/..',triangle:'角/..'}")
    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("detectors").experiment_id])
    assert sorted((x.info.run_name, x.data.params["seed"], x.info.status) for x in runs) == [
        ("sweep/0", "0", "FINISHED"),
        ("sweep/1", "1", "FINISHED"),
    ]
    for run in runs:
        expected = read_json(tmp_path / run.info.run_name / "metrics.json")["val"]
        metrics = run.data.metrics
        assert metrics["best/val/ap50"] == expected["ap50"] and "train/loss" in metrics
        class_aps = [metrics[key] for key in sorted(metrics) if "/val/class_ap/" in key]
        assert class_aps == [row["ap"] for row in expected["classes"].values()]
        assert run.data.params["model/_target_"] == "detectors.models.YOLOv5"
        artifacts = {file.path for file in client.list_artifacts(run.info.run_id)}
        assert artifacts == {"best.ckpt", *loggers.IMAGE_FILES}

    with pytest.raises(DetectorsError, match="MLFlowLogger' is not in the allowlist"):
        train(resume="sweep/0/last.ckpt", epochs=2)
    train(resume="sweep/0/last.ckpt", epochs=2, overrides={"logger": "none"})
    assert len(client.search_runs([runs[0].info.experiment_id])) == 2


@pytest.mark.usefixtures("preloaded_ranks")
@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_two_processes_log_one_run(name, shapes_directory, tmp_path):
    overrides = {"logger": name, "trainer.devices": 2, "trainer.limit_train_batches": 1}
    if name == "mlflow":  # the ranks may not inherit this test's environment
        overrides["logger.mlflow.tracking_uri"] = os.environ["MLFLOW_TRACKING_URI"]
    else:
        overrides["logger.wandb.mode"] = "offline"
    options = {"epochs": 1, "image_size": 32, "device": "cpu", "output": tmp_path / "run"}
    expected = train("yolov3", shapes_directory, overrides=overrides, **options).metrics["val"]
    if name == "wandb":
        (transaction_log,) = tmp_path.glob("run/wandb/offline-run-*/run-*.wandb")
        assert b"best/val/ap50" in transaction_log.read_bytes()
        return
    from mlflow import MlflowClient

    client = MlflowClient(overrides["logger.mlflow.tracking_uri"])  # the default URI is global
    (run,) = client.search_runs([client.get_experiment_by_name("detectors").experiment_id])
    assert run.info.status == "FINISHED" and run.data.params["trainer/devices"] == "2"
    assert run.data.metrics["best/val/ap50"] == expected["ap50"]
    assert len(client.get_metric_history(run.info.run_id, "train/loss")) == 1


def test_csv_logger_gets_config_and_results(shapes_directory, tmp_path):
    run_cli("train", "logger=csv", *FAST_OVERRIDES, dataset__root=shapes_directory, output="run")
    directory = tmp_path / "run/csv/version_0"
    parameters = yaml.safe_load((directory / "hparams.yaml").read_text())
    assert parameters["batch_size"] == 8 and "logger" not in parameters
    *_, last_row = csv.DictReader((directory / "metrics.csv").read_text().splitlines())
    assert json.loads(last_row["best/val/ap50"]) == Run("run").metrics["val"]["ap50"]


def test_missing_extra_is_an_error_before_training(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "find_spec", lambda name: None)
    with pytest.raises(DetectorsError, match=r'pip install "\.\[wandb\]"'):
        train(
            "yolov5", shapes_directory, image_size=64, output="run", overrides={"logger": "wandb"}
        )
    assert not (tmp_path / "run").exists()


def test_telemetry_is_off_during_a_job_only(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "true")
    with configure_job_process():
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        assert os.environ["WANDB_ERROR_REPORTING"] == "true"  # an explicit value is kept
    assert "MLFLOW_DISABLE_TELEMETRY" not in os.environ
