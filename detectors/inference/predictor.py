"""`Predictor`: a backend with its pre- and post-processing, batching and tiling."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from detectors.errors import DataError
from detectors.inference.result import Result
from detectors.inference.thresholds import (
    DISABLED_CLASS_THRESHOLD,
    filter_by_thresholds,
    override_class_thresholds,
)
from detectors.io.frame import ErrorCallback, Frame
from detectors.io.image import read_image
from detectors.ops.nms import EVAL_POSTPROCESS, PostprocessConfig
from detectors.ops.tiling import (
    DEFAULT_TILE_OVERLAP,
    MIN_FRAGMENT_SCORE_RATIO,
    compute_tile_windows,
)
from detectors.prefetch import map_with_thread_budget, prefetch_map
from detectors.preprocessing import LetterboxTransform, Pixels, Preprocessing, pad_and_stack_arrays
from detectors.structures import Detections

if TYPE_CHECKING:
    import torch

    from detectors.inference.backends import OutputCallback
    from detectors.weights import TrainedModel


DEFAULT_BATCH_SIZE, DEFAULT_CUDA_BATCH_SIZE = 8, 32
INFERENCE_WORKER_COUNT = 2
MAX_CACHED_PIXELS = 16_000_000  # a larger image is released after resizing, and reread for drawing
Item = TypeVar("Item")


class ResizedImage(NamedTuple):
    """An image after resizing and before padding."""

    pixels: Pixels
    letterbox: LetterboxTransform


class ImageDetections(NamedTuple):
    """The detections of one image, in its original pixels."""

    detections: Detections
    cutoff: float  # see `Result.cutoff`


@dataclass(frozen=True)
class Predictor:
    """Maps frames to results. Evaluation, export, validation and prediction jobs all use one.

    Attributes:
        detect: The backend. It takes padded uint8 images [B, 3, H, W] as a tensor or an array,
            and returns detections on the CPU in their pixels; an export returns them as arrays.
        nms_iou: The network's default NMS threshold, for merging tiles.
        overlap: The fraction of a tile that overlaps the next one, if `preprocessing.tile` is set.
        is_thread_safe: Whether `detect` runs on the CPU and allows concurrent calls.
        prefetch: Whether frames are decoded and resized in background threads.
    """

    detect: Callable[[Any, PostprocessConfig], list[Detections]]
    preprocessing: Preprocessing
    class_names: Sequence[str]
    nms_iou: float | None
    batch_size: int = DEFAULT_BATCH_SIZE
    overlap: float = DEFAULT_TILE_OVERLAP
    is_thread_safe: bool = False
    prefetch: bool = True

    @classmethod
    def from_model(
        cls,
        model: TrainedModel,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        replay: bool = False,
        on_output: OutputCallback | None = None,
    ) -> Self:
        """Build a predictor on one fused copy of `model.network`. See `build_backend`.

        `dtype` defaults to float32.
        """
        import torch

        from detectors.inference.backends import build_backend, supports_concurrent_calls

        device, dtype = torch.device(device), dtype or torch.float32
        _, detect = build_backend(model.network, device, dtype, replay=replay, on_output=on_output)
        return cls(
            lambda images, config: detect(torch.as_tensor(images, device=device), config),
            model.preprocessing,
            model.class_names,
            model.network.nms_iou,
            batch_size=DEFAULT_CUDA_BATCH_SIZE if device.type == "cuda" else DEFAULT_BATCH_SIZE,
            is_thread_safe=device.type == "cpu" and supports_concurrent_calls(model.network),
        )

    def run(
        self, frames: Iterable[Frame], config: PostprocessConfig, on_error: ErrorCallback
    ) -> Iterator[Result]:
        """Yield a result for each frame, in order. Decoding errors are passed to `on_error`."""

        def try_load_frame(frame: Frame) -> tuple[Frame, ResizedImage] | None:
            try:
                return self._load_frame(frame)
            except DataError as error:
                on_error(error)
                return None

        def predict_frames(batch: list[tuple[Frame, ResizedImage]]) -> list[Result]:
            outputs = self._predict_batch([image for _, image in batch], config)
            return [
                self._build_result(frame, image, output)
                for (frame, image), output in zip(batch, outputs, strict=True)
            ]

        if tile_size := self.preprocessing.tile:  # no prefetching: these images are large
            for frame, image in filter(None, map(try_load_frame, frames)):
                yield self._predict_tiled(frame, image, tile_size, config)
            return
        loaded_frames = filter(
            None,
            prefetch_map(try_load_frame, frames, self.batch_size)
            if self.prefetch
            else map(try_load_frame, frames),
        )
        # Intra-op threads stall whenever a decoder preempts one of them. Two small batches that
        # run concurrently keep every core busy.
        worker_batch_size = self.batch_size // (2 * INFERENCE_WORKER_COUNT)
        if self.is_thread_safe and worker_batch_size and _can_divide_threads():
            batches = _iter_batches(loaded_frames, worker_batch_size)
            results = map_with_thread_budget(predict_frames, batches, INFERENCE_WORKER_COUNT)
        else:
            results = map(predict_frames, _iter_batches(loaded_frames, self.batch_size))
        yield from chain.from_iterable(results)

    def _load_frame(self, frame: Frame) -> tuple[Frame, ResizedImage]:
        """Decode `frame` unless it has pixels, and resize it."""
        if (pixels := frame.pixels) is None:
            assert isinstance(frame.source, Path)
            pixels = read_image(frame.source, value_range=self.preprocessing.value_range)
            if self.preprocessing.tile or pixels[..., 0].size <= MAX_CACHED_PIXELS:
                frame = frame._replace(pixels=pixels)
        return frame, self._resize_image(pixels)

    def _resize_image(self, pixels: Pixels) -> ResizedImage:
        letterbox = self.preprocessing.compute_letterbox((pixels.shape[0], pixels.shape[1]))
        return ResizedImage(letterbox.resize(pixels), letterbox)

    def _predict_tiled(
        self, frame: Frame, full_image: ResizedImage, tile_size: int, config: PostprocessConfig
    ) -> Result:
        """Detect on `full_image` and on each tile of `frame`, and merge the detections."""
        from detectors.ops.tile_merging import merge_tiles  # imports torch

        assert frame.pixels is not None
        thresholds = config.class_confidences or [config.confidence] * len(self.class_names)
        tile_config = override_class_thresholds(
            [_compute_tile_threshold(threshold) for threshold in thresholds], config
        )
        windows = compute_tile_windows(full_image.letterbox.original_size, tile_size, self.overlap)
        tiles = (self._resize_image(frame.pixels[y1:y2, x1:x2]) for x1, y1, x2, y2 in windows[1:])
        outputs = self._predict_batch([full_image], tile_config)
        for batch in _iter_batches(tiles, self.batch_size):
            outputs += self._predict_batch(batch, tile_config)
        window_detections, cutoffs = zip(*outputs, strict=True)
        iou = config.resolve_iou_threshold(self.nms_iou)
        merged = merge_tiles(window_detections, windows, iou, agnostic=config.agnostic)
        output = ImageDetections(merged, max(cutoffs) / MIN_FRAGMENT_SCORE_RATIO)
        return filter_by_thresholds(self._build_result(frame, full_image, output), thresholds)

    def _predict_batch(
        self, batch: Sequence[ResizedImage], config: PostprocessConfig
    ) -> list[ImageDetections]:
        """Detect on `batch`, with one forward pass for each padded size.

        No image is padded to the size of another, so no result depends on the rest of the batch.
        """
        indices_by_size = defaultdict(list)
        for index, image in enumerate(batch):
            indices_by_size[image.letterbox.padded_size].append(index)
        outputs = {}
        for indices in indices_by_size.values():
            images, letterboxes = zip(*(batch[index] for index in indices), strict=True)
            predicted = self.detect(pad_and_stack_arrays(images, letterboxes), config)
            for index, letterbox, detections in zip(indices, letterboxes, predicted, strict=True):
                is_capped = len(detections.scores) >= config.max_detections
                cutoff = float(detections.scores[-1]) if is_capped else 0
                outputs[index] = ImageDetections(letterbox.restore_detections(detections), cutoff)
        return [outputs[index] for index in range(len(batch))]

    def _build_result(self, frame: Frame, image: ResizedImage, output: ImageDetections) -> Result:
        height, width = image.letterbox.original_size
        return Result(
            *output.detections,
            width=width,
            height=height,
            class_names=self.class_names,
            source=frame.source,
            frame=frame.number,
            time=frame.time,
            frame_rate=frame.fps,
            live=frame.live,
            cutoff=output.cutoff,
            cached_pixels=frame.pixels,
            value_range=self.preprocessing.value_range,
        )


def _can_divide_threads() -> bool:
    """Return whether each inference worker gets the same number of PyTorch's threads."""
    import torch

    return torch.get_num_threads() % INFERENCE_WORKER_COUNT == 0


def _iter_batches(items: Iterator[Item], batch_size: int) -> Iterator[list[Item]]:
    while batch := list(islice(items, batch_size)):
        yield batch


def _compute_tile_threshold(threshold: float) -> float:
    """Lower `threshold` for tiles, since a fragment of an object scores less than the object."""
    if threshold == DISABLED_CLASS_THRESHOLD or threshold <= EVAL_POSTPROCESS.confidence:
        return threshold
    return max(threshold * MIN_FRAGMENT_SCORE_RATIO, EVAL_POSTPROCESS.confidence)
