"""`vidprep predict`: scores over time for videos and streams, and the events in them."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from vidprep.errors import DecodeError, NetworkError, translate_os_errors
from vidprep.inference.events import EventRules
from vidprep.inference.model import Model
from vidprep.inference.model_loading import validate_model_path
from vidprep.inference.pipeline import Pipeline, PipelineItem, SourceEnd, WindowResult
from vidprep.inference.predictor import Predictor
from vidprep.inference.recorder import SourceRecorder, Update
from vidprep.inference.records import ScoredWindow, VideoPrediction
from vidprep.inference.sources import Source, resolve_sources
from vidprep.progress import create_progress_bar
from vidprep.scores import resolve_positive_class
from vidprep.storage import parse_local_path


@translate_os_errors()
def predict_videos(
    checkpoint: str | os.PathLike[str] | Model,
    videos: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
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
    max_latency_seconds: float = 5,
    reconnect_seconds: float = math.inf,
    output_directory: str | os.PathLike[str] = "predictions",
    progress: bool = False,
    on_update: Callable[[Update], object] | None = None,
    on_prediction: Callable[[VideoPrediction], object] | None = None,
) -> list[VideoPrediction]:
    """Score videos and streams with a sliding window, and merge adjacent windows into events.

    For each source it writes NAME.windows.csv, NAME.events.csv and NAME.timeline.png. If those were edited, or belong
    to another video, NAME gets a number, as in clip.mp4.2. On Ctrl-C it closes the open event, writes the files and
    calls `on_prediction`, and then raises `KeyboardInterrupt`. It runs in the calling process only, even if
    `torch.distributed` is initialised.

    Args:
        checkpoint: A run directory, a .pt file or an .onnx file.
        videos: A video file, a directory of them, a URL or `-` for standard input; or several of those.
        window_seconds: The window's duration. The default is the median duration of the training clips.
        hop_seconds: The interval between the starts of windows. The default is half a window.
        views: The views to average for each window. The default covers the entire frame, as for `Predictor`.
        threshold: The minimum probability of a window in an event, between 0 and 1.
        min_duration_seconds: A shorter event is not reported.
        merge_gap_seconds: Events of one class that are at most this far apart are one event.
        positive: The class to detect. The default is `violent`, or else each window's most probable class.
        model: `package.module:factory`. It is required for a checkpoint of a custom network.
        keyframes: Whether to also find and plot the frames that give each event its highest probability.
        device: The default is a GPU if there is one, and otherwise the CPU.
        max_latency_seconds: A live source's window is dropped if it has waited longer than this to be scored.
        reconnect_seconds: How long to retry a live source that was lost. The default is forever.
        output_directory: Where the files are written.
        progress: Whether to show a progress bar for files on a terminal.
        on_update: Called with each line of `--jsonl`, as a dict, as soon as it is known.
        on_prediction: Called with each source's prediction as soon as it is complete.

    Returns:
        One prediction for each source, in order.

    Raises:
        UsageError: If an argument is invalid.
        DecodeError: If any video cannot be read. It is raised after the other sources have been processed, their
            files written and `on_prediction` called.
        NetworkError: Likewise, if a URL cannot be reached, or is lost for longer than `reconnect_seconds`.
        CorruptDataError: If the checkpoint is damaged.
        ResourceError: If the device is unavailable or the disk is full.
    """
    rules = EventRules(
        threshold=threshold, min_duration_seconds=min_duration_seconds, merge_gap_seconds=merge_gap_seconds
    )
    if not isinstance(checkpoint, Model):
        validate_model_path(checkpoint)
    sources = resolve_sources(videos)  # Before the model, which takes seconds to load.
    predictor = Predictor(
        checkpoint,
        window_seconds=window_seconds,
        hop_seconds=hop_seconds,
        views=views,
        model=model,
        device=device,
        max_latency_seconds=max_latency_seconds,
        reconnect_seconds=reconnect_seconds,
    )
    job = PredictionJob(
        pipeline=predictor._create_pipeline(keeps_all_frames=keyframes),
        rules=replace(rules, positive_class=resolve_positive_class(predictor.classes, positive)),
        output_directory=parse_local_path(output_directory),
        has_keyframes=keyframes,
        shows_progress=progress,
        on_update=on_update,
        on_prediction=on_prediction,
    )
    return job.predict_sources(sources)


@dataclass(frozen=True, kw_only=True)
class PredictionJob:
    """Passes a pipeline's items to a recorder for each source, and reports to the caller."""

    pipeline: Pipeline
    rules: EventRules
    output_directory: Path
    has_keyframes: bool
    shows_progress: bool
    on_update: Callable[[Update], object] | None
    on_prediction: Callable[[VideoPrediction], object] | None
    on_window: Callable[[ScoredWindow], object] | None = None

    def predict_sources(self, sources: Sequence[Source]) -> list[VideoPrediction]:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        predictions = []
        errors = []
        with closing(self.pipeline.score_sources(sources)) as items:
            for source in sources:
                prediction, error = self._predict_source(source, items)
                if prediction:
                    predictions.append(prediction)
                if error:
                    errors.append(error)
        if errors:
            error_class = NetworkError if any(isinstance(error, NetworkError) for error in errors) else DecodeError
            raise error_class("\n".join(dict.fromkeys(map(str, errors))))
        return predictions

    def _predict_source(
        self, source: Source, items: Iterator[tuple[Source, PipelineItem]]
    ) -> tuple[VideoPrediction | None, DecodeError | NetworkError | None]:
        """Consume `items` up to the end of `source`."""
        recorder = SourceRecorder(
            source, self.pipeline, self.rules, self.output_directory, has_keyframes=self.has_keyframes
        )
        try:
            error = self._record_items(source, items, recorder)
        except KeyboardInterrupt:
            if recorder.window_count:
                self._finish_source(recorder, is_interrupted=True)
            raise
        finally:
            if recorder.window_count == 0:
                recorder.discard()
        # A stream cannot be read again, so its results are kept even if it fails.
        if error and (source.path or recorder.window_count == 0):
            return None, error
        return self._finish_source(recorder, is_interrupted=False), error

    def _record_items(
        self, source: Source, items: Iterator[tuple[Source, PipelineItem]], recorder: SourceRecorder
    ) -> DecodeError | NetworkError | None:
        is_bar_enabled = self.shows_progress and source.path is not None
        with create_progress_bar("Predicting", unit="window", total=None, enabled=is_bar_enabled) as progress_bar:
            while True:
                self._report_updates(recorder)
                _, item = next(items)
                if isinstance(item, SourceEnd):
                    return item.error
                recorder.add_item(item)
                if isinstance(item, WindowResult):
                    progress_bar.update()
                    if self.on_window:
                        self.on_window(item.scored)

    def _finish_source(self, recorder: SourceRecorder, *, is_interrupted: bool) -> VideoPrediction:
        # The files are written first, because Ctrl-C also ends the program that reads this one's output.
        prediction = recorder.finish(is_interrupted=is_interrupted)
        self._report_updates(recorder)
        if self.on_prediction:
            self.on_prediction(prediction)
        return prediction

    def _report_updates(self, recorder: SourceRecorder) -> None:
        for update in recorder.take_updates():
            if self.on_update:
                self.on_update(update)
