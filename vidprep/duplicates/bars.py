"""Detect the bars of letterboxed and pillarboxed frames."""

import numpy as np
from numpy.typing import NDArray

_MAX_BLACK_LEVEL = 32
# A pixel of a bar stays within this many grey levels of the bar's colour.
_LEVEL_TOLERANCE = 4
# The rest of a bar's line may be covered by subtitles or a logo.
_MIN_BAR_FRACTION = 0.4
# A bar's innermost line has this fraction of bar pixels, and a few lines further in there are this many fewer.
_MIN_EDGE_BAR_FRACTION = 0.75
_MIN_EDGE_CONTRAST = 0.4
_EDGE_LINES = 3
# Anything narrower is an object on a plain background, and its position matters.
_MIN_CONTENT_FRACTION = 0.28
_MAX_NESTED_BARS = 2
# The mean change of a pixel at a cut, in grey levels.
_MIN_CUT_LEVELS = 35


def split_at_bar_changes(frames: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    """Split grey [frame, row, column] pixels at the cuts where bars appear or disappear, as in a compilation."""
    top_rows, left_columns = frames[:, 0], frames[:, :, 0]
    is_flat = np.array([np.ptp(lines, axis=1) <= 2 * _LEVEL_TOLERANCE for lines in (top_rows, left_columns)])
    indices = np.flatnonzero((is_flat[:, 1:] != is_flat[:, :-1]).any(axis=0)) + 1
    if len(indices) == 0:
        return [frames]
    changes = np.abs(frames[indices].astype(np.int16) - frames[indices - 1]).mean(axis=(1, 2))
    return np.split(frames, indices[changes >= _MIN_CUT_LEVELS])


def find_content_box(frames: NDArray[np.uint8]) -> tuple[slice, slice]:
    """Return the rows and the columns inside the bars of grey [frame, row, column] pixels."""
    darkest, brightest = frames.min(axis=0), frames.max(axis=0)
    rows, columns = range(frames.shape[1]), range(frames.shape[2])
    # A copy's bars can surround the original's, which have another level or are on the other sides.
    for _ in range(_MAX_NESTED_BARS):
        inner_columns = _find_content_lines(darkest.T, brightest.T)
        inner_rows = _find_content_lines(darkest[:, inner_columns], brightest[:, inner_columns])
        if (rows[inner_rows], columns[inner_columns]) == (rows, columns):
            break
        rows, columns = rows[inner_rows], columns[inner_columns]
        darkest, brightest = darkest[inner_rows, inner_columns], brightest[inner_rows, inner_columns]
    return slice(rows.start, rows.stop), slice(columns.start, columns.stop)


def _find_content_lines(darkest: NDArray[np.uint8], brightest: NDArray[np.uint8]) -> slice:
    """Return the range of the first axis that is inside the bars, from each pixel's extremes over time."""
    line_count, line_length = darkest.shape
    first_level, last_level = np.sort(brightest[[0, -1]])[:, line_length // 2].tolist()
    # A bar of another colour than black has to be on both sides, unlike an overexposed sky.
    is_symmetric = abs(first_level - last_level) <= 1
    start, stop = 0, line_count
    if is_symmetric or first_level <= _MAX_BLACK_LEVEL:
        start = _measure_bar(darkest, brightest, first_level)
    if is_symmetric or last_level <= _MAX_BLACK_LEVEL:
        stop -= _measure_bar(darkest[::-1], brightest[::-1], last_level)
    if stop - start < _MIN_CONTENT_FRACTION * line_count:
        return slice(0, line_count)
    return slice(start, stop)


def _measure_bar(darkest: NDArray[np.uint8], brightest: NDArray[np.uint8], level: int) -> int:
    """Return the number of lines of the bar at the start of the first axis, or 0 if there is none."""
    is_bar = (darkest >= max(0, level - _LEVEL_TOLERANCE)) & (brightest <= min(255, level + _LEVEL_TOLERANCE))
    fractions = is_bar.mean(axis=1).tolist()
    bar_size = 0
    for index, fraction in enumerate(fractions[:-_EDGE_LINES]):
        if fraction < _MIN_BAR_FRACTION:
            break
        if fraction >= _MIN_EDGE_BAR_FRACTION and fraction - fractions[index + _EDGE_LINES] >= _MIN_EDGE_CONTRAST:
            bar_size = index + 1
    if bar_size == 0:
        return 0
    # The next line is usually part bar and part picture.
    edge, inside = (abs(float(brightest[index].mean()) - level) for index in (bar_size, bar_size + 1))
    return bar_size + 1 if edge < 0.8 * inside else bar_size
