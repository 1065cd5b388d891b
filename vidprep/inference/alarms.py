"""Match events with incidents, at many thresholds."""

import bisect
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from vidprep.inference.annotations import Interval, merge_intervals
from vidprep.inference.events import Event, EventRules, EventTracker
from vidprep.inference.records import ScoredWindow

_SECONDS_PER_HOUR = 3600
# A shorter overlap is only the rounding of two equal times.
_MIN_OVERLAP_SECONDS = 1e-3
_SWEPT_THRESHOLDS = (0.01, *(step / 20 for step in range(1, 20)), 0.98, 0.99, 0.999)


class AlarmMetrics(TypedDict):
    """How a detector's events match the incidents, at one threshold.

    Attributes:
        threshold: The minimum probability of a window in an event.
        incidents: The number of incidents.
        detected: The number of incidents that an event overlaps.
        recall: `detected` over `incidents`, or None if there are none.
        false_alarms: The number of events that overlap no incident.
        false_alarms_per_hour: That number for each hour of footage that was scored.
        calm_time_in_alarm: The fraction of the time outside incidents that events cover, or None if there is no such
            time. It exposes one long event, which overlaps every incident and is no false alarm.
        median_delay_seconds: The median time from a detected incident's start to its first alarm, or None.
        max_delay_seconds: The longest such time, or None.
    """

    threshold: float
    incidents: int
    detected: int
    recall: float | None
    false_alarms: int
    false_alarms_per_hour: float
    calm_time_in_alarm: float | None
    median_delay_seconds: float | None
    max_delay_seconds: float | None


class MatchRow(TypedDict):
    """An incident or a false alarm.

    Attributes:
        video: The video's path.
        outcome: `"detected"`, `"missed"` or `"false alarm"`.
        start: The start of the incident, or of the false alarm's event.
        end: Its end.
        delay_seconds: For a detected incident, the time from its start to its first alarm. Otherwise None.
    """

    video: str
    outcome: str
    start: float
    end: float
    delay_seconds: float | None


class _ThresholdMatcher:
    """Matches the events at one threshold, video by video."""

    def __init__(self, rules: EventRules) -> None:
        self.rules = rules
        self.rows: list[MatchRow] = []
        self.calm_alarm_seconds = 0.0

    def add_video(self, video: str, windows: Sequence[ScoredWindow], incidents: Sequence[Interval]) -> None:
        delays: dict[Interval, float] = {}
        for event in _detect_events(windows, self.rules):
            assert event.alarm_seconds is not None
            interval = Interval(event.start_seconds, event.end_seconds)
            overlapping_incidents = _find_overlapping(incidents, interval)
            for incident in overlapping_incidents:
                delays.setdefault(incident, round(max(0.0, event.alarm_seconds - incident.start_seconds), 3))
            if not overlapping_incidents:
                self._add_row(video, "false alarm", interval, None)
            self.calm_alarm_seconds += _measure_calm_seconds(interval, incidents)
        for incident in incidents:
            self._add_row(video, "detected" if incident in delays else "missed", incident, delays.get(incident))

    def _add_row(self, video: str, outcome: str, interval: Interval, delay_seconds: float | None) -> None:
        start, end = (round(seconds, 3) for seconds in interval)
        self.rows.append(
            {"video": video, "outcome": outcome, "start": start, "end": end, "delay_seconds": delay_seconds}
        )


class AlarmCounter:
    """Receives each video's windows, and keeps only the outcomes."""

    def __init__(self, rules: EventRules, incidents: Mapping[str, Sequence[Interval]]) -> None:
        self._incidents = incidents
        thresholds = sorted({*_SWEPT_THRESHOLDS, rules.threshold})
        self._matchers = {threshold: _ThresholdMatcher(replace(rules, threshold=threshold)) for threshold in thresholds}
        self._scored_seconds = 0.0
        self._calm_seconds = 0.0

    @property
    def hours(self) -> float:
        return self._scored_seconds / _SECONDS_PER_HOUR

    def add_video(self, video: str, windows: Sequence[ScoredWindow]) -> None:
        incidents = self._incidents[video]
        for interval in merge_intervals([_get_covered_interval(window) for window in windows]):
            self._scored_seconds += interval.end_seconds - interval.start_seconds
            self._calm_seconds += _measure_calm_seconds(interval, incidents)
        for matcher in self._matchers.values():
            matcher.add_video(video, windows, incidents)

    def list_matches(self, threshold: float) -> list[MatchRow]:
        return sorted(self._matchers[threshold].rows, key=lambda row: (row["video"], row["start"]))

    def compute_curve(self) -> list[AlarmMetrics]:
        return [self.compute_metrics(threshold) for threshold in self._matchers]

    def compute_metrics(self, threshold: float) -> AlarmMetrics:
        matcher = self._matchers[threshold]
        delays = [row["delay_seconds"] for row in matcher.rows if row["delay_seconds"] is not None]
        false_alarm_count = sum(row["outcome"] == "false alarm" for row in matcher.rows)
        incident_count = len(matcher.rows) - false_alarm_count
        calm_time_in_alarm = None
        if self._calm_seconds > _MIN_OVERLAP_SECONDS:
            # An event that bridges a damaged part also covers time that was not scored.
            calm_time_in_alarm = round(min(1.0, matcher.calm_alarm_seconds / self._calm_seconds), 6)
        return {
            "threshold": float(threshold),
            "incidents": incident_count,
            "detected": len(delays),
            "recall": len(delays) / incident_count if incident_count else None,
            "false_alarms": false_alarm_count,
            "false_alarms_per_hour": false_alarm_count / self.hours,
            "calm_time_in_alarm": calm_time_in_alarm,
            "median_delay_seconds": statistics.median(delays) if delays else None,
            "max_delay_seconds": max(delays, default=None),
        }


def _detect_events(windows: Sequence[ScoredWindow], rules: EventRules) -> list[Event]:
    tracker = EventTracker(rules)
    events = [tracker.add_window(window).ended for window in windows]
    return [event for event in (*events, tracker.close_event()) if event]


def _get_covered_interval(window: ScoredWindow) -> Interval:
    """A time-lapse's frame is on screen for longer than its window."""
    return Interval(window.start_seconds, max(window.end_seconds, window.last_frame_seconds + 1 / window.frame_rate))


def _find_overlapping(incidents: Sequence[Interval], interval: Interval) -> Sequence[Interval]:
    """`incidents` are in time order. One that only touches `interval` does not overlap it."""
    start_seconds = interval.start_seconds + _MIN_OVERLAP_SECONDS
    end_seconds = interval.end_seconds - _MIN_OVERLAP_SECONDS
    first_index = bisect.bisect_right(incidents, start_seconds, key=lambda incident: incident.end_seconds)
    stop_index = bisect.bisect_left(incidents, end_seconds, key=lambda incident: incident.start_seconds)
    return incidents[first_index:stop_index]


def _measure_calm_seconds(interval: Interval, incidents: Sequence[Interval]) -> float:
    incident_seconds = sum(
        min(interval.end_seconds, incident.end_seconds) - max(interval.start_seconds, incident.start_seconds)
        for incident in _find_overlapping(incidents, interval)
    )
    return interval.end_seconds - interval.start_seconds - incident_seconds
