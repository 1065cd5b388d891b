"""Generate clips whose class shows only in their motion."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import cv2
import numpy as np

from vidprep.pixels import Pixels

# The direction of each class, as (down, right).
MOTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
_FRAME_SIZE = 128
_CLIP_FRAME_COUNT = 24
_FPS = 12
_DISC_COUNT = 5


def write_clips(directory: Path, per_class: int) -> None:
    for label, motion in enumerate(MOTIONS):
        for clip_index in range(per_class):
            frames = _generate_frames([motion], _CLIP_FRAME_COUNT, seed=[label, clip_index])
            _write_video(directory / motion / f"clip{clip_index:03}.mp4", frames)


def write_motion_sequence(path: Path, motions: list[str], seconds: int) -> None:
    """One video in which each motion lasts `seconds`."""
    _write_video(path, _generate_frames(motions, seconds * _FPS, seed=[len(MOTIONS), 0]))


def _generate_frames(motions: list[str], frames_per_motion: int, seed: list[int]) -> Iterator[Pixels]:
    """Discs move over a still background, and wrap around at the edges.

    Their start is uniformly random, so any one frame is equally likely under every class.
    """
    generator = np.random.default_rng(seed)
    coarse_background = generator.integers(0, 120, (6, 6, 3), np.uint8)
    background = np.asarray(cv2.resize(coarse_background, (_FRAME_SIZE, _FRAME_SIZE)), np.uint8)
    distance_from_centre = np.hypot(*(np.indices((_FRAME_SIZE, _FRAME_SIZE)) - _FRAME_SIZE // 2))
    discs = np.zeros_like(background)
    for _ in range(_DISC_COUNT):
        colour = generator.integers(170, 256, 3)
        radius = generator.integers(9, 16)
        offset = generator.integers(0, _FRAME_SIZE, 2).tolist()
        discs[np.roll(distance_from_centre < radius, offset, (0, 1))] = colour
    pixels_per_frame = generator.integers(1, 3)
    for motion in motions:
        for _ in range(frames_per_motion):
            discs = np.roll(discs, np.multiply(MOTIONS[motion], pixels_per_frame), (0, 1))
            yield np.maximum(background, discs)


def _write_video(path: Path, frames: Iterable[Pixels]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", _FPS, width=_FRAME_SIZE, height=_FRAME_SIZE, bit_rate=400_000)
        stream.codec_context.thread_count = 1
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", threads=1)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
