"""Derive the flags of HEVC packets from their NAL unit headers (ITU-T H.265, section 7.3)."""

from vidprep.media.nal_units import NalUnitInspector, read_length_prefixed_units
from vidprep.media.packet_table import PacketFlag


class HevcInspector(NalUnitInspector):
    _HEADER_BYTES = 2
    _SLICE_TYPES = range(32)
    _RASL_TYPES = (8, 9)
    _CLOSED_KEYFRAME_TYPES = range(16, 21)
    _CRA_TYPE = 21
    _SPS_TYPE = 33
    _PPS_TYPE = 34
    _SEI_TYPE = 39

    def __init__(self, extradata: bytes) -> None:
        self._max_temporal_id: int | None = None
        super().__init__(extradata)

    def _get_type(self, first_byte: int) -> int:
        return first_byte >> 1 & 0x3F

    def _parse_configuration_record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        units = []
        offset = 23
        for _ in range(extradata[22]):
            count = int.from_bytes(extradata[offset + 1 : offset + 3])
            array_units, offset = read_length_prefixed_units(extradata, offset + 3, count)
            units += array_units
        return (extradata[21] & 3) + 1, units

    def _parse_parameter_set(self, unit: bytes) -> None:
        if self._get_type(unit[0]) == self._SPS_TYPE:
            self._max_temporal_id = max(self._max_temporal_id or 0, unit[2] >> 1 & 7)

    def _compute_slice_flags(self, data: bytes, offset: int, is_recovery_point: bool) -> int:
        unit_type = self._get_type(data[offset])
        flags = 0
        if unit_type in self._CLOSED_KEYFRAME_TYPES:
            flags = PacketFlag.KEYFRAME
        elif unit_type == self._CRA_TYPE:
            flags = PacketFlag.KEYFRAME | PacketFlag.OPEN_GOP
        elif unit_type in self._RASL_TYPES:
            flags = PacketFlag.LEADING
        # The even types are not referenced within their temporal layer, but a higher layer may refer to them.
        temporal_id = (data[offset + 1] & 7) - 1
        if unit_type < 16 and unit_type % 2 == 0 and temporal_id == self._max_temporal_id:
            flags |= PacketFlag.DISPOSABLE
        return flags
