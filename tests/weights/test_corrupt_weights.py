"""A corrupt weights file must either load and predict, or raise a `DetectorsError`."""

import copy
import os
import random
import zipfile

import numpy as np
import pytest
import torch

from detectors import Detector
from detectors.errors import WeightsError
from detectors.models import YOLOv4, YOLOv5
from detectors.weights import TrainedModel, load_weights
from detectors.weights.checkpoint import serialize_model
from tests.fuzzing import assert_fails_cleanly, mutate_bytes

FUZZ_ROUND_COUNT = int(os.environ.get("DETECTORS_FUZZ_ROUNDS", 200)) // 8
INVALID_VALUES = [
    None,
    -1,
    0,
    10**9,
    1e30,
    float("nan"),
    "",
    "x",
    [],
    [[1]],
    {},
    True,
    torch.ones(2),
]


def build_checkpoint_entry(network):
    return serialize_model(TrainedModel(network, ["a", "b"], network.build_preprocessing((64, 64))))


def try_predict(path):
    with assert_fails_cleanly():
        result = Detector.load(path).predict(np.zeros((32, 640, 3), np.uint8))[0]
        assert result.boxes.isfinite().all()
        return True
    return False


def rewrite_archive(source, target, transform_fn, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, transform_fn(name, old.read(name)))


@pytest.mark.parametrize("network_class", [YOLOv4, YOLOv5])
@pytest.mark.tiny_yolov5
def test_checkpoint_with_invalid_values_fails_cleanly(network_class, tmp_path):
    entry, outcomes = build_checkpoint_entry(network_class(2)), []
    for seed in range(FUZZ_ROUND_COUNT):
        rng = random.Random(seed)
        corrupted = {key: copy.copy(value) for key, value in entry.items()}
        node = rng.choice(
            [corrupted, *(corrupted[x] for x in ("arguments", "preprocessing", "weights"))]
        )
        node[rng.choice(list(node))] = rng.choice(INVALID_VALUES)
        torch.save({"detector": corrupted}, tmp_path / "a.ckpt")
        outcomes.append(try_predict(tmp_path / "a.ckpt"))
    assert not all(outcomes)


def test_an_official_file_with_a_mutated_pickle(test_data_directory, tmp_path):
    outcomes = []
    for seed in range(FUZZ_ROUND_COUNT):
        rewrite_archive(
            test_data_directory / "weights/yolov5n.pt",
            tmp_path / "a.pt",
            lambda name, data, seed=seed: (
                mutate_bytes(data, seed) if name.endswith(".pkl") else data
            ),
        )
        outcomes.append(try_predict(tmp_path / "a.pt"))
    assert not all(outcomes)


def test_darknet_weights_with_a_mutated_cfg(test_data_directory, tmp_path):
    with (tmp_path / "a.weights").open("wb") as file:
        np.array([0, 2, 0, 0, 0], "<i4").tofile(file)
        np.full(8_858_734, 1e-3, "<f4").tofile(file)
    cfg, outcomes = (test_data_directory / "darknet/yolov3-tiny.cfg").read_bytes(), []
    for seed in range(FUZZ_ROUND_COUNT):
        (tmp_path / "a.cfg").write_bytes(mutate_bytes(cfg, seed))
        outcomes.append(try_predict(tmp_path / "a.weights"))
    assert any(outcomes) and not all(outcomes)


def test_small_file_cannot_cause_a_large_allocation(tmp_path):
    entry = build_checkpoint_entry(YOLOv5(2))
    entry["arguments"]["num_classes"] = class_count = 10**8
    torch.save({"detector": entry}, tmp_path / "a.ckpt")
    with pytest.raises(WeightsError, match="does not fit"):
        load_weights(tmp_path / "a.ckpt")

    for key, x in entry["weights"].items():  # one number, repeated by a stride of zero
        if key.startswith("head."):
            entry["weights"][key] = torch.zeros(()).expand(3 * (class_count + 5), *x.shape[1:])
    torch.save({"detector": entry}, tmp_path / "b.ckpt")
    with pytest.raises(WeightsError, match="more elements than"):
        load_weights(tmp_path / "b.ckpt")

    torch.save(torch.zeros(10**6), tmp_path / "c.pt")
    rewrite_archive(
        tmp_path / "c.pt", tmp_path / "d.pt", lambda _, data: data, zipfile.ZIP_DEFLATED
    )
    with pytest.raises(WeightsError, match="more than 4 times its size"):
        load_weights(tmp_path / "d.pt")
