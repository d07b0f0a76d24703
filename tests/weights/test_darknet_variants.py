"""Compare Darknet's other published cfgs, derived from the basic ones, with a cfg interpreter."""

import runpy

import pytest
import torch
from torch.nn import functional as F

from detectors.layers.darknet import max_pool
from detectors.ops.nms import PostprocessConfig, postprocess_detections
from detectors.weights import load_weights
from tests.helpers import get_raw_output_maps


def format_conv_section(filters, size, activation="leaky"):
    norm = f"batch_normalize={int(activation == 'leaky')}"
    return f"[convolutional]\n{norm}\nfilters={filters}\nsize={size}\nstride=1\npad=1\nactivation={activation}\n"  # noqa: E501


def replace_last(text, old, new, skip=0):
    before, *after = text.rsplit(old, skip + 1)
    return before + new + old.join(after)


def add_third_level(text, lateral, source):
    head = text[text.rindex("[yolo]") :]
    joined = f"[upsample]\nstride=2\n[route]\nlayers=-1,{source}\n"
    level = (
        format_conv_section(lateral, 1)
        + joined
        + format_conv_section(128, 3)
        + format_conv_section(255, 1, "linear")
    )
    return f"{text}\n[route]\nlayers=-3\n{level}{head}"


def add_pyramid_pooling(text):
    start = text.index("######################")
    for _ in range(4):
        start = text.index("[convolutional]", start + 1)
    pools = "[route]\nlayers=-2\n", "[route]\nlayers=-4\n", "[route]\nlayers=-1,-3,-5,-6\n"
    sizes = zip((5, 9, 13), pools, strict=True)
    block = "".join(f"[maxpool]\nstride=1\nsize={size}\n{route}" for size, route in sizes)
    return text[:start] + block + format_conv_section(512, 1) + text[start:]


def make_masks_unequal(text):
    text = text.replace("mask = 3,4,5", "mask = 2,3,4,5").replace("mask = 0,1,2", "mask = 0,1")
    return text.replace("filters=255", "filters=340", 1).replace("filters=255", "filters=170")


EDITS = {
    "yolov2-tiny": ("yolov2-tiny-voc", lambda x: replace_last(x, "filters=1024", "filters=512")),
    "yolov3-spp": ("yolov3", add_pyramid_pooling),
    "yolov3-tiny_3l": ("yolov3-tiny", lambda text: add_third_level(text, 128, 6)),
    "yolov4-tiny-3l": ("yolov4-tiny", lambda text: add_third_level(text, 64, 15)),
    "unequal-masks": ("yolov3-tiny", make_masks_unequal),
}


def write_variant(test_data_directory, directory, base, edit):
    tool = runpy.run_path(str(test_data_directory / "tools/seeded_darknet_weights.py"))
    cfg = directory / "mine.cfg"
    cfg.write_text(edit((test_data_directory / "darknet" / f"{base}.cfg").read_text()))
    tool["write_weights"](cfg, cfg.with_suffix(".weights"))
    return cfg.with_suffix(".weights"), tool["read_layers"](cfg)


def run_cfg(layers, weights, x):
    """Interpret `layers` on `x`, and return the input of each head, finest first."""
    values = torch.frombuffer(bytearray(weights.read_bytes()), dtype=torch.float32)[5:]
    outputs, heads = [], []
    for section_type, options in layers:
        size, stride = int(options.get("size", 1)), int(options.get("stride", 1))
        if section_type == "convolutional":
            width, vectors = int(options["filters"]), 1 + 3 * int(options.get("batch_normalize", 0))
            sizes = [width] * vectors + [width * x.shape[1] * size**2]
            (bias, *norm, kernel), values = values[: sum(sizes)].split(sizes), values[sum(sizes) :]
            x = F.conv2d(x, kernel.view(width, -1, size, size), None, stride, size // 2)
            if norm:
                x = F.leaky_relu(F.batch_norm(x, norm[1], norm[2], norm[0], bias), 0.1)
            else:
                heads.append(x[0] + bias[:, None, None])
        elif section_type == "route":
            groups, group = int(options.get("groups", 1)), int(options.get("group_id", 0))
            sources = [outputs[int(index)] for index in options["layers"].split(",")]
            x = torch.cat([source.chunk(groups, 1)[group] for source in sources], 1)
        elif section_type == "shortcut":
            x = x + outputs[int(options["from"])]
        elif section_type == "maxpool":
            x = max_pool(x, size, stride)
        elif section_type == "upsample":
            x = F.interpolate(x, scale_factor=2)
        outputs.append(x)
    return heads[::-1]


@pytest.mark.parametrize("name", EDITS)
@torch.no_grad()
def test_outputs_match_a_reference_interpreter_of_the_cfg(test_data_directory, tmp_path, name):
    (weights, layers), image = (
        write_variant(test_data_directory, tmp_path, *EDITS[name]),
        torch.rand(1, 3, 32, 256),
    )
    network = load_weights(weights).network.fuse_for_inference()
    output, expected = network(image), run_cfg(layers, weights, image)
    weights.unlink()
    for raw, head in zip(get_raw_output_maps(output).values(), expected, strict=True):
        torch.testing.assert_close(raw[: len(head)], head, atol=1e-3, rtol=0)
    # A level's spare anchors never detect anything.
    real_priors = sum(head.numel() for head in expected) // (5 + network.num_classes)
    assert (network.decode(output)[1].amax(-1) > 1e-9).sum() == real_priors
    if name == "unequal-masks":
        assert network.anchors[0, :2].tolist() == [[10, 14], [23, 27]]
        assert network.anchors[1].tolist() == [[37, 58], [81, 82], [135, 169], [344, 319]]


@pytest.mark.parametrize(
    ("base", "options", "expected_count"),
    [
        ("yolov4-tiny", "nms_kind=default", 1),
        ("yolov4-tiny", "nms_kind=greedynms\nbeta_nms=1", 2),
        ("yolov4-tiny", "nms_kind=diounms\nbeta_nms=0.6", 2),
        ("yolov4-tiny", "nms_kind=diounms\nbeta_nms=1", 1),
        ("yolov3-tiny", "nms_kind=greedynms", 2),
    ],
)
def test_the_cfg_chooses_the_nms(test_data_directory, tmp_path, base, options, expected_count):
    weights, _ = write_variant(
        test_data_directory,
        tmp_path,
        base,
        lambda text: text.replace("[yolo]", f"[yolo]\n{options}"),
    )
    # The IoU is 0.538. The distance term is 0.033, and 0.130 at the power 0.6.
    boxes = torch.tensor([[[0.0, 0, 100, 100], [30, 0, 130, 100]]])
    scores, nms_type = torch.tensor([[[0.9], [0.8]]]), load_weights(weights).network.nms
    (detections,) = postprocess_detections(boxes, scores, PostprocessConfig(iou=0.45), nms_type)
    assert len(detections.boxes) == expected_count
