"""Every command leaves the user's files intact, and replaces its own output as a set."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from pytorch_lightning import Callback

import detectors
from detectors.cli import COMMANDS
from detectors.errors import ConfigError, OutputError
from detectors.export import exporter
from detectors.export.runtime import is_export
from detectors.files import OUTPUT_MARKER_FILE
from detectors.output import MANIFEST_FILE
from tests.helpers import read_files, run_cli, write_image

pytestmark = pytest.mark.tiny_yolov5
USER_CONTENT = b"written by the user\n"
TRAIN_OVERRIDES = {"workers": 0, "logger": "none", "trainer.precision": 32}


def train_run(data, output, epochs=1, **keywords):
    keywords |= {"output": output, "epochs": epochs, "overrides": TRAIN_OVERRIDES}
    return detectors.train("yolov5", data, image_size=64, **keywords)


def write_user_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(USER_CONTENT)
    return dict.fromkeys(names, USER_CONTENT)


@pytest.fixture(scope="module")
def trained_run(shapes_directory, tmp_path_factory):
    return train_run(shapes_directory, tmp_path_factory.mktemp("runs") / "run")


@pytest.fixture
def export_stub(monkeypatch):
    """Replace tracing, which takes seconds, by files that hold the image size."""

    def write_model(model, path, settings, canvases):
        paths = [path, *([] if settings.nms else [Path(f"{path}.json")])]
        if settings.format in ("ncnn", "openvino"):
            paths.append(path.with_suffix(".bin"))
        for file in paths:
            file.write_text(f"nms_overlap {model.preprocessing.size}")

    monkeypatch.setattr(exporter, "_write_model_file", write_model)
    for name in ("load_export", "verify_export", "import_extra"):
        monkeypatch.setattr(exporter, name, lambda *_: None)


@pytest.mark.parametrize("name", [x for x in COMMANDS if x != "serve"])  # it writes no files
def test_command_leaves_foreign_files_intact(
    name, shapes_directory, trained_run, tmp_path, export_stub
):
    for index in range(12):
        write_image(tmp_path / f"classes/{'ab'[index % 2]}/{index}.jpg", seed=index)
    data, weights = (
        {"dataset__root": shapes_directory},
        {"weights": trained_run.folder / "best.ckpt"},
    )
    training = {"image_size": 64, "epochs": 1, "workers": 0, "logger": "none"}
    arguments = {
        "train": data | training,
        "pretrain": {"model": "yolov5", "dataset__root": tmp_path / "classes"} | training,
        "predict": weights | {"source": shapes_directory / "test"},
        "evaluate": data | weights,
        "export": weights | {"nms": False},
        "compare": {"runs": trained_run.folder.parent},
        "inspect": data | {"samples": 1},
        "audit": data | weights | {"split": "val"},
        "explain": data | {"image_size": 64, "samples": 1},
        "convert": data | {"to": "csv"},
        "anchors": data | {"max_count": 2},
    }[name]
    other_names = [] if name == "convert" else ["notes.txt", "images/1.jpg"]
    user_files = write_user_files(directory := tmp_path / "out", other_names)
    run_cli(name, output=directory, **arguments)
    files = read_files(directory)
    assert user_files.items() < files.items()

    for index, output_name in enumerate(sorted(files.keys() - user_files.keys())[:9]):
        expected_files = write_user_files(conflict := tmp_path / str(index), [output_name])
        message = "is not empty" if name == "convert" else "overwritten|already holds a run"
        with pytest.raises(SystemExit, match=message):
            run_cli(name, output=conflict, **arguments)
        assert read_files(conflict) == expected_files


def test_sweep_does_not_replace_foreign_config(tmp_path):
    expected_files = write_user_files(tmp_path, ["multirun.yaml"])
    with pytest.raises(SystemExit, match="is not overwritten"):
        run_cli("anchors", "-m", count="3,6", output=tmp_path)
    assert read_files(tmp_path) == expected_files


def test_evaluation_does_not_replace_metrics_of_run(shapes_directory, trained_run):
    with pytest.raises(ConfigError, match="by `detectors train`"):
        trained_run.detector.evaluate(shapes_directory).save(trained_run.folder)


def test_evaluation_does_not_delete_its_input(shapes_directory, trained_run, tmp_path):
    trained_run.detector.evaluate(shapes_directory).save(tmp_path)
    with pytest.raises(SystemExit, match=r"would replace .*coco_results\.json"):
        run_cli(
            "evaluate",
            results=tmp_path / "coco_results.json",
            dataset__root=shapes_directory,
            output=tmp_path,
        )


def test_export_on_full_disk_keeps_previous_export(trained_run, tmp_path, monkeypatch, export_stub):
    trained_run.detector.export(tmp_path, format="ncnn")
    expected_files, copy_file = read_files(tmp_path), shutil.copyfile

    def copy_until_full(source, destination):
        if source.suffix == ".bin":
            raise OSError(errno.ENOSPC, "No space left on device")
        copy_file(source, destination)

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(OutputError, match="disk is full"):
        trained_run.detector.export(tmp_path, format="ncnn", image_size=96)
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize("is_legacy", [False, True])
def test_repeated_export_replaces_only_its_format(trained_run, tmp_path, export_stub, is_legacy):
    trained_run.detector.export(tmp_path, nms=False)
    trained_run.detector.export(tmp_path, format="openvino")
    if is_legacy:  # release 0.3.0 wrote no manifest, no sidecar and an empty marker
        for path in [tmp_path / MANIFEST_FILE, *tmp_path.glob("*.npz")]:
            path.unlink()
        (tmp_path / OUTPUT_MARKER_FILE).write_bytes(b"")
    trained_run.detector.export(tmp_path)
    trained_run.detector.export(tmp_path, format="openvino")
    assert not (tmp_path / "model.onnx.json").exists()
    with pytest.raises(ConfigError, match=r"model\.onnx and model\.xml"):
        is_export(tmp_path)


@pytest.mark.parametrize("interference", ["open", "edited"])
def test_unwritable_history_does_not_end_training(
    shapes_directory, tmp_path, monkeypatch, interference
):
    history_path, replace = tmp_path / "metrics.csv", os.replace

    def replace_unless_open(source, destination):
        if history_path in (source, destination) and history_path.exists():
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, destination)

    class EditHistory(Callback):
        def on_train_epoch_start(self, trainer, task):
            if trainer.current_epoch == 1 and interference == "edited":
                history_path.write_bytes(USER_CONTENT)

    with monkeypatch.context() as patch:
        if interference == "open":
            patch.setattr(os, "replace", replace_unless_open)
        run = train_run(shapes_directory, tmp_path, 2, callbacks=[EditHistory()])
    assert [row["epoch"] for row in run.history] == [1, 2]
    assert len(detectors.train(resume=tmp_path / "last.ckpt", epochs=3).history) == 3
    assert (history_path.read_bytes() == USER_CONTENT) == (interference == "edited")
    assert (tmp_path / "metrics.latest.csv").exists() == (interference == "edited")


@pytest.mark.parametrize("has_marker", [False, True])
def test_run_without_manifest_resumes(trained_run, tmp_path, has_marker):
    for name, content in read_files(trained_run.folder).items():
        (tmp_path / name).write_bytes(content)
    if has_marker:
        (tmp_path / OUTPUT_MARKER_FILE).touch()
    run = detectors.train(resume=tmp_path / "last.ckpt", epochs=2)
    assert run.metrics["epochs"] == 2
    assert read_files(tmp_path).keys() == read_files(trained_run.folder).keys()


def test_resume_does_not_adopt_foreign_file(trained_run, tmp_path):
    for name in ("last.ckpt", "config.yaml"):
        shutil.copy(trained_run.folder / name, tmp_path)
    write_user_files(tmp_path, ["metrics.json"])
    with pytest.raises(ConfigError, match=r"metrics\.json was not written"):
        detectors.train(resume=tmp_path / "last.ckpt", epochs=2)
