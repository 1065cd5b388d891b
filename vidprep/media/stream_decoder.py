"""Decode a stream as it arrives, by the rules that `VideoDecoder` applies to a file, but with no index."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from vidprep.media.container import StreamHeader
from vidprep.media.frame_rate import get_stated_rate, measure_frame_rate
from vidprep.media.indexing import FORMATS_WITHOUT_PTS
from vidprep.media.motion_jpeg import JpegStream, is_standard_jpeg
from vidprep.media.packet_decoder import OutputFrame, PacketDecoder
from vidprep.media.packet_queue import Connection, Disconnection, ReceivedPacket
from vidprep.media.packet_scan import create_inspector
from vidprep.media.packet_table import PacketFlag
from vidprep.media.picture import Picture
from vidprep.media.timestamps import MIN_PAUSE_FACTOR, MIN_PAUSE_SECONDS

type InterruptionCause = Literal["damaged", "disconnected", "overloaded", "paused"]

# The number of recent intervals from which the frame rate is measured.
_RATE_INTERVAL_COUNT = 64
# A packet whose frame has not been output this many packets later has none.
_MAX_OUTPUT_DELAY = 32
# A timestamp that steps back by less than this is jitter. A larger step is a new clock.
_MAX_JITTER_SECONDS = 1


class StreamFrame(NamedTuple):
    # Seconds from the stream's first frame. They strictly increase, also across connections.
    timestamp: Fraction
    picture: Picture
    source_packet: ReceivedPacket


class Interruption(NamedTuple):
    """Frames are missing between the previous frame and the next."""

    cause: InterruptionCause
    message: str = ""


class _DecodedFrame(NamedTuple):
    picture: Picture
    source_packet: ReceivedPacket
    pts: int | None


class StreamDecoder:
    """Turns the items of a `StreamReceiver` into intact, timestamped frames, and the interruptions between them."""

    def __init__(self) -> None:
        self._clock = _StreamClock()

    def measure_frame_rate(self) -> Fraction:
        """The rate of the latest frames."""
        return self._clock.measure_frame_rate()

    def decode_packets(self, items: Iterator[ReceivedPacket | Disconnection]) -> Iterator[StreamFrame | Interruption]:
        for result in self._decode_connections(items):
            if isinstance(result, Interruption):
                yield result
                continue
            timestamp, follows_pause = self._clock.add_frame(result)
            if follows_pause and result.source_packet.connection.is_live:
                yield Interruption("paused")
            yield StreamFrame(timestamp, result.picture, result.source_packet)

    def _decode_connections(
        self, items: Iterator[ReceivedPacket | Disconnection]
    ) -> Iterator[_DecodedFrame | Interruption]:
        decoder = None
        for item in items:
            if isinstance(item, Disconnection):
                if decoder:
                    yield from decoder.finish()
                decoder = None
                yield Interruption("disconnected", item.message)
                continue
            if decoder is None or decoder.connection is not item.connection:
                if decoder:  # The queue has discarded the `Disconnection` with the packets around it.
                    yield Interruption("overloaded")
                decoder = _ConnectionDecoder(item.connection)
            yield from decoder.decode_packet(item)
        if decoder:
            yield from decoder.finish()


class _ConnectionDecoder:
    """Starts at a keyframe, and again after any corruption or lost packet, so that no concealed frame is output."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._inspector = create_inspector(connection.codec_context)
        self._flags: dict[int, int] = {}
        self._decoder = PacketDecoder(connection.header, connection.codec_context, self._flags)
        self._jpeg_stream: JpegStream | None = None
        self._next_packet_index = 0
        self._needs_keyframe = True
        self._keyframe_pts: int | None = None
        # The packets whose frames have not been output, each with its timestamp, by packet index.
        self._pending_packets: dict[int, tuple[ReceivedPacket, int | None]] = {}
        # A B-frame is output before the frame that it refers to, and an error in that frame is visible only on output.
        self._unconfirmed_frames: deque[_DecodedFrame] = deque()

    def decode_packet(self, received: ReceivedPacket) -> Iterator[_DecodedFrame | Interruption]:
        packet = received.packet
        if received.packet_index != self._next_packet_index:
            yield self._restart("overloaded")
        self._next_packet_index = received.packet_index + 1
        data = bytes(packet)
        flags = self._inspector.compute_flags(data, packet.is_keyframe)
        if packet.is_corrupt or flags & PacketFlag.CORRUPT:
            if not self._needs_keyframe:
                yield self._restart("damaged")
            return
        pts = packet.pts
        if self._needs_keyframe:
            if not (packet.is_keyframe or flags & PacketFlag.KEYFRAME):
                return
            self._needs_keyframe = False
            self._keyframe_pts = pts
        elif self._is_leading(pts):
            return
        if self._jpeg_stream:
            yield _DecodedFrame(self._jpeg_stream.create_picture(data), received, pts)
            return
        self._flags[received.packet_index] = flags
        self._pending_packets[received.packet_index] = received, pts
        outputs, error = self._decoder.decode_packet(received.packet_index, packet)
        # A packet without a frame, such as one with only headers, may be rejected harmlessly.
        if error and not flags & (PacketFlag.UNKNOWN_OUTPUT | PacketFlag.NO_OUTPUT):
            yield self._restart("damaged")
        elif outputs and self._can_store_as_jpeg(data, outputs[0]):
            self._jpeg_stream = JpegStream(self.connection.header, data)
            self._pending_packets.clear()
            yield _DecodedFrame(self._jpeg_stream.create_picture(data), received, pts)
        else:
            yield from self._add_outputs(outputs)
            self._forget_packets_before(received.packet_index - _MAX_OUTPUT_DELAY)

    def finish(self) -> Iterator[_DecodedFrame | Interruption]:
        yield from self._add_outputs(self._decoder.drain())
        yield from self._unconfirmed_frames

    def _is_leading(self, pts: int | None) -> bool:
        """Whether a packet is displayed before the keyframe at which decoding started, and so lacks a reference."""
        if pts is not None and self._keyframe_pts is not None and pts < self._keyframe_pts:
            return (self._keyframe_pts - pts) * self.connection.header.time_base < _MAX_JITTER_SECONDS
        self._keyframe_pts = None
        return False

    def _can_store_as_jpeg(self, data: bytes, output: OutputFrame) -> bool:
        header = self.connection.header
        return header.codec_name == "mjpeg" and not header.crop and is_standard_jpeg(data, output.frame)

    def _add_outputs(self, outputs: list[OutputFrame]) -> Iterator[_DecodedFrame | Interruption]:
        for output in outputs:
            if output.frame.is_corrupt:
                yield self._restart("damaged")
                return
            if output.packet_index not in self._pending_packets:
                continue
            picture = self._decoder.create_picture(output)
            received, pts = self._pending_packets.pop(output.packet_index)
            del self._flags[output.packet_index]
            if not received.packet.is_discard:
                self._unconfirmed_frames.append(_DecodedFrame(picture, received, pts))
        first_pending_index = next(iter(self._pending_packets), self._next_packet_index)
        frames = self._unconfirmed_frames
        while frames and frames[0].source_packet.packet_index < first_pending_index:
            yield frames.popleft()

    def _forget_packets_before(self, packet_index: int) -> None:
        for stale_index in [index for index in self._pending_packets if index < packet_index]:
            del self._pending_packets[stale_index]
            del self._flags[stale_index]

    def _restart(self, cause: InterruptionCause) -> Interruption:
        self._decoder.drain()
        self._pending_packets.clear()
        self._flags.clear()
        self._unconfirmed_frames.clear()
        self._needs_keyframe = True
        return Interruption(cause)


class _StreamClock:
    """Gives frames strictly increasing times. The time between two connections is measured by the wall clock."""

    def __init__(self) -> None:
        self._previous_packet: ReceivedPacket | None = None
        self._timestamp = Fraction(0)
        # A frame's time minus its own timestamp, in seconds.
        self._offset: Fraction | None = None
        self._intervals: deque[float] = deque(maxlen=_RATE_INTERVAL_COUNT)

    def measure_frame_rate(self) -> Fraction:
        header = self._get_header()
        return measure_frame_rate(np.array(self._intervals) / float(header.time_base), header)

    def add_frame(self, frame: _DecodedFrame) -> tuple[Fraction, bool]:
        """Return the frame's time, and whether it ends a pause."""
        previous_packet = self._previous_packet
        self._previous_packet = packet = frame.source_packet
        own_time = self._get_own_time(frame)
        follows_pause = False
        if previous_packet is None or previous_packet.connection is not packet.connection:
            self._intervals.clear()
            if previous_packet:
                outage_seconds = _round_to_milliseconds(packet.arrival_time - previous_packet.arrival_time)
                self._timestamp += outage_seconds + 1 / get_stated_rate(previous_packet.connection.header)
            self._offset = None
        else:
            interval = self._compute_interval(own_time, previous_packet.packet.duration)
            follows_pause = self._is_pause(float(interval))
            self._intervals.append(float(interval))
            self._timestamp += interval
        if own_time is not None and self._offset is None:
            self._offset = self._timestamp - own_time
        return self._timestamp, follows_pause

    def _get_header(self) -> StreamHeader:
        assert self._previous_packet
        return self._previous_packet.connection.header

    def _get_own_time(self, frame: _DecodedFrame) -> Fraction | None:
        header = self._get_header()
        if header.format_name == "mpjpeg" and frame.source_packet.connection.is_live:  # It has no timestamps.
            return _round_to_milliseconds(frame.source_packet.arrival_time)
        if frame.pts is None or (header.format_name in FORMATS_WITHOUT_PTS and header.reorder_depth):
            return None
        return frame.pts * header.time_base

    def _compute_interval(self, own_time: Fraction | None, previous_duration_ticks: int | None) -> Fraction:
        if own_time is None or self._offset is None:
            if previous_duration_ticks and previous_duration_ticks > 0:
                return previous_duration_ticks * self._get_header().time_base
            return 1 / self.measure_frame_rate()
        interval = own_time + self._offset - self._timestamp
        if interval > 0:
            return interval
        if interval > -_MAX_JITTER_SECONDS:  # Half an interval lets the stream's clock catch up.
            return 1 / (2 * get_stated_rate(self._get_header()))
        self._offset = None
        return 1 / self.measure_frame_rate()

    def _is_pause(self, interval_seconds: float) -> bool:
        if interval_seconds < MIN_PAUSE_SECONDS:
            return False
        usual_seconds = float(1 / self.measure_frame_rate())
        return interval_seconds >= max(usual_seconds + MIN_PAUSE_SECONDS, MIN_PAUSE_FACTOR * usual_seconds)


def _round_to_milliseconds(seconds: float) -> Fraction:
    return Fraction(round(seconds * 1000), 1000)
