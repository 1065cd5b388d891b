"""Find a video's true frame rate. A header's rate is used only if the timestamps confirm it."""

from fractions import Fraction

import numpy as np

from vidprep.media.container import StreamHeader
from vidprep.media.timestamps import Ticks, find_pauses

# FFmpeg's own default, for a stream that has neither timestamps nor a rate.
_DEFAULT_RATE = Fraction(25)
# FFmpeg reports a time base as the rate when it knows none, such as 1000 for WebM and 60000 for DV.
_MAX_PLAUSIBLE_RATE = 999
_RELATIVE_TOLERANCE = 0.02
# A stream that drops some frames keeps its stated rate if this fraction of its intervals have that rate.
_MIN_MATCHING_FRACTION = 0.75


def get_stated_rate(header: StreamHeader) -> Fraction:
    """Return the rate to assume where there are no timestamps to measure."""
    return next((rate for rate in header.stated_rates if rate <= _MAX_PLAUSIBLE_RATE), _DEFAULT_RATE)


def measure_frame_rate(intervals: Ticks, header: StreamHeader) -> Fraction:
    """Return the frames per second outside pauses, from the intervals between frames."""
    if len(intervals) == 0:
        return get_stated_rate(header)
    seconds = intervals[~find_pauses(intervals, header.time_base)] * float(header.time_base)
    mean_rate = len(seconds) / float(seconds.sum())
    for rate in header.stated_rates:
        if abs(float(rate) / mean_rate - 1) <= _RELATIVE_TOLERANCE:
            return rate
        # Many containers round timestamps to the millisecond.
        tolerance = max(_RELATIVE_TOLERANCE / float(rate), 0.001)
        matching_fraction = np.mean(np.abs(seconds - 1 / float(rate)) <= tolerance)
        if rate <= _MAX_PLAUSIBLE_RATE and matching_fraction >= _MIN_MATCHING_FRACTION:
            return rate
    return _round_rate(mean_rate)


def _round_rate(rate: float) -> Fraction:
    """Round to a nearby standard rate, such as 30 or 30000/1001, or else to five digits."""
    whole_rate = Fraction(max(1, round(rate)))
    standard_rates = [whole_rate]
    if whole_rate % 6 == 0:
        standard_rates.append(whole_rate * Fraction(1000, 1001))
    nearest_rate = min(standard_rates, key=lambda standard_rate: abs(standard_rate - rate))
    return nearest_rate if abs(nearest_rate / rate - 1) <= _RELATIVE_TOLERANCE / 2 else Fraction(f"{rate:.5g}")
