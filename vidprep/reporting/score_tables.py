"""Break a split's scores down by class, fold, group and metadata column."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.scores import compute_accuracy_interval

_MAX_TABLE_ROWS = 200
# With more classes, the confusion matrix keeps those that have the most mistakes.
_MAX_MATRIX_CLASSES = 200
_MAX_CONFUSED_PAIRS = 10


class Facet(NamedTuple):
    """A property of the scored clips, by which the page filters the mistakes."""

    kind: Literal["class", "predicted", "fold", "group", "dataset class", "metadata"]
    title: str
    values: Sequence[str]
    # For each scored clip, an index into `values`.
    codes: NDArray[np.intp]


class ScoreRow(NamedTuple):
    code: int
    value: str
    clip_count: int
    mistake_count: int
    accuracy: float
    # None if the clips are all in one group.
    interval: list[float] | None


class ScoreTable(NamedTuple):
    rows: list[ScoreRow]
    # The number of values that have clips, which exceeds that of `rows` if the table is truncated.
    value_count: int


class ConfusionCell(NamedTuple):
    true_label: int
    predicted_label: int
    clip_count: int


class ConfusionMatrix(NamedTuple):
    # The classes that it shows.
    labels: list[int]
    # Indexed by position in `labels`: first the true class, then the predicted one.
    counts: list[list[int]]
    class_sizes: list[int]
    confused_pairs: list[ConfusionCell]


def create_facet(
    kind: Literal["fold", "group", "dataset class", "metadata"], title: str, clip_values: Sequence[str]
) -> Facet:
    code_by_value = {value: code for code, value in enumerate(sorted(set(clip_values)))}
    return Facet(kind, title, list(code_by_value), np.array([code_by_value[value] for value in clip_values]))


def compute_score_table(facet: Facet, is_correct: NDArray[np.bool_], groups: NDArray[np.intp]) -> ScoreTable:
    """The values with the most mistakes come first."""
    clip_counts = np.bincount(facet.codes, minlength=len(facet.values))
    mistake_counts = np.bincount(facet.codes[~is_correct], minlength=len(facet.values))
    order = np.lexsort((-clip_counts, -mistake_counts))
    codes = order[clip_counts[order] > 0].tolist()
    rows = []
    for code in codes[:_MAX_TABLE_ROWS]:
        mask = facet.codes == code
        has_several_groups = np.ptp(groups[mask]) > 0
        rows.append(
            ScoreRow(
                code=code,
                value=facet.values[code],
                clip_count=int(clip_counts[code]),
                mistake_count=int(mistake_counts[code]),
                accuracy=float(is_correct[mask].mean()),
                interval=compute_accuracy_interval(is_correct[mask], groups[mask]) if has_several_groups else None,
            )
        )
    return ScoreTable(rows, len(codes))


def summarize_confusion(matrix: NDArray[np.int64]) -> ConfusionMatrix:
    mistakes = matrix.copy()
    np.fill_diagonal(mistakes, 0)
    class_mistakes = mistakes.sum(0) + mistakes.sum(1)
    labels = np.sort(np.argsort(-class_mistakes, kind="stable")[:_MAX_MATRIX_CLASSES])
    cells = [
        ConfusionCell(true, predicted, int(mistakes[true, predicted]))
        for true, predicted in np.argwhere(mistakes).tolist()
    ]
    cells.sort(key=lambda cell: -cell.clip_count)
    return ConfusionMatrix(
        labels=labels.tolist(),
        counts=matrix[np.ix_(labels, labels)].tolist(),
        class_sizes=matrix.sum(1)[labels].tolist(),
        confused_pairs=cells[:_MAX_CONFUSED_PAIRS],
    )
