"""Pool the held-out scores of a family's folds."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypedDict

from vidprep.dataset import Dataset
from vidprep.manifests import UNLABELLED
from vidprep.scores.metrics import Metrics
from vidprep.scores.split_scores import SplitScores


class Coverage(TypedDict):
    """Which clips a pooled score covers. `Metrics.clips` counts a clip once for each fold that scores it.

    Attributes:
        distinct_clips: The number of labelled clips that any fold scores.
        repeated_clips: How many of those are scored by more than one fold.
        unscored_clips: The number of labelled clips that the protocols use, but no fold scores.
    """

    distinct_clips: int
    repeated_clips: int
    unscored_clips: int


def pool_metrics(
    pooled_scores: SplitScores, fold_metrics: Sequence[Metrics], group_by_id: Mapping[str, str]
) -> Metrics:
    """Each row counts once. Averaging the rows of a repeated clip would score an ensemble, and not a fold's model."""
    positive_class = next((fold["positive"] for fold in fold_metrics if "positive" in fold), None)
    metrics = pooled_scores.compute_metrics(group_by_id, positive_class)
    _copy_top5(metrics, fold_metrics)
    if "without_shared" in metrics:
        _copy_top5(metrics["without_shared"], [fold.get("without_shared", fold) for fold in fold_metrics])
    if selection_count := sum(fold.get("selection_clips", 0) for fold in fold_metrics):
        metrics["selection_clips"] = selection_count
    if not all(fold.get("audited", True) for fold in fold_metrics):
        metrics["audited"] = False
    return metrics


def compute_coverage(pooled_scores: SplitScores, dataset: Dataset, protocols: Sequence[str]) -> Coverage:
    row_counts = Counter(itertools.compress(pooled_scores.clip_ids, pooled_scores.is_labelled))
    labelled_ids = {
        clip.id for protocol in set(protocols) for clip in dataset.clips(protocol=protocol) if clip.label != UNLABELLED
    }
    return {
        "distinct_clips": len(row_counts),
        "repeated_clips": sum(count > 1 for count in row_counts.values()),
        "unscored_clips": len(labelled_ids - row_counts.keys()),
    }


def _copy_top5(metrics: Metrics, fold_metrics: Sequence[Metrics]) -> None:
    """scores.csv rounds small probabilities to 0, which loses their order. The folds' own values are exact."""
    if "top5" in metrics:
        hit_count = sum(round(fold["top5"] * fold["clips"]) for fold in fold_metrics if fold["clips"])
        metrics["top5"] = hit_count / metrics["clips"]
