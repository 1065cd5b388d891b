"""Detect a video file that lacks frames at its end. FFmpeg reads one without an error."""

import io
import re
from fractions import Fraction
from typing import BinaryIO, NamedTuple

import av
import numpy as np

from vidprep.media.demuxer import Demuxer
from vidprep.media.packet_table import NO_TIMESTAMP, PacketTable

_MATROSKA_DURATION_TAG = re.compile(r"(\d+):(\d+):(\d+(?:\.\d+)?)")


class Truncation(NamedTuple):
    message: str
    # How long the video would be, in seconds, or 0 if the header does not say.
    stated_duration: Fraction


def detect_truncation(demuxer: Demuxer, packets: PacketTable) -> Truncation | None:
    """Call this after reading every packet. A size that is overstated, with every frame present, is no truncation."""
    file, stream = demuxer.file, demuxer.stream
    file_position = file.tell()
    file_size = file.seek(0, io.SEEK_END)
    stated_size = read_stated_size(file)
    file.seek(file_position)

    if demuxer.header.format_name == "mov":
        # The sample table lists every frame, except in a fragmented file, which has no frame count.
        is_fragmented = stream.frames == 0
        listed_streams = stream.container.streams if is_fragmented else [stream]
        samples_end = max(map(_get_last_sample_end, listed_streams))
        # Data after the last known sample is then the start of a further fragment.
        if not is_fragmented or samples_end >= file_size:
            stated_size = samples_end
    elif stated_size > file_size and _reaches_stated_end(demuxer, packets):
        stated_size = file_size

    if stated_size > file_size:
        return Truncation(format_truncation_message(file_size, stated_size), _get_stated_duration(demuxer))
    if len(packets) in demuxer.error_indices and not _reaches_stated_end(demuxer, packets):
        return Truncation("damaged or cut short: its end cannot be read", _get_stated_duration(demuxer))
    return None


def format_truncation_message(file_size: int, stated_size: int) -> str:
    return f"cut short: the file is truncated at {file_size:,} of {stated_size:,} bytes"


def read_stated_size(file: BinaryIO) -> int:
    """Return the minimum size in bytes that an AVI, MP4, MOV, Matroska or WebM file states, or else 0."""
    file_size = file.seek(0, io.SEEK_END)
    magic = _read_header(file, 0)
    if magic.startswith(b"RIFF"):
        return _read_riff_size(file, file_size)
    if magic[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _read_mp4_size(file, file_size)
    if magic.startswith(b"\x1aE\xdf\xa3"):
        return _read_matroska_size(file)
    return 0


def _read_header(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.read(16)


def _read_riff_size(file: BinaryIO, file_size: int) -> int:
    """A large AVI is a sequence of RIFF chunks, each at an even offset."""
    end = 0
    while end < file_size:
        start = end + end % 2
        header = _read_header(file, start)
        # A recorder that cannot seek leaves the size at -1.
        if not header.startswith(b"RIFF") or header[4:8] == b"\xff" * 4:
            break
        end = start + 8 + int.from_bytes(header[4:8], "little")
    return end


def _read_mp4_size(file: BinaryIO, file_size: int) -> int:
    end = 0
    while end + 8 <= file_size:
        header = _read_header(file, end)
        has_64_bit_size = header[:4] == b"\0\0\0\1"
        box_size = int.from_bytes(header[8:16] if has_64_bit_size else header[:4])
        # Some phones append data that is not a box, so only the boxes that hold the video count.
        if box_size < 8 or (end + box_size > file_size and header[4:8] not in (b"mdat", b"moov", b"moof")):
            break
        end += box_size
    return end


def _read_matroska_size(file: BinaryIO) -> int:
    end = 0
    for _ in ("EBML header", "segment"):
        size_field = _read_header(file, end)[4:]
        field_bytes = 9 - size_field[0].bit_length() if size_field else 1
        unknown_size = (1 << 7 * field_bytes) - 1
        element_size = int.from_bytes(size_field[:field_bytes]) & unknown_size
        if element_size == unknown_size:  # A live recording.
            break
        end += 4 + field_bytes + element_size
    return end


def _get_last_sample_end(stream: av.stream.Stream) -> int:
    entries = stream.index_entries
    if len(entries) == 0:
        return 0
    last_entry = entries[len(entries) - 1]
    return last_entry.pos + last_entry.size


def _get_stated_duration(demuxer: Demuxer) -> Fraction:
    stream = demuxer.stream
    if demuxer.header.format_name == "avi":  # FFmpeg scales a truncated AVI's duration down, but not its frame count.
        return stream.frames * demuxer.header.time_base
    if stream.duration:
        return stream.duration * demuxer.header.time_base
    if match := _MATROSKA_DURATION_TAG.fullmatch(stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = map(Fraction, match.groups())
        return 3600 * hours + 60 * minutes + seconds
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    return Fraction(container.duration or 0, av.time_base)


def _reaches_stated_end(demuxer: Demuxer, packets: PacketTable) -> bool:
    """Whether the last frame ends at the stated duration, with no frame missing shortly before it."""
    stated_end = _get_stated_duration(demuxer) / demuxer.header.time_base
    pts = np.sort(packets.pts[packets.pts != NO_TIMESTAMP])
    if not stated_end or len(pts) < 2:
        return False
    if demuxer.header.format_name == "avi":  # Its timestamps count frames, and FFmpeg offsets them for B-frames.
        return bool(int(pts[-1]) - int(pts[0]) + 1 >= stated_end)
    intervals = np.diff(pts.astype(np.float64))
    max_interval = 1.5 * np.median(intervals)
    reordered_intervals = intervals[len(intervals) - demuxer.header.reorder_depth :]
    return bool(pts[-1] + max_interval >= stated_end and np.all(reordered_intervals <= max_interval))
