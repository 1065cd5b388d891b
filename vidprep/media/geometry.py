"""A frame's orientation, crop and stored size."""

import math
import struct
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from vidprep.errors import DecodeError
from vidprep.pixels import Pixels

# Width and height.
Size = tuple[int, int]

# Twice the area of 8K video.
MAX_PIXELS = 8192 * 8192
MAX_SIDE = 16_384
SIZE_LIMIT_MESSAGE = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
# Aspect ratios that differ by less than this fraction count as equal, as those of 704 x 576 and 720 x 576 do.
_ASPECT_RATIO_TOLERANCE = 0.03
_ROTATION_TOLERANCE_DEGREES = 1.15


def validate_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise DecodeError(f"too large at {width} x {height}: {SIZE_LIMIT_MESSAGE}")


class Orientation(NamedTuple):
    """One of the eight ways to rotate or mirror a frame: transpose first, then flip."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def apply(self, pixels: Pixels) -> Pixels:
        if not any(self):
            return pixels
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        if self.flip_x:
            pixels = pixels[:, ::-1]
        if self.flip_y:
            pixels = pixels[::-1]
        return np.ascontiguousarray(pixels)

    def apply_to_size(self, size: Size) -> Size:
        width, height = size
        return (height, width) if self.transpose else size

    def invert(self) -> "Orientation":
        return Orientation(True, self.flip_y, self.flip_x) if self.transpose else self


UPRIGHT = Orientation()


def read_orientation(frame: av.VideoFrame) -> Orientation:
    """Read the display matrix, where FFmpeg puts both a video's rotation and an image's EXIF tag."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return UPRIGHT if matrix is None else parse_display_matrix(bytes(matrix))


def count_quarter_turns(degrees: float) -> int:
    """Return 0 to 3. A rotation may be off by about a degree."""
    quarter_turns = round(degrees / 90)
    if abs(degrees - 90 * quarter_turns) > _ROTATION_TOLERANCE_DEGREES:
        raise DecodeError(f"tagged to be rotated by {degrees:.0f} degrees; only multiples of 90 are supported")
    return quarter_turns % 4


def parse_display_matrix(matrix: bytes | None) -> Orientation:
    if matrix is None:
        return UPRIGHT
    # The pixel (x, y) is displayed at (a*x + c*y, b*x + d*y).
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    if count_quarter_turns(math.degrees(math.atan2(-b, a))) % 2:
        return Orientation(transpose=True, flip_x=c < 0, flip_y=b < 0)
    return Orientation(flip_x=a < 0, flip_y=d < 0)


class Crop(NamedTuple):
    """The pixels that a container removes from each edge: MOV's clean aperture, or Matroska's pixel crop."""

    top: int
    bottom: int
    left: int
    right: int

    def apply(self, frame: av.VideoFrame) -> None:
        """Crop `frame` in place, without copying. A crop that would leave nothing is ignored."""
        if self.left + self.right < frame.width and self.top + self.bottom < frame.height:
            frame.crop_top, frame.crop_bottom, frame.crop_left, frame.crop_right = self
            frame.apply_cropping(unaligned=True)


def parse_crop(side_data: bytes | None) -> Crop | None:
    if side_data is None:
        return None
    crop = Crop(*struct.unpack_from("<4I", side_data))
    return crop if any(crop) else None


def compute_stored_size(size: Size, sample_aspect_ratio: Fraction, short_side: int) -> Size:
    """Return the size with square pixels. Neither side grows: 720 x 480 at 32:27 is at most 720 x 405."""
    width, height = size
    display_width = width * sample_aspect_ratio
    scale = min(Fraction(1), 1 / sample_aspect_ratio, max(short_side / display_width, Fraction(short_side, height)))
    return max(1, round(display_width * scale)), max(1, round(height * scale))


def fit_size(size: Size, bounds: Size) -> Size:
    """Return the largest size within `bounds` that has the aspect ratio of `size`."""
    relative_aspect_ratio = size[0] * bounds[1] / (size[1] * bounds[0])
    if abs(relative_aspect_ratio - 1) <= _ASPECT_RATIO_TOLERANCE:
        return bounds
    if relative_aspect_ratio > 1:
        return bounds[0], max(1, round(bounds[1] / relative_aspect_ratio))
    return max(1, round(bounds[0] * relative_aspect_ratio)), bounds[1]
