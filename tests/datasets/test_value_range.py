"""A measured value range never leaves an image blank, and an explicit one says so."""

import cv2
import numpy as np
import pytest

import detectors
from detectors.datasets import read_dataset
from detectors.io.image import to_uint8_rgb
from detectors.preprocessing import ExplicitValueRange
from detectors.problems import ProblemCode
from tests.datasets.helpers import YOLO_ROW, get_problem_locations, write_files

BANDS = np.array([0, 0.2, 1]).repeat(8)[:, None, None].repeat(8, 1)


@pytest.mark.parametrize(
    ("values", "value_range", "expected"),
    [
        (BANDS.astype(np.float32), (0, 65535), [0, 51, 255]),
        ((1020 * BANDS).astype(np.uint16), (0, 65535), [0, 51, 255]),
        ((1000 * BANDS + 1000).astype(np.uint16), (0, 1), [128, 153, 255]),
        ((1000 * BANDS).astype(np.uint16), (0, 5100), [0, 10, 50]),
        (np.full(BANDS.shape, 10, np.uint16), (0, 65535), [0, 0, 0]),
    ],
)
def test_only_an_image_that_would_be_blank_gets_its_own_range(values, value_range, expected):
    assert to_uint8_rgb(values, value_range)[::8, 0, 0].tolist() == expected


def test_a_merged_dataset_with_a_much_smaller_range_is_reported(tmp_path):
    for name, maximum in (("bits16", 65535), ("bits10", 1023)):
        write_files(tmp_path / name, {"a.txt": YOLO_ROW})
        cv2.imwrite(str(tmp_path / name / "a.png"), (maximum * BANDS).astype(np.uint16))
    dataset = read_dataset([tmp_path / "bits16", tmp_path / "bits10"])
    (location,) = get_problem_locations(dataset, ProblemCode.LOW_CONTRAST_IMAGE)
    assert location.endswith("bits10")


def write_bands_dataset(root, maximum):
    for split, values in (("train", BANDS), ("val", BANDS.swapaxes(0, 1))):
        write_files(root / split, {f"{split}.txt": YOLO_ROW})
        cv2.imwrite(str(root / split / f"{split}.png"), (maximum * values).astype(np.uint16))
    return root


def test_an_explicit_range_is_kept_and_reported(tmp_path, caplog):
    explicit = {"root": write_bands_dataset(tmp_path / "a", 1023), "value_range": [0, 60001]}
    dataset = read_dataset([explicit, write_bands_dataset(tmp_path / "b", 65535)])
    assert dataset.value_range == (0, 60001)
    assert len(get_problem_locations(dataset, ProblemCode.LOW_CONTRAST_IMAGE)) == 2
    assert to_uint8_rgb((1023 * BANDS).astype(np.uint16), dataset.value_range).max() == 4
    assert "explicit dataset.value_range=[0,60001] leaves some images nearly blank" in caplog.text


@pytest.mark.tiny_yolov5
@pytest.mark.parametrize(("value_range", "expected_maximum"), [(None, 255), ([0, 65535], 4)])
def test_a_fine_tuned_model_inherits_whether_its_range_is_explicit(
    tmp_path, value_range, expected_maximum
):
    root, weights = write_bands_dataset(tmp_path / "data", 65535), None
    for name, explicit_range in (("first", value_range), ("second", None)):
        overrides = {"logger": "none", "workers": 0}
        options = {"weights": weights, "output": tmp_path / name, "overrides": overrides}
        dataset = read_dataset(root, value_range=explicit_range)
        run = detectors.train("yolov5", dataset, epochs=1, image_size=64, **options)
        weights = run.folder / "last.ckpt"
    assert isinstance(run.detector.preprocessing.value_range, ExplicitValueRange) == bool(
        value_range
    )
    (result,) = run.detector.predict((1023 * BANDS).astype(np.uint16))
    assert result.pixels.max() == expected_maximum
    scores = run.detector.evaluate(read_dataset(root, value_range=[0, 70000]), split="val")
    assert scores.value_range == (0, 70000)
