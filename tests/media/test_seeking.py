"""Any selection of frames has the pixels of decoding from the start, and costs only what it needs."""

import io
import pickle
from fractions import Fraction

import numpy as np
import pytest
from recordings import (
    concatenate,
    encode_clips,
    hash_reference_frames,
    hash_selection,
    list_packets,
    read_stored_numbers,
    remux,
    replace_data,
    write_recording,
)

from vidprep.errors import DecodeError, UsageError
from vidprep.manifests.recipe import Span
from vidprep.media import VideoDecoder
from vidprep.media.packet_decoder import PacketDecoder

FORMATS = [
    *(("h264", suffix) for suffix in ("mp4", "mkv", "ts", "m2ts", "flv", "avi", "h264", "mpg")),
    *(("hevc", suffix) for suffix in ("mp4", "mkv", "ts", "hevc")),
    *(("mpeg2video", suffix) for suffix in ("ts", "mpg", "mov", "m2v")),
    *(("mpeg4", suffix) for suffix in ("avi", "mp4")),
    ("vp8", "webm"),
    ("vp9", "webm"),
    ("av1", "mp4"),
    ("wmv2", "asf"),
    ("flv", "flv"),
]


def write_random_recording(codec, suffix, random):
    """Draw a GOP structure, a variable rate where the container has one, and an edit list for MP4."""
    frame_count = 70
    has_b_frames = codec in ("h264", "hevc", "mpeg2video", "mpeg4")
    structure = {
        "gop": int(random.integers(6, 15)),
        "b_frames": int(random.choice([0, 2, 3, 5])) if has_b_frames else 0,  # From 3 on, they form a pyramid.
        "open_gop": bool(random.integers(2)),
    }
    has_variable_rate = suffix in ("mp4", "mkv", "ts", "webm", "flv") and random.integers(2)
    times = np.cumsum(random.integers(1, 4, frame_count)).tolist() if has_variable_rate else None
    path = write_recording(f"video.{suffix}", frame_count, codec, structure=structure, times=times)
    if suffix != "mp4" or random.integers(3) == 0:
        return path
    skipped_frames = int(random.integers(1, 25))

    def move_start(packet_index, packet):  # The muxer writes an edit list that hides negative timestamps.
        shift = int(Fraction(skipped_frames, 25) / Fraction(packet.time_base.numerator, packet.time_base.denominator))
        packet.pts -= shift
        packet.dts -= shift
        return packet

    return remux(path, "edited.mp4", move_start)


def assert_selections_are_exact(path, random):
    expected = hash_reference_frames(path)
    with VideoDecoder(path) as decoder:
        index = pickle.loads(pickle.dumps(decoder.index))
        assert hash_selection(decoder, range(len(index))) == expected
    with VideoDecoder(io.BytesIO(path.read_bytes()), index) as decoder:
        for _ in range(5):
            start = int(random.integers(len(index)))
            contiguous = list(range(start, min(len(index), start + int(random.integers(1, 12)))))
            sparse = np.unique(random.integers(len(index), size=random.integers(1, 9))).tolist()
            for selection in (contiguous, sparse):
                assert hash_selection(decoder, selection) == [expected[frame] for frame in selection], selection
    return index


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("codec", "suffix"), FORMATS)
def test_seeking_equals_decoding_from_the_start(codec, suffix, seed):
    random = np.random.default_rng([seed, *f"{codec}.{suffix}".encode()])
    assert_selections_are_exact(write_random_recording(codec, suffix, random), random)


@pytest.mark.parametrize(
    ("codec", "extra"),
    [
        ("h264", ":intra-refresh=1"),
        ("h264", ":interlaced=1:cqm=jvt:slices=2"),
        ("hevc", ":temporal-layers=3"),
        ("hevc", ":radl=2"),
    ],
)
def test_seeking_is_exact_in_unusual_streams(codec, extra):
    path = write_recording("video.mp4", 60, codec, structure={"b_frames": 3, "extra": extra})
    assert_selections_are_exact(path, np.random.default_rng(0))


def test_a_keyframe_that_relies_on_changed_parameter_sets_is_not_a_seek_point():
    first = write_recording("first.h264", 20)
    second = write_recording("second.h264", range(20, 60), size=(96, 64))
    packets = [data for _, data in list_packets(second)]
    idr_start_code = b"\0\0\1\x65"
    later_packets = [data[max(0, data.find(idr_start_code)) :] for data in packets[1:]]
    second.write_bytes(b"".join([packets[0], *later_packets]))
    index = assert_selections_are_exact(concatenate("video.h264", first, second), np.random.default_rng(0))
    assert index.seek_points.frame_indices[-1] == 20


@pytest.fixture
def decoded_packets(monkeypatch):
    """The indices of the packets whose frames are decoded."""
    packet_indices = []
    decode_packet = PacketDecoder.decode_packet

    def record_packet(self, packet_index, packet, *, skips_frame=False):
        if not skips_frame:
            packet_indices.append(packet_index)
        return decode_packet(self, packet_index, packet, skips_frame=skips_frame)

    monkeypatch.setattr(PacketDecoder, "decode_packet", record_packet)
    return packet_indices


class CountingFile(io.BytesIO):
    read_bytes = 0

    def read(self, size=-1):
        data = super().read(size)
        self.read_bytes += len(data)
        return data


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_late_frame_needs_only_its_own_gop(suffix, decoded_packets):
    def add_filler(packet_index, packet):
        filler = b"\x0c" + b"\xff" * 200_000 + b"\x80"
        prefix = b"\0\0\1" if suffix in ("avi", "ts") else len(filler).to_bytes(4)
        return replace_data(packet, bytes(packet) + prefix + filler)

    source = write_recording(f"source.{suffix}", 200)
    data = remux(source, f"video.{suffix}", add_filler).read_bytes()
    with VideoDecoder(io.BytesIO(data)) as decoder:
        index = decoder.index
    decoded_packets.clear()
    with VideoDecoder(file := CountingFile(data), index) as decoder:
        assert hash_selection(decoder, [183]) == hash_reference_frames(source)[183:184]
    assert decoded_packets == [0, 180, 181, 182, 183]
    assert file.read_bytes < len(data) / 4


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2video", "mpeg4"])
def test_unselected_frames_that_nothing_refers_to_are_not_decoded(codec, decoded_packets):
    path = write_recording("video.mkv", 31, codec, structure={"gop": 40, "b_frames": 2, "extra": ":b-pyramid=0"})
    with VideoDecoder(path) as decoder:
        assert len(decoder.index) == 31
        decoded_packets.clear()
        assert hash_selection(decoder, [4, 30]) == hash_reference_frames(path)[4::26]
    assert len(decoded_packets) == 12


def test_the_index_is_compact_and_immutable():
    with VideoDecoder(write_recording("video.avi", 250, "mpeg4")) as decoder:
        assert len(pickle.dumps(decoder.index)) < 40 * 250 + 1500
        with pytest.raises(ValueError, match="read-only"):
            decoder.index.ticks[0] = 1
        with pytest.raises(UsageError, match="ascending"):
            list(decoder.decode_frames([3, 2]))


def test_the_index_of_another_file_is_refused():
    with VideoDecoder(write_recording("first.mp4", 30)) as decoder:
        index = decoder.index
    with (
        VideoDecoder(write_recording("second.mp4", range(30, 60)), index) as decoder,
        pytest.raises(DecodeError, match="differs from the frame index"),
    ):
        list(decoder.decode_frames([25]))


@pytest.mark.parametrize(
    ("source_rate", "fps", "cuts", "expected"),
    [
        (25, 5, [], [[0, 5, 10, 15, 20, 25]]),
        (25, 10, [], [[0, 2, 5, 7, 10, 12, 15, 17, 20, 22, 25, 27]]),
        (25, 5, [(0.12, 0.6), (0.5, 1)], [[3, 8, 13], [13, 17, 22]]),
        (30, 10, [(0, 0.5)], [[0, 3, 6, 9, 12]]),
        (Fraction(30000, 1001), 30, [], [list(range(30))]),
        (25, 60, [], [list(range(30))]),
    ],
)
def test_a_lower_rate_stores_the_frame_on_screen(source_rate, fps, cuts, expected):
    path = write_recording("video.mkv", 30, fps=source_rate, structure={"b_frames": 2})
    assert read_stored_numbers(path, *cuts, fps=fps) == expected
    assert encode_clips(path, *cuts, fps=fps)[0].fps == pytest.approx(min(fps, source_rate))


def test_a_lower_rate_repeats_no_frame_in_a_gap():
    with VideoDecoder(write_recording("video.mp4", 8, times=[0, 1, 2, 3, 21, 22, 26, 27])) as decoder:
        assert decoder.index.select_frames(Span(Fraction(0), Fraction(11, 10)), 5).tolist() == [0, 3, 5]
