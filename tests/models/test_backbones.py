import huggingface_hub.constants
import pytest
import timm
import torch

from detectors import models
from detectors.errors import ConfigError, WeightsError
from detectors.layers.backbone import TimmBackbone
from detectors.models import RCNN, SSD, FasterRCNN, YOLOv5
from detectors.ops.nms import PostprocessConfig
from detectors.ops.padding import pad_boxes
from detectors.weights import TrainedModel, load_weights
from detectors.weights.checkpoint import serialize_model
from tests.helpers import count_parameters

NETWORK_CLASS_NAMES = [name for name in models.__all__ if name != "DetectionNetwork"]
MOBILENET = "mobilenetv3_small_100.lamb_in1k"


@pytest.fixture
def offline_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


def test_parameter_and_prior_counts_match_the_publications():
    with torch.device("meta"):
        ssd, faster_rcnn, rcnn = (x(20, "vgg16", pretrained=False) for x in (SSD, FasterRCNN, RCNN))
        assert ssd(torch.empty(1, 3, 300, 300)).priors.shape == (8732, 4)
    assert count_parameters(ssd) == 26_285_486
    assert count_parameters(faster_rcnn) == 137_078_239
    assert count_parameters(rcnn) == 134_260_544 + 4097 * (21 + 20 + 4 * 20)
    with torch.no_grad():
        assert len(SSD(20, pretrained=False)(torch.rand(1, 3, 300, 300)).priors) == 8732
        assert (
            len(
                FasterRCNN(20, pretrained=False)
                .generate_proposals(torch.rand(1, 3, 640, 640))
                .anchors
            )
            == 14400
        )


def test_default_boxes_and_anchors_follow_the_image_size():
    assert SSD(3, image_size=600, pretrained=False).arguments["sizes"][:2] == [60, 120]
    assert FasterRCNN(3, image_size=320, pretrained=False).arguments["sizes"] == [64, 128, 256]


@pytest.mark.parametrize("network_class", [SSD, FasterRCNN])
@pytest.mark.parametrize("size", [(32, 32), (75, 211)])
def test_any_size_gives_boxes_within_the_image(network_class, size):
    network = network_class(3, image_size=size, pretrained=False).fuse_for_inference()
    (detections,) = network.detect(torch.rand(1, 3, *size), PostprocessConfig(0.01))
    assert (
        len(detections.boxes)
        and (detections.boxes >= 0).all()
        and (detections.boxes[:, 3] <= size[0]).all()
    )


def test_rcnn_gives_an_empty_result_without_proposals():
    network = RCNN(3, pretrained=False).fuse_for_inference()
    blank = torch.full((1, 3, 64, 64), 114, dtype=torch.uint8)
    assert not network.generate_proposals(blank).valid.any()
    assert network.detect(blank, PostprocessConfig(0))[0].boxes.shape == (0, 4)


@pytest.mark.parametrize("name", NETWORK_CLASS_NAMES)
def test_a_checkpoint_with_a_timm_backbone_loads_offline(name, tmp_path, request):
    options = {"image_size": 64} if name == "YOLOv1" else {}
    network = getattr(models, name)(2, backbone=MOBILENET, **options).eval()
    assert network.weights_info.pretrained_scope == "backbone"
    model = TrainedModel(network, ["a", "b"], network.build_preprocessing((64, 64)))
    torch.save({"detector": serialize_model(model)}, tmp_path / "a.ckpt")
    request.getfixturevalue("offline_hub")
    images, loaded = torch.rand(1, 3, 64, 64), load_weights(tmp_path / "a.ckpt").network.eval()
    (expected,), (detections,) = (x.detect(images, PostprocessConfig(0)) for x in (network, loaded))
    assert len(detections.boxes) and detections.boxes.equal(expected.boxes)


@torch.no_grad()
def test_timm_backbone_uses_its_pretrained_normalization():
    backbone = TimmBackbone("tf_mobilenetv3_small_100.in1k", [32], pretrained=False).eval()
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(backbone.normalise(images), 2 * images - 1)
    assert backbone(images)[0].equal(backbone.body(backbone.normalise(images))[0])


@pytest.mark.parametrize(
    ("name", "keeps_batch_norm"),
    [("resnet18", False), ("mobilenetv4_conv_small", False), (MOBILENET, False), ("dla34", True)],
)
@torch.no_grad()
def test_fusing_a_backbone_preserves_its_features(name, keeps_batch_norm):
    backbone, images = TimmBackbone(name, [16, 32], pretrained=False), torch.rand(2, 3, 64, 64)
    for layer in backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.5, 1), layer.running_mean.normal_(std=0.1)
    expected = backbone.eval()(images)
    backbone.fuse_inplace()
    assert any(isinstance(x, torch.nn.BatchNorm2d) for x in backbone.modules()) == keeps_batch_norm
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_vgg16_variant_computes_imagenets_features():
    images, network = torch.rand(1, 3, 224, 224), RCNN(2, "vgg16", context=0).eval()
    reference = timm.create_model("vgg16.tv_in1k", pretrained=True, num_classes=0).eval()
    full_image_box = pad_boxes([torch.tensor([[0.0, 0, 224, 224]])]).boxes
    expected = reference(network.backbone.normalise(images))
    torch.testing.assert_close(
        network.extract_region_features(images, full_image_box), expected, atol=1e-3, rtol=0
    )


def test_offline_error_suggests_pretrained_false(offline_hub):
    with pytest.raises(WeightsError, match=r"offline.*model\.pretrained=false"):
        SSD(3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet19", "not a timm model"),
        ("vit_tiny_patch16_224", r"strides \[16\], but .* \[8, 16, 32\]"),
    ],
)
def test_unsupported_backbone_raises_config_error(name, message):
    with pytest.raises(ConfigError, match=message):
        YOLOv5(3, backbone=name, pretrained=False)
