"""UCF-101, HMDB-51, Crowd Violence and Something-Something, against their official lists."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from archive_helpers import create_rar, create_tar, create_zip, read_files, split_into_parts, write_files
from helpers import hash_files, list_clip_ids, read_numbers, run_cli, write_clip, write_image, write_video

import vidprep
from vidprep.loaders import ClipLoader
from vidprep.manifests.lists import read_pinned_column, read_pinned_table
from vidprep.manifests.manifest import compute_fingerprint
from vidprep.manifests.recipe import Found, Options, RandomSplit
from vidprep.manifests.recipes import RECIPES
from vidprep.manifests.splits import draw_splits


def create_labelled_videos(classes):
    """For each class, a video of one frame that shows its label."""
    return {name: write_clip("v.avi", label, 1, codec="mjpeg").read_bytes() for label, name in enumerate(classes)}


def assert_labels_match_pixels(data, step=1):
    assert all(read_numbers(data.read_frames(clip.id))[1] == [clip.label] for clip in data.clips()[::step])


def test_ucf101_from_a_flat_zip_has_the_official_classes_and_splits(real_data_directory):
    lists = real_data_directory / "annotations/ucfTrainTestlist"
    classes = (lists / "classInd.txt").read_text().split()[1::2]
    official_splits = {
        number: {
            line.split()[0].removesuffix(".avi"): split
            for split in ("train", "test")
            for line in (lists / f"{split}list0{number}.txt").read_text().splitlines()
        }
        for number in (1, 2, 3)
    }
    videos = create_labelled_videos(classes)
    # Like one mirror: its own test folder, with a clip repeated, and another spelling of HandStandPushups.
    files = {
        f"train/{clip_id.split('/')[1].replace('Stand', 'stand')}.avi": videos[clip_id.split("/")[0]]
        for clip_id in official_splits[1]
    }
    write_files({"UCF101.zip": create_zip(files | {"test/v_Archery_g09_c01.avi": videos["Archery"]})})
    write_files({"UCF101TrainTestSplits-RecognitionTask.zip": create_zip(read_files(lists, "ucfTrainTestlist/"))})
    run_cli("build", "ucf101")
    data = vidprep.open_dataset("data/ucf101")
    assert data.classes == classes != sorted(classes)
    assert {number: data.splits(f"split{number}") for number in (1, 2, 3)} == official_splits
    assert_labels_match_pixels(data, step=13)


def test_a_partial_ucf101_download_builds_and_unofficial_lists_are_refused(real_data_directory, libarchive):
    write_files({"UCF101.rar": create_rar(read_files(real_data_directory / "UCF-101", "UCF-101/"))})
    assert "Absent or unreadable (13,313)" in run_cli("build", "ucf101", expected_status=1)
    run_cli("build", "ucf101", "--allow-missing")
    data = vidprep.open_dataset("data/ucf101")
    assert (len(data), len(data.classes)) == (7, 101)
    assert list_clip_ids(data, "test", protocol="split3") == ["PlayingGuitar/v_PlayingGuitar_g16_c02"]
    write_files({"testlist01.txt": b"Archery/v_Archery_g09_c01.avi\r\n"})
    assert "line 1: v_Archery_g09_c01 is not in the official" in run_cli(
        "build", "ucf101", "--annotations", "testlist01.txt", expected_status=1
    )


def test_hmdb51_from_nested_rars_has_the_official_classes_and_splits(real_data_directory, libarchive):
    lists = real_data_directory / "annotations/testTrainMulti_7030_splits"
    tags = {1: {}, 2: {}, 3: {}}
    for file in lists.iterdir():
        name, number = re.fullmatch(r"(.+)_test_split(\d).txt", file.name).groups()
        tags[int(number)] |= {
            f"{name}/{line.split()[0].removesuffix('.avi')}": line.split()[1] for line in file.read_text().splitlines()
        }
    classes = sorted({clip_id.split("/")[0] for clip_id in tags[1]})
    inner_archives = {
        f"{name}.rar": create_rar({f"{clip_id}.avi": video for clip_id in tags[1] if clip_id.startswith(f"{name}/")})
        for name, video in create_labelled_videos(classes).items()
    }
    write_files(
        {
            "hmdb51_org.rar": create_rar(inner_archives),
            "test_train_splits.rar": create_rar(read_files(lists, f"{lists.name}/")),
        },
        "downloads",
    )
    run_cli("build", "hmdb51")
    data = vidprep.open_dataset("data/hmdb51")
    assert (data.classes, len(data)) == (classes, 6766)
    split_by_tag = {"1": "train", "2": "test"}
    for number, tagged in tags.items():
        assert data.splits(f"split{number}") == {
            clip_id: split_by_tag[tag] for clip_id, tag in tagged.items() if tag != "0"
        }
    assert_labels_match_pixels(data, step=7)


def test_real_hmdb51_clips_need_the_lists_and_get_their_labels(real_data_directory):
    assert "name them with --annotations" in run_cli(
        "build", "hmdb51", shutil.copytree(real_data_directory / "hmdb51", "x"), expected_status=1
    )
    run_cli("build", "hmdb51", "x", "--annotations", real_data_directory / "annotations", "--allow-missing")
    data = vidprep.open_dataset("data/hmdb51")
    assert [(clip.label, clip.num_frames) for clip in data.clips()] == [(50, 72), (50, 74), (50, 48)]


def test_renamed_hmdb51_files_match_the_lists_and_a_missing_one_is_reported():
    stems = [f"{source}_hit_u_nm_np1_fr_med_0" for source in ("a_[b]_(c)&!;#", "Case", "stripped_&_[x]", "absent")]
    for number, stem in enumerate([stems[0], stems[1].lower(), stems[2].replace("&", "").replace("[x]", "x")]):
        write_clip(f"source/hit/{stem}.avi", number)
    lines = "".join(f"{stem}.avi {1 + number % 2} \r\n" for number, stem in enumerate(stems))
    write_files(
        {"hit_test_split1.txt": f"\ufeff{lines}\r\n".encode(), "README.txt": b"hello", "._hit_test_split1.txt": b"\0"},
        "source/lists",
    )
    output = run_cli("build", "hmdb51", "source", expected_status=1)
    assert [line.split(":")[0].strip() for line in output.splitlines()[1:-1]] == [f"hit/{stems[3]}", "the split lists"]
    run_cli("build", "hmdb51", "source", "--allow-missing")
    data = vidprep.open_dataset("data/hmdb51")
    assert {read_numbers(data.read_frames(clip_id))[1][0]: clip_id for clip_id in list_clip_ids(data)} == {
        number: f"hit/{stems[number]}" for number in range(3)
    }


def test_real_crowd_clips_keep_the_authors_folds_and_their_leaks_are_reported(real_data_directory):
    run_cli("build", "crowd", real_data_directory / "crowd", "--allow-missing", "--out", "out")
    data = vidprep.open_dataset("out")
    for fold in "12345":
        expected = sorted(
            f"{file.parent.name}/{file.stem}" for file in (real_data_directory / "crowd/movies" / fold).glob("*/*")
        )
        assert list_clip_ids(data, "test", protocol=f"fold{fold}") == expected
    assert all(clip.label == clip.id.startswith("Violence/") for clip in data.clips())
    leaks = {name: protocol["leaks"] for name, protocol in data.description["protocols"].items() if protocol["leaks"]}
    assert leaks == {f"fold{number}": {"test": 1} for number in (1, 3, 4, 5)}


def test_a_flattened_crowd_mirror_has_no_folds_and_says_why(real_data_directory):
    names = (real_data_directory / "annotations/crowd_names.txt").read_text().split()
    videos = create_labelled_videos(["NonViolence", "Violence"])
    write_files({name: videos[name.split("/")[0]] + name.encode() for name in names}, "source")
    assert "no protocols fold1 to fold5" in run_cli("build", "crowd", "source", "--out", "out")
    data = vidprep.open_dataset("out")
    assert data.protocols == [*(f"grouped{number}" for number in range(1, 6)), "holdout"]
    assert Counter(data.splits("holdout").values()) == {"train": 148, "test": 98}
    assert len({clip.group for clip in data.clips()}) == 214
    assert_labels_match_pixels(data)


PINNED_FINGERPRINTS = {
    "hockey": {
        "paper": "e63c544dc0d16121",
        "holdout": "232f85e41115006a",
        "fold1": "b03ce6334697dc6c",
        "fold2": "fc1e1377bf848eb4",
        "fold3": "eaac60ce7efcca50",
        "fold4": "855ffae91733516a",
        "fold5": "f2c0e42d0c768429",
        "block1": "0113928c8df47f6c",
        "block2": "24626f8f801ab267",
        "block3": "93adf1c2aae257b0",
        "block4": "a0384b94205b35a9",
        "block5": "8342ebefa049bf9a",
    },
    "crowd": {
        "grouped1": "b0bfbef847527bd7",
        "grouped2": "410a28fa928db2d0",
        "grouped3": "65136a4c455056c5",
        "grouped4": "8eade7750d6f8b55",
        "grouped5": "5495621cab9ae818",
        "holdout": "b155b0e496357b78",
    },
}


@pytest.mark.parametrize(("dataset", "expected"), PINNED_FINGERPRINTS.items())
def test_pinned_protocols_keep_their_fingerprints(dataset, expected):
    clips = [Found(("source",), row["id"].rpartition("/")[2]) for row in read_pinned_table(dataset)]
    listing = RECIPES[dataset].describe(clips, Options())
    classes = {entry.id: entry.class_name for entry in listing.entries.values()}
    groups = read_pinned_column(dataset, "group")
    assert {
        name: compute_fingerprint((clip_id, classes[clip_id], split) for clip_id, split in splits.items())
        for name, splits in listing.protocols.items()
    } == expected
    assert all(
        splits[clip_id] == splits[groups[clip_id]] for splits in listing.protocols.values() for clip_id in groups
    )


@pytest.mark.parametrize(
    ("dataset", "column", "shares"),
    [
        ("hockey", "paper", {"train": 8, "val": 1, "test": 1}),
        ("hockey", "holdout", {"train": 8, "test": 2}),
        ("hockey", "fold", dict.fromkeys("12345", 1)),
        ("crowd", "grouped", dict.fromkeys("12345", 1)),
        ("crowd", "holdout", {"train": 148, "test": 98}),
    ],
)
def test_pinned_splits_equal_a_draw_from_the_pinned_groups(dataset, column, shares):
    groups = read_pinned_column(dataset, "group")
    labels = {clip_id: int(clip_id.startswith(("fi", "Violence"))) for clip_id in groups}
    assert draw_splits(RandomSplit(shares), labels, groups, {}) == read_pinned_column(dataset, column)


CLASSES = [
    "Turning the camera right while filming something",
    "Pushing something from left to right",
    "Putting something upright on the table, so it falls",
    "Pushing something from right to left",
    "Turning the camera left while filming something",
]


@pytest.fixture
def sthv1_download():
    """Seven clips, bright on the left, in a gzip tar in parts. Clip n has the class n - 1."""
    for number in range(1, 8):
        image = np.full((100, 175 + number, 3), 20 + number, np.uint8)
        image[:, :88] = 220
        for frame in range(1, 4):
            write_image(f"frames/{number}/{frame:05}.jpg", image)
    parts = split_into_parts(create_tar(read_files("frames", "20bn-something-something-v1/"), "gz"), 3)
    lists = {
        "labels": "\n".join(CLASSES),
        "train": "id;label\r\n" + "".join(f"{number};{name}\r\n" for number, name in enumerate(CLASSES, 1)),
        "validation": f'6,"{CLASSES[2]}"\n',
        "test": "7\n",
    }
    files = {f"20bn-something-something-v1-{number:02}": part for number, part in enumerate(parts)}
    return write_files(
        files | {f"something-something-v1-{name}.csv": text.encode() for name, text in lists.items()}, "downloads"
    )


def test_sthv1_from_its_parts_keeps_frames_classes_and_unlabelled_clips(sthv1_download):
    assert "it has 5 rows, and the official one 86,017" in run_cli("build", "sthv1", expected_status=1)
    run_cli("build", "sthv1", "--allow-missing")
    data = vidprep.open_dataset("data/sthv1")
    assert data.classes == CLASSES
    assert [clip.label for clip in data.clips()] == [0, 1, 2, 3, 4, 2, -1]
    assert list(data.splits().values()) == ["train"] * 5 + ["val", "test"]
    assert data.read_jpegs(1, range(3)) == list(read_files("frames/2").values())
    assert [(batch["id"], batch["label"].tolist()) for batch in ClipLoader(data, "test")] == [(["7"], [-1])]
    run_cli("build", "sthv1", "frames", "--annotations", sthv1_download, "--allow-missing", "--out", "unpacked")
    assert hash_files("unpacked") == hash_files("data/sthv1")


@pytest.mark.parametrize("backend", ["cpu", "dali"])
def test_a_horizontal_flip_swaps_paired_labels(backend, sthv1_download):
    run_cli("build", "sthv1", "--allow-missing")
    loader = ClipLoader("data/sthv1", "train", 5, size=32, dtype=torch.uint8, backend=backend)
    observations = set()  # (stored label, whether it was flipped, loaded label)
    for _ in range(30):
        (batch,) = loader
        for clip_id, video, label in zip(batch["id"], batch["video"].float(), batch["label"].tolist(), strict=True):
            left, right = video[..., 0].mean(), video[..., -1].mean()
            if abs(left - right) > 100:  # Some crops show one half only.
                observations.add((int(clip_id) - 1, bool(left < right), label))
    unflipped = {(label, False, label) for label in range(5)}
    flipped = {(label, True, swapped_label) for label, swapped_label in enumerate([4, 3, 2, 1, 0])}
    assert observations == unflipped | flipped


def test_sthv1_refuses_the_files_of_v2():
    write_video("source/20bn-something-something-v2/1.webm", 2, "libvpx", options={"crf": "30"})
    assert "vidprep build sthv2" in run_cli("build", "sthv1", "source", expected_status=1)


@pytest.mark.parametrize("has_answers", [True, False])
def test_sthv2_builds_from_its_parts_and_refuses_inconsistent_lists(has_answers):
    for number in range(1, 8):
        write_clip(f"videos/{number}.webm", number, 3, codec="libvpx-vp9", options={"crf": "10"})
    parts = split_into_parts(create_tar(read_files("videos", "20bn-something-something-v2/"), "gz"), 2)
    rows = [
        {"id": str(number), "template": name.replace("something", "[something]")}
        for number, name in enumerate(CLASSES, 1)
    ]
    lists = {
        "labels": {name: str(CLASSES.index(name)) for name in sorted(CLASSES)},
        "train": rows,
        "validation": [rows[2] | {"id": "6"}],
        "test": [{"id": "7"}],
    }
    labels = {f"labels/{name}.json": json.dumps(content).encode() for name, content in lists.items()}
    if has_answers:
        labels["labels/test-answers.csv"] = f"7;{CLASSES[2]}\n".encode()
    write_files({f"20bn-something-something-v2-{number:02}": part for number, part in enumerate(parts)}, "downloads")
    write_files({"20bn-something-something-download-package-labels.zip": create_zip(labels)}, "downloads")
    assert "it has 5 rows, and the official one 168,913" in run_cli("build", "sthv2", expected_status=1)
    run_cli("build", "sthv2", "--allow-missing")
    data = vidprep.open_dataset("data/sthv2")
    assert (data.classes, len(data.description["flip_pairs"])) == (CLASSES, 2)
    assert [clip.label for clip in data.clips()] == [0, 1, 2, 3, 4, 2, 2 if has_answers else -1]
    assert list(data.splits().values()) == ["train"] * 5 + ["val", "test"]
    assert read_numbers(data.read_frames("6")) == [[0, 1, 2], [6] * 3]
    write_files({"answers/test-answers.csv": b"id;label"})
    assert "no class for 1 clips" in run_cli(
        "build", "sthv2", "--annotations", "downloads", "--annotations", "answers", expected_status=1
    )
    write_files({"leaky/validation.json": json.dumps(rows[:1]).encode()})
    assert "clip 1 two classes or splits" in run_cli(
        "build", "sthv2", "--annotations", "downloads", "--annotations", "leaky", expected_status=1
    )


def test_help_lists_the_datasets():
    assert all(
        f"\n  {name} " in run_cli("build", "--help") for name in ("sthv1", "ucf101", "hmdb51", "crowd", "expanded")
    )
