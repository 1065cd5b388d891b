"""Decide which decoded frames are intact.

A decoder flags only the frame in which it finds an error, yet every frame that refers to that one is wrong too.
So corruption runs from a bad packet to the next keyframe, in decode order. A disposable frame affects only itself.
"""

import bisect
from collections.abc import Iterator

import numpy as np

from vidprep.media.index import FrameIndex, Indices
from vidprep.media.packet_table import PacketFlag
from vidprep.media.picture import Picture

NO_FRAME = -1
# How long to wait for a frame that has no index, in packets. It may never be output.
_MAX_OUTPUT_DELAY = 64


def map_packets_to_frames(index: FrameIndex) -> Indices:
    """Return the index of each packet's frame, or NO_FRAME."""
    frame_indices = np.full(len(index.packets), NO_FRAME, np.int32)
    frame_indices[index.frame_packet_indices] = np.arange(len(index))
    return frame_indices


class CorruptionFilter:
    """Holds the selected frames of one contiguous run of packets until it is known whether they are intact.

    A B-frame is output before the frame that it refers to, and an error in that frame is visible only on output.
    So a frame is released only after the frames of all earlier packets have been output.
    """

    def __init__(self, index: FrameIndex, packet_frame_indices: Indices, selection: Indices) -> None:
        self._index = index
        self._packet_frame_indices = packet_frame_indices
        self._selection = selection
        self._released_count = 0
        self._is_selected = np.zeros(selection[-1] - selection[0] + 1, np.bool_)
        self._is_selected[selection - selection[0]] = True
        self._last_packet_index = -1
        # The frame index of each packet that was sent and has not been output, in decode order.
        self._pending_packets: dict[int, int] = {}
        self._pictures: dict[int, Picture] = {}
        self._corrupt_references: list[int] = []

    def needs_packet(self, packet_index: int) -> bool:
        """Whether the packet's frame is selected, or another frame may refer to it."""
        if not self._index.packets.flags[packet_index] & PacketFlag.DISPOSABLE:
            return True
        return self._is_frame_selected(int(self._packet_frame_indices[packet_index]))

    def add_packet(self, packet_index: int, *, has_failed: bool) -> None:
        """Record that a packet was sent to the decoder."""
        self._last_packet_index = packet_index
        flags = int(self._index.packets.flags[packet_index])
        frame_index = int(self._packet_frame_indices[packet_index])
        if has_failed or flags & PacketFlag.CORRUPT:
            self._mark_corrupt(packet_index)
        elif frame_index != NO_FRAME or (flags & PacketFlag.DISCARDED and not flags & PacketFlag.LEADING):
            self._pending_packets[packet_index] = frame_index

    def add_picture(self, packet_index: int, picture: Picture, *, is_corrupt: bool) -> None:
        """Record that the decoder output a packet's frame."""
        frame_index = self._pending_packets.pop(packet_index, NO_FRAME)
        if is_corrupt:
            self._mark_corrupt(packet_index)
        elif self._is_frame_selected(frame_index):
            self._pictures[frame_index] = picture
        for other_packet_index, other_frame_index in list(self._pending_packets.items()):
            if NO_FRAME < other_frame_index < frame_index:  # Output is in display order, so it was dropped.
                del self._pending_packets[other_packet_index]
                self._mark_corrupt(other_packet_index)
            elif other_frame_index == NO_FRAME and other_packet_index < packet_index - _MAX_OUTPUT_DELAY:
                del self._pending_packets[other_packet_index]

    def finish(self) -> None:
        """Record that the decoder has been drained."""
        for packet_index, frame_index in self._pending_packets.items():
            if frame_index != NO_FRAME:
                self._mark_corrupt(packet_index)
        self._pending_packets.clear()

    def release_frames(self) -> Iterator[tuple[int, Picture | None]]:
        """Give the index and picture of each further selected frame whose state is known. A corrupt one has None."""
        first_unresolved_index = next(iter(self._pending_packets), self._last_packet_index + 1)
        while self._released_count < len(self._selection):
            frame_index = int(self._selection[self._released_count])
            packet_index = int(self._index.frame_packet_indices[frame_index])
            if packet_index >= first_unresolved_index:
                return
            self._released_count += 1
            picture = self._pictures.pop(frame_index, None)
            yield frame_index, None if self._has_corrupt_reference(frame_index, packet_index) else picture

    def _is_frame_selected(self, frame_index: int) -> bool:
        offset = frame_index - int(self._selection[0])
        return 0 <= offset < len(self._is_selected) and bool(self._is_selected[offset])

    def _mark_corrupt(self, packet_index: int) -> None:
        if not self._index.packets.flags[packet_index] & PacketFlag.DISPOSABLE:
            bisect.insort(self._corrupt_references, packet_index)

    def _has_corrupt_reference(self, frame_index: int, packet_index: int) -> bool:
        if not self._corrupt_references:
            return False
        keyframe_packet_index = int(self._index.keyframes.find_packets(np.array([frame_index], np.int32))[0])
        keyframe_index = max(0, self._packet_frame_indices[keyframe_packet_index])
        start = bisect.bisect_left(self._corrupt_references, keyframe_packet_index)
        stop = bisect.bisect_right(self._corrupt_references, packet_index)
        for offset in range(start, stop):
            reference_index = self._corrupt_references[offset]
            # Frames from a keyframe on do not refer to its leading frames, which always fail after a seek.
            is_leading = self._index.packets.flags[reference_index] & PacketFlag.LEADING
            if not is_leading or self._packet_frame_indices[reference_index] >= keyframe_index:
                return True
        return False
