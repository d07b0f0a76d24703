"""The invariants of every detection task."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from detectors import models, tasks
from detectors.ops import tensor_nms
from detectors.ops.boxes import box_iou
from detectors.ops.nms import PostprocessConfig
from detectors.ops.padding import pad_boxes
from detectors.structures import Targets
from tests.helpers import make_random_targets
from tests.small_networks import reduce_width

YOLOS = ["YOLOv1", "YOLOv2", "YOLOv3", "YOLOv4", "YOLOv5", "YOLOv7", "YOLOX"]
NAMES = [*YOLOS, "SSD", "FasterRCNN", "RCNN"]


def make_task(name, size=128, classes=3, recipe=None):
    options = {
        "YOLOv1": {"image_size": size},
        "YOLOv7": {"auxiliary": True},
        "SSD": {"image_size": size},
        "FasterRCNN": {"image_size": size, "width": 64},
        "RCNN": {"warp_size": 32},
    }.get(name, {})
    network = getattr(models, name)(classes, pretrained=False, **options)
    return getattr(tasks, f"{name}Task")(network, recipe)


def compute_total_loss(task, images, targets):
    proposals = make_random_targets([20, 0], seed=9).to(images.device)  # used only by R-CNN
    scalars = task.step(images, targets, proposals)
    assert {"positives", "negatives", "confidence_objects", "confidence_background"} <= set(scalars)
    assert images.is_meta or all(x.isfinite() for x in scalars.values())
    return scalars["loss"]


@pytest.mark.parametrize("name", NAMES)
def test_a_step_runs_on_the_meta_device(name, monkeypatch):
    # The NMS over Faster R-CNN's proposals is the one exception.
    monkeypatch.setattr(tensor_nms, "nms", lambda boxes, scores, iou: scores.argsort())
    targets = make_random_targets([3, 0]).to("meta")
    loss = compute_total_loss(
        make_task(name).to("meta"), torch.empty(2, 3, 128, 128, device="meta"), targets
    )
    loss.backward()
    assert loss.is_meta and loss.shape == ()


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_without_boxes_trains_every_parameter_finitely(name):
    task = make_task(name)
    loss = compute_total_loss(task, torch.rand(2, 3, 128, 128), make_random_targets([0, 0]))
    loss.backward()
    assert loss.isfinite() and loss > 0
    assert all(
        p.grad is not None and p.grad.isfinite().all() for p in task.parameters() if p.requires_grad
    )


@pytest.mark.parametrize("name", NAMES)
def test_invalid_values_in_the_padding_do_not_change_the_loss(name):
    task, images, clean = make_task(name), torch.rand(2, 3, 128, 128), make_random_targets([3, 1])
    corrupted = Targets(
        clean.boxes.where(clean.valid[..., None], torch.nan),
        clean.labels.where(clean.valid, 99),
        clean.valid,
    )
    losses = []
    for targets in (clean, corrupted):
        torch.manual_seed(0)
        losses.append(compute_total_loss(task, images, targets))
    assert losses[0] == losses[1]


@pytest.mark.parametrize("name", YOLOS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_extreme_boxes_and_outputs_stays_finite(name, dtype):
    task = make_task(name, size=640).to("cpu")
    with torch.no_grad():
        output = task(torch.rand(1, 3, 640, 640))
    logits = (8 * torch.randn_like(output.logits)).to(dtype).requires_grad_()
    output = output._replace(logits=logits, auxiliary=None)
    boxes = torch.tensor(
        [[9, 9, 10, 10], [20, 20, 620, 620], [639.9999, 639.9999, 640.0001, 640.0001]]
    )
    targets = pad_boxes([boxes[[0, 1, 2] + [0] * 5]], [torch.arange(8) % 3])
    with torch.no_grad():
        matches = task.assign(output, targets)
    loss = sum(task.loss(output, targets, matches).values())
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite() and logits.grad.isfinite().all()


class PeakTensorSize(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.element_count = max(self.element_count, result.numel())
        return result


@pytest.mark.parametrize("name", ["YOLOv3", "YOLOv7", "YOLOX", "SSD"])
@torch.no_grad()
def test_2000_boxes_are_assigned_in_bounded_memory_without_truncation(name):
    task, targets = make_task(name), make_random_targets([2000], (640, 640))
    output = task(torch.rand(1, 3, 640, 640))
    with PeakTensorSize() as peak:
        matches = task.assign(output, targets)
    matches = getattr(matches, "lead", matches)
    assert peak.element_count <= 1 << 20 < 2000 * output.logits.shape[1]
    assert matches.gt_index[matches[2]].max() >= 1990


@pytest.mark.parametrize("name", [name for name in NAMES if name != "RCNN"])
def test_one_class_is_overfitted_with_scores_near_one(name):
    steps, size = 180, 128 if name == "YOLOv1" else 64
    boxes = torch.tensor([[6, 10, 38, 50], [25, 20, 60, 46]]) * size // 64
    images = torch.rand(2, 3, size, size) / 4
    for image, (x1, y1, x2, y2) in zip(images, boxes, strict=True):
        image[:, y1:y2, x1:x2] += 0.7
    targets = pad_boxes(list(boxes.float()[:, None]), [torch.zeros(1).long()] * 2)
    task = make_task(name, size, classes=1)
    if name not in ("YOLOv5", "YOLOX"):  # already narrow
        reduce_width(task.network)
    (optimizer,), (schedule,) = task.recipe.build_optimizers(task.network, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_total_loss(task, images, targets).backward()
        optimizer.step()
        schedule["scheduler"].step()
    # Stored variances are corrected by n / (n - 1), which on 2 x 2 maps makes the scores unstable.
    torch.optim.swa_utils.update_bn([images.repeat(32, 1, 1, 1)], task.network)
    for detections, box in zip(
        task.network.fuse_for_inference().detect(images, PostprocessConfig()), boxes, strict=True
    ):
        assert detections.scores[0] > 0.7 and box_iou(detections.boxes[0], box) > 0.7


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*YOLOS, "SSD"])  # the others sample at random
def test_a_cuda_device_gives_the_cpus_loss(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    task, images, targets = make_task(name), torch.rand(2, 3, 128, 128), make_random_targets([5, 0])
    expected = compute_total_loss(task, images, targets).item()
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    loss = compute_total_loss(task.to(device), images.to(device), targets.to(device))
    assert loss.item() == pytest.approx(expected, rel=0.01)
