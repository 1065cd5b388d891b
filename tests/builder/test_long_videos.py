"""One long video: shared among workers, read by ranges from a server, and stored at a lower rate."""

import itertools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from archive_helpers import create_zip, write_files
from helpers import (
    build_folder_dataset,
    draw_numbered_frame,
    hash_files,
    read_numbers,
    run_cli,
    write_image,
    write_long_video,
    write_video,
)
from http_server import serve_directory

import vidprep
from vidprep.builder.encode import encode
from vidprep.builder.ranges import divide_into_ranges
from vidprep.builder.settings import Settings
from vidprep.builder.tasks import ClipSpec, Failure, Task, create_clip_specs
from vidprep.manifests.recipe import Span
from vidprep.media import VideoDecoder


def list_stored_frames(dataset):
    return sorted(read_numbers(dataset.read_frames(clip.id))[0] for clip in dataset.clips())


def divide_tiles(video, worker_count):
    tiles = create_clip_specs("0" * 64, [Span(Fraction(second), Fraction(second + 1)) for second in range(25)])
    with VideoDecoder(video) as decoder:
        return tiles, divide_into_ranges(tiles[::-1], decoder.index, worker_count)


def test_ranges_cover_the_cuts_in_order_and_start_at_keyframes():
    tiles, ranges = divide_tiles(write_long_video("long.mp4", keyframe_interval=30), worker_count=2)
    assert list(itertools.chain(*ranges)) == tiles
    assert len(ranges) > 2
    assert all(clips[0].span.start % 3 == 0 for clips in ranges)


def test_probing_sends_a_heartbeat_for_every_packet():
    """Without them, measuring a long video would count as a hang."""
    task = Task(write_long_video("long.mkv"), (ClipSpec("digest"),), Settings(), Path(), is_probe=True)
    heartbeats = itertools.count()
    (outcome,) = encode(task, lambda: next(heartbeats))
    assert not isinstance(outcome, Failure)
    assert next(heartbeats) >= 250


def test_a_video_with_one_keyframe_is_not_divided():
    tiles, ranges = divide_tiles(write_long_video("long.mp4", keyframe_interval=1000), worker_count=8)
    assert ranges == [tiles]


def test_the_number_of_workers_and_the_kind_of_source_change_no_byte():
    video = write_long_video("source/a/long.mp4")
    write_files({"source.zip": create_zip({"a/long.mp4": video.read_bytes()})})
    dataset = build_folder_dataset("source", "--clip-seconds", 1, "--workers", 1)
    assert list_stored_frames(dataset) == np.arange(250).reshape(25, 10).tolist()
    build_folder_dataset("source.zip", "--clip-seconds", 1, "--workers", 3, output_directory="shared")
    assert hash_files("shared") == hash_files("out")


@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.ts"])
def test_a_video_at_a_url_is_downloaded_once_and_then_read_by_ranges(name):
    video = write_long_video(f"site/{name}", size=(256, 192), has_noise=True)
    Path("cuts.csv").write_text(f"video,label,start,end\n{name},a,20,21\n")
    with serve_directory("site") as server:
        dataset = build_folder_dataset(f"{server.url}/{name}", "--annotations", "cuts.csv")
    assert list_stored_frames(dataset) == [list(range(200, 210))]
    assert server.bytes_sent < 1.6 * video.stat().st_size
    build_folder_dataset(video, "--annotations", "cuts.csv", output_directory="local")
    assert hash_files("out") == hash_files("local")


def test_fps_stores_the_frame_on_screen_and_is_a_setting_of_the_dataset():
    write_video("source/a/fast.avi", 25, fps=25)
    write_video("source/a/slow.avi", 4, fps=4)
    dataset = vidprep.build_dataset("folder", "source", output_directory="out", fps=10)
    assert list_stored_frames(dataset) == [[0, 1, 2, 3], [0, 2, 5, 7, 10, 12, 15, 17, 20, 22]]
    assert [clip.fps for clip in dataset.clips()] == [10, 4]
    assert dataset.description["settings"]["fps"] == 10
    assert "nothing to do" in run_cli("build", "folder", "source", "--out", "out", "--fps", "10,0")
    assert "fps 10.0, not None" in run_cli("build", "folder", "source", "--out", "out", expected_status=1)


def test_windows_at_a_lower_rate_have_the_pixels_that_a_build_stores():
    video = write_video("source/train/a/v.avi", 25, fps=25)
    dataset = vidprep.build_dataset("folder", "source", fps=10)
    options = {"segments": 4, "size": 32, "stride": 2}
    (window,) = vidprep.loaders.video_windows(video, 1, fps=10, **options)
    assert (window.end, len(window.times)) == (1, 10)
    assert window.video()[0].equal(vidprep.loaders.ClipDataset(dataset, "train", train=False, **options)[0]["video"])


def test_fps_is_refused_for_images_and_for_invalid_rates():
    write_image("source/a/clip/1.jpg", draw_numbered_frame(0))
    assert "no times, which --fps needs" in run_cli("build", "folder", "source", "--fps", 5, expected_status=1)
    for rate in ("0", "-1", "nan", "1/0", "fast"):
        assert "not a frame rate" in run_cli("build", "folder", "source", f"--fps={rate}", expected_status=2)
