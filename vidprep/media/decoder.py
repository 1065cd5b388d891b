"""`VideoDecoder`: decode any selection of a video's frames, with the same pixels as decoding from the start."""

import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from vidprep.errors import DecodeError, UsageError
from vidprep.media.container import STREAMING_FORMATS, NotVideoError, translate_ffmpeg_errors
from vidprep.media.corruption import CorruptionFilter, map_packets_to_frames
from vidprep.media.demuxer import Demuxer
from vidprep.media.external_decoders import decode_externally
from vidprep.media.geometry import SIZE_LIMIT_MESSAGE
from vidprep.media.index import FrameIndex, Indices
from vidprep.media.indexing import build_index, measure_packet_rate
from vidprep.media.motion_jpeg import JpegStream, is_standard_jpeg
from vidprep.media.packet_decoder import OutputFrame, PacketDecoder
from vidprep.media.packet_scan import PacketScan, scan_packets
from vidprep.media.packet_table import PacketFlag, PacketTable
from vidprep.media.picture import Picture
from vidprep.media.truncation import format_truncation_message, read_stated_size

_PRECEDES_FIRST_KEYFRAME = PacketFlag.DISCARDED | PacketFlag.LEADING


class VideoDecoder:
    """Decodes the main video stream of a file. It is a context manager, and supports one iteration at a time.

    Example:
        with VideoDecoder("gate.mp4") as decoder:
            frame_indices = decoder.index.select_frames(Span(60, 65), fps=5)
            for frame_index, picture in decoder.decode_frames(frame_indices):
                ...

    Args:
        source: A path, or a seekable binary file object, which is left open.
        index: The `index` of an earlier decoder of the same bytes. Without it, the whole file is read to build one.
        backend: "av", or "decord" or "ffmpeg" to take the pixels from that library. Those need a path and never seek.
        heartbeat: Called for every packet, so that a caller can tell a slow decoder from one that hangs.

    Raises:
        NotVideoError: The file is not a video.
        DecodeError: The video cannot be decoded.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | BinaryIO,
        index: FrameIndex | None = None,
        *,
        backend: str = "av",
        heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        self._index = index
        self._backend = backend
        self._heartbeat = heartbeat
        self._path: Path | None = None
        self._decoder: PacketDecoder | None = None
        # The index after the last packet that `_decoder` has received.
        self._decoder_position = 0
        self._rejected_packet_indices: set[int] = set()
        with ExitStack() as resources:
            if isinstance(source, str | os.PathLike):
                self._path = Path(source)
                source = resources.enter_context(self._path.open("rb"))
            elif backend != "av":
                raise UsageError(f"backend={backend!r} needs a path as its source, got a file object.")
            self._demuxer = resources.enter_context(closing(_open_demuxer(source, heartbeat)))
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    @property
    def index(self) -> FrameIndex:
        """The video's frame index, which is built on first use."""
        if self._index is None:
            first_output, _ = self._decode_first_frame()
            self._index = build_index(self._demuxer, self._scan, first_output.packet_index, self._heartbeat)
        return self._index

    @property
    def frame_rate(self) -> Fraction:
        """The same as `index.frame_rate`, but it rarely needs the index, for which some files must be decoded."""
        if self._index is None and (rate := measure_packet_rate(self._scan, self._demuxer.header, self._heartbeat)):
            return rate
        return self.index.frame_rate

    @property
    def packet_count(self) -> int:
        """The number of packets, which is at least the number of frames. It does not need the index."""
        return len(self._packets)

    def decode_frames(
        self, frame_indices: Sequence[int] | Indices
    ) -> Generator[tuple[int, Picture | None], None, None]:
        """Decode a selection of frames.

        Args:
            frame_indices: Indices of frames in `index`, in strictly ascending order.

        Yields:
            Each frame's index and its picture, or None in place of the picture if the frame is corrupt.
        """
        selection = np.asarray(frame_indices, np.int32)
        if len(selection) == 0:
            return
        if selection[0] < 0 or selection[-1] >= len(self.index) or np.any(selection[1:] <= selection[:-1]):
            raise UsageError(f"frame_indices must be strictly ascending, from 0 to {len(self.index) - 1}.")
        if self._backend == "av" or self._jpeg_stream:
            yield from self._decode_selection(selection)
            return
        references = self._decode_selection(np.arange(selection[-1] + 1, dtype=np.int32))
        with closing(self._decode_externally(picture for _, picture in references)) as pictures:
            next_selected = 0
            for frame_index, picture in enumerate(pictures):
                if frame_index == selection[next_selected]:
                    next_selected += 1
                    yield frame_index, picture

    def decode_all_frames(self) -> Generator[Picture, None, None]:
        """Decode every frame, in display order. This does not need the index.

        Raises:
            DecodeError: The file is truncated, or a frame is corrupt. Frames that were already yielded may refer to
                the corrupt one, so discard them.
        """
        truncation_message = self._index.truncation_message if self._index else self._get_truncation_message()
        if truncation_message:
            raise DecodeError(truncation_message)
        flags = self._packets.flags
        for packet_index in map(int, np.flatnonzero(flags & PacketFlag.CORRUPT)):
            if flags[packet_index] & _PRECEDES_FIRST_KEYFRAME != _PRECEDES_FIRST_KEYFRAME:
                raise DecodeError(f"damaged or cut short: data is missing at or before frame {packet_index}")

        if self._jpeg_stream:
            for packet_index, packet in self._demuxer.read_packets(self._packets, 0, len(flags)):
                if not flags[packet_index] & PacketFlag.DISCARDED:
                    yield self._jpeg_stream.create_picture(bytes(packet))
        elif self._backend == "av":
            yield from self._decode_all_packets()
        else:
            yield from self._decode_externally(self._decode_all_packets())

    @cached_property
    def _scan(self) -> PacketScan:
        return scan_packets(self._demuxer)

    @property
    def _packets(self) -> PacketTable:
        return self._scan.packets if self._index is None else self._index.packets

    @cached_property
    def _packet_frame_indices(self) -> Indices:
        return map_packets_to_frames(self.index)

    @cached_property
    def _jpeg_stream(self) -> JpegStream | None:
        """Set if the packets can be used as JPEG files, with no decoding by FFmpeg."""
        header = self._demuxer.header
        if header.codec_name != "mjpeg" or header.crop:
            return None
        first_output, data = self._decode_first_frame()
        return JpegStream(header, data) if is_standard_jpeg(data, first_output.frame) else None

    def _get_truncation_message(self) -> str | None:
        return self._scan.truncation.message if self._scan.truncation else None

    def _decode_externally(self, references: Iterator[Picture | None]) -> Generator[Picture, None, None]:
        assert self._path is not None
        return decode_externally(self._backend, self._path, self._demuxer.header.stream_index, references)

    def _prepare_decoder(self, packet_index: int) -> PacketDecoder:
        """Return a decoder that is ready for this packet, which is packet 0 or a seek point.

        Decoders keep some state for a whole stream, such as parameter sets, and workarounds for the encoder that the
        first keyframe names. So a new decoder first receives that keyframe, and none ever goes backwards.
        """
        packets = self._packets
        if self._decoder is None or packet_index < self._decoder_position:
            self._decoder = PacketDecoder.from_demuxer(self._demuxer, packets)
            self._decoder_position = 0
        if self._decoder_position == 0 and packet_index > 0:
            for earlier_index, packet in self._demuxer.read_packets(packets, 0, packet_index):
                self._decoder.decode_packet(earlier_index, packet)
                if packets.flags[earlier_index] & (PacketFlag.KEYFRAME | PacketFlag.ENTRY_POINT):
                    break
            self._decoder_position = 1
        if self._decoder_position > 0:
            self._decoder.drain()
        return self._decoder

    def _decode_first_frame(self) -> tuple[OutputFrame, bytes]:
        """Return the first frame, and the data of the last packet that was read for it."""
        packets = self._packets
        decoder = self._prepare_decoder(0)
        self._decoder_position = len(packets)
        for packet_index, packet in self._demuxer.read_packets(packets, 0, len(packets)):
            outputs, _ = decoder.decode_packet(packet_index, packet)
            if packet_index == len(packets) - 1:
                outputs += decoder.drain()
            for output in outputs:
                if not packets.flags[output.packet_index] & PacketFlag.DISCARDED:
                    return output, bytes(packet)
        # FFmpeg states no size for frames that it refuses to allocate.
        if not self._demuxer.stream.codec_context.width and self._demuxer.header.format_name not in STREAMING_FORMATS:
            raise NotVideoError(f"its frames are damaged or too large ({SIZE_LIMIT_MESSAGE})")
        raise NotVideoError(self._get_truncation_message() or "no frame in it can be decoded")

    def _decode_all_packets(self) -> Iterator[Picture]:
        packets = self._packets
        decoder = self._prepare_decoder(0)
        self._decoder_position = len(packets)
        frame_count = 0
        for packet_index, packet in self._demuxer.read_packets(packets, 0, len(packets)):
            outputs, error = decoder.decode_packet(packet_index, packet)
            if error and not self._is_error_harmless(packet_index):
                if frame_count == 0:  # This raises a more specific error if the file is no video at all.
                    self._decode_first_frame()
                raise DecodeError(f"damaged near frame {frame_count} ({error})")
            if packet_index == len(packets) - 1:
                outputs += decoder.drain()
            for output in outputs:
                if output.frame.is_corrupt and not self._is_error_harmless(output.packet_index):
                    raise DecodeError(f"frame {frame_count} is damaged")
                picture = decoder.create_picture(output)
                if not int(packets.flags[output.packet_index]) & PacketFlag.DISCARDED:
                    frame_count += 1
                    yield picture
        if frame_count == 0:
            raise NotVideoError("no frame in it can be decoded")

    def _is_error_harmless(self, packet_index: int) -> bool:
        """Whether the packet's frame is not displayed, and no displayed frame refers to it."""
        flags = self._packets.flags[packet_index]
        return bool(flags & PacketFlag.DISCARDED and flags & (PacketFlag.LEADING | PacketFlag.DISPOSABLE))

    def _decode_selection(self, selection: Indices) -> Iterator[tuple[int, Picture | None]]:
        """Split the selection wherever a seek skips packets, and decode each run of packets."""
        packet_indices = self.index.frame_packet_indices[selection]
        start_indices = self.index.seek_points.find_packets(selection)
        stop_indices = np.maximum.accumulate(packet_indices) + 1
        seek_offsets = np.flatnonzero(start_indices[1:] > stop_indices[:-1]) + 1
        decode_run = self._read_jpeg_run if self._jpeg_stream else self._decode_run
        for first, last in itertools.pairwise([0, *map(int, seek_offsets), len(selection)]):
            while first < last:  # A run can end early, to be decoded again without a packet that was rejected.
                for result in decode_run(selection[first:last], int(start_indices[first]), int(stop_indices[last - 1])):
                    first += 1
                    yield result

    def _read_jpeg_run(self, selection: Indices, start: int, stop: int) -> Iterator[tuple[int, Picture | None]]:
        assert self._jpeg_stream
        packets = self._packets
        selected_count = 0
        for packet_index, packet in self._demuxer.read_packets(packets, start, stop):
            frame_index = int(self._packet_frame_indices[packet_index])
            if frame_index == selection[selected_count]:
                selected_count += 1
                is_corrupt = packets.flags[packet_index] & PacketFlag.CORRUPT
                yield frame_index, None if is_corrupt else self._jpeg_stream.create_picture(bytes(packet))

    def _decode_run(self, selection: Indices, start: int, stop: int) -> Iterator[tuple[int, Picture | None]]:
        packets = self._packets
        if packets.flags[stop - 1] & PacketFlag.FIELD:  # The frame's second field may be the next packet.
            stop = min(stop + 1, len(packets))
        decoder = self._prepare_decoder(start)
        self._decoder_position = stop
        corruption_filter = CorruptionFilter(self.index, self._packet_frame_indices, selection)

        def add_outputs(outputs: list[OutputFrame]) -> None:
            for output in outputs:
                picture = decoder.create_picture(output)
                corruption_filter.add_picture(output.packet_index, picture, is_corrupt=output.frame.is_corrupt)

        for packet_index, packet in self._demuxer.read_packets(packets, start, stop):
            is_needed = corruption_filter.needs_packet(packet_index)
            if packet_index in self._rejected_packet_indices and is_needed:
                corruption_filter.add_packet(packet_index, has_failed=True)
                continue
            outputs, error = decoder.decode_packet(packet_index, packet, skips_frame=not is_needed)
            if error and is_needed and self._loses_frame_on_error(packet_index):
                self._rejected_packet_indices.add(packet_index)
                return
            if is_needed:
                corruption_filter.add_packet(packet_index, has_failed=error is not None)
            add_outputs(outputs)
            yield from corruption_filter.release_frames()
        add_outputs(decoder.drain())
        corruption_filter.finish()
        yield from corruption_filter.release_frames()

    def _loses_frame_on_error(self, packet_index: int) -> bool:
        """These decoders hold an intact frame back until the next reference, and drop it if they reject that."""
        flags = self._packets.flags[packet_index]
        can_seek = not flags & PacketFlag.UNKNOWN_OUTPUT
        is_reference = not flags & (PacketFlag.DISPOSABLE | PacketFlag.DISCARDED)
        return can_seek and is_reference and self._demuxer.header.codec_name in ("mpeg1video", "mpeg2video", "mpeg4")


def _open_demuxer(file: BinaryIO, heartbeat: Callable[[], object]) -> Demuxer:
    try:
        with translate_ffmpeg_errors():
            return Demuxer(file, heartbeat)
    except NotVideoError as error:
        stated_size = read_stated_size(file)
        file_size = file.seek(0, os.SEEK_END)
        if stated_size > file_size:
            raise NotVideoError(format_truncation_message(file_size, stated_size)) from error
        raise
