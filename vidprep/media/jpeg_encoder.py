"""Compress a frame as a 4:2:0 JPEG, with restart markers if a crop of it is likely to be a small part."""

import functools

import cv2
import numpy as np
import simplejpeg

from vidprep.errors import DecodeError
from vidprep.pixels import Pixels, allocate_frame_buffer

# Markers let a loader decode only a crop's MCUs, but add bytes and encoding time. A square crop covers most of a 4:3
# frame, and in a small frame the MCUs at the crop's border are a large part of the rest.
_MIN_MARKED_ASPECT_RATIO = 1.4
_MIN_MARKED_SHORT_SIDE = 128


def needs_restart_markers(width: int, height: int) -> bool:
    short_side, long_side = sorted((width, height))
    return short_side >= _MIN_MARKED_SHORT_SIDE and long_side >= _MIN_MARKED_ASPECT_RATIO * short_side


class JpegEncoder:
    """simplejpeg is faster, but only OpenCV writes restart markers. Each thread needs its own instance."""

    def __init__(self, quality: int) -> None:
        self._quality = quality
        self._get_buffer = functools.lru_cache(1)(allocate_frame_buffer)

    def encode_rgbx(self, pixels: Pixels) -> bytes:
        height, width, _ = pixels.shape
        if not needs_restart_markers(width, height):
            return bytes(simplejpeg.encode_jpeg(pixels, self._quality, "RGBX", "420"))
        bgr = self._get_buffer(height, width, 3)
        cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGR, bgr)
        return self._encode_with_markers(bgr)

    def encode_planes(self, luma: Pixels, blue: Pixels, red: Pixels) -> bytes:
        """The planes are 4:2:0, in JPEG's range and matrix."""
        height, width = luma.shape
        if not needs_restart_markers(width, height):
            return bytes(simplejpeg.encode_jpeg_yuv_planes(_add_edge_margin(luma), blue, red, self._quality))
        # OpenCV takes only BGR. Its encoder averages the repeated chroma samples, which restores the planes.
        planes = [luma, _repeat_samples(red, height, width), _repeat_samples(blue, height, width)]
        bgr = self._get_buffer(height, width, 3)
        cv2.merge([np.ascontiguousarray(plane) for plane in planes], bgr)  # Strided planes take four times as long.
        cv2.cvtColor(bgr, cv2.COLOR_YCrCb2BGR, bgr)
        return self._encode_with_markers(bgr)

    def _encode_with_markers(self, bgr: Pixels) -> bytes:
        parameters = [cv2.IMWRITE_JPEG_QUALITY, self._quality, cv2.IMWRITE_JPEG_RST_INTERVAL, 1]
        is_encoded, jpeg = cv2.imencode(".jpg", bgr, parameters)
        if not is_encoded:
            height, width, _ = bgr.shape
            raise DecodeError(f"a frame of {width} x {height} cannot be compressed as a JPEG")
        return jpeg.tobytes()


def _repeat_samples(plane: Pixels, height: int, width: int) -> Pixels:
    """Each sample becomes 2 x 2. This is four times as fast as `cv2.resize` with INTER_NEAREST."""
    wide_plane = np.asarray(cv2.merge([plane, plane]), np.uint8).reshape(len(plane), -1)
    return wide_plane[:, :width].repeat(2, axis=0)[:height]


def _add_edge_margin(luma: Pixels) -> Pixels:
    """libjpeg-turbo reads one row and column past a plane with an odd side, so repeat the edge there."""
    height, width = luma.shape
    if height % 2 == width % 2 == 0:
        return luma
    return np.asarray(cv2.copyMakeBorder(luma, 0, 1, 0, 1, cv2.BORDER_REPLICATE), np.uint8)[:height, :width]
