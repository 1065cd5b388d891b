"""Cut lists: frame-exact clips from long videos."""

import shutil
from fractions import Fraction
from pathlib import Path

import pytest
from archive_helpers import create_zip, read_files, write_files
from helpers import build_folder_dataset, hash_files, list_clip_ids, read_numbers, run_cli, write_clip

import vidprep
from vidprep.manifests.cut_list import parse_seconds, read_cut_list

SINGLE_KEYFRAME_OPTIONS = {
    "codec": "libx264",
    "options": {"crf": "12", "x264-params": "keyint=999:scenecut=0:bframes=2"},
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Three videos of 8 s at 25 fps."""
    directory = tmp_path_factory.mktemp("long") / "videos"
    for number, name in enumerate(["gate/Monday.mp4", "yard/Monday.mp4", "hall.mp4"]):
        write_clip(directory / name, number, 200, **SINGLE_KEYFRAME_OPTIONS)
    return directory


def build_cuts(source, rows, *options, header="video,label,start,end\n"):
    Path("cuts.csv").write_text(header + rows, "utf-8")
    return build_folder_dataset(source, "--annotations", "cuts.csv", *options)


def get_build_error(source, rows, *options, header="video,label,start,end\n"):
    Path("cuts.csv").write_text(header + rows, "utf-8")
    return run_cli("build", "folder", source, "--annotations", "cuts.csv", *options, expected_status=1)


def read_frame_ranges(data):
    """Return the first and last frame index of each clip, and check that it has all frames between them."""
    frame_ranges = {}
    for clip in data.clips():
        indices, _ = read_numbers(data.read_frames(clip.id))
        assert indices == list(range(indices[0], indices[-1] + 1))
        frame_ranges[clip.id] = indices[0], indices[-1]
    return frame_ranges


@pytest.mark.parametrize("decoder", ["av", "decord", "ffmpeg"])
def test_cuts_do_not_snap_to_keyframes(decoder, videos, ffmpeg_program):
    data = build_cuts(videos, "hall.mp4,a,1.48,2.48\nhall.mp4,b,2,8\n", "--decoder", decoder)
    assert read_frame_ranges(data) == {"hall@1.480-2.480": (37, 61), "hall@2.000-8.000": (50, 199)}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v.avi", {}),
        ("v.avi", {"options": {"bf": "2", "qmax": "2"}}),
        ("v.avi", {"codec": "mjpeg"}),
        ("v.mkv", {"codec": "libx264", "times": list(range(500, 600))}),
        ("v.ts", {"codec": "libx264"}),
        ("v.mpg", {"codec": "mpeg2video"}),
        ("v.h264", {"codec": "libx264"}),
    ],
)
def test_times_count_from_the_first_frame_in_any_container(name, options):
    write_clip(f"source/{name}", 0, 100, **options)
    assert list(read_frame_ranges(build_cuts("source", "v,a,1.48,2.48\nv,a,3,4\n")).values()) == [(37, 61), (75, 99)]


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_times_rounded_to_milliseconds_select_the_intended_frames(name):
    write_clip(name, 0, 100, codec="libx264", fps=Fraction(30000, 1001))
    step = 1001 / 30000
    rows = "".join(f"{name},a,{index * step:.3f},{(index + 10) * step:.3f}\n" for index in range(30, 40))
    assert list(read_frame_ranges(build_cuts(name, rows)).values()) == [(index, index + 9) for index in range(30, 40)]


@pytest.mark.parametrize(
    ("titles", "times"),
    [("Start (min),End (min)", "0.04,0.1"), ("start_ms,end_ms", "2400,6000"), ("start (frame),end (frame)", "60,150")],
)
def test_a_cut_in_any_unit_has_the_same_frames_and_an_id_in_seconds(titles, times, videos):
    data = build_cuts(videos, f"hall.mp4,a,{times}\n", header=f"video,label,{titles}\n")
    assert read_frame_ranges(data) == {"hall@2.400-6.000": (60, 149)}


@pytest.mark.parametrize(
    ("name", "fps", "first_timestamp"),
    [
        ("v.mp4", Fraction(30000, 1001), 0),
        ("v.mkv", Fraction(30000, 1001), 0),
        ("v.mkv", Fraction(30000, 1001), 7),  # Its timestamps are rounded up or down, relative to the first.
        ("v.mp4", 960, 0),
    ],
)
def test_frame_indices_select_exactly_those_frames(name, fps, first_timestamp):
    write_clip(name, 0, 62, codec="libx264", fps=fps, times=range(first_timestamp, first_timestamp + 62))
    rows = "".join(f"{name},a,{start},{start + 2}\n" for start in range(61))
    data = build_cuts(name, rows, header="video,label,start_frame,end_frame\n")
    assert list(read_frame_ranges(data).values()) == [(start, start + 1) for start in range(61)]


def test_a_cut_in_frames_is_tiled_and_has_background(videos):
    header = "video,label,start_frame,end_frame\n"
    data = build_cuts(videos, "hall,a,50,150\n", "--clip-seconds", 2, "--background", "calm", header=header)
    assert list(read_frame_ranges(data).values()) == [(0, 49), (50, 99), (100, 149), (150, 199)]
    assert [data.classes[clip.label] for clip in data.clips()] == ["calm", "a", "a", "calm"]


def test_a_variable_rate_is_cut_by_time():
    write_clip("source/v.mp4", 0, 20, codec="libx264", times=[*range(10), *range(50, 60)])
    assert list(read_frame_ranges(build_cuts("source", "v,a,0.2,2.2\n")).values()) == [(5, 14)]
    assert "no frame falls" in get_build_error("source", "v,a,1,1.5\n", "--out", "other")


def test_intervals_and_background_are_tiled_and_grouped_by_video(videos):
    rows = "gate/Monday.mp4,fight,1,3.5\nGATE\\monday,fight,6,7\nhall,,,\n"
    data = build_cuts(videos, rows, "--clip-seconds", 1, "--background", "calm")
    start_frames = {clip_id: first for clip_id, (first, _) in read_frame_ranges(data).items()}
    labels = {clip.id: data.classes[clip.label] for clip in data.clips()}
    assert [(start_frames[clip_id], labels[clip_id]) for clip_id in labels if clip_id.startswith("gate/Monday@")] == [
        (0, "calm"), (25, "fight"), (50, "fight"), (88, "calm"), (113, "calm"), (150, "fight"), (175, "calm"),
    ]  # fmt: skip
    assert [labels[clip_id] for clip_id in start_frames if clip_id.startswith("hall@")] == ["calm"] * 8
    assert {clip.num_frames for clip in data.clips()} == {25}
    assert len({clip.group for clip in data.clips()}) == 2
    assert "1.0 s are in no clip" in run_cli("info", "out")


def test_class_directories_can_be_tiled_without_a_cut_list(videos):
    run_cli("build", "folder", videos / "gate", videos / "yard", "--clip-seconds", 3, "--out", "out")
    data = vidprep.open_dataset("out")
    assert read_frame_ranges(data) == {
        f"{name}/Monday@{start}.000-{start + 3}.000": (25 * start, 25 * start + 74)
        for name in ("gate", "yard")
        for start in (0, 3)
    }
    assert len({clip.group for clip in data.clips()}) == 2


def test_a_zip_gives_the_same_bytes_and_a_rebuild_is_a_no_op(videos):
    rows = "gate/Monday.mp4,a,0,1\nyard/Monday.mp4,b,0.5,2\n"
    expected = hash_files(build_cuts(videos, rows).path)
    assert "nothing to do" in run_cli("build", "folder", videos, "--annotations", "cuts.csv", "--out", "out")
    write_files({"videos.zip": create_zip(read_files(videos, "mirror/"))})
    shutil.rmtree("out")
    assert hash_files(build_cuts("videos.zip", rows).path) == expected


def test_the_default_source_is_the_directory_of_the_cut_list(videos):
    shutil.copytree(videos, "work")
    Path("work/cuts.csv").write_text("video,label,start,end\nhall.mp4,a,0,1\n")
    run_cli("build", "folder", "--annotations", "work/cuts.csv")
    assert list_clip_ids(vidprep.open_dataset("data/folder")) == ["hall@0.000-1.000"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffVideo;Label;Start;End\r\nhall.mp4;a;1,48;2,48\r\n;;;\r\n",
        "Incidents, March\n\nFile name\tClass\tStart time (s)\tEnd time (s)\nHALL.MP4\ta\t1.48\t2.48\n",
        'end,start,notes,label,video\n"0:00:02,480",00:01.48,"a push, then more",a,C:\\footage\\hall.mp4\n',
    ],
)
def test_spreadsheet_dialects_of_a_cut_list_are_read(text, videos):
    assert read_frame_ranges(build_cuts(videos, text, header="")) == {"hall@1.480-2.480": (37, 61)}


@pytest.mark.parametrize(
    "text", ["75.5", "75,5", "1:15.5", "0:01:15.500", "00:01:15,5", "75.5 s", "75500 ms", "1m15.5s"]
)
def test_equivalent_time_formats_parse_to_the_same_value(text):
    assert parse_seconds(text) == Fraction(151, 2)


def test_a_no_break_space_in_a_label_is_read_as_a_space():
    (row,) = read_cut_list("video,label,start,end\nv,street\N{NO-BREAK SPACE}fight,1,2".encode(), "cuts.csv")
    assert row.label == "street fight"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("hall,a,2,1", "is not after its start"),
        ("hall,a,-1,2", "is not a time"),
        ("hall,a,0:75,2", "more than 59"),
        ("hall,a,1,", "both start and end"),
        ("hall,,1,2", "no label"),
        ("hall,a,7,9", "lasts 8.000 s"),
        ("hall,a,0 frames,250 frames", "ends at frame 250 (10.000 s), but hall lasts 8.000 s"),
        ("hall,A,1,2", "also spelt 'a'"),
        ("hall,a.,1,2", "also spelt 'a'"),
        ("hall,b,0,1.0", "the cut of line 2 another label"),
        ("Monday.mp4,a,1,2", "could be videos/gate/Monday.mp4 or videos/yard/Monday.mp4"),
        ("roof/Monday.mp4,a,1,2", "not in the sources"),
        ('hall,a,"1,234",1300.5', "ambiguous"),
        ("hall,a,1,5,2,5", "more cells than the header"),
    ],
)
def test_an_invalid_row_is_reported_with_its_line_number(row, cause, videos):
    output = get_build_error(videos, f"hall,a,0,1\n\n{row}\n")
    assert "line 4" in output
    assert cause in output


def test_an_interval_shorter_than_a_clip_is_not_dropped_silently(videos):
    assert "shorter than --clip-seconds (cuts.csv, line 3)" in get_build_error(
        videos, "hall,a,0,2\nhall,b,3,4\n", "--clip-seconds", 2
    )


def test_given_splits_are_kept_and_a_video_in_two_splits_is_a_leak(videos):
    rows = "hall,a,0,1,train\nhall,a,5,6,Test\ngate/Monday,a,0,1,train\n"
    data = build_cuts(videos, rows, header="video,label,start,end,split\n")
    assert list_clip_ids(data, "test") == ["hall@5.000-6.000"]
    assert list_clip_ids(data, "train", protocol="default-clean") == ["gate/Monday@0.000-1.000"]


def test_no_group_crosses_a_drawn_split():
    rows = []
    for number in range(24):
        write_clip(f"source/v{number}.avi", number, 25)
        rows.append(f"v{number},{'ab'[number // 12]},0,1,g{number // 3}\n")
    shutil.copy("source/v0.avi", "source/copy.avi")
    data = build_cuts("source", "".join(rows) + "copy,a,0,1,\n", header="video,label,start,end,group\n")
    run_cli("split", "out", "--folds", 4)
    run_cli("split", "out", "--test", 0.25)
    data = vidprep.open_dataset("out")
    assert len({clip.group for clip in data.clips()}) == 8
    assert len(data.protocols) == 6
    for protocol in data.protocols:
        splits = data.splits(protocol)
        assert all(splits[clip.id] == splits[clip.group] for clip in data.clips())
        assert protocol == "default" or {clip.label for clip in data.clips("test", protocol=protocol)} == {0, 1}
