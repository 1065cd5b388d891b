"""The format of results.json."""

import json
import re
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from vidprep.scores import Coverage, Metrics
from vidprep.trainer.data_summary import DataSummary


class BestEpoch(TypedDict):
    """The `epoch` with the highest `top1` on the `split` that was scored after each epoch."""

    epoch: int
    split: str
    top1: float


class FoldResults(TypedDict):
    """One fold's entry in a family's results.json. The keys are those of the fold's own `TrainingResults`."""

    data: DataSummary
    headline: Literal["best", "last"]
    epoch: int | None
    split: str | None
    metrics: Metrics | None


class TrainingResults(TypedDict):
    """The content of the results.json of a finished run, or of a finished family of folds.

    Attributes:
        config: Every setting of the run.
        data: The dataset and the protocol.
        protocol_family: The family of folds that the protocol belongs to, such as `fold` for `fold3`, or None.
        parameters: The number of parameters in the model.
        multiply_adds: The number of multiply-adds for one view of a clip.
        train_seconds: The time spent in training steps, without validation. For a family, the sum over its folds.
        headline: Which checkpoint `metrics` describes: `best` if the protocol has both `val` and `test` and
            best.pt exists, else `last`.
        epoch: The epoch of that checkpoint. For a family, None if the folds' epochs differ.
        best: The best epoch, or None if no epoch was validated or this is a family.
        split: The split that `metrics` describes, or None if the protocol has no labelled held-out clips.
        metrics: The scores on that split, or None likewise. For a family, they pool the clips of all folds.
        folds: Only for a family: each fold's `data`, `headline`, `epoch`, `split` and `metrics`, by protocol.
        coverage: Only for a family that has `metrics`: how many clips are scored, scored repeatedly, or not scored.
    """

    config: dict[str, Any]
    data: DataSummary
    protocol_family: str | None
    parameters: int
    multiply_adds: int
    train_seconds: float
    headline: Literal["best", "last"]
    epoch: int | None
    best: BestEpoch | None
    split: str | None
    metrics: Metrics | None
    folds: NotRequired[dict[str, FoldResults]]
    coverage: NotRequired[Coverage]


def read_results(path: Path) -> TrainingResults:
    """Read a results.json of any version."""
    content = json.loads(path.read_bytes())
    if "protocol_family" not in content:
        content["protocol_family"] = _infer_protocol_family(content["data"]["protocol"])
    results: TrainingResults = content
    return results


def _infer_protocol_family(protocol: str) -> str | None:
    """0.2.0 stored no family, and derived it from the name: `fold3-clean` gives `fold-clean`."""
    family = re.sub(r"(split|fold|block|grouped)\d+(?=(-clean)?$)", r"\1", protocol)
    return None if family == protocol else family
