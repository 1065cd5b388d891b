"""Building from a list of labels, and building again after the list or the files were edited."""

import json
import os
import shutil
from pathlib import Path

import pytest
import webdataset
from archive_helpers import read_files, write_files
from helpers import build_folder_dataset, hash_files, list_clip_ids, run_cli, write_clip

import vidprep
from vidprep.loaders import ClipLoader


@pytest.fixture
def labels(source_directory, dataset_directory):
    """The class of each clip id. `source` has copies of the 12 clips, and `out` a copy of their dataset."""
    write_files(read_files(source_directory), "source")
    shutil.copytree(dataset_directory, "out")
    return {clip_id: clip_id.partition("/")[0] for clip_id in list_clip_ids(vidprep.open_dataset("out"))}


def build_from_list(labels, header="video,label", output_directory="out", **options):
    Path("list.csv").write_text("\n".join([header, *(f"{clip_id},{cells}" for clip_id, cells in labels.items())]))
    return vidprep.build_dataset(
        "folder", "source", annotations="list.csv", output_directory=output_directory, **options
    )


def assert_shards_match_index(dataset):
    stored_clips = [
        (json.loads(sample["json"])["id"], int(sample["cls"]), path.name.partition("-")[0])
        for path in Path(dataset.path).glob("shards/*.tar")
        for sample in webdataset.WebDataset([str(path)], shardshuffle=False)
    ]
    splits = dataset.splits()
    assert sorted(stored_clips) == [(clip.id, clip.label, splits.get(clip.id, "other")) for clip in dataset.clips()]
    vidprep.verify_dataset(dataset)


def test_edits_encode_nothing_move_no_clip_and_rewrite_only_their_shards(labels, dataset_directory):
    original = vidprep.open_dataset(dataset_directory)
    relabelled_id, renamed_id, dropped_id, *_ = list_clip_ids(original, "train")
    labels[relabelled_id] = "dogs"
    labels["renamed"] = labels.pop(renamed_id)
    Path(f"source/{renamed_id}.avi").rename("source/renamed.avi")
    report = build_from_list(labels).build_report
    assert (report.relabelled_clip_ids, report.renamed_clip_ids) == ([relabelled_id], ["renamed"])
    assert report.encoded_clip_count == 0

    del labels[dropped_id]
    with pytest.raises(vidprep.UsageError, match=f"{dropped_id}: gone"):
        build_from_list(labels)
    dataset = build_from_list(labels, overwrite=True)
    assert (dataset.build_report.dropped_clip_ids, dataset.build_report.encoded_clip_count) == ([dropped_id], 0)
    expected_splits = original.splits() | {"renamed": "train"}
    assert dataset.splits() == {clip_id: expected_splits[clip_id] for clip_id in labels}
    assert {clip.id: dataset.classes[clip.label] for clip in dataset.clips()} == labels
    assert_shards_match_index(dataset)
    new_shards = hash_files("out/shards").keys() - hash_files(dataset_directory / "shards").keys()
    assert [name.partition("-")[0] for name in new_shards] == ["train"]


def test_a_clip_without_a_label_is_in_no_split_until_it_has_one_again(labels, dataset_directory):
    original_splits = vidprep.open_dataset(dataset_directory).splits()
    unlabelled = {clip_id: "" for clip_id, split in original_splits.items() if split != "train"}
    for _ in range(2):
        dataset = build_from_list(labels | unlabelled)
    assert [clip.id for clip in dataset.clips() if clip.label == -1] == list(unlabelled)
    assert dataset.splits().keys() == labels.keys() - unlabelled.keys()
    assert_shards_match_index(dataset)
    loader = ClipLoader(dataset, "all", batch_size=12, size=16, segments=1, backend="cpu")
    assert next(iter(loader))["label"].tolist().count(-1) == len(unlabelled)

    dataset = build_from_list(labels)
    assert (dataset.splits(), dataset.build_report.encoded_clip_count) == (original_splits, 0)
    assert_shards_match_index(dataset)


def test_a_split_column_moves_clips_and_removing_it_does_not(labels):
    splits = vidprep.open_dataset("out").splits()
    moved_id = next(clip_id for clip_id, split in splits.items() if split == "train")
    splits[moved_id] = "test"
    rows = {clip_id: f"{label},{splits[clip_id]}" for clip_id, label in labels.items()}
    dataset = build_from_list(rows, "video,label,split")
    assert dataset.build_report.moved_clip_ids == [moved_id]
    assert_shards_match_index(dataset)
    assert build_from_list(labels).splits() == splits


def test_a_new_class_keeps_the_labels_when_it_is_named_last(labels):
    labels["cats/v0"] = "birds"
    with pytest.raises(vidprep.UsageError, match="--classes cats,dogs,birds"):
        build_from_list(labels)
    dataset = build_from_list(labels, classes="cats,dogs,birds")
    assert (dataset.clips()[0].label, dataset.build_report.encoded_clip_count) == (2, 0)


def test_a_group_column_is_remembered_and_moves_clips_only_when_asked(labels):
    rows = {clip_id: f"{label},camera {index % 4}" for index, (clip_id, label) in enumerate(labels.items())}
    header = "video,label,Camera"
    with pytest.raises(vidprep.UsageError, match="same Camera in two splits"):
        build_from_list(rows, header, group_by="camera")
    build_from_list(rows, header, group_by="camera", overwrite=True)
    for index in range(4):
        write_clip(f"source/new{index}.avi", 50 + index, frames=2)
        rows[f"new{index}"] = f"cats,CAMERA {index}"
    dataset = build_from_list(rows, header)
    splits = dataset.splits()
    assert len({(clip.metadata["Camera"].lower(), splits[clip.id]) for clip in dataset.clips()}) == 4
    assert_shards_match_index(dataset)

    rows = {clip_id: cells.partition(",")[0] for clip_id, cells in rows.items()}
    with pytest.raises(vidprep.UsageError, match="The dataset is grouped by it"):
        build_from_list(rows)
    assert build_from_list(rows, group_by="").splits() == splits


def test_an_export_builds_again_from_its_lists(dataset_directory):
    original = vidprep.open_dataset(dataset_directory)
    vidprep.export_dataset(original, output_directory="export")
    options = [f"--annotations=export/{split}.txt" for split in ("train", "val", "test")]
    dataset = build_folder_dataset("export/frames", *options, "--classes", "export/classes.txt")
    assert (
        dataset.description["protocols"]["default"]["fingerprint"]
        == original.description["protocols"]["default"]["fingerprint"]
    )

    Path("list.txt").write_text("cats/v0 3 1\ndogs/v6 10 2\n")
    Path("classInd.txt").write_text("1 cats\n2 dogs\n")
    output = run_cli("build", "folder", "export", "--annotations", "list.txt", "--annotations", "classInd.txt")
    assert "cats/v0 has 10, not 3" in output
    assert [clip.label for clip in vidprep.open_dataset("data/folder").clips()] == [0, 1]


def test_listed_videos_can_be_tiled_and_all_can_be_unlabelled(labels):
    dataset = build_from_list({"v0": ""}, output_directory="tiled", clip_seconds=0.2)
    assert [(clip.id, clip.label) for clip in dataset.clips()] == [("v0@0.000-0.200", -1), ("v0@0.200-0.400", -1)]
    assert "2 clips have no label" in run_cli("info", "tiled")
    assert "nothing to export" in run_cli("export", "tiled", expected_status=1)
    next(Path("tiled").glob("index-*")).write_bytes(b"")
    assert len(build_from_list({"v0": "cats"}, output_directory="tiled", clip_seconds=0.2).splits()) == 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_damage_that_leaves_no_modification_time_is_repaired(is_edited, labels):
    dataset = vidprep.open_dataset("out")
    row = dataset.index.get_row(0)
    shard_path = Path("out", dataset.description["shards"][row.shard]["path"])
    with shard_path.open("r+b") as shard:
        shard.seek(row.offset)
        shard.write(b"damage")
    os.utime(shard_path, (0, 0))
    if is_edited:
        labels["cats/v0"] = "dogs"
        with pytest.raises(vidprep.CorruptDataError, match="Run the command again"):
            build_from_list(labels)
    assert_shards_match_index(build_from_list(labels))


def test_shared_footage_is_still_reported_after_a_rename(labels):
    shutil.copy("source/cats/v0.avi", "source/copy.avi")
    build_from_list(labels | {"copy": "cats"})
    Path("source/copy.avi").rename("source/a.avi")
    assert build_from_list(labels | {"a": "dogs"}).description["label_conflicts"] == [["a", "cats/v0"]]
