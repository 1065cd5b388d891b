"""Each clip's class probabilities, in memory and as scores.csv."""

import csv
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vidprep.dataset import Dataset
from vidprep.errors import CorruptDataError
from vidprep.manifests import CLEAN_SUFFIX, UNLABELLED, write_table
from vidprep.scores.metrics import Metrics, compute_confusion_matrix, compute_metrics
from vidprep.storage import write_atomic

SCORES_NAME = "scores.csv"
_LEADING_COLUMNS = ["id", "class", "predicted", "shares_footage"]
_FOLD_COLUMN = "fold"


@dataclass
class SplitScores:
    """One row for each clip that a model scored. Labels and columns index `classes`, which are the model's."""

    classes: Sequence[str]
    clip_ids: list[str]
    labels: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    # Whether each clip shares footage with the training clips of the model that scored it.
    is_leaked: NDArray[np.bool_]
    # For a family, the fold of each row. A clip that several folds hold out has a row for each.
    folds: list[str] | None = None

    @property
    def is_labelled(self) -> NDArray[np.bool_]:
        return np.not_equal(self.labels, UNLABELLED)

    def mark_leaked_clips(self, leaked_ids: Collection[str]) -> None:
        self.is_leaked = np.array([clip_id in leaked_ids for clip_id in self.clip_ids], bool)

    def select_rows(self, mask: NDArray[np.bool_]) -> "SplitScores":
        return SplitScores(
            classes=self.classes,
            clip_ids=list(itertools.compress(self.clip_ids, mask)),
            labels=self.labels[mask],
            probabilities=self.probabilities[mask],
            is_leaked=self.is_leaked[mask],
            folds=list(itertools.compress(self.folds, mask)) if self.folds else None,
        )

    def merge_repeated_classes(self) -> "SplitScores":
        """Sum the probabilities of the classes that have the same name."""
        classes = list(dict.fromkeys(self.classes))
        new_labels = np.array([classes.index(name) for name in self.classes])
        probabilities = np.zeros((len(self.clip_ids), len(classes)))
        for label, new_label in enumerate(new_labels):
            probabilities[:, new_label] += self.probabilities[:, label]
        labels = np.where(self.is_labelled, new_labels[self.labels], UNLABELLED)
        return replace(self, classes=classes, labels=labels, probabilities=probabilities)

    def compute_metrics(self, group_by_id: Mapping[str, str] | None = None, positive: str | None = None) -> Metrics:
        """Without `group_by_id`, each clip is a group of its own."""
        group_names = [group_by_id[clip_id] for clip_id in self.clip_ids] if group_by_id else self.clip_ids
        _, groups = np.unique(group_names, return_inverse=True)

        def compute_for_rows(mask: NDArray[np.bool_]) -> Metrics:
            return compute_metrics(self.labels[mask], self.probabilities[mask], self.classes, positive, groups[mask])

        metrics = compute_for_rows(self.is_labelled)
        if (self.is_labelled & self.is_leaked).any():
            metrics["without_shared"] = compute_for_rows(self.is_labelled & ~self.is_leaked)
        return metrics

    def compute_loss(self) -> float:
        """The mean cross-entropy."""
        rows = np.flatnonzero(self.is_labelled)
        true_class_probabilities = self.probabilities[rows, self.labels[rows]]
        return float(-np.log(true_class_probabilities.clip(1e-300)).mean())

    def compute_confusion_matrix(self) -> list[list[int]]:
        matrix = compute_confusion_matrix(self.labels[self.is_labelled], self.probabilities[self.is_labelled])
        rows: list[list[int]] = matrix.tolist()
        return rows

    def write_tables(self, directory: Path) -> None:
        """Write scores.csv, confusion.csv if any clip is labelled, and one model's submission.csv if any is not."""
        directory.mkdir(parents=True, exist_ok=True)
        predicted_classes = [self.classes[label] for label in self.probabilities.argmax(1)]
        header = [*_LEADING_COLUMNS, *(f"p({name})" for name in self.classes)]
        if self.folds:
            header.append(_FOLD_COLUMN)
        write_atomic(directory / SCORES_NAME, write_table(header, self._iterate_rows(predicted_classes)))
        if self.is_labelled.any():
            confusion_rows: list[list[str | float]] = [
                [name, *counts] for name, counts in zip(self.classes, self.compute_confusion_matrix(), strict=True)
            ]
            write_atomic(directory / "confusion.csv", write_table(("true \\ predicted", *self.classes), confusion_rows))
        if not self.is_labelled.all() and not self.folds:
            submission_rows = zip(self.clip_ids, predicted_classes, strict=True)
            write_atomic(directory / "submission.csv", write_table((), submission_rows, ";"))

    def _iterate_rows(self, predicted_classes: Sequence[str]) -> Iterator[list[str | float]]:
        for index, (clip_id, label) in enumerate(zip(self.clip_ids, self.labels, strict=True)):
            true_class = "" if label == UNLABELLED else self.classes[label]
            row: list[str | float] = [clip_id, true_class, predicted_classes[index], int(self.is_leaked[index])]
            row += self.probabilities[index].round(6).tolist()
            if self.folds:
                row.append(self.folds[index])
            yield row


def get_clip_groups(dataset: Dataset, protocol: str) -> Mapping[str, str]:
    """The group of each clip id. If `protocol` was split by a metadata column, such as camera, that joins groups."""
    inputs = dataset.get_split_inputs()
    summary = dataset.description["protocols"].get(protocol.removesuffix(CLEAN_SUFFIX))
    column = summary["rule"].get("group_by") if summary else None
    if column not in dataset.metadata_columns:
        return inputs.groups
    metadata = {clip.id: clip.metadata for clip in dataset.clips()}
    return inputs._replace(metadata=metadata).merge_groups_by(column).groups


def concatenate_scores(scores_by_fold: Mapping[str, SplitScores]) -> SplitScores:
    """The folds must have the same classes."""
    parts = list(scores_by_fold.values())
    return SplitScores(
        classes=parts[0].classes,
        clip_ids=[clip_id for part in parts for clip_id in part.clip_ids],
        labels=np.concatenate([part.labels for part in parts]),
        probabilities=np.concatenate([part.probabilities for part in parts]),
        is_leaked=np.concatenate([part.is_leaked for part in parts]),
        folds=[fold for fold, part in scores_by_fold.items() for _ in part.clip_ids],
    )


def read_scores(directory: Path, labelled_count: int) -> SplitScores:
    """Read the scores.csv in `directory`, which must have `labelled_count` labelled rows."""
    path = directory / SCORES_NAME
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            scores = _parse_scores(csv.reader(file))
        if (row_count := int(scores.is_labelled.sum())) != labelled_count:
            raise ValueError(f"it has {row_count:,} labelled clips, not {labelled_count:,}")
    except (FileNotFoundError, ValueError, csv.Error) as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else f"is not as vidprep wrote it ({error})"
        raise CorruptDataError(
            f"{path} {cause}. Restore it, or write it again with `vidprep eval RUN --data DIR --out {directory}`."
        ) from None
    return scores


def _parse_scores(rows: Iterator[list[str]]) -> SplitScores:
    header = next(rows, [])
    classes = [title[2:-1] for title in header if title.startswith("p(")]
    if header[: len(_LEADING_COLUMNS)] != _LEADING_COLUMNS or not classes:
        raise ValueError(f"its header is not {','.join(_LEADING_COLUMNS)},p(CLASS),...")
    label_by_class = {"": UNLABELLED} | {name: label for label, name in enumerate(classes)}
    has_folds = header[-1] == _FOLD_COLUMN
    clip_ids = []
    labels = []
    probability_rows = []
    leak_flags = []
    folds = []
    for row in filter(any, rows):
        if len(row) != len(header):
            raise ValueError(f"the row of {row[0]!r} has {len(row)} cells, not {len(header)}")
        # `write_table` puts an apostrophe before text that starts like a formula, or with an apostrophe.
        clip_id, true_class, predicted_class, leak_flag = (cell.removeprefix("'") for cell in row[:4])
        if true_class not in label_by_class or predicted_class not in label_by_class:
            raise ValueError(f"the row of {clip_id!r} names a class that the header lacks")
        probabilities = np.array(row[4 : 4 + len(classes)], np.float64)
        predicted_label = label_by_class[predicted_class]
        if probabilities.argmax() != predicted_label:  # Rounding made a tie.
            probabilities[predicted_label] = np.nextafter(probabilities.max(), 1)
        clip_ids.append(clip_id)
        labels.append(label_by_class[true_class])
        probability_rows.append(probabilities)
        leak_flags.append(leak_flag == "1")
        if has_folds:
            folds.append(row[-1].removeprefix("'"))
    return SplitScores(
        classes, clip_ids, np.array(labels, np.int64), np.stack(probability_rows), np.array(leak_flags), folds or None
    )
