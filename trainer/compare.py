"""`vidprep compare`: aggregate finished runs into the rows of a table."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from vidprep.errors import UsageError, translate_os_errors
from vidprep.scores import RESULTS_NAME, Metrics
from vidprep.trainer.config import RESUME_OVERRIDABLE_KEYS, Config, parse_stored_config
from vidprep.trainer.published_results import PublishedResult, find_published_result
from vidprep.trainer.results import TrainingResults, read_results

# Runs that differ only in these settings can be averaged.
_IGNORED_KEYS = (*RESUME_OVERRIDABLE_KEYS, "seed", "protocol")


class ComparisonRow(TypedDict):
    """A group of runs that differ only in their seed, or in which fold of one family they use.

    Attributes:
        runs: The run directories.
        settings: `model`, and each training or build setting that differs between rows.
        dataset: The name of the recipe that built the dataset.
        content: A hash of the dataset's clips.
        protocols: The protocols of the runs.
        split: The split that was scored.
        epoch: Which epoch was scored.
        top1: The mean top-1 accuracy. Each fold has the same weight, however many seeds it has.
        top1_interval: The 95% interval of a single run. None for several runs.
        top1_deviation: The standard deviation over several runs. None for a single run.
        mean_class_accuracy: Averaged like `top1`.
        leaked_clips: The number of scored clips that share footage with training clips, summed over the runs.
        selection_clips: Likewise, those that are or share footage with the clips on which the epoch was chosen.
        audited: Whether the dataset was built with the leak audit.
        parameters: The number of parameters in the model.
        multiply_adds: The number of multiply-adds for one view of a clip.
        train_seconds: The mean training time.
        paper: The published result for this model and dataset, if there is one.
    """

    runs: list[str]
    settings: dict[str, Any]
    dataset: str
    content: str
    protocols: list[str]
    split: str | None
    epoch: Literal["best on val", "last"]
    top1: float
    top1_interval: list[float] | None
    top1_deviation: float | None
    mean_class_accuracy: float
    leaked_clips: int
    selection_clips: int
    audited: bool
    parameters: int
    multiply_adds: int
    train_seconds: float
    paper: PublishedResult | None


class _FinishedRun(NamedTuple):
    directory: Path
    results: TrainingResults
    metrics: Metrics
    config: Config
    # The training and build settings, without `_IGNORED_KEYS`.
    settings: dict[str, Any]


@translate_os_errors()
def compare_runs(run_directories: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[ComparisonRow]:
    """Tabulate finished runs, averaging the folds and seeds of matching configs.

    Args:
        run_directories: The output directories of finished runs. A directory that is named twice counts once. A
            family's directory counts as one run, with its pooled score.

    Returns:
        One row for each group of matching runs, in the order of their first runs.

    Raises:
        UsageError: If there are no directories, or one has no finished run with a held-out score.
    """
    if isinstance(run_directories, str | os.PathLike):
        run_directories = [run_directories]
    paths = [Path(directory).expanduser() for directory in run_directories]
    if not paths:
        raise UsageError("run_directories is empty. Name at least one directory of a finished run.")
    unique_paths = {path.resolve(): path for path in paths}.values()

    runs = [_read_run(path) for path in unique_paths]
    groups = defaultdict(list)
    for run in runs:
        groups[_get_group_key(run)].append(run)
    shown_keys = [
        key for key in runs[0].settings if key == "model" or len({repr(run.settings[key]) for run in runs}) > 1
    ]
    return [_create_row(group, shown_keys) for group in groups.values()]


def _read_run(directory: Path) -> _FinishedRun:
    try:
        results = read_results(directory / RESULTS_NAME)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{directory} is not a finished run: it has no valid {RESULTS_NAME}. "
            "Name directories in which `vidprep train` has finished."
        ) from None
    if not results["metrics"]:
        raise UsageError(f"{directory} has no score, because no labelled held-out clips were scored. Omit it.")
    config = parse_stored_config(results["config"])
    training_settings = {key: value for key, value in config.to_dict().items() if key not in _IGNORED_KEYS}
    return _FinishedRun(directory, results, results["metrics"], config, training_settings | results["data"]["settings"])


def _get_group_key(run: _FinishedRun) -> str:
    results = run.results
    # Outside a family, the fingerprint identifies a protocol. Its name does not, as a manifest can be imported again.
    protocol_key = results["protocol_family"] or results["data"]["fingerprint"]
    return repr((run.settings, results["data"]["content"], protocol_key, results["split"], results["headline"]))


def _count_leaked_clips(metrics: Metrics) -> int:
    return metrics["clips"] - metrics.get("without_shared", metrics)["clips"]


def _count_selection_clips(run: _FinishedRun) -> int:
    if run.results["headline"] == "best" and run.results["split"] == "val":  # 0.2.0 stored no `selection_clips`.
        return run.metrics["clips"]
    return run.metrics.get("selection_clips", 0)


def _create_row(runs: Sequence[_FinishedRun], shown_keys: Sequence[str]) -> ComparisonRow:
    metrics_by_protocol = defaultdict(list)
    for run in runs:
        metrics_by_protocol[run.results["data"]["protocol"]].append(run.metrics)

    def average_over_folds(key: Literal["top1", "mean_class_accuracy"]) -> float:
        fold_means = [
            statistics.mean(float(metrics[key]) for metrics in fold_metrics)
            for fold_metrics in metrics_by_protocol.values()
        ]
        return statistics.mean(fold_means)

    first_run = runs[0]
    dataset_name = first_run.results["data"]["dataset"]
    is_single_run = len(runs) == 1
    return {
        "runs": [str(run.directory) for run in runs],
        "settings": {key: first_run.settings[key] for key in shown_keys},
        "dataset": dataset_name,
        "content": first_run.results["data"]["content"],
        "protocols": sorted(metrics_by_protocol),
        "split": first_run.results["split"],
        "epoch": "best on val" if first_run.results["headline"] == "best" else "last",
        "top1": average_over_folds("top1"),
        "top1_interval": first_run.metrics["top1_interval"] if is_single_run else None,
        "top1_deviation": None if is_single_run else statistics.stdev(run.metrics["top1"] for run in runs),
        "mean_class_accuracy": average_over_folds("mean_class_accuracy"),
        "leaked_clips": sum(_count_leaked_clips(run.metrics) for run in runs),
        "selection_clips": sum(_count_selection_clips(run) for run in runs),
        "audited": first_run.metrics.get("audited", True),
        "parameters": first_run.results["parameters"],
        "multiply_adds": first_run.results["multiply_adds"],
        "train_seconds": statistics.mean(run.results["train_seconds"] for run in runs),
        "paper": find_published_result(first_run.config, dataset_name),
    }
