"""Detect the format of the file that `weights=` names, and load it."""

import re
from pathlib import Path

from detectors.errors import WeightsError
from detectors.weights.backbone import BACKBONE_ENTRY_KEY, PartialDarknetWeights, PretrainedBackbone
from detectors.weights.checkpoint import DETECTOR_ENTRY_KEY, TrainedModel, deserialize_model
from detectors.weights.download import resolve_existing_file
from detectors.weights.importers.darknet import import_darknet
from detectors.weights.importers.torchvision_ssd import SSD_MARKER_KEY, import_torchvision_ssd
from detectors.weights.importers.yolo_pt import import_yolo_pt
from detectors.weights.importers.yolox import YOLOX_MARKER_KEY, import_yolox
from detectors.weights.safe_pickle import read_torch_file

PathOrURL = str | Path
InitialWeights = TrainedModel | PretrainedBackbone | PartialDarknetWeights


def load_weights(
    weights: PathOrURL, *, cfg: PathOrURL | None = None, names: PathOrURL | None = None
) -> TrainedModel:
    """Load a checkpoint, or a file of an original implementation, as a float32 CPU network.

    `cfg` is for Darknet files, and `names` for Darknet and YOLOX files. By default they are the
    files with the same stem.
    """
    loaded = load_initial_weights(weights, cfg=cfg, names=names)
    if not isinstance(loaded, TrainedModel):
        raise WeightsError(
            f"{weights} contains only a backbone; train a detector from it with weights="
        )
    return loaded


def load_initial_weights(
    weights: PathOrURL, *, cfg: PathOrURL | None = None, names: PathOrURL | None = None
) -> InitialWeights:
    """Load `weights` like `load_weights`, but also accept a file with only a backbone."""
    path = resolve_existing_file(weights, "weights")
    if re.search(r"\.conv\.\d+(\.weights)?$", path.name.lower()):
        return PartialDarknetWeights(path)
    if path.suffix.lower() == ".weights" or (
        cfg and path.suffix.lower() not in (".pt", ".pth", ".ckpt")
    ):
        if not (cfg_path := _resolve_sidecar_file(cfg, path, "cfg")):
            raise WeightsError(f"{path} needs its Darknet network definition; add cfg=FILE.cfg")
        return import_darknet(path, cfg_path, _resolve_sidecar_file(names, path, "names"))
    content = read_torch_file(path)
    state = content.get("model", content) if isinstance(content, dict) else None
    if isinstance(state, dict) and YOLOX_MARKER_KEY in state and not cfg:
        return import_yolox(state, path, _resolve_sidecar_file(names, path, "names"))
    if cfg or names:
        raise WeightsError(
            "cfg= and names= are for Darknet .weights, and names= also for YOLOX .pth; omit them "
            f"for {path}"
        )
    if isinstance(content, dict) and DETECTOR_ENTRY_KEY in content:
        return deserialize_model(content[DETECTOR_ENTRY_KEY], path)
    if isinstance(content, dict) and BACKBONE_ENTRY_KEY in content:
        return PretrainedBackbone.from_entry(content[BACKBONE_ENTRY_KEY], path)
    if isinstance(state, dict) and SSD_MARKER_KEY in state:
        return import_torchvision_ssd(state, path)
    return import_yolo_pt(content, path)


def _resolve_sidecar_file(
    explicit_path: PathOrURL | None, weights: Path, suffix: str
) -> Path | None:
    """Return `explicit_path`, or else the file next to `weights` with `suffix`, if it exists."""
    if explicit_path:
        return resolve_existing_file(explicit_path, suffix)
    return sidecar_path if (sidecar_path := weights.with_suffix(f".{suffix}")).is_file() else None
