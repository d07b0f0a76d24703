"""Multi-object tracking with ByteTrack (Zhang et al. 2022).

Departures from the paper: the motion model uses the frames' timestamps; a last stage matches by
distance, for objects that move further than their size between frames; and a track can match a
detection of another class at a high IoU, since detectors confuse similar classes.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from detectors.errors import ConfigError
from detectors.inference.result import Result
from detectors.inference.thresholds import (
    DISABLED_CLASS_THRESHOLD,
    Confidence,
    filter_by_thresholds,
    is_above_threshold,
    read_confidence,
    resolve_class_thresholds,
)
from detectors.io.frame import DEFAULT_FPS
from detectors.ops.boxes import compute_iou_and_ioa
from detectors.ops.nms import PostprocessConfig
from detectors.structures import Size

UNCONFIRMED_ID = -1
LOW_SCORE_THRESHOLD = 0.1  # detections from here up to the user's threshold only extend tracks
MIN_IOU, MIN_LOW_SCORE_IOU, CLASS_MISMATCH_PENALTY = 0.2, 0.5, 0.4
OCCLUDED_TRACK_WEIGHT = 0.7  # a detection more likely belongs to the occluder than to the occluded
GATING_STD_COUNT, MAX_SIZE_RATIO = 3.0, 1.5
MAX_VISIBLE_SIDE_RATIO, MAX_TRUNCATED_SIDE_RATIO = 1.2, 4.0
MAX_RELATIVE_DISPLACEMENT = 3.0  # between frames, in multiples of the box size
# A side that is shorter than predicted by the threshold is occluded, and shrinks only at the rate.
OCCLUSION_SHRINK_THRESHOLD, OCCLUSION_SHRINK_RATE = 0.12, 0.02
MAX_AGE_SECONDS, MAX_AGE_FRAMES = 1.5, 3  # an unmatched track is deleted once both have passed
HIGH_SCORE_THRESHOLD = 0.5
MIN_HITS_HIGH_SCORE, MIN_HITS = 2, 3  # consecutive matches that confirm a track
# Standard deviations relative to the box size, for a time step of 1 / DEFAULT_FPS seconds.
MEASUREMENT_NOISE, POSITION_NOISE, VELOCITY_NOISE = 1 / 20, 1 / 20, 1 / 160
INITIAL_VELOCITY_STD = np.array([0.5, 0.5, 0.02, 0.02])

# One constant-velocity Kalman filter for each of center x, center y, width and height.
KALMAN_STATE_FIELDS = [
    "position",
    "velocity",
    "position_variance",
    "covariance",
    "velocity_variance",
]
TRACK_DTYPE = np.dtype(
    [
        *((name, "f8", 4) for name in KALMAN_STATE_FIELDS),
        *((name, "i8") for name in ("id", "label", "hits", "misses")),
        ("last_seen", "f8"),
        ("last_center", "f8", 2),
    ]
)
Tracks = NDArray[np.void]


class Tracker:
    """Assigns track IDs to the results of consecutive frames. No ID is used twice.

    Args:
        confidence: The score threshold for starting a track and for being reported: a number, or
            numbers by class name in a mapping or JSON file. Detections below it only extend
            tracks, so predict at a lower threshold, such as 0.1.
        ids: The IDs to assign. Defaults to 1, 2, 3 and so on.
    """

    def __init__(
        self,
        confidence: Confidence = PostprocessConfig.confidence,
        *,
        ids: Iterator[int] | None = None,
    ) -> None:
        self._confidence = read_confidence(confidence)
        self._class_names: Sequence[str] = ()
        self._thresholds: list[float] = []  # by label in `_class_names`
        self._ids = ids or itertools.count(1)
        self.reset()

    def reset(self) -> None:
        """Delete all tracks, before the first frame of a new video."""
        self._tracks: Tracks = np.zeros(0, TRACK_DTYPE)
        self._time = 0.0

    def update(self, result: Result, timestamp: float | None = None) -> Result:
        """Advance by one frame, and return the detections above `confidence` with their `tracks`.

        Args:
            result: The detections of the next frame.
            timestamp: The frame's time in seconds. Defaults to `result.time`, or else to
                1 / `DEFAULT_FPS` after the previous frame.
        """
        if not isinstance(result, Result):
            raise ConfigError(
                "result must be one Result, such as detector.predict(frame)[0]; "
                f"got {type(result).__name__}"
            )
        if timestamp is None:
            timestamp = self._time + 1 / DEFAULT_FPS if result.time is None else result.time
        elif not isinstance(timestamp, Real) or not self._time <= timestamp < math.inf:
            raise ConfigError(
                f"timestamp must be a finite number of seconds of at least {self._time}; got "
                f"{timestamp!r}. Call reset() before a new video."
            )
        if result.class_names != self._class_names:
            self._thresholds = resolve_class_thresholds(self._confidence, None, result.class_names)
            self._class_names = result.class_names
        ids = self._update_tracks(result, float(timestamp))
        return filter_by_thresholds(replace(result, tracks=ids), self._thresholds)

    def _update_tracks(self, result: Result, time: float) -> Tensor:
        """Match `result` to the tracks; return each detection's ID [K] or `UNCONFIRMED_ID`."""
        tracks, boxes, labels = self._tracks, result.boxes.double().numpy(), result.labels.numpy()
        can_start = is_above_threshold(result, self._thresholds)
        measured = _xyxy_to_cxcywh(boxes)
        _predict_kalman_state(tracks, (time - self._time) * DEFAULT_FPS)
        track_indices = _match_detections_to_tracks(tracks, boxes, labels, can_start)

        tracks["misses"] += 1
        is_matched = track_indices >= 0
        matched_tracks = tracks[track_indices[is_matched]]
        _update_kalman_state(matched_tracks, measured[is_matched])
        tracks[track_indices[is_matched]] = matched_tracks
        is_new = can_start & ~is_matched
        track_indices[is_new] = len(tracks) + np.arange(is_new.sum())
        tracks = np.concatenate([tracks, _initialize_tracks(measured[is_new])])
        has_track = is_matched | is_new

        rows = track_indices[has_track]
        tracks["label"][rows], tracks["last_seen"][rows] = labels[has_track], time
        tracks["last_center"][rows] = tracks["position"][rows, :2]
        tracks["hits"][rows] += 1
        tracks["misses"][rows] = 0
        has_high_score = result.scores.numpy()[has_track] >= HIGH_SCORE_THRESHOLD
        min_hits = np.where(has_high_score, MIN_HITS_HIGH_SCORE, MIN_HITS)
        confirmed_rows = rows[
            (tracks["id"][rows] == UNCONFIRMED_ID) & (tracks["hits"][rows] >= min_hits)
        ]
        tracks["id"][confirmed_rows] = list(itertools.islice(self._ids, len(confirmed_rows)))
        ids = np.full(len(boxes), UNCONFIRMED_ID)
        ids[has_track] = tracks["id"][rows]
        self._tracks = tracks[_is_alive(tracks, (result.height, result.width), time)]
        self._time = time
        return torch.from_numpy(ids)


def get_tracking_thresholds(thresholds: Sequence[float]) -> list[float]:
    """Return the lowered thresholds at which to predict the input of `track_results`."""
    return [x if x == DISABLED_CLASS_THRESHOLD else min(x, LOW_SCORE_THRESHOLD) for x in thresholds]


def track_results(
    results: Iterable[Result], thresholds: Mapping[str, float], ids: Iterator[int] | None = None
) -> Iterator[Result]:
    """Yield `results` with track IDs from `ids`, filtered by `thresholds`, which are by name."""
    tracker, previous = Tracker(thresholds, ids=ids), None
    for result in results:
        if result.starts_sequence(previous):
            tracker.reset()
        previous = result
        yield tracker.update(result)


def _match_detections_to_tracks(
    tracks: Tracks, boxes: np.ndarray, labels: np.ndarray, can_start: np.ndarray
) -> NDArray[np.int64]:
    """Return each detection's index in `tracks`, or -1, from four stages of Hungarian matching."""
    track_indices, is_unmatched = np.full(len(boxes), -1), np.ones(len(tracks), bool)
    if not len(tracks) or not len(boxes):
        return track_indices
    same_class = labels[:, None] == tracks["label"]
    similarity = (
        compute_iou_and_ioa(boxes, _cxcywh_to_xyxy(tracks["position"]))[0]
        - CLASS_MISMATCH_PENALTY * ~same_class
    )
    is_confirmed, is_visible = tracks["id"] != UNCONFIRMED_ID, tracks["misses"] == 0
    stages = [
        (
            can_start,
            is_confirmed,
            (similarity - MIN_IOU) * np.where(is_visible, 1, OCCLUDED_TRACK_WEIGHT),
        ),
        (~can_start, is_confirmed & is_visible, similarity - MIN_LOW_SCORE_IOU),
        (can_start, ~is_confirmed, similarity - MIN_IOU),
        (
            can_start,
            is_unmatched,
            _compute_distance_affinity(tracks, _xyxy_to_cxcywh(boxes)) * same_class,
        ),
    ]
    for detection_mask, track_mask, affinity in stages:
        rows, columns = (
            np.flatnonzero(detection_mask & (track_indices < 0)),
            np.flatnonzero(track_mask & is_unmatched),
        )
        affinities = affinity[np.ix_(rows, columns)].clip(0)
        pairs = linear_sum_assignment(affinities, maximize=True)
        is_valid = affinities[pairs] > 0
        rows, columns = rows[pairs[0]][is_valid], columns[pairs[1]][is_valid]
        track_indices[rows], is_unmatched[columns] = columns, False
    return track_indices


def _compute_distance_affinity(tracks: Tracks, measured: np.ndarray) -> np.ndarray:
    """Return [K, T] affinities, positive for a box of similar size inside a track's gate.

    An object that emerges from occlusion is truncated along one axis. For a lost track, one
    similar side therefore suffices, and the shorter box may lie anywhere within the longer one.
    Truncation can also halve the velocity estimate, so the gate grows by the extrapolated distance.
    """
    centers, box_wh = tracks["position"][:, :2], tracks["position"][:, 2:]
    std = np.sqrt(tracks["position_variance"][:, :2] + (MEASUREMENT_NOISE * box_wh) ** 2)
    gate = np.minimum(GATING_STD_COUNT * std, MAX_RELATIVE_DISPLACEMENT * box_wh)
    size_ratios = np.exp(np.abs(np.log(measured[:, None, 2:] / box_wh)))
    is_emerging = (
        (tracks["misses"] > 0)
        & (size_ratios.min(2) < MAX_VISIBLE_SIDE_RATIO)
        & (size_ratios.max(2) < MAX_TRUNCATED_SIDE_RATIO)
    )
    slack = np.abs(measured[:, None, 2:] - box_wh) / 2 * is_emerging[..., None]
    offsets = (np.abs(measured[:, None, :2] - centers) - slack).clip(0)
    gate = gate + np.abs(centers - tracks["last_center"]) * is_emerging[..., None]
    distance = np.linalg.norm(offsets / gate, axis=2)
    return (1 - distance) * (is_emerging | (size_ratios.max(2) < MAX_SIZE_RATIO))


def _initialize_tracks(measured: np.ndarray) -> Tracks:
    tracks, scale = np.zeros(len(measured), TRACK_DTYPE), _get_noise_scale(measured)
    tracks["id"], tracks["position"] = UNCONFIRMED_ID, measured
    tracks["position_variance"] = (MEASUREMENT_NOISE * scale) ** 2
    tracks["velocity_variance"] = (INITIAL_VELOCITY_STD * scale) ** 2
    return tracks


def _predict_kalman_state(tracks: Tracks, steps: float) -> None:
    """Advance `tracks` in place by `steps` time steps."""
    position, velocity, position_variance, covariance, velocity_variance = (
        tracks[x] for x in KALMAN_STATE_FIELDS
    )
    velocity[tracks["misses"] > 0, 2:] = 0  # occlusion shrinks the box, but not the object
    position += steps * velocity
    position[:, 2:] = position[:, 2:].clip(1)
    scale = _get_noise_scale(position)
    position_variance += steps * (2 * covariance + steps * velocity_variance)
    position_variance += steps * (POSITION_NOISE * scale) ** 2
    covariance += steps * velocity_variance
    velocity_variance += steps * (VELOCITY_NOISE * scale) ** 2


def _update_kalman_state(tracks: Tracks, measured: np.ndarray) -> None:
    """Correct `tracks` in place with the cxcywh boxes `measured`."""
    position, velocity, position_variance, covariance, velocity_variance = (
        tracks[x] for x in KALMAN_STATE_FIELDS
    )
    innovation_variance = position_variance + (MEASUREMENT_NOISE * _get_noise_scale(position)) ** 2
    innovation = _extend_occluded_boxes(measured, position) - position
    gain, velocity_gain = position_variance / innovation_variance, covariance / innovation_variance
    position += gain * innovation
    velocity += velocity_gain * innovation
    velocity_variance -= velocity_gain * covariance
    position_variance *= 1 - gain
    covariance *= 1 - gain


def _extend_occluded_boxes(measured: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Extend each cxcywh box in `measured` that is much smaller than `predicted`.

    Such a box is partly occluded, so its visible edge and its size are kept. Otherwise the velocity
    estimate would drop just before the object disappears.
    """
    box_wh, shift = measured[:, 2:], measured[:, :2] - predicted[:, :2]
    is_occluded = box_wh < predicted[:, 2:] * (1 - OCCLUSION_SHRINK_THRESHOLD)
    occluded_wh = np.where(is_occluded, predicted[:, 2:] * (1 - OCCLUSION_SHRINK_RATE) - box_wh, 0)
    return np.hstack(
        [measured[:, :2] - shift.clip(-occluded_wh / 2, occluded_wh / 2), box_wh + occluded_wh]
    )


def _is_alive(tracks: Tracks, size: Size, time: float) -> NDArray[np.bool_]:
    """Return a mask of the tracks that are matched, or confirmed, recent and inside the image."""
    boxes, misses = _cxcywh_to_xyxy(tracks["position"]), tracks["misses"]
    is_in_image = ((boxes[:, 2:] > 0) & (boxes[:, :2] < size[::-1])).all(1)
    is_recent = (time - tracks["last_seen"] <= MAX_AGE_SECONDS) | (misses < MAX_AGE_FRAMES)
    return (misses == 0) | ((tracks["id"] != UNCONFIRMED_ID) & is_in_image & is_recent)


def _get_noise_scale(positions: np.ndarray) -> np.ndarray:
    return positions[:, [2, 3, 2, 3]]


def _xyxy_to_cxcywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clip(1)])


def _cxcywh_to_xyxy(positions: np.ndarray) -> np.ndarray:
    centers, half_wh = positions[:, :2], positions[:, 2:] / 2
    return np.hstack([centers - half_wh, centers + half_wh])
