"""Every output that is a factor of the score must have a loss."""

import shutil

import pytest
import torch

from detectors.data import DetectionData
from detectors.errors import ConfigError
from detectors.models import YOLOv3, YOLOv5
from detectors.models.base import SHARED_ROW
from detectors.tasks import YOLOv3Task, YOLOv5Task
from detectors.weights import load_weights, transfer_weights
from tests.helpers import make_random_targets, make_voc_xml, read_json
from tests.tasks.test_task_contract import YOLOS, compute_total_loss, make_task


@pytest.mark.parametrize("name", [name for name in YOLOS if name != "YOLOv2"])  # a softmax of one
def test_a_single_class_output_gets_a_gradient(name):
    task = make_task(name, classes=1)
    layer, rows = next(iter(task.network.class_rows().items()))
    bias = task.network.get_parameter(f"{layer}.bias")
    bias.detach()[rows != SHARED_ROW] = 0
    compute_total_loss(
        task, torch.rand(2, 3, 128, 128), make_random_targets([30, 30], classes=1)
    ).backward()
    assert bias.grad[rows != SHARED_ROW].abs().sum() > 1e-4


@pytest.mark.parametrize("name", YOLOS)
@torch.no_grad()
def test_after_a_reset_the_score_is_the_objectness(name):
    network = make_task(name, classes=1).network
    for parameter in network.head.parameters():
        parameter.normal_(0, 0.5)
    network.reset_class_output()
    output = network.fuse_for_inference()(torch.rand(1, 3, 128, 128))
    objectness = network.compute_objectness(output.logits)
    assert objectness.max() > 0.1
    class_score = 0.731 if name == "YOLOX" else 1  # its class output predicts the IoU
    expected = class_score * objectness
    torch.testing.assert_close(network.decode(output)[1][..., 0], expected, atol=1e-3, rtol=0)


def test_yolov5_trains_the_score_that_it_predicts():
    task, logits = YOLOv5Task(YOLOv5(1)), 5 * torch.randn(2, 50, 6)
    scores = logits[..., 4].sigmoid() * logits[..., 5].sigmoid()
    torch.testing.assert_close(task._compute_confidence_logits(logits).sigmoid(), scores)


@pytest.fixture(scope="module")
def person_data(test_data_directory, tmp_path_factory):
    directory, source = (
        tmp_path_factory.mktemp("person_data"),
        test_data_directory / "data/coco_val80",
    )
    (labels,) = source.rglob("instances*.json")
    coco = read_json(labels)
    for image in coco["images"][:24]:
        annotations = [a for a in coco["annotations"] if a["image_id"] == image["id"]]
        boxes = [a["bbox"] for a in annotations if a["category_id"] == 1]
        objects = [("it", x, y, x + width, y + height) for x, y, width, height in boxes]
        if objects:
            copy = shutil.copy(source / "val2017" / image["file_name"], directory)
            xml = make_voc_xml(objects, image["width"], image["height"])
            (directory / copy).with_suffix(".xml").write_text(xml)
    return DetectionData(directory, 192)


@pytest.mark.parametrize(("name", "is_kept"), [("person", True), ("toaster", False)])
@torch.no_grad()
def test_a_class_output_is_kept_only_if_it_detects_the_objects(
    test_data_directory, person_data, name, is_kept
):
    coco, network = load_weights(test_data_directory / "weights/yolov5n.pt"), YOLOv5(1)
    transfer_weights(coco, network, [name])
    YOLOv5Task(network, fit_anchors=False).adapt_to_data(person_data)
    images = next(iter(person_data.build_unaugmented_train_loader())).images
    scores = network.decode(network.eval().compute_raw_output(images))[1][..., 0]
    before = coco.network.eval().compute_raw_output(images)
    expected = (
        coco.network.decode(before)[1][..., 0]
        if is_kept
        else network.compute_objectness(before.logits)
    )
    assert scores.max() > 0.7
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("build_task", "message"),
    [
        (lambda: YOLOv5Task(YOLOv5(4), class_gain=0), "class_gain must be above 0"),
        (lambda: YOLOv5Task(YOLOv5(4), level_gains=[4, 0, 1]), "level_gains must be above 0"),
        (lambda: YOLOv3Task(YOLOv3(4), objectness_gain=0), "objectness_gain must be above 0"),
    ],
)
def test_a_gain_of_zero_on_a_factor_of_the_score_is_rejected(shapes_directory, build_task, message):
    with pytest.raises(ConfigError, match=message):
        build_task().adapt_to_data(DetectionData(shapes_directory, 64))
