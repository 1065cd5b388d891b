"""Builds are deterministic and resumable, and leave existing files unchanged."""

import errno
import fcntl
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import termios
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest
from archive_helpers import read_files, write_files
from helpers import (
    VIDPREP_COMMAND,
    build_folder_dataset,
    draw_numbered_frame,
    hash_files,
    is_alive,
    list_build_children,
    list_clip_ids,
    run_cli,
    wait_until,
    write_clip,
    write_video,
)

import vidprep
from vidprep.builder import pack
from vidprep.builder.settings import Settings
from vidprep.builder.tasks import ClipSpec, EncodedClip, Task
from vidprep.builder.workers import pool
from vidprep.builder.workspace import open_workspace

SHORT_TIMEOUT_PROGRAM = """
import vidprep.builder.workers.pool as pool
pool.STALL_SECONDS = 4
import vidprep.__main__
"""


def list_staging_files():
    return list(Path("out").glob(".*/*/clips/*"))


def start_build(source, program=VIDPREP_COMMAND):
    """Start a build in a subprocess, and return the process once it has staged a clip."""
    command = [*program, "build", "folder", source, "--out", "out", "--workers", "2"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: any(not file.suffix for file in list_staging_files()))
    return process


def suspend_if_encoding(worker):
    """Suspend and return `worker` if it has a partially staged clip. Otherwise leave it running and return None."""
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    if any(file.name.endswith(f".{worker.pid}.partial") for file in list_staging_files()):
        return worker
    worker.resume()
    return None


def read_modification_times(directory):
    return {file: file.stat().st_mtime_ns for file in Path(directory).rglob("*")}


def test_output_is_independent_of_file_times_source_path_and_worker_count(source_directory, dataset_directory):
    reversed_files = dict(reversed(read_files(source_directory).items()))
    write_files(reversed_files, "other/path")
    os.utime("other/path/cats/v0.avi", (0, 0))
    for worker_count in (1, 5):
        dataset = build_folder_dataset("other/path", "--workers", worker_count, output_directory=f"out{worker_count}")
        assert hash_files(dataset.path) == hash_files(dataset_directory)


def test_output_is_independent_of_the_cpu_instruction_set(slow_build, monkeypatch):
    monkeypatch.setenv("OPENCV_CPU_DISABLE", "AVX512-SKX,AVX512-CLX")
    monkeypatch.setenv("OPENCV_IPP", "avx2")
    monkeypatch.setenv("JSIMD_FORCESSE2", "1")
    assert hash_files(build_folder_dataset(slow_build.source).path) == slow_build.expected_hashes


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "SIGINT"])
def test_interrupted_build_is_reported_unfinished_and_resumes(stop_signal, slow_build):
    process = start_build(slow_build.source)
    workers = process.children()
    process.send_signal(stop_signal)
    output, _ = process.communicate()
    assert "Traceback" not in output
    assert process.returncode in (-signal.SIGKILL, 130)
    wait_until(lambda: not any(map(is_alive, workers)))
    with pytest.raises(vidprep.VidprepError, match="unfinished"):
        vidprep.open_dataset("out")
    assert "(24 clips encoded)" not in run_cli("build", "folder", slow_build.source, "--out", "out")
    assert hash_files("out") == slow_build.expected_hashes


def test_build_interrupted_while_packing_resumes_without_encoding(source_directory, dataset_directory, monkeypatch):
    write_shards = pack.write_shards

    def interrupt_after_two_shards(shard_plans, *args):
        write_shards(shard_plans[:2], *args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("vidprep.builder.pack.write_shards", interrupt_after_two_shards)
        run_cli("build", "folder", source_directory, "--out", "out", expected_status=130)
    assert 0 < len(list_staging_files()) < 12
    assert "(0 clips encoded)" in run_cli("build", "folder", source_directory, "--out", "out")
    assert hash_files("out") == hash_files(dataset_directory)


@pytest.mark.parametrize(
    ("worker_signal", "expected_cause"),
    [(signal.SIGKILL, "the worker decoding it crashed or was killed (SIGKILL)"), (signal.SIGSTOP, "the decoder hung")],
    ids=["killed", "hung"],
)
def test_killed_or_hung_worker_fails_only_its_current_clip(worker_signal, expected_cause, slow_build):
    process = start_build(slow_build.source, [sys.executable, "-c", SHORT_TIMEOUT_PROGRAM])
    worker = wait_until(lambda: suspend_if_encoding(list_build_children(process)[0]))
    worker.send_signal(worker_signal)
    output, _ = process.communicate()
    heading, first_failure, *_ = output.splitlines()
    assert process.returncode == 1
    assert "(1)" in heading
    assert f".avi is unreadable: {expected_cause}" in first_failure
    assert "(1 clips encoded)" in run_cli("build", "folder", slow_build.source, "--out", "out")
    assert hash_files("out") == slow_build.expected_hashes


def test_blocked_worker_fails_only_its_current_task(source_directory, monkeypatch):
    monkeypatch.setattr(pool, "STALL_SECONDS", 3)
    os.mkfifo("fifo")  # It has no writer, so opening it blocks indefinitely.
    sources = {
        "before": source_directory / "cats/v0.avi",
        "blocked": Path("fifo"),
        "after": source_directory / "cats/v1.avi",
    }
    result_by_digest = {}

    def record_result(task, results):
        result_by_digest[task.clips[0].digest] = results[0]

    with closing(pool.LocalWorkers(1, record_result)) as worker_pool:
        for digest, source in sources.items():
            worker_pool.submit(Task(source, (ClipSpec(digest),), Settings(), Path()))
        worker_pool.drain()
    assert "hung" in result_by_digest["blocked"].cause
    assert isinstance(result_by_digest["before"], EncodedClip)
    assert isinstance(result_by_digest["after"], EncodedClip)


def test_blocked_worker_times_out_while_other_workers_are_busy(source_directory, monkeypatch):
    monkeypatch.setattr(pool, "STALL_SECONDS", 3)
    os.mkfifo("fifo")  # It has no writer, so opening it blocks indefinitely.
    result_by_name = {}

    def record_result(task, results):
        result_by_name[task.source.name] = results[0]

    with closing(pool.LocalWorkers(2, record_result)) as worker_pool:

        def submit_file(source):
            worker_pool.submit(Task(source, (ClipSpec(source.stem),), Settings(), Path()))

        def submit_clip_and_check_for_timeout():
            submit_file(source_directory / "cats/v0.avi")
            return "fifo" in result_by_name

        submit_file(Path("fifo"))
        wait_until(submit_clip_and_check_for_timeout, timeout_seconds=30)
    assert "hung" in result_by_name["fifo"].cause
    assert isinstance(result_by_name["v0.avi"], EncodedClip)


def test_peak_memory_is_nearly_independent_of_clip_length():
    segment_frame_count = 250
    frames = [draw_numbered_frame(frame_index // 25) for frame_index in range(segment_frame_count)]
    segment = write_video("segment.m4v", frames, format="m4v").read_bytes()

    def measure_peak_megabytes(frame_count):
        source, output_directory = f"source{frame_count}", f"out{frame_count}"
        write_files({"a/v.m4v": segment * (frame_count // segment_frame_count)}, source)
        build = psutil.Popen([*VIDPREP_COMMAND, "build", "folder", source, "--out", output_directory])
        peak_bytes = 0
        while build.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired, psutil.TimeoutExpired):
                resident_sizes = [process.memory_info().rss for process in (build, *build.children())]
                peak_bytes = max(peak_bytes, *resident_sizes)
                build.wait(0.01)
        assert vidprep.open_dataset(output_directory).clips()[0].num_frames == frame_count
        return peak_bytes / 1e6

    # 50,000 frames take 450 MB decoded, or 65 MB as JPEG. Only each frame's offset and signature stay in memory.
    assert measure_peak_megabytes(50_000) < measure_peak_megabytes(2_500) + 25


def test_rebuild_of_a_finished_dataset_modifies_no_file(source_directory):
    build_folder_dataset(source_directory)
    modification_times = read_modification_times("out")
    assert "nothing to do" in run_cli("build", "folder", source_directory, "--out", "out")
    assert read_modification_times("out") == modification_times


@pytest.mark.parametrize(("option", "value"), [("--quality", 50), ("--short-side", 32), ("--classes", "dogs,cats")])
def test_rebuild_with_different_settings_requires_overwrite(option, value, source_directory, dataset_directory):
    shutil.copytree(dataset_directory, "out")
    assert "--overwrite" in run_cli(
        "build", "folder", source_directory, "--out", "out", option, value, expected_status=1
    )
    assert hash_files("out") == hash_files(dataset_directory)
    overwritten = build_folder_dataset(source_directory, option, value, "--overwrite")
    fresh = build_folder_dataset(source_directory, option, value, output_directory="fresh")
    assert hash_files(overwritten.path) == hash_files(fresh.path)


def test_clips_staged_with_different_settings_are_not_reused(source_directory, dataset_directory):
    write_files(read_files(source_directory) | {"cats/empty.avi": b""}, "source")
    run_cli("build", "folder", "source", "--out", "out", "--quality", 20, expected_status=1)
    assert hash_files(build_folder_dataset(source_directory).path) == hash_files(dataset_directory)


def test_adding_clips_preserves_existing_shards_and_splits(source_directory):
    shutil.copytree(source_directory, "source")
    old_splits = build_folder_dataset("source").splits()
    old_shard_hashes = hash_files("out/shards")
    for clip_number in range(20, 26):
        write_clip(f"source/cats/a{clip_number}.avi", clip_number)
    assert "(6 clips encoded)" in run_cli("build", "folder", "source", "--out", "out")
    assert old_splits.items() < vidprep.open_dataset("out").splits().items()
    assert old_shard_hashes.items() < hash_files("out/shards").items()
    run_cli("verify", "out")


def test_rebuild_reports_removed_and_modified_clips(source_directory, dataset_directory):
    shutil.copytree(source_directory, "source")
    shutil.copytree(dataset_directory, "out")
    os.remove("source/cats/v0.avi")
    write_clip("source/cats/v1.avi", 99)
    output = run_cli("build", "folder", "source", "--out", "out", "--allow-missing", expected_status=1)
    assert "cats/v0: gone" in output
    assert "cats/v1: its content has changed" in output
    assert hash_files(dataset_directory).items() <= hash_files("out").items()


def test_output_directory_equal_to_the_source_is_rejected(source_directory):
    shutil.copytree(source_directory, "source")
    assert "--out" in run_cli("build", "folder", "source", "--out", "source/../source", expected_status=1)
    assert hash_files("source") == hash_files(source_directory)


@pytest.mark.parametrize("output_directory", ["home", "home/source/built", "home/notes"])
def test_overwrite_leaves_user_files_unchanged(output_directory, source_directory):
    shutil.copytree(source_directory, "home/source")
    write_files({"notes/todo.txt": b"user data", "index.html": b"user data"}, "home")
    build_folder_dataset("home/source", output_directory=output_directory)
    write_files({"shards/user.tar": b"user data", "manifests/user.csv": b"user data"}, output_directory)
    user_file_suffixes = ("user.tar", "user.csv", ".avi", ".txt", ".html")
    user_hashes = {path: digest for path, digest in hash_files("home").items() if path.endswith(user_file_suffixes)}
    assert len(user_hashes) == 16
    assert (
        len(build_folder_dataset("home/source", "--quality", 50, "--overwrite", output_directory=output_directory))
        == 12
    )
    assert user_hashes.items() < hash_files("home").items()


@pytest.mark.parametrize("path", ["dataset.json", "duplicates.csv", "manifests/default.csv", "shards/a.tar"])
def test_user_file_at_a_dataset_path_is_not_overwritten(path, source_directory):
    write_files({path: b"{}"}, "out")
    original_hashes = hash_files("out")
    assert "did not write" in run_cli(
        "build", "folder", source_directory, "--out", "out", "--overwrite", expected_status=1
    )
    assert hash_files("out") == original_hashes


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_flock_still_admits_one_build(
    error_number, source_directory, dataset_directory, monkeypatch
):
    def refuse_lock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    with open_workspace(Path("out")):
        assert "Another build" in run_cli("build", "folder", source_directory, "--out", "out", expected_status=1)
    build_folder_dataset(source_directory)
    assert hash_files("out") == hash_files(dataset_directory)


def test_large_tasks_do_not_deadlock_with_the_socket_buffers_of_macos(monkeypatch):
    def create_small_pipe():
        sockets = socket.socketpair()
        for endpoint in sockets:
            endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Linux doubles this value.
        return tuple(Connection(endpoint.detach()) for endpoint in sockets)

    monkeypatch.setattr(pool, "Pipe", create_small_pipe)
    for video_number in range(3):
        write_clip(f"source/a/{video_number}.avi", video_number, frames=200)
    dataset = build_folder_dataset("source", "--clip-seconds", "0.04", "--workers", 1)
    assert len(dataset) == 600


def test_locked_output_directory_is_rejected(source_directory):
    with open_workspace(Path("out")):
        assert "Another build" in run_cli("build", "folder", source_directory, "--out", "out", expected_status=1)


def test_build_without_clips_creates_no_files():
    write_files({"source/notes.txt": b"notes"})
    assert "No clip" in run_cli("build", "folder", "source", expected_status=1)
    assert "does not exist" in run_cli("build", "folder", "nonexistent", expected_status=1)
    assert os.listdir() == ["source"]


@pytest.mark.parametrize(
    ("clip_path", "expected_suggestion"),
    [("data/fi1_xvid.avi", "build hockey"), ("Val/Fight/x.avi", "build rwf2000"), ("x.avi", "build folder")],
)
def test_wrong_recipe_error_suggests_the_matching_recipe(clip_path, expected_suggestion):
    write_clip(f"source/{clip_path}", 0)
    assert expected_suggestion in run_cli("build", "ucf101", "source", expected_status=1)


def test_build_prints_a_summary_and_shows_progress_only_on_a_terminal(source_directory):
    command = [*VIDPREP_COMMAND, "build", "folder", "--out", "out", source_directory]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert ["0", "cats", "4", "1", "1"] in [line.split() for line in result.stdout.splitlines()]
    for expected_text in ("12 clips", " MB", " s (", "Next: vidprep report out"):
        assert expected_text in result.stdout

    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    subprocess.run([*command, "--overwrite"], stdout=subprocess.DEVNULL, stderr=terminal_fd, check=True)
    assert b"0/12" in os.read(controller_fd, 1 << 16)
    assert len(list_clip_ids(vidprep.open_dataset("out"))) == 12
