"""The networks: plain `nn.Module`s without any training logic."""

from detectors.models.base import DetectionNetwork
from detectors.models.faster_rcnn import FasterRCNN
from detectors.models.rcnn import RCNN
from detectors.models.ssd import SSD
from detectors.models.yolov1 import YOLOv1
from detectors.models.yolov2 import YOLOv2
from detectors.models.yolov3 import YOLOv3
from detectors.models.yolov4 import YOLOv4
from detectors.models.yolov5 import YOLOv5
from detectors.models.yolov7 import YOLOv7
from detectors.models.yolox import YOLOX

__all__ = [
    "RCNN",
    "SSD",
    "YOLOX",
    "DetectionNetwork",
    "FasterRCNN",
    "YOLOv1",
    "YOLOv2",
    "YOLOv3",
    "YOLOv4",
    "YOLOv5",
    "YOLOv7",
]
