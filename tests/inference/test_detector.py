import dataclasses
import inspect
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from detectors import Detector
from detectors.errors import ConfigError, DataError
from detectors.export.settings import ExportSettings
from detectors.inference.stream import StreamConfig
from detectors.inference.writers import WriterConfig
from detectors.layers.backbone import Stages
from detectors.layers.darknet import pooled_convs
from detectors.models.yolo import COCO_ANCHORS, YOLO
from detectors.weights import TrainedModel
from tests.video_helpers import draw_squares, make_square_detector

THREE_SQUARES = draw_squares(("red", 8, 8), ("green", 40, 8), ("blue", 80, 8))


@pytest.fixture(scope="module")
def image_paths(test_data_directory):
    return sorted((test_data_directory / "data/coco_val80/val2017").iterdir())


@pytest.fixture(scope="module")
def detector(test_data_directory):
    return Detector.load(test_data_directory / "weights/yolov5n.pt", image_size=320, device="cpu")


def test_batched_results_equal_single_image_results(detector, image_paths):
    batched = detector.predict(image_paths[:24], confidence=0.001, batch_size=24)
    for path, result in zip(image_paths, batched, strict=False):
        (single,) = detector.predict(path, confidence=0.001)
        assert result.source == path and result.names == single.names and len(single) > 0
        torch.testing.assert_close(result.boxes, single.boxes, atol=0.01, rtol=0)


def test_path_pil_image_and_array_give_equal_results(detector, image_paths):
    image = Image.open(image_paths[0])
    first, *others = detector.predict([str(image_paths[0]), image, np.asarray(image)])
    assert "person" in first.names and first.draw().size == image.size
    for other in others:
        assert other.boxes.equal(first.boxes) and other.draw() == first.draw()
    assert first.draw() != image


def test_boxes_are_restored_to_original_pixels_with_odd_padding(detector, image_paths):
    small = Image.open(image_paths[0]).resize((320, 133))
    large = np.asarray(small).repeat(11, 0).repeat(11, 1)
    expected, result = detector.predict([small, large], confidence=0.1)
    assert len(result) > 0 and (result.width, result.height) == (3520, 1463)
    torch.testing.assert_close(result.boxes, 11 * expected.boxes, atol=0.5, rtol=0)


def test_a_blank_image_gives_an_empty_result(detector):
    (result,) = detector.predict(np.zeros((1, 500), np.uint8))
    assert result.boxes.shape == (0, 4) and result.names == []


def test_invalid_input_raises_clear_error(detector, tmp_path):
    with pytest.raises(DataError, match="must be uint8"):
        detector.predict(np.full((64, 64, 3), 255.0))
    with pytest.raises(DataError, match="holds no images"):
        detector.predict(tmp_path)
    with pytest.raises(ConfigError, match="confidence must be a number from 0 to 1; got 25"):
        detector.predict(np.zeros((8, 8), np.uint8), confidence=25)


def test_tensors_give_the_result_of_their_array(detector, image_paths):
    array = np.array(Image.open(image_paths[0]))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    expected, *others = detector.predict(
        [array, tensor, tensor / 255, torch.stack([tensor] * 2), array / 255]
    )
    assert len(others) == 5 and all(x.boxes.allclose(expected.boxes, atol=0.01) for x in others)


def test_class_thresholds_and_class_filter(detector, image_paths, tmp_path):
    def predict_scores(**options):
        return [
            (name, score)
            for x in detector.predict(image_paths[:8], **options)
            for name, score in zip(x.names, x.scores.tolist(), strict=True)
        ]

    all_scores = predict_scores(confidence=0.1)
    (tmp_path / "t.json").write_text('{"person": 0.6, "chair": 0.1}', encoding="utf-8-sig")
    thresholds = {"person": 0.6, "chair": 0.1}
    expected = [(name, score) for name, score in all_scores if score > thresholds.get(name, 0.25)]
    assert (
        predict_scores(confidence=tmp_path / "t.json")
        == predict_scores(confidence=thresholds)
        == expected
        != all_scores
    )
    assert predict_scores(confidence=0.1, classes=["person"]) == [
        x for x in all_scores if x[0] == "person"
    ]
    with pytest.raises(ConfigError, match="got 'Person'"):
        predict_scores(classes=["Person"])


def test_stream_prefetch_is_bounded(detector):
    counter = itertools.count()
    endless_frames = (np.zeros((32, 32, 3), np.uint8) for _ in counter)
    assert len(list(itertools.islice(detector.stream(endless_frames, batch_size=2), 10))) == 10
    assert next(counter) <= 14


def test_tiling_detects_small_objects(detector, image_paths):
    image, large_image = (
        np.asarray(Image.open(image_paths[0]).resize((240, 180))),
        np.full((1600, 2400, 3), 114, np.uint8),
    )
    large_image[900:1080, 1500:1740] = image
    (untiled,), (tiled,) = (
        detector.predict(large_image, classes=["person"], tile=tile) for tile in (None, 320)
    )
    assert len(tiled) >= len(untiled) + 2
    assert (tiled.boxes - torch.tensor([1620, 990] * 2)).abs().max() < 130


def test_result_renders_as_jpeg_and_crops(detector, image_paths):
    (result,) = detector.predict(image_paths[0])
    assert Image.open(io.BytesIO(result._repr_jpeg_())).size == (640, 480)
    x1, y1, x2, y2 = result.boxes[0].tolist()
    assert result.crops()[0].size == pytest.approx((x2 - x1, y2 - y1), abs=2)


def test_concurrent_batches_match_and_restore_thread_count(detector, image_paths):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        batched = detector.predict(image_paths[:7], confidence=0.01)
        single = [detector.predict(path, confidence=0.01)[0] for path in image_paths[:7]]
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
    for actual, other in zip(batched, single, strict=True):
        assert actual.source == other.source and actual.names == other.names
        torch.testing.assert_close(actual.boxes, other.boxes, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("predict", ["a.jpg"]),
        ("stream", ["a.jpg"]),
        ("predict_to", ["out", "a.jpg"]),
        ("evaluate", ["dataset"]),
        ("export", ["out"]),
    ],
)
def test_misspelled_keyword_names_the_method(square_detector, method, arguments):
    message = rf"Detector\.{method}\(\) got the unknown keyword 'conf'.*Did you mean confidence\?"
    with pytest.raises(ConfigError, match=message):
        getattr(square_detector, method)(*arguments, conf=0.5)


@pytest.mark.parametrize(
    ("method", "config_class"),
    [
        ("predict", StreamConfig),
        ("stream", StreamConfig),
        ("predict_to", StreamConfig),
        ("predict_to", WriterConfig),
        ("export", ExportSettings),
    ],
)
def test_keywords_and_defaults_match_the_config_class(method, config_class):
    parameters = inspect.signature(getattr(Detector, method)).parameters
    expected = {field.name: field.default for field in dataclasses.fields(config_class)}
    assert {name: parameters[name].default for name in expected} == expected


class Stride64Network(YOLO):
    name, size_multiple = "stride64", 64

    def __init__(self, num_classes):
        super().__init__(num_classes, strides=[64], anchors=COCO_ANCHORS[2:])
        self.backbone = Stages([pooled_convs([4] * 7)], [4])
        self.neck, self.head = nn.Identity(), self.make_head([4])


def test_network_with_stride_64_predicts_on_640_by_480():
    network = Stride64Network(1).eval()
    model = TrainedModel(network, ["object"], network.build_preprocessing((640, 640)))
    (result,) = Detector(model).predict(np.zeros((480, 640, 3), np.uint8), confidence=0)
    assert (result.width, result.height) == (640, 480) and len(result) > 0


@pytest.mark.parametrize("keyword", ["image_size", "precision", "device"])
def test_keyword_of_load_is_redirected(square_detector, keyword):
    with pytest.raises(ConfigError, match=r"Pass it to Detector\.load"):
        square_detector.predict(THREE_SQUARES, **{keyword: 32})


@pytest.mark.parametrize("classes", [[0, 2], ["red", 2], np.array([0, 2]), torch.tensor([2, 0])])
def test_classes_accepts_indices(square_detector, classes):
    (result,) = square_detector.predict(THREE_SQUARES, classes=classes)
    assert sorted(result.names) == ["blue", "red"]


@pytest.mark.parametrize("index", [-1, 3, True, 1.0])
def test_classes_rejects_invalid_index(square_detector, index):
    with pytest.raises(ConfigError, match=f"classes must be .*; got '?{index}"):
        square_detector.predict(THREE_SQUARES, classes=[index])


def test_integer_in_classes_is_a_name_if_class_names_are_numbers():
    (result,) = make_square_detector(["1", "2", "3"]).predict(THREE_SQUARES, classes=[1])
    assert result.names == ["1"]


@pytest.mark.parametrize("track", [False, True])
@pytest.mark.parametrize("count", [0, 2])
def test_result_converts_to_dict_pandas_and_supervision(square_detector, track, count):
    result = square_detector.predict([THREE_SQUARES] * 2, track=track)[1][:count]
    boxes, scores, labels = result.boxes.tolist(), result.scores.tolist(), result.labels.tolist()
    expected = {"boxes": boxes, "scores": scores, "labels": labels}
    track_ids = [1, 2][:count]
    if track:
        expected["tracks"] = track_ids
    assert {name: x.tolist() for name, x in result.to_dict().items()} == expected

    table = result.to_pandas()
    assert len(table) == count and table.iloc[:, :4].to_numpy().tolist() == boxes
    assert table.iloc[:, 4:].to_dict("list") == {
        "score": scores,
        "label": labels,
        "name": result.names,
        **({"track": track_ids} if track else {}),
    }

    converted = result.to_supervision()
    assert converted.xyxy.tolist() == boxes and converted.confidence.tolist() == scores
    assert converted.class_id.tolist() == labels and list(converted["class_name"]) == result.names
    assert converted.tracker_id.tolist() == track_ids if track else converted.tracker_id is None
