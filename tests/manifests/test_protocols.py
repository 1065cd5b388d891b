"""`vidprep split`, `build --manifest`, families of folds, and the guarantee that no clip changes its split."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from helpers import build_folder_dataset, hash_files, list_clip_ids, run_cli, write_clip

import vidprep


@pytest.fixture
def dataset_copy(dataset_directory):
    return Path(shutil.copytree(dataset_directory, "out"))


def read_splits(protocol=None, directory="out"):
    return vidprep.open_dataset(directory).splits(protocol)


def read_fingerprint(directory, protocol="default"):
    return vidprep.open_dataset(directory).description["protocols"][protocol]["fingerprint"]


def test_holdouts_are_seeded_and_stratified_and_change_no_shard(hockey_directory):
    shutil.copytree(hockey_directory, "out")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_cli("split", "out", "--test", "20%", "--val", 0.1, "--seed", seed, "--name", name)
    data = vidprep.open_dataset("out")
    assert read_splits("a") == read_splits("b") != read_splits("c")
    assert Counter(read_splits("a").values()) == pytest.approx({"train": 56, "val": 8, "test": 16}, abs=2)
    assert 7 <= sum(clip.label for clip in data.clips("test", protocol="a")) <= 9
    assert data.description["protocols"]["a"]["leaks"] == {}
    assert data.default_protocol == "paper"
    assert hash_files("out/shards") == hash_files(hockey_directory / "shards")
    assert read_fingerprint("out", "a") in run_cli("info", "out")
    run_cli("verify", "out")


def test_folds_test_each_clip_once_also_after_clips_are_added(source_directory):
    shutil.copytree(source_directory, "source")
    build_folder_dataset("source")
    run_cli("split", "out", "--folds", 3, "--name", "fold")
    before = [read_splits(f"fold{fold}") for fold in (1, 2, 3)]
    for number in range(20, 26):
        write_clip(f"source/cats/new{number}.avi", number)
    data = build_folder_dataset("source")
    test_sets = [list_clip_ids(data, "test", protocol=f"fold{fold}") for fold in (1, 2, 3)]
    assert sorted(clip_id for test_set in test_sets for clip_id in test_set) == list_clip_ids(data)
    assert [len(test_set) for test_set in test_sets] == [6, 6, 6]
    assert all(old_splits.items() < read_splits(f"fold{fold}").items() for fold, old_splits in enumerate(before, 1))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--folds", 13], "too few"),
        (["--test", 0.6, "--val", 0.5], "together less than 1"),
        (["--test", 0.5, "--name", "default"], "--overwrite"),
        (["--test", 0.5, "--name", "../x"], "cannot name a protocol"),
        ([], "Give one of"),
    ],
)
def test_invalid_split_options_change_nothing(options, expected_message, dataset_copy, dataset_directory):
    assert expected_message in run_cli("split", "out", *options, expected_status=1)
    assert hash_files("out") == hash_files(dataset_directory)


def test_a_published_protocol_cannot_be_replaced(hockey_directory):
    shutil.copytree(hockey_directory, "out")
    assert "stays as it is" in run_cli(
        "split", "out", "--test", 0.2, "--name", "paper", "--overwrite", expected_status=1
    )


def test_a_manually_written_manifest_is_imported_and_compared(dataset_copy):
    Path("My split.csv").write_text("ID;Split\ncats\\V0.avi;Training\ndogs/v6;TEST\ndogs/v7;\n")
    run_cli("split", "out", "--import", "My split.csv")
    assert read_splits("My-split") == {"cats/v0": "train", "dogs/v6": "test"}
    assert "They are the same" in run_cli("split", "out", "--compare", "My-split", "My split.csv")
    assert "They differ in 1" in run_cli("split", "out", "--compare", "default", "out/manifests/My-split.csv")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("cat/v1,test,", "no clip 'cat/v1' (ids look like 'cats/v1')"),
        ("cats/v1,holdout,", "not train, val or test"),
        ("cats/v1,test,1", "cannot change labels"),
        ("cats/v0,test,cats", "line 2 puts cats/v0 in another split"),
    ],
)
def test_an_invalid_manifest_row_is_reported_with_its_line_number(row, cause, dataset_copy):
    Path("m.csv").write_text(f"id,split,label\ncats/v0,train,0\n{row}\n")
    output = run_cli("split", "out", "--import", "m.csv", expected_status=1)
    assert "line 3" in output
    assert cause in output


def test_an_edited_manifest_is_neither_ignored_nor_lost(dataset_copy, dataset_directory):
    manifest = dataset_copy / "manifests/default.csv"
    edited = manifest.read_text().replace(",val,", ",train,")
    manifest.write_text(edited)
    with pytest.raises(vidprep.VidprepError, match="--import"):
        read_splits()
    assert "default.edited.csv" in run_cli("split", "out", "--import", manifest, "--name", "mine")
    assert Counter(read_splits("mine").values()) == {"train": 10, "test": 2}
    assert read_splits() == read_splits(directory=dataset_directory)
    assert (dataset_copy / "manifests/default.edited.csv").read_text() == edited


def test_a_manifest_gives_the_same_fingerprint_under_other_settings(dataset_copy, source_directory):
    run_cli("split", "out", "--test", 0.5, "--name", "theirs")
    build_folder_dataset(
        source_directory, "--manifest", "out/manifests/theirs.csv", "--quality", 50, output_directory="mine"
    )
    assert read_fingerprint("mine") == read_fingerprint("out", "theirs") != read_fingerprint("out")
    assert sorted({path.partition("-")[0] for path in hash_files("mine/shards")}) == ["test", "train"]
    assert "nothing to do" in run_cli("build", "folder", source_directory, "--quality", 50, "--out", "mine")
    assert "would move clips" in run_cli(
        "build",
        "folder",
        source_directory,
        "--manifest",
        "out/manifests/default.csv",
        "--out",
        "mine",
        "--quality",
        50,
        expected_status=1,
    )


def test_a_manifest_does_not_replace_a_published_protocol(hockey_directory, real_data_directory):
    Path("paper.csv").write_text("id,split\nfi1_xvid,train\nno1_xvid,test\n")
    run_cli(
        "build", "hockey", real_data_directory / "hockey", "--manifest", "paper.csv", "--allow-missing", "--out", "out"
    )
    assert read_splits() == read_splits("paper-imported") == {"fi1_xvid": "train", "no1_xvid": "test"}
    assert read_splits("paper") == read_splits(directory=hockey_directory)


def test_a_clip_in_the_manifest_that_is_not_in_the_sources_is_reported(source_directory):
    Path("m.csv").write_text("id,split\ncats/v0,train\ncats/gone,test\n")
    assert "cats/gone: not in the sources (m.csv, line 3)" in run_cli(
        "build", "folder", source_directory, "--manifest", "m.csv", expected_status=1
    )


def test_splits_persist_across_new_settings_and_a_rebuild_from_manifests(dataset_copy, source_directory):
    run_cli("split", "out", "--test", 0.5, "--name", "default", "--overwrite")
    run_cli("split", "out", "--test", 0.25, "--name", "extra")
    before = read_splits(), read_splits("extra")
    build_folder_dataset(source_directory, "--quality", 40, "--overwrite")
    assert (read_splits(), read_splits("extra")) == before
    shutil.copytree("out/manifests", "fresh/manifests")
    build_folder_dataset(source_directory, output_directory="fresh")
    assert (read_splits(directory="fresh"), read_splits("extra", "fresh")) == before


def test_drawn_folds_and_their_clean_variants_have_a_family(dataset_copy):
    run_cli("split", "out", "--folds", 2, "--name", "part")
    run_cli("split", "out", "--test", 0.5, "--name", "part3")
    data = vidprep.open_dataset("out")
    assert {name: data.get_protocol_family(name) for name in data.protocols} == {
        "default": None,
        "part1": "part",
        "part2": "part",
        "part3": None,
    }
    assert data.get_protocol_family("part2-clean") == "part-clean"
    assert data.get_protocol_family("default-clean") is None


def test_published_folds_have_the_family_that_their_recipe_declares(hockey_directory):
    data = vidprep.open_dataset(hockey_directory)
    expected = {f"{family}{fold}": family for family in ("fold", "block") for fold in range(1, 6)}
    expected |= {"paper": None, "holdout": None}
    assert {name: data.get_protocol_family(name) for name in data.protocols} == expected
    assert data.get_protocol_family("block3-clean") == "block-clean"
