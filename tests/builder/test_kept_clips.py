"""A rebuild loses no clip unasked, and moves none to another split."""

import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import pytest
from archive_helpers import read_files, write_files
from helpers import build_folder_dataset, list_clip_ids, run_cli, write_clip, write_video

import vidprep
from vidprep.builder.encode_queue import EncodeQueue


@pytest.fixture
def dataset(source_directory, dataset_directory):
    """Copies of the 12 clips in `source`, and of their dataset in `out`."""
    write_files(read_files(source_directory), "source")
    shutil.copytree(dataset_directory, "out")
    return vidprep.open_dataset("out")


def get_splits_by_content(dataset, protocol=None):
    splits = dataset.splits(protocol)
    return {clip.content: splits[clip.id] for clip in dataset.clips()}


def truncate_index():
    next(Path("out").glob("index-*")).write_bytes(b"")


def test_clips_keep_their_splits_through_a_rename_a_relabel_and_an_absence(dataset):
    expected_splits = get_splits_by_content(dataset)
    absent_ids = [*list_clip_ids(dataset, "test"), *list_clip_ids(dataset, "train")[:3]]
    for index, clip_id in enumerate(absent_ids):
        Path(f"source/{clip_id}.avi").rename(f"{index}.avi")
    Path("source/cats").rename("source/kittens")
    assert get_splits_by_content(build_folder_dataset("source", "--overwrite")).items() < expected_splits.items()
    for index in range(len(absent_ids)):
        Path(f"{index}.avi").rename(f"source/dogs/returned{index}.avi")
    rebuilt = build_folder_dataset("source")
    assert get_splits_by_content(rebuilt) == expected_splits
    assert "absent_clips" not in rebuilt.description


def test_videos_keep_their_splits_when_they_are_cut_differently(dataset):
    expected_splits = get_splits_by_content(dataset)
    Path("source/cats").rename("source/kittens")
    rebuilt = build_folder_dataset("source", "--clip-seconds", 0.2, "--overwrite")
    assert (len(rebuilt), get_splits_by_content(rebuilt)) == (24, expected_splits)


def test_a_damaged_index_does_not_let_a_build_drop_clips(dataset):
    truncate_index()
    Path("source/cats/v0.avi").unlink()
    assert "cats/v0: gone" in run_cli("build", "folder", "source", "--out", "out", expected_status=1)
    assert len(build_folder_dataset("source", "--overwrite")) == 11


def test_generated_protocols_take_new_clips_after_a_repair_and_after_a_fold_was_emptied(dataset):
    vidprep.split_dataset("out", folds=4, name="cv")
    truncate_index()
    for clip_id in list_clip_ids(build_folder_dataset("source"), "test", protocol="cv2"):
        Path(f"source/{clip_id}.avi").unlink()
    build_folder_dataset("source", "--overwrite")
    write_clip("source/cats/new.avi", 99)
    rebuilt = build_folder_dataset("source")
    assert [len(rebuilt.splits(f"cv{fold}")) for fold in range(1, 5)] == [10] * 4
    assert list_clip_ids(rebuilt, "test", protocol="cv2") == ["cats/new"]


def test_a_manifest_row_with_no_split_keeps_its_clip_out_for_good(source_directory):
    write_files(read_files(source_directory), "source")
    Path("m.csv").write_text("id,split\ncats/v0,train\ndogs/v6,test\ncats/v1,\ncats/v11,\n")
    assert "cats/v11: not in the sources" in run_cli(
        "build", "folder", "source", "--manifest", "m.csv", expected_status=1
    )
    build_folder_dataset("source", "--manifest", "m.csv", "--allow-missing")
    write_clip("source/cats/new.avi", 99)
    dataset = build_folder_dataset("source")
    assert set(list_clip_ids(dataset)) - dataset.splits().keys() == {"cats/v1"}
    assert dataset.description["protocols"]["default"]["linking"] == []


def test_a_video_that_disappears_between_the_two_passes_is_named(source_directory, monkeypatch):
    write_files(read_files(source_directory), "source")
    begin_pass = EncodeQueue.begin_pass

    def delete_before_encoding(queue, is_probe, on_clip_done):
        if not is_probe:
            Path("source/cats/v0.avi").unlink()
        begin_pass(queue, is_probe, on_clip_done)

    monkeypatch.setattr(EncodeQueue, "begin_pass", delete_before_encoding)
    assert "v0.avi disappeared" in run_cli("build", "folder", "source", "--clip-seconds", 0.4, expected_status=1)


def test_a_video_that_changes_after_it_was_hashed_is_not_stored(source_directory, monkeypatch):
    write_files(read_files(source_directory), "source")
    submit = EncodeQueue.submit

    def replace_before_encoding(queue, source, *arguments, **options):
        if source.name == "v0.avi":
            write_clip(source, 99, frames=3)
        submit(queue, source, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(EncodeQueue, "submit", replace_before_encoding)
        assert "changed while" in run_cli("build", "folder", "source", "--out", "out", expected_status=1)
    write_files(read_files(source_directory), "source")
    assert len(build_folder_dataset("source").read_frames("cats/v0")) == 10


def test_a_cut_lists_other_column_names_are_read_and_further_ones_are_kept():
    write_clip("a.avi", 0), write_clip("b.avi", 1), write_clip("c.avi", 2)
    rows = [
        "video,label,start,end,Subset,group id,camera",
        "a,x,,,train,1,north",
        "b,x,,,train,1,north",
        "c,x,,,test,2,south",
    ]
    Path("cuts.csv").write_text("\n".join(rows))
    run_cli("build", "folder", "--annotations", "cuts.csv", "--out", "out")
    dataset = vidprep.open_dataset("out")
    assert list(dataset.splits().values()) == ["train", "train", "test"]
    assert len({clip.group for clip in dataset.clips()}) == 2
    assert [clip.metadata for clip in dataset.clips()] == [{"camera": name} for name in ("north", "north", "south")]


def test_a_zip_with_unicode_path_fields_gives_those_names():
    unicode_name = "a/клип.avi".encode()
    entry = zipfile.ZipInfo("a/____.avi")
    entry.extra = struct.pack("<HHBI", 0x7075, 5 + len(unicode_name), 1, zlib.crc32(b"a/____.avi")) + unicode_name
    with zipfile.ZipFile("clips.zip", "w") as archive:
        archive.writestr(entry, write_video("v.avi", 3).read_bytes())
    assert list_clip_ids(build_folder_dataset("clips.zip")) == ["a/клип"]


def test_a_url_is_refused_where_only_a_local_path_works(dataset_directory):
    assert "must be a local path" in run_cli(
        "export", dataset_directory, "--out", "s3://bucket/frames", expected_status=2
    )
    with pytest.raises(vidprep.UsageError, match="must be a local path"):
        vidprep.write_report(dataset_directory, output_path="s3://bucket/report.html")
    assert not list(Path().iterdir())
