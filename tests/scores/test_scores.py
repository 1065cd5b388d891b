"""Intervals by group, and scores.csv."""

from pathlib import Path

import numpy as np
import pytest

from vidprep.errors import CorruptDataError
from vidprep.scores import SplitScores, compute_accuracy_interval, compute_metrics, concatenate_scores, read_scores


def compute_independent_interval(correct_count, clip_count):
    return compute_accuracy_interval(np.arange(clip_count) < correct_count, np.arange(clip_count))


def test_groups_whose_clips_all_agree_count_as_one_clip_each():
    groups = np.repeat(np.arange(10), 30)
    for correct_groups in (0, 7, 10):
        expected = compute_independent_interval(correct_groups, 10)
        assert compute_accuracy_interval(groups < correct_groups, groups) == pytest.approx(expected)
    assert compute_independent_interval(10, 10) == [pytest.approx(0.7225, abs=1e-4), 1]


def test_a_single_group_gives_a_wide_interval():
    low, high = compute_accuracy_interval(np.arange(100) < 50, np.zeros(100))
    assert low < 0.1 < 0.9 < high


def test_many_groups_of_independent_clips_give_nearly_the_interval_by_clip():
    is_correct = np.random.default_rng(0).random(3000) < 0.8
    expected = compute_independent_interval(is_correct.sum(), 3000)
    assert compute_accuracy_interval(is_correct, np.arange(3000) // 5) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("group_count", [3, 10, 60])
@pytest.mark.parametrize("correlation", [0.02, 0.3, 0.8])
def test_the_interval_covers_the_true_accuracy(group_count, correlation):
    generator = np.random.default_rng(0)
    concentration = 1 / correlation - 1
    covered_count = 0
    for _ in range(300):
        groups = np.repeat(np.arange(group_count), generator.integers(1, 30, group_count))
        group_accuracies = generator.beta(0.85 * concentration, 0.15 * concentration, group_count)
        low, high = compute_accuracy_interval(generator.random(len(groups)) < group_accuracies[groups], groups)
        covered_count += low <= 0.85 <= high
    assert covered_count / 300 >= 0.92


def test_metrics_name_the_classes_that_have_no_clips():
    assert compute_metrics(np.array([0, 0, 2]), np.eye(3), "abc")["absent_classes"] == ["b"]
    assert "absent_classes" not in compute_metrics(np.arange(3), np.eye(3), "abc")


def test_scores_round_trip_with_unusual_names_and_ties_from_rounding():
    probabilities = np.array([[0.5 - 1e-9, 0.5 + 1e-9], [0.9, 0.1]])
    part = SplitScores(["=a (x)", "'b;"], ["-1", "'2,\n"], np.array([1, -1]), probabilities, np.array([True, False]))
    scores = concatenate_scores({"fold1": part, "-fold2": part})
    scores.write_tables(Path("test"))
    restored = read_scores(Path("test"), 2)
    assert (restored.classes, restored.clip_ids, restored.folds) == (scores.classes, scores.clip_ids, scores.folds)
    assert restored.compute_metrics() == scores.compute_metrics()
    with pytest.raises(CorruptDataError, match="has 2 labelled clips, not 3"):
        read_scores(Path("test"), 3)
    with pytest.raises(CorruptDataError, match="is missing"):
        read_scores(Path("val"), 2)
