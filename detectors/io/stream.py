"""Read cameras and network streams, dropping the frames that the consumer is too slow for."""

import logging
import ssl
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import count

import av
import cv2
import numpy as np

from detectors.errors import DataError
from detectors.io import hls
from detectors.io.frame import DEFAULT_FPS, Frame, PartialReadError
from detectors.io.urls import SUPPORTED_SCHEMES, get_url_scheme
from detectors.io.video import VideoReader
from detectors.sanitizing import redact_url

logger = logging.getLogger(__name__)
READ_TIMEOUT_SECONDS = 10.0  # a connection without data for this long is closed
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 2.0  # between reconnection attempts
# FFmpeg synthesizes the timestamps of these formats.
FORMATS_WITHOUT_TIMESTAMPS = frozenset({"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"})
STREAM_OPTIONS = {"analyzeduration": "500000"}  # microseconds probed before the first frame
RTSP_OPTIONS = STREAM_OPTIONS | {"rtsp_flags": "prefer_tcp"}  # UDP loses packets
# These resume an interrupted file download.
HTTP_OPTIONS = STREAM_OPTIONS | {"reconnect": "1", "reconnect_delay_max": "3"}
# A response without a length is a file if it ends within the probe, or outpaces real time.
PROBE_SECONDS = 2.0
MAX_LIVE_SPEED = 3.0  # seconds of video per second, in the second half of the probe
MAX_LIVE_BACKLOG_SECONDS = 60.0  # of video that a live server may send at once
FrameGenerator = Generator[Frame, None, None]


def read_camera(index: int, every: int) -> Iterator[Frame]:
    """Yield the latest frames of camera `index`, with the frame stride `every`.

    OpenCV is used because it indexes cameras on every platform. The camera is opened in the calling
    thread, since macOS can request camera permission only in the main thread.
    """
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    camera = cv2.VideoCapture(index)
    if not camera.isOpened():
        raise DataError(f"camera {index} cannot be opened")
    fps = camera.get(cv2.CAP_PROP_FPS)
    fps = fps if fps > 0 else DEFAULT_FPS

    def capture_frames() -> FrameGenerator:
        start_time = None
        try:
            for frame_index in count():
                is_read, image = camera.read()
                if not is_read:
                    raise DataError(f"camera {index} stopped after {frame_index:,} frames")
                now = time.monotonic()
                start_time = start_time or now
                if frame_index % every == 0:
                    pixels = np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)
                    yield Frame(index, pixels, frame_index, now - start_time, fps, live=True)
        finally:
            camera.release()

    return _iter_latest_frames(capture_frames(), f"camera {index}", threading.Event())


def read_url(url: str, every: int, reconnect_timeout: float) -> Iterator[Frame]:
    """Yield all frames of a remote file, or the latest frames of a live stream.

    Args:
        url: An RTSP or HTTP URL, which may contain credentials.
        every: The frame stride.
        reconnect_timeout: Seconds to keep reconnecting after a live stream is interrupted.
    """
    video = _connect(url, READ_TIMEOUT_SECONDS)
    if _is_live_stream(video, url):
        stop = threading.Event()
        frames = _read_with_reconnect(video, url, every, reconnect_timeout, stop)
        yield from _iter_latest_frames(frames, video.name, stop)
    elif video.is_image_sequence:
        yield from (Frame(frame.source, frame.pixels) for frame in video.iter_frames(every))
    else:
        yield from video.iter_frames(every)


def _is_live_stream(video: VideoReader, url: str) -> bool:
    """Return whether `video` is a live stream, as opposed to a file."""
    if video.container.duration is not None:
        return False
    if video.format in ("hls", "dash"):
        return True
    if (video.container.size or 0) > 0:
        return False
    is_http = get_url_scheme(url) in ("http", "https")
    return not is_http or video.format == "mpjpeg" or _arrives_in_real_time(video)


def _arrives_in_real_time(video: VideoReader) -> bool:
    """Prefetch packets for up to `PROBE_SECONDS`, and return whether they are paced as if live."""
    start_time, midpoint_time, midpoint_position = time.monotonic(), 0.0, 0.0
    try:
        for packet_count, _ in enumerate(video.packets.prefetch()):
            elapsed, position = time.monotonic() - start_time, packet_count / video.fps
            if position > MAX_LIVE_BACKLOG_SECONDS:
                break
            if elapsed < PROBE_SECONDS / 2:
                midpoint_time, midpoint_position = elapsed, position
            elif elapsed >= PROBE_SECONDS:
                return position - midpoint_position < MAX_LIVE_SPEED * (elapsed - midpoint_time)
    except av.ExitError:  # a read timeout, after which a live stream reconnects
        return True
    except av.FFmpegError:  # decoding reports the truncation
        pass
    return False


def _connect(url: str, timeout: float) -> VideoReader:
    """Open `url` within `timeout` seconds. Errors contain only the redacted URL."""
    name, scheme = redact_url(url), get_url_scheme(url) or ""
    if scheme not in SUPPORTED_SCHEMES:
        raise DataError(
            f"source: the URL scheme must be one of {', '.join(SUPPORTED_SCHEMES)}; got {name}"
        )
    try:
        normalized_url, timeouts = scheme + url[len(scheme) :], (timeout, READ_TIMEOUT_SECONDS)
        options = RTSP_OPTIONS if scheme.startswith("rtsp") else HTTP_OPTIONS
        if ca_file := ssl.get_default_verify_paths().cafile:
            # The TLS library in PyAV's wheels does not find the certificates of every system.
            options = options | {"ca_file": ca_file}
        download = None
        if hls.needs_python_download(url):
            download = hls.build_downloader(READ_TIMEOUT_SECONDS)
            options = options | {"http_persistent": "0"}  # it would reuse FFmpeg's own connection
        # `ca_file` is unused on an http:// URL, unless it redirects to https://.
        with warnings.catch_warnings(action="ignore", category=av.UnusedOptionWarning):
            container = av.open(
                normalized_url, "r", container_options=options, timeout=timeouts, io_open=download
            )
        return VideoReader(container, name)
    except av.FFmpegError as error:
        reason = "the connection timed out" if isinstance(error, av.ExitError) else error.strerror
    # Outside the handler, so that no traceback shows PyAV's error, which contains the credentials.
    raise DataError(f"{name} cannot be opened: {reason}")


def _read_with_reconnect(
    video: VideoReader, url: str, every: int, reconnect_timeout: float, stop: threading.Event
) -> FrameGenerator:
    """Yield the frames of a live stream, with indices and times that increase across reconnects."""
    name, start_time, previous_frame_count, frame_time = video.name, None, 0, 0.0
    deadline, backoff = time.monotonic() + reconnect_timeout, INITIAL_BACKOFF_SECONDS
    probed_packets = video.packets.prefetched_packets
    while True:
        time_offset = None
        with suppress(DataError), closing(video.iter_frames(every)) as frames:
            for frame in frames:
                now = time.monotonic()
                start_time = start_time or now
                elapsed = now - start_time
                if time_offset is None:
                    # The timestamps of the previous connection may be ahead of the wall clock.
                    next_time = max(elapsed, frame_time + 1 / DEFAULT_FPS)
                    time_offset = next_time if previous_frame_count else 0.0
                if video.format in FORMATS_WITHOUT_TIMESTAMPS:
                    frame_time = elapsed
                else:
                    frame_time = time_offset + (frame.time or 0)
                frame_index = previous_frame_count + (frame.number or 0)
                yield frame._replace(number=frame_index, time=frame_time, live=True)
        previous_frame_count += video.frame_count
        if video.corrupt_frame_indices:
            logger.warning(
                "Skipped %d corrupt frames of %s.", len(video.corrupt_frame_indices), name
            )
        if time_offset is not None:  # a connection without frames does not reset the timeout
            deadline, backoff = time.monotonic() + reconnect_timeout, INITIAL_BACKOFF_SECONDS
            logger.warning(
                "%s disconnected after %d frames; reconnecting.", name, previous_frame_count
            )
        while True:
            if stop.wait(min(backoff, max(deadline - time.monotonic(), 0))):
                return
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise PartialReadError(
                    f"{name} disconnected after {previous_frame_count:,} frames, and reconnecting "
                    f"timed out (reconnect={reconnect_timeout:g} seconds)"
                )
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            with suppress(DataError):
                video = _connect(url, min(max(remaining_seconds, 1), READ_TIMEOUT_SECONDS))
                break
        if probed_packets and _starts_with_packet(video, probed_packets[0]):
            video.container.close()  # a file, whose download was as slow as a live stream
            return


def _starts_with_packet(video: VideoReader, expected: av.Packet) -> bool:
    """Return whether the first packet of `video` has the timestamp and content of `expected`."""
    with suppress(av.FFmpegError):
        for packet in video.packets.prefetch():
            return packet.pts == expected.pts and bytes(packet) == bytes(expected)
    return False


def _iter_latest_frames(
    frames: FrameGenerator, name: str, stop: threading.Event
) -> Iterator[Frame]:
    """Read `frames` in a thread and yield the latest one. Set `stop` when the consumer exits."""
    pending: list[Frame | Exception | None] = []  # at most one frame, then an error or None
    condition, dropped_count = threading.Condition(), 0

    def read_frames() -> None:
        nonlocal dropped_count
        final_item = None
        try:
            with closing(frames):
                for frame in frames:
                    if stop.is_set():
                        return
                    with condition:
                        dropped_count += len(pending)
                        pending[:] = [frame]
                        condition.notify()
        except Exception as error:
            final_item = error
        with condition:
            pending.append(final_item)
            condition.notify()

    thread = threading.Thread(target=read_frames, daemon=True)
    thread.start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: pending)
                frame = pending.pop(0)
            if frame is None:
                return
            if isinstance(frame, Exception):
                raise frame
            yield frame
    finally:
        stop.set()
        thread.join(MAX_BACKOFF_SECONDS)
        if dropped_count:
            logger.warning(
                "Dropped %d frames of %s: prediction is slower than the source.",
                dropped_count,
                name,
            )
