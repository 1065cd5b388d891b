"""Derive each packet's flags from its codec's headers. H.264 and HEVC have modules of their own.

A container's keyframe flags are not enough: an MP4 without a sync table flags every packet, and none of them says
which frames are disposable.
"""

import re
from collections.abc import Collection, MutableSequence

from vidprep.media.packet_table import PacketFlag

_CLOSED_KEYFRAME = PacketFlag.KEYFRAME | PacketFlag.SEEK_POINT
_DISPOSABLE_B_FRAME = PacketFlag.BIDIRECTIONAL | PacketFlag.DISPOSABLE


class PacketInspector:
    """Receives every packet of a stream, in decode order."""

    def compute_flags(self, data: bytes, is_container_keyframe: bool) -> int:
        raise NotImplementedError

    def revise_flags(self, flags: MutableSequence[int]) -> None:
        """After the last packet, correct any flags that depended on a later packet."""


class ContainerFlagInspector(PacketInspector):
    """For a codec whose headers are not parsed: it gives constant flags, and further ones for keyframes."""

    def __init__(self, flags: int, keyframe_flags: int) -> None:
        self._flags = flags
        self._keyframe_flags = flags | keyframe_flags

    def compute_flags(self, data: bytes, is_container_keyframe: bool) -> int:
        return self._keyframe_flags if is_container_keyframe else self._flags


class ParameterSetTracker:
    """Decides which keyframes are seek points, from the parameter sets (sequence headers) in the stream.

    After a seek the decoder has the parameter sets of the stream's first keyframe. Once the stream has sent different
    ones, only a keyframe that repeats them all is a seek point.
    """

    def __init__(self, header_sets: Collection[bytes]) -> None:
        self._initial_sets = set(header_sets)
        self._has_seen_keyframe = False
        self._has_changed = False

    def add_parameter_sets(self, parameter_sets: Collection[bytes]) -> None:
        if not self._has_seen_keyframe:
            self._initial_sets = set(parameter_sets)
        elif not self._initial_sets.issuperset(parameter_sets):
            self._has_changed = True

    def add_keyframe(self, has_all_parameter_sets: bool) -> int:
        """Return the keyframe's flags."""
        self._has_seen_keyframe = True
        return _CLOSED_KEYFRAME if has_all_parameter_sets or not self._has_changed else PacketFlag.KEYFRAME


class Mpeg2Inspector(PacketInspector):
    """MPEG-1 and MPEG-2 video (ITU-T H.262, section 6.2)."""

    def __init__(self) -> None:
        self._parameter_sets = ParameterSetTracker(())

    def compute_flags(self, data: bytes, is_container_keyframe: bool) -> int:
        picture_offset = data.find(b"\0\0\1\0")
        if not 0 <= picture_offset < len(data) - 5:
            return PacketFlag.UNKNOWN_OUTPUT
        sequence_offset = data.find(b"\0\0\1\xb3", 0, picture_offset)
        gop_offset = data.find(b"\0\0\1\xb8", 0, picture_offset)
        if sequence_offset >= 0:
            sequence_end = gop_offset if gop_offset >= 0 else picture_offset
            self._parameter_sets.add_parameter_sets([data[sequence_offset:sequence_end]])
        picture_type = data[picture_offset + 5] >> 3 & 7
        if picture_type == 3:
            return _DISPOSABLE_B_FRAME
        if picture_type != 1:
            return 0
        flags = self._parameter_sets.add_keyframe(sequence_offset >= 0)
        is_closed_gop = gop_offset >= 0 and data[gop_offset + 7] & 0x40
        return flags if is_closed_gop else flags | PacketFlag.OPEN_GOP


class Mpeg4Inspector(PacketInspector):
    """MPEG-4 Part 2, such as DivX and Xvid. Its frames are called VOPs, and its parameter set a VOL header."""

    _VOL_HEADER = re.compile(rb"\x00\x00\x01[\x20-\x2f].*?(?=\x00\x00\x01|\Z)", re.DOTALL)
    # This user data announces packed B-frames: one packet holds two frames, and a later one is a placeholder.
    _PACKED_MARKER = re.compile(rb"DivX\d+(?:Build|b)\d+p")
    # A VOP of up to this size, with its start code, may be "not coded", for which FFmpeg gives no frame.
    _MAX_EMPTY_VOP_BYTES = 12

    def __init__(self, extradata: bytes) -> None:
        self._parameter_sets = ParameterSetTracker(self._VOL_HEADER.findall(extradata))
        self._is_packed = bool(self._PACKED_MARKER.search(extradata))

    def compute_flags(self, data: bytes, is_container_keyframe: bool) -> int:
        vop_offset = data.find(b"\0\0\1\xb6")
        vol_headers = []
        if vop_offset != 0:
            headers = data[:vop_offset] if vop_offset > 0 else data
            self._is_packed |= bool(self._PACKED_MARKER.search(headers))
            vol_headers = self._VOL_HEADER.findall(headers)
            if vol_headers:
                self._parameter_sets.add_parameter_sets(vol_headers)
        if vop_offset < 0 or len(data) - vop_offset <= self._MAX_EMPTY_VOP_BYTES:
            return PacketFlag.UNKNOWN_OUTPUT
        vop_type = data[vop_offset + 4] >> 6
        if self._is_packed:
            return PacketFlag.UNKNOWN_OUTPUT | PacketFlag.KEYFRAME if vop_type == 0 else PacketFlag.UNKNOWN_OUTPUT
        if vop_type == 0:
            return self._parameter_sets.add_keyframe(bool(vol_headers)) | PacketFlag.OPEN_GOP
        return _DISPOSABLE_B_FRAME if vop_type == 2 else 0


class Vp8Inspector(PacketInspector):
    """RFC 6386, section 9.1."""

    def compute_flags(self, data: bytes, is_container_keyframe: bool) -> int:
        flags = 0 if data[0] & 0x01 else _CLOSED_KEYFRAME
        is_shown = data[0] & 0x10
        return flags if is_shown else flags | PacketFlag.NO_OUTPUT


class Vp9Inspector(PacketInspector):
    """The uncompressed header of the VP9 specification, section 6.2."""

    def compute_flags(self, data: bytes, is_container_keyframe: bool) -> int:
        has_reserved_bit = data[0] & 0x30 == 0x30  # Profile 3.
        bits = data[0] << 1 if has_reserved_bit else data[0]
        shows_existing_frame = bits & 0x08
        if shows_existing_frame:
            return 0
        flags = 0 if bits & 0x04 else _CLOSED_KEYFRAME
        # A superframe starts with hidden frames, and ends with one that is shown.
        is_superframe = data[-1] & 0xE0 == 0xC0
        is_shown = bits & 0x02
        return flags if is_shown or is_superframe else flags | PacketFlag.UNKNOWN_OUTPUT
