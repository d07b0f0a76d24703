"""Import the state dict of torchvision's `ssd300_vgg16`."""

from pathlib import Path

from torch import Tensor

from detectors.errors import WeightsError
from detectors.files import get_natural_sort_key
from detectors.layers.backbone import Normalize
from detectors.models import SSD
from detectors.models.base import WeightsInfo
from detectors.preprocessing import Preprocessing
from detectors.weights.checkpoint import TrainedModel
from detectors.weights.importers.class_names import get_coco_category_names
from detectors.weights.importers.conv_weights import (
    ConvWeights,
    list_conv_layers,
    load_conv_weights,
)

SSD_MARKER_KEY = "backbone.scale_weight"
SSD_ANCHOR_SIZES = 21, 45, 99, 153, 207, 261, 315
SSD_PIXEL_MEAN, SSD_PIXEL_STD = (0.48235, 0.45882, 0.40784), (1 / 255,) * 3
SSD_COCO_OUTPUT_COUNT = 91  # the background, and COCO's category ids with their gaps


def import_torchvision_ssd(state: dict[str, Tensor], path: Path) -> TrainedModel:
    """Build an `SSD` from torchvision's `state`; `path` is for errors."""
    error_prefix = f"{path} is not torchvision's ssd300_vgg16"

    def list_conv_weights(prefix: str) -> list[ConvWeights]:
        names = {key.rpartition(".")[0] for key in state if key.startswith(prefix)}
        return [
            ConvWeights(name, state[f"{name}.weight"], state[f"{name}.bias"])
            for name in sorted(names, key=get_natural_sort_key)
        ]

    def move_background_last(values: Tensor) -> Tensor:
        return values.unflatten(0, (-1, output_count)).roll(-1, 1).flatten(0, 1)

    try:
        class_heads = list_conv_weights("head.classification_head.")
        output_count = len(class_heads[0].kernel) // 4
        network = SSD(output_count - 1, "vgg16", sizes=SSD_ANCHOR_SIZES, pretrained=False)
        layers = [network.backbone, network.fully_connected, network.extras, network.box_heads]
        conv_weights = [
            *list_conv_weights("backbone.features."),
            *list_conv_weights("backbone.extra."),
            *list_conv_weights("head.regression_head."),
        ]
        conv_weights += [
            ConvWeights(
                x.name,
                move_background_last(x.kernel),
                move_background_last(state[f"{x.name}.bias"]),
            )
            for x in class_heads
        ]
        load_conv_weights(
            list_conv_layers([*layers, network.class_heads]), conv_weights, error_prefix
        )
        network.norm.load_state_dict({"scale": state[SSD_MARKER_KEY]})
    except (LookupError, RuntimeError, AttributeError, TypeError) as error:
        raise WeightsError(f"{error_prefix}: {error!r}") from error
    network.backbone.normalise = Normalize(SSD_PIXEL_MEAN, SSD_PIXEL_STD)
    network.weights_info = WeightsInfo("whole")
    names = [str(label) for label in range(1, output_count)]
    if output_count == SSD_COCO_OUTPUT_COUNT:
        names = get_coco_category_names()
    return TrainedModel(network, names, Preprocessing((300, 300), stretch=True))
