"""The `predict` command. The docstring of a `run_*` function is the command's help."""

from __future__ import annotations

import json
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vidprep.cli.training import use_huge_pages
from vidprep.errors import DecodeError, NetworkError
from vidprep.reporting import escape_control_characters, print_lines
from vidprep.scores import UNFINISHED_RUN_WARNING

if TYPE_CHECKING:
    from vidprep.inference import AlarmReport, VideoPrediction

_GAP_DESCRIPTIONS = {
    "damaged": "the video is damaged",
    "disconnected": "the connection was lost",
    "overloaded": "decoding fell behind",
    "paused": "no frames arrived",
}
_TABULATED_THRESHOLDS = (0.3, 0.5, 0.7, 0.9, 0.99)


def run_predict(args: Namespace) -> None:
    """Score videos or a live stream over time, and list the events in them."""
    use_huge_pages()
    from vidprep.inference import evaluate_alarms, predict_videos

    printer = _Printer(prints_json=args.json, prints_json_lines=args.jsonl)
    options: dict[str, Any] = {
        "window_seconds": args.window,
        "hop_seconds": args.hop,
        "views": args.views,
        "threshold": args.threshold,
        "min_duration_seconds": args.min_duration,
        "merge_gap_seconds": args.merge_gap,
        "positive": args.positive,
        "model": args.model,
        "keyframes": args.keyframes,
        "device": args.device,
        "output_directory": args.out,
        "progress": not args.jsonl,
        "on_update": printer.print_update,
        "on_prediction": printer.print_prediction,
    }
    report = None
    try:
        with _interrupt_on_sigterm():
            if args.annotations:
                report = evaluate_alarms(args.checkpoint, args.videos, args.annotations, **options)
            else:
                live_options = {"max_latency_seconds": args.max_latency, "reconnect_seconds": args.reconnect}
                predict_videos(args.checkpoint, args.videos, **options, **live_options)
    except (DecodeError, NetworkError, KeyboardInterrupt):  # The predictions that are complete are printed first.
        printer.print_end(None, has_annotations=bool(args.annotations))
        raise
    printer.print_end(report, has_annotations=bool(args.annotations))


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """A service manager stops a detector with SIGTERM, which then writes its results as it does for Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class _Printer:
    """As text, a stream's events are printed as they happen, and a file's when it is complete."""

    def __init__(self, *, prints_json: bool, prints_json_lines: bool) -> None:
        self._prints_json = prints_json
        self._prints_json_lines = prints_json_lines
        self._predictions: list[VideoPrediction] = []
        self._is_stream = False
        self._next_reported_drop_count = 1

    def print_update(self, update: dict[str, Any]) -> None:
        if update["type"] == "start":
            self._is_stream = update["stream"]
        if self._prints_json_lines:
            _print_json(update)
        elif self._is_stream and (line := self._format_update(update)):
            output = sys.stderr if self._prints_json else sys.stdout
            print(escape_control_characters(line), file=output, flush=True)

    def print_prediction(self, prediction: VideoPrediction) -> None:
        if self._prints_json:
            self._predictions.append(prediction)
        elif not self._prints_json_lines:
            print_lines(_format_prediction(prediction, lists_events=not self._is_stream))

    def print_end(self, report: AlarmReport | None, *, has_annotations: bool) -> None:
        if self._prints_json:
            _print_json({"videos": self._predictions, "alarms": report} if has_annotations else self._predictions)
        elif report and self._prints_json_lines:
            _print_json({"type": "alarms", **report})
        elif report:
            print_lines(_format_alarm_report(report))

    def _format_update(self, update: dict[str, Any]) -> str | None:
        match update["type"]:
            case "start":
                return f"Reading {update['video']}. Ctrl-C stops.\n  {_format_settings(update)}"
            case "event_start":
                return f"  {_format_timestamp(update['start'])}  {update['class']} started"
            case "event_end":
                return _format_event(update)
            case "gap_start":
                return (
                    f"  {_format_timestamp(update['start'])}  {_GAP_DESCRIPTIONS[update['cause']]}. {update['message']}"
                )
            case "gap_end":
                return _format_gap(update, update["cause"])
            case "dropped" if update["total"] >= self._next_reported_drop_count:
                self._next_reported_drop_count = 2 * update["total"]  # A slow model would otherwise fill the screen.
                return f"  {_format_timestamp(update['start'])}  {_format_dropped_windows(update['total'])}"
        return None


def _print_json(content: object) -> None:
    print_lines([json.dumps(content, allow_nan=False)])


def _format_prediction(prediction: VideoPrediction, *, lists_events: bool) -> Iterator[str]:
    yield f"{prediction['video']}: {prediction['window_count']:,} windows, {prediction['event_count']:,} events"
    if not prediction["run_finished"]:
        yield f"  {UNFINISHED_RUN_WARNING}"
    if lists_events:
        yield f"  {_format_settings(prediction)}"
        yield from map(_format_event, prediction["events"])
        yield from (_format_gap(damage, "damaged") for damage in prediction["damaged_ranges"])
    if prediction["dropped_window_count"]:
        yield f"  {_format_dropped_windows(prediction['dropped_window_count'])}"
    if prediction["interrupted"]:
        yield f"  Stopped at {_format_timestamp(prediction['windows'][-1]['end'])}."
    yield f"  Wrote {prediction['out']}.windows.csv, .events.csv and .timeline.png"


def _format_alarm_report(report: AlarmReport) -> Iterator[str]:
    metrics = report["metrics"]
    yield (
        f"\n{report['positive']}, in {report['hours']:.3g} hours: {metrics['detected']:,} of {metrics['incidents']:,} "
        f"incidents detected, and {metrics['false_alarms']:,} false alarms"
    )
    yield "  threshold  recall  false alarms per hour  calm time in alarm  median delay"
    for point in report["curve"]:
        is_chosen = point["threshold"] == metrics["threshold"]
        if is_chosen or point["threshold"] in _TABULATED_THRESHOLDS:
            recall = _format_optional(point["recall"], "{:.0%}")
            calm_time = _format_optional(point["calm_time_in_alarm"], "{:.1%}")
            delay = _format_optional(point["median_delay_seconds"], "{:.1f} s")
            yield (
                f"{'*' if is_chosen else ' '} {point['threshold']:>9g}  {recall:>6}  "
                f"{point['false_alarms_per_hour']:>21,.1f}  {calm_time:>18}  {delay:>12}"
            )
    if seen_videos := report["seen_videos"]:
        yield (
            f"  Not a held-out score: the model trained or chose its epoch on {len(seen_videos):,} of these videos, "
            f"such as {seen_videos[0]}"
        )
    if report["unlisted_videos"]:
        yield f"  Videos that the list does not name, which count as calm: {len(report['unlisted_videos']):,}"
    if report["unscored_videos"]:
        yield f"  Videos in the list that are not among the sources: {len(report['unscored_videos']):,}"
    yield f"  Wrote {report['out']}.alarms.json and .alarms.png"


def _format_optional(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _format_settings(record: Mapping[str, Any]) -> str:
    return f"Window {record['window_seconds']:g} s, hop {record['hop_seconds']:g} s, views {record['views']}"


def _format_event(event: Mapping[str, Any]) -> str:
    return f"  {_format_time_range(event)}  {event['score']:.3f}  {event['class']}"


def _format_gap(time_range: Mapping[str, Any], cause: str) -> str:
    return f"  {_format_time_range(time_range)}  not scored: {_GAP_DESCRIPTIONS[cause]}"


def _format_dropped_windows(window_count: int) -> str:
    return f"Windows dropped to keep up: {window_count:,}. Use a longer --hop or a faster model."


def _format_time_range(record: Mapping[str, Any]) -> str:
    return f"{_format_timestamp(record['start'])} to {_format_timestamp(record['end'])}"


def _format_timestamp(seconds: float) -> str:
    """3661.5 gives 1:01:01.500."""
    total_minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{milliseconds / 1000:06.3f}"
