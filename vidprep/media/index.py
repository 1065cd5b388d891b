"""The frame index: when each frame of a video is shown, and where to start decoding for it."""

import array
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from vidprep.errors import DecodeError
from vidprep.manifests import TIME_TOLERANCE_SECONDS, Span, Timeline
from vidprep.media.packet_table import PacketFlag, PacketTable

Indices = NDArray[np.int32]

# A cut may end this many frame intervals after the video does, because containers overstate their durations.
_MAX_OVERRUN_FRAMES = Fraction(3, 2)
# A corrupt timestamp can exceed what 64 bits hold in nanoseconds.
_MAX_NANOSECONDS = 2.0**62


@dataclass(frozen=True, eq=False)
class KeyframeTable:
    """Packets at which decoding can start, in ascending order. The first is always packet 0, for frame 0."""

    packet_indices: Indices
    # For each, the first frame that needs no earlier packet.
    frame_indices: Indices

    def find_packets(self, frame_indices: Indices) -> Indices:
        """For each frame, return the index of the last packet at which decoding can start."""
        return self.packet_indices[np.searchsorted(self.frame_indices, frame_indices, side="right") - 1]


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """The timeline of one video. It is immutable and picklable, and takes about 35 bytes for each frame.

    Frames are indexed from 0 in display order. Times are seconds from the first frame, and strictly increase.
    A corrupt frame has an index and a time like any other.
    """

    frame_rate: Fraction
    # The time of each frame, in units of `time_base`.
    ticks: NDArray[np.float64]
    time_base: Fraction
    # In seconds. For a truncated file, this includes the part that is missing.
    duration: Fraction
    # The index of the last frame before each pause.
    pause_frame_indices: Indices
    # For a truncated file: the cause, and the time up to which no frame is missing.
    truncation_message: str | None
    complete_duration: Fraction

    packets: PacketTable
    # The index of each frame's packet.
    frame_packet_indices: Indices
    # Where corruption ends, and the subset from which a seek is exact.
    keyframes: KeyframeTable
    seek_points: KeyframeTable

    def __post_init__(self) -> None:
        for record in (self, self.packets, self.keyframes, self.seek_points):
            for value in vars(record).values():
                if isinstance(value, np.ndarray):
                    value.flags.writeable = False

    def __len__(self) -> int:
        return len(self.ticks)

    @property
    def pauses(self) -> list[Span]:
        """The time ranges in which nothing was recorded. Each ends at the time of the next frame."""
        frame_interval = 1 / self.frame_rate
        return [
            Span(self.get_time(index) + frame_interval, self.get_time(index + 1))
            for index in self.pause_frame_indices.tolist()
        ]

    def get_time(self, frame_index: int) -> Fraction:
        """Return a frame's time in seconds."""
        return convert_to_seconds(float(self.ticks[frame_index]), self.time_base)

    def has_corrupt_packet(self, frame_indices: Indices) -> NDArray[np.bool_]:
        """For each frame, whether its packet is known to be corrupt. Decoding may find more."""
        return self.packets.has_flag(PacketFlag.CORRUPT)[self.frame_packet_indices[frame_indices]]

    def get_timeline(self) -> Timeline:
        """Return what a recipe needs to plan cuts."""
        nanoseconds = np.rint(self.ticks * float(self.time_base * 10**9)).clip(max=_MAX_NANOSECONDS).astype(np.int64)
        return Timeline(
            duration=self.duration,
            frame_duration=1 / self.frame_rate,
            frame_nanoseconds=array.array("q", nanoseconds.tobytes()),
            pauses=self.pauses,
            truncation_time=self.complete_duration if self.truncation_message else None,
        )

    def find_frames(self, span: Span) -> range:
        """Return the indices of the frames from `span.start` up to `span.end`."""
        bounds = [float((time - TIME_TOLERANCE_SECONDS) / self.time_base) for time in span]
        start, stop = np.searchsorted(self.ticks, bounds).tolist()
        return range(start, stop)

    def select_frames(self, span: Span | None = None, fps: float | Fraction | None = None) -> Indices:
        """Select the frames of a clip.

        Args:
            span: The clip's start and end in seconds. The default is the whole video.
            fps: Select only the frame on screen at the clip's start and at each `1 / fps` seconds after it. No frame
                is selected twice, so a rate above the video's selects them all.

        Returns:
            Frame indices in ascending order, at least one.

        Raises:
            DecodeError: The span has no frame, or extends past the end of the video or into a truncated part.
        """
        span = span or Span(Fraction(0), self.duration)
        if self.truncation_message and span.end > self.complete_duration + TIME_TOLERANCE_SECONDS:
            raise DecodeError(self.truncation_message)
        if span.end > self.duration + _MAX_OVERRUN_FRAMES / self.frame_rate:
            raise DecodeError("the video ends before this cut does")
        frames = self.find_frames(span)
        if not frames:
            raise DecodeError("no frame falls between its start and its end")
        indices = np.arange(frames.start, frames.stop, dtype=np.int32)
        if fps is None:
            return indices

        times = self.ticks[frames.start : frames.stop] * float(self.time_base)
        boundaries = np.concatenate([times, [float(min(span.end, self.duration))]]) - float(span.start)
        is_selected = find_sampled_frames(boundaries, float(fps))
        is_selected[0] = True
        return indices.compress(is_selected)


def find_sampled_frames(boundaries: NDArray[np.float64], fps: float) -> NDArray[np.bool_]:
    """For each frame, whether it is on screen at a multiple of `1 / fps` seconds.

    Frame i is on screen from `boundaries[i]` up to `boundaries[i + 1]`, in seconds from the clip's start.
    """
    tolerance = float(TIME_TOLERANCE_SECONDS) + 1e-9
    sample_counts = np.ceil((boundaries - tolerance) * fps)
    # A frame that lasts a whole period contains a sample, even if the rounding of its timestamps hides that.
    return (np.diff(sample_counts) > 0) | (np.diff(boundaries) >= 1 / fps - 2 * tolerance)


def convert_to_seconds(ticks: float, time_base: Fraction) -> Fraction:
    """A repaired time can lie between two ticks, as a float that approximates a small fraction."""
    if ticks.is_integer():
        return int(ticks) * time_base
    return Fraction(ticks).limit_denominator(10_000) * time_base
