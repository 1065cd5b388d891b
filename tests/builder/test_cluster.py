"""Builds on a real two-node Ray cluster."""

import functools
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from archive_helpers import create_tar, read_files, write_files
from helpers import (
    VIDPREP_COMMAND,
    build_folder_dataset,
    draw_numbered_frame,
    hash_files,
    run_cli,
    run_program,
    wait_until,
    write_distinct_copies,
    write_image,
    write_long_video,
    write_video,
)
from ray_cluster import RAY_ENVIRONMENT, start_two_nodes

VERSION_9_PROGRAM = """
import sys, vidprep.version
vidprep.version.__version__ = "9"
from vidprep.cli import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, start_two_nodes() as running_cluster:
        for name, value in RAY_ENVIRONMENT.items():
            patch.setenv(name, value)
        yield running_cluster


@pytest.fixture(scope="module")
def get_expected_hashes():
    """A cached function that builds the source of `start_cluster_build` with local workers, and hashes the output."""

    @functools.cache
    def build_and_hash():
        return hash_files(build_folder_dataset("source", "--short-side", 32, output_directory="local").path)

    return build_and_hash


def list_workers(cluster):
    workers = []
    for child in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "vidprep.builder.workers.worker" in child.cmdline():
                workers.append(child)
    return workers


def start_cluster_build(cluster, slow, output):
    """Start a build of 100 clips, and return the process once a clip is staged and both nodes have a worker."""
    write_distinct_copies(slow.source / "a/0.avi", 100, "source")
    wait_until(lambda: not list_workers(cluster))
    command = [
        *VIDPREP_COMMAND,
        "build",
        "folder",
        "source",
        "--short-side",
        "32",
        "--out",
        output,
        "--ray",
        cluster.address,
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: list(Path().glob("**/clips/*")) or process.poll())
    wait_until(lambda: len(list_workers(cluster)) >= 2)
    return process


def test_cluster_build_matches_local_build_for_videos_frames_and_unreadable_files(cluster, source_directory):
    for frame_index in range(5):
        write_image(f"more/dogs/frames/{frame_index}.png", draw_numbered_frame(frame_index, 77))
    write_files(read_files(source_directory) | {"cats/empty.avi": b"", "cats/notes.txt": b"hello"}, "source")
    write_files({"more.tar": create_tar(read_files("more"))})
    # /proc/self/cwd resolves differently in each process, which simulates nodes with no shared file system.
    arguments = ["build", "folder", "/proc/self/cwd/source", "more.tar", "--allow-missing"]
    assert "empty.avi" in run_program(
        *VIDPREP_COMMAND, *arguments, "--out", "/proc/self/cwd/out", "--ray", cluster.address
    )
    run_cli(*arguments, "--out", "local")
    assert hash_files("out") == hash_files("local")


def test_cluster_build_matches_local_build_for_a_video_sent_in_several_chunks(cluster):
    frames = [draw_numbered_frame(frame_index, size=(640, 480)) for frame_index in range(100)]
    video = write_video("long.y4m", frames, "rawvideo")
    assert video.stat().st_size > 40 << 20
    Path("cuts.csv").write_text("video,label,start,end\nlong.y4m,a,0,2\nlong.y4m,b,2,4\n")
    arguments = ["build", "folder", "--annotations", "cuts.csv", "--clip-seconds", "1", "--store", "video"]
    run_program(*VIDPREP_COMMAND, *arguments, "--out", "out", "--ray", cluster.address)
    run_cli(*arguments, "--out", "local")
    assert hash_files("out") == hash_files("local")


def test_nodes_share_the_ranges_of_one_long_video(cluster):
    write_long_video("source/a/long.mp4")
    arguments = ["build", "folder", "/proc/self/cwd/source", "--clip-seconds", "1", "--out"]
    run_program(*VIDPREP_COMMAND, *arguments, "/proc/self/cwd/out", "--ray", cluster.address)
    run_cli(*arguments, "local")
    assert hash_files("out") == hash_files("local")


def test_working_directory_is_not_uploaded_under_uv_run(cluster, source_directory):
    arguments = ["build", "folder", str(source_directory / "cats"), "--out", "out", "--ray", cluster.address]
    # Ray looks for an ancestor whose command line starts with `uv run`. Here that is a shell with a script named `run`.
    Path("run").write_text(f"{shlex.join([*VIDPREP_COMMAND, *arguments])}\nexit $?\n")
    subprocess.run(["uv", "run"], executable="/bin/sh", check=True, timeout=120)
    assert Path("out/dataset.json").exists()
    assert not list(cluster.home_directory.rglob("_ray_pkg_*"))


def test_node_with_a_different_vidprep_version_is_rejected(cluster, source_directory):
    command = [sys.executable, "-c", VERSION_9_PROGRAM, "build", "folder", source_directory, "--ray", cluster.address]
    assert "Install vidprep 9 there" in subprocess.run(command, capture_output=True, text=True).stderr


def test_unreachable_or_malformed_ray_address_is_rejected(source_directory):
    # A socket that is bound but not listening reserves the port and refuses connections.
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        host, port = reserved_socket.getsockname()
        assert "ray status" in run_cli(
            "build", "folder", source_directory, "--ray", f"{host}:{port}", expected_status=1
        )
    assert "HOST:PORT" in run_cli("build", "folder", source_directory, "--ray", "127.0.0.1", expected_status=1)


def test_killed_worker_on_a_node_fails_only_its_current_clip(cluster, slow_build, get_expected_hashes):
    """The clips queued after it finish out of order, and each must still get its own frames."""
    process = start_cluster_build(cluster, slow_build, "out")
    busy_workers = wait_until(lambda: [worker for worker in list_workers(cluster) if worker.open_files()])
    busy_workers[0].kill()
    output, _ = process.communicate()
    assert process.returncode == 1
    assert "Absent or unreadable (1)" in output
    assert "crashed or was killed" in output
    assert "(1 clips encoded)" in run_cli("build", "folder", "source", "--short-side", 32, "--out", "out")
    assert hash_files("out") == get_expected_hashes()


@pytest.mark.parametrize(
    ("stop_signal", "expected_status"),
    [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)],
    ids=["SIGINT", "SIGKILL"],
)
def test_interrupted_build_resumes_and_cleans_up_the_nodes(
    stop_signal, expected_status, cluster, slow_build, get_expected_hashes
):
    process = start_cluster_build(cluster, slow_build, "out")
    process.send_signal(stop_signal)
    signal_time = time.monotonic()
    output, _ = process.communicate()
    assert "Traceback" not in output
    assert time.monotonic() - signal_time < 2
    assert process.returncode == expected_status
    wait_until(lambda: not list_workers(cluster), timeout_seconds=30)
    run_program(*process.args)
    assert hash_files("out") == get_expected_hashes()
    assert not list(cluster.home_directory.glob("vidprep-ray-*/source-*"))


def test_build_to_s3_completes_after_a_node_failure(cluster, s3, slow_build, get_expected_hashes):
    """This test kills a node of the shared cluster, so it must be the last in the module."""
    process = start_cluster_build(cluster, slow_build, "s3://bucket/distributed")
    assert not s3.exists("bucket/distributed/dataset.json")
    cluster.kill_second_node()
    output, _ = process.communicate()
    assert process.returncode == 0, output
    s3.get("bucket/distributed/", "downloaded", recursive=True)
    assert hash_files("downloaded") == get_expected_hashes()
