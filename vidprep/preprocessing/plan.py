"""The plan of one clip: its frames, crops and flips. It needs no pixels and no global random state."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.errors import UsageError
from vidprep.preprocessing.crops import Crop, FrameSize, get_evaluation_crops
from vidprep.preprocessing.options import PreprocessingOptions
from vidprep.preprocessing.sampling import (
    FrameRun,
    choose_dense_start,
    compute_dense_starts,
    compute_gap_frames,
    sample_dense_frames,
    sample_random_frames,
    sample_segment_frames,
)

_DENSE_WINDOW_FRAMES = 64

_get_cached_evaluation_crops = functools.lru_cache(256)(get_evaluation_crops)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.bit_generator: Any = np.random.Philox(0)


_thread_state = _ThreadState()


class ClipPlan(NamedTuple):
    # Of the stored frames.
    width: int
    height: int
    # One or more sets of `frames_per_view` frame indices, concatenated.
    frames: list[int]
    crops: tuple[Crop, ...]
    # If true, as for several training views, each crop has its own region and applies to its own set of frames.
    # Otherwise all crops have the same region, and each applies to every set.
    has_independent_views: bool = False
    # The clip's row in a dataset's index, its label, and the seed for the user's transform.
    row: int = 0
    label: int = 0
    seed: int = 0

    def split_views(self) -> list["ClipPlan"]:
        """Plans that each have one region, and that together give this plan's views in order."""
        if not self.has_independent_views:
            return [self]
        length = len(self.frames) // len(self.crops)
        return [
            self._replace(frames=self.frames[start : start + length], crops=(crop,), has_independent_views=False)
            for start, crop in zip(range(0, len(self.frames), length), self.crops, strict=True)
        ]


def plan_evaluation_views(
    options: PreprocessingOptions, num_frames: int, width: int, height: int, fps: float | None = None
) -> ClipPlan:
    """The views that `options.views` names. Only `frame_gap_seconds` needs `fps`."""
    crops = plan_evaluation_crops(options, width, height)
    return ClipPlan(width, height, sample_evaluation_frames(options, num_frames, fps), crops)


def plan_evaluation_crops(options: PreprocessingOptions, width: int, height: int) -> tuple[Crop, ...]:
    views = options.view_set
    return _get_cached_evaluation_crops(FrameSize(height, width), options.requested_size, views.crops, views.fit)


def cover_whole_frame[Options: PreprocessingOptions](options: Options, width: int, height: int) -> Options:
    """With `fit="whole"`, `options` with as many crops as are needed to cover the frame. Otherwise `options`."""
    views = options.view_set
    if views.fit != "whole":
        return options
    size = options.requested_size
    relative_ratio = Fraction(width * size.height, height * size.width)
    crop_count = math.ceil(max(relative_ratio, 1 / relative_ratio))
    return replace(options, views=views._replace(crops=max(views.crops, crop_count)))


def sample_training_frames(
    options: PreprocessingOptions, num_frames: int, draws: Sequence[float], fps: float | None = None
) -> list[int]:
    """`draws` has one random number in [0, 1) for each segment. Only `frame_gap_seconds` needs `fps`."""
    like_tsm = options.sampling == "tsm"
    if options.stride:
        start = choose_dense_start(num_frames, options.segments, options.stride, draws[0], like_tsm)
        return sample_dense_frames(num_frames, options.segments, options.stride, start)
    return _get_frame_run(options, fps).sample_segments(
        num_frames, options.segments, lambda count: sample_random_frames(count, draws, like_tsm)
    )


def generate_random_draws(seed: int, epoch: int, stream: int, position: int, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1). NumPy keeps a bit generator's output fixed across versions, but not a Generator's."""
    bit_generator = _thread_state.bit_generator
    # This is the state of Philox(key=seed, counter=...), whose constructor takes as long as the rest of a clip's plan.
    bit_generator.state = {
        "bit_generator": "Philox",
        "state": {"counter": [0, position, stream, epoch], "key": [int(seed) % 2**64, 0]},
        "buffer": [0, 0, 0, 0],
        "buffer_pos": 4,  # The buffer is empty.
        "has_uint32": 0,
        "uinteger": 0,
    }
    # The top 53 bits fill a float64's mantissa.
    draws: NDArray[np.float64] = (bit_generator.random_raw(count) >> np.uint64(11)) * 2.0**-53
    return draws


def sample_evaluation_frames(options: PreprocessingOptions, num_frames: int, fps: float | None) -> list[int]:
    segments = options.segments
    views = options.view_set
    run = _get_frame_run(options, fps)
    if options.stride:
        stride = options.stride
        window_length = segments * stride
    elif views.dense:
        stride = max(1, _DENSE_WINDOW_FRAMES // segments)
        window_length = max(_DENSE_WINDOW_FRAMES, segments)
    else:
        frames = run.sample_segments(num_frames, segments, lambda count: sample_segment_frames(count, segments))
        if views.clips == 2:
            frames += run.sample_segments(
                num_frames, segments, lambda count: sample_segment_frames(count, segments, from_start=True)
            )
        return frames
    start_count = run.count_starts(num_frames)
    run_starts = []
    for window_start in compute_dense_starts(start_count, window_length, views.clips):
        run_starts += sample_dense_frames(start_count, segments, stride, window_start)
    return run.list_frames(run_starts, num_frames)


def _get_frame_run(options: PreprocessingOptions, fps: float | None) -> FrameRun:
    if options.frame_gap_seconds is None:
        return FrameRun(options.frames_per_segment, gap=1)
    if not fps:
        raise UsageError(
            f"frame_gap_seconds is {options.frame_gap_seconds:g}, but the frame rate is unknown. Pass fps."
        )
    return FrameRun(options.frames_per_segment, compute_gap_frames(options.frame_gap_seconds, fps))
