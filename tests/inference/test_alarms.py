"""Events, and their scores against a list of incidents."""

import json
from pathlib import Path

import pytest
from colour_model import create_colour_model, write_colour_video
from helpers import TINY_MODEL_ARGUMENTS, run_cli

import vidprep
from vidprep.errors import DecodeError, UsageError
from vidprep.inference import DroppedWindows, ScoredWindow, evaluate_alarms, predict_videos
from vidprep.inference.events import EventRules, EventTracker
from vidprep.manifests import SPLITS

_HEADER = "video,label,start,end\n"


@pytest.fixture(scope="module")
def recordings_directory(tmp_path_factory):
    """gate.mp4 is red from 2 s to 5 s and from 7 s to 8 s, of 12 s. yard.mp4 is blue for 6 s."""
    directory = tmp_path_factory.mktemp("recordings")
    write_colour_video(directory / "gate.mp4", ("blue", 20), ("red", 30), ("blue", 20), ("red", 10), ("blue", 40))
    write_colour_video(directory / "yard.mp4", ("blue", 60))
    return directory


def evaluate_rows(videos, rows, **options):
    Path("cuts.csv").write_text(_HEADER + rows)
    return evaluate_alarms(create_colour_model(), videos, "cuts.csv", hop_seconds=1, **options)


def track_events(pattern, min_duration_seconds=0, merge_gap_seconds=0):
    """Each character is a window of 1 s: `+` is positive, `-` negative and `x` dropped. Return (start, end, alarm)."""
    rules = EventRules(
        positive_class="fight",
        threshold=0.5,
        min_duration_seconds=min_duration_seconds,
        merge_gap_seconds=merge_gap_seconds,
    )
    tracker = EventTracker(rules)
    events = []
    for start, character in enumerate(pattern):
        if character == "x":
            tracker.add_dropped_windows(DroppedWindows(start, start + 1, window_count=1))
            continue
        probabilities = {"fight": 0.9 if character == "+" else 0.1}
        events.append(
            tracker.add_window(ScoredWindow("a", start, start + 1, probabilities, start, start + 0.9, 10)).ended
        )
    events.append(tracker.close_event())
    return [(event.start_seconds, event.end_seconds, event.alarm_seconds) for event in events if event]


def test_events_have_a_minimum_duration_and_bridge_short_gaps():
    assert track_events("+--+++-+") == [(0, 1, 1), (3, 6, 4), (7, 8, 8)]
    assert track_events("+--+++-+", min_duration_seconds=2) == [(3, 6, 5)]
    assert track_events("+--+++-+", merge_gap_seconds=1) == [(0, 1, 1), (3, 8, 4)]
    assert track_events("+-+---+", min_duration_seconds=3, merge_gap_seconds=1) == [(0, 3, 3)]


def test_dropped_windows_neither_split_an_event_nor_keep_a_finished_one_open():
    assert track_events("+xx+") == [(0, 4, 1)]
    assert track_events("+x-x-x+") == [(0, 1, 1), (6, 7, 7)]


def test_recall_false_alarms_and_delay(recordings_directory):
    rows = "gate.mp4,red,1.5,3\nGATE,Red,2.5,4\ngate.mp4,red,8,9\ngate.mp4,blue,10,11\nyard.mp4,,,\nother.mp4,red,1,2\n"
    report = evaluate_rows(recordings_directory, rows, positive="red")
    assert report["hours"] == pytest.approx(18 / 3600)
    assert report["metrics"] == {
        "threshold": 0.5,
        "incidents": 2,
        "detected": 1,
        "recall": 0.5,
        "false_alarms": 1,
        "false_alarms_per_hour": pytest.approx(200),
        "calm_time_in_alarm": pytest.approx(2 / 14.5, abs=1e-6),
        "median_delay_seconds": 1.5,
        "max_delay_seconds": 1.5,
    }
    outcomes = [(match["outcome"], match["start"], match["end"]) for match in report["matches"]]
    assert outcomes == [("detected", 1.5, 4), ("false alarm", 7, 8), ("missed", 8, 9)]
    assert report["unscored_videos"] == ["other.mp4"]
    assert report["metrics"] in report["curve"]
    assert report["curve"][-1]["detected"] == 0
    assert json.loads(Path("predictions/cuts.csv.alarms.json").read_text()) == report
    assert Path("predictions/cuts.csv.alarms.png").read_bytes().startswith(b"\x89PNG")


def test_a_minimum_duration_removes_a_false_alarm_and_adds_delay(recordings_directory):
    Path("cuts.csv").write_text("Incidents;;;\nVideo;Label;start_frame;end_frame\n;;;\ngate.mp4;red;20;50\n")
    report = evaluate_alarms(
        create_colour_model(), recordings_directory, "cuts.csv", hop_seconds=1, min_duration_seconds=2
    )
    assert (report["metrics"]["false_alarms"], report["metrics"]["median_delay_seconds"]) == (0, 2)
    assert report["positive"] == "red"
    assert report["unlisted_videos"] == [str(recordings_directory / "yard.mp4")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("gaet.mp4,red,1,2\nyard.mp4,,,\n", r"names gaet\.mp4, which is not among the sources"),
        ("gate.mp4,fight,1,2\n", r"line 2.*'fight' is not one of the model's classes \(blue, red\)"),
        ("gate.mp4,red,1,2\ngate.mp4,blue,3,4\n", "Set --positive"),
        ("gate.mp4,red,1,2:00\n", r"ends at 120\.000 s"),
    ],
)
def test_an_invalid_list_is_refused_before_any_video_is_scored(rows, message, recordings_directory):
    with pytest.raises(UsageError, match=message):
        evaluate_rows(recordings_directory, rows)
    assert not Path("predictions").exists()


def test_no_report_omits_an_unreadable_video():
    Path("bad.mp4").write_text("<html>")
    with pytest.raises(DecodeError, match=r"bad\.mp4"):
        evaluate_rows("bad.mp4", "bad.mp4,red,1,2\n")
    assert not list(Path("predictions").iterdir())


def test_the_command_prints_the_report_and_its_settings(recordings_directory, trained_run_directory):
    Path("cuts.csv").write_text(_HEADER + "yard.mp4,,,\n")
    arguments = ["predict", trained_run_directory, recordings_directory / "yard.mp4", *TINY_MODEL_ARGUMENTS]
    output = run_cli(*arguments, "--annotations", "cuts.csv", "--positive", "blue", "--merge-gap", "1,5")
    assert "Window 1 s, hop 0.5 s, views whole" in output
    assert "0 of 0 incidents detected, and 1 false alarms" in output
    assert "600.0" in output


def test_ctrl_c_closes_the_open_event_of_a_file(recordings_directory):
    def interrupt_at_first_event(update):
        if update["type"] == "event_start":
            raise KeyboardInterrupt

    predictions = []
    callbacks = {"on_update": interrupt_at_first_event, "on_prediction": predictions.append}
    with pytest.raises(KeyboardInterrupt):
        predict_videos(create_colour_model(), recordings_directory, positive="red", hop_seconds=1, **callbacks)
    (prediction,) = predictions
    assert prediction["interrupted"]
    assert Path("predictions/gate.mp4.events.csv").read_text().splitlines()[1].startswith("gate.mp4,red,2.0,3.0,")


def test_the_report_names_the_videos_that_the_model_trained_on_or_chose_its_epoch_on(
    trained_run_directory, colour_dataset_directory
):
    dataset = vidprep.open_dataset(colour_dataset_directory)
    source_directory = colour_dataset_directory.with_name("source")
    paths = [next(source_directory.glob(f"*/{Path(dataset.clips(split)[0].id).name}.avi")) for split in SPLITS]
    Path("cuts.csv").write_text(_HEADER + "".join(f"{path.name},red,,\n" for path in paths))
    output = run_cli("predict", trained_run_directory, *paths, "--annotations", "cuts.csv", *TINY_MODEL_ARGUMENTS)
    assert "Not a held-out score" in output
    report = json.loads(Path("predictions/cuts.csv.alarms.json").read_text())
    assert report["seen_videos"] == [str(path) for path in paths[:2]]
