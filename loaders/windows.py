"""Slide a window over a video file, and produce the tensor that a loader would produce for each window as a clip."""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import simplejpeg
import torch

from vidprep.dataset import JpegCodec, Packets
from vidprep.inference import Gap, WindowSettings, read_file_windows
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.render import SingleClipRenderer
from vidprep.manifests import parse_frame_rate
from vidprep.pixels import Pixels
from vidprep.preprocessing import (
    cover_whole_frame,
    generate_random_draws,
    plan_evaluation_views,
    sample_training_frames,
)


@dataclass(frozen=True)
class Window:
    """The frames of a video in one time interval. `video_windows` creates it.

    Times are in seconds from the video's first frame. Frames are kept as JPEGs, and decoded on request.

    Attributes:
        start: The start of the interval, inclusive.
        end: The end of the interval, exclusive.
        times: The timestamp of each frame in the window. The methods' frame indices refer to this list.
        frame_duration: The usual interval between the video's frames, after any reduction by `fps`.
    """

    start: float
    end: float
    times: list[float]
    frame_duration: float
    _jpegs: list[bytes] = field(repr=False)
    _options: ClipOptions = field(repr=False)

    def video(self, frames: list[int] | None = None) -> torch.Tensor:
        """Decode, crop and normalise the window, as a loader does a clip for evaluation.

        With `views="whole"`, there are as many crops as are needed to cover the frame.

        Args:
            frames: The indices of the T frames to use, where T is `segments * frames_per_segment`. By default, `views`
                selects them.

        Returns:
            A `[V, T, 3, H, W]` tensor on the CPU, or `[V, 3, T, H, W]` with `layout="CTHW"`. It has the axis of views
            even if V is 1.
        """
        height, width, *_ = simplejpeg.decode_jpeg_header(self._jpegs[0])
        options = cover_whole_frame(self._options, width, height)
        if frames:
            options = replace(options, views=options.view_set._replace(clips=1))
        plan = plan_evaluation_views(options, len(self._jpegs), width, height, fps=1 / self.frame_duration)
        plan = plan._replace(frames=frames or plan.frames, seed=options.seed)
        packets = Packets(JpegCodec(), {index: self._jpegs[index] for index in plan.frames})
        video = SingleClipRenderer(options)(packets, plan)
        return video if video.ndim == 5 else video.unsqueeze(0)

    def sample_random_frames(self, draw: int) -> list[int]:
        """Sample frames as training does.

        Args:
            draw: The index of the random draw. The same `draw` and `seed` give the same frames.

        Returns:
            T frame indices, which `video` accepts.
        """
        draws = generate_random_draws(
            self._options.seed, epoch=0, stream=0, position=draw, count=self._options.segments
        )
        return sample_training_frames(self._options, len(self._jpegs), draws.tolist(), fps=1 / self.frame_duration)

    def decode_frame(self, frame: int) -> Pixels:
        """Decode one frame, without cropping it.

        Args:
            frame: The frame's index in the window.

        Returns:
            A uint8 `[H, W, 3]` array in RGB order.
        """
        return np.asarray(simplejpeg.decode_jpeg(self._jpegs[frame]), np.uint8)


def video_windows(
    path: str | os.PathLike[str],
    seconds: float,
    *,
    hop: float | None = None,
    single_up_to: float = 0,
    short_side: int = 256,
    quality: int = 85,
    fps: float | None = None,
    on_corruption: Callable[[float, float], object] | None = None,
    **options: Any,
) -> Iterator[Window]:
    """Slide a window over a video file, to run a model on footage that is not in a dataset.

    Frames are scaled and compressed as in a build, so a model gets the same pixels as from a loader. The last window
    ends with the video. An interval without frames, such as a pause in a recording, has no window. Nor has one
    that includes a corrupt frame.

    Args:
        path: The video file.
        seconds: The duration of each window. A video that is no longer than this is one window.
        hop: The seconds between the starts of consecutive windows, from 0.001 to `seconds`. The default is half of
            `seconds`.
        single_up_to: A video that is no longer than this many seconds is also one window.
        short_side: The `--short-side` of the build to reproduce.
        quality: The `--quality` of the build to reproduce.
        fps: The `--fps` of the build to reproduce. Other frames are not scaled or compressed.
        on_corruption: Called with the start and end, in seconds, of each range of corrupt frames, and of the missing
            end of a truncated file. The default issues a warning.
        **options: `segments`, `frames_per_segment`, `frame_gap_seconds`, `size`, `seed`, `sampling`, `stride`, `views`,
            `dtype`, `layout`, `channels_last`, `mean`, `std` and `transform`, as for `ClipLoader`.

    Yields:
        Each window, in time order.

    Raises:
        UsageError: `hop` or an option is invalid. Like all errors, it is raised during iteration.
        DecodeError: The file cannot be read or decoded, or every window includes a corrupt frame.
    """
    clip_options = ClipOptions(**options)
    clip_options.validate_for_evaluation()
    settings = WindowSettings(
        window_seconds=seconds,
        hop_seconds=seconds / 2 if hop is None else hop,
        max_single_seconds=single_up_to,
        short_side=short_side,
        quality=quality,
        fps=None if fps is None else parse_frame_rate(fps),
    )
    for item in read_file_windows(path, settings):
        if not isinstance(item, Gap):
            jpegs = list(item.jpegs.values())
            yield Window(
                item.start_seconds, item.end_seconds, item.timestamps, 1 / item.frame_rate, jpegs, clip_options
            )
            continue
        assert item.end_seconds is not None
        if on_corruption:
            on_corruption(item.start_seconds, item.end_seconds)
        else:
            time_range = f"from {item.start_seconds:.3f} s to {item.end_seconds:.3f} s"
            warnings.warn(f"{path} is damaged {time_range}. That part has no windows.", stacklevel=2)
