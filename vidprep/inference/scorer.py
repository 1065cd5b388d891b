"""From a window's frames to a model's views, through the loaders' own pixel code, and from those to probabilities."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from vidprep.dataset import JpegCodec, Packets
from vidprep.errors import UsageError
from vidprep.inference.model import Model, compute_probabilities
from vidprep.inference.windows import EncodedWindow
from vidprep.preprocessing import (
    PreprocessingOptions,
    cover_whole_frame,
    generate_random_draws,
    plan_evaluation_views,
    render_views,
    sample_evaluation_frames,
    sample_training_frames,
)

_KEYFRAME_CANDIDATE_COUNT = 16


class WindowScorer:
    def __init__(self, model: Model, views: str) -> None:
        self.model = model
        self.views = views
        spec = model.input_spec
        self._options = PreprocessingOptions(
            segments=spec.segments,
            frames_per_segment=spec.frames_per_segment,
            frame_gap_seconds=spec.frame_gap_seconds,
            size=spec.size,
            sampling=spec.sampling,
            stride=spec.stride,
            layout=spec.layout,
            mean=spec.mean,
            std=spec.std,
            views=views,
        )
        # As in evaluation, mirrored crops are allowed only if mirroring preserves every label.
        if self._options.view_set.has_flipped_crops and not model.training_data.allows_flipped_views:
            raise UsageError(f"views is {views!r}, whose mirrored crops can change this model's labels. Use 5crop.")
        cv2.setNumThreads(1)  # OpenCV's thread pool would compete with the network's for cores.

    def select_frames(self, frame_count: int, frame_rate: float) -> set[int]:
        """The frames that `render_window` needs by default."""
        return set(sample_evaluation_frames(self._options, frame_count, frame_rate))

    def render_window(self, window: EncodedWindow, frame_indices: list[int] | None = None) -> NDArray[np.float32]:
        """The window's views, or with `frame_indices` the crops of that one set of frames."""
        height, width, *_ = simplejpeg.decode_jpeg_header(next(iter(window.jpegs.values())))
        options = cover_whole_frame(self._options, width, height)
        if frame_indices:
            options = replace(options, views=options.view_set._replace(clips=1))
        plan = plan_evaluation_views(options, len(window.timestamps), width, height, window.frame_rate)
        plan = plan._replace(frames=frame_indices or plan.frames)
        return render_views(Packets(JpegCodec(), {index: window.jpegs[index] for index in plan.frames}), plan, options)

    def score_views[Key](
        self, clips: Iterable[tuple[Key, NDArray[np.float32] | None]]
    ) -> Iterator[tuple[Key, dict[str, float]]]:
        """Each key with its probabilities by class. A key without views has none."""
        for key, probabilities in compute_probabilities(self.model, clips):
            if probabilities is None:
                yield key, {}
            else:
                yield key, dict(zip(self.model.input_spec.classes, probabilities.tolist(), strict=True))

    def score_window(self, window: EncodedWindow) -> dict[str, float]:
        ((_, probabilities),) = self.score_views([(None, self.render_window(window))])
        return probabilities

    def select_keyframes(self, window: EncodedWindow, class_name: str) -> tuple[float, list[int]]:
        """Of random samples of the frames, the most probable for `class_name`, as in TPENet's section 4.4."""
        candidates = [self._sample_random_frames(window, draw) for draw in range(_KEYFRAME_CANDIDATE_COUNT)]
        clips = ((frame_indices, self.render_window(window, frame_indices)) for frame_indices in candidates)
        return max((probabilities[class_name], indices) for indices, probabilities in self.score_views(clips))

    def _sample_random_frames(self, window: EncodedWindow, draw: int) -> list[int]:
        draws = generate_random_draws(seed=0, epoch=0, stream=0, position=draw, count=self._options.segments)
        return sample_training_frames(self._options, len(window.timestamps), draws.tolist(), window.frame_rate)
