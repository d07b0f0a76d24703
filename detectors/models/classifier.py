"""A detector's backbone as an image classifier, for pre-training."""

import torch
from torch import Tensor, nn

from detectors.models.base import DetectionNetwork


class Classifier(DetectionNetwork):
    """The backbone of `detector`, global average pooling and a linear layer: logits [B, C]."""

    name = "classifier"

    def __init__(self, detector: DetectionNetwork, num_classes: int) -> None:
        arguments = {key: detector.arguments[key] for key in ("variant", "backbone")}
        super().__init__(num_classes, model=detector.name, **arguments)
        self.backbone = detector.backbone
        self.update_weights_info(pretrained_scope=detector.weights_info.pretrained_scope)
        self.output = nn.Linear(self.backbone.channels[-1], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.backbone(images)[-1].mean((2, 3)))

    def class_rows(self) -> dict[str, Tensor]:
        return {"output": torch.arange(self.num_classes)}
