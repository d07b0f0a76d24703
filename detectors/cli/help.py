"""`--help`: one screen of each command's common config keys. It imports nothing, to start fast."""

HelpRows = dict[str, str]  # an example override, and the description of its key

_DATASET_ROWS: HelpRows = {
    "dataset.root=my_photos": "Dataset directory. Default: a generated demo dataset"
}
_DEVICE_ROWS: HelpRows = {"device=cpu": "Or cuda:1, mps. Default: a CUDA GPU if available"}
_OUTPUT_ROWS: HelpRows = {"output=runs/mine": "Output directory. Default: a new one under runs/"}
_CLASS_ROWS: HelpRows = {
    "dataset.keep=[cat,dog]": "Use only these classes",
    "dataset.rename={kitty:cat}": "Rename or merge classes",
}
_MODEL_ROWS: HelpRows = {
    "model=yolov5": "Or yolov1 to yolov4, yolov7, yolox, ssd, faster_rcnn, rcnn",
    "model.variant=s": "Model size. Default: the smallest",
}
_WEIGHTS_ROWS: HelpRows = {
    "weights=runs/mine/best.ckpt": "A checkpoint, an official .pt or Darknet .weights"
}
_IMAGE_SIZE_ROWS: HelpRows = {"image_size=640": "Network input size. Default: as in training"}
_TILE_ROWS: HelpRows = {"tile=640": "Tile size for large images. Default: as in training"}
HELP_ROWS_BY_COMMAND: dict[str, HelpRows] = {
    "train": {
        **_DATASET_ROWS,
        **_CLASS_ROWS,
        **_MODEL_ROWS,
        "weights=coco": "Initial weights: coco, imagenet or a file. Default: from scratch",
        "epochs=30": "Default: 50 for 1,000 images, scaled with the dataset size",
        "image_size=416": "Network input size. Default: selected from the dataset",
        "tile=640": "Train on crops of this size, for small objects in large images",
        "batch_size=16": "Images per step and device. Default: 8, or more on a GPU",
        "augmentation=basic": "Or none, mosaic (default), strong",
        "optimizer.lr=1e-3": "Learning rate",
        "freeze=backbone": "Layers to freeze",
        "patience=10": "Stop early after this many validations without a higher mAP",
        "seed=1": "Random seed. Default: 0",
        **_DEVICE_ROWS,
        "trainer.devices=2": "Number of GPUs",
        **_OUTPUT_ROWS,
        "resume=runs/mine/last.ckpt": "Resume a stopped run, or extend one with a higher epochs=",
    },
    "predict": {
        **_WEIGHTS_ROWS,
        "source=holiday.mp4": "An image, video, directory, glob, camera index or rtsp:// URL",
        "confidence=0.5": "Score threshold, or the thresholds.json that evaluate wrote",
        "classes=[cat,dog]": "Report only these classes",
        "iou=0.6": "IoU threshold of NMS",
        "agnostic=true": "Class-agnostic NMS",
        "max_detections=1000": "Per image. Default: 300",
        **_IMAGE_SIZE_ROWS,
        **_TILE_ROWS,
        "track=true": "Track objects through a video, and count them",
        "lines={a:[[9,0],[9,99]]}": "Count crossings of these lines, or entries into zones={...}",
        "every=5": "Frame stride: process every fifth frame",
        "limit=100": "Stop after this many images or frames",
        "draw=false": "Write only detections.jsonl, which is faster",
        "crops=true": "Also save each detection as a cropped image",
        "labels=yolo": "Also write the detections as annotations: yolo, coco, voc, csv",
        **_DEVICE_ROWS,
        **_OUTPUT_ROWS,
    },
    "evaluate": {
        **_WEIGHTS_ROWS,
        **_DATASET_ROWS,
        "split=test": "Or train, val, all. Default: the images held out from training",
        "results=results.json": "Instead of weights: a COCO results file, or predict's output",
        "confidence=0.5": "Score threshold. Default: near zero, as mAP requires",
        "min_precision=0.9": "Or min_recall: select thresholds for it. Default: best F1",
        "max_detections=300": "Per image. Default: 100, or more for crowded images",
        **_IMAGE_SIZE_ROWS,
        **_TILE_ROWS,
        **_DEVICE_ROWS,
        **_OUTPUT_ROWS,
    },
    "export": {
        **_WEIGHTS_ROWS,
        "format=openvino": "Or onnx (default), ncnn, torch",
        "precision=int8": "Or 32 (default), 16. int8 needs calibration images",
        "dataset.root=my_photos": (
            "Calibration images; if annotated, mAP is printed before and after"
        ),
        "nms=false": "A static graph without NMS, as OpenCV and TensorRT require",
        **_IMAGE_SIZE_ROWS,
        "batch_size=4": "Static batch size. Default: dynamic, or 1 with nms=false",
        "opset=17": "ONNX opset version",
        "confidence=0.5": "Score threshold of the exported NMS, or a thresholds.json",
        "max_detections=100": "Maximum detections per image of the exported NMS",
        **_OUTPUT_ROWS,
    },
    "serve": {
        **_WEIGHTS_ROWS,
        "port=8080": "Default: 8000",
        "host=0.0.0.0": "Accept other machines, without authentication. Default: 127.0.0.1",
        "confidence=0.5": "Default score threshold, or the thresholds.json that evaluate wrote",
        "queue_size=16": "Open requests, above which the status is 503. Default: 64",
        "max_body_mb=100": "Request size limit. Default: 32",
        "max_megapixels=100": "Image size limit. Default: 64",
        **_IMAGE_SIZE_ROWS,
        **_DEVICE_ROWS,
    },
    "compare": {
        "runs=runs/sweep": "A directory that contains training runs",
        "split=test": "The split whose metrics are compared. Default: val",
        "source=photo.jpg": "The image for measuring latency. Default: a generated one",
        **_DEVICE_ROWS,
        **_OUTPUT_ROWS,
    },
    "inspect": {
        **_DATASET_ROWS,
        **_CLASS_ROWS,
        "dataset=voc": "Annotation format: voc, coco, yolo, csv, ... Default: detected",
        "samples=48": "Number of images to draw with their annotations",
        "image_size=640": "Input size for box statistics and augmented samples",
        "augmentation=strong": "Augmentation to preview: none, basic, mosaic or strong",
        **_OUTPUT_ROWS,
    },
    "convert": {
        "dataset.root=[old,new]": "A dataset directory, or several to merge",
        **_CLASS_ROWS,
        "to=coco": "Annotation format to write: coco, voc, yolo, csv or list",
        **_OUTPUT_ROWS,
    },
    "audit": {
        **_WEIGHTS_ROWS,
        **_DATASET_ROWS,
        "split=val": "Or train, test. Default: all images",
        "samples=300": "Number of suspected errors in the report",
        **_TILE_ROWS,
        **_DEVICE_ROWS,
        **_OUTPUT_ROWS,
    },
    "explain": {
        **_DATASET_ROWS,
        **_MODEL_ROWS,
        "weights=runs/mine/best.ckpt": "Trained weights. Default: the initial weights of train",
        **_IMAGE_SIZE_ROWS,
        "samples=12": "Number of images to draw",
        **_OUTPUT_ROWS,
    },
    "anchors": {
        **_DATASET_ROWS,
        "model=yolov3": "Or yolov2, yolov4, yolov5, yolov7",
        "count=12": "Number of anchors. Default: as many as the model has",
        **_IMAGE_SIZE_ROWS,
        **_OUTPUT_ROWS,
    },
    "pretrain": {
        "dataset.root=my_classes": "A directory with one subdirectory of images per class",
        "model=yolov3": "The model whose backbone is trained. Default: yolov2",
        "model.variant=full": "Model size. Default: the smallest",
        "epochs=50": "Default: 30",
        "image_size=128": "Side length that images are resized to. Default: 224",
        "batch_size=64": "Images per step and device. Default: 32",
        **_DEVICE_ROWS,
        **_OUTPUT_ROWS,
    },
}


def format_help(command: str, summary: str) -> str:
    """Return the `--help` text of `command`, headed by its one-line `summary`."""
    rows = HELP_ROWS_BY_COMMAND[command]
    width = max(map(len, rows)) + 2
    lines = "\n".join(f"  {example:<{width}}{description}" for example, description in rows.items())
    return (
        f"{summary}.\n\nUsage: detectors {command} [key=value ...]\n\n{lines}\n\n"
        f"To print all config keys and their values: detectors {command} --cfg job\n"
        "With -m, comma-separated values define a sweep, with one job per combination."
    )
