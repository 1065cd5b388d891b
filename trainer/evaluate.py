"""`vidprep eval`: score a checkpoint, or the checkpoints of a family of folds, on a split."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired

import torch

from vidprep import open_dataset
from vidprep.dataset import Dataset
from vidprep.errors import UsageError, translate_os_errors
from vidprep.manifests import parse_class_map
from vidprep.scores import (
    EVALUATION_NAME,
    RESULTS_NAME,
    Coverage,
    Metrics,
    SplitScores,
    combine_hashes,
    compute_coverage,
    concatenate_scores,
    get_clip_groups,
    hash_protocol_content,
    pool_metrics,
    resolve_positive_class,
)
from vidprep.trainer.checkpoint import Checkpoint, is_run_finished, load_checkpoint, resolve_checkpoint_path
from vidprep.trainer.class_matching import match_classes
from vidprep.trainer.data_summary import list_held_out_splits
from vidprep.trainer.distributed import DistributedContext, init_distributed
from vidprep.trainer.family import find_family, list_family_runs
from vidprep.trainer.footage import find_copied_ids
from vidprep.trainer.lineage import ClipRecord, find_leaked_ids, list_split_records, validate_held_out
from vidprep.trainer.loading import create_evaluation_loader
from vidprep.trainer.output import write_json
from vidprep.trainer.results import read_results
from vidprep.trainer.scoring import add_score_caveats, score_split


class EvaluationResults(Metrics):
    """The output of `vidprep eval --json`, and the content of metrics.json: the keys of `Metrics`, and these.

    Attributes:
        checkpoint: The path of the checkpoint file, or of a family's directory.
        run_finished: Whether the run that wrote it completed all of its epochs.
        dataset: The name of the recipe that built the dataset.
        protocol: The protocol that defines the split.
        fingerprint: A hash of the protocol's splits.
        protocol_content: A hash of the id, label and source file of each of the protocol's clips.
        split: The split that was scored.
        views: The views that were averaged for each clip.
        backend: The loader's backend.
        backend_reason: Why that backend was used.
        unlabelled: The number of clips that have no label.
        class_map: The classes that were renamed.
        classes: The model's class names, after any renaming.
        confusion: Clip counts, indexed by true class and then by predicted class.
        out: The directory that the scores were written to.
        folds: Only if several folds were scored: each one's own results. The metrics then pool their clips.
        coverage: Likewise: how many clips are scored, scored repeatedly, or not scored.
    """

    checkpoint: str
    run_finished: bool
    dataset: str
    protocol: str
    fingerprint: str
    protocol_content: str
    split: str
    views: str
    backend: str
    backend_reason: str
    unlabelled: int
    class_map: dict[str, str]
    classes: list[str]
    confusion: list[list[int]]
    out: str
    folds: NotRequired[dict[str, "EvaluationResults"]]
    coverage: NotRequired[Coverage]


class _Fold(NamedTuple):
    """One checkpoint, and the protocol that it is scored on."""

    checkpoint_path: Path
    protocol: str


@dataclass(frozen=True)
class _Options:
    """What all folds of an evaluation share."""

    dataset: Dataset
    split: str
    views: str
    class_map: dict[str, str]
    positive: str | None
    model: str | None
    backend: Literal["auto", "cpu", "dali"]
    show_progress: bool


@translate_os_errors()
def evaluate_checkpoint(
    checkpoint: str | os.PathLike[str],
    data: str | os.PathLike[str] | Dataset,
    *,
    protocol: str | None = None,
    split: str | None = None,
    views: str | None = None,
    class_map: str | Mapping[str, str] | None = None,
    positive: str | None = None,
    model: str | None = None,
    backend: Literal["auto", "cpu", "dali"] = "auto",
    device: str | torch.device | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> EvaluationResults:
    """Score a checkpoint on a split that it has not trained on, and write each clip's scores.

    Given a family's directory, or a family's name as `protocol`, it scores each fold and pools the clips.

    Under torchrun, or if `torch.distributed` is initialised, every rank must make the same call, and every rank gets
    the results. A process group that the caller created stays open.

    Args:
        checkpoint: A .pt file, a run directory, or the directory of a finished family of folds.
        data: A built dataset, or its path or URL. Its classes are matched to the model's by name.
        protocol: A protocol or a family. The default is the one that the model was trained with, or else the
            dataset's default.
        split: The default is `test`, or `val` if `test` has no labels.
        views: The views to average for each clip, such as `"accurate"`. The default is the checkpoint's setting.
        class_map: New names for classes of the dataset, or for classes that only the model has, as in
            `{"punch": "violent", "kick": "violent"}` or `"punch=violent,kick=violent"`. Classes that get the same
            name are scored as one.
        positive: With two classes, the class that precision, recall and AUC refer to. The default is `violent`,
            or else the second class.
        model: `package.module:factory`. It is required for a checkpoint of a custom network.
        backend: The loader's backend.
        device: The default is a GPU if there is one, and otherwise the CPU.
        output_directory: For the scores and metrics.json. The default is a directory beside the checkpoint.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        The metrics, with the confusion matrix and a description of what was scored.

    Raises:
        UsageError: If an argument is invalid, the model lacks a class of the dataset, or it has trained on clips of
            the split.
        CorruptDataError: If the dataset or the checkpoint is damaged.
        ResourceError: If the device is unavailable or the disk is full.
    """
    dataset = data if isinstance(data, Dataset) else open_dataset(data)
    source_path = Path(checkpoint).expanduser()
    run_paths = list_family_runs(source_path)
    if not run_paths:
        source_path = resolve_checkpoint_path(source_path)
    first_checkpoint = load_checkpoint(run_paths[0] if run_paths else source_path)
    if run_paths:
        protocol, folds = _list_family_folds(source_path, run_paths, first_checkpoint, dataset, protocol)
    else:
        protocol, folds = _list_checkpoint_folds(source_path, first_checkpoint, dataset, protocol)
    options = _Options(
        dataset=dataset,
        split=split or _choose_default_split(dataset, [fold.protocol for fold in folds.values()]),
        views=views or first_checkpoint.config.views,
        class_map={} if class_map is None else parse_class_map(class_map),
        positive=positive,
        model=model,
        backend=backend,
        show_progress=progress,
    )
    if output_directory is None:
        output_path = _choose_output_directory(source_path, protocol, options)
    else:
        output_path = Path(output_directory).expanduser()

    with init_distributed(device) as distributed:
        if len(folds) == 1:
            (fold,) = folds.values()
            results, _ = _evaluate_fold(first_checkpoint, fold, options, distributed, output_path)
        else:
            results = _evaluate_folds(source_path, protocol, folds, options, distributed, output_path)
    return results


def _list_checkpoint_folds(
    path: Path, checkpoint: Checkpoint, dataset: Dataset, protocol: str | None
) -> tuple[str, dict[str, _Fold]]:
    """The resolved name of `protocol`, and its folds by name."""
    if family := find_family(dataset, protocol):
        return family.name, {name: _Fold(path, name) for name in family.protocols}
    protocol = dataset.resolve_protocol(protocol or find_training_protocol(checkpoint, dataset))
    return protocol, {protocol: _Fold(path, protocol)}


def _list_family_folds(
    path: Path, run_paths: Sequence[Path], first_checkpoint: Checkpoint, dataset: Dataset, protocol: str | None
) -> tuple[str, dict[str, _Fold]]:
    """On a family, each model scores the corresponding fold. On a single protocol, they all score the same clips."""
    if not protocol and find_training_protocol(first_checkpoint, dataset):
        training_family = find_family(dataset, read_results(path / RESULTS_NAME)["data"]["protocol"])
        if training_family and len(training_family.protocols) == len(run_paths):
            protocol = training_family.name
    if family := find_family(dataset, protocol):
        if len(family.protocols) != len(run_paths):
            raise UsageError(
                f"{path} has {len(run_paths)} folds, but the family {family.name} has {len(family.protocols)}. "
                f"Name a single protocol, or a single run such as {run_paths[0]}."
            )
        protocol = family.name
        fold_protocols = family.protocols
    else:
        protocol = dataset.resolve_protocol(protocol)
        fold_protocols = [protocol] * len(run_paths)
    return protocol, {
        run_path.name: _Fold(resolve_checkpoint_path(run_path), fold_protocol)
        for run_path, fold_protocol in zip(run_paths, fold_protocols, strict=True)
    }


def _choose_output_directory(source_path: Path, protocol: str, options: _Options) -> Path:
    name = f"{options.dataset.name}-{protocol}-{options.split}-{options.views}"
    if options.class_map:  # The scores under another map are kept.
        name += f"-map-{combine_hashes(map(repr, sorted(options.class_map.items())))[:6]}"
    if source_path.is_dir():
        return source_path / f"eval-{name}"
    return source_path.parent / f"eval-{source_path.stem}-{name}"


def _evaluate_fold(
    checkpoint: Checkpoint, fold: _Fold, options: _Options, distributed: DistributedContext, output_path: Path
) -> tuple[EvaluationResults, SplitScores]:
    dataset = options.dataset
    split = options.split
    protocol = fold.protocol
    match = match_classes(checkpoint.classes, dataset.classes, options.class_map, str(fold.checkpoint_path))
    positive_class = resolve_positive_class(list(dict.fromkeys(match.model_classes)), options.positive)
    config = replace(checkpoint.config, protocol=protocol, views=options.views, backend=options.backend, workers=None)
    loader = create_evaluation_loader(dataset, split, checkpoint.input_spec, config, distributed.device)
    leaked_ids = find_split_leaks(checkpoint, dataset, split, protocol)
    network = checkpoint.model(options.model).to(distributed.device)
    if distributed.is_primary:
        output_path.mkdir(parents=True, exist_ok=True)  # An invalid path should fail before the slow part.
    scores = score_split(
        network, match.model_classes, loader, distributed, options.show_progress, match.dataset_classes
    ).merge_repeated_classes()
    scores.mark_leaked_clips(leaked_ids)
    metrics = compute_split_metrics(scores, checkpoint, dataset, split, protocol, positive_class)
    results: EvaluationResults = {
        "checkpoint": str(fold.checkpoint_path),
        "run_finished": is_run_finished(checkpoint, fold.checkpoint_path),
        "dataset": dataset.description["dataset"],
        "protocol": protocol,
        "fingerprint": dataset.description["protocols"][protocol]["fingerprint"],
        "protocol_content": hash_protocol_content(dataset, protocol),
        "split": split,
        "views": config.views,
        "backend": loader.backend,
        "backend_reason": loader.backend_reason,
        **metrics,  # type: ignore[typeddict-item]  # mypy expects `**metrics` to supply the optional keys.
        "unlabelled": int((~scores.is_labelled).sum()),
        "class_map": options.class_map,
        "classes": list(scores.classes),
        "confusion": scores.compute_confusion_matrix(),
        "out": str(output_path),
    }
    if distributed.is_primary:
        scores.write_tables(output_path)
        write_json(output_path / EVALUATION_NAME, results)
    return results, scores


def find_split_leaks(checkpoint: Checkpoint, dataset: Dataset, split: str, protocol: str) -> set[str]:
    """The ids of the clips that share footage with training clips. Having trained on the split itself is an error."""
    if split == "train":
        return set()
    validate_held_out(checkpoint.trained_on, dataset, split, protocol)
    leaked_ids = find_leaked_ids(checkpoint.trained_on, dataset, split, protocol)
    return leaked_ids | find_copied_ids(checkpoint.footage, dataset, split, protocol)


def compute_split_metrics(
    scores: SplitScores, checkpoint: Checkpoint, dataset: Dataset, split: str, protocol: str, positive_class: str | None
) -> Metrics:
    """The metrics, with their caveats."""
    metrics = scores.compute_metrics(get_clip_groups(dataset, protocol), positive_class)
    add_score_caveats(metrics, _list_selection_records(checkpoint, dataset), dataset, split, protocol)
    return metrics


def _evaluate_folds(
    source_path: Path,
    protocol: str,
    folds: Mapping[str, _Fold],
    options: _Options,
    distributed: DistributedContext,
    output_path: Path,
) -> EvaluationResults:
    """Each fold's scores go into a subdirectory of `output_path`, and the pooled ones into `output_path`."""
    dataset = options.dataset
    results_by_fold = {}
    scores_by_fold = {}
    # A fold has no test clips if the dataset has fewer groups than folds.
    nonempty_folds = {
        name: fold for name, fold in folds.items() if options.split in dataset.splits(fold.protocol).values()
    }
    for name, fold in (nonempty_folds or folds).items():
        checkpoint = load_checkpoint(fold.checkpoint_path)
        results, scores = _evaluate_fold(checkpoint, fold, options, distributed, output_path / name)
        results_by_fold[name] = results
        scores_by_fold[name] = scores
    fold_results = list(results_by_fold.values())
    first_results = fold_results[0]
    pooled_scores = concatenate_scores(scores_by_fold)
    pooled_results: EvaluationResults = {
        "checkpoint": str(source_path),
        "run_finished": all(results["run_finished"] for results in fold_results),
        "dataset": first_results["dataset"],
        "protocol": protocol,
        "fingerprint": combine_hashes(results["fingerprint"] for results in fold_results),
        "protocol_content": combine_hashes(results["protocol_content"] for results in fold_results),
        "split": options.split,
        "views": first_results["views"],
        "backend": first_results["backend"],
        "backend_reason": first_results["backend_reason"],
        **pool_metrics(pooled_scores, fold_results, get_clip_groups(dataset, first_results["protocol"])),
        "unlabelled": sum(results["unlabelled"] for results in fold_results),
        "class_map": options.class_map,
        "classes": first_results["classes"],
        "confusion": pooled_scores.compute_confusion_matrix(),
        "out": str(output_path),
        "folds": results_by_fold,
        "coverage": compute_coverage(pooled_scores, dataset, [fold.protocol for fold in folds.values()]),
    }
    if protocol in dataset.protocols:  # All folds scored the same protocol.
        pooled_results["fingerprint"] = first_results["fingerprint"]
        pooled_results["protocol_content"] = first_results["protocol_content"]
    if distributed.is_primary:
        pooled_scores.write_tables(output_path)
        write_json(output_path / EVALUATION_NAME, pooled_results)
    return pooled_results


def find_training_protocol(checkpoint: Checkpoint, dataset: Dataset) -> str | None:
    """The protocol that `checkpoint` was trained with, if it is one of `dataset`'s."""
    protocol = checkpoint.data["protocol"]
    is_same_dataset = checkpoint.data["dataset"] == dataset.description["dataset"]
    return protocol if is_same_dataset and protocol in dataset.protocols else None


def _list_selection_records(checkpoint: Checkpoint, dataset: Dataset) -> list[ClipRecord]:
    """A best.pt of 0.2.0 has no `selected_on`, but it can be derived from the protocol that it was trained with."""
    if checkpoint.selected_on is not None or checkpoint.resume is not None:
        return checkpoint.selected_on or []
    protocol = find_training_protocol(checkpoint, dataset)
    if not protocol or dataset.description["protocols"][protocol]["fingerprint"] != checkpoint.data["fingerprint"]:
        return []
    held_out_splits = list_held_out_splits(dataset, protocol)
    return list_split_records(dataset, held_out_splits[0], protocol) if held_out_splits else []


def _choose_default_split(dataset: Dataset, protocols: Sequence[str]) -> str:
    labelled_splits = {split for protocol in protocols for split in list_held_out_splits(dataset, protocol)}
    return "val" if labelled_splits == {"val"} else "test"
