"""Tell harmless padding in a JPEG from corruption. libjpeg-turbo reports both as "extraneous bytes"."""

import re
from collections.abc import Iterator

import simplejpeg

_EXTRANEOUS_BYTES_WARNING = re.compile(r"Corrupt JPEG data: (\d+) extraneous bytes before marker")
# Up to this many are alignment, whatever their values.
_MAX_ALIGNMENT_BYTES = 9
# A restart marker or the end marker, which are the only ones that can follow compressed data.
_DATA_END_MARKER = re.compile(rb"\xff[\xd0-\xd7\xd9]")
_END_MARKER = b"\xff\xd9"
_START_OF_SCAN = 0xDA


def count_extraneous_bytes(error: ValueError) -> int:
    """Return how many bytes libjpeg-turbo had to skip, or 0 if it reports another error."""
    match = _EXTRANEOUS_BYTES_WARNING.search(str(error))
    return int(match[1]) if match else 0


def is_alignment(byte_count: int) -> bool:
    return 0 < byte_count <= _MAX_ALIGNMENT_BYTES


def has_padding(data: bytes) -> bool:
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_factor=8, min_width=1, min_height=1)
    except ValueError as error:
        return count_extraneous_bytes(error) > _MAX_ALIGNMENT_BYTES
    return False


def iterate_unpadded_versions(data: bytes, extraneous_bytes: int, *, is_padded: bool) -> Iterator[bytes]:
    """Give the JPEG without bytes between its header's segments, or runs of one byte at the end of its data.

    If a version decodes without a warning, the padding was harmless. Data that was overwritten with one value leaves
    too little to decode, and other corruption still leaves extraneous bytes. Only if the stream `is_padded` can any
    bytes before the end marker be removed.
    """
    header, scan = _split_header(data)
    yield header + scan
    if is_padded and (end_offset := scan.rfind(_END_MARKER)) > extraneous_bytes:
        yield header + scan[: end_offset - extraneous_bytes] + _END_MARKER
    # The data's own last bytes may have the padding's value.
    for kept_bytes in range(3):
        pieces = [header]
        start = 0
        for marker in _DATA_END_MARKER.finditer(scan):
            interval = scan[start : marker.start()]
            data_bytes = len(interval.rstrip(interval[-1:]))
            if interval[:data_bytes].endswith(b"\xff"):  # In compressed data, a zero follows every 0xFF.
                data_bytes += 1
            is_padded = len(interval) - data_bytes > 2
            pieces += [interval[: data_bytes + kept_bytes] if is_padded else interval, marker[0]]
            start = marker.end()
        yield b"".join(pieces) + scan[start:]


def _split_header(data: bytes) -> tuple[bytes, bytes]:
    """Return the segments up to the first scan's header, with nothing between them, and the rest."""
    segments = [data[:2]]
    end = 2
    while 0 <= (start := data.find(b"\xff", end)) < len(data) - 3:
        if data[start + 1] in (0x00, 0xFF):
            end = start + 1
            continue
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segments.append(data[start:end])
        if data[start + 1] == _START_OF_SCAN:
            break
    return b"".join(segments), data[end:]
