"""Read the incidents of each video from a cut list, by the rules of a build."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vidprep.errors import DecodeError, UsageError
from vidprep.inference.sources import Source
from vidprep.manifests import CutRow, Found, Options, Timeline, create_row_error, locate_files, plan_cuts, read_cut_list
from vidprep.media import VideoDecoder, translate_ffmpeg_errors
from vidprep.sources import split_suffix

_MAX_LISTED_CLASSES = 10


class Interval(NamedTuple):
    start_seconds: float
    end_seconds: float


class Annotations(NamedTuple):
    positive_class: str
    # By source name, in time order, and without overlaps.
    incidents: dict[str, list[Interval]]
    # The sources that the list does not name, which count as calm, and the list's videos that are not sources.
    unlisted_videos: list[str]
    unscored_videos: list[str]


def read_annotations(
    path: Path, sources: Sequence[Source], classes: Sequence[str], positive_class: str | None
) -> Annotations:
    """Without `positive_class`, the list must have only one label, which is then the class to detect."""
    rows = read_cut_list(path.read_bytes(), path.name)
    source_by_file = _describe_files(sources)
    located_videos = locate_files(rows, source_by_file, path.name)
    listed_files = {video.file for video in located_videos.values()}
    unlisted_videos = [source.name for file, source in source_by_file.items() if file not in listed_files]
    unscored_videos = list(dict.fromkeys(row.video for row in rows if row.video not in located_videos))
    if unlisted_videos and unscored_videos:  # A misspelt name would turn detections into false alarms.
        raise UsageError(
            f"{path.name} names {unscored_videos[0]}, which is not among the sources, and does not name "
            f"{unlisted_videos[0]}, which is. Correct the name, or add a row with no label for each calm video."
        )
    positive_class = _resolve_class([row for row in rows if row.video in located_videos], classes, positive_class, path)
    incident_rows = [
        # Splits and the spelling of labels matter only to a build.
        row._replace(label=positive_class, split=None)
        for row in rows
        if row.video in located_videos and row.label.casefold() == positive_class.casefold()
    ]
    files = {located_videos[row.video].file for row in incident_rows}
    timelines = {file: _read_timeline(source_by_file[file]) for file in files}
    intervals: dict[str, list[Interval]] = {source.name: [] for source in sources}
    for cut in plan_cuts(incident_rows, located_videos, timelines, Options(), path.name).entries:
        assert cut.span
        source = source_by_file[cut._replace(span=None)]
        intervals[source.name].append(Interval(float(cut.span.start), float(cut.span.end)))
    incidents = {name: merge_intervals(video_intervals) for name, video_intervals in intervals.items()}
    return Annotations(positive_class, incidents, unlisted_videos, unscored_videos)


def merge_intervals(intervals: Sequence[Interval]) -> list[Interval]:
    """Sort intervals, and join those that overlap or touch."""
    merged: list[Interval] = []
    for interval in sorted(intervals):
        if merged and interval.start_seconds <= merged[-1].end_seconds:
            merged[-1] = Interval(merged[-1].start_seconds, max(merged[-1].end_seconds, interval.end_seconds))
        else:
            merged.append(interval)
    return merged


def _describe_files(sources: Sequence[Source]) -> dict[Found, Source]:
    source_by_file = {}
    for source in sources:
        if source.path is None:
            raise UsageError(f"{source.name} is a stream, but annotations need video files. Save it as a file.")
        *directories, name = (unicodedata.normalize("NFC", part) for part in source.path.parts)
        file = Found(
            ("", *(directory for directory in directories if directory not in ("/", ".."))), *split_suffix(name)
        )
        if file in source_by_file:
            raise UsageError(
                f"{source.name} is among the sources twice, so its alarms would count twice. Name it once."
            )
        source_by_file[file] = source
    return source_by_file


def _resolve_class(rows: Sequence[CutRow], classes: Sequence[str], positive_class: str | None, path: Path) -> str:
    class_by_folded_name = {name.casefold(): name for name in classes}
    labelled_rows = [row for row in rows if row.label]
    row_errors = [
        (row.line_number, f"its label {row.label!r} is not one of the model's classes ({_format_classes(classes)})")
        for row in labelled_rows
        if row.label.casefold() not in class_by_folded_name
    ]
    if row_errors:
        raise create_row_error(path.name, row_errors)
    if positive_class:
        return positive_class
    listed_classes = {class_by_folded_name[row.label.casefold()] for row in labelled_rows}
    if len(listed_classes) != 1:
        raise UsageError(
            f"{path.name} has {len(listed_classes)} labels for these videos, so the class to detect is unknown. "
            f"Set --positive to one of: {_format_classes(classes)}."
        )
    return listed_classes.pop()


def _read_timeline(source: Source) -> Timeline | str:
    assert source.path
    with suppress(DecodeError, OSError), VideoDecoder(source.path) as decoder, translate_ffmpeg_errors():
        return decoder.index.get_timeline()
    return "unreadable"  # Scoring the video reports the cause.


def _format_classes(classes: Sequence[str]) -> str:
    names = ", ".join(classes[:_MAX_LISTED_CLASSES])
    return f"{names} ..." if len(classes) > _MAX_LISTED_CLASSES else names
