"""Checkpoints of format version 1 must open in every release. Never edit `format_1/`.

Each file has a model's entry, the shapes of its default variant, and a digest of the others'.
"""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from detectors import Detector
from detectors.models.registry import NETWORK_REGISTRY
from detectors.tasks import Recipe
from detectors.weights import load_weights
from tests.helpers import read_json

LAYOUTS = {path.stem: path for path in sorted(Path(__file__).with_name("format_1").iterdir())}


@pytest.mark.parametrize("name", LAYOUTS)
def test_checkpoint_with_the_recorded_layout_loads_completely(name, tmp_path):
    layout = read_json(LAYOUTS[name])
    weights = {
        key: torch.rand(shape) / 100 if shape else torch.tensor(1)
        for key, shape in layout["shapes"].items()
    }
    torch.save({"detector": layout["entry"] | {"weights": weights}}, tmp_path / "a.ckpt")
    network, class_names, preprocessing = model = load_weights(tmp_path / "a.ckpt")
    assert (network.name, class_names, preprocessing.size) == (
        name,
        ["cat", "dog", "fox"],
        (448, 448),
    )
    assert all((x == weights[key]).all() for key, x in network.state_dict().items())
    assert layout["entry"]["arguments"].items() <= json.loads(json.dumps(network.arguments)).items()
    assert Detector(model).predict(torch.zeros(3, 8, 64))[0].width == 64

    # `last.ckpt` holds the optimizer's state by group and position.
    (optimizer,), _ = Recipe().build_optimizers(network, 10)
    assert [len(group["params"]) for group in optimizer.param_groups] == layout["optimizer_groups"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_other_variants_keep_their_keys_and_shapes(name):
    for variant in read_json(LAYOUTS[name])["other_variants"]:
        with torch.device("meta"):
            state = NETWORK_REGISTRY[name](**variant["arguments"]).state_dict()
        shapes = json.dumps({key: list(x.shape) for key, x in state.items()}, sort_keys=True)
        assert hashlib.sha256(shapes.encode()).hexdigest() == variant["sha256"]
