"""The syntax that H.264 and HEVC share: NAL units, parameter sets and SEI messages."""

import re
from collections.abc import Iterator, MutableSequence
from contextlib import suppress

from vidprep.media.bitstream import PacketInspector, ParameterSetTracker
from vidprep.media.geometry import count_quarter_turns
from vidprep.media.packet_table import PacketFlag

_START_CODE = b"\0\0\1"
_SEI_RECOVERY_POINT = 6
_SEI_DISPLAY_ORIENTATION = 47
_FLAGS_BY_QUARTER_TURNS = (
    0,
    PacketFlag.TRANSPOSE | PacketFlag.FLIP_Y,
    PacketFlag.FLIP_X | PacketFlag.FLIP_Y,
    PacketFlag.TRANSPOSE | PacketFlag.FLIP_X,
)
# A slice never has three zero bytes in a row, so a run of them is a block that was not written, unless it is padding
# at the end. FFmpeg often decodes it without an error.
_ZERO_RUN = bytes(16)
_DATA_AFTER_ZEROS = re.compile(rb"\x00++[^\x01]")


class BitReader:
    """Reads a NAL unit's payload. Reading past its end raises `ValueError`."""

    def __init__(self, payload: bytes) -> None:
        payload = _remove_emulation_prevention(payload)
        self._bits = int.from_bytes(payload)
        self._remaining = 8 * len(payload)

    def read_bits(self, count: int) -> int:
        self._remaining -= count
        value = self._bits >> self._remaining
        self._bits -= value << self._remaining
        return value

    def read_golomb(self) -> int:
        """Read an exponential Golomb code: n zeros, then n + 1 bits. For example, 00110 is 5."""
        zero_count = self._remaining - self._bits.bit_length()
        return self.read_bits(2 * zero_count + 1) - 1


def _remove_emulation_prevention(payload: bytes) -> bytes:
    return payload.replace(b"\0\0\3", b"\0\0")


def _iterate_nal_units(data: bytes, length_size: int) -> Iterator[tuple[int, int]]:
    """Give the start and end offset of each NAL unit. A `length_size` of 0 means that start codes separate them."""
    if length_size:
        end = 0
        while (start := end + length_size) < len(data):
            end = start + int.from_bytes(data[end:start])
            if end > start:
                yield start, end
        return
    end = data.find(_START_CODE)
    while 0 <= end < len(data) - len(_START_CODE):
        start = end + len(_START_CODE)
        end = data.find(_START_CODE, start)
        yield start, end if end >= 0 else len(data)


def _read_sei_messages(payload: bytes) -> dict[int, bytes]:
    """Each SEI message is a type, a size and a body. Both numbers are sums of bytes that go on while a byte is 255."""
    payload = _remove_emulation_prevention(payload)
    bodies_by_type = {}
    offset = 0
    with suppress(IndexError):
        while offset < len(payload) - 2:
            numbers = [0, 0]
            for field_index in range(2):
                while payload[offset] == 255:
                    numbers[field_index] += 255
                    offset += 1
                numbers[field_index] += payload[offset]
                offset += 1
            message_type, size = numbers
            bodies_by_type[message_type] = payload[offset : offset + size]
            offset += size
    return bodies_by_type


def _parse_orientation_flags(body: bytes) -> int:
    """The message has a bit that cancels it, two that flip the frame, and 16 that then rotate it anticlockwise."""
    bits = int.from_bytes(body[:3].ljust(3, b"\0"))
    if bits >> 23:
        return 0
    is_flipped_x = bits >> 22 & 1
    is_flipped_y = bits >> 21 & 1
    quarter_turns = count_quarter_turns(360 * (bits >> 5 & 0xFFFF) / 0x10000)
    flags = _FLAGS_BY_QUARTER_TURNS[quarter_turns]
    if flags & PacketFlag.TRANSPOSE:  # An `Orientation` flips after it transposes.
        is_flipped_x, is_flipped_y = is_flipped_y, is_flipped_x
    return flags ^ (PacketFlag.FLIP_X if is_flipped_x else 0) ^ (PacketFlag.FLIP_Y if is_flipped_y else 0)


def read_length_prefixed_units(extradata: bytes, offset: int, count: int) -> tuple[list[bytes], int]:
    """Read `count` NAL units of an avcC or hvcC record. Return them and the offset that follows them."""
    units = []
    for _ in range(count):
        end = offset + 2 + int.from_bytes(extradata[offset : offset + 2])
        if end > len(extradata):
            break
        units.append(extradata[offset + 2 : end])
        offset = end
    return units, offset


class NalUnitInspector(PacketInspector):
    """What H.264 and HEVC share: parameter sets and SEI messages precede a packet's first slice."""

    _HEADER_BYTES: int
    _SLICE_TYPES: range
    _SEI_TYPE: int
    _SPS_TYPE: int
    _PPS_TYPE: int

    def __init__(self, extradata: bytes) -> None:
        self._length_size = 0
        self._packet_index = -1
        self._orientation_flags = 0
        self._unconfirmed_keyframe_index: int | None = None
        self._upright_keyframe_indices: list[int] = []
        units: list[bytes] = []
        if extradata.startswith((_START_CODE, b"\0" + _START_CODE)):
            units = [extradata[start:end] for start, end in _iterate_nal_units(extradata, 0)]
        elif extradata:
            with suppress(IndexError):
                self._length_size, units = self._parse_configuration_record(extradata)
        self._parameter_sets = ParameterSetTracker(self._parse_parameter_sets(units))

    def compute_flags(self, data: bytes, is_container_keyframe: bool) -> int:
        self._packet_index += 1
        prefix_units = []
        slice_offset = None
        for start, end in self._iterate_units(data):
            if self._get_type(data[start]) in self._SLICE_TYPES:
                slice_offset = start
                break
            prefix_units.append(data[start:end])

        parameter_sets = self._parse_parameter_sets(prefix_units) if prefix_units else []
        if parameter_sets:
            self._parameter_sets.add_parameter_sets(parameter_sets)
        messages = self._parse_sei_messages(prefix_units) if prefix_units else {}
        if slice_offset is None:
            has_zeroed_start_code = _ZERO_RUN in data.rstrip(b"\0")
            return PacketFlag.CORRUPT if has_zeroed_start_code else PacketFlag.UNKNOWN_OUTPUT
        try:
            flags = self._compute_slice_flags(data, slice_offset, _SEI_RECOVERY_POINT in messages)
        except (ValueError, IndexError):  # The decoder reports the error.
            return 0
        if flags & PacketFlag.KEYFRAME:
            types = {self._get_type(unit[0]) for unit in parameter_sets}
            flags |= self._parameter_sets.add_keyframe(types == {self._SPS_TYPE, self._PPS_TYPE})
            if self._orientation_flags:  # FFmpeg's h264_metadata filter puts the message after the slices.
                messages = self._parse_sei_messages([data[start:end] for start, end in self._iterate_units(data)])
        flags |= self._update_orientation(messages.get(_SEI_DISPLAY_ORIENTATION), bool(flags & PacketFlag.KEYFRAME))
        if data.find(_ZERO_RUN, slice_offset) >= 0 and self._has_zeroed_slice_data(data):
            flags |= PacketFlag.CORRUPT
        return flags

    def remove_prefix_units(self, data: bytes) -> bytes:
        """Return the packet from its first slice on."""
        for start, _ in self._iterate_units(data):
            if self._get_type(data[start]) in self._SLICE_TYPES:
                return data[max(0, start - (self._length_size or len(_START_CODE))) :]
        return data

    def revise_flags(self, flags: MutableSequence[int]) -> None:
        for packet_index in self._upright_keyframe_indices:
            flags[packet_index] &= ~PacketFlag.ORIENTATION

    def _update_orientation(self, message: bytes | None, is_keyframe: bool) -> int:
        """An orientation holds until the next message, or until a keyframe that does not repeat it.

        A message after a keyframe's slices can arrive with the next packet, so that packet decides for both.
        """
        if message is not None:
            self._orientation_flags = _parse_orientation_flags(message)
        elif self._unconfirmed_keyframe_index is not None:
            self._upright_keyframe_indices.append(self._unconfirmed_keyframe_index)
            self._orientation_flags = 0
        is_unconfirmed = is_keyframe and message is None and self._orientation_flags
        self._unconfirmed_keyframe_index = self._packet_index if is_unconfirmed else None
        return self._orientation_flags

    def _parse_sei_messages(self, units: list[bytes]) -> dict[int, bytes]:
        messages: dict[int, bytes] = {}
        for unit in units:
            if unit and self._get_type(unit[0]) == self._SEI_TYPE:
                messages |= _read_sei_messages(unit[self._HEADER_BYTES :])
        return messages

    def _has_zeroed_slice_data(self, data: bytes) -> bool:
        for start, end in self._iterate_units(data):
            run_offset = data.find(_ZERO_RUN, start, end) if self._get_type(data[start]) in self._SLICE_TYPES else -1
            if run_offset >= 0 and _DATA_AFTER_ZEROS.match(data, run_offset, end):
                return True
        return False

    def _iterate_units(self, data: bytes) -> Iterator[tuple[int, int]]:
        # Some recorders write start codes into containers that call for lengths, and FFmpeg accepts that.
        has_start_codes = self._length_size == 4 and data.startswith(b"\0" + _START_CODE)
        return _iterate_nal_units(data, 0 if has_start_codes else self._length_size)

    def _parse_parameter_sets(self, units: list[bytes]) -> list[bytes]:
        """Parse the parameter sets among `units`, and return them."""
        parameter_sets = []
        for unit in units:
            if unit and self._get_type(unit[0]) in (self._SPS_TYPE, self._PPS_TYPE):
                parameter_sets.append(unit.rstrip(b"\0"))
                with suppress(ValueError, IndexError):
                    self._parse_parameter_set(unit)
        return parameter_sets

    def _get_type(self, first_byte: int) -> int:
        raise NotImplementedError

    def _parse_configuration_record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        """Return the size of the length that precedes each NAL unit in a packet, and the record's NAL units."""
        raise NotImplementedError

    def _parse_parameter_set(self, unit: bytes) -> None:
        raise NotImplementedError

    def _compute_slice_flags(self, data: bytes, offset: int, is_recovery_point: bool) -> int:
        raise NotImplementedError
