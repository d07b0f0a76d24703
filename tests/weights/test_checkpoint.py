import os

import pytest
import torch

from detectors.errors import WeightsError
from detectors.models import YOLOv1, YOLOv3, YOLOv4, YOLOv5, YOLOv7
from detectors.weights import TrainedModel, load_weights, transfer_weights
from detectors.weights.checkpoint import serialize_model


def build_trained_model(network, names=("cat", "dog", "fox")):
    return TrainedModel(network, list(names), network.build_preprocessing((128, 128)))


@pytest.mark.parametrize(
    "build_network",
    [
        lambda: YOLOv1(3, image_size=128, boxes_per_cell=3),
        lambda: YOLOv4(3, anchors=[[[5, 6]], [[70, 80]]], scale_x_y=[1.5, 2], nms="diou"),
        lambda: YOLOv7(3, auxiliary=True),
    ],
)
def test_a_checkpoint_rebuilds_the_same_network(tmp_path, build_network):
    model = build_trained_model(build_network().eval())
    torch.save({"detector": serialize_model(model)}, tmp_path / "a.ckpt")
    loaded, images = load_weights(tmp_path / "a.ckpt"), torch.rand(1, 3, 128, 128)
    assert loaded[1:] == model[1:] and loaded.network.nms == model.network.nms
    results = [x.decode(x(images)) for x in (model.network, loaded.network.eval())]
    assert all(map(torch.equal, *results))


class RunsCode:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_cannot_run_code(tmp_path):
    torch.save({"model": RunsCode(tmp_path / "proof")}, tmp_path / "a.pt")
    with pytest.raises(WeightsError, match=r"needs the Python object \w+\.mkdir"):
        load_weights(tmp_path / "a.pt")
    assert not (tmp_path / "proof").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "upgrade detectors"),
        ({"model": "os.system"}, "is not registered"),
        ({"arguments": {"num_classes": 3, "_target_": "os.system"}}, "damaged"),
        ({"arguments": {"num_classes": 3, "backbone": "hf-hub:some/one"}}, "not a timm model"),
        ({"arguments": {"num_classes": 4}}, r"head\.0\.weight is \[24, 64, 1, 1\] in the file"),
        ({"class_names": ["cat"]}, "damaged"),
    ],
)
def test_invalid_checkpoint_entry_is_rejected(tmp_path, change, message):
    torch.save(
        {"detector": serialize_model(build_trained_model(YOLOv5(3))) | change}, tmp_path / "a.ckpt"
    )
    with pytest.raises(WeightsError, match=message):
        load_weights(tmp_path / "a.ckpt")


def test_unknown_and_corrupt_files_are_rejected(tmp_path):
    path = tmp_path / "a.pt"
    torch.save({"layer.weight": torch.ones(1000)}, path)
    with pytest.raises(WeightsError, match="neither a checkpoint"):
        load_weights(path)
    for content in (path.read_bytes()[:2000], b"", b"<html>"):
        path.write_bytes(content)
        with pytest.raises(WeightsError, match="damaged or is not"):
            load_weights(path)


def test_fine_tuning_resets_only_the_outputs_of_new_classes():
    source, network = build_trained_model(YOLOv5(3)), YOLOv5(2)
    initial_weight = network.head[0].weight.clone().view(3, 7, -1)
    result = transfer_weights(source, network, ["owl", "dog"])
    assert result == (["owl"], ["head.0", "head.1", "head.2"], {"dog": "dog"})
    old, new = source.network.state_dict(), network.state_dict()
    assert all(new[key].equal(old[key]) for key in new if not key.startswith("head."))
    old, new = old["head.0.weight"].view(3, 8, -1), new["head.0.weight"].view(3, 7, -1)
    assert (
        new[:, :5].equal(old[:, :5])
        and new[:, 6].equal(old[:, 6])
        and new[:, 5].equal(initial_weight[:, 5])
    )


def test_an_auxiliary_head_can_be_added_to_trained_weights():
    result = transfer_weights(
        build_trained_model(YOLOv7(3)), YOLOv7(3, auxiliary=True), ["cat", "dog", "fox"]
    )
    assert result[:2] == ([], ["auxiliary_head.0", "auxiliary_head.1", "auxiliary_head.2"])


@pytest.mark.parametrize(
    ("build_network", "message"),
    [
        (lambda: YOLOv3(3), "use model=yolov5"),
        (lambda: YOLOv5(3, "s"), "use model.variant=n"),
        (lambda: YOLOv5(3, upsample="transposed"), r"neck\.up5\.weight is absent in the file"),
        (lambda: YOLOv5(3, anchors=[[[9, 9]]] * 3), r"head\.0\.weight is \[24"),
    ],
)
def test_any_other_mismatch_fails(build_network, message):
    with pytest.raises(WeightsError, match=message):
        transfer_weights(build_trained_model(YOLOv5(3)), build_network(), ["cat", "dog", "fox"])
