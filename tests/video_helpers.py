"""Generate videos of colored squares, and provide a stub network that detects them."""

import json
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import torch

from detectors import Detector
from detectors.models import DetectionNetwork
from detectors.ops.nms import postprocess_detections
from detectors.preprocessing import Preprocessing
from detectors.weights import TrainedModel

COLORS = {"red": (230, 30, 30), "green": (30, 230, 30), "blue": (30, 30, 230)}


class SquareNetwork(DetectionNetwork):
    """Detect each connected region of a primary color, with its brightness as the score."""

    name = "squares"

    def __init__(self):
        super().__init__(3, variant="only")

    def detect(self, images, selection):
        return [
            self.find_squares(image.permute(1, 2, 0).numpy().astype(int), selection)
            for image in images
        ]

    def find_squares(self, pixels, selection):
        boxes, scores = [np.zeros(4)], [np.zeros(3)]
        for label in range(3):
            mask = 2 * pixels[..., label] - pixels.sum(2) > 40
            _, components, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
            for component, (x, y, width, height, area) in enumerate(stats[1:], 1):
                if area > 12:
                    boxes.append([x, y, x + width, y + height])
                    scores.append(
                        np.eye(3)[label] * pixels[components == component, label].mean() / 256
                    )
        boxes, scores = (torch.tensor(np.array([x])).float() for x in (boxes, scores))
        return postprocess_detections(boxes, scores, selection)[0]


def make_square_detector(names=tuple(COLORS), size=128, **preprocessing):
    model = TrainedModel(
        SquareNetwork(), list(names), Preprocessing((size, size), trim_to=32, **preprocessing)
    )
    return Detector(model, device="cpu", precision=32)


def draw_squares(*squares, width=128, height=64, side=12):
    """Draw `squares`, each (color, x, y), in order on a gray image."""
    pixels = np.full((height, width, 3), 70, np.uint8)
    for color, x, y in squares:
        pixels[y : y + side, max(x, 0) : max(x + side, 0)] = COLORS.get(color, color)
    return pixels


def make_moving_square_frames(count):
    """Return `count` frames; frame n has a red square with its left edge at 2 * (n % 50)."""
    return [draw_squares(("red", 2 * (n % 50), 20)) for n in range(count)]


def write_video(
    path,
    frames,
    codec="h264",
    milliseconds=None,
    format=None,
    audio_seconds=0,
    sample_aspect_ratio=None,
    **options,
):
    """Encode `frames` at 25 fps, or at the timestamps in `milliseconds`."""
    with av.open(str(path), "w", format, options=options) as file:
        stream = file.add_stream(codec, 25, {"g": "10", "b": "400k"})
        context = stream.codec_context
        context.height, context.width, _ = frames[0].shape
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if sample_aspect_ratio:
            context.sample_aspect_ratio = sample_aspect_ratio
        context.time_base = time_base = Fraction(1, 1000 if milliseconds else 25)
        audio_stream = audio_seconds and file.add_stream("aac", 8000, layout="mono")
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if audio_stream:
            silence = np.zeros((1, 8000 * audio_seconds), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            file.mux([*audio_stream.encode(samples), *audio_stream.encode()])
    return path


def set_display_matrix(path, a, b, c, d):
    content = bytearray(path.read_bytes())
    start = content.index(b"tkhd") + 44
    content[start : start + 20] = struct.pack(">5i", *(x << 16 for x in (a, b, 0, c, d)))
    path.write_bytes(content)


def list_packet_spans(path):
    with av.open(str(path)) as file:
        return [(x.pos, x.size) for x in file.demux(video=0) if x.size]


def read_detection_records(directory):
    return list(map(json.loads, (directory / "detections.jsonl").read_text("utf-8").splitlines()))
