from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image

from detectors.errors import DataError
from detectors.io.video import VideoReader, VideoWriter, read_duration
from tests.video_helpers import (
    draw_squares,
    list_packet_spans,
    make_moving_square_frames,
    read_detection_records,
    set_display_matrix,
    write_video,
)

VIDEO_FORMATS = [
    ("a.mp4", "h264", None),
    ("a.mkv", "h264", None),
    ("a.webm", "libvpx", None),
    ("a.avi", "mjpeg", None),
    ("a.avi", "h264", None),
    ("a.flv", "h264", None),
    ("00001.MTS", "h264", "mpegts"),
    ("no ending", "mpeg4", "mov"),
    ("camera.264", "h264", "h264"),
    ("camera.mjpeg", "mjpeg", "mjpeg"),
    ("misnamed.jpg", "h264", "mp4"),
]


def read_frames(path):
    return list(VideoReader.open(Path(path)).iter_frames())


def get_left_edges(records):
    return [record["detections"][0]["box"][0] for record in records]


@pytest.mark.parametrize(("name", "codec", "format"), VIDEO_FORMATS)
def test_video_is_detected_by_content(square_detector, tmp_path, name, codec, format):
    write_video(tmp_path / name, make_moving_square_frames(14), codec, format=format)
    results = square_detector.predict(tmp_path, on_error=pytest.fail)
    assert [x.frame for x in results] == list(range(14))
    assert [x.time for x in results] == pytest.approx(np.arange(14) / 25, abs=1e-3)
    assert [float(x.boxes[0, 0]) for x in results] == pytest.approx(range(0, 28, 2), abs=1)
    # Pixels are decoded again on access.
    assert results[12].cached_pixels is None
    assert np.array_equal(results[12].pixels, read_frames(tmp_path / name)[12].pixels)


@pytest.mark.parametrize(("name", "codec"), [("v.webm", "libvpx"), ("v.mp4", "h264")])
@pytest.mark.parametrize(
    "milliseconds",
    [[*range(0, 330, 33), *range(1000, 11_000, 1000)], list(range(0, 80, 4))],
    ids=["variable rate", "slow motion"],
)
def test_timestamps_are_preserved(run_predict_cli, tmp_path, name, codec, milliseconds):
    records = run_predict_cli(
        write_video(tmp_path / name, make_moving_square_frames(20), codec, milliseconds)
    )
    (output,) = tmp_path.glob("out/pictures/*.mp4")
    seconds = pytest.approx(np.array(milliseconds) / 1000, abs=1e-3)
    assert [record["time"] for record in records] == seconds
    assert [frame.time for frame in read_frames(output)] == seconds


@pytest.mark.parametrize(
    ("matrix", "to_stored"),
    [
        ((0, 1, -1, 0), np.rot90),
        ((0, -1, 1, 0), lambda x: np.rot90(x, -1)),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_display_matrix_is_applied_and_colors_are_preserved(
    run_predict_cli, tmp_path, matrix, to_stored
):
    expected = draw_squares(("red", 8, 20), ("blue", 40, 90), width=64, height=128)
    set_display_matrix(
        path := write_video(tmp_path / "假期.mp4", [to_stored(expected)] * 3), *matrix
    )
    records = run_predict_cli(path)
    assert [(x["frame"], x["width"], x["height"]) for x in records] == [
        (n, 64, 128) for n in range(3)
    ]
    boxes = {x["label"]: x["box"][:2] for x in records[2]["detections"]}
    assert boxes == {"red": pytest.approx([8, 20], abs=1), "blue": pytest.approx([40, 90], abs=1)}
    output = read_frames("out/pictures/假期.mp4")[2].pixels.astype(int)
    for position in (26, 14), (96, 46), (60, 5):
        assert np.abs(output[position] - expected[position]).max() < 20


@pytest.mark.parametrize(
    ("name", "is_rotated"), [("a.mp4", False), ("a.mp4", True), ("a.mkv", False), ("a.ts", False)]
)
@pytest.mark.parametrize(("ratio", "width"), [(Fraction(2), 256), (Fraction(3, 4), 96)])
def test_anamorphic_video_is_read_with_square_pixels(
    square_detector, tmp_path, name, is_rotated, ratio, width
):
    path = write_video(
        tmp_path / name, [draw_squares(("red", 40, 20))] * 12, sample_aspect_ratio=ratio
    )
    if is_rotated:
        set_display_matrix(path, 0, 1, 1, 0)  # a transposition
    result = square_detector.predict(path)[2]
    box = [40 * ratio, 20, 52 * ratio, 32]
    assert result.pixels.shape[:2] == ((width, 64) if is_rotated else (64, width))
    assert result.boxes[0, [1, 0, 3, 2] if is_rotated else [0, 1, 2, 3]].tolist() == pytest.approx(
        [float(value) for value in box], abs=2.5
    )


@pytest.mark.parametrize("error_class", [IndexError, MemoryError, NotImplementedError])
@pytest.mark.parametrize(
    ("name", "function"),
    [("a.mp4", "video._parse_display_matrix"), ("a.png", "image._pil_to_array")],
)
def test_any_decoder_error_skips_only_its_file(
    square_detector, tmp_path, monkeypatch, error_class, name, function
):
    write_video(tmp_path / "a.mp4", make_moving_square_frames(2))
    Image.fromarray(draw_squares()).save(tmp_path / "a.png")
    monkeypatch.setattr(f"detectors.io.{function}", Mock(side_effect=error_class))
    errors = []
    results = square_detector.predict(tmp_path, on_error=errors.append)
    assert {result.source.name for result in results} == {"a.mp4", "a.png"} - {name}
    assert len(errors) == 1 and f"{name} cannot be decoded" in str(errors[0])


@pytest.mark.parametrize("source", ["frames", "frames/*/*.png"])
def test_numbered_frames_are_read_in_natural_order(run_predict_cli, tmp_path, source):
    names = [f"frames/clip{2 + 8 * (index // 12)}/{index + 1}.png" for index in range(24)]
    for name, pixels in zip(names, make_moving_square_frames(24), strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    records = run_predict_cli(source, draw=False)
    assert [Path(record["source"]).as_posix() for record in records] == names


def test_writer_produces_browser_compatible_h264(tmp_path):
    writer = VideoWriter(path := tmp_path / "a.mp4", 30000 / 1001, 63, 47)
    for pixels in [draw_squares(width=63, height=47)] * 29 + [draw_squares()]:
        writer.write(pixels)
    writer.close()
    with av.open(path) as file:
        (stream,) = file.streams
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert (codec.width, codec.height, stream.frames) == (64, 48, 30)
        assert float(stream.average_rate) == pytest.approx(29.97, abs=1e-3)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    with pytest.raises(DataError, match="cannot be written"):
        VideoWriter(tmp_path / "nowhere/a.mp4", 30, 64, 48)


def test_frame_stride_preserves_indices_and_timestamps(run_predict_cli, tmp_path):
    records = run_predict_cli(
        write_video(tmp_path / "a.mp4", make_moving_square_frames(22)), every=5
    )
    assert [(x["frame"], x["time"]) for x in records] == [(n, n / 25) for n in range(0, 22, 5)]
    assert get_left_edges(records) == pytest.approx([0, 10, 20, 30, 40], abs=1)
    assert read_frames("out/pictures/a.mp4")[-1].time == pytest.approx(0.8)


@pytest.mark.parametrize(("frame_count", "every"), [(22, 5), (20, 10), (21, 10), (4, 100)])
def test_frame_stride_preserves_duration(run_predict_cli, tmp_path, frame_count, every):
    path = write_video(tmp_path / "a.mp4", make_moving_square_frames(frame_count))
    run_predict_cli(path, every=every)
    duration = read_duration(tmp_path / "out/pictures/a.mp4")
    assert duration == pytest.approx(frame_count / 25, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mjpeg"), ("a.mp4", "h264"), ("a.mkv", "mjpeg")]
)
def test_corrupt_frame_is_skipped_and_counted(run_predict_cli, tmp_path, name, codec):
    content = bytearray(
        (path := write_video(tmp_path / name, make_moving_square_frames(50), codec)).read_bytes()
    )
    start, size = list_packet_spans(path)[19]
    start -= 8 * name.endswith("mkv")  # include the block header
    content[start : start + size] = bytes(size)
    path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"has \d+ corrupt frames?, skipped"):
        run_predict_cli(path, draw=False)
    records = read_detection_records(tmp_path / "out")
    assert len(records) >= (36 if name.endswith("mkv") else 49)  # Matroska loses the entire cluster
    assert [x["frame"] for x in records[-10:]] == list(range(40, 50))
    assert get_left_edges(records[-10:]) == pytest.approx(range(80, 100, 2), abs=1)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.avi", "mjpeg", {}),
        ("a.mp4", "h264", {"movflags": "faststart"}),
        ("a.mkv", "mjpeg", {}),
        ("a.flv", "h264", {}),
    ],
)
def test_truncated_file_is_reported(
    run_predict_cli, square_detector, tmp_path, caplog, name, codec, options
):
    path = write_video(tmp_path / name, make_moving_square_frames(50), codec, **options)
    path.write_bytes(path.read_bytes()[: list_packet_spans(path)[44][0]])
    with pytest.raises(
        SystemExit, match=r"truncated after 44 frames \(the header declares (50|2\.. s)"
    ):
        run_predict_cli(path, draw=False)
    assert len(read_detection_records(tmp_path / "out")) == len(square_detector.predict(path)) == 44
    assert "is truncated" in caplog.text


def test_transport_stream_with_incomplete_packet_is_reported(run_predict_cli, tmp_path):
    path = write_video(tmp_path / "a.ts", make_moving_square_frames(9))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(SystemExit, match="the last packet is incomplete"):
        run_predict_cli(path, draw=False)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv"])
def test_audio_longer_than_video_is_not_truncation(run_predict_cli, tmp_path, name):
    path = write_video(tmp_path / name, make_moving_square_frames(10), audio_seconds=3)
    assert len(run_predict_cli(path, draw=False)) == 10


def test_unreadable_video_does_not_end_the_job(run_predict_cli, tmp_path):
    valid_path = write_video(tmp_path / "b.mp4", make_moving_square_frames(3))
    (tmp_path / "a.mp4").write_bytes(valid_path.read_bytes()[:300])
    with pytest.raises(SystemExit, match="1 of 2 files could not be read"):
        run_predict_cli(".")
    assert [x["source"] for x in read_detection_records(tmp_path / "out")] == ["b.mp4"] * 3


def test_animations_are_videos_and_tiff_pages_are_images(
    run_predict_cli, square_detector, tmp_path
):
    first, *rest = map(Image.fromarray, make_moving_square_frames(30)[::10])
    for name in ("a.gif", "b.webp", "c.tif"):
        options = {"duration": [50, 200, 50], "lossless": True}
        first.save(tmp_path / name, save_all=True, append_images=rest, **options)
    records = run_predict_cli(".")
    assert get_left_edges(records) == [0, 20, 40] * 3
    assert [x.get("time") for x in records] == [0, 0.05, 0.25] * 2 + [None] * 3
    output = sorted(x.name for x in tmp_path.glob("out/pictures/[!.]*"))
    assert output == ["a.gif.mp4", "b.webp.mp4", *(f"c-00000{n}.tif" for n in range(3))]
    assert np.array_equal(square_detector.predict("c.tif")[2].pixels, rest[1])


def test_video_is_read_from_bytes(square_detector, tmp_path):
    results = square_detector.predict(
        write_video(tmp_path / "a.mp4", make_moving_square_frames(4)).read_bytes()
    )
    assert [(x.source, x.frame, x.names) for x in results] == [(None, n, ["red"]) for n in range(4)]
