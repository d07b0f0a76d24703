import runpy

import numpy as np
import pytest
import torch

from detectors.errors import WeightsError
from detectors.models import YOLOv3, YOLOv4, YOLOv5
from detectors.ops.boxes import box_centers, box_wh
from detectors.weights import load_weights
from detectors.weights.load import load_initial_weights
from tests.helpers import get_raw_output_maps, to_input_tensor

CFG_NAMES = [
    "yolov2",
    "yolov2-voc",
    "yolov2-tiny-voc",
    "yolov3",
    "yolov3-tiny",
    "yolov4",
    "yolov4-tiny",
]


def write_seeded_weights(test_data_directory, name, directory):
    cfg, weights = test_data_directory / "darknet" / f"{name}.cfg", directory / f"{name}.weights"
    runpy.run_path(str(test_data_directory / "tools/seeded_darknet_weights.py"))["write_weights"](
        cfg, weights
    )
    return weights, cfg


@pytest.fixture(scope="module")
def tiny_files(test_data_directory, tmp_path_factory):
    return write_seeded_weights(
        test_data_directory, "yolov3-tiny", tmp_path_factory.mktemp("darknet")
    )


@pytest.mark.parametrize("name", CFG_NAMES)
@torch.no_grad()
def test_outputs_match_opencv(test_data_directory, tmp_path, name):
    weights, cfg = write_seeded_weights(test_data_directory, name, tmp_path)
    model, reference = (
        load_weights(weights, cfg=cfg),
        np.load(test_data_directory / f"reference/darknet/{name}.npz"),
    )
    weights.unlink()
    assert model.preprocessing.stretch
    for network, prefix in (
        (model.network.eval(), "wide_"),
        (model.network.fuse_for_inference(), ""),
    ):
        output = network(to_input_tensor(reference[f"{prefix}image"]))
        for stride, raw in get_raw_output_maps(output).items():
            np.testing.assert_allclose(
                raw, reference[f"{prefix}raw_stride{stride}"], atol=1e-3, rtol=0
            )
    boxes = network.decode_boxes(output.logits[0], output.grid.priors)
    rows = torch.cat(
        [box_centers(boxes), box_wh(boxes), network.compute_objectness(output.logits).T], 1
    )
    expected = np.concatenate([reference[f"decoded_stride{stride}"] for stride in network.strides])
    np.testing.assert_allclose(rows, expected, atol=1e-3, rtol=1e-3)


def test_size_letterbox_and_names_come_from_files_saved_on_windows(tiny_files, tmp_path):
    weights = tmp_path / "mine.weights"
    content = tiny_files[0].read_bytes()
    weights.write_bytes(np.array([0, 1, 0, 5], "<i4").tobytes() + content[20:])  # the older header
    text = tiny_files[1].read_text().replace("width=416", "Width = 608 # wide\nletter_box=1")
    weights.with_suffix(".cfg").write_text(text, encoding="utf-8-sig", newline="\r\n")
    names = [f"类 {label}" for label in range(80)]
    weights.with_suffix(".names").write_text("\n".join(names) + "\n\n", "utf-8-sig", newline="\r\n")
    model = load_weights(weights)
    assert model.class_names == names
    assert model.preprocessing.compute_letterbox((100, 100))[1:] == ((416, 416), (416, 608), 128)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "filters=64",
            "filters=48",
            r"layer 4 \[convolutional\].* has filters=48, where yolov3 tiny has 64",
        ),
        ("activation=leaky", "activation=swish", r"layer 0 .* activation=swish"),
        ("layers = -1, 8", "layers = 8, -1", r"layer (19|20) .* differs from yolov3 tiny"),
        ("size=2\nstride=1", "size=3\nstride=1", r"layer 11 \[maxpool\].* differs"),
        ("[upsample]", "[sam]", r"layer 19 \[sam\].* differs"),
        ("classes=80", "classes=3", r"layer 15 .* filters=255, where yolov3 tiny has 24"),
        ("mask = 0,1,2", "mask = 0,1,9", "refers to more than its 6 anchors"),
        ("classes=80", "classes=80\nnew_coords=1", "only new_coords=0"),
        ("filters=16", "filters=many", "filters must be given as numbers"),
        ("[yolo]", "[detection]", "not the cfg of a YOLOv2, v3 or v4"),
    ],
)
def test_unsupported_cfg_is_rejected_at_its_first_difference(
    tiny_files, tmp_path, old, new, message
):
    assert old in tiny_files[1].read_text()
    (tmp_path / "other.cfg").write_text(tiny_files[1].read_text().replace(old, new))
    with pytest.raises(WeightsError, match=message):
        load_weights(tiny_files[0], cfg=tmp_path / "other.cfg")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content[:1_000_000], r"ends inside .*layer 8 \[convolutional\]"),
        (lambda content: content[: 20 + 4 * (16 * 4 + 16 * 27)], r"ends before .*layer 2 "),
        (lambda content: content + bytes(400), "400 bytes left after the last layer"),
        (lambda content: b"<!DOCTYPE html>", "does not start with a Darknet"),
    ],
)
def test_file_of_the_wrong_length_is_rejected(tiny_files, tmp_path, edit, message):
    (tmp_path / "cut.weights").write_bytes(edit(tiny_files[0].read_bytes()))
    with pytest.raises(WeightsError, match=message):
        load_weights(tmp_path / "cut.weights", cfg=tiny_files[1])


def test_missing_cfg_and_wrong_name_count_are_rejected(tiny_files, tmp_path):
    with pytest.raises(WeightsError, match=r"add cfg=FILE\.cfg"):
        load_weights(tiny_files[0])
    (tmp_path / "two.names").write_text("cat\ndog\n")
    with pytest.raises(WeightsError, match=r"has 2 names, but .* has classes=80"):
        load_weights(tiny_files[0], cfg=tiny_files[1], names=tmp_path / "two.names")


@pytest.mark.parametrize(
    ("name", "network_class", "variant", "file", "size", "convolutions"),
    [
        ("yolov3", YOLOv3, "full", "darknet53.conv.74", 162_482_580, 52),
        ("yolov4-tiny", YOLOv4, "tiny", "yolov4-tiny.conv.29", 19_789_716, 17),
    ],
)
def test_partial_weights_initialize_the_backbone(
    test_data_directory, tmp_path, name, network_class, variant, file, size, convolutions
):
    weights, cfg = write_seeded_weights(test_data_directory, name, tmp_path)
    (tmp_path / file).write_bytes(weights.read_bytes()[:size])
    initial_weights, network = load_initial_weights(tmp_path / file), network_class(3, variant)
    assert f"the first {convolutions} of" in initial_weights.load_into(network)
    expected = load_weights(weights, cfg=cfg).network.backbone
    assert all(map(torch.equal, network.backbone.parameters(), expected.parameters()))
    with pytest.raises(WeightsError, match="only a backbone"):
        load_weights(tmp_path / file)
    with pytest.raises(WeightsError, match="another network"):
        initial_weights.load_into(YOLOv3(3, "tiny"))
    with pytest.raises(WeightsError, match="is for model=yolov2"):
        initial_weights.load_into(YOLOv5(3))
