"""The prediction job reports every skipped file and never overwrites a user's file."""

import errno
import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from detectors.errors import DataError
from detectors.output import OutputDirectory
from tests.helpers import read_files
from tests.video_helpers import (
    draw_squares,
    make_moving_square_frames,
    make_square_detector,
    read_detection_records,
)

RED_SQUARE = draw_squares(("red", 8, 8))
THREE_SQUARES = draw_squares(("red", 8, 8), ("green", 40, 8), ("blue", 80, 8))


def write_images(*names, pixels=RED_SQUARE):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name, "PNG" if "." not in name else None)


def get_sources(records):
    return [record["source"] for record in records]


def test_every_file_is_predicted_on_or_reported(run_predict_cli, tmp_path, capsys):
    write_images("d/a.JPG", "d/b.gif", "d/no ending", "d/.hidden.png", "d/z/e.png")
    Path("d/notes.txt").write_text("not an image\n" * 500)
    Path("d/list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.JPG\n")
    Path("d/IMG_1.HEIC").write_bytes(b"\0\0\0\x1cftypheic" + bytes(64))
    Path("d/c.jpg").symlink_to("gone")
    Path("d/loop").symlink_to(".")
    os.mkfifo("d/pipe.png")
    with pytest.raises(SystemExit, match="3 of 7 files could not be read"):
        run_predict_cli("d")
    assert get_sources(read_detection_records(tmp_path / "out")) == [
        "d/a.JPG",
        "d/b.gif",
        "d/no ending",
        "d/z/e.png",
    ]
    stdout, skipped_log = capsys.readouterr().out, Path("out/skipped.log").read_text()
    for name in (
        "IMG_1.HEIC",
        "c.jpg",
        "pipe.png",
        "notes.txt",
        "list.m3u8",
        ".hidden.png",
        "loop",
    ):
        assert name in stdout and name in skipped_log


def test_unreadable_file_warns_in_directory_and_raises_if_explicit(
    square_detector, tmp_path, caplog
):
    write_images(f"{tmp_path}/b.png")
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    (tmp_path / "c.xml").write_text("<a/>")
    assert [x.source.name for x in square_detector.predict(tmp_path)] == ["b.png"]
    assert "a.png" in caplog.text and "c.xml" in caplog.text
    with pytest.raises(DataError, match=r"a\.png"):
        square_detector.predict([tmp_path / "a.png", tmp_path / "b.png"])
    errors = []
    assert (
        len(
            square_detector.predict(
                [tmp_path / "gone.png", RED_SQUARE, 1.5], on_error=errors.append
            )
        )
        == 1
    )
    assert len(errors) == 2


@pytest.mark.parametrize("source", [".", "**/*.jpg"])
@pytest.mark.parametrize("output", [None, ".", "out"])
def test_job_does_not_read_previous_outputs(run_predict_cli, tmp_path, source, output):
    write_images("1.jpg", "a/2.jpg")
    run_predict_cli(source, output=output, crops=True, labels="yolo")
    run_predict_cli(source, output=output)
    assert get_sources(run_predict_cli(source, output="last")) == ["1.jpg", "a/2.jpg"]


@pytest.mark.parametrize("user_file", ["pictures/IMG_1.jpg", "detections.jsonl"])
@pytest.mark.parametrize("has_previous_job", [False, True])
def test_user_files_are_not_overwritten(run_predict_cli, user_file, has_previous_job):
    write_images("new/IMG_1.jpg", "old/IMG_0.jpg")
    if has_previous_job and user_file.startswith("pictures"):
        run_predict_cli("old", output="home")
    (path := Path("home", user_file)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    with pytest.raises(SystemExit, match="was not written by this command"):
        run_predict_cli("new", output="home")
    assert path.read_text() == "mine"


def test_concurrent_job_is_rejected(run_predict_cli, tmp_path):
    write_images("a.jpg")
    with (
        OutputDirectory(tmp_path / "out", "evaluate").lock(),
        pytest.raises(SystemExit, match="another job is writing"),
    ):
        run_predict_cli("a.jpg")
    assert len(run_predict_cli("a.jpg")) == 1


def test_output_paths_are_unique(run_predict_cli):
    write_images("a.gif", "a.gif.jpg", pixels=THREE_SQUARES)
    for index, names in enumerate([("+", "=", "/"), ("Dog", "dog", "..")]):
        run_predict_cli("a.*", make_square_detector(names), f"out{index}", crops=True)
        directories = list(Path(f"out{index}/crops").glob("[!.]*"))
        assert len({x.name.lower() for x in directories}) == 3
        assert [len(list(x.iterdir())) for x in directories] == [2, 2, 2]
        assert len(list(Path(f"out{index}/pictures").glob("[!.]*"))) == 2


def test_reaching_max_detections_is_reported(run_predict_cli, square_detector, capsys, caplog):
    write_images("a.png", pixels=THREE_SQUARES)
    (record,) = run_predict_cli("a.png", max_detections=2)
    assert record["capped"] and "reached max_detections=2" in capsys.readouterr().out
    assert "capped" not in run_predict_cli("a.png", max_detections=4)[0]
    assert "max_detections" not in capsys.readouterr().out
    assert square_detector.predict(THREE_SQUARES, max_detections=2, tile=96)[0].capped
    assert "reached max_detections=2" in caplog.text


def test_a_frame_is_copied_before_its_source_reuses_it(square_detector, tmp_path):
    frames, buffer = make_moving_square_frames(12), RED_SQUARE.copy()

    def iter_reused_buffer():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "stack.tif", save_all=True, append_images=rest)
    for source in (
        iter_reused_buffer(),
        [iter_reused_buffer()],
        ImageSequence.Iterator(Image.open(tmp_path / "stack.tif")),
    ):
        results = square_detector.predict(source)
        assert [int(x.boxes[0, 0]) for x in results] == list(range(0, 24, 2))
        assert np.array_equal([x.pixels for x in results], frames)


def test_rejected_or_failed_job_writes_nothing(run_predict_cli, tmp_path):
    write_images("a.jpg")
    Path("b.jpg").write_bytes(b"")
    for source, overrides in [("a.jpg", {"every": 0}), ("a.jpg", {"labels": "x"}), ("b.jpg", {})]:
        with pytest.raises(SystemExit):
            run_predict_cli(source, **overrides)
    assert not (tmp_path / "out").exists()


def test_a_result_is_indexed_like_its_tensors(square_detector):
    encoded = io.BytesIO()
    Image.fromarray(draw_squares(("red", 8, 8), ((30, 150, 30), 40, 8))).save(encoded, "PNG")
    (result,) = square_detector.predict(encoded.getvalue())
    assert result[result.scores > 0.8].records() == [
        {"box": [8, 8, 20, 20], "score": round(230 / 256, 5), "label": "red"}
    ]
    for index in (1, -1, [1], slice(1, None), np.array([False, True]), result.labels == 1):
        assert result[index].names == ["green"] and result[index].boxes.shape == (1, 4)
    assert [x.names for x in result] == [["red"], ["green"]] and result[[]].records() == []
    assert repr(result) == "<Result of an image (128 x 64): 1 red, 1 green>"
    with pytest.raises(DataError, match="the bytes cannot be decoded"):
        square_detector.predict(b"not an image")


def test_the_stored_tile_and_value_range_are_used(tmp_path):
    large = np.full((512, 1024, 3), 70, np.uint8)
    large[300:308, 700:708] = 230, 30, 30
    tiled_detector = make_square_detector(tile=128)
    assert tiled_detector.predict(large)[0].boxes.tolist() == [[700, 300, 708, 308]]
    assert len(tiled_detector.predict(large, tile=False)[0]) == 0

    Image.fromarray(np.full((8, 8), 1000, np.uint16)).save(tmp_path / "deep.png")
    uint16_sources = [
        tmp_path / "deep.png",
        Image.open(tmp_path / "deep.png"),
        np.full((8, 8), 1000, np.uint16),
    ]
    assert [
        x.pixels.max() for x in make_square_detector(value_range=(0, 4000)).predict(uint16_sources)
    ] == [64] * 3


@pytest.mark.parametrize("is_edited", [False, True])
def test_repeated_job_removes_stale_output_but_not_edited_labels(run_predict_cli, is_edited):
    write_images("a/1.jpg", "b/2.jpg")
    run_predict_cli("a", crops=True, labels="yolo")
    if is_edited:
        Path("out/labels/labels/train/1.txt").write_text("")
    labels = {f"labels/{name}" for name in read_files(Path("out/labels"))} if is_edited else set()
    run_predict_cli("b")
    assert read_files(Path("out")).keys() == {"detections.jsonl", "pictures/2.jpg", *labels}


def test_failed_job_keeps_previous_output(run_predict_cli, monkeypatch):
    write_images("a/1.jpg", "b/1.jpg", "b/2.jpg")
    run_predict_cli("a")
    expected_files, save = read_files(Path("out")), Image.Image.save

    def save_until_full(image, path, **options):
        if path.name == "2.jpg":
            raise OSError(errno.ENOSPC, "No space left on device")
        save(image, path, **options)

    monkeypatch.setattr(Image.Image, "save", save_until_full)
    with pytest.raises(SystemExit, match="disk is full"):
        run_predict_cli("b")
    assert read_files(Path("out")) == expected_files


@pytest.mark.parametrize("name", ["detections.jsonl", "pictures/1.jpg"])
def test_edited_output_is_not_replaced(run_predict_cli, name):
    write_images("a/1.jpg")
    run_predict_cli("a")
    Path("out", name).write_text("edited")
    with pytest.raises(SystemExit, match="was modified"):
        run_predict_cli("a")


def test_source_among_stale_output_is_not_removed(run_predict_cli):
    write_images("a/1.jpg")
    run_predict_cli("a", crops=True)
    with pytest.raises(SystemExit, match="would replace the source"):
        run_predict_cli("out/crops")
