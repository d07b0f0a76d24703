"""Measure the speed of tracking against Ultralytics, and its IDF1 and counts against supervision.

    python benchmarks/tracking.py speed yolov5n.pt IMAGE_DIRECTORY --ultralytics DIRECTORY
    python benchmarks/tracking.py ids [--supervision DIRECTORY]
    python benchmarks/tracking.py counts

The Ultralytics directory is installed as in `ultralytics_peer.py`, with `lap` for its tracker.
`speed` builds a 1080p clip by panning over the JPEG files in IMAGE_DIRECTORY, and times each
implementation in its own process, in alternating rounds. Ultralytics has no trained weights
offline, so it detects nothing and spends no time on NMS and matching.
`ids` and `counts` simulate detections. Recent releases of supervision have no ByteTrack, so `ids`
takes a directory with release 0.26.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from commands import run_measured

WIDTH, HEIGHT, FPS, FRAME_COUNT = 1920, 1080, 30, 150
LINE_XS = 320, 645, 960, 1390, 1600  # vertical lines; two are at occluders
BASELINE_MODELS = "yolov5n", "yolo26n"  # its smallest; both are larger than YOLOv5n here
TrackFn = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (boxes, scores) -> track ids


def write_clip(image_directory: Path, path: Path, frame_count: int) -> None:
    """Write a panning H.264 clip at 8 Mbit/s, with x264's standard coding tools."""
    import av

    files = sorted(image_directory.glob("*.jpg"))[:10]
    tiles = [
        cv2.resize(cv2.imread(str(x), cv2.IMREAD_COLOR_RGB), (720, HEIGHT // 2)) for x in files
    ]
    panorama = np.vstack([np.hstack(tiles[:5]), np.hstack(tiles[5:])])
    with av.open(str(path), "w") as file:
        stream = file.add_stream("h264", FPS, {"preset": "veryfast", "b": "8M"})
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        for frame_index in range(frame_count):
            shift = np.array([[1, 0, -3.3 * frame_index], [0, 1, 0]])
            pixels = cv2.warpAffine(panorama, shift, (WIDTH, HEIGHT), borderMode=cv2.BORDER_WRAP)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def measure_fps(iter_results: Callable[[], Iterable[Sized]]) -> dict[str, float]:
    """Return the frame rate and the mean box count of `iter_results()`, after a warm-up."""
    list(itertools.islice(iter_results(), 12))
    start, box_counts = time.perf_counter(), [len(result) for result in iter_results()]
    return {
        "value": len(box_counts) / (time.perf_counter() - start),
        "boxes": statistics.mean(box_counts),
    }


def time_implementation(args: argparse.Namespace) -> None:
    """Print the frame rates of one implementation as JSON. `compare_speed` runs this."""
    measurements = {}
    if args.implementation == "ultralytics":
        from ultralytics_peer import build_model

        model_class = type(build_model("n"))
        for name in BASELINE_MODELS:
            options = {"stream": True, "verbose": False, "tracker": "bytetrack.yaml"}
            results = partial(model_class(f"{name}.yaml").track, args.clip, **options)
            next(results())
            torch.set_num_threads(os.cpu_count() or 1)  # override Ultralytics' thread count
            measurements[f"Ultralytics {name}"] = measure_fps(results)
    else:
        from detectors import Detector

        for precision in ("auto", "32"):
            stream = Detector.load(args.weights, precision=precision).stream
            measurements[f"precision={precision}"] = measure_fps(
                partial(stream, args.clip, track=True)
            )
    print(json.dumps(measurements))


def compare_speed(args: argparse.Namespace) -> None:
    """Print each implementation's median frame rate over `args.rounds` rounds."""
    fps_by_name = defaultdict(list)
    with tempfile.TemporaryDirectory() as temp_directory:
        if not (clip := args.clip or Path(temp_directory, "clip.mp4")).exists():
            write_clip(args.image_directory, clip, FRAME_COUNT)
        python_paths = {"detectors": None, "ultralytics": args.ultralytics}
        for _, (implementation, path) in itertools.product(
            range(args.rounds), python_paths.items()
        ):
            output, _ = run_measured(
                [sys.executable, __file__, "time", implementation, args.weights, clip], path
            )
            print(line := output.splitlines()[-1], flush=True)
            for name, measurements in json.loads(line).items():
                fps_by_name[name].append(measurements["value"])
    medians = {name: statistics.median(values) for name, values in fps_by_name.items()}
    best_baseline_fps = max(medians[f"Ultralytics {name}"] for name in BASELINE_MODELS)
    for name, fps in medians.items():
        print(f"{name}: {fps:.1f} frames/s, {fps / best_baseline_fps:.2f}x the faster baseline")


def simulate_detections(
    seed: int, every: int, crossings: Counter[tuple[int, str]] | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield (boxes, scores, true ids) of every `every`-th frame; id -1 is a false positive.

    Twelve pedestrians pass each other and two static occluders. `crossings` receives the true
    count of each of `LINE_XS` and direction.
    """
    rng, object_count = np.random.default_rng(seed), 12
    box_wh = rng.uniform(30, 90, (object_count, 1)) * [1, 2.2]
    centers = rng.uniform([0, 300], [WIDTH, 800], (object_count, 2))
    velocities = (
        rng.uniform(2, 9, (object_count, 1)) * rng.choice([-1, 1], (object_count, 1)) * [1, 0]
    )
    occluders, object_ids = (
        np.array([[600, 0, 690, HEIGHT], [1300, 0, 1390, HEIGHT]]),
        np.arange(object_count),
    )
    for frame_index in range(450):
        velocities += rng.normal(0, 0.08, (object_count, 2))
        centers += velocities
        is_in_view = (centers[:, 1] > 0) & (centers[:, 1] < HEIGHT)
        for x in LINE_XS if crossings is not None else ():
            is_right, was_right = centers[:, 0] > x, centers[:, 0] - velocities[:, 0] > x
            crossings[x, "forward"] += int((is_in_view & is_right & ~was_right).sum())
            crossings[x, "backward"] += int((is_in_view & ~is_right & was_right).sum())
        has_exited = np.abs(centers[:, 0] - WIDTH / 2) > WIDTH / 2 + 50  # replaced by a new object
        centers[has_exited] = np.column_stack(
            [centers[has_exited, 0] % WIDTH, rng.uniform(300, 800, has_exited.sum())]
        )
        object_ids[has_exited] += object_count
        boxes, rows = np.hstack([centers - box_wh / 2, centers + box_wh / 2]), []
        for index, (x1, y1, x2, y2) in enumerate(boxes):
            columns = np.linspace(x1, x2, 20)
            is_visible = (columns > 0) & (columns < WIDTH) & is_in_view[index]
            for left, top, right, bottom in [*occluders, *boxes[box_wh[:, 0] > box_wh[index, 0]]]:
                if min(bottom, y2) - max(top, y1) > 0.6 * (y2 - y1):
                    is_visible &= (columns < left) | (columns > right)
            if is_visible.mean() > 0.25 and rng.random() > 0.05:
                box = [columns[is_visible][0], y1, columns[is_visible][-1], y2]
                noise = rng.normal(0, 0.03, 4) * np.tile(box_wh[index], 2)
                rows.append(
                    [
                        *(box + noise),
                        is_visible.mean() ** 1.5 * rng.uniform(0.6, 0.95),
                        object_ids[index],
                    ]
                )
        if rng.random() < 0.3:
            x, y = rng.uniform(0, [WIDTH, HEIGHT])
            rows.append([x, y, x + 50, y + 110, rng.uniform(0.1, 0.5), -1])
        table = np.array([row for row in rows if row[4] > 0.1]).reshape(-1, 6)
        if frame_index % every == 0:
            yield table[:, :4], table[:, 4], table[:, 5].astype(int)


def build_tracker(every: int) -> TrackFn:
    """Wrap this package's tracker for a clip that is sampled every `every` frames."""
    from detectors.inference.result import Result
    from detectors.inference.tracker import Tracker

    tracker, times = Tracker(), itertools.count(0, every / FPS)

    def track(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        labels = torch.zeros(len(boxes)).long()
        result = Result(
            torch.tensor(boxes), torch.tensor(scores), labels, WIDTH, HEIGHT, ["person"]
        )
        ids = np.full(len(boxes), -1)
        ids[scores > 0.25] = tracker.update(result, next(times)).tracks
        return ids

    return track


def build_supervision_tracker(every: int) -> TrackFn:
    """Wrap supervision's ByteTrack for a clip that is sampled every `every` frames."""
    import supervision

    tracker = supervision.ByteTrack(frame_rate=FPS // every)

    def track(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        ids, rows = np.full(len(boxes), -1), {"row": np.arange(len(boxes))}
        tracked = tracker.update_with_detections(
            supervision.Detections(boxes, confidence=scores, data=rows)
        )
        if len(tracked):
            ids[tracked.data["row"]] = tracked.tracker_id
        return ids

    return track


def compare_ids(args: argparse.Namespace) -> None:
    """Print the IDF1 (Ristani et al. 2016) of scores above 0.25, and the distinct objects."""
    from scipy.optimize import linear_sum_assignment

    from detectors.inference.summary import MIN_OBJECT_FRAMES

    trackers = {"detectors": build_tracker}
    if args.supervision:
        sys.path.insert(0, str(args.supervision))
        trackers["supervision's ByteTrack"] = build_supervision_tracker
    for every, (name, build_track_fn) in itertools.product((1, 5), trackers.items()):
        totals: Counter[str] = Counter()
        for seed in range(args.first_seed, args.first_seed + args.clips):
            track, id_pairs = build_track_fn(every), []
            for boxes, scores, true_ids in simulate_detections(seed, every):
                id_pairs.append(np.column_stack([true_ids, track(boxes, scores)])[scores > 0.25])
            pairs = np.concatenate(id_pairs)
            cooccurrence = np.zeros(pairs.max(0) + 1)
            np.add.at(cooccurrence, tuple(pairs[(pairs >= 0).all(1)].T), 1)
            totals["matched"] += (
                2 * cooccurrence[linear_sum_assignment(cooccurrence, maximize=True)].sum()
            )
            totals["boxes"] += (pairs >= 0).sum()
            totals["objects"] += len(set(pairs[:, 0].tolist()) - {-1})
            totals["tracks"] += (np.bincount(pairs[pairs[:, 1] >= 0, 1]) >= MIN_OBJECT_FRAMES).sum()
        print(
            f"every={every}, {name}: IDF1 {totals['matched'] / totals['boxes']:.3f}, "
            f"{totals['tracks']} distinct objects for {totals['objects']}"
        )


def count_crossings(frames: Sequence[tuple[np.ndarray, np.ndarray]]) -> Counter[tuple[int, str]]:
    """Return the crossings that `ObjectCounter` finds in `frames` of (boxes, track ids)."""
    from detectors import ObjectCounter
    from detectors.inference.result import Result

    counter, events = ObjectCounter({x: [[x, -HEIGHT], [x, 2 * HEIGHT]] for x in LINE_XS}), []
    for boxes, ids in frames:
        result = Result(boxes, np.ones(len(ids)), 0 * ids, WIDTH, HEIGHT, ["person"], tracks=ids)
        events += counter.update(result).events
    return Counter((int(x.region), x.event) for x in events + counter.finish())


def count_supervision_crossings(
    frames: Sequence[tuple[np.ndarray, np.ndarray]], **options: object
) -> Counter[tuple[int, str]]:
    """Return the crossings that supervision's `LineZone` finds with `options`."""
    import supervision

    crossings: Counter[tuple[int, str]] = Counter()
    for x in LINE_XS:
        ends = supervision.Point(x, -HEIGHT), supervision.Point(x, 2 * HEIGHT)
        zone = supervision.LineZone(*ends, **options)
        for boxes, ids in frames:
            zone.trigger(supervision.Detections(boxes[ids >= 0], tracker_id=ids[ids >= 0]))
        crossings[x, "forward"], crossings[x, "backward"] = zone.in_count, zone.out_count
    return crossings


def compare_counts(args: argparse.Namespace) -> None:
    """Print each counter's absolute error on the same tracks, summed over clips and directions."""
    from supervision import Position

    counters = {
        "ObjectCounter": count_crossings,
        "LineZone": count_supervision_crossings,
        "LineZone, center": partial(
            count_supervision_crossings, triggering_anchors=[Position.CENTER]
        ),
    }
    for every in 1, 5:
        errors, crossing_count = Counter(), 0
        for seed in range(args.first_seed, args.first_seed + args.clips):
            track, expected = build_tracker(every), Counter()
            frames = [
                (x, track(x, scores)) for x, scores, _ in simulate_detections(seed, every, expected)
            ]
            crossing_count += expected.total()
            for name, count_fn in counters.items():
                actual = count_fn(frames)
                errors[name] += sum(abs(actual[key] - expected[key]) for key in expected)
        print(f"every={every}, {crossing_count} crossings, errors: {dict(errors)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    (speed_parser := subparsers.add_parser("speed")).set_defaults(run=compare_speed)
    speed_parser.add_argument("weights", type=Path)
    speed_parser.add_argument("image_directory", type=Path)
    speed_parser.add_argument("--ultralytics", type=Path, required=True)
    speed_parser.add_argument(
        "--clip", type=Path, help="the video's path; written if it is missing"
    )
    speed_parser.add_argument("--rounds", type=int, default=3)
    (time_parser := subparsers.add_parser("time")).set_defaults(run=time_implementation)
    for name in ("implementation", "weights", "clip"):
        time_parser.add_argument(name)
    for name, run in {"ids": compare_ids, "counts": compare_counts}.items():
        (simulation_parser := subparsers.add_parser(name)).set_defaults(run=run)
        simulation_parser.add_argument("--clips", type=int, default=10)
        simulation_parser.add_argument("--first-seed", type=int, default=100)
    subparsers.choices["ids"].add_argument("--supervision", type=Path)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
