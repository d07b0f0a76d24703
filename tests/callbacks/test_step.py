"""The compiled step, and the properties of a network that CUDA graph capture requires."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detectors.callbacks.step import CompiledStep
from detectors.data import DetectionData
from detectors.tasks import Recipe
from tests.helpers import make_random_targets
from tests.tasks.test_lightning_trainer import make_trainer
from tests.tasks.test_task_contract import NAMES, YOLOS, compute_total_loss, make_task


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def patch_compile(monkeypatch, **options):
    original = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic, **_: original(f, dynamic=dynamic, **options)
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_step_compiles_once_without_graph_breaks(name, monkeypatch):
    # The NMS over Faster R-CNN's proposals is the one break.
    patch_compile(
        monkeypatch, backend=(counter := CompileCounter()), fullgraph=name != "FasterRCNN"
    )
    task, images = make_task(name, 64), torch.rand(2, 3, 64, 64)
    torch.manual_seed(1)
    expected = compute_total_loss(task, images, make_random_targets([9, 2], (64, 64)))
    task.step = CompiledStep(task)
    torch.manual_seed(1)
    loss = compute_total_loss(task, images, make_random_targets([9, 2], (64, 64)))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    graphs = counter.frame_count
    assert graphs == 2 or name == "FasterRCNN"
    for counts in ([0, 0], [3, 9], [1, 5]):
        compute_total_loss(
            task, torch.rand_like(images), make_random_targets(counts, (64, 64))
        ).backward()
    assert counter.frame_count == graphs


def test_a_whole_run_compiles_its_network_once(shapes_directory, tmp_path, monkeypatch):
    sizes = []

    def count_convolutions(graph, inputs):
        sizes.append(sum(node.target is torch.conv2d for node in graph.graph.nodes))
        return graph

    patch_compile(monkeypatch, backend=count_convolutions, fullgraph=True)
    task = make_task("YOLOv3", classes=4, recipe=Recipe(compile=True))
    make_trainer(tmp_path, max_epochs=4, enable_checkpointing=False).fit(
        task, DetectionData(shapes_directory, 32, 2)
    )
    assert sizes[0] == 13 and not any(sizes[1:]) and len(sizes) <= 4  # one for each box count


class FailingFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, value, failure_mode):
        context.failure_mode = failure_mode
        if failure_mode == "error":
            raise FileNotFoundError("no working C++ compiler")
        return value * {"wrong loss": 1.1, "nan": torch.nan}.get(failure_mode, 1)

    @staticmethod
    def backward(context, gradient):
        if context.failure_mode == "error in backward":
            raise RuntimeError("a kernel failed")
        return -gradient if context.failure_mode == "wrong gradient" else gradient, None


@pytest.mark.parametrize(
    "failure_mode", [None, "error", "wrong loss", "nan", "wrong gradient", "error in backward"]
)
@pytest.mark.expects_fallback
@pytest.mark.tiny_yolov5
def test_a_failing_compiled_step_falls_back_with_one_warning(failure_mode, monkeypatch, caplog):
    def compile_with_failure(function, **_):
        def run_with_failure(*arguments):
            losses, statistics = function(*arguments)
            return {
                name: FailingFunction.apply(x, failure_mode) for name, x in losses.items()
            }, statistics

        return run_with_failure if function.__name__ == "compute_losses" else function

    monkeypatch.setattr(torch, "compile", compile_with_failure)
    images, targets, final_states = (
        torch.rand(2, 3, 64, 64),
        make_random_targets([3, 1], (64, 64)),
        [],
    )
    for compiled in (False, True):
        torch.manual_seed(0)
        task = make_task("YOLOv5")
        task.step = CompiledStep(task) if compiled else task.step
        for _ in range(2):
            compute_total_loss(task, images, targets).backward()
        final_states.append(
            [*task.buffers(), *(x.grad for x in task.parameters()), torch.get_rng_state()]
        )
    assert all(reference.equal(fast) for reference, fast in zip(*final_states, strict=True))
    assert caplog.text.count("The compiled step is disabled") == (failure_mode is not None)


def test_compiling_is_disabled_by_default():
    assert not Recipe().should_compile(torch.device("cuda"), 1e9, 1)


@pytest.mark.parametrize(
    ("device", "steps", "sizes", "expected"),
    [
        ("cuda", 1e5, 1, True),
        ("cuda", 3e3, 1, False),
        ("cuda", 1e5, 9, False),
        ("cpu", 1e6, 1, False),
    ],
)
def test_only_a_long_run_of_one_shape_on_a_gpu_is_compiled(device, steps, sizes, expected):
    assert Recipe(compile="auto").should_compile(torch.device(device), steps, sizes) == expected


class HostTensorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.users = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves((args, kwargs))):
            self.users.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [*YOLOS, "SSD"])
def test_prediction_uses_no_host_memory_after_warmup(name):
    network = make_task(name).network.fuse_for_inference().to("meta")
    images = torch.empty(1, 3, 128, 128, dtype=torch.uint8, device="meta")
    network.compute_raw_output(images)
    with HostTensorRecorder() as host:
        network.compute_raw_output(images)
    assert not host.users and not network.has_data_dependent_ops


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["YOLOv5", "YOLOv7", "SSD"])
def test_a_step_as_cuda_graphs_gives_the_eager_loss(name, caplog):
    task, images = make_task(name).cuda(), torch.rand(2, 3, 128, 128).cuda()
    targets = make_random_targets([5, 0]).to(images.device)
    expected = compute_total_loss(task, images, targets).item()
    task.step = CompiledStep(task, cuda_graphs=True)
    for _ in range(4):
        loss = compute_total_loss(task, images, targets)
        task.zero_grad()
        loss.backward()
        assert loss.item() == pytest.approx(expected, rel=0.02)
    assert "is disabled" not in caplog.text
