"""Validation splits within folds, training subsets, and grouping by a metadata column."""

import shutil
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import build_folder_dataset, hash_files, list_clip_ids, run_cli, write_clip

import vidprep
from vidprep.manifests import SplitInputs, add_validation_split, select_training_subset
from vidprep.manifests.lists import read_pinned_column

CAMERA_COUNT = 6


def write_list(clip_count, path="list.csv", column="Camera"):
    """Each camera has clips of both classes, and its name is typed in two ways."""
    rows = [f"video,label,start,end,{column},site"]
    for number in range(clip_count):
        label = "ab"[number // CAMERA_COUNT % 2]
        camera = f"{'Gate ' if label == 'a' else 'gate  '}{number % CAMERA_COUNT}"
        rows.append(f"v{number},{label},,,{camera},{'x' if number < 2 else ''}")
    Path(path).write_text("\n".join(rows))


@pytest.fixture(scope="module")
def camera_build(tmp_path_factory):
    """A directory with 36 videos in source/, of which the first 24 are built in out/."""
    directory = tmp_path_factory.mktemp("cameras")
    for number in range(36):
        write_clip(directory / f"source/v{number}.avi", number, 1)
    write_list(24, directory / "list.csv")
    build_folder_dataset(
        directory / "source", "--annotations", directory / "list.csv", output_directory=directory / "out"
    )
    return directory


@pytest.fixture
def source(camera_build):
    """The source directory. The dataset is copied to out/."""
    shutil.copytree(camera_build / "out", "out")
    return camera_build / "source"


def read_splits(protocol):
    return vidprep.open_dataset("out").splits(protocol)


def select_ids(splits, split):
    return {clip_id for clip_id in splits if splits[clip_id] == split}


def get_camera(clip_id):
    return int(clip_id.removeprefix("v").partition("@")[0]) % CAMERA_COUNT


def count_divided_cameras(splits):
    camera_splits = {(get_camera(clip_id), split) for clip_id, split in splits.items()}
    return len(camera_splits) - len({camera for camera, _ in camera_splits})


def test_val_takes_training_clips_of_each_fold_and_no_clip_moves_when_clips_are_added(source):
    run_cli("split", "out", "--folds", 3, "--name", "plain")
    run_cli("split", "out", "--folds", 3, "--val", "1/6", "--name", "cv")
    before = {fold: read_splits(f"cv{fold}") for fold in (1, 2, 3)}
    for fold, splits in before.items():
        assert Counter(splits.values()) == {"train": 12, "val": 4, "test": 8}
        assert select_ids(splits, "test") == select_ids(read_splits(f"plain{fold}"), "test")
    write_list(36)
    data = build_folder_dataset(source, "--annotations", "list.csv")
    assert data.list_family_members("cv") == ["cv1", "cv2", "cv3"]
    for fold, splits in before.items():
        assert splits.items() < data.splits(f"cv{fold}").items()
        assert data.description["protocols"][f"cv{fold}"]["counts"]["val"] == {"a": 3, "b": 3}


def test_group_by_keeps_each_camera_in_one_split_also_for_added_clips(source):
    run_cli("split", "out", "--folds", 3, "--val", 0.1, "--group-by", "camera", "--name", "cv")
    vidprep.split_dataset("out", test=0.3, group_by="camera", name="holdout")
    assert "22 clips, such as v10" in run_cli("split", "out", "--test", 0.3, "--group-by", "site")
    assert count_divided_cameras(read_splits("default"))
    write_list(30)
    data = build_folder_dataset(source, "--annotations", "list.csv")
    for protocol in ("cv1", "cv2", "cv3", "holdout"):
        assert len(data.splits(protocol)) == 30
        assert count_divided_cameras(data.splits(protocol)) == 0
    assert len(list_clip_ids(data, "val", protocol="cv1")) == 5

    run_cli("split", "out", "--train-fraction", 0.5, "--protocol", "holdout", "--name", "half")
    assert len(select_ids(read_splits("half"), "train")) == 10
    assert len({get_camera(clip_id) for clip_id in select_ids(read_splits("half"), "train")}) == 2

    write_list(36, column="Renamed")
    assert build_folder_dataset(source, "--annotations", "list.csv").splits("cv1") == data.splits("cv1")


def test_a_corrected_camera_name_that_crosses_splits_is_reported_as_a_leak(source):
    run_cli("split", "out", "--test", 0.3, "--group-by", "camera", "--name", "holdout")
    test_camera, train_camera = (
        min(get_camera(clip_id) for clip_id in select_ids(read_splits("holdout"), split)) for split in ("test", "train")
    )
    write_list(24)
    Path("list.csv").write_text(Path("list.csv").read_text().replace(f" {test_camera},", f" {train_camera},"))
    data = build_folder_dataset(source, "--annotations", "list.csv")
    assert data.description["protocols"]["holdout"]["leaks"] == {"test": 4}
    assert "holdout-clean" in data.protocols


def test_subsets_of_a_protocol_and_of_a_family_keep_the_held_out_clips_and_survive_a_build(source):
    run_cli("split", "out", "--folds", 3, "--name", "cv")
    run_cli("split", "out", "--train-fraction", "50%", "--name", "half")
    assert vidprep.split_dataset("out", train_fraction=1).protocols == ["train100-default"]
    assert read_splits("train100-default") == read_splits("default")
    run_cli("split", "out", "--train-fraction", 0.5, "--protocol", "cv1")
    run_cli("split", "out", "--train-fraction", 0.5, "--protocol", "cv")
    run_cli("split", "out", "--val", "1/6", "--protocol", "cv", "--name", "tune")
    data = vidprep.open_dataset("out")
    assert data.list_family_members("train50-cv") == ["train50-cv1", "train50-cv2", "train50-cv3"]
    for name, base_name in {"half": "default", "train50-cv2": "cv2"}.items():
        splits, base_splits = data.splits(name), data.splits(base_name)
        assert splits.items() < base_splits.items()
        assert {base_splits[clip_id] for clip_id in base_splits.keys() - splits.keys()} == {"train"}
        assert 2 * len(select_ids(splits, "train")) == len(select_ids(base_splits, "train"))
    assert select_ids(data.splits("tune3"), "test") == select_ids(data.splits("cv3"), "test")
    assert len(select_ids(data.splits("tune3"), "val")) == 4

    write_list(30)
    rebuilt = build_folder_dataset(source, "--annotations", "list.csv")
    assert all(rebuilt.splits(name) == data.splits(name) for name in ("half", "train50-cv2", "tune3"))
    run_cli("verify", "out")


@pytest.mark.parametrize("has_groups", [False, True])
def test_subsets_are_nested_and_stratified_and_have_whole_groups(has_groups):
    sources = read_pinned_column("scfd", "group")
    groups = sources if has_groups else {clip_id: clip_id for clip_id in sources}
    labels = {clip_id: int(clip_id.startswith("fi")) for clip_id in groups} | {"fi043": 2}
    clips = SplitInputs(["a", "b", "rare"], labels, groups)
    splits = dict.fromkeys(groups, "train")
    subsets = [select_training_subset(splits, clips, Fraction(tenths, 10), 0).keys() for tenths in range(1, 11)]
    assert all(smaller < larger for smaller, larger in pairwise(subsets))
    for tenths, subset in enumerate(subsets, 1):
        expected_counts = {0: 15 * tenths, 1: 15 * tenths, 2: 1}
        assert Counter(map(labels.get, subset)) == pytest.approx(expected_counts, abs=16 if has_groups else 1)
        assert {groups[clip_id] for clip_id in subset}.isdisjoint(map(groups.get, groups.keys() - subset))
    assert select_training_subset(splits, clips, Fraction(1, 10), 1).keys() != subsets[0]


@pytest.mark.parametrize("val_share", [Fraction(1, 100), Fraction(99, 100)])
def test_neither_train_nor_val_is_empty_when_the_groups_are_large(val_share):
    groups = {f"{group}{number}": group for group in "xy" for number in range(5)}
    clips = SplitInputs(["a"], dict.fromkeys(groups, 0), groups)
    splits = add_validation_split(dict.fromkeys(groups, "train"), clips, val_share, 0)
    assert Counter(splits.values()) == {"train": 5, "val": 5}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"folds": 2, "val": 0.5}, "leaves no training clips"),
        ({"folds": 2, "test": 0.5}, "Give one of"),
        ({"folds": 2.0}, "must be an integer"),
        ({"folds": 2, "protocol": "default"}, "applies only to"),
        ({"folds": 7, "group_by": "camera"}, "6 groups are too few"),
        ({"folds": 2, "group_by": "room"}, "no metadata column 'room'"),
        ({"manifest": "m.csv", "group_by": "camera"}, "does not apply"),
        ({"train_fraction": 25}, "not a fraction"),
        ({"train_fraction": 0.5, "val": 0.1}, "Give one of"),
        ({"train_fraction": 0.5, "protocol": "x"}, "no protocol 'x'"),
        ({"train_fraction": 0.5, "name": "default", "overwrite": True}, "derived from"),
        ({"val": 0.1, "protocol": "default"}, "has a val split already"),
    ],
)
def test_invalid_options_change_nothing(options, expected_message, source, camera_build):
    with pytest.raises(vidprep.UsageError, match=expected_message):
        vidprep.split_dataset("out", **options)
    assert hash_files("out") == hash_files(camera_build / "out")
