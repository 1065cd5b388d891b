"""Antialiased resizing on the CPU, for crops that shrink a frame by 2x or more.

The filter is a triangle whose radius is the axis's scale, as in Pillow's bilinear resize. Edge pixels are replicated
beyond the region, and the result is rounded once. The DALI graph does the same.

FFmpeg's scaler does the work. It needs no torch, and is several times as fast as Pillow, as banded matrix products,
and as OpenCV's INTER_AREA at a fractional scale.

Decoding a JPEG at half size is no substitute. It averages boxes of 2 x 2, which differs from this filter by tens of
levels at sharp edges, and the DALI graph could not reproduce it.
"""

import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from vidprep.pixels import Pixels, allocate_frame_buffer, allocate_unused_plane, get_planes
from vidprep.preprocessing.crops import Crop, FrameSize

# The last two flags make the result the same on every processor.
_INTERPOLATION = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
# It holds R, G and B. FFmpeg scales the planes of this format separately, but converts RGB formats to YUV and back.
_PLANAR_FORMAT = "yuv444p"
# FFmpeg truncates its filter unless the input is this many pixels longer than the filter.
_FILTER_MARGIN = 4
# From a scale of about 85, FFmpeg resizes in two steps, which is another filter.
_MAX_FFMPEG_SCALE = 64
# A scale is a ratio of two lengths in pixels.
_MAX_SCALE_DENOMINATOR = 2**16


class _ThreadState(threading.local):
    """Each thread keeps a scaler for each recent pair of sizes, because creating one costs as much as a resize."""

    def __init__(self) -> None:
        self.get_reformatter = functools.lru_cache(32)(lambda _input_size, _output_size: VideoReformatter())


_thread_state = _ThreadState()


def generate_antialiased_crops(
    regions: Iterable[tuple[int, Pixels]], crops: Sequence[Crop], size: FrameSize
) -> Iterator[tuple[int, int, Pixels]]:
    """From each (frame index, RGBX region), yield (frame index, crop index, pixels). Each is valid until the next.

    A region is resized once, and its crops are slices of the result. FFmpeg cannot resize from a fractional offset, so
    each window must start at a whole number of output pixels. `crops.py` chooses regions for which that holds.
    """
    left, top, right, bottom = crops[0].window
    x_scale = (right - left) / size.width
    y_scale = (bottom - top) / size.height
    resizer = _RegionResizer(_Axis(crops[0].region.width, x_scale), _Axis(crops[0].region.height, y_scale))
    crop_slices = []
    for crop in crops:
        left, top, _, _ = crop.window
        x = round(left / x_scale)
        y = round(top / y_scale)
        crop_slices.append((slice(y, y + size.height), slice(x, x + size.width)))
    for frame_index, region in regions:
        resized_region = resizer.resize_region(region)
        for crop_index, crop in enumerate(crops):
            pixels = resized_region[crop_slices[crop_index]]
            if crop.flip:
                pixels = np.asarray(cv2.flip(pixels, 1), np.uint8)
            yield frame_index, crop_index, pixels


class _Axis(NamedTuple):
    # The region's length in pixels.
    length: int
    # The number of input pixels for each output pixel.
    scale: float


class _Filter(NamedTuple):
    """The input pixels of each output pixel on one axis, and their weights. Both are [outputs, taps]."""

    indices: NDArray[np.intp]
    weights: NDArray[np.float32]


class _RegionResizer:
    """FFmpeg derives the scale from two whole sizes, so a region is padded to a size that gives the exact scale."""

    def __init__(self, x_axis: _Axis, y_axis: _Axis) -> None:
        self._x_axis = x_axis
        self._y_axis = y_axis
        padded_width, output_width = _compute_padded_lengths(x_axis)
        padded_height, output_height = _compute_padded_lengths(y_axis)
        self._is_padded = padded_width > x_axis.length or padded_height > y_axis.length
        self._max_scale = max(x_axis.scale, y_axis.scale)
        self._frame = av.VideoFrame(padded_width, padded_height, _PLANAR_FORMAT)
        self._planes = get_planes(self._frame)
        self._region_planes = [plane[: y_axis.length, : x_axis.length] for plane in self._planes]
        self._region_planes.append(allocate_unused_plane(y_axis.length, x_axis.length))
        self._output = allocate_frame_buffer(output_height, output_width)
        self._reformatter = _thread_state.get_reformatter((padded_height, padded_width), self._output.shape)

    def resize_region(self, region: Pixels) -> Pixels:
        """RGBX pixels that are valid until the next call. Those that come from the padding are arbitrary."""
        height, width, _ = self._output.shape
        if self._max_scale > _MAX_FFMPEG_SCALE:
            return _resize_in_numpy(region, self._y_axis, self._x_axis, height, width)
        cv2.split(region, self._region_planes)
        if self._is_padded:
            self._replicate_edges()
        frame = self._reformatter.reformat(self._frame, width, height, interpolation=_INTERPOLATION, threads=1)
        red, green, blue = get_planes(frame)
        cv2.merge([red, green, blue, blue], self._output)
        if _loses_first_tap(self._y_axis.scale):
            self._output[:1] = _resize_in_numpy(region, self._y_axis, self._x_axis, 1, width)
        if _loses_first_tap(self._x_axis.scale):
            self._output[:, 0] = _resize_in_numpy(region.swapaxes(0, 1), self._x_axis, self._y_axis, 1, height)[0]
        return self._output

    def _replicate_edges(self) -> None:
        height = self._y_axis.length
        width = self._x_axis.length
        radius = math.ceil(self._max_scale)
        for plane in self._planes:
            plane[:height, width : width + radius] = plane[:height, width - 1 : width]
            plane[height : height + radius] = plane[height - 1]


@functools.lru_cache(1024)
def _compute_padded_lengths(axis: _Axis) -> tuple[int, int]:
    """The least input length that holds the region and gives a whole output length, and that output length.

    For example, 98 pixels at a scale of 2.5 give 100 and 40.
    """
    ratio = Fraction(axis.scale).limit_denominator(_MAX_SCALE_DENOMINATOR)
    min_length = max(axis.length, 2 * math.ceil(axis.scale) + _FILTER_MARGIN)
    period_count = math.ceil(min_length / ratio.numerator)
    return period_count * ratio.numerator, period_count * ratio.denominator


@functools.lru_cache(1024)
def _loses_first_tap(scale: float) -> bool:
    """Whether FFmpeg omits a tap of the first output pixel, because it rounds the filter's negative start towards 0.

    At a scale of 1.5, that pixel's centre is 0.25 and its taps are -1 to 1, but FFmpeg starts at 0.
    """
    ratio = Fraction(scale).limit_denominator(_MAX_SCALE_DENOMINATOR)
    centre = (ratio - 1) / 2
    first_tap = math.trunc(centre - Fraction(math.ceil(2 * ratio) - 1, 2))
    return ratio > 1 and first_tap - 1 > centre - ratio


def _resize_in_numpy(pixels: Pixels, row_axis: _Axis, column_axis: _Axis, row_count: int, column_count: int) -> Pixels:
    """The first `row_count` x `column_count` resized pixels. It is many times slower than FFmpeg for each pixel."""
    row_filter = _compute_filter(row_axis, row_count)
    column_filter = _compute_filter(column_axis, column_count)
    # Unlike a matrix product, einsum starts no BLAS threads.
    rows = np.einsum("yt,ytxc->xyc", row_filter.weights, pixels[row_filter.indices].astype(np.float32))
    values = np.einsum("xt,xtyc->yxc", column_filter.weights, rows.take(column_filter.indices, axis=0))
    return np.asarray(values + 0.5, np.uint8, order="C")


@functools.lru_cache(256)
def _compute_filter(axis: _Axis, output_length: int) -> _Filter:
    """For a scale of 2, the first output pixel has the indices 0, 0, 1 and 2, with weights of 1/8, 3/8, 3/8 and 1/8."""
    radius = max(1, axis.scale)
    centres = (np.arange(output_length)[:, None] + 0.5) * axis.scale - 0.5
    positions = np.floor(centres - radius).astype(np.intp) + 1 + np.arange(math.ceil(2 * radius))
    weights = np.maximum(0, radius - np.abs(positions - centres))
    weights /= weights.sum(axis=1, keepdims=True)
    return _Filter(positions.clip(0, axis.length - 1), weights.astype(np.float32))
