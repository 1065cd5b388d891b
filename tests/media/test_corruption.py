"""Corruption costs only the clips that touch it, and no concealed frame is ever stored."""

import numpy as np
import pytest
from helpers import draw_numbered_frame, generate_texture, read_numbers, write_video
from recordings import (
    TS_PACKET_BYTES,
    encode_clips,
    get_codec_arguments,
    hash_reference_frames,
    hash_selection,
    list_packets,
    list_ranges,
    read_stored_numbers,
    remux,
    replace_data,
    write_recording,
)

from vidprep.errors import DecodeError
from vidprep.loaders import video_windows
from vidprep.media import VideoDecoder


def write_detailed_recording(path, codec, frame_count=48, **structure):
    """Every frame takes several transport packets."""
    background = generate_texture(0, (80, 64), 24) // 2
    pictures = [
        np.roll(background, number, axis=1) + generate_texture(number, (80, 64), 24) // 2
        for number in range(frame_count)
    ]
    return write_video(path, pictures, **get_codec_arguments(codec, gop=12, **structure))


def find_corrupt_frames(path, expected):
    """Return the frames that are refused, after checking that the others are exact, with or without a seek."""
    with VideoDecoder(path) as decoder:
        frame_indices = [round(decoder.index.get_time(index) * 25) for index in range(len(decoder.index))]
        hashes = hash_selection(decoder, range(len(decoder.index)))
        assert [hash_selection(decoder, [index])[0] for index in range(len(hashes))] == hashes
        assert hash_selection(decoder, range(1, len(hashes), 3)) == hashes[1::3]
    intact = {index: value for index, value in zip(frame_indices, hashes, strict=True) if value is not None}
    assert intact == {index: expected[index] for index in intact}
    return sorted(set(range(len(expected))) - set(intact))


def overwrite_packet(target_index, fill):
    def edit_packet(packet_index, packet):
        data = bytearray(bytes(packet))
        if packet_index == target_index:
            start, end = len(data) // 8, len(data) - 20
            data[start:end] = np.random.default_rng(0).bytes(end - start) if fill == "noise" else bytes(end - start)
        return replace_data(packet, data)

    return edit_packet


@pytest.mark.parametrize(
    ("codec", "suffix", "fill"),
    [
        ("h264", "mp4", "noise"),
        ("h264", "avi", "zeros"),
        ("hevc", "mkv", "zeros"),
        ("mpeg4", "mp4", "noise"),
        ("mpeg2video", "ts", "zeros"),
    ],
)
@pytest.mark.parametrize("packet_index", [0, 12, 17])
def test_a_bad_frame_costs_the_rest_of_its_gop(codec, suffix, fill, packet_index):
    # In CABAC, noise is often a valid bitstream, which no decoder can detect.
    source = write_detailed_recording(f"source.{suffix}", codec, extra=":cabac=0" if fill == "noise" else "")
    path = remux(source, f"video.{suffix}", overwrite_packet(packet_index, fill))
    next_keyframe = (packet_index // 12 + 1) * 12
    assert find_corrupt_frames(path, hash_reference_frames(source)) == list(range(packet_index, next_keyframe))
    assert read_stored_numbers(path) == [None]


@pytest.mark.parametrize("open_gop", [False, True])
@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2video"])
def test_b_frames_that_refer_to_a_bad_frame_are_refused(codec, open_gop):
    source = write_detailed_recording("source.mkv", codec, 36, b_frames=3, open_gop=open_gop)
    expected = hash_reference_frames(source)
    range_lengths = set()
    for packet_index in range(13, 17):
        corrupt_frames = find_corrupt_frames(
            remux(source, "video.mkv", overwrite_packet(packet_index, "zeros")), expected
        )
        assert set(corrupt_frames) <= set(range(12, 24))
        range_lengths.add(len(corrupt_frames))
    assert min(range_lengths) == 1  # A frame that nothing refers to.
    assert max(range_lengths) >= 7


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2video"])
@pytest.mark.parametrize("lost_part", ["first", "middle", "last", "whole"])
@pytest.mark.parametrize("frame_index", [12, 17, 23])
def test_a_lost_transport_packet_costs_the_rest_of_its_gop(codec, lost_part, frame_index):
    path = write_detailed_recording("video.ts", codec, 36)
    expected = hash_reference_frames(path)
    data = path.read_bytes()
    start, end = (offset for offset, _ in list_packets(path)[frame_index : frame_index + 2])
    offsets = [offset for offset in range(start, end, TS_PACKET_BYTES) if data[offset + 1] & 0x1F == 1]
    lost_offsets = {"first": offsets[:1], "middle": offsets[2:3], "last": offsets[-1:], "whole": offsets}[lost_part]
    kept_offsets = [offset for offset in range(0, len(data), TS_PACKET_BYTES) if offset not in lost_offsets]
    path.write_bytes(b"".join(data[offset : offset + TS_PACKET_BYTES] for offset in kept_offsets))
    # The rest of a frame that lacks its first packet is appended to the frame before it, which may then fail too.
    first_corrupt_frames = (frame_index - 1, frame_index) if lost_part == "first" else (frame_index,)
    assert find_corrupt_frames(path, expected) in [list(range(first, 24)) for first in first_corrupt_frames]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("frame_index", [12, 17])
def test_frames_that_refer_to_a_dropped_frame_are_refused(codec, frame_index):
    source = write_detailed_recording("source.mkv", codec)
    path = remux(source, "video.mkv", lambda packet_index, packet: None if packet_index == frame_index else packet)
    assert find_corrupt_frames(path, hash_reference_frames(source)) == list(range(frame_index, 24))
    assert read_stored_numbers(path) == [None]


@pytest.mark.parametrize(
    ("codec", "suffix", "b_frames", "muxer"),
    [
        ("h264", "mp4", 3, {"movflags": "faststart"}),
        ("hevc", "mp4", 0, {"movflags": "frag_keyframe+empty_moov"}),
        ("h264", "mkv", 3, {}),
        ("vp9", "webm", 0, {}),
        ("mpeg4", "avi", 2, {}),
        ("mjpeg", "avi", 0, {}),
        ("h264", "flv", 0, {}),
    ],
)
def test_a_truncated_file_keeps_the_clips_before_its_end(codec, suffix, b_frames, muxer):
    path = write_recording(f"video.{suffix}", 75, codec, structure={"b_frames": b_frames}, muxer=muxer)
    offset, data = list_packets(path)[62]
    path.write_bytes(path.read_bytes()[: offset + len(data) // 2 + 20])
    numbers = read_stored_numbers(path, (0, 1), (1, 2.2), (2, 2.56), (2.8, 3))
    assert numbers == list_ranges((0, 25), (25, 55), None, None)
    assert read_stored_numbers(path) == read_stored_numbers(path, fps=5) == [None]


def test_a_transport_stream_that_ends_within_a_frame_is_truncated():
    path = write_detailed_recording("video.ts", "hevc", 25)
    path.write_bytes(path.read_bytes()[:-400])
    assert [hasattr(outcome, "cause") for outcome in encode_clips(path, (0, 0.96), (0, 1))] == [False, True]
    assert "truncated" in encode_clips(path)[0].cause


@pytest.mark.parametrize(
    ("codec", "suffix", "muxer"),
    [("h264", "mp4", {"movflags": "faststart"}), ("h264", "mp4", {}), ("mpeg4", "avi", {}), ("h264", "mkv", {})],
)
def test_an_overstated_size_costs_nothing(codec, suffix, muxer):
    path = write_recording(f"video.{suffix}", 30, codec, structure={"b_frames": 2}, muxer=muxer)
    data = bytearray(path.read_bytes())
    if suffix == "mp4":
        offset = data.index(b"mdat" if muxer else b"moov") - 4
    else:
        offset = 4 if suffix == "avi" else data.index(b"\x18\x53\x80\x67") + 8
    byte_order = "little" if suffix == "avi" else "big"
    data[offset : offset + 4] = (int.from_bytes(data[offset : offset + 4], byte_order) + 4096).to_bytes(4, byte_order)
    path.write_bytes(data)
    assert read_stored_numbers(path) == list_ranges((0, 30))


def test_malformed_hevc_metadata_costs_nothing():
    def add_sei(packet_index, packet):
        unit = b"\x4e\x01\x05\xf0" + bytes(range(1, 9))  # It states 240 bytes.
        return replace_data(packet, len(unit).to_bytes(4) + unit + bytes(packet))

    path = remux(write_recording("source.mp4", 30, "hevc", structure={"b_frames": 2}), "video.mp4", add_sei)
    assert read_stored_numbers(path) + read_stored_numbers(path, (0.4, 1)) == list_ranges((0, 30), (10, 25))


@pytest.mark.parametrize("size", [(64, 64), (640, 480)])
@pytest.mark.parametrize(
    ("marker", "padding"),
    [
        (b"\xff\xd9", bytes(48)),
        (b"\xff\xd9", b"\xaa" * 500),
        (b"\xff\xda", bytes(range(40))),
        (b"\xff\xd9", bytes(range(40))),
    ],
    ids=["zeros", "constant", "in the header", "varied"],
)
def test_padding_in_motion_jpeg_costs_nothing(marker, padding, size):
    def pad(packet_index, packet):
        before, _, after = bytes(packet).rpartition(marker)
        return replace_data(packet, before + padding + marker + after)

    path = remux(write_recording("source.avi", 12, "mjpeg", size=size), "video.avi", pad)
    assert read_stored_numbers(path) == list_ranges((0, 12))


def test_a_bad_motion_jpeg_frame_costs_only_itself():
    def erase_end(packet_index, packet):
        data = bytes(packet)
        return replace_data(packet, data[:-100] + bytes(4000) + data[-2:]) if packet_index == 10 else packet

    path = remux(write_recording("source.avi", 25, "mjpeg"), "video.avi", erase_end)
    assert read_stored_numbers(path, (0, 0.4), (0.2, 0.6), (0.44, 1)) == list_ranges((0, 10), None, (11, 25))


@pytest.fixture
def corrupt_recording():
    """Five seconds, of which 2.3 s to 3 s are corrupt."""
    pictures = [draw_numbered_frame(number) for number in range(50)]
    for number, picture in enumerate(pictures):
        picture[16:32] = generate_texture(number, (64, 16), 16)
    source = write_video("source.mp4", pictures, fps=10, **get_codec_arguments("h264"))
    return remux(source, "video.mp4", overwrite_packet(23, "zeros"))


def test_a_clip_that_touches_corruption_names_the_time(corrupt_recording, tmp_path):
    outcomes = encode_clips(corrupt_recording, (1, 2.3), (2, 3), (2.5, 4), (3, 5))
    assert [outcome.num_frames for outcome in outcomes[::3]] == [13, 20]
    assert [outcome.cause for outcome in outcomes[1:3]] == [
        f"its frame at {time} s is damaged" for time in ("2.300", "2.500")
    ]
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("decoder", ["decord", "ffmpeg"])
def test_other_decoders_store_no_concealed_frame(decoder, corrupt_recording, ffmpeg_program):
    pytest.importorskip(decoder)
    assert read_stored_numbers(corrupt_recording, (1, 2), (2, 3), decoder=decoder) == list_ranges((10, 20), None)


def test_windows_skip_corruption_and_report_it(corrupt_recording):
    ranges = []
    windows = list(video_windows(corrupt_recording, 1, on_corruption=lambda *bounds: ranges.append(bounds)))
    assert ranges == [(2.3, 3)]
    assert [read_numbers(window.decode_frame(0)[None])[0][0] for window in windows] == [0, 5, 10, 30, 35, 40]
    with pytest.warns(UserWarning, match="damaged from 2.300 s to 3.000 s"), pytest.raises(DecodeError, match="every"):
        list(video_windows(corrupt_recording, 10))


def test_windows_report_the_missing_end_of_a_truncated_file():
    path = write_recording("video.mp4", 50, fps=10, muxer={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: list_packets(path)[35][0]])
    ranges = []
    windows = list(video_windows(path, 1, on_corruption=lambda *bounds: ranges.append(bounds)))
    assert (ranges, windows[-1].end) == ([(3.5, 5)], 3.5)
