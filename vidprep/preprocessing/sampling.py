"""Frame sampling: one frame from each of a clip's equal segments, as in TSN, or a dense run at a fixed stride."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# Makes a tie, such as 0.15 s at 30 fps, round up whatever the rounding error in the frame rate.
_GAP_TOLERANCE_FRAMES = 1e-6


class FrameRun(NamedTuple):
    """The frames that are taken from each segment: `length` frames that are `gap` frames apart."""

    length: int
    gap: int

    @property
    def span(self) -> int:
        """The index of the last frame minus that of the first."""
        return (self.length - 1) * self.gap

    def count_starts(self, num_frames: int) -> int:
        return max(1, num_frames - self.span)

    def list_frames(self, starts: Sequence[int], num_frames: int) -> list[int]:
        """The frames of a run from each of `starts`. A clip that is shorter than one run repeats its last frame."""
        offsets = range(0, self.span + 1, self.gap)
        return [min(start + offset, num_frames - 1) for start in starts for offset in offsets]

    def sample_segments(self, num_frames: int, segments: int, sample_indices: Callable[[int], list[int]]) -> list[int]:
        """A run from each segment. `sample_indices(count)` chooses one index from each segment of `range(count)`.

        Each run stays inside its segment if it fits. For 20 frames, 2 segments and a span of 4, the indices 3 and 9
        of 12 give runs that start at 3 and 13. Otherwise the runs overlap, and only their starts are in time order.
        """
        if self.length == 1:
            return sample_indices(num_frames)
        spare_frame_count = num_frames - segments * self.span
        if spare_frame_count > 0:
            starts = [index + segment * self.span for segment, index in enumerate(sample_indices(spare_frame_count))]
        else:
            starts = sample_indices(self.count_starts(num_frames))
        return self.list_frames(starts, num_frames)


def compute_gap_frames(gap_seconds: float, fps: float) -> int:
    """The nearest number of frames, but at least 1."""
    return max(1, int(gap_seconds * fps + 0.5 + _GAP_TOLERANCE_FRAMES))


def sample_segment_frames(num_frames: int, segments: int, from_start: bool = False) -> list[int]:
    """Each segment's middle frame, or its first if `from_start`. 15 frames in 8 segments give 0, 2, 4 ... 14.

    The arithmetic is in floats, as TSM's is: integers would differ from it for 7 or 12 segments.
    """
    segment_length = num_frames / segments
    offset = 0 if from_start else segment_length / 2
    return [int(offset + segment_length * segment) for segment in range(segments)]


def sample_random_frames(num_frames: int, draws: Sequence[float], like_tsm: bool = False) -> list[int]:
    """A random frame from each segment, given one draw in [0, 1) for each segment.

    TSM rounds the segment length down, and so never samples the last `num_frames % segments` frames.
    """
    segments = len(draws)
    if num_frames <= segments:
        return sample_segment_frames(num_frames, segments)
    if like_tsm:
        segment_length = num_frames // segments
        return [segment * segment_length + int(draw * segment_length) for segment, draw in enumerate(draws)]
    # In integer arithmetic, rounding cannot carry a draw just under 1 into the next segment.
    return [(segment * num_frames + int(draw * num_frames)) // segments for segment, draw in enumerate(draws)]


def sample_dense_frames(num_frames: int, run_length: int, stride: int, start: int) -> list[int]:
    """`run_length` frames that are `stride` apart. The indices wrap around in a clip that is too short."""
    return [(start + index * stride) % num_frames for index in range(run_length)]


def compute_dense_starts(num_frames: int, window_length: int, run_count: int) -> list[int]:
    """The first frame of each run, evenly spaced from the first possible start to the last. A single run is centred."""
    max_start = max(0, num_frames - window_length)
    if run_count == 1:
        return [max_start // 2]
    return [index * max_start // (run_count - 1) for index in range(run_count)]


def choose_dense_start(num_frames: int, run_length: int, stride: int, draw: float, like_tsm: bool = False) -> int:
    """A random start from which the run fits in the clip. TSM also requires a full stride after the last frame."""
    stride_count = run_length if like_tsm else run_length - 1
    start_count = num_frames - stride_count * stride
    return int(draw * max(1, start_count))
