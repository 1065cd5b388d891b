"""Compare two clips around a pair of similar frames: resample them to the area that both show, and align them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vidprep.duplicates.evidence import find_matching_run
from vidprep.duplicates.geometry import (
    CELL_POSITIONS,
    IDENTITY,
    Transform,
    create_sampling_matrices,
    estimate_transforms,
    get_equivalent_sigma,
)
from vidprep.duplicates.overlays import GRID_SIDE
from vidprep.duplicates.signature import Floats, Signature
from vidprep.duplicates.timing import Alignment, align_in_time

# Thumbnails up to this far from the seed are compared at once.
_WINDOW_RADIUS_SECONDS = 2
_MIN_WINDOW_RADIUS = 8
# Along each axis, the shared area must cover this fraction of both pictures.
_MIN_SHARED_FRACTION = 0.62
_RESAMPLING_SIGMA = 0.62
# A refinement that moves no cell by more than this is not worth another alignment in time.
_MIN_REFINEMENT_CELLS = 0.05
_MIN_REFINEMENT_GAIN = 0.01
_MAX_PAN_CELLS = 1.5


class Seed(NamedTuple):
    """Thumbnail `index_a` of one clip resembles thumbnail `index_b` of another."""

    signature_a: Signature
    signature_b: Signature
    index_a: int
    index_b: int
    # Whether b has to be flipped horizontally.
    is_mirrored: bool
    transform: Transform


class SharedRange(NamedTuple):
    """The first and the last thumbnail that each clip shares with the other."""

    first_a: int
    last_a: int
    first_b: int
    last_b: int


class _Window(NamedTuple):
    """The thumbnails around a seed."""

    seed: Seed
    start_a: int
    start_b: int
    # [frame, cell], resampled to the shared area.
    frames_a: Floats
    frames_b: Floats
    alignment: Alignment
    # The mean thumbnail of the frames that agree.
    mean_a: Floats
    mean_b: Floats
    # For each cell of `mean_a`: near 1 where the picture is static, and near 0 where something passes.
    static_weights: Floats


def verify_seeds(seeds: Sequence[Seed]) -> dict[int, SharedRange]:
    """Return the shared footage around each seed that has some, by the seed's index."""
    transforms = _estimate_seed_transforms(seeds)
    windows = _refine_windows(_align_windows(dict(enumerate(seeds)), transforms))
    ranges = {index: _verify_window(window) for index, window in windows.items()}
    return {index: shared for index, shared in ranges.items() if shared}


def _verify_window(window: _Window) -> SharedRange | None:
    if shared := _find_shared_range(window):
        return _extend_range(window.seed, shared)
    # In a pan, a small shift looks like an offset in time, and can hide the true alignment.
    if _MIN_REFINEMENT_CELLS < window.seed.transform.measure_distance(IDENTITY) < _MAX_PAN_CELLS:
        uncropped_window = _align_window(window.seed._replace(transform=IDENTITY))
        return _verify_window(uncropped_window) if uncropped_window else None
    return None


def _estimate_seed_transforms(seeds: Sequence[Seed]) -> dict[int, Transform]:
    images_a = [seed.signature_a.read_thumbnails(seed.index_a, seed.index_a + 1)[0] for seed in seeds]
    images_b = [_read_thumbnails_b(seed, seed.index_b, seed.index_b + 1)[0] for seed in seeds]
    return estimate_transforms(images_a, images_b, [seed.transform for seed in seeds])


def _align_windows(seeds: dict[int, Seed], transforms: dict[int, Transform]) -> dict[int, _Window]:
    windows = {index: _align_window(seeds[index]._replace(transform=transforms[index])) for index in transforms}
    return {index: window for index, window in windows.items() if window}


def _refine_windows(windows: dict[int, _Window]) -> dict[int, _Window]:
    """Estimate the crop again on the mean pictures, in which the background counts for more than what moves.

    The first estimate makes the seed's frames as similar as it can, even if they are a moment apart.
    """
    indices = list(windows)
    transforms = estimate_transforms(
        [window.mean_a for window in windows.values()],
        [window.mean_b for window in windows.values()],
        [window.seed.transform for window in windows.values()],
        [window.static_weights for window in windows.values()],
    )
    changed_transforms = {
        indices[row]: transform
        for row, transform in transforms.items()
        if _have_transforms_changed(transform, windows[indices[row]].seed.transform)
    }
    unchanged_windows = {index: window for index, window in windows.items() if index not in changed_transforms}
    seeds = {index: window.seed for index, window in windows.items()}
    return unchanged_windows | _align_windows(seeds, changed_transforms)


def _have_transforms_changed(first: Transform, second: Transform) -> bool:
    is_moved = first.measure_distance(second) > _MIN_REFINEMENT_CELLS
    return is_moved or abs(first.gain - second.gain) > _MIN_REFINEMENT_GAIN


def _align_window(seed: Seed) -> _Window | None:
    """None if the clips share too little of the picture, or nothing in them moves alike."""
    matrices = _create_resampling_matrices(seed.transform)
    if matrices is None:
        return None
    start_a, stop_a = _get_window_bounds(seed.signature_a, seed.index_a)
    start_b, stop_b = _get_window_bounds(seed.signature_b, seed.index_b)
    thumbnails_a = seed.signature_a.read_thumbnails(start_a, stop_a)
    thumbnails_b = _read_thumbnails_b(seed, start_b, stop_b)
    frames_a = _resample_thumbnails(thumbnails_a, matrices[0])
    frames_b = _resample_thumbnails(thumbnails_b, matrices[1]) / np.float32(seed.transform.gain)
    seed_indices = seed.index_a - start_a, seed.index_b - start_b
    alignment = align_in_time(frames_a, frames_b, seed_indices, (seed.signature_a.fps, seed.signature_b.fps))
    if alignment is None:
        return None
    core_a = thumbnails_a[alignment.indices_a[alignment.core]]
    variances = core_a.var(axis=0)
    static_weights = 1 / (1 + variances / (1 + 4 * np.sort(variances, axis=None)[variances.size // 3]))
    mean_b = thumbnails_b[alignment.indices_b[alignment.core]].mean(axis=0)
    return _Window(seed, start_a, start_b, frames_a, frames_b, alignment, core_a.mean(axis=0), mean_b, static_weights)


def _find_shared_range(window: _Window, *, is_continuation: bool = False) -> SharedRange | None:
    alignment = window.alignment
    frames_a, frames_b = window.frames_a[alignment.indices_a], window.frames_b[alignment.indices_b]
    run = find_matching_run(frames_a, frames_b, alignment, window.seed.transform, is_continuation=is_continuation)
    if run is None:
        return None
    # A static scene can snap to a neighbouring frame, so the indices need not be in order.
    indices_a = window.start_a + alignment.indices_a[run.start : run.stop]
    indices_b = window.start_b + alignment.indices_b[run.start : run.stop]
    return SharedRange(int(indices_a.min()), int(indices_a.max()), int(indices_b.min()), int(indices_b.max()))


def _extend_range(seed: Seed, shared: SharedRange) -> SharedRange:
    """Follow the footage beyond the seed's window, in both directions, one window at a time."""
    min_progress = _get_window_radius(seed.signature_a) // 2

    def compare_at(index_a: int, index_b: int) -> SharedRange | None:
        window = _align_window(seed._replace(index_a=index_a, index_b=index_b))
        found = _find_shared_range(window, is_continuation=True) if window else None
        return found if found and found.first_a <= index_a <= found.last_a else None

    centre = seed.index_a
    while shared.last_a - centre >= min_progress and _can_continue_forwards(seed, shared):
        centre = shared.last_a
        if found := compare_at(shared.last_a, shared.last_b):
            shared = shared._replace(last_a=found.last_a, last_b=found.last_b)
    centre = seed.index_a
    while centre - shared.first_a >= min_progress and min(shared.first_a, shared.first_b) > 0:
        centre = shared.first_a
        if found := compare_at(shared.first_a, shared.first_b):
            shared = shared._replace(first_a=found.first_a, first_b=found.first_b)
    return shared


def _can_continue_forwards(seed: Seed, shared: SharedRange) -> bool:
    return shared.last_a + 1 < seed.signature_a.thumbnail_count and shared.last_b + 1 < seed.signature_b.thumbnail_count


def _get_window_radius(signature: Signature) -> int:
    return max(_MIN_WINDOW_RADIUS, round(_WINDOW_RADIUS_SECONDS * signature.fps))


def _get_window_bounds(signature: Signature, centre: int) -> tuple[int, int]:
    radius = _get_window_radius(signature)
    return max(0, centre - radius), min(signature.thumbnail_count, centre + radius + 1)


def _read_thumbnails_b(seed: Seed, start: int, stop: int) -> Floats:
    thumbnails = seed.signature_b.read_thumbnails(start, stop)
    return np.ascontiguousarray(thumbnails[:, :, ::-1]) if seed.is_mirrored else thumbnails


def _create_resampling_matrices(transform: Transform) -> Floats | None:
    """Return [clip, axis, sample, cell] weights for a grid over the shared area, or None if that is too small."""
    scale, shift = transform.scale, transform.shift
    # The outermost cells are left out, as they are when the crop is estimated.
    limit = CELL_POSITIONS[-2]
    first = np.maximum(-limit, (-limit - shift) / scale)
    last = np.minimum(limit, (limit - shift) / scale)
    if ((last - first) * np.minimum(1, scale)).min() < _MIN_SHARED_FRACTION * 2 * limit:
        return None
    positions_a = first[:, None] + (last - first)[:, None] * (np.arange(GRID_SIDE, dtype=np.float32) / (GRID_SIDE - 1))
    positions = np.array([positions_a, scale[:, None] * positions_a + shift[:, None]])
    sigmas = get_equivalent_sigma(_RESAMPLING_SIGMA, np.maximum(1, np.array([1 / scale, scale])))
    return create_sampling_matrices(positions, sigmas[..., None, None])


def _resample_thumbnails(thumbnails: Floats, matrices: Floats) -> Floats:
    """Return [frame, cell] grey levels. Each frame's mean is subtracted, as a change of exposure is not motion."""
    row_weights, column_weights = matrices
    frames = (row_weights @ thumbnails @ np.ascontiguousarray(column_weights.T)).reshape(len(thumbnails), -1)
    return np.asarray(frames - frames.mean(axis=1, keepdims=True))
