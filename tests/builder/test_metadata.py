"""The further columns of a list are stored as each clip's metadata."""

import pickle
from pathlib import Path

import pytest
from helpers import build_folder_dataset, hash_files, run_cli

import vidprep


def build_from_table(source_directory, lines, *options):
    Path("list.csv").write_text("\n".join(lines))
    return build_folder_dataset(source_directory, "--annotations", "list.csv", *options)


def test_every_further_column_is_kept_as_text_and_verified_and_repaired(source_directory):
    lines = ["video,label,start,end,Camera,note,note,,", "v1,a,,,007,=1+1,x,y,", "v0,b,,,north,,,,"]
    dataset = build_from_table(source_directory, lines)
    assert dataset.metadata_columns == ["Camera", "column_8", "note", "note_2"]
    assert dataset.clips()[1].metadata == {"Camera": "007", "note": "=1+1", "note_2": "x", "column_8": "y"}
    assert pickle.loads(pickle.dumps(dataset)).get_metadata_column("camera") == ["north", "007"]
    assert len(set(dataset.clips())) == 2
    with pytest.raises(vidprep.UsageError, match=r"no metadata column 'site'\. It has: 'Camera', "):
        dataset.get_metadata_column("site")

    vidprep.export_dataset(dataset, output_directory="export")
    assert ",007,y,'=1+1,x\n" in Path("export/metadata.csv").read_text()

    expected_hashes = hash_files("out")
    (metadata_path,) = Path("out").glob("metadata-*.json")
    metadata_path.write_text("{}")
    damaged = vidprep.open_dataset("out")
    with pytest.raises(vidprep.CorruptDataError, match=metadata_path.name):
        damaged.clips()
    assert metadata_path.name in run_cli("verify", "out", expected_status=1)
    stale = build_from_table(source_directory, lines)
    assert hash_files("out") == expected_hashes

    Path("list.csv").write_text("video,label,start,end\nv1,a,,\nv0,b,,")
    rebuilt = vidprep.build_dataset("folder", source_directory, annotations="list.csv", output_directory="out")
    assert [clip.metadata for clip in rebuilt.clips()] == [{}, {}]
    assert not metadata_path.exists()
    assert rebuilt.build_report.messages[0].endswith("no longer has: Camera, column_8, note, note_2")
    with pytest.raises(vidprep.UsageError, match="Open it again"):
        stale.clips()


def test_background_takes_the_values_of_its_video_and_a_repeated_cut_keeps_both_values(source_directory):
    lines = ["video,label,start,end,camera,rater", "v0,a,0,0.2,north,x", "v0,a,0,0.2,north,y"]
    dataset = build_from_table(source_directory, lines, "--background", "calm")
    assert [clip.metadata for clip in dataset.clips()] == [
        {"camera": "north", "rater": "x; y"},
        {"camera": "north", "rater": ""},
    ]
