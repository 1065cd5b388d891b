"""Classification metrics, from labels and probabilities."""

from collections.abc import Sequence
from typing import Required, TypedDict

import numpy as np
from numpy.typing import NDArray

from vidprep.scores.intervals import compute_accuracy_interval


class Metrics(TypedDict, total=False):
    """Metrics over the labelled clips of a split, as fractions. With no labelled clips, only `clips` is present.

    Attributes:
        clips: The number of labelled clips.
        groups: The number of groups that they belong to. Files of 0.2.0 lack it.
        top1: The top-1 accuracy.
        top1_interval: The bounds of its 95% interval, which allows for correlation within groups.
        mean_class_accuracy: The mean recall of the classes that have clips.
        absent_classes: The classes that have no clips. Present if there are any.
        top5: The top-5 accuracy. Present with more than five classes.
        positive: The class that `precision`, `recall` and `auc` refer to. All four are present with two classes.
        precision: None if no clip is predicted as positive.
        recall: None if no clip is positive.
        auc: The area under the ROC curve. None unless both classes have clips.
        without_shared: The metrics without the clips that share footage with training clips, if there are any.
        selection_clips: The number of clips that are, or share footage with, those on which the epoch was chosen.
            Present if there are any.
        audited: False, and present only if the dataset was built without the leak audit.
    """

    clips: Required[int]
    groups: int
    top1: float
    top1_interval: list[float]
    mean_class_accuracy: float
    absent_classes: list[str]
    top5: float
    positive: str
    precision: float | None
    recall: float | None
    auc: float | None
    without_shared: "Metrics"
    selection_clips: int
    audited: bool


def compute_confusion_matrix(labels: NDArray[np.int64], probabilities: NDArray[np.float64]) -> NDArray[np.int64]:
    """Clip counts, indexed by [true class, predicted class]."""
    class_count = probabilities.shape[1]
    matrix = np.zeros((class_count, class_count), np.int64)
    np.add.at(matrix, (labels, probabilities.argmax(1)), 1)
    return matrix


def compute_metrics(
    labels: NDArray[np.int64],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
    positive_class: str | None = None,
    groups: NDArray[np.intp] | None = None,
) -> Metrics:
    """`groups` has a number for each clip's group. Without it, each clip is a group of its own."""
    clip_count = len(labels)
    if clip_count == 0:
        return {"clips": 0}
    matrix = compute_confusion_matrix(labels, probabilities)
    correct_count = int(matrix.trace())
    class_sizes = matrix.sum(1)
    has_clips = class_sizes > 0
    if groups is None:
        groups = np.arange(clip_count)
    metrics: Metrics = {
        "clips": clip_count,
        "groups": len(np.unique(groups)),
        "top1": correct_count / clip_count,
        "top1_interval": compute_accuracy_interval(probabilities.argmax(1) == labels, groups),
        "mean_class_accuracy": float(np.mean(matrix.diagonal()[has_clips] / class_sizes[has_clips])),
    }
    if not has_clips.all():
        metrics["absent_classes"] = [classes[label] for label in np.flatnonzero(~has_clips).tolist()]
    if len(classes) > 5:
        top5_labels = np.argsort(-probabilities, 1, kind="stable")[:, :5]
        metrics["top5"] = float((top5_labels == labels[:, None]).any(1).mean())
    if len(classes) == 2:
        positive_label = list(classes).index(positive_class) if positive_class else 1
        true_positive_count = int(matrix[positive_label, positive_label])
        predicted_positive_count = int(matrix[:, positive_label].sum())
        positive_count = int(class_sizes[positive_label])
        metrics["positive"] = classes[positive_label]
        metrics["precision"] = true_positive_count / predicted_positive_count if predicted_positive_count else None
        metrics["recall"] = true_positive_count / positive_count if positive_count else None
        metrics["auc"] = None
        if has_clips.all():
            from sklearn.metrics import roc_auc_score  # It takes over a second to import.

            metrics["auc"] = float(roc_auc_score(labels == positive_label, probabilities[:, positive_label]))
    return metrics
