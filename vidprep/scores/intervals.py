"""A 95% interval for accuracy, where the clips of one group are not independent."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Z_SCORE = NormalDist().inv_cdf(0.975)
# The largest variance of a single outcome, p * (1 - p) at p = 0.5.
_MAX_OUTCOME_VARIANCE = 0.25


def compute_accuracy_interval(is_correct: NDArray[np.bool_], groups: ArrayLike) -> list[float]:
    """Wilson's interval at the effective sample size. If each group has one clip, that size is the clip count."""
    accuracy = float(is_correct.mean())
    sample_size = len(is_correct) / _estimate_design_effect(is_correct, groups)
    z_squared = _Z_SCORE**2
    centre = (sample_size * accuracy + z_squared / 2) / (sample_size + z_squared)
    radius = _Z_SCORE * math.sqrt(sample_size * accuracy * (1 - accuracy) + z_squared / 4) / (sample_size + z_squared)
    low = 0.0 if accuracy == 0 else centre - radius
    high = 1.0 if accuracy == 1 else centre + radius
    return [low, high]


def _estimate_design_effect(is_correct: NDArray[np.bool_], groups: ArrayLike) -> float:
    """The variance of the accuracy over groups, divided by what it would be if the clips were independent.

    It ranges from 1, for independent clips, to the size of the average clip's group, where a group's clips always
    have the same outcome.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_count = len(group_sizes)
    clip_count = len(is_correct)
    mean_group_size = float((group_sizes**2).sum() / clip_count)
    if group_count == 1:
        return mean_group_size
    accuracy = float(is_correct.mean())
    residuals = np.bincount(group_indices, is_correct) - accuracy * group_sizes
    grouped_variance = float((residuals**2).sum()) * group_count / (group_count - 1)
    independent_variance = clip_count * accuracy * (1 - accuracy)
    # Few groups or few errors say little about the correlation, and with no errors the ratio is 0 / 0. Both variances
    # therefore include a prior: one more group, all of whose clips have the same outcome.
    grouped_variance += _MAX_OUTCOME_VARIANCE * mean_group_size**2
    independent_variance += _MAX_OUTCOME_VARIANCE * mean_group_size
    return min(max(grouped_variance / independent_variance, 1.0), mean_group_size)
