import numpy as np
import torch

from detectors import models
from detectors.datasets.demo import draw_scene
from detectors.weights import TrainedModel
from tests.small_networks import reduce_width

MODEL_OPTIONS = {
    "YOLOv1": {"image_size": 128},
    "YOLOv2": {"passthrough": True},
    "FasterRCNN": {"image_size": 128, "width": 64},
    "RCNN": {"proposals": 20},
}
ONE_STAGE_MODELS = ["YOLOv1", "YOLOv2", "YOLOv3", "YOLOv4", "YOLOv5", "YOLOv7", "YOLOX", "SSD"]


def make_scene_batch(count, first_seed=0):
    """Return synthetic images as uint8 [count, 3, 128, 128]."""
    scenes = [draw_scene(np.random.default_rng(first_seed + n), 128)[0] for n in range(count)]
    return torch.from_numpy(np.stack(scenes)).permute(0, 3, 1, 2)


@torch.no_grad()
def make_untrained_model(name, is_narrow=False, **options):
    """Return a model with random weights, whose outputs depend on the image."""
    network = getattr(models, name)(3, pretrained=False, **MODEL_OPTIONS.get(name, {}), **options)
    if is_narrow:
        reduce_width(network)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias.fill_(0.5)
    if name == "YOLOX":  # its initial scores, 0.01 x 0.01, are below every threshold
        for layer in network.get_output_layers():
            layer.bias.clamp_(min=-2)
    network(network.prepare_input(make_scene_batch(4)))
    return TrainedModel(network, ["a", "口罩", "c"], network.build_preprocessing((128, 128)))
