"""A job that is interrupted or shared among ranks writes the same output as one process."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from detectors.cli import commands
from detectors.distributed import read_launcher_shard
from detectors.inference.writers import PredictionWriter
from tests.helpers import make_voc_xml, read_files, run_cli
from tests.video_helpers import (
    draw_squares,
    make_square_detector,
    read_detection_records,
    write_video,
)

OPTIONS = {"lines": {"door": [[40, 0], [40, 64]]}, "crops": True, "labels": "coco"}


@pytest.fixture
def media_directory(tmp_path, monkeypatch):
    """Write 4 groups of 8 frames, in each of which a square crosses x = 40, and a corrupt file."""
    monkeypatch.chdir(tmp_path)
    for row, name in enumerate(["a.mp4", "b", "c.avi", "c.avi.mp4"]):
        frames = [draw_squares(("red", 10 + 7 * n, 10 * row)) for n in range(8)]
        (path := Path("media", name)).parent.mkdir(exist_ok=True)
        if path.suffix:
            write_video(path, frames)
            continue
        path.mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(path / f"{index}.png")
    Path("media/0.jpg").write_text("corrupt")
    return Path("media")


def interrupt_job(detector, result_count, **options):
    """Run a job on `media` that is interrupted after `result_count` new results."""
    append, remaining = PredictionWriter.append, iter(range(result_count))

    def append_or_interrupt(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        append(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PredictionWriter, "append", append_or_interrupt)
        detector.predict_to("out", "media", **options)


def count_predicted_images(detector, **options):
    """Run a job on `media`, and return the number of images that reach the network."""
    predictor, sizes = detector._predictor, []

    def detect(images, config):
        sizes.append(len(images))
        return predictor.detect(images, config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detector, "_predictor", replace(predictor, detect=detect))
        detector.predict_to("out", "media", **options)
    return sum(sizes)


@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_interrupted_job_continues(square_detector, media_directory, has_earlier_output):
    square_detector.predict_to("expected", media_directory, **OPTIONS)
    if has_earlier_output:
        square_detector.predict_to("out", media_directory / "a.mp4")
        earlier_files = read_files(Path("out"))
    interrupt_job(square_detector, 12, **OPTIONS)
    interrupt_job(square_detector, 28, **OPTIONS)
    assert not has_earlier_output or read_files(Path("out")) == earlier_files
    with Path("out/.detectors-progress/0/journal.jsonl").open("a") as journal:
        journal.write('{"files": [["media/c.avi')  # as a kill leaves it
    assert count_predicted_images(square_detector, batch_size=2, **OPTIONS) == 8
    assert read_files(Path("out")) == read_files(Path("expected"))
    assert not Path("out/.detectors-progress").exists()


@pytest.mark.parametrize(
    ("change", "expected_count"),
    [("nothing", 4), ("confidence", 32), ("class names", 32), ("source", 6), ("output", 7)],
)
def test_changed_files_or_options_are_predicted_again(
    square_detector, media_directory, change, expected_count
):
    """The interruption is at the fifth image of the directory `z`, which follows three videos."""
    Path("media/b").rename("media/z")
    interrupt_job(square_detector, 28)
    detector = make_square_detector("rgb") if change == "class names" else square_detector
    options = {"confidence": 0.3} if change == "confidence" else {}
    if change == "source":
        Path("media/z/1.png").unlink()
    elif change == "output":
        Path("out/pictures/z/1.png").unlink()
    assert count_predicted_images(detector, **options) == expected_count
    detector.predict_to("expected", media_directory, **options)
    assert read_files(Path("out")) == read_files(Path("expected"))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "2", "WORLD_SIZE": "8", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (2, 8)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "4"}, (1, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, (0, 1)),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, (1, 2)),
        ({"SLURM_NTASKS": "4"}, (0, 1)),
    ],
)
def test_rank_comes_from_the_launcher(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert read_launcher_shard() == expected


def run_commands(directory, environment, output):
    """Run the jobs of one rank; the corrupt file makes rank 0 of `predict` fail at its end."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(commands, "build_detector", lambda _: make_square_detector())
        options = OPTIONS | {"lines": "{door:[[40,0],[40,64]]}", "draw": False}
        jobs = [
            ("predict", options | {"source": "media"}),
            ("predict", {"source": "media", "crops": True}),
            ("evaluate", {"weights": "w", "dataset__root": "media/b"}),
            ("predict", {"source": "media", "track": True}),
        ]
        for index, (command, overrides) in enumerate(jobs):
            for name, value in (environment | {"SLURM_STEP_ID": index}).items():
                patch.setenv(name, str(value))
            try:
                run_cli(command, output=f"{output}/{index}", **overrides)
            except SystemExit as error:
                assert "1 of 12 files could not be read" in str(error)


@pytest.mark.skipif(not Path("/sys/class/net/lo").exists(), reason="needs Linux's loopback name")
def test_ranks_write_the_output_of_one_process(media_directory, tmp_path, process_context):
    for index in range(8):
        xml = make_voc_xml([("red", 10 + 6 * index, 10, 22 + 6 * index, 22)], 128, 64)
        Path(f"media/b/{index}.xml").write_text(xml)
    environment = {"SLURM_STEP_NUM_TASKS": 3, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        process_context.Process(
            target=run_commands,
            args=(tmp_path, environment | {"SLURM_PROCID": rank}, "out"),
            daemon=True,
        )
        for rank in range(3)
    ]
    for process in processes:
        process.start()
    run_commands(tmp_path, {}, "expected")
    for process in processes:
        process.join(240)
    assert [process.exitcode for process in processes] == [0] * 3
    for name in "012":
        assert read_files(Path("out", name)) == read_files(Path("expected", name))
    ids = {y["track"] for x in read_detection_records(Path("out/3")) for y in x["detections"]}
    assert len(ids - {None}) == 4
    assert not list(tmp_path.rglob(".detectors-[pr]*"))
