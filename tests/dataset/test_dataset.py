"""A built dataset, as read by `open_dataset`, `info`, `verify` and third-party libraries."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import webdataset
from helpers import build_folder_dataset, hash_files, list_clip_ids, read_numbers, run_cli
from PIL import Image

import vidprep
from vidprep.dataset.description import serialize_description

SPLITS = ("train", "val", "test")


@pytest.fixture
def dataset_copy(dataset_directory):
    """The directory of a copy of `built` that the test may modify."""
    return Path(shutil.copytree(dataset_directory, "out"))


def flip_bit(file, offset):
    content = bytearray(file.read_bytes())
    content[offset] ^= 0b100
    file.write_bytes(content)


def test_clips_describe_the_source_videos(dataset_directory):
    dataset = vidprep.open_dataset(dataset_directory)
    clip = dataset.clips()[3]
    assert dataset.classes == ["cats", "dogs"]
    assert (clip.id, clip.label, clip.group) == ("cats/v3", 0, "cats/v3")
    assert (clip.num_frames, clip.width, clip.height, clip.fps) == (10, 64, 48, 25)


def test_read_frames_returns_all_or_the_requested_frames(dataset_directory):
    dataset = vidprep.open_dataset(dataset_directory)
    frames = dataset.read_frames("cats/v3")
    assert frames.dtype == np.uint8
    assert frames.shape == (10, 48, 64, 3)
    assert read_numbers(frames) == [list(range(10)), [3] * 10]
    frame_numbers, _ = read_numbers(dataset.read_frames("cats/v3", [7, 2, 2]))
    assert frame_numbers == [7, 2, 2]


def test_splits_partition_the_clips(dataset_directory):
    dataset = vidprep.open_dataset(dataset_directory)
    clip_ids = []
    for split in SPLITS:
        clip_ids += list_clip_ids(dataset, split, protocol="default")
    assert sorted(clip_ids) == list_clip_ids(dataset)


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        pytest.param(lambda dataset: dataset.clips("trian"), "train, val, test", id="split"),
        pytest.param(lambda dataset: dataset.clips("train", protocol="fold9"), "It has: default", id="protocol"),
        pytest.param(lambda dataset: dataset.read_frames("v3"), "'cats/v0'", id="clip_id"),
        pytest.param(lambda dataset: dataset.read_frames("cats/v3", [10]), "frames 0 to 9", id="frame_index"),
        pytest.param(lambda dataset: vidprep.open_dataset(dataset.path.parent), "Did you mean", id="parent_directory"),
        pytest.param(lambda dataset: vidprep.open_dataset("nonexistent"), "does not exist", id="missing_directory"),
    ],
)
def test_invalid_argument_raises_an_actionable_error(invalid_call, expected_message, dataset_directory):
    with pytest.raises(vidprep.VidprepError, match=expected_message):
        invalid_call(vidprep.open_dataset(dataset_directory))


def test_webdataset_library_reads_each_split_from_its_own_shards(dataset_directory):
    dataset = vidprep.open_dataset(dataset_directory)
    for split in SPLITS:
        shard_paths = [str(shard) for shard in dataset_directory.glob(f"shards/{split}-*")]
        label_by_id = {}
        for sample in webdataset.WebDataset(shard_paths, shardshuffle=False).decode():
            metadata = sample["json"]
            jpegs = [sample["mjpeg"][start:end] for start, end in pairwise(metadata["frame_offsets"])]
            assert [zlib.crc32(jpeg) for jpeg in jpegs] == metadata["frame_crc32"]
            images = [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]
            assert np.array_equal(images, dataset.read_frames(metadata["id"]))
            label_by_id[metadata["id"]] = sample["cls"]
        assert label_by_id == {clip.id: clip.label for clip in dataset.clips(split)}


def test_shards_are_ustar_archives_named_by_their_hash(dataset_directory):
    for name, digest in hash_files(dataset_directory / "shards").items():
        shard = dataset_directory / "shards" / name
        assert name.endswith(f"-{digest[:12]}.tar")
        assert shard.read_bytes()[257:265] == tarfile.POSIX_MAGIC
        with tarfile.open(shard) as archive:
            extensions = {member_name.partition(".")[2] for member_name in archive.getnames()}
        assert extensions == {"cls", "json", "mjpeg"}


def test_info_reports_counts_and_the_protocol_fingerprint(dataset_directory):
    text_output = run_cli("info", dataset_directory)
    protocol = json.loads(run_cli("info", dataset_directory, "--json"))["protocols"]["default"]
    assert "12 clips, 120 frames" in text_output
    assert protocol["counts"]["train"] == {"cats": 4, "dogs": 4}
    assert protocol["fingerprint"] in text_output


@pytest.mark.parametrize(
    ("code", "forbidden_module"),
    [
        ("import vidprep; vidprep.open_dataset(sys.argv[1]).read_frames('cats/v0')", "torch"),
        ("import vidprep.builder.build, vidprep.builder.workers.worker", "torch"),
        ("from vidprep.cli import main; main(['info', sys.argv[1]])", "numpy"),
    ],
    ids=["read_frames", "builder", "info"],
)
def test_unneeded_large_modules_are_not_imported(code, forbidden_module, dataset_directory):
    program = f"import sys; {code}; assert {forbidden_module!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", program, dataset_directory], check=True)


def test_verify_names_the_corrupt_shard_and_clip_and_a_rebuild_repairs_them(
    dataset_copy, source_directory, dataset_directory
):
    assert "intact" in run_cli("verify", dataset_copy)
    dataset = vidprep.open_dataset(dataset_copy)
    with dataset.open_clip(dataset.index.find_row("dogs/v8")) as stored_clip:
        flip_bit(stored_clip.reader.path, stored_clip.extent.offset + 700)
    output = run_cli("verify", dataset_copy, expected_status=1)
    assert stored_clip.reader.path.name in output
    reported_clips = [line.split()[1] for line in output.splitlines() if line.startswith("  clip")]
    assert reported_clips == ["dogs/v8:"]
    assert hash_files(build_folder_dataset(source_directory).path) == hash_files(dataset_directory)


@pytest.mark.parametrize("pattern", ["dataset.json", "index-*", "duplicates.csv", "manifests/*", "shards/val-*"])
@pytest.mark.parametrize("corruption", ["bit_flip", "truncation", "deletion"])
def test_verify_detects_corruption_of_any_file(pattern, corruption, dataset_copy):
    (file,) = dataset_copy.glob(pattern)
    content = file.read_bytes()
    midpoint = len(content) // 2
    if corruption == "bit_flip":
        # A manifest is verified by its parsed rows, not its bytes, so the flipped bit must be in a clip ID.
        offset = content.index(b"cats/v3") if "manifests" in pattern else midpoint
        flip_bit(file, offset)
    elif corruption == "truncation":
        file.write_bytes(content[:midpoint])
    else:
        file.unlink()
    assert file.name in run_cli("verify", dataset_copy, expected_status=1)


def test_manifest_reformatted_by_a_spreadsheet_gives_the_same_splits(dataset_copy, dataset_directory):
    manifest = dataset_copy / "manifests/default.csv"
    header, *rows = manifest.read_text().replace(",", ";").splitlines()
    manifest.write_text("\r\n".join([header, *reversed(rows)]), encoding="utf-8-sig")
    assert vidprep.open_dataset(dataset_copy).splits() == vidprep.open_dataset(dataset_directory).splits()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"format_version": 99}, "upgrade vidprep"),
        ({"shards": [{"path": "../../secret", "size": 1, "sha256": ""}]}, "no file of a dataset"),
    ],
    ids=["newer_format", "path_traversal"],
)
def test_invalid_description_with_a_valid_checksum_is_rejected(overrides, expected_message, dataset_copy):
    description = vidprep.open_dataset(dataset_copy).description | overrides
    (dataset_copy / "dataset.json").write_bytes(serialize_description(description))
    assert expected_message in run_cli("info", dataset_copy, expected_status=1)
