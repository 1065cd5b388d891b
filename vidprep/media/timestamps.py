"""From the timestamps of frames in display order to times as a player shows them.

All values here are in ticks of the stream's time base, as floats, with NaN for a frame that has no timestamp.
"""

from collections.abc import Callable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from vidprep.media.container import StreamHeader
from vidprep.media.packet_table import NO_TIMESTAMP

Ticks = NDArray[np.float64]

# A pause is an interval that exceeds the median interval by at least this much, and by at least this factor.
MIN_PAUSE_SECONDS = 1
MIN_PAUSE_FACTOR = 4
# The longest run of frames with wrong timestamps that counts as a spike.
_MAX_SPIKE_FRAMES = 16
# MPEG's 33-bit clock overflows every 26.5 hours.
_MPEG_CLOCK_PERIOD = 2**33


def convert_to_ticks(timestamps: NDArray[np.int64], header: StreamHeader) -> Ticks:
    is_known = timestamps != NO_TIMESTAMP
    ticks = np.where(is_known, timestamps, np.nan)
    if header.format_name in ("mpeg", "mpegts"):
        ticks[is_known] = np.unwrap(ticks[is_known], period=_MPEG_CLOCK_PERIOD)
    return ticks


def compute_intervals(
    timestamps: Ticks, default_interval: float, heartbeat: Callable[[], object], *, is_exact: bool = False
) -> Ticks:
    """Return the positive interval from each frame to the next. With frames 10 ticks apart:

        0 10 NaN 30    a missing timestamp follows on     10 10 10
        0 10 95 30     a spike is moved back              10 10 10
        0 10 5 15      a step back is closed up           10 10 10
        0 10 95 105    a pause is kept                    10 85 10

    The usual interval is `default_interval` if `is_exact` or if the timestamps give none, or else their median.
    """
    intervals = np.diff(timestamps)
    if np.all(intervals > 0):
        return intervals
    if np.count_nonzero(intervals == 0) > len(intervals) / 4:
        timestamps = _interpolate_repeated_timestamps(timestamps)
    usual_interval = default_interval if is_exact else _find_median_interval(timestamps) or default_interval
    intervals = np.diff(_fill_missing_timestamps(timestamps, usual_interval))
    for index in np.flatnonzero(intervals <= 0):
        heartbeat()
        if intervals[index] <= 0:  # It may have been part of an earlier spike.
            _repair_step_back(intervals, int(index), usual_interval)
    return intervals


def find_pauses(intervals: Ticks, time_base: Fraction) -> NDArray[np.bool_]:
    """For each interval, whether the recording was paused in it."""
    min_excess = float(MIN_PAUSE_SECONDS / time_base) * 0.999  # Allow for rounded timestamps.
    if len(intervals) == 0 or intervals.max() < min_excess:
        return np.zeros(len(intervals), np.bool_)
    median = float(np.quantile(intervals, 0.5, method="lower"))
    return intervals >= max(median + min_excess, MIN_PAUSE_FACTOR * median)


def _find_median_interval(timestamps: Ticks) -> float | None:
    known_indices = np.flatnonzero(~np.isnan(timestamps))
    intervals = np.diff(timestamps[known_indices]) / np.diff(known_indices)
    intervals = intervals[intervals > 0]
    return float(np.median(intervals)) if len(intervals) else None


def _interpolate_repeated_timestamps(timestamps: Ticks) -> Ticks:
    """For a clock that is coarser than the frame rate: 0 0 10 10 20 20 becomes 0 5 10 15 20 NaN."""
    first_indices = np.flatnonzero(np.diff(timestamps, prepend=-np.inf) != 0)
    return np.interp(np.arange(len(timestamps)), first_indices, timestamps[first_indices], right=np.nan)


def _fill_missing_timestamps(timestamps: Ticks, usual_interval: float) -> Ticks:
    indices = np.arange(len(timestamps))
    is_known = ~np.isnan(timestamps)
    if not is_known.any():
        return indices * usual_interval
    last_known_indices = np.maximum.accumulate(np.where(is_known, indices, is_known.argmax()))
    return np.asarray(timestamps[last_known_indices] + (indices - last_known_indices) * usual_interval)


def _repair_step_back(intervals: Ticks, index: int, usual_interval: float) -> None:
    """Make `intervals[index]` positive, in place.

    A spike is a jump and the opposite jump a few frames apart, so the intervals from one to the other add up to
    what they should. If no such run starts or ends at `index`, the clock has stepped back for good.
    """
    start = max(0, index - _MAX_SPIKE_FRAMES)
    nearby = intervals[start : index + _MAX_SPIKE_FRAMES + 1].tolist()
    centre = index - start
    for frame_count in range(1, _MAX_SPIKE_FRAMES + 1):
        for first in (centre - frame_count, centre):  # Frames stamped too late, then frames stamped too early.
            run = nearby[first : first + frame_count + 1] if first >= 0 else []
            if len(run) <= frame_count:
                continue
            excess = sum(run) - len(run) * usual_interval
            borders_pause = frame_count == 1 and excess > 0
            if abs(excess) <= usual_interval / 2 or borders_pause:
                intervals[start + first : start + first + frame_count] = usual_interval
                intervals[start + first + frame_count] = usual_interval + excess
                return
    intervals[index] = usual_interval
