"""Use the packets of a Motion-JPEG stream as JPEG files, without FFmpeg's decoder."""

import re

import av
import simplejpeg
from av.video.reformatter import ColorRange

from vidprep.media.container import StreamHeader
from vidprep.media.geometry import Orientation, parse_display_matrix
from vidprep.media.jpeg_padding import has_padding
from vidprep.media.picture import Picture
from vidprep.media.planes import BT601_MATRICES

# The EXIF entry for the orientation (tag 0x0112, one short), in either byte order.
_EXIF_ORIENTATION = re.compile(rb"\x12\x01\x03\0\x01\0\0\0([\x01-\x08])\0|\x01\x12\0\x03\0\0\0\x01\0([\x01-\x08])")
_ORIENTATIONS_BY_EXIF_VALUE = {
    1: Orientation(),
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}
# The first directory of an EXIF segment, which has the orientation, ends within this many bytes.
_EXIF_DIRECTORY_BYTES = 512


def is_standard_jpeg(data: bytes, frame: av.VideoFrame) -> bool:
    """Whether a packet is a JPEG of the whole `frame`, in the colours that JPEG readers assume."""
    if frame.color_range != ColorRange.JPEG or frame.colorspace not in BT601_MATRICES:
        return False
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
    except ValueError:
        return False
    return bool((width, height) == (frame.width, frame.height))  # An interlaced packet has one JPEG for each field.


class JpegStream:
    """A stream of standard JPEGs. Corruption within one is found when `FrameEncoder` decodes it."""

    def __init__(self, header: StreamHeader, first_jpeg: bytes) -> None:
        self._header = header
        self._container_orientation = parse_display_matrix(header.display_matrix)
        self._is_padded = has_padding(first_jpeg)

    def create_picture(self, data: bytes) -> Picture:
        orientation = self._container_orientation
        exif_offset = data.find(b"Exif\0\0", 0, _EXIF_DIRECTORY_BYTES)
        if self._header.display_matrix is None and exif_offset >= 0:
            match = _EXIF_ORIENTATION.search(data, exif_offset, exif_offset + _EXIF_DIRECTORY_BYTES)
            if match:
                orientation = _ORIENTATIONS_BY_EXIF_VALUE[ord(match[1] or match[2])]
        return Picture(data, orientation, self._header.sample_aspect_ratio, self._is_padded)
