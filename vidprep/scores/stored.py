"""Open the scores that `train` or `eval` wrote, with the dataset that they belong to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

from vidprep.dataset import Dataset
from vidprep.errors import CorruptDataError, UsageError
from vidprep.scores.content_hashes import hash_clips, hash_protocol_content
from vidprep.scores.metrics import Metrics
from vidprep.scores.split_scores import SplitScores, get_clip_groups, read_scores
from vidprep.scores.wording import UNFINISHED_RUN_WARNING, iterate_caveats, iterate_coverage_notes

RESULTS_NAME = "results.json"
EVALUATION_NAME = "metrics.json"


@dataclass(frozen=True)
class StoredScores:
    scores: SplitScores
    group_by_id: Mapping[str, str]
    metrics: Metrics
    protocol: str
    split: str
    # Which weights were scored, as in "epoch 8, the best on val".
    weights: str
    # Everything that makes `metrics` less than a finished run's held-out score on the whole split.
    caveats: list[str]


@dataclass(frozen=True)
class _Summary:
    """What results.json and metrics.json have in common."""

    scores_directory: Path
    metrics: Metrics
    protocol: str
    split: str
    weights: str
    caveats: list[str]
    # For each protocol that was scored: its name, its fingerprint, and whichever content hashes were stored.
    data_summaries: Sequence[Mapping[str, Any]]


def open_scores(directory: Path, dataset: Dataset) -> StoredScores:
    """`directory` is that of a run, of a family, or of the output of `eval`."""
    summary = _read_summary(directory)
    _validate_data(summary.data_summaries, dataset, directory)
    metrics = summary.metrics
    scores = read_scores(summary.scores_directory, metrics["clips"])
    group_by_id = get_clip_groups(dataset, summary.data_summaries[0]["protocol"])
    if unknown_id := next((clip_id for clip_id in scores.clip_ids if clip_id not in group_by_id), None):
        raise CorruptDataError(
            f"The scores in {summary.scores_directory} name a clip {unknown_id!r}, which {dataset.path} lacks. "
            "Restore scores.csv, or write new scores with `vidprep eval`."
        )
    if "groups" not in metrics:  # 0.2.0 computed intervals by clip.
        metrics.update(scores.compute_metrics(group_by_id, metrics.get("positive")))
    caveats = [*summary.caveats, *iterate_caveats(metrics, summary.split, "the clips")]
    return StoredScores(scores, group_by_id, metrics, summary.protocol, summary.split, summary.weights, caveats)


def _read_summary(directory: Path) -> _Summary:
    for file_name, parse in ((RESULTS_NAME, _parse_training_results), (EVALUATION_NAME, _parse_evaluation)):
        path = directory / file_name
        if not path.is_file():
            continue
        try:
            content = json.loads(path.read_bytes())
            summary = parse(content, directory)
            if "coverage" in content:
                summary.caveats.extend(iterate_coverage_notes(content["coverage"]))
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CorruptDataError(f"{path} is not as vidprep wrote it ({error!r}). Restore it.") from None
        return summary
    if any(directory.glob("last.pt")) or any(directory.glob("*/last.pt")):
        raise UsageError(
            f"{directory} has no {RESULTS_NAME}, so its training has not finished. Repeat its `vidprep train` "
            "command, or score a checkpoint with `vidprep eval` and name the directory that it writes."
        )
    raise UsageError(
        f"{directory} has neither {RESULTS_NAME} nor {EVALUATION_NAME}. "
        "Name a directory that `vidprep train` or `vidprep eval` wrote."
    )


def _parse_training_results(content: dict[str, Any], directory: Path) -> _Summary:
    metrics = content["metrics"]
    if not metrics:
        advice = "Use a protocol that holds out labelled clips."
        if not content["config"]["test"]:
            advice = "Repeat its `vidprep train` command without test=false."
        raise UsageError(f"{directory} has no scores. {advice}")
    is_best_epoch = content["headline"] == "best"
    if is_best_epoch and content["split"] == "val":  # 0.2.0 stored no `selection_clips`.
        metrics.setdefault("selection_clips", metrics["clips"])
    choice = "the best on val" if is_best_epoch else "the last"
    if "folds" in content:
        weights = f"{len(content['folds'])} folds pooled; the epoch of each is {choice}"
        data_summaries = [fold["data"] for fold in content["folds"].values()]
    else:
        weights = f"epoch {content['epoch']}, {choice}"
        data_summaries = [content["data"]]
    split = content["split"]
    return _Summary(directory / split, metrics, content["data"]["protocol"], split, weights, [], data_summaries)


def _parse_evaluation(content: dict[str, Any], directory: Path) -> _Summary:
    if not content["clips"]:
        raise UsageError(f"The {content['split']} clips in {directory} have no labels. Score a split that has labels.")
    caveats = []
    if content["split"] == "train":
        caveats.append("not a held-out score: these are the protocol's training clips")
    if "run_finished" not in content:
        caveats.append("vidprep 0.2.0 did not record whether the run finished, or which clips chose the epoch")
    elif not content["run_finished"]:
        caveats.append(UNFINISHED_RUN_WARNING)
    weights = f"{content['checkpoint']}, views {content['views']}"
    data_summaries = list(content["folds"].values()) if "folds" in content else [content]
    metrics = cast(Metrics, content)
    return _Summary(directory, metrics, content["protocol"], content["split"], weights, caveats, data_summaries)


def _validate_data(data_summaries: Sequence[Mapping[str, Any]], dataset: Dataset, directory: Path) -> None:
    """The dataset may have gained other clips or other protocols since the scores were written."""

    @cache
    def hash_dataset() -> str:
        return hash_clips(dataset.clips())

    for summary in data_summaries:
        protocol = summary["protocol"]
        if summary.get("content") == hash_dataset():
            continue
        if protocol not in dataset.protocols:
            cause = f"has no protocol {protocol}"
        elif dataset.description["protocols"][protocol]["fingerprint"] != summary["fingerprint"]:
            cause = f"has other clips, labels or splits in the protocol {protocol}"
        elif not _has_same_content(summary, dataset):
            cause = "has other videos under the same ids"
        else:
            continue
        raise UsageError(
            f"{directory} belongs to other data: {dataset.path} {cause}. Name the dataset that it was scored on, or "
            f"score this one with `vidprep eval RUN --data {dataset.path}` and name the directory that it writes."
        )


def _has_same_content(summary: Mapping[str, Any], dataset: Dataset) -> bool:
    if "protocol_content" in summary:
        return bool(summary["protocol_content"] == hash_protocol_content(dataset, summary["protocol"]))
    # A run of 0.2.0 has only `content`, which has already differed. Its `eval` stored no hash of the content.
    return "content" not in summary
