"""Pixel operations that building and loading share."""

from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import av

Pixels = NDArray[np.uint8]


def allocate_frame_buffer(height: int, width: int, channel_count: int = 4) -> Pixels:
    """An image whose address is odd, so that no row of RGBX pixels is aligned for vector instructions.

    libjpeg-turbo, `cv2.split` and `cv2.merge` write aligned rows with non-temporal stores, which bypass the CPU's
    caches. Resizing such a frame then takes up to five times as long.
    """
    return np.empty(1 + height * width * channel_count, np.uint8)[1:].reshape(height, width, channel_count)


def allocate_unused_plane(height: int, width: int) -> Pixels:
    """For the fourth channel of `cv2.split`. One plane with another alignment disables non-temporal stores for all."""
    return allocate_frame_buffer(height, width, 1)[..., 0]


def get_planes(frame: "av.VideoFrame") -> list[Pixels]:
    """Return views of the frame's own memory."""
    return [
        np.ndarray((plane.height, plane.width), np.uint8, cast(Any, plane), 0, (plane.line_size, 1))
        for plane in frame.planes
    ]


class BilinearResampler:
    """Resizes a window of an image to `size`, which is (width, height). Edge pixels are replicated beyond the image.

    The window is (left, top, right, bottom) in pixels; a right edge before the left one mirrors.
    One `warpAffine` does all that in half the time that `resize` takes for the scaling alone.
    """

    def __init__(self, window: tuple[float, float, float, float], size: tuple[int, int]) -> None:
        left, top, right, bottom = window
        width, height = size
        x_scale = (right - left) / width
        y_scale = (bottom - top) / height
        # Maps output coordinates to input coordinates, where integers are the centres of pixels.
        self._matrix = np.array([[x_scale, 0, left + x_scale / 2 - 0.5], [0, y_scale, top + y_scale / 2 - 0.5]])
        self._size = size

    def __call__(self, image: Pixels, out: Pixels | None = None) -> NDArray[Any]:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, self._matrix, self._size, out, flags, cv2.BORDER_REPLICATE)
