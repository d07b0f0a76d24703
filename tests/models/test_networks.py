from dataclasses import replace

import pytest
import torch
from torch import nn

from detectors.errors import ConfigError
from detectors.layers.backbone import Stages
from detectors.layers.batch_norm import initialize_running_stats
from detectors.layers.blocks import BatchNorm
from detectors.layers.darknet import pooled_convs
from detectors.models import YOLOv1, YOLOv2, YOLOv3, YOLOv4, YOLOv5, YOLOv7
from detectors.models.yolo import COCO_ANCHORS, YOLO
from detectors.ops.nms import PostprocessConfig
from detectors.weights.migrations import migrate_preprocessing
from tests.helpers import count_parameters


@pytest.mark.parametrize(
    ("network_class", "class_count", "variant", "options", "expected_count"),
    [
        (YOLOv1, 20, "full", {"batch_norm": False}, 271_703_550),
        (YOLOv1, 20, "full", {}, 271_716_734),
        (YOLOv2, 80, "full", {}, 50_962_889),
        (YOLOv2, 20, "full", {}, 50_655_389),
        (YOLOv2, 20, "tiny", {}, 15_861_773),
        (YOLOv3, 80, "full", {}, 61_949_149),
        (YOLOv3, 80, "spp", {}, 62_998_749),
        (YOLOv3, 80, "tiny", {}, 8_852_366),
        (YOLOv4, 80, "full", {}, 64_363_101),
        (YOLOv4, 80, "tiny", {}, 6_056_606),
        (YOLOv5, 80, "n", {}, 1_872_157),
        (YOLOv5, 80, "s", {}, 7_235_389),
        (YOLOv5, 80, "m", {}, 21_190_557),
        (YOLOv5, 80, "l", {}, 46_563_709),
        (YOLOv5, 80, "x", {}, 86_749_405),
        (YOLOv7, 80, "full", {}, 37_622_682),
        (YOLOv7, 80, "tiny", {}, 6_228_762),
    ],
)
def test_parameter_counts_are_the_published_ones(
    network_class, class_count, variant, options, expected_count
):
    with torch.device("meta"):
        assert count_parameters(network_class(class_count, variant, **options)) == expected_count


def test_fused_yolov7_has_the_published_parameter_count():
    assert count_parameters(YOLOv7(80, "full", auxiliary=True).fuse_for_inference()) == 36_905_341


def randomize_batch_norm(network, images):
    """Return `network` in eval mode, with random BatchNorm weights and the stats of `images`."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.3, 0.6)
            nn.init.uniform_(layer.bias, 0.2, 0.6)
    network.train()(images)
    return network.eval()


@pytest.mark.parametrize(
    ("network_class", "options"),
    [
        (YOLOv1, {"image_size": [128, 192]}),
        (YOLOv2, {"passthrough": True}),
        (YOLOv3, {"upsample": "bilinear"}),
        (YOLOv4, {"drop_block": 0.1}),
        (YOLOv5, {"upsample": "transposed"}),
        (YOLOv7, {}),
        (YOLOv7, {"variant": "full", "auxiliary": True}),
    ],
)
@torch.no_grad()
def test_fusing_preserves_the_outputs(network_class, options):
    uses_sync_batch_norm = not options  # as `trainer.sync_batchnorm` leaves it
    images = torch.rand(2, 3, 128, 192)
    network = randomize_batch_norm(network_class(3, **options), images)
    network = nn.SyncBatchNorm.convert_sync_batchnorm(network) if uses_sync_batch_norm else network
    fused, expected = network.fuse_for_inference(), network(images).logits
    assert not any(isinstance(layer, BatchNorm) for layer in fused.modules())
    assert (expected[0] - expected[1]).abs().max() > 0.01
    torch.testing.assert_close(fused(images).logits, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        fused.fuse_for_inference()(images).logits, expected, atol=2e-4, rtol=0
    )


@torch.no_grad()
def test_initialized_running_stats_make_training_mode_match_eval_mode():
    images = torch.rand(4, 3, 128, 128)
    network = randomize_batch_norm(YOLOv5(3), images / 2)
    expected = network(images).logits
    assert (network.train()(images).logits - expected).abs().max() > 0.1
    randomize_batch_norm(network, images / 2)
    expected = network(images).logits
    initialize_running_stats(network, images)
    torch.testing.assert_close(network.train()(images).logits, expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_drop_block_acts_only_in_training():
    network, images = YOLOv4(3, drop_block=0.3), torch.rand(2, 3, 64, 128)
    assert not network(images).logits.equal(network(images).logits)
    assert network.eval()(images).logits.equal(network(images).logits)


@pytest.mark.parametrize(
    ("build_network", "message"),
    [
        (lambda: YOLOv5(3, "xl"), "variant must be one of n, s, m, l, x; got 'xl'"),
        (lambda: YOLOv5(0), "num_classes"),
        (lambda: YOLOv3(3, anchors=[[[10, 10]]]), "anchors must be 2 equally long lists"),
        (lambda: YOLOv5(3)(torch.zeros(1, 3, 600, 640)), "got 600. Use 576 or 608"),
        (lambda: YOLOv1(3, image_size=128)(torch.zeros(2, 3, 64, 64)), r"only image_size=\[128"),
    ],
)
def test_invalid_arguments_raise_config_error(build_network, message):
    with pytest.raises(ConfigError, match=message):
        build_network()


class Stride64Network(YOLO):
    """A user's network with a top-level parameter and one level at stride 64."""

    name = "stride64"

    def __init__(self):
        super().__init__(2, strides=[64], anchors=COCO_ANCHORS[2:])
        self.input_gain = nn.Parameter(torch.ones(1, 3, 1, 1))
        self.backbone = Stages([pooled_convs([4] * 7)], [4])
        self.neck, self.head = nn.Identity(), self.make_head([4])

    def extract_features(self, images):
        return super().extract_features(images * self.input_gain)


def test_top_level_parameter_is_cast_to_bfloat16_and_anchors_are_not():
    network = Stride64Network().fuse_for_inference(torch.bfloat16)
    assert (network.input_gain.dtype, network.anchors.dtype) == (torch.bfloat16, torch.float32)
    (detections,) = network.detect(torch.rand(1, 3, 64, 64), PostprocessConfig(0))
    assert len(detections.boxes)


def test_padding_is_a_multiple_of_the_largest_stride_also_in_stored_preprocessing():
    network = Stride64Network()
    preprocessing = network.build_preprocessing((640, 640))
    assert preprocessing.compute_letterbox((480, 640)).padded_size == (512, 640)
    assert migrate_preprocessing(replace(preprocessing, trim_to=32), network) == preprocessing
