"""Divide a sequence of frames into overlapping windows. Files and streams share these rules."""

import bisect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Protocol

from vidprep.errors import UsageError
from vidprep.manifests import TIME_TOLERANCE_SECONDS

_MIN_HOP_SECONDS = 0.001


@dataclass(frozen=True, kw_only=True)
class WindowSettings:
    """How a video is divided into windows, and how their frames are encoded.

    Attributes:
        window_seconds: The duration of each window.
        hop_seconds: The interval between the starts of consecutive windows.
        max_single_seconds: A video that is no longer than this is one window.
        short_side: The `--short-side` of the build to reproduce.
        quality: The `--quality` of the build to reproduce.
        fps: The `--fps` of the build to reproduce.
        select_frames: From a window's frame count and frame rate to the indices of the frames that are needed.
            Without it, all frames are.
    """

    window_seconds: float
    hop_seconds: float
    max_single_seconds: float
    short_side: int
    quality: int
    fps: float | None
    select_frames: Callable[[int, float], Collection[int]] | None = None

    def __post_init__(self) -> None:
        if not _MIN_HOP_SECONDS <= self.hop_seconds <= self.window_seconds < math.inf:
            raise UsageError(
                f"A hop of {self.hop_seconds:g} s is invalid for a window of {self.window_seconds:g} s. The window "
                f"must be finite, and hop must be between {_MIN_HOP_SECONDS} s and the window's duration."
            )

    def limit_frame_rate(self, source_rate: Fraction) -> float:
        return min(float(source_rate), self.fps or math.inf)

    def list_needed_frames(self, frame_count: int, frame_rate: float) -> Collection[int]:
        return self.select_frames(frame_count, frame_rate) if self.select_frames else range(frame_count)


class EncodedWindow(NamedTuple):
    """One window's frames, scaled and compressed as a build would store them."""

    start_seconds: float
    end_seconds: float
    # Of every frame in the window.
    timestamps: list[float]
    frame_rate: float
    # Only the needed frames, by their indices in `timestamps`.
    jpegs: Mapping[int, bytes]


class TimedFrame(Protocol):
    @property
    def timestamp(self) -> Fraction: ...


class FrameGroup[Frame](NamedTuple):
    start: Fraction
    end: Fraction
    frames: list[Frame]


class FrameGrouper[Frame: TimedFrame]:
    """Receives frames in time order, and keeps them only while a window can still include them."""

    def __init__(self, settings: WindowSettings, first_timestamp: Fraction = Fraction(0)) -> None:
        self._window_duration = _to_fraction(settings.window_seconds)
        self._hop = _to_fraction(settings.hop_seconds)
        self._first_timestamp = first_timestamp
        self._start = first_timestamp
        self._frames: list[Frame] = []
        self.has_full_window = False
        max_single_duration = max(self._window_duration, _to_fraction(settings.max_single_seconds))
        self._single_window_end = first_timestamp + max_single_duration

    def advance_to(self, timestamp: Fraction) -> Iterator[FrameGroup[Frame]]:
        """Yield the windows that end before a frame at `timestamp`. Call it before `add_frame`."""
        time = timestamp + TIME_TOLERANCE_SECONDS
        while time >= max(self._single_window_end, self._start + self._window_duration):
            start = self._start
            end = start + self._window_duration
            first_index = self._find_frame(start)
            if frames := self._frames[first_index : self._find_frame(end)]:
                del self._frames[:first_index]
                self._start += self._hop
                self.has_full_window = True
                yield FrameGroup(start, end, frames)
            else:  # A pause in the recording: skip to the first window that includes the next frame.
                next_timestamp = self._frames[first_index].timestamp if first_index < len(self._frames) else timestamp
                hop_count = (next_timestamp + TIME_TOLERANCE_SECONDS - end) // self._hop + 1
                self._start += self._hop * max(1, hop_count)

    def add_frame(self, frame: Frame) -> None:
        self._frames.append(frame)

    def create_last_group(self, end: Fraction) -> FrameGroup[Frame]:
        """The window that ends with the video."""
        start = self._first_timestamp
        if self.has_full_window:
            start = max(start, min(end - self._window_duration, self._frames[-1].timestamp))
        return FrameGroup(start, end, self._frames[self._find_frame(start) :])

    def _find_frame(self, time: Fraction) -> int:
        """The index of the first buffered frame at or after `time`."""
        return bisect.bisect_left(self._frames, time - TIME_TOLERANCE_SECONDS, key=lambda frame: frame.timestamp)


def _to_fraction(seconds: float) -> Fraction:
    return Fraction(seconds).limit_denominator(10**6)
