"""Scale a decoder's YUV planes, and convert them to JPEG's range and matrix, without going through RGB."""

import functools
from collections.abc import Sequence
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from vidprep.media.geometry import Size
from vidprep.pixels import BilinearResampler, Pixels, get_planes

# Up to this reduction, bilinear sampling misses no pixel. Beyond it, FFmpeg averages areas.
_MAX_BILINEAR_FACTOR = 1.5
# The last two flags make the result the same on every processor.
AREA_INTERPOLATION = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
# Video keeps luma within 16-235 and chroma within 16-240, where JPEG uses 0-255. As (gain, offset):
_LUMA_RANGE = np.array([[255 / 219, -16 * 255 / 219]])
_CHROMA_RANGE = np.array([[255 / 224, 128 - 128 * 255 / 224]])
# FFmpeg's numbers for the matrix that JPEG uses, and for "unspecified", which it takes to be that.
BT601_MATRICES = (2, 5, 6)
# The weights of red and blue in luma, from ITU-T H.273: BT.601, then BT.709, FCC, SMPTE 240M and BT.2020.
_JPEG_LUMA_WEIGHTS = (0.299, 0.114)
_OTHER_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
_YUV420_FORMATS = ("yuv420p", "yuvj420p")


def has_yuv_planes(frame: av.VideoFrame) -> bool:
    """Whether `PlaneScaler` can convert this frame."""
    pixel_format = frame.format
    is_known_matrix = frame.colorspace in BT601_MATRICES or frame.colorspace in _OTHER_LUMA_WEIGHTS
    return is_known_matrix and not pixel_format.is_rgb and not pixel_format.has_palette


def can_resize_bilinear(size: Size, target_size: Size) -> bool:
    return size[0] < _MAX_BILINEAR_FACTOR * target_size[0] and size[1] < _MAX_BILINEAR_FACTOR * target_size[1]


class PlaneScaler:
    """It reuses its buffers, so each thread needs its own."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._get_bilinear_scaler = functools.lru_cache(1)(_BilinearScaler)
        self._get_frame_buffer = functools.lru_cache(4)(av.VideoFrame)

    def scale_frame(self, frame: av.VideoFrame, target_size: Size) -> Sequence[Pixels]:
        """Return Y, Cb and Cr in 4:2:0, with BT.601's matrix and the full range. They are valid until the next call."""
        size = (frame.width, frame.height)
        format_name = frame.format.name
        if format_name in _YUV420_FORMATS and can_resize_bilinear(size, target_size):
            is_full_range = frame.color_range == ColorRange.JPEG or format_name == "yuvj420p"
            planes = self._get_bilinear_scaler(size, target_size, is_full_range).scale_frame(frame)
        else:
            # FFmpeg's own matrix conversion darkens a frame by up to three levels, so both matrices are given as equal.
            scaled_frame = self._reformatter.reformat(
                self._halve_frame(frame, target_size),
                *target_size,
                "yuv420p",
                src_colorspace=Colorspace.ITU601,
                dst_colorspace=Colorspace.ITU601,
                dst_color_range=ColorRange.JPEG,
                interpolation=AREA_INTERPOLATION,
                threads=1,
            )
            planes = get_planes(scaled_frame)
        matrix = frame.colorspace
        return planes if matrix in BT601_MATRICES else _convert_to_jpeg_matrix(planes, matrix)

    def _halve_frame(self, frame: av.VideoFrame, target_size: Size) -> av.VideoFrame:
        """OpenCV halves far faster than FFmpeg scales. Halving to below twice the target size would blur."""
        while frame.format.name in _YUV420_FORMATS and _can_halve((frame.width, frame.height), target_size):
            halved_frame = self._get_frame_buffer(frame.width // 2, frame.height // 2, frame.format.name)
            halved_frame.color_range = frame.color_range
            for plane, output in zip(get_planes(frame), get_planes(halved_frame), strict=True):
                cv2.resize(plane, output.shape[::-1], output, 0, 0, cv2.INTER_AREA)
            frame = halved_frame
        return frame


def _can_halve(size: Size, target_size: Size) -> bool:
    return all(side % 4 == 0 and side >= 4 * target_side for side, target_side in zip(size, target_size, strict=True))


class _BilinearScaler:
    """Converts 4:2:0 planes to the target size and to JPEG's range."""

    def __init__(self, size: Size, target_size: Size, is_full_range: bool) -> None:
        width, height = size
        target_width, target_height = target_size
        # Half of an odd side is rounded up, so the chroma planes extend half a sample past the frame.
        chroma_size = (target_width + 1) // 2, (target_height + 1) // 2
        chroma_window = (0, 0, width * chroma_size[0] / target_width, height * chroma_size[1] / target_height)
        chroma_resampler = BilinearResampler(chroma_window, chroma_size)
        resamplers = (BilinearResampler((0, 0, width, height), target_size), chroma_resampler, chroma_resampler)
        self._resamplers = resamplers if size != target_size else None
        self._range_matrices = None if is_full_range else (_LUMA_RANGE, _CHROMA_RANGE, _CHROMA_RANGE)
        self._buffers = [np.empty(plane_size[::-1], np.uint8) for plane_size in (target_size, chroma_size, chroma_size)]

    def scale_frame(self, frame: av.VideoFrame) -> Sequence[Pixels]:
        planes: list[Any] = get_planes(frame)
        if self._resamplers:
            planes = list(map(BilinearResampler.__call__, self._resamplers, planes, self._buffers))
        if self._range_matrices:
            planes = list(map(cv2.transform, planes, self._range_matrices, self._buffers))
        return planes


def _convert_to_jpeg_matrix(planes: Sequence[Pixels], matrix: int) -> list[Any]:
    """Grey is grey in every matrix, so the new chroma, and the offset to add to luma, follow from chroma alone."""
    luma, blue, red = planes
    luma_offset, new_blue, new_red = (
        cv2.addWeighted(blue, blue_weight, red, red_weight, 128 * (1 - blue_weight - red_weight))
        for blue_weight, red_weight in _compute_chroma_weights(matrix)
    )
    luma_offset = cv2.resize(luma_offset, None, None, 2, 2)[: luma.shape[0], : luma.shape[1]]
    return [cv2.addWeighted(luma, 1, luma_offset, 1, -128), new_blue, new_red]


@functools.cache
def _compute_chroma_weights(matrix: int) -> list[list[float]]:
    """Return the weights of Cb and Cr in each of JPEG's Y, Cb and Cr."""
    to_rgb = np.linalg.inv(_create_rgb_to_yuv_matrix(*_OTHER_LUMA_WEIGHTS[matrix]))
    conversion = _create_rgb_to_yuv_matrix(*_JPEG_LUMA_WEIGHTS) @ to_rgb
    return list(conversion[:, 1:].round(6).tolist())


def _create_rgb_to_yuv_matrix(red_weight: float, blue_weight: float) -> NDArray[np.float64]:
    luma = np.array([red_weight, 1 - red_weight - blue_weight, blue_weight])
    return np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue_weight), ((1, 0, 0) - luma) / (2 - 2 * red_weight)])
