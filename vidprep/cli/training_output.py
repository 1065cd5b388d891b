"""Format the results of `train`, `eval` and `compare` as lines of text."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from vidprep.scores import (
    UNFINISHED_RUN_WARNING,
    format_accuracy,
    format_classes,
    format_interval,
    iterate_caveats,
    iterate_coverage_notes,
)

if TYPE_CHECKING:
    from vidprep.scores import Coverage
    from vidprep.trainer import ComparisonRow, EvaluationResults, Int8Comparison, Metrics, TrainingResults

_MAX_CONFUSION_MATRIX_CLASSES = 12
_MIN_CONFUSION_COLUMN_WIDTH = 6
_COMPARISON_HEADER = (
    "Settings",
    "Data",
    "Runs",
    "Epoch",
    "Top-1, %",
    "Mean class, %",
    "Parameters",
    "Multiply-adds",
    "Minutes",
    "Paper, %",
)


def format_training_results(results: TrainingResults) -> Iterator[str]:
    if "folds" in results:
        yield from _format_family_results(results)
        return
    split = results["split"]
    if results["metrics"] is None:
        if results["config"]["test"]:
            yield "The protocol holds out no labelled clip, so there is no score."
        else:
            yield "The protocol has no labelled val clips, and test is not scored yet, so there is no score."
        return
    if results["headline"] == "best":
        note = " (test is not scored yet)" if split == "val" else ""
        yield f"Epoch {results['epoch']}, the best on val, on {split}{note}:"
    else:
        yield f"The last epoch, on {split}:"
    yield from _format_metrics(results["metrics"], str(split), selection_clips="the val clips")
    best = results["best"]
    if best and results["headline"] == "last" and best["split"] != split:
        yield f"The best epoch on val, {best['epoch']}, was not scored, because its best.pt is missing."
    elif best and results["headline"] == "last":
        yield f"The best epoch, {best['epoch']}, has {best['top1']:.2%}, but was chosen on the test set ({split})."


def format_evaluation(results: EvaluationResults) -> Iterator[str]:
    note = " (not a held-out score)" if results["split"] == "train" else ""
    yield (
        f"{results['checkpoint']} on {results['dataset']}, protocol {results['protocol']} ({results['fingerprint']}), "
        f"{results['split']}{note}, views {results['views']}:"
    )
    yield from _format_metrics(results, results["split"], selection_clips="the clips")
    if "folds" in results:
        labelled_folds = {name: fold for name, fold in results["folds"].items() if fold["clips"]}
        yield from _format_pooling(list(labelled_folds.values()), results["coverage"])
        for name, fold in labelled_folds.items():
            yield f"{name}: {_format_fold(fold)}"
    if results["class_map"]:
        renamings = [f"{old_name}={new_name}" for old_name, new_name in results["class_map"].items()]
        yield f"Classes were mapped: {format_classes(renamings)}."
    if not results["run_finished"]:
        yield UNFINISHED_RUN_WARNING
    if results["clips"] and len(results["classes"]) <= _MAX_CONFUSION_MATRIX_CLASSES:
        yield from _format_confusion_matrix(results["classes"], results["confusion"])
    if results["unlabelled"]:
        file_name = "each fold's submission.csv" if "folds" in results else "submission.csv"
        yield f"{results['unlabelled']:,} clips have no label. Their predictions are in {file_name}."
    yield f"Loaded with the {results['backend']} backend because {results['backend_reason']}."
    yield f"Wrote {results['out']}"


def format_int8_comparison(comparison: Int8Comparison) -> Iterator[str]:
    split = comparison.split
    note = " (not a held-out score)" if split == "train" else ""
    yield f"Calibrated on {len(comparison.calibration_clip_ids):,} train clips of the protocol {comparison.protocol}."
    for precision, metrics in (("float32", comparison.float32), ("int8", comparison.int8)):
        yield f"In {precision}, on {split}{note}, views {comparison.views}:"
        yield from _format_metrics(metrics, split, selection_clips="the clips")
    yield f"int8 changes the class of {comparison.changed_clip_count:,} of the {comparison.int8['clips']:,} clips."


def format_comparison(rows: Sequence[ComparisonRow]) -> Iterator[str]:
    """A Markdown table, with the conditions of the papers' results as footnotes."""
    footnotes = list(dict.fromkeys(row["paper"]["conditions"] for row in rows if row["paper"]))
    # Datasets of one recipe have the same name, so they are distinguished by their hashes.
    shows_content = len({(row["dataset"], row["content"]) for row in rows}) > len({row["dataset"] for row in rows})
    body = [_format_comparison_cells(row, footnotes, shows_content) for row in rows]
    widths = [max(map(len, column)) for column in zip(_COMPARISON_HEADER, *body, strict=True)]
    separator = ["-" * width for width in widths]
    for cells in (_COMPARISON_HEADER, separator, *body):
        padded_cells = (cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        yield f"| {' | '.join(padded_cells)} |"
    yield "\nIn brackets: the 95% interval of one run, or the standard deviation of several."
    for number, footnote in enumerate(footnotes, 1):
        yield f"[{number}] {footnote}."


def _format_comparison_cells(row: ComparisonRow, footnotes: Sequence[str], shows_content: bool) -> list[str]:
    dataset_name = f"{row['dataset']} ({row['content'][:8]})" if shows_content else row["dataset"]
    caveats = ""
    if row["leaked_clips"]:
        caveats += f", {row['leaked_clips']:,} clips leak"
    if row["selection_clips"]:
        caveats += f", {row['selection_clips']:,} clips chose the epoch"
    if not row["audited"]:
        caveats += ", no leak audit"
    uncertainty = ""
    if row["top1_interval"] is not None:
        uncertainty = format_interval(row["top1_interval"])
    elif row["top1_deviation"] is not None:
        uncertainty = f"sd {100 * row['top1_deviation']:.1f}"
    paper_cell = ""
    if paper := row["paper"]:
        paper_cell = f"{100 * paper['top1']:g} [{footnotes.index(paper['conditions']) + 1}]"
    return [
        " ".join(f"{key}={value}" for key, value in row["settings"].items() if value is not None),
        f"{dataset_name} {','.join(row['protocols'])} {row['split']}",
        str(len(row["runs"])),
        row["epoch"],
        f"{100 * row['top1']:.2f} ({uncertainty}){caveats}",
        f"{100 * row['mean_class_accuracy']:.2f}",
        f"{row['parameters'] / 1e6:.2f} M",
        f"{row['multiply_adds'] / 1e9:.2f} G",
        f"{row['train_seconds'] / 60:.1f}",
        paper_cell,
    ]


def _format_family_results(results: TrainingResults) -> Iterator[str]:
    folds = results["folds"]
    for protocol, fold in folds.items():
        if fold["metrics"]:
            choice = "the best on val" if fold["headline"] == "best" else "the last"
            yield f"{protocol}, epoch {fold['epoch']} ({choice}), on {fold['split']}: {_format_fold(fold['metrics'])}"
        else:
            yield f"{protocol}: no score"
    if results["metrics"] is None:
        if results["config"]["test"]:
            yield "The folds hold out no labelled clip, so there is no score."
        else:
            yield "There is no pooled score until test is scored in every fold. Repeat the command without test=false."
        return
    note = "" if results["config"]["test"] or results["split"] == "test" else " (test is not scored yet)"
    yield f"The folds pooled, on {results['split']}{note}:"
    yield from _format_metrics(results["metrics"], str(results["split"]), selection_clips="the val clips")
    fold_metrics = [fold["metrics"] for fold in folds.values() if fold["metrics"] and fold["split"] == results["split"]]
    yield from _format_pooling(fold_metrics, results["coverage"])


def _format_fold(metrics: Metrics) -> str:
    text = f"top-1 {format_accuracy(metrics)} on {metrics['clips']:,} clips"
    if clean_metrics := metrics.get("without_shared"):
        text += f", {metrics['clips'] - clean_metrics['clips']:,} clips leak"
    if "selection_clips" in metrics:
        text += f", {metrics['selection_clips']:,} clips chose the epoch"
    if "absent_classes" in metrics:
        text += f", no clips of {format_classes(metrics['absent_classes'])}"
    return text


def _format_pooling(fold_metrics: Sequence[Metrics], coverage: Coverage) -> Iterator[str]:
    accuracies = [metrics["top1"] for metrics in fold_metrics]
    if len(accuracies) > 1:
        mean = statistics.mean(accuracies)
        yield f"  mean top-1 of {len(accuracies)} folds {mean:.2%} (sd {100 * statistics.stdev(accuracies):.1f})"
    for note in iterate_coverage_notes(coverage):
        yield f"  {note}"


def _format_metrics(metrics: Metrics, split: str, selection_clips: str) -> Iterator[str]:
    if not metrics["clips"]:
        return
    top5 = f", top-5 {metrics['top5']:.2%}" if "top5" in metrics else ""
    group_count = metrics.get("groups", metrics["clips"])
    groups = f" in {group_count:,} groups" if group_count < metrics["clips"] else ""
    yield (
        f"  top-1 {format_accuracy(metrics)} on {metrics['clips']:,} clips{groups}{top5}, "
        f"mean class accuracy {metrics['mean_class_accuracy']:.2%}"
    )
    if "positive" in metrics:
        yield (
            f"  for {metrics['positive']}: precision {_format_optional(metrics['precision'])}, "
            f"recall {_format_optional(metrics['recall'])}, AUC {_format_optional(metrics['auc'])}"
        )
    for caveat in iterate_caveats(metrics, split, selection_clips):
        yield f"  {caveat}"


def _format_confusion_matrix(classes: Sequence[str], matrix: Sequence[Sequence[int]]) -> Iterator[str]:
    width = max(_MIN_CONFUSION_COLUMN_WIDTH, *map(len, classes))

    def format_row(title: str, cells: Sequence[object]) -> str:
        return f"  {title:<{width}}" + "".join(f" {cell:>{width}}" for cell in cells)

    yield "True classes down, predicted ones across:"
    yield format_row("", classes)
    for class_name, counts in zip(classes, matrix, strict=True):
        yield format_row(class_name, counts)


def _format_optional(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"
