"""Fault injection into the real command. Each fault gives the correct dataset or a clear error, and a rerun completes.

`make soak` repeats the seeded tests with more seeds.
"""

import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
from archive_helpers import read_files, write_files
from helpers import (
    VIDPREP_COMMAND,
    are_batches_equal,
    build_folder_dataset,
    hash_files,
    is_alive,
    list_build_children,
    list_clip_ids,
    run_cli,
    wait_until,
    write_clip,
)

import vidprep
from vidprep.dataset import reader
from vidprep.dataset.description import read_description
from vidprep.loaders import ClipLoader

OPERATION_LOG = Path("operations.log")
# Runs the command and logs each file operation. It pauses at the operation whose index is the first argument, so that
# a test can send a signal there.
TRACING_PROGRAM = """
import itertools, os, sys, time
from vidprep.cli import main

FILE_EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
pause_index = int(sys.argv.pop(1))
operation_indices = itertools.count()
log_fd = os.open("operations.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

def log_operation(event, args):
    if event in FILE_EVENTS and "/lib/" not in str(args[0]):
        os.write(log_fd, f"{event} {args[0]} {args[1]}\\n".encode())
        if next(operation_indices) == pause_index:
            os.write(log_fd, b"PAUSED")
            time.sleep(1)

sys.addaudithook(log_operation)
sys.exit(main())
"""
# For each phase of a build, a pattern that matches its lines in OPERATION_LOG.
PHASE_PATTERNS = {
    "startup": r"^os.mkdir|/lock ",
    "encoding": r"^open source/",
    "packing": r"/spool/[a-z]+-\d|^os.remove .*/clips/",
    "commit": r"^os.rename .* out/[^.]|^os.remove out/index",
    "cleanup": r"^os.rmdir|^os.remove lock",
}


class BuildTrace(NamedTuple):
    """A record of one uninterrupted build."""

    initial_directory: Path  # A copy of the working directory before the build.
    initial_clip_count: int
    operations: list[str]
    expected_hashes: dict[str, str]


def start_traced_build(pause_index=-1):
    arguments = ["build", "folder", "source", "--out", "out", "--workers", "2"]
    command = [sys.executable, "-c", TRACING_PROGRAM, str(pause_index), *arguments]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def has_build_paused():
    return OPERATION_LOG.exists() and "PAUSED" in OPERATION_LOG.read_text()


@pytest.fixture(scope="module", params=["fresh", "incremental"])
def build_trace(request, source_directory, tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("trace")
    initial_directory = working_directory.with_name(f"{working_directory.name}-initial")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        write_files(read_files(source_directory), "source")
        initial_clip_count = 0
        if request.param == "incremental":
            initial_clip_count = len(list_clip_ids(build_folder_dataset("source")))
        for clip_number in range(20, 28):
            write_clip(f"source/cats/new{clip_number}.avi", clip_number, frames=60)
        shutil.copytree(".", initial_directory)
        start_traced_build().communicate()
        operations = OPERATION_LOG.read_text().splitlines()
        return BuildTrace(initial_directory, initial_clip_count, operations, hash_files("out"))


@pytest.mark.parametrize("phase", PHASE_PATTERNS)
def test_build_interrupted_at_any_file_operation_stays_consistent_and_resumes(phase, seed, build_trace):
    is_incremental = build_trace.initial_clip_count > 0
    # The signal alternates with each parameter, so one seed sends both signals in every phase.
    case_index = seed + list(PHASE_PATTERNS).index(phase) + int(is_incremental)
    stop_signal = signal.SIGKILL if case_index % 2 == 0 else signal.SIGINT
    rng = random.Random(f"{phase} {seed} {build_trace.initial_clip_count}")
    phase_indices = [
        index for index, operation in enumerate(build_trace.operations) if re.search(PHASE_PATTERNS[phase], operation)
    ]

    shutil.copytree(build_trace.initial_directory, ".", dirs_exist_ok=True)
    process = start_traced_build(pause_index=rng.choice(phase_indices))
    wait_until(lambda: process.poll() is not None or has_build_paused())
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = list_build_children(process)
        process.send_signal(stop_signal)
    signal_time = time.monotonic()
    output, _ = process.communicate()
    assert "Traceback" not in output
    if has_build_paused():
        assert process.returncode in (130, -signal.SIGKILL)
    if stop_signal == signal.SIGINT:
        assert time.monotonic() - signal_time < 2
        assert not any(map(is_alive, workers))
    else:
        wait_until(lambda: not any(map(is_alive, workers)), timeout_seconds=20)

    if is_incremental or Path("out/dataset.json").exists():
        dataset = vidprep.open_dataset("out")
        decoded_clips = [dataset.read_frames(clip_id) for clip_id in dataset.splits()]
        assert len(decoded_clips) in (build_trace.initial_clip_count, 20)
    else:
        with pytest.raises(vidprep.VidprepError, match=r"unfinished|no dataset"):
            vidprep.open_dataset("out")
    assert hash_files(build_folder_dataset("source").path) == build_trace.expected_hashes


def run_with_tmpfs(mount_options, script):
    """Run a shell script with a tmpfs at `disk`, in a private mount namespace, and return its output."""
    Path("disk").mkdir()
    shell = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*shell, "mount -t tmpfs none disk"]).returncode != 0:
        pytest.skip("this user cannot mount a file system in a namespace")
    command = [*shell, f"mount -t tmpfs -o {mount_options} none disk && {{ {script}; }}"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


@pytest.mark.parametrize(("store", "disk_size_ratio"), [("frames", 0.3), ("frames", 1.2), ("video", 0.3)])
def test_full_disk_is_reported_and_the_build_resumes(store, disk_size_ratio, slow_build):
    """`disk_size_ratio` is the disk size over the total shard size. At 1.2, the disk fills during packing."""
    expected_directory = build_folder_dataset(slow_build.source, "--store", store).path
    total_shard_size = sum(shard.stat().st_size for shard in expected_directory.glob("shards/*"))
    build_command = shlex.join(
        [*VIDPREP_COMMAND, "build", "folder", str(slow_build.source), "--out", "disk/out", "--store", store]
    )
    commands = [
        f"! {build_command} --allow-missing",
        "mount -o remount,size=1g disk",
        build_command,
        "cp -r disk/out resumed",
    ]
    output = run_with_tmpfs(f"size={int(disk_size_ratio * total_shard_size)}", " && ".join(commands))
    assert output.startswith("error: No space left on device")
    assert hash_files("resumed") == hash_files(expected_directory)


def test_read_only_output_directory_is_reported(source_directory):
    build_command = shlex.join([*VIDPREP_COMMAND, "build", "folder", str(source_directory), "--out", "disk"])
    output = run_with_tmpfs("ro", f"! {build_command}")
    assert output.startswith("error: Read-only file system: disk")


def test_concurrent_build_is_rejected_and_the_first_completes(slow_build):
    command = [*VIDPREP_COMMAND, "build", "folder", slow_build.source, "--out", "out"]
    with subprocess.Popen(command) as first_build:
        wait_until(lambda: list(Path("out").glob(".*/*/clips")))
        first_build.send_signal(signal.SIGSTOP)
        second_build = subprocess.run(command, capture_output=True, text=True)
        first_build.send_signal(signal.SIGCONT)
    assert first_build.returncode == 0
    assert second_build.returncode == 1
    assert "Another build" in second_build.stderr
    assert hash_files("out") == slow_build.expected_hashes


def test_resumed_build_encodes_only_clips_whose_content_changed(source_directory):
    write_files(read_files(source_directory) | {"cats/bad.avi": b""}, "source")
    run_cli("build", "folder", "source", "--out", "out", expected_status=1)
    write_clip("source/cats/bad.avi", 50)
    write_clip("source/cats/v0.avi", 51)
    Path("source/cats/v1.avi").rename("source/dogs/v1.avi")
    assert "(2 clips encoded)" in run_cli("build", "folder", "source", "--out", "out")
    assert hash_files("out") == hash_files(build_folder_dataset("source", output_directory="fresh").path)


def load_all_batches(dataset):
    batches = []
    for split in ("train", "val", "test"):
        batches.extend(ClipLoader(dataset, split, batch_size=4, segments=10, size=32, train=False, backend="cpu"))
    return batches


@pytest.mark.parametrize("pattern", ["dataset.json", "index-*", "duplicates.csv", "manifests/*", "shards/*"])
@pytest.mark.parametrize("corruption", ["bit_flip", "truncation"])
def test_corrupt_file_is_reported_never_loaded_and_repaired(
    pattern, corruption, seed, source_directory, dataset_directory
):
    rng = random.Random(f"{pattern} {corruption} {seed}")
    shutil.copytree(dataset_directory, "out")
    file = rng.choice(sorted(Path("out").glob(pattern)))
    content = bytearray(file.read_bytes())
    offset = rng.randrange(len(content) - 1)
    if corruption == "bit_flip":
        content[offset] ^= 1 << rng.randrange(8)
    else:
        del content[offset:]
    file.write_bytes(content)
    assert file.name in run_cli("verify", "out", expected_status=1)
    # Loading may fail, but it must not return incorrect batches.
    with suppress(vidprep.VidprepError):
        assert are_batches_equal(load_all_batches("out"), load_all_batches(dataset_directory))
    assert hash_files(build_folder_dataset(source_directory).path) == hash_files(dataset_directory)


def test_adding_clips_does_not_affect_a_running_loader(source_directory, dataset_directory):
    write_files(read_files(source_directory), "source")
    dataset = build_folder_dataset("source")
    options = {"batch_size": 1, "size": 32, "dtype": torch.uint8}
    batch_iterator = iter(ClipLoader(dataset, "train", workers=1, **options))
    first_batch = next(batch_iterator)
    for clip_number in range(20, 30):
        write_clip(f"source/cats/new{clip_number}.avi", clip_number)
    assert len(build_folder_dataset("source")) == 22
    assert are_batches_equal([first_batch, *batch_iterator], list(ClipLoader(dataset_directory, "train", **options)))
    assert are_batches_equal(load_all_batches(dataset), load_all_batches(dataset_directory))


def test_open_dataset_retries_when_a_commit_makes_the_description_stale(source_directory, monkeypatch):
    write_files(read_files(source_directory), "source")
    stale_descriptions = [build_folder_dataset("source").description]
    write_clip("source/cats/new.avi", 99)
    build_folder_dataset("source")

    def read_stale_description_once(store):
        if stale_descriptions:
            return stale_descriptions.pop()
        return read_description(store)

    monkeypatch.setattr(reader, "read_description", read_stale_description_once)
    assert len(vidprep.open_dataset("out")) == 13
