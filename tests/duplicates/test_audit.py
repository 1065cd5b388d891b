"""The leak audit: what counts as shared footage, and what a build does about it."""

import csv
import shutil
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from helpers import build_folder_dataset, list_clip_ids, run_cli, write_clip, write_image, write_video
from scenes import FRAME_SIZE, generate_scene

import vidprep


def read_pairs(directory="out"):
    with Path(directory, "duplicates.csv").open(newline="") as file:
        return {(row["a"], row["b"]): row for row in csv.DictReader(file)}


def overlay_box(images, box, colour):
    return [cv2.rectangle(image.copy(), *box, colour, -1) for image in images]


def test_copies_and_overlaps_are_found():
    footage = generate_scene(1, 100)
    original = footage[:40]
    write_video("source/a/original.avi", original)
    write_video(
        "source/a/small.mp4", [cv2.resize(image, (120, 90)) for image in original], "libx264", options={"crf": "28"}
    )
    write_video("source/a/large.avi", [cv2.resize(image, (853, 480)) for image in original], "mjpeg")
    write_video("source/a/faster-rate.avi", [original[number * 25 // 30] for number in range(48)], fps=30)
    write_video("source/a/later.avi", overlay_box(footage[28:68], ((150, 4), (188, 24)), (255, 255, 255)))
    write_video("source/a/unshared.avi", footage[70:])
    write_video("source/a/other.avi", generate_scene(2))
    for number, image in enumerate(original):
        write_image(f"source/a/stills/{number}.jpg", image)
    data = build_folder_dataset("source")
    found = {key: (row["kind"], int(row["start_a"]) - int(row["start_b"])) for key, row in read_pairs().items()}
    for copy in ("faster-rate", "large", "small", "stills"):
        kind, offset = found[tuple(sorted(["a/original", f"a/{copy}"]))]
        max_offset = 1 if copy == "faster-rate" else 0
        assert kind == "copy"
        assert abs(offset) <= max_offset
    assert found["a/later", "a/original"] == ("overlap", -28)
    assert read_pairs()["a/later", "a/original"]["frames"] == "12"
    assert {clip.id for clip in data.clips() if clip.group != "a/faster-rate"} == {"a/other", "a/unshared"}


def test_a_fixed_camera_a_score_bar_and_black_frames_are_not_shared_footage():
    black = [np.zeros((FRAME_SIZE[1], FRAME_SIZE[0], 3), np.uint8)] * 12
    for number in range(12):
        write_video(
            f"source/a/camera{number}.avi",
            generate_scene(number, background_seed=0, disc_count=1 + number % 3, radius=6 + number),
        )
        bar = overlay_box(generate_scene(20 + number), ((0, 0), (192, 28)), (20, 20, 90))
        clock = [
            cv2.putText(image, f"0:{index // 5:02}", (70, 20), 0, 0.6, (255, 255, 255), 2)
            for index, image in enumerate(bar)
        ]
        write_video(f"source/a/bar{number}.avi", clock)
    for number in range(4):
        write_video(f"source/a/black{number}.avi", black + generate_scene(40 + number) + black)
        write_video(f"source/a/still{number}.avi", generate_scene(0, 1, disc_count=0) * (20 + number))
        write_video(f"source/a/dark{number}.avi", black * (1 + number))
    build_folder_dataset("source")
    assert read_pairs() == {}


def test_the_known_overlaps_of_real_hockey_clips_are_found(hockey_directory):
    found = {
        tuple(clip_id.removesuffix("_xvid") for clip_id in key): int(row["frames"])
        for key, row in read_pairs(hockey_directory).items()
    }
    assert found.pop(("no15", "no16")) >= 5
    assert found == {
        ("fi242", "fi253"): 32,
        ("fi226", "fi228"): 18,
        ("fi227", "fi228"): 16,
        ("fi226", "fi229"): 10,
        ("fi225", "fi229"): 9,
        ("no42", "no43"): 10,
        ("no13", "no14"): 41,
    }


def test_real_clips_are_matched_to_their_degraded_copies_and_nothing_else(real_data_directory):
    videos = [*sorted(real_data_directory.glob("UCF-101/*/*.avi")), *sorted(real_data_directory.glob("hmdb51/*/*.avi"))]
    for number, video in enumerate(videos):
        with av.open(video) as container:
            frames = [frame.to_ndarray(format="rgb24", width=176, height=132) for frame in container.decode(video=0)]
        write_video(f"source/a/{number}-copy.mp4", frames[9:45], "libx264", options={"crf": "28"})
        shutil.copy(video, f"source/a/{number}.avi")
    build_folder_dataset("source")
    assert set(read_pairs()) == {(f"a/{number}", f"a/{number}-copy") for number in range(len(videos))}


def test_given_splits_are_kept_and_their_leaks_are_dropped_by_a_clean_variant():
    for number, name in enumerate(["train/a/1", "train/b/2", "test/a/3", "test/b/4"]):
        write_video(f"source/{name}.avi", generate_scene(number))
    write_video("source/train/b/leak.mp4", generate_scene(2)[10:], "libx264")
    output = run_cli("build", "folder", "source", "--out", "out")
    data = vidprep.open_dataset("out")
    assert "1 of its 2 test clips share footage" in output
    assert "not their label (1):\n  test/a/3 and train/b/leak" in output
    assert read_pairs()["test/a/3", "train/b/leak"]["labels"] == "different"
    assert list_clip_ids(data, "train") == ["train/a/1", "train/b/2", "train/b/leak"]
    assert list_clip_ids(data, "train", protocol="default-clean") == ["train/a/1", "train/b/2"]
    assert list_clip_ids(data, "test", protocol="default-clean") == list_clip_ids(data, "test")


def test_a_protocol_without_leaks_is_its_own_clean_variant(dataset_directory):
    data = vidprep.open_dataset(dataset_directory)
    assert data.protocols == ["default"]
    assert data.splits("default-clean") == data.splits()


@pytest.mark.parametrize("linked", [False, True])
def test_an_added_clip_gets_the_split_of_its_footage_unless_it_would_link_two_splits(linked):
    for number in range(10):
        write_video(f"source/a/{number}.avi", generate_scene(number, 20))
    before = build_folder_dataset("source").splits()
    test_seed = next(int(clip_id.removeprefix("a/")) for clip_id, split in before.items() if split == "test")
    train_seed = next(int(clip_id.removeprefix("a/")) for clip_id, split in before.items() if split == "train")
    footage = generate_scene(test_seed, 20)
    if linked:
        footage += generate_scene(train_seed, 20)
    write_video("source/a/new.avi", footage + generate_scene(99, 5))
    write_clip("source/a/unrelated.avi", 0)
    output = run_cli("build", "folder", "source", "--out", "out")
    after = vidprep.open_dataset("out").splits()
    assert before.items() < after.items()
    assert after.get("a/new") == (None if linked else "test")
    assert ("would link two (1):\n  a/new" in output) == linked
