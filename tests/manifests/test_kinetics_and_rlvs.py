"""Kinetics and Real Life Violence Situations, on stand-ins with their names and layouts."""

import gzip
from pathlib import Path

import pytest
from archive_helpers import create_tar, create_zip, write_files
from helpers import read_numbers, run_cli, write_clip

import vidprep
from vidprep.manifests import RECIPES, Found, Options

HEADER = "label,youtube_id,time_start,time_end,split,is_cc\n"
CLASSES = ["abseiling", "massaging person's head", "passing American football (in game)"]
LISTS = {
    "train.csv": HEADER + f"abseiling,-aaaaaaaaaa,59,69,train,0\n{CLASSES[1]},-AAAAAAAAAA,59,69,train,0\n"
    f'"{CLASSES[2]}",__b_000001_,0,10,train,0\nabseiling,absentabsen,0,10,train,0\n',
    "val.csv": HEADER + f"abseiling,ccccccccccc,1,11,val,0\n{CLASSES[1]},-aaaaaaaaaa,100,110,val,0\n",
    "test.csv": "youtube_id,time_start,time_end,split\nddddddddddd,2,12,test\n",
}
# The split and label of each clip. Its position is the number that its frames show.
EXPECTED_CLIPS = {
    "-AAAAAAAAAA_000059_000069": ("train", 1),
    "-aaaaaaaaaa_000059_000069": ("train", 0),
    "-aaaaaaaaaa_000100_000110": ("val", 1),
    "__b_000001__000000_000010": ("train", 2),
    "ccccccccccc_000001_000011": ("val", 0),
    "ddddddddddd_000002_000012": ("test", -1),
}


def create_video(number, suffix=".mp4"):
    return write_clip(f"v{suffix}", number, 2).read_bytes()


def describe_kinetics(paths, lists):
    clips = [Found(("source", *Path(path).parent.parts), Path(path).stem, ".mp4") for path in paths]
    return RECIPES["kinetics"].describe(clips, Options(lists={name: text.encode() for name, text in lists.items()}))


def test_kinetics_builds_from_whole_archives_named_like_parts_and_prefers_replacements():
    videos = {f"{clip_id}.mp4": create_video(number) for number, clip_id in enumerate(EXPECTED_CLIPS)}
    names = list(videos)
    archives = {
        "train/part_0.tar.gz": {f"./{names[0]}": b"damaged", names[1]: videos[names[1]]},
        "train/part_10.tar.gz": {names[3]: create_video(99)},
        "val/part_0.tar.gz": {name: videos[name] for name in (names[2], names[4])},
        "test/part_1.tar.gz": {names[5]: videos[names[5]]},
        "replacement/replacement_for_corrupted_k400.tgz": {name: videos[name] for name in (names[0], names[3])},
    }
    write_files({path: gzip.compress(create_tar(files)) for path, files in archives.items()}, "k400_targz")
    write_files({name: text.encode() for name, text in LISTS.items()}, "k400/annotations")
    assert "--annotations" in run_cli("build", "kinetics", "k400_targz", expected_status=1)
    output = run_cli("build", "kinetics", "k400_targz", "--annotations", "k400/annotations")
    assert "train 3 of 4, val 2 of 2, test 1 of 1" in output
    assert "instead of 2 files" in output

    data = vidprep.open_dataset("data/kinetics")
    assert data.classes == CLASSES
    assert {clip.id: (data.splits()[clip.id], clip.label) for clip in data.clips()} == EXPECTED_CLIPS
    assert [read_numbers(data.read_frames(clip_id, [0]))[1] for clip_id in EXPECTED_CLIPS] == [[n] for n in range(6)]
    assert data.description["protocols"]["official"]["leaks"] == {"val": 1}
    assert not vidprep.compare_splits(data, "official", "data/kinetics/manifests/official.csv").differing_ids


def test_kinetics_class_directories_without_times_give_the_same_clips():
    paths = [
        "val/massaging_persons_head/-AAAAAAAAAA.mp4",
        "train/abseiling/-aaaaaaaaaa.mp4",
        "train/massaging_persons_head/-aaaaaaaaaa.mp4",
        "x/__b_000001_.mp4",
        "ccccccccccc_1_11.mp4.webm",
        "ddddddddddd.mp4",
    ]
    listing = describe_kinetics(paths, LISTS)
    assert not listing.problems
    assert listing.protocols["official"] == {clip_id: split for clip_id, (split, _) in EXPECTED_CLIPS.items()}


def test_kinetics_files_that_are_ambiguous_or_unlisted_are_reported():
    listing = describe_kinetics(["-aaaaaaaaaa.mp4", "ccccccccccc_000050_000060.mp4", "zzzzzzzzzzz.mp4"], LISTS)
    assert not listing.entries
    ambiguous, *unlisted = (problem.cause for problem in listing.problems)
    assert "2 cuts of this video" in ambiguous
    assert unlisted == ["in none of the lists"] * 2


def test_a_kinetics_clip_in_several_rows_is_held_out_and_labelled():
    lists = LISTS | {
        "kinetics_test.csv": "Title\r\n\r\nLabel;YouTube ID;time_start;time_end\r\nabseiling;ddddddddddd;2.0;12\r\n;;;",
        "more_train.csv": HEADER + f"{CLASSES[1]},ccccccccccc,1,11,train,0",
        "holdout_test.csv": HEADER + "abseiling,eeeeeeeeeee,1,11,holdout_test,0",
    }
    listing = describe_kinetics(["ddddddddddd.mp4", "ccccccccccc.mp4", "eeeeeeeeeee.mp4"], lists)
    assert [(entry.class_name, entry.split) for entry in listing.entries.values()] == [
        ("abseiling", split) for split in ("test", "val", None)
    ]
    assert "1 clips, such as ccccccccccc_000001_000011, two splits" in listing.notes[-1]


@pytest.mark.parametrize("version", [400, 600, 700])
def test_the_kinetics_version_comes_from_the_number_of_classes(version):
    rows = "".join(f"class {number},{number:011},0,10,val,0\n" for number in range(version))
    assert f"those of Kinetics-{version}." in describe_kinetics([], {"validate.csv": HEADER + rows}).notes[0]


@pytest.mark.parametrize(
    ("lists", "expected_message"),
    [
        ({"test.csv": LISTS["test.csv"]}, "No list with labels"),
        ({"k400_val.csv": LISTS["val.csv"], "k600_train.csv": LISTS["train.csv"]}, "different versions"),
        ({"train.csv": "abseiling/-aaaaaaaaaa.mp4 0"}, "needs a header line.*official lists"),
        ({"train.csv": HEADER + "abseiling,#NAME?,0,10,train,0"}, "line 2: '#NAME.' is no YouTube id .a spreadsheet"),
        ({"train.csv": HEADER + "abseiling,ccccccccccc,x,10,train,0"}, "whole seconds"),
        ({"train.csv": HEADER + "abseiling,ccccccccccc,0,10,dev,0"}, "'dev', not train"),
    ],
)
def test_invalid_kinetics_lists_are_refused(lists, expected_message):
    with pytest.raises(vidprep.UsageError, match=expected_message):
        describe_kinetics([], lists)


def test_rlvs_builds_from_a_zip_that_holds_it_twice_and_groups_identical_clips():
    files = {f"Violence/V_{number}.mp4": create_video(number) for number in (1, 2, 1000)}
    files |= {"NonViolence/NV_1.avi": create_video(3, ".avi"), "NonViolence/NV_1001.mp4": create_video(4)}
    files["Violence/V_7.mp4"] = files["Violence/V_2.mp4"]
    roots = ("Real Life Violence Dataset", "real life violence situations/Real Life Violence Dataset")
    archive = create_zip({f"{root}/{path}": video for root in roots for path, video in files.items()})
    write_files({"real-life-violence-situations-dataset.zip": archive})
    assert "Absent or unreadable (1,995)" in run_cli("build", "rlvs", expected_status=1)
    run_cli("build", "rlvs", "--allow-missing")
    data = vidprep.open_dataset("data/rlvs")
    assert data.protocols == ["default", "holdout"]
    assert {clip.id: (clip.label, clip.group) for clip in data.clips()} == {
        "NV_1": (0, "NV_1"),
        "V_1": (1, "V_1"),
        "V_1000": (1, "V_1000"),
        "V_2": (1, "V_2"),
        "V_7": (1, "V_2"),
    }
