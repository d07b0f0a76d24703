"""One LightningModule per detector, holding its target assignment and its loss."""

from detectors.tasks.base import DetectionTask
from detectors.tasks.faster_rcnn import FasterRCNNTask
from detectors.tasks.rcnn import RCNNTask
from detectors.tasks.recipe import Recipe
from detectors.tasks.ssd import SSDTask
from detectors.tasks.yolov1 import YOLOv1Task
from detectors.tasks.yolov2 import YOLOv2Task
from detectors.tasks.yolov3 import YOLOv3Task
from detectors.tasks.yolov4 import YOLOv4Task
from detectors.tasks.yolov5 import YOLOv5Task
from detectors.tasks.yolov7 import YOLOv7Task
from detectors.tasks.yolox import YOLOXTask

__all__ = [
    "DetectionTask",
    "FasterRCNNTask",
    "RCNNTask",
    "Recipe",
    "SSDTask",
    "YOLOXTask",
    "YOLOv1Task",
    "YOLOv2Task",
    "YOLOv3Task",
    "YOLOv4Task",
    "YOLOv5Task",
    "YOLOv7Task",
]
