"""`vidprep predict --annotations`: how many incidents a model detects, and how often it raises a false alarm."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from vidprep.errors import translate_os_errors
from vidprep.inference.alarms import AlarmCounter, AlarmMetrics, MatchRow
from vidprep.inference.annotations import read_annotations
from vidprep.inference.events import EventRules
from vidprep.inference.output_names import choose_unused_prefix
from vidprep.inference.plots import plot_alarm_curve
from vidprep.inference.predict import PredictionJob
from vidprep.inference.predictor import Predictor
from vidprep.inference.recorder import Update
from vidprep.inference.records import ScoredWindow, VideoPrediction
from vidprep.inference.sources import Source, resolve_sources
from vidprep.scores import resolve_positive_class
from vidprep.storage import parse_local_path, write_atomic


class AlarmReport(TypedDict):
    """The content of NAME.alarms.json.

    Attributes:
        positive: The class that was detected.
        hours: The hours of footage that were scored.
        min_duration_seconds: The minimum duration of an event.
        merge_gap_seconds: The longest gap within an event.
        metrics: The results at the requested threshold.
        curve: The results at that and other thresholds, in ascending order.
        matches: Each incident and each false alarm, at the requested threshold.
        unlisted_videos: The videos that the list does not name, which count as having no incident.
        unscored_videos: The list's videos that were not among the sources, whose rows are not used.
        seen_videos: The videos that the model trained on or chose its epoch on, in whole or in part. If there are any,
            the figures are not held out. Only identical files are recognised.
        out: The common prefix of NAME.alarms.json and NAME.alarms.png.
    """

    positive: str
    hours: float
    min_duration_seconds: float
    merge_gap_seconds: float
    metrics: AlarmMetrics
    curve: list[AlarmMetrics]
    matches: list[MatchRow]
    unlisted_videos: list[str]
    unscored_videos: list[str]
    seen_videos: list[str]
    out: str


@translate_os_errors()
def evaluate_alarms(
    checkpoint: str | os.PathLike[str],
    videos: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    annotations: str | os.PathLike[str],
    *,
    window_seconds: float | None = None,
    hop_seconds: float | None = None,
    views: str | None = None,
    threshold: float = 0.5,
    min_duration_seconds: float = 0,
    merge_gap_seconds: float = 0,
    positive: str | None = None,
    model: str | None = None,
    keyframes: bool = False,
    device: object = None,
    output_directory: str | os.PathLike[str] = "predictions",
    progress: bool = False,
    on_update: Callable[[Update], object] | None = None,
    on_prediction: Callable[[VideoPrediction], object] | None = None,
) -> AlarmReport:
    """Run `predict_videos`, and score its events against a cut list of incidents.

    An event and an incident match if they overlap in time. Besides each video's files, it writes NAME.alarms.json and
    NAME.alarms.png, where NAME is the list's name, with a number if an earlier report has that name.

    Args:
        checkpoint: A run directory, a .pt file or an .onnx file.
        videos: A video file or a directory of them, or several of those. The model should not have trained on them.
        annotations: A cut list. Its rows of the class `positive` are the incidents.
        window_seconds: The window's duration. The default is the median duration of the training clips.
        hop_seconds: The interval between the starts of windows. The default is half a window.
        views: The views to average for each window. The default covers the entire frame, as for `Predictor`.
        threshold: The minimum probability of a window in an event, between 0 and 1.
        min_duration_seconds: A shorter event is not reported.
        merge_gap_seconds: Events that are at most this far apart are one event.
        positive: The class to detect. The default is `violent`, or else the list's only label.
        model: `package.module:factory`. It is required for a checkpoint of a custom network.
        keyframes: Whether to also find and plot the frames that give each event its highest probability.
        device: The default is a GPU if there is one, and otherwise the CPU.
        output_directory: Where the files are written.
        progress: Whether to show a progress bar on a terminal.
        on_update: Called with each line of `--jsonl`, as a dict, as soon as it is known.
        on_prediction: Called with each video's prediction as soon as it is complete.

    Returns:
        The recall, false alarms and delays, at `threshold` and over a range of thresholds.

    Raises:
        UsageError: If an argument or the cut list is invalid. The list is checked before any video is scored.
        DecodeError: If any video cannot be read. No report is written, because it would omit that video.
        CorruptDataError: If the checkpoint is damaged.
        ResourceError: If the device is unavailable or the disk is full.
    """
    annotations_path = parse_local_path(annotations)
    output_path = parse_local_path(output_directory)
    rules = EventRules(
        threshold=threshold, min_duration_seconds=min_duration_seconds, merge_gap_seconds=merge_gap_seconds
    )
    predictor = Predictor(
        checkpoint, window_seconds=window_seconds, hop_seconds=hop_seconds, views=views, model=model, device=device
    )
    sources = resolve_sources(videos)
    positive_class = resolve_positive_class(predictor.classes, positive)
    listed = read_annotations(annotations_path, sources, predictor.classes, positive_class)
    rules = replace(rules, positive_class=listed.positive_class)
    counter = AlarmCounter(rules, listed.incidents)
    windows: list[ScoredWindow] = []

    def count_video(prediction: VideoPrediction) -> None:
        counter.add_video(prediction["video"], windows)
        windows.clear()
        if on_prediction:
            on_prediction(prediction)

    job = PredictionJob(
        pipeline=predictor._create_pipeline(keeps_all_frames=keyframes),
        rules=rules,
        output_directory=output_path,
        has_keyframes=keyframes,
        shows_progress=progress,
        on_update=on_update,
        on_prediction=count_video,
        on_window=windows.append,
    )
    job.predict_sources(sources)

    prefix = choose_unused_prefix(output_path, annotations_path.name, (".alarms.json", ".alarms.png"))
    report: AlarmReport = {
        "positive": listed.positive_class,
        "hours": counter.hours,
        "min_duration_seconds": float(min_duration_seconds),
        "merge_gap_seconds": float(merge_gap_seconds),
        "metrics": counter.compute_metrics(threshold),
        "curve": counter.compute_curve(),
        "matches": counter.list_matches(threshold),
        "unlisted_videos": listed.unlisted_videos,
        "unscored_videos": listed.unscored_videos,
        "seen_videos": _list_seen_videos(sources, job.pipeline.scorer.model.training_data.seen_hashes),
        "out": str(prefix),
    }
    write_atomic(Path(f"{prefix}.alarms.json"), json.dumps(report, indent=1, allow_nan=False).encode() + b"\n")
    plot_alarm_curve(Path(f"{prefix}.alarms.png"), report["curve"], report["metrics"], report["hours"])
    return report


def _list_seen_videos(sources: Iterable[Source], seen_hashes: Collection[str]) -> list[str]:
    names = []
    for source in sources:
        assert source.path
        with source.path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest()[:16] in seen_hashes:
                names.append(source.name)
    return names
