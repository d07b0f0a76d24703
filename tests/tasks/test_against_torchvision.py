"""SSD and Faster R-CNN, against torchvision's reference implementations."""

import pytest
import torch
from torchvision.models.detection import roi_heads, rpn, ssd300_vgg16

from detectors.models import FasterRCNN
from detectors.ops.nms import PostprocessConfig
from detectors.ops.padding import batched_gather, sanitize_padding
from detectors.tasks import FasterRCNNTask, SSDTask
from detectors.weights import load_weights
from tests.helpers import make_random_targets


@pytest.fixture(scope="module")
def ssd_pair(tmp_path_factory):
    torch.manual_seed(0)
    reference = ssd300_vgg16(num_classes=4, weights_backbone=None)
    with torch.no_grad():
        reference.backbone.features[0].weight /= 40  # its input is in 0..255
        reference.backbone.scale_weight.uniform_(10, 30)
    path = tmp_path_factory.mktemp("ssd") / "ssd.pth"
    torch.save(reference.state_dict(), path)
    return load_weights(path), reference


@torch.no_grad()
def test_imported_ssd_gives_torchvisions_detections(ssd_pair):
    (model, reference), images = ssd_pair, torch.rand(1, 3, 300, 300)
    assert model.preprocessing.stretch and model.class_names == ["1", "2", "3"]
    (expected,) = reference.eval()(images)
    (actual,) = model.network.fuse_for_inference().detect(
        images, PostprocessConfig(0.01, max_detections=50, multi_label=True)
    )
    assert actual.labels.equal(expected["labels"][:50] - 1)
    torch.testing.assert_close(actual.scores, expected["scores"][:50], atol=1e-5, rtol=0)
    torch.testing.assert_close(actual.boxes, expected["boxes"][:50], atol=1e-2, rtol=0)


@torch.no_grad()
def test_ssd_losses_equal_torchvisions(ssd_pair):
    (model, reference), images = ssd_pair, torch.rand(2, 3, 300, 300)
    targets = make_random_targets([9, 2], (300, 300), min_size=40)
    target_dicts = [{"boxes": b[v], "labels": x[v] + 1} for b, x, v in zip(*targets, strict=True)]
    expected = reference.train()(list(images), target_dicts)
    losses, _ = SSDTask(model.network).run_train_step(images, targets)
    assert losses["box"].item() == pytest.approx(expected["bbox_regression"].item(), rel=1e-4)
    assert losses["classes"].item() == pytest.approx(expected["classification"].item(), rel=1e-4)


@torch.no_grad()
def test_faster_rcnn_losses_equal_torchvisions_on_the_same_samples():
    # Integer anchors and boxes, or rounding would decide torchvision's ties for the best.
    network = FasterRCNN(3, image_size=160, ratios=[0.25, 1, 4], pretrained=False)
    for parameter in torch.nn.ModuleList(network.get_output_layers()).parameters():
        parameter.normal_(std=0.01)
    # anchors_per_image covers every anchor, so the RPN's sample is not random.
    task = FasterRCNNTask(network, anchors_per_image=900, regions_per_image=32)
    targets = sanitize_padding(make_random_targets([5, 2], (160, 160)))
    targets.boxes.round_()
    rpn_output = task(torch.rand(2, 3, 160, 160))
    matches = task.assign(rpn_output, targets)
    output = task.forward_roi_head(rpn_output, matches)
    losses = {name: loss.item() for name, loss in task.loss(output, targets, matches).items()}

    head = rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 900, 0.5, {}, {}, 0.7)
    target_dicts = [{"boxes": boxes[valid]} for boxes, _, valid in zip(*targets, strict=True)]
    labels, matched = head.assign_targets_to_anchors([rpn_output.anchors] * 2, target_dicts)
    target_deltas = head.box_coder.encode(matched, [rpn_output.anchors] * 2)
    objectness = rpn_output.logits[..., 0] - rpn_output.logits[..., 1]
    expected = head.compute_loss(objectness, rpn_output.deltas.flatten(0, 1), labels, target_deltas)
    assert [losses["objectness"], losses["proposal"]] == pytest.approx(
        torch.stack(expected).tolist(), rel=1e-4
    )

    regions = matches.regions
    assert (regions.positive | regions.negative).all() and regions.positive.any()
    labels = (batched_gather(targets.labels, regions.gt_index) + 1) * regions.positive
    coder = roi_heads.det_utils.BoxCoder((10, 10, 5, 5))
    target_deltas = coder.encode(
        list(batched_gather(targets.boxes, regions.gt_index)), list(output.regions)
    )
    logits, deltas = (x.roll(1, 2).flatten(0, 1) for x in (output.logits, output.deltas))
    expected = roi_heads.fastrcnn_loss(logits, deltas.flatten(1), list(labels), target_deltas)
    assert [losses["classes"], losses["box"]] == pytest.approx(
        torch.stack(expected).tolist(), rel=1e-4
    )
