"""The directory of a family of folds: one run directory for each fold, and their pooled results."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vidprep.dataset import Dataset
from vidprep.errors import UsageError
from vidprep.manifests import CLEAN_SUFFIX
from vidprep.scores import (
    RESULTS_NAME,
    combine_hashes,
    compute_coverage,
    concatenate_scores,
    get_clip_groups,
    pool_metrics,
    read_scores,
)
from vidprep.trainer.checkpoint import FORMAT_NAME, LAST_CHECKPOINT_NAME, list_fold_directories, resolve_checkpoint_path
from vidprep.trainer.config import Config
from vidprep.trainer.data_summary import DataSummary, list_held_out_splits, summarize_data
from vidprep.trainer.lineage import list_training_records, validate_held_out
from vidprep.trainer.output import write_json
from vidprep.trainer.results import FoldResults, TrainingResults, read_results
from vidprep.trainer.run_directory import RunDirectory, lock_output_directory, redact_config
from vidprep.trainer.weight_files import read_weight_file

# It differs from a run's lock file, so that a single run refuses this directory.
_LOCK_FILE_NAME = ".vidprep-family"


class Family(NamedTuple):
    name: str
    protocols: list[str]


def find_family(dataset: Dataset, name: str | None) -> Family | None:
    """The family that `name` refers to, unless it is a protocol's name. NAME-clean has each fold's clean variant."""
    protocols = dataset.list_family_members(name or "")
    if not name or not protocols:
        return None
    has_clean_variants = any(protocol.endswith(CLEAN_SUFFIX) for protocol in protocols)
    return Family(name if has_clean_variants else name.removesuffix(CLEAN_SUFFIX), protocols)


def list_family_runs(path: Path) -> list[Path]:
    """The fold directories of a finished family, or an empty list if `path` is not a family's directory."""
    if (path / LAST_CHECKPOINT_NAME).exists() or not (fold_directories := list_fold_directories(path)):
        return []
    if (path / RESULTS_NAME).exists() and (folds := read_results(path / RESULTS_NAME).get("folds")):
        return [path / protocol for protocol in folds]
    raise UsageError(
        f"{path} contains runs, but is not a finished family. Train or pool its folds with `vidprep train CONFIG "
        f"protocol=FAMILY --out {path}`, or name one run, as in {fold_directories[0]}."
    )


def create_fold_config(config: Config, protocol: str) -> Config:
    """If `init` is a family's directory, each fold starts from the fold of the same name."""
    if config.init and Path(config.init, protocol, LAST_CHECKPOINT_NAME).expanduser().is_file():
        return replace(config, protocol=protocol, init=str(Path(config.init, protocol)))
    return replace(config, protocol=protocol)


@contextmanager
def open_family_directory(path: Path, family: Family, config: Config, dataset: Dataset) -> Iterator[None]:
    """Lock the directory, and check every fold, so that a conflict in the last one does not wait for the others."""
    _validate_directory(path, family)
    with lock_output_directory(path, _LOCK_FILE_NAME):
        for protocol in family.protocols:
            _validate_fold(path / protocol, create_fold_config(config, protocol), dataset, protocol)
        if not all((path / protocol / RESULTS_NAME).exists() for protocol in family.protocols):
            (path / RESULTS_NAME).unlink(missing_ok=True)  # Any results describe other weights.
        yield


def write_family_results(
    path: Path, family: Family, config: Config, dataset: Dataset, results_by_fold: Mapping[str, TrainingResults]
) -> TrainingResults:
    """Write results.json, and the pooled scores beside it."""
    fold_results = list(results_by_fold.values())
    epochs = {fold["epoch"] for fold in fold_results}
    split = _choose_pooled_split(dataset, results_by_fold)
    results: TrainingResults = {
        "config": json.loads(json.dumps(redact_config(replace(config, protocol=family.name)).to_dict())),
        "data": _summarize_family_data(family, [summarize_data(dataset, protocol) for protocol in family.protocols]),
        "protocol_family": None,
        "parameters": fold_results[0]["parameters"],
        "multiply_adds": fold_results[0]["multiply_adds"],
        "train_seconds": sum(fold["train_seconds"] for fold in fold_results),
        "headline": "best" if any(fold["headline"] == "best" for fold in fold_results) else "last",
        "epoch": epochs.pop() if len(epochs) == 1 else None,
        "best": None,
        "split": split,
        "metrics": None,
        "folds": {protocol: _summarize_fold(fold) for protocol, fold in results_by_fold.items()},
    }
    if split:
        _add_pooled_scores(results, path, split, dataset)
    write_json(path / RESULTS_NAME, results)
    return results


def _validate_directory(path: Path, family: Family) -> None:
    advice = "Choose another output directory with --out."
    if (path / LAST_CHECKPOINT_NAME).exists():
        raise UsageError(f"{path} contains a single run, but protocol={family.name} is a family of folds. {advice}")
    if (path / RESULTS_NAME).exists():
        try:
            results = read_results(path / RESULTS_NAME)
            is_same_family = "folds" in results and results["data"]["protocol"] == family.name
        except (ValueError, KeyError, TypeError):
            is_same_family = False
        if not is_same_family:
            raise UsageError(f"{path / RESULTS_NAME} is not of the family {family.name}. {advice}")
    contains_family = any((path / name).exists() for name in (_LOCK_FILE_NAME, *family.protocols))
    if path.exists() and not contains_family and any(path.iterdir()):
        raise UsageError(f"{path} is not empty, and contains no fold of the family {family.name}. {advice}")


def _validate_fold(path: Path, config: Config, dataset: Dataset, protocol: str) -> None:
    training_records = list_training_records(dataset, protocol)
    if RunDirectory(path).load_resumable_checkpoint(config, summarize_data(dataset, protocol), training_records):
        return
    if config.init and Path(config.init).expanduser().exists():
        content = read_weight_file(resolve_checkpoint_path(config.init))
        if content.get("format") == FORMAT_NAME:
            for split in list_held_out_splits(dataset, protocol):
                validate_held_out(content.get("trained_on", []), dataset, split, protocol)


def _choose_pooled_split(dataset: Dataset, results_by_fold: Mapping[str, TrainingResults]) -> str | None:
    """None if no fold has a score, or if `test=false` has left only some of the folds' test clips scored."""
    scored_splits = {fold["split"] for fold in results_by_fold.values()}
    if "test" not in scored_splits:
        return "val" if "val" in scored_splits else None
    for protocol, fold in results_by_fold.items():
        if fold["split"] != "test" and "test" in list_held_out_splits(dataset, protocol):
            return None
    return "test"


def _summarize_family_data(family: Family, summaries: Sequence[DataSummary]) -> DataSummary:
    durations = [summary["clip_seconds"] for summary in summaries if summary["clip_seconds"] is not None]
    return {
        **summaries[0],
        "protocol": family.name,
        "fingerprint": combine_hashes([summary["fingerprint"] for summary in summaries]),
        "protocol_content": combine_hashes([summary["protocol_content"] for summary in summaries]),
        "clip_seconds": statistics.median_low(durations) if durations else None,
    }


def _summarize_fold(results: TrainingResults) -> FoldResults:
    return {
        "data": results["data"],
        "headline": results["headline"],
        "epoch": results["epoch"],
        "split": results["split"],
        "metrics": results["metrics"],
    }


def _add_pooled_scores(results: TrainingResults, path: Path, split: str, dataset: Dataset) -> None:
    scores_by_fold = {}
    fold_metrics = []
    for protocol, fold in results["folds"].items():
        metrics = fold["metrics"]
        if metrics is None or fold["split"] != split:  # The fold has no labelled clips in `split`.
            continue
        scores = scores_by_fold[protocol] = read_scores(path / protocol / split, metrics["clips"])
        if fold["headline"] == "best" and split == "val":  # 0.2.0 stored no `selection_clips`.
            metrics.setdefault("selection_clips", metrics["clips"])
        if "groups" not in metrics:  # 0.2.0 computed intervals by clip.
            metrics.update(scores.compute_metrics(get_clip_groups(dataset, protocol), metrics.get("positive")))
        fold_metrics.append(metrics)
    pooled_scores = concatenate_scores(scores_by_fold)
    pooled_scores.write_tables(path / split)
    results["metrics"] = pool_metrics(pooled_scores, fold_metrics, get_clip_groups(dataset, next(iter(scores_by_fold))))
    results["coverage"] = compute_coverage(pooled_scores, dataset, list(results["folds"]))
