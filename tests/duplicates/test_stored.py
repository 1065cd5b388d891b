"""The leak audit on datasets that are already built, and on Crowd Violence's pinned folds."""

import base64
import shutil
from pathlib import Path

import pytest
from helpers import build_folder_dataset, hash_files, run_cli, write_video
from parsers import FORMAT_1_DIRECTORY
from scenes import generate_scene

import vidprep
from vidprep.builder import shared_footage
from vidprep.dataset import StoredClip
from vidprep.duplicates import is_current_signature, read_audited_clips
from vidprep.manifests.lists import read_pinned_table

GROUPED_FOLDS = [f"grouped{number}" for number in range(1, 6)]


def disable_audit(patch):
    patch.setattr(shared_footage, "find_duplicate_pairs", lambda clips, **options: [])


@pytest.mark.parametrize("store", ["frames", "video"])
def test_signatures_of_format_1_files_are_computed_again(store):
    shutil.copytree(FORMAT_1_DIRECTORY / store, "data")
    old_dataset = vidprep.open_dataset("data")
    old_splits, old_shards = old_dataset.splits(), hash_files("data/shards")
    assert all(is_current_signature(clip.read_signature()) for clip in read_audited_clips(old_dataset).values())
    vidprep.audit_dataset("data")
    assert vidprep.open_dataset("data").splits() == old_splits
    assert hash_files("data/shards") == old_shards
    assert "intact" in run_cli("verify", "data")


def test_a_new_audit_reports_a_mirrored_leak_from_the_stored_frames_and_moves_no_clip(monkeypatch):
    for seed, name in enumerate(["train/a/0", "train/b/1", "test/a/2"]):
        write_video(f"source/{name}.avi", generate_scene(seed, 20))
    write_video("source/test/b/copy.avi", [image[:, ::-1].copy() for image in generate_scene(1, 20)])
    with monkeypatch.context() as patch:
        disable_audit(patch)
        old_splits = build_folder_dataset("source").splits()
    shutil.rmtree("source")

    # Version 0.2.0 stored 40 bytes for each frame. Equal ones must not count as a match.
    read_metadata = StoredClip.read_metadata
    old_fields = {"signature": base64.b64encode(bytes(range(40)) * 17).decode()}
    with monkeypatch.context() as patch:
        patch.setattr(StoredClip, "read_metadata", lambda clip: read_metadata(clip) | old_fields)
        assert "1 of its 2 test clips share footage" in run_cli("audit", "out")

    dataset = vidprep.open_dataset("out")
    assert dataset.splits() == old_splits
    assert old_splits.keys() - dataset.splits("default-clean").keys() == {"train/b/1"}
    assert Path("out/duplicates.csv").read_text().splitlines()[1:] == ["test/b/copy,train/b/1,copy,20,0,0,same"]
    assert "intact" in run_cli("verify", "out")
    files = hash_files("out")
    assert vidprep.audit_dataset(dataset).pairs == [("test/b/copy", "train/b/1")]
    assert hash_files("out") == files


def test_new_grouped_folds_keep_shared_footage_together_and_stored_ones_stay(monkeypatch):
    rows_by_fold = {row["grouped"]: row for row in read_pinned_table("crowd")}
    first_id, second_id, other_id = sorted(rows_by_fold[fold]["id"] for fold in "123")
    for clip_id, seed, start in ((first_id, 0, 0), (second_id, 0, 4), (other_id, 1, 0)):
        write_video(f"source/{clip_id}.avi", generate_scene(seed, 24)[start:])

    def build_folds(directory):
        data = vidprep.build_dataset("crowd", "source", output_directory=directory, allow_missing=True, workers=1)
        return {name: data.splits(name) for name in GROUPED_FOLDS}

    with monkeypatch.context() as patch:
        disable_audit(patch)
        pinned_folds = build_folds("old")
    assert any(splits[first_id] != splits[second_id] for splits in pinned_folds.values())
    assert build_folds("old") == pinned_folds
    assert build_folds("new") == {name: splits | {second_id: splits[first_id]} for name, splits in pinned_folds.items()}
