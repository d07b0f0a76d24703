import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given

from detectors import ObjectCounter, Tracker
from detectors.errors import ConfigError
from detectors.inference.result import Result
from detectors.io.video import VideoReader
from detectors.visualization.overlays import OVERLAY_COLORS
from tests.helpers import read_json, seed_strategy
from tests.video_helpers import draw_squares, write_video

DOOR = {"door": [[500, 200], [500, 600]]}
SHELF = {"shelf": [[400, 300], [600, 300], [600, 500], [400, 500]]}


def count_paths(paths, **regions):
    """Return the counts and events of 40-pixel boxes, each with a list of centers in `paths`."""
    counter, events = ObjectCounter(**regions), []
    for frame in range(max(map(len, paths))):
        ids = torch.tensor([index for index, path in enumerate(paths) if frame < len(path)])
        centers = torch.tensor(np.array([paths[index][frame] for index in ids], np.float32))
        boxes, labels = torch.cat([centers - 20, centers + 20], 1), torch.zeros_like(ids)
        result = Result(boxes, torch.ones(len(ids)), labels, 1000, 1000, ["car"], tracks=ids)
        events += counter.update(result, timestamp=frame / 10).events
    events += counter.finish()
    return counter.counts, events


def make_path(*xs, y=400):
    return [(x, y) for x in xs]


JITTER = [490, 510, 485, 515, 495, 505]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (make_path(400, 600), ["forward"]),
        (make_path(600, 500, 500, 400), ["backward"]),
        (make_path(400, 600, 400, 600), ["forward", "backward", "forward"]),
        (make_path(400, *JITTER, 600), ["forward"]),
        (make_path(400, *JITTER), ["forward"]),
        (make_path(400, *JITTER, 400), []),
        (make_path(*JITTER), []),
        (make_path(400, 600, y=100), []),
        ([(400, 100), (600, 100), (600, 400), (400, 400)], ["backward"]),
    ],
)
def test_line_counts_each_passage_once(path, expected):
    counts, events = count_paths([path], lines=DOOR)
    assert [x.event for x in events] == expected
    totals = {name: expected.count(name) for name in ("forward", "backward")}
    assert counts == {"lines": {"door": {"car": totals} if expected else {}}, "zones": {}}


@given(seed_strategy)
def test_forward_is_along_the_normal_and_time_is_that_of_the_crossing(seed):
    rng = np.random.default_rng(seed)
    (x1, y1), (x2, y2) = line = rng.uniform(0, 1000, (2, 2))
    normal = np.array([y2 - y1, x1 - x2]) / np.hypot(y2 - y1, x1 - x2)
    path = line[0] + rng.uniform(0.1, 0.9) * (line[1] - line[0]) + np.c_[-47:50:5] * normal
    _, events = count_paths([path, path[::-1]], lines={"a": line})
    assert sorted((x.track, x.event, x.time) for x in events) == [
        (0, "forward", 1),
        (1, "backward", 1),
    ]


def test_zone_counts_entries_and_occupancy():
    jittering = make_path(300, 405, 395, 405, 390, 410, 300)
    returning, passing = make_path(500, 500, 700, 700, 500), make_path(300, 500, 700, y=100)
    counts, events = count_paths([jittering, returning, passing], zones=SHELF)
    assert counts["zones"] == {"shelf": {"car": {"entered": 3, "max_occupancy": 2}}}
    assert [(x.event, x.time) for x in events if x.track == 0] == [
        ("entered", 0.1),
        ("exited", 0.5),
    ]


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ({"lines": [[0, 0], [9, 9]]}, "lines must map names to points"),
        ({"lines": {"a": [[5, 5], [5, 5]]}}, r"lines\.a must be two distinct"),
        ({"lines": {"a": [[0, 0], [5, 5], [9, 9]]}}, r"lines\.a must be two distinct"),
        ({"lines": {"a": [0, 0, 9, 9]}}, r"got \[0, 0, 9, 9\]"),
        ({"lines": {"a": [[0, 0], [9, float("nan")]]}}, r"lines\.a must be"),
        ({"lines": {"a": [[0.5, 0], [0.5, 1]]}}, "in pixels, not normalized"),
        ({"zones": {"a": [[0, 0], [9, 9]]}}, r"zones\.a must be .* around an area"),
        ({"lines": DOOR, "zones": {"door": SHELF["shelf"]}}, "distinct names"),
    ],
)
def test_invalid_regions_are_rejected(regions, message):
    with pytest.raises(ConfigError, match=message):
        ObjectCounter(**regions)


def test_untracked_results_are_rejected_and_distant_lines_are_reported(square_detector, caplog):
    (result,), counter = square_detector.predict(draw_squares()), ObjectCounter(DOOR)
    with pytest.raises(ConfigError, match="Result with tracks"):
        counter.update(result)
    counter.update(Tracker().update(result))
    assert "door is outside the 128 x 64 frame" in caplog.text


def test_command_writes_counts_events_and_totals(run_predict_cli, square_detector, capsys):
    frames = [draw_squares(("red", 3 * n, 30), ("blue", 116 - 4 * n, 48)) for n in range(30)]
    for name in "ab":
        write_video(Path(f"{name}.mp4"), frames)
    regions = {
        "lines": "{门 1:[[64,0],[64,64]]}",
        "zones": "{7:[[90,44],[128,44],[128,64],[90,64]]}",
    }
    run_predict_cli("*.mp4", **regions)
    crossings = {"blue": {"forward": 0, "backward": 2}, "red": {"forward": 2, "backward": 0}}
    assert read_json(Path("out/counts.json")) == {
        "lines": {"门 1": crossings},
        "zones": {"7": {"blue": {"entered": 2, "max_occupancy": 1}}},
    }
    assert "blue forward 0, backward 2; red forward 2" in capsys.readouterr().out
    events = list(map(json.loads, Path("out/events.jsonl").read_text("utf-8").splitlines()))
    assert [(x["source"], x["track"], x["time"]) for x in events if x["event"] == "forward"] == [
        ("a.mp4", 1 + (events[0]["track"] == 1), 0.8),
        ("b.mp4", 3 + (events[0]["track"] == 1), 0.8),
    ]
    *_, last_frame = VideoReader.open(Path("out/pictures/b.mp4")).iter_frames()
    assert np.abs(last_frame.pixels[40, 64] - np.array(OVERLAY_COLORS[0])).max() < 110

    counter = ObjectCounter(lines={"door": [[64, 0], [64, 64]]})
    *_, result = map(counter.update, square_detector.stream("a.mp4", track=True))
    assert [x.caption for x in result.overlays] == ["door: 1 forward, 1 backward"]

    run_predict_cli("a.mp4")
    assert not Path("out/counts.json").exists() and not Path("out/events.jsonl").exists()
    with pytest.raises(SystemExit, match="remove track=false"):
        run_predict_cli("a.mp4", track=False, **regions)
