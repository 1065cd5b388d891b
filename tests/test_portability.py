"""What Linux can show of running on Windows and macOS. `make lint` checks the calls that they lack."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from archive_helpers import create_zip, read_files, write_files
from helpers import REPOSITORY, are_batches_equal, build_folder_dataset, hash_files, write_clip

from vidprep.builder.workers.processes import describe_exit_status
from vidprep.loaders import ClipDataset, ClipLoader, as_webdataset
from vidprep.storage import open_location, write_atomic

# It has no `__main__` guard.
BUILD_SCRIPT = """
import multiprocessing, sys, vidprep
multiprocessing.set_start_method("spawn")
print("started")
vidprep.build_dataset("folder", "clips.zip", output_directory=sys.argv[1], workers=2, allow_missing=True)
"""
INTERRUPTED_BUILD_SCRIPT = """
from contextlib import suppress
from pathlib import Path
from vidprep.builder.workspace import open_workspace
with suppress(KeyboardInterrupt), open_workspace(Path("new/out")):
    raise KeyboardInterrupt
"""
ABANDONED_CLIP_SCRIPT = """
from pathlib import Path
from vidprep.builder.settings import Settings
from vidprep.builder.staging import StagedClipWriter
StagedClipWriter(Path("clip"), Settings(), 25).close()
"""
EXPORT_SCRIPT = """
import vidprep
vidprep.export_dataset("out", output_directory="exported")
"""


def run_with_windows_rules(script, *arguments):
    Path("script.py").write_text(script)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(REPOSITORY / "tests/windows_rules"), str(REPOSITORY)]),
        "PYTHONWARNDEFAULTENCODING": "1",
    }
    result = subprocess.run([sys.executable, "script.py", *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("output_prefix", ["", "local://"], ids=["path", "url"])
def test_unguarded_script_builds_with_spawn_and_the_file_rules_of_windows(
    output_prefix, source_directory, dataset_directory
):
    write_files({"clips.zip": create_zip(read_files(source_directory))})
    assert run_with_windows_rules(BUILD_SCRIPT, f"{output_prefix}{Path.cwd()}/out") == "started\n"
    assert hash_files("out") == hash_files(dataset_directory)
    assert not list(Path().rglob(".vidprep-*"))


def test_interrupted_build_leaves_no_directory_under_the_file_rules_of_windows():
    run_with_windows_rules(INTERRUPTED_BUILD_SCRIPT)
    assert not Path("new").exists()


def test_clip_that_fails_midway_is_deleted():
    run_with_windows_rules(ABANDONED_CLIP_SCRIPT)
    assert not list(Path().glob("clip*"))


def test_export_into_an_empty_directory_uses_no_forbidden_name():
    for clip_number, name in enumerate(["aux", "con.1", "end.", "a:b?"]):
        write_clip(f"source/train/a/{name}.avi", clip_number, frames=2)
    build_folder_dataset("source", "--workers", 1)
    Path("exported").mkdir()
    run_with_windows_rules(EXPORT_SCRIPT)
    assert len(list(Path("exported/frames").rglob("*.jpg"))) == 8


def test_atomic_write_waits_for_a_reader_that_blocks_the_rename(monkeypatch):
    errors = [PermissionError(), PermissionError()]
    replace = Path.replace

    def replace_unless_blocked(source, target):
        if errors:
            raise errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_blocked)
    write_atomic(Path("file"), b"new")
    assert Path("file").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("text", "expected_path"), [("C://data", "C:/data"), ("file:///C:/data", "C:/data"), ("file:///data", "/data")]
)
def test_drive_letter_is_part_of_a_local_path(text, expected_path):
    assert open_location(text).local_path == Path(expected_path)


@pytest.mark.parametrize(
    ("exit_status", "expected"),
    [(-11, "SIGSEGV"), (1, "exit status 1"), (-40, "exit status -40"), (0xC0000005, "exit status 0xC0000005")],
)
def test_exit_status_of_a_crashed_worker_is_described(exit_status, expected):
    assert describe_exit_status(exit_status) == expected


def test_loaders_give_the_same_clips_in_a_spawned_process(dataset_directory):
    options = {"size": 16, "dtype": torch.uint8}
    loader = ClipLoader(dataset_directory, "train", batch_size=4, backend="cpu", device="cpu", **options)
    datasets = [create(dataset_directory, "val", **options) for create in (ClipDataset, as_webdataset)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert are_batches_equal(executor.submit(list, loader).result(), list(loader))
        for dataset in datasets:
            actual_samples, expected_samples = executor.submit(list, dataset).result(), list(dataset)
            assert expected_samples
            for actual, expected in zip(actual_samples, expected_samples, strict=True):
                assert torch.equal(actual["video"], expected["video"])
