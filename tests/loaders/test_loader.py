"""`ClipLoader`, through both backends."""

import gc
import random
import shutil
import subprocess
import sys
import threading
from importlib.util import find_spec

import cv2
import numpy as np
import psutil
import pytest
import torch
from gpu_check.loader_cases import DatasetWithBadFrame
from helpers import (
    are_batches_equal,
    assert_close,
    build_folder_dataset,
    convert_to_images,
    generate_texture,
    write_image,
)
from PIL import Image

import vidprep
from vidprep.errors import CorruptDataError
from vidprep.loaders import ClipDataset, ClipLoader
from vidprep.loaders.dali import DaliBackend
from vidprep.loaders.dali_graph import DaliSettings
from vidprep.loaders.plan import BatchPartition
from vidprep.preprocessing import FrameSize
from vidprep.preprocessing.crops import compute_resized_size
from vidprep.preprocessing.sampling import sample_segment_frames

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def test_a_batch_has_normalised_video_and_matching_labels(loader_factory, dataset_directory):
    clip_loader = loader_factory(dataset_directory, dtype=torch.float32, segments=3)
    batches = list(clip_loader)
    video = batches[0]["video"]
    label = batches[0]["label"]
    assert len(batches) == len(clip_loader) == 2
    assert (video.shape, video.dtype, label.dtype) == ((4, 3, 3, 32, 32), torch.float32, torch.int64)
    assert video.is_contiguous()
    assert video.device == label.device == clip_loader.device
    assert label.tolist() == [id.startswith("dogs") for id in batches[0]["id"]]
    uint8_video = next(iter(loader_factory(dataset_directory, segments=3)))["video"].cpu()
    assert torch.allclose(video.cpu(), (uint8_video / 255 - MEAN) / STD, atol=1e-5)


def test_evaluation_yields_each_clip_once_resized_then_cropped(loader_factory, mixed_size_dataset):
    batches = list(loader_factory(mixed_size_dataset, train=False, size=224, batch_size=6))
    assert [len(batch["id"]) for batch in batches] == [6, 6, 6, 2]
    videos = torch.cat([batch["video"] for batch in batches])
    assert [id for batch in batches for id in batch["id"]] == [clip.id for clip in mixed_size_dataset.clips()]
    for clip, video in zip(mixed_size_dataset.clips(), convert_to_images(videos), strict=True):
        height, width = compute_resized_size(FrameSize(clip.height, clip.width), FrameSize(224, 224))
        x, y = round((width - 224) / 2), round((height - 224) / 2)
        frames = mixed_size_dataset.read_frames(clip.id, sample_segment_frames(clip.num_frames, 8))
        expected = [cv2.resize(frame, (width, height))[y : y + 224, x : x + 224] for frame in frames]
        assert_close(video, expected)


@pytest.mark.parametrize("size", [96, 224])
def test_training_pixels_are_the_planned_frames_cropped_resized_and_flipped(size, loader_factory, mixed_size_dataset):
    clip_loader = loader_factory(mixed_size_dataset, size=size, flip=True, seed=3)
    plans = [clip for batch in clip_loader._planner.generate_batches(0, BatchPartition(4)) for clip in batch]
    assert {plan.crops[0].flip for plan in plans} == {False, True}
    for plan, video in zip(plans, convert_to_images(torch.cat([batch["video"] for batch in clip_loader])), strict=True):
        (crop,) = plan.crops
        x, y, width, height = crop.region
        regions = mixed_size_dataset.read_frames(mixed_size_dataset.index.get_id(plan.row), plan.frames)[
            :, y : y + height, x : x + width
        ]
        if max(width, height) >= 2 * size:
            expected = np.stack(
                [Image.fromarray(region).resize((size, size), Image.Resampling.BILINEAR) for region in regions]
            )
        else:
            expected = np.stack([cv2.resize(region, (size, size)) for region in regions])
        assert_close(video, expected[:, :, ::-1] if crop.flip else expected)


@pytest.mark.parametrize("size", [112, 224])
@pytest.mark.parametrize("split", ["train", "val"])
def test_the_backends_agree_on_real_clips(split, size, loader_factory, hockey_directory):
    options = {"size": size, "batch_size": 8, "seed": 1}
    for batch, reference in zip(
        loader_factory(hockey_directory, split, **options),
        loader_factory(hockey_directory, split, backend="cpu", device="cpu", **options),
        strict=True,
    ):
        assert batch["id"] == reference["id"]
        assert batch["label"].tolist() == reference["label"].tolist()
        tolerance = 2 if batch["video"].is_cuda else 0.1
        assert (batch["video"].cpu().float() - reference["video"]).abs().mean() < tolerance


@pytest.mark.parametrize(
    "settings",
    [{"max_strip_frames": 1}, {"decodes_columns": True}, {"pipeline_count": 1}, {"chunk_frames": 8}],
    ids=str,
)
def test_alternative_dali_settings_give_the_same_batches(settings, mixed_size_dataset, monkeypatch):
    pytest.importorskip("nvidia.dali")

    def load_epoch():
        options = {"backend": "dali", "device": "cpu", "dtype": torch.uint8, "workers": 4}
        return torch.cat(
            [batch["video"] for batch in ClipLoader(mixed_size_dataset, "train", 4, size=96, flip=True, **options)]
        )

    expected = load_epoch()
    monkeypatch.setattr(DaliBackend, "settings", DaliSettings(**settings))
    assert load_epoch().equal(expected)


def test_batches_do_not_depend_on_workers_or_global_random_state(loader_factory, mixed_size_dataset):
    expected = list(loader_factory(mixed_size_dataset, workers=1, flip=True))
    for workers in (2, 5):
        random.seed(workers)
        np.random.seed(workers)
        torch.manual_seed(workers)
        state = torch.get_rng_state()
        assert are_batches_equal(list(loader_factory(mixed_size_dataset, workers=workers, flip=True)), expected)
        assert torch.equal(torch.get_rng_state(), state)
    assert not are_batches_equal(list(loader_factory(mixed_size_dataset, flip=True, seed=1)), expected)


def test_random_draws_differ_by_clip_and_epoch_but_not_by_frame(loader_factory):
    for clip_index in range(8):
        for frame in range(8):
            write_image(f"source/train/a/c{clip_index}/{frame}.jpg", generate_texture(0, (160, 100)))
    clip_loader = loader_factory(build_folder_dataset("source"), batch_size=8, flip=True)
    first_epoch = list(clip_loader)
    second_epoch = list(clip_loader)
    videos = torch.cat([first_epoch[0]["video"], second_epoch[0]["video"]])
    assert (videos == videos[:, :1]).all()
    assert len(videos.unique(dim=0)) >= 14
    clip_loader.set_epoch(1)
    assert are_batches_equal(list(clip_loader), second_epoch)
    clip_loader.set_epoch(0)
    assert are_batches_equal(list(clip_loader) + list(clip_loader), first_epoch + second_epoch)


def test_classes_are_mixed_from_the_first_batch(loader_factory):
    for clip_index in range(200):
        write_image(f"source/train/{'ab'[clip_index // 100]}/c{clip_index}/1.jpg", generate_texture(0, (16, 16)))
    clip_loader = loader_factory(build_folder_dataset("source"), batch_size=32, segments=1)
    epochs = [list(clip_loader) for _ in range(2)]
    assert all(8 <= epoch[0]["label"].sum() <= 24 for epoch in epochs)
    ids_by_epoch = [{id for batch in epoch for id in batch["id"]} for epoch in epochs]
    assert len(ids_by_epoch[0]) == len(ids_by_epoch[1]) == 192
    assert ids_by_epoch[0] != ids_by_epoch[1]


@pytest.mark.parametrize("corrupt_part", ["frame", "meta"])
def test_a_corrupt_sample_is_an_error_that_names_shard_and_clip(corrupt_part, loader_factory, dataset_directory):
    data = vidprep.open_dataset(shutil.copytree(dataset_directory, "out"))
    clip_id = data.clips("train")[5].id
    with data.open_clip(data.index.find_row(clip_id)) as stored_clip, stored_clip.reader.path.open("r+b") as shard:
        shard.seek(
            stored_clip.extent.offset + 700
            if corrupt_part == "frame"
            else stored_clip.extent.metadata_range.offset + 20
        )
        shard.write(b"\x55\x55")
    with pytest.raises(CorruptDataError, match=f"{clip_id}.*{stored_clip.reader.path.name}"):
        list(loader_factory(data, train=False, segments=10))


@pytest.mark.parametrize("store", ["frames", "video"])
def test_an_undecodable_frame_names_its_clip_and_is_not_counted_as_consumed(store, loader_factory, source_directory):
    data = DatasetWithBadFrame(build_folder_dataset(source_directory, "--store", store).path)
    data.corrupt = lambda frame: bytes(len(frame))
    message = f"Cannot decode the clip '{data.index.get_id(5)}' from .*shards/"
    clip_loader = loader_factory(data, train=False, batch_size=1)
    batches = iter(clip_loader)
    failed_index = data.get_rows("train").tolist().index(5)
    for _ in range(failed_index):
        next(batches)
    with pytest.raises(CorruptDataError, match=message):
        next(batches)
    assert clip_loader.state_dict()["position"] == failed_index
    assert len(list(batches)) == len(clip_loader) - failed_index - 1
    with pytest.raises(CorruptDataError, match=message):
        ClipDataset(data, "train")[failed_index]


@pytest.mark.parametrize("segments", [8, 16])
def test_training_reaches_every_frame_in_order(segments, loader_factory):
    frame_counts = (1, 7, 8, 9, 30, 41)
    for frame_count in frame_counts:
        for frame in range(frame_count):
            write_image(f"source/train/a/{frame_count}/{frame}.jpg", np.full((16, 16, 3), 6 * frame, np.uint8))
    clip_loader = loader_factory(build_folder_dataset("source"), batch_size=6, segments=segments, size=8)
    frames_by_length = {frame_count: set() for frame_count in frame_counts}
    for _ in range(60):
        (batch,) = clip_loader
        for id, frames in zip(batch["id"], (batch["video"][:, :, 0, 0, 0] / 6).round().tolist(), strict=True):
            assert frames == sorted(frames)
            frames_by_length[int(id.rpartition("/")[2])].update(frames)
    assert frames_by_length == {frame_count: set(range(frame_count)) for frame_count in frame_counts}


def test_kept_batches_are_not_overwritten(loader_factory, mixed_size_dataset):
    expected = [
        {"id": batch["id"], "video": batch["video"].clone()}
        for batch in loader_factory(mixed_size_dataset, batch_size=2)
    ]
    clip_loader = loader_factory(mixed_size_dataset, batch_size=2)
    kept_batches = list(clip_loader)
    clip_loader.set_epoch(0)
    views = [batch["video"][1, 2] for batch in clip_loader]
    for _ in range(2):
        list(clip_loader)
    assert are_batches_equal(kept_batches, expected)
    assert all(torch.equal(view, batch["video"][1, 2]) for view, batch in zip(views, expected, strict=True))


def test_1000_interrupted_epochs_leak_no_threads_descriptors_or_memory(loader_factory, dataset_directory):
    clip_loader = loader_factory(dataset_directory, batch_size=2, size=96, segments=2)
    process = psutil.Process()

    def measure_usage_after(epoch_count):
        for _ in range(epoch_count):
            for _ in clip_loader:
                break
        gc.collect()
        return threading.active_count(), process.num_fds(), process.memory_info().rss

    threads_before, descriptors_before, memory_before = measure_usage_after(100)
    threads_after, descriptors_after, memory_after = measure_usage_after(1000)
    assert (threads_after, descriptors_after) <= (threads_before, descriptors_before)
    assert memory_after < memory_before + 20e6


def test_the_process_exits_during_an_epoch(loader_factory, dataset_directory):
    clip_loader = loader_factory(dataset_directory)
    code = f"from vidprep.loaders import ClipDataset, ClipLoader; batches = iter({clip_loader!r}); next(batches)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_only_published_datasets_are_mirrored_by_default(dataset_directory, hockey_directory):
    def collect_flips(*args, **options):
        return {
            clip.crops[0].flip
            for batch in ClipLoader(*args, 8, **options)._planner.generate_batches(0, BatchPartition(4))
            for clip in batch
        }

    assert (
        collect_flips(dataset_directory, "train")
        == collect_flips(hockey_directory, "train", flip=False)
        == collect_flips(hockey_directory, "val")
        == {False}
    )
    assert (
        collect_flips(dataset_directory, "train", flip=True)
        == collect_flips(hockey_directory, "train")
        == {False, True}
    )


def test_auto_reports_the_selected_backend(dataset_directory):
    clip_loader = ClipLoader(dataset_directory, "train", 4)
    expected = "dali" if torch.cuda.is_available() and find_spec("nvidia.dali") else "cpu"
    assert clip_loader.backend == expected
    assert f"backend={expected!r}" in repr(clip_loader)


def test_without_dali_the_error_has_the_install_command(dataset_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(vidprep.VidprepError, match="pip install nvidia-dali-cuda120"):
        ClipLoader(dataset_directory, "train", 4, backend="dali", device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 11}, "batch_size to 8 or less"),
        ({"segments": 0}, "segments is 0"),
        ({"size": 22.4}, "must be an integer"),
        ({"backend": "gpu"}, "'auto', 'cpu', 'dali'"),
        ({"dtype": torch.int32}, "torch.uint8"),
    ],
)
def test_invalid_options_are_rejected_by_the_constructor(options, message, dataset_directory):
    with pytest.raises(vidprep.VidprepError, match=message):
        ClipLoader(dataset_directory, "train", **{"batch_size": 4} | options)


@pytest.mark.gpu
def test_batches_are_safe_on_a_busy_side_stream(mixed_size_dataset):
    """Each batch is dropped while a stream has yet to read it."""
    pytest.importorskip("nvidia.dali")
    options = {"batch_size": 2, "backend": "dali", "device": "cuda", "dtype": torch.uint8}
    expected = [batch["video"].cpu() for batch in ClipLoader(mixed_size_dataset, "train", **options)]
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in ClipLoader(mixed_size_dataset, "train", **options):
            torch.cuda._sleep(50_000_000)
            copies.append(batch["video"].clone())
    torch.cuda.synchronize()
    assert all(torch.equal(copy.cpu(), video) for copy, video in zip(copies, expected, strict=True))
