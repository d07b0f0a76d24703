"""Load checkpoints of this package and the weight files of the original implementations."""

from typing import TYPE_CHECKING

from detectors.lazy_exports import build_lazy_getattr

if TYPE_CHECKING:
    from detectors.weights.checkpoint import TrainedModel
    from detectors.weights.load import load_weights
    from detectors.weights.transfer import transfer_weights

__all__ = ["TrainedModel", "load_weights", "transfer_weights"]
# Imported lazily, since an exported model uses `download` and `migrations` without torch.
__getattr__ = build_lazy_getattr(
    __name__, {"TrainedModel": "checkpoint", "load_weights": "load", "transfer_weights": "transfer"}
)
