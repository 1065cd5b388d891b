"""Parse a JPEG's header, and find and number the restart markers in its entropy-coded data.

An MCU (minimum coded unit) is the block of pixels that JPEG codes together: 16 x 16 in 4:2:0. A restart marker starts
on a byte boundary and resets the DC predictors, so the MCUs between two markers decode independently of all others.
"""

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

END_OF_IMAGE = b"\xff\xd9"
_START_OF_IMAGE = b"\xff\xd8"
_BASELINE_FRAME = 0xC0
_FIRST_RESTART_CODE = 0xD0
_END_OF_IMAGE_CODE = 0xD9
_START_OF_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
# SOF0 to SOF15. The other three markers in that range define tables.
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# Restart markers are numbered from 0 to 7, and then from 0 again.
RESTART_MARKERS = [bytes([0xFF, _FIRST_RESTART_CODE + number]) for number in range(8)]


class JpegHeader(NamedTuple):
    """The bytes up to the first scan's entropy-coded data, and the fields parsed from them."""

    data: bytes
    width: int
    height: int
    # The offsets in `data` of the height field, which the width follows, and of the start-of-scan marker.
    height_offset: int
    scan_offset: int
    mcu_width: int
    mcu_height: int
    # Whether it is a baseline JPEG with all its components in one scan.
    is_single_scan: bool
    # The number of MCUs between restart markers, or None if the header does not define it.
    restart_interval: int | None

    @property
    def mcu_row_count(self) -> int:
        return math.ceil(self.height / self.mcu_height)

    @property
    def mcu_column_count(self) -> int:
        return math.ceil(self.width / self.mcu_width)

    @property
    def mcu_count(self) -> int:
        return self.mcu_row_count * self.mcu_column_count

    @property
    def has_independent_mcus(self) -> bool:
        """Whether a restart marker separates each MCU from the next."""
        return self.is_single_scan and self.restart_interval == 1

    def replace_size(self, width: int, height: int) -> bytes:
        """`data` for an image of another size."""
        size_fields = struct.pack(">HH", height, width)
        return self.data[: self.height_offset] + size_fields + self.data[self.height_offset + len(size_fields) :]


class JoinedScans(NamedTuple):
    """The entropy-coded data of several frames, in which a marker precedes and follows every MCU."""

    data: NDArray[np.uint8]
    # The offset in `data` of each marker's code, which is its second byte. Marker N precedes MCU N.
    code_offsets: NDArray[np.intp]


def parse_header(jpeg: bytes) -> JpegHeader:
    """Raises `ValueError` if `jpeg` has no complete header."""
    if not jpeg.startswith(_START_OF_IMAGE):
        raise ValueError("a frame is not a JPEG")
    marker_offsets = {}
    offset = len(_START_OF_IMAGE)
    try:
        while _START_OF_SCAN not in marker_offsets:
            offset = jpeg.index(b"\xff", offset)
            marker, length = struct.unpack_from(">BH", jpeg, offset + 1)
            if marker == 0xFF:  # A fill byte.
                offset += 1
            else:
                marker_offsets[marker] = offset
                offset += 2 + length
        (frame_marker,) = marker_offsets.keys() & _FRAME_MARKERS
        frame_offset = marker_offsets[frame_marker]
        scan_offset = marker_offsets[_START_OF_SCAN]
        height, width, component_count = struct.unpack_from(">HHB", jpeg, frame_offset + 5)
        # Each component has a byte of two sampling factors. They do not apply to a scan of one component.
        factors = jpeg[frame_offset + 11 : frame_offset + 11 + 3 * component_count : 3]
        factors = factors if component_count > 1 else b"\x11"
        mcu_width = 8 * (max(factors) >> 4)
        mcu_height = 8 * max(factor & 15 for factor in factors)
        has_one_scan = jpeg[scan_offset + 4] == component_count
        restart_interval = None
        if _RESTART_INTERVAL in marker_offsets:
            (restart_interval,) = struct.unpack_from(">H", jpeg, marker_offsets[_RESTART_INTERVAL] + 4)
    except (ValueError, IndexError, struct.error) as error:
        raise ValueError("a frame's JPEG header is incomplete") from error
    is_baseline = frame_marker == _BASELINE_FRAME and mcu_width > 0 and mcu_height > 0
    return JpegHeader(
        data=jpeg[:offset],
        width=width,
        height=height,
        height_offset=frame_offset + 5,
        scan_offset=scan_offset,
        mcu_width=mcu_width,
        mcu_height=mcu_height,
        is_single_scan=is_baseline and has_one_scan,
        restart_interval=restart_interval,
    )


def group_by_header(jpegs: Sequence[bytes], size: tuple[int, int]) -> Iterator[tuple[JpegHeader, Sequence[bytes]]]:
    """Runs of frames with identical headers. Raises `ValueError` unless each is a JPEG of `size`, (width, height)."""
    width, height = size
    start = 0
    while start < len(jpegs):
        header = parse_header(jpegs[start])
        if (header.width, header.height) != size:
            raise ValueError(f"a frame is {header.width} x {header.height}, but the clip is {width} x {height}")
        end = start + 1
        while end < len(jpegs) and jpegs[end].startswith(header.data):
            end += 1
        yield header, jpegs[start:end]
        start = end


def create_restart_interval_segment(mcu_count: int) -> bytes:
    return struct.pack(">BBHH", 0xFF, _RESTART_INTERVAL, 4, mcu_count)


def join_scans(header: JpegHeader, jpegs: Sequence[bytes]) -> JoinedScans | None:
    """`jpegs` all start with `header`, which has independent MCUs. None unless each has exactly one marker per MCU."""
    # A frame's end-of-image marker also precedes the next frame's first MCU, so the first frame needs one too.
    scans: list[bytes | memoryview] = [END_OF_IMAGE, *(memoryview(jpeg)[len(header.data) :] for jpeg in jpegs)]
    data = np.frombuffer(bytearray().join(scans), np.uint8)
    # Where 0xFF is data and not the start of a marker, a zero follows it.
    is_marker = data[:-1] == 0xFF
    is_marker &= data[1:] != 0
    code_offsets = is_marker.nonzero()[0] + 1
    mcu_count = header.mcu_count
    if len(code_offsets) != 1 + len(jpegs) * mcu_count:
        return None
    if data[code_offsets[::mcu_count]].tobytes().count(_END_OF_IMAGE_CODE) != 1 + len(jpegs):
        return None
    return JoinedScans(data, code_offsets)


@functools.lru_cache(256)
def get_marker_codes(mcu_count: int) -> NDArray[np.uint8]:
    """The code of the marker after each of an image's independent MCUs. For 10 MCUs: D0 to D7, D0, and D9."""
    codes = (_FIRST_RESTART_CODE + np.arange(mcu_count) % len(RESTART_MARKERS)).astype(np.uint8)
    codes[-1] = _END_OF_IMAGE_CODE
    return codes
