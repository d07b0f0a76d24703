import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detectors
from detectors.datasets.holdout import save_split
from detectors.errors import ConfigError
from tests.helpers import make_voc_xml, run_cli


@pytest.fixture(scope="module")
def weights_and_dataset(test_data_directory, tmp_path_factory):
    """Return weights, and 12 model-labelled images with two injected annotation errors."""
    root = tmp_path_factory.mktemp("audited")
    weights = Path(shutil.copy(test_data_directory / "weights/yolov5n.pt", root))
    detector = detectors.Detector.load(weights, image_size=256)
    (directory := root / "images").mkdir()
    paths = sorted((test_data_directory / "data/formats/images").iterdir())[:12]
    for index, result in enumerate(detector.predict(paths, confidence=0.3)):
        objects = [(x, *box) for x, box in zip(result.names, result.boxes.tolist(), strict=True)]
        if index == 0:
            assert objects[0][0] == "person"
            objects[0] = ("tv", *objects[0][1:])
            objects.append(("&lt;b&gt;odd", 1, 1, 20, 20))
        Image.open(result.source).save(directory / f"<{index}>.jpg", quality=95)
        (directory / f"<{index}>.xml").write_text(
            make_voc_xml(objects, result.width, result.height)
        )
    return weights, directory


def test_the_command_ranks_a_wrong_class_first_and_renders_it(
    weights_and_dataset, tmp_path, capsys
):
    weights, directory = weights_and_dataset
    run_cli("audit", weights=weights, dataset__root=directory, image_size=256, output=tmp_path)
    first, *others = map(json.loads, (tmp_path / "suspects.jsonl").read_text().splitlines())
    assert Path(first["source"]).name == "<0>.jpg" and first["kind"] == "wrong_class"
    assert (first["label"], first["detection"]["label"]) == ("tv", "person")
    scores = [x["score"] for x in (first, *others)]
    assert scores == sorted(scores, reverse=True)
    page = (tmp_path / "report.html").read_text()
    assert "1. Wrong class" in page and "&lt;0&gt;.jpg" in page and "<b>odd" not in page
    stdout = capsys.readouterr().out
    assert "annotations were not checked: <b>odd" in stdout and "may have been trained on" in stdout


def test_training_images_are_flagged(weights_and_dataset, tmp_path):
    dataset = detectors.read_dataset(weights_and_dataset[1])
    split = dataset.splits["train"]
    is_trained = np.array([Path(x).name == "<0>.jpg" for x in split.paths])
    splits = {"train": split.select_images(is_trained), "val": split.select_images(~is_trained)}
    save_split(replace(dataset, splits=splits), tmp_path)
    detector = detectors.Detector.load(
        shutil.copy(weights_and_dataset[0], tmp_path), image_size=256
    )
    result = detectors.audit(detector, dataset, tmp_path / "audit")
    assert "trained on 1 of these 12 images" in result.notes[0]
    assert {x.source.name for x in result.suspects if x.trained_on} == {"<0>.jpg"}
    assert "trained on 1 of these 12 images" in result._repr_html_()


def test_an_existing_user_file_is_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ConfigError, match="not overwritten"):
        detectors.audit("any.ckpt", "any", tmp_path)
