"""`vidprep build folder`: what counts as a clip, and what is ignored."""

import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from archive_helpers import create_zip, read_files, write_files
from helpers import (
    build_folder_dataset,
    draw_numbered_frame,
    generate_texture,
    hash_files,
    list_clip_ids,
    read_numbers,
    run_cli,
    write_clip,
    write_image,
    write_video,
)
from PIL import ExifTags, Image, ImageOps


def write_frames(directory, count=4, name="{}.jpg", clip=0):
    return [
        write_image(Path(directory, name.format(number)), draw_numbered_frame(number, clip))
        for number in range(1, count + 1)
    ]


def write_audio(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())


def test_unrelated_files_are_ignored_and_listed(source_directory):
    shutil.copytree(source_directory, "source")
    write_frames("source/cats/frames")
    expected_hashes = hash_files(build_folder_dataset("source", output_directory="clean").path)
    image = write_image("cover.jpg", generate_texture(0)).read_bytes()
    unrelated_files = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "README.md": b"# My clips\n",
        "list.txt": b"cats/v0.avi 0\n",
        "figure1.jpg": image,
        "labels.xlsx": create_zip({"xl/media/image1.jpg": image}),
        "cats/._v0.avi": b"\0\5\x16\7",
        "cats/Thumbs.db": b"\xd0\xcf\x11\xe0",
        "cats/v0.jpg": image,
        "cats/v1.jpg": image,
        "cats/frames/._1.jpg": b"\0\5\x16\7",
        "cats/frames/cover.jpg": image,
        "cats/frames/README": b"frames",
        "cats/frames/flow_x_1.jpg": image,
        "cats/frames/flow_x_2.jpg": image,
        "__MACOSX/cats/._v0.avi": b"\0\5\x16\7",
        "docs/logo.png": image,
        "dogs/noise.bin": np.random.default_rng(0).bytes(100_000),
    }
    write_files(unrelated_files, "source")
    write_image("source/dogs/logo.gif", generate_texture(1))
    write_audio("source/dogs/bark.m4a")
    write_files({"source.zip": create_zip(read_files("source"))})
    for source in ("source", "source.zip"):
        output = run_cli("build", "folder", source, "--out", f"{source}-out")
        assert hash_files(f"{source}-out") == expected_hashes
        assert f"Ignored files ({len(unrelated_files) + 1})" in output  # Two thumbnails share a line.
        assert "README.md" in output


def test_videos_are_detected_by_their_content():
    for number, name in enumerate(["bare", "odd.dat", "wrong.mp4", "picture.jpg", "text.txt", "Dr. No, part 1"]):
        write_clip(f"source/cats/{name}", number, format="avi")
    write_clip("source/cats/stream", 9, codec="mpeg2video", format="mpegts")
    data = build_folder_dataset("source")
    assert list_clip_ids(data) == [
        f"cats/{stem}" for stem in ("Dr. No, part 1", "bare", "odd", "picture", "stream", "text", "wrong")
    ]
    assert {clip.num_frames for clip in data.clips()} == {10}


def test_two_files_with_one_stem_keep_their_extensions():
    write_clip("source/cats/a.avi", 1)
    write_clip("source/cats/a.mp4", 2)
    assert list_clip_ids(build_folder_dataset("source")) == ["cats/a.avi", "cats/a.mp4"]


def test_two_different_files_cannot_be_one_clip():
    write_clip("one/cats/a.avi", 1)
    write_clip("two/cats/a.avi", 2)
    assert "would both be the clip cats/a" in run_cli("build", "folder", "one", "two", expected_status=1)


def test_each_unreadable_file_is_reported_after_the_others_are_encoded(source_directory):
    shutil.copytree(source_directory, "source")
    valid_video = write_video("whole.mp4", 30).read_bytes()
    write_files(
        {"empty.avi": b"", "no-index.mp4": valid_video[: valid_video.index(b"moov") - 4], "page.mp4": b"<html>"},
        "source/cats",
    )
    write_audio("source/cats/audio.mp4")
    os.symlink("nowhere", "source/cats/link.avi")
    causes = {
        "audio": "no video stream",
        "empty": "empty",
        "link": "No such file",
        "no-index": "index is missing",
        "page": "not a video",
    }
    lines = run_cli("build", "folder", "source", "--out", "out", expected_status=1).splitlines()
    for (name, cause), line in zip(causes.items(), lines[1:-1], strict=True):
        assert f"cats/{name}: " in line
        assert cause in line
    assert "unfinished" in run_cli("info", "out", expected_status=1)

    assert "(0 clips encoded)" in run_cli("build", "folder", "source", "--out", "out", "--allow-missing")
    data = build_folder_dataset("source", "--allow-missing")
    assert len(data) == 12
    assert [item["name"] for item in data.description["left_out"]] == [f"cats/{name}" for name in causes]


def test_a_playlist_opens_no_other_file():
    write_clip("source/cats/real.avi", 0)
    write_files({"source/cats/list.avi": b"ffconcat version 1.0\nfile real.avi\n"})
    for directory in (".", "source/cats"):  # Wherever FFmpeg would look for it.
        write_clip(f"{directory}/real.avi", 0)
    assert "cats/list: list.avi is unreadable: not a video" in run_cli("build", "folder", "source", expected_status=1)


def test_split_directories_determine_the_splits():
    for number, split in enumerate(["train", "train", "val", "test"]):
        write_clip(f"source/{split}/{'ab'[number % 2]}/v{number}.avi", number)
    data = build_folder_dataset("source", "--classes", "b,a")
    assert data.classes == ["b", "a"]
    assert [(clip.id, clip.label) for clip in data.clips("train")] == [("train/a/v0", 1), ("train/b/v1", 0)]
    assert list_clip_ids(data, "val") == ["val/a/v2"]
    assert list_clip_ids(data, "test") == ["test/b/v3"]


def test_identical_clips_are_one_group(source_directory):
    shutil.copytree(source_directory, "source")
    shutil.copy("source/cats/v1.avi", "source/dogs/copy.avi")
    data = build_folder_dataset("source")
    assert {clip.id: clip.group for clip in data.clips() if clip.id != clip.group} == {"dogs/copy": "cats/v1"}
    assert data.splits()["dogs/copy"] == data.splits()["cats/v1"]
    assert Path("out/duplicates.csv").read_text().splitlines()[1].startswith("cats/v1,dogs/copy,identical")


def test_too_few_groups_are_reported_and_do_not_fail():
    write_clip("source/a/1.avi", 1)
    write_clip("source/b/2.avi", 2)
    assert "The val split is empty" in run_cli("build", "folder", "source")


def test_jpeg_frames_that_need_no_change_keep_their_bytes():
    files = [
        write_image(f"source/a/clip/img_{number}.jpg", generate_texture(number, (177, 100))) for number in range(11)
    ]
    files.append(write_image("source/a/clip/img_11.JPG", generate_texture(11, (177, 100))[..., 0], progressive=True))
    data = build_folder_dataset("source")
    assert data.read_jpegs(0, range(12)) == [file.read_bytes() for file in files]
    (clip,) = data.clips()
    assert (clip.width, clip.fps) == (177, None)


@pytest.mark.parametrize("suffix", ["png", "bmp", "webp", "tiff"])
def test_frames_in_other_image_formats_are_converted(suffix):
    images = [generate_texture(number) for number in range(3)]
    for number, image in enumerate(images):
        write_image(f"source/a/clip/{number}.{suffix}", image, lossless=True)
    frames = build_folder_dataset("source", "--quality", 98).read_frames("a/clip")
    assert np.abs(frames - np.array(images, int)).mean() < 4


def test_cmyk_and_16_bit_frames_are_converted_to_8_bit_rgb():
    Path("source/a/clip").mkdir(parents=True)
    Image.new("RGB", (64, 48), (200, 60, 30)).convert("CMYK").save("source/a/clip/1.jpg")
    write_image("source/a/clip/2.png", np.full((48, 64), 100 * 257, np.uint16))
    frames = build_folder_dataset("source").read_frames("a/clip")
    assert np.abs(frames[:, 20, 20] - [[200, 60, 30], [100, 100, 100]]).max() <= 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_frames_are_oriented_by_their_exif_tag(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = write_image("source/a/clip/1.jpg", generate_texture(0), exif=exif, quality=95)
    data = build_folder_dataset("source", "--quality", 95)
    assert np.abs(data.read_frames("a/clip")[0] - np.array(ImageOps.exif_transpose(Image.open(file)), int)).mean() < 3
    assert (data.read_jpegs(0, [0]) == [file.read_bytes()]) == (orientation == 1)


def test_frames_are_resized_to_the_size_of_the_first():
    for number, size in enumerate([(64, 48), (128, 96), (32, 24)]):
        write_image(f"source/a/clip/{number}.jpg", draw_numbered_frame(number, size=size))
    frames = build_folder_dataset("source").read_frames("a/clip")
    frame_indices, _ = read_numbers(frames)
    assert frames.shape == (3, 48, 64, 3)
    assert frame_indices == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("2.jpg", lambda data: data[:-60], "2.jpg is damaged"),
        ("2.jpg", lambda data: b"", "2.jpg is empty"),
        ("02.png", lambda data: data, "have the same frame number"),
    ],
)
def test_an_invalid_frame_makes_its_clip_unreadable(name, corrupt, cause):
    second_frame = write_frames("source/a/clip")[1].read_bytes()
    Path("source/a/clip", name).write_bytes(corrupt(second_frame))
    assert cause in run_cli("build", "folder", "source", expected_status=1)


def test_two_frame_series_in_one_directory_are_refused():
    write_frames("source/a/clip", name="left{}.jpg")
    write_frames("source/a/clip", name="right{}.jpg")
    assert "mixes several series" in run_cli("build", "folder", "source", expected_status=1)


def test_symlinked_directories_are_followed_except_for_cycles(source_directory, dataset_directory):
    os.mkdir("source")
    for name in ("cats", "dogs"):
        os.symlink(source_directory / name, f"source/{name}")
    os.symlink(".", "source/loop")
    assert hash_files(build_folder_dataset("source").path) == hash_files(dataset_directory)


def test_control_codes_in_names_do_not_reach_the_terminal():
    write_files({"source/a/\x1b[2J.avi": b""})
    output = run_cli("build", "folder", "source", expected_status=1)
    assert "\x1b" not in output
    assert "a/\\x1b[2J" in output


def test_a_raw_mjpeg_stream_that_ffmpeg_probes_as_an_image_is_a_video():
    write_files(
        {
            "source/a/v.mjpeg": b"".join(
                write_image("f.jpg", draw_numbered_frame(number)).read_bytes() for number in range(2)
            )
        }
    )
    assert read_numbers(build_folder_dataset("source").read_frames("a/v"))[0] == [0, 1]
