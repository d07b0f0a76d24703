"""The task that pretrains a backbone on images with one class each."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from detectors.data.collate import SampleBatch
from detectors.models.classifier import Classifier
from detectors.ops.padding import masked_mean
from detectors.structures import Batch, Targets
from detectors.tasks.base import DetectionTask, LossDict
from detectors.weights.backbone import BACKBONE_ENTRY_KEY, serialize_backbone


class ClassifierTask(DetectionTask[Classifier]):
    """Cross-entropy on the label of each image's one box; see `read_classification_dataset`."""

    def assign(self, output: Tensor, targets: Targets) -> Targets:
        return targets

    def loss(self, output: Tensor, targets: Targets, matches: Targets) -> LossDict:
        losses = F.cross_entropy(output.float(), targets.labels[:, 0], reduction="none")
        return {"classes": masked_mean(losses, targets.valid[:, 0])}

    def statistics(self, output: Tensor, matches: Targets) -> LossDict:
        correct = output.argmax(1) == matches.labels[:, 0]
        return {"accuracy": masked_mean(correct.float(), matches.valid[:, 0])}

    def build_predictor(self) -> Classifier:
        network = self.ema_network.fuse_for_inference(self.prediction_dtype)
        network.register_forward_hook(lambda _, __, output: self.store_raw_output(output))
        return network

    def predict_batch(self, predictor: Classifier, batch: Batch | SampleBatch) -> list[bool]:
        logits = predictor.compute_raw_output(batch.images)
        return (logits.argmax(1) == batch.targets.labels[:, 0]).tolist()

    def compute_metrics(self, validation_outputs: dict[int, bool]) -> dict[str, float]:
        return {"accuracy": sum(validation_outputs.values()) / max(len(validation_outputs), 1)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["start"] = self.network.weights_info.pretrained_scope
        checkpoint[BACKBONE_ENTRY_KEY] = serialize_backbone(self.ema_network)
