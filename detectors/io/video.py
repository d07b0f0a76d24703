"""Read and write video with PyAV, keeping the timestamp of each frame."""

import errno
import io
import struct
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from detectors.errors import DataError
from detectors.io.frame import (
    DEFAULT_FPS,
    Frame,
    FrameSource,
    PartialReadError,
    describe_corrupt_frames,
)
from detectors.io.image import MAX_PIXELS
from detectors.preprocessing import Pixels

# For other formats FFmpeg derives the duration from the content, so truncation does not show.
FORMATS_WITH_DECLARED_DURATION = frozenset({"mov", "avi", "matroska", "flv", "asf"})
TS_PACKET_SIZES = 188, 192, 204  # bytes; the file size is a multiple of one of these
MATROSKA_MAX_BLOCK_GAP_BYTES = 64
# FFmpeg also opens text files and playlists as video.
NON_VIDEO_FORMATS = frozenset({"tty", "bin", "xbin", "adf", "idf", "concat", "hls", "dash", "sdp"})
# Image formats that use the MP4 container.
STILL_IMAGE_BRANDS = frozenset({"heic", "heix", "mif1", "avif", "crx "})
TIME_BASE = Fraction(1, 90_000)
H264_ENCODER_OPTIONS = {"preset": "superfast", "crf": "23"}
Orientation = tuple[bool, bool, bool]  # transpose, flip_x, flip_y


def get_container_format(container: InputContainer) -> str:
    """Return FFmpeg's first name for the format of `container`, such as "mov"."""
    return container.format.name.partition(",")[0]


class PacketReader:
    """Iterate over the packets of `stream`, then None to flush the decoder; detect data loss."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, fps: float) -> None:
        self.container, self.stream, self.fps = container, stream, fps
        self.format = get_container_format(container)
        self.missing_frame_count = 0  # directly before the current packet
        self._packet_count, self._error_message = 0, ""
        self._last_start = self._last_end = 0.0  # seconds, in any stream
        self._last_byte: int | None = None
        self._file_size = max(container.size or 0, 0)  # 0 if unknown
        self.prefetched_packets: list[av.Packet] = []
        # The Matroska demuxer silently skips corrupt data, which leaves a gap between two packets.
        # WebM stores its alpha channel in such gaps.
        has_alpha = any(key.lower() == "alpha_mode" for key in stream.metadata)
        self._detects_gaps = self.format == "matroska" and not has_alpha

    def __iter__(self) -> Iterator[av.Packet | None]:
        try:
            packets = chain(self.prefetched_packets, self.container.demux())
            for packet in filter(lambda packet: packet.size, packets):
                self._record_packet(packet)
                if packet.stream is self.stream:
                    self._packet_count += 1
                    yield packet
                    self.missing_frame_count = 0
        except av.FFmpegError as error:
            # FFmpeg reports the normal end of an HTTP response without a length as an I/O error.
            if error.errno != errno.EIO or self._file_size:
                self._error_message = str(error.strerror)
        yield None

    def prefetch(self) -> Iterator[av.Packet]:
        """Yield the packets of `stream` as they arrive, and keep them for the iteration."""
        for packet in filter(lambda packet: packet.size, self.container.demux(self.stream)):
            self.prefetched_packets.append(packet)
            yield packet

    def describe_truncation(self, frame_count: int, last_frame_interval: float) -> str | None:
        """Return how the file is truncated, or None if it is complete.

        Args:
            frame_count: The number of frames that were read.
            last_frame_interval: Seconds between the last two frames.
        """
        message = f"is truncated after {frame_count:,} frames"
        tolerance = max(last_frame_interval, 1.5 / self.fps)
        if declared_length := self._describe_declared_length(tolerance):
            return f"{message} (the header declares {declared_length})"
        if self._error_message:
            return f"{message} ({self._error_message})"
        if self.format == "mpegts" and all(self._file_size % size for size in TS_PACKET_SIZES):
            return f"{message} (the last packet is incomplete)"
        return None

    def _record_packet(self, packet: av.Packet) -> None:
        """Update the latest timestamps, and count the frames in a gap before `packet`."""
        if packet.pts is None or not packet.time_base:
            return
        start = float(packet.pts * packet.time_base)
        if self._detects_gaps and packet.pos is not None:
            if packet.pos - (self._last_byte or packet.pos) > MATROSKA_MAX_BLOCK_GAP_BYTES:
                self.missing_frame_count += max(round((start - self._last_start) * self.fps) - 1, 0)
            self._last_byte = max(packet.pos, self._last_byte or 0) + packet.size
        self._last_start = max(self._last_start, start)
        self._last_end = max(
            self._last_end, start + float((packet.duration or 0) * packet.time_base)
        )

    def _describe_declared_length(self, tolerance: float) -> str | None:
        """Return the declared length if the content is more than `tolerance` seconds shorter."""
        stream = self.stream
        if (
            self.format not in FORMATS_WITH_DECLARED_DURATION
            or 0 < stream.frames <= self._packet_count
        ):
            return None
        if self.format == "avi" and stream.time_base:  # `frames` counts empty ticks too
            seconds = float(stream.frames * stream.time_base)
            return (
                f"{round(seconds * self.fps):,}" if self._last_end < seconds - tolerance else None
            )
        # An edit list may hide frames, so compare durations. Audio starts early by its codec delay.
        seconds = (self.container.duration or 0) / av.time_base
        if self._last_end >= seconds - max(
            tolerance, 0.5 if len(self.container.streams) > 1 else 0.1
        ):
            return None
        return f"{stream.frames:,}" if stream.frames else f"{seconds:.1f} s"


class VideoReader:
    """Decode the first video stream of `container`. An instance can be read only once."""

    def __init__(self, container: InputContainer, source: FrameSource) -> None:
        self.container, self.source = container, source
        self.name = "the in-memory video" if source is None else str(source)
        self.format = get_container_format(container)
        cover_art = av.stream.Disposition.attached_pic
        streams = [
            stream for stream in container.streams.video if not stream.disposition & cover_art
        ]
        if not streams or streams[0].codec_context is None:
            container.close()
            raise DataError(f"{self.name} has no decodable video stream")
        self.stream = streams[0]
        self.fps = float(self.stream.average_rate or self.stream.guessed_rate or DEFAULT_FPS)
        if self.format == "avi" and self.stream.guessed_rate:  # the average counts empty ticks
            self.fps = min(self.fps, float(self.stream.guessed_rate))
        self.corrupt_frame_indices: list[int] = []
        self.frame_count = 0  # including corrupt frames
        self.packets = PacketReader(container, self.stream, self.fps)
        self._last_frame_interval = 0.0

    @classmethod
    def open(cls, file: Path | bytes) -> "VideoReader":
        """Open a local video file, or the content of one."""
        source = file if isinstance(file, Path) else None
        target = f"file:{file.absolute()}" if isinstance(file, Path) else io.BytesIO(file)
        try:
            # Prevent a playlist from fetching the URLs that it lists.
            options = {"protocol_whitelist": "file"}
            return cls(av.open(target, "r", container_options=options), source)
        except DataError:
            raise
        except Exception as error:  # PyAV also raises built-in exceptions on invalid headers
            reason = getattr(error, "strerror", error)
            raise DataError(
                f"{source or 'the bytes'} cannot be decoded as an image or a video: {reason}"
            ) from error

    @property
    def is_image_sequence(self) -> bool:
        """Whether the format is an image format, whose files may be concatenated."""
        return self.format == "image2" or self.format.endswith("_pipe")

    def iter_frames(self, every: int = 1) -> Generator[Frame, None, None]:
        """Yield the frames whose index is a multiple of `every`, in display orientation.

        Raises:
            PartialReadError: After the last frame, if frames were corrupt or the file is truncated.
        """
        with self.container:
            reformatter, orientation = VideoReformatter(), None
            for index, time, frame in self._iter_timestamped_frames():
                orientation = orientation or _parse_display_matrix(frame)
                if index % every == 0:
                    pixels = self._to_display_pixels(frame, orientation, reformatter)
                    yield Frame(self.source, pixels, index, time, self.fps)
            if orientation is None:
                raise DataError(f"{self.name} has no decodable frame")
            if problems := self._describe_missing_frames():
                raise PartialReadError(f"{self.name} {', and '.join(problems)}")

    def read_frame_at(self, time: float) -> Pixels | None:
        """Seek to the frame at `time` seconds. Return None if the file cannot be sought exactly."""
        with self.container, suppress(av.FFmpegError):
            first_frame = next(self._decode_frames(), None)
            if first_frame is None or first_frame.pts is None or self.format == "avi":
                return None
            target_pts = first_frame.pts + round(time / first_frame.time_base)
            self.container.seek(target_pts, stream=self.stream)
            for frame in self._decode_frames():
                if frame.pts == target_pts:
                    orientation = _parse_display_matrix(first_frame)
                    return self._to_display_pixels(frame, orientation, VideoReformatter())
                if frame.pts is None or frame.pts > target_pts:
                    break
        return None

    def _to_display_pixels(
        self, frame: av.VideoFrame, orientation: Orientation, reformatter: VideoReformatter
    ) -> Pixels:
        """Convert `frame` to RGB as a player displays it: with square pixels, and oriented."""
        width = max(round(frame.width * float(self.stream.sample_aspect_ratio or 1)), 1)
        if width * frame.height > MAX_PIXELS:
            raise DataError(
                f"{self.name} has frames of {width:,} x {frame.height:,} pixels, which exceeds "
                f"the limit of {MAX_PIXELS:,}"
            )
        rgb_frame = reformatter.reformat(frame, width=width, format="rgb24", threads=1)
        return _apply_orientation(rgb_frame, orientation)

    def _iter_timestamped_frames(self) -> Iterator[tuple[int, float, av.VideoFrame]]:
        """Yield (index, seconds, frame). Times increase from 0 even if timestamps are invalid."""
        origin, last_time = None, -1 / self.fps
        for frame in self._decode_frames():
            # AVI has no presentation timestamps, but the decoder emits frames in DTS order.
            ticks = frame.dts if self.format == "avi" else frame.pts
            time = last_time + 1 / self.fps
            if ticks is not None and self.stream.time_base:
                timestamp = float(ticks * self.stream.time_base)
                if origin is None or timestamp - origin < last_time:
                    origin = timestamp - time
                time = timestamp - origin
            self._last_frame_interval, last_time = time - last_time, time
            yield self.frame_count - 1, time, frame

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the valid frames. Frame threading is off, because it discards decoder errors."""
        for packet in self.packets:
            for _ in range(self.packets.missing_frame_count):
                self._skip_corrupt_frame()
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                frames = []
                self._skip_corrupt_frame()
            for frame in frames:
                if frame.is_corrupt:
                    self._skip_corrupt_frame()
                else:
                    self.frame_count += 1
                    yield frame

    def _skip_corrupt_frame(self) -> None:
        self.corrupt_frame_indices.append(self.frame_count)
        self.frame_count += 1

    def _describe_missing_frames(self) -> list[str]:
        problems = []
        if self.corrupt_frame_indices:
            problems.append(describe_corrupt_frames(self.corrupt_frame_indices))
        if message := self.packets.describe_truncation(self.frame_count, self._last_frame_interval):
            problems.append(message)
        return problems


def _parse_display_matrix(frame: av.VideoFrame) -> Orientation:
    """Return the operations that bring `frame` into display orientation."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _apply_orientation(frame: av.VideoFrame, orientation: Orientation) -> Pixels:
    transpose, flip_x, flip_y = orientation
    pixels: np.ndarray = frame.to_ndarray()
    pixels = cv2.transpose(pixels) if transpose else pixels
    if flip_x or flip_y:
        pixels = cv2.flip(pixels, -1 if flip_x and flip_y else int(flip_x))
    return np.ascontiguousarray(pixels, np.uint8)


def is_video(file: Path | bytes) -> bool:
    """Return whether the content of `file` is a video, regardless of its suffix."""
    with suppress(Exception):  # demuxers raise many types
        video = VideoReader.open(file)
        with video.container as container:
            if (
                video.format in NON_VIDEO_FORMATS
                or container.metadata.get("major_brand") in STILL_IMAGE_BRANDS
            ):
                return False
            if video.is_image_sequence:  # a still image may embed one preview
                return sum(packet.size > 0 for packet in islice(container.demux(), 3)) == 3
            return video.stream.codec_context.width > 0
    return False


def estimate_frame_count(path: Path) -> int:
    """Return the declared duration times the frame rate, or 0 if `path` cannot be opened."""
    with suppress(DataError):
        video = VideoReader.open(path)
        with video.container as container:
            return round((container.duration or 0) / av.time_base * video.fps)
    return 0


def read_duration(path: Path) -> float | None:
    """Return the duration in seconds that the file declares, or None if it declares none."""
    with suppress(DataError), VideoReader.open(path).container as container:
        return container.duration / av.time_base if container.duration else None
    return None


def read_frame(path: Path, index: int, time: float) -> Pixels:
    """Decode one frame by seeking to `time` seconds, or else by decoding up to `index`."""
    if (pixels := VideoReader.open(path).read_frame_at(time)) is not None:
        return pixels
    for frame in VideoReader.open(path).iter_frames(every=max(index, 1)):
        if frame.number == index and frame.pixels is not None:
            return frame.pixels
    raise DataError(f"{path} no longer contains frame {index}")


class VideoWriter:
    """Write an H.264 MP4 file that browsers can play.

    Args:
        fps: The frame rate, which spaces the frames that are written without a time. It is
            also the inverse of the last frame's duration.
        live: Write a fragmented MP4, which remains playable if the process is killed.
        end_time: The time in seconds at which the last frame ends at the latest.
    """

    def __init__(
        self,
        path: Path,
        fps: float,
        width: int,
        height: int,
        *,
        live: bool = False,
        end_time: float | None = None,
    ) -> None:
        self.path = path
        self._end_pts = round(end_time / TIME_BASE) if end_time else 0
        self._frame_duration, self._last_pts = max(round(1 / fps / TIME_BASE), 1), -1
        self._size, self._reformatter = (width, height), VideoReformatter()
        flags = "frag_keyframe+empty_moov+default_base_moof" if live else "faststart"
        self._file = av.open(f"file:{path.absolute()}", "w", "mp4", options={"movflags": flags})
        options = H264_ENCODER_OPTIONS | ({"tune": "zerolatency", "g": "60"} if live else {})
        self._stream = self._file.add_stream("h264", Fraction(fps).limit_denominator(1001), options)
        codec = self._stream.codec_context
        # yuv420p is the pixel format that all browsers play; it requires even dimensions.
        codec.pix_fmt, codec.width, codec.height = "yuv420p", width + width % 2, height + height % 2
        codec.time_base, codec.thread_type, codec.max_b_frames = TIME_BASE, "AUTO", 0
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.IEC61966_2_1
        try:
            self._file.start_encoding()
        except av.FFmpegError as error:
            raise DataError(
                f"{path} cannot be written as a video of {width} x {height}: {error.strerror}"
            ) from error

    def write(self, pixels: Pixels, time: float | None = None) -> None:
        """Encode RGB `pixels` at `time` seconds, resized to the video's size if necessary."""
        width, height = self._size
        image = pixels if pixels.shape[:2] == (height, width) else cv2.resize(pixels, self._size)
        if width % 2 or height % 2:
            image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image, np.uint8), "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        if time is None:
            self._last_pts = 0 if self._last_pts < 0 else self._last_pts + self._frame_duration
        else:
            self._last_pts = max(round(time / TIME_BASE), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, TIME_BASE
        self._encode(frame)

    def close(self) -> None:
        """Flush the encoder and finalize the file."""
        with self._file:
            self._encode(None)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            # The muxer uses only the last packet's duration.
            remaining_ticks = self._end_pts - (packet.pts or 0)
            is_cut = 0 < remaining_ticks < self._frame_duration
            packet.duration = remaining_ticks if is_cut else self._frame_duration
            self._file.mux(packet)
