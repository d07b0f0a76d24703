import numpy as np
import pytest
import torch
from hypothesis import given, settings
from PIL import Image

from detectors import Tracker
from detectors.errors import ConfigError
from detectors.inference.result import Result
from tests.helpers import seed_strategy
from tests.video_helpers import draw_squares, make_square_detector, write_video


def track_objects(frames, fps=30):
    """Return each object's IDs. A frame maps objects to (center x, center y[, score[, label]])."""
    tracker, ids_by_object = Tracker(), {}
    for frame_index, objects in enumerate(frames):
        rows = [(*row, *(0.9, 0)[len(row) - 2 :]) for row in objects.values()]
        rows = torch.tensor(rows).float().view(-1, 4)
        boxes = rows[:, :2].repeat(1, 2) + torch.tensor([-20, -30, 20, 30])
        result = Result(boxes, rows[:, 2], rows[:, 3].long(), 2000, 1000, ["car", "truck"])
        ids = iter(tracker.update(result, frame_index / fps).tracks.tolist())
        for name, score in zip(objects, result.scores, strict=True):
            if score > 0.25:
                ids_by_object.setdefault(name, []).append(next(ids))
    return ids_by_object


def assert_stable_ids(ids_by_object, warmup_frames=1):
    assert all(
        len(set(ids[warmup_frames:])) == 1 and ids[-1] > 0 for ids in ids_by_object.values()
    ), ids_by_object
    assert len({ids[-1] for ids in ids_by_object.values()}) == len(ids_by_object)


@settings(max_examples=12)
@given(seed_strategy)
def test_ids_survive_crossings_and_short_occlusions(seed):
    """Three objects pass through one point at once, and the first occludes the others there."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi) + np.array([0, 2.1, 4.2]) + rng.uniform(-0.5, 0.5, 3)
    velocities = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(4, 10, (3, 1))
    frames = []
    for step in range(-30, 30):
        centers = 500 + step * velocities + rng.normal(0, 1, (3, 2))
        visible = [
            n for n in rng.permutation(3) if not n or np.abs(centers[n] - centers[0]).max() > 25
        ]
        frames.append({n: tuple(centers[n]) for n in visible})
    assert_stable_ids(track_objects(frames))


@pytest.mark.parametrize(("step", "fps"), [(55, 30), (90, 5), (1, 240)])
def test_ids_are_stable_at_any_velocity_and_frame_rate(step, fps):
    frames = [{"a": (50 + step * n, 100), "b": (1900 - step * n, 400)} for n in range(20)]
    assert_stable_ids(track_objects(frames, fps))


@pytest.mark.parametrize("speed", [3, 6])
def test_id_survives_an_occluder_that_truncates_the_box(speed):
    """A box of 60 pixels passes behind x = 500 to 600."""
    tracker, ids, left = Tracker(), set(), 300
    while left < 700:
        left += speed
        x1, x2 = (left, min(left + 60, 500)) if left < 500 else (max(left, 600), left + 60)
        boxes = torch.tensor([[x1, 100.0, x2, 250]])[: int(x2 - x1 >= 18)]
        scores, labels = torch.full([len(boxes)], 0.9), torch.zeros(len(boxes)).long()
        ids.update(tracker.update(Result(boxes, scores, labels, 2000, 1000, ["a"])).tracks.tolist())
    assert ids == {-1, 1}


def test_low_score_detections_extend_tracks_but_do_not_start_them():
    scores = [0.9] * 5 + [0.15] * 60 + [0.9] * 5
    frames = [
        {"car": (100 + 3 * n, 100, score, n % 7 == 6), "noise": (900, 500, 0.2)}
        for n, score in enumerate(scores)
    ]
    frames += [{"noise": (900, 500, 0.3)}]  # with an ID if its low scores had started a track
    ids_by_object = track_objects(frames)
    assert ids_by_object == {"car": [-1] + [1] * 9, "noise": [-1]}


def test_single_frame_detection_gets_no_id_and_ids_are_not_reused():
    leaving = [{"a": (1900 + 10 * n, 100)} for n in range(10)]
    entering = [{"b": (1990 - 10 * n, 100)} for n in range(10)]
    standing, later = [{"c": (500, 500)}] * 3, [{"d": (500, 500)}] * 3
    frames = [*leaving, *[{}] * 8, *entering, {"flicker": (9, 900)}, *standing, *[{}] * 60, *later]
    ids_by_object = track_objects(frames)
    assert ids_by_object.pop("flicker") == [-1]
    assert_stable_ids(ids_by_object)


@pytest.mark.parametrize("every", [1, 3])
def test_video_gives_stable_ids_and_object_counts(run_predict_cli, tmp_path, capsys, every):
    def draw_frame(n):
        """Two reds cross, and the green passes behind a grey post."""
        squares = ("red", 2 * n, 4), ("red", 112 - 2 * n, 10), ("green", 10 + 2 * n, 40)
        return draw_squares(*squares, ((90, 90, 90), 60, 40), ((90, 90, 90), 70, 40))

    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", [draw_frame(n) for n in range(50)])
    records = run_predict_cli("*.mp4", track=True, every=every)
    assert "Distinct objects: 4 red, 2 green" in capsys.readouterr().out
    assert [x["track"] for x in records[0]["detections"]] == [None] * 3

    def get_ids_by_row(record):
        return {round(x["box"][1] / 2): x["track"] for x in record["detections"]}

    half = len(records) // 2
    assert get_ids_by_row(records[1]) == get_ids_by_row(records[half - 1])
    assert get_ids_by_row(records[half + 1]) == get_ids_by_row(records[-1])
    assert {*get_ids_by_row(records[1]).values(), *get_ids_by_row(records[-1]).values()} == set(
        range(1, 7)
    )


def test_tracking_adds_ids_and_changes_nothing_else():
    frames = [draw_squares(("red", 2 * n, 4), ((30, 30, 120), 60, 40)) for n in range(4)]
    untracked, tracked = (
        make_square_detector().predict(frames, confidence=0.5, track=x) for x in (False, True)
    )
    assert [x.records()[0] | {"track": 1} for x in untracked[1:]] == [
        y for x in tracked[1:] for y in x.records()
    ]
    assert tracked[1].draw() != untracked[1].draw() and tracked[1][:0].tracks.tolist() == []


def test_tracker_in_the_callers_loop_equals_stream(square_detector):
    frames = [draw_squares(("red", 2 * n, 4), ((30, 30, 120), 60, 40)) for n in range(5)]
    expected = square_detector.predict(frames, confidence=0.5, track=True)
    tracker = Tracker(confidence=0.5)
    actual = [tracker.update(square_detector.predict(x, confidence=0.1)[0]) for x in frames]
    assert [x.records() for x in actual] == [x.records() for x in expected]
    assert [x.tracks.tolist() for x in actual] == [[-1], [1], [1], [1], [1]]

    tracker.reset()
    assert [tracker.update(x).tracks.tolist() for x in actual[-2:]] == [[-1], [2]]


@pytest.mark.parametrize("timestamp", [1.5, float("nan"), float("inf"), "3"])
def test_tracker_rejects_invalid_input(square_detector, timestamp):
    results, tracker = square_detector.predict(draw_squares(("red", 4, 4))), Tracker()
    tracker.update(results[0], timestamp=np.float32(2))
    with pytest.raises(ConfigError, match=r"timestamp must be .* at least 2\.0"):
        tracker.update(results[0], timestamp=timestamp)
    with pytest.raises(ConfigError, match=r"one Result.*got list"):
        tracker.update(results)


def test_tracking_one_image_raises_and_names_the_alternatives(square_detector, tmp_path):
    frame = draw_squares(("red", 4, 4))
    Image.fromarray(frame).save(tmp_path / "1.png")
    for source in frame, [frame], frame[None], Image.fromarray(frame), tmp_path / "1.png":
        with pytest.raises(ConfigError, match=r"detector\.stream.*detectors\.Tracker"):
            square_detector.predict(source, track=True)
    assert len(square_detector.predict([frame] * 2, track=True, limit=1)) == 1


def test_short_tracks_are_not_counted_as_objects(square_detector, tmp_path):
    # A track gets its ID in its second frame: green has one for 2 frames, and blue for 3.
    frame_counts = {"red": 8, "green": 3, "blue": 4}
    for index in range(8):
        squares = [
            (color, 40 * column, 8)
            for column, (color, frame_count) in enumerate(frame_counts.items())
            if index < frame_count
        ]
        Image.fromarray(draw_squares(*squares)).save(tmp_path / f"{index}.png")
    summary = square_detector.predict_to(tmp_path / "out", tmp_path, track=True, draw=False)
    assert summary.objects == {"red": 1, "blue": 1} and "not counted: 1)" in repr(summary)
