"""The interface between prediction and a trained network, whichever library runs it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vidprep.errors import UsageError
from vidprep.inference.input_spec import InputSpec


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """What prediction needs to know about the dataset that a model was trained on.

    Attributes:
        short_side: The `--short-side` of its build.
        quality: The `--quality` of its build.
        fps: The `--fps` of its build, or None if every frame was stored.
        clip_seconds: The median duration of the training clips, or None if no clip has a frame rate.
        longest_seconds: The duration of the longest clip, or None likewise.
        allows_flipped_views: Whether mirroring preserves every label.
        seen_hashes: The `Clip.content` of each clip that it trained on, or on which its epoch was chosen.
    """

    short_side: int
    quality: int
    fps: float | None
    clip_seconds: float | None
    longest_seconds: float | None
    allows_flipped_views: bool
    seen_hashes: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Model:
    """A trained network, with what is needed to prepare its input.

    Attributes:
        input_spec: The input that the network expects, and its classes.
        training_data: The build settings and clip durations of its dataset.
        compute_logits: From contiguous float32 views `[N, *view_shape]` to logits `[N, classes]`. N is between 1 and
            `views_per_pass`, and a view's logits must not depend on N or on the other views, except for rounding.
        views_per_pass: The number of views that makes one call of `compute_logits` efficient.
        is_run_finished: Whether the run that trained it completed all of its epochs.
    """

    input_spec: InputSpec
    training_data: TrainingData
    compute_logits: Callable[[NDArray[np.float32]], NDArray[np.floating]]
    views_per_pass: int = 1
    is_run_finished: bool = True


def compute_probabilities[Key](
    model: Model, clips: Iterable[tuple[Key, NDArray[np.float32] | None]]
) -> Iterator[tuple[Key, NDArray[np.float64] | None]]:
    """For each key and its views [V, ...], in order: the key and the softmax of the views' mean logits.

    A forward pass is filled with the views of consecutive clips. A key without views keeps its position, and gets None.
    """
    pending_clips: deque[tuple[Key, int]] = deque()
    pending_views: list[NDArray[np.float32]] = []
    logits: deque[NDArray[np.float64]] = deque()

    def run_pass() -> None:
        views = np.stack(pending_views[: model.views_per_pass])
        del pending_views[: model.views_per_pass]
        pass_logits = model.compute_logits(np.ascontiguousarray(views)).astype(np.float64)
        if not np.isfinite(pass_logits).all():
            raise UsageError("The model gives scores that are not finite. Train it again with a lower lr.")
        logits.extend(pass_logits)

    def release_clips() -> Iterator[tuple[Key, NDArray[np.float64] | None]]:
        while pending_clips:
            key, view_count = pending_clips[0]
            if view_count > len(logits):
                return
            pending_clips.popleft()
            view_logits = [logits.popleft() for _ in range(view_count)]
            yield key, _compute_softmax(np.mean(view_logits, axis=0)) if view_logits else None

    for key, views in clips:
        pending_clips.append((key, 0 if views is None else len(views)))
        if views is not None:
            pending_views.extend(views)
        while len(pending_views) >= model.views_per_pass:
            run_pass()
        yield from release_clips()
    if pending_views:
        run_pass()
    yield from release_clips()


def _compute_softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    exponentials = np.exp(logits - logits.max())
    return np.asarray(exponentials / exponentials.sum())
