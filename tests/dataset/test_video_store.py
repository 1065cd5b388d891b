"""Datasets built with `--store video`."""

import shutil
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import (
    are_batches_equal,
    build_folder_dataset,
    draw_numbered_frame,
    generate_texture,
    hash_files,
    read_numbers,
    run_cli,
    write_image,
    write_video,
)
from http_server import serve_directory

import vidprep
from vidprep.loaders import as_webdataset


@pytest.fixture(scope="module")
def video_dataset(source_directory, tmp_path_factory):
    return build_folder_dataset(
        source_directory, "--store", "video", output_directory=tmp_path_factory.mktemp("video") / "data"
    )


def test_frames_can_be_read_in_any_order(video_dataset):
    frame_indices = [9, 0, 3, 3, 4, 7]
    for clip in video_dataset.clips():
        clip_number = int(Path(clip.id).name.removeprefix("v"))
        frame_numbers, clip_numbers = read_numbers(video_dataset.read_frames(clip.id, frame_indices))
        assert frame_numbers == frame_indices
        assert clip_numbers == [clip_number] * len(frame_indices)


def test_only_packets_from_the_preceding_keyframe_are_read(video_dataset):
    assert list(video_dataset.read_packets(0, [1, 8]).data) == [0, 1, 8]


@pytest.mark.parametrize(("train", "views"), [(True, "centre"), (False, "accurate")], ids=["training", "evaluation"])
def test_batches_match_those_of_the_frame_store(train, views, loader_factory, video_dataset, dataset_directory):
    options = {"train": train, "segments": 4, "flip": True, "views": views}
    for batch, expected_batch in zip(
        loader_factory(video_dataset, **options), loader_factory(dataset_directory, **options), strict=True
    ):
        assert batch["id"] == expected_batch["id"]
        difference = batch["video"].float() - expected_batch["video"]
        mean_error_per_frame = difference.abs().mean((-3, -2, -1))
        # A wrong frame has different bars, and a mean error of tens of levels.
        assert mean_error_per_frame.max() < 4


def test_sample_is_a_decodable_mp4(video_dataset):
    with tarfile.open(video_dataset.path / video_dataset.description["shards"][0]["path"]) as shard:
        sample_members = shard.getmembers()[:3]
        assert [Path(member.name).suffix for member in sample_members] == [".cls", ".json", ".mp4"]
        with av.open(shard.extractfile(sample_members[-1])) as container:
            frames = list(container.decode(video=0))
    assert [frame.key_frame for frame in frames] == [frame_index % 4 == 0 for frame_index in range(10)]
    frame_numbers, _ = read_numbers(np.stack([frame.to_ndarray(format="rgb24") for frame in frames]))
    assert frame_numbers == list(range(10))


@pytest.mark.parametrize(("width", "height"), [(177, 101), (64, 47), (3, 2), (640, 360)])
def test_sizes_and_colours_match_those_of_the_frame_store(width, height):
    images = [generate_texture(frame_index, (width, height), cells=2) for frame_index in range(5)]
    for frame_index, image in enumerate(images):
        write_image(f"source/a/images/{frame_index}.png", image)
    write_video("source/a/video.avi", images, "mjpeg")
    frame_store = build_folder_dataset("source")
    video_store = build_folder_dataset("source", "--store", "video", output_directory="video")
    assert frame_store.clips() == video_store.clips()
    if width <= 3:
        return  # Chroma subsampling dominates the colours of so small a frame.
    for clip in frame_store.clips():
        difference = video_store.read_frames(clip.id).astype(int) - frame_store.read_frames(clip.id)
        bias_per_channel = difference.mean((0, 1, 2))
        assert np.abs(difference).mean() < 4
        assert np.abs(bias_per_channel).max() < 1.5


def test_cuts_are_frame_exact():
    write_video("source/long.mp4", [draw_numbered_frame(frame_index) for frame_index in range(80)], "libx264")
    Path("cuts.csv").write_text("video,label,start,end\nlong,a,1.48,2.48\n")
    dataset = build_folder_dataset("source", "--annotations", "cuts.csv", "--store", "video")
    frame_numbers, _ = read_numbers(dataset.read_frames(dataset.clips()[0].id))
    assert frame_numbers == list(range(37, 62))


def test_output_is_independent_of_worker_count(video_dataset, source_directory):
    single_worker_dataset = build_folder_dataset(source_directory, "--store", "video", "--workers", 1)
    assert hash_files(single_worker_dataset.path) == hash_files(video_dataset.path)


def test_corrupt_packet_is_reported_and_repaired(video_dataset, source_directory):
    dataset = vidprep.open_dataset(shutil.copytree(video_dataset.path, "out"))
    with dataset.open_clip(0) as stored_clip, stored_clip.reader.path.open("r+b") as shard:
        second_packet_offset = stored_clip.extent.offset + stored_clip.read_metadata()["frame_offsets"][1]
        shard.seek(second_packet_offset + 9)
        shard.write(b"\x55\x55")
    with pytest.raises(vidprep.VidprepError, match="cats/v0"):
        dataset.read_frames("cats/v0", [3])
    assert "cats/v0" in run_cli("verify", "out", expected_status=1)
    assert hash_files(build_folder_dataset(source_directory, "--store", "video").path) == hash_files(video_dataset.path)


def test_remote_loader_as_webdataset_and_export_read_the_video_store(loader_factory, video_dataset):
    for optional_module in ("aiohttp", "webdataset"):
        pytest.importorskip(optional_module)
    with serve_directory(video_dataset.path) as server:
        assert are_batches_equal(list(loader_factory(server.url)), list(loader_factory(video_dataset)))
    assert len(list(as_webdataset(video_dataset, "train", size=16))) == 8
    run_cli("export", video_dataset.path, "--out", "frames")
    assert len(list(Path("frames").rglob("*.jpg"))) == 120
