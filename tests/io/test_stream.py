"""Streams, from servers that the tests start on the loopback address, and cameras."""

import base64
import functools
import http.server
import io
import itertools
import re
import shutil
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import pytest
from PIL import Image

from detectors.errors import ConfigError, DataError
from detectors.io import hls, stream
from detectors.io.video import VideoReader
from tests.video_helpers import make_moving_square_frames, read_detection_records, write_video

PASSWORD = "s3cr3t"
FRAMES = make_moving_square_frames(50)


@contextmanager
def run_server(handler, tls_context=None):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.daemon_threads, server.connections = True, itertools.count()
        server.sent_count, server.done = 0, threading.Event()
        server.authority = f"admin:{PASSWORD}@127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.done.set()
            server.shutdown()


def encode_jpeg(pixels):
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=95)
    return encoded.getvalue()


def make_mjpeg_handler(*frame_counts, hang_at_end=False):
    """Return a handler whose n-th connection sends `frame_counts[n]` frames; later ones get 503."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            credentials = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
            if self.headers["Authorization"] != f"Basic {credentials}":
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                return self.end_headers()
            if (connection := next(self.server.connections)) >= len(frame_counts):
                return self.send_error(503)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for index in range(frame_counts[connection]):
                    content = encode_jpeg(FRAMES[index % 50])
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(content)}"
                    self.wfile.write(f"{head}\r\n\r\n".encode() + content + b"\r\n")
                    self.server.sent_count += 1
                    time.sleep(0.003)
            if hang_at_end:
                self.server.done.wait()
            return None

    return Handler


class RtspHandler(socketserver.StreamRequestHandler):
    """H.264 over TCP at 25 fps. The first connection closes after 30 frames."""

    SDP = "v=0\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"

    def handle(self):
        method = None
        while method != "PLAY":
            request = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
            method, reply = request.split()[0], re.search(r"CSeq: \d+\r\n", request)[0]
            body = self.SDP * (method == "DESCRIBE")
            reply += "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            self.wfile.write(
                f"RTSP/1.0 200 OK\r\n{reply}Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
        encoder, sequence = av.CodecContext.create("h264", "w"), itertools.count()
        encoder.width, encoder.height, encoder.pix_fmt = 128, 64, "yuv420p"
        encoder.time_base, encoder.options = Fraction(1, 25), {"tune": "zerolatency"}
        with suppress(OSError):
            for index in range(9999 if next(self.server.connections) else 30):
                (packet,) = encoder.encode(av.VideoFrame.from_ndarray(FRAMES[index % 50], "rgb24"))
                units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
                for unit in units:
                    payload_type = 96 | 128 * (unit is units[-1])
                    rtp = (
                        struct.pack(">BBHII", 128, payload_type, next(sequence), 3600 * index, 1)
                        + unit
                    )
                    self.wfile.write(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)
                time.sleep(0.003)


def test_rtsp_stream_reconnects(square_detector, caplog):
    results = []
    with run_server(RtspHandler) as server:
        for result in square_detector.stream(
            f"rtsp://{server.authority}/main", on_error=pytest.fail
        ):
            results.append(result)
            if result.frame > 50:
                break
    assert all(x.names == ["red"] and x.live for x in results)
    assert all(a.frame < b.frame and a.time < b.time for a, b in itertools.pairwise(results))
    assert "reconnecting" in caplog.text and PASSWORD not in caplog.text + repr(results)


def test_reconnect_timeout_ends_job_without_leaking_password(run_predict_cli, tmp_path, capsys):
    with run_server(make_mjpeg_handler(30, 30)) as server, pytest.raises(SystemExit) as exit_info:
        run_predict_cli(
            f"http://{server.authority}/video?token={PASSWORD}", reconnect=0.5, track=True
        )
    assert "after 60 frames, and reconnecting timed out (reconnect=0.5" in str(exit_info.value)
    records, (output_video,) = (
        read_detection_records(tmp_path / "out"),
        tmp_path.glob("out/pictures/*.mp4"),
    )
    assert records[-1]["frame"] == 59 and len(
        list(VideoReader.open(output_video).iter_frames())
    ) == len(records)
    files = [x for x in tmp_path.rglob("*") if x.is_file()]
    outputs = [*capsys.readouterr(), exit_info.value, *files, *(x.read_bytes() for x in files)]
    assert PASSWORD not in str(outputs)


def test_unresponsive_server_times_out(square_detector, monkeypatch):
    monkeypatch.setattr(stream, "READ_TIMEOUT_SECONDS", 0.5)
    errors = []
    with run_server(make_mjpeg_handler(30, hang_at_end=True)) as server:
        list(
            square_detector.stream(
                f"http://{server.authority}", reconnect=0, on_error=errors.append
            )
        )
    assert "reconnecting timed out" in str(errors[0])


def test_slow_consumer_gets_the_latest_frame(square_detector, caplog):
    with run_server(make_mjpeg_handler(9999)) as server:
        results = square_detector.stream(f"http://{server.authority}/video", limit=2)
        first = next(results)
        while server.sent_count < first.frame + 100:
            time.sleep(0.01)
        assert next(results).frame > first.frame + 20
        assert not list(results) and "prediction is slower than the source" in caplog.text


def test_predict_rejects_live_stream_without_limit(square_detector):
    with (
        run_server(make_mjpeg_handler(9999)) as server,
        pytest.raises(ConfigError, match="never ends"),
    ):
        square_detector.predict(f"http://{server.authority}/video")


def test_remote_file_is_read_completely_and_once(square_detector, tmp_path):
    write_video(tmp_path / "a.mp4", FRAMES, movflags="faststart")
    write_video(tmp_path / "a.ts", FRAMES)
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(FRAMES[0]))
    with run_server(
        functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        for name, frames in (
            ("a.mp4", list(range(50))),
            ("a.ts", list(range(50))),
            ("a.jpg", [None]),
        ):
            results = square_detector.predict(
                f"http://{server.authority}/{name}", on_error=pytest.fail
            )
            assert [x.frame for x in results] == frames
        with pytest.raises(DataError, match=r"gone\.mp4 cannot be opened: .*404") as error:
            square_detector.predict(f"http://{server.authority}/gone.mp4")
    assert PASSWORD not in "".join(traceback.format_exception(error.value))


def make_handler_without_length(content):
    """Return a handler that sends `content` without a Content-Length header."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            next(self.server.connections)
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(content)

    return Handler


@pytest.mark.parametrize("name", ["a.ts", "a.h264", "a.jpg"])
def test_file_without_content_length_is_read_once(square_detector, tmp_path, name):
    is_image = name == "a.jpg"
    content = (
        encode_jpeg(FRAMES[0]) if is_image else write_video(tmp_path / name, FRAMES).read_bytes()
    )
    with run_server(make_handler_without_length(content)) as server:
        results = square_detector.predict(f"http://{server.authority}/a", on_error=pytest.fail)
    assert [result.frame for result in results] == ([None] if is_image else list(range(50)))
    assert next(server.connections) == 1


def test_response_paced_in_real_time_is_live_and_ends_if_it_repeats(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "PROBE_SECONDS", 1)
    clock = itertools.count(step=1 / 25)  # one frame interval per packet
    monkeypatch.setattr(stream, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    content = write_video(tmp_path / "a.ts", FRAMES).read_bytes()
    with run_server(make_handler_without_length(content)) as server:
        frames = list(stream.read_url(f"http://{server.authority}/a", 1, 10))
    assert all(frame.live for frame in frames) and frames[-1].number == 49


@pytest.fixture
def tls_context(tmp_path):
    """Return a server context for localhost, whose certificate is `tmp_path / certificate.pem`."""
    if not shutil.which("openssl") or sys.platform != "linux":
        pytest.skip("needs openssl, and FFmpeg uses the system's certificates on macOS and Windows")
    key_path, certificate_path = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"]
    command += ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command, "-keyout", key_path, "-out", certificate_path], check=True)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate_path, key_path)
    return tls_context


def test_https_trusts_the_certificates_that_python_trusts(
    square_detector, tls_context, tmp_path, monkeypatch
):
    write_video(tmp_path / "a.mp4", FRAMES[:3])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with run_server(handler, tls_context) as server:
        url = f"https://localhost:{server.server_address[1]}/a.mp4"
        with pytest.raises(DataError, match="cannot be opened"):
            square_detector.predict(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
        assert len(square_detector.predict(url, on_error=pytest.fail)) == 3


@pytest.mark.parametrize(
    "segment_options", [{}, {"hls_segment_type": "fmp4", "hls_flags": "single_file"}]
)
def test_hls_over_https_reads_every_segment(
    square_detector, tls_context, tmp_path, monkeypatch, segment_options
):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/live/moved.m3u8":
                return super().do_GET()
            credentials = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
            self.send_response(
                302 if self.headers["Authorization"] == f"Basic {credentials}" else 401
            )
            self.send_header("Location", "/a.m3u8")
            return self.end_headers()

    options = {"hls_time": "0.4", "hls_list_size": "0"} | segment_options
    write_video(tmp_path / "a.m3u8", FRAMES[:30], format="hls", **options)
    monkeypatch.setattr(hls, "FFMPEG_CA_FILE", tmp_path / "missing.pem")
    with run_server(functools.partial(Handler, directory=tmp_path), tls_context) as server:
        url = f"https://{server.authority.replace('127.0.0.1', 'localhost')}/live/moved.m3u8"
        with pytest.raises(DataError, match="certificate verify failed") as error:
            square_detector.predict(url)
        assert PASSWORD not in "".join(traceback.format_exception(error.value))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
        results = square_detector.predict(url, on_error=pytest.fail)
        assert [round(x.boxes[0, 0].item() / 2) for x in results] == list(range(30))
        if not segment_options:
            (tmp_path / "a1.ts").unlink()
            errors = []
            square_detector.predict(url, on_error=errors.append)
            assert len(errors) == 1 and "a1.ts cannot be opened: HTTP Error 404" in str(errors[0])


def test_camera_stops_at_limit(run_predict_cli, tmp_path, monkeypatch):
    class Camera:
        def __init__(self, index):
            # On macOS, only the main thread can ask for access to the camera.
            is_open = index == 1 and threading.current_thread() is threading.main_thread()
            self.isOpened, self.get = lambda: is_open, lambda _: 0
            self.read = lambda: (time.sleep(0.002) is None, FRAMES[0][..., ::-1].copy())
            self.release = lambda: released_indices.append(index)

    released_indices = []
    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    assert [x["detections"][0]["label"] for x in run_predict_cli(1, limit=5)] == ["red"] * 5
    assert len(list(VideoReader.open(tmp_path / "out/pictures/camera-1.mp4").iter_frames())) == 5
    assert released_indices == [1]
    with pytest.raises(SystemExit, match="camera 0 cannot be opened"):
        run_predict_cli(0)
