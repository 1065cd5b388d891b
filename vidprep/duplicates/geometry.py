"""Estimate the crop that maps one thumbnail onto another, by robust Gauss-Newton iteration (Lucas-Kanade)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.duplicates.signature import THUMBNAIL_SIDE, Floats

# The coordinates of the cells along one axis. The thumbnail's centre is at 0.
CELL_POSITIONS = np.arange(THUMBNAIL_SIDE, dtype=np.float32) - (THUMBNAIL_SIDE - 1) / 2
# The variance of the filter with which thumbnails are made, in squared cells.
_THUMBNAIL_VARIANCE = 0.27
# A narrower Gaussian does not interpolate smoothly.
_MIN_BLUR_VARIANCE = 0.16
# Each iteration's blur in cells, and the greatest median error with which a pair stays, as a fraction of its contrast.
# More blur converges from further away, and less is more precise.
_ITERATIONS = ((1.4, 9), (1.4, 0.3), (0.9, 0.22), (0.9, 0.2), (0.7, 0.17), (0.7, 0.15), (0.7, 0.14))
_REFINEMENT_ITERATION_COUNT = 4
_MAX_SCALE = 1.45
_MAX_GAIN = 1.6
# The thumbnails of a plain scene have this contrast at least, in grey levels.
_MIN_CONTRAST = 6


class Transform(NamedTuple):
    """The point (row, column) of a is at `scale * (row, column) + shift` in b, where contrast is `gain` times a's."""

    scale: Floats
    shift: Floats
    gain: float

    def measure_distance(self, other: "Transform") -> float:
        """Return the greatest distance between where the two put a point, in cells."""
        return float((np.abs(self.scale - other.scale) * CELL_POSITIONS[-1] + np.abs(self.shift - other.shift)).max())


IDENTITY = Transform(np.ones(2, np.float32), np.zeros(2, np.float32), gain=1)


def get_equivalent_sigma(sigma: float, scale: Floats) -> Floats:
    """Return the blur that makes a thumbnail that is magnified by `scale` as smooth as the original with `sigma`."""
    variances = (sigma**2 + _THUMBNAIL_VARIANCE) * scale**2 - _THUMBNAIL_VARIANCE
    sigmas: Floats = np.sqrt(np.maximum(_MIN_BLUR_VARIANCE, variances))
    return sigmas


def create_sampling_matrices(positions: Floats, sigma: float | Floats) -> Floats:
    """Return [..., position, cell] weights that interpolate one axis of a thumbnail with a Gaussian blur."""
    distances = positions.clip(CELL_POSITIONS[0], CELL_POSITIONS[-1])[..., None] - CELL_POSITIONS
    # The limit avoids denormal numbers, which are slow.
    weights: Floats = np.exp(np.maximum(distances * distances * (-0.5 / sigma**2), -20))
    weights /= (weights @ np.ones(THUMBNAIL_SIDE, np.float32))[..., None]
    return weights


def _is_inside(positions: Floats) -> NDArray[np.bool_]:
    """The outermost cells do not count. Their filter is cut off, and they may hold the remains of a bar."""
    return np.abs(positions) <= CELL_POSITIONS[-1] - 0.5


def estimate_transforms(
    pictures_a: Sequence[Floats],
    pictures_b: Sequence[Floats],
    initial: Sequence[Transform],
    refinement_weights: Sequence[Floats] = (),
) -> dict[int, Transform]:
    """Align pairs of thumbnails, all at once. Return the transforms of those that fit, by the pair's index.

    `refinement_weights` says that `initial` is already close, and gives the weight of each cell of `pictures_a`.
    """
    if not initial:
        return {}
    pair_indices: NDArray[np.intp] = np.arange(len(initial))
    iterations = _ITERATIONS[-_REFINEMENT_ITERATION_COUNT:] if refinement_weights else _ITERATIONS
    cell_weights = np.array(refinement_weights)
    images_a, images_b = np.array(pictures_a), np.array(pictures_b)
    scales = np.array([transform.scale for transform in initial])
    shifts = np.array([transform.shift for transform in initial])
    gains: Floats = np.array([transform.gain for transform in initial], np.float32)
    # b is about `gain * a + bias`, after a's mean is subtracted from both.
    means = images_a.mean(axis=(1, 2), keepdims=True)
    images_a, images_b = images_a - means, images_b - means
    biases = np.median(images_b - images_a, axis=(1, 2))
    contrasts = np.maximum(_MIN_CONTRAST, images_a.std(axis=(1, 2)))

    for sigma, max_residual in iterations:
        blur = create_sampling_matrices(CELL_POSITIONS, sigma)
        templates = blur @ images_a @ blur.T
        positions = scales[..., None] * CELL_POSITIONS + shifts[..., None]
        sampling = create_sampling_matrices(positions, get_equivalent_sigma(sigma, scales)[..., None, None])
        warped = sampling[:, 0] @ images_b @ sampling[:, 1].mT
        errors = (warped - biases[:, None, None]) / gains[:, None, None] - templates
        inside = _is_inside(positions) & _is_inside(CELL_POSITIONS)
        is_shared = inside[:, 0, :, None] & inside[:, 1, None, :]
        median_errors = _compute_medians(np.abs(errors), is_shared)
        # Geman-McClure weights, so that a caption or a logo has little influence.
        weights = is_shared / (1 + (errors / (3 * median_errors[:, None, None] + 1)) ** 2) ** 2
        if refinement_weights:
            weights *= cell_weights[pair_indices]
        updates = _solve_updates(templates, errors, weights)

        shifts = shifts - scales * updates[:, 0:2]
        scales = scales * (1 - updates[:, 2:4])
        biases = biases + gains * updates[:, 5]
        gains = gains * (1 + updates[:, 4].clip(-0.3, 0.3))
        keep = (median_errors <= max_residual * contrasts) & _is_within_factor(scales, _MAX_SCALE).all(axis=1)
        pair_indices = pair_indices[keep]
        images_a, images_b, contrasts = images_a[keep], images_b[keep], contrasts[keep]
        scales, shifts, gains, biases = scales[keep], shifts[keep], gains[keep], biases[keep]
        if len(pair_indices) == 0:
            break
    return {
        int(pair_indices[row]): Transform(scales[row], shifts[row], float(gains[row]))
        for row in np.flatnonzero(_is_within_factor(gains, _MAX_GAIN))
    }


def _is_within_factor(values: Floats, factor: float) -> NDArray[np.bool_]:
    return (values >= 1 / factor) & (values <= factor)


def _compute_medians(values: Floats, is_included: NDArray[np.bool_]) -> Floats:
    sorted_values = np.sort(np.where(is_included, values, np.float32(255)).reshape(len(values), -1))
    return sorted_values[np.arange(len(values)), is_included.sum(axis=(1, 2)) // 2]


def _solve_updates(templates: Floats, errors: Floats, weights: Floats) -> Floats:
    """Return [pair, 6] least-squares updates: two shifts, two scales, the gain and the bias."""
    derivative = np.gradient(np.eye(THUMBNAIL_SIDE, dtype=np.float32), axis=0)
    jacobians = np.empty((len(templates), 7, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.float32)
    jacobians[:, 0] = derivative @ templates
    jacobians[:, 1] = templates @ derivative.T
    jacobians[:, 2] = jacobians[:, 0] * CELL_POSITIONS[:, None]
    jacobians[:, 3] = jacobians[:, 1] * CELL_POSITIONS
    jacobians[:, 4] = templates
    jacobians[:, 5] = 1
    jacobians[:, 6] = errors  # One product then gives both sides of the normal equations.
    terms = jacobians.reshape(len(templates), 7, -1)
    products = ((terms[:, :6] * weights.reshape(len(templates), 1, -1)) @ terms.mT).astype(np.float64)
    # Damping keeps a parameter as it is if the picture does not determine it.
    damping = np.diag([3, 3, 200, 200, 2000, 0.1]) + 1e-4 * products[:, :, :6] * np.eye(6)
    return np.asarray(np.linalg.solve(products[:, :, :6] + damping, products[:, :, 6:])[..., 0], np.float32)
