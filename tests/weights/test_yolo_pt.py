import runpy
import sys
import types

import dill
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from detectors.errors import WeightsError
from detectors.ops.boxes import box_centers, box_wh
from detectors.ops.nms import PostprocessConfig
from detectors.weights import load_weights
from tests.helpers import get_raw_output_maps, to_input_tensor


@torch.no_grad()
def assert_matches_reference(network, path):
    reference = np.load(path)
    output = network(to_input_tensor(reference["image"]))
    for stride, raw in get_raw_output_maps(output).items():
        np.testing.assert_allclose(raw, reference[f"raw_stride{stride}"], atol=1e-3, rtol=0)
    boxes = network.decode_boxes(output.logits[0], output.grid.priors)
    rows = torch.cat(
        [box_centers(boxes), box_wh(boxes), network.compute_objectness(output.logits).T], 1
    )
    levels = rows.tensor_split(output.grid.levels[1:, 3])
    by_anchor = torch.cat([level.view(-1, 3, 5).transpose(0, 1).flatten(0, 1) for level in levels])
    np.testing.assert_allclose(by_anchor, reference["decoded"], atol=1e-3, rtol=1e-3)


def test_yolov5n_gives_the_official_outputs_and_detections(test_data_directory):
    model, path = (
        load_weights(test_data_directory / "weights/yolov5n.pt"),
        test_data_directory / "reference/yolov5/yolov5n.npz",
    )
    assert model.class_names[::79] == ["person", "toothbrush"] and "models" not in sys.modules
    assert_matches_reference(model.network.eval(), path)
    assert_matches_reference(model.network.fuse_for_inference(), path)
    (detections,) = model.network.fuse_for_inference().detect(
        to_input_tensor(np.load(path)["image"]), PostprocessConfig()
    )
    np.testing.assert_allclose(
        torch.column_stack(detections), np.load(path)["detections"], atol=1e-2
    )


def build_seeded_state(test_data_directory, name):
    tool = runpy.run_path(str(test_data_directory / "tools/seeded_state_dict.py"))
    return tool["seeded_state_dict"](test_data_directory / f"reference/yolov7/{name}.keys.json")


def fuse_state_dict(state):
    """Return `state` with BatchNorm, RepConv and the implicit vectors fused, as for deployment."""
    state = dict(state)
    for norm in [key.removesuffix(".running_var") for key in state if key.endswith("running_var")]:
        conv = norm.removesuffix("bn") + "conv" if norm.endswith("bn") else norm[:-1] + "0"
        parts = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        scale, shift, mean, variance, _ = (state.pop(f"{norm}.{part}") for part in parts)
        slope = scale / (variance + 1e-3).sqrt()
        kernel, bias = (
            state.pop(f"{conv}.weight") * slope[:, None, None, None],
            shift - slope * mean,
        )
        if "rbr" in conv:
            conv = conv.partition("rbr")[0] + "rbr_reparam"
            kernel = nn.functional.pad(kernel, [(3 - kernel.shape[-1]) // 2] * 4)
        state[f"{conv}.weight"] = state.get(f"{conv}.weight", 0) + kernel
        state[f"{conv}.bias"] = state.get(f"{conv}.bias", 0) + bias
    for key in [key for key in state if ".ia." in key]:
        shift, scale = state.pop(key).flatten(), state.pop(key.replace(".ia.", ".im.")).flatten()
        conv = key.replace(".ia.", ".m.").removesuffix("implicit")
        state[conv + "bias"] = scale * (
            state[conv + "bias"] + state[conv + "weight"].flatten(1) @ shift
        )
        state[conv + "weight"] = scale[:, None, None, None] * state[conv + "weight"]
    return state


def save_as_module(
    state, path, activation=None, has_instance_forward=False, entries=None, **options
):
    """Pickle a tree of modules whose class lives in `models.yolo`, as the official files do."""
    package = types.ModuleType("models.yolo")
    package.Model = type("Model", (nn.Module,), {"__module__": "models.yolo"})
    root = package.Model()
    for key, tensor in state.items():
        module, (*parents, leaf) = root, key.split(".")
        for name in parents:
            if name not in module._modules:
                module.add_module(name, package.Model())
            module = module._modules[name]
        module.register_buffer(leaf, tensor)
    root.names = [f"class {label}" for label in range(80)]
    if activation:
        root.get_submodule("model.0").act = activation
    if has_instance_forward:
        head = next(x for x in root.model.children() if hasattr(x, "anchors"))
        head.forward = head.eval
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "models", types.ModuleType("models"))
        patch.setitem(sys.modules, "models.yolo", package)
        sys.modules["models"].yolo = package
        torch.save(
            {"model": None, "ema": root, "best_fitness": np.array([0.5]), **(entries or {})},
            path,
            **options,
        )


@pytest.mark.parametrize("name", ["yolov7", "yolov7-tiny"])
@pytest.mark.parametrize("form", ["state dict", "module", "fused", "fused with stale vectors"])
def test_yolov7_gives_the_official_outputs(test_data_directory, tmp_path, name, form):
    state, path = build_seeded_state(test_data_directory, name), tmp_path / "model.pt"
    if form == "state dict":
        torch.save(state, path)
    elif form == "fused with stale vectors":
        stale = {key: x for key, x in state.items() if key.endswith("implicit")}
        save_as_module(fuse_state_dict(state) | stale, path, has_instance_forward=True)
    else:
        save_as_module(fuse_state_dict(state) if form == "fused" else state, path)
    model = load_weights(path)
    assert model.class_names[1] == ("1" if form == "state dict" else "class 1")
    assert model.network.weights_info.lacks_running_stats == form.startswith("fused")
    assert_matches_reference(
        model.network.eval(), test_data_directory / f"reference/yolov7/{name}.npz"
    )
    assert_matches_reference(
        model.network.fuse_for_inference(), test_data_directory / f"reference/yolov7/{name}.npz"
    )


def test_another_network_is_rejected_at_its_first_different_layer(test_data_directory, tmp_path):
    state, path = build_seeded_state(test_data_directory, "yolov7-tiny"), tmp_path / "model.pt"
    save_as_module(state, path, activation=nn.SiLU())
    with pytest.raises(WeightsError, match=r"model\.0\.act is SiLU, not LeakyReLU"):
        load_weights(path)
    torch.save(state | {"model.9.conv.weight": torch.zeros(8, 8, 1, 1)}, path)
    with pytest.raises(WeightsError, match=r"model\.9\.conv has a kernel of \[8, 8, 1, 1\]"):
        load_weights(path)


@torch.no_grad()
def test_untrained_class_output_of_a_single_class_file_is_reset(test_data_directory, tmp_path):
    state = build_seeded_state(test_data_directory, "yolov7-tiny")
    row_mask = torch.arange(255) % 85 < 6
    for key, x in state.items():
        if key.startswith(("model.77.m.", "model.77.im.")):
            state[key] = x[:, row_mask] if ".im." in key else x[row_mask]
    torch.save(state, tmp_path / "best.pt")
    network = load_weights(tmp_path / "best.pt").network.eval()
    output = network(torch.rand(1, 3, 64, 64))
    scores = network.decode(output)[1]
    torch.testing.assert_close(
        scores[..., 0], network.compute_objectness(output.logits), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("training_size", "size"), [(160, 160), (600, 608)])
def test_custom_checkpoint_saved_with_dill_loads_with_its_training_size(
    test_data_directory, tmp_path, training_size, size
):
    state, path = build_seeded_state(test_data_directory, "yolov7-tiny"), tmp_path / "best.pt"
    save_as_module(state, path, entries={"opt": {"imgsz": training_size}}, pickle_module=dill)
    assert "dill._dill._load_type" in torch.serialization.get_unsafe_globals_in_checkpoint(path)
    model = load_weights(path)
    assert model.preprocessing.size == (size, size)
    assert_matches_reference(
        model.network.eval(), test_data_directory / "reference/yolov7/yolov7-tiny.npz"
    )


def test_function_saved_with_dill_is_rejected(tmp_path):
    torch.save({"model": lambda: 0}, tmp_path / "best.pt", pickle_module=dill)
    with pytest.raises(WeightsError, match=r"never run|not a PyTorch weights file"):
        load_weights(tmp_path / "best.pt")


class YOLOv7X:
    """Runs the official layer table with random weights, kept under their official keys."""

    def __init__(self, images):
        self.state, self.index = {}, -1
        conv, downsample, elan = self.add_conv, self.add_downsampling, self.add_elan
        x = conv(conv(conv(conv(images, 40, 3), 80, 3, 2), 80, 3), 160, 3, 2)
        x3 = elan(downsample(elan(x, 64, 320), 160), 128, 640)
        x4 = elan(downsample(x3, 320), 256, 1280)
        x5 = self.add_sppcspc(elan(downsample(x4, 640), 256, 1280), 640)
        x4 = elan(self.add_upsampling(x5, x4, 320), 256, 320)
        x3 = elan(self.add_upsampling(x4, x3, 160), 128, 160)
        y4 = elan(downsample(x3, 160, x4), 256, 320)
        y5 = elan(downsample(y4, 320, x5), 512, 640)
        maps = [conv(x3, 320, 3), conv(y4, 640, 3), conv(y5, 1280, 3)]
        self.index += 1
        self.outputs = [
            self.add_linear_conv(x, 21, 1, 1, f"m.{level}") for level, x in enumerate(maps)
        ]
        self.state[f"model.{self.index}.anchors"] = torch.ones(3, 3, 2)

    def add_linear_conv(self, x, width, kernel, stride, name):
        weight = (
            (torch.rand(width, x.shape[1], kernel, kernel) - 0.5) * 5 / kernel / x.shape[1] ** 0.5
        )
        bias, name = torch.rand(width) - 0.5, f"model.{self.index}.{name}"
        self.state |= {f"{name}.weight": weight, f"{name}.bias": bias}
        return F.conv2d(x, weight, bias, stride, kernel // 2)

    def add_conv(self, x, width, kernel=1, stride=1):
        self.index += 1
        return F.silu(self.add_linear_conv(x, width, kernel, stride, "conv"))

    def add_stateless_layer(self, result):
        self.index += 1
        return result

    def add_elan(self, x, hidden, width):
        layers = [self.add_conv(x, hidden), self.add_conv(x, hidden)]
        for _ in range(6):
            layers.append(self.add_conv(layers[-1], hidden, 3))
        concatenated = torch.cat([layers[index] for index in (-1, -3, -5, -7, -8)], 1)
        return self.add_conv(self.add_stateless_layer(concatenated), width)

    def add_downsampling(self, x, half, *others):
        pooled = self.add_conv(self.add_stateless_layer(F.max_pool2d(x, 2)), half)
        strided = self.add_conv(self.add_conv(x, half), half, 3, 2)
        return self.add_stateless_layer(torch.cat([strided, pooled, *others], 1))

    def add_upsampling(self, coarse, fine, width):
        upsampled = self.add_stateless_layer(
            F.interpolate(self.add_conv(coarse, width), scale_factor=2)
        )
        return self.add_stateless_layer(torch.cat([self.add_conv(fine, width), upsampled], 1))

    def add_sppcspc(self, x, width):
        def add_cv(number, x):
            return F.silu(
                self.add_linear_conv(x, width, 3 if number in (3, 6) else 1, 1, f"cv{number}.conv")
            )

        self.index += 1
        y = add_cv(4, add_cv(3, add_cv(1, x)))
        pooled = torch.cat([y, *(F.max_pool2d(y, size, 1, size // 2) for size in (5, 9, 13))], 1)
        return add_cv(7, torch.cat([add_cv(6, add_cv(5, pooled)), add_cv(2, x)], 1))


@torch.no_grad()
def test_yolov7_x_gives_the_outputs_of_its_layer_table(tmp_path):
    images = torch.rand(1, 3, 32, 64)
    official = YOLOv7X(images)
    torch.save(official.state, tmp_path / "yolov7x.pt")
    network = load_weights(tmp_path / "yolov7x.pt").network.eval()
    assert network.display_name == "yolov7 x" and official.index == 121
    for raw, expected in zip(
        get_raw_output_maps(network(images)).values(), official.outputs, strict=True
    ):
        torch.testing.assert_close(raw, expected[0], atol=1e-3, rtol=1e-3)
