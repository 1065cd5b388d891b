"""Collect one source's windows, events and gaps, and write its files."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from vidprep.inference.events import Event, EventRules, EventTracker
from vidprep.inference.output_names import choose_output_prefix, choose_stream_prefix, record_output_files
from vidprep.inference.pipeline import Pipeline, WindowResult
from vidprep.inference.plots import plot_keyframes, plot_timeline
from vidprep.inference.records import (
    DroppedWindows,
    Gap,
    PredictedEvent,
    PredictedWindow,
    StreamGap,
    TimeRange,
    VideoPrediction,
)
from vidprep.inference.sources import Source
from vidprep.inference.windows import EncodedWindow
from vidprep.manifests import write_table
from vidprep.storage import write_atomic

# One line of `--jsonl`. docs/detection.md lists the keys of each `type`.
type Update = dict[str, Any]

# A stream may never end, so only this many of its windows, events and gaps stay in memory.
MAX_STREAM_RECORDS = 10_000
# These are the columns of a cut list, so that corrected events can be the input of a build.
_EVENT_HEADER = ("video", "label", "start", "end", "score")


class _Table:
    """A file's table is replaced in one step at the end. A stream's grows row by row, and so survives a crash."""

    def __init__(self, path: Path, header: Sequence[str], *, is_incremental: bool) -> None:
        self._path = path
        self._is_incremental = is_incremental
        self._content = bytearray(write_table(header, []))

    def add_row(self, row: Sequence[str | float]) -> None:
        self._content += write_table((), [row])
        if self._is_incremental:
            self.flush()

    def flush(self) -> None:
        if self._is_incremental:
            with self._path.open("ab") as file:
                file.write(self._content)
            self._content.clear()
        else:
            write_atomic(self._path, bytes(self._content))


class SourceRecorder:
    """After each call, `take_updates` gives what has happened since the last."""

    def __init__(
        self, source: Source, pipeline: Pipeline, rules: EventRules, output_directory: Path, *, has_keyframes: bool
    ) -> None:
        self.window_count = 0
        self._source = source
        self._scorer = pipeline.scorer
        self._settings = pipeline.settings
        self._classes = list(self._scorer.model.input_spec.classes)
        self._positive_class = rules.positive_class
        self._has_keyframes = has_keyframes
        self._tracker = EventTracker(rules)
        self._best_encoded_window: EncodedWindow | None = None
        self._keyframe_suffixes: list[str] = []
        self._event_count = 0
        self._dropped_window_count = 0
        self._open_gap: Gap | None = None
        self._open_gap_clock_time = 0.0
        self._updates: list[Update] = []

        is_stream = source.path is None
        max_length = MAX_STREAM_RECORDS if is_stream else None
        self._windows: deque[PredictedWindow] = deque(maxlen=max_length)
        self._events: deque[PredictedEvent] = deque(maxlen=max_length)
        self._damaged_ranges: deque[TimeRange] = deque(maxlen=max_length)
        self._gaps: deque[StreamGap] = deque(maxlen=max_length)
        if source.path:
            self._short_name = source.path.name
            self._prefix = choose_output_prefix(output_directory, source.path)
        else:
            self._short_name = source.name
            self._prefix = choose_stream_prefix(output_directory, source.name)
        window_header = ("start", "end", "class", *(f"p({name})" for name in self._classes))
        self._window_table = _Table(self._get_path(".windows.csv"), window_header, is_incremental=is_stream)
        self._event_table = _Table(self._get_path(".events.csv"), _EVENT_HEADER, is_incremental=is_stream)
        settings = {
            "stream": is_stream,
            "classes": self._classes,
            "views": self._scorer.views,
            "window_seconds": self._settings.window_seconds,
            "hop_seconds": self._settings.hop_seconds,
        }
        self._add_update("start", settings)

    def take_updates(self) -> list[Update]:
        updates = self._updates
        self._updates = []
        return updates

    def add_item(self, item: WindowResult | Gap | DroppedWindows) -> None:
        if isinstance(item, WindowResult):
            self._add_window(item)
        elif isinstance(item, Gap):
            self._add_gap(item)
        else:
            self._tracker.add_dropped_windows(item)
            self._dropped_window_count += item.window_count
            time_range = _create_time_range(item.start_seconds, item.end_seconds)
            self._add_update("dropped", {**time_range, "count": item.window_count, "total": self._dropped_window_count})

    def finish(self, *, is_interrupted: bool) -> VideoPrediction:
        """Close any open event and gap, and write the files. It needs at least one window."""
        self._record_event(self._tracker.close_event())
        if self._open_gap:
            elapsed_seconds = time.monotonic() - self._open_gap_clock_time
            self._add_gap(replace(self._open_gap, end_seconds=self._open_gap.start_seconds + elapsed_seconds))
        self._window_table.flush()
        self._event_table.flush()
        prediction: VideoPrediction = {
            "video": self._source.name,
            "run_finished": self._scorer.model.is_run_finished,
            "classes": self._classes,
            "views": self._scorer.views,
            "window_seconds": self._settings.window_seconds,
            "hop_seconds": self._settings.hop_seconds,
            "windows": list(self._windows),
            "window_count": self.window_count,
            "dropped_window_count": self._dropped_window_count,
            "events": list(self._events),
            "event_count": self._event_count,
            "damaged_ranges": list(self._damaged_ranges),
            "gaps": list(self._gaps),
            "interrupted": is_interrupted,
            "out": str(self._prefix),
        }
        plot_timeline(self._get_path(".timeline.png"), self._short_name, prediction, self._positive_class)
        if self._source.path:
            record_output_files(self._prefix, self._source.path, self._keyframe_suffixes)
        return prediction

    def discard(self) -> None:
        """For a source that gave no result, remove the empty file that reserved a stream's name."""
        if self._source.path is None:
            self._get_path(".windows.csv").unlink(missing_ok=True)

    def _add_window(self, result: WindowResult) -> None:
        window = result.scored
        record: PredictedWindow = {
            "start": round(window.start_seconds, 3),
            "end": round(window.end_seconds, 3),
            "class": window.top_class,
            "scores": np.round(list(window.probabilities.values()), 6).tolist(),
        }
        self._window_table.add_row([record["start"], record["end"], record["class"], *record["scores"]])
        if self.window_count == 0 and self._source.path is None:  # Other programs can follow the file from now on.
            self._event_table.flush()
        self._windows.append(record)
        self.window_count += 1
        self._add_update("window", record)
        changes = self._tracker.add_window(window)
        self._record_event(changes.ended)
        open_event = self._tracker.open_event
        if self._has_keyframes and open_event and open_event.best_window is window:
            self._best_encoded_window = result.encoded
        if changes.started:
            self._add_update("event_start", _create_event_record(changes.started))

    def _add_gap(self, gap: Gap) -> None:
        if gap.end_seconds is None:
            self._record_event(self._tracker.close_event())
            self._open_gap = gap
            self._open_gap_clock_time = time.monotonic()
            self._add_update(
                "gap_start", {"start": round(gap.start_seconds, 3), "cause": gap.cause, "message": gap.message}
            )
            return
        self._open_gap = None
        time_range = _create_time_range(gap.start_seconds, gap.end_seconds)
        record: StreamGap = {**time_range, "cause": gap.cause}
        if gap.cause == "damaged":
            self._damaged_ranges.append(time_range)
        else:
            self._gaps.append(record)
        self._add_update("gap_end", record)

    def _record_event(self, event: Event | None) -> None:
        if event is None:
            return
        record = _create_event_record(event)
        if self._best_encoded_window:
            record["keyframes"] = self._write_keyframes(event, self._best_encoded_window)
            self._best_encoded_window = None
        self._event_table.add_row([self._short_name, record["class"], record["start"], record["end"], record["score"]])
        self._events.append(record)
        self._event_count += 1
        self._add_update("event_end", record)

    def _write_keyframes(self, event: Event, window: EncodedWindow) -> list[float]:
        """Return their timestamps."""
        score, frame_indices = self._scorer.select_keyframes(window, event.class_name)
        timestamps = [round(window.timestamps[index], 3) for index in frame_indices]
        frames = [simplejpeg.decode_jpeg(window.jpegs[index]) for index in frame_indices]
        suffix = f".keyframes-{event.start_seconds:.3f}-class{self._classes.index(event.class_name)}.png"
        plot_keyframes(self._get_path(suffix), f"{event.class_name}: {score:.3f}", frames, timestamps)
        if self._source.path:
            self._keyframe_suffixes.append(suffix)
        return timestamps

    def _add_update(self, update_type: str, fields: Mapping[str, object]) -> None:
        self._updates.append({"type": update_type, "video": self._source.name, **fields})

    def _get_path(self, suffix: str) -> Path:
        return Path(f"{self._prefix}{suffix}")


def _create_time_range(start_seconds: float, end_seconds: float) -> TimeRange:
    return {"start": round(start_seconds, 3), "end": round(end_seconds, 3)}


def _create_event_record(event: Event) -> PredictedEvent:
    return {
        "start": round(event.start_seconds, 3),
        "end": round(event.end_seconds, 3),
        "class": event.class_name,
        "score": round(event.score, 6),
    }
