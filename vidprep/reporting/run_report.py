"""Render the HTML page on a model's mistakes."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.dataset import Clip, Dataset
from vidprep.reporting.clip_video import ClipVideo, encode_clip_video
from vidprep.reporting.score_curves import Calibration, compute_calibration, compute_roc_curves
from vidprep.reporting.score_tables import Facet, compute_score_table, create_facet, summarize_confusion
from vidprep.reporting.templates import read_asset, render_template, shorten_text
from vidprep.scores import SplitScores, format_interval, open_scores

# These limits bound the size of the page, however many clips and classes there are.
_MAX_LISTED_MISTAKES = 2000
_MAX_VIDEOS = 100
_MAX_VIDEO_BYTES = 10_000_000
_MAX_METADATA_COLUMNS = 20
# Of the videos, this many are the most confident mistakes overall. The others are spread over the confusion matrix.
_MOST_CONFIDENT_COUNT = 48


class _Mistake(NamedTuple):
    clip_id: str
    # For each facet, the index of this clip's value.
    codes: list[int]
    confidence: float
    is_leaked: bool
    video: ClipVideo | None


def render_run_report(dataset: Dataset, run_directory: Path) -> str:
    stored = open_scores(run_directory, dataset)
    scores = stored.scores.select_rows(stored.scores.is_labelled)
    all_clips = dataset.clips()
    row_by_id = {clip.id: row for row, clip in enumerate(all_clips)}
    dataset_rows = [row_by_id[clip_id] for clip_id in scores.clip_ids]
    clips = [all_clips[row] for row in dataset_rows]
    predictions = scores.probabilities.argmax(1)
    is_correct = predictions == scores.labels

    # The template and the script rely on the order of the first two.
    facets = [
        Facet("class", "class", scores.classes, scores.labels),
        Facet("predicted", "predicted", scores.classes, predictions),
    ]
    dataset_classes = [dataset.classes[clip.label] for clip in clips]
    if dataset_classes != [scores.classes[label] for label in scores.labels]:
        facets.append(create_facet("dataset class", "class before mapping", dataset_classes))
    if scores.folds:
        facets.append(create_facet("fold", "fold", scores.folds))
    group_facet = create_facet("group", "group", [stored.group_by_id[clip.id] for clip in clips])
    has_groups = len(group_facet.values) < len(set(scores.clip_ids))
    if has_groups:
        facets.append(group_facet)
    for column in dataset.metadata_columns[:_MAX_METADATA_COLUMNS]:
        cells = dataset.get_metadata_column(column)
        facets.append(create_facet("metadata", column, [cells[row] for row in dataset_rows]))

    confusion = summarize_confusion(np.array(scores.compute_confusion_matrix()))
    positive_class = stored.metrics.get("positive")
    script = read_asset("run_report.js")
    return render_template(
        "run_report.html",
        run_name=run_directory.resolve().name,
        dataset_name=dataset.name,
        stored=stored,
        metrics=stored.metrics,
        classes=[shorten_text(name) for name in scores.classes],
        facets=facets,
        has_groups=has_groups,
        omitted_column_count=len(dataset.metadata_columns[_MAX_METADATA_COLUMNS:]),
        tables={
            index: compute_score_table(facet, is_correct, group_facet.codes)
            for index, facet in enumerate(facets)
            if facet.kind != "predicted"
        },
        confusion=confusion,
        mistake_count=int((~is_correct).sum()),
        mistakes=_list_mistakes(scores, facets, dataset, clips),
        roc_curves=compute_roc_curves(scores.labels, scores.probabilities, scores.classes, positive_class),
        calibration=_compute_calibration(scores, is_correct, positive_class),
        format_interval=format_interval,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _compute_calibration(scores: SplitScores, is_correct: NDArray[np.bool_], positive_class: str | None) -> Calibration:
    if positive_class is None:
        return compute_calibration(scores.probabilities.max(1), is_correct)
    label = scores.classes.index(positive_class)
    return compute_calibration(scores.probabilities[:, label], scores.labels == label)


def _list_mistakes(
    scores: SplitScores, facets: Sequence[Facet], dataset: Dataset, clips: Sequence[Clip]
) -> list[_Mistake]:
    """The most confident come first."""
    confidences = scores.probabilities.max(1)
    mistakes = []
    video_bytes = 0
    for rank, row in enumerate(_rank_mistakes(scores)[:_MAX_LISTED_MISTAKES]):
        video = None
        if rank < _MAX_VIDEOS and video_bytes < _MAX_VIDEO_BYTES:
            video = encode_clip_video(dataset, clips[row])
            video_bytes += len(video.data_url)
        codes = [int(facet.codes[row]) for facet in facets]
        mistakes.append(_Mistake(clips[row].id, codes, float(confidences[row]), bool(scores.is_leaked[row]), video))
    return sorted(mistakes, key=lambda mistake: -mistake.confidence)


def _rank_mistakes(scores: SplitScores) -> list[int]:
    """The rows of the mistakes, in the order in which they get a video and then a line.

    After the most confident ones, the cells of the confusion matrix take turns, the largest first, so that as many
    cells as possible have something to show.
    """
    predictions = scores.probabilities.argmax(1)
    order = np.argsort(-scores.probabilities.max(1), kind="stable")
    rows: list[int] = order[(predictions != scores.labels)[order]].tolist()
    cells = list(zip(scores.labels.tolist(), predictions.tolist(), strict=True))
    cell_sizes = Counter(cells)
    seen_counts: Counter[tuple[int, int]] = Counter()
    priority_by_row = {}
    for row in rows:
        cell = cells[row]
        priority_by_row[row] = (seen_counts[cell], -cell_sizes[cell])
        seen_counts[cell] += 1
    return rows[:_MOST_CONFIDENT_COUNT] + sorted(rows[_MOST_CONFIDENT_COUNT:], key=priority_by_row.__getitem__)
