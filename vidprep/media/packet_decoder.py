"""Send packets to FFmpeg's decoder, and identify the packet that each frame comes from."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, Self

import av

from vidprep.media.container import (
    DECODER_LIMITS,
    SKIP_PIXELS,
    STREAMING_FORMATS,
    StreamHeader,
    raise_if_resource_error,
    to_fraction,
)
from vidprep.media.demuxer import Demuxer, Packet
from vidprep.media.geometry import Orientation, parse_display_matrix, read_orientation
from vidprep.media.hevc_headers import HevcInspector
from vidprep.media.packet_table import PacketFlag, PacketTable
from vidprep.media.picture import Picture

# Most decoders flag a frame that they conceal. These do not, and report an error only with these options.
_ERROR_DETECTION = {"hevc": "explode+crccheck", "mjpeg": "explode"}
_UNSPECIFIED_TRANSFER = 2


class OutputFrame(NamedTuple):
    packet_index: int
    frame: av.VideoFrame


class PacketDecoder:
    """A decoder for one stream. Frames come out in display order, some packets after their own."""

    def __init__(
        self,
        header: StreamHeader,
        context: av.VideoCodecContext,
        flags: Sequence[int] | Mapping[int, int],
        *,
        needs_pixels: bool = True,
    ) -> None:
        """`context` is unopened, and `flags` has each packet's `PacketFlag` bits by its index."""
        self._header = header
        self._flags = flags
        self._context = context
        self._context.thread_count = 1
        options = {"flags": "+bitexact", **DECODER_LIMITS}
        if not needs_pixels and header.codec_name in ("h264", "hevc"):
            options |= SKIP_PIXELS
        elif header.codec_name in _ERROR_DETECTION:
            options["err_detect"] = _ERROR_DETECTION[header.codec_name]
        self._context.options = dict(options)
        self._container_transfer = self._context.color_trc
        self._container_orientation = parse_display_matrix(header.display_matrix)
        self._sample_aspect_ratio = header.sample_aspect_ratio
        # What the stream stated at each keyframe that has been sent but not yet output.
        self._keyframe_aspect_ratios: dict[int, Fraction] = {}

    @classmethod
    def from_demuxer(cls, demuxer: Demuxer, packets: PacketTable, *, needs_pixels: bool = True) -> Self:
        # Indexing a memoryview gives Python integers, which are faster than NumPy's.
        return cls(demuxer.header, demuxer.create_codec_context(), packets.flags.data, needs_pixels=needs_pixels)

    def decode_packet(
        self, packet_index: int, packet: Packet, *, skips_frame: bool = False
    ) -> tuple[list[OutputFrame], str | None]:
        """Return the frames that are now complete, and FFmpeg's error if it rejects the packet.

        With `skips_frame`, only the headers of a disposable packet are read.
        """
        if packet.is_discard:  # FFmpeg would drop its frame, and with it the report of any corruption in it.
            packet = _copy_packet(packet, bytes(packet))
        # The decoder copies this field to the frame. The table has the real timestamp.
        packet.pts = packet_index
        if skips_frame:
            self._context.skip_frame = "NONREF"
        try:
            frames = self._send_packet(packet)
        except av.FFmpegError as error:
            raise_if_resource_error(error)
            return [], str(error.strerror)
        finally:
            if skips_frame:
                self._context.skip_frame = "DEFAULT"
        if self._header.format_name in STREAMING_FORMATS and self._flags[packet_index] & PacketFlag.KEYFRAME:
            self._keyframe_aspect_ratios[packet_index] = to_fraction(self._context.sample_aspect_ratio) or Fraction(1)
        return _identify_frames(frames), None

    def drain(self) -> list[OutputFrame]:
        """Return the frames that are still held for reordering. Decoding can then continue from any keyframe."""
        try:
            return _identify_frames(self._context.decode(None))
        except av.FFmpegError:
            return []
        finally:
            self._context.flush_buffers()

    def create_picture(self, output: OutputFrame) -> Picture:
        """Call this for every frame, in order, because a keyframe sets the aspect ratio of later frames."""
        packet_index, frame = output
        flags = self._flags[packet_index]
        orientation = self._container_orientation
        if self._header.codec_name == "mjpeg":  # Each frame can have an EXIF tag.
            orientation = read_orientation(frame)
        elif flags & PacketFlag.ORIENTATION and self._header.display_matrix is None:
            orientation = Orientation(
                transpose=bool(flags & PacketFlag.TRANSPOSE),
                flip_x=bool(flags & PacketFlag.FLIP_X),
                flip_y=bool(flags & PacketFlag.FLIP_Y),
            )
        self._sample_aspect_ratio = self._keyframe_aspect_ratios.pop(packet_index, self._sample_aspect_ratio)
        if frame.color_trc == _UNSPECIFIED_TRANSFER:
            frame.color_trc = self._container_transfer
        if self._header.crop:
            self._header.crop.apply(frame)
        return Picture(frame, orientation, self._sample_aspect_ratio)

    def _send_packet(self, packet: Packet) -> list[av.VideoFrame]:
        try:
            return self._context.decode(packet)
        except av.FFmpegError:
            if self._header.codec_name != "hevc":
                raise
            # Strict error detection also rejects malformed metadata before the slices, which affects no pixel.
            slices = HevcInspector(self._context.extradata or b"").remove_prefix_units(bytes(packet))
            if len(slices) == packet.size:
                raise
            return self._context.decode(_copy_packet(packet, slices))


def _identify_frames(frames: list[av.VideoFrame]) -> list[OutputFrame]:
    return [OutputFrame(frame.pts, frame) for frame in frames if frame.pts is not None]


def _copy_packet(packet: Packet, data: bytes) -> Packet:
    copy: av.Packet[av.stream.Stream] = av.Packet(data)
    copy.pts = packet.pts
    copy.is_keyframe = packet.is_keyframe
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    return copy  # type: ignore[return-value]
