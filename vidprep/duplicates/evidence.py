"""Decide whether aligned frames show the same footage, from how they change.

Static content, such as a fixed camera's background or a logo, is no evidence. Two changes agree if they differ by no
more than compression noise plus a fraction of their size. That fraction is small for motion that recurs by chance, such
as a rigid object at a constant speed, and larger for motion that keeps changing its shape.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.duplicates.geometry import CELL_POSITIONS, IDENTITY, Transform, create_sampling_matrices
from vidprep.duplicates.overlays import GRID_SIDE, find_caption_rows, find_static_overlays
from vidprep.duplicates.signature import Floats
from vidprep.duplicates.timing import SLOW_CHANGE_SECONDS, Alignment, compute_changes

_CHANGE_SECONDS = 0.25
# Subtracting a blur of this many cells leaves the detail in which similar objects differ.
_DETAIL_SIGMA = 1.2
# Energies are in squared grey levels. A cell counts as half active at this energy.
_ACTIVE_CELL_ENERGY = 2
# The noise in a cell is the minimum plus an estimate from the cells that agree best, up to the maximum.
_MIN_NOISE_ENERGY = 0.5
_MAX_NOISE_ENERGY = 3.5
# The mean of a squared normal variable is this many times its lower quartile.
_MEAN_PER_QUARTILE = 10
# The fraction of a change's energy by which it may differ: the motion's irregularity times a factor, within limits.
_TOLERANCE_PER_IRREGULARITY = 0.4
_MIN_TOLERANCE = 0.004
_MAX_TOLERANCE = 0.07
# Chance explains more of a short run. Irregularity counts fully from this duration, or from this area times duration.
_FULL_IRREGULARITY_SECONDS = 0.9
_FULL_IRREGULARITY_CELL_SECONDS = 60
# Chance also explains more if the speed may differ.
_OTHER_SPEED_FACTOR = 0.6
# A change over much of the picture, as from a moving camera, does not recur. The tolerance rises over this range.
_LARGE_CHANGE_CELLS = (150, 290)
_LARGE_CHANGE_TOLERANCE = 0.14
# Resampling a crop and undoing a change of contrast add this much error, from these magnitudes on.
_EDIT_TOLERANCE = 0.014
_EDIT_CELLS = 1.5
_EDIT_GAIN = 0.1
# Noise and tolerance together never exceed this fraction.
_MAX_RELATIVE_ERROR = 0.2

# A change has its full weight with this many active cells, and no weight with fewer than the minimum.
_FULL_WEIGHT_CELLS = 60
_MIN_ACTIVE_CELLS = 0.5
# Frames at a higher rate than this are not independent.
_MAX_EVIDENCE_FPS = 12.5
# Changes over a longer time overlap more.
_SLOW_WEIGHT = 0.6
# A change scores its weight times log2(allowed error / error), which is limited to this in both directions.
_MAX_LOG_RATIO = 1.5
# A run needs a higher score if it leaves other motion unexplained, as in a compilation.
_MIN_REQUIRED_SCORE = 1.2
_MAX_REQUIRED_SCORE = 7
_SCORE_PER_UNEXPLAINED = 16

# Overlays must leave this fraction of the cells.
_MIN_VISIBLE_FRACTION = 0.5


class _Changes(NamedTuple):
    """For each change, sums over the cells that are active."""

    # [change, row, column]: the mean of both clips' changes.
    details: Floats
    energies: Floats
    errors: Floats
    active_cells: Floats
    # In each cell.
    noise_energy: float


def find_matching_run(
    frames_a: Floats, frames_b: Floats, alignment: Alignment, transform: Transform, *, is_continuation: bool
) -> range | None:
    """Return the indices at which two aligned [frame, cell] arrays show the same, or None if that is not evident.

    `is_continuation` says that the adjacent frames are known to match, so a run needs no evidence of its own.
    """
    seconds = SLOW_CHANGE_SECONDS if alignment.is_slow else _CHANGE_SECONDS
    lag = max(1, min(round(seconds * alignment.fps), 2 * len(frames_a) // 5))
    changes_a, changes_b = compute_changes(frames_a, lag), compute_changes(frames_b, lag)
    core_start = min(alignment.core.start, len(changes_a) - 1)
    core_changes = slice(core_start, max(core_start + 1, alignment.core.stop - lag))
    is_visible = ~find_static_overlays(frames_a[alignment.core], frames_b[alignment.core])
    is_visible &= ~find_caption_rows(changes_a[core_changes], changes_b[core_changes])[:, None]
    if is_visible.mean() < _MIN_VISIBLE_FRACTION:
        return None

    changes = _measure_changes(changes_a, changes_b, is_visible)
    irregularity = _measure_irregularity(changes.details[core_changes], lag)
    tolerance = _compute_tolerance(irregularity, changes.active_cells[core_changes], alignment, transform)
    allowed_errors = np.minimum(
        changes.noise_energy * changes.active_cells + tolerance * changes.energies,
        _MAX_RELATIVE_ERROR * changes.energies,
    )
    log_ratios = np.log2((allowed_errors + 1e-6) / (changes.errors + 1e-6)).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    weights = _compute_weights(changes) * min(1, _MAX_EVIDENCE_FPS / alignment.fps)
    if alignment.is_slow:
        weights *= _SLOW_WEIGHT
    start, stop, score = _find_maximum_subarray(weights * log_ratios)

    unexplained_fraction = 1 - float(weights[start:stop].sum() / (weights.sum() + 1e-6))
    required_score = min(_MAX_REQUIRED_SCORE, _MIN_REQUIRED_SCORE + _SCORE_PER_UNEXPLAINED * unexplained_fraction**2)
    if start == stop or (not is_continuation and score < required_score):
        return None
    return range(start, stop + lag)


def _measure_changes(changes_a: Floats, changes_b: Floats, is_visible: NDArray[np.bool_]) -> _Changes:
    changes = np.array([changes_a, changes_b]).reshape(2, -1, GRID_SIDE, GRID_SIDE)
    mask = is_visible.astype(np.float32)
    # An overlay's changes have shifted each frame's mean.
    changes -= (changes.reshape(2, -1, GRID_SIDE**2) @ (mask.ravel() / mask.sum()))[..., None, None]
    changes *= mask
    blur = _create_blur_matrix()
    details_a, details_b = (changes - blur @ changes @ blur.T) * mask
    energies = (np.square(details_a) + np.square(details_b)).reshape(len(details_a), -1)
    errors = np.square(details_a - details_b).reshape(energies.shape)
    # Static cells have only noise, and would outweigh a small moving object.
    activities = np.square(energies / (energies + _ACTIVE_CELL_ENERGY))
    sorted_errors = np.sort(errors[:, is_visible.ravel()])
    lower_quartile = float(sorted_errors[:, sorted_errors.shape[1] // 4].mean())
    return _Changes(
        details=(details_a + details_b) / 2,
        energies=np.vecdot(energies, activities),
        errors=np.vecdot(errors, activities),
        active_cells=activities.sum(axis=1),
        noise_energy=min(_MAX_NOISE_ENERGY, _MIN_NOISE_ENERGY + _MEAN_PER_QUARTILE * lower_quartile),
    )


@functools.cache
def _create_blur_matrix() -> Floats:
    weights = create_sampling_matrices(CELL_POSITIONS, _DETAIL_SIGMA)[:GRID_SIDE, :GRID_SIDE]
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _measure_irregularity(details: Floats, lag: int) -> float:
    """Return how much the shape of the change varies, from 0 to 1. Translation leaves a magnitude spectrum as it is."""
    samples = details[:: max(1, lag // 2)]
    gap = min(2, len(samples) - 1)
    if gap == 0:
        return 0
    spectra = np.abs(np.fft.rfft2(samples)).reshape(len(samples), -1)
    norms = np.sqrt(np.vecdot(spectra, spectra)) + 1e-6
    norm_products = norms[gap:] * norms[:-gap]
    distances = 1 - np.vecdot(spectra[gap:], spectra[:-gap]) / norm_products
    # The weighted lower quartile, so that an object that enters or leaves the picture does not count.
    order = np.argsort(distances)
    cumulative_weights = np.cumsum(norm_products[order])
    return float(distances[order[np.searchsorted(cumulative_weights, cumulative_weights[-1] / 4)]])


def _compute_tolerance(irregularity: float, active_cells: Floats, alignment: Alignment, transform: Transform) -> float:
    tolerance = min(_MAX_TOLERANCE, _TOLERANCE_PER_IRREGULARITY * irregularity)
    coverage = min(1, float(active_cells.sum()) / alignment.fps / _FULL_IRREGULARITY_CELL_SECONDS)
    duration = min(1, len(active_cells) / alignment.fps / _FULL_IRREGULARITY_SECONDS)
    tolerance *= max(coverage, duration) ** 2
    tolerance = max(tolerance, np.interp(active_cells.mean(), _LARGE_CHANGE_CELLS, (0, _LARGE_CHANGE_TOLERANCE)))
    if alignment.has_other_speed:
        tolerance *= _OTHER_SPEED_FACTOR
    edit_magnitude = transform.measure_distance(IDENTITY) / _EDIT_CELLS + abs(transform.gain - 1) / _EDIT_GAIN
    return float(max(_MIN_TOLERANCE, tolerance) + _EDIT_TOLERANCE * min(1, edit_magnitude) ** 2)


def _compute_weights(changes: _Changes) -> Floats:
    active_cells = np.maximum(0, changes.active_cells - _MIN_ACTIVE_CELLS)
    return np.sqrt(np.minimum(1, active_cells / _FULL_WEIGHT_CELLS))


def _find_maximum_subarray(scores: Floats) -> tuple[int, int, float]:
    """Return its start, stop and sum. Of equal sums this takes the longest, which includes frames without motion."""
    prefix_sums = np.concatenate([[0], np.cumsum(scores)])
    best_sums = prefix_sums - np.minimum.accumulate(prefix_sums)
    stop = len(best_sums) - 1 - int(best_sums[::-1].argmax())
    return int(prefix_sums[: stop + 1].argmin()), stop, float(best_sums[stop])
