"""YOLOX's network, importer, assignment and loss, against the official implementation's outputs."""

import runpy

import cv2
import numpy as np
import pytest
import torch

from detectors.datasets import read_dataset
from detectors.errors import WeightsError
from detectors.evaluation.coco import compute_coco_metrics
from detectors.io.image import read_image
from detectors.models import YOLOX
from detectors.ops import boxes as box_ops
from detectors.ops.anchors import Grid, GridOutput
from detectors.ops.boxes import box_centers, box_from_center_wh, box_wh
from detectors.ops.nms import PostprocessConfig
from detectors.ops.padding import pad_boxes, sanitize_padding
from detectors.structures import Matches
from detectors.tasks import YOLOXTask
from detectors.weights import load_weights, transfer_weights
from tests.helpers import count_parameters, get_raw_output_maps, list_match_triples, to_input_tensor

STRIDES = 8, 16, 32


@pytest.fixture
def nano_state(test_data_directory):
    return torch.load(test_data_directory / "weights/yolox_nano.pth", weights_only=True)["model"]


@pytest.mark.parametrize(
    ("variant", "expected_count"),
    [
        ("nano", 912_159),
        ("tiny", 5_055_855),
        ("s", 8_968_255),
        ("m", 25_326_495),
        ("l", 54_208_895),
        ("x", 99_071_455),
    ],
)
def test_parameter_count_is_the_published_one(variant, expected_count):
    with torch.device("meta"):
        assert count_parameters(YOLOX(80, variant)) == expected_count


@pytest.mark.parametrize("variant", ["nano", "tiny"])
@torch.no_grad()
def test_imported_weights_give_the_official_outputs(test_data_directory, tmp_path, variant):
    path = test_data_directory / "weights/yolox_nano.pth"
    if variant == "tiny":
        tool = runpy.run_path(str(test_data_directory / "tools/seeded_state_dict.py"))
        keys_path = test_data_directory / "reference/yolox/yolox_tiny.keys.json"
        torch.save({"model": tool["seeded_state_dict"](keys_path)}, path := tmp_path / "tiny.pth")
    model = load_weights(path)
    assert model.class_names[::79] == ["person", "toothbrush"]
    reference = np.load(test_data_directory / f"reference/yolox/yolox_{variant}.npz")
    for network in (model.network.eval(), model.network.fuse_for_inference()):
        output = network(to_input_tensor(reference["image"]))
        for stride, raw in get_raw_output_maps(output).items():
            np.testing.assert_allclose(raw, reference[f"raw_stride{stride}"], atol=1e-3, rtol=0)
    if variant == "tiny":  # its reference has only raw outputs
        return
    boxes = network.decode_boxes(output.logits[0], output.grid.priors)
    objectness = network.compute_objectness(output.logits).T
    decoded = torch.cat([box_centers(boxes), box_wh(boxes), objectness], 1)
    np.testing.assert_allclose(decoded, reference["decoded"], atol=1e-3, rtol=1e-3)


def test_imported_nano_reproduces_the_reference_ap(test_data_directory):
    dataset = read_dataset(test_data_directory / "data/coco_val80")
    split, detections = dataset.splits["val"], {}
    model = load_weights(test_data_directory / "weights/yolox_nano.pth")
    network = model.network.fuse_for_inference()
    config = PostprocessConfig(confidence=0.001, iou=0.65, max_detections=1000)
    for index, path in enumerate(split.paths):
        # The original's letterbox: truncated sides, at the top left of the input.
        pixels, padded = read_image(path), np.full((1, 416, 416, 3), 114, np.uint8)
        scale = 416 / max(pixels.shape[:2])
        height, width = (int(length * scale) for length in pixels.shape[:2])
        padded[0, :height, :width] = cv2.resize(pixels, (width, height))
        (result,) = network.detect(torch.from_numpy(padded).movedim(3, 1), config)
        detections[index] = result._replace(boxes=result.boxes / scale)
    metrics = compute_coco_metrics(split, dataset.class_names, detections)
    assert (metrics.ap, metrics.ap50) == pytest.approx((0.307, 0.482), abs=0.003)


def test_training_checkpoint_with_other_classes_loads_and_transfers(nano_state, tmp_path):
    state = {key: x[:3] if "cls_preds" in key else x for key, x in nano_state.items()}
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.01}]}
    checkpoint = {"model": state, "start_epoch": 5, "optimizer": optimizer}
    checkpoint |= {"best_ap": np.float64(0.4), "curr_ap": None}
    torch.save(checkpoint, tmp_path / "best_ckpt.pth")
    (tmp_path / "classes.txt").write_text("cat\ndog\nfox\n")
    model = load_weights(tmp_path / "best_ckpt.pth", names=tmp_path / "classes.txt")
    network = YOLOX(2)
    assert transfer_weights(model, network, ["fox", "owl"]).fresh_classes == ["owl"]
    assert network.head[1].class_output.weight[0].equal(state["head.cls_preds.1.weight"][2])


def test_nonstandard_network_is_rejected(nano_state, tmp_path):
    del nano_state["head.obj_preds.2.bias"]
    torch.save({"model": nano_state}, tmp_path / "a.pth")
    with pytest.raises(WeightsError, match=r"not a standard YOLOX variant.*obj_preds\.2"):
        load_weights(tmp_path / "a.pth")


def test_import_is_invariant_to_filter_scales_that_batch_norm_cancels(nano_state, tmp_path):
    """Equal imported weights give equal fine-tuning, with any recipe."""
    generator, rescaled = torch.Generator().manual_seed(0), dict(nano_state)
    for name in [key.removesuffix(".bn.weight") for key in nano_state if key.endswith("bn.weight")]:
        variance = nano_state[f"{name}.bn.running_var"]
        scale = 10 ** (2 * torch.rand(len(variance), generator=generator) - 1)
        epsilon_correction = ((variance * scale**2 + 1e-3) / (variance + 1e-3)).sqrt() / scale
        for key, factor in {
            "conv.weight": scale[:, None, None, None],
            "bn.running_mean": scale,
            "bn.running_var": scale**2,
            "bn.weight": epsilon_correction,
        }.items():
            rescaled[f"{name}.{key}"] = nano_state[f"{name}.{key}"] * factor
    imported_states = []
    for state in (nano_state, rescaled):
        torch.save({"model": state}, tmp_path / "a.pth")
        imported_states.append(load_weights(tmp_path / "a.pth").network.state_dict())
    torch.testing.assert_close(*imported_states, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("pairs_per_chunk", [1, 1 << 20])
def test_matches_losses_and_gradients_equal_the_official_ones(
    test_data_directory, monkeypatch, pairs_per_chunk
):
    monkeypatch.setattr(box_ops, "CPU_PAIRS_PER_CHUNK", pairs_per_chunk)
    arrays = np.load(test_data_directory / "reference/yolox/loss.npz")
    reference = {key: torch.from_numpy(array).float() for key, array in arrays.items()}
    logits, expected_gradient = (
        torch.cat([reference[f"{name}_stride{x}"].flatten(2).mT for x in STRIDES], 1)
        for name in ("raw", "gradient")
    )
    rows_by_image = [reference["targets"][reference["targets"][:, 0] == x] for x in range(3)]
    boxes = [box_from_center_wh(rows[:, 2:4], rows[:, 4:]) for rows in rows_by_image]
    targets = sanitize_padding(pad_boxes(boxes, [rows[:, 1].long() for rows in rows_by_image]))
    task = YOLOXTask(YOLOX(4))
    grid = Grid.build(task.network.anchors, STRIDES, [(96 // x, 128 // x) for x in STRIDES])
    output = GridOutput(logits.requires_grad_(), grid)

    matches = task.assign(output, targets)
    expected_matches = reference["matches"][:, :3].long().tolist()
    assert list_match_triples(matches) == sorted(map(tuple, expected_matches))
    losses = torch.stack(list(task.loss(output, targets, matches).values()))
    torch.testing.assert_close(losses, reference["losses"], atol=0, rtol=1e-5)
    losses.sum().backward()
    torch.testing.assert_close(logits.grad, expected_gradient, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("l1_start", "expected"), [(0, 1 + 0.5 + 2 * np.log(2)), (0.95, 0)])
def test_l1_loss_compares_raw_outputs_once_it_is_enabled(l1_start, expected):
    task = YOLOXTask(YOLOX(2), l1_gain=1, l1_start=l1_start)
    grid = Grid.build(task.network.anchors, STRIDES, [(4, 4), (2, 2), (1, 1)])
    targets = pad_boxes([torch.tensor([[0.0, -4, 16, 12]])], [torch.tensor([0])])
    index = torch.zeros(1, 1, dtype=torch.long)
    losses = task.loss(
        GridOutput(torch.zeros(1, 21, 7), grid), targets, Matches(index, index, index == 0)
    )
    assert losses["l1"].item() == pytest.approx(expected)
