"""Resolution of the fine-tuning recipe from the initial weights."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import detectors
from detectors import models
from detectors.data import DetectionData
from detectors.datasets import read_dataset
from detectors.models import YOLOv5
from detectors.tasks import Recipe, fine_tuning
from detectors.tasks.fine_tuning import (
    FineTuningConfig,
    adapt_recipe,
    evaluate_initial_weights,
    select_fine_tuning,
)
from detectors.weights import TrainedModel, load_weights, transfer_weights
from detectors.weights.model_zoo import MOBILENET, get_imagenet_backbone
from tests.tasks.test_task_contract import make_task

CPU = torch.device("cpu")
MODEL_NAMES = ["RCNN", "FasterRCNN", "SSD", *(f"YOLOv{n}" for n in (1, 2, 3, 4, 5, 7))]


def make_pretrained_network(scope):
    network = YOLOv5(4)
    network.update_weights_info(pretrained_scope=scope)
    return network


@given(*[st.floats(0, 1)] * 3, st.integers(1, 10**6), st.integers(1, 300))
def test_higher_initial_ap50_never_raises_the_learning_rate(
    ap50, other_ap50, matched_fraction, steps, epochs
):
    worse, better = (
        select_fine_tuning(x, matched_fraction, steps, epochs) for x in sorted([ap50, other_ap50])
    )
    assert 0 < better.pretrained_lr_factor <= worse.pretrained_lr_factor + 1e-9
    assert better.start_share >= worse.start_share
    assert better.freeze_statistics >= worse.freeze_statistics


def test_only_a_long_run_updates_the_running_stats_of_out_of_domain_weights():
    assert select_fine_tuning(0, 0, 100, 5).freeze_statistics
    assert not select_fine_tuning(0, 0, 5000, 50).freeze_statistics


def test_new_classes_get_a_higher_learning_rate_than_matched_classes():
    source = YOLOv5(2)
    trained, network = (
        TrainedModel(source, ["cat", "dog"], source.build_preprocessing((64, 64))),
        YOLOv5(4),
    )
    transfer_weights(trained, network, ["Cat", "fox", "owl", "elk"])
    assert network.weights_info.matched_class_fraction == 0.25
    factors = [select_fine_tuning(0.8, x, 500, 10).pretrained_lr_factor for x in (0, 0.25, 1)]
    assert factors[0] > factors[1] > factors[2]


@pytest.mark.parametrize(
    ("name", "size", "is_in_domain"),
    [("raccoon", (224, 640), True), ("bccd", (224, 640), False), ("facemask", 416, False)],
    ids=["large padding", "microscopy", "small objects"],
)
def test_backbone_running_stats_are_frozen_only_on_in_domain_images(
    test_data_directory, name, size, is_in_domain
):
    data = DetectionData(test_data_directory / "data" / name, size)
    network = YOLOv5(data.num_classes, backbone=MOBILENET)
    assert adapt_recipe(Recipe(), network, data, 500, 10, CPU)[0].freeze_statistics == is_in_domain


def test_initial_ap50_identifies_in_domain_images_regardless_of_class_names(
    test_data_directory,
):
    coco, ap50_values = load_weights(test_data_directory / "weights/yolov5n.pt"), []
    for name in ("raccoon", "facemask"):
        data = DetectionData(test_data_directory / "data" / name, 224)
        network = YOLOv5(data.num_classes)
        assert not transfer_weights(coco, network, data.class_names).kept_classes
        ap50_values.append(evaluate_initial_weights(network, data, 24, CPU)[0])
    assert ap50_values[0] > 0.6 and ap50_values[1] < fine_tuning.MIN_IN_DOMAIN_AP50


def test_objects_of_unannotated_classes_do_not_lower_the_initial_ap50(test_data_directory):
    coco = load_weights(test_data_directory / "weights/yolov5n.pt")
    voc = read_dataset(test_data_directory / "data/voc_small")
    names, ap50_values = list(voc.class_names), []
    parts = []
    for part_index in range(2):
        split = voc.splits["train"]
        split = split.select_images(np.arange(len(split)) // 16 == part_index)
        part = replace(voc, splits={"train": split}, source=None)
        parts.append(read_dataset(part, keep=names[part_index::2]))
    for exhaustive in (True, False):
        data = DetectionData(read_dataset(parts, exhaustive=exhaustive), 192)
        network = YOLOv5(data.num_classes)
        transfer_weights(coco, network, data.class_names)
        ap50_values.append(evaluate_initial_weights(network, data, 32, CPU)[0])
    assert ap50_values[1] > ap50_values[0] + 0.1


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_is_probed_within_a_tenth_of_the_run(shapes_directory, name):
    network = make_task(name, classes=4).network
    network.update_weights_info(pretrained_scope="whole")
    recipe, message = adapt_recipe(
        Recipe(), network, DetectionData(shapes_directory, 128, 4), 5, 1, CPU
    )
    assert f"on {1 if name == 'RCNN' else 2} training images" in message
    assert all(getattr(recipe, field) != "auto" for field in FineTuningConfig._fields)


def test_explicit_recipe_fields_are_kept(shapes_directory):
    explicit = Recipe(pretrained_lr_factor=0.5, freeze_statistics=False)
    recipe, message = adapt_recipe(
        explicit, make_pretrained_network("whole"), DetectionData(shapes_directory, 64), 10, 3, CPU
    )
    assert recipe == replace(explicit, output_lr_factor=0.5, start_share=0)
    assert "start_share" in message and "lr_factor" not in message


def test_learning_rate_scales_with_kernel_rms_except_under_sgd(shapes_directory, monkeypatch):
    monkeypatch.setattr(fine_tuning, "measure_backbone_shift", lambda *_: 1)
    network, data = make_pretrained_network("backbone"), DetectionData(shapes_directory, 320)
    default_factor = adapt_recipe(Recipe(), network, data, 100, 10, CPU)[0].pretrained_lr_factor
    for parameter in network.backbone.parameters():
        parameter.detach().mul_(10)
    scaled_factor = adapt_recipe(Recipe(), network, data, 100, 10, CPU)[0].pretrained_lr_factor
    assert scaled_factor == pytest.approx(10 * default_factor)
    sgd = Recipe(partial(torch.optim.SGD, lr=0.01))
    assert adapt_recipe(sgd, network, data, 100, 10, CPU)[0].pretrained_lr_factor == 0.33


def test_only_the_imagenet_backbone_has_frozen_running_stats(test_data_directory, tmp_path):
    dataset_root = test_data_directory / "data/raccoon"
    run = detectors.train(
        "yolov5",
        dataset_root,
        weights="imagenet",
        epochs=1,
        image_size=128,
        output=tmp_path / "run",
    )
    trained = load_weights(run.folder / "last.ckpt").network.state_dict()
    initial = YOLOv5(4, backbone=MOBILENET).state_dict()
    for name in (name for name in initial if name.endswith("running_var")):
        assert trained[name].equal(initial[name]) == name.startswith("backbone.")
    assert not trained["backbone.body.conv_stem.weight"].equal(
        initial["backbone.body.conv_stem.weight"]
    )


def test_in_domain_fine_tuning_improves_on_the_initial_weights(test_data_directory, tmp_path):
    run = detectors.train(
        "yolov5",
        test_data_directory / "data/raccoon",
        weights=test_data_directory / "weights/yolov5n.pt",
        epochs=3,
        image_size=128,
        output=tmp_path / "run",
    )
    first, *_, last = run.history
    assert first["epoch"] == 0 and last["val/ap"] > first["val/ap"] > 0.2


def test_imagenet_weights_replace_only_yolo_backbones():
    assert (
        get_imagenet_backbone("yolov5", None)
        == get_imagenet_backbone("yolov7", "tiny")
        == MOBILENET
    )
    assert get_imagenet_backbone("yolov5", "l") == "resnet50.a1_in1k"
    assert get_imagenet_backbone("ssd", "vgg16") is None


@pytest.mark.parametrize(
    ("name", "bccd_size", "raccoon_size"),
    [("YOLOv1", 640, 448), ("YOLOv2", 544, 416), ("FasterRCNN", 640, 640), ("YOLOv3", 416, 416)],
)
def test_small_objects_increase_the_image_size_of_single_level_models(
    test_data_directory, name, bccd_size, raccoon_size
):
    for dataset_name, expected in (("bccd", bccd_size), ("raccoon", raccoon_size)):
        train = read_dataset(test_data_directory / "data" / dataset_name).splits["train"]
        max_size, small_fraction = int(train.sizes.max()), train.compute_small_object_fraction()
        assert getattr(models, name).select_image_size(max_size, small_fraction) == expected
