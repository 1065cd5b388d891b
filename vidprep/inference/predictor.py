"""`Predictor`: a trained model that scores arrays of frames, files and streams."""

import math
import os
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from fractions import Fraction

import numpy as np

from vidprep.errors import UsageError, translate_os_errors
from vidprep.inference.model import Model
from vidprep.inference.model_loading import load_model
from vidprep.inference.pipeline import Pipeline, SourceEnd, WindowResult
from vidprep.inference.records import DroppedWindows, Gap, ScoredWindow
from vidprep.inference.scorer import WindowScorer
from vidprep.inference.sources import resolve_sources
from vidprep.inference.validation import validate_seconds
from vidprep.inference.windows import EncodedWindow, WindowSettings
from vidprep.manifests import parse_frame_rate
from vidprep.media import FrameEncoder, create_rgb_picture, find_sampled_frames
from vidprep.pixels import Pixels

_MIN_DURATION_SECONDS = 0.01
# A video of up to this many default windows can be scored as one, like a training clip of that duration.
_MAX_SINGLE_WINDOW_RATIO = 2


class Predictor:
    """A trained model, which scores an array of frames, a video file or a stream.

    Frames are scaled, compressed, sampled and cropped as the training clips were, by the same code.

    Args:
        checkpoint: A run directory, a .pt file or an .onnx file. An .onnx file needs no torch.
        window_seconds: The window's duration. The default is the median duration of the training clips.
        hop_seconds: The interval between the starts of windows. The default is half a window.
        views: The views to average for each window. The default covers the entire frame: `"stretch"` for a model that
            is evaluated with it, and otherwise `"whole"`.
        model: `package.module:factory`. It is required for a checkpoint of a custom network.
        device: The default is a GPU if there is one, and otherwise the CPU.
        max_latency_seconds: A live source's window is dropped if it has waited longer than this to be scored. With
            `math.inf`, none is.
        reconnect_seconds: How long to retry a live source that was lost. The default is forever.

    Attributes:
        classes: The class names.
        views: The name of the views in use.
        is_run_finished: Whether the run that trained the model completed all of its epochs.

    Raises:
        UsageError: If an argument is invalid.
        CorruptDataError: If the model's file is damaged.
        ResourceError: If the device is unavailable.
    """

    @translate_os_errors()
    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | Model,
        *,
        window_seconds: float | None = None,
        hop_seconds: float | None = None,
        views: str | None = None,
        model: str | None = None,
        device: object = None,
        max_latency_seconds: float = 5,
        reconnect_seconds: float = math.inf,
    ) -> None:
        for name, seconds in (("window_seconds", window_seconds), ("hop_seconds", hop_seconds)):
            if seconds is not None:
                validate_seconds(name, seconds, minimum=_MIN_DURATION_SECONDS)
        validate_seconds(
            "max_latency_seconds", max_latency_seconds, minimum=_MIN_DURATION_SECONDS, allows_infinity=True
        )
        validate_seconds("reconnect_seconds", reconnect_seconds, minimum=0, allows_infinity=True)
        if not isinstance(checkpoint, Model):
            checkpoint = load_model(checkpoint, factory=model, device=None if device is None else str(device))
        if views is None:
            views = "stretch" if checkpoint.input_spec.views == "stretch" else "whole"
        self.classes = list(checkpoint.input_spec.classes)
        self.views = views
        self.is_run_finished = checkpoint.is_run_finished
        self._scorer = WindowScorer(checkpoint, views)
        self._training_data = checkpoint.training_data
        self._window_seconds = window_seconds
        self._hop_seconds = hop_seconds
        self._max_latency_seconds = max_latency_seconds
        self._reconnect_seconds = reconnect_seconds

    @property
    def window_seconds(self) -> float:
        """The duration of a window."""
        window_seconds = self._window_seconds or self._training_data.clip_seconds
        if not window_seconds:
            raise UsageError(
                "This model was trained on frames that have no timestamps, so it has no default window. "
                "Set --window (window_seconds in Python)."
            )
        return float(window_seconds)

    @property
    def hop_seconds(self) -> float:
        """The interval between the starts of windows."""
        return float(self._hop_seconds or self.window_seconds / 2)

    def predict_clip(self, frames: Pixels | Sequence[Pixels], fps: float | Fraction | None = None) -> dict[str, float]:
        """Score frames as one clip.

        Args:
            frames: uint8 `[N, H, W, 3]` in RGB order, or a sequence of `[H, W, 3]` arrays.
            fps: Their frames per second. It is required for a model on frame differences, and for one whose dataset
                was built with `--fps`.

        Returns:
            Each class's probability.

        Raises:
            UsageError: If `frames` has another shape or type, or `fps` is invalid or missing.
        """
        images = _validate_frames(frames)
        training_data = self._training_data
        if fps is None and (training_data.fps or self._scorer.model.input_spec.frame_gap_seconds):
            raise UsageError("fps is None, but this model samples frames by their times. Pass the frames' rate as fps.")
        frame_rate = 1.0 if fps is None else parse_frame_rate(fps)
        boundaries = np.arange(len(images) + 1) / frame_rate
        frame_indices = np.arange(len(images))
        if training_data.fps:
            is_selected = find_sampled_frames(boundaries, training_data.fps)
            is_selected[0] = True
            frame_indices = frame_indices[is_selected]
            frame_rate = min(frame_rate, training_data.fps)
        encoder = FrameEncoder(training_data.short_side, training_data.quality)
        jpegs = {
            offset: bytes(encoder.encode_picture(create_rgb_picture(images[frame_indices[offset]])).data)
            for offset in self._scorer.select_frames(len(frame_indices), frame_rate)
        }
        window = EncodedWindow(0, float(boundaries[-1]), boundaries[frame_indices].tolist(), frame_rate, jpegs)
        return self._scorer.score_window(window)

    def predict_windows(
        self, source: str | os.PathLike[str], *, on_gap: Callable[[Gap | DroppedWindows], object] | None = None
    ) -> Generator[ScoredWindow]:
        """Slide a window over a source, and score each position as soon as its frames have arrived.

        A file never loses a window. A live source is reconnected when it is lost, and its windows are dropped while
        the caller is more than `max_latency_seconds` behind it.

        Args:
            source: A video file, a directory of them, a URL such as `rtsp://camera/1`, or `-` for standard input.
            on_gap: Called for each part of the source that is not scored. The default issues a warning.

        Yields:
            Each window, in time order.

        Raises:
            UsageError: If `source` is invalid. Like all errors, it is raised during iteration.
            DecodeError: If a video cannot be read.
            NetworkError: If the first connection fails, or a lost one does not return within `reconnect_seconds`.
        """
        with translate_os_errors(), closing(self._create_pipeline().score_sources(resolve_sources(source))) as items:
            for item_source, item in items:
                if isinstance(item, WindowResult):
                    yield item.scored
                elif isinstance(item, SourceEnd):
                    if item.error:
                        raise item.error
                elif on_gap:
                    on_gap(item)
                else:
                    warnings.warn(_describe_gap(item_source.name, item), stacklevel=2)

    def _create_pipeline(self, *, keeps_all_frames: bool = False) -> Pipeline:
        training_data = self._training_data
        max_single_seconds = 0.0
        if self._window_seconds is None:
            max_single_seconds = min(training_data.longest_seconds or 0, _MAX_SINGLE_WINDOW_RATIO * self.window_seconds)
        settings = WindowSettings(
            window_seconds=self.window_seconds,
            hop_seconds=self.hop_seconds,
            max_single_seconds=max_single_seconds,
            short_side=training_data.short_side,
            quality=training_data.quality,
            fps=training_data.fps,
            select_frames=None if keeps_all_frames else self._scorer.select_frames,
        )
        return Pipeline(self._scorer, settings, self._max_latency_seconds, self._reconnect_seconds)


def _validate_frames(frames: Pixels | Sequence[Pixels]) -> list[Pixels]:
    expectation = "but must be uint8 [N, H, W, 3] in RGB order, with at least one frame."
    if isinstance(frames, str | bytes) or not hasattr(frames, "__len__"):
        raise UsageError(f"frames is a {type(frames).__name__}, {expectation} For a file, use predict_windows.")
    images = [np.asarray(frame) for frame in frames]
    if not images:
        raise UsageError(f"frames is empty, {expectation}")
    for image in images:
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or image.size == 0:
            raise UsageError(f"frames is {image.dtype} {[len(images), *image.shape]}, {expectation}")
        if image.shape != images[0].shape:
            raise UsageError(f"frames has the shapes {images[0].shape} and {image.shape}. Resize them to one.")
    return images


def _describe_gap(source_name: str, gap: Gap | DroppedWindows) -> str:
    """The messages have no times, because Python remembers every distinct warning for as long as it runs."""
    if isinstance(gap, DroppedWindows):
        return f"Windows of {source_name} are dropped, because prediction is too slow. Pass on_gap to count them."
    return f"A part of {source_name} is not scored, because it is {gap.cause}. Pass on_gap to get its times."
