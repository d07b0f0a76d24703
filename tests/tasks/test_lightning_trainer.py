"""Tasks and data under a plain Lightning Trainer."""

from functools import partial

import pytest
import torch
from pytorch_lightning import Callback, Trainer

from detectors import Detector
from detectors.callbacks.checkpoint import CheckpointCallback
from detectors.data import DetectionData
from detectors.data.transforms import Augmentation
from detectors.errors import ConfigError, TrainingError
from detectors.models import SSD, YOLOv3, YOLOv5
from detectors.optim import Muon
from detectors.tasks import Recipe, SSDTask, YOLOv3Task, YOLOv5Task
from detectors.weights import load_weights
from tests.helpers import make_random_targets


def make_trainer(output_directory, **options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(
        default_root_dir=output_directory, **{"accelerator": "cpu", **defaults, **options}
    )


def test_detector_loads_a_lightning_checkpoint(shapes_directory, tmp_path):
    data = DetectionData(
        shapes_directory, image_size=32, batch_size=16
    )  # 17 images, and 1 x 1 maps
    trainer = make_trainer(tmp_path, max_epochs=1)
    trainer.fit(YOLOv5Task(YOLOv5(data.num_classes)), data)
    assert trainer.global_step == 2 and trainer.callback_metrics["train/positives"] > 0
    detector = Detector.load(trainer.checkpoint_callback.best_model_path)
    assert detector.class_names == data.class_names and detector.preprocessing.size == (32, 32)


@pytest.mark.parametrize(
    ("size", "fit", "changed"), [(32, "auto", True), (32, False, False), (320, "auto", False)]
)
def test_auto_fits_anchors_only_at_low_recall_or_iou(shapes_directory, size, fit, changed):
    network = YOLOv5(4)
    before = network.anchors.clone()
    YOLOv5Task(network, fit_anchors=fit).adapt_to_data(DetectionData(shapes_directory, size))
    assert network.anchors.equal(before) != changed
    assert network.arguments["anchors"] == network.anchors.tolist()


def test_ssd_fits_small_objects_and_keeps_its_boxes_for_large_ones(shapes_directory):
    network = SSD(4, "resnet18", pretrained=False, sizes=[30, 60, 111, 162, 213, 264, 315])
    SSDTask(network).adapt_to_data(data := DetectionData(shapes_directory, 64))
    first, second, *rest = network.arguments["sizes"]
    assert first == pytest.approx(
        data.compute_box_wh().prod(1).sqrt().quantile(0.05).item(), abs=0.06
    )
    assert first < second < 60 and rest == [111, 162, 213, 264, 315]


@pytest.mark.tiny_yolov5
def test_persistent_nan_stops_the_run_and_keeps_finite_checkpoints(shapes_directory, tmp_path):
    class InjectNaN(Callback):
        def on_train_epoch_start(self, trainer, task):
            if trainer.current_epoch == 1:
                next(task.parameters()).detach().fill_(torch.nan)

    trainer = make_trainer(
        tmp_path, max_epochs=3, callbacks=[InjectNaN(), CheckpointCallback(tmp_path)]
    )
    with pytest.raises(TrainingError, match=r"not finite in epoch 2.*optimizer\.lr"):
        trainer.fit(YOLOv5Task(YOLOv5(4)), DetectionData(shapes_directory, 64))
    for name in ("best.ckpt", "last.ckpt"):
        assert all(p.isfinite().all() for p in load_weights(tmp_path / name).network.parameters())


@pytest.mark.tiny_yolov5
def test_multi_scale_batches_reach_the_network(shapes_directory, tmp_path):
    sizes, network = set(), YOLOv5(4)
    network.register_forward_pre_hook(
        lambda module, x: sizes.add((module.training, x[0].shape[-1]))
    )
    data = DetectionData(shapes_directory, 64, 2, multi_scale=[32, 96])
    make_trainer(tmp_path, max_epochs=2).fit(YOLOv5Task(network), data)
    assert sizes == {(True, 32), (True, 64), (True, 96), (False, 64)}


def test_a_class_count_mismatch_is_rejected(shapes_directory, tmp_path):
    with pytest.raises(ConfigError, match="has 3 classes and the data 4"):
        make_trainer(tmp_path, max_epochs=1).fit(
            YOLOv3Task(YOLOv3(3)), DetectionData(shapes_directory, 64)
        )


@pytest.mark.parametrize(
    ("scope", "factors"), [("scratch", (1, 1)), ("backbone", (0.5, 1)), ("whole", (0.5, 0.5))]
)
def test_pretrained_layers_get_a_lower_learning_rate(scope, factors):
    network = YOLOv5(4)
    network.update_weights_info(pretrained_scope=scope)
    recipe = Recipe(partial(Muon, lr=16.0), pretrained_lr_factor=0.5)
    (optimizer,), _ = recipe.build_optimizers(network, 100)
    learning_rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    assert len(learning_rates) == len(list(network.parameters()))
    assert (
        learning_rates[next(network.parameters())],
        learning_rates[network.head[0].weight],
    ) == factors


@pytest.mark.gpu
def test_a_run_on_a_cuda_device_opens_on_the_cpu(shapes_directory, tmp_path):
    options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed", "max_epochs": 2}
    trainer = make_trainer(tmp_path, callbacks=[CheckpointCallback(tmp_path)], **options)
    trainer.fit(YOLOv5Task(YOLOv5(4), Recipe(ema_decay=0.9)), DetectionData(shapes_directory, 64))
    for device in ("cpu", "cuda"):
        detector = Detector.load(tmp_path / "best.ckpt", device=device)
        assert len(detector.predict(shapes_directory / "val", confidence=0)[0]) > 0


@pytest.mark.tiny_yolov5
def test_a_short_run_ends_with_the_running_stats_of_its_final_weights(shapes_directory, tmp_path):
    data = DetectionData(shapes_directory, 64, 17, augmentation=Augmentation(), sampling="uniform")
    network = YOLOv5(4)
    options = {"max_epochs": 20, "limit_val_batches": 0, "enable_checkpointing": False}
    make_trainer(tmp_path, **options).fit(YOLOv5Task(network), data)
    stem = network.backbone.stages[0][0]
    activations = stem.conv(next(iter(data.train_dataloader())).images / 255)
    torch.testing.assert_close(
        stem.norm.running_mean, activations.mean((0, 2, 3)), atol=1e-5, rtol=0
    )
    assert stem.norm.momentum == 0.1


@pytest.mark.parametrize(("normalise", "low", "high"), [("positives", 0.5, 2), ("levels", 10, 40)])
def test_objectness_grows_with_box_count_only_when_normalized_by_level(normalise, low, high):
    task = YOLOv5Task(YOLOv5(3), normalise=normalise)
    output, loss_ratios = task(torch.rand(2, 3, 256, 256)), []
    for count in (2, 40):
        logits = torch.full_like(output.logits, -12.0)
        logits[..., :4] = 0
        output = output._replace(logits=logits.requires_grad_())
        targets = make_random_targets([count] * 2, (256, 256), min_size=20)
        losses = task.loss(output, targets, task.assign(output, targets))
        loss_ratios.append(float(losses["objectness"] / losses["box"]))
    assert low < loss_ratios[1] / loss_ratios[0] < high
