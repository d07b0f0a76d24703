"""Multi-stage training: staged Faster R-CNN, and R-CNN."""

import pytest
import torch
from pytorch_lightning import Callback

from detectors import Detector
from detectors.data import DetectionData
from detectors.evaluation.coco import compute_coco_metrics
from detectors.evaluation.evaluator import predict_split
from detectors.models import RCNN, FasterRCNN
from detectors.tasks import FasterRCNNTask, RCNNTask
from detectors.tasks.linear_heads import ClassExamples, HeadSettings
from tests.tasks.test_lightning_trainer import make_trainer


def test_staged_training_changes_one_stage_at_a_time(shapes_directory, tmp_path):
    network, states = FasterRCNN(4, image_size=64, width=32, pooling="pool", pretrained=False), []

    class Snapshots(Callback):
        def on_train_epoch_start(self, *_):
            states.append({key: x.clone() for key, x in network.state_dict().items()})

        on_train_end = on_train_epoch_start

    trainer = make_trainer(
        tmp_path, max_epochs=2, callbacks=[Snapshots()], enable_checkpointing=False
    )
    trainer.fit(
        FasterRCNNTask(network, staged=True, regions_per_image=16),
        DetectionData(shapes_directory, 64),
    )
    first, second = (
        {k.split(".")[0] for k in a if not a[k].equal(b[k])} for a, b in (states[:2], states[1:])
    )
    assert first == {"backbone", "proposal_conv", "proposal_logits", "proposal_deltas"}
    assert second == {"fully_connected", "classifier", "regressor"}


@pytest.mark.parametrize("fine_tune", [True, False])
def test_one_fit_gives_rcnn_svms_that_find_its_training_boxes(
    shapes_directory, tmp_path, fine_tune
):
    network = RCNN(4, proposals=100, warp_size=48)
    before = next(network.parameters()).clone()
    task, data = RCNNTask(network, fine_tune=fine_tune), DetectionData(shapes_directory, 96)
    make_trainer(tmp_path, max_epochs=2, enable_checkpointing=False, num_sanity_val_steps=0).fit(
        task, data
    )
    assert network.has_svms and next(network.parameters()).equal(before) != fine_tune
    split, detector = data.dataset.splits["train"], Detector(task.trained_model())
    assert (
        compute_coco_metrics(
            split,
            data.class_names,
            predict_split(detector.build_predictor(), split, data.class_names),
        ).ap50
        > 0.5
    )


def test_mining_keeps_the_hard_negatives_in_a_pool_of_fixed_size():
    examples = ClassExamples(HeadSettings(max_examples=50), feature_count=2, num_classes=1)

    def add_examples(center, count, iou):
        features = torch.tensor(center) + 0.05 * torch.randn(count, 2)
        examples.add(features, torch.full((count,), iou), features.repeat(1, 2))

    add_examples([1.0, 0], 200, 0.9)
    add_examples([-1.0, 0], 200, 0.0)
    examples.fit_svm()
    add_examples([0.8, 1], 20, 0.0)  # on the positives' side of that first boundary
    add_examples([-1.2, 0], 5000, 0.0)
    assert len(examples.negatives.rows) == len(examples.positives.rows) == 50
    assert (examples.negatives.rows[:, 1] > 0.5).sum() == 20

    svms, regressors = torch.nn.Linear(2, 1), torch.nn.Linear(2, 4)
    examples.fit_linear_heads(0, svms, regressors)
    positive, hard = svms(torch.tensor([[1.0, 0], [0.8, 1]])).sigmoid()
    assert positive > 0.8 and hard < 0.2
    torch.testing.assert_close(
        regressors(torch.tensor([1.0, 0])), torch.tensor([1.0, 0, 1, 0]), atol=0.05, rtol=0
    )


def test_a_class_without_examples_is_never_reported():
    svms, regressors = torch.nn.Linear(2, 1), torch.nn.Linear(2, 4)
    ClassExamples(HeadSettings(), feature_count=2, num_classes=1).fit_linear_heads(
        0, svms, regressors
    )
    assert svms(torch.ones(2)).sigmoid() < 1e-6 and not regressors(torch.ones(2)).any()
