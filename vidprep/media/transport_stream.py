"""Locate data loss in an MPEG transport stream (ITU-T H.222.0, section 2.4.3).

FFmpeg flags a packet when the continuity counter jumps, but it flags the one before the affected packet, and it
flags the join of two intact recordings too. Reading the 188-byte transport packets again tells these apart.
"""

import io
import re
from enum import Enum, auto
from typing import BinaryIO

_PACKET_BYTES = 188
# M2TS adds 4 bytes to each transport packet, and DVB's error correction 16.
_STRIDES = (188, 192, 204)
_SYNC_BYTE = 0x47
_MAX_FRAME_BYTES = 32 << 20
_MAX_SEARCHED_BYTES = 2 << 20
# The sync byte of a transport packet whose payload starts a unit, and the start code of a video unit.
_PAYLOAD_START = re.compile(rb"\x47(?=[\x40-\x5f]...)", re.DOTALL)
_VIDEO_PES_HEADER = re.compile(rb"\x00\x00\x01[\xe0-\xef]")


class Continuity(Enum):
    CONTINUOUS = auto()
    # The frame is complete, and the counter jumps after it.
    JUMP_AFTER_FRAME = auto()
    # The counter jumps at the start of the next frame, and this frame may or may not lack its end.
    JUMP_AT_NEXT_FRAME = auto()
    INCOMPLETE_FRAME = auto()


def check_continuity(file: BinaryIO, stream_id: int, start_offset: int, end_offset: int | None) -> Continuity:
    """Check the frame that starts at `start_offset`. The next one starts at `end_offset`, unless it is the last."""
    frame_bytes = _MAX_FRAME_BYTES if end_offset is None else end_offset - start_offset
    if start_offset < 0 or not 0 < frame_bytes <= _MAX_FRAME_BYTES:
        return Continuity.INCOMPLETE_FRAME
    file.seek(start_offset)
    data = file.read(frame_bytes + max(_STRIDES))
    first_offset = 4 if data[4:5] == bytes([_SYNC_BYTE]) and data[0] != _SYNC_BYTE else 0
    stride = max(_STRIDES, key=lambda stride: data[first_offset::stride][:8].count(_SYNC_BYTE))

    previous_packet = None
    for offset in range(first_offset, len(data), stride):
        packet = data[offset : offset + _PACKET_BYTES]
        is_frame_complete = previous_packet is not None and _has_stuffing(previous_packet)
        if packet[0] != _SYNC_BYTE or len(packet) < _PACKET_BYTES:
            return Continuity.JUMP_AFTER_FRAME if is_frame_complete else Continuity.INCOMPLETE_FRAME
        has_payload = packet[3] & 0x10
        if int.from_bytes(packet[1:3]) & 0x1FFF != stream_id or not has_payload:
            continue
        starts_next_frame = offset >= frame_bytes
        has_transport_error = packet[1] & 0x80
        if has_transport_error and not starts_next_frame:
            return Continuity.INCOMPLETE_FRAME
        if previous_packet is not None and (packet[3] - previous_packet[3]) & 0x0F != 1:
            if is_frame_complete:
                return Continuity.JUMP_AFTER_FRAME
            return Continuity.JUMP_AT_NEXT_FRAME if starts_next_frame else Continuity.INCOMPLETE_FRAME
        if starts_next_frame:
            break
        previous_packet = packet
    return Continuity.CONTINUOUS


def continues_in_another_stream(file: BinaryIO, last_frame_offset: int) -> bool:
    """Whether video follows the main stream's last frame, under a PID that the file did not start with."""
    file_position = file.tell()
    earlier_pids = _list_video_pids(file, 0, last_frame_offset + _PACKET_BYTES)
    later_pids = _list_video_pids(file, last_frame_offset + _PACKET_BYTES, file.seek(0, io.SEEK_END))
    file.seek(file_position)
    return bool(later_pids - earlier_pids)


def _list_video_pids(file: BinaryIO, start_offset: int, end_offset: int) -> set[int]:
    file.seek(start_offset)
    data = file.read(min(end_offset - start_offset, _MAX_SEARCHED_BYTES))
    pids = set()
    for match in _PAYLOAD_START.finditer(data):
        packet = data[match.start() : match.start() + _PACKET_BYTES]
        payload_offset = 5 + packet[4] if packet[3] & 0x20 else 4
        if _VIDEO_PES_HEADER.match(packet, payload_offset):
            pids.add(int.from_bytes(packet[1:3]) & 0x1FFF)
    return pids


def _has_stuffing(packet: bytes) -> bool:
    """A frame's last transport packet is filled up through its adaptation field, unless the frame fits exactly."""
    if not packet[3] & 0x20:
        return False
    field_bytes = packet[4]
    return field_bytes == 0 or packet[5] == 0 or packet[4 + min(field_bytes, 183)] == 0xFF
