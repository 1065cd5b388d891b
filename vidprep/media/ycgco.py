"""Convert YCgCo frames to RGB, which FFmpeg's scaler refuses to do. ITU-T H.273 defines the matrix."""

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from vidprep.media.geometry import Size
from vidprep.media.planes import AREA_INTERPOLATION
from vidprep.pixels import Pixels

YCGCO_MATRIX = 8


def convert_ycgco(frame: av.VideoFrame, size: Size, reformatter: VideoReformatter) -> Pixels:
    """Return the frame as RGBX, scaled to `size`."""
    # With the same matrix on both sides, the scaler only resizes the planes.
    scaled_frame = reformatter.reformat(
        frame,
        *size,
        "yuv444p",
        src_colorspace=Colorspace.ITU601,
        dst_colorspace=Colorspace.ITU601,
        interpolation=AREA_INTERPOLATION,
        threads=1,
    )
    luma, green_chroma, orange_chroma = scaled_frame.to_ndarray().astype(np.float32)
    green_chroma -= 128
    orange_chroma -= 128
    magenta = luma - green_chroma
    rgb = np.dstack([magenta + orange_chroma, luma + green_chroma, magenta - orange_chroma])
    if scaled_frame.color_range != ColorRange.JPEG:
        rgb = (rgb - 16) * (255 / 219)
    return np.asarray(cv2.cvtColor(np.rint(rgb).clip(0, 255).astype(np.uint8), cv2.COLOR_RGB2RGBA), np.uint8)
