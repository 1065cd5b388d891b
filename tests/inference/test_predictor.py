"""`Predictor` on arrays, files and directories."""

import sys
from pathlib import Path

import numpy as np
import pytest
from colour_model import compute_colour_logits, create_colour_model, generate_colour_frames, write_colour_video
from helpers import build_folder_dataset, draw_numbered_frame, run_program, write_video

from vidprep.errors import UsageError
from vidprep.inference import Predictor
from vidprep.loaders import ClipDataset, video_windows
from vidprep.media import FrameEncoder
from vidprep.media.packet_decoder import PacketDecoder

_WINDOW_OPTIONS = {"segments": 2, "size": 24, "views": "whole", "mean": (0.5,) * 3, "std": (0.25,) * 3}
_SCRIPT_WITHOUT_TORCH = """
import sys
sys.path.insert(0, sys.argv[1])
from colour_model import create_colour_model, write_colour_video
from vidprep.inference import Predictor
assert list(Predictor(create_colour_model(size=8)).predict_windows(write_colour_video("a.mp4", ("red", 10))))
assert "torch" not in sys.modules
"""


def create_recording_model(passes, **options):
    """A model that appends the input of each forward pass to `passes`."""

    def compute_logits(views):
        passes.append(views)
        return compute_colour_logits(views)

    return create_colour_model(compute_logits, **options)


def count_calls(monkeypatch, owner, method_name):
    calls = []
    method = getattr(owner, method_name)

    def record_call(*args, **options):
        calls.append(options)
        return method(*args, **options)

    monkeypatch.setattr(owner, method_name, record_call)
    return calls


def test_prediction_imports_no_torch():
    assert run_program(sys.executable, "-c", _SCRIPT_WITHOUT_TORCH, Path(__file__).parent) == ""


@pytest.mark.parametrize("build_fps", [None, 12])
def test_pairs_of_frames_are_those_of_a_loader_at_any_source_rate(build_fps):
    for clip_number, rate in enumerate((7, 25, 60)):
        frames = [draw_numbered_frame(index, clip_number) for index in range(rate)]
        write_video(f"source/test/{'ab'[clip_number % 2]}/{rate}.mp4", frames, "libx264", fps=rate)
    rate_options = ["--fps", build_fps] if build_fps else []
    data = build_folder_dataset("source", "--short-side", 48, *rate_options)
    options = {"segments": 2, "frames_per_segment": 2, "frame_gap_seconds": 0.17, "size": (16, 32), "views": "stretch"}
    passes = []
    predictor = Predictor(create_recording_model(passes, fps=build_fps, **options))
    assert predictor.views == "stretch"
    for sample in ClipDataset(data, "test", mean=(0.5,) * 3, std=(0.25,) * 3, **options):
        clip_name = sample["id"].rpartition("/")[2]
        (video_path,) = Path("source").rglob(f"{clip_name}.mp4")
        assert len(list(predictor.predict_windows(video_path))) == 1
        assert np.array_equal(passes[-1][0], sample["video"].numpy())
        rate = int(clip_name)
        clip_number = (7, 25, 60).index(rate)
        predictor.predict_clip([draw_numbered_frame(index, clip_number) for index in range(rate)], fps=rate)
        assert np.abs(passes[-1] - passes[-2]).mean() < 0.03
    assert len(passes) == 6


def test_forward_passes_are_filled_within_and_across_videos():
    for name, frame_count in (("a.mp4", 10), ("inner/b.mp4", 20), ("inner/.hidden.mp4", 10)):
        write_colour_video(f"videos/{name}", ("red", frame_count))
    Path("videos/notes.txt").touch()
    passes = []
    windows = list(Predictor(create_recording_model(passes, views_per_pass=5)).predict_windows("videos"))
    assert [Path(window.source).name for window in windows] == ["a.mp4", "b.mp4", "b.mp4", "b.mp4"]
    assert [len(views) for views in passes] == [5, 3]
    assert windows == list(Predictor(create_colour_model()).predict_windows("videos"))


def test_unused_frames_are_neither_encoded_nor_if_disposable_decoded(monkeypatch):
    video_path = write_colour_video("a.mp4", ("red", 50))
    expected_views = [window.video().numpy() for window in video_windows(video_path, 1, **_WINDOW_OPTIONS)]
    encoded_frames = count_calls(monkeypatch, FrameEncoder, "encode_picture")
    decoded_packets = count_calls(monkeypatch, PacketDecoder, "decode_packet")
    passes = []
    assert len(list(Predictor(create_recording_model(passes, views_per_pass=2)).predict_windows(video_path))) == 9
    assert np.array_equal(passes, expected_views)
    # Every fifth frame is in two windows. The video's first and last frames are always read.
    assert len(encoded_frames) == 12
    assert sum(not options.get("skips_frame") for options in decoded_packets) < 45


def test_the_damaged_range_is_exact_although_frames_are_skipped():
    video_path = write_colour_video("a.ts", ("red", 60))
    content = video_path.read_bytes()
    offset = len(content) // 2 // 188 * 188
    video_path.write_bytes(content[:offset] + content[offset + 3 * 188 :])
    expected_ranges = []
    expected_windows = list(video_windows(video_path, 1, on_corruption=lambda *bounds: expected_ranges.append(bounds)))
    gaps = []
    predictor = Predictor(create_colour_model())
    windows = list(predictor.predict_windows(video_path, on_gap=gaps.append))
    assert [(gap.start_seconds, gap.end_seconds) for gap in gaps] == expected_ranges != []
    assert [window.start_seconds for window in windows] == [window.start for window in expected_windows]
    with pytest.warns(UserWarning, match="a.ts is not scored, because it is damaged"):
        list(predictor.predict_windows(video_path))


def test_predict_clip_scores_an_array_with_a_trained_run(trained_run_directory):
    predictor = Predictor(trained_run_directory, model="tiny_models:tiny")
    probabilities = predictor.predict_clip(generate_colour_frames(("red", 10)), fps=10)
    (window,) = predictor.predict_windows(write_colour_video("a.mp4", ("red", 10)))
    assert list(probabilities) == predictor.classes == ["blue", "red"]
    assert probabilities["red"] > 0.5
    assert probabilities == pytest.approx(window.probabilities, abs=0.02)


@pytest.mark.parametrize(
    ("frames", "fps", "message"),
    [
        (np.zeros((4, 8, 8, 3), np.float32), 10, r"float32 \[4, 8, 8, 3\], but must be uint8"),
        (np.zeros((4, 3, 8, 8), np.uint8), 10, r"\[4, 3, 8, 8\]"),
        (np.zeros((8, 8, 3), np.uint8), 10, r"\[8, 8, 3\]"),
        ([], 10, "empty"),
        ("a.mp4", 10, "predict_windows"),
        (np.zeros((4, 8, 8, 3), np.uint8), None, "Pass the frames' rate"),
        (np.zeros((4, 8, 8, 3), np.uint8), 0, "not a frame rate"),
    ],
)
def test_predict_clip_rejects_invalid_input(frames, fps, message):
    with pytest.raises(UsageError, match=message):
        Predictor(create_colour_model(fps=5)).predict_clip(frames, fps)


def test_a_directory_without_videos_is_refused():
    with pytest.raises(UsageError, match="contains no video files"):
        list(Predictor(create_colour_model()).predict_windows("."))
