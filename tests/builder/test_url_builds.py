"""Builds whose sources or outputs are on real S3 and HTTP servers."""

import os
import signal
import subprocess
import tempfile
import threading
import time
import zipfile
from pathlib import Path

import fsspec
import pytest
from archive_helpers import ARCHIVE_WRITERS, create_zip, read_files, split_into_parts, write_files
from helpers import (
    VIDPREP_COMMAND,
    build_folder_dataset,
    draw_numbered_frame,
    hash_files,
    list_clip_ids,
    run_cli,
    write_clip,
    write_image,
)
from http_server import create_transient_fault, serve_directory

import vidprep
from vidprep.builder import mirror
from vidprep.storage.factory import open_location

pytestmark = pytest.mark.usefixtures("short_backoff")


def hash_remote_files(filesystem, remote_path):
    with tempfile.TemporaryDirectory() as temporary_directory:
        download_directory = f"{temporary_directory}/download"
        filesystem.get(f"{remote_path}/", download_directory, recursive=True)
        return hash_files(download_directory)


def test_s3_source_gives_the_same_dataset_as_a_local_directory(s3, source_directory, dataset_directory):
    write_files(read_files(source_directory), "source")
    for frame_index in range(40):
        write_image(f"source/dogs/frames/{frame_index}.jpg", draw_numbered_frame(frame_index, 77))
    special_characters_clip = {"cats/a b#[1]?.avi": write_clip("v.avi", 50).read_bytes()}
    write_files(special_characters_clip, "source")
    write_files({"cats/more.zip": create_zip({".DS_Store": b""})}, "source")
    # The build must skip the dataset under old/.
    remote_files = read_files("source") | read_files(dataset_directory, prefix="old/")
    s3.pipe({f"bucket/source/{path}": content for path, content in remote_files.items()})
    from_s3 = build_folder_dataset("s3://bucket/source/")
    from_directory = build_folder_dataset("source", output_directory="local")
    assert hash_files(from_s3.path) == hash_files(from_directory.path)


@pytest.mark.parametrize("archive_format", ["zip", "tar.gz", "7z"])
def test_multipart_archive_is_read_despite_transient_http_faults(
    archive_format, source_directory, dataset_directory, libarchive
):
    archive = ARCHIVE_WRITERS[archive_format](read_files(source_directory))
    for part_number, part in enumerate(split_into_parts(archive, 3), start=1):
        write_files({f"my clips.{archive_format}.{part_number:03}": part}, "site")
    with serve_directory("site", fault=create_transient_fault(503, "disconnect", "truncated_body")) as server:
        url = f"{server.url}/my%20clips.{archive_format}.002?token=secret"
        output = run_cli("build", "folder", url, "--out", "out")
    assert hash_files("out") == hash_files(dataset_directory)
    assert "secret" not in output
    assert all(request.path.endswith("?token=secret") for request in server.requests)


def test_remote_zip_is_read_with_range_requests(source_directory):
    files = {"unused.bin": os.urandom(20 << 20), "fi1_xvid.avi": (source_directory / "cats/v0.avi").read_bytes()}
    write_files({"hockey.zip": create_zip(files, zipfile.ZIP_STORED)}, "site")
    with serve_directory("site") as server:
        run_cli("build", "hockey", f"{server.url}/hockey.zip", "--allow-missing")
    assert list_clip_ids(vidprep.open_dataset("data/hockey")) == ["fi1_xvid"]
    assert server.bytes_sent < 2 << 20


def test_server_error_fails_the_build_even_with_allow_missing(source_directory):
    write_files({"clips.zip": create_zip({"padding": os.urandom(2 << 20)} | read_files(source_directory))}, "site")
    with serve_directory("site", supports_ranges=False) as server:
        url = f"{server.url}/clips.zip"
        assert "cannot send a part" in run_cli("build", "folder", url, expected_status=1)
        assert "does not exist" in run_cli("build", "folder", f"{server.url}/missing.zip", expected_status=1)
        server.supports_ranges = True
        server.fault = lambda path: 503
        assert "status 503" in run_cli("build", "folder", url, "--allow-missing", expected_status=1)
    assert not Path("data").exists()


@pytest.mark.parametrize("url", ["s3://bucket/updated", "memory://updated"])
def test_remote_dataset_matches_a_local_one_after_each_update(url, s3, source_directory):
    if url.startswith("s3://"):
        filesystem, remote_path = s3, url.removeprefix("s3://")
    else:
        filesystem, remote_path = fsspec.url_to_fs(url)
    filesystem.pipe(f"{remote_path}/notes.txt", b"user data")
    write_files({"notes.txt": b"user data"}, "out")
    write_files(read_files(source_directory), "source")

    def run_locally_and_remotely(*arguments):
        """Append each dataset's location to `arguments`, compare the results, and return the remote run's output."""
        run_cli(*arguments, "out")
        remote_output = run_cli(*arguments, url)
        assert hash_remote_files(filesystem, remote_path) == hash_files("out")
        assert not list(Path().glob(".vidprep-*"))
        return remote_output

    build_arguments = ["build", "folder", "source"]
    run_locally_and_remotely(*build_arguments, "--out")
    assert "nothing to do" in run_locally_and_remotely(*build_arguments, "--out")

    write_clip("source/cats/new.avi", 99)
    assert "(1 clips encoded)" in run_locally_and_remotely(*build_arguments, "--out")

    # A rebuild repairs a shard that was overwritten with zeros.
    shard = filesystem.ls(f"{remote_path}/shards", detail=False)[0]
    filesystem.pipe(shard, bytes(filesystem.size(shard)))
    run_locally_and_remotely(*build_arguments, "--out")

    run_locally_and_remotely("split", "--folds", 2)

    error_output = run_cli(*build_arguments, "--quality", 50, "--out", url, expected_status=1)
    assert f"{remote_path} was built with other" in error_output
    run_locally_and_remotely(*build_arguments, "--quality", 50, "--overwrite", "--out")


def test_readers_see_the_old_dataset_until_the_upload_completes(s3, source_directory, monkeypatch):
    url = "s3://bucket/live"
    write_files(read_files(source_directory), "source")
    run_cli("build", "folder", "source", "--out", url)
    write_clip("source/cats/new.avi", 99)
    original_put = mirror._Mirror._upload_file
    # For each upload, the number of readable clips after it, or "failed".
    observations = []

    def put_and_count_clips(self, path):
        if path == "dataset.json" and "failed" not in observations:
            observations.append("failed")
            raise vidprep.VidprepError("The network is down.")
        original_put(self, path)
        dataset = vidprep.open_dataset(url)
        decoded_clips = [dataset.read_frames(clip_id) for clip_id in dataset.splits()]
        observations.append(len(decoded_clips))

    monkeypatch.setattr(mirror._Mirror, "_upload_file", put_and_count_clips)
    run_cli("build", "folder", "source", "--out", url, expected_status=1)
    assert "nothing to do" not in run_cli("build", "folder", "source", "--out", url)
    assert observations == [12, 12, 12, "failed", 12, 13]  # The second run uploads the manifest again.


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_build_interrupted_during_a_blocked_request_exits_and_resumes(stop_signal, s3, slow_build):
    write_files({"clips.zip": create_zip(read_files(slow_build.source), zipfile.ZIP_STORED)}, "site")
    remote_path = f"bucket/{stop_signal.name}"
    request_blocked = threading.Event()
    request_released = threading.Event()

    def block_once_a_clip_is_staged(path):
        if list(Path().glob(".vidprep-upload-*/**/clips/*")):
            request_blocked.set()
            request_released.wait(60)

    with serve_directory("site", delay_seconds=0.3, fault=block_once_a_clip_is_staged) as server:
        arguments = ["build", "folder", f"{server.url}/clips.zip", "--out", f"s3://{remote_path}"]
        process = subprocess.Popen([*VIDPREP_COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
        assert request_blocked.wait(60)
        process.send_signal(stop_signal)
        signal_time = time.monotonic()
        _, error_output = process.communicate()
        assert "Traceback" not in error_output
        assert time.monotonic() - signal_time < 2
        assert not s3.exists(f"{remote_path}/dataset.json")
        request_released.set()
        server.delay_seconds = 0
        run_cli(*arguments)
    assert hash_remote_files(s3, remote_path) == slow_build.expected_hashes


def test_dataset_uploaded_by_a_concurrent_build_is_not_overwritten(s3, source_directory, dataset_directory):
    url = "s3://bucket/concurrent"
    with (
        pytest.raises(vidprep.VidprepError, match="Another build"),
        mirror.open_output(open_location(url)) as local_copy,
    ):
        build_folder_dataset(source_directory, "--quality", 50, output_directory=local_copy.directory)
        assert "Another build" in run_cli("build", "folder", source_directory, "--out", url, expected_status=1)
        # Simulate a build on another machine that commits first.
        s3.put(f"{dataset_directory}/", "bucket/concurrent", recursive=True)
    assert "other settings" in run_cli(
        "build", "folder", source_directory, "--quality", 50, "--out", url, expected_status=1
    )
    assert hash_remote_files(s3, "bucket/concurrent") == hash_files(dataset_directory)


def test_invalid_output_url_is_rejected_and_creates_no_files(s3, source_directory):
    occupied_url = "s3://bucket/occupied"
    s3.pipe("bucket/occupied/dataset.json", b"{}")
    with serve_directory(".") as server:
        for output_url, expected_message in [
            ("s3://no-such-bucket/x", "Create it first"),
            (occupied_url, f"{occupied_url} already has dataset.json"),
            (f"{server.url}/x", "over HTTP"),
        ]:
            assert expected_message in run_cli(
                "build", "folder", source_directory, "--out", output_url, expected_status=1
            )
    assert "hold the source" in run_cli("build", "folder", occupied_url, "--out", occupied_url, expected_status=1)
    assert not os.listdir()
