"""A decoded frame, with what is needed to display it."""

from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from vidprep.media.geometry import UPRIGHT, Orientation
from vidprep.pixels import Pixels


class Picture(NamedTuple):
    """One frame after any crop. `FrameEncoder.encode_picture` applies the other fields to it."""

    # Decoded pixels, or for Motion-JPEG the JPEG itself, which can often be stored as it is.
    data: av.VideoFrame | bytes
    orientation: Orientation
    sample_aspect_ratio: Fraction
    # Whether the stream pads its JPEGs, so that bytes left over after this one's data are no sign of corruption.
    is_padded: bool = False


def create_rgb_picture(pixels: Pixels) -> Picture:
    """From an upright [H, W, 3] array with square pixels."""
    return Picture(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"), UPRIGHT, Fraction(1))
