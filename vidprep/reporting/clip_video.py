"""Encode a stored clip as a small video that a page can embed."""

import base64
import io
import itertools
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from vidprep.dataset import Clip, Dataset

_MAX_WIDTH = 320
_MAX_HEIGHT = 240
_MAX_FRAMES = 75
# A longer clip plays faster than real time.
_MAX_SECONDS = 10
# For a clip that was built from image files.
_ASSUMED_FPS = 12
_TARGET_BYTES_PER_FRAME = 800
_FRAMES_PER_READ = 16
_TIME_BASE = Fraction(1, 1000)
# Every browser decodes VP9, whereas some builds of Chromium and Firefox lack H.264.
_CODEC = "libvpx-vp9"
_ENCODER_OPTIONS = {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0", "qmin": "16"}


class ClipVideo(NamedTuple):
    data_url: str
    # How many times faster than real time it plays.
    speed: float


def encode_clip_video(dataset: Dataset, clip: Clip) -> ClipVideo:
    """The video covers the whole clip, with evenly spaced frames."""
    clip_seconds = clip.num_frames / (clip.fps or _ASSUMED_FPS)
    video_seconds = min(clip_seconds, _MAX_SECONDS)
    frame_count = min(clip.num_frames, _MAX_FRAMES)
    frame_indices = np.linspace(0, clip.num_frames - 1, frame_count).round().astype(int).tolist()
    frame_ticks = max(1, round(video_seconds / frame_count / _TIME_BASE))
    frame_rate = 1 / (frame_ticks * _TIME_BASE)
    scale = min(1, _MAX_WIDTH / clip.width, _MAX_HEIGHT / clip.height)
    width, height = (max(2, round(side * scale / 2) * 2) for side in (clip.width, clip.height))

    output = io.BytesIO()
    with av.open(output, "w", "webm", container_options={"fflags": "+bitexact"}) as container:
        bit_rate = round(8 * _TARGET_BYTES_PER_FRAME * frame_rate)
        stream = container.add_stream(
            _CODEC, frame_rate, _ENCODER_OPTIONS, width=width, height=height, pix_fmt="yuv420p", bit_rate=bit_rate
        )
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.thread_count = 1
        for batch_indices in itertools.batched(frame_indices, _FRAMES_PER_READ):
            for pixels in dataset.read_frames(clip.id, batch_indices):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                container.mux(stream.encode(frame.reformat(width, height, "yuv420p", interpolation="AREA", threads=1)))
        container.mux(stream.encode())
    data_url = f"data:video/webm;base64,{base64.b64encode(output.getvalue()).decode()}"
    return ClipVideo(data_url, clip_seconds / video_seconds)
