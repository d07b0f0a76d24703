"""Count the tracked objects that cross lines and enter zones.

An object is at the center of its box. To absorb jitter, a crossing is confirmed only once the box
is clear of the line, and an exit once the center is half a box outside the zone.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import cv2
import numpy as np

from detectors.errors import ConfigError
from detectors.inference.result import Result
from detectors.visualization.overlays import Overlay

logger = logging.getLogger(__name__)
Regions = Mapping[str, Sequence[Sequence[float]]]  # [x, y] points in pixels, by name
Counts = dict[str, dict[str, dict[str, dict[str, int]]]]  # "lines" or "zones", name, class, event
MAX_UNSEEN_FRAMES = 300  # well above the time for which `Tracker` keeps a lost track


class CountEvent(NamedTuple):
    """One line crossing, zone entry or zone exit."""

    region: str  # the name of the line or zone
    event: str  # "forward", "backward", "entered" or "exited"
    label: str  # the track's most frequent class name so far
    track: int
    source: str | None
    frame: int | None
    time: float | None  # when the center crossed, which precedes the confirmation


@dataclass
class _Passage:
    """The state of one track relative to one line or zone."""

    side: bool  # confirmed: along the line's normal, or inside the zone
    center: np.ndarray
    was_clear: bool = False  # whether the box has ever been clear of the line
    pending: CountEvent | None = None  # not yet confirmed


@dataclass
class _Track:
    last_frame: int = 0
    class_counts: Counter[str] = field(default_factory=Counter)
    passages: dict[str, _Passage] = field(default_factory=dict)


class ObjectCounter:
    """Counts the objects in the results of a `Tracker`, by class.

    Args:
        lines: Two [x, y] end points in pixels, by name. "forward" is along the normal
            (y2 - y1, x1 - x2): left to right for a line drawn from top to bottom.
        zones: At least three [x, y] polygon vertices in pixels, by name.
    """

    def __init__(self, lines: Regions | None = None, zones: Regions | None = None) -> None:
        self.lines, self.zones = _parse_regions("lines", lines), _parse_regions("zones", zones)
        if shared_names := sorted(self.lines.keys() & self.zones.keys()):
            raise ConfigError(f"lines and zones must have distinct names; both have {shared_names}")
        self._counts = {
            name: defaultdict[str, Counter[str]](Counter) for name in self.lines | self.zones
        }
        self._tracks: dict[int, _Track] = {}
        self._frame_count = 0
        self._video_totals = Counter[tuple[str, str]]()  # by region name and event

    @property
    def counts(self) -> Counts:
        """The content of `counts.json`. A class is listed once it has a count."""

        def select_counts(name: str, keys: Sequence[str]) -> dict[str, dict[str, int]]:
            rows = sorted(self._counts[name].items())
            return {label: {key: counts[key] for key in keys} for label, counts in rows}

        return {
            "lines": {x: select_counts(x, ["forward", "backward"]) for x in self.lines},
            "zones": {x: select_counts(x, ["entered", "max_occupancy"]) for x in self.zones},
        }

    def update(self, result: Result, timestamp: float | None = None) -> Result:
        """Count one frame; return `result` with its `events`, and with the totals to draw.

        `timestamp` is the time of the frame's events. It defaults to `result.time`.
        """
        if not isinstance(result, Result) or result.tracks is None:
            raise ConfigError(
                f"result must be one Result with tracks, from Tracker.update or track=True; got "
                f"{result!r}"
            )
        if not self._frame_count:
            self._warn_about_regions_outside(result.width, result.height)
        self._frame_count += 1
        source = None if result.source is None else str(result.source)
        time = result.time if timestamp is None else timestamp
        events, occupancy = [], {name: Counter[str]() for name in self.zones}
        rows = zip(result.tracks.tolist(), result.names, result.arrays.boxes.tolist(), strict=True)
        for track_id, class_name, box in rows:
            if track_id < 0:
                continue
            track = self._tracks.setdefault(track_id, _Track())
            track.last_frame = self._frame_count
            track.class_counts[class_name] += 1
            label = track.class_counts.most_common(1)[0][0]
            event = CountEvent("", "", label, track_id, source, result.frame, time)
            corners = np.reshape(box, (2, 2))
            center, half_wh = corners.mean(0), (corners[1] - corners[0]) / 2
            for name, line in self.lines.items():
                events += _update_line(track, line, center, half_wh, event._replace(region=name))
            for name, zone in self.zones.items():
                depth = cv2.pointPolygonTest(zone.astype(np.float32), center.tolist(), True)
                events += _update_zone(track, depth, center, half_wh, event._replace(region=name))
                if depth >= 0:
                    occupancy[name][label] += 1
        self._add_events(events)
        events += self._end_tracks(self._frame_count - MAX_UNSEEN_FRAMES)
        for name, class_counts in occupancy.items():
            for label, count in class_counts.items():
                counts = self._counts[name][label]
                counts["max_occupancy"] = max(counts["max_occupancy"], count)
        return replace(result, events=tuple(events), overlays=self._build_overlays(occupancy))

    def finish(self) -> list[CountEvent]:
        """End all tracks after a video's last frame, and return their unconfirmed events.

        `counts` keeps accumulating, and the drawn totals restart at 0.
        """
        events = self._end_tracks(self._frame_count)
        self._video_totals.clear()
        return events

    def _end_tracks(self, last_frame: int) -> list[CountEvent]:
        """Confirm the pending events of the tracks not seen after `last_frame`, and delete them."""
        ended_ids = [key for key, track in self._tracks.items() if track.last_frame <= last_frame]
        events = [
            passage.pending
            for track_id in ended_ids
            for passage in self._tracks.pop(track_id).passages.values()
            if passage.pending and passage.was_clear  # else it only jittered on the line
        ]
        self._add_events(events)
        return events

    def _add_events(self, events: Sequence[CountEvent]) -> None:
        for event in events:
            if event.event != "exited":
                self._counts[event.region][event.label][event.event] += 1
                self._video_totals[event.region, event.event] += 1

    def _build_overlays(self, occupancy: Mapping[str, Counter[str]]) -> tuple[Overlay, ...]:
        totals = self._video_totals
        captions = {
            name: f"{name}: {totals[name, 'forward']} forward, {totals[name, 'backward']} backward"
            for name in self.lines
        } | {
            name: f"{name}: {counts.total()} inside, {totals[name, 'entered']} entered"
            for name, counts in occupancy.items()
        }
        return tuple(Overlay(x, captions[name]) for name, x in (self.lines | self.zones).items())

    def _warn_about_regions_outside(self, width: int, height: int) -> None:
        for name, points in (self.lines | self.zones).items():
            if (points.min(0) >= (width, height)).any() or (points.max(0) <= 0).any():
                logger.warning(
                    "%s is outside the %d x %d frame, so it counts nothing.", name, width, height
                )


def format_counts(counts: Counts) -> list[str]:
    """Return a line of text for each line and zone of `counts`."""
    lines = []
    for name, classes in chain(*(regions.items() for regions in counts.values())):
        items = [
            f"{label} " + ", ".join(f"{key} {count:,}" for key, count in row.items())
            for label, row in classes.items()
        ]
        lines.append(f"{name}: {'; '.join(items) or 'none'}")
    return lines


def _update_line(
    track: _Track, line: np.ndarray, center: np.ndarray, half_wh: np.ndarray, event: CountEvent
) -> list[CountEvent]:
    """Move `track` to `center`, and return the crossing that this confirms, if any."""
    start, direction = line[0], line[1] - line[0]
    normal = np.array([direction[1], -direction[0]])
    offset = float((center - start) @ normal)
    side = offset > 0
    passage = track.passages.setdefault(event.region, _Passage(side, center))
    previous_offset = float((passage.center - start) @ normal)
    if side != (previous_offset > 0):
        fraction = previous_offset / (previous_offset - offset)
        intersection = passage.center + fraction * (center - passage.center)
        is_on_segment = 0 <= (intersection - start) @ direction <= direction @ direction
        is_crossing = is_on_segment and side != passage.side
        name = "forward" if side else "backward"
        passage.pending = event._replace(event=name) if is_crossing else None
    passage.center = center
    if abs(offset) < half_wh @ np.abs(normal):
        return []
    confirmed, passage.pending = passage.pending, None
    passage.side, passage.was_clear = side, True
    return [confirmed] if confirmed else []


def _update_zone(
    track: _Track, depth: float, center: np.ndarray, half_wh: np.ndarray, event: CountEvent
) -> list[CountEvent]:
    """Return the entry or exit of `track`, whose center is `depth` pixels inside the zone."""
    passage = track.passages.setdefault(event.region, _Passage(False, center, was_clear=True))
    if depth >= 0:
        was_inside, passage.side = passage.side, True
        passage.pending = event._replace(event="exited")  # at the last frame inside
        return [] if was_inside else [event._replace(event="entered")]
    if passage.pending is None or -depth < half_wh.min():
        return []
    confirmed, passage.pending, passage.side = passage.pending, None, False
    return [confirmed]


def _parse_regions(key: str, regions: Any) -> dict[str, np.ndarray]:
    """Validate the value of `lines` or `zones`, and return the points [N, 2] by name."""
    is_line = key == "lines"
    example = "{door:[[320,0],[320,480]]}" if is_line else "{shelf:[[0,0],[99,0],[99,99]]}"
    if regions is not None and not isinstance(regions, Mapping):
        raise ConfigError(f"{key} must map names to points, as in {example}; got {regions!r}")
    parsed = {}
    for name, value in (regions or {}).items():
        try:
            points = np.array(value, float)
        except (TypeError, ValueError):
            points = np.empty(0)
        is_valid = points.shape[1:] == (2,) and len(points) > 1 and np.isfinite(points).all()
        if is_valid:
            rank = np.linalg.matrix_rank(points - points[0])
            is_valid = (len(points), rank) == (2, 1) if is_line else rank == 2
        if not is_valid:
            expected = "two distinct [x, y] points" if is_line else "[x, y] points around an area"
            raise ConfigError(f"{key}.{name} must be {expected}, as in {example}; got {value!r}")
        if np.abs(points).max() <= 1:
            raise ConfigError(f"{key}.{name} must be in pixels, not normalized; got {value!r}")
        parsed[str(name)] = points
    return parsed
