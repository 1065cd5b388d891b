"""Merge the windows that reach a threshold into events, as the windows arrive."""

from dataclasses import dataclass
from typing import NamedTuple

from vidprep.inference.records import DroppedWindows, ScoredWindow
from vidprep.inference.validation import validate_seconds, validate_threshold

# Times that differ by less than this are equal.
_TOLERANCE_SECONDS = 1e-3


@dataclass(frozen=True, kw_only=True)
class EventRules:
    # Without it, each window's most probable class counts.
    positive_class: str | None = None
    threshold: float
    min_duration_seconds: float
    merge_gap_seconds: float

    def __post_init__(self) -> None:
        validate_threshold(self.threshold)
        validate_seconds("min_duration_seconds", self.min_duration_seconds, minimum=0)
        validate_seconds("merge_gap_seconds", self.merge_gap_seconds, minimum=0)


@dataclass
class Event:
    """Overlapping or adjacent windows of one class. Its score is the highest of theirs."""

    class_name: str
    start_seconds: float
    end_seconds: float
    best_window: ScoredWindow
    # The end of the window with which it reached the minimum duration, or None before that.
    alarm_seconds: float | None = None

    @property
    def score(self) -> float:
        return self.best_window.probabilities[self.class_name]


class EventChanges(NamedTuple):
    """What one window causes. An event that never reaches the minimum duration neither starts nor ends."""

    ended: Event | None = None
    started: Event | None = None


class EventTracker:
    def __init__(self, rules: EventRules) -> None:
        self._rules = rules
        self.open_event: Event | None = None
        # The open event's end, or that of the dropped windows that directly follow it.
        self._continuation_seconds = 0.0
        self._last_frame_seconds = 0.0
        self._is_last_window_positive = False
        self._previous_event_end_seconds = 0.0

    def add_window(self, window: ScoredWindow) -> EventChanges:
        rules = self._rules
        ended_event = None
        if self.open_event and not self._is_adjacent(window, rules.merge_gap_seconds):
            ended_event = self.close_event()
        class_name = rules.positive_class or window.top_class
        score = window.probabilities[class_name]
        self._is_last_window_positive = score >= rules.threshold
        if not self._is_last_window_positive:
            return EventChanges(ended_event)

        start_seconds = window.start_seconds
        event = self.open_event
        if event and event.class_name != class_name:
            # Events of two classes meet in the middle of their windows' overlap, or between a time-lapse's frames.
            if event.alarm_seconds is not None and self._is_adjacent(window, max_gap_seconds=0):
                start_seconds = event.end_seconds = (window.start_seconds + event.end_seconds) / 2
            ended_event = self.close_event()
        if self.open_event is None:
            start_seconds = max(start_seconds, self._previous_event_end_seconds)
            self.open_event = Event(class_name, start_seconds, window.end_seconds, window)
        event = self.open_event
        event.end_seconds = self._continuation_seconds = window.end_seconds
        self._last_frame_seconds = window.last_frame_seconds
        if score > event.score:
            event.best_window = window
        duration_seconds = event.end_seconds - event.start_seconds
        if event.alarm_seconds is None and duration_seconds >= rules.min_duration_seconds - _TOLERANCE_SECONDS:
            event.alarm_seconds = window.end_seconds
            return EventChanges(ended_event, started=event)
        return EventChanges(ended_event)

    def add_dropped_windows(self, dropped: DroppedWindows) -> None:
        """A window that was not scored is no evidence that an event has ended."""
        if self._is_last_window_positive:
            self._continuation_seconds = max(self._continuation_seconds, dropped.end_seconds)

    def close_event(self) -> Event | None:
        """Return the open event, unless there is none or it is too short."""
        event = self.open_event
        self.open_event = None
        if event is None or event.alarm_seconds is None:
            return None
        self._previous_event_end_seconds = event.end_seconds
        return event

    def _is_adjacent(self, window: ScoredWindow, max_gap_seconds: float) -> bool:
        """Where frames are further apart than a window lasts, as in a time-lapse, consecutive frames are adjacent."""
        if window.start_seconds - self._continuation_seconds <= max_gap_seconds + _TOLERANCE_SECONDS:
            return True
        return window.first_frame_seconds - self._last_frame_seconds < 1.5 / window.frame_rate
