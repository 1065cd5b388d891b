"""Align two clips in time, at any frame rates and at slightly different speeds."""

from typing import NamedTuple

import numpy as np

from vidprep.duplicates.descriptors import get_motion_lag
from vidprep.duplicates.overlays import GRID_SIDE, guess_caption_rows
from vidprep.duplicates.search import Indices
from vidprep.duplicates.signature import Floats

# From 0.74 to 1.35. Of equally good speeds the first wins, so 1 is first.
_SPEEDS = 1.025 ** np.array(sorted(range(-12, 13), key=abs))
# How far the seed may be from the true alignment, in thumbnails.
_MAX_OFFSET = 10
_OFFSETS = np.array(sorted(range(-_MAX_OFFSET, _MAX_OFFSET + 1), key=abs))
# The energy of the noise in a frame's change, in squared grey levels.
_NOISE_ENERGY = 10
# Another speed than 1 has to fit this much better.
_OTHER_SPEED_WEIGHT = 0.9
# The best pair of changes must have this cosine. A pair agrees well if it has this fraction of the best cosine.
_MIN_COSINE = 0.65
_MIN_CORE_RATIO = 0.84
_MIN_FRAME_COUNT = 3
# Changes with less energy than this are mostly noise, so they are measured over a longer time.
_MAX_SLOW_ENERGY = 60
SLOW_CHANGE_SECONDS = 0.7


class Alignment(NamedTuple):
    """Frame `indices_a[i]` shows the same moment as frame `indices_b[i]`."""

    indices_a: Indices
    indices_b: Indices
    # The pairs from the first to the last that agree well.
    core: slice
    has_other_speed: bool
    is_slow: bool
    # The number of these pairs for each second.
    fps: float


def align_in_time(
    frames_a: Floats, frames_b: Floats, seeds: tuple[int, int], frame_rates: tuple[float, float]
) -> Alignment | None:
    """Align two [frame, cell] arrays whose frames at `seeds` are similar. None if nothing in them moves alike."""
    fps_a, fps_b = frame_rates
    lag_a, lag_b = get_motion_lag(fps_a), get_motion_lag(fps_b)
    if len(frames_a) <= lag_a or len(frames_b) <= lag_b:
        return None
    changes_a, changes_b = compute_changes(frames_a, lag_a), compute_changes(frames_b, lag_b)
    is_caption = guess_caption_rows(changes_a, changes_b)
    if is_caption.any():
        is_visible = np.repeat(~is_caption, GRID_SIDE)
        frames_a, frames_b, changes_a, changes_b = (
            values[:, is_visible] - values[:, is_visible].mean(axis=1, keepdims=True)
            for values in (frames_a, frames_b, changes_a, changes_b)
        )
    is_slow = _is_slow(changes_a, fps_a) and _is_slow(changes_b, fps_b)
    if is_slow:
        lag_a, lag_b = (max(1, round(SLOW_CHANGE_SECONDS * fps)) for fps in frame_rates)
        changes_a, changes_b = compute_changes(frames_a, lag_a), compute_changes(frames_b, lag_b)
    cosines = _compute_cosines(changes_a, changes_b)
    # A copy at another frame rate has either about the same playback speed, or the same frames.
    rate_ratios = np.append(_SPEEDS * fps_b / fps_a, 1)
    rate_ratio, intercept, line_cosines = _find_best_line(cosines, seeds, rate_ratios)
    if line_cosines.max() < _MIN_COSINE:
        return None
    agreeing_indices = np.flatnonzero(line_cosines >= _MIN_CORE_RATIO * line_cosines.max())
    core_a = np.arange(agreeing_indices[0], agreeing_indices[-1] + lag_a + 1)
    core_b = np.rint(rate_ratio * core_a + intercept).astype(np.intp).clip(0, len(frames_b) - 1)
    # This removes the static difference between the clips, such as a logo.
    frames_b = frames_b + (frames_a[core_a] - frames_b[core_b]).mean(axis=0)

    # Frame rates are converted by dropping or repeating frames. Each frame of the clip that has fewer is therefore in
    # the other clip too, up to about a frame from the line.
    if rate_ratio >= 1:
        line_a, indices_b = _trace_line(len(frames_a), len(frames_b), rate_ratio, intercept)
        indices_a = line_a
        indices_b = _snap_to_nearest(frames_a[indices_a], frames_b, indices_b, rate_ratio)
    else:
        indices_b, line_a = _trace_line(len(frames_b), len(frames_a), 1 / rate_ratio, -intercept / rate_ratio)
        indices_a = _snap_to_nearest(frames_b[indices_b], frames_a, line_a, 1 / rate_ratio)
    core_start, core_stop = np.searchsorted(line_a, [core_a[0], core_a[-1] + 1]).tolist()
    if len(indices_a) < _MIN_FRAME_COUNT or core_start == core_stop:
        return None
    has_other_speed = rate_ratio not in (rate_ratios[0], 1)
    fps = fps_a if rate_ratio >= 1 else fps_b
    return Alignment(indices_a, indices_b, slice(core_start, core_stop), has_other_speed, is_slow, fps)


def compute_changes(frames: Floats, lag: int) -> Floats:
    return frames[lag:] - frames[:-lag]


def _is_slow(changes: Floats, fps: float) -> bool:
    is_long_enough = len(changes) > max(2, 1.5 * SLOW_CHANGE_SECONDS * fps)
    return is_long_enough and bool(np.vecdot(changes, changes).mean() < _MAX_SLOW_ENERGY)


def _compute_cosines(changes_a: Floats, changes_b: Floats) -> Floats:
    """Return how well each change of a agrees with each change of b, from 0 to 1."""
    energies_a = np.vecdot(changes_a, changes_a) + _NOISE_ENERGY
    energies_b = np.vecdot(changes_b, changes_b) + _NOISE_ENERGY
    cosines: Floats = np.maximum(0, changes_a @ changes_b.T) / np.sqrt(energies_a[:, None] * energies_b)
    return cosines


def _find_best_line(cosines: Floats, seeds: tuple[int, int], rate_ratios: Floats) -> tuple[float, float, Floats]:
    """Return the slope and the intercept of the line along which the changes agree best, and its cosine in each row."""
    seed_a, seed_b = seeds
    row_count, column_count = cosines.shape
    margin = 2 * _MAX_OFFSET + 1
    padded = np.zeros((row_count, column_count + 2 * margin), np.float32)
    padded[:, margin:-margin] = cosines
    # [row, column, offset]: the cosines on both sides of each column.
    bands = np.lib.stride_tricks.sliding_window_view(padded, margin, axis=1)
    rows = np.arange(row_count)
    columns = np.rint(seed_b + rate_ratios[:, None] * (rows - seed_a)).astype(np.intp) + margin - _MAX_OFFSET
    lines = bands[rows, columns.clip(0, bands.shape[1] - 1)]
    # These scores make a few equal frames count for more than many similar ones.
    scores = np.square(np.square(lines)) / (1.01 - lines)
    sums = (np.ones(row_count, np.float32) @ scores)[:, _OFFSETS + _MAX_OFFSET]
    sums[1:] *= _OTHER_SPEED_WEIGHT
    ratio_index, offset_index = divmod(int(sums.argmax()), len(_OFFSETS))
    rate_ratio, offset = float(rate_ratios[ratio_index]), int(_OFFSETS[offset_index])
    return rate_ratio, seed_b + offset - rate_ratio * seed_a, lines[ratio_index, :, offset + _MAX_OFFSET]


def _trace_line(source_count: int, target_count: int, slope: float, intercept: float) -> tuple[Indices, Indices]:
    """Return the source indices whose target index, `slope * index + intercept`, exists, and those target indices."""
    targets = np.rint(slope * np.arange(source_count) + intercept).astype(np.intp)
    sources = np.flatnonzero((targets >= 0) & (targets < target_count))
    return sources, targets[sources]


def _snap_to_nearest(frames: Floats, targets: Floats, target_indices: Indices, rate_ratio: float) -> Indices:
    """Move each of `target_indices` to the nearby target that is most like its frame."""
    radius = 1 + int(rate_ratio / 2 + 0.25)
    offsets = np.array(sorted(range(-radius, radius + 1), key=abs))
    nearby_indices = (target_indices[:, None] + offsets).clip(0, len(targets) - 1)
    differences = targets[nearby_indices] - frames[:, None]
    nearest_indices: Indices = nearby_indices[
        np.arange(len(frames)), np.vecdot(differences, differences).argmin(axis=1)
    ]
    return nearest_indices
