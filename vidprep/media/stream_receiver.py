"""Receive the packets of a URL or of standard input in a thread, and reconnect to a live source that is lost."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator

import av
import av.logging

from vidprep.errors import DecodeError, NetworkError, ResourceError, UsageError, VidprepError, is_resource_error
from vidprep.media.container import ALLOWED_FORMATS, DECODER_LIMITS, SKIP_PIXELS, read_stream_header, select_main_stream
from vidprep.media.frame_rate import get_stated_rate
from vidprep.media.packet_queue import Connection, Disconnection, PacketQueue, ReceivedPacket
from vidprep.media.stream_urls import STANDARD_INPUT, redact_url

# The wait before each attempt to reconnect. The last one repeats.
BACKOFF_SECONDS = (0.5, 1, 2, 4, 8)
_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 1
# A recording whose packets end this long before its stated duration is truncated.
_MAX_MISSING_SECONDS = 1
_URL_OPTIONS = {
    "format_whitelist": f"{ALLOWED_FORMATS},rtsp,hls,mpjpeg,live_flv,aac",
    # Without `file`, a playlist from a server cannot name a local file.
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,rtmp,rtmps,crypto",
    # In microseconds. The default of 5 s would delay the first window.
    "analyzeduration": "1000000",
}
# Over UDP, every lost packet would corrupt the frames up to the next keyframe.
_RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}


class StreamReceiver:
    """Fills a `PacketQueue`. Its errors never contain the URL, nor chain to FFmpeg's errors, which do.

    Args:
        source: A valid URL, or `-` for standard input.
        max_latency_seconds: The age from which a live source's packet is overdue.
        reconnect_seconds: How long to retry a lost connection.
    """

    def __init__(self, source: str, *, max_latency_seconds: float, reconnect_seconds: float) -> None:
        self._source = source
        self._name = "standard input" if source == STANDARD_INPUT else redact_url(source)
        if source == STANDARD_INPUT and (sys.stdin is None or os.isatty(sys.stdin.fileno())):
            raise UsageError("The source is -, but no video is piped to standard input. Pipe one, or name a file.")
        self._reconnect_seconds = reconnect_seconds
        self._queue = PacketQueue(max_latency_seconds)
        self.is_consumer_late = self._queue.is_consumer_late
        self._is_live_url = False
        self._last_arrival_time = -math.inf
        self._error: Exception | None = None
        self._stop_event = threading.Event()
        # A daemon, because a read from a pipe cannot be interrupted.
        self._thread = threading.Thread(target=self._run, name="vidprep-stream", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        self._queue.close()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def iterate_packets(self) -> Iterator[ReceivedPacket | Disconnection]:
        """Yield until the source ends. Then call `raise_if_failed`."""
        while (item := self._queue.get()) is not None:
            yield item

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _run(self) -> None:
        try:
            # FFmpeg's messages can quote the URL. If the program has enabled them, this thread's are discarded.
            with av.logging.Capture(local=True) as self._ffmpeg_messages:
                self._receive_with_retries()
        except Exception as error:
            self._error = error
        finally:
            self._queue.close()

    def _receive_with_retries(self) -> None:
        error = self._receive_connection()
        while self._is_live_url and not self._stop_event.is_set():
            self._queue.put(Disconnection(str(error or f"{self._name} ended")))
            error = self._reconnect()
        if error:
            raise error

    def _reconnect(self) -> VidprepError | None:
        """Retry until a connection delivers a packet, and return the error that eventually ends that connection."""
        loss_time = time.monotonic()
        deadline = loss_time + self._reconnect_seconds
        attempt_index = 0
        error = None
        while self._last_arrival_time <= loss_time:
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise NetworkError(
                    f"{self._name} was lost, and did not return within {self._reconnect_seconds:g} s. "
                    "Check the camera and the network, or raise --reconnect."
                )
            backoff_seconds = BACKOFF_SECONDS[min(attempt_index, len(BACKOFF_SECONDS) - 1)]
            if self._stop_event.wait(min(backoff_seconds, remaining_seconds)):
                return None
            error = self._receive_connection()
            attempt_index += 1
        return error

    def _receive_connection(self) -> VidprepError | None:
        """Return the error, if any, as a new exception that has no context."""
        try:
            with self._open_container() as container:
                self._receive_packets(container)
        except av.FFmpegError as error:
            return self._translate_error(error)
        except DecodeError as error:
            return DecodeError(f"Cannot read {self._name}: {error}. Check that it plays.")
        finally:
            self._ffmpeg_messages.clear()
        return None

    def _translate_error(self, error: av.FFmpegError) -> VidprepError:
        if is_resource_error(OSError(error.errno, error.strerror)):
            return ResourceError(f"Cannot read {self._name}: {error.strerror}. Fix that, then run the command again.")
        if self._source == STANDARD_INPUT or isinstance(error, av.error.InvalidDataError):
            return DecodeError(
                f"Cannot read {self._name}: not a video that can be streamed ({error.strerror}). "
                "Use a format such as MPEG-TS or Matroska, or save it as a file."
            )
        cause = f"no data for {_TIMEOUT_SECONDS} s" if isinstance(error, av.error.ExitError) else error.strerror
        return NetworkError(f"Cannot read {self._name}: {cause}. Check the address, the credentials and the network.")

    def _open_container(self) -> av.container.InputContainer:
        probe_options = DECODER_LIMITS | SKIP_PIXELS
        if self._source == STANDARD_INPUT:
            options = {"format_whitelist": ALLOWED_FORMATS, "protocol_whitelist": "fd", "fd": str(sys.stdin.fileno())}
            return av.open("fd:", "r", options=probe_options, container_options=options)
        scheme, separator, remainder = self._source.partition(":")
        url = scheme.lower() + separator + remainder
        options = _URL_OPTIONS | _RTSP_OPTIONS if url.startswith("rtsp") else _URL_OPTIONS
        return av.open(url, "r", options=probe_options, container_options=options, timeout=_TIMEOUT_SECONDS)

    def _receive_packets(self, container: av.container.InputContainer) -> None:
        stream = select_main_stream(container)
        header = read_stream_header(stream)
        is_live = None
        if self._source != STANDARD_INPUT:
            # The size of an HLS stream is that of its playlist.
            has_size = header.format_name != "hls" and (container.size or 0) > 0
            self._is_live_url = self._is_live_url or not (container.duration or has_size)
            is_live = self._is_live_url
        connection = Connection(header, stream.codec_context, is_live)
        tick_seconds = float(header.time_base)
        stated_interval_seconds = float(1 / get_stated_rate(header))
        media_seconds = 0.0
        previous_dts = None
        packets = (packet for packet in container.demux(stream) if packet.size)
        for packet_index, packet in enumerate(packets):
            if self._stop_event.is_set():
                return
            if packet.dts is not None and previous_dts is not None and packet.dts > previous_dts:
                media_seconds += (packet.dts - previous_dts) * tick_seconds
            else:
                media_seconds += (packet.duration or 0) * tick_seconds or stated_interval_seconds
            previous_dts = packet.dts
            self._last_arrival_time = time.monotonic()
            self._queue.put(ReceivedPacket(connection, packet_index, packet, media_seconds, self._last_arrival_time))
            self._ffmpeg_messages.clear()
        stated_seconds = (stream.duration or 0) * tick_seconds
        if header.format_name == "mov" and media_seconds < stated_seconds - _MAX_MISSING_SECONDS:
            raise DecodeError(
                f"only {media_seconds:.1f} s of {stated_seconds:.1f} s arrived, because it is cut short, or is an MP4 "
                "whose index comes last, which must be read as a file"
            )
