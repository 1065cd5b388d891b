"""Files in format version 1, which every later vidprep must open. Never regenerate the files in format1/.

They hold six clips from `helpers.draw_numbered_frame`, each of 5 frames at 33 x 24. Even-numbered clips are of class
"a", and odd-numbered clips of class "b".
"""

import json
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_MODEL_ARGUMENTS, convert_to_images, hash_files, list_clip_ids, read_numbers, run_cli
from parsers import FORMAT_1_DIRECTORY

import vidprep
from vidprep.loaders import ClipLoader
from vidprep.trainer import load_checkpoint

DATASET_DIRECTORY = FORMAT_1_DIRECTORY / "frames"
CHECKPOINT_PATH = FORMAT_1_DIRECTORY / "last.pt"
TEST_IDS = ["test/a/4", "test/b/5"]
TRAIN_IDS = ["train/a/0", "train/a/2", "train/b/1", "train/b/3"]
CLIP_IDS = TEST_IDS + TRAIN_IDS


@pytest.mark.parametrize("store", ["frames", "video"])
def test_dataset_opens_decodes_and_verifies(store):
    dataset = vidprep.open_dataset(FORMAT_1_DIRECTORY / store)
    assert dataset.classes == ["a", "b"]
    assert list_clip_ids(dataset) == CLIP_IDS
    assert list_clip_ids(dataset, "test") == TEST_IDS
    assert dataset.description["protocols"]["default"]["fingerprint"] == "c9ae4746144581a6"
    for clip in dataset.clips():
        clip_number = int(Path(clip.id).name)
        assert (clip.label, clip.group) == (clip_number % 2, clip.id)
        assert (clip.width, clip.height, clip.fps) == (33, 24, 25)
        assert read_numbers(dataset.read_frames(clip.id)) == [[0, 1, 2, 3, 4], [clip_number] * 5]
    assert "intact" in run_cli("verify", dataset.path)


def test_index_offsets_match_those_that_tarfile_reads():
    description = json.loads((DATASET_DIRECTORY / "dataset.json").read_bytes())
    rows = np.load(DATASET_DIRECTORY / description["index"]["path"])["rows"]
    for clip_id, row in zip(CLIP_IDS, rows, strict=True):
        shard_record = description["shards"][row["shard"]]
        with tarfile.open(DATASET_DIRECTORY / shard_record["path"]) as shard:
            content_by_offset = {member.offset_data: shard.extractfile(member).read() for member in shard}
        metadata = json.loads(content_by_offset[row["meta_offset"]])
        assert metadata["id"] == clip_id
        assert metadata["crc32"] == zlib.crc32(content_by_offset[row["offset"]])


def test_manifest_imports():
    shutil.copytree(DATASET_DIRECTORY, "data")
    run_cli("split", "data", "--import", DATASET_DIRECTORY / "manifests/default.csv", "--name", "imported")
    expected_splits = dict.fromkeys(TEST_IDS, "test") | dict.fromkeys(TRAIN_IDS, "train")
    assert vidprep.open_dataset("data").splits("imported") == expected_splits


def test_loader_resumes_from_the_saved_state():
    loader = ClipLoader(DATASET_DIRECTORY, "train", batch_size=1, segments=2, size=24, seed=7, dtype=torch.uint8)
    loader.load_state_dict(json.loads((FORMAT_1_DIRECTORY / "loader-state.json").read_bytes()))
    batches = list(loader)
    assert [batch["id"][0] for batch in batches] == ["train/a/0", "train/b/3", "train/a/2"]
    assert [convert_to_images(batch["video"]).mean() for batch in batches] == pytest.approx([94.1, 130.9, 89.4], abs=1)
    assert loader.state_dict()["epoch"] == 4


def test_checkpoint_loads_and_gives_the_recorded_logits():
    checkpoint = load_checkpoint(CHECKPOINT_PATH)
    assert checkpoint.classes == ["a", "b"]
    assert checkpoint.epoch == 2
    assert checkpoint.config.segments == 3
    assert [clip_id for _, clip_id, _ in checkpoint.trained_on] == TRAIN_IDS
    model = checkpoint.model("tiny_models:tiny")
    video = torch.linspace(-2, 2, 3 * 3 * 24 * 24).view(1, 3, 3, 24, 24)
    assert model(video)[0].tolist() == pytest.approx([-0.11604, -0.12833], abs=1e-4)


def test_eval_accepts_the_checkpoint():
    options = ["--data", DATASET_DIRECTORY, *TINY_MODEL_ARGUMENTS, "--json", "--out", "evaluation"]
    output = run_cli("eval", CHECKPOINT_PATH, *options)
    assert json.loads(output)["clips"] == 2


def test_checkpoint_with_views_efficient_loads_as_centre():
    content = torch.load(CHECKPOINT_PATH)
    content["config"]["views"] = "efficient"
    torch.save(content, "old.pt")
    assert load_checkpoint("old.pt").config.views == "centre"


def test_training_resumes_from_the_checkpoint():
    Path("run").mkdir()
    Path("run/.vidprep-run").touch()
    shutil.copy(CHECKPOINT_PATH, "run")
    Path("config.yaml").write_bytes(load_checkpoint("run/last.pt").config.to_yaml())
    assert "Resuming from step 4 of 4" in run_cli("train", "config.yaml", "--data", DATASET_DIRECTORY, "--out", "run")
    assert "results.json" in hash_files("run")
