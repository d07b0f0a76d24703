"""`detectors.train`, its plan, and registered models."""

import dataclasses
import functools
import logging
import runpy
import warnings

import numpy as np
import pytest
import torch
from omegaconf.errors import ReadonlyConfigError
from pytorch_lightning import Callback
from torch import nn

import detectors
from detectors.config import compose
from detectors.config.compose import override_config
from detectors.config.instantiate import instantiate_target
from detectors.config.keywords import compose_from_keywords
from detectors.data import DetectionData
from detectors.data.transforms import Augmentation
from detectors.engine.launch import resolve_hardware
from detectors.engine.planner import resolve_plan
from detectors.errors import ConfigError, WeightsError
from detectors.layers.backbone import Stages
from detectors.layers.darknet import pooled_convs
from detectors.models import YOLOv5, registry
from detectors.models.yolo import COCO_ANCHORS, YOLO
from detectors.tasks import Recipe, YOLOv2Task, YOLOv5Task
from detectors.weights import load_weights
from tests.helpers import make_voc_xml, run_cli, write_voc
from tests.tasks.test_lightning_trainer import make_trainer

pytestmark = pytest.mark.tiny_yolov5
NO_LOGGER = {"logger": "none"}


def read_state_dict(directory):
    return torch.load(directory / "last.ckpt")["state_dict"]


def build_plan(data, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    config = compose_from_keywords("train", {"dataset.root": data, "output": "unused"}, overrides)
    return resolve_plan(resolve_hardware(config), None).plan


class EpochRecorder(Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_end(self, trainer, task):
        self.epochs.append(trainer.current_epoch)


@pytest.fixture(scope="module")
def run(shapes_directory, tmp_path_factory):
    recorder, directory = EpochRecorder(), tmp_path_factory.mktemp("function")
    overrides = {"task.box_gain": 0.2, "task.fit_anchors": True, **NO_LOGGER}
    options = {"image_size": 64, "seed": 3, "device": "cpu", "overrides": overrides}
    run = detectors.train(
        "yolov5", shapes_directory, epochs=2, output=directory, callbacks=[recorder], **options
    )
    assert recorder.epochs == [0, 1]
    return run


def test_function_and_command_give_equal_weights(run, shapes_directory, tmp_path):
    overrides = (
        "task.box_gain=0.2",
        "task.fit_anchors=true",
        "image_size=64",
        "seed=3",
        "logger=none",
    )
    run_cli(
        "train", *overrides, dataset__root=shapes_directory, epochs=2, device="cpu", output=tmp_path
    )
    from_function, from_command = read_state_dict(run.folder), read_state_dict(tmp_path)
    assert all(from_function[key].equal(from_command[key]) for key in from_command)


def test_plain_trainer_has_same_defaults(run, shapes_directory, tmp_path):
    torch.manual_seed(3)
    task = YOLOv5Task(YOLOv5(4), box_gain=0.2, fit_anchors=True)
    options = {"num_sanity_val_steps": 0, "enable_checkpointing": False}
    trainer = make_trainer(tmp_path, max_epochs=2, precision=run.plan.trainer.precision, **options)
    trainer.fit(task, DetectionData(shapes_directory, 64, seed=3))
    assert all(x.equal(task.state_dict()[key]) for key, x in read_state_dict(run.folder).items())


def test_run_reports_metrics_that_its_detector_reproduces(run, shapes_directory):
    assert f"2 epochs, val mAP {run.metrics['val']['ap']:.3f}" in repr(run)
    assert run._repr_png_().startswith(b"\x89PNG") and len(run.history) == 2
    assert run.detector.evaluate(shapes_directory, split="test").ap50 == run.metrics["test"]["ap50"]
    assert detectors.Run(run.folder).plan == run.plan


def test_plan_is_frozen_and_resolved(run):
    plan = run.plan
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.batch_size = 2
    with pytest.raises(ReadonlyConfigError):
        plan.trainer.max_epochs = 9
    assert (plan.batch_size, plan.flip, plan.task.box_gain) == (8, 0.5, 0.2)
    assert "auto" not in str([plan.model, plan.task, plan.recipe, plan.trainer.precision])
    trained = load_weights(run.folder / "best.ckpt").network.anchors
    assert torch.tensor(plan.to_dict()["model"]["anchors"]).equal(trained) and trained.max() < 64


def test_planning_writes_no_output_and_keeps_config(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = resolve_hardware(compose_from_keywords("train", {"dataset.root": shapes_directory}))
    before = override_config(config, {})
    plan = resolve_plan(config, None).plan
    assert (plan.image_size, plan.trainer.max_epochs) == (96, 100)
    assert config == before and not list(tmp_path.iterdir())


def test_config_has_every_recipe_default():
    config = compose_from_keywords("train", {})
    for field in dataclasses.fields(Recipe):
        if field.name not in ("optimizer", "schedule"):
            assert config.recipe[field.name] == field.default


def test_fine_tuning_inherits_image_size_and_anchors(run, shapes_directory):
    overrides = {"weights": run.folder / "best.ckpt", "epochs": 1}
    plan = build_plan(shapes_directory, **overrides)
    assert (plan.image_size, plan.model.anchors) == (64, run.plan.model.anchors)
    assert build_plan(shapes_directory, image_size=128, **overrides).image_size == 128


def test_clustered_anchors_are_valid_override(shapes_directory, tmp_path):
    result = detectors.anchors("yolov3", shapes_directory, tmp_path, {"max_count": 1})
    assert result.mean_iou > result.default_mean_iou and result.image_size == 96
    plan = build_plan(shapes_directory, model="yolov3", model__anchors=result.anchors)
    assert plan.model.anchors == result.anchors


def test_explicit_anchors_are_not_refitted(shapes_directory):
    anchors = [[[300.0, 300.0]]] * 3
    assert build_plan(shapes_directory, model__anchors=anchors).model.anchors == anchors


@pytest.mark.parametrize(("overrides", "probability"), [({}, 0), ({"flip": 0.3}, 0.3)])
def test_left_right_classes_disable_default_flip(tmp_path, overrides, probability):
    for stem in "abc":
        write_voc(tmp_path, stem, make_voc_xml([("left", 4, 5, 30, 40), ("right", 32, 5, 60, 40)]))
    transforms = build_plan(tmp_path, **overrides).augmentation.per_batch
    assert [x.p for x in transforms if x._target_.endswith("Flip")] == [probability]


def test_the_demo_size_applies_only_to_the_demo_dataset(shapes_directory, monkeypatch):
    monkeypatch.setattr(
        "detectors.engine.build.demo_dataset", lambda: detectors.read_dataset(shapes_directory)
    )
    assert build_plan(None).image_size == 160
    assert build_plan(None, image_size=64).image_size == 64
    assert build_plan(shapes_directory).image_size == 96


@pytest.mark.parametrize(("epochs", "scale"), [(3, 0.25), (40, 0.31), (50, 0.35), (None, 0.25)])
def test_augmentation_strength_scales_with_epochs(shapes_directory, epochs, scale):
    overrides = {"augmentation.per_batch.3.hue": 0.2, "usual_epochs.own": 5}
    _, affine, _, hsv = build_plan(
        shapes_directory, epochs=epochs, **overrides
    ).augmentation.per_batch
    assert (affine.scale, hsv.hue) == (scale, 0.2)


@pytest.mark.parametrize(("epochs", "standard_epochs"), [(3, 3), (40, 40), (100, None), (100, -1)])
def test_standard_augmentation_matches_config(shapes_directory, epochs, standard_epochs):
    planned = instantiate_target(build_plan(shapes_directory, epochs=epochs).augmentation)
    assert list(map(vars, planned.transforms)) == list(
        map(vars, Augmentation.standard(epochs=standard_epochs).transforms)
    )


def test_run_on_dataset_object_resumes_from_config(shapes_directory, tmp_path):
    data = detectors.read_dataset(
        shapes_directory, rename={"star": "étoile"}, keep=["étoile", "ellipse"]
    )
    detectors.train("yolov5", data, epochs=1, image_size=32, output=tmp_path, overrides=NO_LOGGER)
    run = detectors.train(resume=tmp_path / "last.ckpt", epochs=2)
    assert run.metrics["epochs"] == 2 and set(run.detector.class_names) == {"étoile", "ellipse"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"overrides": {"imgsz": 320}}, "Did you mean image_size"),
        ({"overrides": {"task.box_gian": 1}}, "Did you mean box_gain"),
        ({"overrides": {"trainer.max_epochs": 2}, "epochs": 3}, "given twice"),
        ({"model": "best.pt"}, r"weights=best\.pt"),
        ({"model": "runs/a b/best.ckpt"}, r"weights=runs/a b/best\.ckpt"),
        ({"model": nn.Linear}, "@detectors.register"),
        ({"augmentation": "wild"}, "choose from basic, mosaic"),
        ({"epoch": 3}, r"train\(\) got the unknown keyword 'epoch'.*Did you mean epochs"),
        ({"device": 0}, "device=cuda:0"),
        ({"overrides": {"trainer.devices": 2, "trainer.sync_batchnorm": True}}, "only on CUDA"),
    ],
)
def test_invalid_keyword_raises_config_error(keywords, message, shapes_directory, tmp_path):
    with pytest.raises(ConfigError, match=message):
        detectors.train(
            **{"data": shapes_directory, "output": tmp_path / "run", "device": "cpu", **keywords}
        )
    assert not (tmp_path / "run").exists()


@pytest.fixture
def pico_class():
    class Pico(YOLO):
        def __init__(self, num_classes, width=8):
            super().__init__(num_classes, [16], COCO_ANCHORS[1:2])
            self.backbone = Stages([pooled_convs([4, 4, 4, 4, width])], [width])
            self.neck, self.head = nn.Identity(), self.make_head([width])

    yield Pico
    registry.NETWORK_REGISTRY.pop("pico", None)
    registry.REGISTERED_TARGETS.clear()


def test_registered_model_trains_resumes_loads_and_exports(pico_class, shapes_directory, tmp_path):
    detectors.register(pico_class)
    overrides = {"model.width": 12, **NO_LOGGER}
    detectors.train(pico_class, shapes_directory, epochs=1, output=tmp_path, overrides=overrides)
    run = detectors.train(resume=tmp_path / "last.ckpt", epochs=2)
    network = load_weights(tmp_path / "last.ckpt").network
    assert type(network) is pico_class and network.head[0].in_channels == 12
    assert network.anchors.max() < 96  # fitted, and kept though its constructor takes none
    image_path, file = (
        min((shapes_directory / "val").iterdir()),
        run.detector.export(tmp_path / "exported"),
    )
    exported, expected = (
        detectors.Detector.load(x, precision=32).predict(image_path, confidence=0.001)[0].scores[:3]
        for x in (file, tmp_path / "best.ckpt")
    )
    assert len(expected) and torch.allclose(exported, expected, atol=1e-4)

    del registry.NETWORK_REGISTRY["pico"]
    with pytest.raises(WeightsError, match="import the file that registers it"):
        detectors.Detector.load(tmp_path / "best.ckpt")


def test_registered_model_has_custom_task_and_unique_name(pico_class, shapes_directory):
    detectors.register(task=YOLOv2Task)(pico_class)
    config = resolve_hardware(
        compose_from_keywords("train", {"model": "pico", "dataset.root": shapes_directory})
    )
    assert type(resolve_plan(config, None).task) is YOLOv2Task
    with pytest.raises(ConfigError, match="another `name`"):
        detectors.register(type("Mine", (YOLOv5,), {"name": "yolov5"}))


def test_multiple_devices_require_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import detectors\ndetectors.train(device='cpu', overrides=OVERRIDES)")
    overrides = {"trainer.devices": 2, "output": tmp_path / "run"}
    with pytest.raises(ConfigError, match=r'script\.py; put .* `if __name__ == "__main__":`$'):
        runpy.run_path(str(script), {"OVERRIDES": overrides}, run_name="__main__")


def test_pretrain_suggests_keyword():
    with pytest.raises(ConfigError, match=r"pretrain\(\) got .* 'epoch'.*Did you mean epochs"):
        detectors.pretrain("yolov3", "unused", epoch=1)


def test_numpy_values_are_accepted_and_recorded_as_builtins():
    def compose_with(epochs, size, gain):
        keywords = {"epochs": epochs, "image_size": size}
        return compose_from_keywords("train", keywords, {"task.box_gain": gain})

    expected = compose_with(3, [64, 96], 0.25)
    assert compose_with(np.int64(3), np.array([64, 96]), np.float32(0.25)) == expected
    assert compose_with(np.uint8(3), (np.int32(64), 96), np.float64(0.25)) == expected


def test_train_builds_each_object_once_and_restores_process_state(
    shapes_directory, tmp_path, monkeypatch
):
    calls = []

    def record_calls(owner, name):
        original = getattr(owner, name)

        @functools.wraps(original)
        def call_original(*arguments, **keywords):
            calls.append(original.__qualname__)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call_original)

    def get_process_state():
        level = logging.getLogger("pytorch_lightning").level
        is_silenced = "many workers" in str(warnings.filters)
        flags = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
        return level, is_silenced, flags

    record_calls(compose.hydra, "compose")
    record_calls(YOLOv5Task, "__init__")
    record_calls(YOLOv5Task, "adapt_to_data")
    record_calls(DetectionData, "__init__")
    expected_state = get_process_state()
    overrides = {"trainer.limit_train_batches": 1, "trainer.deterministic": True, **NO_LOGGER}
    detectors.train(
        data=shapes_directory, epochs=1, image_size=32, output=tmp_path, overrides=overrides
    )
    assert len(calls) == len(set(calls)) == 4
    assert get_process_state() == expected_state
