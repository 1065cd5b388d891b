"""One pass over a video's packets, which decodes nothing."""

import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray

from vidprep.errors import DecodeError
from vidprep.media.bitstream import (
    ContainerFlagInspector,
    Mpeg2Inspector,
    Mpeg4Inspector,
    PacketInspector,
    Vp8Inspector,
    Vp9Inspector,
)
from vidprep.media.container import STREAMING_FORMATS, NotVideoError
from vidprep.media.demuxer import Demuxer, Packet
from vidprep.media.h264_headers import H264Inspector
from vidprep.media.hevc_headers import HevcInspector
from vidprep.media.packet_table import NO_POSITION, NO_TIMESTAMP, PacketFlag, PacketTable
from vidprep.media.transport_stream import Continuity, check_continuity, continues_in_another_stream
from vidprep.media.truncation import Truncation, detect_truncation

# Codecs with one frame in each packet, in display order, and with keyframes that reset the decoder.
_SIMPLE_CODECS = frozenset({"av1", "ffv1", "flv1", "h263", "msmpeg4v2", "msmpeg4v3", "wmv1"})
_ENTRY_FLAGS = PacketFlag.ENTRY_POINT | PacketFlag.KEYFRAME


@dataclass(frozen=True, eq=False)
class PacketScan:
    """A `PacketTable`, and what only indexing needs besides."""

    packets: PacketTable
    dts: NDArray[np.int64]
    durations: NDArray[np.int64]
    truncation: Truncation | None


def scan_packets(demuxer: Demuxer) -> PacketScan:
    codec = demuxer.stream.codec_context
    inspector = create_inspector(codec)
    extradata = codec.extradata
    flags = array.array("H")
    sizes = array.array("i")
    positions, pts, dts, durations = (array.array("q") for _ in range(4))
    flagged_indices = []
    can_seek = True
    for packet in demuxer.scan_packets():
        is_container_keyframe = packet.is_keyframe
        packet_flags = inspector.compute_flags(bytes(packet), is_container_keyframe)
        if is_container_keyframe:
            packet_flags |= PacketFlag.ENTRY_POINT
            can_seek = can_seek and not _changes_extradata(packet, extradata)
        if not can_seek:
            packet_flags &= ~PacketFlag.SEEK_POINT
        if packet.is_discard:
            packet_flags |= PacketFlag.DISCARDED
        if packet.is_corrupt:
            flagged_indices.append(len(flags))
        flags.append(packet_flags)
        sizes.append(packet.size)
        positions.append(NO_POSITION if packet.pos is None else packet.pos)
        pts.append(NO_TIMESTAMP if packet.pts is None else packet.pts)
        dts.append(NO_TIMESTAMP if packet.dts is None else packet.dts)
        durations.append(packet.duration or 0)
    inspector.revise_flags(flags)

    # The arrays share their memory with the lists, so the later changes to `flags` apply to the table.
    packets = PacketTable(np.asarray(flags), np.asarray(sizes), np.asarray(positions), np.asarray(pts))
    truncation = detect_truncation(demuxer, packets)
    if not flags:
        raise NotVideoError(truncation.message if truncation else "no frame in it can be decoded")
    if demuxer.header.format_name == "mpegts":
        # FFmpeg's merge_pmt_versions would follow a change of PID, but puts the frame before it at the very end.
        if continues_in_another_stream(demuxer.file, max(0, int(packets.positions.max()))):
            raise DecodeError(
                "it continues under another PID of the transport stream; split it where the two were joined"
            )
        flagged_indices = _locate_transport_stream_loss(demuxer, packets, dts, durations, flagged_indices)
    for packet_index in flagged_indices:
        flags[packet_index] |= PacketFlag.CORRUPT
    if not truncation and len(flags) - 1 in flagged_indices:
        truncation = Truncation("cut short: the file is truncated within a frame", Fraction(0))
    for packet_index in demuxer.error_indices - {len(flags)}:
        flags[packet_index] |= PacketFlag.FOLLOWS_LOSS
    if demuxer.header.format_name not in STREAMING_FORMATS and not isinstance(inspector, ContainerFlagInspector):
        _flag_unreadable_first_keyframe(flags)
    _flag_dependent_packets(flags)
    return PacketScan(packets, np.asarray(dts), np.asarray(durations), truncation)


def create_inspector(codec: av.VideoCodecContext) -> PacketInspector:
    extradata = codec.extradata or b""
    match codec.codec.canonical_name:
        case "h264":
            return H264Inspector(extradata)
        case "hevc":
            return HevcInspector(extradata)
        case "mpeg1video" | "mpeg2video":
            return Mpeg2Inspector()
        case "mpeg4":
            return Mpeg4Inspector(extradata)
        case "vp8":
            return Vp8Inspector()
        case "vp9":
            return Vp9Inspector()
        case name if name in _SIMPLE_CODECS:
            return ContainerFlagInspector(0, PacketFlag.KEYFRAME | PacketFlag.SEEK_POINT)
        case _ if codec.codec.intra_only and codec.pix_fmt != "pal8":  # A palette persists across frames.
            return ContainerFlagInspector(PacketFlag.KEYFRAME | PacketFlag.SEEK_POINT | PacketFlag.DISPOSABLE, 0)
        case _:
            return ContainerFlagInspector(PacketFlag.UNKNOWN_OUTPUT, PacketFlag.KEYFRAME)


def _changes_extradata(packet: Packet, extradata: bytes | None) -> bool:
    """MP4 and FLV can replace the codec's parameters outside the packets' data, which a seek would skip."""
    return packet.has_sidedata("new_extradata") and bytes(packet.get_sidedata("new_extradata")) != extradata


def _locate_transport_stream_loss(
    demuxer: Demuxer, packets: PacketTable, dts: Sequence[int], durations: Sequence[int], flagged_indices: list[int]
) -> list[int]:
    """From the packets that FFmpeg flags, return those that are incomplete, and flag those that follow lost ones."""
    flags, positions = packets.flags, packets.positions
    incomplete_indices = []
    last_index = len(flags) - 1
    # FFmpeg does not flag a last frame that the end of the file interrupts.
    suspect_indices = {last_index, *flagged_indices, *(min(index + 1, last_index) for index in flagged_indices)}
    file_position = demuxer.file.tell()
    for index in sorted(suspect_indices):
        end_offset = None if index == last_index else int(positions[index + 1])
        if positions[index] == NO_POSITION and not flagged_indices:
            continue
        continuity = check_continuity(demuxer.file, demuxer.stream.id, int(positions[index]), end_offset)
        if continuity is Continuity.INCOMPLETE_FRAME:
            incomplete_indices.append(index)
        elif continuity is not Continuity.CONTINUOUS and index < last_index:
            interval = dts[index + 1] - dts[index]
            if not 0 < interval < 1.5 * durations[index]:
                flags[index + 1] |= PacketFlag.FOLLOWS_LOSS
            is_new_recording = interval <= 0
            if continuity is Continuity.JUMP_AT_NEXT_FRAME and not is_new_recording:
                incomplete_indices.append(index)
    demuxer.file.seek(file_position)
    return incomplete_indices


def _flag_unreadable_first_keyframe(flags: MutableSequence[int]) -> None:
    """Otherwise the video would seem to start at its second keyframe, and every time would be shifted."""
    has_no_frame_header = flags[0] in (PacketFlag.UNKNOWN_OUTPUT, PacketFlag.CORRUPT)
    if has_no_frame_header and len(flags) > 1 and not flags[1] & _ENTRY_FLAGS:
        flags[0] = PacketFlag.ENTRY_POINT | PacketFlag.CORRUPT


def _flag_dependent_packets(flags: MutableSequence[int]) -> None:
    """Set the flags that follow from earlier packets: leading frames, and frames whose references are absent."""
    first_index = next((index for index, value in enumerate(flags) if value & _ENTRY_FLAGS), 0)
    for index in range(first_index):  # The recording starts in the middle of a GOP.
        flags[index] = PacketFlag.DISCARDED | PacketFlag.LEADING
    flags[first_index] &= ~PacketFlag.FOLLOWS_LOSS

    leading_flags = 0
    follows_open_keyframe = False
    for index in range(first_index, len(flags)):
        value = flags[index]
        if value & PacketFlag.KEYFRAME:
            follows_open_keyframe = bool(value & PacketFlag.OPEN_GOP)
            leading_flags = PacketFlag.LEADING
            if index == first_index:
                leading_flags |= PacketFlag.DISCARDED
            elif value & PacketFlag.FOLLOWS_LOSS:
                leading_flags |= PacketFlag.CORRUPT
            continue
        if value & PacketFlag.LEADING or (follows_open_keyframe and value & PacketFlag.BIDIRECTIONAL):
            value |= leading_flags
        elif not value & PacketFlag.FIELD:
            follows_open_keyframe = False
        if value & PacketFlag.FOLLOWS_LOSS:  # The lost frame may be a reference of this one and of later ones.
            value = value & ~PacketFlag.DISPOSABLE | PacketFlag.CORRUPT
        flags[index] = value
