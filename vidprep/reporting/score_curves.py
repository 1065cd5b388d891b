"""The points of the ROC and calibration plots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# With more classes, the ROC plot shows only their mean.
_MAX_CURVES = 6
_CURVE_RESOLUTION = 500
_CALIBRATION_BIN_COUNT = 10


class RocCurve(NamedTuple):
    name: str
    auc: float
    # (false positive rate, true positive rate)
    points: list[tuple[float, float]]


class CalibrationBin(NamedTuple):
    mean_probability: float
    frequency: float
    clip_count: int


class Calibration(NamedTuple):
    bins: list[CalibrationBin]
    # The mean distance between probability and frequency, weighted by clips: the expected calibration error.
    error: float


def compute_roc_curves(
    labels: NDArray[np.int64], probabilities: NDArray[np.float64], classes: Sequence[str], positive_class: str | None
) -> list[RocCurve]:
    """Each class against the rest, or only `positive_class`. There are none unless two classes have clips."""
    from sklearn.metrics import auc, roc_curve  # It takes over a second to import.

    present_labels = np.unique(labels).tolist()
    if len(present_labels) < 2:
        return []
    if positive_class is not None:
        present_labels = [classes.index(positive_class)]
    grid = np.linspace(0, 1, _CURVE_RESOLUTION + 1)
    curves = []
    interpolated_rates = []
    for label in present_labels:
        false_rates, true_rates, _ = roc_curve(labels == label, probabilities[:, label])
        curves.append(
            RocCurve(classes[label], float(auc(false_rates, true_rates)), _round_points(false_rates, true_rates))
        )
        interpolated_rates.append(np.interp(grid, false_rates, true_rates))
    if len(curves) <= _MAX_CURVES:
        return curves
    mean_auc = float(np.mean([curve.auc for curve in curves]))
    mean_points = [(0.0, 0.0), *_round_points(grid, np.mean(interpolated_rates, 0))]
    return [RocCurve(f"mean of {len(curves):,} classes", mean_auc, mean_points)]


def compute_calibration(probabilities: NDArray[np.float64], outcomes: NDArray[np.bool_]) -> Calibration:
    """Compare each clip's probability of an outcome with how often it occurs, in bins of equal width."""
    bin_indices = np.minimum((probabilities * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    bins = []
    for bin_index in np.unique(bin_indices):
        mask = bin_indices == bin_index
        bins.append(CalibrationBin(float(probabilities[mask].mean()), float(outcomes[mask].mean()), int(mask.sum())))
    total_error = sum(item.clip_count * abs(item.frequency - item.mean_probability) for item in bins)
    return Calibration(bins, total_error / len(outcomes))


def _round_points(x_values: NDArray[np.float64], y_values: NDArray[np.float64]) -> list[tuple[float, float]]:
    """On a grid, a rising curve has a bounded number of distinct points."""
    points = np.round(np.column_stack([x_values, y_values]) * _CURVE_RESOLUTION) / _CURVE_RESOLUTION
    return [(x, y) for x, y in np.unique(points, axis=0).tolist()]
