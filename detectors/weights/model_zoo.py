"""The pretrained weights of each model: published COCO files and ImageNet backbones."""

import re
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from detectors.errors import ConfigError, WeightsError
from detectors.files import get_cache_directory, read_text, translate_write_errors, write_atomically
from detectors.layers.backbone import RESNET18
from detectors.weights.download import fetch_model_zoo_file

_ALEXEYAB_REVISION = "AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f"
_GITHUB_RAW_URL = "https://raw.githubusercontent.com"
_PJREDDIE_URL = "https://data.pjreddie.com/files"
_HANK_AI_URL = "https://github.com/hank-ai/darknet/releases/download/v2.0"
_YOLOV4_URL = "https://github.com/AlexeyAB/darknet/releases/download"
_YOLOV5_URL = "https://github.com/ultralytics/yolov5/releases/download/v7.0"
_YOLOV7_URL = "https://github.com/WongKinYiu/yolov7/releases/download/v0.1"
_YOLOX_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
COCO_NAMES_URLS = [
    f"{_GITHUB_RAW_URL}/{x}/data/coco.names"
    for x in (_ALEXEYAB_REVISION, "pjreddie/darknet/master")
]
CFG_BASE_URLS = [f"{_GITHUB_RAW_URL}/{x}/cfg" for x in (_ALEXEYAB_REVISION, "hank-ai/darknet/v2.0")]
SHA256_BY_FILE_NAME = {
    "ssd300_vgg16_coco-b556d3b4.pth": "b556d3b4",
    "yolov2-tiny.weights": "16f4e870f1aed83f0089cb69bfda6b53cb7b2a4a01721be56eaf5c899dfac45f",
    "yolov2.weights": "d9945162ed6f54ce1a901e3ec537bdba4d572ecae7873087bd730e5a7942df3f",
    "yolov3-tiny.weights": "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",
    "yolov3.weights": "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297",
    "yolov3-spp.weights": "87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f8052f50de327b4",
    "yolov4-tiny.weights": "cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
    "yolov4.weights": "e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
    "yolov5n.pt": "4f180cf23ba0717ada0badd6c685026d73d48f184d00fc159c2641284b2ac0a3",
    "yolov5s.pt": "8b3b748c1e592ddd8868022e8732fde20025197328490623cc16c6f24d0782ee",
    "yolov5m.pt": "61d933360ba5a7733a36764996c800287d973889d875227f5beedd2473a97a56",
    "yolov5l.pt": "2f603b7354c25454d1270663a14d8ddc1eea98e5eebc1d84ce0c6e3150fa155f",
    "yolov5x.pt": "9f27a794fa0308e2606f90565164571d6f0a0ba18a3ce2e5e5d323b71c157859",
}
MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"
RESNET50 = "resnet50.a1_in1k"
# By model and variant, the largest backbone with which the network is at most 1.5 times as slow.
LARGER_BACKBONES = {
    ("yolov1", "full"): RESNET50,
    ("yolov2", "full"): RESNET18,
    ("yolov3", "full"): RESNET50,
    ("yolov3", "spp"): RESNET50,
    ("yolov4", "full"): RESNET50,
    ("yolov5", "m"): RESNET18,
    ("yolov5", "l"): RESNET50,
    ("yolov5", "x"): RESNET50,
    ("yolov7", "full"): RESNET50,
    ("yolov7", "x"): RESNET50,
    ("yolox", "m"): RESNET18,
    ("yolox", "l"): RESNET50,
    ("yolox", "x"): RESNET50,
}
IMAGENET_PRETRAINED_MODELS = "rcnn", "faster_rcnn", "ssd"  # by default


class ModelZooEntry(NamedTuple):
    """A published weights file."""

    file_name: str
    base_urls: tuple[str, ...]  # in the order in which they are tried
    license: str

    @property
    def url(self) -> str:
        """The URL of the file under the first of `base_urls`."""
        return f"{self.base_urls[0]}/{self.file_name}"

    def fetch(
        self, cfg: str | Path | None = None, names: str | Path | None = None
    ) -> dict[str, str | Path | None]:
        """Download the files, except an explicit `cfg` or `names`, as `load_weights` keywords."""
        urls = [f"{base_url}/{self.file_name}" for base_url in self.base_urls]
        weights = fetch_model_zoo_file(urls, SHA256_BY_FILE_NAME.get(self.file_name, ""))
        if weights.suffix == ".weights":
            cfg, names = (
                cfg or _fetch_training_cfg(weights.stem),
                names or fetch_model_zoo_file(COCO_NAMES_URLS),
            )
        return {"weights": weights, "cfg": cfg, "names": names}


def _fetch_training_cfg(name: str) -> Path:
    """Return the cfg that the published weights were trained with.

    YOLOv3-tiny's had the mask 1,2,3 by mistake. The file was corrected later, but the weights were
    never trained again (AlexeyAB/darknet#1341), so with it their small boxes come out too small.
    """
    cfg = fetch_model_zoo_file([f"{base_url}/{name}.cfg" for base_url in CFG_BASE_URLS])
    if name != "yolov3-tiny":
        return cfg
    training_cfg = get_cache_directory() / "weights" / f"{name}-as-trained.cfg"
    text = re.sub(r"mask *= *0,1,2", "mask = 1,2,3", read_text(cfg))
    if not training_cfg.is_file() or read_text(training_cfg) != text:
        with translate_write_errors(training_cfg.parent, "DETECTORS_CACHE"):
            training_cfg.parent.mkdir(parents=True, exist_ok=True)
            with (
                FileLock(training_cfg.with_name(".lock")),
                write_atomically(training_cfg) as temporary_path,
            ):
                temporary_path.write_bytes(text.encode())
    return training_cfg


def _make_darknet_entry(name: str, *base_urls: str) -> ModelZooEntry:
    return ModelZooEntry(
        f"{name}.weights", base_urls, "Darknet's, which puts it in the public domain"
    )


COCO_WEIGHTS = {
    "ssd": {
        "vgg16": ModelZooEntry(
            "ssd300_vgg16_coco-b556d3b4.pth",
            ("https://download.pytorch.org/models",),
            "torchvision's BSD-3-Clause; the terms of its training data may also apply",
        )
    },
    "yolov2": {
        "tiny": _make_darknet_entry("yolov2-tiny", _PJREDDIE_URL, _HANK_AI_URL),
        "full": _make_darknet_entry("yolov2", _PJREDDIE_URL, _HANK_AI_URL),
    },
    "yolov3": {
        "tiny": _make_darknet_entry("yolov3-tiny", _PJREDDIE_URL, _HANK_AI_URL),
        "full": _make_darknet_entry("yolov3", _PJREDDIE_URL, _HANK_AI_URL),
        "spp": _make_darknet_entry("yolov3-spp", _PJREDDIE_URL, "https://pjreddie.com/media/files"),
    },
    "yolov4": {
        "tiny": _make_darknet_entry(
            "yolov4-tiny", f"{_YOLOV4_URL}/darknet_yolo_v4_pre", _HANK_AI_URL
        ),
        "full": _make_darknet_entry(
            "yolov4", f"{_YOLOV4_URL}/darknet_yolo_v3_optimal", _HANK_AI_URL
        ),
    },
    "yolov5": {
        size: ModelZooEntry(f"yolov5{size}.pt", (_YOLOV5_URL,), "AGPL-3.0") for size in "nsmlx"
    },
    "yolov7": {
        variant: ModelZooEntry(f"{name}.pt", (_YOLOV7_URL,), "GPL-3.0")
        for variant, name in {"tiny": "yolov7-tiny", "full": "yolov7", "x": "yolov7x"}.items()
    },
    "yolox": {
        variant: ModelZooEntry(f"yolox_{variant}.pth", (_YOLOX_URL,), "Apache-2.0")
        for variant in ("nano", "tiny", "s", "m", "l", "x")
    },
}


def get_coco_weights(model: str, variant: str) -> ModelZooEntry:
    """Return the published COCO weights of `model` and `variant`, or raise `WeightsError`."""
    if entry := COCO_WEIGHTS.get(model, {}).get(variant):
        return entry
    choices = "; ".join(f"{name} {', '.join(variants)}" for name, variants in COCO_WEIGHTS.items())
    raise WeightsError(
        f"no COCO weights are published for {model} {variant}. Available values of model= and "
        f"model.variant=: {choices}"
    )


def find_license(path: Path) -> str | None:
    """Return the licence of the published weights that have the file name of `path`, if any."""
    entries = (entry for variants in COCO_WEIGHTS.values() for entry in variants.values())
    return next((entry.license for entry in entries if entry.file_name == path.name), None)


def get_imagenet_backbone(model: str, variant: str | None) -> str | None:
    """Return the timm name for `model.backbone`, or None if the default one is pretrained."""
    if model in IMAGENET_PRETRAINED_MODELS:
        return None
    if not any(model == name for name, _ in LARGER_BACKBONES):
        raise ConfigError(
            f"weights=imagenet has no default backbone for {model}; name one with model.backbone="
        )
    return LARGER_BACKBONES.get((model, variant or ""), MOBILENET)
