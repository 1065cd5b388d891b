"""The scripts in examples/, run with the real third-party libraries."""

import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, build_folder_dataset, list_clip_ids, run_program, run_torchrun, write_clip

EXAMPLES_DIRECTORY = REPOSITORY / "examples"


@pytest.fixture(scope="module")
def uneven_dataset(tmp_path_factory):
    """13 training and 5 validation clips. Two ranks take 3 training steps each, but 2 and 1 validation steps."""
    directory = tmp_path_factory.mktemp("uneven")
    for clip_number in range(18):
        split = "train" if clip_number < 13 else "val"
        class_name = "a" if clip_number % 2 == 0 else "b"
        write_clip(directory / f"source/{split}/{class_name}/{clip_number}.avi", clip_number)
    return build_folder_dataset(directory / "source", output_directory=directory / "out")


def parse_validation_counts(output):
    """Return the number of validation clips that an example reports for each epoch."""
    return [int(count) for count in re.findall(r"Epoch \d: \d of (\d+) correct", output)]


@pytest.mark.parametrize("script_name", ["with_ddp.py", "with_accelerate.py"])
def test_two_ranks_train_and_validate_each_clip_once(script_name, uneven_dataset, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    output = run_torchrun(2, EXAMPLES_DIRECTORY / script_name, uneven_dataset.path)
    assert parse_validation_counts(output) == [5, 5]


def test_lightning_validates_each_clip_once_and_resumes_mid_epoch(uneven_dataset):
    arguments = [EXAMPLES_DIRECTORY / "with_lightning.py", uneven_dataset.path, 2]
    assert parse_validation_counts(run_torchrun(2, *arguments)) == [5, 5]
    uninterrupted_checkpoint = Path("checkpoints/step=6.ckpt").rename("uninterrupted.ckpt")
    expected_weights = torch.load(uninterrupted_checkpoint)["state_dict"]
    run_torchrun(2, *arguments, "checkpoints/step=2.ckpt")
    resumed_weights = torch.load("checkpoints/step=6.ckpt")["state_dict"]
    assert all(resumed_weights[key].equal(tensor) for key, tensor in expected_weights.items())


@pytest.mark.parametrize("store", ["frames", "video"])
def test_hugging_face_datasets_reads_the_shards(store, uneven_dataset, monkeypatch):
    dataset = build_folder_dataset(uneven_dataset.path.with_name("source"), "--store", store)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(Path.cwd()))
    output = run_program(sys.executable, EXAMPLES_DIRECTORY / "with_datasets.py", dataset.path)
    expected_lines = []
    for clip_id in list_clip_ids(dataset, "train"):
        class_name = Path(clip_id).parent.name
        expected_lines.append(f"{clip_id} {class_name} (64, 48)")
    assert sorted(output.splitlines()) == expected_lines
