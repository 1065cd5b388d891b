"""The windows of a URL or a pipe, as its frames arrive. No window spans an interruption."""

import math
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from vidprep.errors import DecodeError
from vidprep.inference.records import DroppedWindows, Gap
from vidprep.inference.windows import EncodedWindow, FrameGroup, FrameGrouper, WindowSettings
from vidprep.manifests import TIME_TOLERANCE_SECONDS
from vidprep.media import (
    FrameEncoder,
    Interruption,
    Picture,
    Size,
    StreamDecoder,
    StreamFrame,
    StreamReceiver,
    find_sampled_frames,
)

type StreamItem = EncodedWindow | Gap | DroppedWindows

# Frames are kept uncompressed up to this many pixels in total, which is 256 MiB in 4:2:0.
_MAX_BUFFERED_PIXELS = 256 * 2**20 * 2 // 3


def read_stream_windows(
    source: str, name: str, settings: WindowSettings, *, max_latency_seconds: float, reconnect_seconds: float
) -> Generator[StreamItem]:
    """Yield each window, each window that is dropped, and each gap both when it starts and when it ends."""
    receiver = StreamReceiver(source, max_latency_seconds=max_latency_seconds, reconnect_seconds=reconnect_seconds)
    with closing(receiver):
        reader = _StreamWindowReader(receiver, settings)
        yield from reader.read_windows()
        receiver.raise_if_failed()
    if not reader.has_windows:
        raise DecodeError(f"Cannot read {name}: it ended before any window was complete. Check that it plays.")


class _Frame:
    """Which frames a window needs is known only when it ends, so a frame is encoded on demand."""

    def __init__(self, timestamp: Fraction, picture: Picture) -> None:
        self.timestamp = timestamp
        self.picture: Picture | None = picture
        # None after encoding if the frame is corrupt.
        self.jpeg: bytes | None = None


class _Segment:
    """The frames between two interruptions."""

    def __init__(self, settings: WindowSettings, first_frame: StreamFrame) -> None:
        self.grouper = FrameGrouper[_Frame](settings, first_frame.timestamp)
        self.first_timestamp = first_frame.timestamp
        # Whether `fps` selects a frame depends on the next frame's time, so the last frame is not yet in `grouper`.
        self.last_frame = first_frame
        self._fps = settings.fps
        self._encoder = FrameEncoder(settings.short_side, settings.quality)
        self._frame_size: Size | None = None
        # The grouper holds the only strong references, so a frame that it has released costs no encoding.
        self._unencoded_frames: deque[weakref.ref[_Frame]] = deque()

    def store_last_frame(self, end: Fraction) -> None:
        """`end` is the time until which that frame is on screen."""
        timestamp, picture, _ = self.last_frame
        if self._fps and timestamp != self.first_timestamp:
            boundaries = np.array([timestamp - self.first_timestamp, end - self.first_timestamp], np.float64)
            if not find_sampled_frames(boundaries, self._fps).item():
                return
        frame = _Frame(timestamp, picture)
        self.grouper.add_frame(frame)
        if not isinstance(picture.data, bytes):
            self._unencoded_frames.append(weakref.ref(frame))
            max_frame_count = _MAX_BUFFERED_PIXELS // (picture.data.width * picture.data.height)
            while len(self._unencoded_frames) > max_frame_count:
                if oldest_frame := self._unencoded_frames.popleft()():
                    self.encode_frame(oldest_frame)

    def encode_frame(self, frame: _Frame) -> bytes | None:
        if frame.picture:
            with suppress(DecodeError):  # A corrupt Motion-JPEG frame is only detected here.
                encoded_frame = self._encoder.encode_picture(frame.picture, self._frame_size)
                self._frame_size = encoded_frame.size
                frame.jpeg = bytes(encoded_frame.data)
            frame.picture = None
        return frame.jpeg


class _StreamWindowReader:
    def __init__(self, receiver: StreamReceiver, settings: WindowSettings) -> None:
        self._receiver = receiver
        self._settings = settings
        self._decoder = StreamDecoder()
        self._segment: _Segment | None = None
        self._open_gap: Gap | None = None
        # The ends of the last window and of the last frame.
        self._window_end_seconds = 0.0
        self._frame_end_seconds = 0.0
        self.has_windows = False

    def read_windows(self) -> Iterator[StreamItem]:
        for item in self._decoder.decode_packets(self._receiver.iterate_packets()):
            if isinstance(item, Interruption):
                yield from self._finish_segment(is_whole_video=False)
                yield from self._start_gap(item)
            elif self._segment is None:
                # A live source's first window does not wait to see whether the video is short.
                is_short_video_possible = not self._open_gap and not item.source_packet.connection.is_live
                settings = self._settings if is_short_video_possible else replace(self._settings, max_single_seconds=0)
                self._segment = _Segment(settings, item)
            else:
                self._segment.store_last_frame(end=item.timestamp)
                self._segment.last_frame = item
                for group in self._segment.grouper.advance_to(item.timestamp):
                    yield from self._create_window(self._segment, group)
        yield from self._finish_segment(is_whole_video=not self._open_gap)
        yield from self._end_gap(self._frame_end_seconds)

    def _finish_segment(self, *, is_whole_video: bool) -> Iterator[StreamItem]:
        """A segment that is shorter than a window is scored only if it is the whole video."""
        segment = self._segment
        if segment is None:
            return
        self._segment = None
        end = segment.last_frame.timestamp + 1 / self._decoder.measure_frame_rate()
        self._frame_end_seconds = float(end)
        segment.store_last_frame(end)
        if is_whole_video or end - segment.first_timestamp + TIME_TOLERANCE_SECONDS >= self._settings.window_seconds:
            yield from self._create_window(segment, segment.grouper.create_last_group(end))

    def _create_window(self, segment: _Segment, group: FrameGroup[_Frame]) -> Iterator[StreamItem]:
        start_seconds = float(group.start)
        end_seconds = float(group.end)
        window: EncodedWindow | DroppedWindows | None = DroppedWindows(start_seconds, end_seconds, window_count=1)
        if not self._receiver.is_consumer_late():
            window = self._encode_window(segment, group)
        if window is None:
            yield from self._start_gap(Interruption("damaged"))
            return
        yield from self._end_gap(start_seconds)
        self._window_end_seconds = end_seconds
        self.has_windows = True
        yield window

    def _encode_window(self, segment: _Segment, group: FrameGroup[_Frame]) -> EncodedWindow | None:
        """Return None if a needed frame is corrupt."""
        frame_rate = self._settings.limit_frame_rate(self._decoder.measure_frame_rate())
        jpegs = {}
        for offset in sorted(self._settings.list_needed_frames(len(group.frames), frame_rate)):
            jpeg = segment.encode_frame(group.frames[offset])
            if jpeg is None:
                return None
            jpegs[offset] = jpeg
        timestamps = [float(frame.timestamp) for frame in group.frames]
        return EncodedWindow(float(group.start), float(group.end), timestamps, frame_rate, jpegs)

    def _start_gap(self, interruption: Interruption) -> Iterator[Gap]:
        """A gap lasts from the end of one window to the start of the next, and is named after its first cause.

        A lost connection often cuts its last frame short, so it replaces an earlier cause.
        """
        previous_cause = self._open_gap.cause if self._open_gap else None
        if previous_cause is None or (interruption.cause == "disconnected" and previous_cause != "disconnected"):
            self._open_gap = Gap(self._window_end_seconds, None, interruption.cause, interruption.message)
            yield self._open_gap

    def _end_gap(self, end_seconds: float) -> Iterator[Gap | DroppedWindows]:
        gap = self._open_gap
        if gap is None:
            return
        self._open_gap = None
        end_seconds = max(end_seconds, gap.start_seconds)
        yield replace(gap, end_seconds=end_seconds)
        if gap.cause == "overloaded":  # These are the windows that would have overlapped the gap.
            overlap_seconds = end_seconds - gap.start_seconds + self._settings.window_seconds
            window_count = max(1, math.ceil(overlap_seconds / self._settings.hop_seconds) - 1)
            yield DroppedWindows(gap.start_seconds, end_seconds, window_count)
