"""Find the cells that a logo or a caption covers in one of two clips. All arrays of frames are [frame, cell]."""

import numpy as np
from numpy.typing import NDArray

from vidprep.duplicates.signature import Floats

# The frames have this many cells along each axis.
GRID_SIDE = 20

# Text that changes, such as subtitles, a clock or a news ticker, is looked for in this many rows at the top and bottom.
_CAPTION_ROW_COUNT = 5
_MIN_CAPTION_ENERGY = 4
# The changes in a caption's rows are about uncorrelated, and one clip has much more of them.
_MIN_CAPTION_ERROR = 0.6
_MIN_CAPTION_ENERGY_RATIO = 8
# Under a static overlay, the clips' mean levels differ by this much, and by several times the median difference.
_MIN_OVERLAY_LEVELS = 8
_MIN_OVERLAY_RATIO = 4


def find_static_overlays(frames_a: Floats, frames_b: Floats) -> NDArray[np.bool_]:
    """Return the [row, column] cells at which aligned frames differ throughout."""
    differences = frames_a - frames_b
    means = differences.mean(axis=0)
    offsets = np.abs(means - _get_median(means))
    is_different = offsets > max(_MIN_OVERLAY_LEVELS, _MIN_OVERLAY_RATIO * _get_median(offsets))
    if is_different.any():
        # An object that passes in only one clip also shifts the mean, but its difference comes and goes.
        is_different &= offsets > differences.std(axis=0)
    return np.asarray(is_different).reshape(GRID_SIDE, GRID_SIDE)


def find_caption_rows(changes_a: Floats, changes_b: Floats) -> NDArray[np.bool_]:
    """Return the rows with changing text, from aligned changes."""
    errors = _compute_row_energies(changes_a - changes_b)
    energies = _compute_row_energies(changes_a) + _compute_row_energies(changes_b)
    return _limit_to_margins((errors > _MIN_CAPTION_ERROR * energies) & (errors > _MIN_CAPTION_ENERGY))


def guess_caption_rows(changes_a: Floats, changes_b: Floats) -> NDArray[np.bool_]:
    """Return the rows that may have changing text, from changes that are not yet aligned in time."""
    lower, higher = np.sort([_compute_row_energies(changes_a), _compute_row_energies(changes_b)], axis=0)
    return _limit_to_margins(higher > _MIN_CAPTION_ENERGY_RATIO * lower + _MIN_CAPTION_ENERGY)


def _compute_row_energies(changes: Floats) -> Floats:
    return np.asarray(np.einsum("tc,tc->c", changes, changes).reshape(GRID_SIDE, GRID_SIDE).sum(axis=1) / len(changes))


def _limit_to_margins(is_caption: NDArray[np.bool_]) -> NDArray[np.bool_]:
    is_caption[_CAPTION_ROW_COUNT:-_CAPTION_ROW_COUNT] = False
    # The thumbnails' blur spreads a caption to the adjacent rows.
    return np.convolve(is_caption, [True] * 3, "same")


def _get_median(values: Floats) -> float:
    """`np.median` takes ten times as long on so few values."""
    return float(np.sort(values)[len(values) // 2])
