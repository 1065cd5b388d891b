"""`vidprep report --run`, in Chromium."""

import base64
import csv
import io
import json
import re
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from browser import open_browser_tab
from helpers import build_folder_dataset, read_numbers, run_cli, run_program, wait_until, write_clip

import vidprep
from vidprep.errors import CorruptDataError, UsageError
from vidprep.reporting import run_report, write_report
from vidprep.reporting.clip_video import encode_clip_video
from vidprep.reporting.score_curves import compute_calibration, compute_roc_curves
from vidprep.scores import SplitScores, get_clip_groups, hash_protocol_content

UNSAFE_TEXT = "<img src=x onerror=document.title=1>{{ 7 * 7 }}&amp;"
UNSAFE_CAMERA = "</script><script>document.title=2</script><!--"
CLASSES = [UNSAFE_TEXT, "calm"]
# For each clip in id order. The first four are of the first class.
CALM_PROBABILITIES = np.array([0.7, 0.99, 0.1, 0.2, 0.15, 0.9, 0.8, 0.6])


@pytest.fixture(scope="module")
def browser_tab(tmp_path_factory):
    with open_browser_tab(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def camera_dataset(tmp_path_factory):
    """Two cuts from each of four videos, with a `camera` column."""
    directory = tmp_path_factory.mktemp("cameras")
    rows = [["video", "label", "start", "end", "split", "camera"]]
    for number in range(4):
        name = f"{number}{UNSAFE_TEXT}.avi"
        write_clip(directory / "source" / name, number, frames=20, fps=10)
        camera = UNSAFE_CAMERA if number == 0 else "north"
        rows += [[name, CLASSES[number // 2], start, start + 1, "test", camera] for start in (0, 1)]
    with (directory / "cuts.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return build_folder_dataset(
        directory / "source", "--annotations", directory / "cuts.csv", output_directory=directory / "data"
    )


def write_evaluation(dataset, scores, **fields):
    """Write `scores` as `eval` does, into scores/."""
    scores.write_tables(Path("scores"))
    protocol = dataset.default_protocol
    content = {
        "checkpoint": "best.pt",
        "run_finished": True,
        "protocol": protocol,
        "fingerprint": dataset.description["protocols"][protocol]["fingerprint"],
        "protocol_content": hash_protocol_content(dataset, protocol),
        "split": "test",
        "views": "centre",
        **scores.compute_metrics(get_clip_groups(dataset, protocol)),
    }
    Path("scores/metrics.json").write_text(json.dumps(content | fields))


def create_camera_scores(dataset):
    clips = dataset.clips()
    probabilities = np.column_stack([1 - CALM_PROBABILITIES, CALM_PROBABILITIES])
    labels = np.array([clip.label for clip in clips])
    return SplitScores(CLASSES, [clip.id for clip in clips], labels, probabilities, np.arange(8) == 4)


def test_mistakes_play_and_are_filtered_by_clicks(camera_dataset, browser_tab):
    tab = browser_tab
    clip_ids = [clip.id for clip in camera_dataset.clips()]
    write_evaluation(camera_dataset, create_camera_scores(camera_dataset), run_finished=False, selection_clips=2)
    assert "Wrote scores/report.html" in run_cli("report", camera_dataset.path, "--run", "scores")
    tab.open("scores/report.html")
    assert tab.list_texts(".clip-id") == [clip_ids[1], clip_ids[4], clip_ids[0]]
    wait_until(lambda: tab.evaluate("document.querySelector('video').currentTime > 0"))
    assert tab.evaluate("document.querySelector('video').getVideoPlaybackQuality().totalVideoFrames") > 0

    tab.click('[data-filter="[[0,1],[1,0]]"]')
    assert tab.list_texts(".clip-id") == [clip_ids[4]]
    wait_until(lambda: tab.evaluate("document.querySelector('video').paused"))
    tab.click('[data-filter="[[0,1],[1,0]]"]')
    tab.click("#tables .panels > :last-child button")
    assert tab.list_texts(".clip-id") == [clip_ids[1], clip_ids[0]]
    assert tab.list_texts("#filters button") == [f"camera: {UNSAFE_CAMERA} \N{MULTIPLICATION SIGN}"]
    tab.click('[data-filter="[[0,1],[1,0]]"]')
    assert tab.list_texts("#status") == ["Mistakes that match: 0 of 3."]
    tab.click("#filters button")
    assert tab.list_texts(".clip-id") == [clip_ids[4]]

    assert tab.list_texts("#tables h3") == ["By class", "By group", "By camera"]
    camera_cells = tab.list_texts("#tables .panels > :last-child td:not(:last-child)")
    assert camera_cells == [UNSAFE_CAMERA, "2", "2", "0.0%", "north", "6", "1", "83.3%"]
    caveats = " ".join(tab.list_texts("#caveats li"))
    assert all(text in caveats for text in ("has not finished", "the 1 that share footage", "the epoch was chosen"))
    assert "AUC 0.562" in tab.list_texts("#roc")[0]
    assert tab.evaluate("[document.title, document.images.length, document.scripts.length]") == [
        "scores: mistakes on data",
        0,
        2,
    ]
    assert not tab.errors


def test_many_classes_and_mistakes_give_a_bounded_page(camera_dataset, browser_tab, monkeypatch):
    monkeypatch.setattr(run_report, "_MAX_VIDEOS", 2)
    monkeypatch.setattr(run_report, "_MAX_LISTED_MISTAKES", 100)
    row_count = 400
    labels = np.arange(row_count) % 20
    probabilities = np.eye(174)[labels + 100]
    clip_ids = [clip.id for clip in camera_dataset.clips()] * (row_count // 8)
    classes = [f"class {label}" for label in range(174)]
    write_evaluation(camera_dataset, SplitScores(classes, clip_ids, labels, probabilities, np.zeros(row_count, bool)))
    tab = browser_tab
    tab.open(write_report(camera_dataset, run="scores", output_path="page.html"))
    assert tab.evaluate("['video', '[data-codes]'].map(name => document.querySelectorAll(name).length)") == [2, 100]
    assert len(tab.list_texts(".clip-id")) == 32
    tab.click("#show-more")
    assert len(tab.list_texts(".clip-id")) == 62
    tab.click("canvas", x_fraction=119.5 / 174, y_fraction=19.5 / 174)
    assert tab.list_texts("#matrix-cell") == ["20 of class 19, predicted as class 119"]
    assert set(tab.list_texts("#other-mistakes td:nth-child(3)")) == {"class 119"}
    assert "no clips of class 20, class 21" in tab.list_texts("#caveats li")[0]
    assert not tab.errors


def test_a_video_shows_its_clip_in_order_and_in_real_time(camera_dataset):
    video = encode_clip_video(camera_dataset, camera_dataset.clips()[3])
    with av.open(io.BytesIO(base64.b64decode(video.data_url.partition(",")[2]))) as container:
        frames = list(container.decode(video=0))
    assert read_numbers(np.stack([frame.to_ndarray(format="rgb24") for frame in frames])) == [
        list(range(10, 20)),
        [1] * 10,
    ]
    assert (frames[-1].time, video.speed) == (pytest.approx(0.9), 1)


def test_a_protocol_that_is_split_by_a_column_has_intervals_by_that_column(camera_dataset):
    shutil.copytree(camera_dataset.path, "data")
    run_cli("split", "data", "--folds", 2, "--group-by", "camera", "--name", "camera")
    dataset = vidprep.open_dataset("data")
    scores = create_camera_scores(dataset)
    assert scores.compute_metrics(get_clip_groups(dataset, "default"))["groups"] == 4
    assert scores.compute_metrics(get_clip_groups(dataset, "camera1"))["groups"] == 2


def test_curves_match_known_values():
    probabilities = np.array([[0.9, 0.1], [0.6, 0.4], [0.65, 0.35], [0.2, 0.8]])
    (curve,) = compute_roc_curves(np.array([0, 0, 1, 1]), probabilities, "ab", "b")
    assert (curve.auc, curve.points) == (0.75, [(0, 0), (0, 0.5), (0.5, 0.5), (0.5, 1), (1, 1)])
    assert compute_roc_curves(np.zeros(4, int), probabilities, "ab", "b") == []
    calibration = compute_calibration(np.array([1, 0.9, 0.25, 0.25]), np.array([True, False, False, False]))
    assert (calibration.bins, calibration.error) == ([(0.25, 0, 2), (0.95, 0.5, 2)], pytest.approx(0.35))


def test_a_run_is_reported_without_torch(trained_run_directory, colour_dataset_directory):
    arguments = ["report", str(colour_dataset_directory), "--run", str(trained_run_directory), "--out", "page.html"]
    code = f"import sys; from vidprep.cli import main; assert main({arguments}) == 0; assert 'torch' not in sys.modules"
    run_program(sys.executable, "-c", code)
    assert re.search(r"test: epoch \d, the best on val", Path("page.html").read_text())


def test_scores_of_other_data_or_of_an_unfinished_run_are_refused(
    camera_dataset, trained_run_directory, colour_dataset_directory
):
    with pytest.raises(UsageError, match=r"belongs to other data: .* other clips, labels or splits"):
        write_report(camera_dataset, run=trained_run_directory, output_path="page.html")
    write_evaluation(camera_dataset, create_camera_scores(camera_dataset), protocol_content="0")
    with pytest.raises(UsageError, match="other videos under the same ids"):
        write_report(camera_dataset, run="scores")

    dataset = vidprep.open_dataset(colour_dataset_directory)
    shutil.copytree(trained_run_directory, "run")
    Path("run/results.json").write_text("{")
    with pytest.raises(CorruptDataError, match="not as vidprep wrote it"):
        write_report(dataset, run="run")
    Path("run/results.json").unlink()
    with pytest.raises(UsageError, match="has not finished"):
        write_report(dataset, run="run")
    with pytest.raises(UsageError, match="has neither"):
        write_report(dataset, run="missing")
    assert not list(Path().rglob("*.html"))
