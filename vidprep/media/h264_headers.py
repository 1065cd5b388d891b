"""Derive the flags of H.264 packets from their parameter sets and slice headers (ITU-T H.264, section 7.3)."""

from typing import NamedTuple

from vidprep.media.nal_units import BitReader, NalUnitInspector, read_length_prefixed_units
from vidprep.media.packet_table import PacketFlag


class _H264Sps(NamedTuple):
    has_separate_planes: bool
    frame_num_bits: int
    allows_frame_num_gaps: bool
    allows_fields: bool


class H264Inspector(NalUnitInspector):
    _HEADER_BYTES = 1
    _SLICE_TYPES = range(1, 6)
    _IDR_TYPE = 5
    _SEI_TYPE = 6
    _SPS_TYPE = 7
    _PPS_TYPE = 8
    _B_SLICE = 1
    _I_SLICE = 2

    def __init__(self, extradata: bytes) -> None:
        self._sps_by_id: dict[int, _H264Sps] = {}
        self._sps_id_by_pps_id: dict[int, int] = {}
        self._previous_frame_num: int | None = None
        self._was_intra_reference = False
        super().__init__(extradata)

    def _get_type(self, first_byte: int) -> int:
        return first_byte & 0x1F

    def _parse_configuration_record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        sps_units, offset = read_length_prefixed_units(extradata, 6, extradata[5] & 0x1F)
        pps_units, _ = read_length_prefixed_units(extradata, offset + 1, int.from_bytes(extradata[offset:][:1]))
        return (extradata[4] & 3) + 1, sps_units + pps_units

    def _parse_parameter_set(self, unit: bytes) -> None:
        reader = BitReader(unit[1:1024])
        if self._get_type(unit[0]) == self._PPS_TYPE:
            pps_id = reader.read_golomb()
            self._sps_id_by_pps_id[pps_id] = reader.read_golomb()
        else:
            profile = reader.read_bits(24) >> 16
            sps_id = reader.read_golomb()
            self._sps_by_id[sps_id] = _parse_h264_sps(reader, profile)

    def _compute_slice_flags(self, data: bytes, offset: int, is_recovery_point: bool) -> int:
        is_idr = self._get_type(data[offset]) == self._IDR_TYPE
        is_reference = bool(data[offset] & 0x60)
        reader = BitReader(data[offset + 1 : offset + 17])
        reader.read_golomb()  # first_mb_in_slice
        slice_type = reader.read_golomb() % 5
        is_intra = slice_type == self._I_SLICE

        flags = 0 if is_reference else PacketFlag.DISPOSABLE
        if is_idr:
            flags |= PacketFlag.KEYFRAME
        elif is_intra and is_recovery_point:
            flags |= PacketFlag.KEYFRAME | PacketFlag.OPEN_GOP
        elif is_intra:
            flags |= PacketFlag.ENTRY_POINT
        elif slice_type == self._B_SLICE:
            flags |= PacketFlag.BIDIRECTIONAL

        sps = self._sps_by_id.get(self._sps_id_by_pps_id.get(reader.read_golomb(), -1))
        if sps is None:
            return flags
        if sps.has_separate_planes:
            reader.read_bits(2)
        frame_num = reader.read_bits(sps.frame_num_bits)
        if sps.allows_fields and reader.read_bits(1):
            flags = flags & ~PacketFlag.DISPOSABLE | PacketFlag.FIELD | PacketFlag.UNKNOWN_OUTPUT
        if not is_idr and self._is_frame_num_gap(frame_num, sps):
            flags |= PacketFlag.FOLLOWS_LOSS
        if is_reference:
            self._previous_frame_num = frame_num
            self._was_intra_reference = is_intra and not is_idr
        return flags

    def _is_frame_num_gap(self, frame_num: int, sps: _H264Sps) -> bool:
        """`frame_num` counts reference frames. FFmpeg fills a gap with copies of the last one, and reports nothing."""
        if self._previous_frame_num is None or sps.allows_frame_num_gaps:
            return False
        if frame_num == 1 and self._was_intra_reference:  # An I-frame may restart the count (memory operation 5).
            return False
        return (frame_num - self._previous_frame_num) % (1 << sps.frame_num_bits) > 1


def _parse_h264_sps(reader: BitReader, profile: int) -> _H264Sps:
    """Parse a sequence parameter set from after its id (H.264, section 7.3.2.1.1)."""
    has_separate_planes = False
    if profile not in (66, 77, 88):  # Baseline, Main and Extended lack these fields.
        is_444 = reader.read_golomb() == 3
        has_separate_planes = is_444 and bool(reader.read_bits(1))
        reader.read_golomb()  # bit_depth_luma_minus8
        reader.read_golomb()  # bit_depth_chroma_minus8
        reader.read_bits(1)  # qpprime_y_zero_transform_bypass_flag
        if reader.read_bits(1):
            for list_index in range(12 if is_444 else 8):
                if reader.read_bits(1):
                    _skip_h264_scaling_list(reader, 16 if list_index < 6 else 64)
    frame_num_bits = reader.read_golomb() + 4
    order_count_type = reader.read_golomb()
    if order_count_type == 0:
        reader.read_golomb()  # log2_max_pic_order_cnt_lsb_minus4
    elif order_count_type == 1:
        reader.read_bits(1)  # delta_pic_order_always_zero_flag
        reader.read_golomb()  # offset_for_non_ref_pic
        reader.read_golomb()  # offset_for_top_to_bottom_field
        for _ in range(reader.read_golomb()):
            reader.read_golomb()  # offset_for_ref_frame
    reader.read_golomb()  # max_num_ref_frames
    allows_frame_num_gaps = bool(reader.read_bits(1))
    reader.read_golomb()  # pic_width_in_mbs_minus1
    reader.read_golomb()  # pic_height_in_map_units_minus1
    allows_fields = not reader.read_bits(1)
    return _H264Sps(has_separate_planes, frame_num_bits, allows_frame_num_gaps, allows_fields)


def _skip_h264_scaling_list(reader: BitReader, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = reader.read_golomb()
        delta = (code + 1) // 2 if code % 2 else -(code // 2)
        scale = (scale + delta) % 256
        if scale == 0:
            return
