"""Custom models on the command line, and `--version`."""

import subprocess
import sys

import pytest

import detectors
from detectors.cli import main, run_command
from detectors.config.imports import import_user_modules
from detectors.models.registry import NETWORK_REGISTRY, REGISTERED_TARGETS
from tests.helpers import run_cli

MODEL_SOURCE = """
from torch import nn

import detectors
from detectors.layers.backbone import Stages
from detectors.layers.darknet import pooled_convs
from detectors.models.yolo import COCO_ANCHORS, YOLO


@detectors.register
class Femto(YOLO):
    def __init__(self, num_classes, width=16, anchors=None):
        super().__init__(num_classes, strides=[16], anchors=anchors or COCO_ANCHORS[1:2])
        self.backbone = Stages([pooled_convs([4, 4, 4, 4, width])], [width])
        self.neck, self.head = nn.Identity(), self.make_head([width])
"""
MODEL_CONFIG = """# @package _global_
imports: [femto_model.py]
model: {_target_: registered.femto, width: 16}
task: {_target_: detectors.tasks.YOLOv3Task, fit_anchors: auto}
"""


def unregister_model():
    """Return to the state of a new process."""
    sys.modules.pop("femto_model", None)
    NETWORK_REGISTRY.pop("femto", None)
    REGISTERED_TARGETS.pop("registered.femto", None)


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "femto_model.py").write_text(MODEL_SOURCE)
    (tmp_path / "my_conf/model").mkdir(parents=True)
    (tmp_path / "my_conf/model/femto.yaml").write_text(MODEL_CONFIG)
    yield
    unregister_model()


def test_custom_model_trains_resumes_and_predicts(shapes_directory, tmp_path):
    overrides = ["model=femto", "model.width=8", "epochs=1", "image_size=64", "workers=0"]
    overrides += ["--config-dir", "my_conf", "trainer.limit_train_batches=1"]
    run_cli("train", *overrides, dataset__root=shapes_directory, output="run")
    assert detectors.Run("run").detector.network.arguments["width"] == 8

    unregister_model()
    with (tmp_path / "run/config.yaml").open("a") as file:
        file.write("imports: [femto_model.py]\n")  # a stored config must not import code
    with pytest.raises(SystemExit, match="femto, which is not registered"):
        run_cli("train", "epochs=2", resume="run/last.ckpt")
    run_cli("train", "epochs=2", "imports=femto_model.py", resume="run/last.ckpt")
    assert detectors.Run("run").metrics["epochs"] == 2

    unregister_model()
    overrides = ["imports=femto_model.py", "source=run/train_batch.jpg"]
    run_cli("predict", *overrides, weights="run/best.ckpt", output="predictions")
    assert (tmp_path / "predictions/detections.jsonl").read_text()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("missing.py", "missing.py does not exist"),
        ("missing_module", "expected an installed module"),
        ("json.py", "has the name of another module"),
    ],
)
def test_invalid_import_is_an_error(entry, message, tmp_path):
    (tmp_path / "json.py").touch()
    with pytest.raises(detectors.DetectorsError, match=message):
        import_user_modules([entry])


def test_modules_without_training_do_not_import_training_dependencies():
    modules = (
        "cli.commands",
        "engine.build",
        "evaluation.evaluator",
        "export.exporter",
        "weights.load",
    )
    script = (
        "".join(f"import detectors.{name}; " for name in modules)
        + "import sys; print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    slow_packages = {
        "pytorch_lightning",
        "torchvision",
        "timm",
        "sympy",
        "numba",
        "sklearn",
        "skimage",
        "scipy.fft",
    }
    assert "torch" in imported and not slow_packages.intersection(imported)


def test_version_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["detectors", "--version"])
    main()
    run_command("train", ["--version"])
    assert capsys.readouterr().out == f"detectors {detectors.__version__}\n" * 2
