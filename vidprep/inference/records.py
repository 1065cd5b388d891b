"""The records that prediction returns. Times are in seconds from the source's first frame."""

from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

type GapCause = Literal["damaged", "disconnected", "overloaded", "paused"]


@dataclass(frozen=True)
class ScoredWindow:
    """One window of a source, with the model's probabilities.

    Attributes:
        source: The video's path, or the stream's URL without its credentials.
        start_seconds: The window's start, inclusive.
        end_seconds: The window's end, exclusive.
        probabilities: Each class's probability, in the model's order.
        first_frame_seconds: The time of the window's first frame.
        last_frame_seconds: The time of its last frame.
        frame_rate: The source's frames per second, after any reduction to the training data's rate.
    """

    source: str
    start_seconds: float
    end_seconds: float
    probabilities: dict[str, float]
    first_frame_seconds: float = field(repr=False)
    last_frame_seconds: float = field(repr=False)
    frame_rate: float = field(repr=False)

    @property
    def top_class(self) -> str:
        """The most probable class."""
        return max(self.probabilities, key=self.probabilities.__getitem__)


@dataclass(frozen=True)
class Gap:
    """A part of a source that no window covers.

    Attributes:
        start_seconds: Its start.
        end_seconds: Its end. A stream reports each gap twice, and this is None when the gap has just started.
        cause: `"damaged"` for corrupt frames, `"disconnected"` for a lost connection, `"paused"` if a live source sent
            no frames, and `"overloaded"` if frames were discarded because decoding fell behind.
        message: The reason why a connection was lost.
    """

    start_seconds: float
    end_seconds: float | None
    cause: GapCause
    message: str = ""


@dataclass(frozen=True)
class DroppedWindows:
    """Windows of a live source that were not scored, because prediction had fallen behind.

    Attributes:
        start_seconds: The start of the time that they cover.
        end_seconds: The end of that time.
        window_count: Their number.
    """

    start_seconds: float
    end_seconds: float
    window_count: int


# The functional syntax is needed because `class` is a keyword.
PredictedWindow = TypedDict("PredictedWindow", {"start": float, "end": float, "class": str, "scores": list[float]})
PredictedEvent = TypedDict(
    "PredictedEvent",
    {"start": float, "end": float, "class": str, "score": float, "keyframes": NotRequired[list[float]]},
)


class TimeRange(TypedDict):
    start: float
    end: float


class StreamGap(TimeRange):
    cause: GapCause


class VideoPrediction(TypedDict):
    """One source's entry in the output of `vidprep predict --json`.

    For a stream, each list has only its last 10,000 items. The CSV files have every window and event.

    Attributes:
        video: The video's path, or the stream's URL without its credentials.
        run_finished: Whether the run that wrote the checkpoint completed all of its epochs.
        classes: The class names, in the order of each window's `scores`.
        views: The views that were averaged for each window.
        window_seconds: The duration of a window.
        hop_seconds: The interval between the starts of windows.
        windows: Each window's `start`, `end`, most probable `class`, and class probabilities (`scores`).
        window_count: The number of windows that were scored.
        dropped_window_count: The number of a live source's windows that were not scored, to keep up with it.
        events: Each event's `start`, `end`, `class` and highest `score`, and if requested its `keyframes` timestamps.
        event_count: The number of events.
        damaged_ranges: The `start` and `end` of each corrupt or missing part of the video, which has no window.
        gaps: The `start`, `end` and `cause` of each other part of a stream that has no window.
        interrupted: Whether Ctrl-C stopped the prediction before the source ended.
        out: The common prefix of the paths of the files that were written for this source.
    """

    video: str
    run_finished: bool
    classes: list[str]
    views: str
    window_seconds: float
    hop_seconds: float
    windows: list[PredictedWindow]
    window_count: int
    dropped_window_count: int
    events: list[PredictedEvent]
    event_count: int
    damaged_ranges: list[TimeRange]
    gaps: list[StreamGap]
    interrupted: bool
    out: str
