"""Annotation formats, one module each.

To add a format, subclass `Format` (or `WritableFormat`) in a new module and list it in `FORMATS`.
"""

from detectors.datasets.formats.base import Format, WritableFormat
from detectors.datasets.formats.coco import CocoFormat
from detectors.datasets.formats.create_ml import CreateMLFormat
from detectors.datasets.formats.csv import CsvFormat
from detectors.datasets.formats.cvat import CvatFormat
from detectors.datasets.formats.dota import DotaFormat
from detectors.datasets.formats.huggingface import HuggingFaceFormat
from detectors.datasets.formats.kitti import KittiFormat
from detectors.datasets.formats.label_studio import LabelStudioFormat
from detectors.datasets.formats.labelme import LabelMeFormat
from detectors.datasets.formats.line_list import LineListFormat
from detectors.datasets.formats.mot import MotFormat
from detectors.datasets.formats.supervisely import SuperviselyFormat
from detectors.datasets.formats.via import ViaFormat
from detectors.datasets.formats.visdrone import VisDroneFormat
from detectors.datasets.formats.voc import VocFormat
from detectors.datasets.formats.yolo import YoloFormat

FORMATS: dict[str, Format] = {
    "voc": VocFormat(),
    "coco": CocoFormat(),
    "yolo": YoloFormat(),
    "csv": CsvFormat(),
    "list": LineListFormat(),
    "labelme": LabelMeFormat(),
    "cvat": CvatFormat(),
    "label_studio": LabelStudioFormat(),
    "create_ml": CreateMLFormat(),
    "kitti": KittiFormat(),
    "visdrone": VisDroneFormat(),
    "dota": DotaFormat(),
    "mot": MotFormat(),
    "via": ViaFormat(),
    "huggingface": HuggingFaceFormat(),
    "supervisely": SuperviselyFormat(),
}
WRITERS: dict[str, WritableFormat] = {
    name: annotation_format
    for name, annotation_format in FORMATS.items()
    if isinstance(annotation_format, WritableFormat)
}
