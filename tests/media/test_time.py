"""The rate is the true one, and times are those that a player shows."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import build_folder_dataset, draw_numbered_frame, list_clip_ids, read_numbers, run_cli, write_video
from recordings import (
    concatenate,
    encode_clips,
    list_packets,
    list_ranges,
    read_stored_numbers,
    remux,
    shift_transport_timestamps,
    write_recording,
)

from vidprep.media import VideoDecoder
from vidprep.media.timestamps import compute_intervals

STREAM_STRUCTURES = [("h264", 0), ("h264", 3), ("hevc", 3), ("mpeg2video", 2)]


def assert_constant_rate(path, frame_count, rate):
    """Check the rate and every frame's time, and that each second has the right frames."""
    with VideoDecoder(path) as decoder:
        assert decoder.frame_rate == decoder.index.frame_rate == rate
        times = [float(decoder.index.get_time(frame_index)) for frame_index in range(len(decoder.index))]
    assert times == pytest.approx(np.arange(frame_count) / rate, abs=0.0005)
    seconds = range(frame_count // rate)
    assert read_stored_numbers(path, *((second, second + 1) for second in seconds)) == list_ranges(
        *((second * rate, (second + 1) * rate) for second in seconds)
    )
    assert read_stored_numbers(path) == [list(range(frame_count))]


@pytest.mark.parametrize(
    ("codec", "suffix", "rate"),
    [
        ("h264", "h264", 10),
        ("hevc", "hevc", 12),
        ("mpeg2video", "m2v", 30),
        ("mpeg4", "m4v", 10),
        ("h264", "avi", 10),
        ("mpeg4", "avi", 10),
        ("mpeg2video", "avi", 25),
        ("mpeg2video", "mpg", 25),
        ("h264", "flv", 30),
    ],
)
def test_streams_with_b_frames_and_few_timestamps(codec, suffix, rate):
    arguments = {"format": "m4v"} if suffix == "m4v" else {}
    path = write_recording(f"video.{suffix}", 60, codec, fps=rate, structure={"b_frames": 2}, **arguments)
    assert_constant_rate(path, 60, rate)


def test_dv_has_the_rate_of_its_television_standard():
    path = write_video("video.dv", [draw_numbered_frame(number, size=(720, 576)) for number in range(3)], "dvvideo")
    assert encode_clips(path)[0].fps == 25


@pytest.mark.parametrize(("codec", "suffix"), [("vp8", "webm"), ("h264", "mkv"), ("h264", "flv"), ("flv", "flv")])
def test_uneven_millisecond_timestamps_give_their_mean_rate(codec, suffix):
    times = np.arange(60) * 1000 // 30 + np.random.default_rng(0).integers(0, 15, 60)
    path = write_recording(f"video.{suffix}", 60, codec, fps=1000, times=times.tolist())
    assert encode_clips(path)[0].fps == pytest.approx(30, abs=0.1)


def test_a_stated_rate_that_the_timestamps_contradict_is_replaced():
    assert_constant_rate(write_recording("video.mkv", 30, fps=30, times=list(range(0, 90, 3))), 30, 10)


def test_a_few_dropped_frames_leave_the_stated_rate():
    times = [time for time in range(40) if time % 10 != 5]
    assert encode_clips(write_recording("video.avi", len(times), "mpeg4", times=times))[0].fps == 25


@pytest.mark.parametrize(("codec", "b_frames"), STREAM_STRUCTURES)
@pytest.mark.parametrize(
    ("packet_indices", "seconds"),
    [([25], 1.5), ([26], -1.02), ([20], 0.25), ([31, 32], 500), (range(30, 75), -1), (range(34, 75), -1.3)],
    ids=["late", "early", "late keyframe", "two late", "step back", "step back within a GOP"],
)
def test_a_spike_or_a_step_back_is_closed_up(codec, b_frames, packet_indices, seconds):
    path = write_recording("video.ts", 75, codec, structure={"b_frames": b_frames})
    shift_transport_timestamps(path, range(75), 10)
    shift_transport_timestamps(path, packet_indices, seconds)
    assert_constant_rate(path, 75, 25)


def test_a_step_back_in_millisecond_timestamps_adds_no_rounding_error():
    def step_back(packet_index, packet):
        packet.pts += 5000 if packet_index < 32 else 4033
        return packet

    assert_constant_rate(remux(write_recording("source.mkv", 90, fps=30), "video.mkv", step_back), 90, 30)


def test_the_clock_of_a_transport_stream_may_overflow():
    path = write_recording("video.ts", 50, structure={"b_frames": 2})
    shift_transport_timestamps(path, range(50), -1)
    assert_constant_rate(path, 50, 25)


@pytest.mark.parametrize(
    ("codec", "b_frames", "suffix"),
    [
        *((codec, b_frames, "ts") for codec, b_frames in STREAM_STRUCTURES),
        ("mpeg2video", 2, "mpg"),
        ("h264", 2, "h264"),
    ],
)
def test_joined_recordings_play_one_after_the_other(codec, b_frames, suffix):
    first = write_recording(f"first.{suffix}", 37, codec, structure={"b_frames": b_frames})
    second = write_recording(f"second.{suffix}", range(37, 75), codec, structure={"b_frames": b_frames})
    if suffix == "ts":
        shift_transport_timestamps(first, range(37), 3600)
    assert_constant_rate(concatenate(f"video.{suffix}", first, second), 75, 25)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_timestamps_that_were_assigned_in_decode_order(codec):
    def use_decode_order(packet_index, packet):
        packet.pts = packet.dts = packet_index * packet.duration
        return packet

    source = write_recording("source.mp4", 50, codec, structure={"b_frames": 3})
    assert_constant_rate(remux(source, "video.mp4", use_decode_order), 50, 25)


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg2video", "mpeg4"])
def test_a_recording_that_starts_within_a_gop_starts_at_its_first_keyframe(codec):
    source = write_recording("source.ts", 60, codec, structure={"gop": 12, "b_frames": 2, "open_gop": True})
    path = remux(source, "video.ts", lambda packet_index, packet: packet if packet_index >= 4 else None)
    assert read_stored_numbers(path) == list_ranges((12, 60))
    assert read_stored_numbers(path, (0, 0.4), (1, 1.4)) == list_ranges((12, 22), (37, 47))


@pytest.mark.parametrize(
    ("codec", "suffix", "b_frames"),
    [
        ("h264", "mkv", 0),
        ("h264", "mp4", 3),
        ("hevc", "ts", 3),
        ("vp8", "webm", 0),
        ("mjpeg", "avi", 0),
        ("h264", "avi", 3),
        ("mpeg4", "avi", 2),
    ],
)
def test_a_pause_is_kept_and_does_not_lower_the_rate(codec, suffix, b_frames):
    times = [*range(30), *range(70, 100)]
    path = write_recording(f"video.{suffix}", 60, codec, fps=10, times=times, structure={"b_frames": b_frames})
    with VideoDecoder(path) as decoder:
        assert (decoder.index.frame_rate, decoder.index.duration, decoder.index.pauses) == (10, 10, [(3, 7)])
    assert read_stored_numbers(path, (2, 3), (4, 5), (8, 9)) == list_ranges((20, 30), None, (40, 50))


def test_tiles_start_again_after_a_pause_and_are_never_empty():
    write_recording("source/a/paused.mkv", 45, fps=10, times=[*range(25), *range(63, 83)])
    write_recording("source/a/slow.mkv", range(100, 103), fps=1, times=[0, 2, 4])
    data = build_folder_dataset("source", "--clip-seconds", 1)
    numbers = {clip_id: read_numbers(data.read_frames(clip_id))[0] for clip_id in list_clip_ids(data)}
    assert numbers == {
        "a/paused@0.000-1.000": list(range(10)),
        "a/paused@1.000-2.000": list(range(10, 20)),
        "a/paused@6.300-7.300": list(range(25, 35)),
        "a/paused@7.300-8.300": list(range(35, 45)),
        "a/slow@0.000-1.000": [100],
        "a/slow@2.000-3.000": [101],
        "a/slow@4.000-5.000": [102],
    }


def test_a_pause_gives_no_background_clip():
    write_recording("source/paused.mkv", 20, fps=10, times=[*range(10), *range(50, 60)])
    Path("cuts.csv").write_text("video,label,start,end\npaused,a,0,1\npaused,a,5,5.5\n")
    data = build_folder_dataset("source", "--annotations", "cuts.csv", "--background", "b")
    assert sorted(list_clip_ids(data)) == ["paused@0.000-1.000", "paused@5.000-5.500", "paused@5.500-6.000"]


def test_tiles_in_the_missing_end_of_a_truncated_file_are_reported():
    path = write_recording("source/a/video.mp4", 40, fps=10, muxer={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: list_packets(path)[20][0]])
    output = run_cli("build", "folder", "source", "--clip-seconds", 1, expected_status=1)
    assert [f"video@{second}.000" in output for second in range(4)] == [False, False, True, True]


def test_a_pause_in_a_program_stream_is_kept():
    times = [*range(30), *range(130, 160)]
    path = write_recording("video.mpg", 60, "mpeg2video", size=(640, 480), times=times)
    with VideoDecoder(path) as decoder:
        ((start, end),) = decoder.index.pauses
        assert (end - start, decoder.index.duration) == (4, Fraction(160, 25))


def test_hidden_vp8_frames_have_no_index():
    pictures = [np.roll(draw_numbered_frame(0), shift, axis=1) for shift in range(40)]
    path = write_video("source.webm", pictures, "libvpx", options={"b": "200k"})

    def hide_frame(packet_index, packet):
        if packet_index == 7:
            memoryview(packet)[0] &= ~0x10
        return packet

    path = remux(path, "video.webm", hide_frame)
    with av.open(path) as container, VideoDecoder(path) as decoder:
        assert len(decoder.index) == len(list(container.decode())) == 39


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([0, 10, np.nan, 30, 40], [10, 10, 10, 10]),
        ([90, 10, 20, 30], [10, 10, 10]),
        ([0, 10, 20, 15, 25, 35], [10, 10, 10, 10, 10]),
        ([0, 10, 20, 20, 40, 50], [10, 10, 10, 10, 10]),
        ([0, 10, 20, 900, 500, 510, 520], [10, 10, 10, 470, 10, 10]),
        ([0, 0, 20, 20, 40, 40], [10, 10, 10, 10, 10]),
        ([5, 5, 5], [7, 7]),
        ([np.nan, np.nan], [7]),
    ],
)
def test_intervals_are_repaired(timestamps, expected):
    assert compute_intervals(np.array(timestamps, float), 7, lambda: None).tolist() == expected


@pytest.mark.parametrize("muxer", [{}, {"mpegts_pmt_start_pid": "4352", "mpegts_service_id": "5"}])
def test_a_transport_stream_that_continues_under_another_pid_is_refused(muxer):
    first = write_recording("first.ts", range(20))
    second = write_recording("second.ts", range(20, 40), muxer=muxer | {"mpegts_start_pid": "512"})
    (failure,) = encode_clips(concatenate("joined.ts", first, second))
    assert "another PID" in failure.cause
