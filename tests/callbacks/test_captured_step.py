"""The training step as CUDA graphs: with a mock of the capture on a CPU, and on a CUDA device."""

import pytest
import torch
from pytorch_lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from detectors.callbacks import captured_step
from detectors.callbacks.captured_step import CapturedStep, CapturedUpdate
from detectors.data import DetectionData
from detectors.kernels.cuda import prepare_for_capture
from detectors.kernels.fallback import is_close
from detectors.models import YOLOv5
from detectors.optim import ModelEMA, Muon
from detectors.tasks import Recipe, YOLOv5Task
from tests.callbacks.test_step import HostTensorRecorder
from tests.cuda_graphs import mock_graph_capture
from tests.helpers import make_random_targets
from tests.tasks.test_lightning_trainer import make_trainer
from tests.tasks.test_task_contract import YOLOS, make_task

ONE_STAGE_MODELS = [*YOLOS, "SSD"]


class ForceCapturedStep(Callback):
    def on_train_batch_start(self, trainer, task, *_):
        if trainer.global_step == 0:
            task.step = self.step = CapturedStep(task, trainer.optimizers[0])


def train_and_get_weights(shapes, output_directory, recipe, callbacks=(), **options):
    torch.manual_seed(0)
    task = YOLOv5Task(YOLOv5(4), recipe)
    options = {"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": False, **options}
    trainer = make_trainer(output_directory, callbacks=list(callbacks), **options)
    trainer.fit(task, DetectionData(shapes, 64, 3))
    return torch.cat([x.flatten() for x in task.network.parameters()]).detach()


@pytest.fixture(scope="module")
def eager_weights(shapes_directory, tmp_path_factory):
    return train_and_get_weights(shapes_directory, tmp_path_factory.mktemp("eager"), Recipe())


@pytest.mark.expects_fallback
@pytest.mark.parametrize("failure_mode", [None, "capture", "stale", "wrong"])
def test_a_run_gives_the_eager_weights_even_if_its_graph_fails(
    shapes_directory, eager_weights, tmp_path, failure_mode, caplog, monkeypatch
):
    mock_graph_capture(monkeypatch, captured_step, failure_mode)
    actual = train_and_get_weights(
        shapes_directory, tmp_path, Recipe(), [callback := ForceCapturedStep()]
    )
    assert is_close(actual, eager_weights, 0.02)
    assert (callback.step.capture_count > 0) == (failure_mode != "capture")
    assert caplog.text.count("The captured step is disabled") == (failure_mode is not None)


def test_the_step_is_captured_again_only_after_a_lasting_change(monkeypatch):
    mock_graph_capture(monkeypatch, captured_step)
    task, images = make_task("YOLOv3"), torch.rand(2, 3, 32, 32)
    step = CapturedStep(task)

    def count_captures(*box_counts):
        for box_count in box_counts:
            step(images, make_random_targets([box_count, 1], (32, 32)))
        return step.capture_count

    assert count_captures(3, 1, 3) == 1
    for gain in (1.0, 2.0, 3.0):
        task.gains["box"] = gain
        assert count_captures(3) == 1
    assert count_captures(3) == 2
    task.network.backbone.eval()
    assert count_captures(3, 3) == 3
    task.network.backbone.requires_grad_(False)
    assert count_captures(3, 3) == 4
    assert count_captures(5, 2) == 5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_captured_update_follows_the_gradients_and_hyperparameters(device, monkeypatch):
    if device == "cpu":
        mock_graph_capture(monkeypatch, captured_step)
    results = []
    for is_captured in (False, True):
        torch.manual_seed(0)
        shapes = (64, 8, 3, 3), (32, 8, 3, 3), (5, 9), (7,)
        weights = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        optimizer = Muon([{"params": weights[:3], "hidden": True}, {"params": weights[3:]}])
        CapturedUpdate(optimizer).set_enabled(is_captured)
        for step in range(10):
            for weight in weights:
                gradient = torch.randn_like(weight)
                weight.grad = weight.grad.copy_(gradient) if step % 7 else gradient
            for group in optimizer.param_groups:
                group.update(lr=0.1 / (step + 1), weight_decay=0.0 if step < 4 else 2.0)
            optimizer.step()
        results.append(weights)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


class SkipFusedAdamW(TorchDispatchMode):
    """This in-place operator takes its learning rate on the device, but has no meta kernel."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten._fused_adamw_.tensor_lr:
            return function(*args, **(kwargs or {}))
        return None


@pytest.mark.parametrize("name", ONE_STAGE_MODELS)
def test_a_whole_step_neither_reads_a_value_nor_uses_host_memory(name):
    """A meta tensor raises on any read of its value."""
    task = make_task(name).to("meta")
    (optimizer,), _ = task.recipe.build_optimizers(task.network, 100)
    learning_rates = torch.empty(len(optimizer.param_groups), device="meta").unbind()
    ema = ModelEMA(task.network, 0.99)
    ema.bind_network(task.network)
    inputs = torch.empty(2, 3, 128, 128, device="meta"), make_random_targets([3, 0]).to("meta")
    task.step(*inputs)  # caches the grid
    with SkipFusedAdamW(), HostTensorRecorder() as host:
        task.step.backward(task.step(*inputs)["loss"])
        optimizer.update_parameters(learning_rates)
        ema.update(1)
    assert not host.users
    assert len(optimizer.state) == sum(x.requires_grad for x in task.network.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONE_STAGE_MODELS)
def test_a_graph_follows_its_inputs_and_the_weights(name, caplog):
    task = make_task(name).cuda()
    step = CapturedStep(task)
    for box_counts in ([5, 0], [2, 3], [1, 4], [9, 1], [1, 1], [0, 7]):
        inputs = torch.rand(2, 3, 128, 128).cuda(), make_random_targets(box_counts).to("cuda")
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            with torch.no_grad():
                next(task.parameters()).add_(0.05)
            actual = step(*inputs)["loss"]
            with prepare_for_capture():  # the same kernels, launched eagerly
                assert is_close(actual, task.step(*inputs)["loss"].detach(), 1e-3)
    assert step.capture_count == 2 and not caplog.messages


class CaptureMonitor(Callback):
    has_captured = False

    def on_train_batch_end(self, trainer, task, *_):
        self.has_captured |= trainer.optimizers[0].captured_update is not None


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_captured_run_gives_the_eager_weights(shapes_directory, tmp_path, precision, caplog):
    results, options = [], {"accelerator": "cuda", "devices": 1, "precision": precision}
    for cuda_graph in (False, True):
        recipe, monitor = Recipe(cuda_graph=cuda_graph), CaptureMonitor()
        results.append(
            train_and_get_weights(shapes_directory, tmp_path, recipe, [monitor], **options)
        )
        assert monitor.has_captured == cuda_graph
    assert is_close(*results, 0.02) and "is disabled" not in caplog.text
