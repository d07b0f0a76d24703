"""What runs on the device keeps to what Apple's backend has, by PyTorch's own table of kernels."""

import functools
from importlib.resources import files

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from detectors.hardware import choose_precision
from detectors.kernels.fallback import iter_tensors
from tests.helpers import make_random_targets
from tests.tasks.test_task_contract import NAMES, compute_total_loss, make_task

BORDER_PADDING = 1  # which grid_sample lacks there before torch 2.13


@functools.cache
def get_mps_kernels():
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def has_kernel(name):
    entry = get_mps_kernels()[name]
    backends = {x.strip() for key in entry.get("dispatch", {}) for x in key.split(",")}
    if "MPS" in backends or any(x.startswith("Composite") for x in backends):
        return True
    return (
        has_kernel(entry["structured_delegate"]) if "structured_delegate" in entry else not backends
    )


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        output = operator(*arguments, **(keywords or {}))
        name = operator.name().removeprefix("aten::")
        if operator.namespace == "aten" and not has_kernel(name):
            self.faults.add(name)
        if any(x.dtype == torch.float64 for x in iter_tensors(output)):
            self.faults.add(f"float64 from {name}")
        if name == "grid_sampler_2d" and arguments[3] == BORDER_PADDING:
            self.faults.add("border padding")
        return output


@pytest.mark.parametrize("name", NAMES)
def test_a_step_and_decoding_need_nothing_that_mps_lacks(name):
    # The meta device takes the path of any device but the CPU, whose own kernels do not count.
    device = "cpu" if name == "FasterRCNN" else "meta"  # its proposals depend on values
    task, targets = make_task(name).to(device), make_random_targets([3, 0]).to(torch.device(device))
    images = torch.rand(2, 3, 128, 128, device=device)
    with OperatorRecorder() as audit:
        compute_total_loss(task, images, targets).backward()
        if name != "RCNN":
            task.network.decode(task.network(images))
    assert not audit.faults


def test_the_recorder_detects_unsupported_operators():
    with OperatorRecorder() as audit:
        torch.ones(2).double()
        torch.ones(1, 1).to_mkldnn()
    assert audit.faults == {"float64 from _to_copy", "to_mkldnn"}


def test_mps_computes_in_float32_by_default():
    assert choose_precision(torch.device("mps")) == "32-true"
