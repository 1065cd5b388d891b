"""Join a clip's JPEGs into one tall JPEG, without decoding them, so that a decoder handles one image for each clip.

The strip has the first frame's header, with the summed height and a restart interval of one frame. The frames'
entropy-coded data follows, separated by restart markers. A marker resets the DC predictors, as a new file does.
For example, 8 frames of 320 x 250 in 4:2:0 give a strip of 320 x 2048: each is padded to 256 rows, 16 MCUs of 16.
Frames that have a restart marker after every MCU keep that interval, and their markers are numbered consecutively.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vidprep.dataset.jpeg_markers import (
    END_OF_IMAGE,
    RESTART_MARKERS,
    JpegHeader,
    create_restart_interval_segment,
    get_marker_codes,
    group_by_header,
    join_scans,
)

_MAX_RESTART_INTERVAL = 65_535
# JPEG allows 65,535 rows, but hardware decoders have lower limits.
_MAX_STRIP_HEIGHT = 16_384


class JpegStrip(NamedTuple):
    data: bytes
    frame_count: int


def join_frames(jpegs: Sequence[bytes], size: tuple[int, int], rows: range, max_frames: int) -> Iterator[JpegStrip]:
    """Strips that decode to the same pixels as `jpegs` in `rows` of each frame. A strip may be one unchanged frame.

    Raises `ValueError` unless every frame is a JPEG of `size`, which is (width, height).
    """
    for header, header_frames in group_by_header(jpegs, size):
        strip_length = min(max_frames, _count_joinable_frames(header, rows))
        for start in range(0, len(header_frames), strip_length):
            frames = header_frames[start : start + strip_length]
            strip = _build_strip(header, frames) if len(frames) > 1 else None
            if strip:
                yield JpegStrip(strip, len(frames))
            else:
                yield from (JpegStrip(frame, 1) for frame in frames)


def _count_joinable_frames(header: JpegHeader, rows: range) -> int:
    if not header.is_single_scan or header.restart_interval not in (None, 1):
        return 1
    # Chroma upsampling blends the first and last row of a frame with the adjacent row of the strip.
    includes_edge_row = header.mcu_height > 8 and (0 in rows or header.height - 1 in rows)
    if includes_edge_row or header.mcu_count > _MAX_RESTART_INTERVAL:
        return 1
    return max(1, _MAX_STRIP_HEIGHT // (header.mcu_row_count * header.mcu_height))


@functools.lru_cache(256)
def _build_strip_header(header: JpegHeader, frame_count: int) -> bytes:
    data = header.replace_size(header.width, header.mcu_row_count * header.mcu_height * frame_count)
    if header.has_independent_mcus:
        return data
    return data[: header.scan_offset] + create_restart_interval_segment(header.mcu_count) + data[header.scan_offset :]


def _build_strip(header: JpegHeader, frames: Sequence[bytes]) -> bytes | None:
    """None unless each frame's only end-of-image marker is its last two bytes."""
    if not all(frame.endswith(END_OF_IMAGE) for frame in frames):
        return None
    strip_header = _build_strip_header(header, len(frames))
    intervals_per_frame = header.mcu_count if header.has_independent_mcus else 1
    # Each frame numbers its markers from 0. With a multiple of 8 MCUs, as at a short side of 256, that is right here.
    if header.has_independent_mcus and intervals_per_frame % len(RESTART_MARKERS) != 0:
        return _join_and_renumber(header, frames, strip_header)
    pieces: list[bytes | memoryview] = [strip_header]
    for frame_count, frame in enumerate(frames, start=1):
        marker_number = (frame_count * intervals_per_frame - 1) % len(RESTART_MARKERS)
        pieces += memoryview(frame)[len(header.data) : -2], RESTART_MARKERS[marker_number]
    pieces[-1] = END_OF_IMAGE
    data = b"".join(pieces)
    # Every pair of adjacent bytes in the scan. NumPy compares them faster than `bytes.find` searches.
    byte_pairs = np.ndarray(len(data) - len(strip_header) - 2, "<u2", data, len(strip_header), (1,))
    if (byte_pairs[::2] == 0xD9FF).any() or (byte_pairs[1::2] == 0xD9FF).any():
        return None
    return data


def _join_and_renumber(header: JpegHeader, frames: Sequence[bytes], strip_header: bytes) -> bytes | None:
    scans = join_scans(header, frames)
    if scans is None:
        return None
    scans.data[scans.code_offsets[1:]] = get_marker_codes(len(frames) * header.mcu_count)
    return strip_header + scans.data.data[scans.code_offsets[0] + 1 :]
