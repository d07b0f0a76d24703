"""torchvision's SSD and Faster R-CNN, configured to match a network of this package."""

import copy

from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

from detectors.models import SSD, FasterRCNN
from detectors.preprocessing import to_unit_range
from detectors.structures import Batch

# The backbones normalize their own input.
IDENTITY_NORMALIZATION = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}


class FeatureDictBackbone(nn.Module):
    """A copy of `backbone` and `extras` that returns a dict of feature maps, for torchvision."""

    def __init__(self, backbone: nn.Module, extras: nn.ModuleList) -> None:
        super().__init__()
        self.backbone, self.extras = copy.deepcopy(backbone), copy.deepcopy(extras)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.backbone(images)
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        return {str(level): x for level, x in enumerate(maps)}


def build_ssd(network: SSD, image_size: int) -> nn.Module:
    """Build torchvision's SSD with the backbone and default boxes of `network`."""
    if network.arguments["variant"] == "vgg16":
        return detection.ssd300_vgg16(num_classes=network.num_classes + 1, weights_backbone=None)
    backbone = FeatureDictBackbone(network.backbone, network.extras)
    backbone.out_channels = [head.in_channels for head in network.class_heads]
    scales = [side / image_size for side in network.arguments["sizes"]]
    priors = DefaultBoxGenerator(network.ratios, scales=scales)
    return detection.ssd.SSD(
        backbone,
        priors,
        (image_size, image_size),
        network.num_classes + 1,
        score_thresh=0.001,
        **IDENTITY_NORMALIZATION,
    )


def build_faster_rcnn(network: FasterRCNN, image_size: int) -> nn.Module:
    """Build torchvision's Faster R-CNN with the backbone, anchors and head of `network`."""
    backbone, arguments = FeatureDictBackbone(network.backbone, nn.ModuleList()), network.arguments
    (backbone.out_channels,) = network.backbone.channels
    return detection.FasterRCNN(
        backbone,
        min_size=image_size,
        max_size=image_size,
        rpn_anchor_generator=AnchorGenerator((arguments["sizes"],), (arguments["ratios"],)),
        rpn_pre_nms_top_n_train=arguments["training_proposals"][0],
        rpn_post_nms_top_n_train=arguments["training_proposals"][1],
        rpn_pre_nms_top_n_test=arguments["prediction_proposals"][0],
        rpn_post_nms_top_n_test=arguments["prediction_proposals"][1],
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        box_head=TwoMLPHead(backbone.out_channels * 7 * 7, arguments["width"]),
        box_predictor=FastRCNNPredictor(arguments["width"], network.num_classes + 1),
        box_batch_size_per_image=128,
        box_score_thresh=0.001,
        **IDENTITY_NORMALIZATION,
    )


TORCHVISION_BUILDERS = {"ssd": build_ssd, "faster_rcnn": build_faster_rcnn}


def to_torchvision_batch(batch: Batch) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Convert `batch` to torchvision's lists of images and targets, where 0 is background."""
    rows = zip(*batch.targets, strict=True)
    return list(to_unit_range(batch.images)), [
        {"boxes": b[v], "labels": x[v] + 1} for b, x, v in rows
    ]
