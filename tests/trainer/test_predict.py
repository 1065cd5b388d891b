"""`vidprep predict`, and its sliding windows."""

import csv
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TINY_MODEL_ARGUMENTS,
    build_folder_dataset,
    draw_numbered_frame,
    generate_texture,
    generate_tinted_frames,
    read_numbers,
    run_cli,
    train_tiny_model,
    write_video,
)
from PIL import Image

import vidprep
from vidprep.loaders import ClipDataset, video_windows
from vidprep.trainer import load_checkpoint


def run_predict(checkpoint, video, *options):
    return json.loads(run_cli("predict", checkpoint, video, "--json", *TINY_MODEL_ARGUMENTS, *options))[0]


def list_windows(video, seconds, **options):
    """Each window's start, end and the numbers drawn on its frames."""
    windows = []
    for window in video_windows(video, seconds, **options):
        frames = np.stack([window.decode_frame(index) for index in range(len(window.times))])
        frame_numbers, _ = read_numbers(frames)
        windows.append((window.start, window.end, frame_numbers))
    return windows


def test_windows_cover_the_video_to_its_end():
    video = write_video("a.mp4", 23, "libx264", fps=10)
    assert list_windows(video, 1) == [
        (first / 10, first / 10 + 1, list(range(first, first + 10))) for first in (0, 5, 10, 13)
    ]
    assert [start for start, *_ in list_windows(write_video("b.mp4", 20, fps=10), 1, hop=1)] == [0, 1]
    assert list_windows(video, 5) == list_windows(video, 1, single_up_to=2.3) == [(0, 2.3, list(range(23)))]
    assert list_windows(video, 1, single_up_to=2.2) == list_windows(video, 1)


def test_damage_is_listed_and_the_rest_is_scored(trained_run_directory):
    video_path = write_video("a.avi", 100, fps=10)
    video_path.write_bytes(video_path.read_bytes()[: video_path.stat().st_size * 3 // 4])
    prediction = run_predict(trained_run_directory, video_path)
    (damage,) = prediction["damaged_ranges"]
    assert 5 < damage["start"] < damage["end"] == 10
    assert prediction["windows"][-1]["end"] == pytest.approx(damage["start"], abs=0.2)
    assert "0:00:10.000  not scored" in run_cli("predict", trained_run_directory, video_path, *TINY_MODEL_ARGUMENTS)


def test_a_model_trained_at_a_lower_rate_predicts_at_that_rate(colour_dataset_directory):
    source = colour_dataset_directory.with_name("source")
    dataset = build_folder_dataset(source, "--fps", 2)
    train_tiny_model(dataset.path)
    video_path = write_video("a.avi", 30, fps=10)
    prediction = run_predict("run", video_path, "--keyframes", "--threshold", 0.01)
    keyframe_times = {time for event in prediction["events"] for time in event["keyframes"]}
    assert keyframe_times
    assert keyframe_times <= {0, 0.5, 1, 1.5, 2, 2.5}


def test_consecutive_frames_of_a_time_lapse_form_one_event(trained_run_directory):
    frames = generate_tinted_frames("red", seed=0, frames=10)
    video_path = write_video("a.mkv", frames, "libx264", fps=10, times=range(0, 200, 20))
    (event,) = run_predict(trained_run_directory, video_path, "--window", 1, "--positive", "red")["events"]
    assert event["start"] == 0
    assert event["end"] > 18


def test_times_come_from_timestamps_and_gaps_have_no_window():
    times = [50, 51, 55, 59, 60, 1050, 1052]
    result = list_windows(
        write_video("a.mkv", [draw_numbered_frame(index) for index in range(7)], "libx264", fps=10, times=times),
        1,
        hop=1,
    )
    assert result[:2] == [(0, 1, [0, 1, 2, 3]), (1, 2, [4])]
    assert [(round(end), frames) for _, end, frames in result[2:]] == [(100, [5, 6])]


@pytest.mark.parametrize("size", [(64, 48), (48, 200), (640, 96)])
def test_the_whole_view_reaches_every_edge(size):
    frame = np.zeros((*size[::-1], 3), np.uint8)
    frame[:4, :4, 0] = frame[-4:, -4:, 2] = 255
    (window,) = video_windows(write_video("a.avi", [frame]), 1, views="whole", size=48, dtype=torch.uint8)
    video = window.video()
    assert len(video) * min(size) >= max(size)
    assert min(video[0, 0, 0, 0, 0], video[-1, 0, 2, -1, -1]) > 150


def test_a_window_is_the_tensor_that_a_build_and_a_loader_give(real_data_directory):
    data = build_folder_dataset(real_data_directory / "hmdb51", "--short-side", 200, "--quality", 70)
    options = {"views": "accurate", "size": 96}
    for split in ("train", "val", "test"):
        if not data.clips(split):
            continue
        for sample in ClipDataset(data, split, train=False, **options):
            source = next(
                path
                for path in real_data_directory.glob("hmdb51/**/*.avi")
                if path.stem == sample["id"].rpartition("/")[2]
            )
            (window,) = video_windows(source, 100, short_side=200, quality=70, **options)
            assert window.video().equal(sample["video"])


@pytest.mark.parametrize("views", ["centre", "whole", "2clip"])
def test_predict_agrees_with_eval(views, trained_run_directory, colour_dataset_directory):
    run_cli(
        "eval",
        trained_run_directory,
        "--data",
        colour_dataset_directory,
        "--views",
        views,
        "--backend",
        "cpu",
        "--out",
        "scores",
        *TINY_MODEL_ARGUMENTS,
    )
    rows = list(csv.DictReader(Path("scores/scores.csv").read_text().splitlines()))
    assert {row["predicted"] for row in rows} == {"red", "blue"}
    for row in rows:
        (window,) = run_predict(
            trained_run_directory, colour_dataset_directory.parent / f"source/{row['id']}.avi", "--views", views
        )["windows"]
        assert window["scores"] == [float(row["p(blue)"]), float(row["p(red)"])]


def test_predict_agrees_with_eval_for_a_model_on_frame_differences(colour_dataset_directory):
    settings = ["difference_seconds=0.2", "size=16x24", "crop=zoom", "views=stretch", "epochs=1"]
    train_tiny_model(colour_dataset_directory, *settings)
    options = ["--backend", "cpu", "--out", "scores", *TINY_MODEL_ARGUMENTS]
    run_cli("eval", "run", "--data", colour_dataset_directory, *options)
    row = next(csv.DictReader(Path("scores/scores.csv").read_text().splitlines()))
    prediction = run_predict("run", colour_dataset_directory.parent / f"source/{row['id']}.avi")
    assert prediction["views"] == "stretch"
    assert [window["scores"] for window in prediction["windows"]] == [[float(row["p(blue)"]), float(row["p(red)"])]]


def test_predict_writes_events_a_timeline_and_keyframes(trained_run_directory):
    colour_runs = [("blue", 30), ("red", 40), ("blue", 30), ("red", 20)]
    video = write_video(
        "=$\\bad{$.avi",
        [frame for colour, count in colour_runs for frame in generate_tinted_frames(colour, 7, count)],
        fps=10,
    )
    result = run_predict(trained_run_directory, video, "--hop", 1)
    assert [(event["class"], event["start"], event["end"]) for event in result["events"]] == [
        ("blue", 0, 3),
        ("red", 3, 7),
        ("blue", 7, 10),
        ("red", 10, 12),
    ]
    events = run_predict(trained_run_directory, video, "--positive", "red", "--keyframes")["events"]
    assert [(event["start"], event["end"]) for event in events] == [
        pytest.approx(span, abs=0.5) for span in [(3, 7), (10, 12)]
    ]
    assert all(event["start"] <= time < event["end"] for event in events for time in event["keyframes"])
    assert len(list(Path("predictions").glob("*.keyframes-*.png"))) == 2
    assert Image.open(f"predictions/{video}.timeline.png").width > 1000
    assert Path(f"predictions/{video}.events.csv").read_text().splitlines()[1].startswith("'=")
    assert len(Path(f"predictions/{video}.windows.csv").read_text().splitlines()) == 1 + 23


def test_unreadable_videos_do_not_prevent_the_others_from_being_scored(trained_run_directory):
    valid_videos = [write_video(f"{directory}/clip.avi", generate_tinted_frames("red", 1, 10)) for directory in "ab"]
    Path("bad.mp4").write_text("<html>")
    output = run_cli(
        "predict",
        trained_run_directory,
        valid_videos[0],
        "bad.mp4",
        "absent.mp4",
        valid_videos[1],
        *TINY_MODEL_ARGUMENTS,
        expected_status=1,
    )
    assert "Cannot read bad.mp4: not a video" in output
    assert "Cannot read absent.mp4: No such file" in output
    assert len(list(Path("predictions").glob("*.events.csv"))) == 2
    json_output = run_cli(
        "predict", trained_run_directory, "bad.mp4", valid_videos[0], "--json", *TINY_MODEL_ARGUMENTS, expected_status=1
    )
    assert [prediction["video"] for prediction in json.loads(json_output.splitlines()[0])] == [str(valid_videos[0])]
    with pytest.raises(vidprep.VidprepError, match="hop of 2 s"):
        list(video_windows(valid_videos[0], 1, hop=2))


def test_videos_can_be_read_in_several_threads():
    videos = [write_video(f"{seed}.avi", [generate_texture(seed, (360, 288))] * 60) for seed in range(4)]

    def read_windows(video):
        return torch.cat([window.video() for window in video_windows(video, 1, size=32)])

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(read_windows, videos)), map(read_windows, videos)))


def test_a_video_in_place_of_the_checkpoint_gets_a_hint(trained_run_directory):
    assert "checkpoint first" in run_cli("predict", write_video("v.avi", 3), trained_run_directory, expected_status=1)


def test_a_long_training_clip_does_not_disable_windows_and_events_do_not_overlap(trained_run_directory):
    checkpoint = load_checkpoint(trained_run_directory)
    checkpoint.data["longest_seconds"] = 60
    checkpoint.save(Path("long.pt"))
    frames = [frame for colour in ("blue", "red", "blue") for frame in generate_tinted_frames(colour, 7, 20)]
    events = run_predict("long.pt", write_video("v.avi", frames, fps=10))["events"]
    assert [event["class"] for event in events] == ["blue", "red", "blue"]
    assert all(first["end"] == second["start"] for first, second in itertools.pairwise(events))


def test_predict_overwrites_only_the_unedited_results_of_the_same_video(trained_run_directory):
    video, other_video = (write_video(f"{name}/v.avi", generate_tinted_frames("red", 1, 10)) for name in "ab")
    assert [Path(run_predict(trained_run_directory, path)["out"]).name for path in (video, other_video, video)] == [
        "v.avi",
        "v.avi.2",
        "v.avi",
    ]
    Path("predictions/v.avi.events.csv").write_text("corrected")
    assert Path(run_predict(trained_run_directory, video)["out"]).name == "v.avi.3"
    assert Path("predictions/v.avi.events.csv").read_text() == "corrected"


def test_mirrored_views_and_another_built_in_model_are_refused(trained_run_directory):
    assert "mirrored" in run_cli(
        "predict", trained_run_directory, "v.avi", "--views", "10crop", *TINY_MODEL_ARGUMENTS, expected_status=1
    )
    assert "model is 'tsn'" in run_cli("predict", trained_run_directory, "v.avi", "--model", "tsn", expected_status=1)
