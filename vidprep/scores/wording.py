"""The phrases that accompany a score, both on a terminal and in the report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `vidprep --help` imports this module, and must not import NumPy.
    from vidprep.scores.metrics import Metrics
    from vidprep.scores.pooling import Coverage

UNFINISHED_RUN_WARNING = "The run has not finished. Repeat its `vidprep train` command to resume it."
_MAX_LISTED_CLASSES = 10


def format_accuracy(metrics: Metrics) -> str:
    return f"{metrics['top1']:.2%} (95% interval {format_interval(metrics['top1_interval'])})"


def format_interval(interval: Sequence[float]) -> str:
    low, high = interval
    return f"{100 * low:.1f}-{100 * high:.1f}"


def format_classes(classes: Sequence[str]) -> str:
    text = ", ".join(classes[:_MAX_LISTED_CLASSES])
    if len(classes) > _MAX_LISTED_CLASSES:
        text += f" and {len(classes) - _MAX_LISTED_CLASSES:,} more"
    return text


def iterate_caveats(metrics: Metrics, split: str, selection_clips: str) -> Iterator[str]:
    """`selection_clips` names the clips on which the epoch was chosen, as in "the val clips"."""
    if "absent_classes" in metrics:
        yield f"{split} has no clips of {format_classes(metrics['absent_classes'])}, which these scores do not test"
    if clean_metrics := metrics.get("without_shared"):
        leaked_count = metrics["clips"] - clean_metrics["clips"]
        accuracy = f"top-1 {format_accuracy(clean_metrics)}" if clean_metrics["clips"] else "none is left"
        yield f"without the {leaked_count:,} that share footage with training clips: {accuracy}"
    if "selection_clips" in metrics:
        yield (
            f"not a held-out score: {metrics['selection_clips']:,} {split} clips are, or share footage with, "
            f"{selection_clips} on which the epoch was chosen"
        )
    if not metrics.get("audited", True):
        yield "the dataset has no leak audit, so re-encoded copies of training clips are not detected"


def iterate_coverage_notes(coverage: Coverage) -> Iterator[str]:
    if coverage["repeated_clips"]:
        yield (
            f"{coverage['repeated_clips']:,} of the {coverage['distinct_clips']:,} distinct clips are scored by "
            "several folds, and count once for each"
        )
    if coverage["unscored_clips"]:
        yield f"{coverage['unscored_clips']:,} other labelled clips are scored by no fold"
