"""The functions behind `build`, `info`, `verify` and `split`."""

import shutil
import sys
from pathlib import Path

import pytest
from archive_helpers import read_files, write_files
from helpers import hash_files, run_cli, run_program, write_video

import vidprep
from vidprep.manifests.recipe import EIGHTY_TEN_TEN, Entry, Listing, Recipe


def test_build_dataset_gives_the_commands_bytes_and_prints_nothing(source_directory, dataset_directory, capfd):
    data = vidprep.build_dataset("folder", [source_directory], output_directory="out")
    assert hash_files("out") == hash_files(dataset_directory)
    assert len(data.clips("train")) == 8
    assert (data.build_report.encoded_clip_count, data.build_report.has_changed_output) == (12, True)
    report = vidprep.build_dataset("folder", source_directory, output_directory=Path("out")).build_report
    assert (report.encoded_clip_count, report.has_changed_output) == (0, False)
    assert vidprep.verify_dataset(data).clip_count == 12
    assert vidprep.describe_dataset("out") == data.description
    assert capfd.readouterr() == ("", "")


def test_a_script_needs_no_main_guard(source_directory):
    Path("script.py").write_text(
        f"import vidprep\nprint(len(vidprep.build_dataset('folder', {str(source_directory)!r})))\n"
    )
    assert run_program(sys.executable, "script.py") == "12\n"


def test_a_float_means_the_same_as_its_text():
    write_video("source/a/long.avi", 30, fps=10)
    vidprep.build_dataset("folder", "source", output_directory="python", clip_seconds=0.3)
    run_cli("build", "folder", "source", "--out", "command", "--clip-seconds", "0.3")
    assert hash_files("python") == hash_files("command")


def test_a_users_recipe_builds(source_directory):
    def describe(found, options):
        entries = {clip: Entry(clip.stem, clip.directories[-1]) for clip in found}
        return Listing(["dogs", "cats"], entries, {"default": EIGHTY_TEN_TEN})

    recipe = Recipe(name="pets", title="Pets", layout="class directories", wants=lambda clip: True, describe=describe)
    data = vidprep.build_dataset(recipe, source_directory)
    assert (data.name, data.classes, len(data)) == ("pets", ["dogs", "cats"], 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "jpeg"}, "must be one of: frames, video"),
        ({"decoder": "cv2"}, "must be one of: av"),
        ({"quality": 85.5}, "integer from 1 to 100"),
        ({"workers": 0}, "1 or more"),
        ({"clip_seconds": -1}, "not a time"),
        ({"classes": ["cats", "cats"]}, "each class once"),
        ({"seed": 1}, "is for expanded"),
        ({"manifest": "none.csv"}, "does not exist"),
    ],
)
def test_an_invalid_argument_is_a_usage_error(options, message, source_directory):
    with pytest.raises(vidprep.UsageError, match=message):
        vidprep.build_dataset("folder", source_directory, **options)
    assert not Path("data").exists()


def test_each_cause_has_its_own_exception(source_directory, dataset_directory):
    write_files(read_files(source_directory) | {"cats/empty.avi": b""}, "source")
    with pytest.raises(vidprep.DecodeError, match=r"empty\.avi is unreadable"):
        vidprep.build_dataset("folder", "source")
    Path("file").touch()
    with pytest.raises(vidprep.UsageError, match="Not a directory"):
        vidprep.build_dataset("folder", source_directory, output_directory="file/out")
    shutil.copytree(dataset_directory, "copy")
    next(Path("copy/shards").iterdir()).unlink()
    with pytest.raises(vidprep.CorruptDataError, match="No such file"):
        vidprep.verify_dataset("copy")


def test_split_dataset_and_compare_splits(dataset_directory, capfd):
    shutil.copytree(dataset_directory, "python")
    shutil.copytree(dataset_directory, "command")
    assert vidprep.split_dataset("python", folds=2, name="fold").protocols == ["fold1", "fold2"]
    assert vidprep.split_dataset(vidprep.open_dataset("python"), test=0.3).protocols == ["seed0"]
    comparison = vidprep.compare_splits("python", "fold1", "fold2")
    assert capfd.readouterr() == ("", "")
    assert comparison.clip_counts == {("train", "test"): 6, ("test", "train"): 6}
    assert not vidprep.compare_splits("python", "fold1", Path("python/manifests/fold1.csv")).differing_ids
    run_cli("split", "command", "--folds", 2, "--name", "fold")
    run_cli("split", "command", "--test", "30%")
    assert hash_files("python") == hash_files("command")
