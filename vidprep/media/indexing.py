"""Build a video's `FrameIndex`: put its packets in display order, and give each frame a time.

The packets' timestamps give the display order for most files. Where they cannot, the decoder gives it.
"""

import array
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from vidprep.media.container import NotVideoError, StreamHeader
from vidprep.media.demuxer import Demuxer
from vidprep.media.frame_rate import get_stated_rate, measure_frame_rate
from vidprep.media.index import FrameIndex, Indices, KeyframeTable, convert_to_seconds
from vidprep.media.packet_decoder import PacketDecoder
from vidprep.media.packet_scan import PacketScan
from vidprep.media.packet_table import PacketFlag, PacketTable
from vidprep.media.timestamps import Ticks, compute_intervals, convert_to_ticks, find_pauses

Heartbeat = Callable[[], object]

# These store no presentation timestamps. Those that FFmpeg generates for them can be in decode order.
FORMATS_WITHOUT_PTS = frozenset({"avi", "h264", "hevc"})
# H.264 and HEVC hold at most this many frames for reordering.
_MAX_REORDER_DISTANCE = 16
# A corrupt header can state any duration, so a truncated file's is limited to this multiple of what it has.
_MAX_STATED_DURATION_FACTOR = 100


def measure_packet_rate(scan: PacketScan, header: StreamHeader, heartbeat: Heartbeat) -> Fraction | None:
    """Return the frame rate, which needs no exact display order, or None if packets may be fields."""
    if scan.packets.has_flag(PacketFlag.FIELD).any():
        return None
    packet_indices = _find_displayed_packets(scan.packets)
    timestamps = _get_packet_timestamps(scan, header)[packet_indices]
    if not np.all(timestamps[1:] > timestamps[:-1]):
        if np.isnan(timestamps).any() or _is_mpeg_program_stream(header):
            timestamps = _accumulate_durations(scan)[packet_indices]
        else:
            timestamps = timestamps[_sort_within_gops(scan.packets, packet_indices, timestamps)]
    return _measure_rate(timestamps, header, heartbeat)


def build_index(demuxer: Demuxer, scan: PacketScan, first_packet_index: int, heartbeat: Heartbeat) -> FrameIndex:
    """`first_packet_index` is the packet of the first frame that the decoder outputs."""
    header = demuxer.header
    timestamps = _get_packet_timestamps(scan, header)
    packet_indices = _order_by_timestamps(scan.packets, timestamps, header)
    if packet_indices is None or packet_indices[0] != first_packet_index:
        packet_indices = _order_by_decoding(demuxer, scan.packets)
    frame_timestamps = _assign_timestamps(timestamps, packet_indices, header)
    frame_rate = measure_packet_rate(scan, header, heartbeat) or _measure_rate(frame_timestamps, header, heartbeat)

    frame_interval = float(1 / frame_rate / header.time_base)
    intervals = compute_intervals(frame_timestamps, frame_interval, heartbeat, is_exact=True)
    if _is_mpeg_program_stream(header):
        intervals = _correct_program_stream_intervals(intervals, scan.durations[packet_indices[:-1]], header)
    ticks = np.concatenate([[0], np.cumsum(intervals)])
    if not np.array_equal(intervals, np.diff(frame_timestamps)):
        ticks = _snap_to_frame_interval(ticks, frame_interval)

    duration = complete_duration = convert_to_seconds(float(ticks[-1]), header.time_base) + 1 / frame_rate
    if scan.truncation:
        duration = max(duration, min(scan.truncation.stated_duration, _MAX_STATED_DURATION_FACTOR * duration))
        last_index = _find_last_frame_before_truncation(intervals, frame_interval, header)
        complete_duration = convert_to_seconds(float(ticks[last_index]), header.time_base) + 1 / frame_rate
        duration = max(duration, complete_duration + 1 / frame_rate)
    return FrameIndex(
        frame_rate=frame_rate,
        ticks=ticks,
        time_base=header.time_base,
        duration=duration,
        pause_frame_indices=np.flatnonzero(find_pauses(intervals, header.time_base)).astype(np.int32),
        truncation_message=scan.truncation.message if scan.truncation else None,
        complete_duration=complete_duration,
        packets=scan.packets,
        frame_packet_indices=packet_indices,
        keyframes=_build_keyframe_table(scan.packets, packet_indices, PacketFlag.KEYFRAME),
        seek_points=_build_keyframe_table(scan.packets, packet_indices, PacketFlag.SEEK_POINT),
    )


def _measure_rate(timestamps: Ticks, header: StreamHeader, heartbeat: Heartbeat) -> Fraction:
    stated_interval = float(1 / get_stated_rate(header) / header.time_base)
    return measure_frame_rate(compute_intervals(timestamps, stated_interval, heartbeat), header)


def _is_mpeg_program_stream(header: StreamHeader) -> bool:
    """Such a file has a timestamp for only some frames, and at times for the wrong one. Its durations are right."""
    return header.format_name == "mpeg" and header.codec_name in ("mpeg1video", "mpeg2video")


def _find_displayed_packets(packets: PacketTable) -> Indices:
    return np.flatnonzero(~packets.has_flag(PacketFlag.DISCARDED | PacketFlag.NO_OUTPUT)).astype(np.int32)


def _get_packet_timestamps(scan: PacketScan, header: StreamHeader) -> Ticks:
    if header.format_name == "avi":
        return convert_to_ticks(scan.dts, header)
    if header.format_name in FORMATS_WITHOUT_PTS:
        return _accumulate_durations(scan)
    return convert_to_ticks(scan.packets.pts, header)


def _accumulate_durations(scan: PacketScan) -> Ticks:
    """Return each packet's start, if each follows the previous one. A zero duration gives a repeated value."""
    return np.cumsum(scan.durations, dtype=np.float64) - scan.durations


def _sort_within_gops(packets: PacketTable, packet_indices: Indices, timestamps: Ticks) -> Indices:
    """Return the permutation into display order. No frame leaves its GOP, so the clock may step back between GOPs."""
    gop_indices = np.cumsum(packets.has_flag(PacketFlag.KEYFRAME))[packet_indices]
    return np.lexsort((timestamps, gop_indices)).astype(np.int32)


def _order_by_timestamps(packets: PacketTable, timestamps: Ticks, header: StreamHeader) -> Indices | None:
    """Return the packet of each frame, in display order, or None if only decoding can tell."""
    packet_indices = _find_displayed_packets(packets)
    if len(packet_indices) == 0 or packets.has_flag(PacketFlag.UNKNOWN_OUTPUT).any():
        return None
    # Of HEVC's slice types, only that of a keyframe is parsed.
    is_hevc = header.codec_name == "hevc"
    has_b_frames = packets.has_flag(PacketFlag.BIDIRECTIONAL).any() or (is_hevc and header.reorder_depth > 0)
    if header.format_name in FORMATS_WITHOUT_PTS or header.format_name == "mpeg":
        return None if has_b_frames or is_hevc else packet_indices
    if not has_b_frames and header.codec_name not in ("h264", "hevc"):
        return packet_indices

    timestamps = timestamps[packet_indices]
    if np.isnan(timestamps).any():
        return None
    order = _sort_within_gops(packets, packet_indices, timestamps)
    distances = np.abs(order - np.arange(len(order)))
    # Timestamps that contradict the bitstream were assigned in decode order, or have a spike or a step back.
    if distances.any() != has_b_frames or distances.max() > _MAX_REORDER_DISTANCE:
        return None
    if has_b_frames and _has_misplaced_timestamp(np.diff(timestamps[order])):
        return None
    return packet_indices[order]


def _has_misplaced_timestamp(intervals: Ticks) -> bool:
    """Sorting puts a wrong timestamp at the end of its GOP, on another one, or between two that are regular."""
    median = np.median(intervals)
    is_constant_rate = np.mean(np.abs(intervals - median) <= 0.1 * median) > 0.8
    return bool(intervals.min() <= (0.6 * median if is_constant_rate else 0))


def _order_by_decoding(demuxer: Demuxer, packets: PacketTable) -> Indices:
    """Return the packet of each frame, in the order in which the decoder outputs them."""
    decoder = PacketDecoder.from_demuxer(demuxer, packets, needs_pixels=False)
    output_indices = array.array("i")
    failed_indices = []
    for packet_index, packet in demuxer.read_packets(packets, 0, len(packets)):
        frames, error = decoder.decode_packet(packet_index, packet)
        output_indices.extend(frame.packet_index for frame in frames)
        if error or packets.flags[packet_index] & PacketFlag.CORRUPT:
            failed_indices.append(packet_index)
    output_indices.extend(frame.packet_index for frame in decoder.drain())

    # A packet can have one frame at most.
    _, first_outputs = np.unique(output_indices, return_index=True)
    packet_indices = np.asarray(output_indices)[np.sort(first_outputs)]
    packet_indices = _insert_lost_frames(packets, packet_indices, failed_indices)
    packet_indices = packet_indices[~packets.has_flag(PacketFlag.DISCARDED | PacketFlag.NO_OUTPUT)[packet_indices]]
    if len(packet_indices) == 0:
        raise NotVideoError("no frame in it can be decoded")
    return packet_indices


def _insert_lost_frames(packets: PacketTable, packet_indices: Indices, failed_indices: list[int]) -> Indices:
    """A packet that fails keeps a frame, so that later frames keep their times and a clip that has it fails.

    So do the packets that give no frame from there up to the next keyframe, which may depend on it.
    """
    if not failed_indices:
        return packet_indices
    last_failures = np.full(len(packets), -1)
    last_failures[failed_indices] = failed_indices
    last_keyframes = np.where(packets.has_flag(PacketFlag.KEYFRAME), np.arange(len(packets)), 0)
    is_lost = np.maximum.accumulate(last_failures) >= np.maximum.accumulate(last_keyframes)
    is_lost[packet_indices] = False
    lost_indices = np.flatnonzero(is_lost)
    # Each goes after the frames of all earlier packets.
    frame_counts = np.zeros(len(packets), np.int64)
    frame_counts[packet_indices] = np.arange(1, len(packet_indices) + 1)
    return np.insert(packet_indices, np.maximum.accumulate(frame_counts)[lost_indices], lost_indices)


def _assign_timestamps(timestamps: Ticks, packet_indices: Indices, header: StreamHeader) -> Ticks:
    """Return each frame's timestamp: its own packet's, unless the muxer assigned them in decode order."""
    own_timestamps = timestamps[packet_indices]
    in_decode_order = timestamps[np.sort(packet_indices)]
    if header.format_name == "avi":  # A frame is shown when the decoder outputs it, `reorder_depth` packets later.
        delay = min(header.reorder_depth, len(packet_indices))
        return np.concatenate([in_decode_order[delay:], np.full(delay, np.nan)])
    if np.count_nonzero(np.diff(in_decode_order) < 0) < np.count_nonzero(np.diff(own_timestamps) < 0):
        return in_decode_order
    return own_timestamps


def _correct_program_stream_intervals(intervals: Ticks, durations: NDArray[np.int64], header: StreamHeader) -> Ticks:
    """Use the frames' durations, and the timestamps only for the length of a pause."""
    return np.where(find_pauses(intervals, header.time_base) | (durations <= 0), intervals, durations)


def _snap_to_frame_interval(ticks: Ticks, frame_interval: float) -> Ticks:
    """Remove the rounding errors that a repair adds up, if the rate is constant but for them."""
    snapped_ticks = np.rint(ticks / frame_interval) * frame_interval
    is_constant_rate = np.abs(snapped_ticks - ticks).max() <= min(2, frame_interval / 8)
    return snapped_ticks if is_constant_rate and np.all(np.diff(snapped_ticks) > 0) else ticks


def _find_last_frame_before_truncation(intervals: Ticks, frame_interval: float, header: StreamHeader) -> int:
    """The last frames of a truncated file may be displayed after B-frames that are missing."""
    first_reordered_index = max(0, len(intervals) - header.reorder_depth)
    if header.format_name in FORMATS_WITHOUT_PTS:  # A missing frame leaves no gap in the timestamps.
        return first_reordered_index
    gap_indices = np.flatnonzero(intervals[first_reordered_index:] > 1.5 * frame_interval)
    return first_reordered_index + int(gap_indices[0]) if len(gap_indices) else len(intervals)


def _build_keyframe_table(packets: PacketTable, packet_indices: Indices, flag: int) -> KeyframeTable:
    frame_count = len(packet_indices)
    frame_indices = np.full(len(packets), frame_count, np.int32)
    frame_indices[packet_indices] = np.arange(frame_count)
    # A keyframe that an edit list discards has no frame. It is the start for the first later frame that is displayed.
    trailing_indices = np.where(packets.has_flag(PacketFlag.LEADING), frame_count, frame_indices)
    next_frame_indices = np.minimum.accumulate(trailing_indices[::-1])[::-1]
    frame_indices = np.where(frame_indices < frame_count, frame_indices, next_frame_indices)

    keyframe_indices = np.flatnonzero(packets.has_flag(flag)).astype(np.int32)
    first_frame_indices = np.maximum.accumulate(frame_indices[keyframe_indices])
    return KeyframeTable(np.insert(keyframe_indices, 0, 0), np.insert(first_frame_indices, 0, 0))
