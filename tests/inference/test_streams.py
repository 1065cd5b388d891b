"""Pipes, URLs and a real RTSP server."""

import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import av.logging
import psutil
import pytest
from colour_model import compute_colour_logits, create_colour_model, write_colour_video
from helpers import REPOSITORY, TINY_MODEL_ARGUMENTS, VIDPREP_COMMAND, find_free_port, run_cli
from rtsp_server import PASSWORD

from vidprep.errors import DecodeError, NetworkError, UsageError
from vidprep.inference import DroppedWindows, Gap, Predictor, predict_videos, recorder, stream_windows
from vidprep.media import packet_queue, redact_url

_COLOUR_RUNS = (("blue", 17), ("red", 26))


@pytest.fixture
def pipe_to_stdin(monkeypatch):
    """A context manager that pipes a command's output to this process's `sys.stdin`."""

    @contextmanager
    def run_producer(*command):
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as producer:
            monkeypatch.setattr(sys, "stdin", producer.stdout)
            try:
                yield
            finally:
                producer.kill()

    return run_producer


def summarize_windows(windows):
    return [(round(window.start_seconds, 3), round(window.end_seconds, 3), window.probabilities) for window in windows]


def create_slow_model(seconds):
    def compute_logits(views):
        time.sleep(seconds)
        return compute_colour_logits(views)

    return create_colour_model(compute_logits, views_per_pass=2)


def read_until(windows, condition):
    """Return the windows up to the first after which `condition()` is true."""
    collected_windows = []
    for window in itertools.islice(windows, 300):
        collected_windows.append(window)
        if condition():
            return collected_windows
    pytest.fail("the condition was never true")


@pytest.mark.parametrize(
    ("name", "codec", "fps"),
    [
        ("a.ts", "libx264", None),
        ("a.mkv", "libx264", 4),
        ("a.h264", "libx264", None),
        ("a.avi", "libx264", None),
        ("a.avi", "mpeg4", None),
        ("a.avi", "mjpeg", None),
    ],
)
def test_a_piped_file_gets_the_scores_of_the_file(name, codec, fps, pipe_to_stdin):
    video_path = write_colour_video(name, *_COLOUR_RUNS, codec=codec)
    predictor = Predictor(create_colour_model(fps=fps, frames_per_segment=2, frame_gap_seconds=0.3))
    with pipe_to_stdin("cat", video_path):
        windows = summarize_windows(predictor.predict_windows("-"))
    assert len(windows) == 8
    assert windows == summarize_windows(predictor.predict_windows(video_path))


def test_a_piped_file_loses_no_window_to_a_slow_model_or_to_small_buffers(pipe_to_stdin, monkeypatch):
    monkeypatch.setattr(packet_queue, "_MAX_QUEUED_BYTES", 20_000)
    monkeypatch.setattr(stream_windows, "_MAX_BUFFERED_PIXELS", 3 * 64 * 48)
    video_path = write_colour_video("a.ts", *_COLOUR_RUNS)
    with pipe_to_stdin("cat", video_path):
        windows = summarize_windows(Predictor(create_slow_model(0.05), max_latency_seconds=0.01).predict_windows("-"))
    assert windows == summarize_windows(Predictor(create_colour_model()).predict_windows(video_path))


def test_a_live_pipe_drops_windows_for_a_slow_model(pipe_to_stdin, ffmpeg_program):
    video_path = write_colour_video("a.mp4", ("red", 30))
    input_arguments = ["-loglevel", "quiet", "-re", "-stream_loop", "-1", "-i", video_path]
    predictor = Predictor(create_slow_model(0.3), hop_seconds=0.1, max_latency_seconds=0.3)
    gaps = []
    with (
        pipe_to_stdin(ffmpeg_program, *input_arguments, "-c", "copy", "-f", "mpegts", "-"),
        closing(predictor.predict_windows("-", on_gap=gaps.append)) as windows,
    ):
        read_until(windows, lambda: gaps)
    assert isinstance(gaps[0], DroppedWindows)


def test_no_window_of_a_stream_includes_a_damaged_frame(pipe_to_stdin):
    video_path = write_colour_video("a.ts", ("red", 60))
    predictor = Predictor(create_colour_model(), hop_seconds=0.1)
    intact_windows = summarize_windows(predictor.predict_windows(video_path))
    content = video_path.read_bytes()
    offset = len(content) // 2 // 188 * 188
    video_path.write_bytes(content[:offset] + content[offset + 3 * 188 :])
    gaps = []
    with pipe_to_stdin("cat", video_path):
        windows = summarize_windows(predictor.predict_windows("-", on_gap=gaps.append))
    opened_gap, gap = gaps
    assert (opened_gap.end_seconds, gap.cause) == (None, "damaged")
    assert 2 < gap.start_seconds < gap.end_seconds <= 4
    assert all(end <= gap.start_seconds or start >= gap.end_seconds for start, end, _ in windows)
    assert all(window in intact_windows for window in windows)
    assert windows[-1][1] == 6


def test_a_stream_keeps_few_records_in_memory_and_all_on_disk(pipe_to_stdin, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STREAM_RECORDS", 3)
    with pipe_to_stdin("cat", write_colour_video("a.ts", *_COLOUR_RUNS)):
        (prediction,) = predict_videos(create_colour_model(), "-")
    assert (len(prediction["windows"]), prediction["window_count"]) == (3, 8)
    assert len(Path(f"{prediction['out']}.windows.csv").read_text().splitlines()) == 1 + 8
    assert [event["class"] for event in prediction["events"]] == ["blue", "red"]


def test_a_pipe_without_a_video_is_an_error_and_leaves_no_file(pipe_to_stdin):
    with pipe_to_stdin("echo", "<html>"), pytest.raises(DecodeError, match="Cannot read standard input"):
        predict_videos(create_colour_model(), "-")
    assert not list(Path("predictions").iterdir())


def test_a_file_at_a_url_ends_and_loses_no_window(tmp_path):
    video_path = write_colour_video("a.mkv", *_COLOUR_RUNS)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            predictor = Predictor(create_slow_model(0.03), max_latency_seconds=0.01)
            windows = summarize_windows(predictor.predict_windows(f"http://127.0.0.1:{server.server_port}/a.mkv"))
        finally:
            server.shutdown()
    assert windows == summarize_windows(Predictor(create_colour_model()).predict_windows(video_path))


def test_the_command_survives_a_restart_of_the_server_and_stops_on_ctrl_c(camera, trained_run_directory):
    server_sockets = psutil.Process(camera.processes[0].pid).net_connections()
    assert {tuple(socket.laddr) for socket in server_sockets} == {("127.0.0.1", camera.port)}
    options = ["--jsonl", "--positive", "red", "--max-latency", "inf", *TINY_MODEL_ARGUMENTS]
    command = [*VIDPREP_COMMAND, "predict", trained_run_directory, camera.url, *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(REPOSITORY), str(REPOSITORY / "tests")])}
    updates = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:

        def read_updates_until(update_type):
            for line in process.stdout:
                updates.append(json.loads(line))
                if updates[-1]["type"] == update_type:
                    return
            pytest.fail(process.stderr.read().decode())

        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        try:
            read_updates_until("event_start")
            camera.stop()
            read_updates_until("gap_start")
            camera.start()
            read_updates_until("event_start")
            process.send_signal(signal.SIGINT)
            read_updates_until("event_end")
            assert process.wait() == 128 + signal.SIGINT
            error_output = process.stderr.read().decode()
        finally:
            watchdog.cancel()
            process.kill()

    update_types = [update["type"] for update in updates if update["type"] != "window"]
    assert update_types == ["start", "event_start", "event_end", "gap_start", "gap_end", "event_start", "event_end"]
    (gap,) = (update for update in updates if update["type"] == "gap_end")
    windows = [update for update in updates if update["type"] == "window"]
    assert gap["cause"] == "disconnected"
    assert gap["end"] - gap["start"] >= 0.5
    assert all(window["end"] <= gap["start"] or window["start"] >= gap["end"] for window in windows)
    assert all(window["end"] - window["start"] == pytest.approx(1, abs=0.002) for window in windows)
    (events_path,) = Path("predictions").glob("*.events.csv")
    assert len(events_path.read_text().splitlines()) == 1 + 2
    output_paths = list(Path("predictions").iterdir())
    assert len(output_paths) == 3
    all_output = f"{updates}{error_output}{output_paths}{[path.read_bytes() for path in output_paths]}"
    assert camera.public_url in all_output
    assert "s3cret" not in all_output
    assert "Traceback" not in error_output


def test_a_slow_consumer_drops_whole_windows_and_catches_up(camera, monkeypatch):
    monkeypatch.setattr(packet_queue, "_MAX_EXTRA_BACKLOG_SECONDS", 1.5)
    predictor = Predictor(create_colour_model(), window_seconds=0.4, max_latency_seconds=0.4, reconnect_seconds=0.1)
    gaps = []
    with closing(predictor.predict_windows(camera.url, on_gap=gaps.append)) as windows:
        last_window = next(windows)
        gaps.clear()
        time.sleep(1)
        (*_, last_window) = scored_windows = [last_window, *read_until(windows, lambda: gaps)]
        dropped_windows = [gap for gap in gaps if isinstance(gap, DroppedWindows)]
        assert dropped_windows
        if dropped_windows == gaps:  # Every window on the grid is then either scored or counted.
            hop_count = round((last_window.start_seconds - scored_windows[0].start_seconds) / 0.2)
            assert len(scored_windows) + len(dropped_windows) == hop_count + 1

        gaps.clear()
        time.sleep(2.5)  # The queue now discards its packets, which the consumer need not decode.
        next_window = read_until(windows, lambda: any(isinstance(gap, Gap) for gap in gaps))[-1]
        assert {gap.cause for gap in gaps if isinstance(gap, Gap)} == {"overloaded"}
        assert next_window.start_seconds - last_window.end_seconds > 1.5

        camera.stop()
        with pytest.raises(NetworkError, match=r"did not return within 0\.1 s"):
            list(windows)


def test_a_rejected_password_is_in_no_message_log_or_traceback(camera, caplog, capfd):
    wrong_password = "wr0ng" + "pass"
    url = camera.url.replace(quote(PASSWORD), wrong_password)
    caplog.set_level(logging.NOTSET + 1)
    av.logging.set_level(av.logging.TRACE)
    try:
        with pytest.raises(NetworkError, match="401 Unauthorized") as caught:
            list(Predictor(create_colour_model()).predict_windows(url))
    finally:
        av.logging.set_level(None)
    assert caught.value.__context__ is None
    assert wrong_password not in f"{traceback.format_exception(caught.value)}{caplog.text}{capfd.readouterr()}"
    assert "rtsp" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://me:s3cret/x@127.0.0.1/1",
        "rtsp://me:x/s3cret@127.0.0.1/1",
        "rtsp://me:12#s3cret@127.0.0.1/1",
        "rtsp://me:12?s3cret@127.0.0.1/1",
        "rtsp:/me:s3cret@127.0.0.1/1",
        " rtsp://me:s3cret@127.0.0.1/1",
        "ftp://me:s3cret@127.0.0.1/1",
    ],
)
def test_a_malformed_url_is_refused_without_being_printed(url, trained_run_directory):
    for arguments in ([trained_run_directory, url], [url, "run"]):
        output = run_cli("predict", *arguments, *TINY_MODEL_ARGUMENTS, expected_status=1)
        assert "URL" in output
        assert "s3cret" not in output


def test_credentials_in_a_query_or_a_path_are_removed():
    assert redact_url("http://camera/video?user=me&pwd=s3cret") == "http://camera/video"
    assert redact_url("rtsp://camera/user=me_password=s3cret_channel=1") == "rtsp://camera/user=me_password="


def test_an_unreachable_camera_is_an_error_and_must_be_the_last_source():
    url = f"rtsp://127.0.0.1:{find_free_port()}/gate"
    with pytest.raises(NetworkError, match="Connection refused"):
        predict_videos(create_colour_model(), url)
    with pytest.raises(UsageError, match="for each live source"):
        predict_videos(create_colour_model(), [url, url])
