defaults:
  - command
  - detector
  - model: null  # for weights=coco
  - _self_

source: null  # an image, video, directory, glob, camera index or rtsp://camera/stream
confidence: null  # score threshold, such as 0.5, or the thresholds.json that evaluate wrote
classes: null  # report only these classes, by name or index, such as [cat,dog] or [0,2]
iou: null  # IoU threshold of NMS, such as 0.6
agnostic: null  # true: class-agnostic NMS
max_detections: null  # per image or tile, such as 1000
tile: null  # tile size for large images, such as 640; default: as in training
overlap: null  # fraction of a tile that overlaps the next one
track: null  # true: assign a track id to each object in a video, and count the tracks
lines: null  # count crossings, such as {door:[[320,0],[320,480]]}; implies track
zones: null  # count entries and occupancy, such as {shelf:[[0,0],[99,0],[99,99]]}
every: null  # frame stride, such as 5
limit: null  # stop after this many images or frames, such as 100
reconnect: null  # reconnect timeout of a stream in seconds, such as 60
draw: null  # false: write no annotated images or videos, which is faster
font: null
crops: null  # true: also save each detection as a JPEG
labels: null  # also write the detections as annotations: voc, coco, yolo, csv, list, cvat or label_studio
