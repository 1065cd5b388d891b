"""Read the packets of a video's main stream, starting from any packet index."""

import itertools
from collections.abc import Callable, Iterator
from typing import BinaryIO

import av

from vidprep.errors import DecodeError
from vidprep.media.container import STREAMING_FORMATS, open_container, read_stream_header, select_main_stream
from vidprep.media.packet_table import NO_POSITION, NO_TIMESTAMP, PacketTable

type Packet = av.Packet[av.VideoStream]

# A short clip's packets stay in memory after the first pass, so that it is read and parsed only once.
_MAX_CACHED_BYTES = 8 << 20
_MAX_CACHED_PACKETS = 2048
# A packet that is at most this far ahead is reached by reading, without a seek.
_MAX_SKIPPED_PACKETS = 16
# Most demuxers resynchronise after an error. One that fails this many times in a row has stopped.
_MAX_CONSECUTIVE_ERRORS = 100


class Demuxer:
    """Gives each packet the same index whether it is reached by seeking or by reading from the start.

    The container's own seeking is only a shortcut. It counts if it arrives at the packet that the `PacketTable`
    describes. Otherwise the file is read from the start, which is slower but still decodes nothing.
    """

    def __init__(self, file: BinaryIO, heartbeat: Callable[[], object]) -> None:
        self.file = file
        # The indices of the packets that follow a read error.
        self.error_indices: set[int] = set()
        self._heartbeat = heartbeat
        self._cached_packets: list[Packet] | None = None
        self._can_seek = True
        self._is_codec_context_used = False
        self._open()
        self.header = read_stream_header(self.stream)

    def close(self) -> None:
        self._container.close()

    def create_codec_context(self) -> av.VideoCodecContext:
        """Return an unopened decoder with the stream's parameters. PyAV makes one each time the file is opened."""
        if self._is_codec_context_used:
            self._reopen()
        self._is_codec_context_used = True
        return self.stream.codec_context

    def scan_packets(self) -> Iterator[Packet]:
        """Read every packet."""
        if self._next_index > 0:
            self._reopen()
        cache: list[Packet] | None = []
        cached_bytes = 0
        while (packet := self._read_packet()) is not None:
            if cache is not None:
                cache.append(packet)
                cached_bytes += packet.size
                if cached_bytes > _MAX_CACHED_BYTES or len(cache) > _MAX_CACHED_PACKETS:
                    cache = None
            yield packet
        self._cached_packets = cache

    def read_packets(self, table: PacketTable, start: int, stop: int) -> Iterator[tuple[int, Packet]]:
        """Read the packets from index `start` up to `stop`, with their indices. This may flush the decoder."""
        if self._cached_packets is not None:
            for packet_index in range(start, stop):
                self._heartbeat()
                yield packet_index, self._cached_packets[packet_index]
            return
        self._move_to_packet(table, start)
        for packet_index in range(start, stop):
            packet = self._read_packet()
            if packet is None or packet.size != table.sizes[packet_index]:
                raise DecodeError(f"packet {packet_index} differs from the frame index; the file may have changed")
            yield packet_index, packet

    def _open(self) -> None:
        self._container = open_container(self.file)
        try:
            self.stream = select_main_stream(self._container)
        except BaseException:
            self._container.close()
            raise
        self._is_codec_context_used = False
        self._packets = self._demux()
        self._next_index = 0

    def _reopen(self) -> None:
        self._container.close()
        self._open()

    def _demux(self) -> Iterator[Packet]:
        error_count = 0
        while error_count < _MAX_CONSECUTIVE_ERRORS:
            try:
                for packet in self._container.demux(self.stream):
                    self._heartbeat()
                    if packet.size:
                        error_count = 0
                        yield packet
                return
            except av.FFmpegError:
                error_count += 1
                self.error_indices.add(self._next_index)

    def _read_packet(self) -> Packet | None:
        packet = next(self._packets, None)
        if packet is not None:
            self._next_index += 1
        return packet

    def _move_to_packet(self, table: PacketTable, packet_index: int) -> None:
        is_close_ahead = 0 <= packet_index - self._next_index <= _MAX_SKIPPED_PACKETS
        if not is_close_ahead and self._can_seek:
            self._can_seek = self._seek_to_packet(table, packet_index)
            if not self._can_seek:
                self._reopen()
        if self._next_index > packet_index:
            self._reopen()
        while self._next_index < packet_index and self._read_packet() is not None:
            pass

    def _seek_to_packet(self, table: PacketTable, packet_index: int) -> bool:
        """Seek to this packet or to one shortly before it. On failure the read position is undefined."""
        target_index = _find_identifiable_packet(table, packet_index)
        if self.header.format_name in STREAMING_FORMATS:
            # Starting a packet early lets FFmpeg's parser find the boundary between the two.
            earlier_index = _find_identifiable_packet(table, target_index - 1)
            offsets = [int(table.positions[earlier_index]) if earlier_index > 0 else 0]
        elif table.pts[target_index] != NO_TIMESTAMP:
            # Some containers are indexed by decode timestamp, so the second attempt starts a second earlier.
            pts = int(table.pts[target_index])
            offsets = [pts, pts - int(1 / self.header.time_base)]
        else:
            offsets = []
        return any(self._seek_and_find_packet(offset, table, target_index) for offset in offsets)

    def _seek_and_find_packet(self, offset: int, table: PacketTable, target_index: int) -> bool:
        is_byte_offset = self.header.format_name in STREAMING_FORMATS
        try:
            self._container.seek(offset, stream=self.stream, unsupported_byte_offset=is_byte_offset)
        except (av.FFmpegError, OverflowError):
            return False
        target_position = table.positions[target_index]
        packets = self._demux()
        for packet in packets:
            if packet.pos is None or packet.pos < target_position:
                continue
            # An edit list can play one sample twice, at different times.
            has_same_time = self.header.format_name != "mov" or packet.pts == table.pts[target_index]
            if packet.pos != target_position or packet.size != table.sizes[target_index] or not has_same_time:
                return False
            self._packets = itertools.chain([packet], packets)
            self._next_index = target_index
            return True
        return False


def _find_identifiable_packet(table: PacketTable, packet_index: int) -> int:
    """Return the last index up to `packet_index` of a packet that has a byte position of its own, or else 0."""
    positions = table.positions
    while packet_index > 0 and positions[packet_index] in (NO_POSITION, positions[packet_index - 1]):
        packet_index -= 1
    return max(packet_index, 0)
