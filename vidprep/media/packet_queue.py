"""The bounded queue between the thread that receives a stream's packets and the thread that decodes them."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import av

from vidprep.media.container import StreamHeader
from vidprep.media.demuxer import Packet

_MAX_QUEUED_BYTES = 64 * 2**20
# An estimate of the objects around a packet's data, which also limits the number of tiny packets.
_PACKET_OVERHEAD_BYTES = 1024
# A consumer that lags this much more than the maximum latency cannot even decode in real time.
_MAX_EXTRA_BACKLOG_SECONDS = 10
# A pipe that delivers video this many times as fast as it plays carries a recording.
_MIN_RECORDING_SPEED = 1.5


@dataclass(frozen=True, eq=False)
class Connection:
    """One opening of a source. Each has its own codec parameters and its own clock."""

    header: StreamHeader
    codec_context: av.VideoCodecContext
    # None for a pipe, which is live unless it delivers faster than real time.
    is_live: bool | None


class ReceivedPacket(NamedTuple):
    connection: Connection
    # Consecutive within a connection, so that the consumer notices discarded packets.
    packet_index: int
    packet: Packet
    # An approximate position in the video, in seconds.
    media_seconds: float
    # By `time.monotonic`.
    arrival_time: float


class Disconnection(NamedTuple):
    message: str


class PacketQueue:
    """When it is full, a live source's packets are discarded, and a recording's producer waits."""

    def __init__(self, max_latency_seconds: float) -> None:
        self._max_latency_seconds = max_latency_seconds
        self._condition = threading.Condition()
        self._items: deque[ReceivedPacket | Disconnection] = deque()
        self._queued_bytes = 0
        self._newest_packet: ReceivedPacket | None = None
        self._consumed_item: ReceivedPacket | Disconnection | None = None
        self._is_lossless = math.isinf(max_latency_seconds)
        self._is_closed = False

    def put(self, item: ReceivedPacket | Disconnection) -> None:
        with self._condition:
            if isinstance(item, ReceivedPacket):
                self._newest_packet = item
                self._limit_backlog()
            self._items.append(item)
            self._queued_bytes += _count_bytes(item)
            self._condition.notify_all()

    def get(self) -> ReceivedPacket | Disconnection | None:
        """Wait for the next item. Return None once the queue is closed and empty."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._is_closed)
            if not self._items:
                return None
            item = self._consumed_item = self._items.popleft()
            self._queued_bytes -= _count_bytes(item)
            self._condition.notify_all()
            return item

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def is_consumer_late(self) -> bool:
        """Whether a live source delivered the packet that `get` last returned more than the maximum latency ago."""
        with self._condition:
            item = self._consumed_item
            if not isinstance(item, ReceivedPacket):
                return False
            return time.monotonic() - item.arrival_time > self._max_latency_seconds and self._is_live_since(item)

    def _is_live_since(self, packet: ReceivedPacket) -> bool:
        if self._is_lossless:
            return False
        if packet.connection.is_live is not None:
            return packet.connection.is_live
        newest = self._newest_packet or packet
        media_seconds = newest.media_seconds - packet.media_seconds
        elapsed_seconds = newest.arrival_time - packet.arrival_time
        return not self._is_closed and media_seconds < _MIN_RECORDING_SPEED * elapsed_seconds

    def _limit_backlog(self) -> None:
        oldest = next((item for item in self._items if isinstance(item, ReceivedPacket)), None)
        if oldest is None:
            return
        is_full = self._queued_bytes > _MAX_QUEUED_BYTES
        is_stale = time.monotonic() - oldest.arrival_time > self._max_latency_seconds + _MAX_EXTRA_BACKLOG_SECONDS
        if (is_full or is_stale) and self._is_live_since(oldest):
            self._items.clear()
            self._queued_bytes = 0
        elif is_full:
            # From now on the arrival times show the consumer's speed, and no longer the source's.
            self._is_lossless = True
            self._condition.wait_for(lambda: self._queued_bytes <= _MAX_QUEUED_BYTES or self._is_closed)


def _count_bytes(item: ReceivedPacket | Disconnection) -> int:
    return item.packet.size + _PACKET_OVERHEAD_BYTES if isinstance(item, ReceivedPacket) else 0
