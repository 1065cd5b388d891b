"""Divide one video's cuts into ranges, which different workers encode."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from vidprep.builder.tasks import ClipSpec
from vidprep.media import FrameIndex

# A range should be long enough to repay opening the file, and short enough for the workers to finish together.
_MIN_RANGE_SECONDS = Fraction(5)
_MAX_RANGE_SECONDS = Fraction(120)
# Each range takes at most this fraction of the time that is left for one worker, so the last ranges are short.
_REMAINING_TIME_FRACTION = Fraction(1, 2)
# Two ranges both decode the packets from the keyframe before their boundary. That may add this fraction to a range.
_MAX_REPEATED_FRACTION = 0.1


def divide_into_ranges(clips: Sequence[ClipSpec], index: FrameIndex, worker_count: int) -> list[list[ClipSpec]]:
    """Consecutive runs of `clips`, in time order. A video that cannot seek gives one range."""
    cuts = sorted((clip.span, clip) for clip in clips if clip.span)
    remaining_seconds = sum((span.end - span.start for span, _ in cuts), Fraction(0))
    ranges: list[list[ClipSpec]] = [[]]
    range_seconds, range_frame_count, last_packet = Fraction(0), 0, 0
    for span, clip in cuts:
        if frames := index.find_frames(span):
            first_packet = int(index.seek_points.find_packets(np.array([frames.start], np.int32))[0])
            target_seconds = _REMAINING_TIME_FRACTION * (remaining_seconds + range_seconds) / worker_count
            is_long_enough = range_seconds >= min(max(target_seconds, _MIN_RANGE_SECONDS), _MAX_RANGE_SECONDS)
            if is_long_enough and last_packet - first_packet <= _MAX_REPEATED_FRACTION * range_frame_count:
                ranges.append([])
                range_seconds, range_frame_count = Fraction(0), 0
            range_frame_count += len(frames)
            last_packet = max(last_packet, int(index.frame_packet_indices[frames[-1]]))
        ranges[-1].append(clip)
        range_seconds += span.end - span.start
        remaining_seconds -= span.end - span.start
    return ranges
