"""Reading datasets from real S3 and HTTP servers."""

import base64
import itertools
import json
import logging
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
from helpers import (
    VIDPREP_COMMAND,
    are_batches_equal,
    build_folder_dataset,
    hash_files,
    run_cli,
    run_program,
    write_class_directories,
    write_clip,
    write_image,
)
from http_server import create_transient_fault, serve_directory

import vidprep
from vidprep.loaders import ClipLoader, as_webdataset

pytestmark = pytest.mark.usefixtures("short_backoff")

CACHED_READER_PROGRAM = """
import sys, vidprep
url, local_path, limit_bytes = sys.argv[1:]
remote = vidprep.open_dataset(url, cache="cache", cache_gb=int(limit_bytes) / 1e9)
local = vidprep.open_dataset(local_path)
for clip in remote.clips() * 5:
    assert (remote.read_frames(clip.id) == local.read_frames(clip.id)).all()
"""


def count_shard_requests(server):
    """Besides the first, which finds out whether the server supports ranges."""
    return sum("/shards/" in request.path for request in server.requests) - 1


def list_cache_files():
    return list(Path("cache").glob("*/*-*"))


def create_loader(dataset):
    return ClipLoader(dataset, "train", batch_size=4, size=32)


def test_s3_shards_are_read_with_range_requests(s3, dataset_directory, monkeypatch):
    """s3fs's `cat_file` takes a version as its second positional argument, where other file systems take an offset."""
    s3.put(f"{dataset_directory}/", "bucket/ranged", recursive=True)
    # If the range is ignored, the reader copies the whole shard to the temporary directory.
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    remote = vidprep.open_dataset("s3://bucket/ranged")
    assert np.array_equal(remote.read_frames("cats/v0"), vidprep.open_dataset(dataset_directory).read_frames("cats/v0"))
    assert not list(Path().iterdir())


def test_s3_dataset_gives_the_same_batches_as_a_local_one(s3, loader_factory, mixed_size_dataset):
    s3.put(f"{mixed_size_dataset.path}/", "bucket/shapes", recursive=True)
    assert are_batches_equal(list(loader_factory("s3://bucket/shapes")), list(loader_factory(mixed_size_dataset)))


def test_info_verify_and_as_webdataset_accept_urls(s3, dataset_directory):
    s3.put(f"{dataset_directory}/", "bucket/built", recursive=True)
    assert run_cli("info", "s3://bucket/built", "--json") == run_cli("info", dataset_directory, "--json")
    assert "intact" in run_cli("verify", "s3://bucket/built/")
    assert len(list(as_webdataset("s3://bucket/built", "train", size=16))) == 8
    assert "no dataset at s3://bucket/none" in run_cli("info", "s3://bucket/none", expected_status=1)


def test_loader_accepts_any_fsspec_url(loader_factory, dataset_directory):
    fsspec.filesystem("memory").put(f"{dataset_directory}/", "/data", recursive=True)
    archive = shutil.make_archive("data", "zip", dataset_directory.parent, dataset_directory.name)
    for url in ("memory://data", f"file://{dataset_directory}", f"zip://data::{archive}"):
        assert are_batches_equal(list(loader_factory(url)), list(loader_factory(dataset_directory)))


@pytest.mark.parametrize(
    "faults",
    [
        pytest.param([503], id="503"),
        pytest.param(["disconnect"], id="disconnect"),
        pytest.param(["truncated_body"], id="truncated_body"),
        pytest.param(["short_response"], id="short_response"),
        pytest.param([503, "disconnect", "corrupt_body", "short_response", 429, "truncated_body"], id="mixed"),
    ],
)
@pytest.mark.parametrize("supports_ranges", [True, False], ids=["ranges", "no_ranges"])
def test_transient_faults_do_not_change_the_batches(faults, supports_ranges, loader_factory, mixed_size_dataset):
    fault = create_transient_fault(*faults)
    with serve_directory(
        mixed_size_dataset.path, delay_seconds=0.002, supports_ranges=supports_ranges, fault=fault
    ) as server:
        assert are_batches_equal(list(loader_factory(server.url)), list(loader_factory(mixed_size_dataset)))


def test_each_shard_is_downloaded_once_from_a_server_without_range_support(mixed_size_dataset):
    with serve_directory(mixed_size_dataset.path, supports_ranges=False) as server:
        remote_loader = create_loader(server.url)
        for _epoch in range(2):
            list(remote_loader)
        assert count_shard_requests(server) == len(mixed_size_dataset.description["shards"])


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (503, "failed 9 times.*503"),
        (403, "refused"),
        (404, "no such file"),
        ("corrupt_body", "wrong checksum"),
        ("short_response", "reply had"),
    ],
)
def test_persistent_fault_raises_an_error_that_names_the_clip(fault, expected_message, dataset_directory):
    with (
        serve_directory(dataset_directory, fault=lambda path: fault if "shards" in path else None) as server,
        pytest.raises(vidprep.VidprepError, match=f"the clip '(cats|dogs)/v.*shards/.*{expected_message}"),
    ):
        list(create_loader(server.url))


def test_one_worker_sends_requests_concurrently(mixed_size_dataset):
    barrier = threading.Barrier(8, timeout=30)
    request_indices = itertools.count()

    def wait_for_concurrent_requests(path):
        if "shards" in path and 1 <= next(request_indices) <= barrier.parties:  # Request 0 is the probe for ranges.
            barrier.wait()

    with serve_directory(mixed_size_dataset.path, fault=wait_for_concurrent_requests) as server:
        list(ClipLoader(server.url, "train", batch_size=2, size=32, workers=1))
    assert not barrier.broken


def test_adjacent_frames_of_a_long_clip_are_read_in_one_request():
    rng = np.random.default_rng(0)
    for frame_index in range(60):
        noise = rng.integers(0, 256, (256, 256, 3), np.uint8)
        write_image(f"source/train/a/clip/{frame_index}.jpg", noise, quality=95)
    local = build_folder_dataset("source")
    frame_indices = [0, 1, 2, 30, 31, 59]
    with serve_directory(local.path) as server:
        remote_frames = vidprep.open_dataset(server.url).read_frames("train/a/clip", frame_indices)
        assert np.array_equal(remote_frames, local.read_frames("train/a/clip", frame_indices))
        assert count_shard_requests(server) == 1 + 3  # The metadata, then frames 0-2, 30-31 and 59.
        assert server.bytes_sent < local.description["shards"][0]["size"] / 8


def test_second_epoch_is_read_from_the_cache(loader_factory, mixed_size_dataset):
    with serve_directory(mixed_size_dataset.path) as server:
        remote_loader = loader_factory(vidprep.open_dataset(server.url, cache="cache"))
        local_loader = loader_factory(mixed_size_dataset)
        assert are_batches_equal(list(remote_loader), list(local_loader))
        server.requests.clear()
        assert are_batches_equal(list(remote_loader), list(local_loader))
        assert not server.requests


def test_corrupt_or_deleted_cache_does_not_change_the_batches(mixed_size_dataset):
    with serve_directory(mixed_size_dataset.path) as server:
        dataset = vidprep.open_dataset(server.url, cache="cache")
        expected_batches = list(create_loader(dataset))
        # Truncate half of the files, and fill the others with zeros.
        for file_index, file in enumerate(list_cache_files()):
            size = 0 if file_index % 2 == 0 else file.stat().st_size
            file.write_bytes(bytes(size))
        assert are_batches_equal(list(create_loader(dataset)), expected_batches)
        shutil.rmtree("cache")
        assert are_batches_equal(list(create_loader(dataset)), expected_batches)


def test_cache_returns_no_stale_frames_after_a_rebuild():
    source = write_class_directories("source", per_class=2)
    old_frames = build_folder_dataset(source).read_frames("cats/v0")
    with serve_directory("out") as server:
        assert np.array_equal(vidprep.open_dataset(server.url, cache="cache").read_frames("cats/v0"), old_frames)
        write_clip(source / "cats/v0.avi", 99)
        new_frames = build_folder_dataset(source, "--overwrite").read_frames("cats/v0")
        assert np.array_equal(vidprep.open_dataset(server.url, cache="cache").read_frames("cats/v0"), new_frames)
    assert (old_frames != new_frames).any()


def test_cache_shared_by_processes_stays_within_its_size_limit(mixed_size_dataset):
    limit_bytes = sum(shard["size"] for shard in mixed_size_dataset.description["shards"]) // 2
    Path("cache").mkdir()
    Path("cache/notes.txt").write_text("user data")
    with serve_directory(mixed_size_dataset.path) as server, ThreadPoolExecutor() as executor:
        command = [sys.executable, "-c", CACHED_READER_PROGRAM, server.url, mixed_size_dataset.path, limit_bytes]
        futures = [executor.submit(run_program, *command) for _ in range(3)]
        for future in futures:
            future.result()
    cached_bytes = sum(file.stat().st_size for file in list_cache_files())
    assert limit_bytes / 3 < cached_bytes <= limit_bytes
    assert Path("cache/notes.txt").read_text() == "user data"


def test_url_credentials_are_sent_to_the_server_and_redacted_from_output(dataset_directory, caplog):
    caplog.set_level(logging.DEBUG)
    password, token = "hunter2", "opensesame"
    with serve_directory(dataset_directory) as server:
        url = server.url.replace("//", f"//user:{password}@") + f"/?token={token}"
        remote_loader = create_loader(vidprep.open_dataset(url, cache="cache"))
        list(remote_loader)
        for request in server.requests:
            assert request.path.endswith(f"?token={token}")
            _scheme, encoded_credentials = request.headers["Authorization"].split()
            assert base64.b64decode(encoded_credentials).decode() == f"user:{password}"
        cache_paths = list(hash_files("cache"))
        outputs = [
            repr(remote_loader),
            repr(remote_loader.dataset),
            json.dumps(remote_loader.state_dict()),
            run_cli("info", url),
            *cache_paths,
        ]
        server.fault = lambda path: 500
        outputs.append(run_cli("verify", url, expected_status=1))
        with pytest.raises(vidprep.VidprepError) as error:
            vidprep.open_dataset(url)
    outputs += [caplog.text, *traceback.format_exception(error.value)]
    assert "127.0.0.1" in caplog.text
    for output in outputs:
        assert password not in output
        assert token not in output


def test_signed_query_is_sent_unchanged(dataset_directory):
    query = "Credential=a%2Fb%2fc&Signature=x%2By%3D%7E+z~&flag&Policy=e30="
    with serve_directory(dataset_directory) as server:
        list(create_loader(f"{server.url}/?{query}"))
    assert {request.path.partition("?")[2] for request in server.requests} == {query}


def test_retry_after_is_obeyed_and_logged(dataset_directory, caplog):
    faults = [429]
    with serve_directory(dataset_directory, fault=lambda path: faults.pop() if faults else None) as server:
        server.retry_after_seconds = 1
        start_time = time.monotonic()
        assert len(vidprep.open_dataset(server.url).clips()) == 12
    assert time.monotonic() - start_time >= 1
    assert "Waiting 1 s" in caplog.text


def test_retry_after_above_the_limit_is_refused_without_a_retry(dataset_directory):
    with serve_directory(dataset_directory, fault=lambda path: 503) as server:
        server.retry_after_seconds = 3600
        with pytest.raises(vidprep.NetworkError, match=r"a wait of 3600 s.*at most 600 s"):
            vidprep.open_dataset(server.url)
    assert len(server.requests) == 1


def test_public_bucket_without_credentials_suggests_anonymous_access(s3, dataset_directory, monkeypatch):
    s3.put(str(dataset_directory), "bucket/public", recursive=True, ACL="public-read")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "absent")
    command = [*VIDPREP_COMMAND, "info", "s3://bucket/public"]
    assert "set FSSPEC_S3_ANON=true" in subprocess.run(command, capture_output=True, text=True).stderr
    monkeypatch.setenv("FSSPEC_S3_ANON", "true")
    assert "12 clips" in run_program(*command)


def test_remote_loader_can_be_pickled_after_use(dataset_directory):
    with serve_directory(dataset_directory) as server:
        remote_loader = create_loader(server.url)
        list(remote_loader)
        unpickled_loader = pickle.loads(pickle.dumps(remote_loader))
        assert are_batches_equal(list(unpickled_loader), list(remote_loader))


def test_range_support_is_probed_on_a_shard(dataset_directory):
    """Servers often compress dataset.json, and then ignore ranges for it."""
    with serve_directory(dataset_directory) as server:
        vidprep.open_dataset(server.url).read_frames("cats/v0")
    ranged_paths = [request.path for request in server.requests if "Range" in request.headers]
    assert len(ranged_paths) == 2  # The probe, and the clip.
    assert all(path.startswith("/shards/") for path in ranged_paths)
