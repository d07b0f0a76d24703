import pytest

from detectors.errors import ConfigError
from detectors.models import RCNN, YOLOv5, YOLOv7
from detectors.tasks import Recipe
from detectors.weights import TrainedModel, transfer_weights
from detectors.weights.transfer import match_classes

COCO_NAMES = [
    "airplane",
    "motorcycle",
    "couch",
    "potted plant",
    "dining table",
    "tv",
    "hot dog",
    "dog",
]
VOC_NAMES = ["aeroplane", "motorbike", "sofa", "pottedplant", "diningtable", "tvmonitor"]


def test_the_spellings_of_coco_and_voc_match_both_ways():
    assert list(match_classes(VOC_NAMES, COCO_NAMES).values()) == COCO_NAMES[:6]
    assert list(match_classes(COCO_NAMES, VOC_NAMES).values()) == VOC_NAMES


@pytest.mark.parametrize("name", ["Hot Dog", "hot_dog", "HOTDOG", "hot-dog", " hot  dog"])
def test_case_and_separators_do_not_matter(name):
    assert match_classes([name, "hot"], COCO_NAMES) == {name: "hot dog"}


def test_exact_name_takes_precedence_and_ambiguous_name_is_unmatched():
    assert match_classes(["Dog", "DOG"], ["dog", "Dog"]) == {"Dog": "Dog"}
    assert match_classes(["-1", "B-"], ["1", "B"]) == {}


def test_class_with_another_spelling_is_transferred_and_listed():
    trained, network = YOLOv5(2), YOLOv5(3)
    source = TrainedModel(trained, ["couch", "dog"], trained.build_preprocessing((64, 64)))
    result = transfer_weights(source, network, ["owl", "Sofa", "dog"])
    old, new = trained.head[0].weight.view(3, 7, -1), network.head[0].weight.view(3, 8, -1)
    assert new[:, 6:].equal(old[:, 5:])
    assert result.format_summary().splitlines()[:2] == [
        "Classes with pretrained outputs: Sofa (from couch), dog",
        "Classes with reinitialized outputs: owl",
    ]


def build_trained_model(network, names):
    return TrainedModel(network, names, network.build_preprocessing((64, 64)))


def test_yolov7_can_be_fine_tuned_to_another_number_of_classes():
    trained, network = YOLOv7(3), YOLOv7(2)
    transfer_weights(build_trained_model(trained, ["a", "b", "c"]), network, ["c", "new"])
    old, new = trained.head.scales[0].view(3, 8), network.head.scales[0].view(3, 7)
    assert new[:, :6].equal(old[:, [0, 1, 2, 3, 4, 7]])


def test_single_class_output_is_not_transferred_to_a_multi_class_model():
    trained, network = YOLOv5(1), YOLOv5(2)
    trained.reset_class_output()
    result = transfer_weights(build_trained_model(trained, ["cat"]), network, ["cat", "dog"])
    assert result.fresh_classes == ["cat", "dog"]
    assert (network.head[0].bias.view(3, 7)[:, 5:] < 1).all()


@pytest.mark.parametrize(("names", "has_svms"), [(["b", "a"], True), (["a", "new"], False)])
def test_rcnn_keeps_its_svms_only_if_every_class_has_one(names, has_svms):
    trained, network = RCNN(2, pretrained=False), RCNN(2, pretrained=False)
    trained.has_svms.fill_(True)
    transfer_weights(build_trained_model(trained, ["a", "b"]), network, names)
    assert network.has_svms == has_svms


def test_an_output_layer_can_be_frozen_only_if_all_its_classes_are_trained():
    source, network, recipe = (
        build_trained_model(YOLOv5(2), ["a", "b"]),
        YOLOv5(2),
        Recipe(freeze="head"),
    )
    transfer_weights(source, network, ["b", "a"])
    recipe.build_optimizers(network, steps=10)
    transfer_weights(source, network, ["a", "new"])
    with pytest.raises(ConfigError, match=r"freeze includes head\.0"):
        recipe.build_optimizers(network, steps=10)
