"""Describe each frame by the patch around its strongest motion, which is the same patch in a cropped copy."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.duplicates.geometry import CELL_POSITIONS, create_sampling_matrices
from vidprep.duplicates.signature import THUMBNAIL_SIDE, Floats, Signature

_PATCH_SIDE = 7
# A descriptor is a patch of the change and a patch of the picture.
DESCRIPTOR_SIZE = 2 * _PATCH_SIDE**2
# Descriptors are integers, so that their dot products are exact. This is that of two equal ones.
MAX_SIMILARITY = 2 * 127**2

_MOTION_SECONDS = 0.13
# A change of a cell by up to this many grey levels is noise.
_NOISE_LEVELS = 0.75
_MIN_PEAK_STRENGTH = 0.04
_KEYPOINTS_PER_CELL = 2
_KEYPOINT_SIGMA = 1.9
# The distances between a patch's samples, in cells.
_CHANGE_SPACING = 1.3
_PICTURE_SPACING = 2.2
# The index also has each patch as a cropped copy would show it, magnified by this factor.
ZOOM = 1.15
# The index also has the strongest motion outside this many rows around the first, which may be a news ticker.
_SECOND_KEYPOINT_ROWS = 4
_MIN_SECOND_PEAK_RATIO = 0.15
# From this rate on, only every second thumbnail is a query.
_MIN_SUBSAMPLED_FPS = 20
_THUMBNAILS_PER_BLOCK = 512
_INDEX_INTERVAL_SECONDS = 0.3
# A long clip is indexed more sparsely, with up to this interval.
_MAX_INDEX_INTERVAL_SECONDS = 0.8
_TARGET_INDEXED_COUNT = 8


class Descriptors(NamedTuple):
    # [descriptor, DESCRIPTOR_SIZE].
    vectors: NDArray[np.int8]
    thumbnail_indices: NDArray[np.int32]
    # [descriptor, 2]: the row and the column of the patch's centre, in cells from the thumbnail's centre.
    keypoints: Floats
    is_zoomed: NDArray[np.bool_]


class _Block(NamedTuple):
    thumbnail_indices: NDArray[np.int32]
    thumbnails: Floats
    # From each thumbnail to the one that follows it by the motion lag.
    changes: Floats

    def select_rows(self, rows: list[int] | NDArray[np.intp]) -> "_Block":
        rows = np.asarray(rows)
        return _Block(self.thumbnail_indices[rows], self.thumbnails[rows], self.changes[rows])


def get_motion_lag(fps: float) -> int:
    """Return the number of thumbnails over which a change is measured."""
    return max(1, round(fps * _MOTION_SECONDS))


def compute_query_descriptors(signature: Signature) -> Descriptors:
    parts = []
    for block in _iterate_blocks(signature):
        change_count = len(block.changes)
        if signature.fps >= _MIN_SUBSAMPLED_FPS:
            # Both parities are kept at the ends, where two cuts may overlap by only a few frames.
            sample = sorted({*range(0, change_count, 2), min(1, change_count - 1), change_count - 1})
            block = block.select_rows(sample)
        peaks, strengths = _find_peaks(_compute_responses(block.changes))
        parts.append(_describe_peaks(block, peaks, strengths >= _MIN_PEAK_STRENGTH, np.zeros(len(peaks), bool)))
    return concatenate_descriptors(parts)


def compute_index_descriptors(signature: Signature) -> Descriptors:
    """Describe a sample of the thumbnails, each in up to three ways."""
    parts = []
    for full_block in _iterate_blocks(signature):
        block = full_block.select_rows(_sample_changes(full_block.changes, signature))
        responses = _compute_responses(block.changes)
        peaks, strengths = _find_peaks(responses)
        positions = _create_tables().positions
        peak_rows = positions[peaks // len(positions)]
        responses[np.abs(positions - peak_rows[:, None]) <= _SECOND_KEYPOINT_ROWS] = 0
        second_peaks, second_strengths = _find_peaks(responses)
        has_motion = strengths >= _MIN_PEAK_STRENGTH
        has_second_peak = second_strengths >= np.maximum(_MIN_PEAK_STRENGTH, _MIN_SECOND_PEAK_RATIO * strengths)
        parts.append(
            _describe_peaks(
                block.select_rows(np.tile(np.arange(len(peaks)), 3)),
                peaks=np.concatenate([peaks, peaks, second_peaks]),
                is_kept=np.concatenate([has_motion, has_motion, has_second_peak]),
                is_zoomed=np.repeat([False, True, False], len(peaks)),
            )
        )
    return concatenate_descriptors(parts)


def concatenate_descriptors(parts: list[Descriptors]) -> Descriptors:
    if not parts:
        vectors, keypoints = np.empty((0, DESCRIPTOR_SIZE), np.int8), np.empty((0, 2), np.float32)
        return Descriptors(vectors, np.empty(0, np.int32), keypoints, np.empty(0, bool))
    if len(parts) == 1:
        return parts[0]
    return Descriptors(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def mirror_descriptors(descriptors: Descriptors) -> Descriptors:
    """Return the descriptors that the horizontally flipped thumbnails would have."""
    vectors = descriptors.vectors.reshape(-1, _PATCH_SIDE)[:, ::-1].reshape(-1, DESCRIPTOR_SIZE)
    return descriptors._replace(vectors=vectors, keypoints=descriptors.keypoints * np.array([1, -1], np.float32))


def _iterate_blocks(signature: Signature) -> Iterator[_Block]:
    lag = get_motion_lag(signature.fps)
    change_count = signature.thumbnail_count - lag
    for start in range(0, change_count, _THUMBNAILS_PER_BLOCK):
        stop = min(change_count, start + _THUMBNAILS_PER_BLOCK)
        thumbnails = signature.read_thumbnails(start, stop + lag)
        yield _Block(np.arange(start, stop, dtype=np.int32), thumbnails[:-lag], thumbnails[lag:] - thumbnails[:-lag])


def _sample_changes(changes: Floats, signature: Signature) -> list[int]:
    """Return the index of the largest change in each interval, and the first and last, where two cuts would overlap."""
    seconds = signature.thumbnail_count / signature.fps / _TARGET_INDEXED_COUNT
    interval = max(1, round(signature.fps * min(_MAX_INDEX_INTERVAL_SECONDS, max(_INDEX_INTERVAL_SECONDS, seconds))))
    energies = np.einsum("tij,tij->t", changes, changes)
    peaks = {start + int(energies[start : start + interval].argmax()) for start in range(0, len(changes), interval)}
    return sorted({0, len(changes) - 1, *peaks})


def _compute_responses(changes: Floats) -> Floats:
    """Return the amount of motion around each possible keypoint, as [change, row, column]."""
    # A change of exposure is not motion.
    magnitudes = np.abs(changes - changes.mean(axis=(1, 2), keepdims=True))
    magnitudes = np.sqrt(np.maximum(magnitudes - _NOISE_LEVELS, 0))
    blur = _create_tables().response
    return np.asarray(blur @ magnitudes @ np.ascontiguousarray(blur.T))


def _find_peaks(responses: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Return the flat index and the value of each maximum."""
    flat_responses = responses.reshape(len(responses), -1)
    peaks = flat_responses.argmax(axis=1)
    return peaks, flat_responses[np.arange(len(peaks)), peaks]


def _describe_peaks(
    block: _Block, peaks: NDArray[np.intp], is_kept: NDArray[np.bool_], is_zoomed: NDArray[np.bool_]
) -> Descriptors:
    tables = _create_tables()
    rows, columns = np.divmod(peaks, len(tables.positions))
    zoom_indices = is_zoomed.astype(np.intp)
    images = np.stack([block.changes, block.thumbnails + block.changes / 2], axis=1)
    patches = tables.patch[zoom_indices, rows] @ images @ tables.patch[zoom_indices, columns].mT
    patches = patches.reshape(len(peaks), 2, -1)
    patches[:, 0] -= block.changes.mean(axis=(1, 2))[:, None]
    patches[:, 1] -= patches[:, 1].mean(axis=1, keepdims=True)
    # The square root keeps one bright edge from determining the whole vector.
    patches *= tables.window / np.sqrt(np.abs(patches) + 1)
    patches *= 127 / (np.sqrt(np.vecdot(patches, patches))[..., None] + 1e-3)
    vectors = np.rint(patches).astype(np.int8).reshape(len(peaks), DESCRIPTOR_SIZE)
    keypoints = np.array([tables.positions[rows], tables.positions[columns]]).T
    return Descriptors(vectors[is_kept], block.thumbnail_indices[is_kept], keypoints[is_kept], is_zoomed[is_kept])


class _Tables(NamedTuple):
    # The possible coordinates of a keypoint along one axis.
    positions: Floats
    # [position, cell]: a blur that prefers the centre, as the margins may be cropped or captioned in a copy.
    response: Floats
    # [is zoomed, position, change or picture, sample, cell].
    patch: Floats
    # The weight of each of a patch's samples.
    window: Floats


@functools.cache
def _create_tables() -> _Tables:
    position_count = _KEYPOINTS_PER_CELL * (THUMBNAIL_SIDE - 1) + 1
    positions = np.linspace(CELL_POSITIONS[0], CELL_POSITIONS[-1], position_count, dtype=np.float32)
    centre_weights = np.minimum(1, 0.25 + (THUMBNAIL_SIDE / 2 - np.abs(positions)) / 7)
    offsets = np.arange(_PATCH_SIDE, dtype=np.float32) - _PATCH_SIDE // 2
    window = np.exp(-(offsets**2) / 18)
    zooms = np.array([1, ZOOM], np.float32)[:, None, None, None]
    spacings = np.array([_CHANGE_SPACING, _PICTURE_SPACING], np.float32)[:, None] / zooms
    return _Tables(
        positions=positions,
        response=create_sampling_matrices(positions, _KEYPOINT_SIGMA) * centre_weights[:, None],
        patch=create_sampling_matrices(positions[:, None, None] + offsets * spacings, 0.52 * spacings[..., None]),
        window=np.outer(window, window).ravel(),
    )
