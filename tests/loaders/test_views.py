"""Evaluation views, tensor options, `ClipDataset` and `as_webdataset`."""

import pickle
import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from helpers import assert_close, build_folder_dataset, convert_to_images, generate_texture, write_image
from torch.utils.data import DataLoader

import vidprep
from vidprep.errors import CorruptDataError
from vidprep.loaders import ClipDataset, ClipLoader, Views, as_webdataset


def build_single_frame_dataset(size):
    """A dataset with one clip of one frame, and that frame."""
    write_image("source/test/a/clip/1.jpg", generate_texture(1, size, cells=14))
    data = build_folder_dataset("source")
    return data, data.read_frames("test/a/clip")[0]


@pytest.fixture(scope="module")
def frame_index_dataset(tmp_path_factory):
    """A clip of 150 uniform frames, whose pixel values equal their indices."""
    directory = tmp_path_factory.mktemp("frame_index_dataset")
    for frame in range(150):
        write_image(directory / f"source/train/a/clip/{frame}.jpg", np.full((16, 16), frame, np.uint8), quality=100)
    return build_folder_dataset(directory / "source", output_directory=directory / "out")


FIVE_CROP_CORNERS = [(0, 0), (228, 0), (0, 32), (228, 32), (114, 16)]


@pytest.mark.parametrize(
    ("views", "size", "side", "corners"),
    [
        ("centre", (455, 256), 224, [(116, 16)]),
        ("3crop", (455, 256), 224, [(0, 16), (228, 16), (114, 16)]),
        ("3crop", (256, 456), 224, [(16, 0), (16, 232), (16, 116)]),
        ("5crop", (455, 256), 224, FIVE_CROP_CORNERS),
        ("accurate", (455, 256), 256, [(0, 0), (0, 0), (196, 0), (196, 0), (98, 0), (98, 0)]),
        ("accurate", (256, 456), 256, [(0, 0), (0, 0), (0, 200), (0, 200), (0, 100), (0, 100)]),
        ("whole", (400, 224), 224, [(0, 0), (176, 0)]),
    ],
)
def test_each_view_crops_at_the_expected_position(views, size, side, corners, loader_factory):
    data, frame = build_single_frame_dataset(size)
    (batch,) = loader_factory(data, "test", views=views, size=224, segments=2)
    view_axis = (len(corners),) if len(corners) > 1 else ()
    assert batch["video"].shape == (1, *view_axis, 2, 3, side, side)
    crops = convert_to_images(batch["video"]).reshape(-1, 2, side, side, 3)[:, 0]
    assert_close(crops, [frame[y : y + side, x : x + side] for x, y in corners])


def test_ten_crops_are_five_and_their_mirrors(loader_factory):
    data, _ = build_single_frame_dataset((455, 256))
    five_crops, ten_crops = (
        next(iter(loader_factory(data, "test", views=views, flip=True)))["video"] for views in ("5crop", "10crop")
    )
    assert_close(convert_to_images(ten_crops[:, ::2]), convert_to_images(five_crops))
    assert_close(convert_to_images(ten_crops[:, 1::2].flip(-1)), convert_to_images(five_crops))
    with pytest.raises(vidprep.VidprepError, match="change this dataset's labels"):
        loader_factory(data, "test", views="10crop")


def test_the_square_view_resizes_both_sides_equally(loader_factory):
    data, frame = build_single_frame_dataset((455, 256))
    (batch,) = loader_factory(data, "test", views="square", size=224, segments=1)
    assert_close(convert_to_images(batch["video"])[0, 0], cv2.resize(frame, (256, 256))[16:240, 16:240])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"views": "2clip"}, [[9, 28, 46, 65, 84, 103, 121, 140], [0, 18, 37, 56, 75, 93, 112, 131]]),
        ({"views": "dense"}, [[run * 86 // 9 + 8 * index for index in range(8)] for run in range(10)] * 3),
        ({"stride": 2}, [list(range(67, 83, 2))]),
        ({"stride": 2, "views": Views(clips=3)}, [list(range(start, start + 16, 2)) for start in (0, 67, 134)]),
    ],
)
def test_each_view_samples_the_expected_frames(options, expected, loader_factory, frame_index_dataset):
    (batch,) = loader_factory(frame_index_dataset, train=False, size=8, **options)
    assert batch["video"][..., 0, 0, 0].view(-1, 8).tolist() == expected


def test_training_samples_dense_runs_with_a_stride_and_reproduces_tsm(loader_factory, frame_index_dataset):
    def sample_frame_indices(**options):
        clip_loader = loader_factory(frame_index_dataset, batch_size=1, size=8, **options)
        return np.array([next(iter(clip_loader))["video"][0, :, 0, 0, 0].tolist() for _ in range(60)])

    dense_frames = sample_frame_indices(stride=20)
    assert (np.diff(dense_frames) == 20).all()
    assert set(dense_frames[:, 0]) == set(range(10))
    assert (sample_frame_indices(sampling="tsm") // 18 == np.arange(8)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("transform", [None, torch.clone])
def test_layout_dtype_mean_and_std_are_applied(dtype, transform, loader_factory, mixed_size_dataset):
    options = {"train": False, "views": "accurate", "segments": 2}
    uint8_video = next(iter(loader_factory(mixed_size_dataset, **options)))["video"].transpose(2, 3).cpu()
    clip_loader = loader_factory(
        mixed_size_dataset,
        dtype=dtype,
        layout="CTHW",
        mean=(0.5, 0.4, 0.3),
        std=(1, 0.5, 0.25),
        transform=transform,
        **options,
    )
    video = next(iter(clip_loader))["video"]
    assert (video.dtype, video.shape, video.is_contiguous()) == (dtype, uint8_video.shape, True)
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [1, 0.5, 0.25]]).view(2, 3, 1, 1, 1)
    assert torch.allclose(
        video.cpu().float(), (uint8_video / 255 - mean) / std, atol=0.02 if dtype != torch.float32 else 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"layout": "CTHW", "views": "accurate"}, {"transform": torch.clone}], ids=" ".join
)
def test_channels_last_changes_only_the_memory_order(dtype, options, loader_factory, mixed_size_dataset):
    planar, interleaved = (
        next(
            iter(loader_factory(mixed_size_dataset, train=False, dtype=dtype, channels_last=channels_last, **options))
        )["video"]
        for channels_last in (False, True)
    )
    assert interleaved.equal(planar)
    assert interleaved.movedim(-4 if "layout" in options else -3, -1).is_contiguous()


def test_the_transform_gets_each_cropped_clip_on_the_device(loader_factory, mixed_size_dataset):
    transform_inputs = []

    def invert(video):
        transform_inputs.append((video.shape, video.dtype, video.device))
        return 255 - video

    clip_loader = loader_factory(mixed_size_dataset, transform=invert)
    assert next(iter(clip_loader))["video"].equal(255 - next(iter(loader_factory(mixed_size_dataset)))["video"])
    assert transform_inputs == [((8, 3, 32, 32), torch.uint8, clip_loader.device)] * 4
    with pytest.raises(vidprep.VidprepError, match="must return uint8"):
        list(loader_factory(mixed_size_dataset, transform=lambda video: video / 255))


def test_balanced_epochs_sample_each_class_equally():
    for clip_index, class_name in enumerate(2 * ["a"] + 4 * ["b"] + 18 * ["c"]):
        write_image(f"source/train/{class_name}/c{clip_index}/1.jpg", generate_texture(clip_index, (16, 16)))
    clip_loader = ClipLoader(build_folder_dataset("source"), "train", 4, size=8, balanced=True)
    loaded_ids = set()
    for _ in range(15):
        batches = list(clip_loader)
        assert Counter(label for batch in batches for label in batch["label"].tolist()) == {0: 8, 1: 8, 2: 8}
        loaded_ids |= {id for batch in batches for id in batch["id"]}
    assert len(loaded_ids) == 24


@pytest.mark.gpu
def test_pin_memory_pins_the_batch(dataset_directory):
    assert next(iter(ClipLoader(dataset_directory, "train", 4, backend="cpu", pin_memory=True)))["video"].is_pinned()


def test_both_datasets_match_the_loaders_evaluation_views(mixed_size_dataset):
    options = {"train": False, "size": 32, "views": "2clip", "dtype": torch.bfloat16}
    (batch,) = ClipLoader(mixed_size_dataset, "train", 20, backend="cpu", **options)
    expected = dict(zip(batch["id"], zip(batch["label"].tolist(), batch["video"], strict=True), strict=True))
    for source in (
        pickle.loads(pickle.dumps(ClipDataset(mixed_size_dataset, "train", **options))),
        as_webdataset(mixed_size_dataset, "train", **options),
    ):
        samples = list(source)
        assert sorted(sample["id"] for sample in samples) == batch["id"]
        for sample in samples:
            expected_label, expected_video = expected[sample["id"]]
            assert sample["label"] == expected_label
            assert sample["video"].equal(expected_video)


@pytest.mark.parametrize("create_dataset", [ClipDataset, as_webdataset])
def test_workers_give_each_clip_once_and_new_draws_each_epoch(create_dataset, hockey_directory):
    batches = DataLoader(
        create_dataset(hockey_directory, "train", size=16, protocol="fold2"),
        None,
        num_workers=2,
        persistent_workers=True,
    )
    first_epoch, second_epoch = (sorted(batches, key=lambda sample: sample["id"]) for _ in range(2))
    assert [sample["id"] for sample in first_epoch] == [
        clip.id for clip in vidprep.open_dataset(hockey_directory).clips("train", protocol="fold2")
    ]
    assert not any(
        earlier["video"].equal(later["video"]) for earlier, later in zip(first_epoch, second_epoch, strict=True)
    )


def test_set_epoch_fixes_the_draws_of_the_map_style_dataset(mixed_size_dataset):
    data = ClipDataset(mixed_size_dataset, "train", size=16)
    videos = []
    for epoch in (0, 1, 0):
        data.set_epoch(epoch)
        videos.append(data[1]["video"])
    assert videos[0].equal(videos[2])
    assert not videos[0].equal(videos[1])


@pytest.mark.parametrize("corruption", ["bit", "truncation", "header"])
def test_the_webdataset_pipeline_detects_corruption(corruption, dataset_directory):
    data = vidprep.open_dataset(shutil.copytree(dataset_directory, "out"))
    with (
        data.open_clip(data.index.find_row(data.clips("train")[3].id)) as stored_clip,
        stored_clip.reader.path.open("r+b") as shard,
    ):
        shard.seek(stored_clip.extent.offset + {"bit": 700, "truncation": 100, "header": -400}[corruption])
        if corruption == "truncation":
            shard.truncate()
        else:
            shard.write(b"\x55\x55")
    with pytest.raises(CorruptDataError, match=stored_clip.reader.path.name):
        list(as_webdataset(data, "train", train=False, segments=10, size=16))
